//! Histories, compaction and the turn limit.

use crate::{mock::*, support::*};
use axum::response::Response;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use workflow_agents::{Models, tool};
use workflow_runtime::{Attachment, Message, Usage, prelude::*};

/// Gives a page.
#[tool(read_only)]
async fn page(ctx: &StepCtx, number: usize, bytes: usize) -> Result<String> {
    ctx.get::<Arc<AtomicUsize>>()?.fetch_add(1, SeqCst);
    Ok(format!("fact-{number}. {}", "x".repeat(bytes)))
}

/// A runner, and the count of the pages that it has read.
fn reader(models: Models) -> (Runner, Arc<AtomicUsize>) {
    let pages = Arc::new(AtomicUsize::new(0));
    (builder(models.tool(page::tool())).provide(pages.clone()).build().unwrap(), pages)
}

/// Sends each goal as the next message, after a history.
#[workflow]
async fn talk(ctx: &mut Ctx, history: Vec<Message>, jobs: Vec<Job>) -> Result<(String, Usage)> {
    let mut latest = ctx.agent(&jobs[0].agent, &jobs[0].goal).history(history).detailed().await?;
    for job in &jobs[1..] {
        latest = ctx.agent(&job.agent, &job.goal).continuing(&latest).detailed().await?;
    }
    Ok((latest.value, latest.usage))
}

fn job(agent: &Agent, goal: &str) -> Job {
    Job { agent: agent.clone(), ..Job::new(goal) }
}

fn has_in_order(body: &Value, parts: &[&str]) -> bool {
    let text = body.to_string();
    parts.iter().try_fold(&*text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[tokio::test]
async fn every_protocol_takes_a_history_and_continues_a_conversation_with_its_calls() {
    for model in MODELS {
        let mock = Mock::new(|seen| match seen.number {
            0 => uses(&seen, "page", json!({ "number": 1, "bytes": 0 })),
            number => answers(&seen, &format!("Answer {number}")),
        })
        .await;
        let mut photo = Message::user("I am Ann.");
        photo.attachments.push(Attachment::new("ann", "image/png", [0, 255, 0]));
        let history = vec![Message::assistant("Welcome."), photo, Message::assistant("")];
        let (plain, other) = (agent().model(model), agent().model("openai/other").tools(["page"]));
        let tooled = plain.clone().tools(["page"]);
        let jobs =
            [(&tooled, "First."), (&tooled, "Second."), (&plain, "Third."), (&other, "Fourth.")];
        let (runner, pages) = reader(mock.models());
        let talked = runner.run(talk::with(history, jobs.map(|(by, goal)| job(by, goal)).into()));
        assert_eq!((talked.await.unwrap().0, pages.load(SeqCst)), ("Answer 4".into(), 1));

        let seen = mock.seen();
        let said =
            ["Welcome.", "I am Ann.", "(nothing)", "First.", "fact-1", "Answer 1", "Second."];
        for (seen, is_in_words) in seen[2..].iter().zip([false, true, true]) {
            assert!(has_in_order(&seen.body, &said), "{model}: {}", seen.body);
            assert!(has_in_order(&seen.body, &["AP8A"]), "{model}");
            assert_eq!(
                has_in_order(&seen.body, &["You called the tool page"]),
                is_in_words,
                "{model}"
            );
        }
        assert!(has_in_order(&seen[4].body, &["Answer 2", "Third.", "Answer 3", "Fourth."]));
    }
}

fn is_for_summary(seen: &Seen) -> bool {
    has_in_order(&seen.body, &["<conversation>"])
}

/// The numbers of the facts that a request tells of.
fn facts(seen: &Seen) -> BTreeSet<usize> {
    let text = seen.body.to_string();
    text.split("fact-").skip(1).filter_map(|rest| rest.split_once('.')?.0.parse().ok()).collect()
}

/// A model with a context of `window` tokens, at four bytes each. It reads pages of this many
/// `bytes` until it knows `wanted` facts, and then says how many it knows. Its summaries keep all.
fn scholar(window: usize, wanted: usize, bytes: usize) -> impl Fn(Seen) -> Response {
    move |seen| {
        let tokens = seen.body.to_string().len() / 4;
        if tokens > window {
            return refuses(
                400,
                json!({ "code": "context_length_exceeded", "message": "Too long." }),
            );
        }
        let messages = seen.body["messages"].as_array().unwrap();
        let made = messages.iter().filter_map(|it| it["tool_calls"].as_array()).flatten();
        assert_eq!(made.count(), seen.results().len(), "a call is parted from its result");
        let (known, usage) = (facts(&seen), usage(tokens as u64, 5));
        let text = match known.len() {
            _ if is_for_summary(&seen) => {
                known.iter().fold("Notes: ".into(), |notes, it| format!("{notes}fact-{it}. "))
            }
            number if number < wanted && seen.body.get("tools").is_some() => {
                let call = ("page", json!({ "number": number, "bytes": bytes }));
                return chat(tool_calls(&[call]), "tool_calls", usage);
            }
            number => number.to_string(),
        };
        chat(json!({ "content": text }), "stop", usage)
    }
}

fn tokens(seen: &Seen) -> usize {
    seen.body.to_string().len() / 4
}

#[tokio::test]
async fn a_task_of_35_turns_that_outgrows_the_context_is_compacted_and_concluded() {
    const WINDOW: usize = 128_000;
    for is_known in [true, false] {
        let mock = Mock::new(scholar(WINDOW, 35, 24_000)).await;
        let models =
            mock.models().context_window("openai/test", WINDOW as u32 * u32::from(is_known));
        let (runner, pages) = reader(models);
        let done = runner.run(one::with(Job::by(agent().tools(["page"])))).id("r").await.unwrap();
        assert_eq!((done.value, pages.load(SeqCst)), (json!("30"), 30));

        let seen = mock.seen();
        let (refused, answered): (Vec<_>, Vec<_>) = seen.iter().partition(|it| tokens(it) > WINDOW);
        let summaries = answered.iter().filter(|it| is_for_summary(it)).count();
        assert_eq!((refused.len(), answered.len()), (usize::from(!is_known), 31 + summaries));
        assert!((1..=2).contains(&summaries), "{summaries}");
        assert_eq!(done.usage.input, answered.iter().map(|it| tokens(it) as u64).sum::<u64>());
        let last = seen.last().unwrap();
        assert!(last.body.get("tools").is_none() && last.last().ends_with("say what is left."));
        assert!(transcript(&runner, "r").await.iter().any(|it| it.starts_with("summary: Notes")));
    }
}

#[tokio::test]
async fn a_summary_is_paid_for_once_and_carries_over_to_later_steps() {
    let (answer, has_failed) = (scholar(4_000, 8, 2_000), AtomicBool::new(false));
    let mock = Mock::new(move |seen| {
        let is_compacted = !is_for_summary(&seen) && has_in_order(&seen.body, &["Notes: "]);
        if is_compacted && !has_failed.swap(true, SeqCst) {
            return refuses(400, json!("no"));
        }
        answer(seen)
    })
    .await;
    let (runner, pages) = reader(mock.models().context_window("openai/test", 4_000));
    let jobs = ["First.", "Second.", "Third."].map(|goal| job(&agent().tools(["page"]), goal));
    runner.run(talk::with(Vec::new(), jobs.into())).id("r").await.unwrap_err();
    let failed = mock.seen().len() - 1;
    assert_eq!(runner.resume("r").workflow(talk::workflow()).await.unwrap().0, "8");

    let seen = mock.seen();
    assert_eq!(seen[failed].body, seen[failed + 1].body);
    assert_eq!((seen.iter().filter(|it| is_for_summary(it)).count(), pages.load(SeqCst)), (1, 8));
    let [before, after] =
        [3, 1].map(|back| seen[seen.len() - back].body["messages"].as_array().unwrap());
    assert!(after.starts_with(before) && after.len() == before.len() + 4);
}

#[tokio::test]
async fn a_history_that_is_larger_than_the_context_is_read_in_parts() {
    let padded = |number| format!("fact-{number}. {}", "é".repeat(600));
    let mut history: Vec<_> =
        (0..40)
            .map(|it| {
                if it % 2 == 0 { Message::user(padded(it)) } else { Message::assistant(padded(it)) }
            })
            .collect();
    history[20].content = (40..80).chain([20]).map(padded).collect();
    for is_known in [true, false] {
        let mock = Mock::new(scholar(4_000, 0, 0)).await;
        let models = mock.models().context_window("openai/test", 4_000 * u32::from(is_known));
        let jobs = vec![Job::new("How many?"), Job::new("Sure?")];
        let (runner, _) = reader(models);
        let (answer, _) = runner.run(talk::with(history.clone(), jobs)).await.unwrap();
        let seen = mock.seen();
        assert_eq!(answer, "80");
        assert!(!is_known || seen.iter().all(|it| tokens(it) <= 4_000));
        assert!(seen.len() < 30 && !is_for_summary(&seen[seen.len() - 2]), "{}", seen.len());
    }
}

#[tokio::test]
async fn a_result_that_is_larger_than_the_context_is_summarised_too() {
    let mock = Mock::new(scholar(4_000, 2, 40_000)).await;
    let (runner, pages) = reader(mock.models());
    let done = runner.run(one::with(Job::by(agent().tools(["page"])))).await.unwrap();
    assert_eq!((done.value, pages.load(SeqCst)), (json!("2"), 2));
}

#[tokio::test]
async fn a_goal_that_is_too_long_by_itself_fails_in_the_providers_words() {
    let mock = Mock::new(scholar(4_000, 0, 0)).await;
    for history in [Vec::new(), vec![Message::user("Hi."), Message::assistant("Hello.")]] {
        let (runner, _) = reader(mock.models());
        let talked = runner.run(talk::with(history, vec![Job::new("x".repeat(90_000))]));
        assert_eq!(talked.await.unwrap_err().message(), "openai/test: HTTP 400: Too long.");
    }
}

#[tokio::test]
async fn a_summary_that_is_cut_off_or_blank_does_not_stand_for_the_conversation() {
    for (text, finish, kind) in
        [("So far", "length", ErrorKind::Truncated), (" ", "stop", ErrorKind::Failed)]
    {
        let mock = Mock::new(move |_| chat(json!({ "content": text }), finish, usage(1, 1))).await;
        let (runner, _) = reader(mock.models().context_window("openai/test", 1_000));
        let history = vec![Message::user("x".repeat(3_600))];
        let error = runner.run(talk::with(history, vec![Job::new("Go.")])).await.unwrap_err();
        assert_eq!((error.kind(), mock.seen().len()), (kind, 1));
        assert!(error.message().starts_with("the conversation is too long for"), "{error}");
    }
}

#[tokio::test]
async fn a_repair_after_a_compaction_starts_from_the_summary() {
    let mock = Mock::new(scholar(4_000, 8, 2_000)).await;
    let (runner, _) = reader(mock.models().context_window("openai/test", 4_000));
    let job = Job::by(agent().tools(["page"]).max_repairs(1)).output::<bool>();
    assert_eq!(runner.run(one::with(job)).await.unwrap_err().kind(), ErrorKind::InvalidOutput);
    let seen = mock.seen();
    assert!(has_in_order(
        &seen.last().unwrap().body,
        &["Go.", "Notes: ", "fact-7", "does not fit"]
    ));
    assert_eq!(seen.iter().filter(|it| is_for_summary(it)).count(), 1);
}

#[tokio::test]
async fn every_protocol_is_asked_for_a_summary_and_to_conclude() {
    for model in MODELS {
        let mock = Mock::new(|seen| match seen.body.to_string().matches("fact-").count() {
            _ if is_for_summary(&seen) => answers(&seen, "Notes."),
            _ if seen.body.get("tools").is_none() => answers(&seen, "true"),
            2.. => refuses(400, json!("prompt is too long: the context length is exceeded")),
            _ => uses(&seen, "page", json!({ "number": 0, "bytes": 4_000 })),
        })
        .await;
        let (runner, pages) = reader(mock.models());
        let job = Job::by(agent().model(model).tools(["page"]).max_turns(3)).output::<bool>();
        assert_eq!(runner.run(one::with(job)).await.unwrap().value, true, "{model}");
        assert_eq!(pages.load(SeqCst), 3);
        let last = mock.seen().pop().unwrap().body;
        assert!(has_in_order(&last, &["Go.", "Notes.", "fact-0", "limit of turns"]), "{last}");
    }
}
