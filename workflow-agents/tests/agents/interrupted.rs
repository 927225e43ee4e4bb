//! Coding agents that go on after an interruption, with a fake program for what the real ones do not
//! do on demand.

mod recorded_calls;
mod worktrees;

use crate::{
    repo::{Repo, is_alive, logs, written},
    support::{Job, agent, one, transcript},
};
use futures_util::StreamExt;
use parking_lot::Mutex;
use std::{fs, path::Path, process::Stdio, sync::Arc};
use workflow_agents::{Models, Price, Program};
use workflow_runtime::{Changes, Event, RunnerBuilder, Usd, prelude::*};

const TOKEN: &str = "tok-0123456789";
/// It commits one file, stages one, and leaves one untracked and one ignored.
const WORK: &str = "turn 'echo one >> a.txt; git -c user.name=t -c user.email=t@t commit -qam own'
    turn 'echo two >> b.txt; git add b.txt; echo new > new.txt; echo built > out.log'";
const LOOK: &str = r#"git status --porcelain --ignored > "$OUT/status""#;
const AS_IT_WAS: &str = "M  b.txt\n?? new.txt\n!! out.log";

fn builder(checkout: &Path) -> RunnerBuilder {
    let out = checkout.parent().unwrap().to_str().unwrap();
    let fake = Program::new("sh", ["-c", include_str!("fake_claude.sh"), "claude"]);
    let fake = fake.env("OUT", out).env("HOME", out).env("MY_TOKEN", TOKEN);
    // Ten cents a turn.
    let models = Models::new().price("claude-code", Price::per_million(0.0, 10_000.0));
    let store = Sqlite::open(checkout.with_file_name("runs.db")).unwrap();
    let builder = Runner::builder().executor(models.command("claude-code", fake)).store(store);
    builder.provide(workflow_agents::Sandbox::new().writable(out)).register(work::workflow())
}

/// A repository, and a runner whose agent follows one of these scripts at each start.
fn fake(scripts: &[&str]) -> (Repo, Runner) {
    let repo = Repo::new();
    for (index, script) in scripts.iter().enumerate() {
        fs::write(repo.beside(&format!("script-{}", index + 1)), script).unwrap();
    }
    let runner = builder(&repo.path).build().unwrap();
    (repo, runner)
}

fn noted(repo: &Repo, name: &str) -> String {
    fs::read_to_string(repo.beside(name)).unwrap().trim_end().to_owned()
}

fn coder() -> Agent {
    agent().model("claude-code").max_tokens(10).permissions(Permissions::Write).isolate()
}

fn job(checkout: &Path, agent: Agent) -> Job {
    Job { cwd: Some(checkout.into()), goal: "the-goal".into(), ..Job::by(agent) }
}

#[workflow]
async fn work(ctx: &mut Ctx, job: Job) -> Result<Changes> {
    let call = ctx.agent(&job.agent, &job.goal).cwd(job.cwd.unwrap_or_default());
    call.detailed().await?.changes().cloned()
}

/// Starts the run `r`, which ends at a rate limit.
async fn rate_limited(repo: &Repo, runner: &Runner, agent: Agent) {
    let error = runner.run(work::with(job(&repo.path, agent))).id("r").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Quota, "{error}");
}

/// Waits until the run `r` has recorded the start of this command.
pub async fn has_begun(runner: &Runner, command: &str) -> Event {
    let is_it = |event: &Event| match event {
        Event::Turn { transcript, .. } => transcript
            .iter()
            .any(|line| line["role"] == "call" && line["text"].as_str().unwrap().contains(command)),
        _ => false,
    };
    let mut events = std::pin::pin!(runner.events("r", 0));
    loop {
        let (_, event) = events.next().await.expect("the run ended first").unwrap();
        if is_it(&event) {
            return event;
        }
    }
}

const VICTIM: &str = "WORKFLOW_TEST_INTERRUPTED";

fn cap() -> Budget {
    Budget::new().usd(1.2)
}

/// A copy of this test program that starts the run `r`.
fn victim(repo: &Repo) -> std::process::Command {
    let test = "interrupted::a_killed_agent_goes_on_alone_and_within_its_cap";
    let mut victim = std::process::Command::new(std::env::current_exe().unwrap());
    victim.args(["--exact", test]).stdout(Stdio::null()).env(VICTIM, &repo.path);
    victim
}

/// Kills one in the command `hang`.
async fn kill(repo: &Repo, runner: &Runner) {
    let mut victim = victim(repo).spawn().unwrap();
    written(&repo.beside("hangs")).await;
    has_begun(runner, "hang").await;
    victim.kill().unwrap();
    victim.wait().unwrap();
}

#[tokio::test]
async fn a_killed_agent_goes_on_alone_and_within_its_cap() {
    if let Some(checkout) = std::env::var_os(VICTIM) {
        let (checkout, agent) = (Path::new(&checkout), coder().max_usd(1.0));
        let runner = builder(checkout).build().unwrap();
        runner.run(work::with(job(checkout, agent))).id("r").budget(cap()).await.unwrap();
        unreachable!("it is killed first");
    }
    let deaf = r#"hang() { trap '' TERM PIPE; echo "$(readlink /proc/self/ns/pid)$$" > "$OUT/hangs"; sleep 600; }"#;
    let wait = r#"echo > "$OUT/second"; until [ -e "$OUT/checked" ]; do sleep 0.01; done"#;
    let (repo, runner) = fake(&[
        &format!("{deaf}; {WORK}; turn hang"),
        &format!("{LOOK}; {wait}; turn true; answer done"),
    ]);
    kill(&repo, &runner).await;
    let first = noted(&repo, "hangs");
    assert!(is_alive(&first));

    let run = runner.resume("r").output::<Changes>().background().await.unwrap();
    written(&repo.beside("second")).await;
    assert!(!is_alive(&first));
    repo.sh("touch ../checked");
    let changes = run.await.unwrap();
    assert_eq!(changes.files, ["a.txt", "b.txt", "new.txt"]);
    assert_eq!(
        (noted(&repo, "cwd-2"), noted(&repo, "status")),
        (noted(&repo, "cwd-1"), AS_IT_WAS.into())
    );
    let args = noted(&repo, "args-2");
    assert!(args.contains("--resume=s1") && args.contains("--max-budget-usd=0.7 "), "{args}");

    // Four turns, and one more in case a call was in flight. Not the dollar that was reserved.
    let summary = runner.status("r").await.unwrap().summary;
    assert_eq!((summary.spent.usd, summary.written_off.usd), (Usd::new(0.5), Usd::new(0.1)));
    assert_eq!(
        transcript(&runner, "r").await.iter().filter(|it| it.starts_with("call")).count(),
        4
    );
    assert_eq!(repo.refs(), [changes.reference.unwrap()]);
    repo.assert_no_worktree_is_left();
}

#[tokio::test]
async fn a_reservation_lasts_while_the_program_works() {
    let wait = r#"wait_for() { until [ -e "$OUT/$1" ]; do sleep 0.01; done; }"#;
    let nine = "for _ in 1 2 3 4 5 6 7 8; do turn true; done; answer done";
    let (repo, runner) = fake(&[&format!("{wait}; turn 'wait_for go'; {nine}"), "answer done"]);
    let jobs = vec![job(&repo.path, coder().max_usd(1.0)); 2];
    let run = runner.start(crate::support::many::with(jobs)).id("r").budget(cap()).await.unwrap();
    has_begun(&runner, "wait_for").await;
    repo.sh("touch ../go");
    assert_eq!(run.await.unwrap_err().kind(), ErrorKind::Budget);
    assert!(!repo.beside("args-2").exists());
    assert_eq!(runner.status("r").await.unwrap().summary.spent.usd, Usd::new(0.9));
}

#[workflow]
async fn retried(ctx: &mut Ctx, job: Job) -> Result<Changes> {
    let call = ctx.agent(&job.agent, &job.goal).cwd(job.cwd.unwrap_or_default());
    call.retries(1).detailed().await?.changes().cloned()
}

#[tokio::test]
async fn a_retry_goes_on_in_the_same_session_and_files() {
    for by_itself in [true, false] {
        let (repo, runner) = fake(&[&format!("{WORK}; fail 500"), &format!("{LOOK}; answer done")]);
        let job = job(&repo.path, coder());
        let changes = if by_itself {
            runner.run(retried::with(job)).await.unwrap()
        } else {
            let error = runner.run(work::with(job)).id("r").await.unwrap_err();
            assert_eq!(repo.file(error.changes().unwrap(), "new.txt"), "new");
            runner.resume("r").output().await.unwrap()
        };
        assert_eq!(noted(&repo, "status"), AS_IT_WAS);
        let (args, said) = (noted(&repo, "args-2"), noted(&repo, "said-2"));
        assert!(args.contains("--resume=s1") && !args.contains("--fork-session"), "{args}");
        assert!(said.contains("You were interrupted") && !said.contains("the-goal"), "{said}");
        assert_eq!(repo.git(&format!("log -1 --format=%s {}^", changes.commit)), "own");
        assert_eq!(repo.refs().len(), 1);
        repo.assert_no_worktree_is_left();
    }
}

#[tokio::test]
async fn limits_count_all_executions_and_can_be_raised() {
    for (agent, left) in
        [(coder().max_turns(3), "--max-turns=1 "), (coder().max_usd(0.3), "--max-budget-usd=0.1 ")]
    {
        let (work, look) = (format!("{WORK}; fail 429"), format!("{LOOK}; answer done"));
        let (repo, runner) = fake(&[&work, "turn true; fail 429", &look]);
        rate_limited(&repo, &runner, agent).await;
        assert_eq!(runner.resume("r").await.unwrap_err().kind(), ErrorKind::Quota);
        assert!(noted(&repo, "args-2").contains(left), "{}", noted(&repo, "args-2"));
        let error = runner.resume("r").await.unwrap_err();
        assert!(error.kind() == ErrorKind::Truncated && error.message().contains("its `max_"));
        assert!(!repo.beside("args-3").exists());

        let raised = serde_json::json!({ "job": job(&repo.path, coder().max_turns(9)) });
        runner.resume("r").input_json(raised.to_string()).await.unwrap();
        assert!(noted(&repo, "args-3").contains("--resume=s1"));
        assert_eq!(noted(&repo, "status"), AS_IT_WAS);
    }
}

#[tokio::test]
async fn without_its_session_it_starts_from_its_files_and_is_told() {
    let (repo, runner) = fake(&[&format!("{WORK}; fail 429"), "", &format!("{LOOK}; answer done")]);
    rate_limited(&repo, &runner, coder().max_turns(5)).await;
    repo.sh("rm ../session-s1");
    runner.resume("r").await.unwrap();
    let (args, said) = (noted(&repo, "args-3"), noted(&repo, "said-3"));
    assert!(!args.contains("--resume") && args.contains("--max-turns=3"), "{args}");
    for words in ["that session is gone", "echo two >> b.txt", "the-goal"] {
        assert!(said.contains(words), "{said}");
    }
    assert!(logs(&runner, "r").await.contains("the interrupted session is gone"));
    assert_eq!(noted(&repo, "status"), AS_IT_WAS);
}

#[tokio::test]
async fn a_task_that_no_model_has_seen_is_stated_again() {
    let (repo, runner) = fake(&["fail 429", "answer done"]);
    rate_limited(&repo, &runner, coder()).await;
    runner.resume("r").await.unwrap();
    assert!(noted(&repo, "args-2").contains("--resume=s1"));
    assert!(noted(&repo, "said-2").contains("the-goal"));
}

#[workflow]
async fn follow_up(ctx: &mut Ctx, job: Job) -> Result<u8> {
    let cwd = job.cwd.unwrap_or_default();
    let first = ctx.agent(&job.agent, "first").cwd(&cwd).detailed().await?;
    ctx.agent(&job.agent, "second").cwd(&cwd).continuing(&first).output().await
}

#[tokio::test]
async fn going_on_never_adds_to_an_earlier_conversation() {
    let scripts = ["answer done", "turn true; fail 429", "answer seven", "fail 429", "answer 7"];
    let (repo, runner) = fake(&scripts);
    let run = || runner.run(follow_up::with(job(&repo.path, coder()))).id("r");
    for _ in 0..2 {
        assert_eq!(run().await.unwrap_err().kind(), ErrorKind::Quota);
    }
    assert_eq!(run().await.unwrap(), 7);
    let sessions = [2, 3, 4, 5].map(|start| {
        let args = noted(&repo, &format!("args-{start}"));
        let words =
            args.split(' ').filter(|it| it.starts_with("--resume") || *it == "--fork-session");
        Vec::from_iter(words).join(" ")
    });
    let fork = |of| format!("--resume={of} --fork-session");
    assert_eq!(sessions, [fork("s1"), "--resume=s2".into(), fork("s2"), "--resume=s4".into()]);
    assert!(
        noted(&repo, "said-5").contains("does not fit")
            && noted(&repo, "args-5").contains("--tools= ")
    );
}

#[tokio::test]
async fn text_is_streamed_as_it_is_written_and_without_keys() {
    let wait = r#"until [ -e "$OUT/read" ]; do sleep 0.01; done"#;
    let claude =
        format!("piece 'Use tok-01'; {wait}; piece '23456789 now'; answer 'Use {TOKEN} now'");
    let command = format!("printf 'Use tok-01'; {wait}; echo '23456789 now'");
    for (model, script) in [("claude-code", claude), ("sh", command)] {
        let (repo, _) = fake(&[&script]);
        let (pieces, read) = (Arc::new(Mutex::new(Vec::new())), repo.beside("read"));
        let seen = pieces.clone();
        let mut builder = builder(&repo.path).on_event(move |_, _, event| match event {
            Event::Delta { text, .. } => {
                seen.lock().push(text.clone());
                fs::write(&read, "").unwrap();
            }
            Event::Reset { .. } => seen.lock().push("(reset)".into()),
            _ => {}
        });
        if model == "sh" {
            let sh = Program::new("sh", ["-s"]).env("MY_TOKEN", TOKEN);
            let sh = sh.env("OUT", repo.path.parent().unwrap().to_str().unwrap());
            builder = builder.executor(Models::new().command("sh", sh));
        }
        let job = Job { goal: script, ..Job::on(model) };
        let done = builder.build().unwrap().run(one::with(job)).await.unwrap();
        assert_eq!(done.value, "Use [key] now");
        assert_eq!(*pieces.lock(), ["Use ", "[key] now"], "{model}");
    }
}
