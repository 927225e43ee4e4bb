//! The program that is timed. Its steps do no work, and its agents answer at once.

use std::{env, process::ExitCode};
use workflow_runtime::{Executor, Reply, Request, prelude::*};

#[step]
async fn work(_: &StepCtx, index: usize) -> Result<String> {
    Ok(format!("{index:-<200}"))
}

#[workflow]
async fn fanout(ctx: &mut Ctx, n: usize) -> Result<usize> {
    ctx.phase("Work");
    Ok(parallel!(ctx, 0..n, async |ctx, index| work(ctx, index).await).await?.all()?.len())
}

#[workflow]
async fn stages(ctx: &mut Ctx) -> Result<()> {
    let agent = Agent::new("general-purpose");
    let answers =
        pipeline!(ctx, 0..5000, async |ctx, n| ctx.agent(&agent, n).await, async |ctx, text| ctx
            .agent(&agent, format!("{text}!"))
            .await,);
    answers.await?.all().map(drop)
}

#[workflow]
async fn gates(ctx: &mut Ctx, n: usize) -> Result<usize> {
    let passed = parallel!(ctx, 0..n, async |ctx, index| {
        ctx.approve(Risk::G3, index).await?;
        work(ctx, index).await
    });
    Ok(passed.await?.all()?.len())
}

#[workflow]
async fn count(_: &mut Ctx, items: Vec<serde_json::Value>) -> Result<usize> {
    Ok(items.len())
}

/// Answers `bytes N` with that many, and any other goal with itself.
struct Echo;

impl Executor for Echo {
    async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
        const LINE: &str = "A \"line\" of text that a model might write: é!\n";
        Ok(Reply::new(match request.goal.strip_prefix("bytes ") {
            Some(bytes) => LINE.repeat(bytes.parse::<usize>()? / LINE.len()),
            None => request.goal.clone(),
        }))
    }
}

pub fn main() -> Result<ExitCode> {
    let program =
        workflow_cli::Program::new().workflow(fanout::workflow()).workflow(stages::workflow());
    let program = program.workflow(gates::workflow()).workflow(count::workflow());
    match &Vec::from_iter(env::args().skip(1))[..] {
        [fill, runs, steps] if fill == "fill" => unwatched(runs.parse()?, steps.parse()?),
        [command, ..] if command == "supervise" || command == "ops" => Ok(program.main()),
        _ => Ok(program.executor(Echo).main()),
    }
}

/// Runs through the library, with no observer at all.
#[tokio::main]
async fn unwatched(runs: usize, steps: usize) -> Result<ExitCode> {
    let runner = Runner::builder().build()?;
    for _ in 0..runs.div_ceil(100) {
        let start = |_| tokio::spawn(runner.run(fanout::with(steps)).into_future());
        for run in Vec::from_iter((0..runs.min(100)).map(start)) {
            run.await??;
        }
    }
    Ok(ExitCode::SUCCESS)
}
