//! What lets the test kit call the tools of a crate that depends on this one.

use super::{Request, ToolCall};
use serde_json::Value;

/// A tool that the agents of a test's `Script` can call. `Tool` of workflow-agents is one.
pub trait ScriptedTool: Send + Sync + 'static {
    /// The name by which agents and rules know it.
    fn name(&self) -> &str;

    /// Whether it changes nothing. An agent with any other tool is a writing one.
    fn is_read_only(&self) -> bool;

    /// One call of it, by the agent of `request`.
    fn call(&self, arguments: Value, request: &Request) -> ToolCall<'_>;
}
