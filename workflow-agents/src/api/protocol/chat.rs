//! OpenAI's Chat Completions, which most other servers speak too.

use super::*;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;
use std::collections::HashMap;
use workflow_runtime::Usd;

pub(super) fn write(said: &Message<'_>, query: &Query<'_>, json: &mut Json<'_>) {
    #[derive(Serialize)]
    struct Outcome<'a> {
        role: &'a str,
        content: &'a str,
        tool_call_id: &'a str,
    }
    match said {
        // Servers without vision often take only a string.
        Message::User(parts) if parts.iter().all(|part| matches!(part, Part::Text(_))) => {
            json.item(message("user", joined(parts)));
        }
        Message::User(parts) => {
            json.item(message("user", Value::from_iter(parts.iter().map(part))))
        }
        Message::Assistant(text) => json.item(message("assistant", text)),
        Message::Round(round) => {
            for item in &round.written.items {
                json.item(sent_back(item, round, query));
            }
            for (call, content) in round.answered() {
                json.item(Outcome { role: "tool", content, tool_call_id: &call.id });
            }
        }
    }
}

pub(super) fn settings(query: &Query<'_>, json: &mut Json<'_>) {
    #[derive(Serialize)]
    struct StreamOptions {
        include_usage: bool,
    }
    let search = (query.searches > 0).then(
        || json!({ "type": "openrouter:web_search", "parameters": { "max_uses": query.searches } }),
    );
    let format = query.format.map(|schema| {
        let format = json!({ "name": "answer", "strict": true, "schema": schema });
        object([("type", "json_schema".into()), ("json_schema", format)])
    });
    let effort = match query.thinking {
        Some(Thinking::Level(effort)) => Some(level(effort)),
        _ => None,
    };
    // A server that lacks the newer name ignores it, and so has no limit. OpenAI's reasoning models
    // refuse the older one, which is safer.
    let limit = if query.may_send("max_tokens") { "max_tokens" } else { "max_completion_tokens" };
    let usage = query.may_send("stream_options").then_some(StreamOptions { include_usage: true });
    json.field("model", query.model)
        .field("stream", true)
        .field("stream_options", usage)
        .field(limit, query.max_tokens)
        .field("temperature", query.temperature)
        .field("reasoning_effort", effort)
        .field("response_format", format)
        .tools(query.tools, search);
}

pub(super) fn tool(Definition { name, description, schema }: &Definition<'_>) -> Value {
    let function = json!({ "name": name, "description": description, "parameters": schema });
    object([("type", "function".into()), ("function", function)])
}

/// Ollama's differ only in that their arguments are not in a string.
pub(super) fn calls(message: &Value) -> impl Iterator<Item = Call> {
    list(&message["tool_calls"]).map(|call| Call {
        id: text(&call["id"]).into(),
        name: text(&call["function"]["name"]).into(),
        arguments: match &call["function"]["arguments"] {
            Value::String(json) => arguments(json),
            parsed => parsed.clone(),
        },
    })
}

/// The text of a message's parts, as one.
pub(super) fn joined<'a>(parts: &'a [Part<'_>]) -> Cow<'a, str> {
    if let [Part::Text(text)] = parts {
        return Cow::Borrowed(text);
    }
    let texts = parts.iter().filter_map(|part| match part {
        Part::Text(text) => Some(&**text),
        Part::Media(_) => None,
    });
    texts.collect::<Vec<_>>().join("\n\n").into()
}

fn part(part: &Part<'_>) -> Value {
    let (kind, value) = match part {
        Part::Text(text) => ("text", text.as_ref().into()),
        Part::Media(media) => match media.media_type.split_once('/').unwrap_or_default() {
            ("image", _) => ("image_url", object([("url", data_url(media))])),
            ("video", _) => ("video_url", object([("url", data_url(media))])),
            ("audio", subtype) => {
                let format = if subtype == "mpeg" { "mp3" } else { subtype };
                let format = format.trim_start_matches("x-").into();
                ("input_audio", object([("data", base64(media)), ("format", format)]))
            }
            _ => {
                let name = media.name.as_str().into();
                ("file", object([("filename", name), ("file_data", data_url(media))]))
            }
        },
    };
    object([("type", kind.into()), (kind, value)])
}

fn sent_back<'a>(item: &'a Value, round: &Round, query: &Query<'_>) -> Cow<'a, Value> {
    if query.refused.is_empty() && round.calls.iter().all(|call| call.arguments.is_object()) {
        return Cow::Borrowed(item);
    }
    let mut item = item.clone();
    if let Some(fields) = item.as_object_mut() {
        fields.retain(|name, _| query.may_send(name));
    }
    // Servers parse earlier arguments for their chat templates, and refuse those that are no JSON.
    for (number, call) in round.calls.iter().enumerate() {
        if !call.arguments.is_object()
            && let Some(json) =
                item.pointer_mut(&format!("/tool_calls/{number}/function/arguments"))
        {
            *json = "{}".into();
        }
    }
    Cow::Owned(item)
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    model: Option<Name<'a>>,
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    usage: Option<Counts>,
    error: Option<Value>,
}

/// Serde borrows no `Cow` that is inside an `Option`.
#[derive(Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Deserialize)]
struct Choice<'a> {
    delta: Option<Delta>,
    #[serde(borrow)]
    finish_reason: Option<Name<'a>>,
}

#[derive(Deserialize)]
struct Delta {
    #[serde(rename = "role")]
    _role: Option<IgnoredAny>,
    #[serde(default)]
    content: Value,
    tool_calls: Option<Vec<Map<String, Value>>>,
    reasoning_details: Option<Vec<Map<String, Value>>>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// Totals include their details.
#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    total_tokens: Option<u64>,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
    // The rest are OpenRouter's.
    cost: Option<Value>,
    is_byok: Option<bool>,
    cost_details: Option<Value>,
    server_tool_use: Option<Value>,
    server_tool_use_details: Option<Value>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Details {
    audio_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
}

impl Counts {
    fn add_to(self, reading: &mut Reading) {
        let n = Option::<u64>::unwrap_or_default;
        let details = self.prompt_tokens_details.unwrap_or_default();
        if let Some(prompt) = self.prompt_tokens {
            let (cache_read, cache_write) =
                (n(details.cached_tokens), n(details.cache_write_tokens));
            let reasoning = n(self.completion_tokens_details.and_then(|it| it.reasoning_tokens));
            // Some servers count reasoning in the total alone.
            let written =
                n(self.completion_tokens).max(n(self.total_tokens).saturating_sub(prompt));
            let input = prompt.saturating_sub(cache_read).saturating_sub(cache_write);
            let output = written.saturating_sub(reasoning);
            reading.count(Usage { input, cache_read, cache_write, output, reasoning });
        }
        let bill = &mut reading.bill;
        bill.audio = bill.audio.max(n(details.audio_tokens));
        if let Some(tools) = self.server_tool_use_details.or(self.server_tool_use) {
            bill.searches = number(&tools["web_search_requests"]);
        }
        if let Some(fee) = self.cost.and_then(|cost| cost.as_f64()) {
            // With the user's own key for the model's vendor, `cost` is only OpenRouter's fee.
            let upstream = match self.is_byok {
                Some(true) => {
                    self.cost_details.and_then(|it| it["upstream_inference_cost"].as_f64())
                }
                _ => Some(0.0),
            };
            bill.cost = upstream.map(|upstream| Usd::new(fee + upstream));
        }
    }
}

/// Joins the deltas into the message that they are pieces of.
#[derive(Default)]
pub(super) struct Chunks {
    /// The message's fields, but for its content and the two below.
    fields: Map<String, Value>,
    reasoning: Vec<Map<String, Value>>,
    calls: Vec<Value>,
    /// Where in `calls` the latest call of each index is.
    open: HashMap<Option<u64>, usize>,
}

impl Reader for Chunks {
    fn read(&mut self, frame: &str, reading: &mut Reading) -> Result<(), Fault> {
        if frame.trim() == "[DONE]" {
            reading.is_over = true;
            return Ok(());
        }
        let chunk: Chunk<'_> = serde_json::from_str(frame)?;
        if let Some(counts) = chunk.usage {
            counts.add_to(reading);
        }
        if let Some(error) = chunk.error {
            return Err(Fault::in_stream(&error));
        }
        reading.name(chunk.model.as_ref().map(|name| &*name.0));
        let Some(choice) = chunk.choices.into_iter().flatten().next() else { return Ok(()) };
        if let Some(delta) = choice.delta {
            self.add(delta, reading);
        }
        if let Some(Name(reason)) = choice.finish_reason.filter(|reason| !reason.0.is_empty()) {
            reading.stop = Some(match &*reason {
                "stop" | "tool_calls" | "function_call" | "eos" | "eos_token" | "end_turn"
                | "stop_sequence" | "tool_use" | "STOP" => Ok(StopReason::Completed),
                "length" | "model_length" | "max_tokens" | "MAX_TOKENS" => {
                    Ok(StopReason::MaxTokens)
                }
                "content_filter" | "refusal" | "SAFETY" => Ok(StopReason::Refused),
                "error" | "insufficient_system_resource" => stopped(Cause::Passing, &reason),
                _ if reason.contains("MALFORMED") => stopped(Cause::Malformed, &reason),
                _ => stopped(Cause::Final, &reason),
            });
        }
        Ok(())
    }

    fn finish(&mut self, reading: &mut Reading) {
        let Self { fields, reasoning, mut calls, .. } = std::mem::take(self);
        if let Some(refusal) = fields.get("refusal").map(text).filter(|it| !it.is_empty()) {
            reading.turn.text = refusal.to_owned();
            reading.stop = Some(Ok(StopReason::Refused));
        }
        if reading.bill.searches > 0 {
            reading.turn.asides.push(Aside::Search(json!({ "searches": reading.bill.searches })));
        }
        let cited = fields.get("annotations").into_iter().flat_map(list);
        reading.found(cited.map(|it| &it["url_citation"]["url"]));

        // Only a turn with calls goes back.
        if calls.is_empty() {
            return;
        }
        for (number, call) in calls.iter_mut().enumerate() {
            if text(&call["id"]).is_empty() {
                call["id"] = format!("call_{number}").into();
            }
        }
        let mut message = json!({ "role": "assistant", "content": reading.turn.text });
        if let Some(all) = message.as_object_mut() {
            all.extend(fields);
        }
        if !reasoning.is_empty() {
            message["reasoning_details"] = reasoning.into();
        }
        message["tool_calls"] = calls.into();
        reading.turn.items.push(message);
    }
}

impl Chunks {
    fn add(&mut self, delta: Delta, reading: &mut Reading) {
        reading.write(text(&delta.content));
        // Mistral's reasoning models send a list of parts.
        for part in list(&delta.content) {
            reading.write(text(&part["text"]));
            list(&part["thinking"]).for_each(|thought| reading.think(text(&thought["text"])));
        }
        // Some servers send the same thought under both names.
        let thoughts = ["reasoning_content", "reasoning"].iter();
        let thought = thoughts.filter_map(|name| delta.other.get(*name)?.as_str()).next();
        reading.think(thought.unwrap_or_default());

        for (name, value) in delta.other.into_iter().filter(|(_, value)| !value.is_null()) {
            match (name.as_str(), value.as_str()) {
                ("reasoning_content" | "reasoning" | "refusal", Some(piece)) => {
                    append(&mut self.fields, &name, piece);
                }
                _ => merge(self.fields.entry(name).or_insert(Value::Null), value),
            }
        }
        for piece in delta.reasoning_details.into_iter().flatten() {
            self.add_reasoning(piece);
        }
        for piece in delta.tool_calls.into_iter().flatten() {
            reading.received += self.add_call(piece) as u64;
        }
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
            match (field.as_str(), value.as_str()) {
                ("text" | "summary", Some(more)) => append(block, &field, more),
                _ => drop(block.insert(field, value)),
            }
        }
    }

    /// Gives the bytes that the piece adds.
    fn add_call(&mut self, mut piece: Map<String, Value>) -> usize {
        let index = piece.remove("index").and_then(|index| index.as_u64());
        let mut function = match piece.remove("function") {
            Some(Value::Object(function)) => function,
            _ => Map::new(),
        };
        let more = match function.remove("arguments").unwrap_or_default() {
            Value::Null => String::new(),
            Value::String(more) => more,
            whole => whole.to_string(),
        };
        // Later pieces repeat the id and the name, or leave them blank.
        piece.retain(|_, value| value != "");
        function.retain(|_, value| value != "");
        let [id, name] = [piece.get("id"), function.get("name")].map(|it| it.map_or("", text));
        let bytes = id.len() + name.len() + more.len();

        // Some servers give all calls one index, or none, and tell them apart by their ids.
        let is_another = |call: &Value| !name.is_empty() && !id.is_empty() && call["id"] != id;
        let open = self.open.get(&index).copied().filter(|&at| !is_another(&self.calls[at]));
        let at = open.unwrap_or_else(|| {
            self.open.insert(index, self.calls.len());
            self.calls.push(json!({ "type": "function", "function": { "arguments": "" } }));
            self.calls.len() - 1
        });
        let call = &mut self.calls[at];
        merge(call, piece.into());
        merge(&mut call["function"], function.into());
        if let Some(function) = call["function"].as_object_mut() {
            append(function, "arguments", &more);
        }
        bytes
    }
}
