//! Mirrors tracks to an outside tracker. The store stays the record.

use super::state::Edit;
use super::{Error, ErrorKind, Ops, Result, Track, handoff, now, process::call};
use serde_json::json;
use std::process::Command;

/// An outside tracker.
pub trait Ledger: Send + Sync {
    /// Makes the tracker's entry for this track match it. An error cancels the change, and the
    /// same track may be given again.
    fn mirror(&self, track: &Track) -> Result<()>;
}

impl Ops {
    /// Gives the charter's program the track's state and pointers, as JSON on stdin.
    fn mirror(&self, command: &[String], track: &Track) -> Result<()> {
        let Some((name, words)) = command.split_first() else { return Ok(()) };
        let Track { id, title, state, reason, repositories, .. } = track;
        let entry = json!({
            "id": id, "title": title, "state": state, "reason": reason, "repositories": repositories,
            "handoff": format!("ops/{}", handoff::path(id)),
            "runs": Vec::from_iter(track.dispatches.iter().map(|it| &it.run)),
        });
        let mut command = Command::new(name);
        let said = call(command.args(words).current_dir(&self.root), &format!("{entry}\n"))?;
        // The codes of sysexits.h.
        let kind = match said.code {
            Some(0) => return Ok(()),
            Some(66) => ErrorKind::NotFound,
            Some(67) => ErrorKind::AuthenticationRequired,
            Some(73) => ErrorKind::Conflict,
            Some(77) => ErrorKind::PermissionDenied,
            _ => ErrorKind::Unavailable,
        };
        Err(Error::new(kind, format_args!("{name} failed: {}", said.text)))
    }

    /// Saves a changed track, unless the tracker refuses it.
    pub(super) fn put(&self, edit: &mut Edit, mut track: Track) -> Result<Track> {
        track.updated = now();
        let mirrored = match &self.ledger {
            Some(ledger) => ledger.mirror(&track),
            None => self.mirror(&edit.charter.ledger, &track),
        };
        mirrored.map_err(|it| it.context("the ledger was not updated, so nothing changed"))?;
        edit.tracks.insert(track.id.clone(), track.clone());
        edit.save().map(|()| track)
    }
}
