//! What a run asks of a person, and what they can say.

use super::{Error, Result, Schema, Why};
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

/// Something that a branch waits for, from a person or as a message.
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
    /// Whether it asks anew for an approval that may have been acted on, as by a step that was cut off.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_repeat: bool,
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
    /// The run waits for a [message](crate::Ctx::receive) with this name. A person may give an
    /// `Answer` in its place, or `Reject`.
    Message { name: String },
    /// The record has a final outcome at `earlier_key` that is not quite this step's. `Redo`
    /// executes the step; `Keep` goes on with that outcome.
    Rerun { label: String, why: Why, earlier_key: String },
    /// A step may or may not have had its effect. `Answer` says that it did, with this result
    /// (`Keep` if it has none); `Reject` says that it did not; `Redo` tries again.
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

impl QuestionKind {
    /// Whether the workflow asks it, and not the replay rules.
    pub(crate) fn is_gate(&self) -> bool {
        matches!(self, Self::Approval { .. } | Self::Answer { .. } | Self::Message { .. })
    }

    /// Stored questions are known by this, among other things.
    pub(crate) fn tag(&self) -> &'static str {
        match self {
            Self::Approval { .. } => "approval",
            Self::Answer { .. } => "answer",
            Self::Message { .. } => "message",
            Self::Rerun { .. } => "rerun",
            Self::InDoubt { .. } => "doubt",
        }
    }

    pub(crate) fn check(&self, decision: &Decision) -> Result<()> {
        use Decision::*;
        if let Answer(value) = decision {
            super::json::write(value).map_err(|it| it.context("the answer cannot be stored"))?;
        }
        let wanted = match (self, decision) {
            (Self::Rerun { why: Why::ItemChanged, .. }, Keep) => {
                "the earlier result may be another item's, so redo it or put the items back"
            }
            (Self::Rerun { why: Why::OtherEffect, .. }, Keep) => {
                "the recorded effect is of another kind or type, so redo it or put the code back"
            }
            (Self::Answer { schema, .. }, Answer(value)) => {
                let fits = Schema::new(schema.clone()).check(value);
                return fits.map_err(|it| Error::invalid(format!("the answer does not fit: {it}")));
            }
            (Self::Approval { .. }, Approve | Reject(_))
            | (Self::Answer { .. }, Reject(_))
            | (Self::Message { .. }, Answer(_) | Reject(_))
            | (Self::Rerun { .. }, Redo | Keep)
            | (Self::InDoubt { .. }, Answer(_) | Reject(_) | Keep | Redo) => return Ok(()),
            (Self::Approval { .. }, _) => "approve or reject it",
            (Self::Answer { .. }, _) => "answer or reject it",
            (Self::Message { .. }, _) => "send the message, or reject it",
            (Self::Rerun { .. }, _) => "redo or keep it",
            (Self::InDoubt { .. }, _) => "answer with its result, reject it or redo it",
        };
        Err(Error::invalid(format_args!("that does not decide this question: {wanted}")))
    }
}

impl fmt::Display for QuestionKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Approval { risk, action } => write!(f, "approve this {risk:?} action? {action}"),
            Self::Answer { question, .. } => f.write_str(question),
            Self::Message { name } => write!(f, "it waits for the message {name:?}"),
            Self::Rerun { label, why, earlier_key } => match why {
                Why::EffectNotReached => write!(
                    f,
                    "{label} is new, but the run has not come to its recorded effect at \
                     {earlier_key}: execute it too (redo), or take that effect for it (keep)?"
                ),
                Why::OtherEffect => write!(
                    f,
                    "{label} is new, but the run has not come to its recorded effect at \
                     {earlier_key}, which cannot stand for it: execute it too (redo)?"
                ),
                Why::ItemChanged => write!(
                    f,
                    "{label} is new, but what may be another item had its effect at \
                     {earlier_key}: execute it too (redo)?"
                ),
                Why::OtherRun => write!(
                    f,
                    "{label} has an outcome in run {earlier_key}, which has the same input and \
                     was unfinished. Resume that run instead, or else: do it again (redo), or take \
                     that outcome (keep)?"
                ),
                _ => write!(f, "{label} is in the run's past ({why} since): redo it or keep it?"),
            },
            Self::InDoubt { label, once, cause } => {
                let once = once.as_ref().map(|key| format!(" for {key:?}")).unwrap_or_default();
                write!(f, "did {label}{once} happen? It is in doubt: {cause}")
            }
        }
    }
}
