//! What a run reports as it goes.

use super::{Changes, Decision, Error, Question, RunState, Spend, Usage, Usd};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::time::{Duration, SystemTime};
use std::{fmt, ops::Range, sync::Arc};

/// Something that happened in a run.
///
/// [`RunnerBuilder::on_event`](crate::RunnerBuilder::on_event) sees each as it happens.
/// [`Runner::events`](crate::Runner::events) reads the stored ones, which are all but those marked
/// "live only". Text may come from a model: escape it before it reaches a terminal or a page.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Event {
    /// The run starts or resumes.
    Began { at: SystemTime },
    /// A waiting run goes on from where its process has kept it, so nothing is replayed.
    Woke { at: SystemTime },
    /// `ctx.phase` was called.
    Phase { title: Arc<str> },
    /// `ctx.log` was called, in the step or the branch with this key.
    Log { key: Arc<str>, text: String },
    /// A fan-out begins. That of a script is live only.
    FanOut { key: Arc<str>, width: u64, phase: Option<Arc<str>> },
    /// A branch of the fan-out with this key has ended. Live only.
    BranchEnded { key: Arc<str>, index: u64, error: Option<Error> },
    /// A step begins to execute. Live only if it is a plain `#[step]` that ends within 250 ms.
    StepStarted { step: StepInfo, at: SystemTime },
    /// A step has executed, and its outcome is stored. Among stored events, it is also one whose
    /// outcome was [kept](StepReport::kept).
    StepFinished(StepReport),
    /// A step was given its recorded outcome. Live only.
    StepReplayed(StepReport),
    /// An agent has recorded part of its work. `turn`, `usage` and `cost` are the step's so far.
    /// `transcript` has the lines that are new, and `directory` is set when it begins to work there.
    Turn {
        key: Arc<str>,
        turn: u32,
        usage: Usage,
        cost: Option<Usd>,
        directory: Option<String>,
        transcript: Vec<Value>,
    },
    /// The agent that has just started goes on from the `Turn` with this cursor, which an edit may
    /// have left under another key. Without this event it starts over.
    Continued { key: Arc<str>, cursor: u64 },
    /// An agent's tool call begins, with a key under the agent's. Live only if it only reads and
    /// ends within 250 ms.
    ToolStarted { step: StepInfo, at: SystemTime },
    /// It has ended, and its outcome is stored.
    ToolFinished(StepReport),
    /// More of an agent's answer. Once the step has succeeded, the pieces since its last `Reset`
    /// are that answer.
    Delta { key: Arc<str>, text: String },
    /// The agent's text so far is not its answer: the try was cut off, or went on to call a tool.
    Reset { key: Arc<str> },
    /// An executor is waiting out a rate limit or a fault. Live only.
    BackingOff { key: Arc<str>, model: String, wait: Duration },
    /// `ctx.emit` published a value.
    Emitted { key: Arc<str>, value: Value },
    /// A branch waits for a person.
    Asked(Question),
    /// A gate has been passed or turned down. If its time ran out, there is no decision.
    Decided { key: Arc<str>, decision: Option<Decision>, by: String, at: SystemTime },
    /// The step, fan-out or gate with this cursor is reused at this key, as after an edit. Stored
    /// only.
    Moved { cursor: u64, key: Arc<str> },
    /// The step with this cursor has changed, and keeps its outcome: because a person said so, or
    /// with no `by` because an effect rests on it. Stored only.
    Kept { cursor: u64, by: Option<String> },
    /// The attempt that is ending reused the steps, fan-outs and gates with these cursors. Stored
    /// only.
    Replayed { cursors: Vec<Range<u64>> },
    /// The record's entry with this number is damaged, and is treated as missing.
    Unreadable { entry: u64 },
    /// The run has ended, or has begun to wait.
    Ended { state: RunState, at: SystemTime },
}

/// Which step an event is about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StepInfo {
    /// Its key within the run.
    pub key: Arc<str>,
    /// Its `.label`, or else the name of its agent or function.
    pub label: Arc<str>,
    /// The phase that it belongs to.
    pub phase: Option<Arc<str>>,
}

/// One execution of a step.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct StepReport {
    /// The step.
    #[serde(flatten)]
    pub step: StepInfo,
    /// Why it was executed.
    pub why: Why,
    /// When it began.
    pub started: SystemTime,
    /// How long it took.
    pub duration: Duration,
    /// Its tokens, over all attempts.
    pub usage: Usage,
    /// Its cost, if that is known.
    pub cost: Option<Usd>,
    /// What of that was spent before this execution, or by its tool calls. Leave it out of a sum
    /// over events, since those have reports of their own.
    pub carried: Spend,
    /// Calls to the executor: none for a `#[step]`, more than one after a repair.
    pub attempts: u32,
    /// The model that answered.
    pub model: Option<String>,
    /// Whether that is another model than the one asked for, such as a fallback.
    pub drifted: bool,
    /// What it changed, if it was isolated, whether or not it failed.
    pub changes: Option<Box<Changes>>,
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// Whether the outcome is that of a step which has changed since, or one that a person gave.
    pub kept: bool,
    /// The person who kept or gave it.
    pub kept_by: Option<String>,
}

/// Why a step executes rather than replays.
// Records store the position of a variant, so new ones go last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Why {
    /// The record has nothing for it.
    New,
    /// It failed last time.
    FailedBefore,
    /// It began last time and was cut off.
    Interrupted,
    /// Its goal, agent, model, arguments or code differ from last time.
    RequestChanged,
    /// A request or an outcome before it on its path differs from last time.
    EarlierChanged,
    /// It is marked `no_cache`.
    NoCache,
    /// Its entry is damaged, or no longer fits its type.
    Unreadable,
    /// A person asked for it.
    Redo,
    /// It is isolated, and the commit with its changes no longer exists.
    ChangesLost,
    /// It is new, and its path has a recorded effect that the run has not come to.
    EffectNotReached,
    /// It is new, and its branch has the effect of what may be another item.
    ItemChanged,
    /// An unfinished run with the same input has performed it.
    OtherRun,
    /// Like [`EffectNotReached`](Self::EffectNotReached), and that effect is of another kind or type.
    OtherEffect,
}

impl fmt::Display for Why {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::New => "new",
            Self::FailedBefore => "failed before",
            Self::Interrupted => "interrupted before",
            Self::RequestChanged => "request changed",
            Self::EarlierChanged => "something earlier changed",
            Self::NoCache => "never cached",
            Self::Unreadable => "its stored result is unreadable",
            Self::Redo => "redo was asked for",
            Self::ChangesLost => "its commit no longer exists",
            Self::EffectNotReached | Self::OtherEffect => "an earlier effect was not reached",
            Self::ItemChanged => "its branch has another item",
            Self::OtherRun => "another run has performed it",
        })
    }
}
