//! Creating the file, and checking that it is one of ours.

use super::{Outcome, Sqlite, gitignore, owners::Owners};
use crate::store::{FORMAT, check_format};
use parking_lot::Mutex;
use rusqlite::{Connection, Error::SqliteFailure, MAIN_DB, OpenFlags, ffi};
use rusqlite::{Transaction, TransactionBehavior::Immediate};
use std::path::{Path, PathBuf};
use std::{fs, io, time::Duration};

/// "WkFl", in the file's header.
const APPLICATION: i32 = 0x576b_466c;

/// How long another program may hold the store's lock.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);

const SCHEMA: &str = "
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        runtime TEXT NOT NULL,
        id TEXT NOT NULL,
        workflow TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'pending',
        epoch INTEGER NOT NULL DEFAULT 1,
        owner TEXT NOT NULL,
        halt INTEGER NOT NULL DEFAULT 0,
        decisions INTEGER NOT NULL DEFAULT 0,
        created INTEGER NOT NULL,
        updated INTEGER NOT NULL,
        details TEXT NOT NULL DEFAULT '',
        UNIQUE (id, runtime)
    ) STRICT;
    CREATE TABLE counters (
        runtime TEXT, workflow TEXT, last INTEGER NOT NULL, PRIMARY KEY (runtime, workflow)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE entries (id INTEGER PRIMARY KEY, entry BLOB NOT NULL) STRICT;
    CREATE TABLE blobs (
        run INTEGER NOT NULL, name TEXT NOT NULL, bytes BLOB NOT NULL, UNIQUE (run, name)
    ) STRICT;
    CREATE TABLE questions (
        id INTEGER PRIMARY KEY,
        key TEXT NOT NULL,
        closed INTEGER NOT NULL DEFAULT 0,
        decided INTEGER NOT NULL DEFAULT 0,
        decision TEXT,
        body TEXT NOT NULL
    ) STRICT;
    CREATE INDEX questions_by_key ON questions (key);
";

pub(super) fn side_file(store: &Path, suffix: &str) -> PathBuf {
    let mut path = store.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// Whether this is meant for a database server: a URL, `USER:PASSWORD@HOST`, or `NAME=VALUE` pairs.
pub(super) fn is_connection_string(path: &Path) -> bool {
    const FIRST: [&str; 9] =
        ["database", "dbname", "host", "hostaddr", "port", "server", "service", "sslmode", "user"];
    let text = path.to_string_lossy().trim().to_lowercase();
    if text.starts_with("./") {
        return false;
    }
    let is_user_and_password = |it: &str| it.contains(':') && !it.contains(['/', '\\']);
    let mut names = text.split_inclusive('=').filter_map(|it| it.strip_suffix('=')).map(str::trim);
    let is_secret = |name: &str| matches!(name.rsplit([' ', ';']).next(), Some("password" | "pwd"));
    text.contains("://")
        || text.split_once(':').is_some_and(|it| matches!(it.0, "postgres" | "postgresql"))
        || text.split_once('@').is_some_and(|it| is_user_and_password(it.0))
        || names.clone().next().is_some_and(|name| FIRST.contains(&name))
        || names.any(is_secret)
}

pub(super) fn private_dir(path: &Path) -> io::Result<()> {
    let mut builder = fs::DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Makes an empty file that only its owner can read; SQLite gives its log the same mode.
pub(super) fn create(path: &Path) -> Outcome<()> {
    // Closing any descriptor of a file drops the process's SQLite locks on it, so no other
    // thread may open the store while ours is open.
    static CREATING: Mutex<()> = Mutex::new(());
    let _only_thread = CREATING.lock();

    if let Some(folder) = path.parent().filter(|it| !it.as_os_str().is_empty() && !it.exists()) {
        private_dir(folder)?;
        if path.ends_with(Sqlite::DEFAULT_PATH) {
            gitignore::ignore_folder(folder)?;
        }
    }
    if !path.exists() {
        // Whoever has deleted a store means to start afresh.
        let _ = fs::remove_file(Owners::beside(path).high_water_mark());
    }
    let mut options = fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    match options.write(true).create_new(true).open(path) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
        _ => Ok(()),
    }
}

pub(super) fn connect(path: &Path) -> Outcome<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags(path, flags)?;
    // Asked first, as a query would leave a log that is read-only too, and stays so.
    if db.is_readonly(MAIN_DB)? {
        return Err(SqliteFailure(ffi::Error::new(ffi::SQLITE_READONLY), None).into());
    }
    db.busy_timeout(PATIENCE)?;
    db.set_prepared_statement_cache_capacity(32);
    // A record is read once, so keeping its pages would only cost fresh memory for each. A large
    // commit still holds all of its own.
    db.execute_batch("PRAGMA cache_size = 20; PRAGMA cache_spill = 1000")?;
    Ok(db)
}

pub(super) fn writer(path: &Path, owners: &Owners) -> Outcome<Connection> {
    let db = connect(path)?;
    // A short log is soon written over, which syncs faster than a growing file, and is quick to
    // recover after a crash.
    db.execute_batch(
        "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA wal_autocheckpoint = 128;
         PRAGMA journal_size_limit = 16777216",
    )?;
    if is_blank(&db)? {
        // SQLite does not wait its turn to change the journal mode.
        let _only_process = owners.exclude_others()?;
        if is_blank(&db)? {
            // The store works whether or not git can be told.
            let _ = gitignore::ignore_store(path);
            // A row is not split to fill a page, so with SQLite's own 4 KiB every answer or tool
            // result of 2 KB would take a page to itself. Larger pages slow each sync.
            db.execute_batch(&format!(
                "PRAGMA page_size = 8192; PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {SCHEMA} {};
                 PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {FORMAT}; COMMIT",
                super::news::SCHEMA
            ))?;
        }
    }
    Ok(db)
}

/// Marks an older store as being of this release's [`FORMAT`].
pub(super) fn raise_format(db: &Connection) -> Outcome<()> {
    let format = || db.pragma_query_value(None, "user_version", |row| row.get::<_, i32>(0));
    if format()? != FORMAT {
        let transaction = Transaction::new_unchecked(db, Immediate)?;
        // A newer release may have raised it further since it was opened.
        check_format(format()?)?;
        db.pragma_update(None, "user_version", FORMAT)?;
        transaction.commit()?;
    }
    Ok(())
}

/// For a store that cannot be written. SQLite makes files even to read one, unless it is told that
/// nothing will change, so this connection is good for one look only.
pub(super) fn glance(path: &Path) -> Outcome<Connection> {
    let immutable = !side_file(path, "-wal").metadata().is_ok_and(|log| log.len() > 0);
    let name = path.as_os_str().as_encoded_bytes().iter().map(|byte| format!("%{byte:02x}"));
    let uri = format!("file:{}?immutable={immutable}", String::from_iter(name));
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let db = Connection::open_with_flags(uri, flags)?;
    if is_blank(&db)? { Err("it is empty, and cannot be written".into()) } else { Ok(db) }
}

fn is_blank(db: &Connection) -> Outcome<bool> {
    let _snapshot = db.unchecked_transaction()?;
    let header = |name| db.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
    match (header("application_id")?, header("user_version")?) {
        (APPLICATION, format) => Ok(check_format(format).map(|()| false)?),
        (0, 0) if !db.prepare("SELECT 1 FROM sqlite_schema")?.exists([])? => Ok(true),
        _ => Err("it is some other program's database; choose another path".into()),
    }
}
