//! Agents: what they are, who answers for them, and a call of one as a step.

mod call;
mod execute;
mod executor;
mod history;
mod isolation;
mod runtime;
mod scripted_tool;
mod session;
mod stream;
pub(crate) mod tool_call;
mod transcript;
mod turns;

pub use call::{AgentCall, Detailed, Output};
pub use executor::{Attachment, Executor, Repair, Reply, Request, StopReason};
pub use history::{Message, Role};
pub use isolation::{Isolation, Leftovers, Workspace};
pub use runtime::{AgentRuntime, AgentRuntimes};
pub(crate) use runtime::{Resources, all_closed};
pub use scripted_tool::ScriptedTool;
pub(crate) use session::{Session, session_id};
pub(crate) use stream::{Streams, Text};
pub use tool_call::ToolCall;
pub use turns::SessionInfo;
pub(crate) use turns::Turns;
