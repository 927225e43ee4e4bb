//! Finds the worktree, or else the saved work, for a step that goes on from its recorded turns.

use super::{
    site::{Note, Site},
    snapshot::{Fate, Snapshot},
};
use std::{fs, path::Path};
use workflow_runtime::ext::{self, Session};
use workflow_runtime::{Changes, Result, StepCtx};

const SAVED: &str = "the work that was saved. Your latest edits may be missing, and so may every \
    file that git ignores";
const UNSAVED: &str = "the files that you started with, and none of your edits";

/// Takes over the worktree that a session has left, if that is still there.
pub(super) fn take_up(site: &Site, session: &Session, ctx: &StepCtx) -> Result<Option<Note>> {
    let is_own = |note: &Note| note.session.as_ref() == Some(&session.id);
    let Some(note) = site.notes()?.into_iter().find(is_own) else { return Ok(None) };
    let git_dir = match note.git_dir() {
        Some(git_dir) if git_dir.is_dir() => git_dir,
        // Git has forgotten it, so its files can be neither saved nor called worthless.
        Some(_) => {
            ctx.log(format_args!("{} is no longer a worktree, and is left alone", note.path));
            return site.forget(&note).map(|()| None);
        }
        None => return site.remove(&note).map(|()| None),
    };
    // Every process of the step is gone, so a lock is one that a killed git has left.
    for lock in ["index.lock", "HEAD.lock", "sandbox/index.lock", "sandbox/HEAD.lock"] {
        let _ = fs::remove_file(git_dir.join(lock));
    }
    if note.in_use.as_ref() != Some(&git_dir) {
        // The repository has moved.
        site.git().holding(site.lock()?).bytes(&["worktree", "repair", &note.path])?;
    }
    let (key, epoch, in_use) = (ctx.key().to_owned(), ext::epoch(ctx), Some(git_dir));
    let mut note = Note { key, epoch, in_use, is_at_rest: false, has_gone_on: true, ..note };
    let is_latest = session.directory.as_ref().is_none_or(|it| it.starts_with(&note.path));
    if !is_latest && note.notice_for(session).is_none() {
        ctx.log("the step has worked on another machine since, and goes on without those edits");
        note.notice = Some(notice(&note, SAVED, session));
    }
    site.write(&note).map(|()| Some(note))
}

/// Plans a worktree for a session that has lost its own, or is a fork's. Gives the commit of as much
/// of its work as can be found.
pub(super) fn plan_anew(
    site: &Site,
    prefix: &str,
    start: Changes,
    session: &Session,
    ctx: &StepCtx,
) -> Result<(Note, Option<String>)> {
    let depth = Path::new(prefix).components().count();
    let lost = session.directory.as_deref().and_then(|it| it.ancestors().nth(depth));
    let (git, mut saved) = (site.git(), None);
    if let Some((note, reference)) = lost.and_then(|path| site.trace(path)) {
        // A parent that was killed has saved nothing, and its worktree is not the fork's to change.
        let unsaved = note.filter(|note| !note.is_at_rest);
        let taken = unsaved.and_then(|note| Snapshot::take(site, &note, Fate::Kept).ok().flatten());
        saved = taken.map_or_else(|| git.commit(&reference), |it| Ok(Some(it.commit)))?;
    }
    if let Some(path) = lost.filter(|_| saved.is_none()) {
        // The process may have been killed between removing the worktree and storing the result.
        let results = site.results(path, &session.id)?;
        saved = results.first().map(|it| git.require_commit(it)).transpose()?;
    }
    let saved = match saved {
        Some(it) if it != start.commit && git.is_ancestor(&start.commit, &it)? => Some(it),
        _ => None,
    };
    // Another machine that has had the step must not find its own worktree at the latest path.
    let note = site.note(start, lost.filter(|_| saved.is_some()), ctx)?;
    let from = match &saved {
        Some(commit) => format!("the work that was saved in {}", &commit[..12]),
        None => "its first commit, as no work was saved".into(),
    };
    ctx.log(format_args!("the step does not have its earlier worktree, so it goes on from {from}"));
    let notice = Some(notice(&note, if saved.is_some() { SAVED } else { UNSAVED }, session));
    Ok((Note { session: Some(session.id.clone()), notice, has_gone_on: true, ..note }, saved))
}

fn notice(note: &Note, content: &str, session: &Session) -> (u32, String) {
    let text = format!(
        "Your earlier checkout is lost. You now work in the one at {}, which has {content}. Look at \
         the files before you rely on them, and make again the edits that are missing.",
        note.path
    );
    (session.turns, text)
}
