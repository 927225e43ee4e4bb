//! How the outside reaches a run: the latch that ends it, and news of decisions.

use crate::store::Halt;
use crate::types::{Error, ErrorKind};
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::{Wake, Waker};
use tokio::sync::Notify;

/// It is also the waker of the workflow, so the driver can tell being idle from having yielded.
#[derive(Default)]
pub(crate) struct Control {
    error: Mutex<Option<Error>>,
    latched: AtomicBool,
    halt: Mutex<Option<Halt>>,
    cancelled: AtomicBool,
    cancel: Notify,
    decisions: AtomicU64,
    driver: AtomicWaker,
    woken: AtomicBool,
    /// Signals each commit to readers of events.
    pub stored: Notify,
}

impl Control {
    /// Lets no further step start. The first cause stands, unless a graver one follows.
    pub fn latch(&self, error: Error) {
        let gravity = |error: &Error| match error.kind() {
            ErrorKind::Interrupted => 0,
            ErrorKind::Store => 2,
            _ => 1,
        };
        let mut latched = self.error.lock();
        if latched.as_ref().is_none_or(|latched| gravity(latched) < gravity(&error)) {
            *latched = Some(error);
        }
        drop(latched);
        self.latched.store(true, SeqCst);
        self.driver.wake();
    }

    pub fn halt(&self, halt: Halt) {
        let mut asked = self.halt.lock();
        *asked = Some(halt).max(*asked);
        self.apply(halt);
    }

    fn apply(&self, halt: Halt) {
        match halt {
            Halt::Drain => {
                self.latch(Error::new(ErrorKind::Interrupted, "the run was interrupted"))
            }
            Halt::Stop => {
                self.latch(Error::new(ErrorKind::Stopped, "the run was stopped"));
                self.cancel_steps();
            }
        }
    }

    /// Ends the attempt at once, because the run has another owner.
    pub fn fence(&self) -> Error {
        let error = Error::new(ErrorKind::Store, "another owner has taken over the run");
        self.latch(error.clone());
        self.cancel_steps();
        error
    }

    /// Call only once latched.
    pub fn cancel_steps(&self) {
        self.cancelled.store(true, SeqCst);
        self.cancel.notify_waiters();
    }

    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(SeqCst)
    }

    pub async fn cancelled(&self) -> Error {
        let cancel = self.cancel.notified();
        if !self.is_cancelled() {
            cancel.await;
        }
        self.error().expect("steps are cancelled only after the latch is set")
    }

    pub fn is_latched(&self) -> bool {
        self.latched.load(SeqCst)
    }

    pub fn error(&self) -> Option<Error> {
        self.is_latched().then(|| self.error.lock().clone())?
    }

    pub fn decisions(&self) -> u64 {
        self.decisions.load(SeqCst)
    }

    pub fn forget_decisions(&self) {
        self.decisions.store(0, SeqCst);
    }

    pub fn raise_decisions(&self, count: u64) {
        if self.decisions.fetch_max(count, SeqCst) < count {
            self.driver.wake();
        }
    }

    pub fn begin_poll(&self, driver: &Waker) {
        self.driver.register(driver);
        self.woken.store(false, SeqCst);
    }

    /// Whether anything in the workflow has asked to be polled since the poll began.
    pub fn was_woken(&self) -> bool {
        self.woken.load(SeqCst)
    }
}

impl Wake for Control {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, SeqCst);
        self.driver.wake();
    }
}
