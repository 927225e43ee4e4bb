//! A model server on a loopback port, for the faults that a real one does not produce on demand.

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{future::ready, sync::Arc};
use workflow_agents::Models;

pub const KEY: &str = "sk-test-0123456789";

#[derive(Clone)]
pub struct Seen {
    /// How many requests came before it.
    pub number: usize,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Seen {
    /// The text of the last Chat Completions message.
    pub fn last(&self) -> &str {
        self.body["messages"].as_array().unwrap().last().unwrap()["content"].as_str().unwrap()
    }
}

pub struct Mock {
    pub url: String,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Mock {
    pub async fn new(answer: impl Fn(Seen) -> Response + Send + Sync + 'static) -> Self {
        Self::slow(move |seen| ready(answer(seen))).await
    }

    pub async fn slow<F>(answer: impl Fn(Seen) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response> + Send + 'static,
    {
        let (answer, seen) = (Arc::new(answer), Arc::new(Mutex::new(Vec::new())));
        let log = seen.clone();
        let app = axum::Router::new().fallback(move |uri: Uri, headers, body: Bytes| {
            let mut log = log.lock();
            let body = serde_json::from_slice(&body).unwrap_or_default();
            let request = Seen { number: log.len(), path: uri.to_string(), headers, body };
            log.push(request.clone());
            answer(request)
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { url, seen }
    }

    /// An executor that has this server for every provider, and `openai/test` as its default.
    pub fn models(&self) -> Models {
        let providers = ["anthropic", "gemini", "ollama", "openai", "openrouter"];
        providers
            .into_iter()
            .fold(Models::new().default_model("openai/test"), |models, provider| {
                models.base_url(provider, &self.url).key(provider, KEY)
            })
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }
}

pub fn frame(data: &Value) -> String {
    let event = data["type"].as_str().map(|name| format!("event: {name}\n"));
    format!("{}data: {data}\n\n", event.unwrap_or_default())
}

pub fn events(body: impl Into<Body>) -> Response {
    ([("content-type", "text/event-stream")], body.into()).into_response()
}

pub fn stream(frames: &[Value]) -> Response {
    events(frames.iter().map(frame).collect::<String>())
}

pub fn delta(delta: Value) -> Value {
    json!({ "model": "test-2030", "choices": [{ "index": 0, "delta": delta }] })
}

/// The frames that end a Chat Completions stream.
pub fn ending(finish: &str, usage: Value) -> String {
    let finish = json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": finish }] });
    frame(&finish) + &frame(&json!({ "choices": [], "usage": usage })) + "data: [DONE]\n\n"
}

pub fn usage(input: u64, output: u64) -> Value {
    json!({ "prompt_tokens": input, "completion_tokens": output })
}

pub fn chat(said: Value, finish: &str, usage: Value) -> Response {
    events(frame(&delta(said)) + &ending(finish, usage))
}

/// A complete answer of 10 input and 5 output tokens.
pub fn says(text: &str) -> Response {
    chat(json!({ "content": text }), "stop", usage(10, 5))
}

pub fn tool_calls(calls: &[(&str, Value)]) -> Value {
    let calls = calls.iter().enumerate().map(|(index, (name, arguments))| {
        let arguments = arguments.as_str().map_or(arguments.to_string(), str::to_owned);
        let function = json!({ "name": name, "arguments": arguments });
        json!({ "index": index, "id": format!("call-{index}"), "function": function })
    });
    json!({ "tool_calls": Value::from_iter(calls) })
}

pub fn calls(calls: &[(&str, Value)]) -> Response {
    chat(tool_calls(calls), "tool_calls", usage(10, 5))
}

pub fn refuses(status: u16, error: Value) -> Response {
    (StatusCode::from_u16(status).unwrap(), json!({ "error": error }).to_string()).into_response()
}

pub fn wait(milliseconds: u64, mut response: Response) -> Response {
    response.headers_mut().insert("retry-after-ms", milliseconds.into());
    response
}

/// A Messages stream. Each block is its opening and its deltas.
pub fn anthropic(blocks: &[(Value, Vec<Value>)], stop: &str) -> Response {
    let usage = json!({
        "input_tokens": 100, "cache_read_input_tokens": 20_000,
        "cache_creation_input_tokens": 3_000, "output_tokens": 1,
    });
    let message = json!({ "model": "claude-2030", "usage": usage });
    let mut frames = vec![json!({ "type": "message_start", "message": message })];
    for (block, deltas) in blocks {
        frames.push(json!({ "type": "content_block_start", "content_block": block }));
        frames.extend(
            deltas.iter().map(|delta| json!({ "type": "content_block_delta", "delta": delta })),
        );
        frames.push(json!({ "type": "content_block_stop" }));
    }
    let usage = json!({ "output_tokens": 12, "output_tokens_details": { "thinking_tokens": 10 } });
    frames
        .push(json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }));
    frames.push(json!({ "type": "message_stop" }));
    stream(&frames)
}

pub fn anthropic_says(text: &str, stop: &str) -> Response {
    anthropic(&[(json!({ "type": "text" }), vec![json!({ "text": text })])], stop)
}

pub fn gemini(part: Value, finish: &str) -> Response {
    stream(&[json!({
        "modelVersion": "gemini-2030",
        "candidates": [{ "content": { "parts": [part] }, "finishReason": finish }],
        "usageMetadata": {
            "promptTokenCount": 20_100, "cachedContentTokenCount": 20_000,
            "candidatesTokenCount": 2, "thoughtsTokenCount": 10,
        },
    })])
}
