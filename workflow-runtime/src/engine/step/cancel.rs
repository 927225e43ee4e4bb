//! Runs a step's body until it ends, panics, times out or is cancelled.

use super::{StepCtx, Stopwatch};
use crate::engine::Control;
use crate::types::{Error, ErrorKind, Result};
use futures_util::FutureExt;
use futures_util::future::{Either, select};
use std::{future::pending, panic::AssertUnwindSafe, pin::pin, time::Duration};
use tokio_util::sync::CancellationToken;

/// How long a step that watches for cancellation gets to clean up.
const GRACE: Duration = Duration::from_secs(10);

/// What can cut a body off.
pub(crate) struct Limits<'a> {
    pub control: &'a Control,
    pub stopwatch: &'a Stopwatch,
    /// Cancelled when nothing waits for the step any more.
    pub unwanted: Option<&'a CancellationToken>,
    /// Whether a result that comes after cancellation still counts.
    pub has_effects: bool,
}

impl Limits<'_> {
    /// Also gives whether the body was cut off, so that its bill may not be complete.
    pub async fn run<T>(
        &self,
        ctx: &StepCtx,
        body: impl Future<Output = Result<T>>,
    ) -> (Result<T>, bool) {
        // A stop that came while the intent was being stored must not leave the step in doubt.
        if self.control.is_cancelled() {
            return (Err(self.control.cancelled().await.not_performed()), false);
        }
        let body = AssertUnwindSafe(body).catch_unwind();
        let body = pin!(body.map(|it| it.unwrap_or_else(|panic| Err(Error::panicked(panic)))));
        let (error, body) = match select(body, pin!(self.reached())).await {
            Either::Left((outcome, _)) => return (outcome, false),
            Either::Right(cut_off) => cut_off,
        };
        if !ctx.cancel() {
            return (Err(error), true);
        }
        let outcome = match tokio::time::timeout(GRACE, body).await {
            // Anything else that it returns now may be half done, and is safe to do again.
            Ok(Ok(value)) if self.has_effects => Ok(value),
            Ok(Err(own)) if own.is_not_performed() => Err(error.not_performed()),
            _ => Err(error),
        };
        (outcome, true)
    }

    async fn reached(&self) -> Error {
        let timeout = self.stopwatch.run_out();
        let unwanted = async {
            let Some(unwanted) = self.unwanted.filter(|_| !self.has_effects) else {
                return pending().await;
            };
            Box::pin(unwanted.cancelled()).await;
            Error::new(ErrorKind::Skipped, "cancelled, because nothing waits for it any more")
        };
        let own = async { select(pin!(timeout), pin!(unwanted)).await.factor_first().0 };
        select(pin!(self.control.cancelled()), pin!(own)).await.factor_first().0
    }
}
