//! The conversation that an agent call starts from.

use super::Attachment;
use crate::engine::Run;
use crate::record::{Finished, Worked};
use crate::types::{Error, ErrorKind, Hash, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::{fmt, sync::Arc};
use tokio::sync::OnceCell;

/// Who has said a [`Message`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Role {
    User,
    Assistant,
}

/// Something that was said before an agent's goal. Its JSON is `{"role": "user", "content": ".."}`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who said it.
    pub role: Role,
    /// Its text.
    pub content: String,
    /// The images and files that went with it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
    /// What the executor [recorded](crate::StepCtx::record_turn) on the way to this answer: each
    /// turn, followed by the result of each of its calls.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub turns: Vec<Value>,
}

impl Message {
    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self {
            role: Role::User,
            content: content.into(),
            attachments: Vec::new(),
            turns: Vec::new(),
        }
    }

    /// What the agent answered.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: Role::Assistant, ..Self::user(content) }
    }
}

/// A call that has been answered, for later ones to continue. A replay makes it again from the
/// workflow's own goals, so no step stores what was said before it.
pub(super) struct Exchange {
    pub earlier: Option<Arc<Exchange>>,
    /// What it added to that: any history that the caller gave, and then its goal.
    pub asked: Vec<Message>,
    pub run: u64,
    pub finished: Arc<Finished>,
    /// Whether its answer is text, and not JSON for a schema.
    pub is_text: bool,
    pub turns: OnceCell<Vec<Value>>,
}

impl Exchange {
    /// Stands for the whole conversation in the request of a call that continues it.
    pub fn hash(&self) -> Hash {
        let after = self.finished.session.iter().flat_map(|it| &it.after);
        let after = Vec::from_iter(after.flat_map(|entry| entry.to_le_bytes()));
        self.finished.step.place.request.then(&[self.json().as_bytes(), &after])
    }

    /// All that has been said, oldest first.
    pub async fn messages(&self, run: &Run) -> Result<Vec<Message>> {
        let all = Vec::from_iter(std::iter::successors(Some(self), |it| it.earlier.as_deref()));
        let mut messages = Vec::with_capacity(all.len() * 2);
        for exchange in all.into_iter().rev() {
            let text =
                exchange.is_text.then(|| serde_json::from_str(exchange.json()).ok()).flatten();
            let answer = Message::assistant(text.unwrap_or_else(|| exchange.json().to_owned()));
            let turns = exchange.turns.get_or_try_init(|| exchange.read_turns(run)).await?.clone();
            messages.extend(exchange.asked.iter().cloned().chain([Message { turns, ..answer }]));
        }
        Ok(messages)
    }

    fn json(&self) -> &str {
        self.finished.outcome.as_ref().map_or("", |answer| &answer.json)
    }

    async fn read_turns(&self, run: &Run) -> Result<Vec<Value>> {
        let Some(end) = &self.finished.session else { return Ok(Vec::new()) };
        let (number, after, _working) = (self.run, end.after.clone(), run.working.count());
        let read = run.services.db.read(move |store| Worked::read(store, number, &after)).await;
        let (all, is_whole) = read.map_err(|error| Error::new(ErrorKind::Store, error))?;
        // Part of the turns would leave calls without results. The answer alone makes sense.
        let mut turns = Vec::new();
        for Worked { turn, results } in all.into_iter().filter(|_| is_whole) {
            let turn = turn.filter(|turn| !turn.is_reply);
            turns.extend(turn.map(|it| serde_json::from_str::<Value>(&it.json)).transpose()?);
            turns.extend(results);
        }
        Ok(turns)
    }
}

/// In a loop, since a long conversation is a long chain.
impl Drop for Exchange {
    fn drop(&mut self) {
        while let Some(mut earlier) = self.earlier.take().and_then(Arc::into_inner) {
            self.earlier = earlier.earlier.take();
        }
    }
}

impl PartialEq for Exchange {
    fn eq(&self, other: &Self) -> bool {
        self.hash() == other.hash()
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}
