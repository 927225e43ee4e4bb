//! Delegation: what a track may dispatch, and what became of it.

use super::error::{conflict, denied, invalid};
use super::state::State;
use super::{AlertKind, Master, Ops, Presence, Process, Result, Track, TrackState};
use super::{flat, joined, word};
use crate::supervise::{Acceptance, Capability, Plan, Publish, Report, statuses};
use serde::{Deserialize, Serialize};
use std::{collections::HashSet, fmt, sync::Arc};
use workflow_runtime::{ErrorKind, RunState, Runner, RuntimeId, Store};

/// One run of `supervise`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Dispatch {
    pub run: String,
    /// Who is to start the run.
    by: Option<Process>,
    /// As last measured, which is all there is once the run is pruned.
    work: Vec<Work>,
    #[serde(skip)]
    pub state: Option<RunState>,
}

/// A dispatched task.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Work {
    /// Its run.
    pub run: String,
    /// Its id.
    pub task: String,
    /// Its repository.
    pub repository: String,
    /// Whether it still holds its track open.
    pub progress: Progress,
    /// Its state in a word or two, with the reason if it is unaccepted.
    pub state: String,
    /// Its latest commit, accepted or not.
    pub commit: Option<String>,
}

/// What a task means for its track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    /// Its run has not ended.
    Open,
    /// Its work is accepted, and published as its task asks.
    Accepted,
    /// Its run ended without that.
    Unaccepted,
    /// A person gave it up.
    Dropped,
}

impl Work {
    pub(super) fn name(&self) -> String {
        format!("{}/{}", self.run, self.task)
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {} ({}", self.name(), self.repository, self.state)?;
        self.commit.iter().try_for_each(|commit| write!(f, ", commit {commit}"))?;
        f.write_str(")")
    }
}

impl Track {
    /// Its tasks, oldest first. An unaccepted one is left out once it has been dispatched again.
    pub(super) fn work(&self) -> Vec<Work> {
        let (mut all, mut later) = (Vec::new(), HashSet::new());
        for work in self.dispatches.iter().flat_map(|it| &it.work).rev() {
            let is_latest = later.insert((&work.repository, &work.task));
            match (work.progress, self.dropped.get(&work.name())) {
                (Progress::Unaccepted, Some(why)) => {
                    let state = format!("dropped by {why}");
                    all.push(Work { progress: Progress::Dropped, state, ..work.clone() });
                }
                (Progress::Unaccepted, None) if !is_latest => {}
                _ => all.push(work.clone()),
            }
        }
        all.reverse();
        all
    }
}

impl Dispatch {
    async fn measure(&mut self, runner: &Runner) -> Result<()> {
        let state = match runner.status(&self.run).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let by = self.by.as_ref().map(Process::presence).transpose()?;
                if by.is_none_or(|it| it == Presence::Gone) {
                    for work in self.work.iter_mut().filter(|it| it.progress == Progress::Open) {
                        (work.progress, work.state) =
                            (Progress::Unaccepted, "its run is gone".into());
                    }
                }
                return Ok(());
            }
            info => info?.state,
        };
        (self.state, self.by) = (Some(state), None);
        let ended = matches!(state, RunState::Completed | RunState::Failed | RunState::Stopped);
        let plan = Plan::deserialize(&runner.input(&self.run).await?["plan"]).map_err(invalid)?;
        let report: Option<Report> = match state {
            RunState::Completed => Some(runner.output(&self.run).await?),
            _ => None,
        };
        // A task can pass its own checks and yet be turned down with others, or at its gate.
        let fits = plan.integration.is_none()
            || report.as_ref().map(|it| &it.integration).is_some_and(|checks| {
                !checks.is_empty() && checks.iter().all(|check| check.passed())
            });
        let unreleased = report.and_then(|it| it.unreleased);
        let statuses = statuses(runner, &self.run).await?;
        for ((work, status), task) in self.work.iter_mut().zip(statuses).zip(&plan.tasks) {
            let is_released = fits && status.published.len() >= task.publish.len();
            let why = match status.acceptance {
                Acceptance::Accepted if is_released => None,
                Acceptance::Accepted => unreleased.as_deref().or(Some("it was not released")),
                Acceptance::Rejected => Some(status.note.as_str()),
                _ => Some(status.state()),
            };
            (work.progress, work.state) = match (ended, why) {
                (false, _) => (Progress::Open, status.state().into()),
                (true, None) => (Progress::Accepted, status.state().into()),
                (true, Some(why)) => {
                    (Progress::Unaccepted, format!("unaccepted: {:.300}", flat(why)))
                }
            };
            work.commit = status.work.map(|it| it.commit);
        }
        Ok(())
    }
}

/// Reads runs from blocking code.
pub(super) fn with_runner<T>(
    store: &Arc<dyn Store>,
    runtime: &RuntimeId,
    read: impl AsyncFnOnce(&Runner) -> Result<T>,
) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        read(&Runner::builder().store(store.clone()).build()?.scope(runtime.clone())).await
    })
}

impl Ops {
    /// Checks a plan against the track and the role, and records it. Gives the id under which to
    /// run [`supervise`](crate::supervise::supervise()), and the plan with the role's prohibitions.
    pub fn dispatch(&self, id: &str, mut plan: Plan) -> Result<(String, Plan)> {
        plan.check()?;
        let mut edit = self.edit()?;
        let mut track = edit.track(id)?.clone();
        self.admit(&edit, &track, &plan, &[TrackState::Active])?;
        plan.prohibited.extend(edit.charter.prohibited(&edit.role.name));
        self.measure([&mut track])?;
        let open = track.work().into_iter().filter(|it| it.progress == Progress::Open);
        let open = HashSet::<_>::from_iter(open.map(|it| it.task));

        let (run, mut work) = (format!("ops.{id}.{}", track.dispatches.len() + 1), Vec::new());
        for task in &plan.tasks {
            if open.contains(&task.id) {
                return Err(conflict(format!("{id} has an open lease for {} already", task.id)));
            }
            let real = task.repo.canonicalize().map_err(super::error::at(&task.repo))?;
            let is_it =
                |name: &&String| self.root.join(name).canonicalize().is_ok_and(|it| it == real);
            let mut allowed =
                track.repositories.iter().filter(|it| edit.charter.repositories.contains(*it));
            let Some(repository) = allowed.find(is_it).cloned() else {
                let (repo, own) = (task.repo.display(), joined(&track.repositories));
                return Err(denied(format_args!(
                    "{repo} is not among the repositories of {id}: {own}"
                )));
            };
            let (run, task, state) = (run.clone(), task.id.clone(), "pending".into());
            work.push(Work {
                run,
                task,
                repository,
                progress: Progress::Open,
                state,
                commit: None,
            });
        }
        let by = Process::of(std::process::id())?;
        track.dispatches.push(Dispatch { run: run.clone(), by, work, state: None });
        self.put(&mut edit, track).map(|_| (run, plan))
    }

    /// Checks that a run of `supervise` may go on: that it is a track's, and is still allowed.
    pub fn check_resume(&self, run: &str, plan: &Plan) -> Result<()> {
        let edit = self.edit()?;
        let track = edit.tracks.values().find(|it| it.dispatches.iter().any(|it| it.run == run));
        let track =
            track.ok_or_else(|| denied(format!("{run} is no track's run; use `ops dispatch`")))?;
        self.admit(&edit, track, plan, &[TrackState::Active, TrackState::Closing])
    }

    /// Notes how a track's tasks stand, so that this is still known when their runs are pruned.
    pub fn settle(&self, id: &str) -> Result<()> {
        let mut edit = self.hold()?;
        let mut track = edit.track(id)?.clone();
        self.measure([&mut track])?;
        edit.tracks.insert(id.into(), track);
        edit.save()
    }

    fn admit(
        &self,
        state: &State,
        track: &Track,
        plan: &Plan,
        states: &[TrackState],
    ) -> Result<()> {
        let (id, role) = (&track.id, &state.role.name);
        if !states.contains(&track.state) {
            return Err(conflict(format!(
                "{id} is {}; only an active track dispatches",
                track.state
            )));
        }
        if state.succession.is_some() {
            return Err(conflict("nothing is dispatched during a succession"));
        }
        // There the run would end with the command, and could start no sandbox for its workers.
        if state.master(&self.caller).map(Master::presence).transpose()? == Some(Presence::Gone) {
            return Err(denied("this is in your sandbox; run the `workflow` command on its own"));
        }
        let prohibited = state.charter.prohibited(role);
        for task in &plan.tasks {
            let publishes = task.publish.iter().map(Publish::capability);
            let mut needed = (!task.writable.is_empty())
                .then_some(Capability::Write)
                .into_iter()
                .chain(publishes);
            if let Some(needed) = needed.find(|it| prohibited.contains(it)).map(word) {
                return Err(denied(format!(
                    "the role {role} may not {needed}, as the task {} would",
                    task.id
                )));
            }
        }
        for kind in
            [AlertKind::DuplicateMaster, AlertKind::StaleHandoff, AlertKind::ArchitectureDrift]
        {
            let concerns = |it: &super::Alert| it.track.as_ref().is_none_or(|it| it == id);
            if let Some(alert) = self.probe(state, kind).into_iter().find(concerns) {
                return Err(conflict(format_args!(
                    "nothing is dispatched under this alert: {alert}"
                )));
            }
        }
        Ok(())
    }

    /// Brings tracks up to date with their runs.
    pub(super) fn measure<'t>(
        &self,
        tracks: impl IntoIterator<Item = &'t mut Track>,
    ) -> Result<()> {
        let dispatches = Vec::from_iter(tracks.into_iter().flat_map(|it| &mut it.dispatches));
        if dispatches.is_empty() {
            return Ok(());
        }
        with_runner(&self.store, &self.runtime, async |runner| {
            for dispatch in dispatches {
                dispatch.measure(runner).await?;
            }
            Ok(())
        })
    }
}
