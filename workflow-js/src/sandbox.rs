//! A QuickJS context with nothing of the host in it, and limits on what it can use up.

use crate::{guard::Guard, source::Source};
use rquickjs::context::{EvalOptions, intrinsic};
use rquickjs::{Coerced, Context, Ctx, FromJs, Value};
use std::{sync::Arc, time::Duration};
use workflow_runtime::{Error, Result};

/// All but what can tell one attempt from another: `performance` and weak references.
type Intrinsics = (
    intrinsic::Date,
    intrinsic::Eval,
    intrinsic::RegExpCompiler,
    intrinsic::RegExp,
    intrinsic::Json,
    intrinsic::Proxy,
    intrinsic::MapSet,
    intrinsic::TypedArrays,
    intrinsic::Promise,
);

/// What a script's own code may use. Time spent waiting for agents does not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Bytes of memory; 512 MiB by default.
    pub memory: usize,
    /// How long it may compute without waiting for anything; ten seconds by default.
    pub busy: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: 512 << 20, busy: Duration::from_secs(10) }
    }
}

pub(crate) struct Sandbox {
    pub context: Context,
    pub guard: Arc<Guard>,
}

/// A thrown value, as text.
#[derive(Debug, Default, serde::Deserialize)]
pub(crate) struct Thrown {
    pub text: String,
    pub stack: String,
}

impl Sandbox {
    pub fn new(limits: Limits) -> Result<Self> {
        let (guard, context) = Guard::new(limits, Context::custom::<Intrinsics>)?;
        Ok(Self { context, guard })
    }

    /// Runs `work` and the jobs that it queues, within the limits.
    pub fn run<T>(
        &self,
        work: impl for<'js> FnOnce(&Ctx<'js>) -> rquickjs::Result<T>,
    ) -> Result<T, Thrown> {
        self.guard.arm(self.context.runtime());
        self.context.with(|ctx| {
            let done = work(&ctx).and_then(|value| drain(&ctx).map(|()| value));
            match (done.map_err(|error| Thrown::of(&ctx, error)), self.guard.verdict()) {
                (done, None) => done,
                (done, Some(text)) => Err(Thrown { text, ..done.err().unwrap_or_default() }),
            }
        })
    }
}

impl Thrown {
    /// The error, with the first place in `sources` that it came through.
    pub fn explain<'s>(self, sources: impl IntoIterator<Item = &'s Source>) -> Error {
        let mut sources = sources.into_iter().peekable();
        let file = sources.peek().map(|main| main.name.clone());
        let place = sources.filter_map(|source| source.locate(&self.stack)).min().map(|it| it.1);
        Error::msg(self.text).context(place.or(file).unwrap_or_default())
    }

    fn of(ctx: &Ctx<'_>, error: rquickjs::Error) -> Self {
        if !error.is_exception() {
            return Self { text: error.to_string(), ..Self::default() };
        }
        let value = ctx.catch();
        let stack = value.as_object().and_then(|it| it.get::<_, Option<String>>("stack").ok()?);
        let text = Coerced::<String>::from_js(ctx, value).map_or("an error".into(), |text| text.0);
        // Looking at the value may have thrown again.
        drop(ctx.catch());
        Self { text, stack: stack.unwrap_or_default() }
    }
}

/// Runs queued jobs until there is none.
pub(crate) fn drain(ctx: &Ctx<'_>) -> rquickjs::Result<()> {
    ctx.drain_jobs().or_else(|job| Err(ctx.throw(job.into_value(ctx)?)))
}

/// Evaluates `code` as the file `name`.
pub(crate) fn eval<'js, T: FromJs<'js>>(
    ctx: &Ctx<'js>,
    name: &str,
    code: impl Into<Vec<u8>>,
) -> rquickjs::Result<T> {
    let mut options = EvalOptions::default();
    options.filename = Some(name.into());
    T::from_js(ctx, ctx.eval_with_options::<Value<'js>, _>(code, options)?)
}
