//! Time, chance and partial results, recorded like steps.

use super::Ctx;
use crate::clock;
use crate::record::{Class, Hash};
use crate::step::{Leaf, Spec, encode};
use crate::{Result, json};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::time::{Duration, SystemTime};

impl Ctx {
    /// The time when the run first came here.
    pub async fn now(&mut self) -> Result<SystemTime> {
        let now = self.run.shared.clock.now();
        self.keep(Spec::new(Class::Value, "now", Hash::of("now")), now).await.map(clock::time)
    }

    /// A random number that is the same on every resume. It is not fit for secrets.
    pub async fn random(&mut self) -> Result<u64> {
        self.keep(Spec::new(Class::Value, "random", Hash::of("random")), clock::entropy()).await
    }

    /// Waits until `duration` after the run first came here; a resume waits only for the rest.
    /// Meanwhile the branch gives up its place in its fan-out.
    pub async fn sleep(&mut self, duration: Duration) -> Result<()> {
        let clock = self.run.shared.clock.clone();
        let spec = Spec::new(Class::Value, "sleep", Hash::of(&("sleep", duration)));
        let deadline = self.keep(spec, clock::later(clock.now(), duration)).await?;
        if deadline > clock.now() && self.run.preview.is_none() {
            let _sleeping = self.run.sleeping.count();
            self.seat.while_away(clock.sleep_until(deadline)).await;
        }
        Ok(())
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
        async { self.keep::<Value>(spec, value.unwrap_or_default()).await.map(drop) }
    }

    /// The recorded value, or else `fresh` once it is stored.
    async fn keep<T: Serialize + DeserializeOwned + Send>(
        &mut self,
        spec: Spec,
        fresh: T,
    ) -> Result<T> {
        let mut leaf = Leaf::open(self, 'c', spec).await?;
        if let Some(value) = leaf.recall().await? {
            return Ok(value);
        }
        leaf.finish(encode(fresh)).await
    }
}
