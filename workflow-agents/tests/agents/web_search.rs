//! The providers' own web search.

use crate::{mock::*, support::*};
use axum::response::Response;
use serde_json::{Value, json};
use workflow_agents::{Models, Price};
use workflow_runtime::{Agent, Budget, ErrorKind, Executor, Permissions, Request, RunError};

const URL: &str = "https://example.com/lima";

fn searcher(model: &str) -> Job {
    Job::by(agent().model(model).tools(["WebSearch"]))
}

fn claudes_search() -> [Value; 3] {
    let page = json!({ "type": "web_search_result", "url": URL, "title": "Lima", "encrypted_content": "c2VjcmV0" });
    [
        json!({ "type": "text", "text": "I will search." }),
        json!({ "type": "server_tool_use", "id": "s", "name": "web_search", "input": { "query": "Peru" } }),
        json!({ "type": "web_search_tool_result", "tool_use_id": "s", "content": [page] }),
    ]
}

/// Searches once for `Peru`, and answers `Lima`.
fn searches(seen: Seen) -> Response {
    if seen.path.contains("messages") {
        let citation = json!({ "type": "web_search_result_location", "url": URL, "title": "Lima", "cited_text": "Lima", "encrypted_index": "aQ==" });
        let answer = json!({ "type": "text", "text": "Lima", "citations": [citation] });
        anthropic(&[&claudes_search()[..], &[answer]].concat(), "end_turn")
    } else if seen.path.contains("responses") {
        let action = json!({ "type": "search", "query": "Peru", "sources": [{ "type": "url", "url": URL }] });
        let search = json!({ "type": "web_search_call", "id": "s", "status": "completed", "action": action });
        responses(&[search, output("Lima")], None)
    } else if seen.path.contains("Generate") {
        gemini_candidate(json!({
            "content": { "parts": [{ "text": "Lima" }] }, "finishReason": "STOP",
            "groundingMetadata": { "webSearchQueries": ["Peru"], "groundingChunks": [{ "web": { "uri": URL } }] },
        }))
    } else {
        let mut usage = usage(1, 1);
        usage["server_tool_use_details"] = json!({ "web_search_requests": 1 });
        let cited = json!([{ "type": "url_citation", "url_citation": { "url": URL } }]);
        chat(json!({ "content": "Lima", "annotations": cited }), "stop", usage)
    }
}

#[tokio::test]
async fn a_search_is_asked_for_priced_and_transcribed() {
    let mock = Mock::new(searches).await;
    for (model, tool) in [
        ("anthropic/m", "web_search_20250305"),
        ("responses/m", "web_search"),
        ("gemini/m", "googleSearch"),
        ("openrouter/a/m", "openrouter:web_search"),
    ] {
        let runner =
            builder(mock.models().price(model, Price::per_million(0.0, 0.0))).build().unwrap();
        let done = runner.run(one::with(searcher(model))).id("r").await.unwrap();
        assert!(done.value == "Lima" && done.cost.unwrap().dollars() > 0.001, "{done:?}");
        assert!(mock.seen().pop().unwrap().body["tools"].to_string().contains(tool));
        let transcript = transcript(&runner, "r").await;
        let [.., call, found] = &transcript[..] else { panic!("{transcript:?}") };
        assert!(call.contains("Peru") || model.starts_with("openrouter"), "{call}");
        assert_eq!(*found, format!("tool: {URL}"));
    }
}

#[tokio::test]
async fn a_search_goes_along_with_our_own_tools() {
    let mock = Mock::new(searches).await;
    for model in ["anthropic/m", "responses/m", "gemini/m", "openrouter/a/m"] {
        ask(mock.models(), Job::by(searcher(model).agent.tools(["read"]))).await.unwrap();
        assert_eq!(mock.seen().pop().unwrap().body["tools"].as_array().unwrap().len(), 2);
    }
}

#[tokio::test]
async fn a_paused_turn_goes_back_to_be_finished() {
    let mock = Mock::new(|seen| match seen.number {
        0 => anthropic(&claudes_search(), "pause_turn"),
        _ => anthropic_says("Lima", "end_turn"),
    })
    .await;
    assert_eq!(ask(mock.models(), searcher("anthropic/m")).await.unwrap().value, "Lima");
    let messages = mock.seen()[1].body["messages"].as_array().unwrap().clone();
    assert_eq!(messages[1..], [json!({ "role": "assistant", "content": claudes_search() })]);
}

#[tokio::test]
async fn a_cap_must_have_room_for_the_searches() {
    let mock = Mock::new(searches).await;
    let models = mock.models().price("anthropic/m", Price::per_million(0.0, 0.0));
    let run = builder(models).build().unwrap().run(one::with(searcher("anthropic/m")));
    let error = run.budget(Budget::new().usd(0.03)).await.unwrap_err();
    assert_eq!((error.kind(), mock.seen().len()), (ErrorKind::Budget, 0));
}

/// A search may fill a context of 100,000 tokens at $1 a million. With its fee, that is $0.135.
#[tokio::test]
async fn a_request_makes_only_the_searches_that_a_limit_has_room_for() {
    for model in ["anthropic/m", "responses/m", "openrouter/a/m"] {
        let mock = Mock::new(searches).await;
        let asked = async |agent: Agent, budget| {
            let models = mock.models().price(model, Price::per_million(1.0, 1.0));
            let runner = builder(models.context_window(model, 100_000)).build().unwrap();
            runner.run(one::with(Job::by(agent.max_tokens(100)))).budget(budget).await?;
            let body = mock.seen().pop().unwrap().body;
            let tool = &body["tools"][0];
            let limits =
                [&body["max_tool_calls"], &tool["max_uses"], &tool["parameters"]["max_uses"]];
            Ok::<_, RunError>(limits.into_iter().find_map(Value::as_u64).unwrap())
        };
        let (agent, none) = (searcher(model).agent, Budget::new());
        for (dollars, searches) in [(9.0, 5), (0.42, 3), (0.4, 2), (0.15, 1)] {
            assert_eq!(asked(agent.clone(), none.usd(dollars)).await.unwrap(), searches, "{model}");
            assert_eq!(asked(agent.clone().max_usd(dollars), none).await.unwrap(), searches);
        }
        assert_eq!(asked(agent.clone(), none.tokens(250_000)).await.unwrap(), 2);
        assert_eq!(
            asked(agent.clone(), none.tokens(100_000)).await.unwrap_err().kind(),
            ErrorKind::Budget
        );
        let error = asked(agent.max_usd(0.13), none).await.unwrap_err();
        assert!(error.message().contains("a web search can fill the context"), "{error}");
        assert_eq!(mock.seen().len(), 9);
    }
}

#[tokio::test]
async fn searches_that_take_no_limit_are_refused_under_any() {
    let mock = Mock::new(searches).await;
    let (agent, none) = (searcher("gemini/gemini-3.5-flash").agent, Budget::new());
    for (agent, budget) in [
        (agent.clone(), none.usd(1.0)),
        (agent.clone(), none.tokens(50_000)),
        (agent.max_usd(1.0), none),
    ] {
        let run = builder(mock.models()).build().unwrap().run(one::with(Job::by(agent)));
        let error = run.budget(budget).await.unwrap_err();
        assert!(error.message().contains("takes no limit on its web searches; use a"), "{error}");
    }
    assert!(mock.seen().is_empty());
}

#[tokio::test]
async fn a_step_that_searches_reads() {
    let mut request = Request::new(searcher("openai/m").agent, "Go.");
    Models::new().prepare(&mut request).await.unwrap();
    assert_eq!(request.agent.permissions, Permissions::Read);
}

#[tokio::test]
async fn a_provider_without_a_search_says_so_before_any_call() {
    let mock = Mock::new(searches).await;
    for model in ["ollama/m", "openai/m"] {
        let error = ask(mock.models(), searcher(model)).await.unwrap_err();
        assert!(error.message().starts_with(&format!("{model} has no web search")), "{error}");
    }
    assert!(mock.seen().is_empty());
}
