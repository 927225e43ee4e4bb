//! What a pool of workers needs: runs that are stored for later, and their code.

use super::order::{Order, Origin};
use super::{Runner, Shared, open::Open, watch::Host};
use crate::engine::Workflow;
use crate::record::Details;
use crate::store::{Change, RunQuery, RunRow, Write};
use crate::types::{Error, ErrorKind, Result, RunError, RunInfo, RunState, RuntimeId};
use futures_util::{Stream, stream};

impl Runner {
    /// The workflow that the [interpreter](crate::RunnerBuilder::interpreter) makes of `source`, or
    /// without either the [registered](crate::RunnerBuilder::register) one of this name.
    pub fn workflow(&self, name: &str, source: Option<&str>) -> Result<Workflow, RunError> {
        self.shared.workflow(name, source, None).map_err(Error::into_std)
    }

    /// The most agent calls that [execute in it](crate::RunnerBuilder::concurrency) at a time.
    pub fn concurrency(&self) -> usize {
        self.shared.agents.size
    }

    /// The waiting runs that a decision, a message or the clock lets go on. Without a [scope](Self::scope)
    /// it gives those of every agent runtime.
    pub async fn due(&self) -> Result<Vec<RunInfo>, RunError> {
        let query = RunQuery {
            runtime: self.scope.as_ref().map(ToString::to_string),
            states: Some(vec![RunState::Waiting]),
            ..RunQuery::default()
        };
        let rows =
            self.shared.db.read(move |store| store.runs(&query)).await.map_err(Error::into_std)?;
        let now = self.shared.clock.now();
        let due = |row: &RunRow| Details::of(row).is_ok_and(|it| it.has_news(row, now));
        Ok(rows.into_iter().filter(due).map(RunInfo::of).collect())
    }

    /// Gives each run as it becomes [due](Self::due), and again every five seconds for as long as it
    /// stays so. It ends when the runner shuts down, and replaces its [host](crate::Recover::host).
    pub fn watch_due(&self) -> Result<impl Stream<Item = RunInfo> + Unpin + use<>, RunError> {
        let (relay, mut due) = tokio::sync::mpsc::unbounded_channel();
        let host = Host { relay: Some(relay), ..Host::new(self.clone(), Default::default()) };
        self.shared.lives.host(host).map_err(Error::into_std)?;
        Ok(stream::poll_fn(move |context| due.poll_recv(context)))
    }

    /// Resumes a run if it is interrupted, [enqueued](crate::Launch::enqueue) or [due](Self::due), until it ends or waits,
    /// be it only for the clock. Unlike [`resume`](Self::resume) it leaves a stopped or failed run so, and gives
    /// its error; for a run that waits or has another owner, the error's kind is `Waiting`.
    pub async fn carry_on(&self, id: &str) -> Result<(), RunError> {
        self.shared.carry_on(&self.runtime_id(), id).await.map_err(Error::into_std)
    }
}

impl Shared {
    /// The code of a stored run.
    pub(super) async fn workflow_of(&self, row: &RunRow, details: &Details) -> Result<Workflow> {
        let source = if details.has_source { Some(self.json(row, "source").await?) } else { None };
        self.workflow(&row.workflow, source.as_deref(), Some(&RunInfo::of(row.clone())))
    }

    fn workflow(
        &self,
        name: &str,
        source: Option<&str>,
        run: Option<&RunInfo>,
    ) -> Result<Workflow> {
        if let Some((interpret, source)) = self.interpreter.as_ref().zip(source) {
            return interpret(source, run).map_err(RunError::into_inner);
        }
        self.workflows.get(name).cloned().ok_or_else(|| {
            let message = format_args!("this program has no workflow named {name}; register it");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub(super) async fn enqueue(&self, runtime: &RuntimeId, order: Order) -> Result<RunInfo> {
        let order = Order { enqueues: true, ..order };
        let mut opened = match self.open(runtime, &order).await? {
            Open::Owned(opened) => opened,
            Open::Returned(_) => {
                return self
                    .row(runtime, order.id.as_deref().unwrap_or_default())
                    .await
                    .map(RunInfo::of);
            }
        };
        let waits = opened.prepared.waits;
        let state = if waits { RunState::Waiting } else { RunState::Interrupted };
        // A change is news in itself.
        let changes =
            !order.redo.is_empty() || (order.origin != Origin::Start && order.input.is_some());
        if changes {
            opened.prepared.details.deadline = Some(0);
        }
        opened.prepared.details.enqueued = !waits;
        let (row, details) =
            (opened.taken.ownership.row.clone(), opened.prepared.details.to_json());
        self.db
            .write(Write::Change(row.lease, vec![Change::State(state, details.clone())]))
            .await?;
        opened.taken.ownership.held = false;
        Ok(RunInfo::of(RunRow { state, details, ..row }))
    }
}
