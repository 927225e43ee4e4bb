//! Agents: what they are, who answers for them, and a call of one as a step.

mod call;
mod definition;
mod execute;
mod executor;
mod isolation;
mod output;
mod runtime;

pub use call::{AgentCall, Detailed, Output};
pub use definition::{Agent, Effort, Permissions};
pub use executor::{Attachment, Executor, Quote, Repair, Reply, Request, StopReason};
pub use isolation::{Changes, Isolation, Workspace};
pub(crate) use output::Schema;
pub use runtime::{AgentRuntime, AgentRuntimes, RuntimeId};
pub(crate) use runtime::{Resources, all_closed};
