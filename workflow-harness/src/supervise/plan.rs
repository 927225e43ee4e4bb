//! What is to be done: the tasks, as a file or a program states them.

use super::{Capability, context::root_at, scope::Globs, targets};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::{fmt, time::Duration};
use workflow_runtime::{Effort, Error, ErrorKind, Result};

const MOST_TASKS: usize = 10_000;
const MOST_ATTEMPTS: u32 = 100;
/// The longest message that is sent to a worker.
pub(super) const MOST_BRIEF_BYTES: usize = 500_000;

/// A set of tasks, in one repository or several.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Plan {
    /// The tasks.
    #[serde(rename = "task", default)]
    pub tasks: Vec<Task>,
    /// What must pass over all the accepted work together, before anything is published.
    #[serde(default)]
    pub integration: Option<Integration>,
    /// What none of its tasks may do, whatever their repositories allow.
    #[serde(default)]
    pub prohibited: BTreeSet<Capability>,
}

/// One piece of work in one repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Task {
    /// Its name: letters, digits, `-`, `_` and `.`.
    pub id: String,
    /// The root of its repository.
    pub repo: PathBuf,
    /// What the worker is to do.
    pub goal: String,
    /// Who does it.
    pub worker: Worker,
    /// Globs of the paths that it may change.
    pub writable: Vec<String>,
    /// `sh` lines that must pass, after the repository's own.
    #[serde(default)]
    pub verify: Vec<String>,
    /// The tasks that must be accepted first.
    #[serde(default)]
    pub after: Vec<String>,
    /// Why it is dispatched, for the record.
    #[serde(default)]
    pub reason: Option<String>,
    /// How often the worker may be started; 3 unless set.
    #[serde(default = "default_attempts")]
    pub attempts: u32,
    /// The most dollars for its worker and reviewers together.
    #[serde(default)]
    pub max_usd: Option<f64>,
    /// How long each start of a worker, a reviewer or a command may take; an hour unless set.
    #[serde(default = "default_deadline", with = "duration")]
    pub deadline: Duration,
    /// None, one for all three lenses, or one each for general, regression, and contract and scope.
    #[serde(default, deserialize_with = "one_or_many")]
    pub reviewers: Vec<Worker>,
    /// What is done with the accepted commit, in order.
    #[serde(default, deserialize_with = "one_or_many")]
    pub publish: Vec<Publish>,
    /// How hard its worker thinks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub effort: Option<Effort>,
    /// Its worker's tools, in place of those for files and the shell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<String>>,
    /// The branch, tag or commit that it starts at, in place of the repository's HEAD.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
}

/// Who does a task or reviews it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a model's name, or { command = [..] }")]
pub enum Worker {
    /// Any model name.
    Model(String),
    /// A program, which needs an executor that [`equip`](super::equip) has prepared.
    Command {
        /// The program and its arguments. No shell reads them.
        command: Vec<String>,
    },
}

/// A way to make accepted work take effect.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
#[serde(expecting = "{ merge = BRANCH }, { push = REMOTE, branch = BRANCH }, \
    { pull_request = BRANCH, push = REMOTE, branch = BRANCH } or { deploy = LINE }")]
#[non_exhaustive]
pub enum Publish {
    /// Merges it into a local branch.
    Merge {
        /// The branch, which must exist.
        merge: String,
    },
    /// Pushes it, without force.
    Push {
        /// The remote.
        push: String,
        /// The branch there.
        branch: String,
    },
    /// Pushes it, and opens a pull request with `gh`.
    PullRequest {
        /// The branch that it asks to be merged into.
        pull_request: String,
        /// The remote.
        push: String,
        /// The branch there that it is pushed to.
        branch: String,
    },
    /// Runs a command in a fresh worktree of it.
    Deploy {
        /// A `sh` line.
        deploy: String,
    },
}

/// The check across repositories.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Integration {
    /// `sh` lines, run in a directory that has a copy of each repository under its folder's name.
    pub verify: Vec<String>,
    /// How long each may take; an hour unless set.
    #[serde(default = "default_deadline", with = "duration")]
    pub deadline: Duration,
}

impl Plan {
    /// A plan of these tasks.
    pub fn new(tasks: impl IntoIterator<Item = Task>) -> Self {
        Self { tasks: tasks.into_iter().collect(), ..Self::default() }
    }

    /// Reads and [checks](Self::check) the text of a task file that is in `directory`.
    pub fn from_toml(text: &str, directory: &Path) -> Result<Self> {
        let mut plan: Self = crate::files::from_toml(text).map_err(invalid)?;
        let directory = std::path::absolute(directory)?;
        let mut roots = HashMap::new();
        for task in &mut plan.tasks {
            let repo = directory.join(&task.repo);
            let known = roots.entry(repo).or_insert_with_key(|repo| root_at(repo)).clone();
            task.repo = known.map_err(|error| error.context(format_args!("task `{}`", task.id)))?;
            for worker in task.reviewers.iter_mut().chain([&mut task.worker]) {
                if let Worker::Command { command } = worker
                    && let Some(program) = command.first_mut().filter(|it| it.contains('/'))
                {
                    *program = directory.join(&*program).to_string_lossy().into_owned();
                }
            }
        }
        plan.check()?;
        for (repo, tasks) in plan.by_repository() {
            targets::check(repo, &targets::Wanted::of(&tasks))?;
        }
        Ok(plan)
    }

    pub(super) fn by_repository(&self) -> BTreeMap<&Path, Vec<&Task>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        self.tasks.iter().for_each(|task| all.entry(task.repo.as_path()).or_default().push(task));
        all
    }

    /// Refuses a plan that cannot be carried out: unknown ids, cycles, duplicates, bad globs.
    pub fn check(&self) -> Result<()> {
        self.order().map(drop)
    }

    /// The tasks, each after those that it depends on.
    pub fn order(&self) -> Result<Vec<&Task>> {
        if !(1..=MOST_TASKS).contains(&self.tasks.len()) {
            return Err(invalid(format_args!("a plan needs from 1 to {MOST_TASKS} [[task]]s")));
        }
        if self.integration.as_ref().is_some_and(|it| it.verify.is_empty() || blank(&it.verify)) {
            return Err(invalid("the integration check needs commands to `verify` with"));
        }
        let (mut by_id, mut by_work) = (HashMap::new(), HashMap::new());
        for (index, task) in self.tasks.iter().enumerate() {
            let Task { id, repo, goal, worker, writable, after, .. } = task;
            task.check().map_err(|error| error.context(format_args!("task `{id}`")))?;
            if by_id.insert(id, index).is_some() {
                return Err(invalid(format_args!("two tasks have the id `{id}`")));
            }
            if let Some(first) = by_work.insert((repo, goal, worker, writable, after), id) {
                return Err(invalid(format_args!("task `{id}` is a duplicate of `{first}`")));
            }
        }

        let mut missing: Vec<_> = self.tasks.iter().map(|task| task.after.len()).collect();
        let mut dependents = vec![Vec::new(); missing.len()];
        for (index, Task { id, after, .. }) in self.tasks.iter().enumerate() {
            for input in after {
                let unknown = || invalid(format!("task `{id}` is after `{input}`, an unknown id"));
                dependents[*by_id.get(input).ok_or_else(unknown)?].push(index);
            }
        }
        let mut order: Vec<_> = (0..missing.len()).filter(|&it| missing[it] == 0).collect();
        let mut done = 0;
        while let Some(&index) = order.get(done) {
            for &dependent in &dependents[index] {
                missing[dependent] -= 1;
                order.extend((missing[dependent] == 0).then_some(dependent));
            }
            done += 1;
        }
        if let Some(stuck) = missing.iter().position(|&inputs| inputs > 0) {
            // Each stuck task has a stuck input, so following those comes round in the end.
            let next = |&at: &usize| {
                self.tasks[at].after.iter().map(|id| by_id[id]).find(|&it| missing[it] > 0)
            };
            let mut walk = std::iter::successors(Some(stuck), next).skip(missing.len());
            let first = walk.next().unwrap_or(stuck);
            let cycle = [first].into_iter().chain(walk.take_while(|&it| it != first));
            let ids: Vec<_> = cycle.chain([first]).map(|it| &*self.tasks[it].id).collect();
            return Err(invalid(format_args!("the tasks form a cycle: {}", ids.join(" after "))));
        }
        Ok(order.into_iter().map(|index| &self.tasks[index]).collect())
    }
}

impl Task {
    /// A task that may change nothing yet, with the default limits.
    pub fn new(
        id: impl Into<String>,
        repo: impl Into<PathBuf>,
        goal: impl Into<String>,
        worker: Worker,
    ) -> Self {
        Self {
            id: id.into(),
            repo: repo.into(),
            goal: goal.into(),
            worker,
            writable: Vec::new(),
            verify: Vec::new(),
            after: Vec::new(),
            reason: None,
            attempts: default_attempts(),
            max_usd: None,
            deadline: default_deadline(),
            reviewers: Vec::new(),
            publish: Vec::new(),
            effort: None,
            tools: None,
            base: None,
        }
    }

    fn check(&self) -> Result<()> {
        let need = |met: bool, what: &str| if met { Ok(()) } else { Err(invalid(what)) };
        let is_name = self.id.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c));
        let is_name = is_name && (1..=100).contains(&self.id.len());
        need(is_name, "an id is up to 100 bytes of letters, digits, `-`, `_` and `.`")?;
        need(!self.goal.trim().is_empty(), "its goal is empty")?;
        let most = MOST_BRIEF_BYTES / 2;
        need(self.goal.len() <= most, &format!("its goal is over {most} bytes"))?;
        let attempts = format!("`attempts` must be from 1 to {MOST_ATTEMPTS}");
        need((1..=MOST_ATTEMPTS).contains(&self.attempts), &attempts)?;
        need(!blank(&self.verify), "one of its `verify` commands is empty")?;
        need(matches!(self.reviewers.len(), 0 | 1 | 3), "name one reviewer, or three")?;
        let is_money = |usd: f64| usd.is_finite() && usd > 0.0;
        need(self.max_usd.is_none_or(is_money), "`max_usd` must be above zero")?;
        for worker in self.reviewers.iter().chain([&self.worker]) {
            let name = match worker {
                Worker::Model(name) => Some(name),
                Worker::Command { command } => command.first(),
            };
            need(name.is_some_and(|it| !it.trim().is_empty()), "a worker or reviewer is empty")?;
        }
        for publish in &self.publish {
            let words = match publish {
                Publish::Merge { merge: word } | Publish::Deploy { deploy: word } => [word; 3],
                Publish::Push { push, branch } => [push, branch, branch],
                Publish::PullRequest { pull_request, push, branch } => [pull_request, push, branch],
            };
            let sound = words.iter().all(|it| !it.trim().is_empty() && !it.starts_with('-'));
            need(sound, "a value in `publish` is empty or begins with `-`")?;
        }
        let is_command = matches!(self.worker, Worker::Command { .. });
        need(!is_command || self.tools.is_none(), "a command cannot be given `tools`")?;
        Globs::new(&self.writable).map(drop)
    }
}

pub(super) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub(super) fn blank(commands: &[String]) -> bool {
    commands.iter().any(|command| command.trim().is_empty())
}

fn default_attempts() -> u32 {
    3
}

pub(super) fn default_deadline() -> Duration {
    Duration::from_secs(3600)
}

fn one_or_many<'de, D, T>(from: D) -> Result<Vec<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: DeserializeOwned,
{
    // An untagged enum would lose the message that says what an item looks like.
    let items = match serde_json::Value::deserialize(from)? {
        serde_json::Value::Array(items) => items,
        item => vec![item],
    };
    items.into_iter().map(|item| T::deserialize(item).map_err(serde::de::Error::custom)).collect()
}

/// A length of time as text, such as `30m`, or as whole seconds.
mod duration {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};
    use std::time::Duration;

    const EXPECTED: &str = "write a length of time, such as \"30m\" or \"1h 30m\"";

    pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&humantime::format_duration(*duration))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        let read = match serde_json::Value::deserialize(from)? {
            serde_json::Value::String(text) => humantime::parse_duration(&text).ok(),
            other => other.as_u64().map(Duration::from_secs),
        };
        read.filter(|it| !it.is_zero()).ok_or_else(|| D::Error::custom(EXPECTED))
    }
}
