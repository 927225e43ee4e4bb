//! The least that storing the results in SQLite can cost: inserts, with no engine around them.

use crate::{Report, Result, payload};
use rusqlite::Connection;
use std::{ops::Range, time::Instant};

pub fn time(path: &str, store: &str, workload: &str, n: usize) -> Result<Report> {
    let sync = match store {
        "sqlite-full" => "FULL",
        "sqlite-normal" => "NORMAL",
        _ => return Err(format!("the floor has no store {store}").into()),
    };
    if workload == "replay" {
        return replay(path, sync, n);
    }
    let rows_a_commit = match workload {
        "seq" | "crash" => 1,
        "fanout" => 1000,
        _ => return Err(format!("the floor has no workload {workload}").into()),
    };
    let mut db = Connection::open(path)?;
    db.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = {sync};
         CREATE TABLE results (id INTEGER PRIMARY KEY, result TEXT NOT NULL)"
    ))?;
    if workload == "crash" {
        (0..n - 1).try_for_each(|step| commit(&mut db, step..step + 1).map(drop))?;
        std::process::exit(9);
    }
    commit(&mut db, 0..1)?;

    let (start, mut bytes) = (Instant::now(), 0);
    for first in (0..n).step_by(rows_a_commit) {
        bytes += commit(&mut db, first..n.min(first + rows_a_commit))?;
    }
    let wall = start.elapsed();
    let rows: usize = db.query_row("SELECT count(*) FROM results", [], |row| row.get(0))?;
    Ok(Report { wall, bytes, executed: rows - 1 })
}

/// Opens the store after a crash, takes the run, reads its results, adds the last, and ends it.
fn replay(path: &str, sync: &str, n: usize) -> Result<Report> {
    let start = Instant::now();
    let mut db = Connection::open(path)?;
    db.execute_batch(&format!("PRAGMA synchronous = {sync}; PRAGMA user_version = 1"))?;
    let mut read = db.prepare("SELECT result FROM results")?;
    let lengths = read.query_map([], |row| Ok(row.get::<_, String>(0)?.len()))?;
    let bytes = lengths.sum::<rusqlite::Result<usize>>()?;
    drop(read);
    let bytes = bytes + commit(&mut db, n - 1..n)?;
    db.execute_batch("PRAGMA user_version = 2")?;
    Ok(Report { wall: start.elapsed(), bytes, executed: 1 })
}

fn commit(db: &mut Connection, steps: Range<usize>) -> Result<usize> {
    let (transaction, mut bytes) = (db.transaction()?, 0);
    let mut insert = transaction.prepare_cached("INSERT INTO results (result) VALUES (?)")?;
    for result in steps.map(payload) {
        insert.execute([&result])?;
        bytes += result.len();
    }
    drop(insert);
    transaction.commit()?;
    Ok(bytes)
}
