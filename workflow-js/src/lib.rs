//! Durable multi-agent workflows written in JavaScript.
//!
//! A [`Script`] is a file in the dialect of `.claude/workflows/*.js`. It runs in a sandboxed QuickJS
//! engine, and each of its calls is a step of the runtime, with the same replay, budgets and gates
//! as a workflow in Rust.
//!
//! ```
//! use workflow_js::Script;
//! use workflow_runtime::{Memory, Runner, testing};
//!
//! # #[tokio::main] async fn main() -> workflow_runtime::Result<()> {
//! let script = Script::parse("greet.js", r#"
//!     export const meta = { name: 'greet', description: 'Greets everyone' }
//!     return await parallel(args.map(name => () => agent(`Greet ${name}.`)))
//! "#)?;
//!
//! let model = testing::Script::new();
//! model.any().text("Hello!");
//! let runner = Runner::builder().executor(model).store(Memory::new()).build()?;
//! let greetings = runner.run(script.workflow().with_json(r#"["Ada", "Alan"]"#)).await?;
//! assert_eq!(greetings[1], "Hello!");
//! # Ok(()) }
//! ```

mod calls;
mod drive;
mod engine;
mod guard;
mod lanes;
mod library;
mod ops;
mod role;
mod sandbox;
mod script;
mod source;

pub use ops::ShellLine;
pub use role::Role;
pub use sandbox::Limits;
pub use script::{Meta, Phase, Script};

/// The globals of a script, as TypeScript declarations.
pub const DECLARATIONS: &str = include_str!("../workflow.d.ts");

#[cfg(doctest)]
#[doc = include_str!("../manual.md")]
struct Manual;
