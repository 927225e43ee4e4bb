//! Steps: the leaves of a run, which alone do work, hold permits and are recorded.

mod ask;
mod cancel;
mod context;
mod execution;
mod meter;
mod once;
mod outcome;
mod phases;
mod stopwatch;
mod window;
mod work;

pub(crate) use cancel::Limits;
pub use context::StepCtx;
pub(crate) use context::{Host, Shared};
#[cfg(feature = "remote")]
pub(crate) use context::{Identity, RunView};
pub(crate) use execution::{Cost, Execution};
pub(crate) use meter::Meter;
pub(crate) use once::{OnceKeys, OnceOptions};
pub(crate) use phases::{ActiveStep, Concluded, run, run_at};
pub(crate) use stopwatch::Stopwatch;
pub(crate) use window::Windows;
pub(crate) use work::{Performed, Spec, Work};

use super::Ctx;
use super::private::{Body, Data};
use super::run::StandIn;
use crate::record::{Answer, Class};
use crate::types::{Error, Result, json, made_up};
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use std::{fmt, time::Duration};

/// A call of a [`#[step]`](macro@crate::step) function. Await it to run or replay it.
#[must_use = "a step does nothing until it is awaited"]
pub struct Step<'c, T, B> {
    ctx: &'c mut Ctx,
    spec: Spec,
    may_charge: bool,
    body: B,
    start: Start<T>,
}

impl<'c, T, B> Step<'c, T, B> {
    pub(crate) fn new(
        ctx: &'c mut Ctx,
        spec: Spec,
        may_charge: bool,
        body: B,
        start: Start<T>,
    ) -> Self {
        Self { ctx, spec, may_charge, body, start }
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

    /// Tries it up to this many more times if it fails, after pauses that begin at a quarter of a
    /// second and double up to a minute. An error that is [`permanent`](Error::permanent) is not
    /// retried, nor is that of a `once` step unless it is `idempotent` or the error is
    /// [`not_performed`](Error::not_performed). Each argument must be a reference or `Clone`.
    pub fn retries(mut self, retries: u32) -> Self {
        self.spec.retries = retries;
        self
    }

    /// Executes it on every attempt and never stores its result, which makes it `read_only`. A
    /// `once` step refuses this.
    pub fn no_cache(mut self) -> Self {
        self.spec.no_cache = true;
        match self.spec.class {
            Class::Writing => self.spec.class = Class::Reading,
            Class::Once => {
                self.refuse("a `once` step cannot be `no_cache`: its result is its proof")
            }
            _ => {}
        }
        self
    }

    fn refuse(&mut self, message: &str) {
        (self.spec.request, self.spec.once) = (Err(Error::invalid(message)), None);
    }
}

impl<'c, T: 'c, B: Body<T> + 'c> IntoFuture for Step<'c, T, B> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Result<T>>;

    fn into_future(mut self) -> Self::IntoFuture {
        let repeats = self.spec.retries > 0 || self.spec.once.is_some();
        if self.spec.retries > 0 && self.body.try_clone().is_none() {
            self.refuse("a step with `retries` must take each argument by reference, or be able to clone it");
        }
        let mut body = Some(self.body);
        let call = move |ctx| {
            let copy = body.as_ref().filter(|_| repeats).and_then(Body::try_clone);
            Some(Box::pin(copy.or_else(|| body.take())?.run(ctx)) as BoxFuture<'c, _>)
        };
        (self.start)(self.ctx, self.spec, self.may_charge, Box::new(call))
    }
}

/// Gives `None` if the body's arguments were used up by an earlier try.
type Call<'c, T> = Box<dyn FnMut(StepCtx) -> Option<BoxFuture<'c, Result<T>>> + Send + 'c>;

/// [`start`] as a value. It is compiled once for each result type rather than each step, and a type
/// that cannot be stored is an error where the step is defined rather than at each call.
pub(crate) type Start<T> =
    for<'c> fn(&'c mut Ctx, Spec, bool, Call<'c, T>) -> BoxFuture<'c, Result<T>>;

pub(crate) fn start<'c, T: Data>(
    ctx: &'c mut Ctx,
    spec: Spec,
    may_charge: bool,
    call: Call<'c, T>,
) -> BoxFuture<'c, Result<T>> {
    Box::pin(async move {
        let mut function = Function { call, may_charge, value: None };
        run(ctx, 'c', spec, &mut function).await?;
        Ok(function.value.expect("a step that succeeds has a value"))
    })
}

struct Function<'c, T> {
    call: Call<'c, T>,
    may_charge: bool,
    value: Option<T>,
}

impl<T: Data> Work for Function<'_, T> {
    fn accept(&mut self, json: &str) -> Result<(), String> {
        read(json, &mut self.value)
    }

    fn perform<'a>(
        &'a mut self,
        step: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>> {
        Box::pin(async move {
            let permit = step.run.services.steps.acquire(step.run.number, step.ctx.path.rank).await;
            let Some(execution) = Execution::begin(step, Cost::Step(self.may_charge)).await? else {
                return Ok(None);
            };
            let outcome = match (self.call)(execution.ctx.clone()) {
                Some(body) => execution.run(&step.step, body).await,
                // A person has said "redo" while the run is live. The next attempt has new arguments.
                None => Err(Error::new(crate::types::ErrorKind::Interrupted, REDO_NEEDS_A_RESUME)
                    .not_performed()),
            };
            // The next step may work while this one's result waits for its commit.
            drop(permit);
            let outcome = outcome.and_then(|value| encode(value, &mut self.value));
            Ok(Some(execution.end(step, outcome).into()))
        })
    }

    fn stand_in(&self) -> Option<StandIn<'_>> {
        Some(StandIn::Step(|text| serde_json::to_string(&made_up::make_up::<T>(text)?).ok()))
    }
}

const REDO_NEEDS_A_RESUME: &str =
    "the step cannot clone its arguments for another try; resume the run";

pub(crate) fn read<T: DeserializeOwned>(json: &str, value: &mut Option<T>) -> Result<(), String> {
    *value = Some(serde_json::from_str(json).map_err(|error| error.to_string())?);
    Ok(())
}

/// Gives a result as it is stored, and keeps it as a replay would read it back.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(
    result: T,
    value: &mut Option<T>,
) -> Result<Answer> {
    let json = json::write(&result);
    drop(result);
    let read_back = |json: String| match read(&json, value) {
        Ok(()) => Ok(Answer::new(json)),
        Err(cause) => Err(Error::invalid(format_args!("its JSON does not read back: {cause}"))),
    };
    json.and_then(read_back).map_err(|error| error.context("the step's result cannot be stored"))
}
