//! The least that a new master needs to know.

use super::AlertKind::{self, ArchitectureDrift, GateBypass, ModelDrift, StaleHandoff};
use super::error::refuse_if;
use super::handoff::path;
use super::state::State;
use super::{Alert, Caller, Ops, Result, Standing, bullets, joined, word};

/// The probes that need no runs or list of processes. `doctor`'s last word stands for the rest.
const QUICK: [AlertKind; 4] = [StaleHandoff, ArchitectureDrift, ModelDrift, GateBypass];

/// All that a master is told after a compaction, since the rest would give the answers away.
pub(super) const RECALL: &str = "Your context was compacted. Before you look anything up, run \
    `workflow ops recall` and answer it from memory. Then run `workflow ops boot`.\n";

impl Ops {
    /// The charter, role, active tracks, live handoff, pointers, alerts and the form of a task file,
    /// as Markdown. Over the charter's `boot_bytes` it is an error.
    pub fn boot(&self) -> Result<String> {
        let state = self.read()?;
        if state.master(&self.caller).is_some_and(|it| it.owes_recall) {
            return Ok(RECALL.into());
        }
        let mut alerts = Vec::from_iter(QUICK.iter().flat_map(|kind| self.probe(&state, *kind)));
        alerts.extend(state.alerts.iter().filter(|it| !QUICK.contains(&it.kind)).cloned());
        self.briefing(&state, &alerts)
    }

    pub(super) fn briefing(&self, state: &State, alerts: &[Alert]) -> Result<String> {
        let State { charter, role, tracks, .. } = state;
        let you = match (state.master(&self.caller).map(|it| it.standing), &state.succession) {
            _ if matches!(self.caller, Caller::Person(_)) => "This is what a master is told.",
            (Some(Standing::Candidate), _) => "You are the successor. Pass `workflow ops verify`.",
            (Some(Standing::InCharge), None) => "You are the master in charge.",
            (Some(Standing::InCharge), _) => "You are frozen for a succession. Change nothing.",
            _ => "You are not the master, and may only read. A person runs `workflow ops start`.",
        };
        let lock =
            role.locked_by.as_ref().map_or("unlocked".into(), |by| format!("locked by {by}"));
        let duty = charter.roles.get(&role.name).map_or("", |it| &it.duty);
        let mut about = vec![
            format!("{}, {lock}. {duty}", role.name),
            format!("Prohibited: {}", joined(state.prohibited().iter().map(word))),
        ];
        about.extend(role.returns.last().map(|it| format!("Return to: {}", it.0)));
        about.extend(role.handoff.iter().map(|it| format!("Left from {it}")));

        let active = Vec::from_iter(state.active());
        let mut listed = bullets(active.iter().map(|it| format!("{}: {}", it.id, it.title)));
        let others = tracks.values().filter(|it| it.state.is_open()).count() - active.len();
        if others > 0 {
            listed += &format!("\n\nOpen but not active: {others}. See `workflow ops track list`.");
        }
        let in_hand =
            role.track.as_ref().or(active.first().filter(|_| active.len() == 1).map(|it| &it.id));
        let mut handoff = "Each track's is `ops/handoffs/TRACK.md`.".to_owned();
        if let Some(id) = in_hand
            && let Some(text) = self.knowledge.read(&path(id))?
            && super::handoff::Handoff::parse(&text).is_live()
        {
            handoff = text.trim().into();
        }
        let pointers = self.pointers()?;
        // One line a kind, so that a bad day cannot push the text over its budget.
        let kinds = alerts.chunk_by(|a, b| a.kind == b.kind).map(|same| match same.len() - 1 {
            0 => same[0].to_string(),
            more => format!("{}; and {more} more", same[0]),
        });
        let repositories = joined(&charter.repositories);
        let sections = [
            ("Charter", format!("Repositories: {repositories}\n\n{}", charter.rules)),
            ("Role", bullets(about)),
            ("Active tracks", listed),
            ("Handoff", handoff),
            ("Pointers", bullets(pointers)),
            ("Alerts", bullets(kinds) + "\n\n`workflow ops doctor` measures them all again."),
        ];
        let mut text = format!("# Workspace, at charter {:.12}\n\n{you}\n", state.revision);
        text.extend(sections.iter().map(|(title, body)| format!("\n# {title}\n\n{body}\n")));
        let sizes = joined(sections.map(|it| format!("{} {}", it.0.to_lowercase(), it.1.len())));
        let (size, most, tasks) = (text.len(), charter.boot_bytes, include_str!("tasks.md"));
        let over = format!("the boot text is {size} bytes and `boot_bytes` is {most}");
        refuse_if!(size > most, conflict, "{over}: {sizes}");
        // The owner's own text has the first claim on the budget.
        Ok(if size + tasks.len() < most { text + "\n" + tasks } else { text })
    }
}
