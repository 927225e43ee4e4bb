//! A run's life in one runner: attempts, with waits between them.

use super::attempt::{Attempt, Attempted};
use super::live::{Live, Status};
use super::open::{Open, Taken};
use super::order::{Order, Origin};
use super::{Shared, recover::Recovery};
use crate::record::Details;
use crate::store::{Halt, RunRow};
use crate::types::{Error, ErrorKind, Result, RunState, clock::Clock};
use futures_util::future::select;
use std::sync::atomic::Ordering::Relaxed;
use std::{future::pending, pin::pin, sync::Arc};

/// The right to drive a live run. If it is dropped, the run takes the status `otherwise`.
pub(super) struct Driver {
    shared: Arc<Shared>,
    pub live: Arc<Live>,
    otherwise: Option<Status>,
    /// Whether its caller stays while the run sleeps, and whether it has done so.
    pub stays: bool,
    has_slept: bool,
}

/// An attempt, and the run that it has.
pub(super) type Next = Box<(Attempt, Taken)>;

impl Drop for Driver {
    fn drop(&mut self) {
        match self.otherwise.take() {
            Some(Status::Parked) => {
                self.live.status.send_replace(Status::Parked);
                // News that came in the meantime found nothing to wake.
                self.live.wake(&self.live.state.lock());
            }
            Some(last) => self.shared.lives.leave(&self.live, last),
            None => {}
        }
    }
}

impl Driver {
    pub fn new(shared: Arc<Shared>, live: Arc<Live>, otherwise: Status) -> Self {
        Self { shared, live, otherwise: Some(otherwise), stays: false, has_slept: false }
    }

    /// Begins an attempt. Gives `None` if the run has its result already.
    pub async fn open(&mut self, order: &Order) -> Result<Option<Next>> {
        let opened = match self.shared.open(&self.live.runtime, order).await? {
            Open::Owned(opened) => opened,
            Open::Returned(result) => {
                self.end(result);
                return Ok(None);
            }
        };
        self.live.forget_attempt();
        let mut state = self.live.state.lock();
        state.workflow = Some(opened.prepared.workflow.clone());
        state.parent = order.parent.clone().or(state.parent.take());
        state.recovery = None;
        drop(state);
        self.own(&opened.taken);
        Ok(Some(Box::new(self.shared.begin(&self.live, *opened))))
    }

    /// Makes attempts until the run ends or is parked.
    pub async fn drive(mut self, mut next: Option<Next>) {
        let mut kept = self.live.state.lock().attempt.take();
        loop {
            if let Some(next) = next.take() {
                match self.shared.attempt(&self.live, next.0, next.1).await {
                    Attempted::Ended(result) => return self.end(result),
                    Attempted::Waiting(attempt) => kept = attempt,
                }
            }
            match self.reopen(kept.take()).await {
                Ok(None) => return,
                Ok(opened) => next = opened,
                Err(error) => {
                    // Nobody may be awaiting its handle.
                    let (id, recovery) = (self.live.id(), self.live.state.lock().recovery.take());
                    match recovery.map(|it| it.on_error) {
                        Some(Some(report)) => report(id, &error.clone().into_std()),
                        Some(None) => {
                            tracing::warn!(run = id, "the run was not recovered: {error}")
                        }
                        None => {}
                    }
                    return self.end(Err(error));
                }
            }
        }
    }

    fn own(&mut self, taken: &Taken) {
        let (live, row) = (&self.live, &taken.ownership.row);
        self.otherwise = Some(dropped());
        self.shared.lives.name(live, &row.id);
        let mut state = live.state.lock();
        self.shared.lives.see(live, &mut state, row);
        live.status.send_replace(Status::Owned);
    }

    /// Takes a released run again if there is something to do. If not, parks it or ends it.
    async fn reopen(&mut self, mut kept: Option<Attempt>) -> Result<Option<Next>> {
        let (shared, live) = (self.shared.clone(), self.live.clone());
        loop {
            let row = shared.row(&live.runtime, live.id()).await?;
            let details = Details::of(&row)?;
            if live.state.lock().seen.is_some_and(|seen| seen.0.run != row.lease.run) {
                return Err(Error::new(ErrorKind::NotFound, format!("run {} was deleted", row.id)));
            }
            kept = kept.filter(|attempt| attempt.lease() == row.lease);
            let halt = live.control.error();
            let stopping = halt.as_ref().is_some_and(|halt| halt.kind() == ErrorKind::Stopped);
            let recovery = live.state.lock().recovery.clone();
            let Recovery { orders, cwd, .. } = recovery.clone().unwrap_or_default();
            let due = match (row.state, halt) {
                (RunState::Failed, _) if details.is_halted() && recovery.is_some() => true,
                (RunState::Completed | RunState::Failed | RunState::Stopped, _) => {
                    self.end(shared.returned(&row, details).await?);
                    return Ok(None);
                }
                (RunState::Waiting, Some(halt)) if !stopping => {
                    return Err(if self.stays && details.sleeps { halt } else { live.waiting() });
                }
                (RunState::Waiting, _) => {
                    stopping || !orders.is_empty() || details.has_news(&row, shared.clock.now())
                }
                (RunState::Interrupted, _) => true,
                (RunState::Pending | RunState::Running, halt) => halt.map_or(Ok(false), Err)?,
            };
            let workflow = live.state.lock().workflow.clone();
            let id = Some(row.id.clone());
            let order = Order { id, workflow, orders, cwd, ..Order::new(Origin::Wake) };
            if !due {
                if row.state == RunState::Waiting {
                    // It is better to say now that no decision could wake it here.
                    order.directory(Some(&row), &details)?;
                }
                if self.rest(&row, &details, &mut kept).await? {
                    return Ok(None);
                }
            } else if let Some(mut attempt) = kept.take() {
                if let Some(taken) = shared.take_back(&mut attempt).await? {
                    self.own(&taken);
                    return Ok(Some(Box::new((attempt, taken))));
                }
            } else {
                match self.open(&order).await {
                    // Another process got there first.
                    Err(error) if error.kind() == ErrorKind::Conflict => {}
                    opened => return opened,
                }
            }
        }
    }

    /// Parks a run that has nothing to do. Gives false if its row is to be read again: there is news,
    /// or the caller has stayed for its sleep.
    async fn rest(
        &mut self,
        row: &RunRow,
        details: &Details,
        kept: &mut Option<Attempt>,
    ) -> Result<bool> {
        let (live, waits) = (self.live.clone(), row.state == RunState::Waiting);
        let (deadline, clock) = (details.deadline.filter(|_| waits), self.shared.clock.clone());
        // Another process may wake it first, and the caller still wants its result.
        let sleeps = if waits { details.sleeps } else { self.has_slept };
        let is_parked = {
            let mut state = live.state.lock();
            if live.control.decisions() > row.decisions || live.control.is_latched() {
                return Ok(false);
            }
            let parks = state.background.is_some();
            if !(parks || (self.stays && sleeps)) {
                let cause = details.summary.error.as_ref().filter(|_| waits);
                return Err(cause.map_or(live.waiting(), |it| Error::new(ErrorKind::Waiting, it)));
            }
            self.shared.lives.see(&live, &mut state, row);
            if parks {
                (self.otherwise, state.attempt) = (None, kept.take());
                live.sleeps.store(waits && sleeps, Relaxed);
                if deadline.is_some() || state.parent.is_some() {
                    tokio::spawn(alarm(live.clone(), clock.clone(), deadline));
                }
            }
            live.status.send_replace(if parks { Status::Parked } else { Status::Sleeping });
            parks
        };
        if is_parked {
            self.shared.lives.keep(&live);
        } else {
            self.has_slept = true;
            select(pin!(due(&live, &clock, deadline)), pin!(live.roused.notified())).await;
            live.status.send_replace(Status::Opening);
        }
        Ok(is_parked)
    }

    fn end(&mut self, result: Result<Arc<str>>) {
        self.otherwise = Some(Status::Ended(result));
    }
}

pub(super) fn dropped() -> Status {
    let message = "the task that drove the run was dropped";
    Status::Ended(Err(Error::new(ErrorKind::Interrupted, message)))
}

/// Completes at the deadline, or once it has stopped the run with its parent.
async fn due(live: &Live, clock: &Clock, deadline: Option<u64>) {
    let due = async {
        let Some(deadline) = deadline else { return pending().await };
        clock.sleep_until(deadline).await;
    };
    let cancelled = async {
        let Some(parent) = live.parent() else { return pending().await };
        parent.cancelled().await;
        live.control.halt(Halt::Stop);
    };
    select(pin!(due), pin!(cancelled)).await;
}

/// Wakes a parked run when it is [`due`].
async fn alarm(live: Arc<Live>, clock: Clock, deadline: Option<u64>) {
    // The next attempt sets an alarm of its own.
    let moved_on = live.until(|status| !matches!(status, Status::Parked | Status::Opening));
    select(pin!(due(&live, &clock, deadline)), pin!(moved_on)).await;
    live.wake(&live.state.lock());
}
