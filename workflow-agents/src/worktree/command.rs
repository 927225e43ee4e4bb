//! Runs a command against a step's commit.

use super::checkout::{Checkout, Purpose};
use crate::Sandbox;
use crate::git::{Repository, blocking};
use serde::{Deserialize, Serialize};
use std::path::Path;
use workflow_runtime::{Changes, Result, StepCtx, Workspace, step};

/// How a command went.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ran {
    /// The commit that it ran against.
    pub commit: String,
    /// Its exit status. Death by a signal gives 128 and the signal's number.
    pub code: i32,
    /// Its standard output and error. Of a long one, the first and the last 32 KiB.
    pub output: String,
}

impl Ran {
    /// Whether its exit status is 0.
    pub fn passed(&self) -> bool {
        self.code == 0
    }
}

/// Runs a `sh` command line at the root of a fresh worktree of the changes' commit, which is then
/// thrown away. A command that fails is a result, not an error.
///
/// The code that it runs is an agent's, so it runs in the [`Sandbox`], and whatever it leaves running
/// is ended. If the changes break the repository's `setup`, that is the result.
#[step(read_only, __digest = 0x1595de28ca1d7de35c8f2f67184b5b2a_u128)]
pub async fn run_command(ctx: &StepCtx, changes: &Changes, command: &str) -> Result<Ran> {
    let checkout = match scratch(ctx, changes).await {
        Ok(checkout) => checkout,
        Err(error) => return error.data().ok_or(error),
    };
    let ran = shell(ctx, checkout.directory(), command, ctx.cancelled()).await;
    let commit = checkout.close().await?.commit;
    let (code, output) = ran?;
    Ok(Ran { commit, code: code.ok_or("the command was stopped")?, output })
}

/// A worktree of the changes' commit, which is thrown away when it is closed. With [`shell`], it
/// is what [`run_command`] is made of, for a step of your own that runs several commands in one.
///
/// # Errors
///
/// If the changes break the repository's `setup`, the error has a [`Ran`] as its data.
pub async fn scratch(ctx: &StepCtx, changes: &Changes) -> Result<Box<dyn Workspace>> {
    open(ctx, changes, Purpose::Scratch(None)).await
}

/// The same at an absolute path that does not exist yet. A command that runs in the folder around
/// several such worktrees can use them all.
pub async fn scratch_at(
    ctx: &StepCtx,
    changes: &Changes,
    path: &Path,
) -> Result<Box<dyn Workspace>> {
    open(ctx, changes, Purpose::Scratch(Some(path.into()))).await
}

async fn open(ctx: &StepCtx, changes: &Changes, purpose: Purpose) -> Result<Box<dyn Workspace>> {
    let top = changes.repository.clone();
    let repository = blocking(move || Repository::around(Path::new(&top))).await?;
    Ok(Box::new(Checkout::open(repository, changes.clone(), purpose, ctx).await?))
}

/// Runs a command line in a directory as [`run_command`] does, until it exits or `stop` completes.
/// Gives its exit status, unless `stop` ended it, and its output.
pub async fn shell(
    ctx: &StepCtx,
    directory: &Path,
    command: &str,
    stop: impl Future<Output = ()>,
) -> Result<(Option<i32>, String)> {
    Sandbox::of(ctx).shell(ctx, directory, command, stop).await
}
