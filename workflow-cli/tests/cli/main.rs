//! The commands, tested by running real programs.

mod gates;
mod input;
mod lifecycle;
mod prune;
mod real_model;
mod reports;
mod support;
#[cfg(unix)]
mod terminal;
