//! Entries as the events that readers see.

use super::{Class, Decided, Entry, Finished, Step};
use crate::types::{ErrorKind, Event, Question, StepInfo, StepReport, clock};
use std::time::Duration;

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
            carried: finished.session.as_ref().map(|it| it.earlier).unwrap_or_default(),
            attempts: finished.attempts,
            drifted: finished.outcome.as_ref().is_ok_and(|answer| answer.drifted),
            model: finished.model.clone(),
            changes: match &finished.outcome {
                Ok(answer) => answer.changes.clone(),
                Err(error) => error.changes().cloned().map(Box::new),
            },
            error: finished.outcome.as_ref().err().cloned(),
            kept: finished.kept_by.is_some(),
            kept_by: finished.kept_by.clone().filter(|by| !by.is_empty()),
        }
    }
}

impl Event {
    pub(crate) fn started(step: &Step, at: u64) -> Self {
        let (is_call, step, at) = (step.call().is_some(), StepInfo::of(step), clock::time(at));
        if is_call { Self::ToolStarted { step, at } } else { Self::StepStarted { step, at } }
    }

    /// What the entry with this number tells a reader, if anything.
    pub(crate) fn of(run: &str, number: u64, entry: Entry) -> Option<Self> {
        Some(match entry {
            Entry::Began { at } => Self::Began { at: clock::time(at) },
            Entry::Woke { at } => Self::Woke { at: clock::time(at) },
            Entry::Phase { title, .. } => Self::Phase { title },
            Entry::Log { key, text, .. } => Self::Log { key, text },
            Entry::FanOut { place, width, phase } => Self::FanOut { key: place.key, width, phase },
            Entry::Started { step, at, .. } | Entry::Underway { step, at } => {
                Self::started(&step, at)
            }
            Entry::Turn(it) => Self::Turn {
                transcript: it.lines(),
                key: it.key.clone(),
                turn: it.count,
                usage: it.usage,
                cost: it.cost,
                directory: it.directory.clone(),
            },
            Entry::Continued { key, turn, .. } => Self::Continued { key, cursor: turn },
            Entry::Delta { key, text } => Self::Delta { key, text },
            Entry::Reset { key } => Self::Reset { key },
            Entry::Finished(it) if it.step.call().is_some() => {
                Self::ToolFinished(StepReport::of(&it.step, &it))
            }
            Entry::Finished(it) if it.step.class.is_step() => {
                Self::StepFinished(StepReport::of(&it.step, &it))
            }
            Entry::Finished(it) if it.step.class == Class::Emit && it.kept_by.is_none() => {
                Self::Emitted {
                    key: it.step.place.key.clone(),
                    value: serde_json::from_str(&it.outcome.as_ref().ok()?.json).ok()?,
                }
            }
            Entry::Asked { key, body, .. } => {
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
            Entry::Kept { entry, by } => Self::Kept { cursor: entry, by },
            Entry::Moved { entry, to, .. } => Self::Moved { cursor: entry, key: to.key },
            Entry::Replayed { stretches } => {
                let range = |(first, length): (u64, u64)| first..first.saturating_add(length);
                Self::Replayed { cursors: stretches.into_iter().map(range).collect() }
            }
            Entry::Ended { at, state } => Self::Ended { state, at: clock::time(at) },
            _ => return None,
        })
    }
}
