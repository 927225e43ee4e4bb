//! Appends to the record of a run that this process owns, and ends the run when a write fails.

use super::Control;
use crate::record::{Batch, Entry, Extent};
use crate::store::{Lease, Write, Written, db::Db};
use crate::types::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::{mem, ops::RangeInclusive, sync::Arc};

pub(crate) struct Journal {
    /// `None` in a dry resume, which stores nothing.
    target: Option<(Arc<Db>, u64)>,
    epoch: AtomicU64,
    /// Held while a write is queued, so that entries reach the store in the order of their numbers.
    last: Mutex<u64>,
    closed: AtomicBool,
    acks: Arc<Acks>,
    /// The last note that no effect may overtake.
    choice: AtomicU64,
    /// The store's [tenure](crate::Store::tenure) when the run was last known to be ours.
    tenure: Mutex<Option<u64>>,
}

/// Hears what became of each write.
struct Acks {
    control: Arc<Control>,
    /// The last entry that the store took.
    stored: AtomicU64,
    /// The first that it did not, or `u64::MAX`.
    refused: AtomicU64,
}

impl Journal {
    pub fn new(target: Option<(Arc<Db>, Lease)>, control: Arc<Control>, last: u64) -> Self {
        let acks = Arc::new(Acks { control, stored: last.into(), refused: u64::MAX.into() });
        Self {
            epoch: target.as_ref().map_or(0, |(_, lease)| lease.epoch).into(),
            target: target.map(|(db, lease)| (db, lease.run)),
            acks,
            choice: 0.into(),
            last: Mutex::new(last),
            closed: false.into(),
            tenure: None.into(),
        }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    /// The entries that a claim is to add, numbered after those so far.
    pub fn next_batch(&self) -> Batch {
        Batch::after(*self.last.lock())
    }

    /// Goes on after it was [closed](Self::close), under a claim that has stored up to `last`.
    pub fn reopen(&self, epoch: u64, last: u64) {
        let mut own = self.last.lock();
        *own = last;
        self.epoch.store(epoch, Relaxed);
        self.acks.stored.store(last, Relaxed);
        self.closed.store(false, Relaxed);
    }

    /// Whether a write has failed, and so left a gap in the numbers.
    pub fn has_gap(&self) -> bool {
        self.acks.refused.load(Relaxed) < u64::MAX
    }

    /// The record's extent by now, given that before this attempt.
    pub fn extent(&self, before: &Extent) -> Extent {
        let refused = Some(self.acks.refused.load(Relaxed)).filter(|first| *first < u64::MAX);
        let refused = before.refused.iter().copied().chain(refused).collect();
        Extent { reaches: self.acks.stored.load(Relaxed), refused }
    }

    /// Queues changes that no step waits for. They are durable before any later write is.
    pub fn note(&self, fill: impl FnOnce(&mut Batch)) {
        let mut last = self.last.lock();
        if self.closed.load(Relaxed) {
            return;
        }
        let mut batch = Batch::after(*last);
        fill(&mut batch);
        // A note may rest on one that a failed write has lost. A result stands by itself.
        if self.acks.control.error().is_some_and(|error| error.kind() == ErrorKind::Store) {
            return;
        }
        let numbers = mem::replace(&mut *last, batch.last) + 1..=batch.last;
        if let Some((db, run)) = self.target.as_ref().filter(|_| !batch.changes.is_empty()) {
            let lease = Lease { run: *run, epoch: self.epoch() };
            let (acks, write) = (self.acks.clone(), Write::Change(lease, batch.changes));
            db.submit(write, false, move |written| drop(acks.hear(numbers, written)));
        }
    }

    /// Fails if another owner has taken the run while this process was paused or cut off.
    pub async fn confirm_ownership(&self) -> Result<()> {
        while let Some((db, _)) = &self.target {
            let tenure = db.store.tenure();
            // A store without leases stays at 0, and needs no first check.
            if tenure == Some(0) || (tenure.is_some() && tenure == *self.tenure.lock()) {
                break;
            }
            self.write(|_| {}).await?;
            *self.tenure.lock() = tenure;
        }
        Ok(())
    }

    /// Drops all later notes. A task that has outlived its step may still log, and once the run is
    /// released the store's refusal of that would look like a takeover.
    pub fn close(&self) {
        let _in_turn = self.last.lock();
        self.closed.store(true, Relaxed);
    }

    pub fn note_entry(&self, entry: &Entry) {
        self.note(|batch| _ = batch.append(entry));
    }

    /// Notes something that timing has decided, and that a resume could decide otherwise.
    pub fn note_choice(&self, entry: &Entry) {
        self.note(|batch| self.choice.store(batch.append(entry), Relaxed));
    }

    /// Completes once those are durable, so that the world never sees two outcomes of one race.
    pub async fn store_choices(&self) -> Result<()> {
        if self.choice.load(Relaxed) > self.acks.stored.load(Relaxed) {
            self.write(|_| {}).await?;
        }
        Ok(())
    }

    /// Queues changes now. The future gives the number of the last entry once they are durable.
    pub fn write<F: FnOnce(&mut Batch)>(
        &self,
        fill: F,
    ) -> impl Future<Output = Result<u64>> + use<F> {
        self.queue(fill).1
    }

    /// [`write`](Self::write), which also gives what `fill` gave.
    pub fn queue<T, F: FnOnce(&mut Batch) -> T>(
        &self,
        fill: F,
    ) -> (T, impl Future<Output = Result<u64>> + use<T, F>) {
        let mut last = self.last.lock();
        let mut batch = Batch::after(*last);
        let filled = fill(&mut batch);
        let numbers = mem::replace(&mut *last, batch.last) + 1..=batch.last;
        let stored = self.target.as_ref().map(|(db, run)| {
            let (acks, lease) = (self.acks.clone(), Lease { run: *run, epoch: self.epoch() });
            db.write_then(Write::Change(lease, batch.changes), move |it| acks.hear(numbers, it))
        });
        let durable = async move {
            if let Some(stored) = stored {
                stored.await?;
            }
            Ok(batch.last)
        };
        (filled, durable)
    }
}

impl Acks {
    fn hear(&self, numbers: RangeInclusive<u64>, written: Result<Written>) -> Result<()> {
        match written {
            Ok(Written::Refused) => Err(self.control.fence()),
            Ok(_) => {
                if !numbers.is_empty() {
                    self.stored.store(*numbers.end(), Relaxed);
                }
                self.control.stored.notify_waiters();
                Ok(())
            }
            Err(error) => {
                self.refused.fetch_min(*numbers.start(), Relaxed);
                let error = Error::new(ErrorKind::Store, error);
                self.control.latch(error.clone());
                Err(error)
            }
        }
    }
}
