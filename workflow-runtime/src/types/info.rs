//! What can be known of a run from outside.

use super::{Budget, Error, ErrorKind, QuestionKind, RunError, Spend, StepInfo, Why};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::{fmt, path::PathBuf, str::FromStr, time::SystemTime};

/// Where a run stands.
// Records store the position of a variant, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RunState {
    /// It is queued behind other runs, or for a worker.
    Pending,
    /// It is executing.
    Running,
    /// All that is left to do needs a person, a message or a later time. No process has to stay up.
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
    /// When a waiting run goes on by itself, if a process has it in hand: its first sleep ends, its
    /// first gate times out, or it tries a quota or a shared budget again.
    pub wakes: Option<SystemTime>,
    /// The caps that a resume keeps unless it is given others.
    pub budget: Budget,
    /// The [shared budget](crate::Launch::charge_to) that it spends from too.
    pub charged_to: Option<String>,
    /// The model of agents that name none.
    pub model: Option<String>,
    /// Whether it [allows writing](crate::Launch::allow_writes).
    pub allow_writes: bool,
    /// Its [tags](crate::Launch::tag).
    pub tags: BTreeMap<String, String>,
    /// The run that it was forked from.
    pub forked_from: Option<String>,
    /// The id of the process that owns it, on whichever machine that is.
    pub process: Option<u32>,
    /// The directory that it works in. A run on workers has none.
    pub directory: Option<PathBuf>,
    /// The package that defines its workflow.
    pub package: Option<String>,
    /// Its last attempt. While it runs, and after a crash, this lags by about a second.
    pub summary: Summary,
}

impl RunInfo {
    /// Whether its workflow has returned, with a value or with an error of its own. A run that a
    /// budget, a quota or a halt has ended is `failed` too, but has more to do.
    pub fn has_returned(&self) -> bool {
        self.summary.has_returned(self.state)
    }
}

/// What one attempt did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Summary {
    /// Steps that executed and succeeded.
    pub succeeded: u64,
    /// Steps whose failure, new or replayed, ended their branch.
    pub failed: u64,
    /// Failures that their branch went on from, as with a retry or a fallback.
    pub handled: u64,
    /// Steps that were given a recorded value.
    pub replayed: u64,
    /// Those of the replayed steps that an edit or a person has kept although they had changed.
    pub kept: u64,
    /// Agent calls, new or replayed, whose answer fitted only after a repair.
    pub repaired: u64,
    /// The steps that executed, by why they had to.
    pub executed: BTreeMap<Why, u64>,
    /// The first ten failures that ended their branch.
    pub failures: Vec<Error>,
    /// The first ten fan-outs in which a branch failed, whether or not the workflow minded.
    pub fan_outs: Vec<FanOutSummary>,
    /// The first ten isolated steps that have changed files: each key, with the git ref of its work.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub changed: Vec<(String, String)>,
    /// Damaged entries in the record.
    pub unreadable: u64,
    /// What the run has spent over all its attempts.
    pub spent: Spend,
    /// The part of `spent` that was reserved for calls which were then cut off. They may have
    /// cost less.
    pub written_off: Spend,
    /// What the replayed steps had cost.
    pub saved: Spend,
    /// Why the run did not complete. For one that waits: the quota or shared budget that is used up.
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

impl Summary {
    pub(crate) fn has_returned(&self, state: RunState) -> bool {
        let is_own = |error: &Error| !error.kind().is_run_fatal();
        state == RunState::Completed
            || (state == RunState::Failed && self.error.as_ref().is_some_and(is_own))
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { succeeded, failed, replayed, .. } = self;
        write!(f, "steps: {succeeded} succeeded, {failed} failed, {replayed} replayed")?;
        if self.handled > 0 {
            write!(f, "; failures handled: {}", self.handled)?;
        }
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
    /// Steps that have changed, and would keep their recorded outcome all the same.
    pub would_keep: Vec<StepInfo>,
    /// The keys at which the run would wait for a person.
    pub would_ask: Vec<(String, QuestionKind)>,
    /// The keys of questions that a person has decided, and that the run would not come to.
    pub unused_decisions: Vec<String>,
    /// Whether the preview reached the end of the workflow. If not, more may lie beyond.
    pub complete: bool,
    /// The error that the workflow ended with.
    pub error: Option<Error>,
}

/// A failure in a run's record; see [`Runner::failures`](crate::Runner::failures).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Failure {
    /// The step or gate that failed.
    pub step: StepInfo,
    /// How it failed.
    pub error: Error,
    /// The least that has it tried again.
    pub retried_by: RetriedBy,
}

/// What it takes to try a failed step again. Each also covers those before it, but for `RedoFailed`,
/// which leaves handled failures alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RetriedBy {
    /// It ended its branch: a fork, or a resume once the workflow has returned.
    Resume,
    /// Its branch went on: [`retry_failed`](crate::Launch::retry_failed).
    RetryFailed,
    /// It ended its branch, and an effect rests on it: [`redo_failed`](crate::Launch::redo_failed).
    RedoFailed,
    /// Only a [`redo`](crate::Launch::redo) of its key.
    Redo,
}
