//! Times the engine. Each sample is a new process on a new store under `$TMPDIR`.
//!
//! ```sh
//! cargo run --release -p workflow-tests --bin bench                        # every workload
//! cargo run --release -p workflow-tests --bin bench -- sqlite fanout 1000  # one sample, as JSON
//! cargo run --release -p workflow-tests --bin bench -- features            # the rest, at 3 sizes
//! ```
//!
//! `BENCH_PROGRAM` names another program to sample in place of this one: see `bench/README.md`.

mod features;
mod workloads;

use futures_util::future::try_join_all;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use workflow_runtime::prelude::*;
use workloads::{Probe, fanout, seq, staged};

const USAGE: &str = "usage: bench [features [NAME] | sqlite|relaxed|memory|postgres seq|fanout|pipeline|replay|runs|cold N]";
const SAMPLES: usize = 5;
const SUITE: &[(&str, &str, usize)] = &[
    ("sqlite", "seq", 1000),
    ("sqlite", "seq", 10_000),
    ("relaxed", "seq", 1000),
    ("memory", "seq", 100_000),
    ("sqlite", "fanout", 1000),
    ("sqlite", "fanout", 10_000),
    ("sqlite", "fanout", 100_000),
    ("sqlite", "pipeline", 200),
    ("sqlite", "replay", 1000),
    ("sqlite", "runs", 1000),
    ("sqlite", "cold", 1),
];

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => suite(),
        ["features", ref only @ ..] => features::table(&only.join(" ")),
        [store, workload, n] => sample(store, workload, n.parse()?).map(|row| println!("{row}")),
        ["child", path, store, workload, n] => child(path, store, workload, n.parse()?),
        _ => Err(USAGE.into()),
    }
}

fn suite() -> Result<()> {
    println!("store    workload        n     median ms   us/step   peak MB");
    for &(store, workload, n) in SUITE {
        let rows: Result<Vec<_>> = (0..SAMPLES).map(|_| sample(store, workload, n)).collect();
        let rows = rows?;
        let [wall, step, peak] = ["wall_s", "us_per_step", "peak_rss_mb"].map(|field| {
            let mut values: Vec<_> = rows.iter().filter_map(|row| row[field].as_f64()).collect();
            values.sort_by(f64::total_cmp);
            values.get(SAMPLES / 2).copied().unwrap_or(f64::NAN)
        });
        println!("{store:8} {workload:9} {n:7} {:13.2} {step:9.2} {peak:9.1}", wall * 1e3);
    }
    Ok(())
}

fn sample(store: &str, workload: &str, n: usize) -> Result<Value> {
    let folder = tempfile::tempdir()?;
    let server = store.ends_with("postgres").then(workflow_tests::PostgresServer::start);
    let place = server.as_ref().map_or(folder.path().join("runs.db"), |it| it.url().into());
    let program = std::env::var_os("BENCH_PROGRAM").unwrap_or(std::env::current_exe()?.into());
    let spawn = |workload: &str| -> Result<(Option<Value>, f64)> {
        let start = Instant::now();
        let mut child = Command::new(&program)
            .arg("child")
            .arg(&place)
            .args([store, workload, &n.to_string()])
            .stdout(Stdio::piped())
            .spawn()?;
        let line = BufReader::new(child.stdout.take().ok_or("no output")?).lines().next();
        let seconds = start.elapsed().as_secs_f64();
        child.wait()?;
        Ok((line.transpose()?.map(|line| serde_json::from_str(&line)).transpose()?, seconds))
    };
    let (steps, to_execute) = match workload {
        "pipeline" | "runs" => (3 * n, 3 * n),
        "replay" => spawn("crash").map(|_| (n, 1))?,
        "cold" => spawn("cold").map(|_| (n, n))?,
        _ => (n, n),
    };
    let (report, since_exec) = spawn(workload)?;
    let report = report.ok_or("the workload failed")?;
    if report["bytes"] != 200 * steps || report["executed"] != to_execute {
        return Err(format!("wrong result: {report}").into());
    }
    let wall = report["wall_s"].as_f64().filter(|_| workload != "cold").unwrap_or(since_exec);
    let (peer, store) = store.split_once(':').unwrap_or(("workflow", store));
    Ok(json!({
        "peer": peer, "store": store, "workload": workload, "n": n, "wall_s": wall,
        "us_per_step": wall * 1e6 / steps as f64, "peak_rss_mb": report["peak_rss_mb"],
    }))
}

#[tokio::main]
async fn child(path: &str, store: &str, workload: &str, n: usize) -> Result<()> {
    let mut start = Instant::now();
    let die_in = n.checked_sub(1).filter(|_| workload == "crash");
    let probe: &'static Probe = Box::leak(Box::new(Probe { die_in, ..Probe::default() }));
    let runner = Runner::builder().provide(probe);
    let runner = match store {
        "sqlite" => runner.store(Sqlite::open(path)?),
        "relaxed" => runner.store(Sqlite::open(path)?.relax_sync()?),
        "memory" => runner.store(Memory::new()),
        #[cfg(feature = "postgres")]
        "postgres" => runner.store(workflow_runtime::Postgres::connect(path)?),
        _ => return Err(USAGE.into()),
    }
    .build()?;
    if !matches!(workload, "crash" | "replay" | "cold") {
        runner.run(seq::with(1)).await?;
        probe.executed.store(0, Relaxed);
        start = Instant::now();
    }

    let bytes = match workload {
        "seq" | "crash" | "replay" => runner.run(seq::with(n)).id("main").await?,
        "cold" => runner.run(seq::with(n)).await?,
        "fanout" => runner.run(fanout::with(n)).id("main").await?,
        "pipeline" => runner.run(staged::with(n)).id("main").await?,
        "runs" => {
            try_join_all((0..100).map(|lane| small_runs(&runner, lane, n))).await?.iter().sum()
        }
        _ => return Err(USAGE.into()),
    };
    let (wall, executed) = (start.elapsed().as_secs_f64(), probe.executed.load(Relaxed));
    let report =
        json!({"wall_s": wall, "bytes": bytes, "executed": executed, "peak_rss_mb": peak_mb()});
    println!("{report}");
    Ok(())
}

async fn small_runs(runner: &Runner, lane: usize, n: usize) -> Result<usize> {
    let mut bytes = 0;
    for run in (lane..n).step_by(100) {
        bytes += runner.run(seq::with(3)).id(format!("run-{run}")).await?;
    }
    Ok(bytes)
}

/// Only Linux reports it.
fn peak_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<f64>().ok()? / 1024.0)
}
