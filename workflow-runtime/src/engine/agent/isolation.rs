//! The seam between the runtime and whatever gives a step its own copy of a repository.

use crate::engine::{Request, Run, StepCtx};
use crate::record::Answer;
use crate::types::{Changes, Error, ErrorKind, Result};
use futures_util::future::BoxFuture;
use std::path::Path;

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

/// Moves the request into a workspace, which outlives this future so that it is always closed.
pub(super) async fn isolate(
    run: &Run,
    request: &mut Request,
    ctx: &StepCtx,
    workspace: &mut Option<Box<dyn Workspace>>,
) -> Result<()> {
    let opened = run.runtime.require_isolation()?.open(request, ctx).await;
    let opened = opened.map_err(|error| {
        let message = format_args!("the step cannot be isolated: {error}");
        run.refuse(Error::new(ErrorKind::Unavailable, message))
    })?;
    request.cwd = Some(workspace.insert(opened).directory().to_owned());
    // A sibling's isolation may have failed meanwhile. Past a budget or a drain this step goes on,
    // as it is already in flight.
    run.control.error().filter(|it| it.kind() == ErrorKind::Unavailable).map_or(Ok(()), Err)
}

pub(super) fn with_changes(
    outcome: Result<Answer>,
    saved: Result<Changes>,
    ctx: &StepCtx,
) -> Result<Answer> {
    match (outcome, saved) {
        (Ok(answer), Ok(changes)) => Ok(Answer { changes: Some(changes.into()), ..answer }),
        (Ok(_), Err(unsaved)) => Err(unsaved),
        (Err(error), Ok(changes)) => {
            if let Some(reference) = &changes.reference {
                ctx.log(format_args!("the unfinished work is saved at {reference}"));
            }
            Err(error.with_changes(changes))
        }
        (Err(error), Err(unsaved)) => {
            ctx.log(unsaved);
            Err(error)
        }
    }
}
