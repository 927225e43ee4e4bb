//! Times `list`, `show` and the progress display, each as a whole process.
//!
//! ```text
//! cargo run --release -p workflow-cli --no-default-features --features __bench --bin bench-commands
//! ```
//!
//! With the feature `harness`, the argument `boot` times `ops boot` instead.

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, path::Path};
use workflow_runtime::prelude::*;

const RUNS: usize = 10_000;
const STEPS_IN_A_RUN: usize = 100;
const WIDTH: usize = 100_000;
const SAMPLES: usize = 15;

#[step]
async fn work(_: &StepCtx, index: usize) -> Result<String> {
    Ok(format!("{index:-<200}"))
}

#[workflow]
async fn fanout(ctx: &mut Ctx, n: usize) -> Result<usize> {
    ctx.phase("Work");
    Ok(parallel!(ctx, 0..n, async |ctx, index| work(ctx, index).await).await?.all()?.len())
}

fn main() -> Result<ExitCode> {
    match env::args().nth(1).as_deref() {
        which @ (None | Some("boot")) => {
            let folder = env::temp_dir().join(format!("bench-commands-{}", std::process::id()));
            fs::create_dir(&folder)?;
            let measured = match which {
                None => reading(&folder).and_then(|()| progress(&folder)),
                Some(_) => boot(&folder),
            };
            fs::remove_dir_all(folder)?;
            measured?;
        }
        Some("fill") => library(RUNS, STEPS_IN_A_RUN)?,
        Some("unwatched") => library(1, WIDTH)?,
        Some(_) => return Ok(workflow_cli::Program::new().workflow(fanout::workflow()).main()),
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs with no observer at all.
#[tokio::main]
async fn library(runs: usize, steps: usize) -> Result<()> {
    let runner = Runner::builder().build()?;
    for _ in 0..runs.div_ceil(100) {
        let start = |_| tokio::spawn(runner.run(fanout::with(steps)).into_future());
        for run in Vec::from_iter((0..runs.min(100)).map(start)) {
            run.await??;
        }
    }
    Ok(())
}

fn time(folder: &Path, line: &str, stderr: Stdio) -> Result<Duration> {
    let mut command = Command::new(env::current_exe()?);
    command.args(line.split(' ')).current_dir(folder).env("TERM", "xterm").stderr(stderr);
    let began = Instant::now();
    let output = command.env_remove("WORKFLOW_STORE").output()?;
    match output.status.success() {
        true => Ok(began.elapsed()),
        false => Err(format!("{line}: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}

/// The least and the median, in milliseconds.
fn spread(mut times: Vec<Duration>) -> [f64; 2] {
    times.sort();
    [times[0], times[times.len() / 2]].map(|time| time.as_secs_f64() * 1000.0)
}

fn reading(folder: &Path) -> Result<()> {
    time(folder, "fill", Stdio::piped())?;
    println!("{RUNS} runs of {STEPS_IN_A_RUN} steps; best and median of {SAMPLES}");
    let lines = ["list", "list --state failed", "list --tag a=b", "list --all", "show fanout:5000"];
    for line in lines.into_iter().chain(["show fanout:5000 p0/7/c0"]) {
        let times = (0..SAMPLES).map(|_| time(folder, line, Stdio::piped()));
        let [best, median] = spread(times.collect::<Result<_>>()?);
        println!("  {line:26} {best:7.1} ms {median:7.1} ms");
    }
    Ok(())
}

#[cfg(feature = "harness")]
fn boot(folder: &Path) -> Result<()> {
    use workflow_harness::ops::{Caller, Flavor, Notes, Ops, TrackState};
    let store = workflow_runtime::Sqlite::open(folder.join(".workflow/runs.db"))?;
    let ops = Ops::new(folder, store, Default::default(), Caller::Person("bench".into()))?;
    ops.init(Flavor::ClaudeCode)?;
    let text = Some("A line of a handoff. ".repeat(20));
    let notes = Notes { objective: text.clone(), next: text, ..Notes::default() };
    for id in (0..200).map(|n| format!("track-{n}")) {
        ops.propose(&id, "Paginate the orders", &[])?;
        ops.advance(&id, TrackState::Active, None)?;
        ops.handoff(&id, &notes)?;
    }
    let times = (0..SAMPLES).map(|_| time(folder, "ops boot", Stdio::piped()));
    let [best, median] = spread(times.collect::<Result<_>>()?);
    println!("200 active tracks with live handoffs; best and median of {SAMPLES}");
    println!("  {:26} {best:7.1} ms {median:7.1} ms", "ops boot");
    Ok(())
}

#[cfg(not(feature = "harness"))]
fn boot(_: &Path) -> Result<()> {
    Err("this needs the feature `harness`".into())
}

fn progress(folder: &Path) -> Result<()> {
    let run = format!(r#"run fanout --args {{"n":{WIDTH}}}"#);
    let (mut unwatched, mut piped, mut drawn) = (Vec::new(), Vec::new(), Vec::new());
    // In turns, so that a slow spell of the machine falls on all three.
    for _ in 0..SAMPLES {
        let fresh = |line, stderr| {
            fs::remove_dir_all(folder.join(".workflow"))?;
            time(folder, line, stderr)
        };
        unwatched.push(fresh("unwatched", Stdio::piped())?);
        piped.push(fresh(&run, Stdio::piped())?);
        drawn.push(fresh(&run, terminal()?)?);
    }
    println!("a fan-out of {WIDTH} steps; best and median of {SAMPLES}");
    let base = spread(unwatched.clone());
    for (name, times) in [("no display", unwatched), ("lines", piped), ("terminal", drawn)] {
        let [best, median] = spread(times);
        let [low, middle] = [best / base[0], median / base[1]].map(|ratio| (ratio - 1.0) * 100.0);
        println!("  {name:26} {best:7.1} ms {median:7.1} ms {low:+6.1}% {middle:+6.1}%");
    }
    Ok(())
}

/// A terminal that reads all that it is sent.
#[cfg(unix)]
fn terminal() -> Result<Stdio> {
    use rustix::fs::{Mode, OFlags};
    use rustix::pty::{self, OpenptFlags};
    let screen = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    pty::grantpt(&screen).and_then(|()| pty::unlockpt(&screen))?;
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let device = rustix::fs::open(pty::ptsname(&screen, [])?, flags, Mode::empty())?;
    std::thread::spawn(|| std::io::copy(&mut fs::File::from(screen), &mut std::io::sink()));
    Ok(device.into())
}

#[cfg(not(unix))]
fn terminal() -> Result<Stdio> {
    Ok(Stdio::inherit())
}
