//! Runnable examples.

#[cfg(feature = "local-model")]
pub mod local_model;
pub mod triage;
