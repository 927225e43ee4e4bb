//! Drives the executors through a real runner.

mod cost;
#[cfg(feature = "mcp")]
mod mcp;
mod mock;
mod output;
mod providers;
mod rate;
mod real_model;
mod support;
mod tools;
