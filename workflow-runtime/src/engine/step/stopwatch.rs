//! The time that an agent step has left. Waiting for a permit or a person takes none of it.

use crate::types::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use std::{future::poll_fn, pin::pin, task::Poll, time::Duration};
use tokio::time::Instant;

/// `None` if there is no limit.
pub(crate) struct Stopwatch(Option<Box<Mutex<State>>>);

struct State {
    limit: Duration,
    /// What was left at `since`.
    left: Duration,
    since: Instant,
    pauses: usize,
    /// Whether the step's tool calls keep the limit, each for itself.
    is_lent: bool,
}

/// Stops the watch until it is dropped.
pub(crate) struct Pause<'a>(&'a Stopwatch);

impl Stopwatch {
    pub fn new(limit: Option<Duration>) -> Self {
        let state =
            |limit| State { limit, left: limit, since: Instant::now(), pauses: 0, is_lent: false };
        Self(limit.map(|limit| Box::new(Mutex::new(state(limit)))))
    }

    pub fn limit(&self) -> Option<Duration> {
        self.update(|state| state.limit)
    }

    pub fn left(&self) -> Option<Duration> {
        self.update(|state| state.left)
    }

    pub fn check(&self) -> Result<()> {
        self.update(|state| state.left.is_zero().then_some(state.limit))
            .flatten()
            .map_or(Ok(()), |limit| Err(timed_out(limit)))
    }

    pub fn pause(&self) -> Pause<'_> {
        self.update(|state| state.pauses += 1);
        Pause(self)
    }

    pub fn lend(&self, is_lent: bool) {
        self.update(|state| state.is_lent = is_lent);
    }

    /// Completes when the time is up. It must be polled after the work that pauses it.
    pub async fn run_out(&self) -> Error {
        let mut sleep = pin!(None::<tokio::time::Sleep>);
        poll_fn(|cx| {
            let is_running = |it: &mut State| (it.pauses == 0 && !it.is_lent).then_some(it.left);
            let Some(left) = self.update(is_running).flatten() else { return Poll::Pending };
            if let Err(error) = self.check() {
                return Poll::Ready(error);
            }
            sleep.set(Some(tokio::time::sleep(left)));
            if sleep.as_mut().as_pin_mut().is_some_and(|sleep| sleep.poll(cx).is_ready()) {
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let (state, now) = (&mut *self.0.as_ref()?.lock(), Instant::now());
        if state.pauses == 0 {
            state.left = state.left.saturating_sub(now - state.since);
        }
        state.since = now;
        Some(change(state))
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.update(|state| state.pauses -= 1);
    }
}

fn timed_out(limit: Duration) -> Error {
    Error::new(ErrorKind::Timeout, format_args!("timed out after {limit:?}"))
}
