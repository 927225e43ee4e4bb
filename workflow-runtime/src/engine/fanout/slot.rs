//! A branch's slot in its fan-out, which it gives up while it waits for a person or the clock.
//!
//! A fan-out whose branches are all away gives up the slot of the branch around it, and so on up to
//! the run, which then knows that it has nothing to do.

use crate::engine::{ctx::Path, run::Counter};
use crate::types::Result;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

/// The slots of one fan-out.
pub(super) struct Slots {
    taken: AtomicUsize,
    /// The slots taken in all fan-outs of the run.
    taken_in_run: Counter,
    returning: Mutex<VecDeque<Weak<BranchSlot>>>,
}

#[derive(Default)]
pub(crate) struct BranchSlot {
    /// `None` for the run itself, which never has to queue.
    slots: Option<Arc<Slots>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    away: bool,
    /// Set while it queues to return.
    waker: Option<Waker>,
    left: Option<(Path, Result<()>)>,
}

impl Slots {
    pub fn new(taken_in_run: Counter) -> Arc<Self> {
        Arc::new(Self { taken: AtomicUsize::new(0), taken_in_run, returning: Mutex::default() })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub fn has_returning(&self) -> bool {
        !self.returning.lock().is_empty()
    }

    pub fn take(self: &Arc<Self>) -> Arc<BranchSlot> {
        self.count(1);
        Arc::new(BranchSlot { slots: Some(self.clone()), state: Mutex::default() })
    }

    /// Gives a slot to the branch that has queued longest to return. Gives false if none queues.
    pub fn readmit(&self) -> bool {
        let next = self.returning.lock().pop_front();
        let Some(next) = next else { return false };
        // A branch that has been dropped since, as a race's loser is, would never give it back.
        if let Some(slot) = next.upgrade().filter(|it| it.state.lock().waker.is_some()) {
            slot.retake();
        }
        true
    }

    fn count(&self, change: isize) {
        self.taken.fetch_add(change as usize, Relaxed);
        self.taken_in_run.add(change);
    }
}

impl BranchSlot {
    pub fn is_away(&self) -> bool {
        self.state.lock().away
    }

    /// Gives up the slot for as long as `wait` takes, and then queues for it.
    pub async fn while_away<T>(self: &Arc<Self>, wait: impl Future<Output = T>) -> T {
        let _back_if_dropped = RetakeOnDrop(self);
        self.release();
        let value = wait.await;
        std::future::poll_fn(|cx| self.poll_return(cx)).await;
        value
    }

    /// Takes what the branch's context left when it ended.
    pub fn take_left(&self) -> Option<(Path, Result<()>)> {
        self.state.lock().left.take()
    }

    pub fn leave(&self, path: Path, intact: Result<()>) {
        self.state.lock().left = Some((path, intact));
    }

    pub fn release(&self) {
        if !std::mem::replace(&mut self.state.lock().away, true) {
            self.count(-1);
        }
    }

    /// Takes the slot back, in turn or not.
    pub fn retake(&self) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.away) {
            self.count(1);
            if let Some(waker) = state.waker.take() {
                waker.wake();
            }
        }
    }

    pub fn poll_return(self: &Arc<Self>, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        let Some(slots) = self.slots.as_ref().filter(|_| state.away) else {
            state.away = false;
            return Poll::Ready(());
        };
        // The fan-out is polling this branch, so it sees the queue without being woken.
        if state.waker.replace(cx.waker().clone()).is_none() {
            slots.returning.lock().push_back(Arc::downgrade(self));
        }
        Poll::Pending
    }

    fn count(&self, change: isize) {
        if let Some(slots) = &self.slots {
            slots.count(change);
        }
    }
}

impl Drop for BranchSlot {
    fn drop(&mut self) {
        self.release();
    }
}

/// A branch that drops a wait is running again, whether or not there is room.
pub(super) struct RetakeOnDrop<'a>(pub &'a BranchSlot);

impl Drop for RetakeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.retake();
    }
}
