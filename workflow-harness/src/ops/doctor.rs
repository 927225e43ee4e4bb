//! Alerts. Each is the result of a measurement, and nothing but another measurement clears it.

use super::state::State;
use super::{Ops, Result, Standing, now, word};
use AlertKind::*;
use serde::{Deserialize, Serialize};
use std::fmt;

/// What is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertKind {
    /// A second process runs the master's session, or a retired master lives.
    DuplicateMaster,
    /// A document is outside the places for knowledge, uncommitted or a copy, or lineage was edited.
    UntrackedKnowledge,
    /// Memory is too long, holds more than pointers, or points nowhere.
    MemoryBloat,
    /// A track has two live handoffs, or an active track has an old one.
    StaleHandoff,
    /// An agent tried what takes a person, or a master moved a branch in a role that only reads.
    GateBypass,
    /// A lease is open, and no process attends to it.
    OrphanLease,
    /// The charter's file or the repositories differ from the adopted charter.
    ArchitectureDrift,
    /// The master runs another model than the charter names.
    ModelDrift,
    /// A monitor has outlived its master.
    OrphanMonitor,
    /// The boot text is over its budget.
    ContextOverload,
}

/// Each kind in the order above, whether it takes a person, and its remedy. The size of the boot
/// text comes last, since that text lists the others.
const KINDS: [(AlertKind, bool, &str); 10] = [
    (DuplicateMaster, true, "see which process is the real master, and end the other"),
    (UntrackedKnowledge, false, "promote or commit it, move it to scratch/, or undo the edit"),
    (MemoryBloat, false, "promote long text, and forget pointers that are stale"),
    (StaleHandoff, false, "mark any other file superseded, then run `ops handoff TRACK`"),
    (GateBypass, true, "a person does or undoes it, as is wanted; it lapses after a day"),
    (OrphanLease, false, "resume the run, or stop it"),
    (ArchitectureDrift, true, "undo it, or have a person run `ops adopt`"),
    (ModelDrift, true, "have a person run `ops succeed`, or adopt the model in the charter"),
    (OrphanMonitor, true, "have a person run `ops recover`"),
    (ContextOverload, false, "replace long text with pointers, or park tracks"),
];

/// Something that was measured to be wrong.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Alert {
    /// What is wrong.
    pub kind: AlertKind,
    /// The track that it concerns, if only one.
    pub track: Option<String>,
    /// Who has to act: the master in charge, or `owner` for a person.
    pub owner: String,
    /// Who measured it.
    pub measured_by: String,
    /// When.
    pub measured_at: String,
    /// What was seen.
    pub evidence: String,
    /// What to do.
    pub remedy: String,
}

impl fmt::Display for Alert {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}; {}", word(self.kind).replace('_', " "), self.evidence, self.remedy)
    }
}

impl Ops {
    /// Measures everything, and stores the open alerts for `boot`.
    pub fn doctor(&self) -> Result<Vec<Alert>> {
        let mut edit = self.hold()?;
        // From a sandbox, no alert about other processes can be cleared.
        let is_blind = edit.is_sandboxed(&self.caller)?;
        let is_unseen = |kind| is_blind && matches!(kind, DuplicateMaster | OrphanMonitor);
        edit.alerts.retain(|it| is_unseen(it.kind));
        for (kind, ..) in KINDS.into_iter().filter(|it| !is_unseen(it.0)) {
            let found = self.probe(&edit, kind);
            edit.alerts.extend(found);
        }
        edit.attempts.retain(|_, (_, time)| !super::is_older(time, 1));
        edit.save().map(|()| edit.alerts.clone())
    }

    /// What cannot be measured is not known to be well, so a probe's error is an alert too.
    pub(super) fn probe(&self, state: &State, kind: AlertKind) -> Vec<Alert> {
        let found = match kind {
            DuplicateMaster => self.duplicate_masters(state),
            UntrackedKnowledge => self.untracked_knowledge(state),
            MemoryBloat => self.memory_bloat(state),
            StaleHandoff => self.stale_handoffs(state),
            GateBypass => self.bypasses(state),
            OrphanLease => self.orphan_leases(state),
            ArchitectureDrift => self.architecture_drift(state),
            ModelDrift => Ok(super::probes::model_drift(state)),
            ContextOverload => match self.briefing(state, &state.alerts) {
                Err(error) if error.kind() == super::ErrorKind::Conflict => Err(error),
                // An unreadable file is another probe's finding.
                _ => Ok(Vec::new()),
            },
            OrphanMonitor => super::probes::orphan_monitors(state),
        };
        let (_, takes_a_person, remedy) = KINDS[kind as usize];
        let master = state.standing(Standing::InCharge).filter(|_| !takes_a_person);
        let owner = master.map_or("owner".into(), |it| format!("master {}", state.masters[it].id));
        let found = found.unwrap_or_else(|error| vec![(None, error.to_string())]);
        let alert = |(track, evidence)| Alert {
            kind,
            track,
            owner: owner.clone(),
            measured_by: self.caller.to_string(),
            measured_at: now(),
            evidence,
            remedy: remedy.into(),
        };
        found.into_iter().map(alert).collect()
    }
}
