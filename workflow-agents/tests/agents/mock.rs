//! A model server on a loopback port, for the faults that a real one does not produce on demand.
//!
//! If `WORKFLOW_TEST_EXCHANGES` names a folder, each request and its answer are written there, for
//! `.ci/catalog/exchanges.py` to hold against the vendors' SDKs. It ignores fields named `x_*`.

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, StatusCode, Uri},
    response::{IntoResponse, Response},
    serve::ListenerExt,
};
use futures_util::{FutureExt, TryStreamExt};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{future::ready, io::Write, sync::Arc};
use workflow_agents::{Models, Protocol, ProviderSettings};

pub const KEY: &str = "sk-test-0123456789";

/// A model for each protocol.
pub const MODELS: [&str; 5] = ["openai/m", "responses/m", "anthropic/m", "gemini/m", "ollama/m"];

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

    /// The tools' results among the Chat Completions messages.
    pub fn results(&self) -> Vec<&str> {
        let results =
            self.body["messages"].as_array().unwrap().iter().filter(|it| it["role"] == "tool");
        results.map(|message| message["content"].as_str().unwrap()).collect()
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
            answer(request.clone()).map(move |response| record(&request, response))
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let listener = listener.tap_io(|stream| stream.set_nodelay(true).unwrap());
        tokio::spawn(axum::serve(listener, app).into_future());
        Self { url, seen }
    }

    pub fn models(&self) -> Models {
        models_at(&self.url)
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }
}

/// An executor that has this server for every provider, and `openai/test` as its default.
/// `responses/` is one more, which speaks what OpenAI itself does.
pub fn models_at(url: &str) -> Models {
    let providers = ["anthropic", "gemini", "ollama", "openai", "openrouter", "responses"];
    let responses = ProviderSettings::default().protocol(Protocol::Responses);
    let models = Models::new().default_model("openai/test").provider("responses", responses);
    providers
        .into_iter()
        .fold(models, |models, provider| models.base_url(provider, url).key(provider, KEY))
}

/// Writes a line of JSON with the request, and then the answer as it is sent.
fn record(seen: &Seen, response: Response) -> Response {
    // The real coding agents are clients too, and judge their streams for themselves.
    let is_ours =
        seen.headers.get("user-agent").is_some_and(|it| it.as_bytes().starts_with(b"workflow"));
    let Some(folder) = std::env::var_os("WORKFLOW_TEST_EXCHANGES").filter(|_| is_ours) else {
        return response;
    };
    let (mut file, _) = tempfile::NamedTempFile::new_in(folder).unwrap().keep().unwrap();
    let test = std::thread::current().name().map(str::to_owned);
    writeln!(file, "{}", json!({ "test": test, "path": seen.path, "body": seen.body })).unwrap();
    if !response.status().is_success() || response.headers().contains_key("x-odd") {
        return response;
    }
    let mut written = 0;
    response.map(|body| {
        Body::from_stream(body.into_data_stream().inspect_ok(move |bytes| {
            if written < 1 << 20 {
                written += bytes.len();
                file.write_all(bytes).unwrap();
            }
        }))
    })
}

/// Marks a stream that departs from its vendor's protocol on purpose, as other servers' do.
pub fn odd(mut response: Response) -> Response {
    response.headers_mut().insert("x-odd", 1.into());
    response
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

/// A frame of a Chat Completions stream.
pub fn chunk(choices: Value, usage: Value) -> Value {
    json!({
        "id": "c", "object": "chat.completion.chunk", "created": 1, "model": "test-2030",
        "choices": choices, "usage": usage,
    })
}

pub fn delta(delta: Value) -> Value {
    chunk(json!([{ "index": 0, "delta": delta }]), Value::Null)
}

/// The frames that end a Chat Completions stream.
pub fn ending(finish: &str, usage: Value) -> String {
    let finish = chunk(json!([{ "index": 0, "delta": {}, "finish_reason": finish }]), Value::Null);
    frame(&finish) + &frame(&chunk(json!([]), usage)) + "data: [DONE]\n\n"
}

pub fn usage(input: u64, output: u64) -> Value {
    json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output })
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
        json!({ "index": index, "id": format!("call-{index}"), "type": "function", "function": function })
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

/// The first event of a Messages stream.
pub fn message_start(usage: Value) -> Value {
    let message = json!({
        "id": "m", "type": "message", "role": "assistant", "model": "claude-2030",
        "content": [], "usage": usage,
    });
    json!({ "type": "message_start", "message": message })
}

/// A Messages stream, which sends these blocks in pieces.
pub fn anthropic(blocks: &[Value], stop: &str) -> Response {
    let mut frames = vec![message_start(json!({
        "input_tokens": 100, "cache_read_input_tokens": 20_000,
        "cache_creation_input_tokens": 3_000, "output_tokens": 1,
    }))];
    for (index, block) in blocks.iter().enumerate() {
        let (mut opening, mut deltas) = (block.clone(), Vec::new());
        for field in ["text", "thinking"] {
            let Some(text) = block[field].as_str() else { continue };
            opening[field] = "".into();
            deltas.extend(
                halves(text).map(|it| json!({ "type": format!("{field}_delta"), field: it })),
            );
        }
        if let Some(signature) = block.get("signature") {
            opening["signature"] = "".into();
            deltas.push(json!({ "type": "signature_delta", "signature": signature }));
        }
        for citation in block["citations"].as_array().into_iter().flatten() {
            opening["citations"] = json!([]);
            deltas.push(json!({ "type": "citations_delta", "citation": citation }));
        }
        if let Some(input) = block.get("input").map(Value::to_string) {
            opening["input"] = json!({});
            deltas.extend(
                halves(&input).map(|it| json!({ "type": "input_json_delta", "partial_json": it })),
            );
        }
        frames.push(
            json!({ "type": "content_block_start", "index": index, "content_block": opening }),
        );
        for delta in deltas {
            frames.push(json!({ "type": "content_block_delta", "index": index, "delta": delta }));
        }
        frames.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let searches = blocks.iter().filter(|it| it["type"] == "web_search_tool_result").count();
    let usage = json!({
        "output_tokens": 12, "output_tokens_details": { "thinking_tokens": 10 },
        "server_tool_use": { "web_search_requests": searches, "web_fetch_requests": 0 },
    });
    frames
        .push(json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }));
    frames.push(json!({ "type": "message_stop" }));
    stream(&frames)
}

fn halves(text: &str) -> [&str; 2] {
    text.split_at(text.floor_char_boundary(text.len() / 2)).into()
}

pub fn anthropic_says(text: &str, stop: &str) -> Response {
    anthropic(&[json!({ "type": "text", "text": text })], stop)
}

pub fn gemini(part: Value, finish: &str) -> Response {
    gemini_candidate(
        json!({ "content": { "role": "model", "parts": [part] }, "finishReason": finish }),
    )
}

pub fn gemini_candidate(candidate: Value) -> Response {
    stream(&[json!({
        "modelVersion": "gemini-2030",
        "candidates": [candidate],
        "usageMetadata": {
            "promptTokenCount": 20_100, "cachedContentTokenCount": 20_000,
            "candidatesTokenCount": 2, "thoughtsTokenCount": 10,
        },
    })])
}

/// A message of the Responses API.
pub fn output(text: &str) -> Value {
    let content = json!([{ "type": "output_text", "text": text, "annotations": [] }]);
    json!({ "type": "message", "id": format!("msg_{}", text.len()), "role": "assistant", "status": "completed", "content": content })
}

/// A Responses stream of these items, which is `incomplete` for a reason or not.
pub fn responses(items: &[Value], incomplete: Option<&str>) -> Response {
    let mut response = json!({
        "id": "r", "object": "response", "created_at": 1, "model": "gpt-2030", "status": "in_progress",
        "output": [], "parallel_tool_calls": true, "tool_choice": "auto", "tools": [],
    });
    let mut frames = vec![json!({ "type": "response.created", "response": response })];
    for (index, item) in items.iter().enumerate() {
        frames.push(
            json!({ "type": "response.output_item.added", "output_index": index, "item": item }),
        );
        if let Some(text) = item["content"][0]["text"].as_str() {
            frames.push(json!({
                "type": "response.output_text.delta", "output_index": index, "content_index": 0,
                "item_id": item["id"], "delta": text, "logprobs": [],
            }));
        }
        frames.push(
            json!({ "type": "response.output_item.done", "output_index": index, "item": item }),
        );
    }
    let status = incomplete.map_or("completed", |_| "incomplete");
    (response["status"], response["output"]) = (status.into(), items.into());
    response["incomplete_details"] = incomplete.map(|reason| json!({ "reason": reason })).into();
    response["usage"] = json!({
        "input_tokens": 23_100, "output_tokens": 12, "total_tokens": 23_112,
        "input_tokens_details": { "cached_tokens": 20_000, "cache_write_tokens": 3_000 },
        "output_tokens_details": { "reasoning_tokens": 10 },
    });
    frames.push(json!({ "type": format!("response.{status}"), "response": response }));
    for (number, frame) in frames.iter_mut().enumerate() {
        frame["sequence_number"] = number.into();
    }
    stream(&frames)
}

/// A stream of Ollama's, with these fields in its message.
pub fn ollama(mut said: Value, reason: &str) -> Response {
    said["role"] = "assistant".into();
    let first = json!({ "model": "llama-2030", "message": said, "done": false });
    let last = json!({
        "model": "llama-2030", "message": { "role": "assistant", "content": "" },
        "done": true, "done_reason": reason, "prompt_eval_count": 10, "eval_count": 5,
    });
    ([("content-type", "application/x-ndjson")], format!("{first}\n{last}\n")).into_response()
}

/// A complete answer in whichever protocol the request has.
pub fn answers(seen: &Seen, text: &str) -> Response {
    match &seen.path {
        path if path.contains("messages") => anthropic_says(text, "end_turn"),
        path if path.contains("Generate") => gemini(json!({ "text": text }), "STOP"),
        path if path.contains("responses") => responses(&[output(text)], None),
        path if path.contains("api/chat") => ollama(json!({ "content": text }), "stop"),
        _ => says(text),
    }
}

/// A call of one tool in whichever protocol the request has.
pub fn uses(seen: &Seen, name: &str, arguments: Value) -> Response {
    let id = format!("call-{}", seen.number);
    match &seen.path {
        path if path.contains("messages") => anthropic(
            &[json!({ "type": "tool_use", "id": id, "name": name, "input": arguments })],
            "tool_use",
        ),
        path if path.contains("Generate") => {
            gemini(json!({ "functionCall": { "name": name, "args": arguments } }), "STOP")
        }
        path if path.contains("responses") => {
            let arguments = arguments.to_string();
            responses(
                &[
                    json!({ "type": "function_call", "call_id": id, "name": name, "arguments": arguments }),
                ],
                None,
            )
        }
        path if path.contains("api/chat") => ollama(
            json!({ "tool_calls": [{ "function": { "name": name, "arguments": arguments } }] }),
            "stop",
        ),
        _ => calls(&[(name, arguments)]),
    }
}
