//! Measures what waiting runs cost `serve`, and how soon a message wakes one. It needs Linux.
//!
//! ```text
//! cargo run --release -p workflow-cli --example waiting -- bench [STORE]
//! ```

use futures_util::{StreamExt, TryStreamExt, stream};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, sync::Arc};
use workflow_runtime::{Event, RunState, Store, prelude::*};

const RUNS: usize = 100_000;
const MESSAGES: usize = 10_000;
const MONTH: Duration = Duration::from_secs(30 * 86_400);

#[workflow]
async fn idle(ctx: &mut Ctx, sleeps: bool) -> Result<()> {
    if sleeps { ctx.sleep(MONTH).await } else { ctx.receive("never").timeout(MONTH).await }
}

#[step]
async fn age(_: &StepCtx, sent: SystemTime) -> Result<Duration> {
    Ok(sent.elapsed()?)
}

/// Gives the time from each `send` to the step after its `receive`.
#[workflow]
async fn listen(ctx: &mut Ctx) -> Result<Vec<Duration>> {
    let mut ages = Vec::new();
    while ages.len() < MESSAGES {
        let sent = ctx.receive("now").await?;
        ages.push(age(ctx, sent).await?);
    }
    Ok(ages)
}

fn open(store: &str) -> Result<Arc<dyn Store>> {
    #[cfg(feature = "postgres")]
    if store.contains("://") {
        return Ok(Arc::new(workflow_runtime::Postgres::connect(store)?));
    }
    Ok(Arc::new(Sqlite::open(store)?))
}

struct Server(Child);

impl Server {
    fn start(store: &str) -> Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["serve", "--listen", "127.0.0.1:0", "--store", store]);
        command.args(["--token-sha256", &"0".repeat(64)]);
        Ok(Self(command.stdout(Stdio::null()).spawn()?))
    }

    /// Seconds on a processor, over all threads.
    fn time(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let ticks = stat.split(' ').skip(13).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
    }

    fn status(&self, name: &str) -> Result<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0.id()))?;
        Ok(status.lines().find_map(|it| it.strip_prefix(name)).unwrap_or_default().trim().into())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

async fn send_all(name: &str, runner: &Runner, id: &str) -> Result<()> {
    for number in 0..MESSAGES {
        // Each that is timed finds the run waiting, and they fall evenly between a host's looks.
        let is_timed = !(200..MESSAGES - 200).contains(&number);
        while is_timed
            && !runner.status(id).await.is_ok_and(|run| {
                run.state == RunState::Waiting
                    && run.summary.succeeded + run.summary.replayed == number as u64
            })
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        if is_timed {
            tokio::time::sleep(Duration::from_millis(number as u64 % 15)).await;
        }
        runner.send(id, "now", &SystemTime::now()).await?;
    }
    while runner.status(id).await?.state != RunState::Completed {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let ages: Vec<Duration> = runner.output(id).await?;
    let [first, last] = [&ages[..200], &ages[MESSAGES - 200..]].map(|ages| {
        let mut ages = ages.to_vec();
        ages.sort();
        ages[ages.len() / 2]
    });
    println!(
        "{name}: a median of {first:.2?} over the first 200 messages, and {last:.2?} over the last"
    );
    Ok(())
}

async fn bench(store: &str) -> Result<()> {
    let (tell, mut waiting) = tokio::sync::mpsc::unbounded_channel();
    let builder = Runner::builder().store(open(store)?).register(idle::workflow());
    let builder = builder.on_event(move |_, _, event| {
        if matches!(event, Event::Ended { .. }) {
            let _ = tell.send(());
        }
    });
    let runner = builder.build()?;
    runner.recover().host().await?;
    let start = |run: usize| runner.start(idle::with(run.is_multiple_of(2))).into_future();
    stream::iter(0..RUNS).map(start).buffer_unordered(256).try_for_each(async |_| Ok(())).await?;
    for _ in 0..RUNS {
        waiting.recv().await;
    }
    runner.start(listen::with()).id("here").await?;
    send_all("In one process", &runner, "here").await?;
    runner.shutdown(MONTH).await?;

    let server = Server::start(store)?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let (before, began) = (server.time()?, Instant::now());
    tokio::time::sleep(Duration::from_secs(30)).await;
    let share = (server.time()? - before) / began.elapsed().as_secs_f64() * 100.0;
    let (peak, threads) = (server.status("VmHWM:")?, server.status("Threads:")?);
    println!(
        "{RUNS} runs: {before:.2} s to take in, {peak} at most, {threads} threads, {share:.2}% of a core"
    );

    let runner = Runner::builder().store(open(store)?).build()?;
    let _waits = runner.run(listen::with()).id("there").await;
    send_all("Between two", &runner, "there").await
}

fn main() -> Result<ExitCode> {
    if env::args().nth(1).as_deref() != Some("bench") {
        let program = workflow_cli::Program::new().workflow(idle::workflow());
        return Ok(program.workflow(listen::workflow()).main());
    }
    let folder = env::temp_dir().join(format!("waiting-{}", std::process::id()));
    let store = env::args().nth(2).unwrap_or(format!("{}/runs.db", folder.display()));
    let measured = tokio::runtime::Runtime::new()?.block_on(bench(&store));
    let _ = fs::remove_dir_all(folder);
    measured.map(|()| ExitCode::SUCCESS)
}
