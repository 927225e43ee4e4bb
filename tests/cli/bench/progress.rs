//! What the display of progress adds to steps that do no work.

use crate::{Bench, median};
use std::process::Stdio;
use workflow_runtime::Result;

pub fn overhead(bench: &Bench) -> Result<()> {
    let run = r#"run fanout --args {"n":100000}"#;
    let mut times = [Vec::new(), Vec::new(), Vec::new()];
    // In turns, so that a slow spell of the machine falls on all three.
    for _ in 0..15 {
        let ways = [("fill 1 100000", Stdio::piped()), (run, Stdio::piped()), (run, terminal()?)];
        for (times, (line, stderr)) in times.iter_mut().zip(ways) {
            bench.forget_runs()?;
            times.push(bench.run_with(line, stderr)?);
        }
    }
    let medians = times.map(|mut times| median(&mut times));
    for (name, time) in ["no display", "lines", "a terminal"].into_iter().zip(medians) {
        let (label, more) = (format!("100,000 steps with {name}"), time / medians[0] - 1.0);
        println!("  {label:60} {time:9.1} ms, {:+.1}%", more * 100.0);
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
    std::thread::spawn(|| std::io::copy(&mut std::fs::File::from(screen), &mut std::io::sink()));
    Ok(device.into())
}

#[cfg(not(unix))]
fn terminal() -> Result<Stdio> {
    Ok(Stdio::inherit())
}
