//! The same command line in a process that has left the terminal: for `--detach`, and for a master.

use crate::exit::{Exit, Failure, Outcome};
use crate::{hint::Hints, output, signals::Signals, text::line};
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::process::{self, Command, Stdio};
use std::{env, sync::OnceLock, time::Duration};
use workflow_runtime::{Launch, Runner};

/// It has the id of the process that has started this one to be detached.
const PARENT: &str = "WORKFLOW_DETACHED_BY";
/// Begins the line by which that process is told the run's id.
const STORED: &str = "\0stored ";

/// Whether this is the detached process, which then leaves the terminal. It is settled once,
/// since the parent may go at any time.
fn is_detached() -> Outcome<bool> {
    static KNOWN: OnceLock<bool> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(*known);
    }
    let has_left = system::leave_terminal(env::var(PARENT).ok().and_then(|id| id.parse().ok()))?;
    Ok(*KNOWN.get_or_init(|| has_left))
}

fn again(parent: impl ToString) -> Outcome<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(env::args_os().skip(1)).env(PARENT, parent.to_string());
    // What the run does to a repository is not its master's doing.
    #[cfg(feature = "harness")]
    command.env_remove(workflow_harness::ops::REFLOG_MARKER);
    // The commands that it prints begin with the name that was typed.
    #[cfg(unix)]
    std::os::unix::process::CommandExt::arg0(&mut command, crate::args::program());
    Ok(command)
}

/// Starts the detached process and waits until it has stored the run. Gives `None` in that process.
pub(super) fn spawn(hints: &Hints) -> Outcome<Option<Exit>> {
    if is_detached()? {
        return Ok(None);
    }
    let mut child = again(process::id())?.stdout(Stdio::piped()).spawn()?;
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

/// Has a detached process carry the command out, passes on what that prints, and gives how it
/// ended. Gives `None` in that process. Ending this one ends neither it nor `afterwards`.
///
/// Coding agents end a command's whole tree of processes, so a new session is not enough. A first
/// child starts a keeper and exits, and the orphaned keeper is the detached process's parent.
#[cfg(all(unix, feature = "harness"))]
pub(super) fn follow(afterwards: impl FnOnce() -> Outcome<()>) -> Outcome<Option<Exit>> {
    const ENDED: &str = "\0ended ";
    match env::var(PARENT).as_deref() {
        _ if is_detached()? => return Ok(None),
        Ok("follower") => {
            rustix::process::setsid().map_err(Failure::failed)?;
            again("first child")?.spawn()?;
            return Ok(Some(Exit::Done));
        }
        Ok("first child") => {
            let code = again(process::id())?.status()?.code();
            afterwards().unwrap_or_else(|failure| _ = failure.report());
            return output::print(&format!("{ENDED}{}\n", code.unwrap_or(-1))).map(Some);
        }
        _ => {}
    }
    // One pipe each, so that the run holds nothing of the terminal or of the agent.
    let ((out, out_end), (mut err, err_end)) = (std::io::pipe()?, std::io::pipe()?);
    again("follower")?.stdin(Stdio::null()).stdout(out_end).stderr(err_end).status()?;
    let relay = std::thread::spawn(move || std::io::copy(&mut err, &mut std::io::stderr()));
    let mut code = None;
    for said in BufReader::new(out).lines() {
        match said?.as_str() {
            said if said.starts_with(ENDED) => code = said[ENDED.len()..].parse().ok(),
            said => _ = output::print(&format!("{said}\n"))?,
        }
    }
    let _ = relay.join();
    let exits = [Exit::Done, Exit::Failed, Exit::Usage, Exit::Waiting, Exit::Interrupted];
    let exit = exits.into_iter().find(|it| Some(*it as i32) == code);
    exit.map(Some).ok_or_else(|| Failure::failed("the run's process has died; resume the run"))
}

/// Only Unix has masters.
#[cfg(all(not(unix), feature = "harness"))]
pub(super) fn follow(_: impl FnOnce() -> Outcome<()>) -> Outcome<Option<Exit>> {
    Ok(None)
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
