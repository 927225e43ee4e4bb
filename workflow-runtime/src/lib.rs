//! Durable, typed multi-agent workflows in plain async Rust.
//!
//! Write a [`#[workflow]`](macro@workflow) function out of [agent calls](Ctx::agent),
//! [`#[step]`](macro@step)s, [`parallel!`] and [`pipeline!`], and hand it to a [`Runner`]. Each
//! result is stored before the workflow sees it, so a run can be killed at any moment and resumed,
//! and pays only for what is missing.
//!
//! ```
//! use workflow_runtime::prelude::*;
//!
//! #[workflow]
//! async fn answer(ctx: &mut Ctx, tickets: Vec<String>) -> Result<Vec<String>> {
//!     let sorter = Agent::new("sorter").instructions("Is this ticket urgent?");
//!     let writer = Agent::new("writer").instructions("Answer this ticket.");
//!     pipeline!(
//!         ctx,
//!         &tickets,
//!         async |ctx, ticket| ctx.agent(&sorter, ticket).output::<bool>().await,
//!         async |ctx, urgent, ticket| ctx.agent(&writer, format!("urgent: {urgent}\n{ticket}")).await,
//!     )
//!     .await?
//!     .all()
//! }
//! ```

// The layers. Each imports only from those above it.
mod types;

pub mod store;

mod record;

mod replay;

mod engine;

mod runner;

#[cfg(feature = "dynamic")]
mod dynamic;
#[cfg(feature = "estimate")]
mod estimate;
pub mod ext;
pub mod patterns;
#[cfg(feature = "remote")]
mod remote;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

#[doc(hidden)]
pub use engine::private as __private;

// So that the macros work inside this crate.
extern crate self as workflow_runtime;

pub use engine::WorkflowTool;
pub use engine::{
    AgentCall, AgentRuntime, AgentRuntimes, Approve, Approved, Ask, Attachment, Ctx, Detailed,
    Executor, FanOut, Invocation, Isolation, Join, Message, Outcomes, Output, Race, Receive,
    Repair, Reply, Request, Role, Step, StepCtx, StopReason, ToolCall, Workflow, Workspace,
};
#[cfg(feature = "estimate")]
pub use estimate::{Calls, Checked, Estimate};
pub use runner::{
    Budgeting, Launch, Recover, RunFilter, RunHandle, Runner, RunnerBuilder, Sending,
};
#[cfg(feature = "postgres")]
pub use store::Postgres;
#[cfg(feature = "sqlite")]
pub use store::Sqlite;
pub use store::{Memory, Store};
pub use tokio_util::sync::CancellationToken;
pub use types::{
    Agent, Budget, Changes, Decision, Effort, Error, ErrorKind, Event, Failure, FanOutSummary, Key,
    Param, Period, Permissions, Plan, Preview, Question, QuestionKind, Quote, Result, RetriedBy,
    Risk, RunError, RunInfo, RunState, RuntimeId, Segment, SharedBudget, Site, SiteKind, Spend,
    StepInfo, StepReport, Summary, Usage, Usd, Why,
};
pub use workflow_macros::{parallel, pipeline, race, step, workflow};
pub use {schemars, serde, serde_json};

/// What most workflows need: `use workflow_runtime::prelude::*`.
///
/// The derives of `serde` and `schemars` name their own crates, so a crate that uses them must
/// depend on those too.
pub mod prelude {
    #[cfg(feature = "sqlite")]
    pub use crate::Sqlite;
    pub use crate::{
        Agent, Approved, Budget, Ctx, Error, ErrorKind, Memory, Outcomes, Permissions, Result,
        Risk, Runner, StepCtx,
    };
    pub use schemars::JsonSchema;
    pub use serde::{Deserialize, Serialize};
    pub use workflow_macros::{parallel, pipeline, race, step, workflow};
}
