//! Keeps a workspace's work going when its master agent fills its context or loses its terminal.
//!
//! Running state is one row of the store, lasting knowledge is Markdown in the git repository
//! `ops/`, and work is delegated through [`supervise`](crate::supervise). Every call blocks, so in
//! async code use `spawn_blocking`.
//!
//! ```no_run
//! use workflow_harness::ops::{Caller, Flavor, Ops, TrackState};
//! use workflow_runtime::{RuntimeId, Sqlite};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let store = Sqlite::open(Sqlite::DEFAULT_PATH)?;
//! let ops = Ops::new(".", store, RuntimeId::default(), Caller::Person("ada".into()))?;
//! ops.init(Flavor::ClaudeCode)?;
//! ops.propose("orders", "Paginate orders", &["backend".into()])?;
//! ops.advance("orders", TrackState::Active, None)?;
//! print!("{}", ops.boot()?);
//! # Ok(()) }
//! ```

mod archive;
mod boot;
mod challenge;
mod charter;
mod doctor;
mod error;
mod handoff;
mod hooks;
mod knowledge;
mod ledger;
mod master;
mod memory;
mod probes;
mod process;
mod recover;
mod role;
mod state;
mod succession;
mod terminal;
mod track;
mod work;

pub use archive::{Archive, Hit};
pub use challenge::{Answers, QUESTIONS, Recall};
pub use charter::Flavor;
pub use doctor::{Alert, AlertKind};
pub use error::{Error, ErrorKind, Result};
pub use handoff::Notes;
pub use hooks::{Hook, REFLOG_MARKER};
pub use knowledge::Knowledge;
pub use ledger::Ledger;
pub use master::{Master, Standing};
pub use memory::{Pointer, Promotion, Replaces};
pub use process::{Presence, Process};
pub use recover::{Recovered, Recovery};
pub use role::{Role, Switch};
pub use terminal::{Handle, Launch, Link, Terminal};
pub use track::{Track, TrackState};
pub use work::{Progress, Work};

use error::{invalid, refuse_if};
use std::path::{Path, PathBuf};
use std::{collections::BTreeMap, ffi::OsString, fmt, sync::Arc, time::SystemTime};
use workflow_runtime::ext::AGENT_MARKER;
use workflow_runtime::{RuntimeId, Store};

/// The workspace's folder of lasting knowledge.
const FOLDER: &str = "ops";
/// How the agent marker's value begins in a master. Its workers get a value of their own.
const MASTER_MARK: &str = "master:";

/// Who asks for a change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Caller {
    /// A person, by name.
    Person(String),
    /// A master, by [`Master::id`].
    Master(String),
    /// Any other agent. It may only read.
    Agent,
}

impl Caller {
    /// The agent that this process belongs to, going by its environment; `None` for a person.
    pub fn agent() -> Option<Self> {
        let marker = std::env::var(AGENT_MARKER).unwrap_or_default();
        if let Some(id) = marker.strip_prefix(MASTER_MARK) {
            return Some(Self::Master(id.into()));
        }
        // The last two are set by coding agents that somebody started by hand.
        let marks = [AGENT_MARKER, "CLAUDECODE", "CODEX_THREAD_ID"];
        marks.iter().any(|name| std::env::var_os(name).is_some()).then_some(Self::Agent)
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Person(name) => f.write_str(name),
            Self::Master(id) => write!(f, "master {id}"),
            Self::Agent => f.write_str("an agent"),
        }
    }
}

/// A workspace, as one caller sees and changes it.
pub struct Ops {
    root: PathBuf,
    store: Arc<dyn Store>,
    runtime: RuntimeId,
    caller: Caller,
    variables: Vec<(OsString, OsString)>,
    terminals: BTreeMap<String, Box<dyn Terminal>>,
    knowledge: Box<dyn Knowledge>,
    ledger: Option<Box<dyn Ledger>>,
    archive: Option<Box<dyn Archive>>,
}

impl Ops {
    /// The workspace in the directory `root`, whose delegated runs belong to `runtime`.
    pub fn new(
        root: impl AsRef<Path>,
        store: impl Store,
        runtime: RuntimeId,
        caller: Caller,
    ) -> Result<Self> {
        let root = root.as_ref().canonicalize().map_err(error::at(root.as_ref()))?;
        let ops = Self {
            knowledge: Box::new(knowledge::GitFolder(root.join(FOLDER))),
            root,
            store: Arc::new(store),
            runtime,
            caller,
            variables: Vec::new(),
            terminals: BTreeMap::new(),
            ledger: None,
            archive: None,
        };
        Ok(ops.terminal("tmux", terminal::Tmux).terminal("process", terminal::Plain))
    }

    /// The root of the workspace that `directory` is in.
    pub fn find(directory: &Path) -> Result<&Path> {
        let is_root = |it: &&Path| it.join(FOLDER).join(charter::FILE).is_file();
        let missing = || invalid("this directory is in no workspace; make one with `ops init`");
        directory.ancestors().find(is_root).ok_or_else(missing)
    }

    /// Adds a kind of terminal for the charter to name, besides `tmux` and `process`.
    pub fn terminal(mut self, name: &str, terminal: impl Terminal + 'static) -> Self {
        self.terminals.insert(name.into(), Box::new(terminal));
        self
    }

    /// Keeps knowledge here in place of git.
    pub fn knowledge(self, knowledge: impl Knowledge + 'static) -> Self {
        Self { knowledge: Box::new(knowledge), ..self }
    }

    /// Mirrors tracks to this in place of the charter's `ledger` command.
    pub fn ledger(self, ledger: impl Ledger + 'static) -> Self {
        Self { ledger: Some(Box::new(ledger)), ..self }
    }

    /// Searches this in place of the masters' and the runs' transcripts.
    pub fn archive(self, archive: impl Archive + 'static) -> Self {
        Self { archive: Some(Box::new(archive)), ..self }
    }

    /// Sets an environment variable for the masters and monitors that this starts.
    pub fn variable(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }
}

impl fmt::Debug for Ops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ops").field("root", &self.root).finish_non_exhaustive()
    }
}

fn now() -> String {
    humantime::format_rfc3339_seconds(SystemTime::now()).to_string()
}

/// Whether a time from [`now`] is further back than this, or cannot be read.
fn is_older(time: &str, days: u32) -> bool {
    let age = humantime::parse_rfc3339_weak(time).map(|it| it.elapsed().unwrap_or_default());
    age.map_or(true, |age| age.as_secs() > u64::from(days) * 86_400)
}

/// Checks an id that becomes a file's name and a word in answers.
fn check_id(id: &str) -> Result<()> {
    let sound = id.starts_with(char::is_alphanumeric)
        && id.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
        && id.len() <= 100;
    let rule = "use up to 100 bytes of letters, digits, `-`, `_` and `.`, from a letter or digit";
    if sound { Ok(()) } else { Err(invalid(format_args!("{id:?} cannot be an id: {rule}"))) }
}

/// On one line, so that it cannot pass for a heading or another entry.
fn flat(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

fn one_line(what: &str, text: &str) -> Result<String> {
    let (line, how) = (flat(text), "point to a file instead");
    refuse_if!(line.is_empty(), invalid, "{what} is missing");
    refuse_if!(line.chars().count() > 1000, invalid, "{what} is over 1000 characters; {how}");
    Ok(line)
}

fn joined<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|it| it.to_string()));
    if items.is_empty() { "none".into() } else { items.join(", ") }
}

fn bullets<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|it| format!("- {it}")));
    if items.is_empty() { "None.".into() } else { items.join("\n") }
}

/// A variant's name as JSON has it.
fn word(value: impl serde::Serialize) -> String {
    serde_json::json!(value).as_str().unwrap_or_default().into()
}
