//! The times at which a run's sleeps end.

use parking_lot::Mutex;
use std::collections::BTreeMap;

/// How many branches sleep until each time.
#[derive(Default)]
pub(crate) struct Timers(Mutex<BTreeMap<u64, usize>>);

/// Counts until it is dropped.
pub(crate) struct Timer<'a>(&'a Timers, u64);

impl Timers {
    pub fn set(&self, deadline: u64) -> Timer<'_> {
        *self.0.lock().entry(deadline).or_default() += 1;
        Timer(self, deadline)
    }

    pub fn first(&self) -> Option<u64> {
        self.0.lock().keys().next().copied()
    }
}

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        let mut timers = self.0.0.lock();
        match timers.get_mut(&self.1) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = timers.remove(&self.1),
        }
    }
}
