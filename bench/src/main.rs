//! What the runtime is measured against. The workspace's `bench` program starts this one in place
//! of itself when `BENCH_PROGRAM` names it, so both sides are sampled and checked by the same code.

mod engine;
mod floor;
mod workloads;

use serde_json::json;
use std::time::Duration;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One timed workload. The sampler refuses it unless both counts are right.
struct Report {
    wall: Duration,
    /// The sum of the lengths of the steps' results.
    bytes: usize,
    /// The steps whose body ran.
    executed: usize,
}

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let ["child", place, store, workload, n] = Vec::from_iter(args.iter().map(String::as_str))[..]
    else {
        return Err("this program is started by bench/compare.py".into());
    };
    let print = |Report { wall, bytes, executed }| {
        let (wall, peak) = (wall.as_secs_f64(), peak_mb());
        let report =
            json!({"wall_s": wall, "bytes": bytes, "executed": executed, "peak_rss_mb": peak});
        println!("{report}");
    };
    match store.split_once(':') {
        // It prints before the runtime shuts down, which `cold` would otherwise time.
        Some(("durare", store)) => tokio::runtime::Runtime::new()?
            .block_on(async { engine::time(place, store, workload, n.parse()?).await.map(print) }),
        Some(("floor", store)) => floor::time(place, store, workload, n.parse()?).map(print),
        _ => Err(format!("{store} starts with neither durare: nor floor:").into()),
    }
}

/// What every step returns.
fn payload(index: usize) -> String {
    format!("{index:-<200}")
}

/// Only Linux reports it.
fn peak_mb() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<f64>().ok()? / 1024.0)
}
