//! A used-up quota or shared budget that a run waits for. It holds up only the steps that need it, so
//! that the other branches' timers and effects are not late.

use super::{Counter, Run};
use crate::types::{Error, clock};
use parking_lot::Mutex;

#[derive(Default)]
pub(crate) struct Shortage {
    /// The steps that are held up. The next attempt tries them again.
    pub steps: Counter,
    /// The provider's refusal, and when to try again.
    quota: Mutex<Option<(Error, u64)>>,
}

impl Run {
    /// Whether this error holds its step up, rather than end the run.
    pub fn waits_for(&self, error: &Error) -> bool {
        if let Some(wait) = error.quota_wait().filter(|_| self.details.waits_for_quota) {
            if self.lacks_quota().is_none() {
                let until = clock::later(self.services.clock.now(), wait);
                *self.shortage.quota.lock() = Some((error.clone(), until));
            }
            return true;
        }
        self.ledger.shared.as_ref().and_then(|it| it.used_up()).is_some_and(|it| it.is(error))
    }

    /// Set while no call is to be sent.
    pub fn lacks_quota(&self) -> Option<Error> {
        let (error, until) = self.last_quota()?;
        (until > self.services.clock.now()).then_some(error)
    }

    pub fn last_quota(&self) -> Option<(Error, u64)> {
        self.details.waits_for_quota.then(|| self.shortage.quota.lock().clone())?
    }
}
