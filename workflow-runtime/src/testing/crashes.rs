//! Where the replay check crashes one run, over all of its attempts.

use super::process::entries;
use crate::record::{Class, Entry};
use crate::store::Write;
use crate::types::{Decision, Error, Result, StepInfo};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// What becomes of the commit at which a process dies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Strike {
    Lost,
    Stored,
    /// It is stored, and what waits for it never goes on.
    Unheard,
}

/// A point is the moment before one of the run's commits. All work since the last commit has been
/// done by then and none of it is stored, so no other moment between the two is harder to recover from.
/// The moment after a `once` step or a writing tool call has stored its intent is one too.
#[derive(Default)]
pub(super) struct Crashes {
    /// How many points the run had passed when its workflow first returned.
    pub points: usize,
    due: Option<usize>,
    /// Whether the present attempt has been crashed.
    pub has_struck: bool,
    /// Where the crash at a point came, as a clause for a message.
    pub place: Option<String>,
    /// What the workflow first returned. It is then crashed, so that all of it is replayed.
    pub returned: Option<Result<String>>,
    /// The keys of the steps that have had a try which the workflow was not given, because the step
    /// was retried or in doubt, each with whether it has had an outcome since.
    pub tried: HashMap<Arc<str>, bool>,
    last_stored: Option<String>,
    /// The keys of the `once` steps and writing calls in flight. A crash waits for them, as nobody could otherwise
    /// say what they had done.
    acting: HashSet<Arc<str>>,
    /// What is true of the steps whose outcomes the crash has lost, by key.
    truths: HashMap<String, Decision>,
}

impl Crashes {
    pub fn at(point: Option<usize>) -> Self {
        Self { due: point, ..Self::default() }
    }

    pub fn note_return(&mut self, result: &Result<String>) {
        if !self.has_struck && self.returned.is_none() {
            (self.returned, self.due) = (Some(result.clone()), Some(0));
        }
    }

    /// How to settle a doubt that a crash has caused at `key`.
    pub fn take_truth(&mut self, key: &str) -> Option<Decision> {
        self.truths.remove(key)
    }

    /// Whether the process dies at this commit.
    pub fn strike(&mut self, writes: &[Write]) -> Option<Strike> {
        if self.has_struck || !writes.iter().any(|write| matches!(write, Write::Change(..))) {
            return None;
        }
        let (mut begun, mut ended, mut turn) = (Vec::new(), Vec::new(), None);
        for entry in entries(writes) {
            match entry {
                Entry::Started { step, .. } if step.class == Class::Once => {
                    self.truths.remove(&*step.place.key);
                    begun.push(StepInfo::of(&step));
                }
                Entry::Turn(it) => turn = Some(format!("turn {} of {}", it.index + 1, it.key)),
                Entry::Finished(finished) => {
                    self.acting.remove(&finished.step.place.key);
                    ended.push(finished);
                }
                _ => {}
            }
        }
        let step = ended.last().map(|finished| StepInfo::of(&finished.step));
        let stored = step.as_ref().map(|it| format!("`{}` at {}", it.label, it.key)).or(turn);
        if !self.is_due() {
            for finished in &ended {
                let (key, is_final) = (&finished.step.place.key, finished.withheld.is_none());
                if !is_final || self.tried.contains_key(key) {
                    self.tried.insert(key.clone(), is_final);
                }
            }
            self.last_stored = stored.or(self.last_stored.take());
            if let Some(step) = begun.last().filter(|_| self.is_due()) {
                self.place = Some(format!("before `{}` at {} acts", step.label, step.key));
                self.truths.extend(begun.iter().map(|it| (it.key.to_string(), Decision::Redo)));
                return Some(Strike::Unheard);
            }
            self.acting.extend(begun.into_iter().map(|step| step.key));
            return None;
        }

        for finished in ended {
            let truth = truth(finished.outcome.as_ref().map(|answer| &*answer.json));
            self.truths.extend(truth.map(|it| (finished.step.place.key.to_string(), it)));
        }
        if self.returned.is_none() {
            self.place = Some(match (stored, &self.last_stored) {
                (Some(lost), _) => format!("during {lost}"),
                (None, Some(last)) => format!("after {last}"),
                (None, None) => "before the first step".into(),
            });
        }
        Some(Strike::Lost)
    }

    /// Comes to a point, and says whether the crash is there.
    fn is_due(&mut self) -> bool {
        self.has_struck =
            self.acting.is_empty() && self.due.take_if(|due| *due <= self.points).is_some();
        self.points += usize::from(self.returned.is_none() && !self.has_struck);
        self.has_struck
    }
}

/// `None` if the outcome would have left a doubt without any crash.
fn truth(outcome: Result<&str, &Error>) -> Option<Decision> {
    match outcome {
        Ok(json) => serde_json::from_str(json).ok().map(Decision::Answer),
        Err(error) => error.is_not_performed().then_some(Decision::Redo),
    }
}
