//! A batch of writes as one transaction.

use super::*;
use rusqlite::{CachedStatement, Params, Transaction, TransactionBehavior::Immediate, params};

struct Batch<'a> {
    db: &'a Connection,
    owners: &'a Owners,
    /// Most writes append, so this one skips even the statement cache.
    append: CachedStatement<'a>,
    /// The lease last found to be good; neighbouring writes mostly share one.
    checked: Option<Lease>,
}

pub(super) fn commit(db: &Connection, owners: &Owners, writes: &[Write]) -> Outcome<Vec<Written>> {
    let append = db.prepare_cached("INSERT INTO entries VALUES (?, ?)")?;
    let mut batch = Batch { db, owners, append, checked: None };
    batch.execute("BEGIN IMMEDIATE", [])?;
    let written: Outcome<_> = writes.iter().map(|write| batch.apply(write)).collect();
    let written = written.and_then(|written: Vec<_>| {
        let changed = writes.iter().zip(&written).filter_map(|(write, written)| match written {
            Written::Owner(row) => (row.state != RunState::Completed).then_some(row.lease.run),
            Written::Done => write.news(),
            Written::Refused => None,
        });
        news::add(db, &Vec::from_iter(changed))?;
        batch.execute("COMMIT", []).map(|_| written)
    });
    // Some failures, a full disk among them, may have rolled back already.
    if !db.is_autocommit() {
        batch.execute("ROLLBACK", [])?;
    }
    written
}

pub(super) fn send(db: &Connection, run: u64, key: &str, body: &str) -> Outcome<Written> {
    let transaction = Transaction::new_unchecked(db, Immediate)?;
    let mut add = db.prepare_cached(
        "INSERT INTO questions (id, key, decided, decision, body)
         SELECT ?2 + decisions + 1, ?3, decisions + 1, '', ?4 FROM runs WHERE number = ?1
         AND NOT EXISTS (SELECT 1 FROM questions WHERE key = ?3 AND id BETWEEN ?2 AND ?5)",
    )?;
    let [first, last] = [MESSAGE_IDS, u64::MAX].map(|id| entry_id(run, id));
    if add.execute(params![run, first, key, body, last])? == 0 {
        return Ok(Written::Refused);
    }
    db.prepare_cached("UPDATE runs SET decisions = decisions + 1 WHERE number = ?")?
        .execute([run])?;
    news::add(db, &[run])?;
    Ok(transaction.commit().map(|()| Written::Done)?)
}

impl Batch<'_> {
    /// Whether the statement changed a row.
    fn execute(&self, sql: &str, values: impl Params) -> Outcome<bool> {
        Ok(self.db.prepare_cached(sql)?.execute(values)? > 0)
    }

    fn apply(&mut self, write: &Write) -> Outcome<Written> {
        let done = match write {
            Write::Create { runtime, workflow, id, changes } => {
                let Some(run) = self.create(runtime, workflow, id.as_deref())? else {
                    return Ok(Written::Refused);
                };
                return self.own(run, changes);
            }
            Write::Claim(lease, changes)
                if self.is_free(*lease)?
                    && read::last_entry(self.db, lease.run)? < Change::first_entry(changes) =>
            {
                self.execute(
                    "UPDATE runs SET epoch = epoch + 1, owner = ?, state = 'pending', halt = 0
                     WHERE number = ?",
                    params![self.owners.me()?, lease.run],
                )?;
                return self.own(lease.run, changes);
            }
            Write::Change(lease, changes) if self.is_held(*lease)? => {
                self.change(lease.run, changes)?;
                true
            }
            Write::Halt(lease, halt) => self.execute(
                "UPDATE runs SET halt = max(halt, ?) WHERE number = ? AND epoch = ?",
                [*halt as u64 + 1, lease.run, lease.epoch],
            )?,
            Write::Decide { run, id, decision } => {
                self.execute(
                    "UPDATE questions
                     SET decision = ?, decided = (SELECT decisions + 1 FROM runs WHERE number = ?)
                     WHERE id = ? AND NOT decided AND NOT closed",
                    params![decision, run, entry_id(*run, *id)],
                )? && self
                    .execute("UPDATE runs SET decisions = decisions + 1 WHERE number = ?", [run])?
            }
            Write::Leave { run, name, bytes } => self.execute(
                "INSERT OR REPLACE INTO blobs SELECT number, ?, ? FROM runs WHERE number = ?",
                params![name, bytes, run],
            )?,
            Write::Delete(lease) if self.is_free(*lease)? => {
                let ids = [entry_id(lease.run, 0), entry_id(lease.run, u64::MAX)];
                self.execute("DELETE FROM entries WHERE id BETWEEN ? AND ?", ids)?;
                self.execute("DELETE FROM questions WHERE id BETWEEN ? AND ?", ids)?;
                self.execute("DELETE FROM blobs WHERE run = ?", [lease.run])?;
                self.execute("DELETE FROM runs WHERE number = ?", [lease.run])?
            }
            Write::Claim(..) | Write::Change(..) | Write::Delete(_) => false,
        };
        Ok(if done { Written::Done } else { Written::Refused })
    }

    fn create(&self, runtime: &str, workflow: &str, id: Option<&str>) -> Outcome<Option<u64>> {
        let Some(id) = id else {
            loop {
                let mut count = self.db.prepare_cached(
                    "INSERT INTO counters VALUES (?, ?, 1)
                     ON CONFLICT DO UPDATE SET last = last + 1 RETURNING last",
                )?;
                let n: u64 = count.query_one([runtime, workflow], |row| row.get(0))?;
                if let Some(run) =
                    self.create(runtime, workflow, Some(&format!("{workflow}:{n}")))?
                {
                    return Ok(Some(run));
                }
            }
        };
        // Asked first, as an ignored insert still writes to the table of run numbers.
        let mut taken =
            self.db.prepare_cached("SELECT 1 FROM runs WHERE id = ? AND runtime = ?")?;
        if taken.exists([id, runtime])? {
            return Ok(None);
        }
        self.execute(
            "INSERT INTO runs (runtime, id, workflow, owner, created, updated)
             VALUES (?1, ?2, ?3, ?4, ?5, ?5)",
            params![runtime, id, workflow, self.owners.me()?, now_ms()],
        )?;
        Ok(Some(self.db.last_insert_rowid().try_into()?))
    }

    fn own(&mut self, run: u64, changes: &[Change]) -> Outcome<Written> {
        self.checked = None;
        self.change(run, changes)?;
        Ok(Written::Owner(Box::new(self.run(run)?.ok_or("it is damaged: a run vanished")?)))
    }

    fn run(&self, run: u64) -> Outcome<Option<RunRow>> {
        let query = RunQuery { numbers: Some(vec![run]), ..RunQuery::default() };
        Ok(read::runs(self.db, self.owners, &query)?.pop())
    }

    fn is_free(&mut self, lease: Lease) -> Outcome<bool> {
        self.checked = None;
        Ok(self.run(lease.run)?.is_some_and(|run| run.lease == lease && !run.state.is_owned()))
    }

    fn is_held(&mut self, lease: Lease) -> Outcome<bool> {
        if self.checked != Some(lease) {
            let mut held = self.db.prepare_cached(
                "SELECT 1 FROM runs
                 WHERE number = ? AND epoch = ? AND state IN ('pending', 'running')",
            )?;
            self.checked = held.exists([lease.run, lease.epoch])?.then_some(lease);
        }
        Ok(self.checked.is_some())
    }

    fn change(&mut self, run: u64, changes: &[Change]) -> Outcome<()> {
        for change in changes {
            match change {
                Change::Append(number, entry) => {
                    self.append.execute(params![entry_id(run, *number), entry])? > 0
                }
                Change::Put(name, bytes) => self.execute(
                    "INSERT OR REPLACE INTO blobs VALUES (?, ?, ?)",
                    params![run, name, bytes],
                )?,
                Change::Ask { id, key, body } => self.execute(
                    "INSERT INTO questions (id, key, body) VALUES (?, ?, ?)",
                    params![entry_id(run, *id), key, body],
                )?,
                Change::Close(id) => self.execute(
                    "UPDATE questions SET closed = 1 WHERE id = ?",
                    [entry_id(run, *id)],
                )?,
                Change::State(state, details) => {
                    self.checked = None;
                    self.execute(
                        "UPDATE runs SET state = ?, details = ?, updated = ? WHERE number = ?",
                        params![state.as_str(), details, now_ms(), run],
                    )?
                }
            };
        }
        Ok(())
    }
}
