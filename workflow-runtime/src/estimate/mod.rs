//! A walk through a workflow on made-up answers, to learn what it would call.

mod check;
mod from_schema;
#[cfg(test)]
mod tests;

pub use check::Checked;

use crate::engine::run::{Imagination, StandIn};
use crate::record::{Answer, Step};
use crate::runner::Launch;
use crate::types::{
    Changes, Decision, Error, Key, Preview, QuestionKind, Quote, Result, RunError, Usd,
};
use parking_lot::Mutex;
use serde::Serialize;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

// Made-up answers may never satisfy a loop or end a recursion.
const MOST_IN_A_BRANCH: u32 = 1000;
const MOST_IN_ALL: u32 = 1_000_000;

/// What a run would call; see [`Launch::estimate`](crate::Launch::estimate).
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The steps that would execute, and the gates that would wait.
    #[serde(flatten)]
    pub preview: Preview,
    /// The agent calls, by agent and model.
    pub calls: Vec<Calls>,
    /// The keys past which the walk did not go: no answer could be made up there, or the branch
    /// had been given a thousand.
    pub unfollowed: Vec<String>,
}

/// The calls of one agent to one model. Bounds cover the first request of each call, and so no
/// repairs or further turns.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Calls {
    /// The agent's name.
    pub agent: String,
    /// The model, if one is named.
    pub model: Option<String>,
    /// How many there are.
    pub count: u64,
    /// The most tokens that they can use, if each has a bound.
    pub max_tokens: Option<u64>,
    /// The most that they can cost, if each has a bound.
    pub max_usd: Option<Usd>,
}

/// What an estimate has found so far.
#[derive(Default)]
struct Findings {
    /// Whether it decides gates too, or leaves their branches waiting.
    passes_gates: bool,
    calls: BTreeMap<(Arc<str>, Option<String>), Calls>,
    unfollowed: Vec<String>,
    by_branch: HashMap<String, u32>,
    in_all: u32,
}

impl<T, const BACKGROUND: bool> Launch<T, BACKGROUND> {
    /// Like [`dry_run`](Self::dry_run), but each step that would execute is given a made-up result
    /// and each gate is passed, so that the walk reaches the end and counts the agent calls.
    ///
    /// A made-up list has one item and a made-up `bool` is true, so where answers decide how much
    /// follows, the count is that of this one case.
    pub async fn estimate(self) -> Result<Estimate, RunError> {
        self.walk(Findings { passes_gates: true, ..Findings::default() }).await
    }

    async fn walk(self, findings: Findings) -> Result<Estimate, RunError> {
        let (Self { runner, order, .. }, findings) = (self, Arc::new(Mutex::new(findings)));
        let preview =
            runner.shared.dry_run(&runner.runtime_id(), order, Some(findings.clone())).await;
        let Findings { calls, unfollowed, .. } = std::mem::take(&mut *findings.lock());
        Ok(Estimate {
            preview: preview.map_err(Error::into_std)?,
            calls: calls.into_values().collect(),
            unfollowed,
        })
    }
}

impl Findings {
    /// Lets the walk go on past `key` with `answer`, if there is one and the limits allow.
    fn follow<T>(&mut self, key: &str, answer: Option<T>) -> Option<T> {
        let in_branch = self.by_branch.entry(Key::new(key).branch()).or_default();
        (*in_branch, self.in_all) = (*in_branch + 1, self.in_all + 1);
        let answer = answer.filter(|_| *in_branch < MOST_IN_A_BRANCH && self.in_all < MOST_IN_ALL);
        self.unfollowed.extend(answer.is_none().then(|| key.into()));
        answer
    }

    fn count(&mut self, agent: &Arc<str>, model: Option<String>, quote: Quote) {
        let calls = self.calls.entry((agent.clone(), model.clone())).or_insert_with(|| Calls {
            agent: agent.to_string(),
            model,
            count: 0,
            max_tokens: Some(0),
            max_usd: Some(Usd::ZERO),
        });
        calls.count += 1;
        calls.max_tokens = calls.max_tokens.zip(quote.max_tokens).map(|(a, b)| a.saturating_add(b));
        calls.max_usd = calls.max_usd.zip(quote.max_usd).map(|(sum, bound)| sum + bound);
    }
}

/// Text that differs from step to step, so that it can key a fan-out.
fn text_for(key: &str) -> String {
    format!("made up for {key}")
}

impl Imagination for Mutex<Findings> {
    fn answer(&self, step: &Step, stand_in: StandIn<'_>) -> Option<Answer> {
        let (text, mut findings) = (text_for(&step.place.key), self.lock());
        let answer = match stand_in {
            StandIn::Step(make_up) => make_up(&text).map(Answer::new),
            StandIn::Call(request, quote) => {
                findings.count(&step.name, request.agent.model.clone(), quote);
                let value = match &request.schema {
                    Some(schema) => from_schema::make_up(schema, &text),
                    None => Some(text.as_str().into()),
                };
                value.map(|value| Answer {
                    changes: request.isolated.then(Box::<Changes>::default),
                    conversation: Some(text),
                    ..Answer::new(value.to_string())
                })
            }
        };
        findings.follow(&step.place.key, answer)
    }

    fn did_not_fit(&self, key: &str) {
        self.lock().unfollowed.push(key.into());
    }

    fn decision(&self, key: &str, kind: &QuestionKind) -> Option<Decision> {
        let mut findings = Some(self.lock()).filter(|findings| findings.passes_gates)?;
        let decision = match kind {
            QuestionKind::Approval { .. } => Some(Decision::Approve),
            QuestionKind::Answer { schema, .. } => {
                from_schema::make_up(schema, &text_for(key)).map(Decision::Answer)
            }
            QuestionKind::Message { .. } => None,
            // An estimate errs on the high side.
            QuestionKind::Rerun { .. } | QuestionKind::InDoubt { .. } => Some(Decision::Redo),
        };
        findings.follow(key, decision)
    }
}
