//! The two forms of a race.

use super::{Branch, FanOut, Options, race::race};
use crate::engine::Ctx;
use crate::types::Result;
use futures_util::future::BoxFuture;
use std::fmt;

/// A [`race!`](crate::race) over items. Awaiting it gives the winner's value.
#[must_use = "a race does nothing until it is awaited"]
pub struct Race<'c, I, T, F>(FanOut<'c, I, T, F>);

impl<'c, I, T, F> FanOut<'c, I, T, F> {
    #[doc(hidden)]
    pub fn __race(self) -> Race<'c, I, T, F> {
        Race(self)
    }
}

impl<I, T, F> Race<'_, I, T, F> {
    /// See [`FanOut::key`].
    pub fn key<K: fmt::Display>(self, name: impl FnMut(&I) -> K) -> Self {
        Self(self.0.key(name))
    }
}

impl<'c, I, T, F, Fut> IntoFuture for Race<'c, I, T, F>
where
    I: Send + 'c,
    T: Send + 'c,
    F: FnMut(Branch<I>) -> Fut + Send + 'c,
    Fut: Future<Output = Result<T>> + Send + 'c,
{
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Result<T>>;

    fn into_future(mut self) -> Self::IntoFuture {
        self.0.hash_items();
        Box::pin(race(self.0.ctx, self.0.items, self.0.options, self.0.branch))
    }
}

type Start<'c, T> = Box<dyn FnOnce(Branch<()>) -> BoxFuture<'c, Result<T>> + Send + 'c>;

/// A [`race!`](crate::race) of closures. Awaiting it gives the winner's value.
#[must_use = "a race does nothing until it is awaited"]
pub struct Racers<'c, T> {
    ctx: &'c mut Ctx,
    starts: Vec<Start<'c, T>>,
}

impl Ctx {
    #[doc(hidden)]
    pub fn __racers<T>(&mut self) -> Racers<'_, T> {
        Racers { ctx: self, starts: Vec::new() }
    }
}

impl<'c, T> Racers<'c, T> {
    /// Adds a branch.
    pub fn branch<F, Fut>(mut self, branch: F) -> Self
    where
        F: FnOnce(Branch<()>) -> Fut + Send + 'c,
        Fut: Future<Output = Result<T>> + Send + 'c,
    {
        self.starts.push(Box::new(|start| Box::pin(branch(start))));
        self
    }
}

impl<'c, T: Send + 'c> IntoFuture for Racers<'c, T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Result<T>>;

    fn into_future(self) -> Self::IntoFuture {
        let start = |Branch { ctx, item }: Branch<Start<'c, T>>| item(Branch { ctx, item: () });
        Box::pin(race(self.ctx, self.starts, Options::default(), start))
    }
}
