//! What can be known of a run from outside.

use crate::store::RunRow;
use crate::store::seal::{seal, unseal};
use crate::{Budget, Error, ErrorKind, QuestionKind, RunError, Spend, StepInfo, Why, clock};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::{fmt, str::FromStr, time::SystemTime};

/// Where a run stands.
// Records store the position of a variant, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    /// It is queued behind other runs, or for a worker.
    Pending,
    /// It is executing.
    Running,
    /// All that is left to do needs a person. No process has to stay up.
    Waiting,
    /// Its process died, or it was drained.
    Interrupted,
    /// It was stopped.
    Stopped,
    /// The workflow returned an error, or a run-fatal condition ended it.
    Failed,
    /// The workflow returned a value.
    Completed,
}

impl RunState {
    /// Every state.
    pub const ALL: [Self; 7] = {
        use RunState::*;
        [Pending, Running, Waiting, Interrupted, Stopped, Failed, Completed]
    };

    /// Its name in lower case.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Interrupted => "interrupted",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
            Self::Completed => "completed",
        }
    }

    /// Whether a run in this state has an owner, or is queued for one.
    pub fn is_owned(self) -> bool {
        matches!(self, Self::Pending | Self::Running)
    }
}

impl fmt::Display for RunState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for RunState {
    type Err = RunError;

    fn from_str(name: &str) -> Result<Self, RunError> {
        Self::ALL.into_iter().find(|state| state.as_str() == name).ok_or_else(|| {
            let known = Self::ALL.map(Self::as_str).join(", ");
            RunError::new(ErrorKind::Invalid, format_args!("{name:?} is not one of {known}"))
        })
    }
}

/// A run as the store has it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RunInfo {
    /// Its id.
    pub id: String,
    /// The id of its agent runtime.
    pub runtime: String,
    /// The workflow's name.
    pub workflow: String,
    /// Where it stands.
    pub state: RunState,
    /// When it was first started.
    pub created: SystemTime,
    /// When its state or summary last changed.
    pub updated: SystemTime,
    /// The caps that a resume keeps unless it is given others.
    pub budget: Budget,
    /// The model of agents that name none.
    pub model: Option<String>,
    /// Whether it [allows writing](crate::Launch::allow_writes).
    pub allow_writes: bool,
    /// Its [tags](crate::Launch::tag).
    pub tags: BTreeMap<String, String>,
    /// The run that it was forked from.
    pub forked_from: Option<String>,
    /// Its last attempt. While it runs, and after a crash, this lags by about a second.
    pub summary: Summary,
}

/// What one attempt did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Summary {
    /// Steps that executed and succeeded.
    pub succeeded: u64,
    /// Steps that failed, now or in a replayed outcome.
    pub failed: u64,
    /// Steps that were given a recorded value.
    pub replayed: u64,
    /// The steps that executed, by why they had to.
    pub executed: BTreeMap<Why, u64>,
    /// The first ten step failures.
    pub failures: Vec<Error>,
    /// The first ten fan-outs in which a branch failed, whether or not the workflow minded.
    pub fan_outs: Vec<FanOutSummary>,
    /// Damaged entries in the record.
    pub unreadable: u64,
    /// What the run has spent over all its attempts.
    pub spent: Spend,
    /// What the replayed steps had cost.
    pub saved: Spend,
    /// Why the run did not complete.
    pub error: Option<Error>,
}

/// A fan-out in which a branch failed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FanOutSummary {
    /// Its key.
    pub key: String,
    /// The branches that succeeded.
    pub succeeded: u64,
    /// All its branches.
    pub total: u64,
    /// The first ten failures, in input order.
    pub failures: Vec<Error>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { succeeded, failed, replayed, .. } = self;
        write!(f, "steps: {succeeded} succeeded, {failed} failed, {replayed} replayed")?;
        for FanOutSummary { key, succeeded, total, failures } in &self.fan_outs {
            write!(f, "\n{key}: {succeeded} of {total} branches succeeded")?;
            for error in failures {
                write!(f, "\n  {}: {error}", error.key().unwrap_or(key))?;
            }
        }
        Ok(())
    }
}

/// What a resume would do; see [`Launch::dry_run`](crate::Launch::dry_run).
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Preview {
    /// Steps that would be given a recorded value.
    pub replayed: u64,
    /// Steps that would execute, and why. Past each, the preview assumes its last answer; if it
    /// has none, that branch is followed no further.
    pub would_run: Vec<(StepInfo, Why)>,
    /// The keys at which the run would wait for a person.
    pub would_ask: Vec<(String, QuestionKind)>,
    /// Whether the preview reached the end of the workflow. If not, more may lie beyond.
    pub complete: bool,
    /// The error that the workflow ended with.
    pub error: Option<Error>,
}

/// What the store keeps beside a run's state, as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    /// The hash of the input.
    pub input: String,
    /// Makes idempotency keys unique to this run and its forks.
    pub nonce: String,
    pub budget: Budget,
    pub model: Option<String>,
    pub allow_writes: bool,
    pub delegate_g2: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub forked_from: Option<String>,
    /// The numbers of the runs that it descends from.
    pub ancestors: Vec<u64>,
    /// How many decisions the last attempt had heard.
    pub heard: u64,
    /// When a waiting run's first gate times out.
    pub deadline: Option<u64>,
    /// Whether it was stored for a worker that has yet to take it. To a store, which knows
    /// `pending` only as a state of owned runs, it is `interrupted`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub enqueued: bool,
    /// Whether its workflow's [source](crate::Workflow::source) is stored.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_source: bool,
    pub extent: crate::record::Extent,
    pub summary: Summary,
}

impl Details {
    /// Refuses damage, as a run that lost its budget must not go on without one.
    pub fn of(row: &RunRow) -> crate::Result<Self> {
        unseal(&row.details, "").and_then(|json| serde_json::from_str(json).ok()).ok_or_else(|| {
            let message = format_args!("the stored details of run {} are damaged", row.id);
            Error::new(ErrorKind::Store, message)
        })
    }

    /// Whether a waiting run has a decision or a deadline to act on.
    pub fn has_news(&self, row: &RunRow, now: u64) -> bool {
        row.decisions > self.heard || self.deadline.is_some_and(|deadline| deadline <= now)
    }

    pub fn to_json(&self) -> String {
        seal(serde_json::to_string(self).expect("details are plain data"), "")
    }
}

impl RunInfo {
    pub(crate) fn of(row: RunRow) -> Self {
        // One damaged run must not hide the others from a list.
        let Details { budget, model, allow_writes, tags, forked_from, summary, enqueued, .. } =
            Details::of(&row).unwrap_or_else(|error| Details {
                summary: Summary { error: Some(error), ..Summary::default() },
                ..Details::default()
            });
        let [created, updated] =
            [row.created, row.updated].map(|ms| clock::time(ms.saturating_mul(1000)));
        let RunRow { id, runtime, workflow, state, .. } = row;
        let state =
            if enqueued && state == RunState::Interrupted { RunState::Pending } else { state };
        Self {
            id,
            runtime,
            workflow,
            state,
            created,
            updated,
            budget,
            model,
            allow_writes,
            tags,
            forked_from,
            summary,
        }
    }
}
