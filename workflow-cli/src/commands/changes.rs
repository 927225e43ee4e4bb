//! `diff` and `merge`: what a run's isolated steps or supervised tasks have changed.

use super::decide::require_person;
use crate::exit::{Exit, Failure, Outcome};
use crate::text::{self, line};
use crate::{directory, output, session::Session, tree::Tree};
use std::io::{IsTerminal, Write};
use workflow_agents::git::{Git, blocking};
use workflow_agents::worktree::{self, ConflictWith};
use workflow_runtime::{Changes, Error, Runner};

#[derive(clap::Args)]
pub(crate) struct Diff {
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
pub(crate) struct Merge {
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Args)]
struct Target {
    /// The run
    id: String,
    /// Only this step, part of the tree, supervised task or gate
    key: Option<String>,
}

/// The latest work of a step or a task.
pub(crate) struct Part {
    name: String,
    work: Changes,
    /// What a diff covers: the work, and at a gate all else that it would publish.
    pub shown: Changes,
    is_task: bool,
    /// Whether its step has succeeded, or its task is accepted.
    is_good: bool,
}

impl Target {
    async fn parts(&self, session: &mut Session) -> Outcome<(Runner, Vec<Part>)> {
        let (id, runner, mut tree) = (&self.id, session.reader()?, Tree::default());
        let key = self.key.as_deref().map(|key| session.key(id, key));
        directory::moves(&runner.status(id).await?).install();
        #[cfg(feature = "harness")]
        if let Some(tasks) = tasks::parts(&runner, id, key).await? {
            return Ok((runner, tasks));
        }
        tree.update(&runner, id).await?;
        let mut rows = tree.rows(key.unwrap_or_default(), false, &[]);
        if let Some(key) = key {
            let unknown = || Failure::usage(format_args!("run {id} has no step or task {key:?}"));
            let at = rows.iter().position(|row| &*row.key == key).ok_or_else(unknown)?;
            rows = rows.drain(at..=at + rows[at].descendants).collect();
        }
        let parts = rows.into_iter().filter_map(|row| {
            let work = *row.changes.filter(|it| !it.is_empty())?;
            Some(Part {
                name: row.key.to_string(),
                shown: work.clone(),
                work,
                is_task: false,
                is_good: row.error.is_none(),
            })
        });
        let parts = parts.collect();
        Ok((runner, blocking(move || latest(parts)).await.map_err(Error::into_std)?))
    }
}

/// Without the work that a later step has built on, and so includes.
fn latest(mut parts: Vec<Part>) -> workflow_runtime::Result<Vec<Part>> {
    let (mut kept, mut included) = (Vec::new(), std::collections::HashSet::new());
    while let Some(part) = parts.pop() {
        let Changes { repository, base, commit, .. } = &part.work;
        if !included.contains(commit) {
            let commits = Git::at(repository).text(&["rev-list", &format!("{base}..{commit}")])?;
            included.extend(commits.lines().map(str::to_owned));
            kept.push(part);
        }
    }
    kept.reverse();
    Ok(kept)
}

impl Diff {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let (parts, mut stdout) = (self.target.parts(session).await?.1, std::io::stdout());
        if parts.is_empty() {
            output::note("Nothing has been changed.");
        }
        for Part { name, shown: work, .. } in &parts {
            if parts.len() > 1 {
                output::print(&format!(
                    "# {} in {}\n",
                    line(name, 999),
                    line(&work.repository, 999)
                ))?;
            }
            let patch = worktree::diff_bytes(work).await.map_err(Error::into_std)?;
            if stdout.is_terminal() {
                output::print(&text::block(&String::from_utf8_lossy(&patch), ""))?;
            } else if let Err(error) = stdout.write_all(&patch) {
                // `git apply` needs the very bytes. A pager may have quit before the end.
                let has_quit = error.kind() == std::io::ErrorKind::BrokenPipe;
                return if has_quit { Ok(Exit::Done) } else { Err(error.into()) };
            }
        }
        Ok(Exit::Done)
    }
}

impl Merge {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        require_person()?;
        let (_runner, parts) = self.target.parts(session).await?;
        if parts.is_empty() {
            output::note("Nothing has been changed.");
        }
        let mut exit = Exit::Done;
        for Part { name, work, is_task, is_good, .. } in parts {
            let merged = match (is_task, is_good) {
                (true, false) => Err("it is not accepted".into()),
                (false, false) => Err("its step has failed".into()),
                #[cfg(feature = "harness")]
                (true, true) => {
                    tasks::merge(session, &_runner, &self.target.id, &name, work).await?
                }
                _ => blocking(move || merge(&work)).await.map_err(|it| it.to_string()),
            };
            match merged {
                Ok(()) => output::note(format_args!("{} is merged.", line(&name, 999))),
                Err(why) => {
                    output::progress(&text::block(&format!("{name} is not merged: {why}"), ""));
                    exit = Exit::Failed;
                }
            }
        }
        Ok(exit)
    }
}

fn merge(work: &Changes) -> workflow_runtime::Result<()> {
    let conflicts = worktree::merge_blocking(work, None)?.conflicts;
    let with = match conflicts.first().map(|it| it.with) {
        None => return Ok(()),
        Some(ConflictWith::Commit) => "newer commits",
        Some(ConflictWith::Uncommitted) => "what you have not committed",
    };
    let paths = Vec::from_iter(conflicts.iter().map(|it| it.path.as_str()));
    Err(format!("it conflicts with {with} in {}", paths.join(", ")).into())
}

#[cfg(feature = "harness")]
pub(crate) mod tasks {
    use super::*;
    use crate::config::Config;
    use serde::Deserialize;
    use workflow_agents::Models;
    use workflow_harness::supervise::{Plan, Submission, merge_verified, statuses};
    use workflow_runtime::{Memory, RunError};

    /// `None` unless the run is of `supervise`, and the key is one of its tasks or their gates.
    pub async fn parts(
        runner: &Runner,
        id: &str,
        key: Option<&str>,
    ) -> Result<Option<Vec<Part>>, RunError> {
        let Ok(plan) = Plan::deserialize(&runner.input(id).await?["plan"]) else { return Ok(None) };
        let gate = runner.questions(id).await?.into_iter().find(|it| Some(&*it.key) == key);
        let gate = gate.as_ref().and_then(Submission::of);
        let name = gate.as_ref().map(|it| &*it.task).or(key.map(|it| it.trim_start_matches("p1/")));
        let mut tasks = statuses(runner, id).await?;
        tasks.retain(|it| name.is_none_or(|name| it.task == name));
        if tasks.is_empty() {
            return Ok(None);
        }
        let order = plan.order().map_err(Error::into_std)?;
        tasks.sort_by_cached_key(|task| order.iter().position(|it| it.id == task.task));
        let published = match &gate {
            Some(gate) => Some(gate.published().await.map_err(Error::into_std)?),
            None => None,
        };
        let parts = tasks.into_iter().filter_map(|task| {
            let is_good = task.is_accepted();
            let work = gate.as_ref().map(|it| it.work.clone()).or(task.work)?;
            (work.base != work.commit).then_some(Part {
                name: task.task,
                shown: published.as_ref().unwrap_or(&work).clone(),
                work,
                is_task: true,
                is_good,
            })
        });
        Ok(Some(parts.collect()))
    }

    pub async fn merge(
        session: &Session,
        runner: &Runner,
        id: &str,
        task: &str,
        work: Changes,
    ) -> Outcome<Result<(), String>> {
        let plan = Plan::deserialize(&runner.input(id).await?["plan"]).map_err(Failure::failed)?;
        let Some(task) = plan.tasks.into_iter().find(|it| it.id == task) else {
            return Ok(Err("it is not in the plan".into()));
        };
        let checker = Runner::builder().store(Memory::new()).executor(Models::new());
        let checker = checker.provide(session.sandbox(&Config::load()?)?).build()?;
        Ok(checker.run(merge_verified::with(task, work)).await.map_err(|it| it.message().into()))
    }
}
