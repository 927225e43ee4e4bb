//! The seam between the runtime and whatever gives a step its own copy of a repository.

use crate::{Request, Result, StepCtx};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// What an [isolated](crate::AgentCall::isolate) step changed, together with the steps that it
/// [built on](crate::AgentCall::isolate_from).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Changes {
    /// The path of the checkout that the work was split from.
    pub repository: String,
    /// The commit that the work began at.
    pub base: String,
    /// The commit that holds the work. It is `base` if there is none.
    pub commit: String,
    /// The ref that keeps `commit`, if there is any work.
    pub reference: Option<String>,
    /// The paths that differ between `base` and `commit`. A renamed file has both of its own.
    pub files: Vec<String>,
}

impl Changes {
    /// No changes yet to `commit`: a place for a step to start from.
    pub fn none(repository: impl Into<String>, commit: impl Into<String>) -> Self {
        let (repository, commit) = (repository.into(), commit.into());
        Self { repository, base: commit.clone(), commit, ..Self::default() }
    }

    /// Whether every file is as it is in `base`.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }
}

/// Gives steps their own copies of a repository. An [`Executor`](crate::Executor) offers one.
pub trait Isolation: Send + Sync {
    /// Makes a copy for one execution of a step, repairs included. An error ends the run.
    ///
    /// On a stop or a timeout the future is dropped, and should then leave nothing behind.
    fn open<'a>(
        &'a self,
        request: &'a Request,
        ctx: &'a StepCtx,
    ) -> BoxFuture<'a, Result<Box<dyn Workspace>>>;

    /// A name and a value for a run to [remember](StepCtx::remember) as it starts, such as the
    /// commit that its copies are to begin at. Runs that isolate nothing ask too, so it must be quick.
    fn starting_point(&self) -> Option<(String, String)> {
        None
    }

    /// Whether recorded changes still exist. If not, their step executes again; an error ends the
    /// run. Replay does not wait for anything, so this is not async and should be quick.
    fn holds(&self, changes: &Changes) -> Result<bool>;
}

/// One step's copy of a repository. If its run is dropped, so is this, without being closed.
pub trait Workspace: Send {
    /// Where the agent works.
    fn directory(&self) -> &Path;

    /// Saves the work and gives up the copy, however the agent ended. Nothing cuts it short.
    fn close(self: Box<Self>) -> BoxFuture<'static, Result<Changes>>;
}
