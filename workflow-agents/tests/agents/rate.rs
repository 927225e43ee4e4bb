//! Rate limits, quotas, broken streams and silence.

use crate::{mock::*, support::*};
use axum::body::Body;
use futures_util::{StreamExt, stream};
use serde_json::json;
use std::{
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};
use tokio::{sync::Semaphore, time::sleep};
use workflow_agents::Models;
use workflow_runtime::{ErrorKind, Event};

fn jobs(count: usize) -> Vec<Job> {
    (0..count).map(Job::new).collect()
}

#[tokio::test]
async fn forty_calls_get_through_a_server_that_takes_two_at_once() {
    let slots = Arc::new(Semaphore::new(2));
    let mock = Mock::slow(move |seen| {
        let slot = slots.clone().try_acquire_owned();
        async move {
            let Ok(_slot) = slot else {
                let mut busy = refuses(429, json!({ "message": "two at once" }));
                busy.headers_mut().insert("retry-after", 1.into());
                return busy;
            };
            sleep(Duration::from_millis(30)).await;
            says(seen.last())
        }
    })
    .await;
    let pauses = Arc::new(AtomicUsize::new(0));
    let count = pauses.clone();
    let runner = builder(mock.models())
        .on_event(move |_, _, event| {
            _ = count.fetch_add(matches!(event, Event::BackingOff { .. }).into(), SeqCst)
        })
        .build()
        .unwrap();
    let done = runner.run(many::with(jobs(40))).await.unwrap();
    for (number, done) in done.into_iter().enumerate() {
        assert_eq!(done.unwrap().value, number.to_string());
    }
    // Calls that each backed off alone would be turned away hundreds of times.
    assert!(mock.seen().len() < 80, "{} requests", mock.seen().len());
    assert!(pauses.load(SeqCst) > 0);
}

#[tokio::test]
async fn a_used_up_quota_stops_dispatch_and_the_run_resumes_later() {
    for at_once in [1, 16] {
        let paid = Arc::new(AtomicBool::new(false));
        let has_paid = paid.clone();
        let mock = Mock::new(move |seen| match seen.number < 4 || has_paid.load(SeqCst) {
            true => says("hi"),
            false => {
                refuses(429, json!({ "type": "insufficient_quota", "message": "Add credit." }))
            }
        })
        .await;
        let runner = builder(mock.models()).concurrency(at_once).build().unwrap();
        let error = runner.run(many::with(jobs(100))).id("all").await.unwrap_err();
        let refused = mock.seen().len() - 4;
        assert!(error.kind() == ErrorKind::Quota && refused <= at_once, "{refused} were refused");
        assert_eq!(
            error.message(),
            "openai/test: the quota is used up (HTTP 429: Add credit.); resume when there is more"
        );

        paid.store(true, SeqCst);
        let done = runner.run(many::with(jobs(100))).id("all").await.unwrap();
        assert!(done.iter().all(Result::is_ok));
        assert_eq!(mock.seen().len(), 100 + refused);
    }
}

#[tokio::test]
async fn passing_faults_are_retried_up_to_the_limit_and_final_ones_never() {
    let mock = Mock::new(|seen| wait(1, refuses(seen.last().parse().unwrap(), json!("no")))).await;
    for (status, requests, kind) in [
        (408, 4, ErrorKind::Failed),
        (500, 4, ErrorKind::Failed),
        (529, 4, ErrorKind::Failed),
        (429, 4, ErrorKind::Quota),
        (400, 1, ErrorKind::Failed),
        (404, 1, ErrorKind::Failed),
        (403, 1, ErrorKind::Quota),
    ] {
        let before = mock.seen().len();
        let error = ask(mock.models().retries(3), Job::new(status)).await.unwrap_err();
        assert_eq!((mock.seen().len() - before, error.kind()), (requests, kind), "{status}");
        assert!(error.message().contains(&format!("HTTP {status}: no")), "{error}");
    }
}

#[tokio::test]
async fn a_wait_of_hours_ends_the_run_instead() {
    let mock = Mock::new(|_| wait(7_200_000, refuses(429, json!("tomorrow")))).await;
    let error = ask(mock.models(), Job::new("Go.")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Quota);
    assert!(error.message().ends_with("resume in 7200 s"), "{error}");
}

#[tokio::test]
async fn a_broken_stream_is_retried_and_charged_and_never_taken_for_an_answer() {
    let mock = Mock::new(|seen| {
        let half = delta(json!({ "content": "half an answer" }));
        match seen.number {
            0 => stream(&[half]),
            1 => stream(&[half, json!({ "error": { "message": "lost", "code": 502 } })]),
            _ => says("whole"),
        }
    })
    .await;
    let done = ask(mock.models(), Job::new("Go.")).await.unwrap();
    assert_eq!(done.value, "whole");
    assert_eq!((done.usage.input, done.usage.output), (10 + 1 + 1, 5 + 4 + 4));
}

#[tokio::test]
async fn an_error_event_in_an_anthropic_stream_is_retried() {
    let mock = Mock::new(|seen| match seen.number {
        0 => stream(&[json!({ "type": "error", "error": { "type": "overloaded_error" } })]),
        _ => anthropic_says("hi", "end_turn"),
    })
    .await;
    let done = ask(mock.models(), Job::on("anthropic/m")).await.unwrap();
    assert_eq!((done.value, done.usage.input), (json!("hi"), 100));
}

#[tokio::test]
async fn a_silent_endpoint_times_out_alone_and_a_slow_one_lives() {
    let mock = Mock::slow(async |seen: Seen| {
        let drip = stream::iter(0..30).then(async |_| {
            sleep(Duration::from_millis(100)).await;
            frame(&delta(json!({ "content": "." })))
        });
        let body = match seen.last() {
            "silent" => pending().await,
            "stalls" => drip.take(1).chain(stream::pending()).boxed(),
            _ => drip.chain(stream::iter([ending("stop", usage(1, 30))])).boxed(),
        };
        events(Body::from_stream(body.map(Ok::<_, Infallible>)))
    })
    .await;
    let runner =
        builder(mock.models().idle_timeout(Duration::from_secs(2)).retries(0)).build().unwrap();
    let done =
        runner.run(many::with(["silent", "stalls", "slow"].map(Job::new).into())).await.unwrap();
    for hung in &done[..2] {
        assert_eq!(hung.as_ref().unwrap_err().kind(), ErrorKind::Timeout);
    }
    assert_eq!(done[2].as_ref().unwrap().value, ".".repeat(30));
}

#[tokio::test]
async fn a_server_that_is_not_there_ends_the_run() {
    // Bound but not listening, so the port stays ours and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap();
    let models =
        Models::new().base_url("lab", format!("http://user:hunter2@{address}/v1?token=hunter2"));
    let error = ask(models.retries(0), Job::on("lab/m")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(
        error.message().starts_with(&format!("lab/m: cannot reach http://{address}: ")),
        "{error}"
    );
    assert!(!error.message().contains("hunter2"));
}

#[tokio::test]
async fn a_limit_per_minute_holds_requests_back() {
    let mock = Mock::new(|_| says("hi")).await;
    let runner = builder(mock.models().requests_per_minute("openai/test", 600)).build().unwrap();
    let start = Instant::now();
    runner.run(many::with(jobs(5))).await.unwrap();
    assert!(start.elapsed() >= Duration::from_millis(400));
}

#[tokio::test]
async fn an_endless_answer_is_cut_off() {
    let mock = Mock::new(|_| {
        let chunk = frame(&delta(json!({ "content": "x".repeat(1 << 16) })));
        events(Body::from_stream(stream::repeat(Ok::<_, Infallible>(chunk))))
    })
    .await;
    let error = ask(mock.models(), Job::new("Go.")).await.unwrap_err();
    assert_eq!(error.message(), "openai/test: the answer is over 32 MiB");
}
