//! Starting and ending masters and their monitors.

use super::error::{invalid, refuse_if, unavailable};
use super::process::{Table, until};
use super::state::Edit;
use super::terminal::Plain;
use super::{Handle, Launch, Link, MASTER_MARK, Ops, Presence, Process, Result, Terminal};
use super::{REFLOG_MARKER, flat, joined, now};
use serde::{Deserialize, Serialize};
use std::io::{Read, Seek, SeekFrom};
use std::{fs::File, time::Duration};
use workflow_runtime::ext::AGENT_MARKER;

/// How long a program must live to count as started. Launchers `exec` within that time.
const SETTLE: Duration = Duration::from_millis(500);

/// One start of a master agent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Master {
    /// Names this start, and marks its environment.
    pub id: String,
    /// Counts successions from 1. A resume keeps it.
    pub generation: u32,
    /// The agent's session.
    pub session: String,
    /// What it may do.
    pub standing: Standing,
    /// Whether this start resumed a session.
    pub resumed: bool,
    /// Who started it.
    pub by: String,
    /// When.
    pub since: String,
    /// The kind of its terminal.
    pub terminal: String,
    /// Its terminal, once that is open.
    pub handle: Option<Handle>,
    /// Its process, once that runs.
    pub process: Option<Process>,
    /// Where the agent says that it keeps its session.
    pub transcript: Option<String>,
    /// The model that the agent says it runs.
    pub model: Option<String>,
    /// Whether its context has been compacted since it last answered [`Ops::recall`].
    #[serde(default)]
    pub owes_recall: bool,
}

/// What a master may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It acts, unless a succession has frozen it.
    InCharge,
    /// It reads and answers the challenge.
    Candidate,
    /// Nothing.
    Retired,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Monitor {
    pub name: String,
    /// The id of its master.
    pub owner: String,
    pub process: Process,
}

/// A version 4 UUID, which is what Claude Code takes for a session's id.
fn new_id() -> String {
    let hex = |digits: usize| format!("{:016x}", fastrand::u64(..))[..digits].to_owned();
    format!("{}-{}-4{}-a{}-{}", hex(8), hex(4), hex(3), hex(3), hex(12))
}

impl Master {
    /// Processes that name its session, other than itself, its children and the terminals'
    /// daemons. The daemon of an earlier start lives on while a person has a window open in it.
    pub(super) fn doubles(&self, all: &[Master], table: &Table) -> Vec<Process> {
        let daemons =
            Vec::from_iter(all.iter().filter_map(|it| it.handle.as_ref()?.daemon.as_ref()));
        let (own, me) = (self.process.as_ref().map(|it| it.pid), std::process::id());
        let mut named = table.naming(&self.session);
        named.retain(|it| it.pid != me && !daemons.contains(&it));
        named.retain(|it| own.is_none_or(|own| !table.line(it.pid).contains(&own)));
        named
    }

    /// One whose start was cut short may be running with nothing on record.
    pub(super) fn presence(&self) -> Result<Presence> {
        self.process.as_ref().map_or(Ok(Presence::Unclear), Process::presence)
    }
}

impl Ops {
    /// Every master so far, oldest first.
    pub fn masters(&self) -> Result<Vec<Master>> {
        Ok(self.read()?.masters)
    }

    /// The shell command with which a person gets to a master.
    pub fn attach(&self, master: &Master) -> Option<String> {
        Some(self.terminals.get(&master.terminal)?.attach(master.handle.as_ref()?))
    }

    /// Starts the workspace's first master. It takes a person.
    pub fn start(&self) -> Result<Master> {
        let mut edit = self.decide("start a master")?;
        let how = "use `ops recover` or `ops succeed`";
        refuse_if!(edit.in_charge().is_ok(), conflict, "there is a master already; {how}");
        let master = self.launch(&mut edit, Standing::InCharge, None)?;
        self.tend_monitors(&mut edit).map(|()| master)
    }

    pub(super) fn terminal_named(&self, name: &str) -> Result<&dyn Terminal> {
        let known = || joined(self.terminals.keys());
        let unknown = || invalid(format!("there is no terminal {name:?}; there is {}", known()));
        self.terminals.get(name).map(|it| &**it).ok_or_else(unknown)
    }

    pub(super) fn link(&self, master: &Master) -> Result<Link> {
        let terminal = self.terminal_named(&master.terminal)?;
        master.handle.as_ref().map_or(Ok(Link::Gone), |handle| terminal.inspect(handle))
    }

    /// Starts a master, or resumes the session of the one at `resuming`. The intent is stored
    /// first, so that no race or crash can start it twice.
    pub(super) fn launch(
        &self,
        edit: &mut Edit,
        standing: Standing,
        resuming: Option<usize>,
    ) -> Result<Master> {
        let (program, id) = (edit.charter.master.clone(), new_id());
        let terminal = self.terminal_named(&program.terminal)?;
        let earlier = resuming.map(|place| edit.masters[place].clone());
        let in_charge = edit.standing(Standing::InCharge).map(|it| edit.masters[it].generation);
        let master = Master {
            generation: earlier.as_ref().map_or(in_charge.unwrap_or(0) + 1, |it| it.generation),
            session: earlier.as_ref().map_or(&id, |it| &it.session).clone(),
            transcript: earlier.and_then(|it| it.transcript),
            id: id.clone(),
            standing,
            resumed: resuming.is_some(),
            by: self.caller.to_string(),
            since: now(),
            terminal: program.terminal.clone(),
            handle: None,
            process: None,
            model: None,
            owes_recall: false,
        };
        let words = if master.resumed { &program.resume } else { &program.start };
        let words = Vec::from_iter(words.iter().map(|it| it.replace("{session}", &master.session)));
        resuming.into_iter().for_each(|place| edit.masters[place].standing = Standing::Retired);
        let place = edit.masters.len();
        edit.masters.push(master);
        edit.save()?;

        // An agent can take a second to find fault with its options. A successor has to prove itself.
        let settle = if standing == Standing::InCharge { SETTLE * 4 } else { SETTLE };
        let opened = self.open(terminal, &id, &format!("{MASTER_MARK}{id}"), &words, settle);
        match &opened {
            Ok((handle, process)) => {
                let master = &mut edit.masters[place];
                (master.handle, master.process) = (Some(handle.clone()), Some(process.clone()));
            }
            // It may have started all the same, so it stays on record as unclear.
            Err(error) if error.kind() == super::ErrorKind::Timeout => {}
            Err(_) => {
                edit.masters[place].standing = Standing::Retired;
                resuming.into_iter().for_each(|place| edit.masters[place].standing = standing);
            }
        }
        edit.save()?;
        opened.map(|_| edit.masters[place].clone())
    }

    fn open(
        &self,
        terminal: &dyn Terminal,
        id: &str,
        mark: &str,
        words: &[String],
        settle: Duration,
    ) -> Result<(Handle, Process)> {
        // Through `env`, so that a window which a person opens beside it is not marked.
        let marks = [AGENT_MARKER, REFLOG_MARKER].map(|name| format!("{name}={mark}"));
        let command = [&["env".into()], &marks[..], words].concat();
        let (name, variables) = (format!("workflow-{id:.8}"), &self.variables);
        let launch = Launch { name: &name, command: &command, directory: &self.root, variables };
        let handle = terminal.open(&launch)?;
        let is_launcher = |it: Process| it.command.contains(&command[1]);
        until(SETTLE * 20, || Ok(!Process::of(handle.pid)?.is_some_and(is_launcher)))?;
        until(settle, || Ok(Process::of(handle.pid)?.is_none()))?;
        if let Some(process) = Process::of(handle.pid)? {
            return Ok((handle, process));
        }
        until(SETTLE * 4, || Ok(self.last_words(id).is_some()))?;
        let (command, said) = (words.join(" "), self.last_words(id).unwrap_or("nothing".into()));
        Err(unavailable(format!("`{command}` ended as soon as it started, and said: {said}")))
    }

    /// The end of what a program that has ended left in its terminal's log.
    pub(super) fn last_words(&self, id: &str) -> Option<String> {
        let mut log = File::open(self.root.join(format!(".workflow/workflow-{id:.8}.log"))).ok()?;
        let (start, mut end) = (log.metadata().ok()?.len().saturating_sub(1500), Vec::new());
        log.seek(SeekFrom::Start(start)).and_then(|_| log.read_to_end(&mut end)).ok()?;
        // Each piece begins with a terminal's control sequence, which ends at its first letter.
        let end = format!("m{}", String::from_utf8_lossy(&end));
        let texts = end.split('\x1b').filter_map(|it| Some(it.split_once(char::is_alphabetic)?.1));
        Some(flat(&Vec::from_iter(texts).join(" "))).filter(|it| !it.is_empty())
    }

    /// Ends a master's process, and checks that nothing else runs its session.
    pub(super) fn end(&self, all: &[Master], place: usize) -> Result<()> {
        let master = &all[place];
        if let Some(process) = &master.process {
            let vouched = matches!(self.link(master)?, Link::Attached | Link::Detached);
            process.renewed()?.filter(|_| vouched).as_ref().unwrap_or(process).end()?;
        }
        let mut doubles = Vec::new();
        until(SETTLE * 4, || {
            doubles = master.doubles(all, &Table::all()?);
            Ok(doubles.is_empty())
        })?;
        let pids = joined(doubles.iter().map(|it| it.pid));
        refuse_if!(!doubles.is_empty(), conflict, "process {pids} still runs its session");
        Ok(())
    }

    /// Ends the monitors of masters that are gone, and starts those that the living one lacks.
    pub(super) fn tend_monitors(&self, edit: &mut Edit) -> Result<()> {
        let mut owner = None;
        if let Some(master) = edit.standing(Standing::InCharge).map(|it| &edit.masters[it]) {
            let lives = master.process.is_some() && master.presence()? != Presence::Gone;
            owner = lives.then(|| master.id.clone());
        }
        for monitor in std::mem::take(&mut edit.monitors) {
            let keep = match monitor.process.presence()? {
                Presence::Gone => false,
                Presence::Alive if owner.as_ref() != Some(&monitor.owner) => {
                    let children = Table::all()?.descendants(monitor.process.pid);
                    monitor.process.end()?;
                    // A child that has changed since is left alone, like any process in doubt.
                    children.iter().try_for_each(|it| it.signal(sysinfo::Signal::Kill))?;
                    false
                }
                _ => true,
            };
            edit.monitors.extend(keep.then_some(monitor));
        }
        edit.save()?;
        let Some(owner) = owner else { return Ok(()) };
        for (name, words) in edit.charter.monitors.clone() {
            if !edit.monitors.iter().any(|it| it.name == name && it.owner == owner) {
                let opened = self.open(&Plain, &new_id(), "monitor", &words, SETTLE);
                let failed = format!("the master runs, but the monitor {name} does not");
                let (_, process) = opened.map_err(|error| error.context(failed))?;
                edit.monitors.push(Monitor { name, owner: owner.clone(), process });
                edit.save()?;
            }
        }
        Ok(())
    }
}
