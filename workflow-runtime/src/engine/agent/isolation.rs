//! The seam between the runtime and whatever gives a step its own copy of a repository.

use crate::engine::{Request, Run, StepCtx};
use crate::record::Answer;
use crate::types::{Changes, Error, ErrorKind, Result};
use futures_util::future::BoxFuture;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

/// Gives steps their own copies of a repository. An [`Executor`](crate::Executor) offers one.
pub trait Isolation: Send + Sync {
    /// Makes a copy for one execution of a step, repairs included. An error ends the run.
    ///
    /// A step that goes on from [recorded turns](StepCtx::record_turn) should get the copy that it
    /// made them in, which [`ext::session`](crate::ext::session) tells from others. On a stop or a
    /// timeout the future is dropped, and should then leave nothing new behind.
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

    /// Gives up the [suspended](Workspace::suspend) copies that a run no longer needs. It is called
    /// when a workflow has returned, and when a run has been deleted. An error is only traced.
    fn clean_up(&self, run: Leftovers) -> BoxFuture<'_, Result<()>> {
        let _ = run;
        Box::pin(async { Ok(()) })
    }
}

/// A run whose copies are to be [cleaned up](Isolation::clean_up).
#[derive(Debug)]
#[non_exhaustive]
pub struct Leftovers {
    /// Its id.
    pub id: String,
    /// What its steps have [remembered](StepCtx::remember), such as where the copies are.
    pub remembered: BTreeMap<String, String>,
    /// The [epoch](crate::ext::epoch) that has just ended, or `None` if the run is deleted. A later
    /// one may have begun.
    pub epoch: Option<u64>,
    /// The [sessions](crate::ext::Session) that a retry would go on with. Their copies stay.
    pub open_sessions: HashSet<String>,
}

/// One step's copy of a repository. If its run is dropped or comes to wait, so is this, without
/// being closed or suspended.
pub trait Workspace: Send {
    /// Where the agent works.
    fn directory(&self) -> &Path;

    /// What the agent must be told, if this is not the copy that its recorded turns were made in.
    /// It becomes the request's [`notice`](Request::notice).
    fn notice(&self) -> Option<String> {
        None
    }

    /// Saves the work and gives up the copy, once the agent has answered. Nothing cuts it short.
    fn close(self: Box<Self>) -> BoxFuture<'static, Result<Changes>>;

    /// Saves the work of an agent that has failed or was cut off. If it has recorded turns, it may go
    /// on from them, so keep the copy. The default closes it, and such a step then needs a notice.
    fn suspend(self: Box<Self>) -> BoxFuture<'static, Result<Changes>> {
        self.close()
    }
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
    request.notice = opened.notice();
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
