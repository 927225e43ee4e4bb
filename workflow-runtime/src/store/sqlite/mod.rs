//! The default store: one SQLite file.

mod open;
mod owners;
mod read;
mod write;

use super::*;
use owners::Owners;
use parking_lot::Mutex;
use rusqlite::Connection;
use std::path::{Path, PathBuf};

/// A store in one SQLite file, which any number of processes on one machine can share.
///
/// Each commit is synced to disk, and only the file's owner can read it.
///
/// ```
/// # let dir = tempfile::tempdir()?;
/// # let path = dir.path().join("runs.db");
/// use workflow_runtime::{Runner, Sqlite};
///
/// let runner = Runner::builder().store(Sqlite::open(path)?).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Sqlite {
    path: PathBuf,
    /// A second connection, so that reads do not wait for a sync. It is opened only once that
    /// could happen.
    reader: Mutex<Option<Connection>>,
    writer: Mutex<Connection>,
    owners: Owners,
}

/// Whatever can go wrong inside; [`Sqlite::explain`] adds the path.
type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

impl Sqlite {
    /// Where a runner keeps its runs unless it is given a store.
    pub const DEFAULT_PATH: &str = ".workflow/runs.db";

    /// Opens the store at `path`, and creates it and its folders if need be.
    pub fn open(path: impl AsRef<Path>) -> StoreResult<Self> {
        let path = path.as_ref();
        Self::explain(path, open::create(path))?;
        Self::open_existing(path)
    }

    /// Opens the store at `path`. If there is none, the error's kind is `NotFound`.
    pub fn open_existing(path: impl AsRef<Path>) -> StoreResult<Self> {
        let path = path.as_ref();
        if path.try_exists().is_ok_and(|exists| !exists) {
            let message = format_args!("there is no store at {}", path.display());
            return Err(RunError::new(ErrorKind::NotFound, message));
        }
        let open = || {
            // Every process must find the same lock files, whichever link it came by.
            let path = path.canonicalize()?;
            let owners = Owners::beside(&path);
            let writer = Mutex::new(open::writer(&path, &owners)?);
            Ok(Self { path, reader: Mutex::default(), writer, owners })
        };
        Self::explain(path, open())
    }

    /// Stops syncing each commit. Results then survive `kill -9`, but a power cut can lose the
    /// last of them, and with those the record that a `once` step ran.
    pub fn relax_sync(self) -> StoreResult<Self> {
        let relaxed = self.writer.lock().pragma_update(None, "synchronous", "NORMAL");
        Self::explain(&self.path, relaxed.map_err(Into::into)).map(|()| self)
    }

    fn explain<T>(path: &Path, outcome: Outcome<T>) -> StoreResult<T> {
        outcome.map_err(|error| fault(format_args!("the store {}: {error}", path.display())))
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> Outcome<T>) -> StoreResult<T> {
        self.read_as(true, read)
    }

    fn read_as<T>(
        &self,
        brief: bool,
        read: impl FnOnce(&Connection) -> Outcome<T>,
    ) -> StoreResult<T> {
        let outcome = match &mut *self.reader.lock() {
            Some(reader) => read(reader),
            reader => match self.writer.try_lock().filter(|_| brief && !self.owners.has_owned()) {
                Some(writer) => read(&writer),
                None => open::connect(&self.path).and_then(|it| read(reader.insert(it))),
            },
        };
        Self::explain(&self.path, outcome)
    }
}

impl Store for Sqlite {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        Self::explain(&self.path, write::commit(&self.writer.lock(), &self.owners, writes))
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        self.read(|db| read::runs(db, &self.owners, query))
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        self.read_as(false, |db| read::entries(db, run, after, limit))
    }

    fn last_entry(&self, run: u64) -> StoreResult<u64> {
        self.read(|db| read::last_entry(db, run))
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        self.read(|db| read::blob(db, run, name))
    }

    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>> {
        self.read(|db| read::questions(db, query))
    }
}

/// Run and entry number make one row id, so a step's commit touches one page of one tree.
fn entry_id(run: u64, number: u64) -> u64 {
    run << 32 | number.min(u32::MAX.into())
}
