//! A store's connections, and trying again while the server is away.
//!
//! The server's connections are shared by every process that uses the store. So a process needs
//! just one, and keeps more only while the server has plenty left. The usual pools cannot decline to
//! grow, and the first few processes would shut out the rest.

use super::Outcome;
use super::connection::{Answer, Connection};
use parking_lot::{Condvar, Mutex};
use postgres::Config;
use postgres::error::SqlState;
use std::time::{Duration, Instant};
use std::{error::Error, thread};
use tokio_postgres_rustls::MakeRustlsConnect;

const MAX_CONNECTIONS: usize = 6;
/// How long a spare connection is kept unused, and how long a crowded server is asked for no other.
const SPARE_TIME: Duration = Duration::from_secs(30);

const HAS_ROOM: &str = "SELECT sum(numbackends) * 2 <= current_setting('max_connections')::int
                        FROM pg_stat_database";

pub(super) struct Pool {
    config: Config,
    tls: MakeRustlsConnect,
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    /// Each with the time of its last use, the latest last.
    idle: Vec<(Connection, Instant)>,
    /// Connections that are in use or being made.
    busy: usize,
    /// When a spare connection was last refused or given back.
    crowded: Option<Instant>,
}

/// One of the `busy` connections. Dropping this frees its place, and keeps it for reuse.
struct Slot<'a> {
    pool: &'a Pool,
    connection: Option<Connection>,
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        let connection = self.connection.take().filter(|connection| !connection.client.is_closed());
        let mut state = self.pool.state.lock();
        state.busy -= 1;
        state.idle.extend(connection.map(|connection| (connection, Instant::now())));
        self.pool.freed.notify_all();
    }
}

impl Pool {
    /// Makes the first connection. Only a server that is full is waited for, as other faults, such
    /// as a wrong address or password, are better told at once.
    pub fn connect(config: Config, tls: MakeRustlsConnect) -> Outcome<Self> {
        let patience = config.get_connect_timeout().copied().unwrap_or_default();
        let connect =
            || Connection::open(&config, &tls).map_err(|it| Fault::passing_if(is_full, it));
        let first = retry(patience, connect)?;
        let state = State { idle: vec![(first, Instant::now())], ..State::default() };
        Ok(Self { config, tls, state: Mutex::new(state), freed: Condvar::new() })
    }

    /// Runs `query`, and again for as long as `patience` if the server is away or asks for that.
    pub fn with<T>(
        &self,
        patience: Duration,
        mut query: impl FnMut(&mut Connection) -> Answer<T>,
    ) -> Outcome<T> {
        retry(patience, || self.lend(&mut query))
    }

    /// Closes the spare connections that have not been needed lately.
    pub fn shrink(&self) {
        let mut state = self.state.lock();
        let spares = &state.idle[..state.idle.len().saturating_sub(1)];
        let count = spares.partition_point(|(_, used)| used.elapsed() >= SPARE_TIME);
        let unused = Vec::from_iter(state.idle.drain(..count));
        // Closing waits for the network.
        drop(state);
        drop(unused);
    }

    fn lend<T>(&self, query: impl FnOnce(&mut Connection) -> Answer<T>) -> Result<T, Fault> {
        loop {
            let (mut slot, is_only) = self.reserve();
            let connection = match slot.connection.take() {
                Some(connection) => Some(connection),
                // These settings have worked before, so whatever is wrong may pass.
                None if is_only => Some(self.open().map_err(Fault::Passing)?),
                None => self.connect_spare(),
            };
            let Some(connection) = connection else {
                self.state.lock().crowded = Some(Instant::now());
                continue;
            };
            let answer = query(slot.connection.insert(connection));
            let answer = answer.map_err(|error| Fault::passing_if(is_passing, error));
            // After a failover, a connection that still works may be to a standby.
            if matches!(answer, Err(Fault::Passing(_))) {
                slot.connection = None;
            }
            return answer;
        }
    }

    /// Waits for an idle connection or the right to make one. Also gives whether no other is busy.
    fn reserve(&self) -> (Slot<'_>, bool) {
        let mut state = self.state.lock();
        self.freed.wait_while(&mut state, |state| {
            let is_crowded = state.crowded.is_some_and(|since| since.elapsed() < SPARE_TIME);
            state.idle.is_empty() && state.busy >= if is_crowded { 1 } else { MAX_CONNECTIONS }
        });
        state.busy += 1;
        (
            Slot { pool: self, connection: state.idle.pop().map(|(connection, _)| connection) },
            state.busy == 1,
        )
    }

    /// A connection outside the pool, if there is room for it and its session is its own.
    pub fn connect_listener(&self) -> Option<postgres::Client> {
        self.connect_spare().filter(Connection::is_direct).map(|it| it.client)
    }

    fn open(&self) -> Answer<Connection> {
        Connection::open(&self.config, &self.tls)
    }

    /// Another connection, unless more than half of the server's are taken.
    fn connect_spare(&self) -> Option<Connection> {
        let mut connection = self.open().ok()?;
        let has_room: bool =
            connection.client.query_typed_one(HAS_ROOM, &[]).ok()?.try_get(0).ok()?;
        has_room.then_some(connection)
    }
}

enum Fault {
    /// Worth another try.
    Passing(postgres::Error),
    Lasting(postgres::Error),
}

impl Fault {
    fn passing_if(may_pass: fn(&postgres::Error) -> bool, error: postgres::Error) -> Self {
        if may_pass(&error) { Self::Passing(error) } else { Self::Lasting(error) }
    }
}

fn retry<T>(patience: Duration, mut attempt: impl FnMut() -> Result<T, Fault>) -> Outcome<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(Fault::Passing(_)) if began.elapsed() < patience => {}
            Err(Fault::Passing(error)) if is_full(&error) => {
                return Err(format!(
                    "the server has no connection to spare ({}); each process needs one, so raise \
                     `max_connections` or the role's limit, or put a pooler in front of it",
                    crate::types::Error::from(error)
                )
                .into());
            }
            Err(Fault::Passing(error) | Fault::Lasting(error)) => return Err(error.into()),
        }
        thread::sleep(
            Duration::from_millis(20) + (began.elapsed() / 4).min(Duration::from_secs(1)),
        );
    }
}

fn is_full(error: &postgres::Error) -> bool {
    error.code() == Some(&SqlState::TOO_MANY_CONNECTIONS)
}

fn is_passing(error: &postgres::Error) -> bool {
    match error.code() {
        // Connection faults, shutdowns, deadlocks, and a primary that has become a standby.
        Some(code) => {
            ["08", "57P", "40"].iter().any(|class| code.code().starts_with(class))
                || *code == SqlState::READ_ONLY_SQL_TRANSACTION
        }
        None => error.is_closed() || error.source().is_some_and(|it| it.is::<std::io::Error>()),
    }
}
