//! Migrates the packages of a repository with coding agents, and merges those whose tests pass.
//!
//! ```text
//! cargo run -p workflow-examples --bin migrate -- run migrate --model claude-code --args '{
//!     "repository": "../shop", "packages": ["crates/api", "crates/billing"],
//!     "task": "Move to the 2024 edition.", "test": "cargo test" }'
//! ```

workflow_cli::main!(workflow_examples::migrate::migrate);
