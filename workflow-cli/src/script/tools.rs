//! Which tools a script's agent gets. Unless the run allows writing, it can change nothing outside
//! a worktree of its own, and can send what it reads to nobody but its model's provider.

use super::agent_types::{Host, Wish};
use regex::Regex;
use std::sync::LazyLock;
use workflow_runtime::{Agent, Error, ErrorKind, Permissions, Result};

const READING: [&str; 3] = ["read", "list", "search"];
/// These are confined to the step's directory, as `shell` is not.
const EDITING: [&str; 2] = ["write", "edit"];
const LOOKING: &str = "read_only_shell";
const SEARCH: &str = "WebSearch";
const FETCH: &str = "WebFetch";
/// An agent needs none of these: its skills are in its instructions, and the others only keep notes.
const NEEDLESS: [&str; 4] = ["Skill", "SlashCommand", "TodoWrite", "BashOutput"];

const NEEDS_NETWORK: &str = "it needs `network = true` under [sandbox] in workflow.toml";

/// The tools that a run's agents have. It is stored with the run, as they are part of each request.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Toolset {
    /// Those of a run that release 0.1.0 began.
    First,
    /// The machine had no sandbox, in which alone a shell can be kept from writing.
    NoShell,
    Whole,
}

/// What a run and an agent's model allow.
pub(super) struct Rights<'a> {
    pub toolset: Toolset,
    pub host: Host,
    /// Whether the agent may change files in its directory, and whether it may do anything.
    pub edits: bool,
    pub is_free: bool,
    pub has_network: bool,
    pub can_search: &'a dyn Fn() -> bool,
    /// The MCP servers that are set up, and those among them that are the project's.
    pub servers: Vec<&'a str>,
    pub trusted: &'a [String],
}

/// Our name for the tool that a name or a rule is about.
fn tool_of(rule: &str) -> &str {
    match rule.split('(').next().unwrap_or(rule).trim() {
        "Read" | "NotebookRead" => "read",
        "Glob" | "LS" => "list",
        "Grep" => "search",
        "Write" => "write",
        "Edit" | "MultiEdit" | "NotebookEdit" => "edit",
        "Bash" | "bash" | LOOKING => "shell",
        other => other,
    }
}

/// A rule's brackets, with what is in them.
fn scope(rule: &str) -> &str {
    rule.find('(').map_or("", |at| &rule[at..])
}

fn is_denied(tool: &str, rule: &str) -> bool {
    let server = rule.trim_end_matches("__*");
    rule == "*"
        || tool_of(tool).eq_ignore_ascii_case(tool_of(rule))
        || (rule.starts_with("mcp__") && tool.starts_with(&format!("{server}__")))
        // One tool cannot be taken out of a whole server.
        || (tool.starts_with("mcp__") && rule.starts_with(&format!("{tool}__")))
}

impl Rights<'_> {
    /// Sets the agent's tools and permissions. Gives what it has asked for and does not get, with why.
    pub fn give(&self, agent: &mut Agent, wish: &Wish<'_>) -> Result<Vec<String>> {
        if self.toolset == Toolset::First {
            self.give_as_first_released(agent);
            return Ok(Vec::new());
        }
        let is_listed = !agent.tools.is_empty();
        if !is_listed {
            agent.tools = self.usual(wish);
        }
        let is_in_part = |rule: &&String| {
            !scope(rule).is_empty() && agent.tools.iter().any(|it| is_denied(it, rule))
        };
        let in_part = wish.denied.iter().filter(is_in_part);
        let mut withheld = Vec::from_iter(
            in_part.map(|rule| format!("{}: `{rule}` takes all of it away", tool_of(rule))),
        );
        let is_known = |rule: &&String| {
            let usual = READING
                .iter()
                .chain(&EDITING)
                .chain(&NEEDLESS)
                .chain(&["shell", SEARCH, FETCH, "Task", "Agent"]);
            rule.starts_with("mcp__")
                || usual
                    .copied()
                    .chain(agent.tools.iter().map(String::as_str))
                    .any(|it| is_denied(it, rule))
        };
        let unknown = wish.denied.iter().filter(|rule| !is_known(rule));
        withheld.extend(
            unknown.map(|rule| format!("any less for denying `{rule}`: there is no such tool")),
        );
        restrict(agent, wish, self.host)?;
        for asked in std::mem::take(&mut agent.tools) {
            let (given, lack) = self.grant(&asked, wish);
            let is_new = |tool: &String| !agent.tools.contains(tool);
            agent.tools.extend(Vec::from_iter(given.into_iter().filter(is_new)));
            let is_wanted = is_listed || [SEARCH, FETCH].contains(&&*asked);
            withheld.extend(lack.filter(|_| is_wanted).map(|why| format!("{asked}: {why}")));
        }
        if agent.tools.is_empty() && self.host == Host::Claude {
            // To Claude Code, no list means the usual tools.
            agent.tools.push("TodoWrite".into());
        }
        let only_reads = |tool: &String| {
            let name = tool.split('(').next().unwrap_or(tool);
            READING.contains(&name) || [LOOKING, SEARCH, FETCH, "TodoWrite"].contains(&name)
        };
        agent.permissions = match agent.tools.iter().all(only_reads) {
            // Nothing says what a command does.
            true if self.host == Host::Command => Permissions::None,
            true => Permissions::Read,
            false => Permissions::Write,
        };
        Ok(withheld)
    }

    /// Those of an agent that lists none. It gets the web only if it is told of it, since a search
    /// makes a budget reserve far more.
    fn usual(&self, wish: &Wish<'_>) -> Vec<String> {
        static WEB: LazyLock<Regex> = LazyLock::new(|| {
            let verb = r"(?:search|look|brows|find|check)[^.\n]{0,60}";
            let told = format!(
                r"(?i-u:web.?(?:search|fetch))|(?i:{verb})(?i-u:\b(?:web|internet|online)\b)"
            );
            Regex::new(&told.replace(".?", "[ _-]?")).expect("the pattern is sound")
        });
        let mut tools = Vec::from_iter(READING.into_iter().chain(EDITING).chain(["shell"]));
        tools.extend((self.host == Host::Claude).then_some("NotebookEdit"));
        let is_told = WEB.is_match(wish.prompt);
        let has_address =
            !wish.links.is_empty() || (self.has_network && wish.prompt.contains("://"));
        tools.extend(is_told.then_some(SEARCH));
        tools.extend((is_told || has_address).then_some(FETCH));
        let servers = self.trusted.iter().map(|server| format!("mcp__{server}"));
        tools.into_iter().map(Into::into).chain(servers).collect()
    }

    /// What stands for a tool that is asked for, and why that is not all of it.
    fn grant(&self, asked: &str, wish: &Wish<'_>) -> (Vec<String>, Option<&'static str>) {
        let given = |name: &str| (vec![name.to_owned()], None);
        let lacks = |why| (Vec::new(), Some(why));
        let (on_api, on_claude) = (self.host == Host::Api, self.host == Host::Claude);
        let (tool, scope) = (tool_of(asked), scope(asked));
        let needs_writes =
            if wish.may_write { "it needs --allow-writes" } else { "its type only reads" };
        match tool {
            "write" | "edit" if !self.edits => lacks(needs_writes),
            "read" | "list" | "search" | "write" | "edit" => match scope {
                "" if !(on_claude && asked == "NotebookEdit") => given(tool),
                _ if on_claude => given(asked),
                _ => lacks("only claude-code takes a rule for a file tool"),
            },
            _ if NEEDLESS.contains(&tool) => (Vec::new(), None),
            "shell" if self.is_free && (scope.is_empty() || on_api || on_claude) => given(asked),
            "shell" if !(on_api || on_claude) => {
                (Vec::new(), Some(needs_writes).filter(|_| !self.is_free))
            }
            "shell" if self.toolset == Toolset::NoShell => {
                lacks("it needs the sandbox, or --allow-writes")
            }
            "shell" => {
                let name = format!("{LOOKING}{}", if on_api { scope } else { "" });
                (
                    vec![name],
                    Some("it only reads, without --allow-writes").filter(|_| wish.may_write),
                )
            }
            _ if !(on_api || on_claude) => lacks("this model brings its own tools"),
            SEARCH if on_claude || (self.can_search)() => given(SEARCH),
            SEARCH => lacks("this model's provider has no web search"),
            FETCH if self.has_network => given(asked),
            FETCH if on_api && !wish.links.is_empty() => {
                (wish.links.iter().map(|link| format!("{FETCH}({link})")).collect(), None)
            }
            FETCH => lacks(NEEDS_NETWORK),
            _ if tool.starts_with("mcp__") && on_api => {
                let path = tool["mcp__".len()..].trim_end_matches("__*").replacen("__", "/", 1);
                match self.servers.iter().any(|it| path.split('/').next() == Some(it)) {
                    false => lacks("its server is neither in workflow.toml nor trusted there"),
                    true if self.is_free => given(&path),
                    true => lacks(needs_writes),
                }
            }
            _ if tool.starts_with(char::is_uppercase) && on_api => lacks("only claude-code has it"),
            _ if self.is_free => given(asked),
            _ => lacks(needs_writes),
        }
    }

    /// The requests of a stored run must stay as they were, or it would pay for them again.
    fn give_as_first_released(&self, agent: &mut Agent) {
        let (edits, free, on_claude) = (self.edits, self.is_free, self.host == Host::Claude);
        if agent.tools.is_empty() && !(on_claude && edits == free) {
            agent.tools =
                READING.into_iter().chain(EDITING).chain(["shell"]).map(Into::into).collect();
        }
        let listed = !agent.tools.is_empty();
        agent.tools.retain(|tool| match tool.as_str() {
            tool if READING.contains(&tool) => true,
            tool if EDITING.contains(&tool) => edits,
            FETCH | SEARCH => on_claude,
            tool if tool.starts_with(char::is_uppercase) || tool.starts_with("mcp__") => {
                on_claude && free
            }
            _ => free,
        });
        if listed && agent.tools.is_empty() {
            agent.tools = READING.map(String::from).into();
        }
        let writes = agent.tools.iter().any(|it| EDITING.contains(&it.as_str()) || it == "shell");
        agent.permissions = match agent.tools.is_empty() && !edits {
            true => Permissions::Read,
            false if writes => Permissions::Write,
            false => Permissions::None,
        };
    }
}

/// Applies a call's `disallowedTools` and `bashCommandClamp`, or refuses the call.
pub(super) fn restrict(agent: &mut Agent, wish: &Wish<'_>, host: Host) -> Result<()> {
    let refuse = |why: &str| Err(Error::new(ErrorKind::Invalid, why));
    let (denied, is_limited) = (&wish.denied, !wish.denied.is_empty() || wish.clamp.is_some());
    if is_limited && matches!(host, Host::Codex | Host::Command) {
        return refuse(
            "this model brings its own tools, so `disallowedTools` and `bashCommandClamp` cannot be kept",
        );
    }
    // No part of a tool can be denied for sure: `rm` may be called by a script. So all of it is.
    agent.tools.retain(|tool| !denied.iter().any(|rule| is_denied(tool, rule)));
    let Some(clamp) = wish.clamp else { return Ok(()) };
    if clamp.iter().any(|rule| tool_of(rule) != "shell" || !scope(rule).ends_with(')')) {
        return refuse("`bashCommandClamp` takes rules such as \"Bash(git log:*)\"");
    }
    let (shells, others): (Vec<_>, _) =
        agent.tools.drain(..).partition(|it| tool_of(it) == "shell");
    if host == Host::Claude && !shells.is_empty() && !clamp.is_empty() {
        return refuse(
            "claude-code runs any command that only reads, so `bashCommandClamp` cannot be kept; use a model API, or disallow Bash",
        );
    }
    agent.tools = others;
    for shell in shells {
        let name = if shell.starts_with(LOOKING) { LOOKING } else { "Bash" };
        let within = clamp.iter().filter(|rule| ["", scope(rule)].contains(&scope(&shell)));
        agent.tools.extend(within.map(|rule| format!("{name}{}", scope(rule))));
    }
    Ok(())
}
