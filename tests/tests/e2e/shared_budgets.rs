//! A budget that runs share holds across runs, processes and crashes.

use crate::budget::priced;
use crate::support::*;
use futures_util::{StreamExt, future::join_all};
use std::collections::HashSet;
use workflow_runtime::prelude::*;
use workflow_runtime::{Period, RunState, Spend, Store, Usage, Usd};

fn dollars(usd: f64) -> Budget {
    Budget::new().usd(usd)
}

/// Six runs in three processes want 60 calls, of which $1 pays for 23: the next would reserve $0.10.
pub async fn check_cap<S: Store>(open: impl Fn() -> S) {
    let world = priced();
    let runners = [(); 3].map(|()| world.builder().store(open()).build().unwrap());
    runners[0].budget("acme").caps(dollars(1.0)).await.unwrap();
    let start = |run: usize| {
        runners[run % 3].run(at_once::with(numbers(10))).id(run.to_string()).charge_to("acme")
    };
    let results = join_all((0..6).map(|run| start(run).into_future())).await;
    let errors = Vec::from_iter(results.into_iter().filter_map(Result::err));
    assert!(
        errors.len() >= 4 && errors.iter().all(|it| it.kind() == ErrorKind::Waiting),
        "{errors:?}"
    );
    assert!(
        errors[0].message().starts_with(r#"the budget "acme" of $1.00 is used up ($0.92 spent"#)
    );
    let budget = runners[1].budget("acme").await.unwrap();
    assert_eq!((budget.spent.usd, budget.reserved), (Usd::new(0.92), Spend::default()));
    assert_eq!(world.calls().len(), 23);

    let watching = world.builder().store(open()).build().unwrap();
    let due = watching.watch_due().unwrap();
    runners[2].budget("acme").caps(dollars(10.0)).await.unwrap();
    let due: HashSet<_> = due.take(errors.len()).map(|run| run.id).collect().await;
    assert_eq!(due.len(), errors.len());
    assert_eq!(runners[0].due().await.unwrap().len(), errors.len());
    for result in join_all((0..6).map(|run| start(run).into_future())).await {
        assert_eq!(result.unwrap().len(), 10);
    }
    let spent = runners[0].budgets().await.unwrap()[0].spent;
    assert_eq!((spent.usd, spent.agents, world.calls().len()), (Usd::new(2.4), 60, 37));
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_in_several_processes_never_pass_the_cap_and_go_on_under_a_higher_one() {
    let (folder, memory) = (tempfile::tempdir().unwrap(), Memory::new());
    check_cap(|| Sqlite::open(folder.path().join("runs.db")).unwrap()).await;
    check_cap(|| memory.clone()).await;
}

#[tokio::test(start_paused = true)]
async fn a_run_in_the_background_waits_for_the_next_period_or_a_higher_cap() {
    let world = priced();
    let runner = world.paused(world.builder());
    let one_call = || Budget::new().agents(1);
    runner.budget("acme").caps(one_call()).per(Period::Day).await.unwrap();
    let run = runner.start(in_turn::with(list("a b c"))).charge_to("acme").await.unwrap();
    let (info, budget) = (run.settled().await.unwrap(), runner.budget("acme").await.unwrap());
    assert_eq!((info.state, info.charged_to.as_deref()), (RunState::Waiting, Some("acme")));
    assert_eq!((info.wakes, world.calls()), (budget.renews, list("a")));

    // Saying the same again wakes nobody.
    runner.budget("acme").caps(one_call()).await.unwrap();
    assert_eq!(run.status().await.unwrap(), info);
    tokio::time::sleep(HOUR * 24).await;
    assert_eq!(world.calls(), list("b"));
    runner.budget("acme").caps(Budget::new().agents(2)).await.unwrap();
    tokio::time::timeout(HOUR, run).await.unwrap().unwrap();
    assert_eq!(runner.budget("acme").await.unwrap().spent.agents, 2);
}

#[tokio::test(start_paused = true)]
async fn a_crash_leaves_no_reservation_behind_and_the_budget_agrees_with_its_runs() {
    let world = priced();
    world.runner().budget("acme").caps(dollars(0.30)).await.unwrap();
    let start = |id, goals| world.runner().run(in_turn::with(list(goals))).id(id).charge_to("acme");
    world.crash(&["b"], start("r", "a b")).await;
    let budget = world.runner().budget("acme").await.unwrap();
    assert_eq!((budget.spent.usd, budget.reserved), (Usd::new(0.14), Spend::default()));

    // The second call fits only if nothing is held for the dead run, and the third does not fit.
    assert_eq!(start("s", "c d e").await.unwrap_err().kind(), ErrorKind::Waiting);
    assert_eq!(world.calls(), list("a b c d"));
    world.runner().budget("acme").caps(dollars(1.0)).await.unwrap();
    let mut all = Spend::default();
    for (id, goals) in [("r", "a b"), ("s", "c d e")] {
        start(id, goals).await.unwrap();
        all = all + world.runner().status(id).await.unwrap().summary.spent;
    }
    assert_eq!(
        (world.runner().budget("acme").await.unwrap().spent, all.usd),
        (all, Usd::new(0.30))
    );
}

#[step]
async fn translate(ctx: &StepCtx) -> Result<()> {
    ctx.charge(Usage::default(), Some(Usd::new(0.4)));
    Ok(())
}

#[workflow]
async fn one_step(ctx: &mut Ctx) -> Result<()> {
    translate(ctx).await
}

#[tokio::test(start_paused = true)]
async fn a_step_that_charges_reserves_what_it_has_cost_in_other_runs() {
    let runner = World::default().runner();
    runner.budget("acme").caps(dollars(1.0)).await.unwrap();
    let mut ends = Vec::new();
    for _ in 0..4 {
        ends.push(runner.run(one_step::with()).charge_to("acme").await.is_ok());
    }
    assert_eq!(ends, [true, true, false, false]);
    assert_eq!(runner.budget("acme").await.unwrap().spent.usd, Usd::new(0.8));
}

#[tokio::test(start_paused = true)]
async fn a_runs_own_cap_still_ends_it_and_mistakes_are_refused() {
    let (world, call) = (priced(), || in_turn::with(list("a b")));
    let runner = world.runner();
    let unknown = runner.run(call()).charge_to("acme").await.unwrap_err();
    assert_eq!(unknown.message(), r#"there is no budget "acme"; give it a cap first"#);
    assert_eq!(
        runner.budget("acme").per(Period::Day).await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(runner.budget(" ").caps(dollars(1.0)).await.unwrap_err().kind(), ErrorKind::Invalid);

    runner.budget("acme").caps(dollars(1.0)).await.unwrap();
    let capped = runner.run(call()).charge_to("acme").budget(dollars(0.12)).await;
    assert_eq!(capped.unwrap_err().kind(), ErrorKind::Budget);
    world.state().quote.priced = false;
    let unpriced = runner.run(call()).charge_to("acme").await.unwrap_err();
    assert!(unpriced.message().contains("has no price"), "{unpriced}");
    assert_eq!(world.calls(), list("a"));
    assert!(runner.scope("agent:other".parse().unwrap()).budgets().await.unwrap().is_empty());
    assert_eq!(runner.list(Default::default()).await.unwrap().len(), 2);
}
