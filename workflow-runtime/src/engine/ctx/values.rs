//! Time, chance and partial results, recorded like steps.

use super::Ctx;
use crate::engine::step::{self, ActiveStep, Performed, Spec, Work};
use crate::record::Class;
use crate::types::{Hash, Result, clock, json};
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::time::{Duration, SystemTime};

impl Ctx {
    /// The time when the run first came here.
    pub async fn now(&mut self) -> Result<SystemTime> {
        let spec = Spec::new(Class::Value, "now", Hash::of("now"));
        self.record(spec, |step| step.run.services.clock.now()).await.map(clock::time)
    }

    /// A random number that is the same on every resume. It is not fit for secrets.
    pub async fn random(&mut self) -> Result<u64> {
        self.record(Spec::new(Class::Value, "random", Hash::of("random")), |_| clock::entropy())
            .await
    }

    /// Waits until `duration` after the run first came here; a resume waits only for the rest.
    /// Meanwhile the branch gives up its place in its fan-out. A run that only sleeps is
    /// [`Waiting`](crate::RunState::Waiting), and needs no process until it wakes.
    pub async fn sleep(&mut self, duration: Duration) -> Result<()> {
        let spec = Spec::new(Class::Value, "sleep", Hash::of(&("sleep", duration)));
        // Another duration does not put a run back to sleep that has acted since it woke.
        let spec = Spec { arguments: Some(Hash::of_bytes(b"sleep")), ..spec };
        let deadline =
            self.record(spec, |step| clock::later(step.run.services.clock.now(), duration)).await?;
        let _waits = (self.run.timers.set(deadline), self.count_wait(Class::Value));
        self.sleep_until(deadline).await;
        self.arrive(deadline).await;
        Ok(())
    }

    /// Whether to take the new way at a place where an edit has changed the code. It is true unless
    /// the run had already passed this place, and is the same on every resume. In a loop, each pass
    /// has its own answer.
    ///
    /// ```
    /// # use workflow_runtime::prelude::*;
    /// # #[step] async fn screen(_: &StepCtx, order: u64) -> Result<()> { Ok(()) }
    /// # #[step] async fn charge(_: &StepCtx, order: u64) -> Result<()> { Ok(()) }
    /// #[workflow]
    /// async fn buy(ctx: &mut Ctx, order: u64) -> Result<()> {
    ///     if ctx.patched("screen orders").await? {
    ///         screen(ctx, order).await?; // Not for orders that were charged before this edit.
    ///     }
    ///     charge(ctx, order).await
    /// }
    /// ```
    pub async fn patched(&mut self, name: &str) -> Result<bool> {
        let spec =
            Spec::new(Class::Value, &format!("patched {name}"), Hash::of(&("patched", name)));
        let is_new = self.record(spec, |step| {
            let (position, key) = (&step.ctx.path.position, &step.step.place.key);
            !step.run.with_replay(|replay| replay.has_passed(position, key))
        });
        let is_new = is_new.await?;
        if is_new {
            self.path.position.patched = self.path.position.links.follows;
        }
        Ok(is_new)
    }

    /// Publishes a partial result as an [`Event::Emitted`](crate::Event::Emitted), once however
    /// often the run is resumed.
    pub fn emit<'c, T: Serialize + ?Sized>(
        &'c mut self,
        value: &T,
    ) -> impl Future<Output = Result<()>> + Send + use<'c, T> {
        let value = json::value(value).map_err(|it| it.context("the value cannot be emitted"));
        let request = value.clone().and_then(|value| Hash::of(&("emit", value)));
        let spec = Spec::new(Class::Emit, "emit", request);
        async { self.record::<Value>(spec, |_| value.unwrap_or_default()).await.map(drop) }
    }

    /// The recorded value, or else a `fresh` one once it is stored.
    async fn record<T: Serialize + DeserializeOwned + Send>(
        &mut self,
        spec: Spec,
        fresh: impl FnOnce(&ActiveStep<'_>) -> T + Send,
    ) -> Result<T> {
        let mut work = Recorded { fresh: Some(fresh), value: None };
        step::run(self, 'c', spec, &mut work).await?;
        Ok(work.value.expect("a step that succeeds has a value"))
    }
}

struct Recorded<T, F> {
    fresh: Option<F>,
    value: Option<T>,
}

impl<T, F> Work for Recorded<T, F>
where
    T: Serialize + DeserializeOwned + Send,
    F: FnOnce(&ActiveStep<'_>) -> T + Send,
{
    fn accept(&mut self, json: &str) -> Result<(), String> {
        step::read(json, &mut self.value)
    }

    fn perform<'a>(
        &'a mut self,
        step: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>> {
        let fresh = self.fresh.take().expect("a value is made once")(step);
        let outcome = step.outcome(step::encode(fresh, &mut self.value));
        Box::pin(async { Ok(Some(outcome.into())) })
    }
}
