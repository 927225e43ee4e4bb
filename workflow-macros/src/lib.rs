//! The macros of `workflow-runtime`, which re-exports them. Depend on that crate, not this one.
//!
//! They parse, check, number and emit. Everything that happens at run time is in the runtime.

mod companion;
mod digest;
mod exits;
mod fan_out;
mod function;
mod options;
mod plan;
mod sites;
mod step;
mod syntax;
#[cfg(test)]
mod tests;
mod tool;
mod workflow;

use proc_macro::TokenStream;

/// Makes an `async fn` a durable workflow.
///
/// The function takes `ctx: &mut Ctx` first (after `self`, if any) and returns `Result<T>`. Each
/// agent call, fan-out, gate and call that is handed the context gets a key at compile time, in
/// source order. Another workflow calls it as a plain function.
///
/// Beside a free function stands a type of the same name, with three items:
///
/// | Item | Gives |
/// |---|---|
/// | `name::with(arguments..)` | An invocation for a runner to start |
/// | `name::workflow()` | The workflow itself, to register |
/// | `name::PLAN` | Its sites, known without running it |
///
/// | Option | Effect |
/// |---|---|
/// | `name = ".."` | The name in records, if not the function's |
/// | `plan = NAME` | Puts the plan in a constant `NAME` and emits no type. Needed in an `impl` block when there is no `self`. |
/// | `crate = path` | Where `workflow_runtime` is, if it was renamed or re-exported |
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// #[workflow]
/// async fn summarize(ctx: &mut Ctx, text: String) -> Result<String> {
///     ctx.agent(&Agent::new("editor").instructions("Summarize this."), text).await
/// }
///
/// assert_eq!(summarize::PLAN.sites[0].label, "editor");
/// ```
#[proc_macro_attribute]
pub fn workflow(options: TokenStream, item: TokenStream) -> TokenStream {
    workflow::expand(options.into(), item.into()).into()
}

/// Makes an `async fn` a recorded step.
///
/// The function takes `ctx: &StepCtx` first (after `self`, if any) and returns `Result<T>`. Callers
/// pass their `Ctx` in its place. The step's request is its name, its arguments (`self` too), the
/// tokens of its parameters and body, and its version, so arguments must be `Serialize`.
///
/// | Option | Effect |
/// |---|---|
/// | `pure` | The result depends on the arguments alone, so it survives edits elsewhere |
/// | `read_only` | It reads the world outside and changes nothing there, so it is safe to run again |
/// | `once = EXPR` | Performs an effect at most once for each value of `EXPR`, a `Display` expression over the arguments |
/// | `idempotent` | With `once`: if it is cut off, it runs again under the same idempotency key, and nobody is asked |
/// | `across_runs` | With `once`: the key holds for every run of the agent runtime, not only for one run and its forks |
/// | `retries = N` | Tries again up to `N` times after a failure. Each argument must be a reference or `Clone`. |
/// | `version = N` | Changes the request, for when code that the body calls has changed |
/// | `name = ".."` | The name in records, if not the function's |
/// | `crate = path` | Where `workflow_runtime` is, if it was renamed or re-exported |
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// #[step]
/// async fn read(ctx: &StepCtx, path: &str) -> Result<String> {
///     Ok(std::fs::read_to_string(path)?)
/// }
///
/// #[workflow]
/// async fn count_lines(ctx: &mut Ctx, path: String) -> Result<usize> {
///     Ok(read(ctx, &path).await?.lines().count())
/// }
/// ```
#[proc_macro_attribute]
pub fn step(options: TokenStream, item: TokenStream) -> TokenStream {
    step::expand(options.into(), item.into()).into()
}

/// Runs branches side by side, each with a context of its own.
///
/// - `parallel!(ctx, items, async |ctx, item| ..)` runs one branch an item. Awaiting it gives
///   `Result<Outcomes<T>>`, in input order.
/// - `parallel!(ctx, async |ctx| .., async |ctx| ..)` runs branches of different types. Awaiting it
///   gives `Result<(Result<A>, Result<B>)>`.
///
/// A branch returns a `Result` and borrows what it needs from the enclosing function.
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// #[workflow]
/// async fn vote(ctx: &mut Ctx, claim: String) -> Result<bool> {
///     let judge = Agent::new("judge").instructions("Is this true?");
///     let votes = parallel!(ctx, 0..3, async |ctx, _| {
///         ctx.agent(&judge, &claim).output::<bool>().await
///     })
///     .await?;
///     Ok(votes.all()?.into_iter().filter(|&yes| yes).count() >= 2)
/// }
/// ```
#[proc_macro]
pub fn parallel(input: TokenStream) -> TokenStream {
    fan_out::expand(fan_out::Form::Parallel, input.into()).into()
}

/// Takes each item through any number of stages, with no barrier between them.
///
/// In `pipeline!(ctx, items, async |ctx, item| .., async |ctx, previous| ..)` the first stage gets
/// the item and each later one the value before it. A later stage that names a third parameter gets
/// a clone of the item too. Awaiting it gives `Result<Outcomes<T>>`, in input order.
///
/// A stage returns a `Result` and borrows what it needs from the enclosing function.
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// #[workflow]
/// async fn write(ctx: &mut Ctx, topics: Vec<String>) -> Result<Vec<String>> {
///     let (writer, editor) = (Agent::new("writer"), Agent::new("editor"));
///     let articles = pipeline!(
///         ctx,
///         &topics,
///         async |ctx, topic| ctx.agent(&writer, topic).await,
///         async |ctx, draft, topic| ctx.agent(&editor, format!("On {topic}: {draft}")).await,
///     )
///     .await?;
///     articles.all()
/// }
/// ```
#[proc_macro]
pub fn pipeline(input: TokenStream) -> TokenStream {
    fan_out::expand(fan_out::Form::Pipeline, input.into()).into()
}

/// Runs branches side by side, and gives the value of the first that succeeds.
///
/// It takes items, as in `race!(ctx, items, async |ctx, item| ..)`, or closures of one result type.
/// The winner is recorded. The others are cancelled, but their effects in flight finish first. If all
/// fail, the error's `data::<Vec<Error>>()` has their errors.
///
/// ```
/// use std::time::Duration;
/// use workflow_runtime::prelude::*;
///
/// #[workflow]
/// async fn offer(ctx: &mut Ctx) -> Result<Option<u64>> {
///     race!(
///         ctx,
///         async |ctx| ctx.receive::<u64>("bid").await.map(Some),
///         async |ctx| ctx.sleep(Duration::from_secs(3600)).await.map(|()| None),
///     )
///     .await
/// }
/// ```
#[proc_macro]
pub fn race(input: TokenStream) -> TokenStream {
    fan_out::expand(fan_out::Form::Race, input.into()).into()
}

// workflow-agents documents this macro where it re-exports it.
#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn tool(options: TokenStream, item: TokenStream) -> TokenStream {
    tool::expand(options.into(), item.into()).into()
}
