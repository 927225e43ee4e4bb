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
    let rows_a_commit = match workload {
        "seq" => 1,
        "fanout" => 1000,
        _ => return Err(format!("the floor has no workload {workload}").into()),
    };
    let mut db = Connection::open(path)?;
    db.execute_batch(&format!(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = {sync};
         CREATE TABLE results (id INTEGER PRIMARY KEY, result TEXT NOT NULL)"
    ))?;
    commit(&mut db, 0..1)?;

    let (start, mut bytes) = (Instant::now(), 0);
    for first in (0..n).step_by(rows_a_commit) {
        bytes += commit(&mut db, first..n.min(first + rows_a_commit))?;
    }
    let wall = start.elapsed();
    let rows: usize = db.query_row("SELECT count(*) FROM results", [], |row| row.get(0))?;
    Ok(Report { wall, bytes, executed: rows - 1 })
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
