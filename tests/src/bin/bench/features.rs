//! The other features, each at its usual size, at ten times that and at a hundred.

use futures_util::{StreamExt, TryStreamExt, future::BoxFuture, stream};
use std::time::Instant;
use workflow_runtime::prelude::*;
use workflow_runtime::{Executor, Reply, Request, RunFilter};

/// Sets up a new runner's store, and times one thing.
type Case = for<'a> fn(&'a Runner, usize) -> BoxFuture<'a, Result<f64>>;

macro_rules! case {
    (|$runner:ident, $n:ident| $($setup:expr;)* => $timed:expr) => {
        |$runner, $n| Box::pin(async move {
            $($setup;)*
            let start = Instant::now();
            $timed;
            Ok(start.elapsed().as_secs_f64())
        })
    };
}

const CASES: &[(&str, usize, Case)] = &[
    (
        "100 answers of N KB",
        10,
        case!(|runner, n| =>
        runner.run(answers::with(100, n * 1000)).await?),
    ),
    (
        "  their replay",
        10,
        case!(|runner, n|
        runner.run(answers::with(100, n * 1000)).id("r").await?; => runner.resume("r").await?),
    ),
    (
        "N typed answers",
        1000,
        case!(|runner, n| =>
        runner.run(typed::with((0..n).collect())).budget(plenty()).await?),
    ),
    (
        "  resumed with one more in front",
        1000,
        case!(|runner, n|
        runner.run(typed::with((1..n).collect())).id("r").budget(plenty()).await?;
        => runner.resume("r").input_json(items(n)).await?),
    ),
    (
        "  a dry run of that",
        1000,
        case!(|runner, n|
        runner.run(typed::with((1..n).collect())).id("r").budget(plenty()).await?;
        => runner.resume("r").input_json(items(n)).dry_run().await?),
    ),
    (
        "  forked",
        1000,
        case!(|runner, n|
        runner.run(typed::with((0..n).collect())).id("r").budget(plenty()).await?;
        => runner.fork("r").await?),
    ),
    (
        "  their events read",
        1000,
        case!(|runner, n|
        runner.run(typed::with((0..n).collect())).id("r").budget(plenty()).await?;
        => runner.events("r", 0).try_collect::<Vec<_>>().await?),
    ),
    ("a binary tree of N leaves", 1000, case!(|runner, n| => runner.run(tree::with(n, 1)).await?)),
    (
        "a chain 60 fan-outs deep, N times",
        1,
        case!(|runner, n| =>
        runner.run(chains::with(n)).await?),
    ),
    ("N `once` steps at once", 1000, case!(|runner, n| => runner.run(sends::with(n)).await?)),
    ("N gates asked", 100, case!(|runner, n| => wait(runner, n).await?)),
    (
        "  approved one by one",
        100,
        case!(|runner, n| wait(runner, n).await?; =>
        approve_all(runner).await?),
    ),
    (
        "  and passed",
        100,
        case!(|runner, n| wait(runner, n).await?; approve_all(runner).await?; =>
        runner.resume("r").await?),
    ),
    ("N gates in a row, each a resume", 10, case!(|runner, n| => in_a_row(runner, n).await?)),
    (
        "N runs listed",
        1000,
        case!(|runner, n| fill(runner, n).await?; =>
        runner.list(RunFilter::new()).await?),
    ),
    (
        "  100 more among them",
        1000,
        case!(|runner, n| fill(runner, n).await?; =>
        fill(runner, 100).await?),
    ),
    (
        "  recovery among them",
        1000,
        case!(|runner, n| fill(runner, n).await?; =>
        runner.recover().await?),
    ),
];

/// Prints a row for each case whose name contains `only`.
#[tokio::main]
pub async fn table(only: &str) -> Result<()> {
    println!("{:36} {:>5} {:>10} {:>10} {:>10}", "ms, at", "N", "N", "10 N", "100 N");
    for (name, usual, case) in CASES.iter().filter(|case| case.0.contains(only)) {
        print!("{name:36} {usual:5}");
        for times in [1, 10, 100] {
            let folder = tempfile::tempdir()?;
            let store = Sqlite::open(folder.path().join("runs.db"))?;
            let runner = Runner::builder().store(store).executor(Instantly).concurrency(64);
            let runner = runner.register(answers::workflow()).register(typed::workflow());
            let runner = runner.register(gated::workflow()).build()?;
            print!(" {:10.1}", case(&runner, usual * times).await? * 1e3);
        }
        println!();
    }
    Ok(())
}

/// Answers a typed call with its goal as a list, and any other with as many bytes as it says.
struct Instantly;

impl Executor for Instantly {
    async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
        Ok(Reply::new(match request.schema {
            Some(_) => format!("[{}]", request.goal),
            None => "A line of \"text\" ..\n".repeat(request.goal.parse::<usize>()? / 20),
        }))
    }
}

fn plenty() -> Budget {
    Budget::new().agents(1_000_000)
}

fn items(n: usize) -> String {
    serde_json::json!({ "items": (0..n).collect::<Vec<_>>() }).to_string()
}

#[workflow]
async fn answers(ctx: &mut Ctx, count: usize, bytes: usize) -> Result<usize> {
    let agent = Agent::new("writer");
    let sizes = parallel!(ctx, 0..count, async |ctx, _| Ok(ctx.agent(&agent, bytes).await?.len()));
    Ok(sizes.await?.all()?.into_iter().sum())
}

#[workflow]
async fn typed(ctx: &mut Ctx, items: Vec<usize>) -> Result<usize> {
    let agent = Agent::new("lister");
    let lists =
        parallel!(ctx, items, async |ctx, item| ctx.agent(&agent, item).output::<Vec<u32>>().await);
    Ok(lists.await?.all()?.len())
}

#[step]
async fn one(_: &StepCtx) -> Result<usize> {
    Ok(1)
}

/// Splits `leaves` in two until one is left, but only after `chain` fan-outs of one branch.
#[workflow]
async fn tree(ctx: &mut Ctx, leaves: usize, chain: usize) -> Result<usize> {
    let parts = match (leaves, chain) {
        (1, 1) => return one(ctx).await,
        (_, 1) => vec![(leaves / 2, 1), (leaves.div_ceil(2), 1)],
        _ => vec![(leaves, chain - 1)],
    };
    let sums = parallel!(ctx, parts, async |ctx, part| tree(ctx, part.0, part.1).await);
    Ok(sums.await?.all()?.into_iter().sum())
}

#[workflow]
async fn chains(ctx: &mut Ctx, count: usize) -> Result<Vec<usize>> {
    parallel!(ctx, 0..count, async |ctx, _| tree(ctx, 1, 60).await).await?.all()
}

#[step(once = to)]
async fn send(_: &StepCtx, to: usize) -> Result<usize> {
    Ok(to)
}

#[workflow]
async fn sends(ctx: &mut Ctx, count: usize) -> Result<Vec<usize>> {
    parallel!(ctx, 0..count, async |ctx, to| send(ctx, to).await).await?.all()
}

#[workflow]
async fn gated(ctx: &mut Ctx, width: usize, length: usize) -> Result<Vec<()>> {
    let branches = parallel!(ctx, 0..width, async |ctx, item| {
        for turn in 0..length {
            ctx.approve(Risk::G3, (item, turn)).await?;
            one(ctx).await?;
        }
        Ok(())
    });
    branches.await?.all()
}

async fn wait(runner: &Runner, width: usize) -> Result<()> {
    match runner.run(gated::with(width, 1)).id("r").await {
        Err(error) if error.kind() == ErrorKind::Waiting => Ok(()),
        other => Err(format!("it did not wait: {other:?}").into()),
    }
}

async fn approve_all(runner: &Runner) -> Result<()> {
    for question in runner.questions("r").await? {
        runner.approve("r", &question.key, "bench").await?;
    }
    Ok(())
}

async fn in_a_row(runner: &Runner, length: usize) -> Result<()> {
    for _ in 0..length {
        let _waits = runner.run(gated::with(1, length)).id("r").await;
        approve_all(runner).await?;
    }
    Ok(runner.resume("r").await.map(drop)?)
}

async fn fill(runner: &Runner, runs: usize) -> Result<()> {
    let runs = stream::iter(0..runs).map(|_| runner.run(tree::with(1, 1)).into_future()).boxed();
    Ok(runs.buffer_unordered(100).try_collect::<Vec<_>>().await.map(drop)?)
}
