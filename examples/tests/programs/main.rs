//! The example programs, run as a user runs them.

mod helpdesk;
mod model;
mod review;
#[cfg(feature = "local-model")]
mod triage;
