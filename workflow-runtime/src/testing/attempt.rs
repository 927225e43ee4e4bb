//! What one attempt did, and the ways on from there.

use super::process::is_named;
use super::{Kit, Trial, lines};
use crate::engine::Invocation;
use crate::types::{Decision, Error, Event, Question, Result, RunInfo, RunState, StepReport};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::fmt;

/// A run as one start or resume left it. Steps and events are those of this attempt alone.
pub struct Attempt<T> {
    pub(super) kit: Kit,
    pub(super) invocation: Invocation<T>,
    pub(super) info: RunInfo,
    pub(super) result: Result<Value>,
    pub(super) events: Vec<Event>,
    pub(super) questions: Vec<Question>,
}

impl<T> Attempt<T> {
    /// The workflow's result. Panics, saying why, unless the run has completed.
    #[track_caller]
    pub fn output(&self) -> T
    where
        T: DeserializeOwned,
    {
        let Ok(output) = &self.result else { panic!("the run has no output: {}", self.ending()) };
        T::deserialize(output).expect("the workflow's result must read back as its type")
    }

    /// Why the run failed. Panics if it has not.
    #[track_caller]
    pub fn error(&self) -> &Error {
        match &self.result {
            Err(error) if self.state() == RunState::Failed => error,
            _ => panic!("the run did not fail: {}", self.ending()),
        }
    }

    /// Where the run stands. After a crash it is `Interrupted`.
    pub fn state(&self) -> RunState {
        self.info.state
    }

    /// The run as the store has it, with its summary and what it has spent.
    pub fn info(&self) -> &RunInfo {
        &self.info
    }

    /// What the run waits for, oldest first.
    pub fn questions(&self) -> &[Question] {
        &self.questions
    }

    /// Everything that happened, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The values that were published with `ctx.emit`. Panics if one is not an `E`.
    #[track_caller]
    pub fn emitted<E: DeserializeOwned>(&self) -> Vec<E> {
        let mut values = Vec::new();
        for event in &self.events {
            let Event::Emitted { key, value } = event else { continue };
            match E::deserialize(value) {
                Ok(value) => values.push(value),
                Err(error) => panic!("{key} emitted {value}, which is of another type: {error}"),
            }
        }
        values
    }

    /// The steps that executed and had their outcome stored, failures included, as they finished.
    pub fn executed(&self) -> Vec<&StepReport> {
        let finished = self.events.iter().filter_map(|event| match event {
            Event::StepFinished(report) => Some(report),
            _ => None,
        });
        finished.collect()
    }

    /// The tool calls that had their outcome stored, as they finished. A rejected one has an error.
    pub fn called(&self) -> Vec<&StepReport> {
        let finished = self.events.iter().filter_map(|event| match event {
            Event::ToolFinished(report) => Some(report),
            _ => None,
        });
        finished.collect()
    }

    /// The steps that were given a recorded outcome.
    pub fn replayed(&self) -> Vec<&StepReport> {
        let replayed = self.events.iter().filter_map(|event| match event {
            Event::StepReplayed(report) => Some(report),
            _ => None,
        });
        replayed.collect()
    }

    /// Asserts that exactly these steps executed, in any order. Each is a key or a label, and stands
    /// for one step: `["judge", "judge", "c2"]` is three.
    #[track_caller]
    pub fn assert_executed<'a>(&self, steps: impl IntoIterator<Item = &'a str>) {
        compare("executed", self.executed(), steps.into_iter().collect());
    }

    /// The same for the steps that were replayed.
    #[track_caller]
    pub fn assert_replayed<'a>(&self, steps: impl IntoIterator<Item = &'a str>) {
        compare("replayed", self.replayed(), steps.into_iter().collect());
    }

    /// The same for the [tool calls](Self::called), each by its key or its tool's name.
    #[track_caller]
    pub fn assert_called<'a>(&self, calls: impl IntoIterator<Item = &'a str>) {
        compare("called", self.called(), calls.into_iter().collect());
    }

    /// Resumes the run in a new process.
    #[track_caller]
    pub fn resume(&self) -> Trial<T> {
        self.resume_with(self.invocation.clone())
    }

    /// Resumes it with other input, or with edited code under the same `#[workflow(name = ..)]`.
    #[track_caller]
    pub fn resume_with<U>(&self, invocation: Invocation<U>) -> Trial<U> {
        Trial::new(&self.kit, invocation, Some(self.info.id.clone()))
    }

    /// Approves the action at `key`, and resumes.
    #[track_caller]
    pub fn approve(&self, key: &str) -> Trial<T> {
        self.decide(key, Decision::Approve)
    }

    /// Approves every action that the run waits on, and resumes.
    #[track_caller]
    pub fn approve_all(&self) -> Trial<T> {
        assert!(!self.questions.is_empty(), "there is nothing to approve: {}", self.ending());
        let mut trial = self.resume();
        trial.decisions.extend(self.questions.iter().map(|it| (it.clone(), Decision::Approve)));
        trial
    }

    /// Rejects the gate at `key`, and resumes.
    #[track_caller]
    pub fn reject(&self, key: &str, reason: &str) -> Trial<T> {
        self.decide(key, Decision::Reject(reason.into()))
    }

    /// Answers the question at `key`, or gives the result of the step in doubt there, and resumes.
    #[track_caller]
    pub fn answer(&self, key: &str, answer: impl Serialize) -> Trial<T> {
        let answer = serde_json::to_value(answer).expect("an answer must serialize as JSON");
        self.decide(key, Decision::Answer(answer))
    }

    /// Sends the run a message, and resumes.
    #[track_caller]
    pub fn send(&self, name: &str, value: impl Serialize) -> Trial<T> {
        self.resume().send(name, value)
    }

    /// Decides the question at `key` in the name of `test`, and resumes.
    #[track_caller]
    pub fn decide(&self, key: &str, decision: Decision) -> Trial<T> {
        let Some(question) = self.questions.iter().find(|question| question.key == key) else {
            panic!("nothing is asked at `{key}`: {}", self.ending());
        };
        let mut trial = self.resume();
        trial.decisions.push((question.clone(), decision));
        trial
    }

    /// How the attempt ended, as a clause for a message.
    pub(super) fn ending(&self) -> String {
        match (self.state(), &self.result) {
            (RunState::Waiting, _) => {
                let asked = self.questions.iter().map(|it| format!("{}: {}", it.key, it.kind));
                format!("it is waiting for a person at{}", lines(asked))
            }
            (RunState::Failed, Err(error)) => format!("it failed with {error:?}"),
            (state, Err(error)) => format!("it is {state}, because {error}"),
            (_, Ok(_)) => "it has completed".into(),
        }
    }
}

impl<T> fmt::Debug for Attempt<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}\n{}", self.info.id, self.ending(), self.info.summary)
    }
}

/// One execution, with why it was needed.
pub(super) fn describe(report: &StepReport) -> String {
    let StepReport { step, why, error, .. } = report;
    let error = error.as_ref().map(|error| format!(", failed: {error}")).unwrap_or_default();
    format!("{} at {} ({why}{error})", step.label, step.key)
}

#[track_caller]
fn compare(verb: &str, mut steps: Vec<&StepReport>, mut names: Vec<&str>) {
    // Keys first, or a label could take the very step that a key names.
    for by_key in [true, false] {
        names.retain(|name| {
            let named = |it: &&StepReport| {
                if by_key { *it.step.key == **name } else { is_named(&it.step, name) }
            };
            steps.iter().position(named).map(|index| steps.remove(index)).is_none()
        });
    }
    assert!(
        steps.is_empty() && names.is_empty(),
        "other steps were {verb} than expected\nexpected, but not {verb}:{}\n{verb}, but not expected:{}",
        lines(names),
        lines(steps.into_iter().map(describe)),
    );
}
