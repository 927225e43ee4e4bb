//! Programs as agents, and the end of everything that they start.

use crate::{
    repo::{Repo, is_alive, logs, models, script, written},
    support::{Job, agent, ask, builder, one, transcript},
};
use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};
use workflow_agents::{Models, Price, Program, Sandbox, worktree};
use workflow_runtime::{Attachment, prelude::*};

fn only(program: Program) -> Models {
    Models::new().command("it", program).default_model("it")
}

#[tokio::test]
async fn the_goal_is_the_input_and_the_output_is_the_answer() {
    let goal = format!("--help $(echo no) '안녕'\r\n{}", "x".repeat(3 << 20));
    let job = Job { agent: agent().instructions("Be brief."), ..Job::new(&goal) };
    let done = ask(only(Program::new("cat", ["-"])), job).await.unwrap();
    assert!(done.value == format!("Be brief.\n\n{goal}"));

    let says = "echo $WORKFLOW_MODEL $WORKFLOW_PERMISSIONS $WORKFLOW_AGENT_STEP $OWN/$HOME $(pwd)
                cat $(sed -n 's/^The attachment .* is at //p')";
    let program = Program::new("/bin/sh", ["-c", says]).clear_env().env("OWN", "own").read_only();
    let attachments = vec![Attachment::new("../a b.txt", "text/plain", &b"attached"[..])];
    let job = Job { cwd: Some("/".into()), attachments, ..Job::on("it/big/model") };
    assert_eq!(ask(only(program), job).await.unwrap().value, "big/model read a0 own/ /\nattached");
}

#[tokio::test]
async fn a_command_that_fails_says_why_and_gives_no_key_away() {
    let sh = |line| only(Program::new("sh", ["-c", line]).env("MY_TOKEN", "tok-0123456789"));
    let error =
        ask(sh("echo fine; echo bad $MY_TOKEN >&2; exit 4"), Job::new("")).await.unwrap_err();
    assert_eq!(error.message(), "it ended with exit status 4: bad [key]");
    assert_eq!(ask(sh("echo $MY_TOKEN"), Job::new("")).await.unwrap().value, "[key]");
    for (line, said) in [
        ("echo half; kill -9 $$", "exit status 137"),
        ("echo half; kill -9 0", "exit status 137"),
        ("yes", "printed over 64 MiB"),
    ] {
        let error = ask(sh(line), Job::new("")).await.unwrap_err();
        assert!(error.message().contains(said), "{error}");
    }

    let error = ask(only(Program::new("/no/such/agent", [""])), Job::new("")).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.message().contains("`/no/such/agent`"));
    let error = ask(sh("true"), Job { cwd: Some("/no/where".into()), ..Job::new("") }).await;
    assert_eq!(error.unwrap_err().message(), "there is no directory /no/where");
    let error = ask(sh("true"), Job::on("claude")).await.unwrap_err();
    assert!(error.message().ends_with("claude-code, codex, it"), "{error}");
}

#[tokio::test]
async fn a_command_is_taken_to_write_and_is_not_run_twice_unasked() {
    let temp = tempfile::tempdir().unwrap();
    let line = r#"echo >> runs; if [ "$WORKFLOW_REPAIR" ]; then echo 7; else echo seven; fi"#;
    let program = Program::new("sh", ["-c", line]);
    let job = Job { cwd: Some(temp.path().into()), ..Job::new("Count.") };
    let runs = || fs::read(temp.path().join("runs")).unwrap().len();

    let error = ask(only(program.clone()), job.clone().output::<u8>()).await.unwrap_err();
    assert_eq!((error.kind(), runs()), (ErrorKind::InvalidOutput, 1));
    let done = ask(only(program.clone().read_only()), job.clone().output::<u8>()).await.unwrap();
    assert_eq!((done.value, done.attempts, runs()), (7.into(), 2, 1));

    let runner = builder(only(program)).register(one::workflow()).build().unwrap();
    runner.run(one::with(job.clone())).id("r").await.unwrap();
    let edited = serde_json::json!({ "job": Job { goal: "Count again.".into(), ..job } });
    let error = runner.resume("r").input_json(edited.to_string()).await.unwrap_err();
    assert_eq!((error.kind(), runs()), (ErrorKind::Waiting, 2));
}

#[tokio::test]
async fn a_dollar_cap_needs_a_command_to_be_free() {
    let capped = async |models| {
        let runner = builder(models).build().unwrap();
        runner.run(one::with(Job::new("Go."))).budget(Budget::new().usd(1.0)).await
    };
    let cat = || only(Program::new("cat", ["-"]));
    assert_eq!(capped(cat()).await.unwrap_err().kind(), ErrorKind::Budget);
    assert_eq!(capped(cat().price("it", Price::per_million(0.0, 0.0))).await.unwrap().value, "Go.");
}

/// Starts processes that ignore SIGTERM and slip away in each way there is, and lists their ids.
#[cfg(target_os = "linux")]
const ESCAPES: &str = r#"
    stubborn='trap "" TERM; echo "$(readlink /proc/self/ns/pid)$$" >> "$0/ids"; exec sleep 600'
    : > "$OUT/ids"
    sh -c "$stubborn" "$OUT" &
    (setsid sh -c "$stubborn" "$OUT" &)
    (env -i sh -c "$stubborn" "$OUT" &)
    (env -i setsid sh -c "$stubborn" "$OUT" &)
    until [ "$(wc -l < "$OUT/ids")" -eq 4 ]; do sleep 0.01; done
    echo "$(readlink /proc/self/ns/pid)$$" $(cat "$OUT/ids") > "$OUT/all"
"#;

#[cfg(target_os = "linux")]
#[tokio::test]
async fn no_descendant_outlives_its_step() {
    use crate::mock::{Mock, calls};
    let endings = ["return", "stop", "deaf stop", "drop", "shell tool"].into_iter();
    for (ending, is_confined) in endings.flat_map(|it| [(it, true), (it, false)]) {
        let temp = tempfile::tempdir().unwrap();
        let (trap, rest) = match ending {
            "return" => ("-", ""),
            "deaf stop" => ("''", "sleep 600"),
            _ => (r#"'echo > "$OUT/warned"; exit'"#, "sleep 600 & wait"),
        };
        let goal = format!("OUT='{}'; trap {trap} TERM {ESCAPES}{rest}", temp.path().display());
        let (models, job) = if ending == "shell tool" {
            let call = [("shell", serde_json::json!({ "command": goal }))];
            (Mock::new(move |_| calls(&call)).await.models(), Job::by(agent().tools(["shell"])))
        } else {
            (models(temp.path()), Job::new(goal))
        };

        let sandbox =
            if is_confined { Sandbox::new().writable(temp.path()) } else { Sandbox::off() };
        let runner = builder(models).provide(sandbox).build().unwrap();
        let run = tokio::spawn(runner.run(one::with(job)).id("r").into_future());
        let ids = written(&temp.path().join("all")).await;
        match ending {
            "return" => drop(run.await.unwrap().unwrap()),
            "drop" => {
                run.abort();
                run.await.unwrap_err();
            }
            _ => drop(runner.stop("r").await.unwrap()),
        }
        let alive: Vec<_> = ids.split(' ').map(is_alive).collect();
        assert_eq!(alive, [false; 5], "{ending} {is_confined}");
        assert!(ending != "stop" || temp.path().join("warned").exists());
    }
}

const VICTIM: &str = "WORKFLOW_TEST_VICTIM";

/// The first worker outlives its runner. The second waits while the test looks for it.
const SURVIVOR: &str = r#"
    if [ -e "$OUT/first" ]; then
        echo > "$OUT/second"
        until [ -e "$OUT/checked" ]; do sleep 0.01; done
        cp a.txt found
        dirname "$WORKFLOW_SCHEMA" > "$OUT/scratch"
        echo true
    else
        trap '' TERM PIPE
        echo half > a.txt
        dirname "$WORKFLOW_SCHEMA" > "$OUT/scratch"
        echo "$(readlink /proc/self/ns/pid)$$" > "$OUT/first"
        sleep 600
    fi
"#;

fn durable(checkout: &Path) -> Runner {
    let store = Sqlite::open(checkout.with_file_name("runs.db")).unwrap();
    let out = checkout.parent().unwrap();
    let builder = Runner::builder().executor(models(out)).provide(Sandbox::new().writable(out));
    builder.store(store).build().unwrap()
}

#[workflow]
async fn worker(ctx: &mut Ctx, cwd: String, goal: String, isolate: bool) -> Result<bool> {
    // The schema's file shows where the scratch folder is. The shell must not read on to its text.
    let call = ctx.agent(&script(), goal + "\nexit").cwd(cwd).output();
    if isolate { call.isolate() } else { call }.await
}

async fn scratch_is_removed(repo: &Repo) -> PathBuf {
    let scratch = PathBuf::from(written(&repo.beside("scratch")).await);
    assert!(scratch.starts_with(std::env::temp_dir()));
    for _ in 0..6000 {
        if !scratch.exists() {
            return scratch;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("{} is still there", scratch.display());
}

/// Runs a worker in a copy of this test program, which is killed once the worker has begun.
async fn crash(repo: &Repo, goal: &str, isolate: bool) -> String {
    let test = "commands::after_a_kill_no_second_worker_starts_beside_the_first";
    let mut victim = std::process::Command::new(std::env::current_exe().unwrap());
    victim.args(["--exact", test]).stdout(Stdio::null());
    let order = serde_json::json!([repo.path, goal, isolate]).to_string();
    let mut victim = victim.env(VICTIM, order).spawn().unwrap();
    let first = written(&repo.beside("first")).await;
    victim.kill().unwrap();
    victim.wait().unwrap();
    first
}

#[tokio::test]
async fn after_a_kill_no_second_worker_starts_beside_the_first() {
    if let Ok(order) = std::env::var(VICTIM) {
        let (cwd, goal, isolate): (String, _, _) = serde_json::from_str(&order).unwrap();
        durable(Path::new(&cwd)).run(worker::with(cwd, goal, isolate)).id("r").await.unwrap();
        unreachable!("it is killed first");
    }
    for isolate in [false, true] {
        let repo = Repo::new();
        let first = crash(&repo, SURVIVOR, isolate).await;
        assert!(is_alive(&first));
        // As if the reaper had been killed too.
        let scratch = scratch_is_removed(&repo).await;
        fs::create_dir(&scratch).unwrap();

        let (runner, cwd) = (durable(&repo.path), repo.path.to_str().unwrap().to_owned());
        let run = runner.start(worker::with(cwd, SURVIVOR.into(), isolate)).id("r").await.unwrap();
        written(&repo.beside("second")).await;
        assert!(!is_alive(&first) && !scratch.exists());
        repo.sh("touch ../checked");
        run.await.unwrap();
        assert!(!Path::new(&written(&repo.beside("scratch")).await).exists());

        if isolate {
            let found = repo.refs().into_iter().map(|it| repo.git(&format!("show {it}:a.txt")));
            assert_eq!(
                std::collections::BTreeSet::from_iter(found),
                ["a".into(), "half".into()].into()
            );
            assert!(logs(&runner, "r").await.contains("the interrupted work of step a0 is saved"));
            repo.assert_no_worktree_is_left();
        }
    }
}

#[tokio::test]
async fn a_killed_runner_stops_its_worker_and_pruning_saves_the_work() {
    let repo = Repo::new();
    let goal = r#"trap 'echo > "$OUT/told"; exit' TERM
                  echo half > a.txt; echo "$(readlink /proc/self/ns/pid)$$" > "$OUT/first"; sleep 600 & wait"#;
    crash(&repo, goal, true).await;
    written(&repo.beside("told")).await;

    let runner = durable(&repo.path);
    let unsaved = worktree::unmerged(&runner, "r").await.unwrap();
    assert!(Path::new(&unsaved[0].location).join("a.txt").exists());
    let saved = worktree::prune(&runner, "r").await.unwrap();
    assert_eq!(repo.git(&format!("show {}:a.txt", saved[0].location)), "half");
    repo.assert_no_worktree_is_left();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_killed_runners_deaf_workers_end_without_a_resume() {
    let repo = Repo::new();
    let goal = format!(r#"trap '' TERM PIPE {ESCAPES} cp "$OUT/all" "$OUT/first"; sleep 600"#);
    let ids = crash(&repo, &goal, false).await;
    for _ in 0..6000 {
        if !ids.split(' ').any(is_alive) {
            return;
        }
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    panic!("some of {ids} still live");
}

#[tokio::test]
async fn a_coding_agent_that_dies_keeps_its_transcript() {
    let said = r#"{"type":"assistant","message":{"content":[{"type":"text","text":"Half."}]}}"#;
    let dies = Program::new("sh", ["-c", &format!("echo '{said}'; exit 1")]);
    let runner = builder(Models::new().command("claude-code", dies)).build().unwrap();
    runner.run(one::with(Job::on("claude-code"))).id("r").await.unwrap_err();
    assert_eq!(transcript(&runner, "r").await, ["assistant: Half."]);
}

#[tokio::test]
async fn a_schema_too_long_for_an_argument_is_asked_for_in_words() {
    let answers = r#"grep -q 'fits this JSON Schema' &&
        echo '{"type":"result","subtype":"success","is_error":false,"result":"7"}'"#;
    let models = Models::new().command("claude-code", Program::new("sh", ["-c", answers]));
    let schema = serde_json::json!({ "type": "integer", "description": "x".repeat(200_000) });
    let job = Job { schema: Some(schema), ..Job::on("claude-code") };
    assert_eq!(ask(models, job).await.unwrap().value, 7);
}
