//! The harness, through its public API.

#[cfg(unix)]
mod ops;
