//! The commands, tested by running real programs.

#[cfg(unix)]
mod agents;
mod check;
#[cfg(all(unix, feature = "temporal"))]
mod cluster;
mod conversations;
#[cfg(unix)]
mod damage;
#[cfg(unix)]
mod directories;
mod doctor;
mod gates;
#[cfg(unix)]
mod golden;
mod input;
mod lifecycle;
#[cfg(all(unix, feature = "mcp"))]
mod mcp;
#[cfg(unix)]
mod models;
#[cfg(unix)]
mod ops;
#[cfg(feature = "otlp")]
mod otlp;
#[cfg(unix)]
mod past;
mod prune;
mod real_model;
mod reports;
#[cfg(all(unix, feature = "temporal"))]
#[path = "../cluster/rig.rs"]
mod rig;
#[cfg(target_os = "linux")]
mod script_agents;
mod scripts;
#[cfg(feature = "postgres")]
#[path = "../../src/postgres.rs"]
#[allow(dead_code)]
mod server;
#[cfg(unix)]
mod service;
#[cfg(target_os = "linux")]
mod soak;
mod store;
#[cfg(unix)]
mod supervise;
mod support;
#[cfg(unix)]
mod terminal;
