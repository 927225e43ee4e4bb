//! The commands, tested by running real programs.

#[cfg(all(unix, feature = "temporal"))]
mod cluster;
mod gates;
mod input;
mod lifecycle;
#[cfg(all(unix, feature = "harness"))]
mod ops;
#[cfg(all(feature = "otlp", feature = "ui"))]
mod otlp;
mod prune;
mod real_model;
mod reports;
#[cfg(all(unix, feature = "temporal"))]
#[path = "../cluster/rig.rs"]
mod rig;
mod scripts;
#[cfg(feature = "postgres")]
#[path = "../../../tests/src/postgres.rs"]
#[allow(dead_code)]
mod server;
mod store;
#[cfg(all(unix, feature = "harness"))]
mod supervise;
mod support;
#[cfg(unix)]
mod terminal;
