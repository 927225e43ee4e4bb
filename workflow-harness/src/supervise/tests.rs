//! The contracts, with an executor in place of a program. The commands' tests use real workers.

use super::*;
use std::sync::{Arc, Mutex};
use std::{fs, path::Path, path::PathBuf, process::Command};
use workflow_agents::worktree::Worktrees;
use workflow_runtime::{CancellationToken, Event};
use workflow_runtime::{Executor, Isolation, Quote, Reply, Request, Usage, Usd};

fn workspace() -> (tempfile::TempDir, PathBuf) {
    let temp = tempfile::tempdir().unwrap();
    let root = temp.path().canonicalize().unwrap();
    let script = "mkdir -p shop/notes shop/api/src elsewhere; cd shop/api; echo a > src/a; \
                  git init -q; git config workflow.worktrees ../../trees; git add -A; \
                  git -c user.name=t -c user.email=t@example.com commit -qm first; \
                  git worktree add -q ../linked; git init -q src/inner; ln -s shop/api ../../link";
    let mut sh = Command::new("sh");
    sh.args(["-ec", script])
        .current_dir(&root)
        .env_clear()
        .env("PATH", std::env::var("PATH").unwrap());
    assert!(sh.status().unwrap().success());
    (temp, root)
}

#[test]
fn a_path_resolves_to_its_own_boundary() {
    let (_temp, root) = workspace();
    let resolve = |path: &str| Context::resolve(&root.join(path), &root.join("shop"));
    let repository = |path: &str| Context::Repository { root: root.join(path) };
    let linked =
        Context::Worktree { root: root.join("shop/linked"), of: root.join("shop/api/.git") };
    for (path, context) in [
        ("shop", Context::Workspace),
        ("shop/notes", Context::Workspace),
        ("shop/api/src/a", repository("shop/api")),
        ("link/src", repository("shop/api")),
        ("shop/api/src/inner", repository("shop/api/src/inner")),
        ("shop/linked/src", linked),
        ("shop/../elsewhere", Context::External),
    ] {
        assert_eq!(resolve(path).unwrap(), context, "{path}");
    }
    assert!(resolve("shop/missing").is_err());
}

/// A worker that crashes, is wrong and then is right, for a dollar each time.
#[derive(Clone, Default)]
struct Learner(Arc<Mutex<Vec<Request>>>);

impl Executor for Learner {
    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        self.0.lock().unwrap().push(request.clone());
        ctx.charge(Usage::new(5, 5), Some(Usd::new(1.0)));
        if request.schema.is_some() {
            return Ok(Reply::new(r#"{"approve": true}"#));
        }
        let file = request.cwd.as_ref().unwrap().join("src/a");
        match fs::read_to_string(&file)?.trim() {
            "a" => fs::write(&file, "half").map(|()| Err("it crashed".into()))?,
            "half" => fs::write(&file, "bad").map(|()| Ok(Reply::new("Done.")))?,
            _ => fs::write(&file, "good").map(|()| Ok(Reply::new("Done.")))?,
        }
    }

    fn quote(&self, _: &Request) -> Quote {
        Quote { priced: true, ..Quote::default() }
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(&Worktrees)
    }
}

fn task(root: &Path, worker: Worker) -> Task {
    let mut task = Task::new("t", root.join("shop/linked"), "Make it good.", worker);
    (task.writable, task.verify) = (vec!["src/**".into()], vec!["grep -q good src/a".into()]);
    task
}

async fn run(executor: impl Executor, plan: Plan) -> Status {
    let runner = Runner::builder().store(Memory::new()).executor(executor).build().unwrap();
    let mut report = runner.run(supervise::with(plan)).id("r").await.unwrap();
    assert_eq!(statuses(&runner, "r").await.unwrap(), report.tasks);
    report.tasks.remove(0)
}

#[tokio::test]
async fn another_executor_goes_through_the_same_states() {
    use LeaseState::*;
    let (_temp, root) = workspace();
    let script = "case $(cat src/a) in a) echo half > src/a; exit 1;; half) echo bad > src/a;; \
                  *) echo good > src/a;; esac";
    let program = Worker::Command { command: ["sh", "-c", script].map(Into::into).into() };
    let real = run(equip(workflow_agents::Models::new()), Plan::new([task(&root, program)])).await;
    let mock = run(Learner::default(), Plan::new([task(&root, Worker::Model("m".into()))])).await;
    let back = [Issued, Running, ChangesRequested, Running, Submitted, ChangesRequested];
    assert_eq!(real.lease, [&back[..], &[Running, Submitted, Accepted, Reaped]].concat());
    assert_eq!(mock.lease, real.lease);
}

#[tokio::test]
async fn failed_attempts_and_reviews_count_against_a_tasks_dollars() {
    let (_temp, root) = workspace();
    let mut task = task(&root, Worker::Model("m".into()));
    (task.max_usd, task.reviewers) = (Some(2.0), vec![Worker::Model("m".into())]);
    let poor = run(Learner::default(), Plan::new([task.clone()])).await;
    assert_eq!((poor.failure, poor.attempts), (Some(Failure::Budget), 2));

    task.max_usd = Some(9.0);
    let learner = Learner::default();
    let rich = run(learner.clone(), Plan::new([task])).await;
    assert_eq!((rich.is_accepted(), rich.spent.usd), (true, Usd::new(6.0)));
    let requests = learner.0.lock().unwrap();
    let limits =
        requests.iter().map(|it| (it.agent.max_usd.unwrap().dollars(), it.agent.permissions));
    let (write, read) = (Permissions::Write, Permissions::Read);
    let expected =
        [(9.0, write), (8.0, write), (7.0, write), (2.0, read), (2.0, read), (2.0, read)];
    assert_eq!(Vec::from_iter(limits), expected);
}

#[tokio::test]
async fn what_the_plan_prohibits_is_not_dispatched() {
    let (_temp, root) = workspace();
    let mut plan = Plan::new([task(&root, Worker::Model("m".into()))]);
    plan.prohibited.insert(Capability::Write);
    let status = run(Learner::default(), plan).await;
    assert_eq!((status.failure, status.lease), (Some(Failure::Prohibited), vec![]));
}

#[tokio::test]
async fn a_stop_after_any_step_repeats_no_worker() {
    let (_temp, root) = workspace();
    let mut task = task(&root, Worker::Model("m".into()));
    task.reviewers.push(Worker::Model("m".into()));
    let (learner, stop) = (Learner::default(), Arc::new(Mutex::new(CancellationToken::new())));
    let observed = stop.clone();
    let runner = Runner::builder().store(Memory::new()).executor(learner.clone());
    let runner = runner.on_event(move |_, _, event| {
        if matches!(event, Event::StepFinished(it) if !it.step.label.ends_with("reviewer")) {
            observed.lock().unwrap().cancel();
        }
    });
    let (runner, mut stops) = (runner.build().unwrap(), 0);
    let report = loop {
        let token = CancellationToken::new();
        *stop.lock().unwrap() = token.clone();
        match runner.run(supervise::with(Plan::new([task.clone()]))).id("r").cancel_on(token).await
        {
            Ok(report) => break report,
            Err(error) => assert!(error.kind() == ErrorKind::Stopped && stops < 100, "{error}"),
        }
        stops += 1;
    };
    assert!(report.is_success() && stops > 5, "{stops} {report:?}");
    assert_eq!(learner.0.lock().unwrap().iter().filter(|it| it.schema.is_none()).count(), 3);
}

/// A coding agent that is wrong, and right when it is told so.
#[derive(Clone, Default)]
struct Talker(Arc<Mutex<Vec<Request>>>);

impl Executor for Talker {
    async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
        self.0.lock().unwrap().push(request.clone());
        let text = if request.conversation.is_some() { "good" } else { "bad" };
        fs::write(request.cwd.as_ref().unwrap().join("src/a"), text)?;
        let mut reply = Reply::new("Done.");
        reply.conversation = Some("session".into());
        Ok(reply)
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(&Worktrees)
    }
}

#[tokio::test]
async fn feedback_continues_the_conversation_of_a_worker_with_the_tasks_effort_and_tools() {
    let (_temp, root) = workspace();
    let (mut task, talker) = (task(&root, Worker::Model("m".into())), Talker::default());
    (task.effort, task.tools) = (Some(workflow_runtime::Effort::High), Some(vec!["edit".into()]));
    assert!(run(talker.clone(), Plan::new([task.clone()])).await.is_accepted());
    let requests = talker.0.lock().unwrap();
    let [first, second] = &requests[..] else { panic!("{requests:?}") };
    assert_eq!((first.agent.effort, Some(&first.agent.tools)), (task.effort, task.tools.as_ref()));
    assert_eq!(second.conversation.as_deref(), Some("session"));
    assert!(second.goal.contains("`grep -q good src/a` exited with 1"));
}

#[tokio::test]
async fn an_overloaded_provider_uses_no_attempt() {
    let (_temp, root) = workspace();
    let overloaded = r#"{"type":"result","subtype":"success","is_error":true,"api_error_status":529,"result":"Overloaded"}"#;
    let done = r#"{"type":"result","subtype":"success","is_error":false,"result":"Done."}"#;
    let up = root.join("shop/notes/up");
    let script =
        format!("[ -e {up:?} ] || exec echo '{overloaded}'; echo good $$ >> src/a; echo '{done}'");
    let claude = workflow_agents::Program::new("sh", ["-c", &script])
        .env("HOME", root.join("elsewhere").to_str().unwrap());
    let models = workflow_agents::Models::new().command("claude-code", claude);
    let runner = Runner::builder().store(Memory::new()).executor(models).build().unwrap();
    let first = Task { attempts: 1, ..task(&root, Worker::Model("claude-code".into())) };
    let second = Task { id: "u".into(), after: vec!["t".into()], ..first.clone() };
    let run = runner.run(supervise::with(Plan::new([first, second]))).id("r");
    assert!(run.await.unwrap_err().message().contains("Overloaded"));
    fs::write(up, "").unwrap();
    let report: Report = runner.resume("r").workflow(supervise::workflow()).output().await.unwrap();
    assert!(report.is_success() && report.tasks[0].attempts == 1, "{report:?}");
}
