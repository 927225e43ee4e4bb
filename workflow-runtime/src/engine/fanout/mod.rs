//! What [`parallel!`](crate::parallel), [`pipeline!`](crate::pipeline) and [`race!`](crate::race) return.

mod contest;
mod drive;
mod fail_fast;
mod fan;
mod item;
mod outcomes;
mod race;
mod racers;
pub(crate) mod scheduler;
mod scope;
mod slot;
mod tuple;

pub(crate) use contest::Arrival;
pub use item::ItemProbe;
pub use outcomes::Outcomes;
pub use racers::Race;
pub(crate) use scope::{BranchScope, Scope};
pub(crate) use slot::BranchSlot;
pub use tuple::{Join, Tuple};

use super::Ctx;
use crate::types::{Result, key};
use drive::drive;
use fan::{MAX_WIDTH, Options};
use futures_util::future::BoxFuture;
use std::{fmt, marker::PhantomData};

/// A fan-out over items. Awaiting it gives [`Outcomes`], or an error if the whole run is ending or
/// the fan-out itself is wrong.
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// #[workflow]
/// async fn translate(ctx: &mut Ctx, text: String, languages: Vec<String>) -> Result<Vec<String>> {
///     let translator = Agent::new("translator");
///     parallel!(ctx, &languages, async |ctx, language| {
///         ctx.agent(&translator, format!("Put this into {language}: {text}")).await
///     })
///     .key(|language| language.to_string())
///     .concurrency(4)
///     .await?
///     .all()
/// }
/// ```
#[must_use = "a fan-out does nothing until it is awaited"]
pub struct FanOut<'c, I, T, F> {
    ctx: &'c mut Ctx,
    letter: char,
    items: Vec<I>,
    options: Options,
    branch: F,
    hash: Hasher<I>,
    output: PhantomData<fn() -> T>,
}

/// Gives the hash of an item, or 0.
type Hasher<I> = fn(ItemProbe<()>, &I) -> u32;

impl<I, T, F> FanOut<'_, I, T, F> {
    #[doc(hidden)]
    pub fn __hash(self, hash: Hasher<I>) -> Self {
        Self { hash, ..self }
    }

    fn hash_items(&mut self) {
        if self.options.keys.is_none() {
            let hash = |item| (self.hash)(ItemProbe::NONE, item);
            self.options.contents = self.items.iter().map(hash).collect();
        }
    }

    /// Runs at most this many branches at once. One that waits on a gate or a sleep does not count.
    pub fn concurrency(mut self, branches: usize) -> Self {
        self.options.concurrency = Some(branches);
        self
    }

    /// Names each branch by its item rather than its index, so that adding, removing or moving
    /// items leaves the other branches' records alone. Equal keys fail before any branch starts.
    pub fn key<K: fmt::Display>(mut self, mut name: impl FnMut(&I) -> K) -> Self {
        let keys = self.items.iter().map(|item| key::escape(&name(item).to_string()));
        self.options.keys = Some(keys.collect());
        self
    }

    /// Starts no more branches after one fails; those in flight finish. Without a `.concurrency`,
    /// as many run at once as the runner allows agent calls.
    pub fn fail_fast(mut self) -> Self {
        self.options.fail_fast = true;
        self
    }
}

impl<'c, I, T, F, Fut> IntoFuture for FanOut<'c, I, T, F>
where
    I: Send + 'c,
    T: Send + 'c,
    F: FnMut(Branch<I>) -> Fut + Send + 'c,
    Fut: Future<Output = Result<T>> + Send + 'c,
{
    type Output = Result<Outcomes<T>>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(mut self) -> Self::IntoFuture {
        self.hash_items();
        Box::pin(drive(self.ctx, self.letter, self.items, self.options, self.branch))
    }
}

impl Ctx {
    #[doc(hidden)]
    pub fn __fan_out<I, T, F, Fut>(
        &mut self,
        letter: char,
        items: I,
        branch: F,
    ) -> FanOut<'_, I::Item, T, F>
    where
        I: IntoIterator,
        F: FnMut(Branch<I::Item>) -> Fut,
        Fut: Future<Output = Result<T>>,
    {
        let mut rest = items.into_iter().fuse();
        let most = if rest.size_hint().0 > MAX_WIDTH { 0 } else { MAX_WIDTH };
        let items = rest.by_ref().take(most).collect();
        let options = Options { too_wide: rest.next().is_some(), ..Options::default() };
        FanOut { ctx: self, letter, items, options, branch, hash: |_, _| 0, output: PhantomData }
    }
}

/// A branch's context and item. It is not `Copy`, so an `async` block takes it without `move`.
pub struct Branch<I> {
    ctx: Ctx,
    item: I,
}

impl<I> Branch<I> {
    /// The context and the item.
    pub fn split(self) -> (Ctx, I) {
        (self.ctx, self.item)
    }

    /// A way to name `Result` that needs no path to this crate.
    pub fn typer(&self) -> Typer {
        Typer
    }
}

/// See [`Branch::typer`].
#[derive(Clone, Copy)]
pub struct Typer;

impl Typer {
    /// Fixes a stage's error type, so that `?` works in it.
    pub fn stage<T, F: Future<Output = Result<T>>>(self, stage: F) -> F {
        stage
    }
}
