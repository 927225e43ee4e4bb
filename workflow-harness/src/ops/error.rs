//! The errors that the rules and every adapter share.

use std::{fmt, io, path::Path};
use workflow_runtime::RunError;

/// The result of an operation or of an adapter's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, whichever product said so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The input is malformed.
    Invalid,
    /// What was named does not exist.
    NotFound,
    /// A program or a store failed.
    Unavailable,
    /// A service wants a login.
    AuthenticationRequired,
    /// The caller may not do this.
    PermissionDenied,
    /// The present state forbids it.
    Conflict,
    /// A program took too long.
    Timeout,
}

/// A refusal or a failure.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error for an adapter to return. Keep the product's own words in the message.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn context(self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{context}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            _ => ErrorKind::Unavailable,
        };
        Self::new(kind, error)
    }
}

impl From<RunError> for Error {
    fn from(error: RunError) -> Self {
        unavailable(error)
    }
}

impl From<workflow_runtime::Error> for Error {
    fn from(error: workflow_runtime::Error) -> Self {
        match error.kind() {
            workflow_runtime::ErrorKind::Invalid => invalid(error),
            _ => unavailable(error),
        }
    }
}

pub(super) fn at(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::from(error).context(path.display())
}

pub(super) fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

pub(super) fn missing(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::NotFound, message)
}

pub(super) fn unavailable(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

pub(super) fn denied(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::PermissionDenied, message)
}

pub(super) fn conflict(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Conflict, message)
}

/// Returns the error that `$kind` makes of a formatted message, if the condition holds.
macro_rules! refuse_if {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if $condition {
            return Err($crate::ops::error::$kind(format_args!($($message)+)));
        }
    };
}
pub(super) use refuse_if;
