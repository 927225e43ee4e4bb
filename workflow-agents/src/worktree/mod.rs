//! Git worktrees for [isolated](workflow_runtime::AgentCall::isolate) steps, and steps that test
//! and merge their changes.
//!
//! ```
//! use workflow_agents::worktree::{merge, run_command};
//! use workflow_runtime::prelude::*;
//!
//! #[workflow]
//! async fn fix(ctx: &mut Ctx, bug: String) -> Result<bool> {
//!     let fixer = Agent::new("fixer").model("claude-code").permissions(Permissions::Write);
//!     let fixed = ctx.agent(&fixer, bug).isolate().detailed().await?;
//!     let tested = run_command(ctx, fixed.changes()?, "cargo test").await?;
//!     Ok(tested.passed() && merge(ctx, fixed.changes()?).await?.is_merged())
//! }
//! ```

mod checkout;
mod command;
mod descriptor;
mod going_on;
mod merge;
mod prune;
mod salvage;
mod setup;
mod setup_cache;
mod site;
mod snapshot;

pub use command::{Ran, run_command, scratch, scratch_at, shell};
pub use descriptor::{DESCRIPTOR, read_descriptor};
pub use merge::{
    Conflict, ConflictWith, Merge, fast_forward_blocking, merge, merge_blocking, merge_into,
};
pub use prune::{Unmerged, prune, unmerged};

use crate::git::{self, Repository, blocking};
use checkout::{Checkout, Purpose};
use futures_util::future::BoxFuture;
use site::Site;
use std::path::{Path, PathBuf};
use workflow_runtime::ext::Leftovers;
use workflow_runtime::{Changes, Isolation, Request, Result, StepCtx, Workspace};

/// Isolation by git worktrees. [`Models`](crate::Models) offers it, and any executor can.
///
/// ```
/// use workflow_agents::worktree::Worktrees;
/// use workflow_runtime::{Executor, Isolation, Reply, Request, Result, StepCtx};
///
/// struct Scribe;
///
/// impl Executor for Scribe {
///     async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
///         let directory = request.cwd.clone().unwrap_or_default();
///         std::fs::write(directory.join("NOTES.md"), &request.goal)?;
///         Ok(Reply::new("Noted."))
///     }
///
///     fn isolation(&self) -> Option<&dyn Isolation> {
///         Some(&Worktrees)
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Worktrees;

impl Isolation for Worktrees {
    fn open<'a>(
        &'a self,
        request: &'a Request,
        ctx: &'a StepCtx,
    ) -> BoxFuture<'a, Result<Box<dyn Workspace>>> {
        Box::pin(async move {
            let (cwd, earlier) = (request.cwd.clone(), request.builds_on.clone());
            let repository = blocking(move || locate(cwd.as_deref(), earlier.as_ref())).await?;
            let start = match &request.builds_on {
                Some(earlier) => earlier.clone(),
                None => recorded_head(&repository, ctx).await?,
            };
            let purpose = Purpose::Work(subject(&request.goal));
            let checkout = Checkout::open(repository, start, purpose, ctx).await?;
            Ok(Box::new(checkout) as Box<dyn Workspace>)
        })
    }

    fn clean_up(&self, run: Leftovers) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            let mut sites = Site::all(&run.id, &run.remembered);
            if sites.is_empty() {
                return Ok(());
            }
            sites.iter_mut().for_each(|site| site.epoch = run.epoch);
            blocking(move || salvage::clean_up(&sites, &run.open_sessions)).await
        })
    }

    fn starting_point(&self) -> Option<(String, String)> {
        let directory = std::env::current_dir().ok()?;
        git::head::read(&directory).map(|(top, commit)| (head_name(top), commit))
    }

    fn holds(&self, changes: &Changes) -> Result<bool> {
        let repository = git::present_path(&changes.repository);
        Ok(repository.exists() && git::Git::at(repository).commit(&changes.commit)?.is_some())
    }
}

/// The changes as a patch, binary files included. Bytes that are not UTF-8 are replaced.
///
/// It is not a step, since the same commits always give the same patch.
pub async fn diff(changes: &Changes) -> Result<String> {
    Ok(String::from_utf8_lossy(&diff_bytes(changes).await?).into_owned())
}

/// The same patch exactly, for `git apply`.
pub async fn diff_bytes(changes: &Changes) -> Result<Vec<u8>> {
    let Changes { repository, base, commit, .. } = changes.clone();
    blocking(move || {
        let git = git::Git::at(repository);
        let (base, commit) = (git.require_commit(&base)?, git.require_commit(&commit)?);
        git.bytes(&["diff-tree", "-r", "-p", "-M", "--binary", &base, &commit])
    })
    .await
}

/// The first line of a goal, at the length that git's tools show.
fn subject(goal: &str) -> String {
    let line = goal.trim_start().lines().next().unwrap_or_default().trim_start_matches(['#', ' ']);
    let line = line.replace(char::is_control, " ");
    match line.char_indices().nth(72) {
        Some((end, _)) => {
            format!("{}…", line[..end].rsplit_once(' ').map_or(&line[..end], |it| it.0))
        }
        None => line.trim_end().to_owned(),
    }
}

/// The repository of a step, and the directory within it that the agent starts in.
fn locate(cwd: Option<&Path>, earlier: Option<&Changes>) -> Result<Repository> {
    let here = Repository::around(cwd.unwrap_or(Path::new(".")));
    match earlier.filter(|_| cwd.is_none()) {
        Some(earlier) if !here.as_ref().is_ok_and(|it| it.is_at(&earlier.repository)) => {
            Repository::around(Path::new(&earlier.repository))
        }
        _ => here,
    }
}

/// The commit that the process's own checkout was at when the run started. Any other is unknown
/// then, and may be one that the run makes, so it counts as the run first isolates a step from it.
async fn recorded_head(repository: &Repository, ctx: &StepCtx) -> Result<Changes> {
    let (git, top) = (repository.git(), &repository.top);
    let head = blocking(move || git.commit("HEAD")).await?;
    let head = head.ok_or_else(|| format!("{top} has no commit yet"))?;
    Ok(Changes::none(top, ctx.remember(&head_name(Path::new(top)), &head).await?))
}

/// The name under which a run remembers the HEAD of a checkout.
fn head_name(top: &Path) -> String {
    // Git spells a path on Windows with other separators than the system does.
    format!("git head {}", PathBuf::from_iter(git::first_path(top).components()).display())
}
