//! What is recorded while a program works, and what a later execution of its step makes of that.

use super::Coder;
use crate::error::invalid;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::VecDeque;
use workflow_runtime::{Result, StepCtx, Usage, Usd};

/// How many of its latest tool calls an agent can be reminded of.
const REMEMBERED_CALLS: usize = 50;

/// What a conversation's id holds. Both CLIs report totals that include the session they continue,
/// so those go along with it, to be subtracted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Conversation {
    pub agent: String,
    pub session: String,
    pub usage: Usage,
    pub cost: Usd,
}

impl Conversation {
    pub fn read(id: &str, coder: &Coder<'_>) -> Result<Self> {
        let read = serde_json::from_str::<Self>(id).ok().filter(|it| it.agent == coder.name);
        read.ok_or_else(|| {
            invalid(format_args!("{} cannot continue another agent's conversation", coder.name))
        })
    }

    pub fn id(&self) -> Option<String> {
        serde_json::to_string(self).ok().filter(|_| !self.session.is_empty())
    }
}

/// One record. Each replaces the one before, but for its `call`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The CLI's session, and as much of its totals as is paid for.
    pub conversation: Conversation,
    /// The id of the run. A fork must not add to a session that its parent may yet go on with.
    pub run: String,
    /// A digest of the task, once a model has seen it in that session.
    pub task: Option<u64>,
    /// The model calls of that session that are paid for.
    pub answers: u32,
    /// The model calls that led to tool calls, in all sessions of the step.
    pub turns: u32,
    /// What the dearest model call has cost.
    pub dearest: Option<Usd>,
    /// The model of the latest call, and the tokens of its prompt.
    #[serde(default)]
    pub model: Option<String>,
    #[serde(default)]
    pub prompt: u64,
    /// The start of the tool call that has just begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
}

/// What the earlier executions of a step have recorded.
#[derive(Default)]
pub(super) struct Past {
    pub was_interrupted: bool,
    /// Missing also if the step was on a model API before an edit.
    pub latest: Option<Progress>,
    /// Oldest first.
    pub calls: VecDeque<String>,
}

impl Past {
    pub async fn read(ctx: &StepCtx) -> Result<Self> {
        let mut past = Self::default();
        while let Some(turn) = ctx.next_turn::<Value>().await? {
            let mut progress = Progress::deserialize(turn).ok();
            let call = progress.as_mut().and_then(|it| it.call.take());
            past.add(progress, call);
        }
        Ok(past)
    }

    pub fn add(&mut self, latest: Option<Progress>, calls: impl IntoIterator<Item = String>) {
        (self.was_interrupted, self.latest) = (true, latest);
        self.calls.extend(calls);
        self.calls.drain(..self.calls.len().saturating_sub(REMEMBERED_CALLS));
    }

    pub fn turns(&self) -> u32 {
        self.latest.as_ref().map_or(0, |latest| latest.turns)
    }
}
