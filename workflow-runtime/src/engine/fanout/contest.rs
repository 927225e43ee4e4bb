//! What the branches of a race share, so that no loser takes a message or starts a call.

use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::{Arc, atomic::AtomicBool};
use std::task::{Poll, Waker};

#[derive(Default)]
pub(crate) struct Contest {
    /// Whether a branch has succeeded.
    pub is_won: AtomicBool,
    /// Whether its branches may still come to a recorded success.
    pub is_replaying: AtomicBool,
    arrivals: Mutex<Arrivals>,
}

/// The messages, decisions and ends of sleeps that are there for its branches. They are let in one
/// at a time, in the order that they happened, as each may end the race.
#[derive(Default)]
struct Arrivals {
    /// By time, and a number.
    waiting: BTreeMap<(u64, u64), Option<Waker>>,
    count: u64,
    admitted: Option<(u64, u64)>,
}

/// A place among the [`Arrivals`], until it is dropped.
pub(crate) struct Arrival(Arc<Contest>, (u64, u64));

impl Contest {
    pub fn arrive(self: &Arc<Self>, at: u64) -> Arrival {
        let mut arrivals = self.arrivals.lock();
        arrivals.count += 1;
        let place = (at, arrivals.count);
        arrivals.waiting.insert(place, None);
        Arrival(self.clone(), place)
    }
}

impl Arrival {
    pub async fn admitted(&self) {
        poll_fn(|cx| {
            let mut arrivals = self.0.arrivals.lock();
            if arrivals.admitted.is_none() && arrivals.waiting.keys().next() == Some(&self.1) {
                arrivals.admitted = Some(self.1);
                return Poll::Ready(());
            }
            arrivals.waiting.insert(self.1, Some(cx.waker().clone()));
            Poll::Pending
        })
        .await
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        let mut arrivals = self.0.arrivals.lock();
        arrivals.waiting.remove(&self.1);
        arrivals.admitted.take_if(|it| *it == self.1);
        arrivals.waiting.values().next().and_then(Option::as_ref).inspect(|it| it.wake_by_ref());
    }
}
