//! Keeps one runner going on SQLite under random faults, stops and kills, and checks that nothing
//! is lost, repeated or leaked. It reads Linux's `/proc`.
//!
//! ```sh
//! cargo run -p workflow-cli-tests --bin soak -- SECONDS [SEED]
//! ```
//!
//! This process, the keeper, plays the operator and lives throughout. It shares the store with two
//! workers, which it kills. The seed chooses the runs and the faults; timing still varies.

mod gauge;
mod keeper;
mod ledger;
mod work;

use gauge::Gauges;
use keeper::Keeper;
use std::time::{Duration, Instant};
use workflow_runtime::prelude::*;

/// After each round every run is completed, checked and deleted, and the process is measured.
const LONGEST_ROUND: Duration = Duration::from_secs(20);

fn main() -> Result<()> {
    std::panic::set_hook(Box::new(|panic| {
        if panic.payload_as_str() != Some(work::INJECTED) {
            eprintln!("{panic}");
            std::process::exit(101);
        }
    }));
    let mut tokio = tokio::runtime::Builder::new_multi_thread();
    let tokio = tokio.worker_threads(2).thread_keep_alive(ms(200)).enable_all().build()?;
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["worker", seed] => tokio.block_on(worker(seed.parse()?)),
        [seconds] => tokio.block_on(soak(seconds.parse()?, fastrand::u64(..1 << 32))),
        [seconds, seed] => tokio.block_on(soak(seconds.parse()?, seed.parse()?)),
        _ => Err("usage: soak SECONDS [SEED]".into()),
    }
}

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Takes up what the dead have left, and starts runs of its own until it is killed.
async fn worker(seed: u64) -> Result<()> {
    // The pipe closes if the keeper dies first.
    std::thread::spawn(|| {
        let _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1);
    });
    let runner = work::runner(seed)?;
    work::expected(runner.recover().await)?;
    for _ in 0..3 {
        work::expected(work::launch(&runner).await)?;
        tokio::time::sleep(ms(work::roll(1000))).await;
    }
    std::future::pending().await
}

async fn soak(seconds: u64, seed: u64) -> Result<()> {
    // It is kept after a failure.
    let folder = tempfile::Builder::new().prefix("soak-").tempdir()?.keep();
    println!("seed {seed}, in {}", folder.display());
    std::env::set_current_dir(&folder)?;
    ["ledger", "scratch"].into_iter().try_for_each(std::fs::create_dir)?;
    std::fs::write("descendants", "")?;

    let (mut keeper, mut rounds) = (Keeper::new(work::runner(seed)?), Vec::<Gauges>::new());
    let (began, length) = (Instant::now(), Duration::from_secs(seconds));
    while rounds.len() < 2 || began.elapsed() < length {
        keeper.round(LONGEST_ROUND.min(length / 3)).await?;
        let gauges = Gauges::at_rest(rounds.first()).await?;
        println!("{:4} s {gauges:?}", began.elapsed().as_secs());
        rounds.push(gauges);
    }
    println!("{:?}", keeper.tally);
    gauge::check_memory(&rounds)?;
    keeper.runner.shutdown(ms(0)).await.or_else(|it| work::expected::<()>(Err(it)).map(drop))?;
    Ok(std::fs::remove_dir_all(folder)?)
}
