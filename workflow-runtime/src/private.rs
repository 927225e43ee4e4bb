//! What the macros' expansions call. Not part of the public API.

use crate::record::{Class, Hash, canonical};
use crate::step::Spec;
use crate::workflow::Main;
use crate::{Ctx, Error, ErrorKind, Invocation, Plan, Result, Step, StepCtx, Workflow};
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use std::marker::PhantomData;

pub use crate::ctx::Entered;
pub use crate::fanout::{Branch, Tuple, Typer};
pub use crate::workflow::Args;
pub use serde;
pub use std::{boxed::Box, vec};

/// What can be stored and read back.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be stored",
    note = "add `#[derive(Serialize, Deserialize)]` to it"
)]
pub trait Data: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> Data for T {}

/// The return type of a workflow or a step.
#[diagnostic::on_unimplemented(message = "this must return `workflow_runtime::Result<T>`")]
pub trait Fallible {
    /// The `T`.
    type Ok;
}

impl<T> Fallible for Result<T> {
    type Ok = T;
}

/// The body of a step.
pub trait Body<T>: Send {
    /// Executes it.
    fn run(self, ctx: StepCtx) -> impl Future<Output = Result<T>> + Send;
}

impl<T, F, Fut> Body<T> for F
where
    F: FnOnce(StepCtx) -> Fut + Send,
    Fut: Future<Output = Result<T>> + Send,
{
    fn run(self, ctx: StepCtx) -> impl Future<Output = Result<T>> + Send {
        self(ctx)
    }
}

/// What the macro knows of a step.
pub struct StepInfo {
    /// Its name.
    pub name: &'static str,
    /// The hash of its body.
    pub digest: u128,
    /// Its `version = N`.
    pub version: u32,
    /// Whether it is marked `pure`.
    pub pure: bool,
}

/// A step's arguments, encoded for its request.
pub struct Arguments(Result<Vec<u8>>);

#[allow(clippy::new_without_default, clippy::should_implement_trait)]
impl Arguments {
    /// None yet.
    pub fn new() -> Self {
        Self(Ok(Vec::with_capacity(128)))
    }

    /// Adds the next one.
    pub fn add<T: Serialize + ?Sized>(self, argument: &T) -> Self {
        Self(self.0.and_then(|mut bytes| match canonical(argument, &mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(Error::invalid(error).context("an argument cannot be serialized")),
        }))
    }
}

/// A call of a step.
pub fn step<T, F, Fut>(
    ctx: &mut Ctx,
    info: StepInfo,
    arguments: Arguments,
    once: Option<String>,
    body: F,
) -> Step<'_, T, F>
where
    F: FnOnce(StepCtx) -> Fut,
    Fut: Future<Output = Result<T>>,
{
    Step::new(ctx, step_spec(&info, arguments, once), body)
}

fn step_spec(info: &StepInfo, arguments: Arguments, once: Option<String>) -> Spec {
    let class = match (&once, info.pure) {
        (Some(_), _) => Class::Once,
        (None, true) => Class::Pure,
        (None, false) => Class::Reading,
    };
    let request = arguments.add(&(info.name, info.digest, info.version, class as u8)).0;
    let spec = Spec::new(class, info.name, request.map(|bytes| Hash::of_bytes(&bytes)));
    Spec { once: once.map(Into::into), ..spec }
}

/// A workflow's function with its arguments in hand.
pub struct Bound<T>(Main, PhantomData<fn() -> T>);

/// Wraps a call of the workflow's function.
pub fn body<T: Data>(
    main: impl for<'c> FnOnce(&'c mut Ctx) -> BoxFuture<'c, Result<T>> + Send + 'static,
) -> Bound<T> {
    let main: Main = Box::new(|ctx| {
        Box::pin(async {
            serde_json::to_string(&main(ctx).await?).map_err(|error| {
                Error::new(ErrorKind::Store, error)
                    .context("the workflow's result cannot be stored")
            })
        })
    });
    Bound(main, PhantomData)
}

/// A `#[workflow]` function as a value.
pub fn workflow<T>(
    plan: &'static Plan,
    bind: impl Fn(&mut Args) -> Result<Bound<T>> + Send + Sync + 'static,
) -> Workflow<T> {
    Workflow::new(plan.name, Some(plan), move |input| Ok(bind(&mut Args::parse(input, plan)?)?.0))
}

/// One argument of `with`, as JSON.
pub fn argument<T: Serialize>(value: &T) -> Result<String> {
    serde_json::to_string(value).map_err(Error::invalid)
}

/// The value of `with`.
pub fn invoke<T>(workflow: Workflow<T>, arguments: Vec<(&str, Result<String>)>) -> Invocation<T> {
    let fields = arguments.into_iter().map(|(name, json)| {
        let json = json.map_err(|it| it.context(format_args!("`{name}` cannot be serialized")))?;
        Ok(format!("\"{name}\":{json}"))
    });
    let input =
        fields.collect::<Result<Vec<_>>>().map(|fields| format!("{{{}}}", fields.join(",")));
    Invocation { workflow, input }
}
