//! Models that take over, and the circuit breaker.

use crate::{mock::*, support::*};
use serde_json::json;
use workflow_agents::{Config, Models, Price, agent_file};
use workflow_runtime::{AgentRuntime, ErrorKind, prelude::*, store::Memory};

/// `openai/test` always gives this status. Every other model answers.
async fn down(status: u16) -> Mock {
    Mock::new(move |seen| match seen.body["model"].as_str() {
        Some("test") => wait(1, refuses(status, json!("the model is not there"))),
        _ => answers(&seen, "hi"),
    })
    .await
}

fn asked(mock: &Mock, model: &str) -> usize {
    mock.seen().iter().filter(|seen| seen.body["model"] == model).count()
}

#[tokio::test]
async fn a_fallback_takes_over_after_a_short_trial_and_later_calls_skip_the_model() {
    for (status, trial) in [(503, 3), (500, 3), (429, 3), (401, 1), (404, 1)] {
        let mock = down(status).await;
        let runner = builder(mock.models()).concurrency(1).build().unwrap();
        let jobs = vec![Job::by(agent().fallback("anthropic/spare")); 20];
        for done in runner.run(many::with(jobs)).id("r").await.unwrap() {
            assert_eq!(done.unwrap().model.as_deref(), Some("anthropic/spare"));
        }
        assert_eq!((asked(&mock, "test"), asked(&mock, "spare")), (trial, 20), "{status}");
        let line = log(&runner, "r").await.pop().unwrap();
        assert!(line.starts_with("anthropic/spare takes over from openai/test: "), "{line}");
    }
}

#[tokio::test]
async fn a_fault_of_the_request_is_not_passed_on() {
    let mock = down(400).await;
    let error = ask(mock.models().fallback("openai/spare"), Job::new("Go.")).await.unwrap_err();
    assert_eq!((error.kind(), mock.seen().len()), (ErrorKind::Failed, 1));
}

#[tokio::test]
async fn a_workflows_own_fallback_does_not_wait_out_an_outage_in_every_branch() {
    #[workflow]
    async fn either(ctx: &mut Ctx) -> Result<Vec<String>> {
        let rows = parallel!(ctx, 0..100, async |ctx, row| {
            match ctx.agent(&agent(), row).await {
                Err(_) => ctx.agent(&agent(), row).model("openai/spare").await,
                answer => answer,
            }
        });
        rows.await?.all()
    }
    let mock = down(503).await;
    let runner = builder(mock.models()).concurrency(8).build().unwrap();
    assert_eq!(runner.run(either::with()).await.unwrap(), ["hi"; 100]);
    // Eight at first, and then about one for each of four retries.
    assert!(asked(&mock, "test") <= 8 * 5, "{}", asked(&mock, "test"));
}

#[tokio::test]
async fn one_request_that_always_fails_does_not_shut_the_others_out() {
    let mock = Mock::new(|seen| match seen.last() {
        "poison" => wait(1, refuses(500, json!("no"))),
        _ => says("hi"),
    })
    .await;
    let runner = builder(mock.models()).concurrency(1).build().unwrap();
    let done = runner.run(many::with(["poison", "fine"].map(Job::new).into())).await.unwrap();
    assert!(done[0].is_err() && done[1].is_ok(), "{done:?}");
}

#[tokio::test]
async fn a_fallback_goes_on_from_the_last_turn_and_repeats_no_tool() {
    let mock = Mock::new(|seen| match (seen.number, seen.body["model"].as_str()) {
        (0, _) => calls(&[("read", json!({ "path": "Cargo.toml", "lines": 1 }))]),
        (_, Some("test")) => refuses(429, json!({ "type": "insufficient_quota" })),
        _ => answers(&seen, "done"),
    })
    .await;
    let runner = builder(mock.models().fallback("anthropic/spare")).build().unwrap();
    let done = runner.run(one::with(Job::by(agent().tools(["read"])))).id("r").await.unwrap();
    assert_eq!((done.value, transcript(&runner, "r").await.len()), (json!("done"), 2));
    let body = &mock.seen()[2].body;
    assert!(body["messages"][0]["content"][1]["text"].as_str().unwrap().contains("[package]"));
    assert_eq!(body["tools"][0]["name"], "read");
}

#[tokio::test]
async fn a_fallback_added_during_an_outage_pays_for_nothing_again() {
    #[workflow]
    async fn two(ctx: &mut Ctx) -> Result<[String; 2]> {
        let agent = ctx.named_agent("tester")?;
        Ok([ctx.agent(&agent, "first").await?, ctx.agent(&agent, "second").await?])
    }
    let mock = Mock::new(|seen| match (seen.body["model"].as_str().unwrap(), seen.last()) {
        ("test", "second") => refuses(401, json!("no")),
        (model, _) => says(model),
    })
    .await;
    let store = Memory::new();
    let runner = |front: &str| {
        let tester = agent_file::parse(&format!("---\n{front}\n---\n"), "tester").unwrap();
        let runtime = AgentRuntime::new().executor(mock.models()).agent(tester);
        Runner::builder().runtime(runtime).store(store.clone()).build().unwrap()
    };
    assert_eq!(runner("").run(two::with()).id("r").await.unwrap_err().kind(), ErrorKind::Quota);
    for front in ["fallback: openai/spare, openai/last", "fallback: [openai/other]", ""] {
        let done = runner(front).resume("r").workflow(two::workflow()).await.unwrap();
        assert_eq!((done, mock.seen().len()), (["test", "spare"].map(String::from), 4));
    }
}

#[tokio::test]
async fn the_budget_reserves_for_the_model_that_is_called() {
    let mock = down(401).await;
    let run = async |spare: Option<f64>| {
        let mut models = mock
            .models()
            .fallback("openai/spare")
            .price("openai/test", Price::per_million(1.0, 1.0));
        if let Some(rate) = spare {
            models = models.price("openai/spare", Price::per_million(rate, rate));
        }
        builder(models)
            .build()
            .unwrap()
            .run(one::with(Job::new("Go.")))
            .budget(Budget::new().usd(0.1))
            .await
    };
    assert_eq!(run(Some(100.0)).await.unwrap_err().kind(), ErrorKind::Budget);
    assert!(run(None).await.unwrap_err().message().contains("openai/spare has no price"));
    assert_eq!(asked(&mock, "spare"), 0);
    assert_eq!(run(Some(2.0)).await.unwrap().cost.unwrap().dollars(), 30e-6);
}

#[tokio::test]
async fn a_wrong_fallback_shows_before_any_outage() {
    let mock = Mock::new(|_| says("hi")).await;
    for (name, advice) in
        [("opnai/m", "`opnai/m` names no model"), ("codex", "cannot be a fallback")]
    {
        let config = serde_json::from_value(json!({ "fallback": [name] })).unwrap();
        let error = ask(Models::config(mock.models(), config), Job::new("Go.")).await.unwrap_err();
        assert!(error.message().contains(advice) && mock.seen().is_empty(), "{error}");
    }
}

#[test]
fn one_fallback_needs_no_list() {
    let read =
        |it| serde_json::from_value::<Config>(json!({ "fallback": it })).map(|it| it.fallback);
    assert_eq!(read(json!("one/model")).unwrap(), ["one/model"]);
    assert_eq!(read(json!("a/b, c/d")).unwrap(), read(json!(["a/b", "c/d"])).unwrap());
    assert!(read(json!(7)).unwrap_err().to_string().contains("a model's name, or a list"));
}
