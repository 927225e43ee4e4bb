//! The wire formats. Each module writes a request's body from a [`Query`], and reads the frames of
//! the answer into a [`Reading`]. None does any I/O.

mod body;
mod chat;
mod gemini;
mod messages;
mod ollama;
mod responses;

pub(super) use body::Body;

use super::{
    fault::{Cause, Fault},
    price::Bill,
    relay::Relay,
    thread::Round,
    turn::{Aside, Call, Turn},
};
use crate::Protocol;
use base64::{Engine, engine::general_purpose::STANDARD};
use body::Json;
use serde::Serialize;
use serde_json::{Map, Value, value::RawValue};
use std::borrow::Cow;
use workflow_runtime::{Attachment, Effort, StopReason, Usage};

/// One request, in no protocol's words and without its messages.
pub(super) struct Query<'a> {
    pub model: &'a str,
    pub system: &'a str,
    /// As [`Protocol::tools`] gives them.
    pub tools: &'a [Box<RawValue>],
    /// The most web searches, where the protocol takes a limit. With 0 it is offered no search.
    pub searches: u64,
    /// Whether a later request will probably begin with the same messages.
    pub is_continued: bool,
    /// The schema that the provider is to enforce.
    pub format: Option<&'a Value>,
    pub max_tokens: u32,
    pub temperature: Option<f64>,
    pub thinking: Option<Thinking>,
    /// The tokens of context to load the model with, where the request decides that.
    pub context: u64,
    /// The optional fields that this model has refused.
    pub refused: Vec<String>,
}

impl Query<'_> {
    fn may_send(&self, field: &str) -> bool {
        !self.refused.iter().any(|refused| refused == field)
    }
}

pub(super) enum Message<'a> {
    User(Vec<Part<'a>>),
    /// An earlier answer of which only the text is known.
    Assistant(&'a str),
    /// One that the model wrote itself, in this protocol.
    Round(&'a Round),
}

pub(super) enum Part<'a> {
    Text(Cow<'a, str>),
    /// An image, a PDF, audio or video.
    Media(&'a Attachment),
}

/// A tool as a model sees it.
pub(super) struct Definition<'a> {
    pub name: Cow<'a, str>,
    pub description: &'a str,
    pub schema: Value,
}

/// A way to ask for reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Thinking {
    Level(Effort),
    /// The older way, in tokens.
    Budget(u32),
}

/// What has arrived of an answer.
#[derive(Default)]
pub(super) struct Reading {
    pub turn: Turn,
    /// Frames so far, errors apart. Once there is one, the provider is at work.
    pub frames: u64,
    /// Bytes of text, reasoning and tool calls so far.
    pub received: u64,
    pub usage: Option<Usage>,
    pub bill: Bill,
    pub model: Option<String>,
    /// Why the model stopped. The usage may still follow a bad reason.
    pub stop: Option<Result<StopReason, Fault>>,
    /// Whether the model wants its turn back, to go on with it.
    pub is_paused: bool,
    /// Whether the protocol's last frame has come.
    pub is_over: bool,
    /// Where the text goes as it arrives.
    pub relay: Option<Relay>,
}

impl Reading {
    /// Every piece of text passes through here as it arrives.
    fn write(&mut self, text: &str) {
        self.received += text.len() as u64;
        self.turn.text += text;
    }

    fn think(&mut self, text: &str) {
        self.received += text.len() as u64;
        self.turn.reasoning += text;
    }

    /// The text so far was not the answer.
    fn set_text_aside(&mut self) {
        let text = std::mem::take(&mut self.turn.text);
        if !text.trim().is_empty() {
            self.turn.asides.push(Aside::Remark(text));
        }
    }

    fn found<'a>(&mut self, urls: impl Iterator<Item = &'a Value>) {
        let urls: Vec<_> = urls.filter_map(Value::as_str).collect();
        if !urls.is_empty() {
            self.turn.asides.push(Aside::Found(urls.join("\n")));
        }
    }

    fn count(&mut self, usage: Usage) {
        // Some servers fill in zeros instead of counting.
        if usage.total() > 0 {
            self.usage = Some(usage);
        }
    }

    fn name(&mut self, model: Option<&str>) {
        if self.model.is_none() {
            self.model = model.filter(|name| !name.is_empty()).map(str::to_owned);
        }
    }
}

/// Reads one answer.
pub(super) trait Reader: Send {
    /// Takes the data of one event, or one line.
    fn read(&mut self, frame: &str, reading: &mut Reading) -> Result<(), Fault>;

    /// Completes the turn once the stream has ended.
    fn finish(&mut self, _reading: &mut Reading) {}
}

impl Protocol {
    /// What follows the base URL.
    pub(super) fn path(self, model: &str) -> Cow<'static, str> {
        match self {
            Self::Responses => "responses".into(),
            Self::ChatCompletions => "chat/completions".into(),
            Self::Messages => "messages".into(),
            Self::Gemini => format!("models/{model}:streamGenerateContent").into(),
            Self::Ollama => "api/chat".into(),
        }
    }

    /// The usual header of the key, and its value.
    pub(super) fn key_header(self) -> (&'static str, &'static str) {
        match self {
            Self::Messages => ("x-api-key", "{key}"),
            Self::Gemini => ("x-goog-api-key", "{key}"),
            _ => ("authorization", "Bearer {key}"),
        }
    }

    pub(super) fn takes(self, media: &Attachment) -> bool {
        match self {
            Self::ChatCompletions | Self::Gemini => true,
            Self::Responses | Self::Messages => {
                is_image(media) || media.media_type == "application/pdf"
            }
            Self::Ollama => is_image(media),
        }
    }

    /// Whether a request can say how many web searches it may make.
    pub(super) fn limits_searches(self) -> bool {
        self != Self::Gemini
    }

    /// The items of a request's list of tools, as JSON that every turn sends again.
    pub(super) fn tools(self, tools: &[Definition<'_>]) -> Vec<Box<RawValue>> {
        let items = match self {
            _ if tools.is_empty() => Vec::new(),
            Self::Responses => tools.iter().map(responses::tool).collect(),
            Self::ChatCompletions | Self::Ollama => tools.iter().map(chat::tool).collect(),
            Self::Messages => tools.iter().map(messages::tool).collect(),
            Self::Gemini => vec![gemini::tools(tools)],
        };
        let raw = |item| serde_json::value::to_raw_value(item).expect("a value is valid JSON");
        items.iter().map(raw).collect()
    }

    /// The calls of our tools in a turn's items.
    pub(super) fn calls(self, items: &[Value]) -> Vec<Call> {
        let items = items.iter();
        match self {
            Self::Responses => items.filter_map(responses::call).collect(),
            Self::ChatCompletions | Self::Ollama => items.flat_map(chat::calls).collect(),
            Self::Messages => items.filter_map(messages::call).collect(),
            Self::Gemini => items.filter_map(gemini::call).collect(),
        }
    }

    /// All that a turn's items say to the user.
    pub(super) fn text(self, items: &[Value]) -> String {
        let items = items.iter();
        match self {
            Self::Responses => {
                let messages = items.filter(|item| item["type"] == "message");
                messages.flat_map(|it| list(&it["content"])).map(|it| text(&it["text"])).collect()
            }
            Self::ChatCompletions | Self::Ollama => items.map(|it| text(&it["content"])).collect(),
            Self::Messages | Self::Gemini => {
                items.filter(|it| it["thought"] != true).map(|it| text(&it["text"])).collect()
            }
        }
    }

    pub(super) fn reader(self, max_tokens: u32) -> Box<dyn Reader> {
        match self {
            Self::Responses => Box::new(responses::Events::new(max_tokens)),
            Self::ChatCompletions => Box::new(chat::Chunks::default()),
            Self::Messages => Box::new(messages::Events::default()),
            Self::Gemini => Box::new(gemini::Chunks::default()),
            Self::Ollama => Box::new(ollama::Lines::default()),
        }
    }
}

/// Parses a frame, unless it is an error.
fn parse(frame: &str) -> Result<Value, Fault> {
    let frame: Value = serde_json::from_str(frame)?;
    if !frame["error"].is_null() || frame["type"] == "error" {
        return Err(Fault::in_stream(&frame));
    }
    Ok(frame)
}

fn stopped(cause: Cause, reason: &str) -> Result<StopReason, Fault> {
    Err(Fault::new(cause, format!("the model stopped with `{reason}`")))
}

fn level(effort: Effort) -> &'static str {
    match effort {
        Effort::Low => "low",
        Effort::Medium => "medium",
        Effort::High => "high",
        Effort::XHigh => "xhigh",
        Effort::Max => "max",
    }
}

/// An object without the fields that are null. Unlike `json!`, it copies no value.
fn object<const N: usize>(fields: [(&str, Value); N]) -> Value {
    let mut object = Map::with_capacity(N);
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        object.insert(name.to_owned(), value);
    }
    object.into()
}

/// A message of the usual form.
fn message(role: &str, content: impl Serialize) -> impl Serialize {
    #[derive(Serialize)]
    struct Said<'a, T> {
        role: &'a str,
        content: T,
    }
    Said { role, content }
}

fn is_image(media: &Attachment) -> bool {
    media.media_type.starts_with("image/")
}

fn base64(media: &Attachment) -> Value {
    STANDARD.encode(&media.bytes).into()
}

fn data_url(media: &Attachment) -> Value {
    let mut url = format!("data:{};base64,", media.media_type);
    STANDARD.encode_string(&media.bytes, &mut url);
    url.into()
}

/// Adds the fields of `more` at any depth. Lists grow, and other values are replaced.
pub(super) fn merge(value: &mut Value, more: Value) {
    match (value, more) {
        (_, Value::Null) => {}
        (Value::Object(fields), Value::Object(more)) => {
            for (name, more) in more.into_iter().filter(|(_, more)| !more.is_null()) {
                merge(fields.entry(name).or_insert(Value::Null), more);
            }
        }
        (Value::Array(items), Value::Array(more)) => items.extend(more),
        (value, more) => *value = more,
    }
}

/// Adds a piece to a field that comes in pieces.
fn append(fields: &mut Map<String, Value>, name: &str, piece: &str) {
    match fields.get_mut(name) {
        Some(Value::String(text)) => *text += piece,
        _ => drop(fields.insert(name.to_owned(), piece.into())),
    }
}

/// A tool call's arguments. The model is told if they are no object.
fn arguments(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_else(|_| json.into())
}

// These four take a value of any shape, since a server may send anything.

fn take(value: &mut Value, pointer: &str) -> Value {
    value.pointer_mut(pointer).map(Value::take).unwrap_or_default()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_default()
}

fn list(value: &Value) -> std::slice::Iter<'_, Value> {
    value.as_array().map(|items| items.iter()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::turn::Written;
    use serde_json::json;

    #[test]
    fn fuzz_any_frames_give_a_turn_that_can_be_stored_and_sent_back() {
        let function = json!({"name": "f", "arguments": "{}"});
        let item = json!({"type": "function_call", "call_id": "c", "name": "f", "arguments": "{"});
        let examples = json!([
            [{"choices": [{"finish_reason": "stop", "delta": {"content": "a", "reasoning_details": [{"text": "b"}],
                "tool_calls": [{"index": 0, "id": "c", "function": function}]}}], "usage": {"prompt_tokens": 1}}],
            [{"type": "response.output_item.done", "item": item},
             {"type": "response.completed", "response": {"output": [item], "usage": {"input_tokens": 1}}}],
            [{"type": "content_block_start", "index": 0, "content_block": {"type": "tool_use", "input": {}}},
             {"type": "content_block_delta", "index": 0, "delta": {"partial_json": "{", "citation": {}, "text": "a"}},
             {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 1}}],
            [{"candidates": [{"content": {"parts": [{"functionCall": {"name": "f"}}]}, "finishReason": "STOP"}]}],
            [{"message": {"content": "a", "tool_calls": [{"function": function}]}, "done": true}],
        ]);
        workflow_fuzz::json(1000, examples, |frames| {
            use Protocol::*;
            for protocol in [Responses, ChatCompletions, Messages, Gemini, Ollama] {
                let (mut reader, mut reading) = (protocol.reader(99), Reading::default());
                if list(frames).any(|it| reader.read(&it.to_string(), &mut reading).is_err()) {
                    continue;
                }
                reader.finish(&mut reading);
                let (model, items) = ("m".into(), reading.turn.items);
                let written = Written { model, protocol, items, tokens: None };
                let stored = serde_json::to_string(&written).unwrap();
                let [arrived, loaded] =
                    [written, serde_json::from_str(&stored).unwrap()].map(|written| {
                        let calls = protocol.calls(&written.items);
                        let results = calls.iter().map(|it| it.name.clone().into()).collect();
                        let round = Round { written, calls, results };
                        let query = Query {
                            model: "m",
                            system: "",
                            tools: &[],
                            searches: 0,
                            is_continued: true,
                            format: None,
                            max_tokens: 99,
                            temperature: None,
                            thinking: None,
                            context: 0,
                            refused: Vec::new(),
                        };
                        let (mut body, last) = (Body::default(), [Message::Round(&round)]);
                        body.rewind(protocol, &query);
                        let body = body.finish(protocol, &query, &last, None::<fn(&mut Value)>);
                        (serde_json::from_slice::<Value>(&body).unwrap(), round.in_words())
                    });
                assert_eq!(arrived, loaded);
            }
        });
    }
}
