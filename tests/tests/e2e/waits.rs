//! Runs that wait: stored timers, attempts that are kept in memory, and a runner that hosts its store.

use crate::support::*;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};
use tokio::time::{sleep, timeout};
use workflow_runtime::prelude::*;
use workflow_runtime::{Event, Executor, Reply, Request, RunState, Store};

#[workflow]
async fn nap(ctx: &mut Ctx, millis: u64) -> Result<String> {
    perform(ctx, "w1").await?;
    ctx.sleep(ms(millis)).await?;
    perform(ctx, "w2").await
}

#[workflow]
async fn echo(ctx: &mut Ctx, times: usize) -> Result<Vec<String>> {
    let mut heard = Vec::new();
    while heard.len() < times {
        let text: String = ctx.receive("says").await?;
        heard.push(perform(ctx, &text).await.map(|_| text)?);
    }
    Ok(heard)
}

async fn until_state(runner: &Runner, id: &str, state: RunState) {
    let reached = async {
        while !runner.status(id).await.is_ok_and(|run| run.state == state) {
            sleep(ms(5)).await;
        }
    };
    timeout(Duration::from_secs(120), reached).await.unwrap_or_else(|_| panic!("{id} {state}"));
}

#[tokio::test(start_paused = true)]
async fn a_run_that_only_sleeps_waits_with_its_wake_time_and_needs_no_process() {
    let world = World::default();
    let runner = || world.paused(world.builder().register(nap::workflow()));
    let hours = |n| HOUR * n;
    assert!(timeout(HOUR, runner().run(nap::with(3 * 3_600_000)).id("r")).await.is_err());
    let run = runner().status("r").await.unwrap();
    let slept = run.wakes.unwrap().duration_since(SystemTime::UNIX_EPOCH + HOUR).unwrap();
    assert_eq!((run.state, slept), (RunState::Waiting, hours(3) + ms(10)));
    assert_eq!(runner().carry_on("r").await.unwrap_err().kind(), ErrorKind::Waiting);
    assert!(runner().due().await.unwrap().is_empty());

    sleep(hours(2) + ms(10)).await;
    assert_eq!(runner().due().await.unwrap().len(), 1);
    runner().carry_on("r").await.unwrap();
    assert_eq!(world.calls(), list("w1 w2"));
}

#[tokio::test(start_paused = true)]
async fn a_foreground_run_stays_for_its_sleep_whoever_wakes_it() {
    let world = World::default();
    let (own, other) = (world.runner(), world.builder().register(nap::workflow()).build().unwrap());
    assert_eq!(own.run(nap::with(3_600_000)).await.unwrap(), "w2#2");

    let recover = async {
        sleep(ms(1000)).await;
        other.recover().await.unwrap().pop().unwrap().await.unwrap()
    };
    let (own, other) = tokio::join!(own.run(nap::with(3_600_000)).into_future(), recover);
    assert_eq!((own.unwrap(), other), ("w2#4".into(), "w2#4".into()));
    assert_eq!(world.calls(), list("w1 w2 w1 w2"));
}

#[tokio::test]
async fn a_sleep_ends_when_the_machine_has_slept_through_it() {
    let (world, skipped) = (World::default(), Arc::new(AtomicU64::new(0)));
    let hours = skipped.clone();
    let clock = move || SystemTime::now() + HOUR * hours.load(SeqCst) as u32;
    let runner = world.builder().__simulate(clock, None).unwrap();
    let run = runner.start(nap::with(3_600_000)).id("r").await.unwrap();
    until_state(&runner, "r", RunState::Waiting).await;
    skipped.store(8, SeqCst);
    assert_eq!(timeout(Duration::from_secs(120), run).await.unwrap().unwrap(), "w2#2");
}

#[tokio::test(start_paused = true)]
async fn a_run_goes_on_without_a_replay_until_another_runner_has_had_it() {
    let (world, replayed) = (World::default(), Arc::new(AtomicU64::new(0)));
    let count = replayed.clone();
    let builder = world.builder().on_event(move |_, _, event| {
        count.fetch_add(u64::from(matches!(event, Event::StepReplayed(_))), SeqCst);
    });
    let runner = builder.build().unwrap();
    let run = runner.start(echo::with(5)).id("r").await.unwrap();
    let say = async |text| {
        assert_eq!(run.settled().await.unwrap().state, RunState::Waiting);
        runner.send("r", "says", text).await.unwrap();
        sleep(ms(100)).await;
    };
    for text in ["wa", "wb", "wc"] {
        say(text).await;
    }
    assert_eq!(replayed.load(SeqCst), 0);

    let other = world.runner();
    other.send("r", "says", "wd").await.unwrap();
    again(&other, echo::workflow()).await.unwrap_err();
    say("we").await;
    assert_eq!(run.await.unwrap(), list("wa wb wc wd we"));
    assert_eq!((world.calls(), replayed.load(SeqCst)), (list("wa wb wc wd we"), 4));
    assert_eq!(again(&other, echo::workflow()).await.unwrap().len(), 5);
    assert!(world.calls().is_empty());
}

/// Gives these errors, and then answers.
struct Rationed(Mutex<Vec<Error>>);

impl Executor for Rationed {
    async fn execute(&self, _: &Request, _: &StepCtx) -> Result<Reply> {
        self.0.lock().unwrap().pop().map_or(Ok(Reply::new("yes")), Err)
    }
}

#[tokio::test(start_paused = true)]
async fn a_used_up_quota_is_a_sleep_for_a_run_that_asks_and_a_rejected_key_never_is() {
    let quota = || Error::new(ErrorKind::Quota, "used up");
    for (errors, waits, minutes) in [
        (vec![quota().retry_after(HOUR), quota()], true, Ok(70)),
        (vec![quota()], false, Err(ErrorKind::Quota)),
        (vec![quota().permanent()], true, Err(ErrorKind::Quota)),
    ] {
        let world = World::default();
        let runner = world.paused(world.builder().executor(Rationed(errors.into())));
        let began = tokio::time::Instant::now();
        let result = runner.run(in_turn::with(list("a"))).wait_for_quota(waits).await;
        assert_eq!(result.map(|_| began.elapsed().as_secs() / 60).map_err(|it| it.kind()), minutes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_that_waits_for_its_quota_says_why_and_can_be_stopped() {
    let errors = vec![Error::new(ErrorKind::Quota, "used up")];
    let runner = World::default().builder().executor(Rationed(errors.into())).build().unwrap();
    let run = runner.start(in_turn::with(list("a"))).id("r").wait_for_quota(true).await.unwrap();
    until_state(&runner, "r", RunState::Waiting).await;
    let info = run.status().await.unwrap();
    assert_eq!((info.wakes.is_some(), info.summary.error.unwrap().message()), (true, "used up"));
    assert_eq!(run.stop().await.unwrap().state, RunState::Stopped);
}

#[tokio::test(start_paused = true)]
async fn timers_keep_their_time_while_a_branch_waits_for_a_quota_or_a_budget() {
    #[workflow]
    async fn impatient(ctx: &mut Ctx) -> Result<String> {
        race!(
            ctx,
            async |ctx| in_turn(ctx, list("a")).await.map(|_| "answered".to_owned()),
            async |ctx| {
                ctx.sleep(HOUR).await?;
                ctx.receive::<()>("never").timeout(HOUR).await.unwrap_err();
                Ok("gave up".to_owned())
            },
        )
        .await
    }
    let quota = Error::new(ErrorKind::Quota, "used up").retry_after(HOUR * 24);
    for cap in [0, 100] {
        let world = World::default();
        let runner =
            world.paused(world.builder().executor(Rationed(vec![quota.clone(); 9].into())));
        runner.budget("acme").caps(Budget::new().agents(cap)).await.unwrap();
        let began = tokio::time::Instant::now();
        let run =
            runner.start(impatient::with()).charge_to("acme").wait_for_quota(true).await.unwrap();
        assert_eq!(tokio::time::timeout(HOUR * 99, run).await.unwrap().unwrap(), "gave up");
        assert_eq!(began.elapsed().as_secs() / 60, 120);
    }
}

/// A host takes up what other processes leave: before it began, and after.
pub async fn check_host<S: Store>(open: impl Fn() -> S) {
    let world = World::default();
    let runner = || world.builder().store(open());
    let start = async |id: &str| {
        let waiting = runner().build().unwrap().run(echo::with(2)).id(id).await;
        assert_eq!(waiting.unwrap_err().kind(), ErrorKind::Waiting);
    };
    let client = runner().build().unwrap();
    start("early").await;
    client.send("early", "says", "wa").await.unwrap();

    let host = runner().register(echo::workflow()).register(nap::workflow()).build().unwrap();
    host.recover().host().await.unwrap();
    start("late").await;
    for (id, text) in [("early", "wb"), ("late", "wc"), ("late", "wd")] {
        client.send(id, "says", text).await.unwrap();
    }
    until_state(&client, "early", RunState::Completed).await;
    until_state(&client, "late", RunState::Completed).await;
    let mut calls = world.calls();
    calls.sort();
    assert_eq!(calls, list("wa wb wc wd"));

    // One process leaves its run asleep, and another dies in a step.
    let other = runner().build().unwrap();
    tokio::select! {
        _ = other.run(nap::with(1000)).id("asleep").into_future() => {}
        () = until_state(&client, "asleep", RunState::Waiting) => {}
    }
    until_state(&client, "asleep", RunState::Completed).await;
    assert_eq!(world.calls(), list("w1 w2"));
    world.hang(&["w2"]);
    let is_stuck = async {
        while !world.calls().contains(&"w2".into()) {
            sleep(ms(5)).await;
        }
        world.hang(&[]);
    };
    tokio::select! {
        _ = other.run(nap::with(0)).id("killed").into_future() => unreachable!(),
        () = is_stuck => {}
    }
    until_state(&client, "killed", RunState::Completed).await;
    assert_eq!(world.calls(), list("w2"));
    host.shutdown(HOUR).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_takes_up_runs_with_a_stores_news_and_without() {
    let (folder, memory) = (tempfile::tempdir().unwrap(), Memory::new());
    let path = folder.path().join("runs.db");
    tokio::join!(check_host(|| Sqlite::open(&path).unwrap()), check_host(|| memory.clone()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_host_wakes_the_runs_that_it_has_let_go_of() {
    let (folder, world) = (tempfile::tempdir().unwrap(), World::default());
    let store = Sqlite::open(folder.path().join("runs.db")).unwrap().relax_sync().unwrap();
    let builder = world.builder().store(store).concurrency(500);
    let host = builder.register(echo::workflow()).register(nap::workflow()).build().unwrap();
    host.recover().host().await.unwrap();
    let ids = numbers(300);
    for id in &ids {
        host.start(nap::with(1500)).id(format!("nap{id}")).await.unwrap();
        host.start(echo::with(1)).id(id).await.unwrap().settled().await.unwrap();
    }
    for id in &ids {
        host.send(id, "says", "wa").await.unwrap();
    }
    for id in &ids {
        until_state(&host, id, RunState::Completed).await;
        until_state(&host, &format!("nap{id}"), RunState::Completed).await;
    }
    assert_eq!(world.calls().len(), 900);
}
