mod check;
mod tools;

use super::*;
use crate::prelude::*;
use crate::{Decision, Question, QuestionKind, Reply, RunState, Usage, Usd, Why};
use futures_util::FutureExt;
use parking_lot::Mutex;
use std::panic::AssertUnwindSafe;

const HOUR: Duration = Duration::from_secs(3600);

/// The message of the panic that `test` must end in.
async fn failure<T>(test: impl IntoFuture<Output = T>) -> String {
    let panic = AssertUnwindSafe(test.into_future()).catch_unwind().await.err();
    Error::panicked(panic.expect("the test should have failed")).to_string()
}

#[track_caller]
fn assert_says(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "{part:?} is not in:\n{message}");
    }
}

fn words(words: &str) -> Vec<String> {
    words.split(' ').map(Into::into).collect()
}

#[workflow]
async fn sort(ctx: &mut Ctx, items: Vec<String>) -> Result<Vec<String>> {
    let sorter = Agent::new("sorter");
    Ok(parallel!(ctx, items, async |ctx, item| ctx.agent(&sorter, item).await).await?.successes())
}

type Outbox = Arc<Mutex<Vec<String>>>;

#[step(once = text)]
async fn send(ctx: &StepCtx, text: &str) -> Result<()> {
    ctx.get::<Outbox>()?.lock().push(text.into());
    Ok(())
}

#[workflow]
async fn mail(ctx: &mut Ctx) -> Result<String> {
    let text = ctx.agent(&Agent::new("writer"), "Write.").await?;
    let text = ctx.approve(Risk::G3, text).timeout(HOUR).await?;
    send(ctx, &text).await?;
    ctx.emit(&*text).await?;
    Ok(text.by().into())
}

fn mailer() -> (Kit, Outbox) {
    let outbox = Outbox::default();
    let kit = Kit::new().provide(outbox.clone());
    kit.agent("writer").text("Hello");
    (kit, outbox)
}

#[tokio::test(start_paused = true)]
async fn a_call_gets_the_first_rule_that_matches_and_is_not_used_up() {
    let kit = Kit::new();
    kit.agent("other").text("never");
    kit.agent("sorter").goal("a").goal("b").text("both");
    kit.goal("a").times(1).text("first");
    kit.any().with(|request| Ok(Reply::new(request.goal.to_uppercase())));
    assert_eq!(kit.run(sort::with(words("ab a a c"))).await.output(), words("both first A C"));
    assert_eq!(kit.goals("sorter"), words("ab a a c"));
    let message = failure(async { kit.assert_used() }).await;
    assert!(message.ends_with("rules left over:\n  `other` (calls: 0)"), "{message}");
}

#[tokio::test(start_paused = true)]
async fn a_rule_that_can_never_be_used_is_refused() {
    let kit = Kit::new();
    kit.agent("sorter").text("any");
    let message = failure(async { kit.agent("sorter").goal("a").text("a") }).await;
    assert_says(&message, &["`sorter` with \"a\" in its goal can never be used"]);
}

#[tokio::test(start_paused = true)]
async fn an_unscripted_call_fails_the_test_though_the_workflow_ignores_errors() {
    let kit = Kit::new();
    kit.goal("a").text("fine");
    let message = failure(kit.run(sort::with(words("a b")))).await;
    let parts = [file!(), "`sorter` at p0/1/a0", "goal: \"b\"", "\"a\" in its goal (calls: 1)"];
    assert_says(&message, &parts);

    // Without a kit, it still ends the run.
    let runner = Runner::builder().store(Memory::new()).executor(Script::new()).build().unwrap();
    let error = runner.run(sort::with(words("a"))).await.unwrap_err();
    assert_says(error.message(), &["no reply is scripted"]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_scripted_reply_fails_the_test() {
    let kit = Kit::new();
    kit.any().with(|_| panic!("wrong prompt"));
    assert_says(&failure(kit.run(sort::with(words("a")))).await, &["panicked: wrong prompt"]);
}

#[tokio::test]
async fn a_kit_on_a_running_clock_says_what_to_write() {
    assert_says(&failure(async { Kit::new() }).await, &["start_paused = true"]);
}

#[tokio::test(start_paused = true)]
async fn sleeps_delays_and_timeouts_take_virtual_time() {
    #[workflow]
    async fn slow(ctx: &mut Ctx) -> Result<(SystemTime, ErrorKind)> {
        ctx.sleep(HOUR * 24 * 30).await?;
        let late = ctx.agent(&Agent::new("slow"), "").timeout(HOUR).await.unwrap_err();
        Ok((ctx.now().await?, late.kind()))
    }
    let kit = Kit::new();
    kit.any().delay(HOUR * 2).text("late");
    let due = kit.now() + HOUR * (24 * 30 + 1);
    assert_eq!(kit.run(slow::with()).await.output(), (due, ErrorKind::Timeout));
}

#[tokio::test(start_paused = true)]
async fn fake_prices_fill_a_budget() {
    let kit = Kit::new();
    kit.goal("z").cost(0.50).text("dear");
    kit.any().usage(Usage::new(7, 3)).text("cheap");
    let start = || kit.run(sort::with(words("a b c d z"))).budget(Budget::new().usd(0.25));
    assert_says(start().await.error().message(), &["has no price"]);

    kit.price(0.10);
    let run = start().await;
    assert_eq!(run.error().kind(), ErrorKind::Budget);
    run.assert_executed(["sorter"; 2]);
    let run = run.resume().budget(Budget::new().usd(1.0)).await;
    let spent = run.info().summary.spent;
    assert_eq!((spent.agents, spent.tokens, spent.usd), (5, 40, Usd::new(0.90)));
}

#[tokio::test(start_paused = true)]
async fn a_run_waits_and_goes_on_as_decided() {
    let (kit, outbox) = mailer();
    let waiting = kit.run(mail::with()).await;
    assert_says(&failure(async { waiting.output() }).await, &["waiting", "g1: approve", "Hello"]);
    assert_says(&failure(async { waiting.approve("g0") }).await, &["nothing is asked at `g0`"]);
    assert_says(&failure(waiting.answer("g1", 3)).await, &["approve or reject it"]);
    let run = waiting.approve("g1").await;
    assert_eq!((run.output(), run.emitted::<String>()), ("test".into(), words("Hello")));
    run.assert_replayed(["writer"]);

    let rejected = kit.run(mail::with()).await.reject("g1", "rude").await;
    assert_eq!(rejected.error().message(), "rejected by test: rude");
    let ignored = kit.run(mail::with()).await;
    kit.advance(HOUR).await;
    assert_eq!(ignored.resume().await.error().kind(), ErrorKind::Timeout);
    assert_eq!(*outbox.lock(), ["Hello"]);
}

#[tokio::test(start_paused = true)]
async fn a_crash_keeps_exactly_the_steps_before_it() {
    for (kept, seed) in (1..=5).flat_map(|kept| (0..10).map(move |seed| (kept, seed))) {
        let kit = Kit::new();
        kit.any().with(|request| Ok(Reply::new(&request.goal)));
        let items = words("a b c d e");
        let run = kit.run(sort::with(items.clone())).shuffle(seed).crash_after_steps(kept).await;
        assert_eq!((run.state(), kit.requests().len()), (RunState::Interrupted, kept));
        let resumed = run.resume().await;
        resumed.assert_replayed(run.executed().iter().map(|report| &*report.step.key));
        assert_eq!((resumed.output(), kit.requests().len()), (items, 5));
    }
}

#[tokio::test(start_paused = true)]
async fn a_crash_during_a_once_step_leaves_it_in_doubt_and_one_after_it_does_not() {
    let (kit, outbox) = mailer();
    let run = kit.run(mail::with()).await.approve_all().crash_during("send").await.resume().await;
    assert!(matches!(run.questions()[0].kind, QuestionKind::InDoubt { .. }), "{run:?}");
    assert_eq!(run.decide("c2", Decision::Keep).await.state(), RunState::Completed);
    assert_eq!(outbox.lock().len(), 1);

    let run = kit.run(mail::with()).await.approve_all().crash_after("c2").await;
    assert_eq!(run.emitted::<String>(), [""; 0]);
    let run = run.resume().await;
    run.assert_executed([]);
    assert_eq!((run.emitted::<String>().len(), outbox.lock().len()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_crash_that_never_comes_and_a_refused_run_fail_the_test() {
    let (kit, _) = mailer();
    let message = failure(kit.run(mail::with()).crash_after("sned")).await;
    assert_says(&message, &["crash after `sned`", "writer at a0 (new)"]);
    let message = failure(kit.run(sort::workflow().with_json("{}"))).await;
    assert_says(&message, &["missing field `items`"]);
}

#[tokio::test(start_paused = true)]
async fn assertions_name_what_differs() {
    let kit = Kit::new();
    kit.goal("b").times(1).fail("overloaded");
    kit.any().text("ok");
    let run = kit.run(sort::with(words("a b"))).await;
    run.assert_executed(["sorter", "p0/0/a0"]);
    let run = run.resume_with(sort::with(words("a b c"))).await;
    assert_eq!(run.executed().iter().map(|it| it.why).max(), Some(Why::FailedBefore));
    assert_eq!(
        failure(async { run.assert_executed(["p0/2/a0", "judge"]) }).await,
        "panicked: other steps were executed than expected\n\
         expected, but not executed:\n  judge\n\
         executed, but not expected:\n  sorter at p0/1/a0 (failed before)"
    );
}

#[workflow]
async fn patch(ctx: &mut Ctx, isolate: bool) -> Result<Vec<String>> {
    let coder = Agent::new("coder");
    let fix = ctx.agent(&coder, "Fix it.").detailed();
    let fixed = if isolate { fix.isolate() } else { fix }.await?;
    let tested = ctx.agent(&coder, "Test it.").isolate_from(fixed.changes()?).detailed().await?;
    let read = ctx.agent(&coder, "Read it.").isolate_from(tested.changes()?).detailed().await?;
    assert!(fixed.changes != tested.changes && tested.changes == read.changes);
    Ok(read.changes()?.files.clone())
}

#[tokio::test(start_paused = true)]
async fn isolated_calls_have_the_changes_that_their_rules_write() {
    let kit = Kit::new();
    kit.goal("Fix").writes("src/lib.rs", "fixed").text("Done.");
    kit.goal("Test").writes("src/lib.rs", "tested").writes("README.md", "").text("Done.");
    kit.goal("Read").text("Fine.");
    assert_eq!(kit.run(patch::with(true)).await.output(), ["README.md", "src/lib.rs"]);
    kit.check_replay(patch::with(true)).await;

    let message = failure(kit.run(patch::with(false))).await;
    assert_says(&message, &["cannot write: the call is not isolated"]);
}
