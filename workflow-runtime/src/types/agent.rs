//! An agent as data.

use crate::types::Usd;
use serde::{Deserialize, Serialize};

/// What an agent may do to the world. It decides how the agent's steps replay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Permissions {
    /// It sees only its request: a pure step.
    #[default]
    None,
    /// It may look at files or call tools that change nothing: a reading step.
    Read,
    /// It may change things: a writing step.
    Write,
}

/// How hard a model should think.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Effort {
    Low,
    Medium,
    High,
    XHigh,
    Max,
}

/// A name, instructions, a model, tools, permissions and limits. All but its fallbacks is part of a
/// step's request, so changing it runs again those of the agent's steps on which no effect rests.
///
/// ```
/// use workflow_runtime::Agent;
///
/// let judge = Agent::new("judge").instructions("Score this from 1 to 10.").max_tokens(200);
/// assert_eq!(judge.name, "judge");
/// ```
// What is not set is left out of the hash, so a new setting does not strand stored steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Agent {
    /// The name shown in progress and reports.
    pub name: String,
    /// The system prompt.
    pub instructions: String,
    /// The model; without one, the run's or else the executor's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The models that take over, in order, while that one is down.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub fallback: Vec<String>,
    /// The names of the executor's tools that it may call.
    pub tools: Vec<String>,
    /// What it may do to the world.
    pub permissions: Permissions,
    /// Whether every call of it is [isolated](crate::AgentCall::isolate).
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub isolated: bool,
    /// The most output tokens of one model call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<u32>,
    /// The most turns of a tool loop. A model API is then asked once more, to conclude.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_turns: Option<u32>,
    /// The most that one step may cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_usd: Option<Usd>,
    /// How often an answer that does not fit its schema is sent back; 2 unless set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_repairs: Option<u32>,
    /// The sampling temperature.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    /// The reasoning effort.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub effort: Option<Effort>,
}

impl Agent {
    /// An agent with no instructions and no tools.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// Sets the system prompt.
    #[must_use]
    pub fn instructions(self, instructions: impl Into<String>) -> Self {
        Self { instructions: instructions.into(), ..self }
    }

    /// Sets the model, such as `openai/gpt-6.1-terra`.
    #[must_use]
    pub fn model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    /// Adds a model that takes over while the earlier ones are down, reject the key or have no
    /// quota left. Adding one runs no step again.
    ///
    /// ```
    /// use workflow_runtime::Agent;
    ///
    /// let support =
    ///     Agent::new("support").model("anthropic/claude-sonnet-5-5").fallback("openai/gpt-6.1-terra");
    /// ```
    #[must_use]
    pub fn fallback(mut self, model: impl Into<String>) -> Self {
        self.fallback.push(model.into());
        self
    }

    /// Adds tools by name. An agent with tools has at least [`Permissions::Read`].
    #[must_use]
    pub fn tools(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        self.tools.extend(tools.into_iter().map(Into::into));
        self
    }

    /// Sets what it may do to the world.
    #[must_use]
    pub fn permissions(self, permissions: Permissions) -> Self {
        Self { permissions, ..self }
    }

    /// [Isolates](crate::AgentCall::isolate) every call of it.
    #[must_use]
    pub fn isolate(self) -> Self {
        Self { isolated: true, ..self }
    }

    /// Limits the output tokens of one model call.
    #[must_use]
    pub fn max_tokens(self, tokens: u32) -> Self {
        Self { max_tokens: Some(tokens), ..self }
    }

    /// Limits the turns of a tool loop. A model API is then asked once more, to conclude.
    #[must_use]
    pub fn max_turns(self, turns: u32) -> Self {
        Self { max_turns: Some(turns), ..self }
    }

    /// Limits what one step may cost.
    #[must_use]
    pub fn max_usd(self, dollars: f64) -> Self {
        Self { max_usd: Some(Usd::new(dollars)), ..self }
    }

    /// Limits how often an answer that does not fit its schema is sent back.
    #[must_use]
    pub fn max_repairs(self, repairs: u32) -> Self {
        Self { max_repairs: Some(repairs), ..self }
    }

    /// Sets the sampling temperature.
    #[must_use]
    pub fn temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Sets the reasoning effort.
    #[must_use]
    pub fn effort(self, effort: Effort) -> Self {
        Self { effort: Some(effort), ..self }
    }
}
