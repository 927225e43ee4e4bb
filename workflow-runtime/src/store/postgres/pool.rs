//! Connections that keep their prepared statements, and trying again while the server is away.

use super::Outcome;
use postgres::error::SqlState;
use postgres::types::{ToSql, Type};
use postgres::{Config, Row, Statement};
use r2d2_postgres::{PostgresConnectionManager, r2d2};
use std::time::{Duration, Instant};
use std::{collections::HashMap, error::Error, thread};
use tokio_postgres_rustls::MakeRustlsConnect;

const CONNECTIONS: u32 = 6;

type Manager = PostgresConnectionManager<MakeRustlsConnect>;
type Statements = HashMap<String, Statement>;
type Answer<T> = Result<T, postgres::Error>;
pub(super) type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

pub(super) struct Pool(r2d2::Pool<Manager>);

pub(super) struct Connection(r2d2::PooledConnection<Manager>);

impl Pool {
    pub fn new(config: Config, tls: MakeRustlsConnect) -> Self {
        let pool = r2d2::Pool::builder()
            .max_size(CONNECTIONS)
            .min_idle(Some(1))
            .test_on_check_out(false)
            .connection_timeout(Duration::from_secs(2))
            .error_handler(Box::new(r2d2::NopErrorHandler));
        Self(pool.build_unchecked(Manager::new(config, tls)))
    }

    /// Runs `query`, and again for as long as `patience` if the server is away or asks for that.
    pub fn with<T>(
        &self,
        patience: Duration,
        mut query: impl FnMut(&mut Connection) -> Answer<T>,
    ) -> Outcome<T> {
        let began = Instant::now();
        loop {
            let error: Box<dyn Error + Send + Sync> =
                match self.0.get().map(|it| query(&mut Connection(it))) {
                    Ok(Ok(value)) => return Ok(value),
                    Ok(Err(error)) if !is_passing(&error) => return Err(error.into()),
                    Ok(Err(error)) => error.into(),
                    Err(error) => error.into(),
                };
            if began.elapsed() >= patience {
                return Err(error);
            }
            thread::sleep(
                Duration::from_millis(20) + (began.elapsed() / 4).min(Duration::from_secs(1)),
            );
        }
    }
}

impl Connection {
    pub fn query(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Answer<Vec<Row>> {
        let statement = self.prepare(sql, parameters)?;
        self.0.query(&statement, &values(parameters))
    }

    /// Gives the number of rows that it changed.
    pub fn execute(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Answer<u64> {
        let statement = self.prepare(sql, parameters)?;
        self.0.execute(&statement, &values(parameters))
    }

    fn prepare(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Answer<Statement> {
        let known = r2d2::PooledConnection::extensions(&self.0).get::<Statements>();
        if let Some(statement) = known.and_then(|known| known.get(sql)) {
            return Ok(statement.clone());
        }
        let types: Vec<_> = parameters.iter().map(|(_, kind)| kind.clone()).collect();
        let statement = self.0.prepare_typed(sql, &types)?;
        let extensions = r2d2::PooledConnection::extensions_mut(&mut self.0);
        let mut known: Statements = extensions.remove().unwrap_or_default();
        known.insert(sql.into(), statement.clone());
        extensions.insert(known);
        Ok(statement)
    }
}

fn values<'a>(parameters: &[Parameter<'a>]) -> Vec<&'a (dyn ToSql + Sync)> {
    parameters.iter().map(|(value, _)| *value).collect()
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
