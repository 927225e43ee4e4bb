//! What a coding agent may do.

use super::{Coder, Kind};
use crate::{error::invalid, tools::READ_ONLY_SHELL};
use workflow_runtime::{Permissions, Request, Result};

/// The built-in tools, and Claude Code's names for them.
pub(crate) const TOOL_NAMES: [(&str, &str); 6] = [
    ("read", "Read"),
    ("list", "Glob"),
    ("search", "Grep"),
    ("write", "Write"),
    ("edit", "Edit"),
    ("shell", "Bash"),
];

/// Those of Claude Code's tools that are known to change nothing.
const HARMLESS: &[&str] =
    &["Read", "Glob", "Grep", "LS", "NotebookRead", "TodoWrite", "WebFetch", "WebSearch"];

/// Claude Code's rule for a tool, such as `Bash(git log:*)` or `Read`.
pub(super) fn rule(tool: &str) -> &str {
    TOOL_NAMES.iter().find(|(own, _)| *own == tool).map_or(tool, |(_, theirs)| theirs)
}

/// Claude Code's name for the tool that a name or a rule is about.
pub(crate) fn tool_of(tool: &str) -> &str {
    if tool == READ_ONLY_SHELL { "Bash" } else { rule(tool.split('(').next().unwrap_or(tool)) }
}

/// The permissions that the step really has. It can always read, so it is never a pure step.
pub(super) fn permissions(coder: &Coder<'_>, request: &Request) -> Result<Permissions> {
    let (name, agent) = (coder.name, &request.agent);
    for tool in &agent.tools {
        let built_in = TOOL_NAMES.iter().any(|(own, _)| own == tool) || tool == READ_ONLY_SHELL;
        let claudes =
            tool.starts_with(|c: char| c.is_ascii_uppercase()) || tool.starts_with("mcp__");
        if !(built_in || (claudes && coder.kind == Kind::Claude)) {
            return Err(invalid(format_args!(
                "{name} brings its own tools, and cannot be given `{tool}`"
            )));
        }
    }
    let writes = |tool: &&String| *tool != READ_ONLY_SHELL && !HARMLESS.contains(&tool_of(tool));
    let writer = agent.tools.iter().find(writes);
    Ok(match (agent.permissions, writer) {
        (Permissions::Read, Some(tool)) => {
            return Err(invalid(format_args!(
                "agent `{}` may only read, but its tool `{tool}` can change things",
                agent.name
            )));
        }
        (Permissions::Read, None) => Permissions::Read,
        _ if coder.kind == Kind::Command && coder.program.read_only => Permissions::Read,
        // A command has no tools to tell by, so it is assumed to write.
        _ if coder.kind == Kind::Command => Permissions::Write,
        (Permissions::Write, _) | (_, Some(_)) => Permissions::Write,
        (Permissions::None, None) if request.writes_allowed && agent.tools.is_empty() => {
            Permissions::Write
        }
        (Permissions::None, None) => Permissions::Read,
    })
}
