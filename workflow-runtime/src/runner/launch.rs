//! The ways to set a run going, and their options.

use super::order::{Order, Origin};
use super::{RunHandle, Runner, read_output};
use crate::engine::{Invocation, Workflow};
use crate::types::{Budget, Error, Preview, RunError};
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::marker::PhantomData;
use tokio_util::sync::CancellationToken;

impl Runner {
    /// Runs a workflow in the caller's task and gives its result. Dropping the future interrupts
    /// the run. It stays while the run sleeps. If the run comes to wait only for a person, a message
    /// or a shared budget, the error's kind is `Waiting`.
    pub fn run<T>(&self, invocation: Invocation<T>) -> Launch<T> {
        let mut order = Order::new(Origin::Start);
        (order.workflow, order.input) =
            (Some(invocation.workflow.output()), Some(invocation.input));
        Launch { runner: self.clone(), order, output: PhantomData }
    }

    /// Starts a workflow in the background. Awaiting this gives a [`RunHandle`] as soon as the run
    /// is stored. If it comes to wait, a decision, a message or the clock wakes it.
    pub fn start<T>(&self, invocation: Invocation<T>) -> Launch<T, true> {
        self.run(invocation).background()
    }

    /// Resumes a run of a [registered](crate::RunnerBuilder::register) workflow, with the input,
    /// budget and model that it had. If its workflow has returned, this retries the failures that
    /// ended their branch and on which no effect rests. Otherwise it replays every failure.
    pub fn resume(&self, id: impl Into<String>) -> Launch<Value> {
        Launch { runner: self.clone(), order: Order::new(Origin::Resume), output: PhantomData }
            .id(id)
    }

    /// Resumes a copy of a run, under a new id and with nothing spent. The original is not changed.
    pub fn fork(&self, id: impl Into<String>) -> Launch<Value> {
        let order = Order::new(Origin::Fork(id.into()));
        Launch { runner: self.clone(), order, output: PhantomData }
    }
}

/// A run about to begin. Awaiting it gives the result, or in the `BACKGROUND` a [`RunHandle`].
#[must_use = "a run does not begin until this is awaited"]
pub struct Launch<T, const BACKGROUND: bool = false> {
    pub(crate) runner: Runner,
    pub(crate) order: Order,
    output: PhantomData<fn() -> T>,
}

impl<T, const BACKGROUND: bool> Launch<T, BACKGROUND> {
    /// Names the run. A known id with the same input goes on with that run, joins it if this runner
    /// has it live, or gives what its workflow has returned; with other input it is refused.
    /// Without an id a run is new, as `review:7`.
    pub fn id(mut self, id: impl Into<String>) -> Self {
        self.order.id = Some(id.into());
        self
    }

    /// Caps what the run may spend. On a resume, each cap that is set replaces the stored one.
    pub fn budget(mut self, budget: Budget) -> Self {
        self.order.budget = budget;
        self
    }

    /// Has the run spend from a [shared budget](Runner::budget), within its own caps. When that is
    /// used up, the run waits for its next period or a higher cap. This is stored with the run.
    pub fn charge_to(mut self, budget: impl Into<String>) -> Self {
        self.order.charge_to = Some(budget.into());
        self
    }

    /// Sets the model of agents that name none. It is stored with the run.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.order.model = Some(model.into());
        self
    }

    /// Whether coding agents that state no permissions of their own may write. It is stored with the
    /// run, and off unless set.
    pub fn allow_writes(mut self, allow: bool) -> Self {
        self.order.allow_writes = Some(allow);
        self
    }

    /// Whether the run sleeps when a provider's quota is used up, rather than fail. It tries again
    /// when the provider says, or after ten minutes. This is stored with the run, and off unless set.
    pub fn wait_for_quota(mut self, wait: bool) -> Self {
        self.order.waits_for_quota = Some(wait);
        self
    }

    /// Stores a name and a value with the run, to show and to [filter](crate::RunFilter) by.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.order.tags.insert(name.into(), value.into());
        self
    }

    /// Approves this run's G2 gates in the name of the person who delegates them. Never G3.
    pub fn delegate_g2(mut self, person: impl Into<String>) -> Self {
        self.order.delegate_g2 = Some(person.into());
        self
    }

    /// Stops the run when `parent` is cancelled. Stopping the run does not cancel `parent`.
    pub fn cancel_on(mut self, parent: CancellationToken) -> Self {
        self.order.parent = Some(parent);
        self
    }

    /// Executes the step with this key again, or all the steps under it, even if an effect rests on
    /// it. A `once` step must be named exactly. `"all"`, `"changed"` and `"failed"` stand for the
    /// three methods below.
    pub fn redo(mut self, key: impl Into<String>) -> Self {
        let key = key.into();
        match &*key {
            "all" => return self.redo_all(),
            "changed" => return self.redo_changed(),
            "failed" => return self.redo_failed(),
            _ => self.order.redo.push(key),
        }
        self
    }

    /// Executes again each step whose arguments have changed, and each that an edit would keep.
    pub fn redo_changed(mut self) -> Self {
        self.order.orders.redo_changed = true;
        self
    }

    /// Executes again each failure that ended its branch, even if an effect rests on it.
    pub fn redo_failed(mut self) -> Self {
        self.order.redo_failed = true;
        self
    }

    /// Executes each step that would otherwise wait for a person, and each `once` step
    /// that is already listed as in doubt.
    pub fn redo_all(mut self) -> Self {
        self.order.orders.redo_all = true;
        self
    }

    /// Goes on with the earlier result of the step at or under this key, where it would wait for a
    /// person. `"changed"` and `"all"` stand for the two methods below.
    pub fn keep(mut self, key: impl Into<String>) -> Self {
        self.order.orders.add_keep(key.into());
        self
    }

    /// Keeps the earlier result of each step whose goal or arguments have changed.
    pub fn keep_changed(self) -> Self {
        self.keep("changed")
    }

    /// Names the person who keeps steps, for the record.
    pub fn by(mut self, person: impl Into<String>) -> Self {
        self.order.orders.by = Some(person.into());
        self
    }

    /// Says that the run's directory has moved here. It must be the process's current directory.
    pub fn cwd(mut self, directory: impl Into<std::path::PathBuf>) -> Self {
        self.order.cwd = Some(directory.into());
        self
    }

    /// Says that the run's workflow has moved to the package of this name.
    pub fn package(mut self, name: impl Into<String>) -> Self {
        self.order.package = Some(name.into());
        self
    }

    /// Keeps the earlier result of each step that would wait and is not named for a redo.
    pub fn keep_all(mut self) -> Self {
        self.order.orders.keep_all = true;
        self
    }

    /// Retries every failure on which no effect rests, whatever the run's state, unless a later try
    /// of the same request succeeded. That may change what a waiting run asks.
    pub fn retry_failed(mut self) -> Self {
        self.order.retry_failed = true;
        self
    }

    /// Resumes or forks with other input: a JSON object that names the parameters.
    pub fn input_json(mut self, input: impl Into<String>) -> Self {
        self.order.input = Some(Ok(input.into()));
        self
    }

    /// Resumes or forks with this workflow's code, registered or not.
    pub fn workflow<U>(mut self, workflow: Workflow<U>) -> Launch<U, BACKGROUND> {
        self.order.workflow = Some(workflow.output());
        self.output()
    }

    /// Reads the result as another type.
    pub fn output<U>(self) -> Launch<U, BACKGROUND> {
        Launch { runner: self.runner, order: self.order, output: PhantomData }
    }

    /// Runs it in the background, as [`Runner::start`] does.
    pub fn background(self) -> Launch<T, true> {
        Launch { runner: self.runner, order: self.order, output: PhantomData }
    }

    /// Stores the run and executes nothing. It is left `pending`, or still `waiting`, for any
    /// runner to [carry on](Runner::carry_on). Orders to keep steps or redo all are not stored.
    pub async fn enqueue(self) -> Result<crate::types::RunInfo, RunError> {
        let Self { runner, order, .. } = self;
        runner.shared.enqueue(&runner.runtime_id(), order).await.map_err(Error::into_std)
    }

    /// Walks the workflow over its record and lists what would execute, and why. It executes no
    /// step and stores nothing.
    pub async fn dry_run(self) -> Result<Preview, RunError> {
        let Self { runner, order, .. } = self;
        runner.shared.dry_run(&runner.runtime_id(), order, None).await.map_err(Error::into_std)
    }
}

impl<T: DeserializeOwned + 'static> IntoFuture for Launch<T, false> {
    type Output = Result<T, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { runner, order, .. } = self;
        Box::pin(async move {
            let output = runner.shared.run(runner.runtime_id(), order).await;
            output.and_then(|json| read_output(&json)).map_err(Error::into_std)
        })
    }
}

impl<T: 'static> IntoFuture for Launch<T, true> {
    type Output = Result<RunHandle<T>, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { runner, order, .. } = self;
        Box::pin(async move {
            let live = runner.shared.start(runner.runtime_id(), order).await;
            live.map(|held| RunHandle::new(&runner, held)).map_err(Error::into_std)
        })
    }
}
