//! Ways to get a better answer out of several agents than out of one.
//!
//! | To | Use |
//! |---|---|
//! | Weed out false claims | [`adversarial_verify`], [`adversarial_verify_all`] |
//! | Check a claim from several sides | [`perspective_diverse_verify`] |
//! | Pick the best of several attempts | [`judge_panel`] |
//! | Search in several ways at once | [`multi_modal_sweep`] |
//! | Search until nothing new turns up | [`loop_until_dry`] |
//! | Ask what a draft leaves out | [`completeness_critic`] |
//!
//! Each is made of [`Ctx::agent`](crate::Ctx::agent) and [`parallel!`](crate::parallel) alone, so it
//! replays and counts against a budget like your own code. Wrong arguments are refused before any
//! agent starts. An agent that fails, is cut off or gives an answer that does not parse *abstains*,
//! and the result says so; an error that [ends the run](crate::ErrorKind::is_run_fatal) is returned.

mod judge;
mod search;
#[cfg(test)]
mod tests;
mod verify;

pub use judge::{Candidate, Ranking, Score, judge_panel};
pub use search::{
    Critique, End, Finding, Round, Rounds, Search, Sweep, completeness_critic, loop_until_dry,
    multi_modal_sweep,
};
pub use verify::{
    Quorum, Ruling, Verdict, Vote, adversarial_verify, adversarial_verify_all,
    perspective_diverse_verify,
};

use crate::{Agent, Ctx, Error, ErrorKind, Result, parallel};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::{collections::HashSet, fmt};

/// An agent that gave no usable answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Abstention {
    /// Its name.
    pub agent: String,
    /// What went wrong, with the step's key and any text that the agent wrote.
    pub error: Error,
}

/// What some agents said to one goal, each in the order of the agents.
struct Answers<'a, T> {
    given: Vec<(&'a str, T)>,
    abstentions: Vec<Abstention>,
}

/// Puts each goal to each agent. A fan-out of fan-outs would use up two levels of `max_depth`, and
/// past that limit would run in sequence.
async fn ask_each<'a, T>(
    ctx: &mut Ctx,
    goals: &[(usize, String)],
    agents: &[&'a Agent],
) -> Result<Vec<Answers<'a, T>>>
where
    T: JsonSchema + DeserializeOwned + Send + 'static,
{
    let mut pairs = Vec::with_capacity(goals.len() * agents.len());
    for (number, goal) in goals {
        for (seat, agent) in agents.iter().enumerate() {
            // Unlike an index, this key stays put when the panel grows or a candidate drops out.
            pairs.push((format!("{number}.{seat}"), *agent, goal));
        }
    }
    let outcomes =
        parallel!(ctx, pairs, async |ctx, (_, agent, goal)| ctx.agent(agent, goal).output().await);
    let mut outcomes = outcomes.key(|(key, ..)| key.clone()).await?.into_iter();

    let mut all = Vec::with_capacity(goals.len());
    for _ in goals {
        let mut answers = Answers { given: Vec::new(), abstentions: Vec::new() };
        for (agent, outcome) in agents.iter().zip(&mut outcomes) {
            match unless_fatal(outcome)? {
                Ok(answer) => answers.given.push((agent.name.as_str(), answer)),
                Err(error) => {
                    answers.abstentions.push(Abstention { agent: agent.name.clone(), error });
                }
            }
        }
        all.push(answers);
    }
    Ok(all)
}

/// The same for one goal.
async fn ask<'a, T>(ctx: &mut Ctx, goal: String, agents: &[&'a Agent]) -> Result<Answers<'a, T>>
where
    T: JsonSchema + DeserializeOwned + Send + 'static,
{
    Ok(ask_each(ctx, &[(0, goal)], agents).await?.remove(0))
}

/// Lifts out an error that ends the run.
fn unless_fatal<T>(outcome: Result<T>) -> Result<Result<T>> {
    match outcome {
        Err(error) if error.kind().is_run_fatal() => Err(error),
        outcome => Ok(outcome),
    }
}

fn require(sound: bool, pattern: &str, need: impl fmt::Display) -> Result<()> {
    if sound {
        Ok(())
    } else {
        Err(Error::new(ErrorKind::Invalid, format!("`{pattern}` needs {need}")))
    }
}

fn require_text(pattern: &str, what: &str, text: &str) -> Result<()> {
    require(!text.trim().is_empty(), pattern, format_args!("a {what} that is not blank"))
}

/// Results credit agents by name, so agents that are meant to differ must have different ones.
fn require_distinct(pattern: &str, role: &str, agents: &[&Agent]) -> Result<()> {
    require(!agents.is_empty(), pattern, format_args!("at least one {role}"))?;
    let mut names = HashSet::new();
    agents.iter().try_for_each(|Agent { name, .. }| {
        let need = format_args!("each {role} to have its own name, but two are named `{name}`");
        require(names.insert(name), pattern, need)
    })
}

/// Text under a title, in a fence that nothing in the text can close.
fn quote(title: &str, text: &str) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("\n\n{title}:\n{fence}\n{text}\n{fence}")
}

/// A value as an agent reads it: a string as it is, anything else as JSON.
fn show(value: &impl Serialize) -> Result<String> {
    Ok(match serde_json::to_value(value)? {
        serde_json::Value::String(text) => text,
        mut value => {
            // A map's order must not change the request from one attempt to the next.
            value.sort_all_objects();
            value.to_string()
        }
    })
}
