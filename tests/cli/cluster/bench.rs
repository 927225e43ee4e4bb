//! How throughput grows with workers: one fan-out of agent calls, with 8 slots a worker.

#![allow(dead_code, reason = "it shares the tests' helpers")]

mod rig;
#[path = "../../src/postgres.rs"]
mod server;
#[path = "../tests/support.rs"]
mod support;

use std::time::Duration;

/// How long a call takes, and how many there are for each worker.
const LOADS: [(u32, u32); 2] = [(200, 120), (2000, 24)];

fn main() {
    let (mut rig, mut alone) = (rig::Rig::new(0, 8), [None; 2]);
    println!("workers  ms a call  calls/s in 3 runs      against one  CPU ms: workers  Temporal");
    for workers in [1, 4] {
        (rig.workers.len()..workers).for_each(|_| rig.add_worker(8, &[]));
        rig.workers.iter().for_each(|worker| worker.until_it_says("Working on"));
        let rate = |ms: u32, count: u32| {
            let args = format!(r#"{{"count": {count}, "ms": {ms}}}"#);
            let id = rig.run(&["submit", "naps", "--args", &args]).json();
            f64::from(count) / rig.result(id.as_str().unwrap()).as_f64().unwrap()
        };
        rate(200, 16 * workers as u32);
        for ((ms, each), alone) in LOADS.into_iter().zip(&mut alone) {
            let cpu = || [rig.workers.iter().map(cpu).sum::<Duration>(), cpu(&rig.server)];
            let (count, before) = (each * workers as u32, cpu());
            let mut rates = [(); 3].map(|()| rate(ms, count));
            let [ours, theirs] =
                [0, 1].map(|it| ((cpu()[it] - before[it]) / (3 * count)).as_secs_f64() * 1e3);
            rates.sort_by(f64::total_cmp);
            let ratio = rates[1] / *alone.get_or_insert(rates[1]);
            println!("{workers:7}  {ms:9}  {rates:5.1?}  {ratio:10.2}x  {ours:15.1}  {theirs:8.1}");
        }
    }
}

/// The processor time that a program has used, from Linux's `/proc`.
fn cpu(program: &support::Started) -> Duration {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", program.child.id())).unwrap();
    let ticks = stat.rsplit(") ").next().unwrap().split(' ').skip(11).take(2);
    Duration::from_millis(ticks.map(|it| it.parse::<u64>().unwrap() * 10).sum())
}
