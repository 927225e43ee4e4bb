//! Questions, decisions and messages as they are stored.

use crate::store::seal::{seal, unseal};
use crate::types::{Decision, Error, ErrorKind, Question, QuestionKind, Result, clock};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Who approves the actions that need no person.
pub(crate) const POLICY: &str = "policy";

/// A question as stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Body {
    pub kind: QuestionKind,
    /// Tells a resume whether it is asking the same again.
    pub subject: String,
    pub asked: u64,
    pub deadline: Option<u64>,
    /// See [`Links::item`](super::Links::item).
    #[serde(default)]
    pub item: u64,
    #[serde(default)]
    pub may_repeat: bool,
}

/// A decision as stored.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Decided {
    /// `None` if the deadline came first.
    pub decision: Option<Decision>,
    pub by: String,
    pub at: u64,
}

/// A [message](crate::Store::send) as stored.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sent {
    pub name: String,
    pub value: Value,
    pub at: u64,
}

/// A [`Body`], a [`Decided`] or a [`Sent`] as the question at `key` keeps it.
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
        let Body { kind, asked, deadline, may_repeat, .. } = parse(body, key)?;
        let (asked, deadline) = (clock::time(asked), deadline.map(clock::time));
        Ok(Self { run: run.into(), id, key: key.into(), kind, asked, deadline, may_repeat })
    }
}
