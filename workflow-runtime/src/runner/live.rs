//! The runs that a runner has in hand, and the thread that watches the store for news of them.

use super::Shared;
use crate::engine::Control;
use crate::engine::Workflow;
use crate::store::{Lease, RunQuery, RunRow, db::Db};
use crate::types::{Error, ErrorKind, Result, RunState, RuntimeId};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak, mpsc};
use std::time::Duration;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

/// How often other processes' stops and decisions are looked for.
pub(super) const POLL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(super) enum Status {
    /// A task is taking the run, or releasing it to wait.
    Opening,
    Owned,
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
}

pub(super) enum Role {
    /// With whether the run was parked.
    Driver(Arc<Live>, bool),
    Guest(Arc<Live>),
}

pub(super) struct Lives {
    db: Weak<Db>,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<(RuntimeId, String), Arc<Live>>,
    /// Dropping it ends the thread.
    watcher: Option<mpsc::Sender<()>>,
    closing: bool,
}

impl Live {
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

    /// Waits until no task drives it.
    pub async fn settled(&self) -> Status {
        self.until(|status| !matches!(status, Status::Opening | Status::Owned)).await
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
            (Status::Parked, _) if seen != (row.lease, row.state, row.decisions) => {
                self.wake(&state)
            }
            (Status::Owned, Some(halt)) if row.lease == lease => self.control.halt(halt),
            (Status::Owned, _) if row.lease.epoch > lease.epoch => drop(self.control.fence()),
            _ => {}
        }
    }

    /// Has a new task look at the run, if it is parked.
    pub fn wake(self: &Arc<Self>, state: &State) {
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
        Error::new(
            ErrorKind::Waiting,
            format_args!("run {} is waiting for a person or a message", self.id()),
        )
    }
}

impl Lives {
    pub fn new(db: &Arc<Db>) -> Arc<Self> {
        Arc::new(Self { db: Arc::downgrade(db), table: Mutex::default() })
    }

    pub fn get(&self, runtime: &RuntimeId, id: &str) -> Option<Arc<Live>> {
        self.table.lock().by_id.get(&(runtime.clone(), id.into())).cloned()
    }

    /// Makes the caller the one task that drives this id, or a guest of the one that does.
    pub fn enter(self: &Arc<Self>, runtime: &RuntimeId, id: Option<&str>) -> Result<Role> {
        let mut table = self.table.lock();
        if table.closing {
            return Err(Error::new(ErrorKind::Interrupted, "the runner has shut down"));
        }
        if table.watcher.is_none() {
            table.watcher = Some(self.watch()?);
        }
        let key = id.map(|id| (runtime.clone(), id.to_owned()));
        if let Some(live) = key.as_ref().and_then(|key| table.by_id.get(key)).cloned() {
            drop(table);
            let parked = live.unpark(&live.state.lock());
            return Ok(if parked { Role::Driver(live, true) } else { Role::Guest(live) });
        }
        let live = Arc::new(Live {
            runtime: runtime.clone(),
            id: id.map_or_else(OnceLock::new, |id| id.to_owned().into()),
            control: Arc::default(),
            status: watch::Sender::new(Status::Opening),
            state: Mutex::default(),
        });
        table.by_id.extend(key.map(|key| (key, live.clone())));
        Ok(Role::Driver(live, false))
    }

    /// Lists a run under the id that the store gave it.
    pub fn name(&self, live: &Arc<Live>, id: &str) {
        if live.id.set(id.into()).is_ok() {
            let mut table = self.table.lock();
            table.by_id.insert((live.runtime.clone(), id.into()), live.clone());
            if table.closing {
                live.control.halt(crate::store::Halt::Drain);
            }
        }
    }

    pub fn leave(&self, live: &Arc<Live>, last: Status) {
        let (mut table, key) = (self.table.lock(), (live.runtime.clone(), live.id().to_owned()));
        if table.by_id.get(&key).is_some_and(|listed| Arc::ptr_eq(listed, live)) {
            table.by_id.remove(&key);
        }
        drop(table);
        live.status.send_replace(last);
        live.control.stored.notify_waiters();
    }

    /// Refuses new runs, and gives those in hand.
    pub fn close(&self) -> Vec<Arc<Live>> {
        let mut table = self.table.lock();
        table.closing = true;
        table.by_id.values().cloned().collect()
    }

    /// A thread and not a task, so that it works while a step blocks and under a paused clock.
    fn watch(self: &Arc<Self>) -> Result<mpsc::Sender<()>> {
        let (alive, ended) = mpsc::channel();
        let lives = Arc::downgrade(self);
        std::thread::Builder::new().name("workflow-watch".into()).spawn(move || {
            let mut pause = POLL;
            while ended.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                let began = std::time::Instant::now();
                lives.upgrade().and_then(|lives| lives.poll());
                // With very many runs in hand, keep to a twentieth of a core.
                pause = (began.elapsed() * 20).clamp(POLL, POLL * 20);
            }
        })?;
        Ok(alive)
    }

    /// A failed read is left to the next poll; writes report a store's faults.
    fn poll(&self) -> Option<()> {
        let db = self.db.upgrade()?;
        db.resend();
        let lives: Vec<_> = self.table.lock().by_id.values().cloned().collect();
        let number = |live: Arc<Live>| Some((live.state.lock().seen?.0.run, live.clone()));
        let mut lives: HashMap<_, _> = lives.into_iter().filter_map(number).collect();
        let numbers = Some(lives.keys().copied().collect()).filter(|_| !lives.is_empty());
        let query = RunQuery { numbers: Some(numbers?), ..RunQuery::default() };
        for row in db.store.runs(&query).ok()? {
            lives.remove(&row.lease.run)?.hear(&row);
        }
        // The rest have been deleted, which a parked run finds out by waking.
        lives.values().for_each(|live| live.wake(&live.state.lock()));
        Some(())
    }
}
