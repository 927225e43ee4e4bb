//! The one role that the master acts in.

use super::error::{conflict, refuse_if};
use super::state::Edit;
use super::{Notes, Ops, Result, joined, now, one_line};
use serde::{Deserialize, Serialize};

/// The current role.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Role {
    /// Its name in the charter.
    pub name: String,
    /// Who locked it. While it is locked, only a person changes it.
    pub locked_by: Option<String>,
    /// When it began.
    pub since: String,
    /// The track in hand, whose handoff `boot` prints.
    pub track: Option<String>,
    /// The roles to return to, each with its track, the next one last.
    pub returns: Vec<(String, Option<String>)>,
    /// How the role before it was left.
    pub handoff: Option<String>,
}

/// A change of role.
#[derive(Clone, Debug, Default)]
pub struct Switch {
    /// The new role, or `None` for the one to return to.
    pub to: Option<String>,
    /// What was finished or parked in the old role.
    pub handoff: String,
    /// The track to take in hand, if not the same.
    pub track: Option<String>,
    /// Whether to come back to the old role afterwards.
    pub temporary: bool,
}

impl Ops {
    /// The current role.
    pub fn role(&self) -> Result<Role> {
        Ok(self.read()?.role)
    }

    /// Leaves the role with a handoff, and takes another. A lock stays on.
    pub fn switch(&self, switch: Switch) -> Result<Role> {
        let mut edit = self.edit()?;
        let old = edit.role.clone();
        let mut returns = old.returns.clone();
        let (name, track) = match switch.to {
            Some(name) => (name, old.track.clone()),
            None => returns.pop().ok_or_else(|| conflict("there is no role to return to"))?,
        };
        let (is_known, all) = (edit.charter.roles.contains_key(&name), edit.charter.roles.keys());
        refuse_if!(!is_known, missing, "there is no role {name:?}; there is {}", joined(all));
        if old.locked_by.is_some() && name != old.name {
            edit.require_person(&format!("change the locked role to {name}"))?;
        }
        let note = format!("{}: {}", old.name, one_line("the role's handoff", &switch.handoff)?);
        switch.track.iter().try_for_each(|id| edit.check_open(id))?;
        let is_open = |id: &String| edit.tracks.get(id).is_some_and(|it| it.state.is_open());
        let track = switch.track.or(track).filter(is_open);
        returns.extend(switch.temporary.then(|| (old.name.clone(), old.track.clone())));
        // They are measured from the start of the role, and must not go with it.
        let (trespasses, handoff) = (self.trespasses(&edit)?, Some(note.clone()));
        edit.attempts.extend(trespasses);
        edit.role = Role { name, since: now(), track, returns, handoff, locked_by: old.locked_by };
        if let Some(id) = &old.track {
            self.hand_off(&mut edit, &[id], &Notes { role: Some(note), ..Notes::default() })?;
        }
        saved(edit)
    }

    /// Locks the role, or unlocks it, which takes a person.
    pub fn lock_role(&self, locked: bool) -> Result<Role> {
        let mut edit = if locked { self.edit()? } else { self.decide("unlock the role")? };
        let by = edit.role.locked_by.take().unwrap_or_else(|| self.caller.to_string());
        edit.role.locked_by = locked.then_some(by);
        saved(edit)
    }
}

fn saved(mut edit: Edit) -> Result<Role> {
    edit.save().map(|()| edit.role.clone())
}
