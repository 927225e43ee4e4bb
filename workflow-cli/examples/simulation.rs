//! Workflows on a simulated model, to try the inspector without a key or a bill.
//!
//!     cargo run -p workflow-cli --example simulation -- run audit --args '{"files": 300}' --concurrency 64
//!     cargo run -p workflow-cli --example simulation -- ui
//!
//! Every answer, delay, token count and price here is made up.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use workflow_agents::worktree::Worktrees;
use workflow_runtime::prelude::*;
use workflow_runtime::{Executor, Isolation, Quote, Reply, Request, ToolCall};
use workflow_runtime::{Usage, Usd, serde_json::json};

/// Audits some files, and asks before it files each serious bug.
#[workflow]
async fn audit(ctx: &mut Ctx, files: usize) -> Result<Vec<String>> {
    let planner = Agent::new("planner").model("sim/large").instructions("Plan an audit.");
    let finder = Agent::new("finder").model("sim/large").instructions("List this file's bugs.");
    let skeptic = Agent::new("skeptic").model("sim/small").instructions("Is this really a bug?");
    let writer = Agent::new("writer").model("sim/small").instructions("Write a bug report.");

    ctx.phase("Plan");
    ctx.agent(&planner, "What matters most in this repository?").await?;

    ctx.phase("Review");
    let reports = pipeline!(
        ctx,
        (0..files).map(file_name),
        async |ctx, file| ctx.agent(&finder, file).await,
        async |ctx, bug| ctx.agent(&skeptic, bug).await,
        async |ctx, bug, file| {
            let report = ctx.agent(&writer, bug).phase("Report").await?;
            if file.contains("auth_session") {
                ctx.approve(Risk::G2, json!({"file_issue": file, "priority": "high"})).await?;
            }
            Ok(report)
        },
    )
    .key(Clone::clone)
    .await?;
    ctx.log(format_args!("files left out: {}", reports.failures().len()));
    Ok(reports.into_iter().flatten().collect())
}

/// Has an agent write a note in its own copy of this git repository, and asks what to do with it.
#[workflow]
async fn edit(ctx: &mut Ctx, note: String) -> Result<u64> {
    let coder = Agent::new("coder").model("sim/large").permissions(Permissions::Write);
    ctx.agent(&coder, &note).label(&note).isolate().await?;
    ctx.ask("Which ticket is this for?").await
}

#[step(once = to.to_owned())]
async fn send(_: &StepCtx, to: &str) -> Result<u32> {
    Err(Error::msg(format!("the line to {to} went dead")))
}

/// Has an agent write a note, and is left in doubt whether it was sent.
#[workflow]
async fn announce(ctx: &mut Ctx, note: String) -> Result<(String, u32)> {
    let editor = Agent::new("editor").model("sim/instant").permissions(Permissions::Write);
    Ok((ctx.agent(&editor, note).await?, send(ctx, "everyone").await?))
}

#[step]
async fn pin(_: &StepCtx, _note: &str) -> Result<()> {
    Ok(())
}

/// Pins each note to a board. With other notes, a branch finds another item's effect.
#[workflow]
async fn board(ctx: &mut Ctx, notes: Vec<String>) -> Result<()> {
    parallel!(ctx, &notes, async |ctx, note| pin(ctx, note).await).await?.all().map(drop)
}

/// Puts two steps that take no time on each of many items.
#[workflow]
async fn wide(ctx: &mut Ctx, items: usize) -> Result<usize> {
    let agent = Agent::new("counter").model("sim/instant");
    let counted = pipeline!(
        ctx,
        0..items,
        async |ctx, item| ctx.agent(&agent, item).await,
        async |ctx, text| ctx.agent(&agent, text).await,
    );
    Ok(counted.await?.all()?.len())
}

/// Has an agent look an order up, pay it back once a person approves, and slowly write this letter.
#[workflow]
async fn support(ctx: &mut Ctx, letter: String) -> Result<String> {
    let clerk = Agent::new("clerk").model("sim/small").permissions(Permissions::Write);
    ctx.agent(&clerk, letter).cwd(".").await
}

async fn serve_customer(letter: &str, ctx: &StepCtx) -> Result<Reply> {
    let charge = || ctx.charge(Usage::new(900, 100), Some(Usd::new(0.01)));
    for (tool, risk) in [("lookup", Risk::G0), ("refund", Risk::G3)] {
        let arguments = json!({ "order": 7 });
        if ctx.next_turn::<String>().await?.is_none() {
            charge();
            ctx.transcribe("call", Some(tool), &arguments.to_string());
            ctx.record_turn(tool).await?;
        }
        let call = ToolCall::new(tool, arguments, |_| async { Ok(json!(letter.lines().next())) });
        ctx.call_tools(vec![call.approve(risk)]).await?;
    }
    ctx.next_turn::<String>().await?;
    for word in letter.split_inclusive(' ') {
        ctx.stream(word);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    charge();
    Ok(Reply::new(letter))
}

fn file_name(index: usize) -> String {
    const AREAS: [&str; 6] = ["api", "auth", "billing", "cache", "mail", "search"];
    const PARTS: [&str; 6] = ["client", "config", "limits", "retry", "session", "store"];
    let round = if index < 36 { String::new() } else { format!("_{}", index / 36 + 1) };
    format!("{}_{}{round}.rs", AREAS[index / 6 % 6], PARTS[index % 6])
}

struct Simulated;

impl Executor for Simulated {
    fn quote(&self, _: &Request) -> Quote {
        Quote { priced: true, max_tokens: Some(12_000), max_usd: Some(Usd::new(0.06)) }
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(&Worktrees)
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        if request.agent.name == "clerk" {
            return serve_customer(&request.goal, ctx).await;
        }
        let (Request { agent, goal, .. }, mut hasher) = (request, DefaultHasher::new());
        (&agent.name, goal).hash(&mut hasher);
        let dice = hasher.finish() % 1000;
        let (millis, price) = match agent.model.as_deref() {
            Some("sim/large") => (900 + dice * 2, 4e-6),
            Some("sim/small") => (400 + dice, 1e-6),
            _ => (0, 1e-7),
        };
        if millis > 0 {
            tokio::time::sleep(Duration::from_millis(millis)).await;
        }
        let usage = Usage::new(2000 + dice * 7, 200 + dice);
        ctx.charge(usage, Some(Usd::new(usage.total() as f64 * price)));
        if let Some(directory) = &request.cwd {
            std::fs::write(directory.join("NOTE.md"), format!("{goal}\n"))?;
        }
        let reply = Reply::new(match agent.name.as_str() {
            "finder" if goal.ends_with("limits.rs") && !goal.starts_with("api") => {
                return Err(Error::msg("the model is overloaded; gave up after 4 tries"));
            }
            "finder" => format!("{goal}, line {dice}: the lock is held across an await."),
            "skeptic" => format!("Confirmed. {goal}"),
            _ => goal.clone(),
        });
        if matches!(agent.name.as_str(), "finder" | "coder") {
            ctx.transcribe("reasoning", None, "I should read the file before I say anything.");
            ctx.transcribe("call", Some("read_file"), &json!({ "path": goal }).to_string());
            ctx.transcribe("tool", None, "…");
        }
        Ok(reply)
    }
}

fn main() -> std::process::ExitCode {
    let program = workflow_cli::Program::new().executor(Simulated);
    let program = program.workflow(audit::workflow()).workflow(edit::workflow());
    let program = program.workflow(announce::workflow()).workflow(board::workflow());
    program.workflow(wide::workflow()).workflow(support::workflow()).main()
}
