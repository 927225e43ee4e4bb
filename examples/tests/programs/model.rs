//! A Chat Completions endpoint on loopback, which can hold a call for as long as a test needs.

use axum::{Json, Router, routing::post};
use serde_json::{Value, json};
use std::process::Command;
use std::sync::{Arc, Mutex};
use tokio::{net::TcpListener, runtime::Runtime};

/// A model that the bundled table has a price for.
pub const MODEL: &str = "openai/gpt-5-mini";

pub struct Model {
    url: String,
    /// Each call's messages, as JSON.
    calls: Arc<Mutex<Vec<String>>>,
    _server: Runtime,
}

impl Model {
    /// `reply` gets a call's messages. If it gives `None`, the call is never answered, and with
    /// `call TOOL ARGUMENTS` the model calls that tool.
    pub fn start(reply: impl Fn(&str) -> Option<String> + Clone + Send + Sync + 'static) -> Self {
        let (server, calls) = (Runtime::new().unwrap(), Arc::<Mutex<Vec<_>>>::default());
        let seen = calls.clone();
        let complete = move |Json(request): Json<Value>| async move {
            let messages = request["messages"].to_string();
            let text = reply(&messages);
            seen.lock().unwrap().push(messages);
            let Some(text) = text else { return std::future::pending().await };
            let (delta, reason) = match text.strip_prefix("call ").and_then(|it| it.split_once(' '))
            {
                Some((name, arguments)) => {
                    let function = json!({"name": name, "arguments": arguments});
                    let call =
                        json!({"index": 0, "id": "1", "type": "function", "function": function});
                    (json!({"tool_calls": [call]}), "tool_calls")
                }
                None => (json!({"content": text}), "stop"),
            };
            let chunks = [
                json!({"choices": [{"index": 0, "delta": delta}]}),
                json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}),
                json!({"choices": [], "usage": {"prompt_tokens": 50, "completion_tokens": 20}}),
            ];
            let body = String::from_iter(chunks.map(|chunk| format!("data: {chunk}\n\n")));
            ([("content-type", "text/event-stream")], body + "data: [DONE]\n\n")
        };
        let app = Router::new().route("/v1/chat/completions", post(complete));
        let listener = server.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        server.spawn(axum::serve(listener, app).into_future());
        Self { url, calls, _server: server }
    }

    /// A command that can reach this model and no other.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("OPENAI_BASE_URL", &self.url).env("OPENAI_API_KEY", "dummy");
        command
    }

    /// How many calls have had `text` in their messages.
    pub fn calls(&self, text: &str) -> usize {
        self.calls.lock().unwrap().iter().filter(|call| call.contains(text)).count()
    }
}
