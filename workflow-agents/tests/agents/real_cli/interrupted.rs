//! The real CLIs, killed, stopped and rate-limited in the middle of a task.

use super::*;
use crate::{interrupted::has_begun, repo::written, support::transcript};
use std::{
    path::Path,
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};
use tokio::sync::Notify;

const VICTIM: &str = "WORKFLOW_TEST_REAL_VICTIM";

/// The tool calls that a request shows the model.
fn calls_in(seen: &Seen) -> usize {
    let body = seen.body.to_string();
    body.matches(r#""type":"tool_use""#).count() + body.matches(r#""type":"function_call""#).count()
}

/// A model that needs `turns` for its task, and goes by what the conversation has. The first time
/// that it is asked for turn `at`, it does as `trouble` says, or else stays silent.
async fn model(turns: usize, at: usize, trouble: Option<Turn>, reached: Arc<Notify>) -> Mock {
    let has_failed = Arc::new(AtomicBool::new(false));
    Mock::slow(move |seen| {
        let (trouble, reached, has_failed) = (trouble.clone(), reached.clone(), has_failed.clone());
        async move {
            let speak = match seen.path.split('?').next() {
                Some("/v1/messages") => messages,
                Some("/v1/responses") => responses,
                _ => return refuses(404, json!({})),
            };
            let turn = match calls_in(&seen) + 1 {
                turn if turn == at && !has_failed.swap(true, SeqCst) => {
                    reached.notify_one();
                    let Some(trouble) = trouble else { return std::future::pending().await };
                    trouble
                }
                turn if turn == turns => Say("done"),
                // Only the ignored file has the earlier turns.
                turn => Shell(format!("echo {turn} >> turns.log; cp turns.log turns.txt")),
            };
            speak(turn, &seen)
        }
    })
    .await
}

fn durable(url: &str, home: &Path) -> Runner {
    let store = Sqlite::open(home.join("runs.db")).unwrap();
    let builder = Runner::builder().executor(models(url, home, "ANTHROPIC_API_KEY")).store(store);
    builder.register(task::workflow()).build().unwrap()
}

#[workflow]
async fn task(
    ctx: &mut Ctx,
    model: String,
    cwd: PathBuf,
    turns: u32,
) -> Result<(Changes, Option<Usd>)> {
    let writer = Agent::new("writer").model(model).permissions(Permissions::Write).max_turns(turns);
    let done = ctx.agent(&writer, "the-goal").cwd(cwd).isolate().detailed().await?;
    Ok((done.changes()?.clone(), done.cost))
}

/// A copy of this test program that runs the task.
fn victim(bench: &Bench, model: &str, turns: usize) -> std::process::Child {
    let test = "real_cli::interrupted::twenty_five_turns_interrupted_at_twenty_take_26_calls";
    let order = json!([bench.mock.url, bench.home.path(), model, bench.repo.path, turns]);
    let mut victim = std::process::Command::new(std::env::current_exe().unwrap());
    victim.args(["--exact", test, "--ignored"]).stdout(Stdio::null());
    victim.env(VICTIM, order.to_string()).spawn().unwrap()
}

fn times(calls: usize, model: &str) -> Usd {
    Usd::new(calls as f64 * price(model).dollars())
}

fn numbers(to: usize) -> String {
    Vec::from_iter((1..=to).map(|turn| turn.to_string())).join("\n")
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn twenty_five_turns_interrupted_at_twenty_take_26_calls() {
    if let Ok(order) = std::env::var(VICTIM) {
        let (url, home, model, cwd, turns): (String, PathBuf, _, _, _) =
            serde_json::from_str(&order).unwrap();
        durable(&url, &home).run(task::with(model, cwd, turns)).id("r").await.unwrap();
        unreachable!("it is killed first");
    }
    let limit = Refuse(429, json!({ "type": "usage_limit_reached", "message": "No more." }));
    for (name, ending) in BOTH.iter().flat_map(|it| ["kill", "stop", "limit"].map(|end| (*it, end)))
    {
        let reached = Arc::new(Notify::new());
        let mock = model(25, 20, (ending == "limit").then(|| limit.clone()), reached.clone()).await;
        let bench = Bench { mock, ..Bench::new(|_| Vec::new()).await };
        let runner = durable(&bench.mock.url, bench.home.path());
        if ending == "kill" {
            let mut victim = victim(&bench, name, 25);
            reached.notified().await;
            has_begun(&runner, "echo 19 ").await;
            victim.kill().unwrap();
            victim.wait().unwrap();
        } else {
            let run = runner.start(task::with(name.into(), bench.repo.path.clone(), 25));
            let run = run.id("r").await.unwrap();
            if ending == "stop" {
                reached.notified().await;
                runner.stop("r").await.unwrap();
            }
            let kind = if ending == "stop" { ErrorKind::Stopped } else { ErrorKind::Quota };
            assert_eq!(run.await.unwrap_err().kind(), kind);
        }

        let (changes, cost) = runner.resume("r").workflow(task::workflow()).await.unwrap();
        let (case, requests) = (format!("{name}, {ending}"), bench.requests());
        assert_eq!(requests.len(), 26, "{case}");
        assert_eq!(bench.repo.file(&changes, "turns.txt"), numbers(24), "{case}");
        assert!(requests[20].contains("You were interrupted, and can now go on"), "{case}");
        assert_eq!(requests[20].matches("the-goal").count(), 1, "{case}");
        let spent = runner.status("r").await.unwrap().summary.spent.usd;
        assert_eq!((cost, spent), (Some(times(25, name)), times(25, name)), "{case}");
        let lines = transcript(&runner, "r").await;
        assert_eq!(lines.iter().filter(|line| line.starts_with("call")).count(), 24, "{case}");
        assert_eq!(bench.repo.refs().len(), 1, "{case}");
        bench.repo.assert_no_worktree_is_left();
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn a_running_step_shows_its_turn_command_cost_and_directory_and_is_killed_in_that_command() {
    for (name, has_moved) in BOTH.iter().flat_map(|it| [(*it, false), (*it, true)]) {
        let hang = Shell("pwd > where; sleep 600".into());
        let bench = Bench::new(|_| vec![Shell("echo one > new".into()), hang]).await;
        let runner = durable(&bench.mock.url, bench.home.path());
        let mut victim = victim(&bench, name, 9);
        while runner.status("r").await.is_err() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        let Event::Turn { turn, .. } = has_begun(&runner, "sleep 600").await else { panic!() };
        assert_eq!(turn, 2, "{name}");
        let (mut events, mut place) = (std::pin::pin!(runner.events("r", 0)), None);
        let cursor = loop {
            let (cursor, event) = events.next().await.unwrap().unwrap();
            let Event::Turn { turn, cost, directory, .. } = event else { continue };
            place = directory.or(place);
            if (turn, cost) == (2, Some(times(2, name))) {
                break cursor;
            }
        };
        let place = place.unwrap();
        assert_eq!(written(&Path::new(&place).join("where")).await, place);
        victim.kill().unwrap();
        victim.wait().unwrap();
        let kept = runner.transcript("r", cursor).await.unwrap().unwrap().to_string();
        assert!(kept.contains("echo one > new"), "{kept}");

        // On another machine it has another home.
        let new = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let store = Sqlite::open(bench.home.path().join("runs.db")).unwrap();
        let home = if has_moved { &new } else { &bench.home };
        let models = models(&bench.mock.url, home.path(), bench.login);
        let runner = Runner::builder().executor(models).store(store).build().unwrap();
        *bench.turns.lock() = vec![Say("done")];
        let (changes, _) = runner.resume("r").workflow(task::workflow()).await.unwrap();
        assert_eq!(changes.files, ["new", "where"], "{name}");
        let last = bench.requests().pop().unwrap();
        assert!(last.contains("the-goal") && last.contains("sleep 600"), "{name}");
        let said = logs(&runner, "r").await;
        let is_gone = [last.contains("that session is gone"), said.contains("session is gone")];
        assert_eq!(is_gone, [has_moved; 2], "{name}: {said}");
    }
}

#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn the_turn_limit_counts_the_turns_before_an_interruption() {
    for name in BOTH {
        let limit = Refuse(429, json!({ "type": "usage_limit_reached", "message": "No more." }));
        let turns =
            vec![Shell("true".into()), Shell("true".into()), limit, Shell("sleep 3".into())];
        let bench = Bench::new(|_| turns).await;
        let runner = durable(&bench.mock.url, bench.home.path());
        let run = runner.run(task::with(name.into(), bench.repo.path.clone(), 3)).id("r");
        assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Quota);
        assert_eq!(runner.resume("r").await.unwrap_err().kind(), ErrorKind::Truncated);
        assert_eq!(bench.requests().len(), 4, "{name}");
    }
}

/// It saves its totals as it exits, so here it carries over those of the first start alone.
#[tokio::test]
#[ignore = "needs the CLIs that .ci/install-clis installs"]
async fn claude_code_that_is_itself_killed_goes_on_and_nothing_is_charged_twice() {
    let limit = Refuse(429, json!({ "type": "rate_limit_error", "message": "No more." }));
    let echo = |word| Shell(format!("echo {word} >> words"));
    let dies = Shell("echo three >> words; kill -9 $PPID".into());
    let bench = Bench::new(|_| vec![echo("one"), limit, echo("two"), dies, Say("done")]).await;
    let runner = durable(&bench.mock.url, bench.home.path());
    let run = runner.run(task::with(CLAUDE.into(), bench.repo.path.clone(), 9)).id("r");
    assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Quota);
    assert!(runner.resume("r").await.unwrap_err().message().contains("exit status 137"));
    let (changes, cost) = runner.resume("r").workflow(task::workflow()).await.unwrap();
    assert_eq!(bench.repo.file(&changes, "words"), "one\ntwo\nthree");
    assert_eq!(cost, Some(times(4, CLAUDE)));
    let last = bench.requests().pop().unwrap();
    assert!(last.contains("the-goal") && last.contains("echo two") && last.contains("echo three"));
}
