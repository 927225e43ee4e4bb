//! Taking up the runs that an earlier process left.

use super::{RunHandle, Runner, Shared, live::Held, watch::Host};
use crate::engine::Workflow;
use crate::record::Details;
use crate::replay::Orders;
use crate::store::{RunQuery, RunRow};
use crate::types::{Error, Result, RunError, RunState, RuntimeId};
use futures_util::future::BoxFuture;
use serde_json::Value;
use std::{path::PathBuf, sync::Arc};

/// Made by [`Runner::recover`]. Awaiting it gives a handle for each run that it has taken up.
#[must_use = "nothing is recovered until this is awaited"]
pub struct Recover {
    runner: Runner,
    recovery: Recovery,
}

/// What a recovery says to each run, at its first attempt.
#[derive(Clone, Default)]
pub(super) struct Recovery {
    pub orders: Orders,
    pub cwd: Option<PathBuf>,
    pub on_error: Option<OnError>,
}

type OnError = Arc<dyn Fn(&str, &RunError) + Send + Sync>;

impl Runner {
    /// Goes on in the background with the runs of [registered](crate::RunnerBuilder::register)
    /// workflows that are interrupted or [halted](crate::ErrorKind::Halted), and watches the waiting
    /// ones so that a decision, a message or the clock wakes them. It retries no failure. Without a [scope](Self::scope) it
    /// does so for every agent runtime. It leaves alone the runs of another package's workflows. A
    /// run of another directory is left too, and its handle gives the error.
    ///
    /// It also watches runs that have another owner, without giving their handles, and takes them
    /// over if they are interrupted: that owner may be a dead process whose lease still runs.
    pub fn recover(&self) -> Recover {
        Recover { runner: self.clone(), recovery: Recovery::default() }
    }

    /// The runs of this runner's workflows that are in one of these states, oldest first.
    pub(crate) async fn own_runs(&self, states: Vec<RunState>) -> Result<Vec<(RunRow, Details)>> {
        let runtime = self.scope.as_ref().map(ToString::to_string);
        let query = RunQuery { runtime, states: Some(states), ..RunQuery::default() };
        let rows = self.shared.db.read(move |store| store.runs(&query)).await?;
        let own = rows.into_iter().rev().filter_map(|row| {
            let workflow = self.shared.workflows.get(&row.workflow)?;
            // A run with damaged details is taken up, so that its handle says what is wrong.
            let details = Details::of(&row).unwrap_or_default();
            details
                .package
                .as_ref()
                .is_none_or(|it| it == workflow.package)
                .then_some((row, details))
        });
        Ok(own.collect())
    }
}

impl Shared {
    /// Whether a host has the code of this run.
    pub(super) fn is_own(&self, row: &RunRow) -> bool {
        let details = Details::of(row).unwrap_or_default();
        let is_its = |it: &Workflow| details.package.as_ref().is_none_or(|own| own == it.package);
        let has_code = (details.has_source && self.interpreter.is_some())
            || self.workflows.get(&row.workflow).is_some_and(is_its);
        has_code && !details.is_for_workers && row.runtime.parse::<RuntimeId>().is_ok()
    }
}

impl Recover {
    /// As [`Launch::keep`](crate::Launch::keep), for every run: `"changed"`, `"all"` or a key.
    pub fn keep(mut self, key: impl Into<String>) -> Self {
        self.recovery.orders.add_keep(key.into());
        self
    }

    /// As [`Launch::keep_changed`](crate::Launch::keep_changed), for every run.
    pub fn keep_changed(self) -> Self {
        self.keep("changed")
    }

    /// As [`Launch::cwd`](crate::Launch::cwd), for every run: say it where each release of a
    /// service has a directory of its own.
    pub fn cwd(mut self, directory: impl Into<PathBuf>) -> Self {
        self.recovery.cwd = Some(directory.into());
        self
    }

    /// Calls `report` with the id of each run that cannot be taken up, and why. Without this, that is
    /// a `tracing` warning.
    pub fn on_error(mut self, report: impl Fn(&str, &RunError) + Send + Sync + 'static) -> Self {
        self.recovery.on_error = Some(Arc::new(report));
        self
    }

    /// Recovers the runs, and goes on doing so until the runner shuts down: it takes up any that is
    /// interrupted or due, whichever process has started it. A run that waits costs it a few bytes.
    ///
    /// It hosts the runs of the [interpreter](crate::RunnerBuilder::interpreter) too, and none that
    /// was submitted to workers. A runner has one host, so a second call replaces the first.
    pub async fn host(self) -> Result<(), RunError> {
        let shared = self.runner.shared.clone();
        shared.lives.host(Host::new(self.runner, self.recovery)).map_err(Error::into_std)
    }

    async fn adopt_all(self) -> Result<Vec<RunHandle<Value>>> {
        use RunState::{Failed, Interrupted, Pending, Running, Waiting};
        let (Self { runner, recovery }, mut handles) = (self, Vec::new());
        for (row, details) in
            runner.own_runs(vec![Interrupted, Waiting, Pending, Running, Failed]).await?
        {
            if row.state != Failed || details.is_halted() {
                let Some(live) = runner.shared.adopt(&row, recovery.clone())? else { continue };
                if !row.state.is_owned() {
                    handles.push(RunHandle::new(&runner, Held::new(&live)));
                }
                tokio::spawn(runner.shared.clone().wake(live));
            }
        }
        Ok(handles)
    }
}

impl IntoFuture for Recover {
    type Output = Result<Vec<RunHandle<Value>>, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.adopt_all().await.map_err(Error::into_std) })
    }
}
