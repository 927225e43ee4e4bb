//! The measurements behind the alerts. None changes anything.

use super::knowledge::markdown;
use super::master::Monitor;
use super::process::{Process, Table};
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
            let doubles = master.doubles(&state.masters, &table).into_iter().map(|it| it.pid);
            found.extend(doubles.map(|it| format!("process {it} also runs the session {session}")));
        }
        for master in state.masters.iter().filter(|it| it.standing == Standing::Retired) {
            if let Some(Process { pid, .. }) = &master.process
                && master.presence()? == Presence::Alive
            {
                let generation = master.generation;
                found.push(format!("retired generation {generation} lives as process {pid}"));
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
        let mut loose = self.knowledge.uncommitted()?;
        loose.retain(|it| is_placed(it) && it != charter::FILE);
        found.extend(loose.iter().map(|it| format!("ops/{it} is not committed")));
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
        let fault =
            |it: &memory::Pointer| Some(self.check_target(state, it).err()?.context(&it.key));
        Ok(general(pointers.iter().filter_map(fault).map(|it| it.to_string())))
    }

    pub(super) fn stale_handoffs(&self, state: &State) -> Result<Findings> {
        let (mut found, days) = (Vec::new(), state.charter.handoff_days);
        for (id, live) in self.live_handoffs()? {
            let is_active = state.tracks.get(&id).is_some_and(|it| it.state == TrackState::Active);
            let measured = live[0].1.field("Measured").unwrap_or("an unknown time");
            let evidence = if live.iter().any(|it| it.0 != handoff::path(&id)) {
                let files = joined(live.iter().map(|it| &it.0));
                format!("{id} has a live handoff outside its own file: {files}")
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
        for track in &tracks {
            for it in track.dispatches.iter().filter(|it| it.state == Some(RunState::Interrupted)) {
                let evidence = format!("the run {} is unfinished and has no process", it.run);
                found.push((Some(track.id.clone()), evidence));
            }
        }
        Ok(found)
    }

    pub(super) fn architecture_drift(&self, state: &State) -> Result<Findings> {
        let adopted = &state.charter;
        let new = &(&self.repositories()? - &adopted.repositories) - &adopted.ignore;
        let new = new.iter().map(|it| format!("the repository {it} is not in the charter"));
        let edit = format!("ops/charter.md differs from what was adopted: {:.12}", state.revision);
        Ok(general(new.chain((self.written_charter()? != *adopted).then_some(edit))))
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
    let both = seen.zip(state.charter.master.model.as_ref());
    let drift = both.filter(|(seen, named)| !seen.contains(*named));
    general(drift.map(|(seen, it)| format!("the master runs {seen}, and the charter names {it}")))
}

pub(super) fn orphan_monitors(state: &State) -> Result<Findings> {
    let mut found = Vec::new();
    for Monitor { name, owner, process: process @ Process { pid, .. } } in &state.monitors {
        let mut acting = state.masters.iter().filter(|it| it.standing != Standing::Retired);
        let owner = acting.find(|it| it.id == *owner).map(|it| it.presence()).transpose()?;
        if owner.is_none_or(|it| it == Presence::Gone) && process.presence()? != Presence::Gone {
            found.push(format!("the monitor {name} lives as process {pid} without its master"));
        }
    }
    Ok(general(found))
}
