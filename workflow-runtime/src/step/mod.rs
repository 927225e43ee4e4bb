//! Steps: the leaves of a run, which alone do work, hold permits and are recorded.

mod context;
mod flight;
mod leaf;
mod once;
mod recall;

pub use context::StepCtx;
pub(crate) use flight::Flight;
pub(crate) use leaf::{Leaf, Spec, encode};
pub(crate) use once::OnceKeys;

use crate::private::{Body, Data};
use crate::{Ctx, Result};
use futures_util::future::BoxFuture;
use std::{fmt, time::Duration};

/// A call of a [`#[step]`](macro@crate::step) function. Await it to run or replay it.
#[must_use = "a step does nothing until it is awaited"]
pub struct Step<'c, T, B> {
    ctx: &'c mut Ctx,
    spec: Spec,
    body: B,
    start: Start<T>,
}

impl<'c, T, B> Step<'c, T, B> {
    pub(crate) fn new(ctx: &'c mut Ctx, spec: Spec, body: B, start: Start<T>) -> Self {
        Self { ctx, spec, body, start }
    }

    /// Fails the step if it executes for longer than this. Waiting for a permit does not count.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.spec.timeout = Some(limit);
        self
    }

    /// Names it in progress and reports. A label is not part of the request.
    pub fn label(mut self, label: impl fmt::Display) -> Self {
        self.spec.label = Some(label.to_string().into());
        self
    }

    /// Puts it in another phase than its context's.
    pub fn phase(mut self, title: impl fmt::Display) -> Self {
        self.spec.phase = Some(title.to_string().into());
        self
    }

    /// Executes it on every attempt and never stores its result. A `once` step refuses this.
    pub fn no_cache(mut self) -> Self {
        self.spec.no_cache = true;
        self
    }
}

impl<'c, T: 'c, B: Body<T> + 'c> IntoFuture for Step<'c, T, B> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        let body = self.body;
        (self.start)(self.ctx, self.spec, Box::new(|ctx| Box::pin(body.run(ctx))))
    }
}

type Work<'c, T> = Box<dyn FnOnce(StepCtx) -> BoxFuture<'c, Result<T>> + Send + 'c>;

/// [`start`] as a value. It is compiled once for each result type rather than each step, and a type
/// that cannot be stored is an error where the step is defined rather than at each call.
pub(crate) type Start<T> = for<'c> fn(&'c mut Ctx, Spec, Work<'c, T>) -> BoxFuture<'c, Result<T>>;

pub(crate) fn start<'c, T: Data>(
    ctx: &'c mut Ctx,
    spec: Spec,
    work: Work<'c, T>,
) -> BoxFuture<'c, Result<T>> {
    Box::pin(async move {
        let mut leaf = Leaf::open(ctx, 'c', spec).await?;
        leaf.imagine_step::<T>();
        if let Some(value) = leaf.recall().await? {
            return Ok(value);
        }
        let permit = leaf.permit(&leaf.run.shared.steps).await;
        let flight = leaf.take_off(None).await?;
        let outcome = flight.guard(leaf.watch(&flight, work(flight.ctx.clone()))).await;
        // The next step may work while this one's result waits for its commit.
        drop(permit);
        leaf.land(flight, outcome.and_then(encode)).await
    })
}
