//! How an open fan-out reaches the steps inside its branches, to count them and to call them off.

use crate::Usage;
use crate::run::{Counted, Counter};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use tokio_util::sync::CancellationToken;

/// One branch's end of it.
pub(crate) struct Leash {
    pub reins: Arc<Reins>,
    /// The tokens of the branch's steps, replayed or not.
    pub used: Mutex<Usage>,
}

/// The fan-out's end.
#[derive(Default)]
pub(crate) struct Reins {
    pub(super) closed: AtomicBool,
    pub(super) executing: Counter,
    /// Cancels the steps that have no effects.
    pub cut: CancellationToken,
    /// The questions that the branches have come to.
    pub asked: Mutex<Vec<u64>>,
}

impl Reins {
    /// Counts a step as executing. Once the fan-out is closing, no step gets past this.
    pub async fn enter(&self) -> Counted {
        if self.closed.load(Relaxed) {
            std::future::pending::<()>().await;
        }
        self.executing.count()
    }
}

impl Leash {
    pub fn count(&self, usage: Usage) {
        let mut used = self.used.lock();
        *used = *used + usage;
    }
}
