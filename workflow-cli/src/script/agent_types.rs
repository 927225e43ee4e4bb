//! Gives a script's agents their definitions, models and tools, and says what they do not get.

use super::folders::{self, Root};
use super::tools::{self, Rights, Toolset};
use crate::config::Config;
use crate::{output, text::line};
use parking_lot::Mutex;
use regex::Regex;
use serde::Serialize;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};
use workflow_agents::{Models, agent_file::AgentFile};
use workflow_js::{Role, Script};
use workflow_runtime::{Agent, Error, ErrorKind, Permissions, Result, RunError};

const CLAUDE: &str = "claude-code";
const GENERAL: &str = "general-purpose";

pub(super) struct AgentTypes {
    config: Config,
    /// The run's model.
    model: String,
    writes: bool,
    toolset: Toolset,
    /// The script's file, which a text from the store does not know.
    script: Option<PathBuf>,
    /// By the scripts that are loaded: a child brings its own agents.
    shelves: Mutex<HashMap<Vec<PathBuf>, Arc<Shelf>>>,
    project: OnceLock<Vec<Result<String, String>>>,
    models: OnceLock<Models>,
    said: Mutex<HashSet<String>>,
}

/// What has been read of some folders. A run sees one version of each file.
struct Shelf {
    roots: Vec<Root>,
    agents: Mutex<HashMap<String, Option<AgentFile>>>,
    skills: Vec<Skill>,
}

struct Skill {
    name: String,
    file: PathBuf,
    root: Root,
    text: OnceLock<Result<String, String>>,
}

/// What runs an agent's tool loop.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Host {
    Api,
    Claude,
    Codex,
    Command,
}

/// What a call asks for.
#[derive(Clone, Default)]
pub(super) struct Wish<'a> {
    pub name: &'a str,
    pub model: Option<&'a str>,
    pub prompt: &'a str,
    pub links: Vec<&'a str>,
    pub denied: Vec<String>,
    pub clamp: Option<&'a [String]>,
    pub isolated: bool,
    /// Whether its type is one that changes things.
    pub may_write: bool,
}

/// An agent type as `plan` and a new run list it.
#[derive(Serialize)]
pub(crate) struct Listed {
    pub name: String,
    pub model: Option<String>,
    pub tools: Vec<String>,
    /// What it asks for and will not get, each with why.
    pub withheld: Vec<String>,
}

impl AgentTypes {
    pub fn new(
        config: &Config,
        model: Option<&str>,
        writes: bool,
        toolset: Toolset,
        script: Option<PathBuf>,
    ) -> Self {
        let model = model.or(config.models.model.as_deref()).unwrap_or_default().to_owned();
        let (shelves, project, models, said) = Default::default();
        Self {
            config: config.clone(),
            model,
            writes,
            toolset,
            script,
            shelves,
            project,
            models,
            said,
        }
    }

    pub fn agent(&self, role: &Role<'_>) -> Result<Agent> {
        let wish = Wish {
            name: role.name,
            model: role.model,
            prompt: role.prompt,
            links: role.links(),
            denied: role.disallowed_tools.into(),
            clamp: role.bash_command_clamp,
            isolated: role.isolated,
            may_write: false,
        };
        if let Some(mut own) = role.registered() {
            own.model = role.model.and_then(|model| self.model_for(model)).or(own.model);
            return self.restrict(own, &wish);
        }
        let built_in = role.built_in().map(|most| role.agent().map(|agent| (agent, most)));
        let (agent, withheld) =
            self.equip(wish, built_in.transpose()?, &self.shelf(role.scripts))?;
        self.warn(role.name, &withheld);
        Ok(agent)
    }

    /// The types that the script's text names, with what any of its prompts would get them.
    pub fn list(&self, script: &Script) -> Vec<Listed> {
        static NAMED: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"agentType["']?[ \t\n]*:[ \t\n]*["'`]([^"'`$\n]+)["'`]"#)
                .expect("the pattern is sound")
        });
        let named = NAMED.captures_iter(script.text()).filter_map(|it| Some(it.get(1)?.as_str()));
        let (mut names, mut seen) =
            (Vec::from_iter([GENERAL].into_iter().chain(named)), HashSet::new());
        names.retain(|name| seen.insert(*name));
        let shelf = self.shelf(&[]);
        let listed = |name: &str| {
            let wish = Wish { name, prompt: script.text(), ..Wish::default() };
            let built_in = Role::most_of_built_in(name).map(|most| (Agent::new(name), most));
            let (agent, withheld) = self
                .equip(wish, built_in, &shelf)
                .unwrap_or_else(|error| (Agent::new(name), vec![format!("anything: {error}")]));
            let model = agent.model.or(Some(self.model.clone()).filter(|it| !it.is_empty()));
            Listed { name: name.into(), model, tools: agent.tools, withheld }
        };
        names.into_iter().map(listed).collect()
    }

    /// Says each thing once.
    pub fn warn(&self, name: &str, withheld: &[String]) {
        for lack in withheld.iter().map(|lack| format!("{name} will not get {lack}")) {
            if self.said.lock().insert(lack.clone()) {
                output::note(line(&lack, 999));
            }
        }
    }

    /// An agent of the program's own keeps its tools, but for those that the call rules out.
    fn restrict(&self, mut own: Agent, wish: &Wish<'_>) -> Result<Agent> {
        let (host, is_limited) = (self.host(&own), !wish.denied.is_empty() || wish.clamp.is_some());
        if self.toolset != Toolset::First && is_limited {
            tools::restrict(&mut own, wish, host)?;
            if own.tools.is_empty() && host == Host::Claude {
                let message =
                    "on claude-code, only an agent with a list of tools can be denied some";
                return Err(Error::new(ErrorKind::Invalid, message));
            }
        }
        Ok(own)
    }

    fn equip(
        &self,
        mut wish: Wish<'_>,
        built_in: Option<(Agent, Permissions)>,
        shelf: &Shelf,
    ) -> Result<(Agent, Vec<String>)> {
        let file = shelf.agent(wish.name, built_in.is_some(), self.toolset)?;
        let (mut agent, most) = match (file.as_ref().map(|it| it.agent.clone()), built_in) {
            // A file for the default type is how to have agents with no tools at all.
            (Some(agent), _) if agent.tools.is_empty() && agent.name == GENERAL => {
                (agent, Permissions::None)
            }
            (Some(agent), _) if agent.permissions == Permissions::Read => {
                (agent, Permissions::Read)
            }
            (Some(agent), _) => (agent, Permissions::Write),
            (None, Some(built_in)) => built_in,
            (None, None) => {
                let message = format_args!(
                    "the agentType {:?} is not general-purpose, Explore, Plan or an agent in \
                     .claude/agents/ or in a plugin",
                    wish.name
                );
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        };
        // An agent file's bare `haiku` has been read as Claude Code's.
        let own = || self.model_for(agent.model.as_deref()?.trim_start_matches("claude-code/"));
        agent.model = wish.model.map_or_else(own, |model| self.model_for(model));
        if most == Permissions::None {
            return Ok((self.restrict(agent, &wish)?, Vec::new()));
        }
        wish.may_write = most == Permissions::Write;
        wish.denied.extend(
            file.iter().flat_map(|it| it.denied.clone()).filter(|_| agent.tools.is_empty()),
        );
        let (host, model) = (self.host(&agent), agent.model.clone().unwrap_or(self.model.clone()));
        let models = || Models::from_env().config(self.config.models.clone());
        let is_free = wish.may_write && self.writes;
        let rights = Rights {
            toolset: self.toolset,
            host,
            edits: is_free || (wish.may_write && (wish.isolated || agent.isolated)),
            is_free,
            has_network: self.config.sandbox.network_allowed().unwrap_or(is_free),
            can_search: &|| self.models.get_or_init(models).has_web_search(&model),
            servers: self.config.models.mcp.keys().map(String::as_str).collect(),
            trusted: &self.config.trusted,
        };
        let mut withheld = rights.give(&mut agent, &wish)?;
        if self.toolset != Toolset::First {
            let unused = file.iter().flat_map(|it| &it.unused);
            withheld.extend(
                unused.map(|field| {
                    format!("its `{field}`: only Claude Code's own sessions have that")
                }),
            );
            let skills = file.as_ref().map_or(&[][..], |it| &it.skills);
            withheld.extend(self.instruct(&mut agent, &wish, skills, host, shelf));
        }
        Ok((agent, withheld))
    }

    /// Adds `CLAUDE.md`, and the skills that its file or its prompt names. Gives those that it lacks.
    fn instruct(
        &self,
        agent: &mut Agent,
        wish: &Wish<'_>,
        listed: &[String],
        host: Host,
        shelf: &Shelf,
    ) -> Vec<String> {
        let bare = |name: &'_ String| name.rsplit(':').next().unwrap_or_default().to_owned();
        let (listed, mut lacking) = (Vec::from_iter(listed.iter().map(bare)), Vec::new());
        let own = agent.instructions.clone();
        let mut add = |title: &str, text: &Result<String, String>| match text {
            Ok(text) => agent.instructions += &format!("\n\n# {title}\n\n{text}"),
            Err(why) => lacking.push(format!("{title}: {why}")),
        };
        // A coding agent reads its own.
        if host == Host::Api && !["Explore", "Plan"].contains(&wish.name) {
            let project = self.project.get_or_init(folders::project_instructions);
            project.iter().for_each(|text| add("CLAUDE.md", text));
        }
        for Skill { name, file, root, text } in &shelf.skills {
            if listed.contains(name) || names_skill(wish.prompt, name) || names_skill(&own, name) {
                let folder = file.parent().unwrap_or(file).display();
                let read = || folders::text(file).map(|text| root.expand(&text));
                add(&format!("The skill {name}, in {folder}"), text.get_or_init(read));
            }
        }
        let missing = listed.iter().filter(|name| shelf.skills.iter().all(|it| it.name != **name));
        lacking.extend(missing.map(|name| format!("the skill {name}: it is not found")));
        lacking
    }

    fn shelf(&self, children: &[PathBuf]) -> Arc<Shelf> {
        let mut shelves = self.shelves.lock();
        if let Some(known) = shelves.get(children) {
            return known.clone();
        }
        let roots = folders::roots(&Vec::from_iter(self.script.iter().chain(children).cloned()));
        let (mut skills, mut seen) = (Vec::new(), HashSet::new());
        for root in &roots {
            let new = root.skills().into_iter().filter(|(name, _)| seen.insert(name.clone()));
            skills.extend(new.map(|(name, file)| Skill {
                name,
                file,
                root: root.clone(),
                text: OnceLock::new(),
            }));
        }
        let shelf = Arc::new(Shelf { roots, agents: Mutex::default(), skills });
        shelves.entry(children.into()).or_insert(shelf).clone()
    }

    /// What a script's `model` stands for; `None` for the run's own. A bare `sonnet` must not take
    /// a run to another provider than the one that was chosen for it.
    fn model_for(&self, name: &str) -> Option<String> {
        let workflow_agents::Config { aliases, commands, .. } = &self.config.models;
        let known = aliases.contains_key(name) || commands.contains_key(name);
        if known || name.contains('/') || [CLAUDE, "codex"].contains(&name) {
            return Some(name.into());
        }
        let provider = self.provider(&self.model);
        let fits = provider == CLAUDE || (provider == "anthropic" && name.starts_with("claude-"));
        (fits && name != "inherit").then(|| format!("{provider}/{name}"))
    }

    fn provider<'a>(&'a self, model: &'a str) -> &'a str {
        let model = self.config.models.unalias(model).unwrap_or(model);
        model.split('/').next().unwrap_or(model)
    }

    fn host(&self, agent: &Agent) -> Host {
        match self.provider(agent.model.as_deref().unwrap_or(&self.model)) {
            CLAUDE => Host::Claude,
            "codex" => Host::Codex,
            name if self.config.models.commands.contains_key(name) => Host::Command,
            _ => Host::Api,
        }
    }
}

/// Whether a prompt has `/NAME`, `/PLUGIN:NAME`, "NAME skill" or "skill NAME".
fn names_skill(prompt: &str, name: &str) -> bool {
    let is_in_name = |c: char| c.is_alphanumeric() || "-_".contains(c);
    let is_filler = |c: char| " `'\"*".contains(c);
    prompt.match_indices(name).any(|(at, _)| {
        let (before, after) = (&prompt[..at], &prompt[at + name.len()..]);
        if before.ends_with(is_in_name) || after.starts_with(is_in_name) || after.starts_with('/') {
            return false;
        }
        let before = before.strip_suffix(':').map_or(before, |it| it.trim_end_matches(is_in_name));
        let is_command =
            before.strip_suffix('/').is_some_and(|it| !it.ends_with(|c| is_in_name(c) || c == '.'));
        is_command
            || after.trim_start_matches(is_filler).starts_with("skill")
            || before.trim_end_matches(is_filler).ends_with("skill")
    })
}

impl Shelf {
    fn agent(&self, name: &str, is_built_in: bool, toolset: Toolset) -> Result<Option<AgentFile>> {
        let mut known = self.agents.lock();
        if let Some(file) = known.get(name) {
            return Ok(file.clone());
        }
        let plugin = name.split_once(':').map(|it| it.0);
        let mut roots =
            Vec::from_iter(self.roots.iter().filter(|it| it.plugin.is_none() || !is_built_in));
        if toolset != Toolset::First {
            roots.sort_by_key(|root| plugin.is_none() || root.plugin.as_deref() != plugin);
        }
        // Another plugin's agent of that name is not the one that is meant.
        roots.retain(|it| {
            plugin.is_none() || [None, Some(""), plugin].contains(&it.plugin.as_deref())
        });
        let names = Vec::from_iter([name].into_iter().chain(name.rsplit_once(':').map(|it| it.1)));
        let find = |root: &&Root| {
            let folder = root.path.join("agents");
            let found = match is_built_in {
                true => AgentFile::named(&folder, name),
                false => AgentFile::find(&folder, &names),
            };
            let expand = |mut file: AgentFile| {
                file.agent.instructions = root.expand(&file.agent.instructions);
                file
            };
            found.map(|file| file.map(expand)).transpose()
        };
        let found = roots.iter().find_map(find).transpose().map_err(RunError::into_inner)?;
        Ok(known.entry(name.into()).or_insert(found).clone())
    }
}
