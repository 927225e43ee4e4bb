//! End-to-end tests of the runtime, through its public API.
