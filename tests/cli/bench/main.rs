//! Times the commands at sizes far beyond their usual ones, each as a whole process.
//!
//! ```text
//! cargo run --release -p workflow-cli-tests --features bench --bin bench-commands [GROUP..]
//! ```
//!
//! The processes are this program again, with `BENCH_CHILD` set.

mod cases;
mod harness;
mod program;
mod progress;

use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};
use workflow_runtime::Result;

const CHILD: &str = "BENCH_CHILD";
/// A case is repeated this often, or for this long if that comes first.
const SAMPLES: (usize, Duration) = (9, Duration::from_secs(3));

type Group = fn(&Bench) -> Result<()>;

const GROUPS: [(&str, Group); 9] = [
    ("store", cases::store),
    ("large", cases::large),
    ("gates", cases::gates),
    ("sizes", cases::sizes),
    ("scripts", cases::scripts),
    ("shapes", cases::shapes),
    ("progress", progress::overhead),
    ("supervise", harness::supervise),
    ("ops", harness::ops),
];

fn main() -> Result<ExitCode> {
    if env::var_os(CHILD).is_some() {
        return program::main();
    }
    let (wanted, names) = (Vec::from_iter(env::args().skip(1)), GROUPS.map(|it| it.0));
    if let Some(unknown) = wanted.iter().find(|it| !names.contains(&it.as_str())) {
        return Err(format!("there is no group {unknown}; there is {}", names.join(", ")).into());
    }
    for (name, group) in GROUPS {
        if wanted.is_empty() || wanted.iter().any(|it| it == name) {
            println!("{name}");
            group(&Bench { folder: tempfile::tempdir()? })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

struct Bench {
    folder: tempfile::TempDir,
}

impl Bench {
    fn write(&self, name: &str, text: impl AsRef<[u8]>) -> Result<()> {
        Ok(fs::write(self.folder.path().join(name), text)?)
    }

    fn script(&self, body: &str) -> Result<()> {
        self.write("job.js", format!("export const meta = {{ name: 'job' }}\n{body}"))
    }

    fn forget_runs(&self) -> Result<()> {
        let store = self.folder.path().join(".workflow");
        Ok(if store.exists() { fs::remove_dir_all(store) } else { Ok(()) }?)
    }

    /// Runs a command line, which must complete or wait for a person.
    fn run(&self, line: &str) -> Result<Duration> {
        self.run_with(line, Stdio::piped())
    }

    fn run_with(&self, line: &str, stderr: Stdio) -> Result<Duration> {
        let mut command = Command::new(env::current_exe()?);
        command.args(line.split(' ')).current_dir(&self.folder).stderr(stderr).env_clear();
        command.envs([(CHILD, "1"), ("TERM", "xterm"), ("PATH", &env::var("PATH")?)]);
        let began = Instant::now();
        let output = command.env("HOME", self.folder.path()).stdout(Stdio::null()).output()?;
        match output.status.code() {
            Some(0 | 3) => Ok(began.elapsed()),
            _ => Err(format!("{line}: {}", String::from_utf8_lossy(&output.stderr)).into()),
        }
    }

    /// Times a command that changes nothing that matters to it.
    fn time(&self, line: &str) -> Result<()> {
        self.measure(line, || self.run(line))
    }

    /// Times a command on an empty store.
    fn time_fresh(&self, label: &str, line: &str) -> Result<()> {
        self.measure(label, || self.forget_runs().and_then(|()| self.run(line)))
    }

    fn measure(&self, label: &str, mut sample: impl FnMut() -> Result<Duration>) -> Result<()> {
        let (began, mut times) = (Instant::now(), Vec::new());
        while times.len() < SAMPLES.0 && began.elapsed() < SAMPLES.1 {
            times.push(sample()?);
        }
        println!("  {label:60} {:9.1} ms, median of {}", median(&mut times), times.len());
        Ok(())
    }
}

/// In milliseconds.
fn median(times: &mut [Duration]) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1000.0
}
