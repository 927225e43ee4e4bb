//! The owner's pen: numbers entries, and latches the run when a write fails.

use super::Entry;
use crate::run::Control;
use crate::store::{Change, Lease, Write, Written, db::Db};
use crate::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(crate) struct Journal {
    /// `None` in a dry resume, which stores nothing.
    target: Option<(Arc<Db>, Lease)>,
    control: Arc<Control>,
    /// Held while a write is queued, so that entries reach the store in the order of their numbers.
    last: Mutex<u64>,
    closed: AtomicBool,
    /// The store's [tenure](crate::Store::tenure) when the run was last known to be ours.
    tenure: Mutex<Option<u64>>,
}

/// Changes that are stored together or not at all.
pub(crate) struct Batch {
    pub changes: Vec<Change>,
    pub last: u64,
}

impl Batch {
    pub fn after(last: u64) -> Self {
        Self { changes: Vec::with_capacity(1), last }
    }

    /// Gives the entry's number.
    pub fn append(&mut self, entry: &Entry) -> u64 {
        self.last += 1;
        self.changes.push(Change::Append(self.last, entry.encode()));
        self.last
    }
}

impl Journal {
    pub fn new(target: Option<(Arc<Db>, Lease)>, control: Arc<Control>, last: u64) -> Self {
        let (closed, tenure) = Default::default();
        Self { target, control, last: Mutex::new(last), closed, tenure }
    }

    /// Queues changes that no step waits for. They are durable before any later write is.
    pub fn note(&self, fill: impl FnOnce(&mut Batch)) {
        let mut last = self.last.lock();
        if self.closed.load(Relaxed) {
            return;
        }
        let mut batch = Batch::after(*last);
        fill(&mut batch);
        *last = batch.last;
        // A note may rest on one that a failed write has lost. A result stands by itself.
        let broken = self.control.error().is_some_and(|error| error.kind() == ErrorKind::Store);
        let wanted = !(broken || batch.changes.is_empty());
        if let Some((db, lease)) = self.target.as_ref().filter(|_| wanted) {
            let control = self.control.clone();
            let write = Write::Change(*lease, batch.changes);
            db.submit(write, false, move |written| drop(check(&control, written)));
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

    /// Queues changes now. The future gives the number of the last entry once they are durable.
    pub fn write<F: FnOnce(&mut Batch)>(
        &self,
        fill: F,
    ) -> impl Future<Output = Result<u64>> + use<F> {
        let mut last = self.last.lock();
        let mut batch = Batch::after(*last);
        fill(&mut batch);
        *last = batch.last;
        let stored = self.target.as_ref().map(|(db, lease)| {
            let control = self.control.clone();
            db.write_then(Write::Change(*lease, batch.changes), move |it| check(&control, it))
        });
        async move {
            if let Some(stored) = stored {
                stored.await?;
            }
            Ok(batch.last)
        }
    }
}

fn check(control: &Control, written: Result<Written>) -> Result<()> {
    match written {
        Ok(Written::Refused) => Err(control.fence()),
        Ok(_) => {
            control.stored.notify_waiters();
            Ok(())
        }
        Err(error) => {
            let error = Error::new(ErrorKind::Store, error);
            control.latch(error.clone());
            Err(error)
        }
    }
}
