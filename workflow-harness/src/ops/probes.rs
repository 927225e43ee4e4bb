//! The measurements behind the alerts. None changes anything.

use super::knowledge::markdown;
use super::process::Table;
use super::state::State;
use super::{FOLDER, Ops, Presence, Result, Standing, TrackState};
use super::{charter, handoff, is_older, joined, memory, succession};
use std::collections::BTreeMap;
use workflow_runtime::RunState;

/// Evidence, each with the track that it concerns.
type Findings = Vec<(Option<String>, String)>;

/// Files that agents and people expect at a root.
const ENTRY_FILES: [&str; 3] = ["README.md", "AGENTS.md", "CLAUDE.md"];

fn general(evidence: impl IntoIterator<Item = String>) -> Findings {
    evidence.into_iter().map(|it| (None, it)).collect()
}

impl Ops {
    pub(super) fn duplicate_masters(&self, state: &State) -> Result<Findings> {
        if state.masters.is_empty() {
            return Ok(Vec::new());
        }
        let (table, mut found) = (Table::all()?, Vec::new());
        let latest = BTreeMap::from_iter(state.masters.iter().map(|it| (&it.session, it)));
        for (session, master) in latest {
            let doubles = master.doubles(&state.masters, &table).into_iter();
            found.extend(
                doubles.map(|it| format!("process {} also runs the session {session}", it.pid)),
            );
        }
        for master in state.masters.iter().filter(|it| it.standing == Standing::Retired) {
            if let Some(process) = &master.process
                && process.presence()? == Presence::Alive
            {
                found.push(format!(
                    "retired generation {} lives as process {}",
                    master.generation, process.pid
                ));
            }
        }
        Ok(general(found))
    }

    pub(super) fn untracked_knowledge(&self, state: &State) -> Result<Findings> {
        let skip = |path: &str| {
            path == FOLDER
                || path.ends_with("node_modules")
                || ENTRY_FILES.contains(&path)
                || state.charter.ignore.contains(path)
                || self.root.join(path).join(".git").exists()
        };
        let mut strays = markdown(&self.root, "", &skip)?;
        let is_placed = |path: &String| {
            [charter::FILE, memory::FILE, succession::LINEAGE, "README.md"].contains(&path.as_str())
                || path.starts_with("handoffs/")
                || path.starts_with("knowledge/")
        };
        let inner = self.knowledge.list("")?.into_iter().filter(|it| !is_placed(it));
        strays.extend(inner.map(|it| format!("ops/{it}")));
        let mut found =
            Vec::from_iter(strays.iter().map(|it| format!("{it} is not where knowledge is kept")));
        let loose = self
            .knowledge
            .uncommitted()?
            .into_iter()
            .filter(|it| is_placed(it) && it != charter::FILE);
        found.extend(loose.map(|it| format!("ops/{it} is not committed")));
        let mut seen = BTreeMap::new();
        for (path, text) in self.documents()? {
            let first = seen.insert(memory::phrases(&text), path.clone());
            found.extend(first.map(|first| format!("ops/{path} is a copy of ops/{first}")));
        }
        found.extend(self.intact_lineage(state).err().map(|it| it.to_string()));
        Ok(general(found))
    }

    pub(super) fn memory_bloat(&self, state: &State) -> Result<Findings> {
        let pointers = self.pointers()?;
        memory::check(state, &pointers)?;
        let broken = pointers
            .iter()
            .filter_map(|it| Some(self.check_target(state, it).err()?.context(&it.key)));
        Ok(general(broken.map(|it| it.to_string())))
    }

    pub(super) fn stale_handoffs(&self, state: &State) -> Result<Findings> {
        let (mut found, days) = (Vec::new(), state.charter.handoff_days);
        for (id, live) in self.live_handoffs()? {
            let is_active = state.tracks.get(&id).is_some_and(|it| it.state == TrackState::Active);
            let measured = live[0].1.field("Measured").unwrap_or("an unknown time");
            let evidence = if live.iter().any(|it| it.0 != handoff::path(&id)) {
                format!(
                    "{id} has a live handoff outside its own file: {}",
                    joined(live.iter().map(|it| &it.0))
                )
            } else if is_active && is_older(measured, days) {
                format!("the handoff of {id} dates from {measured}, over {days} days ago")
            } else {
                continue;
            };
            found.push((Some(id), evidence));
        }
        Ok(found)
    }

    pub(super) fn orphan_leases(&self, state: &State) -> Result<Findings> {
        let mut tracks =
            Vec::from_iter(state.tracks.values().filter(|it| it.state.is_open()).cloned());
        self.measure(&mut tracks)?;
        let mut found = Vec::new();
        for track in tracks {
            let orphans =
                track.dispatches.iter().filter(|it| it.state == Some(RunState::Interrupted));
            let evidence =
                orphans.map(|it| format!("the run {} is unfinished and has no process", it.run));
            found.extend(evidence.map(|it| (Some(track.id.clone()), it)));
        }
        Ok(found)
    }

    pub(super) fn architecture_drift(&self, state: &State) -> Result<Findings> {
        let adopted = &state.charter;
        let new = &(&self.repositories()? - &adopted.repositories) - &adopted.ignore;
        let mut found = Vec::from_iter(
            new.iter().map(|it| format!("the repository {it} is not in the charter")),
        );
        if self.written_charter()? != *adopted {
            found.push(format!(
                "ops/charter.md differs from the adopted revision {:.12}",
                state.revision
            ));
        }
        Ok(general(found))
    }

    pub(super) fn bypasses(&self, state: &State) -> Result<Findings> {
        let mut all = self.trespasses(state)?;
        all.extend(state.attempts.clone());
        let recent = all.iter().filter(|(_, (_, time))| !is_older(time, 1));
        Ok(general(recent.map(|(what, (who, time))| format!("at {time}, {who} tried to {what}"))))
    }
}

pub(super) fn model_drift(state: &State) -> Findings {
    let seen = state.standing(Standing::InCharge).and_then(|it| state.masters[it].model.as_ref());
    let drift = seen
        .zip(state.charter.master.model.as_ref())
        .filter(|(seen, named)| !seen.contains(*named));
    general(
        drift.map(|(seen, named)| format!("the master runs {seen}, and the charter names {named}")),
    )
}

pub(super) fn orphan_monitors(state: &State) -> Result<Findings> {
    let mut found = Vec::new();
    for monitor in &state.monitors {
        let owner = state
            .masters
            .iter()
            .find(|it| it.id == monitor.owner && it.standing != Standing::Retired);
        let owner = owner.map(|it| it.presence()).transpose()?;
        if owner.is_none_or(|it| it == Presence::Gone)
            && monitor.process.presence()? != Presence::Gone
        {
            let (name, pid) = (&monitor.name, monitor.process.pid);
            found.push(format!(
                "the monitor {name} lives as process {pid}, and its master does not"
            ));
        }
    }
    Ok(general(found))
}
