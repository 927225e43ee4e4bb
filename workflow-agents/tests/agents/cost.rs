//! Tokens, prices and caps.

use crate::{mock::*, support::*};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::{convert::Infallible, sync::Arc, time::Duration};
use workflow_agents::{Models, Price, PriceTable};
use workflow_runtime::{Attachment, Budget, ErrorKind, Event, Executor, Request, Usage, Usd};

fn mostly_cached(seen: Seen) -> Response {
    if !seen.path.contains("completions") {
        return answers(&seen, "ok");
    }
    let mut usage = usage(23_100, 12);
    usage["prompt_tokens_details"] =
        json!({ "cached_tokens": 20_000, "cache_write_tokens": 3_000 });
    usage["completion_tokens_details"] = json!({ "reasoning_tokens": 10 });
    chat(json!({ "content": "ok" }), "stop", usage)
}

#[tokio::test]
async fn every_token_class_is_counted_and_priced() {
    let mock = Mock::new(mostly_cached).await;
    for (model, cache_write) in
        [("openai/m", 3_000), ("responses/m", 3_000), ("anthropic/m", 3_000), ("gemini/m", 0)]
    {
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
        ("openai/gpt-6.1-terra", Some(100.0 + 1_000.0 + 3_750.0 + 60.0)),
        ("openai/gpt-5", Some(3_100.0 * 1.25 + 2_500.0 + 120.0)),
        ("gemini/gemini-3.5-flash", Some(150.0 + 3_000.0 + 108.0)),
        ("ollama/anything", Some(0.0)),
        ("openai/homemade", None),
    ] {
        let done = ask(mock.models(), Job::on(model)).await.unwrap();
        assert_eq!(done.cost, millionths.map(|it: f64| Usd::new(it / 1e6)), "{model}");
    }
}

#[tokio::test]
async fn a_newer_table_comes_before_the_bundled_one() {
    let flat = json!({ "input_mtok": 1, "output_mtok": 1 });
    let listed = ["claude-next-9", "claude-sonnet-5-5"]
        .map(|id| json!({ "id": id, "match": { "equals": id }, "prices": flat }));
    let table = json!([{ "id": "anthropic", "name": "A", "api_pattern": "a", "models": listed }]);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, table.to_string()).unwrap();
    let (mock, table) = (Mock::new(mostly_cached).await, PriceTable::read(&file).unwrap());
    for (model, millionths) in [
        ("claude-next-9", 23_112.0),
        ("claude-sonnet-5-5", 23_112.0),
        ("claude-haiku-4-5", 5_910.0),
    ] {
        let models = mock.models().price_table(table.clone());
        let done = ask(models, Job::on(&format!("anthropic/{model}"))).await.unwrap();
        assert_eq!(done.cost, Some(Usd::new(millionths / 1e6)), "{model}");
    }
}

#[tokio::test]
async fn openrouters_own_count_and_cost_are_used() {
    for (is_byok, dollars) in [(false, 0.25), (true, 5.25)] {
        let mock = Mock::new(move |_| {
            let choice = |text, finish: Value| json!([{ "index": 0, "delta": { "content": text }, "finish_reason": finish }]);
            let mut usage = usage(70, 7);
            (usage["cost"], usage["is_byok"]) = (0.25.into(), is_byok.into());
            usage["cost_details"] = json!({ "upstream_inference_cost": 5 });
            let finish = frame(&chunk(choice("ok", "stop".into()), Value::Null));
            let last = frame(&chunk(choice("", Value::Null), usage));
            events(format!(": PROCESSING\n\n{finish}{last}data: [DONE]\n\n"))
        })
        .await;
        let done = ask(mock.models(), Job::on("openrouter/a/b")).await.unwrap();
        assert_eq!((done.usage, done.cost), (Usage::new(70, 7), Some(Usd::new(dollars))));
    }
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
async fn spendthrift() -> (Mock, Models, impl Fn() -> f64) {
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
        let start = frame(&message_start(usage));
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

/// A model that counts 90,000 tokens for any request, whatever its bytes.
#[tokio::test]
async fn media_cannot_pass_a_cap() {
    for media_type in ["application/pdf", "audio/mpeg", "video/mp4"] {
        for budget in [Budget::new().tokens(300_000), Budget::new().usd(0.3)] {
            let mock =
                Mock::new(|_| chat(json!({ "content": "ok" }), "stop", usage(90_000, 1))).await;
            let models = mock.models().price("openai/test", Price::per_million(1.0, 1.0));
            let runner = builder(models.context_window("openai/test", 100_000)).build().unwrap();
            let attachments = vec![Attachment::new("file", media_type, [0, 255])];
            let jobs = vec![Job { attachments, ..Job::by(agent().max_tokens(10)) }; 10];
            let error = runner.run(many::with(jobs)).budget(budget).await.unwrap_err();
            assert_eq!((error.kind(), mock.seen().len()), (ErrorKind::Budget, 3), "{media_type}");
        }
    }
}

#[tokio::test]
async fn media_cannot_pass_an_agents_dollar_limit() {
    let mock = Mock::new(|_| chat(json!({ "content": "ok" }), "stop", usage(90_000, 1))).await;
    let run = async |dollars| {
        let models = mock.models().price("openai/test", Price::per_million(1.0, 1.0));
        let attachments = vec![Attachment::new("file", "application/pdf", [0, 255])];
        let job = Job { attachments, ..Job::by(agent().max_usd(dollars)) };
        ask(models.context_window("openai/test", 100_000), job).await
    };
    let error = run(0.05).await.unwrap_err();
    assert!(error.message().contains("raise `max_usd`") && mock.seen().is_empty(), "{error}");
    assert_eq!(run(0.11).await.unwrap().value, "ok");
}

#[test]
fn media_are_quoted_at_a_whole_context_and_at_the_rate_of_audio() {
    let quote = |model: &str, media_type: &str| {
        let mut request = Request::new(agent().model(model).max_tokens(1_000), "Go.");
        request.attachments.push(Attachment::new("file", media_type, [0, 255]));
        let quote = Models::new().quote(&request);
        (quote.max_tokens.unwrap() - 1_000, quote.max_usd.map(Usd::dollars))
    };
    let flash = "gemini/gemini-3.1-flash-lite";
    assert_eq!(quote(flash, "application/pdf"), (1_000_000, Some(0.2515)));
    assert_eq!(quote(flash, "audio/wav"), (1_000_000, Some(0.5015)));
    assert_eq!(quote("openai/homemade", "video/mp4"), (2 << 20, None));
}

#[tokio::test]
async fn audio_is_charged_at_its_own_rate() {
    let mock = Mock::new(|_| {
        stream(&[json!({
            "candidates": [{ "content": { "parts": [{ "text": "ok" }] }, "finishReason": "STOP" }],
            "usageMetadata": {
                "promptTokenCount": 1_100, "candidatesTokenCount": 10,
                "promptTokensDetails": [
                    { "modality": "TEXT", "tokenCount": 100 },
                    { "modality": "AUDIO", "tokenCount": 1_000 },
                ],
            },
        })])
    })
    .await;
    let done = ask(mock.models(), Job::on("gemini/gemini-3.1-flash-lite")).await.unwrap();
    assert_eq!(done.cost, Some(Usd::new((25.0 + 500.0 + 15.0) / 1e6)));
}

#[tokio::test]
async fn under_a_dollar_limit_openrouter_may_take_no_dearer_route_than_was_reserved() {
    const MODEL: &str = "openrouter/openai/gpt-4o";
    let mock = Mock::new(|seen| match seen.last() {
        "Dear." => refuses(404, json!("No endpoints found that satisfy the max price")),
        _ => says("ok"),
    })
    .await;
    let limit = || mock.seen().pop().unwrap().body["provider"]["max_price"].clone();
    let rates = |input, output| json!({ "prompt": input, "completion": output, "request": "0" });
    let capped = async |models, job| {
        builder(models).build().unwrap().run(one::with(job)).budget(Budget::new().usd(9.0)).await
    };

    ask(mock.models(), Job::on(MODEL)).await.unwrap();
    assert_eq!(limit(), Value::Null);
    capped(mock.models(), Job::on(MODEL)).await.unwrap();
    assert_eq!(limit(), rates("5.000000", "20.000000"));
    let quote = mock.models().quote(&Request::new(agent().model(MODEL), ""));
    let input = quote.max_tokens.unwrap() as f64 - 16_000.0;
    assert_eq!(quote.max_usd, Some(Usd::new((input * 5.0 + 16_000.0 * 20.0) / 1e6)));

    let priced = mock.models().price(MODEL, Price::per_million(1.5, 3.0));
    ask(priced, Job::by(agent().model(MODEL).max_usd(1.0))).await.unwrap();
    assert_eq!(limit(), rates("1.500000", "3.000000"));

    let error = capped(mock.models(), Job { goal: "Dear.".into(), ..Job::on(MODEL) }).await;
    assert!(error.unwrap_err().message().contains("set the model's price"));
}

#[tokio::test]
async fn retries_of_a_request_whose_cost_is_unknown_cannot_pass_a_cap() {
    for is_silent in [false, true] {
        let mock = Mock::slow(move |_| async move {
            if is_silent {
                std::future::pending::<()>().await;
            }
            stream(&[delta(json!({ "role": "assistant" }))])
        })
        .await;
        let models = mock.models().idle_timeout(Duration::from_secs(1));
        let (runner, job) = (builder(models).build().unwrap(), Job::by(agent().max_tokens(1_000)));
        let error = runner.run(one::with(job)).id("r").budget(Budget::new().tokens(1_500)).await;
        assert_eq!(error.unwrap_err().kind(), ErrorKind::Budget);
        let spent = runner.status("r").await.unwrap().summary.spent.tokens;
        assert!(mock.seen().len() <= 1 && (1_000..=1_500).contains(&spent), "{spent}");
    }
}

#[tokio::test]
async fn a_request_that_may_have_run_without_a_frame_counts() {
    for status in [200, 504] {
        let mock = Mock::new(move |_| {
            if status == 200 { events("") } else { wait(1, refuses(504, json!("late"))) }
        })
        .await;
        let job = Job { goal: "x".repeat(400), ..Job::by(agent().max_tokens(1_000)) };
        let runner = builder(mock.models()).build().unwrap();
        let capped = runner.run(one::with(job.clone())).budget(Budget::new().tokens(2_000)).await;
        assert_eq!((capped.unwrap_err().kind(), mock.seen().len()), (ErrorKind::Budget, 1));

        runner.run(one::with(job)).id("free").await.unwrap_err();
        let spent = runner.status("free").await.unwrap().summary.spent.tokens;
        assert_eq!((mock.seen().len() - 1, spent), (3, 3 * 100), "{status}");
    }
}
