//! Where a master runs: in tmux, or as a plain process.

use super::error::{at, invalid, unavailable};
use super::process::{Said, call, until};
use super::{Presence, Process, Result};
use serde::{Deserialize, Serialize};
use std::process::{Command, Stdio};
use std::{ffi::OsString, fs, path::Path, time::Duration};

/// Starts a program that outlives the caller, and finds it again.
pub trait Terminal: Send + Sync {
    /// Starts the program.
    fn open(&self, launch: &Launch) -> Result<Handle>;
    /// Looks, and changes nothing. If it cannot look, that is an error and never [`Link::Gone`].
    fn inspect(&self, handle: &Handle) -> Result<Link>;
    /// Tries to reach a terminal that is [`Link::Unreachable`]. It starts nothing.
    fn reconnect(&self, _handle: &Handle) -> Result<()> {
        Ok(())
    }
    /// The shell command with which a person gets to it.
    fn attach(&self, handle: &Handle) -> String;
}

/// A program to start.
#[derive(Debug)]
#[non_exhaustive]
pub struct Launch<'a> {
    /// A name that nothing else has.
    pub name: &'a str,
    /// The program and its arguments: at least two words, which no shell reads.
    pub command: &'a [String],
    /// Where it runs.
    pub directory: &'a Path,
    /// What to add to its environment.
    pub variables: &'a [(OsString, OsString)],
}

/// What a [`Terminal`] needs to find a program again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    /// The program's process id.
    pub pid: u32,
    /// The daemon that holds its terminal, if there is one.
    pub daemon: Option<Process>,
    /// The terminal's own note, such as a socket's path.
    pub address: String,
}

/// How a program's terminal stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// It runs the program, and somebody is looking at it.
    Attached,
    /// It runs the program.
    Detached,
    /// Its daemon lives but does not answer.
    Unreachable,
    /// It no longer runs the program.
    Gone,
    /// The program never had one, so only its process tells.
    Headless,
}

/// A tmux server for each master, on a socket of its own: the master then gets the caller's
/// environment and not some older server's, and nobody else's sessions are ever touched.
pub(super) struct Tmux;

fn tmux(handle: &Handle, words: &[&str]) -> Result<Said> {
    call(Command::new("tmux").args(["-S", &handle.address]).args(words), "")
}

impl Terminal for Tmux {
    fn open(&self, launch: &Launch) -> Result<Handle> {
        let mut command = Command::new("tmux");
        command.current_dir(launch.directory).envs(launch.variables.iter().cloned());
        command.args(["-u", "-L", launch.name, "new-session", "-d", "-s", "master", "-P", "-F"]);
        command.args(["#{pane_pid} #{pid} #{socket_path}", "--"]);
        // Tmux can lose the output of a program that ends while the server is still starting.
        command.args(["sh", "-c", r#"tmux wait-for ready; exec "$0" "$@""#]);
        // To tmux, a word that ends in `;` ends the command.
        let escape =
            |word: &String| word.strip_suffix(';').map_or(word.clone(), |it| format!("{it}\\;"));
        command.args(launch.command.iter().map(escape));
        // Its last words would go with the pane, so they are left where `Plain` has its log.
        let keep = format!("tail -c 2000 > #{{q:session_path}}/.workflow/{}.log", launch.name);
        let said =
            call(command.args([";", "pipe-pane", &keep, ";", "wait-for", "-S", "ready"]), "")?;
        let read = || {
            let (pid, rest) = said.text.lines().last()?.split_once(' ')?;
            let (daemon, address) = rest.split_once(' ')?;
            Some((pid.parse().ok()?, daemon.parse().ok()?, address.into()))
        };
        let failed = || unavailable(format_args!("tmux failed: {}", said.text));
        let (pid, daemon, address) = read().ok_or_else(failed)?;
        Ok(Handle { pid, daemon: Process::of(daemon)?, address })
    }

    fn inspect(&self, handle: &Handle) -> Result<Link> {
        let daemon = handle.daemon.as_ref().map(Process::presence).transpose()?;
        if daemon.is_none_or(|it| it == Presence::Gone) {
            return Ok(Link::Gone);
        }
        let format = "#{pane_pid} #{pane_dead} #{session_attached}";
        let said = tmux(handle, &["list-panes", "-a", "-F", format])?;
        let living = format!("{} 0 ", handle.pid);
        Ok(match (said.code, said.text.lines().find_map(|line| line.strip_prefix(&living))) {
            (Some(0), Some("0")) => Link::Detached,
            (Some(0), Some(_)) => Link::Attached,
            (Some(0), None) => Link::Gone,
            _ => Link::Unreachable,
        })
    }

    /// On SIGUSR1 the server makes its socket again, which a cleaner of `/tmp` may have removed.
    fn reconnect(&self, handle: &Handle) -> Result<()> {
        handle.daemon.iter().try_for_each(|daemon| daemon.signal(sysinfo::Signal::User1))?;
        until(Duration::from_secs(5), || Ok(self.inspect(handle)? != Link::Unreachable)).map(drop)
    }

    fn attach(&self, handle: &Handle) -> String {
        shlex::try_join(["tmux", "-S", &handle.address, "attach"]).unwrap_or_default()
    }
}

/// A process in the background, whose output goes to a file.
pub(super) struct Plain;

impl Terminal for Plain {
    fn open(&self, launch: &Launch) -> Result<Handle> {
        let (program, words) = launch.command.split_first().ok_or_else(|| invalid("no command"))?;
        let path = launch.directory.join(format!(".workflow/{}.log", launch.name));
        let log = fs::File::create(&path).map_err(at(&path))?;
        let mut command = Command::new(program);
        command.args(words).current_dir(launch.directory).envs(launch.variables.iter().cloned());
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let mut child =
            command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        let pid = child.id();
        std::thread::spawn(move || child.wait());
        Ok(Handle { pid, daemon: None, address: path.to_string_lossy().into() })
    }

    fn inspect(&self, _: &Handle) -> Result<Link> {
        Ok(Link::Headless)
    }

    fn attach(&self, handle: &Handle) -> String {
        shlex::try_join(["tail", "-f", &handle.address]).unwrap_or_default()
    }
}
