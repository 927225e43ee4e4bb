//! One step's worktree, from its making to its removal, over all executions that go on in it.

use super::{
    going_on::{plan_anew, take_up},
    salvage::salvage,
    site::{Note, Site},
    snapshot::{Fate, save},
};
use crate::git::{self, Git, Repository, blocking};
use futures_util::future::BoxFuture;
use std::{
    fs,
    path::{Path, PathBuf},
};
use workflow_runtime::ext;
use workflow_runtime::{Changes, Result, StepCtx, Workspace};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// What is changed in it is saved.
    Work,
    /// What is changed in it is thrown away.
    Scratch,
}

pub(super) struct Checkout {
    site: Site,
    /// Taken when it is closed.
    note: Option<Note>,
    directory: PathBuf,
    notice: Option<String>,
    ctx: StepCtx,
}

impl Checkout {
    pub async fn open(
        repository: Repository,
        start: Changes,
        purpose: Purpose,
        ctx: &StepCtx,
    ) -> Result<Self> {
        let (site, ctx) = (Site::enter(&repository, ctx).await?, ctx.clone());
        blocking(move || {
            let session = (purpose == Purpose::Work).then(|| ext::session(&ctx)).transpose()?;
            let continued = session.as_ref().filter(|session| session.directory.is_some());
            let mut kept = None;
            if ext::epoch(&ctx) > 1 || continued.is_some() {
                let lock = git::lock(&site.common, "salvage")?;
                let open = || ext::open_sessions(&ctx).ok();
                salvage(&site, &lock, &open, &|text| ctx.log(text))?;
                kept = continued.map(|it| take_up(&site, it, &ctx)).transpose()?.flatten();
            }
            let (note, saved) = match (kept, continued) {
                (Some(note), _) => (note, None),
                (None, Some(session)) => plan_anew(
                    &site,
                    &repository.prefix,
                    resolve(&repository, start)?,
                    session,
                    &ctx,
                )?,
                (None, None) => {
                    let note = site.note(resolve(&repository, start)?, None, &ctx)?;
                    (Note { session: session.as_ref().map(|it| it.id.clone()), ..note }, None)
                }
            };
            let directory = Path::new(&note.path).join(repository.prefix.trim_end_matches('/'));
            let directory = directory.components().collect();
            let notice = continued.and_then(|session| note.notice_for(session));
            // From here on, dropping it clears up.
            let mut checkout = Self { site, note: Some(note.clone()), directory, notice, ctx };
            if note.in_use.is_none() {
                checkout.note = Some(checkout.make(&repository, note, saved)?);
            }
            // The agent may have deleted the very folder that it starts in.
            fs::create_dir_all(&checkout.directory)?;
            Ok(checkout)
        })
        .await
    }

    fn make(&self, repository: &Repository, mut note: Note, saved: Option<String>) -> Result<Note> {
        let (path, commit) = (&note.path, saved.as_ref().unwrap_or(&note.start.commit));
        self.site.write(&note)?;
        // Git may still list a lost worktree at this path.
        let add = ["worktree", "add", "--force", "--detach", "--no-checkout", path, commit];
        repository.git().holding(self.site.lock()?).bytes(&add)?;

        let git = Git::at(path).marked(self.site.mark());
        git.bytes(&["reset", "--hard", "--quiet"])?;
        if saved.is_some() {
            // What the agent had not committed is uncommitted again.
            if git.text(&["log", "-1", "--no-show-signature", "--format=%ae"])? == git::EMAIL {
                git.bytes(&["reset", "--soft", "HEAD^"])?;
            }
        } else if !self.directory.is_dir() {
            return Err(format!("commit {commit} has no directory {}", repository.prefix).into());
        }
        if note.session.is_some() {
            note.in_use = Some(git.text(&["rev-parse", "--absolute-git-dir"])?.into());
            self.site.write(&note)?;
        }
        Ok(note)
    }

    fn finish(&mut self, has_answered: bool) -> Result<Changes> {
        let note = self.note.take().ok_or("the worktree is closed already")?;
        let has_turns = || ext::session(&self.ctx).is_ok_and(|it| it.directory.is_some());
        let can_go_on = note.in_use.is_some() && (note.has_gone_on || has_turns());
        let fate = if can_go_on && !has_answered { Fate::Kept } else { Fate::Final };
        save(&self.site, &note, fate, &|text| self.ctx.log(text))
    }
}

impl Workspace for Checkout {
    fn directory(&self) -> &Path {
        &self.directory
    }

    fn notice(&self) -> Option<String> {
        self.notice.clone()
    }

    fn close(mut self: Box<Self>) -> BoxFuture<'static, Result<Changes>> {
        Box::pin(blocking(move || self.finish(true)))
    }

    fn suspend(mut self: Box<Self>) -> BoxFuture<'static, Result<Changes>> {
        Box::pin(blocking(move || self.finish(false)))
    }
}

impl Drop for Checkout {
    fn drop(&mut self) {
        // If this fails the note stays, and the next attempt tries again.
        let _ = self.finish(false);
    }
}

/// Checks a starting point that may have been written by hand, and names its commits by their ids.
fn resolve(repository: &Repository, mut start: Changes) -> Result<Changes> {
    let git = repository.git();
    let commit = git.require_commit(&start.commit)?;
    start.base =
        if start.base == start.commit { commit.clone() } else { git.require_commit(&start.base)? };
    start.commit = commit;
    // After a move it keeps its old path, by which the workflow tells whose changes these are.
    if !repository.is_at(&start.repository) {
        start.repository.clone_from(&repository.top);
    }
    Ok(start)
}
