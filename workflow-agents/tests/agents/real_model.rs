//! Against real llama.cpp and Ollama, as `.ci/model-server` and `.ci/ollama` start them. The model
//! is tiny, so these tests check the protocols and hardly its answers.

use crate::support::*;
use serde_json::Value;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use workflow_agents::{Models, Protocol, ProviderSettings, tool};
use workflow_runtime::{Agent, ErrorKind, Result};

const OLLAMA: &str = "ollama/smollm2";
const MODELS: [&str; 4] = ["openai/smollm2", "anthropic/smollm2", "responses/smollm2", OLLAMA];

fn models() -> Models {
    let [url, ollama] = ["WORKFLOW_TEST_MODEL_URL", "WORKFLOW_TEST_OLLAMA_URL"]
        .map(|name| std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set")));
    let url = format!("{}/v1", url.trim_end_matches('/').trim_end_matches("/v1"));
    Models::new()
        .base_url("openai", &url)
        .base_url("anthropic", &url)
        .provider("responses", ProviderSettings::url(url).protocol(Protocol::Responses))
        .base_url("ollama", ollama)
}

fn job(agent: Agent, goal: &str) -> Job {
    Job { goal: goal.into(), ..Job::by(agent.temperature(0.0)) }
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn a_real_model_answers_and_reports_its_usage() {
    for model in MODELS {
        let agent =
            agent().model(model).instructions("Answer in one short sentence.").max_tokens(60);
        let done = ask(models(), job(agent, "What is the capital of France?")).await.unwrap();
        assert!(done.value.as_str().unwrap().contains("Paris"), "{model}: {done:?}");
        assert!(done.usage.input + done.usage.cache_read > 20 && done.usage.output > 0, "{done:?}");
    }
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn a_real_truncation_keeps_its_text() {
    for model in MODELS {
        let story = job(agent().model(model).max_tokens(4), "Tell a long story.");
        let error = ask(models(), story).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Truncated, "{model}: {error}");
        assert!(!error.text().unwrap().is_empty());
    }
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn a_real_server_enforces_rewritten_schemas() {
    #[derive(schemars::JsonSchema)]
    #[allow(dead_code)]
    enum Mood {
        /// Content.
        Happy,
        /// Not content.
        Sad,
    }
    #[derive(schemars::JsonSchema)]
    #[allow(dead_code)]
    struct Rating {
        /// The writer's mood.
        mood: Mood,
        #[schemars(range(min = 1, max = 5))]
        stars: u8,
    }
    // llama.cpp enforces a schema only in Chat Completions.
    for model in [MODELS[0], OLLAMA] {
        let review = job(agent().model(model).max_tokens(60), "Rate this review: I love it!");
        for job in [
            review.clone().output::<Rating>(),
            review.clone().output::<Mood>(),
            review.output::<bool>(),
        ] {
            assert_eq!(ask(models(), job).await.unwrap().attempts, 1);
        }
    }
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn a_real_context_overflow_fails_with_the_servers_words() {
    let error =
        ask(models(), job(agent().model(MODELS[0]), &"word ".repeat(20_000))).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Failed);
    assert!(error.message().contains("context size"), "{error}");
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn a_real_model_calls_a_tool() {
    static CALLS: AtomicUsize = AtomicUsize::new(0);

    /// Gets the current weather in a city.
    #[tool(read_only)]
    async fn get_weather(city: String) -> Result<&'static str> {
        CALLS.fetch_add(city.to_lowercase().contains("paris").into(), SeqCst);
        Ok("Sunny, 21 degrees.")
    }

    for model in MODELS {
        let agent = agent().model(model).tools(["get_weather"]).max_turns(2).max_tokens(60);
        let job = job(agent, "What is the weather in Paris? Call the get_weather function.");
        let outcome = ask(models().tool(get_weather::tool()), job).await;
        assert!(CALLS.swap(0, SeqCst) > 0, "{model}: {outcome:?}");
        // So small a model often calls the tool again instead of answering.
        assert!(
            outcome.as_ref().err().is_none_or(|error| error.kind() == ErrorKind::Truncated),
            "{outcome:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn real_ollama_loads_a_context_that_fits_and_never_cuts_a_prompt() {
    let words = |count| job(agent().model(OLLAMA).max_tokens(1), &"word ".repeat(count));
    assert_eq!(ask(models(), words(1)).await.unwrap_err().kind(), ErrorKind::Truncated);
    // Its own default is 4,096. Reading a longer prompt would take this test minutes.
    let url = std::env::var("WORKFLOW_TEST_OLLAMA_URL").unwrap();
    #[allow(deprecated, reason = "the client needs some provider, and never uses it")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    let loaded: Value = client.get(url + "/api/ps").send().await.unwrap().json().await.unwrap();
    assert_eq!(loaded["models"][0]["context_length"], 8_192);

    // That is all that the model has.
    let error = ask(models(), words(9_000)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Failed);
    assert!(error.message().contains("context length"), "{error}");
}

#[tokio::test]
#[ignore = "needs a model server"]
async fn real_ollama_refuses_an_effort_and_an_unknown_model_in_words_that_are_understood() {
    let eager = agent().model(OLLAMA).effort(workflow_runtime::Effort::High).max_tokens(60);
    let done = ask(models(), job(eager, "What is the capital of France?")).await.unwrap();
    assert!(done.value.as_str().unwrap().contains("Paris"), "{done:?}");
    let error = ask(models(), Job::on("ollama/unheard-of")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
}
