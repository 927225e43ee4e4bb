//! Order, isolation and limits.

use crate::support::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use workflow_runtime::prelude::*;

#[workflow]
async fn tree(ctx: &mut Ctx, widths: Vec<usize>) -> Result<usize> {
    let Some((width, rest)) = widths.split_first() else {
        return ctx.agent(&pure(), "leaf").await.map(|_| 1);
    };
    let leaves = parallel!(ctx, 0..*width, async |ctx, _| tree(ctx, rest.to_vec()).await);
    Ok(leaves.await?.all()?.into_iter().sum())
}

#[tokio::test(start_paused = true)]
async fn nesting_finishes_under_the_tightest_limits() {
    let world = World::default();
    let runner = world.builder().concurrency(1).max_branches(1).build().unwrap();
    assert_eq!(runner.run(tree::with(vec![5, 3, 2])).await.unwrap(), 30);
    assert_eq!(world.state().peak, 1);
}

#[tokio::test(start_paused = true)]
async fn depth_and_branch_limits_change_timing_but_not_keys() {
    let mut all_keys = Vec::new();
    for (max_depth, max_branches, peak) in [(4, 99, 12), (1, 99, 3), (0, 99, 1), (4, 3, 3)] {
        let world = World::default();
        let runner =
            world.builder().max_depth(max_depth).max_branches(max_branches).build().unwrap();
        runner.run(tree::with(vec![3, 4])).id("r").await.unwrap();
        assert_eq!(world.state().peak, peak);
        all_keys
            .push(keys(&runner, "r").await.into_iter().collect::<std::collections::BTreeSet<_>>());
    }
    assert!(all_keys.iter().all(|keys| keys.len() == 12 && *keys == all_keys[0]));
}

#[tokio::test(start_paused = true)]
async fn nesting_has_a_limit_that_the_stack_can_take() {
    let runner = World::default().runner();
    assert_eq!(runner.run(tree::with(vec![1; 63])).await.unwrap(), 1);
    let error = runner.run(tree::with(vec![1; 10_000])).await.unwrap_err();
    assert!(error.message().contains("nested over 128 deep"), "{error}");
}

#[workflow]
async fn each(ctx: &mut Ctx, goals: Vec<String>) -> Result<Vec<Result<String, ErrorKind>>> {
    let outcomes = parallel!(ctx, &goals, async |ctx, goal| {
        assert_ne!(goal, "bug", "in the branch itself");
        ctx.agent(&pure(), goal).await
    });
    Ok(outcomes.await?.into_iter().map(|it| it.map_err(|error| error.kind())).collect())
}

#[tokio::test(start_paused = true)]
async fn any_width_finishes_in_order_and_panics_stay_in_their_branch() {
    let world = World::default();
    world.state().delays = Some(fastrand::Rng::with_seed(1));
    let runner = world.runner();
    let outcomes = runner.run(each::with(list(&"panic bug ".repeat(20)))).await.unwrap();
    assert_eq!(outcomes, vec![Err(ErrorKind::Panicked); 40]);

    world.state().peak = 0;
    for width in [0, 1, 30, 31, 1000] {
        let outcomes = runner.run(each::with(numbers(width))).await.unwrap();
        let goals = outcomes.iter().flatten().filter_map(|answer| answer.split('#').next());
        assert_eq!(goals.collect::<Vec<_>>(), numbers(width));
    }
    assert_eq!(world.state().peak, 16, "every permit has come back");
}

#[tokio::test(start_paused = true)]
async fn early_items_finish_before_late_ones_start() {
    let world = World::default();
    let runner = world.builder().concurrency(2).build().unwrap();
    let goals = (0..50).map(|n| format!("{n}a+{n}b+{n}c")).collect();
    runner.run(at_once::with(goals)).await.unwrap();
    let calls = world.calls();
    let position = |goal| calls.iter().position(|call| call == goal).unwrap();
    assert!(position("0c") < position("5a") && position("20c") < position("25a"), "{calls:?}");
}

#[tokio::test(start_paused = true)]
async fn a_wide_run_cannot_starve_a_small_one() {
    let world = World::default();
    let runner = world.builder().concurrency(2).build().unwrap();
    let wide = runner.start(at_once::with(numbers(500))).await.unwrap();
    tokio::time::sleep(ms(15)).await;
    runner.run(in_turn::with(list("a b c"))).await.unwrap();
    assert!(world.calls().len() < 30);
    assert_eq!(wide.await.unwrap().len(), 500);
    assert_eq!(world.state().peak, 2);
}

#[workflow]
async fn two_models(ctx: &mut Ctx) -> Result<()> {
    let models = ["slow", "slow", "slow", "slow", "fast", "fast"];
    let calls =
        parallel!(ctx, models, async |ctx, model| ctx.agent(&pure(), model).model(model).await);
    calls.await?.all().map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_model_with_a_limit_does_not_hold_up_the_others() {
    let world = World::default();
    let runner = world.builder().concurrency(3).model_concurrency("slow", 1).build().unwrap();
    runner.run(two_models::with()).await.unwrap();
    assert_eq!(world.calls(), list("slow fast fast slow slow slow"));
}

#[workflow]
async fn until_failure(ctx: &mut Ctx) -> Result<Vec<Option<ErrorKind>>> {
    let outcomes = parallel!(ctx, numbers(7), async |ctx, n| ctx.agent(&pure(), n).await);
    let outcomes = outcomes.concurrency(2).fail_fast().await?;
    let kinds: Vec<_> = outcomes.iter().map(|it| it.as_ref().err().map(Error::kind)).collect();
    ctx.approve(Risk::G3, &kinds).await?;
    Ok(kinds)
}

#[tokio::test(start_paused = true)]
async fn fail_fast_admits_no_more_and_replays_the_same_way() {
    let world = World::default();
    let runner = world.runner();
    world.fail(&["2"]);
    let run = runner.start(until_failure::with()).id("r").await.unwrap();
    run.settled().await.unwrap();
    runner.approve("r", "g1", "tester").await.unwrap();
    let skipped = Some(ErrorKind::Skipped);
    assert_eq!(
        run.await.unwrap(),
        [None, None, Some(ErrorKind::Failed), None, skipped, skipped, skipped]
    );
    assert_eq!(world.calls(), numbers(4));
}

#[workflow]
async fn impatient(ctx: &mut Ctx) -> Result<Vec<String>> {
    let (timed, dropped, fine) = parallel!(
        ctx,
        async |ctx| ctx.agent(&pure(), "never").timeout(ms(50)).await,
        async |ctx| Ok(tokio::time::timeout(ms(50), read(ctx, "never")).await.is_ok()),
        async |ctx| read(ctx, "fine").await,
    )
    .await?;
    Ok(vec![timed.unwrap_err().to_string(), dropped.unwrap_err().to_string(), fine?])
}

#[tokio::test(start_paused = true)]
async fn a_timeout_fails_its_step_alone_and_a_dropped_step_its_branch() {
    let world = World::default();
    world.hang(&["never"]);
    let said = world.runner().run(impatient::with()).await.unwrap();
    assert_eq!((&*said[0], &*said[2]), ("timed out after 50ms", "fine#3"));
    assert!(said[1].contains("`.timeout(duration)`"), "{said:?}");
}

#[workflow]
async fn sleepers(ctx: &mut Ctx) -> Result<(usize, usize)> {
    let (awake, peak, asleep) = (AtomicUsize::new(0), AtomicUsize::new(0), AtomicUsize::new(0));
    let outer = parallel!(ctx, 0..6, async |ctx, _| {
        let inner = parallel!(ctx, 0..2, async |ctx, _| {
            asleep.fetch_add(1, Relaxed);
            ctx.sleep(HOUR).await?;
            let together = asleep.load(Relaxed);
            peak.fetch_max(awake.fetch_add(1, Relaxed) + 1, Relaxed);
            read(ctx, "work").await?;
            awake.fetch_sub(1, Relaxed);
            Ok(together)
        });
        Ok(inner.concurrency(1).await?.all()?[0])
    });
    Ok((outer.concurrency(2).await?.all()?[0], peak.into_inner()))
}

#[tokio::test(start_paused = true)]
async fn a_sleeping_branch_gives_up_its_seat_and_queues_to_get_it_back() {
    assert_eq!(World::default().runner().run(sleepers::with()).await.unwrap(), (12, 2));
}

#[workflow]
async fn nap(ctx: &mut Ctx) -> Result<()> {
    ctx.sleep(ms(100)).await
}

#[tokio::test(start_paused = true)]
async fn a_sleep_keeps_its_deadline() {
    let runner = World::default().runner();
    tokio::time::timeout(ms(1), runner.run(nap::with()).id("r")).await.unwrap_err();
    std::thread::sleep(ms(100));
    tokio::time::timeout(ms(1), runner.run(nap::with()).id("r")).await.unwrap().unwrap();
}
