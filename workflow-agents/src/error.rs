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
