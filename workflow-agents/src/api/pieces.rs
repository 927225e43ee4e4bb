//! Joins the parts of a Chat Completions answer that a tool loop must hand back.
//!
//! genai reads no `reasoning_details` from a stream. It does join tool calls, but copies the
//! arguments so far for each piece, and repeats a call whose index leaves a gap.

use genai::chat::{ContentPart, CustomPart, ToolCall};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::HashMap;

/// The fields of a block of reasoning that come in pieces.
const PROSE: [&str; 2] = ["text", "summary"];

#[derive(Default)]
pub(super) struct Pieces {
    reasoning: Vec<Map<String, Value>>,
    calls: Vec<Call>,
    /// Where in `calls` the latest call of each index is.
    open: HashMap<Option<u64>, usize>,
}

#[derive(Default)]
struct Call {
    id: String,
    name: String,
    arguments: String,
}

#[derive(Deserialize)]
struct Frame {
    choices: Vec<Choice>,
}

#[derive(Deserialize)]
struct Choice {
    delta: Delta,
}

#[derive(Deserialize)]
struct Delta {
    reasoning_details: Option<Vec<Map<String, Value>>>,
    tool_calls: Option<Vec<Value>>,
}

impl Pieces {
    /// Gives how many bytes of tool calls the frame had.
    pub fn read(&mut self, frame: &str) -> usize {
        let frame = serde_json::from_str::<Frame>(frame).ok();
        let Some(Choice { delta }) = frame.and_then(|it| it.choices.into_iter().next()) else {
            return 0;
        };
        delta.reasoning_details.into_iter().flatten().for_each(|piece| self.add_reasoning(piece));
        delta.tool_calls.iter().flatten().map(|piece| self.add_call(piece)).sum()
    }

    pub fn into_parts(self) -> impl Iterator<Item = ContentPart> {
        let reasoning = self
            .reasoning
            .into_iter()
            .map(|block| ContentPart::Custom(CustomPart { model_iden: None, data: block.into() }));
        let calls =
            self.calls.into_iter().enumerate().map(|(number, Call { id, name, arguments })| {
                ContentPart::ToolCall(ToolCall {
                    call_id: if id.is_empty() { format!("call_{number}") } else { id },
                    fn_name: name,
                    // The model is told if they are no object.
                    fn_arguments: serde_json::from_str(&arguments).unwrap_or(arguments.into()),
                    thought_signatures: None,
                })
            });
        reasoning.chain(calls)
    }

    /// A signature covers a whole block's text, and comes with its last piece.
    fn add_reasoning(&mut self, piece: Map<String, Value>) {
        let goes_on = |block: &&mut Map<String, Value>| {
            ["type", "index"].iter().all(|&field| block.get(field) == piece.get(field))
                && !piece.contains_key("data")
        };
        let Some(block) = self.reasoning.last_mut().filter(goes_on) else {
            return self.reasoning.push(piece);
        };
        for (field, value) in piece.into_iter().filter(|(_, it)| !it.is_null() && it != "") {
            match (block.get_mut(&field), value.as_str()) {
                (Some(Value::String(text)), Some(more)) if PROSE.contains(&&*field) => {
                    *text += more
                }
                _ => drop(block.insert(field, value)),
            }
        }
    }

    fn add_call(&mut self, piece: &Value) -> usize {
        let (index, function) = (piece["index"].as_u64(), &piece["function"]);
        let [id, name] =
            [&piece["id"], &function["name"]].map(|it| it.as_str().unwrap_or_default());
        // Some servers give all calls one index, or none, and tell them apart by their ids.
        let is_another = |call: &Call| !name.is_empty() && !id.is_empty() && id != call.id;
        let open = self.open.get(&index).copied().filter(|&at| !is_another(&self.calls[at]));
        let at = open.unwrap_or_else(|| {
            self.open.insert(index, self.calls.len());
            self.calls.push(Call { id: id.into(), ..Call::default() });
            self.calls.len() - 1
        });
        let call = &mut self.calls[at];
        if !name.is_empty() {
            name.clone_into(&mut call.name);
        }
        let before = call.arguments.len();
        match &function["arguments"] {
            Value::Null => {}
            Value::String(more) => call.arguments += more,
            whole => call.arguments += &whole.to_string(),
        }
        id.len() + name.len() + call.arguments.len() - before
    }
}
