//! `mcp`, with the official client and with the real Claude Code.

use crate::support::*;
use axum::{Router, routing::post};
use serde_json::{Value, json};
use std::env::var;

#[test]
#[ignore = "needs the mcp package for Python; see .ci/run"]
fn the_official_client_starts_and_follows_runs_within_the_limits() {
    let folder = Folder::new();
    folder.line("run quiz --id typed").exits(3);
    let client = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp_client.py");
    let python = var("WORKFLOW_TEST_MCP_PYTHON").unwrap();
    Started::new(&mut folder.program(&python, &[client, FIXTURE])).wait().exits(0);
    let calls = folder.log("calls");
    assert_eq!(
        (calls.len(), &calls[..3]),
        (5, &["first", "hold a", "second"].map(String::from)[..])
    );
}

/// A model that starts a run, waits for it, and answers with what `result` has told it.
async fn messages(body: String) -> impl axum::response::IntoResponse {
    let request: Value = serde_json::from_str(&body).unwrap();
    let blocks = request["messages"].as_array().unwrap().iter();
    let blocks = blocks.filter_map(|message| message["content"].as_array()).flatten();
    let results = Vec::from_iter(blocks.filter(|block| block["type"] == "tool_result"));
    let script = "export const meta = { name: 'own', description: 'Asks' }; return agent('hello');";
    let calls = [
        ("start", json!({ "script": script })),
        ("status", json!({ "id": "own:1", "wait_seconds": 50 })),
        ("result", json!({ "id": "own:1" })),
    ];
    let (block, delta, stop) = match calls.get(results.len()) {
        Some((name, input)) => (
            json!({ "type": "tool_use", "id": name, "name": format!("mcp__workflow__{name}"), "input": {} }),
            json!({ "type": "input_json_delta", "partial_json": input.to_string() }),
            "tool_use",
        ),
        None => (
            json!({ "type": "text", "text": "" }),
            json!({ "type": "text_delta", "text": results[2].to_string() }),
            "end_turn",
        ),
    };
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let (id, model) = (format!("m{}", results.len()), &request["model"]);
    let message =
        json!({ "id": id, "role": "assistant", "content": [], "model": model, "usage": usage });
    let events = [
        json!({ "type": "message_start", "message": message }),
        json!({ "type": "content_block_start", "index": 0, "content_block": block }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": stop }, "usage": usage }),
        json!({ "type": "message_stop" }),
    ];
    let frames =
        events.map(|it| format!("event: {}\ndata: {it}\n\n", it["type"].as_str().unwrap()));
    ([("content-type", "text/event-stream")], frames.concat())
}

#[test]
#[ignore = "needs Claude Code; see .ci/install-clis"]
fn claude_code_submits_a_script_and_reads_its_result() {
    let (folder, tokio) = (Folder::new(), tokio::runtime::Runtime::new().unwrap());
    let listener = tokio.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio.spawn(
        axum::serve(listener, Router::new().route("/v1/messages", post(messages))).into_future(),
    );

    let servers = json!({ "mcpServers": { "workflow": { "command": FIXTURE, "args": ["mcp"] } } });
    let claude = format!("{}/node_modules/.bin/claude", var("WORKFLOW_TEST_CLI_DIR").unwrap());
    let mut command = folder.program(&claude, &["-p", "Go.", "--model", "claude-haiku-4-5"]);
    command.args(["--mcp-config", &servers.to_string(), "--allowedTools", "mcp__workflow"]);
    std::fs::create_dir(folder.path("home")).unwrap();
    command.env("HOME", folder.path("home")).env("ANTHROPIC_API_KEY", "dummy");
    // Whatever else it tries to reach ends at the mock too.
    command
        .envs([("ANTHROPIC_BASE_URL", &url), ("HTTPS_PROXY", &url)])
        .env("NO_PROXY", "127.0.0.1");
    command.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    Started::new(&mut command).wait().exits(0).prints("HELLO");
    assert_eq!(
        (folder.state("own:1"), folder.log("calls")),
        (json!("completed"), vec!["hello".into()])
    );
}
