//! Tests of workflows that need no key, network or waiting.
//!
//! A [`Script`] answers agent calls. A [`Kit`] runs workflows against it, on a store in memory and a
//! virtual clock, and can crash them where you say. Each attempt gets a runner of its own, as a new
//! process would, so all that carries over is the record.
//!
//! ```
//! use workflow_runtime::{prelude::*, testing::Kit};
//!
//! #[workflow]
//! async fn announce(ctx: &mut Ctx, notes: String) -> Result<String> {
//!     let draft = ctx.agent(&Agent::new("writer"), notes).await?;
//!     let text = ctx.agent(&Agent::new("editor"), draft).await?;
//!     Ok(ctx.approve(Risk::G3, text).await?.into_inner())
//! }
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! // In a `#[tokio::test(start_paused = true)]`:
//! let kit = Kit::new();
//! kit.agent("writer").text("its faster");
//! kit.agent("editor").goal("faster").text("It is faster.");
//!
//! let run = kit.run(announce::with("v2".into())).crash_after("writer").await;
//! let run = run.resume().await;
//! run.assert_executed(["editor"]);
//! let run = run.approve_all().await;
//! assert_eq!(run.output(), "It is faster.");
//!
//! kit.check_replay(announce::with("v2".into())).await;
//! # }
//! ```

mod attempt;
mod audit;
mod check;
mod crashes;
mod folders;
mod process;
mod script;
#[cfg(test)]
mod tests;
mod trial;
mod turns;

pub use crate::engine::agent::ScriptedTool;
pub use attempt::Attempt;
pub use check::ReplayCheck;
pub use script::{Rule, Script};
pub use trial::Trial;

use crate::engine::{Executor, Invocation};
use crate::runner::RunnerBuilder;
use crate::store::Memory;
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use std::{fmt, ops};
use tokio::time::Instant;

/// Where virtual time begins: 2030-01-01T00:00:00Z.
const EPOCH: Duration = Duration::from_secs(1_893_456_000);

type Setup = Arc<dyn Fn(RunnerBuilder) -> RunnerBuilder + Send + Sync>;

/// A script, a store and a virtual clock for one test. It dereferences to its [`Script`], and
/// clones share everything.
#[derive(Clone)]
pub struct Kit {
    script: Script,
    store: Memory,
    setup: Vec<Setup>,
    /// Sets the executor, if that is not the script.
    executor: Option<Setup>,
    began: Instant,
}

impl Kit {
    /// A kit with an empty script.
    ///
    /// # Panics
    ///
    /// Unless Tokio's clock is paused, as in `#[tokio::test(start_paused = true)]`.
    #[track_caller]
    #[allow(clippy::new_without_default)]
    pub fn new() -> Self {
        Self::with_script(Script::new())
    }

    /// A kit that answers from this script, which tests with a real store can share.
    #[track_caller]
    pub fn with_script(script: Script) -> Self {
        let began = Instant::now();
        // Tokio has no way to ask whether its clock is paused, other than to watch it.
        std::thread::sleep(Duration::from_micros(1));
        assert!(
            began.elapsed().is_zero(),
            "a `Kit` runs on virtual time: mark the test `#[tokio::test(start_paused = true)]`"
        );
        Self { script, store: Memory::new(), setup: Vec::new(), executor: None, began }
    }

    /// Adds a value for [`StepCtx::get`](crate::StepCtx::get). Each attempt gets a clone, so keep
    /// what the test will look at behind an `Arc`.
    #[must_use]
    pub fn provide<X: Clone + Send + Sync + 'static>(self, value: X) -> Self {
        self.configure(move |runner| runner.provide(value.clone()))
    }

    /// Sets up each attempt's runner: limits, named agents, observers. The store and the executor
    /// stay the kit's.
    #[must_use]
    pub fn configure(
        mut self,
        setup: impl Fn(RunnerBuilder) -> RunnerBuilder + Send + Sync + 'static,
    ) -> Self {
        self.setup.push(Arc::new(setup));
        self
    }

    /// Has an executor of your own answer agent calls in place of the script, to see that it goes on
    /// from its [recorded turns](crate::StepCtx::record_turn). All attempts share it.
    #[must_use]
    pub fn executor(self, executor: impl Executor) -> Self {
        let executor = Arc::new(executor);
        Self { executor: Some(Arc::new(move |runner| runner.executor(executor.clone()))), ..self }
    }

    /// Starts a new run. Awaiting this takes it until it ends, waits for a person or is crashed.
    #[track_caller]
    pub fn run<T>(&self, invocation: Invocation<T>) -> Trial<T> {
        Trial::new(self, invocation, None)
    }

    /// Checks that a workflow recovers from a crash at any point as if there had been none,
    /// whatever order its steps finish in.
    #[track_caller]
    pub fn check_replay<T: 'static>(&self, invocation: Invocation<T>) -> ReplayCheck<T> {
        ReplayCheck::new(self, invocation)
    }

    /// The time that workflows see. It starts at midnight UTC on 1 January 2030.
    pub fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + EPOCH + self.elapsed()
    }

    /// The virtual time since the kit was made.
    pub fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// Lets time pass between attempts, as for a gate's timeout. Within an attempt, time jumps by
    /// itself whenever all branches are asleep.
    pub async fn advance(&self, by: Duration) {
        tokio::time::advance(by).await;
    }
}

impl ops::Deref for Kit {
    type Target = Script;

    fn deref(&self) -> &Script {
        &self.script
    }
}

impl fmt::Debug for Kit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kit").field("script", &self.script).finish_non_exhaustive()
    }
}

/// Indented lines for a message, with the first twenty of `items`.
fn lines(items: impl IntoIterator<Item: fmt::Display>) -> String {
    let mut items = items.into_iter();
    let listed: String = items.by_ref().take(20).map(|item| format!("\n  {item}")).collect();
    match items.count() {
        _ if listed.is_empty() => " none".into(),
        0 => listed,
        more => format!("{listed}\n  and {more} more"),
    }
}
