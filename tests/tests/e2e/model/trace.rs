//! What was seen to happen, for the reference to judge.

use super::case::{Kind, Step};
use std::{fmt, time::Duration};
use workflow_runtime::{Decision, ErrorKind, QuestionKind, Why};

/// Where a step stands.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Place {
    pub key: String,
    /// Which statement and items it is, whatever edits have done to its key.
    pub identity: u64,
    pub branches: String,
    /// What led to it, as far as a workflow can tell. If this differs, the fingerprint does.
    pub loose: u64,
    /// The same, and which executions had the effects. If this is equal, the fingerprint is.
    pub tight: u64,
}

#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Outcome {
    Value(String),
    Failure(ErrorKind),
}

/// The program coming to a step. Numbers of moments order what happens across branches.
#[derive(Clone, Debug, Default)]
pub struct Visit {
    pub step: Step,
    pub agent: bool,
    pub request: String,
    pub once: Option<String>,
    pub nap: Duration,
    /// Who gave the approval that covers it.
    pub approval: Option<String>,
    pub place: Place,
    pub began: Duration,
    /// Tells one execution from all others: the time of its start, or else its value.
    pub execution: Option<String>,
    /// When its body began, its value was published, or a new value was drawn.
    pub executed: Option<u64>,
    /// What its body returned.
    pub produced: Option<String>,
    pub not_performed: bool,
    pub asked: Vec<QuestionKind>,
    pub replayed: bool,
    pub why: Option<Why>,
    /// What the workflow saw, and when.
    pub outcome: Option<Outcome>,
    pub ended: u64,
    pub took: Duration,
    /// Whether it came when the run was ending, and got that error.
    pub refused: bool,
}

/// One call of the workflow's function.
#[derive(Debug, Default)]
pub struct Pass {
    pub visits: Vec<Visit>,
    pub began: u64,
    /// What was noted before this moment is in the store.
    pub durable: u64,
    /// Whether it went on until it returned or had only people to wait for.
    pub whole: bool,
    /// Whether the store refused a commit.
    pub faulted: bool,
    /// Whether it woke a waiting run, and so is to replay failures.
    pub woke: bool,
    pub redo: Option<String>,
    pub redo_all: bool,
    /// The empty key stands for all.
    pub keep: Option<String>,
}

/// What a person said.
#[derive(Debug)]
pub struct Ruling {
    pub key: String,
    pub question: QuestionKind,
    pub decision: Decision,
    pub by: String,
    pub at: u64,
}

impl Visit {
    pub fn kind(&self) -> Kind {
        self.step.kind
    }

    pub fn value(&self) -> Option<&str> {
        match &self.outcome {
            Some(Outcome::Value(value)) => Some(value),
            _ => None,
        }
    }

    pub fn failed(&self) -> bool {
        matches!(self.outcome, Some(Outcome::Failure(_)))
    }

    /// Whether it cost an execution, or a person's time.
    pub fn missed(&self) -> bool {
        self.executed.is_some() || !self.asked.is_empty()
    }
}

/// Whether `key` is at or under `outer`.
pub fn is_under(key: &str, outer: &str) -> bool {
    let rest = key.strip_prefix(outer);
    outer.is_empty() || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(['/', '~']))
}

impl fmt::Display for Visit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Place { key, tight, .. } = &self.place;
        write!(f, "{key} [{}] after {:04x}:", self.request, *tight as u16)?;
        self.asked.iter().try_for_each(|question| write!(f, " asked \"{question}\""))?;
        if self.executed.is_some() {
            write!(f, " EXECUTED")?;
            self.why.iter().try_for_each(|why| write!(f, " ({why})"))?;
        }
        match (&self.outcome, &self.produced) {
            (Some(Outcome::Value(value)), _) => write!(f, " {value}"),
            (Some(Outcome::Failure(kind)), _) => write!(f, " {kind:?}"),
            (None, Some(value)) => write!(f, " {value}, unseen"),
            (None, None) => write!(f, " {}", if self.refused { "refused" } else { "unfinished" }),
        }
    }
}
