//! What an agent step records as it works.
//!
//! A *session* is that work, over all the executions of the step that go on from each other. It is
//! a list of turns, each followed by the tool calls that it asked for. A call is an ordinary step.
//! Each turn, and the step's outcome, points back to the turn and the calls before it.

use super::Entry;
use crate::store::{Store, StoreResult};
use crate::types::{Spend, Usage, Usd};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::{collections::HashMap, mem, sync::Arc, time::Duration};

/// Entries read at a time. Other steps' entries lie between those of a session.
const WINDOW: u64 = 64;

/// The entry of the turn that asked for a call, and the call's index among that turn's.
pub(crate) type CallNumber = (u64, u32);

/// Where in an agent's work a step is.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Within {
    pub session: u64,
    /// `None` for a step of a workflow that the agent has called as a tool.
    pub call: Option<CallNumber>,
    /// For such a step, a hash of that call. It is part of the step's
    /// [`arguments`](super::Step::arguments), so that no outcome moves into the call or out of it.
    #[serde(skip)]
    pub salt: u64,
    /// For such a step, the agent's time limit, which is its own unless it has another.
    #[serde(skip)]
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub session: u64,
    pub key: Arc<str>,
    /// How many turns come before it.
    pub index: u32,
    /// How many of the turns up to this one a person would count: those in which the model spoke.
    pub count: u32,
    /// What the executor has recorded; or with `is_reply`, a reply that was sent back for repair.
    pub json: String,
    pub is_reply: bool,
    /// Its transcript, as a JSON list.
    pub lines: String,
    /// Whether the executor has run a tool itself, in a step that may write.
    pub may_have_written: bool,
    pub directory: Option<String>,
    /// The entries of the turn before it, and of that one's calls.
    pub after: Vec<u64>,
    /// These three are of the whole session so far.
    pub usage: Usage,
    pub cost: Option<Usd>,
    pub spend: Spend,
    /// What this execution has been charged, and what it owes if it is cut off.
    pub charged: Spend,
    pub owed: Spend,
}

impl Turn {
    pub fn lines(&self) -> Vec<Value> {
        serde_json::from_str(&self.lines).unwrap_or_default()
    }
}

/// What an agent's outcome says of its session.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SessionEnd {
    pub id: u64,
    /// See [`Turn::after`].
    pub after: Vec<u64>,
    /// What the budget was charged under other entries: earlier executions, and tool calls.
    pub earlier: Spend,
}

/// A turn with the results of its calls, as read back.
#[derive(Default)]
pub(crate) struct Worked {
    /// `None` for calls that came before any turn.
    pub turn: Option<Arc<Turn>>,
    pub results: Vec<Value>,
}

impl Worked {
    /// All that leads up to these entries, oldest first, and whether no damage has cut it short.
    pub fn read(store: &dyn Store, run: u64, after: &[u64]) -> StoreResult<(Vec<Self>, bool)> {
        let (mut all, mut window, mut is_whole) = (Vec::new(), HashMap::new(), true);
        let mut wanted = after.to_vec();
        while !wanted.is_empty() {
            let mut worked = Self::default();
            for number in mem::take(&mut wanted).into_iter().rev() {
                if !window.contains_key(&number) {
                    let before = number.saturating_sub(WINDOW);
                    let entries = store.entries(run, before, (number - before) as usize)?;
                    window = entries.into_iter().collect();
                }
                match window.get(&number).and_then(|bytes| Entry::decode(number, bytes)) {
                    Some(Entry::Turn(turn)) => {
                        wanted = turn.after.iter().copied().filter(|it| *it < number).collect();
                        worked.turn = Some(turn);
                    }
                    Some(Entry::Finished(call)) => worked.results.push(match &call.outcome {
                        Ok(answer) => serde_json::from_str(&answer.json).unwrap_or_default(),
                        Err(error) => format!("Error: {}", error.message()).into(),
                    }),
                    _ => is_whole = false,
                }
            }
            worked.results.reverse();
            all.push(worked);
        }
        all.reverse();
        Ok((all, is_whole))
    }

    /// The transcript of each reply that was sent back for repair, and then of what followed.
    pub fn transcripts(all: Vec<Self>) -> Vec<Vec<Value>> {
        let (mut done, mut lines) = (Vec::new(), Vec::new());
        for Self { turn, results } in all {
            let mut results = results.into_iter().map(result_line);
            let said = turn.as_ref().map(|turn| turn.lines()).unwrap_or_default();
            // The calls that we ran are the last. A provider may have made others before them.
            let is_call = |line: &&Value| line["role"] == "call";
            let mut foreign = said.iter().filter(is_call).count().saturating_sub(results.len());
            for line in said {
                let is_ours = is_call(&&line) && foreign == 0;
                foreign = foreign.saturating_sub(usize::from(is_call(&&line)));
                lines.push(line);
                lines.extend(is_ours.then(|| results.next()).flatten());
            }
            lines.extend(results);
            if turn.is_some_and(|turn| turn.is_reply) {
                done.push(mem::take(&mut lines));
            }
        }
        done.push(lines);
        done
    }
}

/// A result with more than text, such as images, has its text in the field of that name.
fn result_line(result: Value) -> Value {
    let text = result.as_str().or(result["text"].as_str());
    json!({ "role": "tool", "name": null, "text": text.map_or_else(|| result.to_string(), Into::into) })
}
