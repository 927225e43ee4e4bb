//! Agents as Markdown files with YAML front matter, as Claude Code keeps them in `.claude/agents/`.
//!
//! ```
//! let text = "---\nname: reviewer\ntools: Read, Grep\nmodel: haiku\n---\nReview the change.\n";
//! let agent = workflow_agents::agent_file::parse(text, "unnamed")?;
//! assert_eq!(agent.instructions, "Review the change.");
//! assert_eq!(agent.tools, ["read", "search"]);
//! assert_eq!(agent.model.as_deref(), Some("claude-code/haiku"));
//! # Ok::<(), workflow_runtime::RunError>(())
//! ```

use crate::coding::{TOOL_NAMES, is_claude_model, tool_of};
use serde::{Deserialize, de::IgnoredAny};
use std::{
    collections::BTreeMap,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};
use workflow_runtime::{Agent, Effort, ErrorKind, Permissions, RunError, Usd};

/// Far more than any model takes as instructions.
const FILE_BYTES: u64 = 8 << 20;

/// Fields that only Claude Code's own interface has a use for.
const IGNORED: &[&str] = &["description", "color", "background", "initialPrompt"];
/// Fields that would change what the agent does there.
const UNUSED: &[&str] = &["memory", "hooks", "mcpServers"];

/// An agent's file, with what an [`Agent`] has no place for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentFile {
    /// The agent.
    pub agent: Agent,
    /// The names under `skills`.
    pub skills: Vec<String>,
    /// Its `disallowedTools`, which are not among the agent's own.
    pub denied: Vec<String>,
    /// The fields, such as `hooks`, that have an effect only in Claude Code's own sessions.
    pub unused: Vec<String>,
}

impl AgentFile {
    /// `NAME.md` in a folder, if there is one.
    pub fn named(folder: &Path, name: &str) -> Result<Option<Self>, RunError> {
        let file = folder.join(format!("{name}.md"));
        (file.is_file() && !name.contains(['/', '\\'])).then(|| read(&file)).transpose()
    }

    /// The agent with one of these names, in or under a folder. It tries the file of that name first,
    /// so that a fault in another file matters only if it must.
    pub fn find(folder: &Path, names: &[&str]) -> Result<Option<Self>, RunError> {
        let named = names.iter().find_map(|name| Self::named(folder, name).transpose());
        if named.is_some() || !folder.is_dir() {
            return named.transpose();
        }
        Ok(read_all(folder)?.into_iter().find(|it| names.contains(&&*it.agent.name)))
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Front {
    name: Option<String>,
    model: Option<String>,
    fallback: Option<Names>,
    tools: Option<Tools>,
    skills: Option<Names>,
    #[serde(rename = "disallowedTools")]
    disallowed_tools: Option<Tools>,
    permissions: Option<Permissions>,
    #[serde(rename = "permissionMode")]
    permission_mode: Option<String>,
    isolation: Option<Isolation>,
    effort: Option<Effort>,
    #[serde(alias = "maxTurns")]
    max_turns: Option<u32>,
    max_tokens: Option<u32>,
    max_usd: Option<f64>,
    max_repairs: Option<u32>,
    temperature: Option<f64>,
    #[serde(flatten)]
    other: BTreeMap<String, IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Isolation {
    Worktree,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of tools, or their names with commas between them")]
enum Tools {
    Line(String),
    List(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a list of names, or one line with commas between them")]
enum Names {
    Line(String),
    List(Vec<String>),
}

/// Reads one agent. If the file gives it no name, it has the file's.
pub fn load(path: impl AsRef<Path>) -> Result<Agent, RunError> {
    read(path.as_ref()).map(|file| file.agent)
}

fn read(path: &Path) -> Result<AgentFile, RunError> {
    let read = || {
        let mut bytes = Vec::new();
        let file = File::open(path).map_err(invalid)?;
        file.take(FILE_BYTES + 1).read_to_end(&mut bytes).map_err(invalid)?;
        if bytes.len() as u64 > FILE_BYTES {
            return Err(invalid(format_args!("it is over {} MiB", FILE_BYTES >> 20)));
        }
        let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
        if damaged || text.contains('\0') {
            return Err(invalid("it is not UTF-8 text, or has NUL bytes; save it as UTF-8"));
        }
        if text.trim().is_empty() {
            return Err(invalid("it is empty"));
        }
        interpret(&text, &path.file_stem().unwrap_or_default().to_string_lossy())
    };
    read().map_err(|error| invalid(format_args!("{}: {error}", path.display())))
}

/// Reads every `.md` file in and under a directory but a `README.md`, in the order of their names.
pub fn load_all(directory: impl AsRef<Path>) -> Result<Vec<Agent>, RunError> {
    Ok(read_all(directory.as_ref())?.into_iter().map(|file| file.agent).collect())
}

fn read_all(directory: &Path) -> Result<Vec<AgentFile>, RunError> {
    let mut walk = ignore::WalkBuilder::new(directory);
    let mut agents = BTreeMap::<String, (AgentFile, PathBuf)>::new();
    for entry in walk.standard_filters(false).hidden(true).follow_links(true).build() {
        let path = entry.map_err(invalid)?.into_path();
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        if name.ends_with(".md") && name != "readme.md" && path.is_file() {
            let file = read(&path)?;
            if let Some((twin, first)) =
                agents.insert(file.agent.name.clone(), (file, path.clone()))
            {
                let (first, second, name) = (first.display(), path.display(), twin.agent.name);
                return Err(invalid(format_args!("{first} and {second} both define `{name}`")));
            }
        }
    }
    Ok(agents.into_values().map(|(agent, _)| agent).collect())
}

/// Reads an agent from a file's text. `name` is used if the text gives none.
pub fn parse(text: &str, name: &str) -> Result<Agent, RunError> {
    interpret(text, name).map(|file| file.agent)
}

fn interpret(text: &str, name: &str) -> Result<AgentFile, RunError> {
    // An agent is hashed into its steps, so how the file was saved must not show in it.
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let (mut front, body) = split(&text)?;
    if front.name.is_none() && has_stray_front(body) {
        return Err(invalid("its front matter must come first; remove what is above its `---`"));
    }
    front.other.retain(|field, _| !IGNORED.contains(&field.as_str()));
    if let Some(field) = front.other.keys().find(|field| !UNUSED.contains(&field.as_str())) {
        return Err(invalid(format_args!(
            "there is no field `{field}`: use name, description, model, fallback, tools, \
             disallowedTools, permissions, isolation, effort, max_turns, max_tokens, max_usd, \
             max_repairs or temperature"
        )));
    }
    if front.max_usd.is_some_and(|dollars| !(dollars >= 0.0 && dollars.is_finite())) {
        return Err(invalid("`max_usd` must be zero or more"));
    }

    let name = front.name.filter(|name| !name.trim().is_empty()).unwrap_or_else(|| name.into());
    let mut agent = Agent::new(name).instructions(body.trim());
    agent.model = front.model.filter(|model| model != "inherit").map(|model| {
        let bare = !model.contains('/') && model != "claude-code";
        if bare && is_claude_model(&model) { format!("claude-code/{model}") } else { model }
    });
    agent.fallback = front.fallback.map(Names::names).unwrap_or_default();
    agent.permissions = front.permissions.unwrap_or_default();
    agent.isolated = front.isolation.is_some();
    let denied = front.disallowed_tools.map(Tools::names).unwrap_or_default();
    let listed = front.tools.map(Tools::names).filter(|names| names != &["*"]);
    let is_limited = listed.is_some() || !denied.is_empty();
    if is_limited && listed.is_none() && agent.permissions == Permissions::Write {
        return Err(invalid(
            "with `permissions: write`, `disallowedTools` needs a list of `tools`",
        ));
    }
    agent.tools = allowed(listed.unwrap_or_default(), &denied)?;
    // An agent that its file holds back must not gain from a run that allows writing.
    let held_back = is_limited && agent.tools.is_empty();
    if held_back || front.permission_mode.as_deref() == Some("plan") {
        agent.permissions = Permissions::Read;
    }
    (agent.max_turns, agent.max_tokens) = (front.max_turns, front.max_tokens);
    (agent.max_usd, agent.max_repairs) = (front.max_usd.map(Usd::new), front.max_repairs);
    (agent.effort, agent.temperature) = (front.effort, front.temperature);
    let skills = front.skills.map(Names::names).unwrap_or_default();
    Ok(AgentFile { agent, skills, denied, unused: front.other.into_keys().collect() })
}

/// The tools that are not denied. Denying a tool denies all rules about it.
fn allowed(mut tools: Vec<String>, denied: &[String]) -> Result<Vec<String>, RunError> {
    let is_whole = |rule: &&String| !rule.contains('(');
    let whole: Vec<_> = denied.iter().filter(is_whole).map(|rule| tool_of(rule)).collect();
    tools.retain(|tool| !denied.contains(tool) && !whole.contains(&tool_of(tool)));
    let has = |rule: &&String| tools.iter().filter(is_whole).any(|it| tool_of(it) == tool_of(rule));
    match denied.iter().find(has) {
        Some(rule) => Err(invalid(format_args!(
            "`disallowedTools` cannot take `{rule}` out of a tool; list what is allowed in `tools`"
        ))),
        None => Ok(tools),
    }
}

/// Front matter below a title or inside a code fence would become instructions, and limit nothing.
fn has_stray_front(body: &str) -> bool {
    let mut lines = body.lines().map(str::trim).filter(|line| !line.is_empty()).take(4);
    let is_field = |line: &str| line.starts_with("name:") || line.starts_with("description:");
    lines.any(|line| line == "---") && lines.next().is_some_and(is_field)
}

fn split(text: &str) -> Result<(Front, &str), RunError> {
    let mut lines = text.split_inclusive('\n').skip_while(|line| line.trim().is_empty());
    if lines.next().is_none_or(|line| line.trim() != "---") {
        return Ok((Front::default(), text));
    }
    let (mut yaml, mut length, mut fences, mut in_description) = (String::new(), 0, 0, false);
    for line in text.split_inclusive('\n') {
        length += line.len();
        let is_fence = line.trim_end() == "---" || (fences == 0 && line.trim() == "---");
        fences += usize::from(is_fence);
        if fences == 2 {
            let front: Option<Front> = serde_saphyr::from_str(&yaml.replace('\u{a0}', " "))
                .map_err(|error| invalid(error.without_snippet()))?;
            return Ok((front.unwrap_or_default(), &text[length..]));
        }
        // A description is often prose with colons in it, which Claude Code takes and YAML does not.
        in_description = line.starts_with("description:")
            || (in_description && line.starts_with([' ', '\t', '\n']));
        // A line stays in its place, so that an error gives the file's own line number.
        yaml.push_str(if is_fence || in_description { "\n" } else { line });
    }
    Err(invalid("its front matter has no closing `---`"))
}

impl Names {
    fn names(self) -> Vec<String> {
        match self {
            Self::Line(line) => line.split(',').map(|name| name.trim().into()).collect(),
            Self::List(names) => names,
        }
    }
}

impl Tools {
    /// Claude Code's names for the built-in tools become ours, so that any model can use them.
    fn names(self) -> Vec<String> {
        let mut depth = 0;
        let names = match self {
            Self::List(names) => names,
            Self::Line(line) => {
                // A rule such as `Bash(git log, git diff)` has commas and spaces of its own.
                let separates = |c: char| {
                    depth += i32::from(c == '(') - i32::from(c == ')');
                    depth == 0 && (c == ',' || c.is_whitespace())
                };
                line.split(separates).map(str::to_owned).collect()
            }
        };
        let own = |name: &str| TOOL_NAMES.iter().find(|(_, theirs)| *theirs == name).map(|it| it.0);
        let names = names.iter().map(|name| name.trim()).filter(|name| !name.is_empty());
        names.map(|name| own(name).unwrap_or(name).to_owned()).collect()
    }
}

fn invalid(message: impl fmt::Display) -> RunError {
    RunError::new(ErrorKind::Invalid, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_a_file_reads_the_same_from_windows_and_grants_only_what_it_says() {
        let examples = [
            "---\nname: a\ndescription: it: does\n  more\ntools: Read, Bash(git a, b)\nmax_usd: 1.5\n---\nDo.\n",
            "\n---\ntools: [Edit, Grep]\ndisallowedTools: Edit\npermissions: write\nmodel: &m haiku\ncolor: *m\n---\n",
        ];
        workflow_fuzz::text(1000, &examples, |text| {
            let text = text.replace('\r', "");
            let read = |text: &str| parse(text, "a").map(|it| serde_json::to_string(&it).unwrap());
            assert_eq!(read(&text), read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))));
            let Ok(agent) = parse(&text, "a") else { return };
            assert!(text.trim_end().ends_with(&agent.instructions));
            assert!(agent.permissions != Permissions::Write || text.contains("write"));
            if text.contains("\ndisallowedTools: Edit\npermissions")
                && !agent.instructions.contains("disallowed")
            {
                assert!(!agent.tools.iter().any(|tool| tool.eq_ignore_ascii_case("edit")));
            }
        });
    }
}
