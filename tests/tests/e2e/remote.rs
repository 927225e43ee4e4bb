//! Agent calls on a worker, with a queue in memory for the dispatcher.

use futures_util::future::{BoxFuture, FutureExt, Shared};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{sleep, timeout};
use workflow_runtime::ext::{self, Dispatcher, Ticket};
use workflow_runtime::prelude::*;
use workflow_runtime::{Executor, Quote, Reply, Request, Usage};
use workflow_runtime::{RunFilter, RunState};

const QUOTE: Quote = Quote { priced: false, max_tokens: Some(100), max_usd: None };

/// Takes two turns of a minute, and 10 tokens for each.
#[derive(Clone, Default)]
struct Slow(Arc<AtomicU32>);

impl Executor for Slow {
    fn quote(&self, _: &Request) -> Quote {
        QUOTE
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        // It is not in the request's hash, but a worker needs it.
        assert_eq!(request.agent.fallback, ["spare"]);
        let call = self.0.fetch_add(1, SeqCst) + 1;
        sleep(Duration::from_secs(60)).await;
        ctx.charge(Usage::new(10, 0), None);
        ctx.transcribe("assistant", None, "One moment.");
        ctx.reserve_again(QUOTE, None).await?;
        sleep(Duration::from_secs(60)).await;
        ctx.charge(Usage::new(10, 0), None);
        Ok(Reply::new(format!("call {call}")))
    }
}

type Call = Shared<BoxFuture<'static, Result<()>>>;

#[derive(Clone)]
struct Queue {
    worker: Runner,
    calls: Arc<Mutex<HashMap<String, Call>>>,
    /// How long each of the next workers lives, last first.
    lives: Arc<Mutex<Vec<u64>>>,
    /// After how many seconds it takes a worker for dead, whatever the truth.
    patience: u64,
}

impl Dispatcher for Queue {
    fn takes(&self, _: &Request) -> bool {
        true
    }

    fn width(&self, _: &BTreeMap<String, String>) -> usize {
        8
    }

    fn send<'a>(&'a self, ticket: &'a Ticket) -> BoxFuture<'a, Result<()>> {
        let start = || {
            let (worker, ticket) = (self.worker.clone(), ticket.clone());
            let life = self.lives.lock().unwrap().pop().unwrap_or(9999);
            let call = tokio::spawn(async move {
                if life == 0 {
                    return Err(Error::new(ErrorKind::Timeout, "it never arrived"));
                }
                let serve = ext::serve(&worker, &ticket);
                Ok(timeout(Duration::from_secs(life), serve).await??)
            });
            let call = timeout(Duration::from_secs(self.patience), call);
            call.map(|it| it?.unwrap()).boxed().shared()
        };
        self.calls.lock().unwrap().entry(ticket.id().into()).or_insert_with(start).clone().boxed()
    }

    fn cancel<'a>(&'a self, _: &'a Ticket) -> BoxFuture<'a, Result<()>> {
        async { Ok(()) }.boxed()
    }
}

#[workflow]
async fn ask(ctx: &mut Ctx) -> Result<String> {
    ctx.agent(&Agent::new("agent").fallback("spare"), "Well?").await
}

struct World {
    queue: Queue,
    host: Runner,
    calls: Slow,
}

impl World {
    fn new(lives: &[u64]) -> Self {
        Self::with_patience(lives, 9999)
    }

    fn with_patience(lives: &[u64], patience: u64) -> Self {
        let (store, calls) = (Memory::new(), Slow::default());
        let runner = || {
            Runner::builder().store(store.clone()).executor(calls.clone()).register(ask::workflow())
        };
        let lives = Arc::new(Mutex::new(lives.iter().rev().copied().collect()));
        let queue =
            Queue { worker: runner().build().unwrap(), calls: Arc::default(), lives, patience };
        Self { host: runner().dispatcher(queue.clone()).build().unwrap(), queue, calls }
    }

    async fn enqueue(&self, budget: Budget) {
        let run = self.host.run(ask::with()).id("r").budget(budget).enqueue().await.unwrap();
        assert_eq!((run.state, self.calls.0.load(SeqCst)), (RunState::Pending, 0));
    }

    /// The answer, the agents and the tokens.
    async fn finish(&self) -> (String, u64, u64) {
        self.host.carry_on("r").await.unwrap();
        let answer = self.host.output("r").await.unwrap();
        // Replaying reads the spend from the record, and not from what the attempt had counted.
        let live = self.host.status("r").await.unwrap().summary.spent;
        self.host.resume("r").await.unwrap();
        assert_eq!(self.host.status("r").await.unwrap().summary.spent, live);
        (answer, live.agents, live.tokens)
    }
}

async fn crash_after(runner: &Runner, seconds: u64) {
    assert!(timeout(Duration::from_secs(seconds), runner.carry_on("r")).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_call_outlives_any_number_of_hosts_and_is_counted_once() {
    // The cap has no room for a second reservation.
    for budget in [Budget::new(), Budget::new().agents(1).tokens(110)] {
        for away in [0, 45, 500] {
            let world = World::new(&[]);
            world.enqueue(budget).await;
            for _ in 0..if away == 0 { 5 } else { 1 } {
                crash_after(&world.host, 20).await;
                sleep(Duration::from_secs(away)).await;
            }
            assert_eq!(world.finish().await, ("call 1".into(), 1, 20), "{budget:?} {away}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_call_costs_its_reservation_only_if_it_had_begun() {
    for crashes in [false, true] {
        let world = World::new(&[0, 30]);
        world.enqueue(Budget::new().tokens(999)).await;
        if crashes {
            crash_after(&world.host, 50).await;
        }
        assert_eq!(world.finish().await, ("call 2".into(), 1, 120), "{crashes}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_cut_off_at_home_stays_spent() {
    let world = World::new(&[]);
    world.enqueue(Budget::new().tokens(999)).await;
    crash_after(&world.queue.worker, 20).await;
    assert_eq!(world.finish().await, ("call 2".into(), 2, 120));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_keeps_losing_workers_fails_and_stays_failed() {
    let world = World::new(&[1; 5]);
    world.enqueue(Budget::new()).await;
    for _ in 0..2 {
        let error = world.host.carry_on("r").await.unwrap_err();
        assert!(error.message().contains("5 workers failed to answer"), "{error}");
    }
    assert_eq!(world.host.resume("r").await.unwrap(), "call 6");
}

#[tokio::test(start_paused = true)]
async fn a_workers_transcript_is_stored_with_the_step() {
    use futures_util::StreamExt;
    let world = World::new(&[]);
    world.host.run(ask::with()).id("r").await.unwrap();
    let events: Vec<_> = world.host.events("r", 0).map(Result::unwrap).collect().await;
    let finished =
        events.iter().find(|it| matches!(it.1, workflow_runtime::Event::StepFinished(_)));
    let exchange = world.host.transcript("r", finished.unwrap().0).await.unwrap().unwrap();
    assert_eq!(exchange["reply"]["transcript"][0]["text"], "One moment.");
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_is_wrongly_taken_for_dead_keeps_its_call() {
    for budget in [Budget::new(), Budget::new().agents(1).tokens(110)] {
        for crashes in [false, true] {
            let world = World::with_patience(&[], 15);
            world.enqueue(budget).await;
            if crashes {
                crash_after(&world.host, 40).await;
            }
            assert_eq!(world.finish().await, ("call 1".into(), 1, 20), "{budget:?} {crashes}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_dies_after_it_was_taken_for_dead_is_replaced() {
    let world = World::with_patience(&[40], 15);
    world.enqueue(Budget::new().tokens(999)).await;
    assert_eq!(world.finish().await, ("call 2".into(), 1, 120));
}

#[tokio::test(start_paused = true)]
async fn an_enqueued_run_is_pending_until_it_is_taken() {
    let world = World::new(&[]);
    let listed = async || {
        let count = async |state| world.host.list(RunFilter::new().state(state).limit(1)).await;
        [count(RunState::Pending).await, count(RunState::Interrupted).await]
            .map(|runs| Vec::from_iter(runs.unwrap().into_iter().map(|run| run.id)).concat())
    };
    world.enqueue(Budget::new()).await;
    assert_eq!(listed().await, ["r", ""]);
    crash_after(&world.host, 20).await;
    world.host.run(ask::with()).id("s").enqueue().await.unwrap();
    assert_eq!(listed().await, ["s", "r"]);
    assert_eq!(world.host.stop("s").await.unwrap().state, RunState::Stopped);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_the_queue_drops_is_sent_until_it_arrives() {
    let world = World::new(&[0; 12]);
    world.enqueue(Budget::new()).await;
    assert_eq!(world.finish().await, ("call 1".into(), 1, 20));
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_forgets_a_call_does_not_make_it_twice() {
    for away in [0, 500] {
        let world = World::new(&[]);
        world.enqueue(Budget::new()).await;
        crash_after(&world.host, 20).await;
        world.queue.calls.lock().unwrap().clear();
        sleep(Duration::from_secs(away)).await;
        assert_eq!(world.finish().await, ("call 1".into(), 1, 20), "{away}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_workers_agent_goes_on_from_its_last_turn_on_another() {
    use crate::inside::{Looper, task};
    use crate::support::{events, list};
    use workflow_runtime::Event;
    for (budget, host_dies) in
        [(Budget::new(), false), (Budget::new().tokens(999), false), (Budget::new(), true)]
    {
        let it = Looper::default();
        let (worker, lives) = (it.runner(), Arc::new(Mutex::new(vec![30])));
        let queue = Queue { worker, calls: Arc::default(), lives, patience: 9999 };
        let host = it.builder().dispatcher(queue).build().unwrap();
        host.run(task::with("r1 r2+r3 r4".into())).id("r").budget(budget).enqueue().await.unwrap();
        it.world.hang(&["r3"]);
        let mend = async {
            sleep(Duration::from_secs(10)).await;
            it.world.hang(&[]);
        };
        let host_it = async {
            if host_dies {
                crash_after(&host, 20).await;
            }
            host.carry_on("r").await.unwrap();
        };
        tokio::join!(host_it, mend);
        assert_eq!(it.world.calls(), list("turn1 r1 turn2 r2 r3 r3 turn3 r4 turn4"));
        assert_eq!(host.output::<String>("r").await.unwrap(), "Well, r1#2 r2#4 r3#6 r4#8");
        let events = events(&host, "r").await;
        let count = |is: fn(&Event) -> bool| events.iter().filter(|it| is(it)).count();
        assert_eq!(count(|it| matches!(it, Event::Turn { .. })), 3);
        assert_eq!(count(|it| matches!(it, Event::ToolFinished(_))), 4);
        let cost = |it: &Event| matches!(it, Event::StepFinished(it) if it.usage.total() == 40);
        assert_eq!(count(cost), 1);
        assert_eq!(host.status("r").await.unwrap().summary.spent.usd.dollars(), 4.0);
    }
}
