//! Tokens, prices and caps.

use crate::{mock::*, support::*};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{convert::Infallible, sync::Arc, time::Duration};
use workflow_agents::Price;
use workflow_runtime::{Budget, ErrorKind, Event, Usage, Usd};

fn mostly_cached(seen: Seen) -> Response {
    match &seen.path {
        path if path.contains("messages") => anthropic_says("ok", "end_turn"),
        path if path.contains("Generate") => gemini(json!({ "text": "ok" }), "STOP"),
        _ => {
            let usage = json!({
                "prompt_tokens": 23_100,
                "prompt_tokens_details": { "cached_tokens": 20_000, "cache_write_tokens": 3_000 },
                "completion_tokens": 12,
                "completion_tokens_details": { "reasoning_tokens": 10 },
            });
            chat(json!({ "content": "ok" }), "stop", usage)
        }
    }
}

#[tokio::test]
async fn every_token_class_is_counted_and_priced() {
    let mock = Mock::new(mostly_cached).await;
    for (model, cache_write) in [("openai/m", 3_000), ("anthropic/m", 3_000), ("gemini/m", 0)] {
        let models = mock.models().price(model, Price::per_million(2.0, 10.0).cache(0.2, 2.5));
        let done = ask(models, Job::on(model)).await.unwrap();
        let usage = Usage { input: 100, cache_read: 20_000, cache_write, output: 2, reasoning: 10 };
        assert_eq!(done.usage, usage, "{model}");
        assert_eq!(
            done.cost,
            Some(Usd::new((200.0 + 4_000.0 + 2.5 * cache_write as f64 + 120.0) / 1e6))
        );
    }
}

#[tokio::test]
async fn cached_tokens_use_up_a_token_cap() {
    let mock = Mock::new(mostly_cached).await;
    let runner = builder(mock.models()).build().unwrap();
    let job = Job { goal: "x".repeat(24_000), ..Job::by(agent().max_tokens(20)) };
    let run = runner.run(many::with(vec![job; 10])).budget(Budget::new().tokens(80_000));
    assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Budget);
    assert_eq!(mock.seen().len(), 3);
}

#[tokio::test]
async fn the_bundled_table_prices_known_models_only() {
    let mock = Mock::new(mostly_cached).await;
    for (model, millionths) in [
        ("anthropic/claude-haiku-4-5", Some(100.0 + 2_000.0 + 3_750.0 + 60.0)),
        ("openai/gpt-5", Some(3_100.0 * 1.25 + 2_500.0 + 120.0)),
        ("gemini/gemini-2.5-pro", Some(125.0 + 2_500.0 + 120.0)),
        ("ollama/anything", Some(0.0)),
        ("openai/homemade", None),
    ] {
        let done = ask(mock.models(), Job::on(model)).await.unwrap();
        assert_eq!(done.cost, millionths.map(|it: f64| Usd::new(it / 1e6)), "{model}");
    }
}

#[tokio::test]
async fn openrouters_own_count_and_cost_are_used() {
    let mock = Mock::new(|_| {
        let finish = json!({ "choices": [{ "delta": { "content": "ok" }, "finish_reason": "stop" }] });
        let usage = json!({ "prompt_tokens": 70, "completion_tokens": 7, "cost": 0.25 });
        let last = json!({ "choices": [{ "delta": { "content": "" }, "finish_reason": null }], "usage": usage });
        events(format!(": PROCESSING\n\n{}{}data: [DONE]\n\n", frame(&finish), frame(&last)))
    })
    .await;
    let done = ask(mock.models(), Job::on("openrouter/a/b")).await.unwrap();
    assert_eq!((done.usage, done.cost), (Usage::new(70, 7), Some(Usd::new(0.25))));
}

#[tokio::test]
async fn a_server_that_reports_no_usage_is_estimated() {
    let mock =
        Mock::new(|_| chat(json!({ "content": "x".repeat(400) }), "stop", Value::Null)).await;
    let done = ask(mock.models(), Job::new("y".repeat(4_000))).await.unwrap();
    assert_eq!(done.usage, Usage::new(1_000, 100));
}

#[tokio::test]
async fn a_dollar_limit_on_an_unpriced_model_is_refused_before_any_call() {
    let mock = Mock::new(|_| says("ok")).await;
    let runner = builder(mock.models()).build().unwrap();
    let capped = runner.run(one::with(Job::new("Go."))).budget(Budget::new().usd(1.0)).await;
    let limited = runner.run(one::with(Job::by(agent().max_usd(1.0)))).await;
    for error in [capped.unwrap_err(), limited.unwrap_err()] {
        assert!(error.message().contains("openai/test has no price"), "{error}");
    }
    assert!(mock.seen().is_empty());
}

/// A model at $100 a million tokens that fills its output limit and never stops calling tools.
async fn spendthrift() -> (Mock, workflow_agents::Models, impl Fn() -> f64) {
    let tokens = Arc::new(Mutex::new(0));
    let bill = tokens.clone();
    let mock = Mock::new(move |seen| {
        let input = seen.body["messages"].as_array().unwrap().len() as u64 * 50;
        let output = seen.body["max_tokens"].as_u64().unwrap();
        *bill.lock() += input + output;
        chat(tool_calls(&[("read", json!({ "path": "none" }))]), "tool_calls", usage(input, output))
    })
    .await;
    let models = mock.models().price("openai/test", Price::per_million(100.0, 100.0));
    (mock, models, move || *tokens.lock() as f64 / 1e4)
}

#[tokio::test]
async fn tool_loops_side_by_side_never_pass_a_dollar_cap() {
    let (_mock, models, billed) = spendthrift().await;
    let jobs = vec![Job::by(agent().tools(["read"]).max_tokens(2_000)); 12];
    let run = builder(models).build().unwrap().run(many::with(jobs)).budget(Budget::new().usd(5.0));
    assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Budget);
    assert!((4.0..=5.0).contains(&billed()), "${}", billed());
}

#[tokio::test]
async fn an_agents_dollar_limit_shortens_its_answers_and_ends_its_loop() {
    let (mock, models, billed) = spendthrift().await;
    let error = ask(models, Job::by(agent().tools(["read"]).max_usd(1.0))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Truncated);
    assert!(mock.seen()[0].body["max_tokens"].as_u64().unwrap() < 10_000);
    assert!((0.5..=1.0).contains(&billed()), "${}", billed());
}

#[tokio::test]
async fn a_step_that_times_out_in_mid_stream_is_charged() {
    let mock = Mock::new(|_| {
        let usage = json!({ "input_tokens": 700, "output_tokens": 1 });
        let start = frame(&json!({ "type": "message_start", "message": { "usage": usage } }));
        let body = stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending());
        events(axum::body::Body::from_stream(body))
    })
    .await;
    let (report, reports) = std::sync::mpsc::channel();
    let runner = builder(mock.models()).on_event(move |_, _, event| {
        if let Event::StepFinished(step) = event {
            report.send(step.usage).unwrap();
        }
    });
    let job = Job { timeout: Some(Duration::from_secs(3)), ..Job::on("anthropic/m") };
    let error = runner.build().unwrap().run(one::with(job)).await.unwrap_err();
    assert_eq!((error.kind(), reports.recv().unwrap()), (ErrorKind::Timeout, Usage::new(700, 1)));
}
