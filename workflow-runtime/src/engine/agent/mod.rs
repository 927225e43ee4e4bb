//! Agents: what they are, who answers for them, and a call of one as a step.

mod call;
mod execute;
mod executor;
mod history;
mod isolation;
mod runtime;
mod session;
mod stream;
pub(crate) mod tool_call;
mod transcript;
mod turns;

pub use call::{AgentCall, Detailed, Output};
pub use executor::{Attachment, Executor, Repair, Reply, Request, StopReason};
pub use history::{Message, Role};
pub use isolation::{Isolation, Workspace};
pub use runtime::{AgentRuntime, AgentRuntimes};
pub(crate) use runtime::{Resources, all_closed};
pub(crate) use session::Session;
pub(crate) use stream::{Streams, Text};
pub use tool_call::ToolCall;
pub(crate) use turns::Turns;
