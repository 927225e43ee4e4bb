//! Tracks: lines of work that outlast sessions and leases.

use super::charter::inside;
use super::error::{conflict, refuse_if};
use super::work::Dispatch;
use super::{Notes, Ops, Progress, Result, Work, check_id, joined, one_line, word};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, fmt};

/// Where a track stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TrackState {
    /// It waits for a person to activate it.
    Proposed,
    /// The only state that dispatches.
    Active,
    /// It waits for something outside.
    Blocked,
    /// It is set aside until a stated condition holds.
    Parked,
    /// Its last leases are being settled. It dispatches no more.
    Closing,
    /// It is done and accepted.
    Closed,
    /// It will not be done.
    Cancelled,
}

impl TrackState {
    /// The states that can follow directly.
    pub fn next(self) -> &'static [Self] {
        use TrackState::*;
        match self {
            Proposed | Blocked | Parked => &[Active, Cancelled],
            Active => &[Blocked, Parked, Closing, Cancelled],
            Closing => &[Closed],
            Closed | Cancelled => &[],
        }
    }

    pub(super) fn is_open(self) -> bool {
        !self.next().is_empty()
    }
}

impl fmt::Display for TrackState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&word(self))
    }
}

/// A line of work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Track {
    /// Its id.
    pub id: String,
    /// What it is for.
    pub title: String,
    /// Where it stands.
    pub state: TrackState,
    /// What blocks it, when to resume it, or why it was cancelled.
    pub reason: Option<String>,
    /// The only repositories that its tasks may be in.
    pub repositories: Vec<String>,
    /// When it last changed.
    pub updated: String,
    pub(super) dispatches: Vec<Dispatch>,
    /// Why a person gave up each `RUN/TASK`.
    pub(super) dropped: BTreeMap<String, String>,
}

impl Ops {
    /// Every track, by id.
    pub fn tracks(&self) -> Result<Vec<Track>> {
        Ok(self.read()?.tracks.into_values().collect())
    }

    /// A track, and its tasks as they stand in their runs.
    pub fn track(&self, id: &str) -> Result<(Track, Vec<Work>)> {
        let mut track = self.read()?.track(id)?.clone();
        self.measure([&mut track])?;
        let work = track.work();
        Ok((track, work))
    }

    /// Makes a proposed track in some of the charter's repositories.
    pub fn propose(&self, id: &str, title: &str, repositories: &[String]) -> Result<Track> {
        check_id(id)?;
        let mut edit = self.edit()?;
        // Its handoff's file must be its own on a disk that ignores case.
        let is_taken = edit.tracks.keys().any(|it| it.to_lowercase() == id.to_lowercase());
        refuse_if!(is_taken, conflict, "there is a track {id} already, in this case or another");
        let repositories: Vec<_> =
            repositories.iter().map(|it| inside(it)).collect::<Result<_>>()?;
        let known = &edit.charter.repositories;
        for it in &repositories {
            let (is_known, all) = (known.contains(it), joined(known));
            refuse_if!(!is_known, invalid, "the charter has no repository {it}; it has {all}");
        }
        let track = Track {
            id: id.into(),
            title: one_line("a title", title)?,
            state: TrackState::Proposed,
            reason: None,
            repositories,
            updated: String::new(),
            dispatches: Vec::new(),
            dropped: BTreeMap::new(),
        };
        self.put(&mut edit, track)
    }

    /// Moves a track to a [next](TrackState::next) state. Blocking, parking and cancelling need a
    /// `reason`, and the first activation takes a person.
    pub fn advance(&self, id: &str, to: TrackState, reason: Option<&str>) -> Result<Track> {
        use TrackState::*;
        let mut edit = self.edit()?;
        let mut track = edit.track(id)?.clone();
        let (from, next) = (track.state, joined(track.state.next()));
        let leaps = !from.next().contains(&to);
        refuse_if!(leaps, conflict, "{id} is {from} and cannot become {to}; next can be: {next}");
        if (from, to) == (Proposed, Active) {
            edit.require_person(&format!("activate the track {id}"))?;
        }
        let needed = match to {
            Blocked => Some("what blocks it"),
            Parked => Some("the condition to resume on"),
            Cancelled => Some("the reason to cancel"),
            _ => None,
        };
        track.reason = needed.map(|what| one_line(what, reason.unwrap_or_default())).transpose()?;
        self.measure([&mut track])?;
        let (open, unaccepted) = (track.those(Progress::Open), track.those(Progress::Unaccepted));
        let (is_early, open) = (!to.is_open() && !open.is_empty(), joined(open));
        refuse_if!(is_early, conflict, "{id} has open leases: {open}; finish or stop their runs");
        if matches!(to, Closing | Closed) && !unaccepted.is_empty() {
            let other = if to == Closing { "dispatch it again" } else { "resume its run" };
            let (tasks, how) = (joined(unaccepted), format!("{other}, or have a person drop it"));
            return Err(conflict(format_args!("{id} has unaccepted work: {tasks}; {how}")));
        }
        track.state = to;
        let has_handoff = self.knowledge.read(&super::handoff::path(id))?.is_some();
        let handoff = (has_handoff || to == Parked)
            .then(|| self.compose(&edit, &track, &Notes::default(), &self.heads([&track])?));
        let handoff = handoff.transpose()?;
        if !to.is_open() && edit.role.track.as_deref() == Some(id) {
            edit.role.track = None;
        }
        let track = self.put(&mut edit, track)?;
        handoff.into_iter().try_for_each(|it| self.file(&[(id, it)]))?;
        Ok(track)
    }

    /// Gives up an unaccepted task, so that its track can close. It takes a person.
    pub fn drop_task(&self, id: &str, task: &str, reason: &str) -> Result<Track> {
        let mut edit = self.decide(&format!("drop the task {task}"))?;
        let mut track = edit.track(id)?.clone();
        self.measure([&mut track])?;
        let mut works = track.those(Progress::Unaccepted);
        works.retain(|it| it.task == task);
        refuse_if!(works.is_empty(), missing, "{id} has no unaccepted task {task:?}");
        let reason = format!("{}: {}", self.caller, one_line("a reason", reason)?);
        track.dropped.extend(works.iter().map(|it| (it.name(), reason.clone())));
        self.put(&mut edit, track)
    }
}
