//! Mirrors tracks to an outside tracker. The store stays the record.

use super::state::Edit;
use super::{Error, ErrorKind, Ops, Result, Track, handoff, now, process};
use serde_json::json;
use std::{path::Path, process::Command};

/// An outside tracker.
pub trait Ledger: Send + Sync {
    /// Makes the tracker's entry for this track match it. An error cancels the change, and the
    /// same track may be given again.
    fn mirror(&self, track: &Track) -> Result<()>;
}

/// A program that gets each track's state and pointers as JSON on stdin.
struct Program<'a>(&'a str, &'a [String], &'a Path);

impl Ledger for Program<'_> {
    fn mirror(&self, track: &Track) -> Result<()> {
        let Track { id, title, state, reason, repositories, .. } = track;
        let entry = json!({
            "id": id, "title": title, "state": state, "reason": reason, "repositories": repositories,
            "handoff": format!("ops/{}", handoff::path(id)),
            "runs": Vec::from_iter(track.dispatches.iter().map(|it| &it.run)),
        });
        let mut command = Command::new(self.0);
        let said = process::call(command.args(self.1).current_dir(self.2), &format!("{entry}\n"))?;
        // The codes of sysexits.h.
        let kind = match said.code {
            Some(0) => return Ok(()),
            Some(66) => ErrorKind::NotFound,
            Some(67) => ErrorKind::AuthenticationRequired,
            Some(73) => ErrorKind::Conflict,
            Some(77) => ErrorKind::PermissionDenied,
            _ => ErrorKind::Unavailable,
        };
        Err(Error::new(kind, format_args!("{} failed: {}", self.0, said.text)))
    }
}

impl Ops {
    /// Saves a changed track, unless the tracker refuses it.
    pub(super) fn put(&self, edit: &mut Edit, mut track: Track) -> Result<Track> {
        track.updated = now();
        let mirrored = match (&self.ledger, edit.charter.ledger.split_first()) {
            (Some(ledger), _) => ledger.mirror(&track),
            (None, Some((name, words))) => Program(name, words, &self.root).mirror(&track),
            (None, None) => Ok(()),
        };
        mirrored
            .map_err(|error| error.context("the ledger was not updated, so nothing changed"))?;
        edit.tracks.insert(track.id.clone(), track.clone());
        edit.save().map(|()| track)
    }
}
