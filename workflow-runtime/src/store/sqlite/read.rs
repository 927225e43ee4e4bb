//! Queries.

use super::*;
use rusqlite::{OptionalExtension, Row, ToSql, params, types::ValueRef};

/// A `WHERE` clause with only the conditions in use, so that SQLite can choose an index.
#[derive(Default)]
struct Filter {
    sql: String,
    values: Vec<Box<dyn ToSql>>,
}

impl Filter {
    fn and(&mut self, condition: &str, value: Option<impl ToSql + 'static>) {
        if let Some(value) = value {
            self.sql += " AND ";
            self.sql += condition;
            self.values.push(Box::new(value));
        }
    }
}

pub(super) fn runs(db: &Connection, owners: &Owners, query: &RunQuery) -> Outcome<Vec<RunRow>> {
    let mut filter = Filter::default();
    let numbers = query.numbers.as_ref().map(serde_json::to_string).transpose()?;
    filter.and("number IN (SELECT value FROM json_each(?))", numbers);
    filter.and("runtime = ?", query.runtime.clone());
    filter.and("id = ?", query.id.clone());
    filter.and("workflow = ?", query.workflow.clone());
    // Whether a run is interrupted depends on its owner, so those are sifted below.
    let states = query.states.as_ref().map(serde_json::to_string).transpose()?;
    let stored = "(state IN (SELECT value FROM json_each(?)) OR state IN ('pending', 'running'))";
    filter.and(stored, states);

    let mut select = db.prepare_cached(&format!(
        "SELECT number, epoch, runtime, id, workflow, state, owner, halt, decisions, created,
                updated, details
         FROM runs WHERE true {} ORDER BY number DESC",
        filter.sql
    ))?;
    let mut rows = select.query(rusqlite::params_from_iter(filter.values))?;
    let mut runs = Vec::new();
    while query.limit.is_none_or(|limit| runs.len() < limit)
        && let Some(row) = rows.next()?
    {
        let run = run_row(row, owners)?;
        if query.states.as_ref().is_none_or(|states| states.contains(&run.state)) {
            runs.push(run);
        }
    }
    Ok(runs)
}

fn run_row(row: &Row<'_>, owners: &Owners) -> Outcome<RunRow> {
    let state: Option<RunState> = text(row, 5).parse().ok();
    // The runtime refuses a run without details, and says that it is damaged.
    let details = if state.is_some() { text(row, 11) } else { String::new() };
    let state = state.unwrap_or(RunState::Failed);
    let orphaned = state.is_owned() && !owners.is_alive(&text(row, 6))?;
    Ok(RunRow {
        lease: Lease { run: row.get(0)?, epoch: row.get(1)? },
        runtime: text(row, 2),
        id: text(row, 3),
        workflow: text(row, 4),
        state: if orphaned { RunState::Interrupted } else { state },
        halt: Halt::from_rank(row.get(7)?),
        decisions: row.get(8)?,
        created: row.get(9).unwrap_or_default(),
        updated: row.get(10).unwrap_or_default(),
        details,
    })
}

/// Whatever is there: one damaged row must not hide the others, and checksums tell which it is.
fn text(row: &Row<'_>, column: usize) -> String {
    let bytes = row.get_ref_unwrap(column).as_bytes().unwrap_or_default();
    str::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes).into(), str::to_owned)
}

pub(super) fn entries(
    db: &Connection,
    run: u64,
    after: u64,
    limit: usize,
) -> Outcome<Vec<(u64, Vec<u8>)>> {
    // SQLite checks the lower bound only at the first row, and a misplaced page has another run's.
    let mut select = db.prepare_cached(
        "SELECT id & 0xffffffff, entry FROM entries
         WHERE id > ?1 AND id <= ?2 AND +id > ?1 ORDER BY id",
    )?;
    let range = [entry_id(run, after), entry_id(run, u64::MAX)];
    let rows = select.query_map(range, |row| Ok((row.get(0)?, row.get(1)?)))?;
    Ok(rows.take(limit).collect::<Result<_, _>>()?)
}

pub(super) fn last_entry(db: &Connection, run: u64) -> Outcome<u64> {
    let mut select = db.prepare_cached(
        "SELECT id & 0xffffffff FROM entries WHERE id BETWEEN ? AND ? ORDER BY id DESC",
    )?;
    let range = [entry_id(run, 0), entry_id(run, u64::MAX)];
    Ok(select.query_row(range, |row| row.get(0)).optional()?.unwrap_or(0))
}

pub(super) fn blob(db: &Connection, run: u64, name: &str) -> Outcome<Option<Vec<u8>>> {
    let mut select = db.prepare_cached("SELECT bytes FROM blobs WHERE run = ? AND name = ?")?;
    Ok(select.query_row(params![run, name], |row| row.get(0)).optional()?)
}

pub(super) fn questions(db: &Connection, query: &QuestionQuery) -> Outcome<Vec<QuestionRow>> {
    let mut filter = Filter::default();
    let ids = query.ids.clone().unwrap_or(0..u64::MAX);
    filter.and("id >= ?", query.run.map(|run| entry_id(run, ids.start)));
    filter.and("id < ?", query.run.map(|run| entry_id(run, ids.end)));
    filter.and("key = ?", query.key.clone());
    filter.and("closed = ?", query.open.then_some(false));
    filter.and("decided > ?", query.decided_after);
    let runtime = "(SELECT runtime FROM runs WHERE number = questions.id >> 32) = ?";
    filter.and(runtime, query.runtime.clone());

    let mut select = db.prepare_cached(&format!(
        "SELECT id >> 32, id & 0xffffffff, key, body, decision, closed
         FROM questions WHERE true {} ORDER BY id",
        filter.sql
    ))?;
    let rows = select.query_map(rusqlite::params_from_iter(filter.values), |row| {
        Ok(QuestionRow {
            run: row.get(0)?,
            id: row.get(1)?,
            key: text(row, 2),
            body: text(row, 3),
            decision: (row.get_ref(4)? != ValueRef::Null).then(|| text(row, 4)),
            closed: row.get(5)?,
        })
    })?;
    Ok(rows.collect::<Result<_, _>>()?)
}
