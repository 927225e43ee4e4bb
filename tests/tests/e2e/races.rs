//! `race!`.

use crate::support::*;
use std::sync::{Arc, Mutex};
use tokio::time::{sleep, timeout};
use workflow_runtime::prelude::*;
use workflow_runtime::testing::Kit;
use workflow_runtime::{Decision, QuestionKind, RunState};

/// Each item is a branch of steps joined by `+`, and `then` follows the race.
#[workflow]
async fn first(ctx: &mut Ctx, branches: Vec<String>, then: Vec<String>) -> Result<String> {
    let won = race!(ctx, &branches, async |ctx, goals| {
        in_turn(ctx, goals.split('+').map(Into::into).collect()).await.map(|_| goals.clone())
    });
    let won = won.await?;
    in_turn(ctx, then).await.map(|_| won)
}

#[workflow(name = "first")]
async fn shifted(ctx: &mut Ctx, branches: Vec<String>, then: Vec<String>) -> Result<String> {
    ctx.now().await?;
    let won = race!(ctx, branches.iter().rev(), async |ctx, goals| {
        in_turn(ctx, goals.split('+').map(Into::into).collect()).await.map(|_| goals.clone())
    });
    let won = won.await?;
    in_turn(ctx, then).await.map(|_| won)
}

#[tokio::test(start_paused = true)]
async fn the_first_success_wins_for_good_and_the_losers_stand_with_it() {
    let world = World::default();
    let runner = world.runner();
    world.fail(&["wx"]);
    world.hang(&["slow"]);
    let call = first::with(list("wx slow wa+wb+wc+wd r1+r2 g"), list("g wz"));
    assert_eq!(runner.run(call).id("r").await.unwrap_err().kind(), ErrorKind::Waiting);
    let calls = world.calls();
    assert!(calls.contains(&"wb".into()) && !calls.contains(&"wd".into()), "{calls:?}");
    let (run, asked) =
        (runner.status("r").await.unwrap(), runner.question("r", None).await.unwrap());
    assert_eq!((run.summary.failed, run.summary.handled), (0, 1));
    assert!(runner.failures("r").await.unwrap().is_empty());

    // Neither an edit that moves the race and its items nor a retry brings a loser back.
    world.fail(&[]);
    world.hang(&[]);
    runner.decide(&asked, Decision::Approve, "ann").await.unwrap();
    assert_eq!(again(&runner, shifted::workflow()).retry_failed().await.unwrap(), "r1+r2");
    assert_eq!(world.calls(), list("wz"));
    assert_eq!(again(&runner, shifted::workflow()).await.unwrap(), "r1+r2");
    assert!(world.calls().is_empty());
}

#[tokio::test(start_paused = true)]
async fn if_all_fail_it_gives_their_errors_and_a_resume_races_again() {
    let world = World::default();
    let runner = world.runner();
    world.fail(&["a", "b"]);
    let error = runner.run(first::with(list("a b"), vec![])).id("r").await.unwrap_err();
    assert_eq!(error.message(), "all 2 branches of the race failed: a broke; b broke");
    let keys =
        error.data::<Vec<Error>>().unwrap().into_iter().map(|it| it.key().unwrap().to_owned());
    assert_eq!(Vec::from_iter(keys), ["r0/0/c0/c0~a0", "r0/1/c0/c0~a0"]);
    world.fail(&["a"]);
    assert_eq!(again(&runner, first::workflow()).await.unwrap(), "b");
    world.fail(&[]);
    assert_eq!(again(&runner, first::workflow()).await.unwrap(), "b");
    assert_eq!(world.calls(), list("a b a b"));
    let none = runner.run(first::with(vec![], vec![])).await.unwrap_err();
    assert_eq!((none.kind(), none.message()), (ErrorKind::Invalid, "a race needs a branch"));
}

#[tokio::test(start_paused = true)]
async fn a_losers_effect_that_a_crash_has_left_in_doubt_is_settled_before_the_race_ends() {
    let world = World::default();
    world.crash(&["s"], world.runner().run(first::with(list("a s+wb"), list("wz"))).id("r")).await;
    let runner = world.runner();
    assert_eq!(again(&runner, first::workflow()).await.unwrap_err().kind(), ErrorKind::Waiting);
    let doubt = runner.question("r", None).await.unwrap();
    assert!(matches!(doubt.kind, QuestionKind::InDoubt { .. }));
    runner.decide(&doubt, Decision::Redo, "ann").await.unwrap();
    assert_eq!(again(&runner, first::workflow()).await.unwrap(), "a");
    assert_eq!(world.calls(), list("a s s wz"));
}

/// What comes first, each time: the end of an hour, or a message of either name.
#[workflow]
async fn listen(ctx: &mut Ctx, times: usize) -> Result<Vec<String>> {
    let mut heard = Vec::new();
    for _ in 0..times {
        let next = race!(
            ctx,
            async |ctx| ctx.sleep(HOUR).await.map(|()| "silence".into()),
            async |ctx| ctx.receive::<String>("a").await,
            async |ctx| ctx.receive("b").await,
        );
        heard.push(next.await?);
    }
    Ok(heard)
}

#[tokio::test(start_paused = true)]
async fn what_happened_first_wins_however_late_the_run_goes_on_and_no_loser_takes_a_message() {
    for (minutes, heard) in [(30, "b1 a1 b2 silence"), (90, "silence b1 a1 b2")] {
        let world = World::default();
        let runner = world.paused(world.builder());
        assert!(timeout(ms(1000), runner.run(listen::with(4)).id("r")).await.is_err());
        sleep(HOUR / 60 * minutes).await;
        for text in ["b1", "a1", "b2"] {
            runner.send("r", &text[..1], text).await.unwrap();
            sleep(ms(1)).await;
        }
        sleep(HOUR * 5).await;
        assert_eq!(again(&runner, listen::workflow()).await.unwrap(), list(heard));
        assert_eq!(again(&runner, listen::workflow()).await.unwrap(), list(heard));
        assert!(runner.questions("r").await.unwrap().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_race_in_the_background_waits_with_no_owner_and_withdraws_its_losers_questions() {
    let world = World::default();
    let runner = world.paused(world.builder());
    let run = runner.start(listen::with(3)).id("r").await.unwrap();
    for name in ["b", "a"] {
        sleep(ms(1000)).await;
        assert_eq!(run.status().await.unwrap().state, RunState::Waiting);
        assert_eq!(runner.questions("r").await.unwrap().len(), 2);
        runner.send("r", name, name).await.unwrap();
    }
    assert_eq!(run.await.unwrap(), list("b a silence"));
}

type Ledger = Arc<Mutex<Vec<String>>>;

#[step(once = entry)]
async fn enter(ctx: &StepCtx, entry: &str) -> Result<()> {
    ctx.get::<Ledger>()?.lock().unwrap().push(entry.into());
    Ok(())
}

#[workflow]
async fn ship(ctx: &mut Ctx) -> Result<String> {
    let carrier = race!(ctx, ["air", "sea", "rail"], async |ctx, carrier| {
        enter(ctx, &format!("ask {carrier}")).await?;
        enter(ctx, &format!("hold {carrier}")).await.map(|()| carrier)
    });
    let carrier = carrier.key(|it| *it).await?;
    enter(ctx, &format!("book {carrier}")).await?;
    Ok(carrier.into())
}

#[tokio::test(start_paused = true)]
async fn one_winner_is_acted_on_wherever_the_run_is_killed() {
    let check = Kit::new().check_replay(ship::with()).ledger(Ledger::default, |ledger, run| {
        let mut entries = ledger.lock().unwrap().clone();
        assert_eq!(entries.pop(), Some(format!("book {}", run.output())));
        assert!(entries.contains(&format!("hold {}", run.output())));
        entries.sort();
        assert!(
            entries.is_sorted_by(|a, b| a < b) && !entries.iter().any(|it| it.contains("book"))
        );
    });
    check.await;
    assert_eq!(ship::PLAN.to_string(), "ship\n  r0\n  r0/*/c0 enter\n  r0/*/c1 enter\n  c1 enter");
}

#[workflow]
async fn drain(ctx: &mut Ctx) -> Result<Vec<u32>> {
    ctx.receive::<()>("go").await?;
    let mut heard = Vec::new();
    for _ in 0..4 {
        let next = race!(ctx, ["a", "b"], async |ctx, name| ctx.receive(name).await).await?;
        enter(ctx, &format!("{next}")).await?;
        heard.push(next);
    }
    Ok(heard)
}

#[tokio::test(start_paused = true)]
async fn no_message_is_lost_to_a_race_wherever_the_run_is_killed() {
    for steps in 1..=4 {
        let kit = Kit::new().provide(Ledger::default());
        let run = kit.run(drain::with()).await.send("a", 0).send("b", 1).send("b", 2).send("a", 3);
        let run = run.send("go", ()).crash_after_steps(steps).await;
        let mut heard = run.resume().await.output();
        heard.sort();
        assert_eq!(heard, [0, 1, 2, 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_message_that_does_not_fit_ends_its_race_with_the_error() {
    #[workflow]
    async fn order(ctx: &mut Ctx) -> Result<String> {
        let paid = race!(ctx, async |ctx| ctx.receive::<u64>("paid").await, async |ctx| ctx
            .sleep(std::time::Duration::from_secs(3600))
            .await
            .map(|()| 0),);
        let error = paid.await.unwrap_err();
        Ok(format!("{:?} {}", error.text(), ctx.receive::<u64>("paid").await?))
    }
    let world = World::default();
    let runner = world.paused(world.builder().register(order::workflow()));
    let run = runner.start(order::with()).id("r").await.unwrap();
    runner.send("r", "paid", "900").await.unwrap();
    runner.send("r", "paid", &900).await.unwrap();
    assert_eq!(run.await.unwrap(), r#"Some("\"900\"") 900"#);
    assert_eq!(runner.fork("r").await.unwrap(), r#"Some("\"900\"") 900"#);
}

#[tokio::test(start_paused = true)]
async fn a_race_does_not_take_the_record_of_one_like_it_inside_it() {
    #[workflow]
    async fn nested(ctx: &mut Ctx) -> Result<u8> {
        race!(ctx, ["a", "b"], async |ctx, name| {
            race!(ctx, ["a", "b"], async |_, _| Ok(())).await?;
            ctx.receive(name).await
        })
        .await
    }
    let runner = World::default().builder().register(nested::workflow()).build().unwrap();
    runner.run(nested::with()).id("r").await.unwrap_err();
    runner.send("r", "b", &2).await.unwrap();
    assert_eq!(runner.resume("r").await.unwrap(), 2);
}
