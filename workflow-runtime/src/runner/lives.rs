//! The runs that a runner has in hand.

use super::live::{Live, State, Status};
use super::watch::{Host, Watcher};
use crate::engine::Services;
use crate::store::{Halt, RunRow, db::Db};
use crate::types::{Error, ErrorKind, Result, RuntimeId, clock::Clock};
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, Instant};

/// The waiting runs whose attempts are kept in memory, and for how long.
const KEPT: usize = 256;
const KEPT_FOR: Duration = Duration::from_secs(600);

pub(super) enum Role {
    /// With whether the run was parked.
    Driver(Arc<Live>, bool),
    Guest(Arc<Live>),
}

pub(super) struct Lives {
    pub db: Weak<Db>,
    pub clock: Clock,
    /// It may be locked while a run's state is, and not the other way round.
    pub table: Mutex<Table>,
}

#[derive(Default)]
pub(super) struct Table {
    by_id: HashMap<(RuntimeId, String), Arc<Live>>,
    /// Those that have been [seen](State::seen).
    pub by_number: HashMap<u64, Arc<Live>>,
    /// Runs for the watcher to read, as it may have passed over news of them.
    pub unsure: HashSet<u64>,
    /// Those with a kept attempt, by ticket, and since when.
    kept: BTreeMap<u64, (Instant, Arc<Live>)>,
    tickets: u64,
    pub host: Option<Arc<Host>>,
    /// A message has the thread look at once. Dropping it ends the thread.
    watcher: Option<mpsc::SyncSender<()>>,
    closing: bool,
}

impl Lives {
    pub fn new(services: &Services) -> Arc<Self> {
        let (db, clock) = (Arc::downgrade(&services.db), services.clock.clone());
        Arc::new(Self { db, clock, table: Mutex::default() })
    }

    pub fn get(&self, runtime: &RuntimeId, id: &str) -> Option<Arc<Live>> {
        self.table.lock().by_id.get(&(runtime.clone(), id.into())).cloned()
    }

    /// Makes the caller the one task that drives this id, or a guest of the one that does.
    pub fn enter(self: &Arc<Self>, runtime: &RuntimeId, id: Option<&str>) -> Result<Role> {
        let mut table = self.table.lock();
        self.watch(&mut table)?;
        let key = id.map(|id| (runtime.clone(), id.to_owned()));
        if let Some(live) = key.as_ref().and_then(|key| table.by_id.get(key)).cloned() {
            drop(table);
            let parked = live.unpark(&live.state.lock());
            return Ok(if parked { Role::Driver(live, true) } else { Role::Guest(live) });
        }
        let live = Live::new(runtime, id);
        table.by_id.extend(key.map(|key| (key, live.clone())));
        Ok(Role::Driver(live, false))
    }

    /// Lists a run under the id that the store gave it.
    pub fn name(&self, live: &Arc<Live>, id: &str) {
        if live.id.set(id.into()).is_ok() {
            let mut table = self.table.lock();
            table.by_id.insert((live.runtime.clone(), id.into()), live.clone());
            if table.closing {
                live.control.halt(Halt::Drain);
            }
        }
    }

    /// Notes how a run stands, so that it hears of any change.
    pub fn see(&self, live: &Arc<Live>, state: &mut State, row: &RunRow) {
        let before = state.seen.replace((row.lease, row.state, row.decisions));
        let mut table = self.table.lock();
        if let Some((deleted, ..)) = before.filter(|it| it.0.run != row.lease.run) {
            table.by_number.remove(&deleted.run);
            live.control.forget_decisions();
        }
        table.by_number.insert(row.lease.run, live.clone());
        table.unsure.insert(row.lease.run);
        let host = table.host.clone().filter(|_| before.is_none() || !state.is_hosted);
        drop(table);
        state.is_hosted |= host.is_some_and(|host| host.can_run(row));
    }

    /// Acts on what this runner has just stored for a run, ahead of the store's news.
    pub fn hear(&self, row: &RunRow) {
        let mut table = self.table.lock();
        match table.by_number.get(&row.lease.run).cloned() {
            Some(live) => {
                drop(table);
                live.hear(row);
            }
            None if table.host.is_some() => {
                table.unsure.insert(row.lease.run);
                table.look_now();
            }
            None => {}
        }
    }

    /// Keeps the attempt of a run that has just been parked, in place of the one that has waited longest.
    pub fn keep(&self, live: &Arc<Live>) {
        let mut state = live.state.lock();
        let mut table = self.table.lock();
        table.kept.remove(&state.ticket);
        let ousted = if state.attempt.is_some() {
            table.tickets += 1;
            state.ticket = table.tickets;
            table.kept.insert(state.ticket, (Instant::now(), live.clone()));
            (table.kept.len() > KEPT).then(|| table.kept.pop_first()).flatten().map(|it| it.1.1)
        } else {
            Some(live.clone())
        };
        drop((table, state));
        ousted.inspect(|live| self.evict(live));
    }

    pub fn evict_idle(&self) {
        loop {
            let mut table = self.table.lock();
            let oldest = table.kept.first_entry().filter(|it| it.get().0.elapsed() > KEPT_FOR);
            let Some((_, live)) = oldest.map(|it| it.remove()) else { return };
            drop(table);
            self.evict(&live);
        }
    }

    /// Frees what a parked run holds. A host needs nothing of it but its row.
    fn evict(&self, live: &Arc<Live>) {
        live.forget_attempt();
        let state = live.state.lock();
        let is_wanted = live.handles.get() > 0 || state.parent.is_some() || !state.is_hosted;
        if !is_wanted && state.attempt.is_none() && live.unpark(&state) {
            drop(state);
            self.leave(live, Status::Abandoned);
        }
    }

    pub fn leave(&self, live: &Arc<Live>, last: Status) {
        live.forget_attempt();
        let State { seen, ticket, .. } = *live.state.lock();
        let (mut table, key) = (self.table.lock(), (live.runtime.clone(), live.id().to_owned()));
        if table.by_id.get(&key).is_some_and(|listed| Arc::ptr_eq(listed, live)) {
            table.by_id.remove(&key);
            if let Some((lease, ..)) = seen {
                table.by_number.remove(&lease.run);
                match table.host.is_some() && !matches!(last, Status::Ended(Ok(_))) {
                    true => table.unsure.insert(lease.run),
                    false => table.unsure.remove(&lease.run),
                };
            }
        }
        table.kept.remove(&ticket);
        drop(table);
        live.status.send_replace(last);
        live.control.stored.notify_waiters();
    }

    /// From now on the runner takes up the store's runs as they become due.
    pub fn host(self: &Arc<Self>, host: Host) -> Result<()> {
        let mut table = self.table.lock();
        self.watch(&mut table)?;
        table.host = Some(Arc::new(host));
        table.look_now();
        Ok(())
    }

    pub fn is_hosting(&self) -> bool {
        self.table.lock().host.as_ref().is_some_and(|host| host.relay.is_none())
    }

    /// Refuses new runs, and gives those in hand.
    pub fn close(&self) -> Vec<Arc<Live>> {
        let mut table = self.table.lock();
        (table.closing, table.host) = (true, None);
        table.by_id.values().cloned().collect()
    }

    fn watch(self: &Arc<Self>, table: &mut Table) -> Result<()> {
        if table.closing {
            return Err(Error::new(ErrorKind::Interrupted, "the runner has shut down"));
        }
        if table.watcher.is_none() {
            table.watcher = Some(Watcher::start(Arc::downgrade(self))?);
        }
        Ok(())
    }
}

impl Table {
    fn look_now(&self) {
        // If the channel is full, the thread is about to look anyway.
        self.watcher.as_ref().inspect(|watcher| _ = watcher.try_send(()));
    }
}

impl Drop for Lives {
    /// An attempt would keep the store open for as long as its alarm is set.
    fn drop(&mut self) {
        self.table.get_mut().kept.values().for_each(|(_, live)| live.forget_attempt());
    }
}
