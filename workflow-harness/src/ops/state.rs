//! The running state: one row of the store, and who may change it.

use super::charter::{CAPABILITIES, Charter};
use super::error::{at, conflict, denied, missing, refuse_if, unavailable};
use super::master::Monitor;
use super::succession::Succession;
use super::{Alert, Caller, Master, Ops, Recall, Result, Role, Standing, Track, now};
use crate::supervise::Capability;
use serde::{Deserialize, Serialize};
use std::ops::{Deref, DerefMut};
use std::{collections::BTreeMap, fs, fs::File};
use workflow_runtime::RunState;
use workflow_runtime::store::{Change, Lease, RunQuery, Write, Written};

/// An agent runtime of its own keeps the row out of every list of runs.
const RUNTIME: &str = "agent:workflow-ops";

/// What agents have tried that was not theirs to do, with who and when.
pub(super) type Attempts = BTreeMap<String, (String, String)>;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct State {
    /// As a person adopted it. The file has no effect until then.
    pub charter: Charter,
    pub revision: String,
    pub role: Role,
    pub tracks: BTreeMap<String, Track>,
    pub masters: Vec<Master>,
    pub monitors: Vec<Monitor>,
    /// While there is one, no master changes anything.
    pub succession: Option<Succession>,
    /// The revision that the latest lineage entry made.
    pub lineage: Option<String>,
    pub recalls: Vec<Recall>,
    pub attempts: Attempts,
    pub alerts: Vec<Alert>,
}

impl State {
    pub fn track(&self, id: &str) -> Result<&Track> {
        self.tracks.get(id).ok_or_else(|| missing(format_args!("there is no track {id:?}")))
    }

    pub fn check_open(&self, id: &str) -> Result<()> {
        refuse_if!(!self.track(id)?.state.is_open(), conflict, "the track {id} has ended");
        Ok(())
    }

    pub fn active(&self) -> impl Iterator<Item = &Track> {
        self.tracks.values().filter(|it| it.state == super::TrackState::Active)
    }

    /// What the current role may not do.
    pub fn prohibited(&self) -> Vec<Capability> {
        let role = self.charter.roles.get(&self.role.name);
        let allows = |it: &Capability| role.is_some_and(|role| role.allow.contains(it));
        CAPABILITIES.into_iter().filter(|it| !allows(it)).collect()
    }

    pub fn standing(&self, standing: Standing) -> Option<usize> {
        self.masters.iter().rposition(|master| master.standing == standing)
    }

    pub fn in_charge(&self) -> Result<usize> {
        let place = self.standing(Standing::InCharge);
        place.ok_or_else(|| conflict("there is no master yet; use `ops start`"))
    }

    /// The place of the caller among the masters.
    pub fn place(&self, caller: &Caller) -> Option<usize> {
        self.masters.iter().position(|it| matches!(caller, Caller::Master(id) if *id == it.id))
    }

    pub fn master(&self, caller: &Caller) -> Option<&Master> {
        self.masters.get(self.place(caller)?)
    }

    /// Whether the caller is a master that cannot see its own process.
    pub fn is_sandboxed(&self, caller: &Caller) -> Result<bool> {
        Ok(self.master(caller).map(Master::presence).transpose()? == Some(super::Presence::Gone))
    }

    /// Why the caller may change nothing, unless it is a person or the master in charge.
    pub fn refusal(&self, caller: &Caller) -> Option<&'static str> {
        Some(match self.master(caller).map(|it| (it.standing, it.owes_recall)) {
            None if matches!(caller, Caller::Person(_)) => return None,
            None => "this agent is not the master; a person starts one with `ops start`",
            Some((Standing::Retired, _)) => "this master has been retired",
            Some((Standing::Candidate, _)) => "pass `ops verify` before you change anything",
            _ if self.succession.is_some() => "this master is frozen while a successor is checked",
            Some((_, true)) => "your context was compacted; answer `ops recall` first",
            Some((_, false)) => return None,
        })
    }
}

/// The state, held for a change. The lock orders this machine's changes, to the files too; the
/// row's epoch refuses a change that raced with another machine's.
pub(super) struct Edit<'a> {
    ops: &'a Ops,
    state: State,
    lease: Option<Lease>,
    _lock: File,
}

impl Ops {
    fn load(&self) -> Result<Option<(State, Lease)>> {
        let (runtime, id) = (Some(RUNTIME.into()), Some(self.runtime.to_string()));
        let row = self.store.runs(&RunQuery { runtime, id, ..RunQuery::default() })?.pop();
        let unreadable =
            |error| unavailable(format!("the workspace's state is unreadable: {error}"));
        row.map(|row| Ok((serde_json::from_str(&row.details).map_err(unreadable)?, row.lease)))
            .transpose()
    }

    pub(super) fn read(&self) -> Result<State> {
        Ok(self.load()?.ok_or_else(no_workspace)?.0)
    }

    /// Holds the state whether or not there is any yet.
    pub(super) fn lock(&self) -> Result<Edit<'_>> {
        let folder = self.root.join(".workflow");
        let lock = fs::create_dir_all(&folder).and_then(|()| File::create(folder.join("ops.lock")));
        let lock = lock.and_then(|file| file.lock().map(|()| file)).map_err(at(&folder))?;
        let (state, lease) = self.load()?.unzip();
        Ok(Edit { ops: self, state: state.unwrap_or_default(), lease, _lock: lock })
    }

    /// Holds the state for a measurement, which anyone may record.
    pub(super) fn hold(&self) -> Result<Edit<'_>> {
        Some(self.lock()?).filter(Edit::exists).ok_or_else(no_workspace)
    }

    /// Holds the state for a person, or for the master in charge unless it is frozen.
    pub(super) fn edit(&self) -> Result<Edit<'_>> {
        let edit = self.hold()?;
        edit.refusal(&self.caller).map_or(Ok(edit), |why| Err(denied(why)))
    }

    /// Holds the state for something that takes a person.
    pub(super) fn decide(&self, action: &str) -> Result<Edit<'_>> {
        let mut edit = self.hold()?;
        edit.require_person(action).map(|()| edit)
    }
}

fn no_workspace() -> super::Error {
    missing("this store has no workspace; run `ops init`, or name the store and runtime that do")
}

impl Edit<'_> {
    pub fn exists(&self) -> bool {
        self.lease.is_some()
    }

    /// Call it before any other change: an agent's attempt is saved for `doctor` to report.
    pub fn require_person(&mut self, action: &str) -> Result<()> {
        if let Caller::Person(_) = self.ops.caller {
            self.state.attempts.remove(action);
            return Ok(());
        }
        self.state.attempts.insert(action.into(), (self.ops.caller.to_string(), now()));
        self.save()?;
        Err(denied(format_args!("only a person may {action}; ask the owner")))
    }

    pub fn save(&mut self) -> Result<()> {
        let json = serde_json::to_string(&self.state).map_err(unavailable)?;
        let changes = vec![Change::State(RunState::Completed, json)];
        let write = match self.lease {
            Some(lease) => Write::Claim(lease, changes),
            None => {
                let id = Some(self.ops.runtime.to_string());
                Write::Create { runtime: RUNTIME.into(), workflow: "ops".into(), id, changes }
            }
        };
        let Some(Written::Owner(row)) = self.ops.store.commit(&[write])?.pop() else {
            return Err(conflict("the workspace was changed from elsewhere meanwhile; try again"));
        };
        self.lease = Some(row.lease);
        Ok(())
    }
}

impl Deref for Edit<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Edit<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}
