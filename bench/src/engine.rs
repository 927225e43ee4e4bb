//! Opens durare on a store and times a workload.

use crate::workloads::{DIE_IN, EXECUTED, SEQ_RETURNED};
use crate::{Report, Result};
use durare::{DurableEngine, PostgresProvider, SqliteProvider, StateProvider, WorkflowOptions};
use futures::future::try_join_all;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::time::Instant;

const RUNS_AT_ONCE: usize = 100;

pub async fn time(place: &str, store: &str, workload: &str, n: usize) -> Result<Report> {
    let mut start = Instant::now();
    let engine = open(place, store).await?;
    if !matches!(workload, "crash" | "replay" | "cold") {
        run(&engine, "seq", 1, "warm-up").await?;
        EXECUTED.store(0, Relaxed);
        start = Instant::now();
    }
    let bytes = match workload {
        "seq" | "fanout" | "pipeline" => run(&engine, workload, n, "main").await?,
        "crash" => {
            DIE_IN.get_or_init(|| n.saturating_sub(1));
            run(&engine, "seq", n, "main").await?
        }
        "replay" => recover(&engine, "main").await?,
        // For an empty id, durare makes one up.
        "cold" => run(&engine, "seq", n, "").await?,
        "runs" => {
            let lanes = (0..RUNS_AT_ONCE).map(|lane| small_runs(&engine, lane, n));
            try_join_all(lanes).await?.iter().sum()
        }
        _ => return Err(format!("there is no workload {workload}").into()),
    };
    Ok(Report { wall: start.elapsed(), bytes, executed: EXECUTED.load(Relaxed) })
}

async fn open(place: &str, store: &str) -> Result<DurableEngine> {
    let provider: Arc<dyn StateProvider> = match store {
        "sqlite" => Arc::new(SqliteProvider::connect(&format!("sqlite://{place}")).await?),
        "sqlite-normal" => Arc::new(one_connection(place, SqliteSynchronous::Normal).await?),
        "sqlite-full" => Arc::new(one_connection(place, SqliteSynchronous::Full).await?),
        "postgres" => Arc::new(PostgresProvider::connect(place).await?),
        _ => return Err(format!("durare has no store {store}").into()),
    };
    let mut builder = DurableEngine::builder(provider);
    // With no version it hashes its own executable, which `replay` and `cold` would time.
    builder.app_version("bench");
    Ok(builder.build().await?)
}

/// durare's own settings, but for the sync and the pool.
async fn one_connection(path: &str, sync: SqliteSynchronous) -> Result<SqliteProvider> {
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .foreign_keys(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(sync);
    // By default sqlx pings a connection before each use, which is a trip to its thread.
    let pool = SqlitePoolOptions::new().max_connections(1).test_before_acquire(false);
    Ok(SqliteProvider::from_pool(pool.connect_with(options).await?))
}

async fn run(engine: &DurableEngine, workflow: &str, n: usize, id: &str) -> Result<usize> {
    Ok(engine.start(workflow, n, WorkflowOptions::with_id(id)).await?.await?)
}

async fn small_runs(engine: &DurableEngine, lane: usize, n: usize) -> Result<usize> {
    let mut bytes = 0;
    for number in (lane..n).step_by(RUNS_AT_ONCE) {
        bytes += run(engine, "seq", 3, &format!("run-{number}")).await?;
    }
    Ok(bytes)
}

/// The handle of a recovered run looks only every 100 ms, which would be most of the time measured.
async fn recover(engine: &DurableEngine, id: &str) -> Result<usize> {
    if engine.recover().await? != 1 {
        return Err("there is no run to recover".into());
    }
    SEQ_RETURNED.notified().await;
    let handle = engine.retrieve_workflow(id).await?;
    while !durare::is_terminal(&handle.get_status().await?.status) {}
    Ok(handle.await?)
}
