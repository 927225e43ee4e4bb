//! From the options of an `agent()` call to an agent.

use crate::{calls::Host, ops::Call};
use std::path::PathBuf;
use workflow_runtime::{Agent, Ctx, Permissions, Result};

/// Gives the agent for the type and options that a script names.
pub(crate) type AgentTypes = dyn Fn(&Role<'_>) -> Result<Agent> + Send + Sync;

const GENERAL: &str = "general-purpose";

/// The types that always exist, with their instructions.
const BUILT_IN: [(&str, &str); 3] = [
    (GENERAL, "Do the task. A program reads your last message, so give only the result in it."),
    ("Explore", "Find what the task asks for and change nothing. Report it with its file paths."),
    ("Plan", "Study the task and change nothing. Answer with the steps that would carry it out."),
];

/// What an `agent()` call asks for; see [`Script::agents`](crate::Script::agents).
#[derive(Debug)]
#[non_exhaustive]
pub struct Role<'a> {
    /// Its `agentType`; `general-purpose` if it names none.
    pub name: &'a str,
    /// Its `model`, which is often a bare `sonnet`, `opus` or `haiku`.
    pub model: Option<&'a str>,
    /// Whether it works in a worktree of its own.
    pub isolated: bool,
    /// Its prompt.
    pub prompt: &'a str,
    /// Its `disallowedTools`. The agent must have none of them.
    pub disallowed_tools: &'a [String],
    /// Its `bashCommandClamp`. The agent's shell must run nothing else.
    pub bash_command_clamp: Option<&'a [String]>,
    /// The files of the scripts that the run has loaded so far. The call is from one of them.
    pub scripts: &'a [PathBuf],
    host: &'a Host,
    ctx: &'a Ctx,
}

impl<'a> Role<'a> {
    pub(crate) fn new(ctx: &'a Ctx, call: &'a Call, host: &'a Host) -> Self {
        Self {
            name: call.agent_type.as_deref().unwrap_or(GENERAL),
            model: call.model.as_deref(),
            isolated: call.isolated,
            prompt: &call.prompt,
            disallowed_tools: &call.disallowed,
            bash_command_clamp: call.clamp.as_deref(),
            scripts: &host.scripts,
            host,
            ctx,
        }
    }

    /// The web addresses in its prompt that the script's own text or the run's input has too, so
    /// that no model has made them up.
    pub fn links(&self) -> Vec<&'a str> {
        links(self.prompt).filter(|link| self.host.links.contains(*link)).collect()
    }

    /// The names that its agent may be defined under: `plugin:name` also stands for `name`.
    pub fn names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        [self.name].into_iter().chain(self.name.rsplit_once(':').map(|(_, name)| name))
    }

    /// The agent of this name in the run's [`AgentRuntime`](workflow_runtime::AgentRuntime).
    pub fn registered(&self) -> Option<Agent> {
        self.names().find_map(|name| self.ctx.named_agent(name).ok())
    }

    /// The most that a built-in type is meant to do, or `None` for any other type.
    pub fn built_in(&self) -> Option<Permissions> {
        Self::most_of_built_in(self.name)
    }

    /// The same for the type of this name.
    pub fn most_of_built_in(name: &str) -> Option<Permissions> {
        let most = if name == GENERAL { Permissions::Write } else { Permissions::Read };
        BUILT_IN.iter().any(|it| it.0 == name).then_some(most)
    }

    /// The registered agent, or else the built-in one with no tools, on the model that is asked for.
    pub fn agent(&self) -> Result<Agent> {
        let built_in = BUILT_IN.iter().find(|(name, _)| *name == self.name);
        let built_in = || built_in.map(|(name, text)| Agent::new(*name).instructions(*text));
        let agent = match self.registered().or_else(built_in) {
            Some(agent) => agent,
            None => self.ctx.named_agent(self.name)?,
        };
        Ok(self.model.into_iter().fold(agent, Agent::model))
    }
}

/// What [`Script::agents`](crate::Script::agents) does unless it is set. It knows nothing of tools.
pub(crate) fn plain(role: &Role<'_>) -> Result<Agent> {
    let agent = role.agent()?;
    let is_limited = !role.disallowed_tools.is_empty() || role.bash_command_clamp.is_some();
    if is_limited && (!agent.tools.is_empty() || agent.permissions == Permissions::Write) {
        return Err(crate::source::invalid(
            "this program does not enforce `disallowedTools` and `bashCommandClamp`",
        ));
    }
    Ok(agent)
}

/// The web addresses in a text, without the punctuation after them.
pub(crate) fn links(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|c: char| c.is_whitespace() || "\"'`<>\\".contains(c));
    let links =
        words.filter_map(|word| Some(&word[word.find("https://").or(word.find("http://"))?..]));
    links.map(|link| link.trim_end_matches(|c| ".,;:!?)]}".contains(c)))
}
