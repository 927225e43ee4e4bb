//! Executors, tools and git worktrees for workflow-runtime.
//!
//! [`Models`] answers agent calls with the model that each one names.

pub mod agent_file;
mod api;
mod coding;
mod config;
mod error;
mod excerpt;
#[doc(hidden)]
pub mod files;
pub mod git;
mod http;
mod keys;
mod models;
mod price_table;
mod process;
mod sandbox;
#[cfg(feature = "temporal")]
pub mod temporal;
mod tools;
pub mod worktree;

pub use coding::Program;
pub use config::{Config, McpServer, ModelSettings, Price, Protocol, ProviderSettings};
pub use error::is_outage;
pub use models::Models;
pub use price_table::PriceTable;
pub use sandbox::Sandbox;
pub use tools::{StepDir, Tool};

/// Makes a [`Tool`] of an async function, as `NAME::tool()`.
///
/// The doc comment describes the tool to the model, and the parameters, with their own doc
/// comments, are its arguments. A `&StepCtx` or [`&StepDir`](StepDir) parameter is the caller's
/// instead. The function returns `Result<T>` for any `T: Serialize`, and stays callable.
///
/// ```
/// use workflow_agents::{Models, tool};
/// use workflow_runtime::{Agent, Result};
///
/// /// Counts the words in a text.
/// #[tool(read_only)]
/// async fn count_words(
///     /// The text to count.
///     text: &str,
/// ) -> Result<usize> {
///     Ok(text.split_whitespace().count())
/// }
///
/// let models = Models::from_env().tool(count_words::tool());
/// let editor = Agent::new("editor").tools(["count_words"]);
/// ```
///
/// | Option | Meaning |
/// |---|---|
/// | `read_only` | The tool changes nothing. Without it, a step that has the tool is a writing step. |
/// | `once = KEY` | [Its effect happens once](Tool::once) for each value of this expression of its parameters. |
/// | `idempotent` | A call that was cut off [runs again](Tool::idempotent), and nobody is asked. |
/// | `approve = RISK` | Each call [waits for an approval](Tool::approve), as with `approve = Risk::G3`. |
/// | `name = "..."` | The name that agents and models use, if not the function's. |
/// | `crate = path` | The path of this crate, if it is renamed. |
pub use workflow_macros::tool;

/// What `#[tool]` expands to refers to. Not part of the API.
#[doc(hidden)]
pub mod __private {
    pub use {schemars, serde};
}
