//! Compiles the code in the README and the manual. `tests/programs/manual.rs` checks that no page
//! is left out.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../docs/messages.md")]
mod messages {}

#[doc = include_str!("../../docs/waiting.md")]
mod waiting {}

#[doc = include_str!("../../docs/sandbox.md")]
mod sandbox {}

#[doc = include_str!("../../docs/serve.md")]
mod serve {}

#[doc = include_str!("../../docs/approvals.md")]
mod approvals {}

#[doc = include_str!("../../docs/budgets.md")]
mod budgets {}

#[doc = include_str!("../../docs/coding-agents.md")]
mod coding_agents {}

#[doc = include_str!("../../docs/commands.md")]
mod commands {}

#[doc = include_str!("../../docs/conversations.md")]
mod conversations {}

#[doc = include_str!("../../docs/edits.md")]
mod edits {}

#[doc = include_str!("../../docs/executors.md")]
mod executors {}

#[doc = include_str!("../../docs/models.md")]
mod models {}

#[doc = include_str!("../../docs/patterns.md")]
mod patterns {}

#[doc = include_str!("../../docs/replay.md")]
mod replay {}

#[doc = include_str!("../../docs/runs.md")]
mod runs {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../docs/tools.md")]
mod tools {}

#[doc = include_str!("../../docs/tracing.md")]
mod tracing {}

#[doc = include_str!("../../docs/workflows.md")]
mod workflows {}

#[doc = include_str!("../../docs/worktrees.md")]
mod worktrees {}
