//! The program that the cluster's tests and benchmark run as workers, all in one folder.
//!
//! Its executor notes `GOAL@WORKER` in `calls.log` and answers with the goal in capitals. `hold X`
//! first waits for the file `go`, `nap N` for N milliseconds, and `turns N` makes N billed calls.
//! `fail` fails until there is that file, and `flaky` the first two times. For `use`, see [`use_tools`].

use std::{env, fs::OpenOptions, io::Write, path::Path, process::ExitCode, time::Duration};
use workflow_runtime::prelude::*;
use workflow_runtime::{
    AgentRuntime, AgentRuntimes, Attachment, Executor, Quote, Reply, Request, ToolCall, Usage, ext,
    serde_json::Value,
};

const QUOTE: Quote = Quote { priced: false, max_tokens: Some(15), max_usd: None };

/// With the id of its agent runtime.
struct Scripted(String);

impl Executor for Scripted {
    fn quote(&self, _: &Request) -> Quote {
        QUOTE
    }

    async fn prepare(&self, request: &mut Request) -> Result<()> {
        if request.goal.contains("guarded") {
            ext::keep_with_run(request);
        }
        Ok(())
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        let goal = &request.goal;
        note("calls", goal)?;
        match goal.split_once(' ').unwrap_or((goal, "")) {
            ("hold", _) => {
                while !Path::new("go").exists() {
                    tokio::select! {
                        () = tokio::time::sleep(Duration::from_millis(20)) => {}
                        () = ctx.cancelled() => return note("cancelled", goal).and(Err("cut off".into())),
                    }
                }
            }
            ("nap", time) => tokio::time::sleep(Duration::from_millis(time.parse()?)).await,
            ("turns", turns) => {
                for _ in 1..turns.parse()? {
                    ctx.charge(Usage::new(10, 5), None);
                    ctx.reserve_again(QUOTE, None).await?;
                    note("turns", goal)?;
                }
            }
            ("use", tools) => use_tools(tools, ctx).await?,
            ("fail", _) if !Path::new("go").exists() => return Err("not yet".into()),
            ("flaky", _) if std::fs::read_to_string("calls.log")?.matches(goal).count() < 3 => {
                return Err("try again".into());
            }
            _ => {}
        }
        ctx.charge(Usage::new(10, 5), None);
        Ok(Reply::new(match (goal.as_str(), &request.attachments[..]) {
            ("runtime", _) => self.0.clone(),
            ("count", _) if request.repairs.is_empty() => "seven".into(),
            ("count", _) => "7".into(),
            (_, [file]) => String::from_utf8(file.bytes.to_vec())?,
            _ => goal.to_uppercase(),
        }))
    }
}

/// Takes a turn for each tool, and notes it in `turns.log` and the call in `tools.log`. `pay` writes,
/// `guarded` needs approval, and the turn of `late` first waits for the file `go`.
async fn use_tools(tools: &str, ctx: &StepCtx) -> Result<()> {
    for tool in tools.split(' ') {
        if ctx.next_turn::<String>().await?.is_none() {
            note("turns", tool)?;
            while tool == "late" && !Path::new("go").exists() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            ctx.record_turn(tool).await?;
        }
        let run = move |_| async move { note("tools", tool).map(|()| Value::Null) };
        let call = ToolCall::new(tool, Value::Null, run);
        let call = match tool {
            "pay" => call,
            "guarded" => call.read_only().approve(Risk::G3),
            _ => call.read_only(),
        };
        ctx.call_tools(vec![call]).await?;
    }
    Ok(())
}

fn note(log: &str, what: &str) -> Result<()> {
    let mut file = OpenOptions::new().create(true).append(true).open(format!("{log}.log"))?;
    Ok(file.write_all(format!("{what}@{}\n", env::var("WORKER")?).as_bytes())?)
}

#[step(once = to.to_owned())]
async fn send(_: &StepCtx, to: &str) -> Result<()> {
    note("sent", to)
}

/// Answers and sends each goal.
#[workflow]
async fn wide(ctx: &mut Ctx, goals: Vec<String>) -> Result<Vec<String>> {
    note("hosts", "wide")?;
    let answers = parallel!(ctx, &goals, async |ctx, goal| {
        let answer = ctx.agent(&Agent::new("crier"), goal).await?;
        send(ctx, goal).await?;
        note("stored", goal).map(|()| answer)
    });
    answers.await?.all()
}

#[workflow]
async fn naps(ctx: &mut Ctx, count: u32, ms: u32) -> Result<f64> {
    let (began, napper) = (ctx.now().await?, Agent::new("napper"));
    parallel!(ctx, 0..count, async |ctx, _| ctx.agent(&napper, format!("nap {ms}")).await)
        .await?
        .all()?;
    Ok(ctx.now().await?.duration_since(began)?.as_secs_f64())
}

#[workflow]
async fn readers(ctx: &mut Ctx, goals: Vec<String>) -> Result<Vec<String>> {
    let reader = Agent::new("reader").permissions(Permissions::Read);
    parallel!(ctx, goals, async |ctx, goal| ctx.agent(&reader, goal).await).await?.all()
}

#[workflow]
async fn clerks(ctx: &mut Ctx, goals: Vec<String>) -> Result<Vec<String>> {
    let answers = parallel!(ctx, goals, async |ctx, goal| {
        let may = if goal.contains("pay") { Permissions::Write } else { Permissions::Read };
        ctx.agent(&Agent::new("clerk").permissions(may), goal).await
    });
    answers.await?.all()
}

#[workflow]
async fn inbox(ctx: &mut Ctx) -> Result<[String; 2]> {
    let first: String = ctx.receive("note").await?;
    Ok([ctx.agent(&Agent::new("crier"), first).await?, ctx.receive("note").await?])
}

#[workflow]
async fn sleeper(ctx: &mut Ctx) -> Result<[String; 2]> {
    let crier = Agent::new("crier");
    let first = ctx.agent(&crier, "evening").await?;
    ctx.sleep(Duration::from_secs(6)).await?;
    Ok([first, ctx.agent(&crier, "morning").await?])
}

/// Waits for a person, and then for a deadline.
#[workflow]
async fn gated(ctx: &mut Ctx) -> Result<(String, bool)> {
    let runtime = ctx.agent(&Agent::new("crier"), "runtime").await?;
    ctx.approve(Risk::G3, "send").await?;
    send(ctx, "all").await?;
    let late = ctx.approve(Risk::G3, "more").timeout(Duration::from_secs(3)).await;
    Ok((runtime, late.is_err_and(|error| error.kind() == ErrorKind::Timeout)))
}

/// A payload far over Temporal's limit, a repair, a timeout, and agents that need the host's files.
#[workflow]
async fn assorted(ctx: &mut Ctx) -> Result<(bool, u32, bool)> {
    note("hosts", "assorted")?;
    let (crier, large) = (Agent::new("crier"), "é".repeat(3 << 20));
    let file = Attachment::new("large.txt", "text/plain", large.as_bytes());
    let echoed = ctx.agent(&crier, "echo").attach(file).await? == large;
    let count = ctx.agent(&crier, "count").output().await?;
    let late = ctx.agent(&crier, "hold on").timeout(Duration::from_millis(200)).await;
    let permissions = [Permissions::Read, Permissions::Write].repeat(6);
    let local = parallel!(ctx, permissions, async |ctx, permissions| {
        ctx.agent(&crier.clone().permissions(permissions), "files").await
    });
    local.await?.all()?;
    Ok((echoed, count, late.is_err_and(|error| error.kind() == ErrorKind::Timeout)))
}

/// Acts on a failure, and then makes a call that is slow and one that needs three tries.
#[workflow]
async fn fallback(ctx: &mut Ctx) -> Result<String> {
    note("hosts", "fallback")?;
    let crier = Agent::new("crier");
    let means = if ctx.agent(&crier, "fail").await.is_ok() { "card" } else { "debit" };
    send(ctx, means).await?;
    ctx.agent(&crier, "hold on").await?;
    Ok(format!("{means} {}", ctx.agent(&crier, "flaky").retries(3).await?))
}

fn main() -> ExitCode {
    let runtimes =
        AgentRuntimes::new(|id| Ok(AgentRuntime::new().executor(Scripted(id.to_string()))));
    workflow_cli::Program::new()
        .workflow(wide::workflow())
        .workflow(naps::workflow())
        .workflow(readers::workflow())
        .workflow(clerks::workflow())
        .workflow(inbox::workflow())
        .workflow(sleeper::workflow())
        .workflow(gated::workflow())
        .workflow(assorted::workflow())
        .workflow(fallback::workflow())
        .runner(|runner| runner.runtimes(runtimes))
        .main()
}
