//! OpenAI's Responses API, used without state: each request holds the whole conversation.

use super::*;
use serde_json::json;

/// OpenAI refuses a lower output limit.
const FEWEST_TOKENS: u32 = 16;

pub(super) fn write(said: &Message<'_>, json: &mut Json<'_>) {
    match said {
        Message::User(parts) => {
            json.item(message("user", Value::from_iter(parts.iter().map(part))))
        }
        Message::Assistant(text) => {
            json.item(json!({ "type": "message", "role": "assistant", "content": text }));
        }
        Message::Round(round) => {
            for item in &round.written.items {
                json.item(item);
            }
            for (call, result) in round.answered() {
                json.item(
                    json!({ "type": "function_call_output", "call_id": call.id, "output": result }),
                );
            }
        }
    }
}

pub(super) fn settings(query: &Query<'_>, json: &mut Json<'_>) {
    let search = (query.searches > 0).then(|| json!({ "type": "web_search" }));
    let mut include = Vec::from_iter(search.is_some().then_some("web_search_call.action.sources"));
    if query.may_send("encrypted_content") && !query.tools.is_empty() {
        include.push("reasoning.encrypted_content");
    }
    let format = query.format.map(|schema| {
        json!({ "format": { "type": "json_schema", "name": "answer", "strict": true, "schema": schema } })
    });
    // No summary of the reasoning is asked for: organisations that are not verified are refused it.
    let reasoning = match query.thinking {
        Some(Thinking::Level(effort)) => json!({ "effort": level(effort) }),
        _ => Value::Null,
    };
    json.field("model", query.model)
        .field("instructions", Some(query.system).filter(|text| !text.is_empty()))
        .field("stream", true)
        .field("store", false)
        .field("include", Some(include).filter(|it| !it.is_empty()))
        .field("max_output_tokens", query.max_tokens.max(FEWEST_TOKENS))
        .field("max_tool_calls", search.is_some().then_some(query.searches))
        .field("temperature", query.temperature)
        .field("reasoning", reasoning)
        .field("text", format)
        .tools(query.tools, search);
}

/// Unless told otherwise, it would make every optional argument required.
pub(super) fn tool(Definition { name, description, schema }: &Definition<'_>) -> Value {
    json!({
        "type": "function", "name": name, "description": description,
        "parameters": schema, "strict": false,
    })
}

pub(super) fn call(item: &Value) -> Option<Call> {
    (item["type"] == "function_call").then(|| Call {
        id: text(&item["call_id"]).into(),
        name: text(&item["name"]).into(),
        arguments: arguments(text(&item["arguments"])),
    })
}

fn part(part: &Part<'_>) -> Value {
    match part {
        Part::Text(text) => json!({ "type": "input_text", "text": text }),
        Part::Media(media) if is_image(media) => object([
            ("type", "input_image".into()),
            ("image_url", data_url(media)),
            ("detail", "auto".into()),
        ]),
        Part::Media(media) => object([
            ("type", "input_file".into()),
            ("filename", media.name.as_str().into()),
            ("file_data", data_url(media)),
        ]),
    }
}

pub(super) struct Events {
    max_tokens: u64,
}

impl Events {
    pub fn new(max_tokens: u32) -> Self {
        Self { max_tokens: max_tokens.max(FEWEST_TOKENS).into() }
    }

    fn end(&self, mut response: Value, reading: &mut Reading) -> Result<(), Fault> {
        let usage = &response["usage"];
        let cache = &usage["input_tokens_details"];
        let (cache_read, cache_write) =
            (number(&cache["cached_tokens"]), number(&cache["cache_write_tokens"]));
        let input =
            number(&usage["input_tokens"]).saturating_sub(cache_read).saturating_sub(cache_write);
        let written = number(&usage["output_tokens"]);
        let reasoning = number(&usage["output_tokens_details"]["reasoning_tokens"]);
        let output = written.saturating_sub(reasoning);
        reading.count(Usage { input, cache_read, cache_write, output, reasoning });
        if let Some(searches) = response["tool_usage"]["web_search"]["num_requests"].as_u64() {
            reading.bill.searches = searches;
        }
        if !response["error"].is_null() {
            return Err(Fault::in_stream(&response["error"]));
        }

        let why = text(&response["incomplete_details"]["reason"]);
        reading.stop = Some(match (text(&response["status"]), why) {
            // llama.cpp calls an answer that it has cut off complete.
            ("completed", _) if written >= self.max_tokens => Ok(StopReason::MaxTokens),
            ("completed", _) => Ok(StopReason::Completed),
            (_, "content_filter") => Ok(StopReason::Refused),
            (_, "max_output_tokens" | "max_messages" | "reasoning_deadline_exceeded") => {
                Ok(StopReason::MaxTokens)
            }
            (status, "") => stopped(Cause::Final, status),
            (_, reason) => stopped(Cause::Final, reason),
        });
        // An item that was cut off is only here.
        if let Value::Array(items) = take(&mut response, "/output")
            && !items.is_empty()
        {
            reading.turn.items = items;
        }
        reading.is_over = true;
        Ok(())
    }
}

impl Reader for Events {
    fn read(&mut self, frame: &str, reading: &mut Reading) -> Result<(), Fault> {
        let mut event = parse(frame)?;
        reading.name(event["response"]["model"].as_str());
        match text(&event["type"]) {
            "response.output_text.delta" => reading.write(text(&event["delta"])),
            "response.output_item.done" => {
                let item = take(&mut event, "/item");
                reading.bill.searches += u64::from(item["action"]["type"] == "search");
                reading.turn.items.push(item);
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                return self.end(take(&mut event, "/response"), reading);
            }
            _ => reading.received += text(&event["delta"]).len() as u64,
        }
        Ok(())
    }

    /// Only the whole items tell the answer from commentary, so the text is taken from them.
    fn finish(&mut self, reading: &mut Reading) {
        let items = std::mem::take(&mut reading.turn.items);
        if items.iter().any(|item| item["type"] == "message") {
            reading.turn.text.clear();
        }
        for item in &items {
            match text(&item["type"]) {
                "message" => {
                    for part in list(&item["content"]) {
                        reading.turn.text.extend([text(&part["text"]), text(&part["refusal"])]);
                        if part["type"] == "refusal" {
                            reading.stop = Some(Ok(StopReason::Refused));
                        }
                    }
                    if item["phase"] == "commentary" {
                        reading.set_text_aside();
                    }
                }
                "reasoning" => {
                    let parts = list(&item["summary"]).chain(list(&item["content"]));
                    reading.turn.reasoning.extend(parts.map(|part| text(&part["text"])));
                }
                "web_search_call" => {
                    let mut action = item["action"].clone();
                    let sources = action.as_object_mut().and_then(|it| it.shift_remove("sources"));
                    reading.set_text_aside();
                    reading.turn.asides.push(Aside::Search(action));
                    reading.found(sources.iter().flat_map(list).map(|source| &source["url"]));
                }
                _ => {}
            }
        }
        reading.turn.items = items;
    }
}
