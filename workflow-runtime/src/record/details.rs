//! What is stored with a run's state, outside its record.

use super::Extent;
use crate::store::RunRow;
use crate::store::seal::{seal, unseal};
use crate::types::{Budget, Error, ErrorKind, Result, RunInfo, RunState, Summary, clock};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::PathBuf};

/// What the store keeps beside a run's state, as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    /// The hash of the input.
    pub input: String,
    /// The store format that the run began in, which its idempotency keys depend on; 0 for format 1.
    pub format: u32,
    /// Makes idempotency keys unique to this run and its forks.
    pub nonce: String,
    pub budget: Budget,
    /// The name of its shared budget, and the caps that this had when the attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<(String, Budget)>,
    pub model: Option<String>,
    pub allow_writes: bool,
    pub delegate_g2: Option<String>,
    pub tags: BTreeMap<String, String>,
    pub forked_from: Option<String>,
    /// The numbers of the runs that it descends from.
    pub ancestors: Vec<u64>,
    /// How many decisions the last attempt had heard.
    pub heard: u64,
    /// When a waiting run goes on by itself: its first gate times out, or its first sleep ends.
    pub deadline: Option<u64>,
    /// Whether a waiting run has something to do then that needs no person.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sleeps: bool,
    /// See [`Launch::wait_for_quota`](crate::Launch::wait_for_quota).
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub waits_for_quota: bool,
    /// Whether it was stored for a worker that has yet to take it. To a store, which knows
    /// `pending` only as a state of owned runs, it is `interrupted`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub enqueued: bool,
    /// Whether its workflow's [source](crate::Workflow::source) is stored.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_source: bool,
    /// The process's directory when the run began. A run that was submitted to workers has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<PathBuf>,
    /// Whether it was ever stored for workers.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_for_workers: bool,
    /// The id of the process that last owned it.
    pub process: Option<u32>,
    /// The package that defines its workflow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub package: Option<String>,
    /// The present keys of open questions that an edit has moved, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub moved_questions: BTreeMap<u64, String>,
    pub extent: Extent,
    pub summary: Summary,
}

impl Details {
    /// Refuses damage, as a run that lost its budget must not go on without one.
    pub fn of(row: &RunRow) -> Result<Self> {
        unseal(&row.details, "").and_then(|json| serde_json::from_str(json).ok()).ok_or_else(|| {
            let message = format_args!("the stored details of run {} are damaged", row.id);
            Error::new(ErrorKind::Store, message)
        })
    }

    /// A budget that caps each axis which its own or its shared one does.
    pub fn capped(&self) -> Budget {
        self.budget.or(self.shared.as_ref().map(|it| it.1).unwrap_or_default())
    }

    /// Whether a waiting run has a decision or a deadline to act on.
    pub fn has_news(&self, row: &RunRow, now: u64) -> bool {
        row.decisions > self.heard || self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// Whether the workflow has returned, with a value or with an error of its own.
    pub fn has_returned(&self, row: &RunRow) -> bool {
        self.summary.has_returned(row.state)
    }

    /// Whether its last attempt found that the build could not go on with it.
    pub fn is_halted(&self) -> bool {
        self.summary.error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Halted)
    }

    pub fn to_json(&self) -> String {
        seal(serde_json::to_string(self).expect("details are plain data"), "")
    }
}

impl RunInfo {
    pub(crate) fn of(row: RunRow) -> Self {
        // One damaged run must not hide the others from a list.
        let details = Details::of(&row).unwrap_or_else(|error| Details {
            summary: Summary { error: Some(error), ..Summary::default() },
            ..Details::default()
        });
        let Details { budget, model, allow_writes, tags, forked_from, summary, .. } = details;
        let [created, updated] =
            [row.created, row.updated].map(|ms| clock::time(ms.saturating_mul(1000)));
        let RunRow { id, runtime, workflow, state, .. } = row;
        let state = if details.enqueued && state == RunState::Interrupted {
            RunState::Pending
        } else {
            state
        };
        Self {
            id,
            runtime,
            workflow,
            state,
            created,
            updated,
            wakes: details
                .deadline
                .filter(|at| state == RunState::Waiting && *at > 0)
                .map(clock::time),
            budget,
            charged_to: details.shared.map(|it| it.0),
            model,
            allow_writes,
            tags,
            forked_from,
            process: details.process.filter(|_| state.is_owned()),
            directory: details.directory,
            package: details.package,
            summary,
        }
    }
}
