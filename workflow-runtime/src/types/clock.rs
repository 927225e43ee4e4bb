//! Time and chance, as the runtime itself reads them.

use parking_lot::Mutex;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};
use std::{collections::BTreeMap, sync::Arc};
use tokio::sync::oneshot;

/// By how many microseconds a timer must be late before the wall clock overrules it.
const LATE: u64 = 500_000;

/// The wall clock in microseconds since 1970, which is how records keep time.
#[derive(Clone)]
pub(crate) struct Clock(Arc<Inner>);

struct Inner {
    read: Box<dyn Fn() -> SystemTime + Send + Sync>,
    /// The time that a test's paused Tokio clock has skipped. Without it no deadline would come.
    skipped: AtomicU64,
    /// Those that sleep, by deadline and number. Dropping a sender wakes its sleeper.
    sleepers: Mutex<BTreeMap<(u64, u64), oneshot::Sender<()>>>,
    count: AtomicU64,
}

struct Sleeper<'a>(&'a Inner, (u64, u64));

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0.sleepers.lock().remove(&self.1);
    }
}

impl Default for Clock {
    fn default() -> Self {
        Self::new(SystemTime::now)
    }
}

impl Clock {
    pub fn new(read: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        let (skipped, sleepers, count) = Default::default();
        Self(Arc::new(Inner { read: Box::new(read), skipped, sleepers, count }))
    }

    pub fn now(&self) -> u64 {
        micros((self.0.read)()) + self.0.skipped.load(Relaxed)
    }

    pub async fn sleep_until(&self, deadline: u64) {
        while let left @ 1.. = deadline.saturating_sub(self.now()) {
            let (began, left) = (Instant::now(), Duration::from_micros(left));
            let sleeper = Sleeper(&self.0, (deadline, self.0.count.fetch_add(1, Relaxed)));
            let (sender, overdue) = oneshot::channel();
            self.0.sleepers.lock().insert(sleeper.1, sender);
            if tokio::time::timeout(left, overdue).await.is_err() && began.elapsed() < left {
                self.0.skipped.fetch_add(deadline.saturating_sub(self.now()), Relaxed);
            }
        }
    }

    /// Wakes the sleepers whose timers are late. Timers stand still while the machine sleeps.
    pub fn wake_overdue(&self) {
        let (late, mut sleepers) = (self.now().saturating_sub(LATE), self.0.sleepers.lock());
        while let Some(first) = sleepers.first_entry().filter(|it| it.key().0 < late) {
            first.remove();
        }
    }
}

pub(crate) fn micros(time: SystemTime) -> u64 {
    later(0, time.duration_since(UNIX_EPOCH).unwrap_or_default())
}

pub(crate) fn time(micros: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros)
}

pub(crate) fn later(micros: u64, by: Duration) -> u64 {
    // The end of the year 9999. Dates after it cannot be printed.
    const LAST: u64 = 253_402_300_799_000_000;
    micros.saturating_add(by.as_micros().try_into().unwrap_or(u64::MAX)).min(LAST)
}

/// Bits seeded by the operating system, which a program that seeds its own generator cannot fix.
pub(crate) fn entropy() -> u64 {
    RandomState::new().hash_one(())
}
