//! A store that many machines share.

mod batch;
mod connect;
mod connection;
mod news;
mod owner;
mod pool;

use super::*;
use ::postgres::types::{ToSql, Type};
use ::postgres::{Row, error::SqlState};
use batch::{Appends, Batch};
use connection::Connection;
use news::{CHANNEL, Feed};
use owner::Owner;
use parking_lot::Mutex;
use pool::Pool;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{sync::mpsc, thread, time::Duration};

/// How long a request is tried again while the server is away.
const PATIENCE: Duration = Duration::from_secs(60);

/// A condition that always holds, and makes its transaction's commit wait for the disk on a server
/// where commits do not. Stronger settings are left alone. It is part of each statement that
/// writes, because a pooler would not keep a session's setting.
const SYNCHRONOUS: &str = "CASE current_setting('synchronous_commit')
    WHEN 'off' THEN set_config('synchronous_commit', 'on', true) = 'on' ELSE true END";

type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);
type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A store in the schema `workflow` of a PostgreSQL database (feature `postgres`).
///
/// ```no_run
/// use workflow_runtime::{Postgres, Runner};
///
/// let store = Postgres::connect("postgres://workflow@db.example.com/workflow")?;
/// let runner = Runner::builder().store(store).build()?;
/// # Ok::<(), workflow_runtime::RunError>(())
/// ```
pub struct Postgres {
    /// The URL without its secrets.
    place: String,
    owner: Arc<Owner>,
    /// The number of the last batch sent.
    batches: Mutex<i64>,
    /// Whether its format has yet to be raised.
    is_older: AtomicBool,
    /// Started when a runner first asks for news.
    feed: std::sync::OnceLock<Arc<Mutex<Feed>>>,
    /// Taken only on drop.
    open: Option<(Arc<Pool>, mpsc::Sender<()>, thread::JoinHandle<()>)>,
}

impl Postgres {
    /// Connects, and creates the tables if need be. It blocks while it does.
    ///
    /// The password may be in `PGPASSWORD`. Connections beyond this machine use TLS unless the URL
    /// says `sslmode=disable`, and the certificate is always checked: against the file in
    /// `sslrootcert`, or else the system's store. `lease=SECONDS`, 15 by default, is how long this
    /// store may be silent before its runs can be taken over.
    pub fn connect(url: &str) -> StoreResult<Self> {
        Self::open(url, true)
    }

    /// Like [`connect`](Self::connect), but if the tables are missing the error's kind is `NotFound`.
    pub fn connect_existing(url: &str) -> StoreResult<Self> {
        Self::open(url, false)
    }

    /// The URL in a form that is safe to show: without its password and parameters.
    pub fn redact(url: &str) -> String {
        connect::redact(url)
    }

    fn open(url: &str, create: bool) -> StoreResult<Self> {
        let (place, url) = (Self::redact(url), url.to_owned());
        // The client drives a runtime of its own, which cannot be done on an async thread.
        let pool = thread::spawn(move || connect::open(&url, create)).join();
        let pool = explain(&place, pool.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))?;
        let missing =
            || RunError::new(ErrorKind::NotFound, format_args!("there is no store at {place}"));
        let connect::Opened { pool, lease, format } = pool.ok_or_else(missing)?;
        let (pool, owner) = (Arc::new(pool), Arc::new(Owner::new(lease)));

        let (alive, closed) = mpsc::channel();
        let beat = (pool.clone(), owner.clone());
        let thread = thread::Builder::new().name("workflow-heartbeat".into());
        let thread = thread.spawn(move || beat.1.beat(&beat.0, &closed));
        let open = Some((pool, alive, explain(&place, thread.map_err(Into::into))?));
        let (batches, feed) = Default::default();
        Ok(Self { place, owner, batches, is_older: (format < FORMAT).into(), feed, open })
    }

    fn request<T>(
        &self,
        request: impl FnMut(&mut Connection) -> Result<T, ::postgres::Error>,
    ) -> StoreResult<T> {
        explain(&self.place, self.pool().with(PATIENCE, request))
    }

    fn pool(&self) -> &Arc<Pool> {
        &self.open.as_ref().expect("the store is open until it is dropped").0
    }

    fn query<T>(
        &self,
        sql: &str,
        parameters: &[Parameter<'_>],
        read: impl Fn(&Row) -> Outcome<T>,
    ) -> StoreResult<Vec<T>> {
        let rows = self.request(|connection| connection.query(sql, parameters))?;
        explain(&self.place, rows.iter().map(read).collect())
    }

    fn raise_format(&self) -> StoreResult<()> {
        let sql = format!(
            "UPDATE workflow.format SET version = greatest(version, {FORMAT}) WHERE {SYNCHRONOUS}
             RETURNING version"
        );
        // A newer release may have raised it further since it was opened.
        self.query(&sql, &[], |row| Ok(check_format(row.try_get(0)?)?))?;
        self.is_older.store(false, Relaxed);
        Ok(())
    }

    /// The commonest commit, as one plain statement. It needs no batch number to be applied once,
    /// since a second copy collides with the entries of the first.
    fn append(&self, appends: &Appends<'_>) -> StoreResult<Written> {
        let sql = format!(
            "INSERT INTO workflow.entries SELECT number, unnest($3), unnest($4) FROM (
                 SELECT number FROM workflow.runs
                 WHERE number = $1 AND epoch = $2 AND state IN ('pending', 'running')
                 FOR NO KEY UPDATE
             ) ours WHERE {SYNCHRONOUS}"
        );
        let mut sent = false;
        self.request(|connection| {
            let again = std::mem::replace(&mut sent, true);
            match connection.execute(&sql, &appends.columns()) {
                Ok(0) => Ok(Written::Refused),
                Err(error) if !(again && error.code() == Some(&SqlState::UNIQUE_VIOLATION)) => {
                    Err(error)
                }
                _ => Ok(Written::Done),
            }
        })
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // The heartbeat's thread is left with the last handle, to close the connections there.
        if let Some((pool, alive, thread)) = self.open.take() {
            drop((pool, alive));
            let _ = thread.join();
        }
    }
}

impl Store for Postgres {
    fn commit(&self, writes: &[Write]) -> StoreResult<Vec<Written>> {
        if self.is_older.load(Relaxed) && !writes.iter().all(Write::is_empty) {
            self.raise_format()?;
        }
        // It is no sign of life, so an owner that is late with one goes the long way.
        if let Some(appends) = self.tenure().and_then(|_| Appends::of(writes)) {
            return Ok(vec![self.append(&appends)?; writes.len()]);
        }
        let (batch, mut number) = (Batch::of(writes), self.batches.lock());
        *number += 1;
        let lease = self.owner.lease.as_secs_f64();
        let head: [Parameter<'_>; 3] =
            [(&self.owner.name, Type::TEXT), (&lease, Type::FLOAT8), (&*number, Type::INT8)];
        let changed = Vec::from_iter(writes.iter().filter_map(Write::news).map(signed));
        let parameters = [&head[..], &batch.columns(), &[(&changed, Type::INT8_ARRAY)]].concat();
        let read = |row: &Row| {
            let written =
                row.try_get::<_, Vec<&str>>(0)?.into_iter().map(|written| match written {
                    "done" => Ok(Written::Done),
                    "refused" => Ok(Written::Refused),
                    run => Ok(Written::Owner(Box::new(run_row(run)?))),
                });
            written.collect::<Outcome<Vec<_>>>()
        };
        let sql = format!(
            "SELECT written, {SYNCHRONOUS}, (
                 SELECT count(pg_notify('{CHANNEL}', run)) FROM (
                     SELECT unnest($11)::text UNION ALL
                     SELECT it::json->>'number' FROM unnest(written) it
                     WHERE CASE WHEN it LIKE '{{%' THEN it::json->>'state' <> 'completed' END
                 ) news (run)
             ) FROM workflow.commit($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) written"
        );
        Ok(self.owner.report(|| self.query(&sql, &parameters, read))?.pop().unwrap_or_default())
    }

    fn runs(&self, query: &RunQuery) -> StoreResult<Vec<RunRow>> {
        let numbers =
            query.numbers.as_ref().map(|it| it.iter().copied().map(signed).collect::<Vec<_>>());
        let states =
            query.states.as_ref().map(|it| it.iter().map(|it| it.as_str()).collect::<Vec<_>>());
        let chosen = all_of(&[
            (numbers.is_some(), "number = ANY ($1)"),
            (query.runtime.is_some(), "runtime = $2"),
            (query.id.is_some(), "id = $3"),
            (query.workflow.is_some(), "workflow = $4"),
            // The first half can use an index.
            (
                states.is_some(),
                "stored_state = ANY ($5 || '{pending,running}') AND state = ANY ($5)",
            ),
        ]);
        let limit = if query.limit.is_some() { "$6" } else { "ALL" };
        self.query(
            &format!(
                "SELECT to_json(r)::text FROM workflow.live_runs r WHERE {chosen}
                 ORDER BY number DESC LIMIT {limit}"
            ),
            &[
                (&numbers, Type::INT8_ARRAY),
                (&query.runtime, Type::TEXT),
                (&query.id, Type::TEXT),
                (&query.workflow, Type::TEXT),
                (&states, Type::TEXT_ARRAY),
                (&query.limit.map(|limit| signed(limit as u64)), Type::INT8),
            ],
            |row| run_row(row.try_get(0)?),
        )
    }

    fn entries(&self, run: u64, after: u64, limit: usize) -> StoreResult<Vec<(u64, Vec<u8>)>> {
        let values = [run, after, limit as u64].map(signed);
        self.query(
            "SELECT number, entry FROM workflow.entries WHERE run = $1 AND number > $2
             ORDER BY number LIMIT $3",
            &values.each_ref().map(|value| (value as _, Type::INT8)),
            |row| Ok((unsigned(row, 0)?, row.try_get(1)?)),
        )
    }

    fn last_entry(&self, run: u64) -> StoreResult<u64> {
        let sql = "SELECT number FROM workflow.entries WHERE run = $1 ORDER BY number DESC LIMIT 1";
        let last = self.query(sql, &[(&signed(run), Type::INT8)], |row| unsigned(row, 0))?.pop();
        Ok(last.unwrap_or(0))
    }

    fn blob(&self, run: u64, name: &str) -> StoreResult<Option<Vec<u8>>> {
        let sql = "SELECT bytes FROM workflow.blobs WHERE run = $1 AND name = $2";
        let parameters: [Parameter<'_>; 2] = [(&signed(run), Type::INT8), (&name, Type::TEXT)];
        Ok(self.query(sql, &parameters, |row| Ok(row.try_get(0)?))?.pop())
    }

    fn send(&self, run: u64, key: &str, body: &str) -> StoreResult<bool> {
        if self.is_older.load(Relaxed) {
            self.raise_format()?;
        }
        // One statement sees the count and the keys as of one moment. If another sender has come
        // between, the count has moved, and this one adds nothing and looks again.
        let sql = format!(
            "WITH seen AS (
                 SELECT decisions FROM workflow.runs WHERE number = $1
                 AND NOT EXISTS (SELECT FROM workflow.questions WHERE run = $1 AND key = $2)
             ), counted AS (
                 UPDATE workflow.runs r SET decisions = r.decisions + 1 FROM seen
                 WHERE number = $1 AND r.decisions = seen.decisions AND {SYNCHRONOUS}
                 RETURNING r.decisions
             ), added AS (
                 INSERT INTO workflow.questions (run, id, key, decided, decision, body)
                 SELECT $1, {MESSAGE_IDS} + decisions, $2, decisions, '', $3 FROM counted
             )
             SELECT EXISTS (SELECT FROM counted), pg_notify('{CHANNEL}', $1::text) FROM seen"
        );
        let run = signed(run);
        let parameters: [Parameter<'_>; 3] =
            [(&run, Type::INT8), (&key, Type::TEXT), (&body, Type::TEXT)];
        loop {
            match self.query(&sql, &parameters, |row| Ok(row.try_get(0)?))?.pop() {
                Some(false) => {}
                added => return Ok(added.is_some()),
            }
        }
    }

    fn questions(&self, query: &QuestionQuery) -> StoreResult<Vec<QuestionRow>> {
        let chosen = all_of(&[
            (
                query.runtime.is_some(),
                "(SELECT runtime FROM workflow.runs WHERE number = run) = $1",
            ),
            (query.run.is_some(), "run = $2"),
            (query.key.is_some(), "key = $3"),
            (query.decided_after.is_some(), "decided > $4"),
            (query.open, "NOT closed"),
            (query.ids.is_some(), "id >= $5 AND id < $6"),
        ]);
        self.query(
            &format!(
                "SELECT run, id, key, body, decision, closed FROM workflow.questions WHERE {chosen}
                 ORDER BY run, id"
            ),
            &[
                (&query.runtime, Type::TEXT),
                (&query.run.map(signed), Type::INT8),
                (&query.key, Type::TEXT),
                (&query.decided_after.map(signed), Type::INT8),
                (&query.ids.as_ref().map(|ids| signed(ids.start)), Type::INT8),
                (&query.ids.as_ref().map(|ids| signed(ids.end)), Type::INT8),
            ],
            |row| {
                Ok(QuestionRow {
                    run: unsigned(row, 0)?,
                    id: unsigned(row, 1)?,
                    key: row.try_get(2)?,
                    body: row.try_get(3)?,
                    decision: row.try_get(4)?,
                    closed: row.try_get(5)?,
                })
            },
        )
    }

    fn news(&self, after: Option<u64>) -> StoreResult<News> {
        Ok(self.feed.get_or_init(|| Feed::start(self.pool())).lock().read(after))
    }

    fn tenure(&self) -> Option<u64> {
        self.owner.tenure()
    }
}

/// The conditions that apply. Each choice is a statement of its own, with a plan that suits it.
fn all_of(conditions: &[(bool, &str)]) -> String {
    let chosen = conditions.iter().filter(|(applies, _)| *applies).map(|(_, sql)| *sql);
    Vec::from_iter(chosen.chain(["true"])).join(" AND ")
}

fn run_row(json: &str) -> Outcome<RunRow> {
    #[derive(serde::Deserialize)]
    struct Run {
        number: u64,
        epoch: u64,
        runtime: String,
        id: String,
        workflow: String,
        state: RunState,
        halt: u8,
        decisions: u64,
        created: u64,
        updated: u64,
        details: String,
    }
    let run: Run = serde_json::from_str(json)?;
    let (lease, halt) = (Lease { run: run.number, epoch: run.epoch }, Halt::from_rank(run.halt));
    let Run { runtime, id, workflow, state, decisions, created, updated, details, .. } = run;
    Ok(RunRow { lease, runtime, id, workflow, state, halt, decisions, created, updated, details })
}

fn explain<T>(place: &str, outcome: Outcome<T>) -> StoreResult<T> {
    outcome.map_err(|error| {
        fault(format_args!("the store {place}: {}", crate::types::Error::from(error)))
    })
}

fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

fn unsigned(row: &Row, column: usize) -> Outcome<u64> {
    Ok(row.try_get::<_, i64>(column)?.try_into()?)
}
