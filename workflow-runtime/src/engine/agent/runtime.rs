//! The long-lived owner of an executor, and the registry that finds it again by id.

use super::executor::DynExecutor;
use crate::engine::{Executor, Isolation};
use crate::types::{Agent, Error, ErrorKind, Result, RunError, RuntimeId};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashMap};
use std::{mem, panic::AssertUnwindSafe, sync::Arc};

/// Values by type, for [`StepCtx::get`](crate::StepCtx::get).
#[derive(Default)]
pub(crate) struct Resources(HashMap<TypeId, Box<dyn Any + Send + Sync>>);

impl Resources {
    pub fn insert<X: Send + Sync + 'static>(&mut self, value: X) {
        self.0.insert(TypeId::of::<X>(), Box::new(value));
    }

    pub fn get<X: 'static>(&self) -> Option<&X> {
        self.0.get(&TypeId::of::<X>())?.downcast_ref()
    }
}

/// An executor with its tools and MCP clients, named agents and resources. Runs borrow it; it
/// outlives them and is closed once, by its registry.
#[derive(Default)]
pub struct AgentRuntime {
    executor: Option<Box<dyn DynExecutor>>,
    agents: BTreeMap<String, Agent>,
    pub(crate) resources: Resources,
    cleanups: Mutex<Vec<BoxFuture<'static, Result<()>>>>,
}

impl AgentRuntime {
    /// A runtime that has nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets what answers its agent calls.
    #[must_use]
    pub fn executor(self, executor: impl Executor) -> Self {
        Self { executor: Some(Box::new(executor)), ..self }
    }

    /// Adds an agent for [`Ctx::named_agent`](crate::Ctx::named_agent), in place of any of that name.
    #[must_use]
    pub fn agent(mut self, agent: Agent) -> Self {
        self.agents.insert(agent.name.clone(), agent);
        self
    }

    /// Adds a value for [`StepCtx::get`](crate::StepCtx::get) that only this runtime's runs see.
    #[must_use]
    pub fn provide<X: Send + Sync + 'static>(mut self, value: X) -> Self {
        self.resources.insert(value);
        self
    }

    /// Adds work to do on closing. The executor closes first, then these in the order given.
    #[must_use]
    pub fn on_close(mut self, cleanup: impl Future<Output = Result<()>> + Send + 'static) -> Self {
        self.cleanups.get_mut().push(Box::pin(cleanup));
        self
    }

    pub(crate) fn require_executor(&self) -> Result<&dyn DynExecutor> {
        let message = "an agent was called, but there is no executor; give one to \
                       `Runner::builder().executor(..)`";
        self.executor.as_deref().ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
    }

    pub(crate) fn require_isolation(&self) -> Result<&dyn Isolation> {
        let message = "a step asks for isolation, which this executor does not offer";
        let isolation = self.require_executor()?.isolation();
        isolation.ok_or_else(|| Error::new(ErrorKind::Unavailable, message))
    }

    pub(crate) fn starting_point(&self) -> Option<(String, String)> {
        self.isolation()?.starting_point()
    }

    pub(crate) fn isolation(&self) -> Option<&dyn Isolation> {
        self.executor.as_ref()?.isolation()
    }

    pub(crate) fn named(&self, name: &str) -> Result<Agent> {
        self.agents.get(name).cloned().ok_or_else(|| {
            let known: Vec<_> = self.agents.keys().collect();
            let message = format_args!("there is no agent named {name:?}; there are {known:?}");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// Closes everything, past any failure, and gives the failures.
    pub(crate) async fn close(&self) -> Vec<Error> {
        let cleanups = mem::take(&mut *self.cleanups.lock());
        let mut steps: Vec<_> = self.executor.iter().map(|executor| executor.close()).collect();
        steps.extend(cleanups.into_iter().map(|cleanup| cleanup as BoxFuture<'_, _>));
        let mut failures = Vec::new();
        for step in steps {
            let closed = AssertUnwindSafe(step).catch_unwind().await.map_err(Error::panicked);
            failures.extend(closed.and_then(|closed| closed).err());
        }
        failures
    }
}

type Factory = dyn Fn(&RuntimeId) -> Result<AgentRuntime> + Send + Sync;

/// Makes each [`AgentRuntime`] once, when its id is first needed. Clones share them.
///
/// ```
/// use workflow_runtime::{AgentRuntime, AgentRuntimes, Memory, Runner};
///
/// struct Tenant(String);
///
/// let runtimes = AgentRuntimes::new(|id| {
///     let tenant = id.discriminator().ok_or("name a tenant")?;
///     Ok(AgentRuntime::new().provide(Tenant(tenant.into())))
/// });
/// let runner = Runner::builder().runtimes(runtimes).store(Memory::new()).build()?;
/// let acme = runner.scope("agent:support:acme".parse()?);
/// # Ok::<(), workflow_runtime::RunError>(())
/// ```
#[derive(Clone)]
pub struct AgentRuntimes {
    factory: Arc<Factory>,
    made: Arc<Mutex<Made>>,
}

#[derive(Default)]
struct Made {
    by_id: HashMap<RuntimeId, Arc<AgentRuntime>>,
    order: Vec<RuntimeId>,
    closed: bool,
}

impl AgentRuntimes {
    /// A registry that makes a runtime with `factory`, which may refuse an id.
    pub fn new(
        factory: impl Fn(&RuntimeId) -> Result<AgentRuntime> + Send + Sync + 'static,
    ) -> Self {
        Self { factory: Arc::new(factory), made: Arc::default() }
    }

    /// Closes every runtime, the last made first, and goes on past failures. Shut down the runners
    /// that use them first.
    pub async fn close(&self) -> Result<(), RunError> {
        let closed = Made { closed: true, ..Made::default() };
        let Made { by_id, order, .. } = mem::replace(&mut *self.made.lock(), closed);
        let mut failures = Vec::new();
        for id in order.iter().rev() {
            failures.extend(by_id[id].close().await.into_iter().map(|it| it.context(id)));
        }
        all_closed(failures)
    }

    pub(crate) fn get(&self, id: &RuntimeId) -> Result<Arc<AgentRuntime>> {
        let mut made = self.made.lock();
        if made.closed {
            return Err(Error::new(ErrorKind::Unavailable, "the agent runtimes are closed"));
        }
        if !made.by_id.contains_key(id) {
            let runtime = (self.factory)(id).map_err(|error| error.context(id))?;
            made.by_id.insert(id.clone(), Arc::new(runtime));
            made.order.push(id.clone());
        }
        Ok(made.by_id[id].clone())
    }
}

pub(crate) fn all_closed(failures: Vec<Error>) -> Result<(), RunError> {
    if failures.is_empty() {
        return Ok(());
    }
    let messages: Vec<_> = failures.iter().map(Error::message).collect();
    Err(Error::msg(messages.join("; ")).context("closing failed").into_std())
}
