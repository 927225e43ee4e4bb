//! The bodies of the API's requests and answers.

use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};
use std::{collections::BTreeMap, time::SystemTime};
use utoipa::ToSchema;
use workflow_runtime::{self as runtime, Period, RunInfo, SharedBudget, Usd};

/// A run to start.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Start {
    /// The name of a workflow, or of a script in `.claude/workflows`.
    pub workflow: String,
    /// Names the run. Starting that id again, with the same input, changes nothing.
    pub id: Option<String>,
    /// An object that names the workflow's parameters, or a script's `args`.
    #[schema(value_type = Option<Value>)]
    pub input: Option<Box<RawValue>>,
    /// The model of agents that name none.
    pub model: Option<String>,
    #[serde(default)]
    pub caps: Caps,
    /// The name of a shared budget to spend from too.
    pub charge_to: Option<String>,
    /// Whether a script's agents, and coding agents that state no permissions, may write.
    #[serde(default)]
    pub allow_writes: bool,
    /// Whether it sleeps when a provider's quota is used up, rather than fail.
    #[serde(default)]
    pub wait_for_quota: bool,
    #[serde(default)]
    pub tags: BTreeMap<String, String>,
}

/// How to go on with a run that has stopped or failed.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Resume {
    #[serde(default)]
    pub caps: Caps,
    /// Whether to retry every failure on which no effect rests.
    #[serde(default)]
    pub retry_failed: bool,
}

/// Each cap that is given replaces the one so far.
#[derive(Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Caps {
    agents: Option<u64>,
    tokens: Option<u64>,
    #[schema(minimum = 0)]
    usd: Option<f64>,
}

impl Caps {
    pub fn budget(self) -> Result<runtime::Budget, &'static str> {
        let Self { agents, tokens, usd } = self;
        if usd.is_some_and(|usd| usd < 0.0) {
            return Err("`usd` must not be negative");
        }
        Ok(runtime::Budget { agents, tokens, usd: usd.map(Usd::new) })
    }
}

impl From<runtime::Budget> for Caps {
    fn from(runtime::Budget { agents, tokens, usd }: runtime::Budget) -> Self {
        Self { agents, tokens, usd: usd.map(Usd::dollars) }
    }
}

#[derive(Serialize, ToSchema)]
struct Spend {
    agents: u64,
    tokens: u64,
    usd: f64,
}

impl From<runtime::Spend> for Spend {
    fn from(runtime::Spend { agents, tokens, usd }: runtime::Spend) -> Self {
        Self { agents, tokens, usd: usd.dollars() }
    }
}

/// How a run stands.
#[derive(Serialize, ToSchema)]
pub(super) struct Status {
    id: String,
    workflow: String,
    /// `pending`, `running`, `waiting`, `interrupted`, `stopped`, `failed` or `completed`.
    state: String,
    /// When it goes on by itself, if it waits.
    #[schema(format = DateTime)]
    wakes: Option<String>,
    /// What it waits for, oldest first.
    questions: Vec<Question>,
    /// The result, once it has completed.
    #[schema(value_type = Option<Value>)]
    output: Option<Box<RawValue>>,
    /// Why it has failed, or which quota or shared budget it waits for.
    error: Option<Failure>,
    spent: Spend,
    caps: Caps,
    tags: BTreeMap<String, String>,
}

#[derive(Serialize, ToSchema)]
struct Failure {
    /// Such as `failed`, `timeout` or `budget`.
    #[schema(value_type = String)]
    kind: runtime::ErrorKind,
    message: String,
}

/// Something that a run waits for.
#[derive(Serialize, ToSchema)]
struct Question {
    id: u64,
    key: String,
    #[schema(format = DateTime)]
    deadline: Option<String>,
    /// Its `kind` is `approval`, `answer`, `message`, `rerun` or `in_doubt`, with that kind's fields.
    #[schema(value_type = Object)]
    asks: runtime::QuestionKind,
    /// Whether it asks anew for an approval that may have been acted on.
    may_repeat: bool,
}

fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

impl Status {
    pub fn new(run: RunInfo, asked: Vec<runtime::Question>, output: Option<Box<RawValue>>) -> Self {
        let question = |runtime::Question { id, key, deadline, kind, may_repeat, .. }| Question {
            id,
            key,
            deadline: deadline.map(date),
            asks: kind,
            may_repeat,
        };
        Self {
            id: run.id,
            workflow: run.workflow,
            state: run.state.to_string(),
            wakes: run.wakes.map(date),
            questions: asked.into_iter().map(question).collect(),
            output,
            error: run.summary.error.map(|it| Failure { kind: it.kind(), message: it.to_string() }),
            spent: run.summary.spent.into(),
            caps: run.budget.into(),
            tags: run.tags,
        }
    }
}

/// A decision on exactly one question.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Verdict {
    /// The question's id.
    pub question: u64,
    pub decision: Decision,
    /// Who decides, for the record. `serve` takes its own `--by` for a default.
    pub by: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum Decision {
    Approve,
    Reject(String),
    Answer(Value),
    Redo,
    Keep,
}

impl From<Decision> for runtime::Decision {
    fn from(decision: Decision) -> Self {
        match decision {
            Decision::Approve => Self::Approve,
            Decision::Reject(reason) => Self::Reject(reason),
            Decision::Answer(value) => Self::Answer(value),
            Decision::Redo => Self::Redo,
            Decision::Keep => Self::Keep,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Sent {
    /// False if the run has been sent a message with this name and id before.
    pub is_new: bool,
}

/// The new caps of a shared budget.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct BudgetChange {
    pub caps: Caps,
    /// `hour`, `day`, `week`, `month` or `lifetime`.
    #[schema(value_type = Option<String>, pattern = "^(hour|day|week|month|lifetime)$")]
    pub per: Option<Period>,
}

/// Caps that runs share.
#[derive(Serialize, ToSchema)]
pub(super) struct Budget {
    name: String,
    caps: Caps,
    per: String,
    #[schema(format = DateTime)]
    renews: Option<String>,
    spent: Spend,
    reserved: Spend,
}

impl From<SharedBudget> for Budget {
    fn from(SharedBudget { name, caps, per, renews, spent, reserved, .. }: SharedBudget) -> Self {
        let (caps, per, renews) = (caps.into(), per.to_string(), renews.map(date));
        Self { name, caps, per, renews, spent: spent.into(), reserved: reserved.into() }
    }
}
