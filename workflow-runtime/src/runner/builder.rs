//! Setting up a runner.

use super::{Interpreter, Runner, Shared, lives::Lives};
use crate::engine::{AgentRuntime, AgentRuntimes, Executor, Workflow};
use crate::engine::{Hold, Observer, Remote, Services, agent::Resources, limiter::Limiter};
use crate::store::{Store, db::Db};
use crate::types::{Error, RunInfo, clock::Clock};
use crate::types::{ErrorKind, Event, RunError, RuntimeId};
use std::collections::HashMap;
use std::sync::Arc;

/// Builds a [`Runner`].
#[must_use]
pub struct RunnerBuilder {
    store: Option<Arc<dyn Store>>,
    runtime: AgentRuntime,
    runtimes: Option<AgentRuntimes>,
    pub(crate) remote: Option<Box<dyn Remote>>,
    resources: Resources,
    workflows: Vec<Workflow>,
    interpreter: Option<Interpreter>,
    observers: Vec<Observer>,
    pub(crate) clock: Clock,
    pub(crate) under_test: Option<Hold>,
    agents: usize,
    models: HashMap<String, usize>,
    steps: usize,
    max_depth: u32,
    max_branches: usize,
    max_runs: usize,
    max_pending: usize,
    trace_content: bool,
}

impl Default for RunnerBuilder {
    fn default() -> Self {
        Self {
            store: None,
            runtime: AgentRuntime::new(),
            runtimes: None,
            resources: Resources::default(),
            workflows: Vec::new(),
            observers: Vec::new(),
            clock: Clock::default(),
            remote: None,
            interpreter: None,
            under_test: None,
            agents: 16,
            models: HashMap::new(),
            steps: 256,
            max_depth: 4,
            max_branches: 4096,
            max_runs: 1024,
            max_pending: 10_000,
            trace_content: false,
        }
    }
}

impl RunnerBuilder {
    /// Sets where runs are kept. The default is SQLite at `.workflow/runs.db`.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// Sets what answers agent calls. The runner closes it when it shuts down.
    pub fn executor(self, executor: impl Executor) -> Self {
        Self { runtime: self.runtime.executor(executor), ..self }
    }

    /// Sets the runner's own [`AgentRuntime`], executor and all. The runner closes it.
    pub fn runtime(self, runtime: AgentRuntime) -> Self {
        Self { runtime, ..self }
    }

    /// Gives each [scope](Runner::scope) its own runtime from this registry, in place of the
    /// runner's. The runner borrows them and does not close them.
    pub fn runtimes(self, runtimes: AgentRuntimes) -> Self {
        Self { runtimes: Some(runtimes), ..self }
    }

    /// Adds a value, such as a connection pool, for [`StepCtx::get`](crate::StepCtx::get).
    pub fn provide<X: Send + Sync + 'static>(mut self, value: X) -> Self {
        self.resources.insert(value);
        self
    }

    /// Lets the runner resume, fork and recover this workflow's runs by id alone.
    pub fn register<T>(mut self, workflow: Workflow<T>) -> Self {
        self.workflows.push(workflow.output());
        self
    }

    /// Lets the runner resume by id alone the runs that have stored their
    /// [source](Workflow::with_source). `interpret` is given that text, and the run if it exists.
    pub fn interpreter<F>(self, interpret: F) -> Self
    where
        F: Fn(&str, Option<&RunInfo>) -> Result<Workflow, RunError> + Send + Sync + 'static,
    {
        Self { interpreter: Some(Box::new(interpret)), ..self }
    }

    /// Calls `observer` with the runtime's id, the run's id and each [`Event`], on the run's own
    /// task: it should be quick.
    pub fn on_event(
        mut self,
        observer: impl Fn(&RuntimeId, &str, &Event) + Send + Sync + 'static,
    ) -> Self {
        self.observers.push(Box::new(observer));
        self
    }

    /// Limits the agent calls in flight over all runs. The default is 16.
    pub fn concurrency(self, calls: usize) -> Self {
        Self { agents: calls, ..self }
    }

    /// Limits the calls in flight to one model, named as its executor resolves it.
    pub fn model_concurrency(mut self, model: impl Into<String>, calls: usize) -> Self {
        self.models.insert(model.into(), calls);
        self
    }

    /// Limits the `#[step]`s in flight over all runs. The default is 256.
    pub fn step_concurrency(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Runs fan-outs that are nested deeper than this one branch at a time. The default is 4.
    pub fn max_depth(self, max_depth: u32) -> Self {
        Self { max_depth, ..self }
    }

    /// Limits a run's live branches, beyond the one that any fan-out may have. The default is 4,096.
    pub fn max_branches(self, max_branches: usize) -> Self {
        Self { max_branches, ..self }
    }

    /// Limits the runs that execute at once; others are `pending`. The default is 1,024.
    pub fn max_runs(self, max_runs: usize) -> Self {
        Self { max_runs, ..self }
    }

    /// Refuses to start a run while this many are pending. The default is 10,000.
    pub fn max_pending(self, max_pending: usize) -> Self {
        Self { max_pending, ..self }
    }

    /// Puts prompts, answers, labels and error messages into `tracing` spans. By default they stay
    /// out, as traces are often read by more people than the store is.
    pub fn trace_content(self, trace_content: bool) -> Self {
        Self { trace_content, ..self }
    }

    /// Builds a runner for the ledger check: it reads `clock`, and with a `latency` its store, which
    /// must not block, takes that long to commit on Tokio's clock.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn __simulate(
        self,
        clock: impl Fn() -> std::time::SystemTime + Send + Sync + 'static,
        latency: Option<std::time::Duration>,
    ) -> Result<Runner, RunError> {
        let runner = Self { clock: Clock::new(clock), ..self }.build()?;
        if let Some(latency) = latency {
            runner.shared.db.clone().simulate(latency);
        }
        Ok(runner)
    }

    /// Builds the runner, and opens the default store if it was given none.
    pub fn build(self) -> Result<Runner, RunError> {
        let invalid = |message: String| Err(RunError::new(ErrorKind::Invalid, message));
        let limits = [
            ("concurrency", self.agents),
            ("step_concurrency", self.steps),
            ("max_runs", self.max_runs),
        ];
        let by_model = self.models.values().map(|calls| ("model_concurrency", *calls));
        if let Some((name, _)) = limits.into_iter().chain(by_model).find(|(_, limit)| *limit == 0) {
            return invalid(format!("`{name}` must be at least 1"));
        }
        let mut workflows = HashMap::new();
        for workflow in self.workflows {
            if let Some(twin) = workflows.insert(workflow.name().to_owned(), workflow) {
                return invalid(format!("two registered workflows are named {}", twin.name()));
            }
        }

        let store = self.store.map_or_else(default_store, Ok)?;
        let (db, writer) = Db::open(store).map_err(Error::into_std)?;
        let services = Services {
            db,
            clock: self.clock,
            resources: self.resources,
            workflows,
            observers: self.observers,
            remote: self.remote,
            under_test: self.under_test,
            agents: Limiter::new(self.agents),
            models: self.models.into_iter().map(|(name, n)| (name, Limiter::new(n))).collect(),
            steps: Limiter::new(self.steps),
            accounts: Default::default(),
            max_depth: self.max_depth,
            max_branches: self.max_branches,
            trace_content: self.trace_content,
        };
        let shared = Shared {
            lives: Lives::new(&services),
            services: Arc::new(services),
            _writer: writer,
            runtime: Arc::new(self.runtime),
            runtimes: self.runtimes,
            interpreter: self.interpreter,
            runs: Limiter::new(self.max_runs),
            queue: Limiter::new(self.max_pending),
            closed: tokio::sync::OnceCell::new(),
        };
        Ok(Runner { shared: Arc::new(shared), scope: None })
    }
}

fn default_store() -> Result<Arc<dyn Store>, RunError> {
    #[cfg(feature = "sqlite")]
    return Ok(Arc::new(crate::store::Sqlite::open(crate::store::Sqlite::DEFAULT_PATH)?));
    #[cfg(not(feature = "sqlite"))]
    Err(RunError::new(
        ErrorKind::Invalid,
        "give the runner a store, or enable the feature `sqlite`",
    ))
}
