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
                let holder =
                    lock_holder(path).map(|id| format!(" (process {id}, which may be suspended)"));
                let (seconds, holder) = (PATIENCE.as_secs(), holder.unwrap_or_default());
                format!("another program has kept it locked for {seconds} seconds{holder}")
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

/// The process that is writing to the store, as Linux tells. SQLite's write lock is byte 120 of `-shm`.
fn lock_holder(_store: &Path) -> Option<u32> {
    #[cfg(target_os = "linux")]
    {
        let file = super::open::side_file(_store, "-shm").metadata().ok()?;
        let inode = format!(":{}", std::os::unix::fs::MetadataExt::ino(&file));
        let locks = std::fs::read_to_string("/proc/locks").ok()?;
        locks.lines().find_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
            [_, "POSIX", _, "WRITE", id, file, "120", _] if file.ends_with(&inode) => {
                id.parse().ok()
            }
            _ => None,
        })
    }
    #[cfg(not(target_os = "linux"))]
    None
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
