//! `--detach`: the same command line, in a process that has left the terminal.

use crate::exit::{Exit, Failure, Outcome};
use crate::{hint::Hints, output, signals::Signals, text::line};
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::{env, time::Duration};
use workflow_runtime::{Launch, Runner};

/// It has the id of the process that has started this one to be detached.
const PARENT: &str = "WORKFLOW_DETACHED_BY";
/// Begins the line by which that process is told the run's id.
const STORED: &str = "\0stored ";

/// Starts the detached process and waits until it has stored the run. Gives `None` in that process.
pub(super) fn spawn(hints: &Hints) -> Outcome<Option<Exit>> {
    if system::leave_terminal(env::var(PARENT).ok().and_then(|id| id.parse().ok()))? {
        return Ok(None);
    }
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(PARENT, process::id().to_string());
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    for said in child.stdout.take().into_iter().flat_map(|out| BufReader::new(out).lines()) {
        let said = said?;
        let Some(id) = said.strip_prefix(STORED) else {
            output::print(&format!("{said}\n"))?;
            continue;
        };
        let (follow, stop) =
            (hints.command("show", &[id], "--follow"), hints.command("stop", &[id], ""));
        let (name, process) = (line(id, 256), child.id());
        output::note(format_args!("{name} goes on in process {process}."));
        output::note(format_args!("To follow it: {follow}\nTo stop it: {stop}"));
        return output::json(&id).map(Some);
    }
    // It has said why.
    Ok(Some(if child.wait()?.code() == Some(Exit::Usage as i32) {
        Exit::Usage
    } else {
        Exit::Failed
    }))
}

/// Stays with the run until it ends, so that a decision or a message wakes it.
pub(super) async fn attend(runner: &Runner, launch: Launch<Value>) -> Outcome {
    let (mut signals, run) = (Signals::listen()?, launch.background().await?);
    // Its parent may have gone.
    let _ = writeln!(system::close_streams()?, "{STORED}{}", run.id());
    let grace = tokio::select! {
        _ = run.into_future() => Duration::ZERO,
        () = signals.next() => Duration::MAX,
    };
    tokio::select! {
        ended = runner.shutdown(grace) => ended?,
        () = signals.next() => runner.shutdown(Duration::ZERO).await?,
    }
    Ok(Exit::Done)
}

#[cfg(unix)]
mod system {
    use super::{Failure, Outcome};
    use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
    use std::{fs::File, io, os::fd::AsFd};

    /// Gives false unless `parent` is this process's. Its own children inherit the variable.
    pub fn leave_terminal(parent: Option<u32>) -> Outcome<bool> {
        let is_child = parent == Some(std::os::unix::process::parent_id());
        if is_child {
            rustix::process::setsid().map_err(Failure::failed)?;
        }
        Ok(is_child)
    }

    /// Gives what was stdout. Whoever reads that or stderr to its end must not have to wait for the run.
    pub fn close_streams() -> io::Result<File> {
        let stdout = io::stdout().as_fd().try_clone_to_owned()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
        Ok(stdout.into())
    }
}

#[cfg(not(unix))]
mod system {
    use super::{Failure, Outcome};

    pub fn leave_terminal(_: Option<u32>) -> Outcome<bool> {
        Err(Failure::usage("--detach needs Linux or macOS; here, let `serve` host the run"))
    }

    pub fn close_streams() -> std::io::Result<std::io::Stdout> {
        Ok(std::io::stdout())
    }
}
