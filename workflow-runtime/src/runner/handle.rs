//! A handle to a run in the background.

use super::live::{Held, Status};
use super::{Runner, read_output};
use crate::types::{Error, Event, RunError, RunInfo};
use futures_util::{future::BoxFuture, stream::BoxStream};
use serde::de::DeserializeOwned;
use std::{fmt, marker::PhantomData};

/// A run in the background. Awaiting it gives the result, through any waits for people. Dropping
/// it leaves the run going.
pub struct RunHandle<T> {
    runner: Runner,
    live: Held,
    output: PhantomData<fn() -> T>,
}

impl<T> RunHandle<T> {
    pub(super) fn new(runner: &Runner, live: Held) -> Self {
        Self { runner: runner.scope(live.runtime.clone()), live, output: PhantomData }
    }

    /// The run's id.
    pub fn id(&self) -> &str {
        self.live.id()
    }

    /// Its runner, scoped to its agent runtime.
    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    /// See [`Runner::status`].
    pub async fn status(&self) -> Result<RunInfo, RunError> {
        self.runner.status(self.id()).await
    }

    /// Waits until the run has ended or has only people or messages to wait for, and gives its
    /// status. It waits through sleeps.
    pub async fn settled(&self) -> Result<RunInfo, RunError> {
        self.live.settled().await;
        self.status().await
    }

    /// See [`Runner::stop`].
    pub async fn stop(&self) -> Result<RunInfo, RunError> {
        self.runner.stop(self.id()).await
    }

    /// See [`Runner::drain`].
    pub async fn drain(&self) -> Result<RunInfo, RunError> {
        self.runner.drain(self.id()).await
    }

    /// See [`Runner::events`].
    pub fn events(&self, after: u64) -> BoxStream<'static, Result<(u64, Event), RunError>> {
        self.runner.events(self.id(), after)
    }
}

impl<T: DeserializeOwned + 'static> IntoFuture for RunHandle<T> {
    type Output = Result<T, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            // The handle's runner must outlive the wait, or nothing could wake the run.
            let Self { runner: _runner, live, .. } = self;
            match live.until(|status| matches!(status, Status::Ended(_) | Status::Abandoned)).await
            {
                Status::Ended(result) => result.and_then(|json| read_output(&json)),
                _ => Err(live.waiting()),
            }
            .map_err(Error::into_std)
        })
    }
}

impl<T> Clone for RunHandle<T> {
    fn clone(&self) -> Self {
        Self::new(&self.runner, self.live.clone())
    }
}

impl<T> fmt::Debug for RunHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("RunHandle").field(&self.id()).finish()
    }
}
