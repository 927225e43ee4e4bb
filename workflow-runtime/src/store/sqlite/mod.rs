//! The default store: one SQLite file.

mod explain;
mod gitignore;
mod high_water_mark;
mod identity;
mod news;
mod open;
mod owners;
mod read;
mod write;

use super::*;
use explain::{cannot_write, code, explain};
use high_water_mark::HighWaterMark;
use identity::Identity;
use owners::Owners;
use parking_lot::Mutex;
use rusqlite::{Connection, ErrorCode::DatabaseBusy};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

/// How often commits that only append look for the files. Once a file's times have been read, Linux
/// updates them at its next write, which makes the sync after that slower.
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A store in one SQLite file, which any number of processes on one machine can share.
///
/// Each commit is synced to disk, and only the file's owner can read it. In a git repository its
/// files are ignored, by way of `.git/info/exclude` if need be.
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
    writer: Mutex<Writer>,
    /// Set once the writer has connected.
    identity: OnceLock<Identity>,
    owners: Owners,
}

#[derive(Default)]
struct Writer {
    /// `None` for as long as the store cannot be written.
    db: Option<Connection>,
    high_water_mark: Option<HighWaterMark>,
    relaxed: bool,
    has_begun: bool,
    files_checked: Option<Instant>,
    locked_out: bool,
}

/// Whatever can go wrong inside; [`explain`] adds the path.
type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

impl Sqlite {
    /// Where a runner keeps its runs unless it is given a store.
    pub const DEFAULT_PATH: &str = ".workflow/runs.db";

    /// Opens the store at `path`, and creates it and its folders if need be. One that is read-only,
    /// or on a full disk, can still be read.
    pub fn open(path: impl AsRef<Path>) -> StoreResult<Self> {
        let path = path.as_ref();
        Self::check_path(path)?;
        explain(path, open::create(path).and_then(|()| Self::connect(path)))
    }

    /// Opens the store at `path`. If there is none, the error's kind is `NotFound`.
    pub fn open_existing(path: impl AsRef<Path>) -> StoreResult<Self> {
        let path = path.as_ref();
        Self::check_path(path)?;
        let why = match path.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => "",
            Ok(file) if file.is_file() && file.len() == 0 => ": the file is empty",
            _ => return explain(path, Self::connect(path)),
        };
        let message = format_args!("there is no store at {}{why}", path.display());
        Err(RunError::new(ErrorKind::NotFound, message))
    }

    /// Refuses a URL or a connection string such as `host=db password=..`, as opening one does. The
    /// error's kind is `Invalid`, and it does not quote the path.
    pub fn check_path(path: impl AsRef<Path>) -> StoreResult<()> {
        if open::is_connection_string(path.as_ref()) {
            let message = "the store looks like a connection string, not a file's path; give \
                           Postgres as postgres://USER@HOST/DATABASE, or begin a path with ./";
            return Err(RunError::new(ErrorKind::Invalid, message));
        }
        Ok(())
    }

    fn connect(path: &Path) -> Outcome<Self> {
        // Every process must find the same lock files, whichever link it came by.
        let path = path.canonicalize()?;
        if !path.is_file() {
            return Err("it is not a file; name one, such as runs.db in a folder".into());
        }
        let owners = Owners::beside(&path);
        let db = match open::writer(&path, &owners) {
            Err(error) if cannot_write(&*error) && open::glance(&path).is_ok() => None,
            db => Some(db?),
        };
        let identity = if db.is_some() { Identity::of(&path)?.into() } else { OnceLock::new() };
        let writer = Mutex::new(Writer { db, ..Writer::default() });
        Ok(Self { path, reader: Mutex::default(), writer, identity, owners })
    }

    /// Stops syncing each commit. Results then survive `kill -9`, but a power cut can lose the
    /// last of them, and with those the record that a `once` step ran.
    pub fn relax_sync(mut self) -> StoreResult<Self> {
        let writer = self.writer.get_mut();
        writer.relaxed = true;
        let relaxed =
            writer.db.iter().try_for_each(|it| it.execute_batch("PRAGMA synchronous = NORMAL"));
        explain(&self.path, relaxed.map_err(Into::into)).map(|()| self)
    }

    fn read<T>(&self, read: impl FnOnce(&Connection) -> Outcome<T>) -> StoreResult<T> {
        let identity = self.identity.get();
        explain(&self.path, identity.map_or(Ok(()), Identity::check_database))?;
        let outcome = match &mut *self.reader.lock() {
            Some(reader) => read(reader),
            None if identity.is_none() => open::glance(&self.path).and_then(|it| read(&it)),
            reader => {
                let idle = self.writer.try_lock().filter(|_| !self.owners.has_owned());
                match idle.as_ref().and_then(|writer| writer.db.as_ref()) {
                    Some(db) => read(db),
                    None => open::connect(&self.path).and_then(|it| read(reader.insert(it))),
                }
            }
        };
        explain(&self.path, outcome)
    }

    /// Makes a transaction of `writes`, or with `None` of some other change.
    fn write(
        &self,
        writes: Option<&[Write]>,
        commit: impl FnOnce(&Connection) -> Outcome<Vec<Written>>,
    ) -> Outcome<Vec<Written>> {
        let all = |is: fn(&Write) -> bool| writes.is_some_and(|it| it.iter().all(is));
        let writer = &mut *self.writer.lock();
        let db = match &mut writer.db {
            Some(db) => db,
            none => none.insert(open::writer(&self.path, &self.owners)?),
        };
        let identity = match self.identity.get() {
            Some(identity) => identity,
            None => Identity::of(&self.path).map(|it| self.identity.get_or_init(|| it))?,
        };
        let only_appends = writer.has_begun && all(is_append);
        if !only_appends {
            // Other writes may make files, which must not land beside another store.
            identity.check_database()?;
        }
        if !writer.has_begun && !all(Write::is_empty) {
            HighWaterMark::check(db, &self.owners.high_water_mark())?;
            open::raise_format(db)?;
            db.execute_batch(news::SCHEMA)?;
            // The repository may be newer than the store, which works whether or not git is told.
            let _ = gitignore::ignore_store(&self.path);
            writer.has_begun = true;
        }
        let written = commit(db);

        // Checked last, so that the end of a run is reported only if it was to files that had names.
        if !only_appends || writer.files_checked.is_none_or(|at| at.elapsed() >= CHECK_INTERVAL) {
            writer.files_checked = None;
            identity.check_database()?;
            identity.check_log()?;
            writer.files_checked = Some(Instant::now());
        }

        // The writes that end a run must not each wait as long again.
        let locked_out = written.as_ref().is_err_and(|it| code(&**it) == Some(DatabaseBusy));
        if locked_out != std::mem::replace(&mut writer.locked_out, locked_out) {
            let _ = db.busy_timeout(open::PATIENCE / if locked_out { 30 } else { 1 });
        }
        // Without the sync, a power cut may take what the mark names.
        if let Some(written) = written.as_ref().ok().filter(|_| !writer.relaxed) {
            let open = || HighWaterMark::open(&self.owners.high_water_mark()).ok();
            writer.high_water_mark = writer.high_water_mark.take().or_else(open);
            if let Some(mark) = &mut writer.high_water_mark {
                mark.note(writes.unwrap_or_default(), written);
            }
        }
        written
    }
}

impl Store for Sqlite {
    fn file(&self) -> Option<&Path> {
        Some(&self.path)
    }

    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        explain(&self.path, self.write(Some(writes), |db| write::commit(db, &self.owners, writes)))
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        self.read(|db| read::runs(db, &self.owners, query))
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        self.read(|db| read::entries(db, run, after, limit))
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

    fn news(&self, after: Option<u64>) -> StoreResult<News> {
        self.read(|db| news::read(db, after))
    }

    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        let written = self.write(None, |db| write::send(db, run, key, body).map(|it| vec![it]));
        Ok(explain(&self.path, written)? == [Written::Done])
    }
}

fn is_append(write: &Write) -> bool {
    let Write::Change(_, changes) = write else { return false };
    changes.iter().all(|change| matches!(change, Change::Append(..)))
}

/// Run and entry number make one row id, so a step's commit touches one page of one tree.
fn entry_id(run: u64, number: u64) -> u64 {
    run << 32 | number.min(u32::MAX.into())
}
