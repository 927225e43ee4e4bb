//! What a script costs over the same workflow in Rust, with agents that answer at once.
//!
//!     cargo run --release -p workflow-js --example script_overhead

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use workflow_js::Script;
use workflow_runtime::{Executor, Invocation, Reply, Request, prelude::*};

const ITEMS: u32 = 4096;
const ROUNDS: usize = 9;

const SCRIPT: &str = "export const meta = { name: 'stages', description: 'Three stages' }
    return pipeline([...Array(args).keys()],
        item => agent(`one ${item}`), text => agent(`two ${text}`), text => agent(`three ${text}`))";

#[workflow]
async fn stages(ctx: &mut Ctx, items: u32) -> Result<Vec<String>> {
    let agent = Agent::new("general-purpose");
    pipeline!(
        ctx,
        0..items,
        async |ctx, item| ctx.agent(&agent, format!("one {item}")).await,
        async |ctx, text| ctx.agent(&agent, format!("two {text}")).await,
        async |ctx, text| ctx.agent(&agent, format!("three {text}")).await,
    )
    .await?
    .all()
}

/// Notes when it is first called.
#[derive(Default)]
struct Echo(OnceLock<Instant>);

impl Executor for Echo {
    async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
        self.0.get_or_init(Instant::now);
        Ok(Reply::new(request.goal.clone()))
    }
}

/// The time to the first call, from before the code is loaded and the store is created; that of
/// the run; and that of its resume.
async fn measure<T>(load: impl Fn() -> Result<Invocation<T>>) -> Result<[Duration; 3]>
where
    T: serde::de::DeserializeOwned + 'static,
{
    let (folder, echo) = (tempfile::tempdir()?, Arc::<Echo>::default());
    let began = Instant::now();
    let (invocation, store) = (load()?, Sqlite::open(folder.path().join("runs.db"))?);
    let runner = Runner::builder().store(store).executor(echo.clone()).build()?;
    let mut times = [Duration::ZERO; 3];
    for time in &mut times[1..] {
        let launch = runner.run(invocation.clone()).id("bench");
        let started = Instant::now();
        launch.budget(Budget::new().agents(u64::MAX)).await?;
        *time = started.elapsed();
    }
    times[0] = echo.0.get().ok_or("no agent was called")?.duration_since(began);
    Ok(times)
}

fn medians(rounds: &[[Duration; 3]]) -> [Duration; 3] {
    std::array::from_fn(|column| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[column]).collect();
        times.sort();
        times[times.len() / 2]
    })
}

#[tokio::main]
async fn main() -> Result<()> {
    for items in [1, ITEMS] {
        let (mut rust, mut script) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            rust.push(measure(|| Ok(stages::with(items))).await?);
            let load =
                || Ok(Script::parse("stages.js", SCRIPT)?.workflow().with_json(items.to_string()));
            script.push(measure(load).await?);
        }
        for (name, rounds) in [("Rust", rust), ("script", script)] {
            let [first, run, resume] = medians(&rounds);
            let (run, resume) = (run / (3 * items), resume / (3 * items));
            println!(
                "{items:4} items, {name:6}: first call {first:.1?}, {run:.1?} a step, {resume:.1?} a replayed step"
            );
        }
    }
    Ok(())
}
