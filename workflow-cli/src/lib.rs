//! Commands that run, resume and steer workflows, for a program of your own.
//!
//! ```no_run
//! use workflow_runtime::prelude::*;
//!
//! /// Sums up a text in one sentence.
//! #[workflow]
//! async fn digest(ctx: &mut Ctx, text: String) -> Result<String> {
//!     ctx.agent(&Agent::new("editor").instructions("Sum this up in one sentence."), text).await
//! }
//!
//! workflow_cli::main!(digest);
//! ```
//!
//! That program takes `run digest --args '{"text": ".."}' --model openai/gpt-6.1-terra`, `resume`, `list`,
//! `show` and the rest. [`Program`] is the same with room for an executor, tools and resources.

mod advice;
mod args;
mod commands;
mod config;
mod directory;
mod exit;
mod file;
mod hint;
#[cfg(feature = "models")]
mod mcp_json;
#[cfg(feature = "otlp")]
mod otlp;
mod output;
mod program;
mod progress;
#[cfg(feature = "js")]
mod script;
mod session;
mod signals;
mod store;
mod text;
mod transcript;
mod tree;
#[cfg(feature = "ui")]
mod ui;

pub use program::Program;
#[cfg(feature = "ui")]
pub use ui::api;

/// Writes a `main` function that offers every command for these `#[workflow]` functions.
///
/// `main!(review, audit)` is short for this:
///
/// ```no_run
/// # use workflow_runtime::prelude::*;
/// # #[workflow] async fn review(_ctx: &mut Ctx) -> Result<()> { Ok(()) }
/// # #[workflow] async fn audit(_ctx: &mut Ctx) -> Result<()> { Ok(()) }
/// fn main() -> std::process::ExitCode {
///     let program = workflow_cli::Program::new().version(env!("CARGO_PKG_VERSION"));
///     program.workflow(review::workflow()).workflow(audit::workflow()).main()
/// }
/// ```
#[macro_export]
macro_rules! main {
    ($($workflow:path),* $(,)?) => {
        fn main() -> ::std::process::ExitCode {
            let program = $crate::Program::new().version(::core::env!("CARGO_PKG_VERSION"));
            program$(.workflow(<$workflow>::workflow()))*.main()
        }
    };
}
