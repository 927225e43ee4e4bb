//! A run that a runner has in hand.

use super::{Shared, attempt::Attempt};
use crate::engine::run::{Counted, Counter};
use crate::engine::{Control, Workflow};
use crate::store::{Lease, RunRow};
use crate::types::{Error, ErrorKind, Result, RunState, RuntimeId};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub(super) enum Status {
    /// A task is taking the run, or releasing it to wait.
    Opening,
    Owned,
    /// The caller that drives it in the foreground stays while it sleeps.
    Sleeping,
    /// No task drives it, until news wakes it.
    Parked,
    /// With the result as JSON.
    Ended(Result<Arc<str>>),
    /// It could not be taken, and whoever waits for it should try for themselves.
    Abandoned,
}

pub(super) struct Live {
    pub runtime: RuntimeId,
    /// Set from the start, unless the store chooses it.
    pub id: OnceLock<String>,
    pub control: Arc<Control>,
    pub status: watch::Sender<Status>,
    /// Whether it sleeps, while it is parked.
    pub sleeps: AtomicBool,
    /// Tells the task of a run that is [`Status::Sleeping`] of news.
    pub roused: Notify,
    pub handles: Counter,
    /// Locked around every change to and from `Parked`, so that no news falls between.
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The run as this runner last knew it, with the decisions that it had heard.
    pub seen: Option<(Lease, RunState, u64)>,
    pub workflow: Option<Workflow>,
    pub parent: Option<CancellationToken>,
    /// Set from a recovery until the first attempt.
    pub recovery: Option<super::recover::Recovery>,
    /// Set once the run has a handle: what is needed to wake it from any thread.
    pub background: Option<(Weak<Shared>, tokio::runtime::Handle)>,
    /// Set while it is parked, if its attempt can go on.
    pub attempt: Option<Attempt>,
    /// Its place among the runs whose attempts are kept.
    pub ticket: u64,
    /// Whether the runner, as the store's host, would take it up again if it let go of it.
    pub is_hosted: bool,
}

/// Keeps a run in hand while it waits.
pub(super) struct Held(Arc<Live>, #[expect(dead_code, reason = "it counts")] Counted);

impl Held {
    pub fn new(live: &Arc<Live>) -> Self {
        Self(live.clone(), live.handles.count())
    }
}

impl Clone for Held {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl std::ops::Deref for Held {
    type Target = Arc<Live>;

    fn deref(&self) -> &Arc<Live> {
        &self.0
    }
}

impl Live {
    pub fn new(runtime: &RuntimeId, id: Option<&str>) -> Arc<Self> {
        Arc::new(Self {
            runtime: runtime.clone(),
            id: id.map_or_else(OnceLock::new, |id| id.to_owned().into()),
            control: Arc::default(),
            status: watch::Sender::new(Status::Opening),
            sleeps: false.into(),
            roused: Notify::new(),
            handles: Counter::default(),
            state: Mutex::default(),
        })
    }

    pub fn id(&self) -> &str {
        self.id.get().map_or("", String::as_str)
    }

    pub fn parent(&self) -> Option<CancellationToken> {
        self.state.lock().parent.clone()
    }

    pub async fn until(&self, reached: impl Fn(&Status) -> bool) -> Status {
        let mut status = self.status.subscribe();
        status.wait_for(reached).await.map_or(Status::Abandoned, |status| status.clone())
    }

    /// Waits until it has ended, or will not go on by itself.
    pub async fn settled(&self) -> Status {
        self.until(|status| match status {
            Status::Opening | Status::Owned | Status::Sleeping => false,
            Status::Parked => !self.sleeps.load(Relaxed),
            Status::Ended(_) | Status::Abandoned => true,
        })
        .await
    }

    /// Frees the attempt that it has kept, so that it replays when it wakes.
    pub fn forget_attempt(&self) {
        let mut state = self.state.lock();
        let (attempt, background) = (state.attempt.take(), state.background.clone());
        drop(state);
        // The workflow's own values may need Tokio as they are dropped.
        let _inside = background.as_ref().map(|(_, tokio)| tokio.enter());
        drop(attempt);
    }

    /// Makes the caller the driver of a parked run.
    pub fn unpark(&self, _locked: &State) -> bool {
        self.status.send_if_modified(|status| {
            let parked = matches!(status, Status::Parked);
            if parked {
                *status = Status::Opening;
            }
            parked
        })
    }

    /// Acts on a fresh reading of the run's row.
    pub fn hear(self: &Arc<Self>, row: &RunRow) {
        let state = self.state.lock();
        if state.seen.is_none_or(|seen| seen.0.run == row.lease.run) {
            self.control.raise_decisions(row.decisions);
        }
        let Some(seen @ (lease, ..)) = state.seen else { return };
        let status = self.status.borrow().clone();
        match (status, row.halt) {
            (Status::Parked | Status::Sleeping, _)
                if seen != (row.lease, row.state, row.decisions) =>
            {
                self.wake(&state)
            }
            (Status::Owned, Some(halt)) if row.lease == lease => self.control.halt(halt),
            (Status::Owned, _) if row.lease.epoch > lease.epoch => drop(self.control.fence()),
            _ => {}
        }
    }

    /// Has a task look at the run, if it waits.
    pub fn wake(self: &Arc<Self>, state: &State) {
        if matches!(*self.status.borrow(), Status::Sleeping) {
            self.roused.notify_one();
        }
        if let Some((shared, tokio)) = &state.background
            && self.unpark(state)
        {
            let (shared, live) = (shared.clone(), self.clone());
            tokio.spawn(async move {
                if let Some(shared) = shared.upgrade() {
                    shared.wake(live).await;
                }
            });
        }
    }

    pub fn waiting(&self) -> Error {
        let message = format_args!("run {} is waiting for a person or a message", self.id());
        Error::new(ErrorKind::Waiting, message)
    }
}
