//! Supervised coding agents: a worker's "done" is a claim, and this crate checks it.

mod files;
pub mod ops;
pub mod supervise;

#[cfg(doctest)]
#[doc = include_str!("../manual.md")]
struct Supervision;
