//! Anthropic's Messages API.

use super::*;
use serde_json::json;

/// The lowest thinking budget that it takes.
const LEAST_BUDGET: u32 = 1024;

/// A cache write costs extra, so only what is sent again is marked: the instructions, which a
/// fan-out shares, and a conversation that goes on.
fn cached() -> Value {
    json!({ "type": "ephemeral" })
}

/// The cache is to hold all up to the end of a message that `is_marked`.
pub(super) fn write(said: &Message<'_>, is_marked: bool, json: &mut Json<'_>) {
    let mut blocks: Vec<_> = match said {
        Message::User(parts) => parts.iter().map(block).filter(|block| !is_blank(block)).collect(),
        Message::Assistant(text) => return json.item(message("assistant", text)),
        Message::Round(round) => {
            let blocks = round.written.items.iter().filter(|block| !is_blank(block));
            json.item(message("assistant", Vec::from_iter(blocks.map(sent_back))));
            // A paused turn has no results, and goes on from its last block.
            if round.results.is_empty() {
                return;
            }
            let result = |(call, result): (&Call, &str)| json!({ "type": "tool_result", "tool_use_id": call.id, "content": result });
            round.answered().map(result).collect()
        }
    };
    if is_marked && let Some(last) = blocks.last_mut() {
        last["cache_control"] = cached();
    }
    json.item(message("user", blocks));
}

pub(super) fn settings(query: &Query<'_>, json: &mut Json<'_>) {
    let system = (!query.system.is_empty())
        .then(|| json!([{ "type": "text", "text": query.system, "cache_control": cached() }]));
    let search = (query.searches > 0).then(
        || json!({ "type": "web_search_20250305", "name": "web_search", "max_uses": query.searches }),
    );
    // Thinking comes out of the output limit, and must leave room for the answer.
    let room = query.max_tokens - query.max_tokens.div_ceil(4);
    let (thinking, effort) = match query.thinking {
        Some(Thinking::Level(effort)) => {
            (json!({ "type": "adaptive", "display": "summarized" }), Some(level(effort)))
        }
        Some(Thinking::Budget(tokens)) if room >= LEAST_BUDGET => {
            (json!({ "type": "enabled", "budget_tokens": tokens.min(room) }), None)
        }
        _ => (Value::Null, None),
    };
    let format = query.format.map(|schema| json!({ "type": "json_schema", "schema": schema }));
    let output = (effort.is_some() || format.is_some())
        .then(|| object([("effort", effort.into()), ("format", format.into())]));
    json.field("model", query.model)
        .field("system", system)
        .field("stream", true)
        .field("max_tokens", query.max_tokens)
        .field("temperature", query.temperature)
        .field("thinking", thinking)
        .field("output_config", output)
        .tools(query.tools, search);
}

pub(super) fn tool(Definition { name, description, schema }: &Definition<'_>) -> Value {
    json!({ "name": name, "description": description, "input_schema": schema })
}

pub(super) fn call(block: &Value) -> Option<Call> {
    (block["type"] == "tool_use").then(|| Call {
        id: text(&block["id"]).into(),
        name: text(&block["name"]).into(),
        arguments: block["input"].clone(),
    })
}

fn block(part: &Part<'_>) -> Value {
    match part {
        Part::Text(text) => json!({ "type": "text", "text": text }),
        Part::Media(media) => {
            let kind = if is_image(media) { "image" } else { "document" };
            let source = object([
                ("type", "base64".into()),
                ("media_type", media.media_type.as_str().into()),
                ("data", base64(media)),
            ]);
            object([("type", kind.into()), ("source", source)])
        }
    }
}

/// The API refuses a call whose input is no object. llama.cpp opens a call with no input at all.
fn sent_back(block: &Value) -> Cow<'_, Value> {
    let mut block = Cow::Borrowed(block);
    if text(&block["type"]).ends_with("tool_use") && !block["input"].is_object() {
        block.to_mut()["input"] = json!({});
    }
    block
}

/// The API writes such blocks, but refuses them.
fn is_blank(block: &Value) -> bool {
    block["type"] == "text" && text(&block["text"]).trim().is_empty()
}

#[derive(Default)]
pub(super) struct Events {
    blocks: Vec<Block>,
    /// A later event repeats only some of the counts.
    usage: Value,
}

struct Block {
    index: Option<u64>,
    fields: Map<String, Value>,
    /// The JSON of a tool's input so far.
    input: String,
}

impl Reader for Events {
    fn read(&mut self, frame: &str, reading: &mut Reading) -> Result<(), Fault> {
        let mut event = parse(frame)?;
        let index = event["index"].as_u64();
        match text(&event["type"]) {
            "message_start" => {
                reading.name(event["message"]["model"].as_str());
                self.count(take(&mut event, "/message/usage"), reading);
            }
            "content_block_start" => {
                let block = take(&mut event, "/content_block");
                reading.write(text(&block["text"]));
                reading.think(text(&block["thinking"]));
                if block["type"] == "server_tool_use" {
                    reading.bill.searches += 1;
                }
                if let Value::Object(fields) = block {
                    self.blocks.push(Block { index, fields, input: String::new() });
                }
            }
            "content_block_delta" => {
                let block = self.blocks.iter_mut().rfind(|block| block.index == index);
                let garbled = || Fault::new(Cause::Broken, "the answer has a piece of no block");
                block.ok_or_else(garbled)?.add(take(&mut event, "/delta"), reading);
            }
            "message_delta" => {
                self.count(take(&mut event, "/usage"), reading);
                let Some(reason) = event["delta"]["stop_reason"].as_str() else { return Ok(()) };
                reading.is_paused = reason == "pause_turn";
                reading.stop = Some(match reason {
                    "end_turn" | "tool_use" | "stop_sequence" | "pause_turn" => {
                        Ok(StopReason::Completed)
                    }
                    "max_tokens" | "model_context_window_exceeded" => Ok(StopReason::MaxTokens),
                    "refusal" => Ok(StopReason::Refused),
                    "schema_enforcement_failed" => stopped(Cause::Malformed, reason),
                    _ => stopped(Cause::Final, reason),
                });
            }
            "message_stop" => reading.is_over = true,
            _ => {}
        }
        Ok(())
    }

    /// Only the text after the last search is the answer.
    fn finish(&mut self, reading: &mut Reading) {
        reading.turn.text.clear();
        for Block { fields, input, .. } in self.blocks.drain(..) {
            let mut block = Value::Object(fields);
            if !input.is_empty() {
                block["input"] = arguments(&input);
            }
            match text(&block["type"]) {
                "text" => reading.turn.text += text(&block["text"]),
                "server_tool_use" => {
                    reading.set_text_aside();
                    reading.turn.asides.push(Aside::Search(block["input"].clone()));
                }
                "web_search_tool_result" => {
                    let found = &block["content"];
                    reading.found(list(found).map(|it| &it["url"]).chain([&found["error_code"]]));
                }
                _ => {}
            }
            reading.turn.items.push(block);
        }
    }
}

impl Events {
    fn count(&mut self, usage: Value, reading: &mut Reading) {
        merge(&mut self.usage, usage);
        let usage = &self.usage;
        let reasoning = number(&usage["output_tokens_details"]["thinking_tokens"]);
        reading.count(Usage {
            input: number(&usage["input_tokens"]),
            cache_read: number(&usage["cache_read_input_tokens"]),
            cache_write: number(&usage["cache_creation_input_tokens"]),
            output: number(&usage["output_tokens"]).saturating_sub(reasoning),
            reasoning,
        });
        if let Some(searches) = usage["server_tool_use"]["web_search_requests"].as_u64() {
            reading.bill.searches = searches;
        }
    }
}

impl Block {
    fn add(&mut self, delta: Value, reading: &mut Reading) {
        let Value::Object(delta) = delta else { return };
        reading.write(delta.get("text").map_or("", text));
        reading.think(delta.get("thinking").map_or("", text));
        for (name, value) in delta {
            match (name.as_str(), value) {
                ("type", _) => {}
                ("partial_json", Value::String(piece)) => {
                    reading.received += piece.len() as u64;
                    self.input += &piece;
                }
                ("citation", citation) => {
                    merge(
                        self.fields.entry("citations").or_insert(Value::Null),
                        vec![citation].into(),
                    );
                }
                (_, Value::String(piece)) => append(&mut self.fields, &name, &piece),
                (_, other) => merge(self.fields.entry(name).or_insert(Value::Null), other),
            }
        }
    }
}
