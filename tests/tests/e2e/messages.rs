//! `send` and `receive`.

use crate::support::*;
use serde_json::json;
use std::sync::{Arc, Mutex};
use workflow_runtime::prelude::*;
use workflow_runtime::testing::Kit;
use workflow_runtime::{Decision, QuestionKind, RunState};

#[step]
async fn reply(ctx: &StepCtx, to: &str) -> Result<String> {
    ctx.get::<World>()?.act(to).await
}

/// Replies to each message until the one that says "bye".
#[workflow]
async fn chat(ctx: &mut Ctx) -> Result<Vec<String>> {
    let mut heard = Vec::new();
    loop {
        match ctx.receive::<String>("says").timeout(HOUR).await {
            Ok(text) if text == "bye" => return Ok(heard),
            Ok(text) => heard.push(reply(ctx, &text).await.map(|_| text)?),
            Err(error) if error.kind() == ErrorKind::Timeout => heard.push("silence".into()),
            Err(error) => heard.push(format!("{:?} {:?}", error.kind(), error.text())),
        }
    }
}

fn runner(world: &World) -> Runner {
    world.paused(world.builder().register(chat::workflow()))
}

async fn waiting(world: &World) -> Runner {
    let runner = runner(world);
    assert_eq!(runner.run(chat::with()).id("r").await.unwrap_err().kind(), ErrorKind::Waiting);
    runner
}

async fn say(runner: &Runner, texts: &str) {
    for text in list(texts) {
        assert!(runner.send("r", "says", &text).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn messages_are_queued_in_order_and_each_is_received_once_across_crashes() {
    let world = World::default();
    let first = waiting(&world).await;
    let asked = first.question("r", None).await.unwrap();
    assert_eq!(asked.kind, QuestionKind::Message { name: "says".into() });
    first.send("r", "other", "x").await.unwrap();
    say(&first, "a a b").await;
    world.crash(&["b"], runner(&world).resume("r")).await;
    say(&first, "c bye unread").await;
    assert_eq!(runner(&world).resume("r").await.unwrap(), json!(["a", "a", "b", "c"]));
    // The reply that was cut off is a plain step.
    assert_eq!(world.calls(), list("a a b b c"));
    assert_eq!(first.question("r", None).await.unwrap_err().kind(), ErrorKind::NotFound);
}

#[tokio::test(start_paused = true)]
async fn a_repeat_is_acknowledged_and_only_a_run_that_has_returned_refuses() {
    let world = World::default();
    let runner = waiting(&world).await;
    let send = |text, id| runner.send("r", "says", text).id(id);
    assert_eq!([send("a", 1).await, send("b", 1).await], [Ok(true), Ok(false)]);
    runner.resume("r").await.unwrap_err();
    runner.stop("r").await.unwrap();
    assert_eq!([send("a", 1).await, send("bye", 2).await], [Ok(false), Ok(true)]);
    assert_eq!(runner.resume("r").await.unwrap(), json!(["a"]));
    assert_eq!(send("bye", 2).await, Ok(false));
    assert_eq!(send("late", 3).await.unwrap_err().kind(), ErrorKind::Conflict);

    for (sending, kind) in [
        (runner.send("nobody", "says", "a"), ErrorKind::NotFound),
        (runner.send("r", "", "a"), ErrorKind::Invalid),
        (runner.send("r", "says", "a").id(""), ErrorKind::Invalid),
    ] {
        assert_eq!(sending.await.unwrap_err().kind(), kind);
    }
}

#[tokio::test(start_paused = true)]
async fn one_that_was_stored_before_the_deadline_wins_and_a_later_one_stays_queued() {
    for (before, heard) in [(true, json!(["a"])), (false, json!(["silence", "a"]))] {
        let runner = waiting(&World::default()).await;
        tokio::time::sleep(HOUR / if before { 2 } else { 1 } + ms(1)).await;
        say(&runner, "a bye").await;
        tokio::time::sleep(HOUR * 5).await;
        assert_eq!(runner.resume("r").await.unwrap(), heard);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_wakes_a_run_in_the_background_and_reaches_a_busy_one() {
    let world = World::default();
    let runner = runner(&world);
    let run = runner.start(chat::with()).id("r").await.unwrap();
    for text in ["a", "b c", "bye"] {
        say(&runner, text).await;
        tokio::time::sleep(ms(5_000)).await;
    }
    assert_eq!(run.await.unwrap(), list("a b c"));
}

#[tokio::test(start_paused = true)]
async fn a_message_that_does_not_fit_is_an_error_for_good_and_a_person_can_stand_in() {
    let runner = waiting(&World::default()).await;
    runner.send("r", "says", &7).await.unwrap();
    for decision in [Decision::Answer(8.into()), Decision::Answer("a".into())] {
        runner.resume("r").await.unwrap_err();
        runner.decide(&runner.question("r", None).await.unwrap(), decision, "ann").await.unwrap();
    }
    say(&runner, "bye").await;
    let heard = json!(["Invalid Some(\"7\")", "a"]);
    assert_eq!(runner.resume("r").await.unwrap(), heard);
    assert_eq!(runner.fork("r").await.unwrap(), heard);
}

#[tokio::test(start_paused = true)]
async fn an_edit_keeps_the_received_messages_and_a_type_that_cannot_read_one_halts() {
    #[workflow(name = "chat")]
    async fn shifted(ctx: &mut Ctx) -> Result<[String; 2]> {
        ctx.now().await?;
        let first = ctx.receive::<String>("says").await?;
        reply(ctx, &first).await?;
        Ok([first, ctx.receive("says").await?])
    }
    #[workflow(name = "chat")]
    async fn retyped(ctx: &mut Ctx) -> Result<u8> {
        ctx.receive("says").await
    }
    let world = World::default();
    let runner = waiting(&world).await;
    say(&runner, "a").await;
    runner.resume("r").await.unwrap_err();
    say(&runner, "b").await;
    assert!(runner.resume("r").dry_run().await.is_ok());
    assert_eq!(again(&runner, retyped::workflow()).await.unwrap_err().kind(), ErrorKind::Halted);
    assert_eq!(again(&runner, shifted::workflow()).await.unwrap(), ["a", "b"]);
    assert_eq!(world.calls(), list("a"));
}

type Ledger = Arc<Mutex<Vec<u32>>>;

#[step(once = number)]
async fn book(ctx: &StepCtx, number: u32) -> Result<()> {
    ctx.get::<Ledger>()?.lock().unwrap().push(number);
    Ok(())
}

#[workflow]
async fn tills(ctx: &mut Ctx) -> Result<Vec<()>> {
    let tills = parallel!(ctx, 0..3, async |ctx, _| {
        for _ in 0..2 {
            let number = ctx.receive("sale").await?;
            book(ctx, number).await?;
        }
        Ok(())
    });
    tills.await?.all()
}

#[tokio::test(start_paused = true)]
async fn branches_share_a_queue_and_lose_no_message_wherever_the_run_is_killed() {
    let (kit, sent) = (Kit::new().provide(Ledger::default()), Ledger::default());
    let run = kit.run(tills::with()).await;
    let run = (1..6).fold(run.send("sale", 0), |run, number| run.send("sale", number)).await;
    assert_eq!(run.state(), RunState::Completed);

    let count = std::sync::atomic::AtomicU32::new(0);
    let sales = sent.clone();
    let sell = move |_: &_| {
        let number = count.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        sales.lock().unwrap().push(number);
        Decision::Answer(number.into())
    };
    let all_are_booked = move |booked: &Ledger, _: &_| {
        let mut booked = booked.lock().unwrap().clone();
        booked.sort();
        let sent = std::mem::take(&mut *sent.lock().unwrap());
        assert_eq!(booked, sent[..6]);
    };
    kit.check_replay(tills::with()).decide(sell).ledger(Ledger::default, all_are_booked).await;
}
