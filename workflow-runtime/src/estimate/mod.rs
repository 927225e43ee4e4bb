//! A walk through a workflow on made-up answers, to learn what it would call.

mod from_schema;
mod from_type;
#[cfg(test)]
mod tests;

use crate::record::{Answer, Finished, Recorded};
use crate::run::Run;
use crate::step::Leaf;
use crate::{Changes, Decision, Preview, QuestionKind, Quote, Request, Usd, ctx::keys};
use serde::{Serialize, de::DeserializeOwned};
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
pub(crate) struct Findings {
    calls: BTreeMap<(Arc<str>, Option<String>), Calls>,
    unfollowed: Vec<String>,
    by_branch: HashMap<String, u32>,
    in_all: u32,
}

/// What stands in for a step's execution.
pub(crate) struct StandIn {
    answer: Option<Answer>,
    call: Option<(Option<String>, Quote)>,
}

impl Findings {
    pub fn into_estimate(self, preview: Preview) -> Estimate {
        Estimate { preview, calls: self.calls.into_values().collect(), unfollowed: self.unfollowed }
    }

    /// Lets the walk go on past `key` with `answer`, if there is one and the limits allow.
    fn follow<T>(&mut self, key: &str, answer: Option<T>) -> Option<T> {
        let in_branch = self.by_branch.entry(keys::branches(key)).or_default();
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

impl Leaf<'_> {
    /// In an estimate, makes up the result of a `#[step]`.
    pub fn imagine_step<T: Serialize + DeserializeOwned>(&mut self) {
        if self.run.findings.get().is_some() {
            let value = from_type::make_up::<T>(&text_for(&self.step.place.key));
            let answer = value.and_then(|value| serde_json::to_string(&value).ok());
            self.stand_in = Some(Box::new(StandIn { answer: answer.map(Answer::new), call: None }));
        }
    }

    /// In an estimate, makes up an agent's answer.
    pub fn imagine_call(&mut self, request: &Request) {
        if self.run.findings.get().is_none() {
            return;
        }
        let text = text_for(&self.step.place.key);
        let value = match &request.schema {
            Some(schema) => from_schema::make_up(schema, &text),
            None => Some(text.as_str().into()),
        };
        let answer = value.map(|value| Answer {
            changes: request.isolated.then(Box::<Changes>::default),
            conversation: Some(text),
            ..Answer::new(value.to_string())
        });
        let quote = self.run.runtime.require_executor().map(|executor| executor.quote(request));
        let call = Some((request.agent.model.clone(), quote.unwrap_or_default()));
        self.stand_in = Some(Box::new(StandIn { answer, call }));
    }

    /// Counts the step as executed, and gives its made-up outcome if the walk is to go on.
    pub fn pretend(&mut self, fits: impl FnOnce(&str) -> bool) -> Option<Recorded> {
        let StandIn { answer, call } = *self.stand_in.take()?;
        let mut findings = self.run.findings.get()?.lock();
        if let Some((model, quote)) = call {
            findings.count(&self.step.name, model, quote);
        }
        let key = &self.step.place.key;
        let answer = findings.follow(key, answer.filter(|answer| fits(&answer.json)))?;
        Some(Recorded(0, Arc::new(Finished { outcome: Ok(answer), ..self.blank() })))
    }
}

impl Run {
    /// In an estimate, what passes a gate.
    pub fn imagine_decision(&self, key: &str, kind: &QuestionKind) -> Option<Decision> {
        let findings = self.findings.get()?;
        let decision = match kind {
            QuestionKind::Approval { .. } => Some(Decision::Approve),
            QuestionKind::Answer { schema, .. } => {
                from_schema::make_up(schema, &text_for(key)).map(Decision::Answer)
            }
            // An estimate errs on the high side.
            QuestionKind::Rerun { .. } | QuestionKind::InDoubt { .. } => Some(Decision::Redo),
        };
        findings.lock().follow(key, decision)
    }
}
