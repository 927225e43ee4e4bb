//! The thread that tells a runner's runs of what other processes have done, and that takes up due
//! runs if the runner hosts its store. It is no task, so that it works while a step blocks and under
//! a paused clock.

use super::live::{Live, Status};
use super::{Runner, Shared, lives::Lives, recover::Recovery};
use crate::engine::run::Counter;
use crate::record::Details;
use crate::store::{RunQuery, RunRow, Store, StoreResult};
use crate::types::{ErrorKind, RunInfo, RunState, RuntimeId};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};
use std::{io, mem};
use tokio::sync::mpsc::UnboundedSender;

/// How often the store's news is read.
const TICK: Duration = Duration::from_millis(15);
/// How often runs are read where news does not tell: that an owner has died, or anything at all.
pub(super) const POLL: Duration = Duration::from_millis(100);
/// Runs that are read at a time, which bounds the memory that their rows take.
const PAGE: usize = 1024;
/// Microseconds until a host tries a run again that the store has failed, or that it has relayed.
const RETRY: u64 = 5_000_000;

/// What a runner needs to take up runs that it does not have in hand.
pub(super) struct Host {
    pub shared: Weak<Shared>,
    pub tokio: tokio::runtime::Handle,
    pub scope: Option<RuntimeId>,
    pub recovery: Recovery,
    /// The runs that it has taken up, until they end or wait.
    pub busy: Counter,
    /// Those that the store has failed.
    pub failed: Arc<parking_lot::Mutex<Vec<u64>>>,
    /// If set, it takes up no run itself, and sends the waiting ones here when they are due.
    pub relay: Option<UnboundedSender<RunInfo>>,
}

impl Host {
    pub fn new(Runner { shared, scope }: Runner, recovery: Recovery) -> Self {
        let (shared, tokio) = (Arc::downgrade(&shared), tokio::runtime::Handle::current());
        let (busy, failed, relay) = Default::default();
        Self { shared, tokio, scope, recovery, busy, failed, relay }
    }

    fn covers(&self, row: &RunRow) -> bool {
        self.scope.as_ref().is_none_or(|scope| scope.as_str() == row.runtime)
    }

    pub fn can_run(&self, row: &RunRow) -> bool {
        let is_own = |shared: Arc<Shared>| shared.is_own(row);
        self.relay.is_none() && self.covers(row) && self.shared.upgrade().is_some_and(is_own)
    }

    fn relays(&self, row: &RunRow) -> bool {
        self.relay.is_some() && self.covers(row) && row.state == RunState::Waiting
    }
}

#[derive(Default)]
pub(super) struct Watcher {
    cursor: Option<u64>,
    /// Whether there may be changes that the news has not told.
    is_behind: bool,
    /// The runs of interest that another owner has.
    elsewhere: HashSet<u64>,
    host: Option<Arc<Host>>,
    /// The runs that the host found when it began, to which its recovery's orders apply.
    found: HashSet<u64>,
    has_begun: bool,
    /// When the hosted runs that are not in hand become due: by time and number, and by number.
    timers: BTreeSet<(u64, u64)>,
    due_at: HashMap<u64, u64>,
}

impl Watcher {
    pub fn start(lives: Weak<Lives>) -> io::Result<mpsc::SyncSender<()>> {
        let (sender, receiver) = mpsc::sync_channel(1);
        std::thread::Builder::new().name("workflow-watch".into()).spawn(move || {
            let (mut watcher, mut pause, mut next_poll) = (Self::default(), POLL, Instant::now());
            while receiver.recv_timeout(pause) != Err(mpsc::RecvTimeoutError::Disconnected) {
                let Some(lives) = lives.upgrade() else { return };
                let began = Instant::now();
                let polls = began >= next_poll;
                // A failed read is left to a later one; writes report a store's faults.
                watcher.is_behind |= watcher.look(&lives, polls).is_err();
                if polls {
                    // With very many runs to read, keep to a twentieth of a core.
                    next_poll = began + (began.elapsed() * 20).clamp(POLL, POLL * 20);
                }
                pause = if watcher.cursor.is_some() { TICK } else { POLL };
            }
        })?;
        Ok(sender)
    }

    fn look(&mut self, lives: &Lives, polls: bool) -> StoreResult<()> {
        let Some(db) = lives.db.upgrade() else { return Ok(()) };
        if polls {
            db.resend();
            lives.clock.wake_overdue();
            lives.evict_idle();
        }
        let mut table = lives.table.lock();
        self.is_behind |= self.host.is_none() && table.host.is_some();
        self.host.clone_from(&table.host);
        let mut wanted = mem::take(&mut table.unsure);
        if table.by_number.is_empty() && self.host.is_none() {
            self.cursor = None;
            return Ok(());
        }
        drop(table);

        let news = db.store.news(self.cursor).unwrap_or_default();
        self.is_behind |= news.runs.is_none();
        self.cursor = news.cursor;
        wanted.extend(news.runs.into_iter().flatten());
        if self.is_behind && self.host.is_none() {
            wanted.clear();
        }
        if polls {
            wanted.extend(self.elsewhere.drain());
            if mem::take(&mut self.is_behind) {
                wanted.extend(lives.table.lock().by_number.keys());
                self.find_hosted(lives, &*db.store)?;
            }
        }
        if self.host.is_none() {
            let table = lives.table.lock();
            wanted.retain(|run| table.by_number.contains_key(run));
        }
        for page in Vec::from_iter(wanted).chunks(PAGE) {
            self.read(lives, &*db.store, page)?;
        }
        self.take_up_due(lives, &*db.store)
    }

    fn read(&mut self, lives: &Lives, store: &dyn Store, runs: &[u64]) -> StoreResult<()> {
        let query = RunQuery { numbers: Some(runs.into()), ..RunQuery::default() };
        let mut deleted = HashSet::<_>::from_iter(runs);
        for row in store.runs(&query)? {
            deleted.remove(&row.lease.run);
            self.note(lives, &row, false);
        }
        for run in deleted {
            self.set_timer(*run, None);
            // A parked run finds that out by waking.
            let live = lives.table.lock().by_number.get(run).cloned();
            live.inspect(|live| live.wake(&live.state.lock()));
        }
        Ok(())
    }

    fn find_hosted(&mut self, lives: &Lives, store: &dyn Store) -> StoreResult<()> {
        use RunState::{Failed, Interrupted, Pending, Running, Waiting};
        if self.host.is_none() {
            return Ok(());
        }
        let mut states = vec![Interrupted, Waiting, Pending, Running];
        states.extend((!self.has_begun).then_some(Failed));
        let newest = store.runs(&RunQuery { limit: Some(1), ..RunQuery::default() })?.pop();
        for first in (0..=newest.map_or(0, |row| row.lease.run)).step_by(PAGE) {
            let (numbers, states) = (Some((first..).take(PAGE).collect()), Some(states.clone()));
            for row in store.runs(&RunQuery { numbers, states, ..RunQuery::default() })? {
                self.note(lives, &row, !self.has_begun);
            }
        }
        self.has_begun = true;
        Ok(())
    }

    /// Acts on a fresh reading of a run's row.
    fn note(&mut self, lives: &Lives, row: &RunRow, is_recovering: bool) {
        let (run, mut due) = (row.lease.run, None);
        let live = lives.table.lock().by_number.get(&run).cloned();
        let takes = |host: &&Arc<Host>| host.relays(row) || (live.is_none() && host.can_run(row));
        let host = self.host.as_ref().filter(takes);
        let is_watched =
            |live: &Arc<Live>| matches!(*live.status.borrow(), Status::Parked | Status::Sleeping);
        if row.state.is_owned() && (host.is_some() || live.as_ref().is_some_and(is_watched)) {
            self.elsewhere.insert(run);
        }
        if let Some(host) = host {
            // A run with damaged details is taken up, so that its error is told.
            let details = Details::of(row);
            let has_orders = is_recovering && !host.recovery.orders.is_empty();
            due = match (row.state, details) {
                (RunState::Interrupted, _) | (RunState::Waiting, Err(_)) => Some(0),
                (RunState::Failed, Ok(it)) if is_recovering && it.is_halted() => Some(0),
                (RunState::Waiting, Ok(it)) if has_orders || row.decisions > it.heard => Some(0),
                (RunState::Waiting, Ok(it)) => it.deadline,
                _ => None,
            };
            if is_recovering && due == Some(0) {
                self.found.insert(run);
            }
        }
        self.set_timer(run, if self.found.contains(&run) { Some(0) } else { due });
        live.inspect(|live| live.hear(row));
    }

    fn set_timer(&mut self, run: u64, due: Option<u64>) {
        if let Some(before) = self.due_at.remove(&run) {
            self.timers.remove(&(before, run));
        }
        self.due_at.extend(due.map(|due| (run, due)));
        self.timers.extend(due.map(|due| (due, run)));
    }

    /// Takes up no more at a time than can execute, as each holds its record in memory.
    fn take_up_due(&mut self, lives: &Lives, store: &dyn Store) -> StoreResult<()> {
        let Some(host) = self.host.clone() else { return Ok(()) };
        let Some(shared) = host.shared.upgrade() else { return Ok(()) };
        let now = lives.clock.now();
        for run in mem::take(&mut *host.failed.lock()) {
            self.set_timer(run, Some(now + RETRY));
        }
        let room = shared.runs.size.saturating_sub(host.busy.get()).min(PAGE);
        let due = Vec::from_iter(self.timers.range(..(now + 1, 0)).take(room).map(|it| it.1));
        if due.is_empty() {
            return Ok(());
        }
        let rows = store.runs(&RunQuery { numbers: Some(due.clone()), ..RunQuery::default() })?;
        due.into_iter().for_each(|run| self.set_timer(run, None));
        let _inside = host.tokio.enter();
        for row in rows.iter().rev() {
            if let Some(relay) = &host.relay {
                self.found.remove(&row.lease.run);
                self.note(lives, row, false);
                if self.due_at.get(&row.lease.run).is_some_and(|due| *due <= now) {
                    // The news that it has gone on takes this timer away.
                    self.set_timer(row.lease.run, Some(now + RETRY));
                    let _ = relay.send(RunInfo::of(row.clone()));
                }
                continue;
            }
            let (run, mut recovery) = (row.lease.run, host.recovery.clone());
            if !self.found.remove(&run) {
                if !matches!(row.state, RunState::Waiting | RunState::Interrupted) {
                    self.note(lives, row, false);
                    continue;
                }
                recovery.orders = Default::default();
            }
            let Ok(Some(live)) = shared.adopt(row, recovery) else { continue };
            let (busy, failed) = (host.busy.count(), host.failed.clone());
            tokio::spawn(shared.clone().wake(live.clone()));
            tokio::spawn(async move {
                let status = live.until(|it| !matches!(it, Status::Opening | Status::Owned)).await;
                if matches!(status, Status::Ended(Err(error)) if error.kind() == ErrorKind::Store) {
                    failed.lock().push(run);
                }
                drop(busy);
            });
        }
        Ok(())
    }
}
