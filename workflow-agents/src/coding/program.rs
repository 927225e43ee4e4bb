//! How to start a coding agent.

use serde::Deserialize;
use std::{collections::BTreeMap, fmt, path::PathBuf};

/// A program that answers agent calls: it is given the goal on its standard input, and prints the
/// answer. Under the name `claude-code` or `codex`, it says how to start that CLI instead.
///
/// ```
/// use workflow_agents::{Models, Program};
///
/// let models = Models::from_env()
///     .command("shout", Program::new("tr", ["a-z", "A-Z"]).read_only())
///     .command("codex", Program::new("/opt/codex/bin/codex", ["--profile", "ci"]));
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Program {
    /// The program: a name on `PATH`, or a path from the directory that the workflow runs in.
    pub command: Option<String>,
    /// Its arguments.
    pub args: Vec<String>,
    /// Variables to add to its environment.
    pub env: BTreeMap<String, String>,
    /// Whether it is given only those variables.
    pub clear_env: bool,
    /// Whether it changes nothing. Otherwise its steps are writing steps.
    pub read_only: bool,
}

impl Program {
    /// A program with these arguments. No shell reads them.
    pub fn new(command: impl Into<String>, args: impl IntoIterator<Item: Into<String>>) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self { command: Some(command.into()), args, ..Self::default() }
    }

    /// Adds a variable to its environment.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Gives it none of this process's variables.
    #[must_use]
    pub fn clear_env(self) -> Self {
        Self { clear_env: true, ..self }
    }

    /// Declares that it changes nothing. The sandbox then lets it only read.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// A variable as the program will see it.
    pub(super) fn variable(&self, name: &str) -> Option<String> {
        let inherited = || std::env::var(name).ok().filter(|_| !self.clear_env);
        self.env.get(name).cloned().or_else(inherited).filter(|value| !value.is_empty())
    }

    /// The folder in which a CLI keeps its state: that in a `variable`, or else one in its home.
    pub(super) fn home(&self, variable: &str, usual_name: &str) -> Option<PathBuf> {
        let home = || self.variable("HOME").map(PathBuf::from).or_else(std::env::home_dir);
        self.variable(variable).map(PathBuf::from).or_else(|| Some(home()?.join(usual_name)))
    }

    /// The values among its variables that must stay out of what is stored.
    pub(crate) fn secrets(&self) -> impl Iterator<Item = &String> {
        let is_secret = |name: &str| ["KEY", "TOKEN", "SECRET"].iter().any(|it| name.contains(it));
        self.env.iter().filter(move |(name, _)| is_secret(name)).map(|(_, value)| value)
    }
}

// Arguments and variables often carry tokens.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("command", &self.command).finish_non_exhaustive()
    }
}
