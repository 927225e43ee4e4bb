//! Delegation: what a track may dispatch, and what became of it.

use super::AlertKind::{ArchitectureDrift, DuplicateMaster, StaleHandoff};
use super::error::{denied, invalid, refuse_if};
use super::state::State;
use super::{Ops, Presence, Process, Result, Track, TrackState, flat, joined, word};
use crate::supervise::{Acceptance, Capability, Plan, Publish, Report, Task, statuses};
use serde::{Deserialize, Serialize};
use std::{collections::HashSet, fmt};
use workflow_runtime::{ErrorKind, RunState, Runner};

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

    pub(super) fn those(&self, progress: Progress) -> Vec<Work> {
        self.work().into_iter().filter(|it| it.progress == progress).collect()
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
        let (mut fits, mut unreleased) = (plan.integration.is_none(), None);
        if state == RunState::Completed {
            let Report { integration, unreleased: why, .. } = runner.output(&self.run).await?;
            fits |= !integration.is_empty() && integration.iter().all(|check| check.passed());
            unreleased = why;
        }
        let statuses = statuses(runner, &self.run).await?;
        for ((work, status), task) in self.work.iter_mut().zip(statuses).zip(&plan.tasks) {
            // A task can pass its own checks and yet be turned down with others, or at its gate.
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
                (_, Some(why)) => (Progress::Unaccepted, format!("unaccepted: {:.300}", flat(why))),
            };
            work.commit = status.work.map(|it| it.commit);
        }
        Ok(())
    }
}

impl Ops {
    /// Reads runs from blocking code.
    pub(super) fn with_runner<T>(&self, read: impl AsyncFnOnce(&Runner) -> Result<T>) -> Result<T> {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let runner = Runner::builder().store(self.store.clone()).build()?;
            read(&runner.scope(self.runtime.clone())).await
        })
    }

    /// Checks a plan against the track and the role, and records it. Gives the id under which to
    /// run [`supervise`](crate::supervise::supervise()), and the plan with the role's prohibitions.
    pub fn dispatch(&self, id: &str, mut plan: Plan) -> Result<(String, Plan)> {
        plan.check()?;
        let mut edit = self.edit()?;
        let mut track = edit.track(id)?.clone();
        self.admit(&edit, &track, &plan, &[TrackState::Active])?;
        plan.prohibited.extend(edit.prohibited());
        self.measure([&mut track])?;
        let open = track.those(Progress::Open).into_iter().map(|it| it.task);
        let open = HashSet::<_>::from_iter(open);

        let (run, mut work) = (format!("ops.{id}.{}", track.dispatches.len() + 1), Vec::new());
        for task in &plan.tasks {
            let name = &task.id;
            refuse_if!(open.contains(name), conflict, "{id} has an open lease for {name} already");
            let real = task.repo.canonicalize().map_err(super::error::at(&task.repo))?;
            let is_it =
                |name: &&String| self.root.join(name).canonicalize().is_ok_and(|it| it == real);
            let mut allowed =
                track.repositories.iter().filter(|it| edit.charter.repositories.contains(*it));
            let (repo, own) = (task.repo.display(), joined(&track.repositories));
            let outside = || denied(format!("{repo} is not among the repositories of {id}: {own}"));
            let repository = allowed.find(is_it).ok_or_else(outside)?.clone();
            let (run, task, state) = (run.clone(), name.clone(), "pending".into());
            let (progress, commit) = (Progress::Open, None);
            work.push(Work { run, task, repository, progress, state, commit });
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

    fn admit(&self, state: &State, track: &Track, plan: &Plan, from: &[TrackState]) -> Result<()> {
        let (id, is, role) = (&track.id, track.state, &state.role.name);
        refuse_if!(!from.contains(&is), conflict, "{id} is {is}; only an active track dispatches");
        refuse_if!(state.succession.is_some(), conflict, "nothing is dispatched in a succession");
        // There the run would end with the command, and could start no sandbox for its workers.
        let is_sandboxed = state.is_sandboxed(&self.caller)?;
        refuse_if!(is_sandboxed, denied, "this is in your sandbox; run the command on its own");
        let prohibited = state.prohibited();
        for Task { id: task, writable, publish, .. } in &plan.tasks {
            let writes = (!writable.is_empty()).then_some(Capability::Write);
            for needed in writes.into_iter().chain(publish.iter().map(Publish::capability)) {
                let (is_barred, verb) = (prohibited.contains(&needed), word(needed));
                refuse_if!(is_barred, denied, "the role {role} may not {verb}, as {task} would");
            }
        }
        let alerts = [DuplicateMaster, StaleHandoff, ArchitectureDrift];
        for alert in alerts.into_iter().flat_map(|kind| self.probe(state, kind)) {
            let concerns = alert.track.as_ref().is_none_or(|it| it == id);
            refuse_if!(concerns, conflict, "nothing is dispatched under this alert: {alert}");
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
        self.with_runner(async |runner| {
            for dispatch in dispatches {
                dispatch.measure(runner).await?;
            }
            Ok(())
        })
    }
}
