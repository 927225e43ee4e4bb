//! One connection, which prepares its statements if its session is its own.
//!
//! Preparing saves a third of a small commit's time. But behind a transaction pooler each request
//! may reach another session, where a statement's name is unknown or means another statement.

use super::Parameter;
use postgres::error::SqlState;
use postgres::types::{ToSql, Type};
use postgres::{Client, Config, Row, Statement};
use std::collections::HashMap;
use tokio_postgres_rustls::MakeRustlsConnect;

pub(super) type Answer<T> = Result<T, postgres::Error>;

pub(super) struct Connection {
    pub client: Client,
    /// By their SQL. `None` behind a pooler.
    statements: Option<HashMap<String, Statement>>,
}

impl Connection {
    pub fn open(config: &Config, tls: &MakeRustlsConnect) -> Answer<Self> {
        let mut client = config.connect(tls.clone())?;
        // `reset_val` is what the session began with. A pooler begins its sessions by itself, and
        // sets each client's name later.
        let sql = "SELECT FROM pg_settings WHERE name = 'application_name' AND reset_val = $1";
        let name = config.get_application_name().filter(|name| !name.is_empty());
        let is_direct = !client.query_typed(sql, &[(&name, Type::TEXT)])?.is_empty();
        Ok(Self { client, statements: is_direct.then(HashMap::new) })
    }

    pub fn is_direct(&self) -> bool {
        self.statements.is_some()
    }

    pub fn query(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Answer<Vec<Row>> {
        self.send(sql, parameters, |client, statement| match statement {
            Some(statement) => client.query(statement, &values(parameters)),
            None => client.query_typed(sql, parameters),
        })
    }

    /// Gives the number of rows that it changed.
    pub fn execute(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Answer<u64> {
        self.send(sql, parameters, |client, statement| match statement {
            Some(statement) => client.execute(statement, &values(parameters)),
            None => client.execute_typed(sql, parameters),
        })
    }

    fn send<T>(
        &mut self,
        sql: &str,
        parameters: &[Parameter<'_>],
        send: impl Fn(&mut Client, Option<&Statement>) -> Answer<T>,
    ) -> Answer<T> {
        let prepared = self.prepare(sql, parameters);
        match prepared.and_then(|statement| send(&mut self.client, statement.as_ref())) {
            // A pooler that passed for a server. It refused the request before it ran.
            Err(error) if is_another_session(&error) => {
                self.statements = None;
                send(&mut self.client, None)
            }
            answer => answer,
        }
    }

    fn prepare(&mut self, sql: &str, parameters: &[Parameter<'_>]) -> Answer<Option<Statement>> {
        let Some(statements) = &mut self.statements else { return Ok(None) };
        if let Some(statement) = statements.get(sql) {
            return Ok(Some(statement.clone()));
        }
        let types = Vec::from_iter(parameters.iter().map(|(_, kind)| kind.clone()));
        let statement = self.client.prepare_typed(sql, &types)?;
        statements.insert(sql.into(), statement.clone());
        Ok(Some(statement))
    }
}

fn values<'a>(parameters: &[Parameter<'a>]) -> Vec<&'a (dyn ToSql + Sync)> {
    parameters.iter().map(|(value, _)| *value).collect()
}

fn is_another_session(error: &postgres::Error) -> bool {
    matches!(
        error.code(),
        Some(&SqlState::INVALID_SQL_STATEMENT_NAME | &SqlState::DUPLICATE_PSTATEMENT)
    )
}
