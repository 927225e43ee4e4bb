//! A short log of the runs that commits have changed, for other processes to follow.

use super::*;

/// Format 1 lacks the table.
pub(super) const SCHEMA: &str =
    "CREATE TABLE IF NOT EXISTS news (number INTEGER PRIMARY KEY, runs TEXT NOT NULL) STRICT";

/// The commits that it has room for. A reader that falls further behind reads the runs themselves.
const KEPT: i64 = 4096;

/// Call it inside the transaction that changes them.
pub(super) fn add(db: &Connection, runs: &[u64]) -> Outcome<()> {
    if runs.is_empty() {
        return Ok(());
    }
    let mut add = db.prepare_cached("INSERT INTO news (runs) VALUES (?)")?;
    let number = add.insert([serde_json::to_string(runs)?])?;
    if number % 256 == 0 {
        db.prepare_cached("DELETE FROM news WHERE number <= ?")?.execute([number - KEPT])?;
    }
    Ok(())
}

pub(super) fn read(db: &Connection, after: Option<u64>) -> Outcome<News> {
    let Some(mut cursor) = after else {
        let last = db.query_one("SELECT coalesce(max(number), 0) FROM news", [], |it| it.get(0))?;
        return Ok(News { cursor: Some(last), runs: None });
    };
    let mut select = db.prepare_cached("SELECT number, runs FROM news WHERE number > ?")?;
    let (mut rows, mut runs) = (select.query([cursor])?, Some(Vec::new()));
    while let Some(row) = rows.next()? {
        let number = row.get(0)?;
        let more = serde_json::from_slice::<Vec<u64>>(row.get_ref(1)?.as_bytes()?).ok();
        match (&mut runs, more) {
            (Some(runs), Some(more)) if number == cursor + 1 => runs.extend(more),
            _ => runs = None,
        }
        cursor = number;
    }
    Ok(News { cursor: Some(cursor), runs })
}
