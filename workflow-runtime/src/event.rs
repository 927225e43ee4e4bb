//! What a run reports as it goes.

use crate::gate::Decided;
use crate::record::{Class, Entry, Finished, Step};
use crate::{Changes, Decision, Error, ErrorKind, Question, RunState, Usage, Usd, clock};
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
    /// A step has executed, and its outcome is stored.
    StepFinished(StepReport),
    /// A step was given its recorded outcome. Live only.
    StepReplayed(StepReport),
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
    /// Calls to the executor: none for a `#[step]`, more than one after a repair.
    pub attempts: u32,
    /// The model that answered.
    pub model: Option<String>,
    /// What it changed, if it was isolated, whether or not it failed.
    pub changes: Option<Box<Changes>>,
    /// Why it failed, if it did.
    pub error: Option<Error>,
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
        })
    }
}

impl StepInfo {
    pub(crate) fn of(step: &Step) -> Self {
        let label = step.label.as_ref().unwrap_or(&step.name).clone();
        Self { key: step.place.key.clone(), label, phase: step.phase.clone() }
    }
}

impl StepReport {
    /// `step` is where the outcome stands now, which after an edit is not where it was stored.
    pub(crate) fn of(step: &Step, finished: &Finished) -> Self {
        Self {
            step: StepInfo::of(step),
            why: finished.why,
            started: clock::time(finished.started),
            duration: Duration::from_micros(finished.micros),
            usage: finished.usage,
            cost: finished.cost,
            attempts: finished.attempts,
            model: finished.model.clone(),
            changes: match &finished.outcome {
                Ok(answer) => answer.changes.clone(),
                Err(error) => error.changes().cloned().map(Box::new),
            },
            error: finished.outcome.as_ref().err().cloned(),
        }
    }
}

impl Event {
    /// What the entry with this number tells a reader, if anything.
    pub(crate) fn of(run: &str, number: u64, entry: Entry) -> Option<Self> {
        Some(match entry {
            Entry::Began { at } => Self::Began { at: clock::time(at) },
            Entry::Phase { title, .. } => Self::Phase { title },
            Entry::Log { key, text, .. } => Self::Log { key, text },
            Entry::FanOut { place, width, phase } => Self::FanOut { key: place.key, width, phase },
            Entry::Started { step, at, .. } | Entry::Underway { step, at } => {
                Self::StepStarted { step: StepInfo::of(&step), at: clock::time(at) }
            }
            Entry::Finished(it) if it.step.class.is_step() => {
                Self::StepFinished(StepReport::of(&it.step, &it))
            }
            Entry::Finished(it) if it.step.class == Class::Emit => Self::Emitted {
                key: it.step.place.key.clone(),
                value: serde_json::from_str(&it.outcome.as_ref().ok()?.json).ok()?,
            },
            Entry::Asked { key, body } => {
                Self::Asked(Question::read(run, number, &key, &body).ok()?)
            }
            Entry::Finished(it) if it.step.class == Class::Gate => {
                let late = || Decided { decision: None, by: String::new(), at: it.started };
                let Decided { decision, by, at } = match &it.outcome {
                    Ok(answer) => serde_json::from_str(&answer.json).ok()?,
                    Err(error) => (error.kind() == ErrorKind::Timeout).then(late)?,
                };
                Self::Decided { key: it.step.place.key.clone(), decision, by, at: clock::time(at) }
            }
            Entry::Moved { entry, to } => Self::Moved { cursor: entry, key: to.key },
            Entry::Replayed { stretches } => {
                let range = |(first, length): (u64, u64)| first..first.saturating_add(length);
                Self::Replayed { cursors: stretches.into_iter().map(range).collect() }
            }
            Entry::Ended { at, state } => Self::Ended { state, at: clock::time(at) },
            _ => return None,
        })
    }
}
