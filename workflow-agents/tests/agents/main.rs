//! Drives the executors through a real runner.

mod agent_files;
#[cfg(unix)]
mod commands;
mod cost;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(unix)]
mod merging;
mod mock;
mod output;
mod providers;
mod rate;
#[cfg(unix)]
mod real_cli;
mod real_model;
#[cfg(unix)]
mod repo;
#[cfg(unix)]
mod streams;
mod support;
mod tools;
#[cfg(unix)]
mod worktrees;
