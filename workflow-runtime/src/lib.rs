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

mod agent;
mod budget;
mod clock;
mod ctx;
mod error;
mod estimate;
mod event;
mod fanout;
mod gate;
mod json;
mod limiter;
mod money;
pub mod patterns;
mod plan;
mod record;
mod remote;
mod run;
mod runner;
mod step;
pub mod store;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
mod trace;
mod workflow;

#[doc(hidden)]
#[path = "private.rs"]
pub mod __private;
use __private as private;

// So that the macros work inside this crate.
extern crate self as workflow_runtime;

pub use agent::{
    Agent, AgentCall, AgentRuntime, AgentRuntimes, Attachment, Changes, Detailed, Effort, Executor,
    Isolation, Output, Permissions, Quote, Repair, Reply, Request, RuntimeId, StopReason,
    Workspace,
};
pub use budget::Budget;
pub use ctx::Ctx;
pub use error::{Error, ErrorKind, Result, RunError};
pub use estimate::{Calls, Estimate};
pub use event::{Event, StepInfo, StepReport, Why};
pub use fanout::{FanOut, Join, Outcomes};
pub use gate::{Approve, Approved, Ask, Decision, Question, QuestionKind, Risk};
pub use money::{Spend, Usage, Usd};
pub use plan::{Param, Plan, Site, SiteKind};
pub use remote::{Dispatcher, Ticket};
pub use run::{FanOutSummary, Preview, RunInfo, RunState, Summary};
pub use runner::{AGENT_MARKER, Launch, RunFilter, RunHandle, Runner, RunnerBuilder};
pub use step::{Step, StepCtx};
#[cfg(feature = "postgres")]
pub use store::Postgres;
#[cfg(feature = "sqlite")]
pub use store::Sqlite;
pub use store::{Memory, Store};
pub use tokio_util::sync::CancellationToken;
pub use workflow::{Invocation, Workflow};
pub use workflow_macros::{parallel, pipeline, step, workflow};
pub use {schemars, serde, serde_json};

/// For an interpreter, such as that of scripts, whose workflow finds its shape as it runs.
///
/// It makes a [`Workflow::dynamic`], which calls [`Ctx::open_fan_out`].
pub mod dynamic {
    pub use crate::fanout::{Ended, Group, OpenFanOut, Trail};
}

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
    pub use workflow_macros::{parallel, pipeline, step, workflow};
}
