//! Polls a workflow until it returns, has only people to wait for, or is latched and quiet.

use super::Run;
use crate::fanout::Seat;
use crate::workflow::Main;
use crate::{Ctx, Error, ErrorKind, Result};
use futures_util::FutureExt;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::{future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc};

/// Polls that a latched workflow gets to unwind, so that one which ignores errors in a loop ends.
const LAST_POLLS: u32 = 256;

pub(crate) enum Ending {
    /// With the result as JSON.
    Returned(Result<String>),
    Waiting,
    Latched(Error),
}

impl Run {
    pub async fn drive(self: &Arc<Self>, main: Main) -> Ending {
        let seat = Arc::new(Seat::default());
        let workflow = async {
            let result = main(&mut Ctx::root(self.clone(), seat.clone())).await;
            seat.take_left().map_or(Ok(()), |(_, intact)| intact).and(result)
        };
        let mut workflow = pin!(AssertUnwindSafe(workflow).catch_unwind());
        let mut listen = pin!(self.listen().map(|fault| self.refuse(fault)).fuse());
        let (control, mut last_polls) = (&self.control, 0);
        let waker = Waker::from(control.clone());

        poll_fn(|driver| {
            control.begin_poll(driver.waker());
            let _ = listen.as_mut().poll(driver);
            if let Poll::Ready(result) = workflow.as_mut().poll(&mut Context::from_waker(&waker)) {
                let result = result.unwrap_or_else(|panic| Err(Error::panicked(panic)));
                // A stop that came too late to hold back any step has lost the race.
                let too_late = |error: &Error| {
                    matches!(error.kind(), ErrorKind::Stopped | ErrorKind::Interrupted)
                        && !self.was_refused()
                };
                let latched = control.error().filter(|error| !too_late(error));
                return Poll::Ready(latched.map_or(Ending::Returned(result), Ending::Latched));
            }
            let away = seat.is_away() && self.working.get() == 0 && !control.was_woken();
            self.tally.asleep.store(away && self.sleeping.get() > 0, Relaxed);
            if self.working.get() > 0 {
                return Poll::Pending;
            }
            if let Some(error) = control.error() {
                last_polls += 1;
                let quiet = !control.was_woken() || last_polls > LAST_POLLS;
                return if quiet { Poll::Ready(Ending::Latched(error)) } else { Poll::Pending };
            }
            let idle = away && self.sleeping.get() == 0;
            let has_news = self.preview.is_none() && control.decisions() > self.gates.heard();
            if idle && !has_news { Poll::Ready(Ending::Waiting) } else { Poll::Pending }
        })
        .await
    }
}
