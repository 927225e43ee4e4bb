//! How throughput grows with workers: one fan-out of agent calls, with 8 slots a worker.

#![allow(dead_code, reason = "it shares the tests' helpers")]

mod rig;
#[path = "../../src/postgres.rs"]
mod server;
#[path = "../tests/support.rs"]
mod support;

use std::path::Path;

/// How long a call takes, and how many there are for each worker.
const LOADS: [(u32, u32); 2] = [(200, 240), (2000, 24)];

/// Lets the index behind `temporal activity list` fall behind in a burst.
const LAGGING_INDEX: &str = "history.visibilityProcessorMaxPollRPS=1";

fn main() {
    // `cargo bench` passes `--bench`. A number picks one load.
    let only = std::env::args().find_map(|it| it.parse::<u32>().ok());
    let loads = LOADS.into_iter().filter(|(ms, _)| only.is_none_or(|only| only == *ms));
    let setting = std::env::var_os("PROMPT_INDEX").is_none().then_some(LAGGING_INDEX);
    let (mut rig, mut alone) = (rig::Rig::with_setting(0, 8, setting), [None; 2]);
    let postmaster = std::fs::read_to_string(rig.postgres.folder().join("data/postmaster.pid"));
    let postmaster: u32 = postmaster.unwrap().lines().next().unwrap().parse().unwrap();
    println!(
        "workers  ms a call  calls/s in 3 runs      gain  CPU ms: workers, Temporal, Postgres"
    );
    for workers in [1, 4] {
        (rig.workers.len()..workers).for_each(|_| rig.add_worker(8, &[]));
        rig.workers.iter().for_each(|worker| worker.until_it_says("Working on"));
        let rate = |ms: u32, count: u32| {
            let args = format!(r#"{{"count": {count}, "ms": {ms}}}"#);
            let id = rig.run(&["submit", "naps", "--args", &args]).json();
            f64::from(count) / rig.result(id.as_str().unwrap()).as_f64().unwrap()
        };
        let used = || {
            let ours = rig.workers.iter().map(|it| cpu_ms(it.child.id())).sum();
            [ours, cpu_ms(rig.server.as_ref().unwrap().child.id()), cpu_ms(postmaster)]
        };
        rate(200, 16 * workers as u32);
        for ((ms, each), alone) in loads.clone().zip(&mut alone) {
            let (count, before) = (each * workers as u32, used());
            let mut rates = [(); 3].map(|()| rate(ms, count));
            // What Temporal has put off counts too.
            std::thread::sleep(std::time::Duration::from_secs(2));
            let cpu = [0, 1, 2].map(|it| (used()[it] - before[it]) / f64::from(3 * count));
            rates.sort_by(f64::total_cmp);
            let gain = rates[1] / *alone.get_or_insert(rates[1]);
            println!("{workers:7}  {ms:9}  {rates:5.1?}  {gain:.2}x  {cpu:.1?}");
        }
    }
}

/// The processor time that a process and its children have used, from Linux's `/proc`.
fn cpu_ms(process: u32) -> f64 {
    let folder = Path::new("/proc").join(process.to_string());
    let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap_or_default();
    let (stat, children) = (read("stat"), read(&format!("task/{process}/children")));
    let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(4);
    let own: f64 = ticks.map(|it| it.parse::<f64>().unwrap() * 10.0).sum();
    own + children.split_whitespace().map(|it| cpu_ms(it.parse().unwrap())).sum::<f64>()
}
