//! The commands, tested by running real programs.

mod gates;
mod input;
mod lifecycle;
#[cfg(all(feature = "otlp", feature = "ui"))]
mod otlp;
mod prune;
mod real_model;
mod reports;
mod support;
#[cfg(unix)]
mod terminal;
