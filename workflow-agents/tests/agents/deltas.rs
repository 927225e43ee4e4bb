//! An answer's text on its way to readers, and keys that an endpoint echoes.

use crate::{mock::*, support::*};
use axum::body::Body;
use futures_util::{StreamExt, stream};
use serde_json::json;
use std::{convert::Infallible, sync::Arc};
use tokio::sync::Semaphore;
use workflow_runtime::{Event, Runner};

/// The deltas of a run, with `|` for each reset.
async fn streamed(runner: &Runner, run: &str) -> String {
    let text = |(_, event)| match event {
        Event::Delta { text, .. } => text,
        Event::Reset { .. } => "|".into(),
        _ => String::new(),
    };
    runner.events(run, 0).map(|it| text(it.unwrap())).collect().await
}

/// Streams each request its pieces. It goes on after a piece that ends in `!` only once a reader
/// has had some text, and breaks off after one that ends in `!!`.
async fn paced(tries: Vec<Vec<String>>) -> (Mock, Runner) {
    let heard = Arc::new(Semaphore::new(0));
    let told = heard.clone();
    let mock = Mock::new(move |seen| {
        let (pieces, heard) = (tries[seen.number].clone(), heard.clone());
        let end = if pieces.concat().ends_with("!!") {
            String::new()
        } else {
            ending("stop", usage(1, 1))
        };
        let frames = pieces.iter().map(|piece| frame(&delta(json!({ "content": piece }))));
        let waits = [false].into_iter().chain(pieces.iter().map(|piece| piece.ends_with('!')));
        let frames = stream::iter(Vec::from_iter(frames.chain([end]).zip(waits)));
        odd(events(Body::from_stream(frames.then(move |(frame, waits)| {
            let heard = heard.clone();
            async move {
                if waits {
                    heard.acquire().await.unwrap().forget();
                }
                // So that the client reads each piece by itself.
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
                Ok::<_, Infallible>(frame)
            }
        }))))
    })
    .await;
    let runner = builder(mock.models()).on_event(move |_, _, event| {
        if matches!(event, Event::Delta { text, .. } if text.contains('!')) {
            told.add_permits(1);
        }
    });
    let runner = runner.build().unwrap();
    (mock, runner)
}

fn pieces(pieces: &[&str]) -> Vec<String> {
    pieces.iter().map(|&piece| piece.into()).collect()
}

#[tokio::test]
async fn text_reaches_a_reader_before_the_answer_ends_without_thoughts_or_keys() {
    let (start, end) = KEY.split_at(9);
    let said =
        pieces(&["<th", "ink>Secret.</th", "ink>\n", "Use ", start, end, "!", " Or s", "k-1. s"]);
    let (_mock, runner) = paced(vec![said]).await;
    let done = runner.run(one::with(Job::new("Go."))).id("r").await.unwrap();
    assert_eq!(done.value, "Use [key]! Or sk-1. s");
    assert_eq!(done.value, streamed(&runner, "r").await);
}

#[tokio::test]
async fn the_text_of_a_try_that_is_cut_off_is_voided() {
    let (_mock, runner) = paced(vec![pieces(&["Draft!!"]), pieces(&["Final!", " Done."])]).await;
    runner.run(one::with(Job::new("Go."))).id("r").await.unwrap();
    assert_eq!(streamed(&runner, "r").await, "Draft!!|Final! Done.");
}

#[tokio::test]
async fn a_model_whose_thoughts_have_no_opening_tag_is_found_out_once() {
    let tries =
        vec![pieces(&["Hm!", "</think>", "Yes."]), pieces(&["Hm.", "</think>No!", " Never."])];
    let (_mock, runner) = paced(tries).await;
    for (run, text) in [("first", "Hm!|Yes."), ("second", "No! Never.")] {
        runner.run(one::with(Job::new("Go."))).id(run).await.unwrap();
        assert_eq!(streamed(&runner, run).await, text);
    }
}

#[tokio::test]
async fn every_protocol_streams_its_answer_and_not_its_reasoning() {
    let mock = Mock::new(|seen| match &seen.path {
        path if path.contains("messages") => {
            let thought = json!({ "type": "thinking", "thinking": "Hm.", "signature": "s" });
            anthropic(&[thought, json!({ "type": "text", "text": "Lima" })], "end_turn")
        }
        path if path.contains("Generate") => {
            let parts = json!([{ "text": "Hm.", "thought": true }, { "text": "Lima" }]);
            gemini_candidate(json!({ "content": { "parts": parts }, "finishReason": "STOP" }))
        }
        path if path.contains("responses") => {
            let summary = json!([{ "type": "summary_text", "text": "Hm." }]);
            responses(
                &[json!({ "type": "reasoning", "id": "r", "summary": summary }), output("Lima")],
                None,
            )
        }
        path if path.contains("api/chat") => {
            ollama(json!({ "thinking": "Hm.", "content": "Lima" }), "stop")
        }
        _ => chat(json!({ "reasoning_content": "Hm.", "content": "Lima" }), "stop", usage(1, 1)),
    })
    .await;
    for model in MODELS {
        let runner = builder(mock.models()).build().unwrap();
        runner.run(one::with(Job::on(model))).id("r").await.unwrap();
        assert_eq!(streamed(&runner, "r").await, "Lima", "{model}");
    }
}

#[tokio::test]
async fn a_key_that_is_echoed_in_a_call_or_an_answer_is_neither_stored_nor_passed_on() {
    for model in MODELS.into_iter().chain(["openai/escaping"]) {
        let mock = Mock::new(move |seen| match seen.number {
            0 if model == "openai/escaping" => calls(&[(
                "write",
                format!(r#"{{"path":"out","content":"\u0073{}"}}"#, &KEY[1..]).into(),
            )]),
            0 => uses(&seen, "write", json!({ "path": "out", "content": KEY })),
            _ => answers(&seen, &format!("<think>{KEY}</think>It is {KEY}.")),
        })
        .await;
        let (folder, store) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let job = Job {
            cwd: Some(folder.path().into()),
            ..Job::by(agent().model(model).tools(["write"]))
        };
        let sqlite = workflow_runtime::Sqlite::open(store.path().join("runs.db")).unwrap();
        let runner = builder(mock.models()).store(sqlite).build().unwrap();
        assert_eq!(runner.run(one::with(job)).await.unwrap().value, "It is [key].");
        assert_eq!(std::fs::read_to_string(folder.path().join("out")).unwrap(), "[key]");
        let files = std::fs::read_dir(&store)
            .unwrap()
            .filter_map(|it| std::fs::read(it.unwrap().path()).ok());
        let stored = String::from_utf8_lossy(&Vec::from_iter(files).concat()).into_owned();
        assert!(stored.contains("[key]") && !stored.contains(&KEY[1..]), "{model}");
    }
}
