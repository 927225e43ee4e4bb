//! What the macros' expansions call. Not part of the public API.

mod probes;

use super::gate;
use super::step::{OnceOptions, Spec, Start, start};
use super::workflow::{Main, result_json};
use super::{Ctx, Invocation, Step, StepCtx, Workflow};
use crate::record::Class;
use crate::types::{Error, Hash, Plan, Result, canonical};
use futures_util::{FutureExt, future::BoxFuture};
use serde::{Serialize, de::DeserializeOwned};
use std::marker::PhantomData;

pub use super::ctx::Entered;
pub use super::fanout::{Branch, Tuple, Typer};
pub use super::workflow::Args;
pub use super::workflow_tool::{Describe, NoSchema, SchemaOf};
pub use probes::*;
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

/// What a step can take as `self`.
#[diagnostic::on_unimplemented(
    message = "a step cannot take `self` here, because it is not `Serialize`",
    label = "`self` is an argument, and a step is replayed only for equal arguments",
    note = "on a type: add `#[derive(Serialize)]`, or make the step a function without `self`",
    note = "in a trait: remove `#[step]`, have the method take `ctx: &mut Ctx`, and call a `#[step]` function from it"
)]
pub trait SelfArgument: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> SelfArgument for T {}

/// Its name is advice, which rustc quotes when a step does not fit a trait's method.
pub trait StepsGoOutsideTraitImpls {}

impl<T> StepsGoOutsideTraitImpls for T {}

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

    /// A copy for another try, if every argument is a reference or `Clone`. An argument of a generic
    /// type counts only if the step's own bounds say that it is `Clone`.
    fn try_clone(&self) -> Option<Self>
    where
        Self: Sized;
}

/// A step's closure, with the conversion of its result and the [`Cloner`] that its arguments allow.
struct Closure<T, R, F, C> {
    call: F,
    ours: fn(R) -> Result<T>,
    cloner: C,
}

impl<T, R, F, Fut, C> Body<T> for Closure<T, R, F, C>
where
    F: FnOnce(StepCtx) -> Fut + Send,
    Fut: Future<Output = R> + Send,
    C: Cloner<F>,
{
    fn run(self, ctx: StepCtx) -> impl Future<Output = Result<T>> + Send {
        (self.call)(ctx).map(self.ours)
    }

    fn try_clone(&self) -> Option<Self> {
        Some(Self { call: self.cloner.try_clone(&self.call)?, ..*self })
    }
}

/// The types of a step's arguments. Method lookup finds this type's `cloner` if they are all
/// `Clone`, and otherwise goes on to [`NotCloneable`]'s.
pub struct Captures<T>(PhantomData<T>);

impl Captures<()> {
    /// None yet.
    pub const NONE: Self = Self(PhantomData);
}

impl<T> Captures<T> {
    /// Adds the next one.
    pub fn and<A>(self, _: &A) -> Captures<(T, A)> {
        Captures(PhantomData)
    }

    /// Adds the next one of a step with `retries`.
    pub fn and_retried<A: Retried>(self, _: &A) -> Captures<(T, A)> {
        Captures(PhantomData)
    }
}

impl<T: Clone> Captures<T> {
    /// A closure that holds only these can be cloned.
    pub fn cloner(&self) -> Cloneable {
        Cloneable
    }
}

impl<T> std::ops::Deref for Captures<T> {
    type Target = NotCloneable;

    fn deref(&self) -> &NotCloneable {
        &NotCloneable
    }
}

/// What a step with `retries` can take.
#[diagnostic::on_unimplemented(
    message = "a step with `retries` cannot take `{Self}`, which is not `Clone`",
    label = "each try needs its own copy of this argument",
    note = "take it by reference, as `&{Self}`, or make it `Clone`"
)]
pub trait Retried {}

#[diagnostic::do_not_recommend]
impl<T: Clone> Retried for T {}

/// Clones a step's closure, or says that it cannot.
pub trait Cloner<F>: Copy + Send {
    /// The clone.
    fn try_clone(self, closure: &F) -> Option<F>;
}

/// The [`Cloner`] of a step whose arguments are all `Clone`.
#[derive(Clone, Copy)]
pub struct Cloneable;

impl<F: Clone> Cloner<F> for Cloneable {
    fn try_clone(self, closure: &F) -> Option<F> {
        Some(closure.clone())
    }
}

/// The [`Cloner`] of any other step.
#[derive(Clone, Copy)]
pub struct NotCloneable;

impl NotCloneable {
    /// Itself.
    pub fn cloner(&self) -> Self {
        Self
    }
}

impl<F> Cloner<F> for NotCloneable {
    fn try_clone(self, _: &F) -> Option<F> {
        None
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
    /// The path of its function, which is the same for all instantiations of a generic one. It tells
    /// two steps of one name apart, unless they are in two blocks of one function, which have no names.
    /// Its spelling may change with the compiler.
    pub function: &'static str,
    /// The hash of its body.
    pub digest: u128,
    /// Its `version = N`.
    pub version: u32,
    /// Whether it is marked `pure`.
    pub pure: bool,
    /// Whether it is marked `read_only`.
    pub read_only: bool,
    /// Whether it is marked `idempotent`. Only a `once` step is.
    pub idempotent: bool,
    /// Whether it is marked `across_runs`. Only a `once` step is.
    pub across_runs: bool,
    /// Its `retries = N`, or 0. Above 0, [`Body::try_clone`] always succeeds.
    pub retries: u32,
    /// False if its tokens show that it cannot call [`StepCtx::charge`].
    pub may_charge: bool,
}

/// The path of the function that declares `fn __here`. A nested item has no generic arguments.
pub fn enclosing_function<F>(_here: F) -> &'static str {
    let path = std::any::type_name::<F>();
    path.strip_suffix("::__here").unwrap_or(path)
}

/// A step's arguments, encoded for its request.
pub struct Arguments {
    bytes: Result<Vec<u8>>,
    approvals: Vec<std::sync::Arc<gate::Approval>>,
}

#[allow(clippy::new_without_default, clippy::should_implement_trait)]
impl Arguments {
    /// None yet.
    pub fn new() -> Self {
        Self { bytes: Ok(Vec::with_capacity(128)), approvals: Vec::new() }
    }

    /// Adds the next one.
    pub fn add<T: Argument + ?Sized>(mut self, argument: &T) -> Self {
        if let Ok(bytes) = &mut self.bytes
            && let Err(error) =
                gate::collect_approvals(&mut self.approvals, || canonical::encode(argument, bytes))
        {
            self.bytes = Err(Error::invalid(error).context("an argument cannot be serialized"));
        }
        self
    }

    /// Adds `self`. It differs from `add` only in its compiler error.
    pub fn add_self<T: SelfArgument + ?Sized>(self, receiver: &T) -> Self {
        self.add(receiver)
    }
}

/// A call of a step. `ours` is [`Returns::ours`].
#[allow(clippy::too_many_arguments)]
pub fn step<T, R, F, Fut, C>(
    ctx: &mut Ctx,
    info: StepInfo,
    arguments: Arguments,
    once: Option<String>,
    stored: Stored<T>,
    ours: fn(R) -> Result<T>,
    cloner: C,
    call: F,
) -> Step<'_, T, impl Body<T> + use<T, R, F, Fut, C>>
where
    F: FnOnce(StepCtx) -> Fut + Send,
    Fut: Future<Output = R> + Send,
    C: Cloner<F>,
{
    Step::new(
        ctx,
        step_spec(&info, arguments, once),
        info.may_charge,
        Closure { call, ours, cloner },
        stored.0,
    )
}

fn step_spec(info: &StepInfo, arguments: Arguments, once: Option<String>) -> Spec {
    let class = match once {
        Some(_) => Class::Once,
        None if info.pure => Class::Pure,
        None if info.read_only => Class::Reading,
        None => Class::Writing,
    };
    // Adding or removing `read_only` does not change what is asked.
    let kind = if class == Class::Writing { Class::Reading } else { class };
    let Arguments { bytes, approvals } = arguments;
    let hashes = bytes.and_then(|bytes| {
        let mut definition = Vec::with_capacity(64);
        canonical::encode(&(info.name, info.digest, info.version, kind as u8), &mut definition)?;
        Ok(Hash::of_both(&bytes, [&definition, info.name.as_bytes()]))
    });
    let StepInfo { function, idempotent, across_runs, .. } = *info;
    let once = once.filter(|_| hashes.is_ok());
    Spec {
        arguments: hashes.as_ref().ok().map(|[_, arguments]| *arguments),
        once: once.map(|key| {
            Box::new(OnceOptions {
                key: key.into(),
                function,
                idempotent,
                across_runs,
                is_private: false,
            })
        }),
        approvals,
        retries: info.retries,
        ..Spec::new(class, info.name, hashes.map(|[request, _]| request))
    }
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

/// A `#[workflow]` function as a value. `package` is the Cargo package that defines it, or empty.
pub fn workflow<T>(
    plan: &'static Plan,
    package: &'static str,
    params: fn() -> Vec<Option<Describe>>,
    bind: impl Fn(&mut Args) -> Result<Bound<T>> + Send + Sync + 'static,
) -> Workflow<T> {
    let mut workflow = Workflow::new(plan.name, package, Some(plan), move |input| {
        Ok(bind(&mut Args::parse(input, plan)?)?.0)
    });
    workflow.params = params;
    workflow
}

/// One argument of `with`, as JSON.
pub fn argument<T: Serialize>(value: &T) -> Result<String> {
    crate::types::json::write(value)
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

    /// For a fan-out, whose expansion names no path.
    pub fn catcher(self) -> Catcher {
        Catcher
    }
}
