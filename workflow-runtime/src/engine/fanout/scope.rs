//! How an open fan-out reaches the steps inside its branches, to count them and to call them off.
#![cfg_attr(not(feature = "dynamic"), allow(dead_code))]

use crate::engine::run::{Counted, Counter};
use crate::types::Usage;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tokio_util::sync::CancellationToken;

/// What all its branches share.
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
}

/// One branch's view of it.
pub(crate) struct BranchScope {
    pub scope: Arc<Scope>,
    /// The tokens of the branch's steps, replayed or not.
    pub used: Mutex<Usage>,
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

    pub fn is_closed(&self) -> bool {
        self.all().take_while(|scope| !scope.is_shielded).any(|scope| scope.closed.load(Relaxed))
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
    pub fn count(&self, usage: Usage) {
        let mut used = self.used.lock();
        *used = *used + usage;
    }
}
