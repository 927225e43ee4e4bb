//! What the other `workflow-*` crates need of this one: for interpreters, executors that start
//! processes, and pools of workers. A workflow needs none of it.

use crate::engine::{AgentCall, Request, StepCtx, ToolCall};
#[cfg(feature = "remote")]
pub use crate::remote::{Dispatcher, Ticket};
pub use crate::runner::AGENT_MARKER;
#[cfg(feature = "remote")]
use crate::runner::Runner;
#[cfg(feature = "remote")]
use crate::types::{Error, RunError};
use serde_json::Value;

/// For an interpreter, such as that of scripts, whose workflow finds its shape as it runs. It makes
/// a [`Workflow::dynamic`](crate::Workflow::dynamic), which opens an [`OpenFanOut`].
#[cfg(feature = "dynamic")]
pub use crate::dynamic::{Ended, Group, OpenFanOut, Trail};

/// 32 hexadecimal digits that no other run has, in any store. A fork has its own, and so does a call
/// on a worker, as that outlives the attempt that sent it.
pub fn run_fingerprint(ctx: &StepCtx) -> String {
    ctx.0.host.instance().0.short_hex()
}

/// A number that is 1 until the step's run is first resumed or forked, and higher each time after.
/// It tells what this attempt at the run has started from what an earlier one left behind.
pub fn epoch(ctx: &StepCtx) -> u64 {
    ctx.0.host.instance().1
}

/// Which line of work an agent's execution belongs to.
#[derive(Clone, Debug)]
pub struct Session {
    /// 32 hexadecimal digits that all executions share which go on from each other, within one run.
    pub id: String,
    /// Whether an earlier execution has begun it, in this run or in one that it was forked from.
    pub is_continued: bool,
}

/// The session of an agent step. Asking begins one.
pub fn session(ctx: &StepCtx) -> crate::Result<Session> {
    let (id, is_continued) = ctx.turns()?.session();
    Ok(Session { id: id.short_hex(), is_continued })
}

/// Records a reading call as a pure one if the model [calls none of its
/// tools](crate::Reply::called_no_tool), so that it then replays whatever has changed before it.
pub fn pure_if_no_tool_is_called<T, const DETAILED: bool>(
    call: AgentCall<'_, T, DETAILED>,
) -> AgentCall<'_, T, DETAILED> {
    call.pure_unless_aided()
}

/// Executes a call that a [`Dispatcher`] has brought, with the executor of its run's agent runtime,
/// and leaves the outcome in the store. It gives up if the step is cancelled or the run is stopped.
/// An error means that it left nothing.
#[cfg(feature = "remote")]
pub async fn serve(runner: &Runner, ticket: &Ticket) -> Result<(), RunError> {
    crate::remote::serve(runner, ticket).await.map_err(Error::into_std)
}

/// A tool that the agents of a test's `Script` can call. `Tool` of workflow-agents is one.
pub trait ScriptedTool: Send + Sync + 'static {
    /// The name by which agents and rules know it.
    fn name(&self) -> &str;

    /// Whether it changes nothing. An agent with any other tool is a writing one.
    fn is_read_only(&self) -> bool;

    /// One call of it, by the agent of `request`.
    fn call(&self, arguments: Value, request: &Request) -> ToolCall<'_>;
}
