//! The kinds of error that this crate makes.

use std::fmt;
use workflow_runtime::{Error, ErrorKind};

/// A fault of one call, which fails its step.
pub(crate) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

/// A fault of set-up, which every later call would meet too.
pub(crate) fn unavailable(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

const OUTAGE: &str = "outage";

/// Marks a failure as the provider's.
pub(crate) fn outage(error: Error) -> Error {
    if error.kind().is_run_fatal() { error } else { error.with_data(OUTAGE) }
}

/// Whether an agent call has failed because its provider was down or overloaded, through all
/// retries. That says nothing of the task or of the agent's work.
pub fn is_outage(error: &Error) -> bool {
    error.data::<String>().is_some_and(|it| it == OUTAGE)
}
