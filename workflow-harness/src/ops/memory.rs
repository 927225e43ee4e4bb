//! Lasting knowledge, each piece in one file, and the short list of pointers to it.

use super::charter::inside;
use super::error::{invalid, missing, refuse_if};
use super::state::State;
use super::{Ops, Result, check_id, one_line};
use serde::Serialize;
use std::{collections::BTreeSet, fmt};
use workflow_agents::git::Git;

pub(super) const FILE: &str = "memory.md";
const MOST_SUMMARY: usize = 200;
/// How the stub of a superseded document begins.
const SUPERSEDED: &str = "Superseded by ";
const EVIDENCE: &str = "\n\nEvidence: ";

/// A line of memory: where to read, and never the text itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Pointer {
    /// Its id.
    pub key: String,
    /// The canonical file, from the workspace's root, perhaps with a `#section`.
    pub path: String,
    /// Up to 200 characters.
    pub summary: String,
}

/// Knowledge to keep.
#[derive(Clone, Debug, Default)]
pub struct Promotion {
    /// Its id, which names its file.
    pub id: String,
    /// Its text.
    pub text: String,
    /// The incident, run or commit that bears it out.
    pub evidence: String,
    /// With this, memory gets a pointer to it.
    pub summary: Option<String>,
    /// What it takes the place of.
    pub replaces: Replaces,
}

/// What promoted knowledge takes the place of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Replaces {
    /// Nothing: it is new.
    #[default]
    Nothing,
    /// The text under its own id.
    Itself,
    /// The document with this id, which becomes a stub.
    Other(String),
}

impl Pointer {
    fn parse(line: &str) -> Option<Self> {
        let line = line.trim().strip_prefix(['-', '*', '+'])?.trim_start().strip_prefix('[')?;
        let (key, rest) = line.split_once("](")?;
        let (path, summary) = rest.split_once("):")?;
        let [key, path, summary] = [key, path, summary].map(|it| it.trim().into());
        Some(Self { key, path, summary })
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]({}): {}", self.key, self.path, self.summary)
    }
}

fn path(id: &str) -> String {
    format!("knowledge/{id}.md")
}

/// A document's runs of three words, whatever their case, spacing or punctuation.
pub(super) fn phrases(text: &str) -> BTreeSet<String> {
    let text = text.rsplit_once(EVIDENCE).map_or(text, |it| it.0).to_lowercase();
    let words =
        Vec::from_iter(text.split(|c: char| !c.is_alphanumeric()).filter(|it| !it.is_empty()));
    words.windows(words.len().clamp(1, 3)).map(|it| it.join(" ")).collect()
}

impl Ops {
    /// Memory, as its file has it.
    pub fn pointers(&self) -> Result<Vec<Pointer>> {
        let text = self.knowledge.read(FILE)?.unwrap_or_default();
        let lines =
            text.lines().zip(1..).filter(|(it, _)| !it.trim().is_empty() && !it.starts_with('#'));
        let expected =
            |n: u64| invalid(format!("ops/{FILE}: line {n} is not `- [KEY](PATH): SUMMARY`"));
        lines.map(|(line, number)| Pointer::parse(line).ok_or_else(|| expected(number))).collect()
    }

    /// Adds a pointer to a committed file, or replaces the one with its key.
    pub fn point(&self, pointer: Pointer) -> Result<()> {
        let edit = self.edit()?;
        self.check_target(&edit, &pointer)?;
        let pointers = with(&edit, self.pointers()?, pointer)?;
        self.remember(&pointers, &[], "Update memory")
    }

    /// Removes a pointer. Its file stays.
    pub fn forget(&self, key: &str) -> Result<()> {
        let _edit = self.edit()?;
        let (gone, kept): (Vec<_>, _) = self.pointers()?.into_iter().partition(|it| it.key == key);
        refuse_if!(gone.is_empty(), missing, "there is no pointer {key:?}");
        self.remember(&kept, &[], &format!("Forget {key}"))
    }

    /// Commits knowledge, unless its id or nearly all of its text is there already.
    pub fn promote(&self, promotion: Promotion) -> Result<()> {
        let Promotion { id, text, evidence, summary, replaces } = promotion;
        check_id(&id)?;
        let edit = self.edit()?;
        let (evidence, own, new) =
            (one_line("the evidence", &evidence)?, path(&id), phrases(&text));
        refuse_if!(new.is_empty(), invalid, "the text is empty");
        let replaced = match &replaces {
            Replaces::Nothing => None,
            Replaces::Itself => Some(self.document(&id)?),
            Replaces::Other(old) => Some(self.document(old)?),
        };
        for it in self.knowledge.list("knowledge")? {
            let is_updated = replaces == Replaces::Itself && it == own;
            let is_taken = !is_updated && it.to_lowercase() == own.to_lowercase();
            refuse_if!(is_taken, conflict, "ops/{it} exists; update it, or supersede it");
        }
        for (it, text) in self.documents()?.iter().filter(|it| Some(&it.0) != replaced.as_ref()) {
            let is_copy = phrases(text).intersection(&new).count() * 10 >= new.len() * 8;
            refuse_if!(is_copy, conflict, "ops/{it} says this already; update or supersede that");
        }

        let mut pointers = self.pointers()?;
        let old = replaced.filter(|it| *it != own);
        if let Some(old) = &old {
            // Their summaries are of the old text.
            pointers.retain(|it| it.path.split('#').next() != Some(&format!("ops/{old}")));
        }
        if let Some(summary) = summary {
            let (key, path) = (id.clone(), format!("ops/{own}"));
            pointers = with(&edit, pointers, Pointer { key, path, summary })?;
        }
        let text = text.trim().replace("\r\n", "\n");
        self.knowledge.write(&own, &format!("{text}{EVIDENCE}{evidence}\n"))?;
        if let Some(old) = &old {
            // What people wrote there since the last commit would be lost under the stub.
            self.knowledge.commit(&[old], "Keep knowledge that is about to be superseded")?;
            self.knowledge.write(old, &format!("{SUPERSEDED}[{id}]({id}.md).\n"))?;
        }
        let changed = Vec::from_iter(old.iter().chain([&own]).map(String::as_str));
        self.remember(&pointers, &changed, &format!("Promote {id}"))
    }

    fn remember(&self, pointers: &[Pointer], also: &[&str], message: &str) -> Result<()> {
        let lines = String::from_iter(pointers.iter().map(|it| format!("- {it}\n")));
        self.knowledge.write(FILE, &format!("# Memory\n\n{lines}"))?;
        self.knowledge.commit(&[also, &[FILE]].concat(), message).map(drop)
    }

    /// The path of a document that is in force.
    pub(super) fn document(&self, id: &str) -> Result<String> {
        check_id(id)?;
        let text = self.knowledge.read(&path(id))?.filter(|it| !it.starts_with(SUPERSEDED));
        text.map(|_| path(id)).ok_or_else(|| missing(format!("no knowledge {id:?} is in force")))
    }

    /// The documents that are in force, with their paths.
    pub(super) fn documents(&self) -> Result<Vec<(String, String)>> {
        let mut documents = Vec::new();
        for path in self.knowledge.list("knowledge")? {
            let text = self.knowledge.read(&path)?.filter(|it| !it.starts_with(SUPERSEDED));
            documents.extend(text.map(|text| (path, text)));
        }
        Ok(documents)
    }

    /// Checks that a pointer leads to promoted knowledge, or to a file in a repository's commit.
    pub(super) fn check_target(&self, state: &State, pointer: &Pointer) -> Result<()> {
        let file = inside(pointer.path.split('#').next().unwrap_or_default())?;
        if let Some(id) = file.strip_prefix("ops/knowledge/").and_then(|it| it.strip_suffix(".md"))
        {
            return self.document(id).map(drop);
        }
        for repository in &state.charter.repositories {
            if let Some(rest) = file.strip_prefix(&format!("{repository}/")) {
                let look = ["rev-parse", "--quiet", "--verify", &format!("HEAD:{rest}")];
                if Git::at(self.root.join(repository)).look_up(&look)?.is_some() {
                    return Ok(());
                }
            }
        }
        Err(missing(format!("{file} is neither promoted knowledge nor committed in a repository")))
    }
}

fn with(state: &State, mut pointers: Vec<Pointer>, new: Pointer) -> Result<Vec<Pointer>> {
    let new = Pointer { summary: one_line("a summary", &new.summary)?, ..new };
    let fits = Pointer::parse(&format!("- {new}")).as_ref() == Some(&new)
        && !new.path.contains(char::is_control);
    refuse_if!(!fits, invalid, "{:?} cannot stand in a pointer", new.path);
    pointers.retain(|it| it.key != new.key);
    pointers.push(new);
    check(state, &pointers).map(|()| pointers)
}

/// Checks that memory is still a short list of short pointers.
pub(super) fn check(state: &State, pointers: &[Pointer]) -> Result<()> {
    let (most, mut keys, mut paths) = (state.charter.pointers, BTreeSet::new(), BTreeSet::new());
    refuse_if!(pointers.len() > most, conflict, "memory holds at most {most} pointers; forget one");
    for Pointer { key, path, summary } in pointers {
        check_id(key)?;
        let (is_long, how) = (summary.chars().count() > MOST_SUMMARY, "promote the text");
        refuse_if!(is_long, invalid, "{key}: its summary is over {MOST_SUMMARY} characters; {how}");
        let is_new = keys.insert(key) && paths.insert(path);
        refuse_if!(!is_new, conflict, "two pointers have the key {key} or the path {path}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_pointer_reads_back_as_it_is_written() {
        workflow_fuzz::text(2000, &["- [key](a/b.md#c): see [d](e): f", " * [k](p):"], |line| {
            if let Some(pointer) = Pointer::parse(line) {
                assert_eq!(Pointer::parse(&format!("- {pointer}")), Some(pointer));
            }
        });
    }
}
