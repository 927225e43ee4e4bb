//! Caps hold, across crashes too.

use crate::support::*;
use workflow_runtime::prelude::*;
use workflow_runtime::{Executor, Quote, Reply, Request, RunState, Spend, Usage, Usd};

/// Calls are quoted at $0.10 and cost $0.04.
pub fn priced() -> World {
    let world = World::default();
    world.state().quote = Quote { priced: true, max_tokens: None, max_usd: Some(Usd::new(0.10)) };
    world.state().bill = (Usage::new(30, 10), Some(Usd::new(0.04)));
    world
}

async fn spent(runner: &Runner) -> Spend {
    runner.status("r").await.unwrap().summary.spent
}

#[tokio::test(start_paused = true)]
async fn a_cap_of_five_starts_five_and_a_higher_one_resumes() {
    let world = World::default();
    let runner = world.builder().concurrency(50).build().unwrap();
    let run = || runner.run(at_once::with(numbers(50))).id("r");
    assert_eq!(run().budget(Budget::new().agents(5)).await.unwrap_err().kind(), ErrorKind::Budget);
    let info = runner.status("r").await.unwrap();
    assert_eq!((info.state, info.summary.succeeded, world.calls().len()), (RunState::Failed, 5, 5));

    assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Budget, "the cap is stored");
    assert_eq!(run().budget(Budget::new().agents(50)).await.unwrap().len(), 50);
    assert_eq!((world.calls().len(), spent(&runner).await.agents), (45, 50));
}

#[workflow]
async fn runaway(ctx: &mut Ctx) -> Result<()> {
    loop {
        let _ = ctx.agent(&pure(), "again").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_loop_that_ignores_errors_ends_at_the_default_cap() {
    let world = World::default();
    world.fail(&["again"]);
    assert_eq!(world.runner().run(runaway::with()).await.unwrap_err().kind(), ErrorKind::Budget);
    assert_eq!(world.calls().len(), 1000);
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_free_failures_ends_under_a_dollar_cap_too() {
    let world = priced();
    world.state().bill = (Usage::new(30, 0), Some(Usd::default()));
    world.fail(&["again"]);
    let run = || world.runner().run(runaway::with()).id("r");
    for (budget, calls) in
        [(Budget::new().usd(5.0), 1000), (Budget::new(), 0), (Budget::new().agents(1200), 200)]
    {
        assert_eq!(run().budget(budget).await.unwrap_err().kind(), ErrorKind::Budget);
        assert_eq!(world.calls().len(), calls);
    }

    // Calls that cost something are the dollar cap's to end.
    world.state().bill = (Usage::default(), Some(Usd::new(0.001)));
    world.runner().run(runaway::with()).budget(Budget::new().usd(1.6)).await.unwrap_err();
    assert_eq!(world.calls().len(), 1501);
}

#[tokio::test(start_paused = true)]
async fn reservations_keep_a_dollar_cap_and_wait_for_each_other() {
    let world = priced();
    let runner = world.runner();
    let run = || runner.run(at_once::with(numbers(50))).id("r");
    let error = run().budget(Budget::new().usd(0.50)).await.unwrap_err();
    assert!(
        error
            .message()
            .contains("$0.50 is used up ($0.44 spent, and the next call could take $0.10)")
    );
    assert_eq!(spent(&runner).await.usd, Usd::new(0.44));
    assert_eq!(world.state().peak, 5);

    // Raising another cap leaves this one in force.
    run().budget(Budget::new().agents(99)).await.unwrap_err();
    assert_eq!(world.calls().len(), 11);
}

#[tokio::test(start_paused = true)]
async fn calls_lost_in_crashes_count_at_their_reservation() {
    let world = priced();
    let run =
        || world.runner().run(in_turn::with(list("a b"))).id("r").budget(Budget::new().usd(0.30));
    world.crash(&["b"], run()).await;
    world.crash(&["b"], run()).await;
    assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Budget);
    assert_eq!(world.calls(), ["a", "b", "b"]);
    assert_eq!(spent(&world.runner()).await, Spend { agents: 3, tokens: 40, usd: Usd::new(0.24) });
    let written_off = world.runner().status("r").await.unwrap().summary.written_off;
    assert_eq!(written_off, Spend { usd: Usd::new(0.20), ..Spend::default() });
}

#[tokio::test(start_paused = true)]
async fn every_token_class_counts_and_so_do_failures() {
    let world = World::default();
    let usage = Usage { input: 100, cache_read: 5000, cache_write: 800, output: 1, reasoning: 99 };
    world.state().bill = (usage, None);
    world.fail(&["again"]);
    let runner = world.runner();
    runner.run(runaway::with()).id("r").budget(Budget::new().tokens(12_000)).await.unwrap_err();
    assert_eq!((world.calls().len(), spent(&runner).await.tokens), (2, 12_000));
}

#[tokio::test(start_paused = true)]
async fn a_dollar_cap_on_an_unpriced_model_is_refused() {
    let world = World::default();
    let run = world.runner().run(at_once::with(numbers(3))).model("home/made");
    let error = run.budget(Budget::new().usd(5.0)).await.unwrap_err();
    assert!(error.message().contains("home/made has no price"), "{error}");
    assert_eq!(world.calls().len(), 0);
}

/// Gives its answers in turn, at a cent each.
struct Answers(&'static [&'static str]);

impl Executor for Answers {
    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        ctx.charge(Usage::new(1, 1), Some(Usd::new(0.01)));
        assert!(request.repairs.iter().all(|repair| repair.message.contains("at /0:")));
        Ok(Reply::new(self.0[request.repairs.len()]))
    }

    fn quote(&self, _: &Request) -> Quote {
        Quote { priced: true, max_tokens: Some(2), max_usd: Some(Usd::new(0.01)) }
    }
}

#[workflow]
async fn typed(ctx: &mut Ctx) -> Result<(Vec<u8>, u32, bool, Option<Usd>)> {
    let answer = ctx.agent(&pure(), "bytes").output::<Vec<u8>>().detailed().await?;
    Ok((answer.value, answer.attempts, answer.replayed, ctx.budget().usd))
}

#[tokio::test]
async fn repairs_are_bounded_and_charged() {
    let runner = |answers| {
        Runner::builder().store(Memory::new()).executor(Answers(answers)).build().unwrap()
    };
    let run =
        |runner: &Runner, cap| runner.run(typed::with()).id("r").budget(Budget::new().usd(cap));

    let mended = runner(&["[300]", "```json\n[3]\n```"]);
    for (run, replayed) in [(run(&mended, 1.0), false), (again(&mended, typed::workflow()), true)] {
        assert_eq!(run.await.unwrap(), (vec![3], 2, replayed, Some(Usd::new(0.98))));
        assert_eq!(mended.status("r").await.unwrap().summary.repaired, 1);
    }

    let hopeless = &["[300]", "[-1]", "[true]", "[4]"];
    let (bounded, capped) = (runner(hopeless), runner(hopeless));
    let error = run(&bounded, 1.0).await.unwrap_err();
    assert_eq!((error.kind(), error.text()), (ErrorKind::InvalidOutput, Some("[true]")));
    assert_eq!(spent(&bounded).await, Spend { agents: 1, tokens: 6, usd: Usd::new(0.03) });
    assert_eq!(run(&capped, 0.025).await.unwrap_err().kind(), ErrorKind::Budget);
    assert_eq!(spent(&capped).await.usd, Usd::new(0.02));
}
