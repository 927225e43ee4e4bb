//! What a durable agent call costs over a bare HTTP request:
//!
//!     cargo run --release -p workflow-agents --example overhead
//!
//! Both make 10,000 streamed Chat Completions calls, 64 at a time, to a loopback server that
//! answers at once. The bare client builds the same request and reads the text and the usage.

use axum::serve::ListenerExt;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use std::time::Instant;
use workflow_agents::Models;
use workflow_runtime::{Store, prelude::*};

const CALLS: usize = 10_000;
const CONCURRENCY: usize = 64;
const ROUNDS: usize = 7;
const INSTRUCTIONS: &str = "Answer in one word.";

#[workflow]
async fn calls(ctx: &mut Ctx, count: usize) -> Result<usize> {
    let agent = Agent::new("bench").instructions(INSTRUCTIONS).model("openai/gpt-5");
    let answers = parallel!(ctx, 0..count, async |ctx, number| ctx.agent(&agent, number).await);
    Ok(answers.await?.all()?.iter().filter(|answer| *answer == "pong").count())
}

/// A run with no budget may start 1,000 agents. One with a budget also syncs before each call.
async fn durable(url: &str, store: impl Store, budgeted: bool) -> Result<usize> {
    let models = Models::new().base_url("openai", url);
    let runner =
        Runner::builder().store(store).executor(models).concurrency(CONCURRENCY).build()?;
    if budgeted {
        return Ok(runner
            .run(calls::with(CALLS))
            .budget(Budget::new().agents(CALLS as u64))
            .await?);
    }
    let mut answered = 0;
    for _ in 0..CALLS / 1_000 {
        answered += runner.run(calls::with(1_000)).await?;
    }
    Ok(answered)
}

async fn bare(url: &str) -> Result<usize> {
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let url: reqwest::Url = format!("{url}/chat/completions").parse()?;
    let call = async |number: usize| -> Result<usize> {
        let body = json!({
            "model": "gpt-5",
            "stream": true,
            "stream_options": { "include_usage": true },
            "max_completion_tokens": 16_000,
            "messages": [
                { "role": "system", "content": INSTRUCTIONS },
                { "role": "user", "content": number.to_string() },
            ],
        });
        let events =
            client.post(url.clone()).bearer_auth("none").json(&body).send().await?.text().await?;
        let (mut text, mut tokens) = (String::new(), None);
        for data in events
            .lines()
            .filter_map(|line| line.strip_prefix("data: "))
            .filter(|it| *it != "[DONE]")
        {
            let frame: Value = serde_json::from_str(data)?;
            text.extend(frame["choices"][0]["delta"]["content"].as_str());
            tokens = frame["usage"]["total_tokens"].as_u64();
        }
        Ok((text == "pong" && tokens.is_some()).into())
    };
    let answers = stream::iter(0..CALLS).map(call).buffer_unordered(CONCURRENCY);
    answers.try_fold(0, async |sum, right| Ok(sum + right)).await
}

/// Starts the server on a thread of its own, and gives its URL.
fn serve() -> Result<String> {
    let frames = [
        json!({ "model": "gpt-5", "choices": [{ "index": 0, "delta": { "role": "assistant", "content": "pong" } }] }),
        json!({ "model": "gpt-5", "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop" }] }),
        json!({ "model": "gpt-5", "choices": [], "usage": { "prompt_tokens": 20, "completion_tokens": 1, "total_tokens": 21 } }),
    ];
    let body = axum::body::Bytes::from(
        frames.map(|frame| format!("data: {frame}\n\n")).concat() + "data: [DONE]\n\n",
    );
    let app = axum::Router::new().fallback(async move |_: axum::body::Bytes| {
        ([("content-type", "text/event-stream")], body)
    });
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let url = format!("http://{}", listener.local_addr()?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || {
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener)?;
            axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), app).await
        })
    });
    Ok(url)
}

#[tokio::main]
async fn main() -> Result<()> {
    #[allow(deprecated, reason = "the bare client needs some provider, and never uses it")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let url = serve()?;
    let names = ["bare client", "in memory", "SQLite, ten runs", "SQLite, with a budget"];
    let mut seconds = names.map(|_| Vec::new());
    // Interleaved, so that a change in the machine's load falls on all alike.
    for _ in 0..ROUNDS {
        let folder = tempfile::tempdir()?;
        for (which, seconds) in seconds.iter_mut().enumerate() {
            let start = Instant::now();
            let answered = match which {
                0 => bare(&url).await?,
                1 => durable(&url, Memory::new(), true).await?,
                _ => {
                    durable(
                        &url,
                        Sqlite::open(folder.path().join(format!("{which}.db")))?,
                        which == 3,
                    )
                    .await?
                }
            };
            seconds.push(start.elapsed().as_secs_f64());
            assert_eq!(answered, CALLS);
        }
    }
    let medians =
        seconds.map(|mut seconds| *seconds.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
    for (name, median) in names.iter().zip(medians) {
        println!("{name:<26}{median:>7.3} s {:>6.2}x", median / medians[0]);
    }
    Ok(())
}
