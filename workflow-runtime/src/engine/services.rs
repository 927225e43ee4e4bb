//! What all the runs of one runner share.

use super::agent::Resources;
use super::limiter::Limiter;
use super::step::{ActiveStep, Meter};
use super::{Reply, Request, StepCtx, Workflow};
use crate::store::db::Db;
use crate::types::{Event, Quote, Result, RuntimeId, clock::Clock};
use futures_util::future::BoxFuture;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// Awaited before each step executes.
pub(crate) type Hold = Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>;
pub(crate) type Observer = Box<dyn Fn(&RuntimeId, &str, &Event) + Send + Sync>;

pub(crate) struct Services {
    pub db: Arc<Db>,
    pub clock: Clock,
    pub resources: Resources,
    pub workflows: HashMap<String, Workflow>,
    pub observers: Vec<Observer>,
    pub remote: Option<Box<dyn Remote>>,
    /// Set by the test kit, whose store is its own.
    pub under_test: Option<Hold>,
    pub agents: Arc<Limiter>,
    pub models: HashMap<String, Arc<Limiter>>,
    pub steps: Arc<Limiter>,
    pub accounts: super::shared_budget::Turns,
    pub max_depth: u32,
    pub max_branches: usize,
    pub trace_content: bool,
}

/// Other processes that execute agent calls.
pub(crate) trait Remote: Send + Sync {
    /// The most agent calls that a run with these tags may have in flight.
    fn width(&self, tags: &BTreeMap<String, String>) -> usize;

    /// Takes charge of the step, with its time limit, if a worker is to execute it.
    fn take(&self, step: &mut ActiveStep<'_>, request: &Request) -> Option<Box<dyn RemoteCall>>;
}

/// An agent step that workers execute.
pub(crate) trait RemoteCall: Send {
    /// Stands for one [`Executor::execute`](super::Executor::execute).
    fn execute<'a>(
        &'a mut self,
        request: &'a Request,
        quote: Quote,
        ctx: &'a StepCtx,
        meter: &'a Meter,
    ) -> BoxFuture<'a, Result<Reply>>;

    /// Frees what was stored for the workers, once the step's outcome is in the record.
    fn clean_up(self: Box<Self>);
}
