//! What each protocol sends, and that a model's turn goes back to it as it arrived.

use crate::{mock::*, support::*};
use axum::{body::Body, response::Response};
use futures_util::stream;
use serde_json::{Value, json};
use std::convert::Infallible;
use workflow_runtime::{Attachment, Effort, ErrorKind};

const ARGUMENTS: &str = r#"{"path": "Cargo.toml", "lines": 1}"#;

fn arguments() -> Value {
    serde_json::from_str(ARGUMENTS).unwrap()
}

/// Gives the request that follows a model's `first` turn, and the step's transcript.
async fn after(
    model: &str,
    first: impl Fn() -> Response + Send + Sync + 'static,
) -> (Value, Vec<String>) {
    let mock =
        Mock::new(move |seen| if seen.number == 0 { first() } else { answers(&seen, "done") })
            .await;
    let reader = agent().model(model).instructions("Read.").tools(["read"]).effort(Effort::Low);
    let runner = builder(mock.models()).build().unwrap();
    assert_eq!(runner.run(one::with(Job::by(reader))).id("r").await.unwrap().value, "done");
    (mock.seen()[1].body.clone(), transcript(&runner, "r").await)
}

fn has_the_file(result: &Value) -> bool {
    result.as_str().unwrap().starts_with("[package]")
}

#[tokio::test]
async fn responses_items_keep_their_phase_and_encrypted_reasoning() {
    let mut remark = output("I will look.");
    remark["phase"] = "commentary".into();
    let items = [
        json!({ "type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "c2VjcmV0" }),
        remark,
        json!({ "type": "function_call", "id": "fc", "call_id": "c", "name": "read", "arguments": ARGUMENTS, "x_new": 1 }),
    ];
    let sent = items.clone();
    let (body, transcript) = after("responses/m", move || responses(&sent, None)).await;
    assert_eq!(body["input"].as_array().unwrap()[1..4], items);
    assert!(body["input"][4]["call_id"] == "c" && has_the_file(&body["input"][4]["output"]));
    assert_eq!((&body["store"], &body["tools"][0]["strict"]), (&json!(false), &json!(false)));
    assert_eq!(body["include"], json!(["reasoning.encrypted_content"]));
    assert_eq!(body["reasoning"], json!({ "effort": "low" }));
    assert_eq!(transcript[0], "assistant: I will look.");
}

#[tokio::test]
async fn commentary_is_not_the_answer() {
    let mock = Mock::new(|_| {
        let mut items = [output("Perhaps 6."), output("7")];
        (items[0]["phase"], items[1]["phase"]) = ("commentary".into(), "final_answer".into());
        responses(&items, None)
    })
    .await;
    assert_eq!(ask(mock.models(), Job::on("responses/m")).await.unwrap().value, "7");
}

#[tokio::test]
async fn claudes_blocks_keep_their_order_and_the_loop_is_cached() {
    let blocks = [
        json!({ "type": "thinking", "thinking": "First.", "signature": "one" }),
        json!({ "type": "text", "text": "I will look." }),
        json!({ "type": "redacted_thinking", "data": "c2VjcmV0" }),
        json!({ "type": "tool_use", "id": "a", "name": "read", "input": arguments(), "x_new": 1 }),
        json!({ "type": "thinking", "thinking": "", "signature": "two" }),
        json!({ "type": "tool_use", "id": "b", "name": "read", "input": arguments() }),
    ];
    let sent = blocks.clone();
    let (body, transcript) = after("anthropic/m", move || anthropic(&sent, "tool_use")).await;
    assert_eq!(body["messages"][1]["content"], json!(blocks));
    let result = &body["messages"][2]["content"][1];
    assert!(result["tool_use_id"] == "b" && has_the_file(&result["content"]));
    for marked in [result, &body["system"][0]] {
        assert_eq!(marked["cache_control"]["type"], "ephemeral");
    }
    assert_eq!(body.to_string().matches("cache_control").count(), 2);
    assert_eq!(transcript[..2], ["reasoning: First.", "assistant: I will look."]);
}

#[tokio::test]
async fn claudes_call_with_broken_json_is_not_made_and_goes_back_empty() {
    let call = json!({ "type": "tool_use", "id": "a", "name": "read", "input": {} });
    let piece = json!({ "type": "input_json_delta", "partial_json": "{\"path" });
    let frames = [
        message_start(json!({ "input_tokens": 1, "output_tokens": 1 })),
        json!({ "type": "content_block_start", "index": 0, "content_block": call }),
        json!({ "type": "content_block_delta", "index": 0, "delta": piece }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" } }),
    ];
    let (body, transcript) = after("anthropic/m", move || odd(crate::mock::stream(&frames))).await;
    assert_eq!(body["messages"][1]["content"], json!([call]));
    assert_eq!(transcript[1], "tool: Error: the arguments are not a JSON object");
}

#[tokio::test]
async fn geminis_parts_keep_their_signatures() {
    let call = json!({ "id": "c", "name": "read", "args": arguments() });
    let parts = json!([{ "text": "Hm.", "thought": true }, { "functionCall": call, "thoughtSignature": "c2ln", "x_new": 1 }]);
    let candidate = json!({ "content": { "parts": parts }, "finishReason": "STOP" });
    let (body, transcript) = after("gemini/m", move || gemini_candidate(candidate.clone())).await;
    assert_eq!(body["contents"][1], json!({ "role": "model", "parts": parts }));
    let result = &body["contents"][2]["parts"][0]["functionResponse"];
    assert!(
        result["id"] == "c"
            && result["name"] == "read"
            && has_the_file(&result["response"]["output"])
    );
    assert_eq!(body["generationConfig"]["thinkingConfig"], json!({ "thinkingLevel": "LOW" }));
    assert_eq!(transcript[0], "reasoning: Hm.");
}

#[tokio::test]
async fn ollamas_message_goes_back_with_a_result_for_each_call() {
    let call = json!({ "function": { "name": "read", "arguments": arguments() } });
    let said = json!({ "role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": [call, call], "x_new": 1 });
    let sent = said.clone();
    let (body, _) = after("ollama/m", move || ollama(sent.clone(), "stop")).await;
    assert_eq!(body["messages"][2], said);
    assert!([3, 4].iter().all(|&at| has_the_file(&body["messages"][at]["content"])));
}

#[tokio::test]
async fn a_chat_message_keeps_its_unknown_fields_and_whole_blocks_of_reasoning() {
    let sealed = json!({ "type": "reasoning.encrypted", "data": "c2VjcmV0", "index": 1 });
    let pieces = [
        json!({ "type": "reasoning.text", "text": "Let me ", "signature": "", "index": 0 }),
        json!({ "type": "reasoning.text", "text": "look.", "index": 0 }),
        json!({ "type": "reasoning.text", "text": null, "signature": "sig", "index": 0 }),
        sealed.clone(),
        sealed.clone(),
    ];
    let deltas = pieces.map(|it| json!({ "role": "assistant", "reasoning_details": [it], "reasoning_content": "m", "x_new": "same" }));
    let mut call = tool_calls(&[("read", ARGUMENTS.into())]);
    call["tool_calls"][0]["x_signature"] = json!({ "of": "call" });
    let frames = String::from_iter(deltas.into_iter().chain([call]).map(|it| frame(&delta(it))));
    let (body, _) = after("openrouter/a/b", move || {
        events(frames.clone() + &ending("tool_calls", usage(1, 1)))
    })
    .await;

    let signed =
        json!({ "type": "reasoning.text", "text": "Let me look.", "signature": "sig", "index": 0 });
    let function = json!({ "name": "read", "arguments": ARGUMENTS });
    let whole = json!({
        "role": "assistant", "content": "", "reasoning_content": "mmmmm", "x_new": "same",
        "reasoning_details": [signed, sealed, sealed],
        "tool_calls": [{ "id": "call-0", "type": "function", "function": function, "x_signature": { "of": "call" } }],
    });
    assert_eq!(body["messages"][2], whole);
}

#[tokio::test]
async fn a_draft_in_think_tags_is_not_the_answer() {
    let draft = "Maybe:\n```json\n{\"safe\": true}\n```\n</think>\n\n{\"safe\": false}";
    let schema = json!({ "type": "object", "properties": { "safe": { "type": "boolean" } }, "required": ["safe"] });
    for opening in ["<think>\n", ""] {
        let mock = Mock::new(move |seen| answers(&seen, &format!("{opening}{draft}"))).await;
        for model in ["openai/m", "ollama/m"] {
            let typed = Job { schema: Some(schema.clone()), ..Job::on(model) };
            assert_eq!(ask(mock.models(), typed).await.unwrap().value, json!({ "safe": false }));
            assert_eq!(
                ask(mock.models(), Job::on(model)).await.unwrap().value,
                "{\"safe\": false}"
            );
        }
    }

    let mock = Mock::new(|seen| says(seen.last())).await;
    assert_eq!(ask(mock.models(), Job::new("Hm.</think>Yes.")).await.unwrap().value, "Yes.");
    for quoting in ["It ends with `</think>`.", r#"{"tag": "x</think>"}"#] {
        assert_eq!(ask(mock.models(), Job::new(quoting)).await.unwrap().value, quoting);
    }
    let about_tags = "It writes <think>\nthis\n</think>\nfirst.";
    assert_eq!(ask(mock.models(), Job::new(about_tags)).await.unwrap().value, about_tags);
    let error = ask(mock.models().retries(0), Job::new("<think>true")).await.unwrap_err();
    assert!(error.message().contains("stopped inside `<think>`"), "{error}");
}

#[tokio::test]
async fn a_stream_may_be_cut_anywhere_and_stay_open_after_its_end() {
    let mock = Mock::slow(async |seen: Seen| {
        let (parts, body) = answers(&seen, "héllo 안녕").into_parts();
        let bytes = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        let singly = stream::iter(bytes.into_iter().map(|byte| Ok::<_, Infallible>(vec![byte])));
        let open = futures_util::StreamExt::chain(singly, stream::pending());
        Response::from_parts(parts, Body::from_stream(open))
    })
    .await;
    for model in ["openai/m", "responses/m", "anthropic/m", "ollama/m"] {
        assert_eq!(ask(mock.models(), Job::on(model)).await.unwrap().value, "héllo 안녕");
    }
}

#[tokio::test]
async fn each_protocol_takes_its_media_and_names_what_it_cannot() {
    let mock = Mock::new(|seen| answers(&seen, "hi")).await;
    let kinds = ["image/png", "application/pdf", "audio/mpeg"];
    for (model, taken) in
        [("openai/m", 3), ("gemini/m", 3), ("responses/m", 2), ("anthropic/m", 2), ("ollama/m", 1)]
    {
        for (number, kind) in kinds.into_iter().enumerate() {
            let attachments = vec![Attachment::new("it", kind, [0, 255, 0])];
            let outcome = ask(mock.models(), Job { attachments, ..Job::on(model) }).await;
            if number < taken {
                outcome.unwrap();
                assert!(
                    mock.seen().pop().unwrap().body.to_string().contains("AP8A"),
                    "{model} {kind}"
                );
            } else {
                let error = outcome.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert_eq!(error.message(), format!("{model} cannot be sent `it` ({kind})"));
            }
        }
    }
}

#[tokio::test]
async fn each_protocol_carries_a_repair() {
    for model in ["openai/m", "gemini/m", "responses/m", "anthropic/m", "ollama/m"] {
        let mock =
            Mock::new(|seen| answers(&seen, if seen.number == 0 { "Maybe." } else { "true" }))
                .await;
        let job = Job::by(agent().model(model).temperature(0.5)).output::<bool>();
        assert_eq!(ask(mock.models(), job).await.unwrap().attempts, 2);
        let body = mock.seen()[1].body.to_string();
        assert!(body.contains("Maybe.") && body.contains("\"temperature\":0.5"), "{body}");
    }
}

#[tokio::test]
async fn ollamas_context_grows_with_the_prompt_and_never_shrinks() {
    let mock = Mock::new(|seen| match seen.body["options"]["num_ctx"].as_u64() {
        Some(..100_000) if seen.last().starts_with('7') => {
            refuses(400, json!("the input length exceeds the context length"))
        }
        _ => answers(&seen, "hi"),
    })
    .await;
    let job = |goal: String| Job { goal, ..Job::by(agent().model("ollama/m").max_tokens(100)) };
    let runner = builder(mock.models()).build().unwrap();
    for goal in ["a".into(), "a".repeat(40_000), "a".into(), "7".repeat(100_000)] {
        runner.run(one::with(job(goal))).await.unwrap();
    }
    ask(mock.models().context_window("ollama/m", 2_000), job("a".into())).await.unwrap();
    let seen = mock.seen();
    let contexts = Value::from_iter(seen.iter().map(|it| it.body["options"]["num_ctx"].clone()));
    assert_eq!(contexts, json!([8_192, 16_384, 16_384, 40_960, 106_496, 2_000]));
    assert!(seen.iter().all(|it| it.body["truncate"] == false && it.body["shift"] == false));
}
