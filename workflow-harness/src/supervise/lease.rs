//! A task's lease, its states, and how they are recorded and read back.

use super::{Failure, Plan, acceptance::Accepted, plan::Task};
use futures_util::TryStreamExt;
use serde::{Deserialize, Serialize};
use std::{collections::HashMap, fmt};
use workflow_runtime::{Changes, Ctx, Error, Event, Result, RunError, RunState, Runner};
use workflow_runtime::{Spend, StepCtx, step};

/// How the label of a step that records a [`Status`] begins.
const LABEL: &str = "task ";

/// Where a lease stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeaseState {
    /// Its terms are fixed.
    Issued,
    /// The worker is at work.
    Running,
    /// The worker claims to be done.
    Submitted,
    /// The work goes back to the worker.
    ChangesRequested,
    /// The evidence holds.
    Accepted,
    /// It ended without acceptable work.
    Failed,
    /// The worker outlived its deadline.
    Expired,
    /// Its run was stopped.
    Cancelled,
    /// It has ended, and its processes and worktrees are gone. Its commits stay, and if they are
    /// sent back before they are published, it opens again.
    Reaped,
}

impl LeaseState {
    /// Whether a lease may go straight from this state to `next`.
    pub fn leads_to(self, next: Self) -> bool {
        use LeaseState::*;
        matches!(
            (self, next),
            (Issued | ChangesRequested, Running)
                | (Running, Submitted | ChangesRequested | Expired)
                | (Submitted, Accepted | ChangesRequested)
                | (Reaped, ChangesRequested)
                | (ChangesRequested, Submitted)
                | (Issued | Running | Submitted | ChangesRequested, Failed | Cancelled)
                | (Accepted | Failed | Expired | Cancelled, Reaped)
        )
    }
}

/// What has been decided about a task's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Acceptance {
    /// Nothing yet.
    #[default]
    Pending,
    /// It is accepted.
    Accepted,
    /// The worker is to try again.
    ChangesRequested,
    /// It is not accepted, and nobody will try again.
    Rejected,
    /// The evidence does not settle it.
    NeedsPerson,
}

/// A task at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The task's id.
    pub task: String,
    /// What has been decided.
    pub acceptance: Acceptance,
    /// Each state that its lease has been in. There is none until it is dispatched.
    pub lease: Vec<LeaseState>,
    /// How often its worker has been started.
    pub attempts: u32,
    /// Its repository, base and latest commit, accepted or not.
    pub work: Option<Changes>,
    /// What its worker and reviewers have cost.
    pub spent: Spend,
    /// The class of its latest failure.
    pub failure: Option<Failure>,
    /// One line on why it stands so.
    pub note: String,
    /// How the repository differed from its descriptor or its commit.
    pub drift: Vec<String>,
    /// What has been published of it.
    pub published: Vec<String>,
    /// What the worker said, if the task only reads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answer: Option<String>,
}

impl Status {
    pub(super) fn new(task: &Task) -> Self {
        Self { task: task.id.clone(), ..Self::default() }
    }

    /// Whether a step with this label records a status, and so whether a run has any to read.
    pub fn is_label(label: &str) -> bool {
        label.starts_with(LABEL)
    }

    /// Whether its work is accepted.
    pub fn is_accepted(&self) -> bool {
        self.acceptance == Acceptance::Accepted
    }

    /// Whether it has a lease that has not ended.
    pub fn is_open(&self) -> bool {
        self.lease.last().is_some_and(|state| state.leads_to(LeaseState::Cancelled))
    }

    /// Its state in a word or two.
    pub fn state(&self) -> &'static str {
        let lease = self.lease.iter().rfind(|state| **state != LeaseState::Reaped);
        match (lease, self.acceptance) {
            (Some(LeaseState::Cancelled), _) => "cancelled",
            (Some(LeaseState::Expired), _) => "expired",
            (_, Acceptance::NeedsPerson) => "needs a person",
            (None, Acceptance::Rejected) => "not started",
            (None, _) => "pending",
            (_, Acceptance::Rejected) => "rejected",
            (Some(LeaseState::Issued), _) => "issued",
            (Some(LeaseState::Running), _) => "running",
            (Some(LeaseState::Submitted), _) => "submitted",
            (Some(LeaseState::ChangesRequested), _) => "changes requested",
            (Some(LeaseState::Accepted), _) => "accepted",
            (Some(LeaseState::Failed | LeaseState::Reaped), _) => "rejected",
        }
    }

    /// Moves the lease on. Only [`accept`](Self::accept) can take it to `Accepted`.
    pub(super) fn advance(&mut self, next: LeaseState) -> Result<()> {
        let allowed = self.lease.last().map_or(next == LeaseState::Issued, |it| it.leads_to(next));
        if !allowed || next == LeaseState::Accepted {
            return Err(format!("a lease that is {} cannot become {next:?}", self.state()).into());
        }
        self.lease.push(next);
        self.acceptance = match next {
            LeaseState::ChangesRequested => Acceptance::ChangesRequested,
            LeaseState::Failed | LeaseState::Expired => Acceptance::Rejected,
            LeaseState::Reaped => self.acceptance,
            _ => Acceptance::Pending,
        };
        Ok(())
    }

    pub(super) fn accept(&mut self, proof: Accepted) -> Result<()> {
        let submitted = self.lease.last() == Some(&LeaseState::Submitted);
        if !submitted || self.work.as_ref().is_none_or(|work| work.commit != proof.commit()) {
            return Err("the acceptance is not for the commit that was submitted".into());
        }
        self.lease.push(LeaseState::Accepted);
        (self.acceptance, self.failure, self.note) = (Acceptance::Accepted, None, proof.grounds());
        self.advance(LeaseState::Reaped)
    }

    /// Ends the task without accepted work.
    pub(super) fn reject(&mut self, failure: Failure, note: impl fmt::Display) -> Result<()> {
        (self.failure, self.note) = (Some(failure), note.to_string());
        self.acceptance = Acceptance::Rejected;
        if self.is_open() {
            let expired = failure == Failure::Deadline;
            self.advance(if expired { LeaseState::Expired } else { LeaseState::Failed })?;
            self.advance(LeaseState::Reaped)?;
        }
        Ok(())
    }

    pub(super) async fn record(&self, ctx: &mut Ctx) -> Result<()> {
        let state = if self.published.is_empty() { self.state() } else { "published" };
        record(ctx, self).label(format!("{LABEL}{state}")).await.map(drop)
    }
}

/// A step and not an emitted value, which would be left out when a task comes to a state again.
#[step(read_only, __digest = 0x7b4eced7013e25a16d6244122d01dd26_u128)]
async fn record(_ctx: &StepCtx, status: &Status) -> Result<Status> {
    Ok(status.clone())
}

/// The latest status of each task of a run, whether it is live, dead or done.
///
/// Tasks that have yet to start are listed too, if the run is of [`supervise`](super::supervise())
/// itself and not of a workflow that calls it.
pub async fn statuses(runner: &Runner, run: &str) -> Result<Vec<Status>, RunError> {
    let stopped = runner.status(run).await?.state == RunState::Stopped;
    let plan = Plan::deserialize(&runner.input(run).await?["plan"]).unwrap_or_default();
    let mut all: Vec<_> = plan.tasks.iter().map(Status::new).collect();
    let mut places: HashMap<_, _> = all.iter().map(|it| it.task.clone()).zip(0..).collect();
    let mut events = runner.events_so_far(run, 0);
    while let Some((cursor, event)) = events.try_next().await? {
        if matches!(&event, Event::StepFinished(it) if Status::is_label(&it.step.label))
            && let Some(output) = runner.step_output(run, cursor).await?
            && let Ok(status) = Status::deserialize(output)
        {
            match *places.entry(status.task.clone()).or_insert(all.len()) {
                new if new == all.len() => all.push(status),
                known => all[known] = status,
            }
        }
    }
    // A stopped run takes no more steps, so it cannot record this itself.
    for status in all.iter_mut().filter(|status| stopped && status.is_open()) {
        status.advance(LeaseState::Cancelled).map_err(Error::into_std)?;
    }
    Ok(all)
}

#[cfg(test)]
mod tests {
    use super::{LeaseState::*, *};

    #[test]
    fn a_lease_skips_no_state_and_is_not_accepted_without_proof() {
        let mut status = Status::default();
        assert!(status.advance(Running).is_err());
        status.advance(Issued).unwrap();
        assert!(status.advance(Submitted).is_err());
        status.advance(Running).unwrap();
        status.advance(Submitted).unwrap();
        assert!(status.advance(Accepted).is_err());
        assert!(status.advance(Reaped).is_err());
        status.reject(Failure::Scope, "strayed").unwrap();
        assert_eq!(status.lease, [Issued, Running, Submitted, Failed, Reaped]);
        assert!(status.advance(Running).is_err());
    }
}
