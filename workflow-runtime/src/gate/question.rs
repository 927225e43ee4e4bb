//! What a run asks of a person, and what they can say.

use crate::agent::Schema;
use crate::store::seal::{seal, unseal};
use crate::{Error, ErrorKind, Result, Why, clock};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{fmt, time::SystemTime};

/// How much harm an action can do, which decides who may approve it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Risk {
    /// It only reads. Allowed by policy.
    G0,
    /// It changes only local things. Allowed by policy.
    G1,
    /// It changes shared state. Needs a person, or a [delegation](crate::Launch::delegate_g2).
    G2,
    /// It touches production or cannot be undone. Always needs a person.
    G3,
}

/// Something that a branch waits on a person for.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Question {
    /// The run's id.
    pub run: String,
    /// A number that no other question of this run has, even at the same key.
    pub id: u64,
    /// The key of the gate or step that waits.
    pub key: String,
    /// What is asked.
    #[serde(flatten)]
    pub kind: QuestionKind,
    /// When it was first asked.
    pub asked: SystemTime,
    /// When the gate's `.timeout` runs out.
    pub deadline: Option<SystemTime>,
}

/// What a [`Question`] asks, and so which [`Decision`]s fit it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum QuestionKind {
    /// May this action be taken? `Approve` or `Reject`.
    Approval { risk: Risk, action: Value },
    /// An `Answer` that fits the schema, or `Reject`.
    Answer { question: String, schema: Value },
    /// A step with effects completed at `earlier_key`, and then something changed. `Redo` executes
    /// it again; `Keep` goes on with its earlier result.
    Rerun { label: String, why: Why, earlier_key: String },
    /// A step may or may not have had its effect. `Answer` says that it did, with this result
    /// (`Keep` if it has none); `Redo` tries again.
    InDoubt { label: String, once: Option<String>, cause: String },
}

/// What a person says to a [`Question`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    /// Take the action.
    Approve,
    /// No, for this reason.
    Reject(String),
    /// The answer, or the result of a step in doubt.
    Answer(Value),
    /// Execute the step again.
    Redo,
    /// Do not execute the step again.
    Keep,
}

/// A question as stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Body {
    pub kind: QuestionKind,
    /// Tells a resume whether it is asking the same again.
    pub subject: String,
    pub asked: u64,
    pub deadline: Option<u64>,
}

/// A decision as stored.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decided {
    /// `None` if the deadline came first.
    pub decision: Option<Decision>,
    pub by: String,
    pub at: u64,
}

/// A [`Body`] or a [`Decided`] as the question at `key` keeps it.
pub(crate) fn stored(value: &impl Serialize, key: &str) -> Result<String> {
    Ok(seal(serde_json::to_string(value)?, key))
}

/// Reads back what [`stored`] gave.
pub(crate) fn parse<T: serde::de::DeserializeOwned>(text: &str, key: &str) -> Result<T> {
    unseal(text, key).and_then(|json| serde_json::from_str(json).ok()).ok_or_else(|| {
        let message = format_args!("the stored question at {key} is damaged; a resume asks again");
        Error::new(ErrorKind::Store, message)
    })
}

impl Question {
    pub(crate) fn read(run: &str, id: u64, key: &str, body: &str) -> Result<Self> {
        let Body { kind, asked, deadline, .. } = parse(body, key)?;
        let (asked, deadline) = (clock::time(asked), deadline.map(clock::time));
        Ok(Self { run: run.into(), id, key: key.into(), kind, asked, deadline })
    }
}

impl QuestionKind {
    pub(crate) fn check(&self, decision: &Decision) -> Result<()> {
        use Decision::*;
        if let Answer(value) = decision {
            crate::json::write(value).map_err(|it| it.context("the answer cannot be stored"))?;
        }
        let wanted = match (self, decision) {
            (Self::Answer { schema, .. }, Answer(value)) => {
                let fits = Schema::new(schema.clone()).check(value);
                return fits.map_err(|it| Error::invalid(format!("the answer does not fit: {it}")));
            }
            (Self::Approval { .. }, Approve | Reject(_))
            | (Self::Answer { .. }, Reject(_))
            | (Self::Rerun { .. }, Redo | Keep)
            | (Self::InDoubt { .. }, Answer(_) | Keep | Redo) => return Ok(()),
            (Self::Approval { .. }, _) => "approve or reject it",
            (Self::Answer { .. }, _) => "answer or reject it",
            (Self::Rerun { .. }, _) => "redo or keep it",
            (Self::InDoubt { .. }, _) => "answer with its result, or redo it",
        };
        Err(Error::invalid(format_args!("that does not decide this question: {wanted}")))
    }
}

impl fmt::Display for QuestionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Approval { risk, action } => write!(f, "approve this {risk:?} action? {action}"),
            Self::Answer { question, .. } => f.write_str(question),
            Self::Rerun { label, why, .. } => {
                write!(f, "{label} has had its effect ({why} since): redo it or keep it?")
            }
            Self::InDoubt { label, once, cause } => {
                let once = once.as_ref().map(|key| format!(" for {key:?}")).unwrap_or_default();
                write!(f, "did {label}{once} happen? It is in doubt: {cause}")
            }
        }
    }
}
