//! Starts, resumes and steers runs.

mod attempt;
mod budgets;
mod builder;
mod decide;
mod delete;
mod driver;
mod failures;
mod handle;
mod host;
mod inspect;
mod launch;
mod leftovers;
mod live;
mod lives;
mod open;
mod order;
mod prepare;
mod recover;
mod send;
mod steer;
mod transcript;
mod watch;
mod worker;

pub use budgets::Budgeting;
pub use builder::RunnerBuilder;
pub use decide::AGENT_MARKER;
pub use handle::RunHandle;
pub use inspect::RunFilter;
pub use launch::Launch;
pub use recover::Recover;
pub use send::Sending;

use crate::engine::{AgentRuntime, AgentRuntimes, Workflow};
use crate::engine::{Services, limiter::Limiter};
use crate::store::db::Writer;
use crate::store::seal::{seal, unseal};
use crate::store::{Change, RunQuery, RunRow};
use crate::types::{Error, ErrorKind, Result, RunError, RunInfo, RuntimeId};
use std::{fmt, sync::Arc};

type Interpreter = Box<dyn Fn(&str, Option<&RunInfo>) -> Result<Workflow, RunError> + Send + Sync>;

/// Runs workflows against one store, under one set of limits. Clones share everything.
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// #[step]
/// async fn double(_: &StepCtx, n: u32) -> Result<u32> {
///     Ok(n * 2)
/// }
///
/// #[workflow]
/// async fn doubles(ctx: &mut Ctx, numbers: Vec<u32>) -> Result<Vec<u32>> {
///     parallel!(ctx, numbers, async |ctx, n| double(ctx, n).await).await?.all()
/// }
///
/// # #[tokio::main] async fn main() -> Result<()> {
/// let runner = Runner::builder().store(Memory::new()).build()?;
/// assert_eq!(runner.run(doubles::with(vec![1, 2])).id("first").await?, [2, 4]);
///
/// // The same id again gives the stored result, and executes nothing.
/// assert_eq!(runner.run(doubles::with(vec![1, 2])).id("first").await?, [2, 4]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Runner {
    pub(crate) shared: Arc<Shared>,
    scope: Option<RuntimeId>,
}

pub(crate) struct Shared {
    pub services: Arc<Services>,
    _writer: Writer,
    lives: Arc<lives::Lives>,
    runtime: Arc<AgentRuntime>,
    runtimes: Option<AgentRuntimes>,
    interpreter: Option<Interpreter>,
    runs: Arc<Limiter>,
    /// Places for pending runs.
    queue: Arc<Limiter>,
    closed: tokio::sync::OnceCell<Vec<Error>>,
}

impl Runner {
    /// Begins to set one up.
    pub fn builder() -> RunnerBuilder {
        RunnerBuilder::default()
    }

    /// This runner as one agent runtime sees it: it starts, lists and decides only that runtime's
    /// runs, and has ids of its own. Without a scope, a runner acts as `agent:default`.
    #[must_use]
    pub fn scope(&self, runtime: RuntimeId) -> Self {
        Self { shared: self.shared.clone(), scope: Some(runtime) }
    }

    pub(crate) fn runtime_id(&self) -> RuntimeId {
        self.scope.clone().unwrap_or_default()
    }

    async fn row(&self, id: &str) -> Result<RunRow> {
        self.shared.row(&self.runtime_id(), id).await
    }
}

impl std::ops::Deref for Shared {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

impl Shared {
    pub fn agent_runtime(&self, id: &RuntimeId) -> Result<Arc<AgentRuntime>> {
        self.runtimes.as_ref().map_or(Ok(self.runtime.clone()), |it| it.get(id))
    }

    async fn row(&self, runtime: &RuntimeId, id: &str) -> Result<RunRow> {
        let query = RunQuery {
            runtime: Some(runtime.to_string()),
            id: Some(id.into()),
            ..RunQuery::default()
        };
        let row = self.db.read(move |store| store.runs(&query)).await?.pop();
        row.ok_or_else(|| {
            let scope =
                if *runtime == RuntimeId::default() { "".into() } else { format!(" in {runtime}") };
            Error::new(ErrorKind::NotFound, format_args!("there is no run {id:?}{scope}"))
        })
    }

    /// A run's input, output, error or source.
    async fn json(&self, row: &RunRow, name: &'static str) -> Result<String> {
        let run = row.lease.run;
        let bytes = self.db.read(move |store| store.blob(run, name)).await?;
        let text = bytes.as_deref().and_then(|bytes| str::from_utf8(bytes).ok());
        text.and_then(|text| unseal(text, name)).map(str::to_owned).ok_or_else(|| {
            let message = format_args!("the stored {name} of run {} is damaged", row.id);
            Error::new(ErrorKind::Store, message)
        })
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").field("scope", &self.scope).finish_non_exhaustive()
    }
}

fn conflict(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Conflict, message)
}

/// Stores what [`Shared::json`] reads.
fn put_json(name: &str, json: String) -> Change {
    Change::Put(name.into(), seal(json, name).into_bytes())
}

/// A run's JSON result as its type.
fn read_output<T: serde::de::DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|error| Error::invalid(error).context("the run's result does not read back"))
}
