//! Tells whether a process is the one on record, and ends only that one.

use super::error::{refuse_if, unavailable};
use super::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};
use std::io::{Read, Seek, Write};
use std::time::{Duration, Instant};
use std::{collections::HashSet, process::Command, thread::sleep};
use sysinfo::{
    Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, Signal, System, UpdateKind,
};

const CALL_LIMIT: Duration = Duration::from_secs(30);
/// How long a process has to obey each signal.
const GRACE: Duration = Duration::from_secs(5);

/// A process, identified by all of these together. A name says nothing, and ids are used again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    /// Its id.
    pub pid: u32,
    /// When it started, in seconds since 1970.
    pub started: u64,
    /// Its command line.
    pub command: Vec<String>,
    /// Its working directory.
    pub directory: String,
    /// The machine's name.
    pub machine: String,
}

/// Whether a [`Process`] still runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// Everything matches.
    Alive,
    /// Its id is free, or belongs to a process that started at another time to do something else.
    Gone,
    /// It may or may not be the same process, or it is on another machine.
    Unclear,
}

fn machine() -> String {
    System::host_name().unwrap_or_default()
}

/// A view of processes at one moment.
pub(super) struct Table(System);

impl Table {
    fn of(which: ProcessesToUpdate) -> Result<Self> {
        let mut system = System::new().map_err(unavailable)?;
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_cmd(UpdateKind::Always);
        system.refresh_processes_specifics(which, true, wanted.with_cwd(UpdateKind::Always));
        Ok(Self(system))
    }

    pub fn all() -> Result<Self> {
        Self::of(ProcessesToUpdate::All)
    }

    fn get(&self, pid: u32) -> Option<Process> {
        let process = self.0.process(Pid::from_u32(pid))?;
        let has_ended = matches!(process.status(), ProcessStatus::Zombie | ProcessStatus::Dead);
        let command = process.cmd().iter().map(|it| it.to_string_lossy().into()).collect();
        let directory = process.cwd().map(|it| it.to_string_lossy().into()).unwrap_or_default();
        let started = process.start_time();
        (!has_ended).then(|| Process { pid, started, command, directory, machine: machine() })
    }

    /// The process and its ancestors.
    pub fn line(&self, pid: u32) -> HashSet<u32> {
        let (mut line, mut next) = (HashSet::new(), Some(Pid::from_u32(pid)));
        while let Some(pid) = next.filter(|pid| line.insert(pid.as_u32())) {
            next = self.0.process(pid).and_then(|it| it.parent());
        }
        line
    }

    /// The processes that have a session's id as an argument, as `--resume ID` or `--resume=ID` do.
    pub fn naming(&self, session: &str) -> Vec<Process> {
        let names =
            |word: &std::ffi::OsString| word.to_string_lossy().rsplit('=').next() == Some(session);
        let named = self.0.processes().iter().filter(|(_, it)| it.cmd().iter().any(names));
        named.filter_map(|(pid, _)| self.get(pid.as_u32())).collect()
    }

    pub fn descendants(&self, of: u32) -> Vec<Process> {
        let pids = self.0.processes().keys().map(|pid| pid.as_u32());
        pids.filter(|&pid| pid != of && self.line(pid).contains(&of))
            .filter_map(|pid| self.get(pid))
            .collect()
    }
}

impl Process {
    /// The process that has this id now.
    pub fn of(pid: u32) -> Result<Option<Self>> {
        Ok(Table::of(ProcessesToUpdate::Some(&[Pid::from_u32(pid)]))?.get(pid))
    }

    /// Measures whether it still runs.
    pub fn presence(&self) -> Result<Presence> {
        if self.machine != machine() {
            return Ok(Presence::Unclear);
        }
        Ok(match Self::of(self.pid)? {
            None => Presence::Gone,
            Some(now) if now == *self => Presence::Alive,
            // The start time alone does not settle it: setting the clock shifts it.
            Some(now) if now.started != self.started && now.command != self.command => {
                Presence::Gone
            }
            Some(_) => Presence::Unclear,
        })
    }

    /// Itself as it is now, for when something else vouches that it has only changed its title.
    pub(super) fn renewed(&self) -> Result<Option<Self>> {
        let same = |now: &Self| now.started == self.started && now.machine == self.machine;
        Ok(Self::of(self.pid)?.filter(same))
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_u32(self.pid);
        let table = Table::of(ProcessesToUpdate::Some(&[pid]))?;
        if table.get(self.pid).as_ref() == Some(self) {
            table.0.process(pid).and_then(|it| it.kill_with(signal));
        }
        Ok(())
    }

    /// Ends it and sees that it has ended. In doubt it sends nothing.
    pub(super) fn end(&self) -> Result<()> {
        let (pid, is_unclear) = (self.pid, self.presence()? == Presence::Unclear);
        refuse_if!(is_unclear, conflict, "process {pid} may be another by now; end it yourself");
        for signal in [Signal::Term, Signal::Kill] {
            self.signal(signal)?;
            if until(GRACE, || Ok(self.presence()? == Presence::Gone))? {
                return Ok(());
            }
        }
        Err(unavailable(format_args!("process {pid} could not be ended")))
    }
}

/// Whether the condition came true in time.
pub(super) fn until(limit: Duration, mut met: impl FnMut() -> Result<bool>) -> Result<bool> {
    let began = Instant::now();
    while !met()? {
        if began.elapsed() > limit {
            return Ok(false);
        }
        sleep(Duration::from_millis(5));
    }
    Ok(true)
}

/// How a program ended, and what it wrote to either stream.
pub(super) struct Said {
    pub code: Option<i32>,
    pub text: String,
}

/// Runs an adapter's program. Files stand in for pipes, which a daemon would hold open.
pub(super) fn call(command: &mut Command, input: &str) -> Result<Said> {
    let name = command.get_program().to_string_lossy().into_owned();
    let (mut stdin, mut output) = (tempfile::tempfile()?, tempfile::tempfile()?);
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind())?;
    let child =
        command.stdin(stdin).stdout(output.try_clone()?).stderr(output.try_clone()?).spawn();
    let mut child =
        child.map_err(|error| unavailable(format_args!("cannot run {name}: {error}")))?;
    if !until(CALL_LIMIT, || Ok(child.try_wait()?.is_some()))? {
        child.kill().and_then(|()| child.wait())?;
        return Err(Error::new(ErrorKind::Timeout, format_args!("{name} did not answer in 30s")));
    }
    let mut bytes = Vec::new();
    output.rewind().and_then(|()| output.take(10_000).read_to_end(&mut bytes))?;
    Ok(Said { code: child.wait()?.code(), text: String::from_utf8_lossy(&bytes).trim().into() })
}
