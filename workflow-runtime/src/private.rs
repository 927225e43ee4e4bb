//! What the macros' expansions call. Not part of the public API.

use crate::record::{Class, Hash, canonical};
use crate::step::{Spec, Start, start};
use crate::workflow::{Main, result_json};
use crate::{Ctx, Error, Invocation, Plan, Result, Step, StepCtx, Workflow};
use futures_util::{FutureExt, future::BoxFuture};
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
    label = "a resume reads this back from the run's record",
    note = "a step's result, and a started workflow's arguments and result, must be owned and `Send`, with `#[derive(Serialize, Deserialize)]`"
)]
pub trait Data: Serialize + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned + Send + 'static> Data for T {}

/// What a step can take.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an argument of a step",
    label = "a step is replayed only for equal arguments, so each must be `Serialize`",
    note = "add `#[derive(Serialize)]`; give a client or a pool to `Runner::builder().provide(..)` instead, and fetch it with `ctx.get()`"
)]
pub trait Argument: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Argument for T {}

/// Finds the `T` in an alias of `Result<T>`.
#[diagnostic::on_unimplemented(message = "this must be `workflow_runtime::Result<T>`")]
pub trait Fallible {
    /// The `T`.
    type Ok;
}

impl<T> Fallible for Result<T> {
    type Ok = T;
}

/// The return type of a workflow or a step. Expansions convert to and from that type only through
/// this trait, so a wrong one gives a single error.
#[diagnostic::on_unimplemented(
    message = "a workflow or a step must return `workflow_runtime::Result<T>`",
    label = "this is another type",
    note = "use the `Result` of `workflow_runtime::prelude`; `?` converts other errors into its error"
)]
pub trait Returns<T> {
    /// `Err`.
    fn fail(error: Error) -> Self;

    /// Itself.
    fn ours(self) -> Result<T>;
}

#[diagnostic::do_not_recommend]
impl<T> Returns<T> for Result<T> {
    fn fail(error: Error) -> Self {
        Err(error)
    }

    fn ours(self) -> Self {
        self
    }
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

/// Proof that a step's result can be stored.
pub struct Stored<T>(Start<T>);

/// The proof, for any type that can be.
pub fn stored<T: Data>() -> Stored<T> {
    Stored(start)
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
    pub fn add<T: Argument + ?Sized>(self, argument: &T) -> Self {
        Self(self.0.and_then(|mut bytes| match canonical(argument, &mut bytes) {
            Ok(()) => Ok(bytes),
            Err(error) => Err(Error::invalid(error).context("an argument cannot be serialized")),
        }))
    }
}

/// A call of a step. `ours` is [`Returns::ours`].
pub fn step<T, R, F, Fut>(
    ctx: &mut Ctx,
    info: StepInfo,
    arguments: Arguments,
    once: Option<String>,
    stored: Stored<T>,
    ours: fn(R) -> Result<T>,
    body: F,
) -> Step<'_, T, impl Body<T> + use<T, R, F, Fut>>
where
    F: FnOnce(StepCtx) -> Fut + Send,
    Fut: Future<Output = R> + Send,
{
    Step::new(ctx, step_spec(&info, arguments, once), move |ctx| body(ctx).map(ours), stored.0)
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
    let main: Main = Box::new(|ctx| Box::pin(async { result_json(&main(ctx).await?) }));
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
    crate::json::write(value)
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

impl Typer {
    /// `None`. Returning its content fixes a stage's type before the stage's body is checked.
    pub fn result<T>(self) -> Option<Result<T>> {
        None
    }
}

impl Ctx {
    #[doc(hidden)]
    pub fn __probe(&self) -> Probe<()> {
        Probe(PhantomData)
    }
}

/// Tells a step that is thrown away unawaited from the value of a synchronous helper. Method lookup
/// finds this type's `verdict` for a future, and for anything else goes on to [`Finished`]'s.
pub struct Probe<T>(PhantomData<T>);

impl Probe<()> {
    /// The probe for this value's type.
    pub fn of<T>(self, _: &T) -> Probe<T> {
        Probe(PhantomData)
    }
}

impl<T: IntoFuture> Probe<T> {
    /// A future is not finished.
    pub fn verdict(&self) -> Unawaited {
        Unawaited
    }
}

impl<T> std::ops::Deref for Probe<T> {
    type Target = Finished;

    fn deref(&self) -> &Finished {
        &Finished
    }
}

/// The verdict on a value that is no future.
pub struct Finished;

impl Finished {
    /// Anything else is.
    pub fn verdict(&self) -> Finished {
        Finished
    }

    /// Passes the value on.
    pub fn require<T>(self, value: T) -> T {
        value
    }
}

/// The verdict on a future.
pub struct Unawaited;

impl Unawaited {
    /// No call of this compiles.
    pub fn require<T, R>(self, _: T) -> R
    where
        for<'never> Self: Awaited,
    {
        unreachable!()
    }
}

/// Nothing implements it.
#[diagnostic::on_unimplemented(
    message = "this is never awaited, so it would never run",
    label = "add `.await` after this call"
)]
pub trait Awaited {}
