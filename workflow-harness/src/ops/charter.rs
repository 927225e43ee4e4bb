//! The charter: the owner's rules and settings, and how a workspace comes to have one.

use super::error::{at, invalid, refuse_if};
use super::{Ops, Result, Role, check_id, joined, now, word};
use crate::supervise::Capability::{self, Deploy, Merge, Push, Write};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

pub(super) const FILE: &str = "charter.md";
pub(super) const CAPABILITIES: [Capability; 4] = [Write, Merge, Push, Deploy];

const ROLES: [(&str, &str, &[Capability]); 7] = [
    ("research", "Gather evidence and weigh options.", &[]),
    ("architecture", "Design boundaries and interfaces, and record decisions.", &[]),
    ("reference", "Turn a frozen design into code, adding no responsibility.", &[Write, Merge]),
    ("feature", "Build and verify approved features.", &[Write, Merge]),
    ("release", "Prepare, check and carry out releases.", &CAPABILITIES),
    ("incident", "Contain a failure and restore service.", &CAPABILITIES),
    ("maintenance", "Do low-risk upkeep, adding no feature.", &[Write, Merge]),
];

/// The coding agent that a new charter names as the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// Claude Code.
    ClaudeCode,
    /// Codex.
    Codex,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Charter {
    pub repositories: BTreeSet<String>,
    /// Entries of the workspace's root that `doctor` does not look at.
    pub ignore: BTreeSet<String>,
    pub boot_bytes: usize,
    pub pointers: usize,
    pub handoff_days: u32,
    pub ledger: Vec<String>,
    pub master: Program,
    pub monitors: BTreeMap<String, Vec<String>>,
    pub roles: BTreeMap<String, Duty>,
    /// The Markdown after the settings.
    pub rules: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Program {
    pub terminal: String,
    pub start: Vec<String>,
    #[serde(default)]
    pub resume: Vec<String>,
    pub model: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Duty {
    pub duty: String,
    #[serde(default)]
    pub allow: BTreeSet<Capability>,
}

impl Default for Charter {
    fn default() -> Self {
        let role = |(name, duty, allow): (&str, &str, &[Capability])| {
            (name.into(), Duty { duty: duty.into(), allow: allow.iter().copied().collect() })
        };
        Self {
            repositories: BTreeSet::new(),
            ignore: ["scratch".into()].into(),
            boot_bytes: 10_000,
            pointers: 15,
            handoff_days: 7,
            ledger: Vec::new(),
            master: Program::default(),
            monitors: BTreeMap::new(),
            roles: ROLES.map(role).into(),
            rules: String::new(),
        }
    }
}

impl Charter {
    fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let before = Vec::from_iter(lines.by_ref().take_while(|line| line.trim() != "+++"));
        let mut closed = false;
        let settings = lines.by_ref().take_while(|line| {
            closed = line.trim() == "+++";
            !closed
        });
        let settings = Vec::from_iter(settings).join("\n");
        let is_framed = closed && before.iter().all(|line| line.trim().is_empty());
        refuse_if!(!is_framed, invalid, "it must begin with settings between two lines of `+++`");
        // The blank lines keep the numbers in errors those of the file.
        let settings = "\n".repeat(before.len() + 1) + &settings;
        let mut charter: Self = crate::files::from_toml(&settings).map_err(invalid)?;
        let has_rules = !charter.rules.is_empty();
        refuse_if!(has_rules, invalid, "`rules` is no setting; write them after the second `+++`");
        charter.rules = Vec::from_iter(lines.map(str::trim_end)).join("\n").trim().into();
        charter.roles.keys().chain(charter.monitors.keys()).try_for_each(|id| check_id(id))?;
        refuse_if!(charter.roles.is_empty(), invalid, "`roles` is empty; leave it out instead");
        let is_idle = charter.monitors.values().chain([&charter.master.start]).any(Vec::is_empty);
        refuse_if!(is_idle, invalid, "`master.start` and each monitor need a command");
        charter.repositories =
            charter.repositories.iter().map(|it| inside(it)).collect::<Result<_>>()?;
        Ok(charter)
    }

    /// Its repositories, roles and what each role may do: what the architecture freeze covers.
    fn units(&self) -> BTreeSet<String> {
        let mut units =
            BTreeSet::from_iter(self.repositories.iter().map(|it| format!("repository {it}")));
        for (name, Duty { allow, .. }) in &self.roles {
            units.insert(format!("role {name}"));
            units.extend(allow.iter().map(|it| format!("{} for {name}", word(it))));
        }
        units
    }

    fn least_role(&self) -> String {
        let least =
            self.roles.iter().min_by_key(|(name, it)| (it.allow.len(), *name != "research"));
        least.map(|(name, _)| name.clone()).unwrap_or_default()
    }
}

/// A path below the workspace's root, spelled in one way.
pub(super) fn inside(path: &str) -> Result<String> {
    let parts = Vec::from_iter(Path::new(path).components().filter(|it| *it != Component::CurDir));
    let is_below = !parts.is_empty() && parts.iter().all(|it| matches!(it, Component::Normal(_)));
    refuse_if!(!is_below, invalid, "{path:?} is not a path below the workspace's root");
    Ok(Vec::from_iter(parts.iter().map(|it| it.as_os_str().to_string_lossy())).join("/"))
}

impl Ops {
    /// Sets the workspace up, with a charter for the repositories in its root unless it has one.
    /// Doing it again changes nothing.
    pub fn init(&self, flavor: Flavor) -> Result<()> {
        let mut edit = self.lock()?;
        if edit.exists() {
            return Ok(());
        }
        if self.knowledge.read(FILE)?.is_none() {
            let prompt = "Run `workflow ops boot`, and do as it says.";
            // Codex's shared daemon would give every later session the first master's mark, and
            // outside a repository its sandbox would not let it write a task file.
            let (alone, writes) = ("--no-daemon", "--sandbox=workspace-write");
            let (start, resume) = match flavor {
                Flavor::ClaudeCode => (
                    json!(["claude", "--session-id", "{session}", prompt]),
                    json!(["claude", "--resume", "{session}"]),
                ),
                Flavor::Codex => (
                    json!(["codex", alone, writes, prompt]),
                    json!(["codex", "resume", alone, writes, "{session}"]),
                ),
            };
            let text = include_str!("charter.md")
                .replace("{start}", &start.to_string())
                .replace("{resume}", &resume.to_string())
                .replace("{repositories}", &json!(self.repositories()?).to_string());
            self.knowledge.write(FILE, &text)?;
        }
        edit.charter = self.written_charter()?;
        edit.revision = self.knowledge.commit(&[FILE], "Adopt the charter")?;
        // Locked, so that a master gains nothing until a person says so.
        let name = edit.charter.least_role();
        edit.role =
            Role { name, locked_by: Some("the charter".into()), since: now(), ..Role::default() };
        edit.save()
    }

    /// Puts the edited charter into effect, and gives its revision. It takes a person. A new
    /// repository, role or capability also takes a `decision`: the id of promoted knowledge.
    pub fn adopt(&self, decision: Option<&str>) -> Result<String> {
        let mut edit = self.decide("adopt a charter")?;
        let charter = self.written_charter()?;
        let added = &charter.units() - &edit.charter.units();
        let (is_undecided, added) = (decision.is_none() && !added.is_empty(), joined(added));
        let how = "record why with `ops memory promote`, and name that with --decision";
        refuse_if!(is_undecided, conflict, "the charter adds {added}; {how}");
        let why = decision.map(|id| self.document(id).map(|_| format!(", as decided in {id}")));
        let message = format!("Adopt the charter{}", why.transpose()?.unwrap_or_default());
        edit.role.returns.retain(|it| charter.roles.contains_key(&it.0));
        if !charter.roles.contains_key(&edit.role.name) {
            (edit.role.name, edit.role.since) = (charter.least_role(), now());
        }
        (edit.charter, edit.revision) = (charter, self.knowledge.commit(&[FILE], &message)?);
        edit.save().map(|()| edit.revision.clone())
    }

    pub(super) fn written_charter(&self) -> Result<Charter> {
        let charter = Charter::parse(&self.knowledge.read(FILE)?.unwrap_or_default());
        let known = charter.and_then(|it| self.terminal_named(&it.master.terminal).map(|_| it));
        known.map_err(|error| error.context("ops/charter.md"))
    }

    /// The repositories directly in the root, apart from the folder of knowledge.
    pub(super) fn repositories(&self) -> Result<BTreeSet<String>> {
        let mut found = BTreeSet::new();
        for entry in self.root.read_dir().map_err(at(&self.root))? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let is_repository = self.root.join(&name).join(".git").is_dir();
            found.extend((is_repository && name != super::FOLDER).then_some(name));
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_charter_reads_the_same_from_windows_and_stays_in_its_workspace() {
        let example = "\n+++\nrepositories = [\"./a/b\"]\n[master]\nterminal = \"t\"\nstart = [\"x\"]\n\
                       [roles.r]\nduty = \"\"\"d\ne\"\"\"\n+++\nRules.\n";
        assert!(Charter::parse(example).is_ok());
        workflow_fuzz::text(1000, &[example], |text| {
            let text = text.replace('\r', "");
            let read =
                |text: &str| Charter::parse(text).map(|it| json!(it)).map_err(|it| it.to_string());
            assert_eq!(read(&text), read(&text.replace('\n', "\r\n")));
            for path in Charter::parse(&text).into_iter().flat_map(|it| it.repositories) {
                assert!(path.split('/').all(|part| !matches!(part, "" | "." | "..")));
            }
        });
    }
}
