//! Polls a workflow until it returns, can only wait, or is latched and quiet.

use super::Run;
use crate::engine::fanout::BranchSlot;
use crate::engine::{Ctx, gate, shared_budget::Charged, workflow::Main};
use crate::types::{Error, ErrorKind, Result};
use futures_util::{FutureExt, future::BoxFuture};
use std::task::{Context, Poll, Waker};
use std::{future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc};

/// Polls that a latched workflow gets to unwind, so that one which ignores errors in a loop ends.
const LAST_POLLS: u32 = 256;

/// A run stays `running` through a sleep of no more microseconds than this, as waiting takes two
/// commits. On a cluster it also takes a replay, and a second to find a worker.
const SHORT_SLEEP: u64 = 250_000;
const SHORT_SLEEP_ON_WORKERS: u64 = 2_000_000;
/// While a step waits for a person, the attempt cannot be kept, so each wake would be a replay.
const SHORT_SLEEP_BESIDE_A_STEP: u64 = 60_000_000;

pub(crate) enum Ending {
    /// With the result as JSON.
    Returned(Result<String>),
    Waiting,
    Latched(Error),
}

/// A workflow that is under way.
pub(crate) struct Flow {
    run: Arc<Run>,
    slot: Arc<BranchSlot>,
    workflow: BoxFuture<'static, Result<String>>,
}

impl Flow {
    pub fn new(run: &Arc<Run>, main: Main) -> Self {
        let slot = Arc::new(BranchSlot::default());
        let own = (run.clone(), slot.clone());
        let workflow = async move {
            let result = main(&mut Ctx::root(own.0, own.1.clone())).await;
            own.1.take_left().map_or(Ok(()), |(_, intact)| intact).and(result)
        };
        let workflow = AssertUnwindSafe(workflow).catch_unwind();
        let workflow = workflow.map(|it| it.unwrap_or_else(|panic| Err(Error::panicked(panic))));
        Self { run: run.clone(), slot, workflow: Box::pin(workflow) }
    }

    /// After [`Ending::Waiting`] it can be called again.
    pub async fn drive(&mut self) -> Ending {
        let Self { run, slot, workflow } = self;
        let mut listen = pin!(gate::listen(run).map(|fault| run.refuse(fault)).fuse());
        let report =
            |shared| Box::pin(Charged::report(shared, run).map(|it| run.refuse(it)).fuse());
        let mut report = run.ledger.shared.as_ref().map(report);
        let (control, mut last_polls) = (&run.control, 0);
        let waker = Waker::from(control.clone());

        poll_fn(|driver| {
            control.begin_poll(driver.waker());
            let _ = listen.as_mut().poll(driver);
            let _ = report.as_mut().map(|report| report.as_mut().poll(driver));
            if let Poll::Ready(result) = workflow.as_mut().poll(&mut Context::from_waker(&waker)) {
                // A stop that came too late to hold back any step has lost the race.
                let too_late = |error: &Error| {
                    matches!(error.kind(), ErrorKind::Stopped | ErrorKind::Interrupted)
                        && !run.was_refused()
                };
                let latched = control.error().filter(|error| !too_late(error));
                return Poll::Ready(latched.map_or(Ending::Returned(result), Ending::Latched));
            }
            let mut is_idle = slot.is_away() && run.working.get() == 0 && !control.was_woken();
            if is_idle && !control.is_latched() && run.siblings.release() {
                // Those that waited may have been dropped since, and then wake nobody.
                driver.waker().wake_by_ref();
                is_idle = false;
            }
            if run.working.get() > 0 {
                return Poll::Pending;
            }
            if let Some(error) = control.error() {
                last_polls += 1;
                let quiet = !control.was_woken() || last_polls > LAST_POLLS;
                return if quiet { Poll::Ready(Ending::Latched(error)) } else { Poll::Pending };
            }
            let has_news = run.dry.is_none() && control.decisions() > run.gates.heard();
            if is_idle && !has_news && !goes_on_soon(run) {
                Poll::Ready(Ending::Waiting)
            } else {
                Poll::Pending
            }
        })
        .await
    }
}

fn goes_on_soon(run: &Run) -> bool {
    let short = match (run.waits_in_steps.get(), &run.services.remote) {
        (1.., _) => SHORT_SLEEP_BESIDE_A_STEP,
        (0, Some(_)) => SHORT_SLEEP_ON_WORKERS,
        (0, None) => SHORT_SLEEP,
    };
    run.backing_off.get() > 0
        || run.timers.first().is_some_and(|first| first <= run.services.clock.now() + short)
}
