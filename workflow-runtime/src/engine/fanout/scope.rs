//! How a race or an open fan-out reaches the steps inside its branches, to count them and to call
//! them off.

use super::contest::Contest;
use crate::engine::run::{Counted, Counter};
use crate::record::{Class, Finished};
use crate::types::Usage;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tokio_util::sync::CancellationToken;

/// What all the branches of an open fan-out share. In a race each has its own.
#[derive(Default)]
pub(crate) struct Scope {
    /// That of the open fan-out around this one.
    outer: Option<Arc<Scope>>,
    pub closed: AtomicBool,
    /// Whether it holds the tool calls of an agent, which go on when those around it close.
    is_shielded: bool,
    pub executing: Counter,
    /// Cancels the steps that have no effects.
    pub unwanted: CancellationToken,
    /// The questions that the branches have come to.
    pub asked: Mutex<Vec<u64>>,
    pub contest: Option<Arc<Contest>>,
}

/// One branch's view of it.
pub(crate) struct BranchScope {
    pub scope: Arc<Scope>,
    /// The tokens of the branch's steps, replayed or not.
    pub used: Mutex<Usage>,
    /// Whether it has been given a message or a decision.
    pub has_received: AtomicBool,
}

impl Scope {
    pub fn inside(outer: Option<Arc<Self>>) -> Self {
        let unwanted = outer.as_ref().map(|it| it.unwanted.child_token()).unwrap_or_default();
        Self { outer, unwanted, ..Self::default() }
    }

    /// For a tool call. The fan-outs around it wait for it, and withdraw its questions.
    pub fn shielded(outer: Arc<Self>) -> Self {
        Self { outer: Some(outer), is_shielded: true, ..Self::default() }
    }

    /// This one, and those around it.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |scope| scope.outer.as_deref())
    }

    /// For a branch of a race.
    pub fn racing(outer: Option<Arc<Self>>, contest: &Arc<Contest>) -> Self {
        Self { contest: Some(contest.clone()), ..Self::inside(outer) }
    }

    /// Those that can call its steps off.
    fn unshielded(&self) -> impl Iterator<Item = &Self> {
        self.all().take_while(|scope| !scope.is_shielded)
    }

    pub fn is_closed(&self) -> bool {
        self.unshielded().any(|scope| scope.closed.load(Relaxed))
    }

    /// Those of the races that can call its steps off, from the inside out.
    pub fn contests(&self) -> impl Iterator<Item = &Arc<Contest>> {
        self.unshielded().filter_map(|scope| scope.contest.as_ref())
    }

    /// No more steps start, and those that have no effects are cancelled.
    pub fn call_off(&self) {
        self.closed.store(true, Relaxed);
        self.unwanted.cancel();
    }

    pub fn is_in_race(&self) -> bool {
        self.all().any(|scope| scope.contest.is_some())
    }

    /// Counts a step as executing. Once a fan-out around it is closing, no step gets past this.
    pub async fn enter(&self) -> Vec<Counted> {
        if self.is_closed() {
            std::future::pending::<()>().await;
        }
        self.count()
    }

    /// The same for a step that has begun already.
    pub fn count(&self) -> Vec<Counted> {
        self.all().map(|scope| scope.executing.count()).collect()
    }
}

impl BranchScope {
    pub fn new(scope: Arc<Scope>) -> Arc<Self> {
        Arc::new(Self { scope, used: Mutex::default(), has_received: false.into() })
    }

    /// Takes in the outcome of one of its steps.
    pub fn add(&self, finished: &Finished) {
        self.count(finished.usage);
        let has_received = finished.step.class == Class::Gate && finished.outcome.is_ok();
        self.has_received.fetch_or(has_received, Relaxed);
    }

    /// Takes in a branch inside it that has ended.
    pub fn absorb(&self, inner: &Self) {
        self.count(*inner.used.lock());
        self.has_received.fetch_or(inner.has_received.load(Relaxed), Relaxed);
    }

    fn count(&self, usage: Usage) {
        let mut used = self.used.lock();
        *used = *used + usage;
    }
}
