//! A branch's place in its fan-out, which it gives up while it waits for a person or the clock.
//!
//! A fan-out whose branches are all away gives up the seat of the branch around it, and so on up to
//! the run, which then knows that it has nothing to do.

use crate::Result;
use crate::ctx::Path;
use crate::run::Counter;
use parking_lot::Mutex;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

/// The seats of one fan-out.
pub(super) struct Row {
    taken: AtomicUsize,
    /// The seats taken in all fan-outs of the run.
    taken_in_run: Counter,
    returning: Mutex<VecDeque<Weak<Seat>>>,
}

#[derive(Default)]
pub(crate) struct Seat {
    /// `None` for the run itself, which never has to queue.
    row: Option<Arc<Row>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    away: bool,
    /// Set while it queues to return.
    waker: Option<Waker>,
    left: Option<(Path, Result<()>)>,
}

impl Row {
    pub fn new(taken_in_run: Counter) -> Arc<Self> {
        Arc::new(Self { taken: AtomicUsize::new(0), taken_in_run, returning: Mutex::default() })
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }

    pub fn has_returning(&self) -> bool {
        !self.returning.lock().is_empty()
    }

    pub fn seat(self: &Arc<Self>) -> Arc<Seat> {
        self.count(1);
        Arc::new(Seat { row: Some(self.clone()), state: Mutex::default() })
    }

    /// Seats the branch that has queued longest to return. Gives false if none queues.
    pub fn seat_returning(&self) -> bool {
        let next = self.returning.lock().pop_front();
        next.inspect(|seat| seat.upgrade().iter().for_each(|seat| seat.sit())).is_some()
    }

    fn count(&self, change: isize) {
        self.taken.fetch_add(change as usize, Relaxed);
        self.taken_in_run.add(change);
    }
}

impl Seat {
    pub fn is_away(&self) -> bool {
        self.state.lock().away
    }

    /// Gives up the seat for as long as `wait` takes, and then queues for it.
    pub async fn while_away<T>(self: &Arc<Self>, wait: impl Future<Output = T>) -> T {
        let _back_if_dropped = SitOnDrop(self);
        self.stand();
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

    pub(super) fn stand(&self) {
        if !std::mem::replace(&mut self.state.lock().away, true) {
            self.row.iter().for_each(|row| row.count(-1));
        }
    }

    /// Takes the seat back, in turn or not.
    pub(super) fn sit(&self) {
        let mut state = self.state.lock();
        if std::mem::take(&mut state.away) {
            self.row.iter().for_each(|row| row.count(1));
            state.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    pub(super) fn poll_return(self: &Arc<Self>, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        let Some(row) = self.row.as_ref().filter(|_| state.away) else {
            state.away = false;
            return Poll::Ready(());
        };
        // The fan-out is polling this branch, so it sees the queue without being woken.
        if state.waker.replace(cx.waker().clone()).is_none() {
            row.returning.lock().push_back(Arc::downgrade(self));
        }
        Poll::Pending
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.stand();
    }
}

/// A branch that drops a wait is running again, whether or not there is room.
pub(super) struct SitOnDrop<'a>(pub &'a Seat);

impl Drop for SitOnDrop<'_> {
    fn drop(&mut self) {
        self.0.sit();
    }
}
