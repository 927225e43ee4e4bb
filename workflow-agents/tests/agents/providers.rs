//! Names, endpoints, keys and each protocol's details.

use crate::{mock::*, support::*};
use axum::response::IntoResponse;
use serde_json::json;
use workflow_agents::{Config, Models};
use workflow_runtime::{
    Attachment, Effort, ErrorKind, Runner,
    store::{Memory, Sqlite},
};

#[tokio::test]
async fn each_provider_is_reached_at_its_path_with_its_header() {
    let mock = Mock::new(|seen| answers(&seen, "hi")).await;
    for (model, path, header, answered) in [
        ("openai/m", "/chat/completions", "authorization", "test-2030"),
        ("openrouter/a/m", "/chat/completions", "authorization", "test-2030"),
        ("ollama/m:7b", "/api/chat", "authorization", "llama-2030"),
        ("responses/m", "/responses", "authorization", "gpt-2030"),
        ("lab/m", "/lab/chat/completions", "authorization", "test-2030"),
        ("anthropic/m", "/v1/messages", "x-api-key", "claude-2030"),
        (
            "gemini/m",
            "/v1beta/models/m:streamGenerateContent?alt=sse",
            "x-goog-api-key",
            "gemini-2030",
        ),
    ] {
        let models = mock.models().base_url("lab", format!("{}/lab", mock.url)).key("lab", KEY);
        let done = ask(models, Job::on(model)).await.unwrap();
        assert_eq!((done.value, done.model.as_deref()), (json!("hi"), Some(answered)));
        let seen = mock.seen().pop().unwrap();
        assert_eq!(seen.path, path);
        assert!(seen.headers[header].to_str().unwrap().ends_with(KEY));
    }
}

#[tokio::test]
async fn a_model_name_is_sent_whole() {
    let mock = Mock::new(|seen| {
        if seen.path.contains("messages") { anthropic_says("", "end_turn") } else { says("") }
    })
    .await;
    for name in
        ["openai/ft:gpt-4o-mini:org::a1", "openrouter/qwen/qwen9-max", "anthropic/proxy-high"]
    {
        ask(mock.models(), Job::on(name)).await.unwrap();
        let body = mock.seen().pop().unwrap().body;
        assert_eq!(body["model"], name.split_once('/').unwrap().1);
        assert!(body.get("reasoning_effort").is_none() && body.get("thinking").is_none());
    }
}

#[tokio::test]
async fn an_agents_settings_reach_the_request() {
    let mock = Mock::new(|_| says("hi")).await;
    let careful = agent()
        .model("openai/gpt-5")
        .instructions("Be brief.")
        .effort(Effort::High)
        .temperature(0.5);
    ask(mock.models(), Job::by(careful)).await.unwrap();
    let body = &mock.seen()[0].body;
    assert_eq!(body["messages"][0], json!({ "role": "system", "content": "Be brief." }));
    assert_eq!((&body["reasoning_effort"], &body["temperature"]), (&json!("high"), &json!(0.5)));
    assert_eq!(body["max_tokens"], 32_000);
    assert!(body.get("tools").is_none());
}

#[tokio::test]
async fn a_missing_or_wrong_model_ends_the_run_and_says_what_to_do() {
    for (models, advice) in [
        (Models::new(), "no model is named for agent `tester`: pass --model"),
        (Models::new().default_model("gpt-5"), "openai/NAME"),
        (Models::new().default_model("openai/"), "names no model"),
        (Models::new().default_model("a").alias("a", "b").alias("b", "a"), "leads back to itself"),
        (
            Models::new().default_model("lab/m").base_url("lab", "127.0.0.1:1"),
            "starts with http://",
        ),
    ] {
        let runner = builder(models).build().unwrap();
        let error = runner.run(many::with(vec![Job::new("Go.")])).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.message().contains(advice), "{error}");
    }
}

#[tokio::test]
async fn a_replay_needs_no_key_and_a_moved_alias_asks_again() {
    let (mock, store) = (Mock::new(|_| says("hi")).await, Memory::new());
    let run = async |models: Models| {
        let runner = Runner::builder()
            .executor(models.default_model("fast"))
            .store(store.clone())
            .build()
            .unwrap();
        let launch = match runner.status("same").await {
            Ok(_) => runner.resume("same").workflow(one::workflow()),
            Err(_) => runner.run(one::with(Job::new("Go."))).id("same"),
        };
        launch.await.unwrap().value
    };
    assert_eq!(run(mock.models().alias("fast", "openai/a")).await, "hi");
    let keyless = Models::new().base_url("openai", "not a URL");
    assert_eq!(run(keyless.alias("fast", "openai/a")).await, "hi");
    assert_eq!(mock.seen().len(), 1);
    run(mock.models().alias("fast", "openai/b")).await;
    assert_eq!(mock.seen()[1].body["model"], "b");
}

#[tokio::test]
async fn a_config_sets_what_the_builder_sets() {
    let mock = Mock::new(|_| says("hi")).await;
    let config = json!({
        "model": "fast",
        "aliases": { "fast": "lab/m" },
        "providers": { "lab": { "base_url": mock.url } },
        "models": { "fast": { "price": { "input": 1, "output": 2.0 } }, "lab/m": { "max_tokens": 7 } },
    });
    let models = Models::new().config(serde_json::from_value(config).unwrap());
    let done = ask(models, Job::new("Go.")).await.unwrap();
    assert_eq!(done.cost.unwrap().dollars(), 20e-6);
    assert_eq!(mock.seen()[0].body["max_tokens"], 7);

    let key_in_file = json!({ "providers": { "openai": { "key": "x" } } });
    let error = serde_json::from_value::<Config>(key_in_file).unwrap_err();
    assert!(error.to_string().contains("key_env"), "{error}");
}

#[tokio::test]
async fn a_key_that_a_server_repeats_is_neither_shown_nor_stored() {
    let mock =
        Mock::new(|_| refuses(401, json!({ "message": format!("Incorrect key: {KEY}") }))).await;
    let folder = tempfile::tempdir().unwrap();
    let models = mock.models();
    assert!(!format!("{models:?}").contains(KEY));
    let store = Sqlite::open(folder.path().join("runs.db")).unwrap();
    let runner = Runner::builder().executor(models).store(store).build().unwrap();
    let error = runner.run(one::with(Job::new("Go."))).await.unwrap_err();
    runner.shutdown(std::time::Duration::ZERO).await.unwrap();
    assert_eq!((error.kind(), mock.seen().len()), (ErrorKind::Quota, 1));
    assert!(error.message().contains("Incorrect key: [key]); check OPENAI_API_KEY"), "{error}");

    let files = std::fs::read_dir(folder.path()).unwrap();
    let stored: Vec<u8> =
        files.flat_map(|file| std::fs::read(file.unwrap().path()).unwrap_or_default()).collect();
    let stored = String::from_utf8_lossy(&stored);
    assert!(stored.contains("Incorrect key") && !stored.contains(KEY));
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let elsewhere = Mock::new(|_| says("hi")).await;
    let target = elsewhere.url.clone();
    let mock =
        Mock::new(move |_| axum::response::Redirect::temporary(&target).into_response()).await;
    let error = ask(mock.models(), Job::on("anthropic/m")).await.unwrap_err();
    assert!(error.message().contains("HTTP 307"), "{error}");
    assert!(elsewhere.seen().is_empty());
}

#[tokio::test]
async fn truncation_and_refusal_fail_and_keep_the_text() {
    use ErrorKind::{Refused, Truncated};
    let mock = Mock::new(|seen| {
        let stop = seen.body["model"].as_str().unwrap_or_default();
        match seen.path.split(['/', ':']).collect::<Vec<_>>()[..] {
            [_, _, "models", "blocked", _] => {
                stream(&[json!({ "promptFeedback": { "blockReason": "SAFETY" } })])
            }
            [_, _, "models", stop, _] => gemini(json!({ "text": "so far" }), stop),
            [_, "responses"] if stop == "refusal" => {
                let mut message = output("");
                message["content"] = json!([{ "type": "refusal", "refusal": "so far" }]);
                responses(&[message], None)
            }
            [_, "responses"] => responses(&[output("so far")], Some(stop)),
            [_, "api", "chat"] => ollama(json!({ "content": "so far" }), stop),
            _ if stop == "unheard_of" => odd(chat(json!({}), stop, usage(1, 1))),
            [_, _, "messages"] => anthropic_says("so far", stop),
            _ if stop == "refusal" => chat(json!({ "refusal": "so far" }), "stop", usage(1, 1)),
            _ => chat(json!({ "content": "so far" }), stop, usage(1, 1)),
        }
    })
    .await;
    for (stop, kind) in [
        ("openai/length", Truncated),
        ("openai/content_filter", Refused),
        ("openai/refusal", Refused),
        ("anthropic/max_tokens", Truncated),
        ("anthropic/model_context_window_exceeded", Truncated),
        ("anthropic/refusal", Refused),
        ("gemini/MAX_TOKENS", Truncated),
        ("gemini/SAFETY", Refused),
        ("gemini/CONTINUATION", Truncated),
        ("gemini/ESCALATION", Refused),
        ("responses/max_output_tokens", Truncated),
        ("responses/content_filter", Refused),
        ("responses/refusal", Refused),
        ("ollama/length", Truncated),
    ] {
        let error = ask(mock.models(), Job::on(stop)).await.unwrap_err();
        assert_eq!((error.kind(), error.text()), (kind, Some("so far")), "{stop}");
    }
    let error = ask(mock.models(), Job::on("gemini/blocked")).await.unwrap_err();
    assert_eq!((error.kind(), error.text()), (Refused, Some("SAFETY")));
    for stop in ["openai/unheard_of", "anthropic/schema_enforcement_failed", "gemini/OTHER"] {
        let error = ask(mock.models().retries(0), Job::on(stop)).await.unwrap_err();
        assert!(error.message().contains("the model stopped with"), "{error}");
    }
}

#[tokio::test]
async fn attachments_are_sent_by_kind() {
    let mock = Mock::new(|_| says("hi")).await;
    let utf16: Vec<u8> = "\u{feff}안녕".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let attachments = vec![
        Attachment::new("a.png", "image/png", *b"\x89PNG"),
        Attachment::new("b.pdf", "application/pdf", *b"%PDF"),
        Attachment::new("c d.txt", "text/plain", utf16),
        Attachment::new("e.ts", "video/mp2t", *b"let e;"),
    ];
    ask(mock.models(), Job { attachments, ..Job::new("Look.") }).await.unwrap();
    let parts = &mock.seen()[0].body["messages"][0]["content"];
    assert_eq!(parts[0]["image_url"]["url"], "data:image/png;base64,iVBORw==");
    assert_eq!(parts[1]["file"]["file_data"], "data:application/pdf;base64,JVBERg==");
    assert_eq!(parts[2]["text"], "<file name=\"c d.txt\">\n안녕\n</file>");
    assert_eq!(parts[3]["text"], "<file name=\"e.ts\">\nlet e;\n</file>");
    assert_eq!(parts[4]["text"], "Look.");

    let attachments = vec![Attachment::new("f.zip", "application/zip", *b"PK\x03\x04\0")];
    let error = ask(mock.models(), Job { attachments, ..Job::new("Look.") }).await.unwrap_err();
    assert!(error.message().contains("cannot attach `f.zip`"), "{error}");
    assert_eq!(mock.seen().len(), 1);
}

/// Runs itself again in a child process, which is the only safe way to set variables.
#[cfg(unix)]
#[tokio::test]
async fn the_vendors_variables_are_read_and_kept_from_the_shell() {
    const NAME: &str = "providers::the_vendors_variables_are_read_and_kept_from_the_shell";
    if std::env::var_os("IS_THE_CHILD").is_some() {
        let job = Job::by(agent().model("openai/m").tools(["shell"]));
        for job in [job, Job::on("anthropic/m")] {
            assert_eq!(ask(Models::from_env(), job).await.unwrap().value, "done");
        }
        return;
    }
    let command = json!({ "command": "echo \"${OPENAI_API_KEY-unset} $WORKFLOW_AGENT_STEP\"" });
    let mock = Mock::new(move |seen| {
        if seen.number == 0 { calls(&[("shell", command.clone())]) } else { answers(&seen, "done") }
    })
    .await;
    let child = tokio::process::Command::new(std::env::current_exe().unwrap())
        .args(["--exact", NAME])
        .env_clear()
        .envs([("IS_THE_CHILD", "1"), ("OPENAI_BASE_URL", &mock.url)])
        .envs([("ANTHROPIC_AUTH_TOKEN", "gateway-token"), ("ANTHROPIC_BASE_URL", &mock.url)])
        .envs([("OPENAI_API_KEY", format!("{KEY}\r\n")), ("PATH", std::env::var("PATH").unwrap())])
        .output();
    let child = child.await.unwrap();
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stdout));
    let seen = mock.seen();
    assert_eq!(seen[0].headers["authorization"], format!("Bearer {KEY}"));
    assert_eq!(seen[1].last(), "unset a0/t1/0\n[exit status: 0]");
    assert_eq!(seen[2].headers["authorization"], "Bearer gateway-token");
}
