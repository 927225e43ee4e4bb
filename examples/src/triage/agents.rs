//! The three agents and the types of their answers.
//!
//! A tiny model follows examples far better than rules, so the instructions are mostly examples.

use serde::{Deserialize, Serialize};
use workflow_runtime::prelude::*;

/// What a ticket is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Topic {
    Payment,
    Bug,
    Password,
    Feature,
    Other,
}

impl Topic {
    /// What a reply on this topic should say.
    pub(super) fn policy(self) -> &'static str {
        match self {
            Self::Payment => "Apologise and say that we will refund any wrong charge.",
            Self::Bug => "Apologise and say that our engineers are looking into it.",
            Self::Password => "Apologise and say that we will help them back into their account.",
            Self::Feature => "Thank them and say that the product team will consider the idea.",
            Self::Other => "Thank them and say that a colleague will write back.",
        }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Class {
    pub topic: Topic,
}

pub fn classifier() -> Agent {
    Agent::new("classify").instructions(include_str!("prompts/classify.txt").trim_end())
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Draft {
    pub reply: String,
}

pub fn drafter() -> Agent {
    Agent::new("draft").instructions(include_str!("prompts/draft.txt").trim_end())
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Check {
    pub promise: Promise,
}

#[derive(PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Promise {
    Money,
    Fix,
    Help,
    Nothing,
}

pub fn checker() -> Agent {
    Agent::new("check").instructions(include_str!("prompts/check.txt").trim_end())
}
