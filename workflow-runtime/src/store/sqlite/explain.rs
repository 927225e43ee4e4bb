//! SQLite's errors, in words that say what to look at.

use super::{Outcome, open::PATIENCE};
use crate::store::{StoreResult, fault};
use rusqlite::{Error::*, ErrorCode, ErrorCode::*};
use std::{error::Error, path::Path};

pub(super) fn explain<T>(path: &Path, outcome: Outcome<T>) -> StoreResult<T> {
    outcome.map_err(|error| {
        let is_garbled = matches!(
            error.downcast_ref(),
            Some(InvalidColumnType(..) | IntegralValueOutOfRange(..) | Utf8Error(..))
        );
        // The statements are fixed, so one that is refused has met tables that are not as we left them.
        let cause = match if is_garbled { Some(DatabaseCorrupt) } else { code(&*error) } {
            Some(DatabaseCorrupt | ConstraintViolation | Unknown) => {
                format!("it is damaged ({error})")
            }
            Some(NotADatabase) => "it is not a database, or its first bytes are damaged".into(),
            Some(DatabaseBusy) => {
                format!("another program has kept it locked for {} seconds", PATIENCE.as_secs())
            }
            Some(ReadOnly) => "it or its folder is read-only".into(),
            Some(CannotOpen) => "it or its folder is read-only, or may not be opened".into(),
            Some(DiskFull) => "the disk is full".into(),
            Some(SystemIoFailure) => "the disk is full, over a quota or failing".into(),
            _ => error.to_string(),
        };
        fault(format_args!("the store {}: {cause}", path.display()))
    })
}

pub(super) fn code(error: &(dyn Error + 'static)) -> Option<ErrorCode> {
    match error.downcast_ref()? {
        SqliteFailure(error, _) | SqlInputError { error, .. } => Some(error.code),
        _ => None,
    }
}

pub(super) fn cannot_write(error: &(dyn Error + 'static)) -> bool {
    matches!(code(error), Some(ReadOnly | CannotOpen | DiskFull | SystemIoFailure))
}
