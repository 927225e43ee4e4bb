//! Runs a workflow once over its record: contexts, steps, gates and fan-outs. It asks
//! [`replay`](crate::replay) what each step gets, and does it.

pub(crate) mod agent;
pub(crate) mod ctx;
pub(crate) mod fanout;
pub(crate) mod gate;
mod journal;
mod ledger;
pub(crate) mod limiter;
pub mod private;
pub(crate) mod run;
mod services;
pub(crate) mod shared_budget;
pub(crate) mod step;
pub(crate) mod trace;
pub(crate) mod workflow;
mod workflow_tool;

pub use agent::{
    AgentCall, AgentRuntime, AgentRuntimes, Attachment, Detailed, Executor, Isolation, Message,
    Output, Repair, Reply, Request, Role, StopReason, ToolCall, Workspace,
};
pub use ctx::Ctx;
pub use fanout::{FanOut, Join, Outcomes, Race};
pub use gate::{Approve, Approved, Ask, Receive};
pub(crate) use journal::Journal;
pub(crate) use run::{Control, Run};
pub(crate) use services::{Hold, Observer, Remote, RemoteCall, Services};
pub use step::{Step, StepCtx};
pub use workflow::{Invocation, Workflow};
pub use workflow_tool::WorkflowTool;
