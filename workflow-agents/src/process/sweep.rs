//! Finds and kills a tree of processes, by descent and by a mark in their environment.

use super::{GRACE, Scratch};
use crate::error::unavailable;
use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};
use sysinfo::{Pid, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind};
use workflow_runtime::Result;

/// Codex hides variables with `KEY`, `SECRET` or `TOKEN` in their names from its tools.
const PREFIX: &str = "WORKFLOW_TREE_";

/// How long a process may take to die. One that is stuck in the kernel, or is another user's, does not.
const PATIENCE: Duration = Duration::from_secs(4);

/// An environment variable that the processes of one tree inherit. Each tree has its own name, so
/// that a workflow which an agent runs adds to the marks and does not replace them.
#[derive(Clone)]
pub(crate) struct Mark {
    pub name: String,
    /// Whose the tree is, for a later attempt at the run to read.
    pub value: String,
}

impl Mark {
    pub fn new(run: &str, epoch: u64) -> Self {
        let name = format!("{PREFIX}{}_{:016X}", std::process::id(), fastrand::u64(..));
        Self { name, value: format!("{run}.{epoch}") }
    }

    /// Kills the tree, all but its `root`, which has to live on to adopt the orphans that this makes.
    pub(super) fn end(&self, root: Option<u32>) -> Result<()> {
        kill_all(|name, _| name == self.name, root.map(Pid::from_u32), Duration::ZERO)
    }
}

/// Kills what a run has started on this machine in any attempt but the `current` one, and removes
/// the files that it was given.
pub(crate) fn end_earlier_workers(run: &str, current: Option<u64>) -> Result<()> {
    let earlier = |value: &str| {
        value.split_once('.').is_some_and(|(of, epoch)| {
            of == run && current.is_none_or(|now| epoch.parse().is_ok_and(|then: u64| then < now))
        })
    };
    // Their reapers have told them to stop, and a coding agent that is let do so saves its session.
    let grace = if cfg!(unix) { GRACE } else { Duration::ZERO };
    kill_all(|_, value| earlier(value), None, grace).map_err(|error| {
        unavailable(format_args!("an earlier attempt's workers may still live: {error}"))
    })?;
    Scratch::sweep(earlier);
    Ok(())
}

/// Kills those that have not ended within `grace`. It looks again after each round, since a process
/// can fork between being seen and being killed.
fn kill_all(
    is_mark: impl Fn(&str, &str) -> bool,
    spare: Option<Pid>,
    grace: Duration,
) -> Result<()> {
    let (began, mut pause) = (Instant::now(), Duration::from_micros(500));
    loop {
        let mut system = System::new()?;
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_environ(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
        let mut living = Vec::new();
        for id in members(&system, &is_mark, spare).into_iter().filter(|&id| Some(id) != spare) {
            let Some(process) = system.process(id) else { continue };
            let is_dead = matches!(process.status(), ProcessStatus::Zombie | ProcessStatus::Dead);
            // What looks like a zombie may still have threads.
            if is_dead || began.elapsed() >= grace {
                process.kill();
            }
            if !is_dead {
                living.push(id.as_u32());
            }
        }
        if living.is_empty() {
            return Ok(());
        }
        if began.elapsed() > grace + PATIENCE {
            return Err(format!("the processes {living:?} could not be ended").into());
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

/// The `root`, the marked processes, and all their descendants; but never this process.
fn members(
    system: &System,
    is_mark: impl Fn(&str, &str) -> bool,
    root: Option<Pid>,
) -> HashSet<Pid> {
    let mut children = HashMap::<_, Vec<_>>::new();
    let mut unvisited = Vec::from_iter(root);
    for (&id, process) in system.processes() {
        // On Windows an orphan keeps its dead parent's id, which a younger process may have by now.
        let is_older =
            |id| system.process(id).is_some_and(|it| it.start_time() <= process.start_time());
        let parent = process.parent().filter(|&id| !cfg!(windows) || is_older(id));
        children.entry(parent).or_default().push(id);
        let mut variables = process.environ().iter().filter_map(|it| it.to_str()?.split_once('='));
        if variables.any(|(name, value)| name.starts_with(PREFIX) && is_mark(name, value)) {
            unvisited.push(id);
        }
    }
    let mut members = HashSet::new();
    while let Some(id) = unvisited.pop() {
        if id.as_u32() != std::process::id() && members.insert(id) {
            unvisited.extend(children.remove(&Some(id)).unwrap_or_default());
        }
    }
    members
}
