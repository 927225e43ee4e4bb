//! Drives the executors through a real runner.

mod agent_files;
#[cfg(unix)]
mod commands;
mod conversations;
mod cost;
mod deltas;
mod durable;
mod endpoints;
mod fallback;
#[cfg(unix)]
mod interrupted;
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
mod refusals;
#[cfg(unix)]
mod repo;
#[cfg(unix)]
#[cfg(target_os = "linux")]
mod sandbox;
mod streams;
mod support;
mod tools;
mod turns;
mod web_search;
#[cfg(unix)]
mod worktrees;
