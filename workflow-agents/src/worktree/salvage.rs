//! Clears up the worktrees that steps have left behind, and loses none of their work.

use super::{
    site::{Note, Site},
    snapshot::{Fate, save},
};
use crate::git;
use crate::process::end_earlier_workers;
use std::{collections::HashSet, fs::File};
use workflow_runtime::Result;

/// Ends the workers of earlier attempts, and saves what they had done. Removes every worktree that
/// is not in use, but those of the sessions that may still `go_on`: all, if that is not known.
///
/// The lock is the site's `salvage`, which also keeps a step from taking a worktree up meanwhile.
pub(super) fn salvage(
    site: &Site,
    _lock: &File,
    go_on: &dyn Fn() -> Option<HashSet<String>>,
    report: &dyn Fn(String),
) -> Result<()> {
    // A git that they started may still be making or removing a worktree.
    drop(site.lock()?);
    let mut left = site.notes()?;
    // A later attempt has taken the run over, if a note has a higher epoch.
    let is_left = |note: &Note, now| note.epoch < now || (note.epoch == now && note.is_at_rest);
    left.retain(|note| site.epoch.is_none_or(|now| is_left(note, now)));
    if left.is_empty() {
        return Ok(());
    }
    if left.iter().any(|note| !note.is_at_rest) {
        end_earlier_workers(&site.run_fingerprint, site.epoch)?;
    }
    let go_on = go_on();
    for note in left {
        let is_needed = note
            .session
            .as_ref()
            .is_some_and(|it| go_on.as_ref().is_none_or(|all| all.contains(it)));
        if is_needed && note.is_at_rest {
            continue;
        }
        match save(site, &note, if is_needed { Fate::Kept } else { Fate::Abandoned }, report) {
            Ok(saved) if saved.commit != note.start.commit && !note.is_at_rest => {
                let (key, reference) = (&note.key, site.unfinished_ref(&note));
                report(format!("the interrupted work of step {key} is saved at {reference}"));
            }
            Ok(_) => {}
            Err(error) => report(error.to_string()),
        }
    }
    Ok(())
}

/// The same from outside any step, where there is no log to write to.
pub(super) fn clean_up(sites: &[Site], go_on: &HashSet<String>) -> Result<()> {
    sites.iter().try_for_each(|site| {
        let lock = git::lock(&site.common, "salvage")?;
        super::setup::forget(site);
        salvage(site, &lock, &|| Some(go_on.clone()), &|text| tracing::warn!("{text}"))
    })
}
