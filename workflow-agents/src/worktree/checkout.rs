//! One step's worktree, from its making to its removal, over all executions that go on in it.

use super::{
    going_on::{plan_anew, take_up},
    salvage::salvage,
    setup::{self, Fresh},
    site::{Note, Site, slug},
    snapshot::{Fate, save},
};
use crate::git::{self, Git, Repository, blocking};
use crate::sandbox::repository::{Registration, Worktree};
use futures_util::future::BoxFuture;
use std::{
    fs,
    path::{Path, PathBuf},
};
use workflow_runtime::ext;
use workflow_runtime::{Changes, Result, StepCtx, Workspace};

pub(super) enum Purpose {
    /// What is changed in it is saved, in a commit with this subject.
    Work(String),
    /// What is changed in it is thrown away. It may be wanted at a path that does not exist yet.
    Scratch(Option<PathBuf>),
}

pub(super) struct Checkout {
    site: Site,
    /// Taken when it is closed.
    note: Option<Note>,
    directory: PathBuf,
    notice: Option<String>,
    registration: Option<Registration>,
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
        let is_work = matches!(purpose, Purpose::Work(_));
        let made = blocking(move || {
            let session = is_work.then(|| ext::session(&ctx)).transpose()?;
            let continued = session.as_ref().filter(|session| session.directory.is_some());
            let mut kept = None;
            if ext::epoch(&ctx) > 1 || continued.is_some() {
                let lock = git::lock(&site.common, "salvage")?;
                let open = || ext::open_sessions(&ctx).ok();
                salvage(&site, &lock, &open, &|text| ctx.log(text))?;
                kept = continued.map(|it| take_up(&site, it, &ctx)).transpose()?.flatten();
            }
            let (mut note, saved) = match (kept, continued) {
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
            match purpose {
                Purpose::Work(subject) => note.subject = subject,
                Purpose::Scratch(Some(path)) => place(&mut note, &path)?,
                Purpose::Scratch(None) => {}
            }
            let directory = Path::new(&note.path).join(repository.prefix.trim_end_matches('/'));
            let directory = directory.components().collect();
            let notice = continued.and_then(|session| note.notice_for(session));
            // From here on, dropping it clears up.
            let mut checkout =
                Self { site, note: Some(note.clone()), directory, notice, registration: None, ctx };
            let git_dir = match &note.in_use {
                Some(git_dir) => git_dir.clone(),
                None => checkout.make(&repository, &note, saved)?,
            };
            let (common, top) = (repository.common.into(), repository.top.into());
            let worktree = Worktree { git_dir: git_dir.clone(), common, checkout: top };
            checkout.registration = Some(Registration::new(Path::new(&note.path), worktree)?);
            // The agent may have deleted the very folder that it starts in.
            fs::create_dir_all(&checkout.directory)?;
            Ok((checkout, note, git_dir))
        });
        let (mut checkout, mut note, git_dir) = made.await?;
        if note.in_use.is_none() {
            let site = checkout.site.clone();
            let fresh = Fresh::new(&site, &note, &git_dir);
            note.provided = setup::provide(fresh, is_work, &checkout.ctx).await?;
            if is_work {
                note.in_use = Some(git_dir);
                checkout.note = Some(blocking(move || site.write(&note).map(|()| note)).await?);
            }
        }
        Ok(checkout)
    }

    /// Gives its git directory.
    fn make(&self, repository: &Repository, note: &Note, saved: Option<String>) -> Result<PathBuf> {
        let (path, commit) = (&note.path, saved.as_ref().unwrap_or(&note.start.commit));
        self.site.write(note)?;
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
        self.clone_submodules(Path::new(&repository.top), Path::new(path))?;
        Ok(git.text(&["rev-parse", "--absolute-git-dir"])?.into())
    }

    /// From those of the user's checkout, which needs no network and no login. One that the
    /// checkout lacks, or has without that commit, stays empty.
    fn clone_submodules(&self, checkout: &Path, worktree: &Path) -> Result<()> {
        if !worktree.join(".gitmodules").exists() {
            return Ok(());
        }
        let git = |at: &Path| Git::at(at).marked(self.site.mark());
        for (link, commit) in git(worktree).links()? {
            let (from, to) = (checkout.join(&link), worktree.join(&link));
            if !from.join(".git").exists() || git(&from).commit(&commit)?.is_none() {
                self.ctx
                    .log(format_args!("{link} is empty: the checkout has no such commit of it"));
                continue;
            }
            let source = from.to_string_lossy();
            git(worktree).bytes(&[
                "clone",
                "-q",
                "--shared",
                "--no-checkout",
                "--",
                &source,
                &link,
            ])?;
            git(&to).bytes(&["checkout", "--quiet", "--detach", &commit])?;
            self.clone_submodules(&from, &to)?;
        }
        Ok(())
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

/// Moves a planned worktree to a path of the caller's choice.
fn place(note: &mut Note, path: &Path) -> Result<()> {
    let planned = Path::new(&note.path);
    fs::remove_dir(planned)?;
    let _ = planned.parent().map(fs::remove_dir);
    fs::create_dir(path).map_err(|error| format!("{}: {error}", path.display()))?;
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    note.name = format!("{}-{}-{:x}", note.name, slug(&name), fastrand::u32(..));
    note.path = path.to_str().ok_or("the worktree's path is not UTF-8")?.to_owned();
    Ok(())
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
