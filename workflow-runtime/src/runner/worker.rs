//! What a pool of workers needs: runs that are stored for later, and other runs' agent calls.

use super::order::{Order, Origin};
use super::{Runner, Shared};
use crate::budget::Ledger;
use crate::gate::Board;
use crate::record::{History, Journal, Replay};
use crate::remote::{self, Away, Outcome, Ticket, is_stopped};
use crate::run::{Control, Details, Run};
use crate::step::{Flight, OnceKeys};
use crate::store::{Change, Halt, RunQuery, RunRow, Write};
use crate::{Budget, Error, ErrorKind, Result, RunError, RunInfo, RunState, RuntimeId};
use crate::{Spend, Workflow};
use futures_util::future::select;
use parking_lot::Mutex;
use std::{future::pending, pin::pin, sync::Arc};
use tokio::time::Instant;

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

    /// The waiting runs that a decision or a deadline lets go on. Without a [scope](Self::scope)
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

    /// Resumes a run if it is interrupted, [enqueued](crate::Launch::enqueue) or [due](Self::due), until it ends or has only people to
    /// wait for. Unlike [`resume`](Self::resume) it leaves a stopped or failed run so, and gives
    /// its error; for a run that waits or has another owner, the error's kind is `Waiting`.
    pub async fn carry_on(&self, id: &str) -> Result<(), RunError> {
        self.shared.carry_on(&self.runtime_id(), id).await.map_err(Error::into_std)
    }

    /// Executes a call that a [`Dispatcher`](crate::Dispatcher) has brought, with the executor of
    /// its run's agent runtime, and leaves the outcome in the store. It gives up if the step is
    /// cancelled or the run is stopped. An error means that it left nothing.
    pub async fn serve(&self, ticket: &Ticket) -> Result<(), RunError> {
        self.shared.serve(ticket).await.map_err(Error::into_std)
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
        let mut opened = self.open(runtime, &order).await?;
        // A run that waits goes on waiting, so that nothing shifts under an approval.
        let waits = opened.prepared.keeps_failures;
        let state = if waits { RunState::Waiting } else { RunState::Interrupted };
        // A fork has no questions to be woken by, and a change is news in itself.
        let changes =
            !order.redo.is_empty() || (order.origin != Origin::Start && order.input.is_some());
        if changes || matches!(order.origin, Origin::Fork(_)) {
            opened.prepared.details.deadline = Some(0);
        }
        opened.prepared.details.enqueued = !waits;
        let (row, details) = (opened.ownership.row.clone(), opened.prepared.details.to_json());
        self.db
            .write(Write::Change(row.lease, vec![Change::State(state, details.clone())]))
            .await?;
        opened.ownership.held = false;
        Ok(RunInfo::of(RunRow { state, details, ..row }))
    }

    async fn serve(self: &Arc<Self>, ticket: &Ticket) -> Result<()> {
        let _permit = self.agents.acquire(0, [0; 6]).await;
        let row = ticket.row(&self.db).await?;
        if is_stopped(&row) {
            return Ok(());
        }
        let run = self.stand_in(row)?;
        let executor = run.runtime.require_executor()?;
        let Some(away) = Away::begin(&run, ticket.clone()).await?.map(Arc::new) else {
            return Ok(());
        };
        let Some(order) = remote::Order::read(&self.db, ticket).await? else { return Ok(()) };
        let flight = Flight::away(&run, &order.step, order.timeout, away.clone());

        let give_up = async {
            away.until_unwanted().await;
            run.control.halt(Halt::Stop);
            pending().await
        };
        let began = Instant::now();
        let call = flight.guard(executor.execute(&order.request, &flight.ctx));
        let reply = select(pin!(call), pin!(give_up)).await.factor_first().0;
        let transcript = std::mem::take(&mut *flight.ctx.transcript());
        let outcome =
            Outcome { reply, transcript, took: began.elapsed(), cut_off: flight.is_cut_off() };
        // Being stopped is no outcome: the run may be resumed, and would be stopped again by it.
        away.finish(Some(outcome).filter(|it| it.reply.is_ok() || !run.control.is_cancelled()))
            .await
    }

    /// Another owner's run, as much as a `StepCtx` needs of it. It stores nothing.
    fn stand_in(self: &Arc<Self>, row: RunRow) -> Result<Arc<Run>> {
        let runtime_id: RuntimeId = row.runtime.parse().map_err(RunError::into_inner)?;
        let control = Arc::<Control>::default();
        Ok(Arc::new(Run {
            shared: self.clone(),
            runtime: self.agent_runtime(&runtime_id)?,
            runtime_id,
            details: Details::of(&row)?,
            number: row.lease.run,
            id: row.id,
            once: OnceKeys::new(&[]),
            gates: Board::default(),
            replay: Mutex::new(Replay::new(History::default(), 1, false)),
            journal: Journal::new(None, control.clone(), 0),
            ledger: Ledger::new(Budget::new(), Spend::default()),
            control,
            keeps_failures: false,
            preview: None,
            width: None,
            findings: Default::default(),
            orders: Default::default(),
            tally: Default::default(),
            working: Default::default(),
            sleeping: Default::default(),
            seats: Default::default(),
        }))
    }
}
