//! What the other `workflow-*` crates need of this one: for interpreters, executors that start
//! processes, and pools of workers. A workflow needs none of it.

pub use crate::engine::agent::{Leftovers, ScriptedTool, SessionInfo as Session};
use crate::engine::{AgentCall, Request, StepCtx};
#[cfg(feature = "remote")]
pub use crate::remote::{Dispatcher, Ticket};
pub use crate::runner::AGENT_MARKER;
#[cfg(feature = "remote")]
use crate::runner::Runner;
#[cfg(feature = "remote")]
use crate::types::{Error, RunError};
use crate::types::{Quote, Result, Spend};
use serde::Serialize;
use std::collections::HashSet;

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

/// The [file](crate::Store::file) of the step's store.
pub fn store_path(ctx: &StepCtx) -> Option<std::path::PathBuf> {
    ctx.0.host.run().services.db.store.file().map(Into::into)
}

/// The session of an agent step. Asking begins one.
pub fn session(ctx: &StepCtx) -> Result<Session> {
    Ok(ctx.turns()?.session())
}

/// The ids of the sessions of an agent step's run that have recorded turns and may yet go on.
pub fn open_sessions(ctx: &StepCtx) -> Result<HashSet<String>> {
    Ok(ctx.turns()?.open_sessions())
}

/// [`StepCtx::record_turn`] for an executor that watches a program, and records each turn of that in
/// several parts. Only the part that `begins_turn` is counted.
pub async fn record_part(ctx: &StepCtx, part: &impl Serialize, begins_turn: bool) -> Result<()> {
    ctx.record(part, Some(begins_turn)).await
}

/// Says how much of what is reserved counts as spent if an agent is cut off now. `None`, as at
/// the start of each reservation, is all of it. It is for an executor that reserves several calls,
/// and charges each model call as it ends.
pub fn set_at_risk(ctx: &StepCtx, most: Option<Spend>) {
    if let Ok(turns) = ctx.turns() {
        turns.set_at_risk(most);
    }
}

/// Raises what is left of a step's reservation to `quote`. Unlike [`StepCtx::reserve_again`] it gives
/// nothing up, and fails with `Budget` if there is no room just now. It is for an executor
/// whose program calls `model` without waiting for it.
pub async fn top_up(ctx: &StepCtx, quote: Quote, model: &str) -> Result<()> {
    ctx.0.host.top_up(quote, model).await
}

/// Has a reading agent execute in the process that owns its run, and on no other worker. An executor
/// says so as it prepares a request whose tools need an approval or are workflows.
pub fn keep_with_run(request: &mut Request) {
    request.stays_with_run = true;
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
