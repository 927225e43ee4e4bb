//! What a model says, and what is recorded of it.

use crate::{Protocol, keys::Keys};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// What a step records on the way to its answer. Stores hold this form, so it may only grow.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Record {
    Turn(Written),
    Summary(Summary),
    /// What the model has been told between two turns.
    Note(String),
}

/// A turn that is not the last. Its text and its calls are read from its items.
#[derive(Serialize, Deserialize)]
pub(super) struct Written {
    pub model: String,
    pub protocol: Protocol,
    pub items: Vec<Value>,
    /// The provider's count of the conversation, up to the end of this turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens: Option<u64>,
}

/// What takes the place of the start of a conversation.
#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    pub text: String,
    /// How many entries at the end stay as they are.
    pub keep: usize,
    /// How many bytes it covers of the first of those, if that was too long to be read at once.
    pub read: usize,
}

/// What a model said in answer to one request.
#[derive(Default)]
pub(super) struct Turn {
    /// The protocol's own items, blocks, parts or message, as they arrived. They go back so, since
    /// providers sign them and add fields without notice. Only the model that wrote them gets them.
    pub items: Vec<Value>,
    /// The answer, without reasoning.
    pub text: String,
    pub reasoning: String,
    /// Calls of our tools.
    pub calls: Vec<Call>,
    /// What the provider did on its own before the answer, in order.
    pub asides: Vec<Aside>,
}

pub(super) struct Call {
    /// Empty where the protocol matches results by their order.
    pub id: String,
    pub name: String,
    /// A string, if the model wrote no valid JSON.
    pub arguments: Value,
}

pub(super) enum Aside {
    /// Text on the way to the answer.
    Remark(String),
    /// What the provider's web search was asked.
    Search(Value),
    /// What it found, or why it failed.
    Found(String),
}

pub(super) const THINK: &str = "<think>";
pub(super) const END_OF_THOUGHT: &str = "</think>";

impl Turn {
    /// Moves what an open model wrote in `<think>` tags from the text to the reasoning. Gives false
    /// if the tag was never closed, so that there is no answer.
    pub fn separate_reasoning(&mut self) -> bool {
        let Some((reasoning, answer)) = split_reasoning(&self.text) else { return true };
        let is_closed = answer.is_some();
        self.reasoning += reasoning.trim();
        self.text = answer.unwrap_or_default().to_owned();
        is_closed
    }

    /// Takes out any key that the endpoint has echoed.
    pub fn mask(&mut self, keys: &Keys) {
        keys.mask(&mut self.text);
        keys.mask(&mut self.reasoning);
        let arguments = self.calls.iter_mut().map(|call| {
            keys.mask(&mut call.name);
            &mut call.arguments
        });
        for value in self.items.iter_mut().chain(arguments) {
            keys.mask_json(value);
        }
        for item in &mut self.items {
            mask_escaped(item, keys);
        }
        for aside in &mut self.asides {
            match aside {
                Aside::Remark(text) | Aside::Found(text) => keys.mask(text),
                Aside::Search(asked) => keys.mask_json(asked),
            }
        }
    }
}

/// Arguments that are JSON in a string can spell a key with escapes, such as `\/`.
fn mask_escaped(value: &mut Value, keys: &Keys) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| mask_escaped(item, keys)),
        Value::Object(fields) => fields.values_mut().for_each(|field| mask_escaped(field, keys)),
        Value::String(json) if json.contains("\\/") || json.contains("\\u") => {
            let Ok(parsed) = serde_json::from_str::<Value>(json) else { return };
            let mut masked = parsed.clone();
            keys.mask_json(&mut masked);
            if masked != parsed {
                *json = masked.to_string();
            }
        }
        _ => {}
    }
}

/// The reasoning at the start of a text, if it has any, and the answer, if the reasoning ends.
pub(super) fn split_reasoning(text: &str) -> Option<(&str, Option<&str>)> {
    let (reasoning, answer) = match text.trim_start().strip_prefix(THINK) {
        Some(rest) => match rest.split_once(END_OF_THOUGHT) {
            Some(halves) => halves,
            None => return Some((rest, None)),
        },
        // Some chat templates put the opening tag in the prompt.
        None => text.split_once(END_OF_THOUGHT).filter(|(before, _)| !is_quoted(before, text))?,
    };
    Some((reasoning, Some(answer.trim_start())))
}

/// Whether the closing tag after `before` is something that the answer speaks of.
fn is_quoted(before: &str, text: &str) -> bool {
    before.contains(THINK)
        || before.ends_with(['`', '"', '\'', ' '])
        || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()
}
