//! What a pool of workers needs: runs that are stored for later, and other runs' agent calls.

use super::order::{Order, Origin};
use super::{Runner, Shared};
use crate::budget::Ledger;
use crate::gate::Board;
use crate::record::{History, Journal, Replay};
use crate::remote::{self, Away, Outcome, Ticket};
use crate::run::{Control, Details, Run};
use crate::step::{Flight, OnceKeys};
use crate::store::{Change, Halt, RunQuery, RunRow, Write};
use crate::{Budget, Error, ErrorKind, Result, RunError, RunInfo, RunState, RuntimeId, Spend};
use futures_util::future::select;
use parking_lot::Mutex;
use std::{future::pending, pin::pin, sync::Arc, time::Duration};
use tokio::time::Instant;

/// How often a worker checks that a call's run has not been stopped.
const CHECK: Duration = Duration::from_secs(1);

impl Runner {
    /// The [registered](crate::RunnerBuilder::register) workflow of this name.
    pub fn workflow(&self, name: &str) -> Option<crate::Workflow> {
        self.shared.workflows.get(name).cloned()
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

    /// Resumes a run if it is interrupted or [due](Self::due), until it ends or has only people to
    /// wait for. Unlike [`resume`](Self::resume) it leaves a stopped or failed run so, and gives
    /// its error; for a run that waits or has another owner, the error's kind is `Waiting`.
    pub async fn carry_on(&self, id: &str) -> Result<(), RunError> {
        self.shared.carry_on(&self.runtime_id(), id).await.map_err(Error::into_std)
    }

    /// Executes a call that a [`Dispatcher`](crate::Dispatcher) has brought, with the executor of
    /// its run's agent runtime, and leaves the outcome in the store. It gives up when `cancelled`
    /// completes or the run is stopped. An error means that it left nothing.
    pub async fn serve(
        &self,
        ticket: &Ticket,
        cancelled: impl Future<Output = ()>,
    ) -> Result<(), RunError> {
        self.shared.serve(ticket, cancelled).await.map_err(Error::into_std)
    }
}

impl Shared {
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
        let (row, details) = (opened.ownership.row.clone(), opened.prepared.details.to_json());
        self.db.write(Write::Change(row.lease, vec![Change::State(state, details)])).await?;
        opened.ownership.held = false;
        Ok(RunInfo::of(RunRow { state, ..row }))
    }

    async fn serve(
        self: &Arc<Self>,
        ticket: &Ticket,
        cancelled: impl Future<Output = ()>,
    ) -> Result<()> {
        let _permit = self.agents.acquire(0, [0; 6]).await;
        let row = ticket.row(&self.db).await?;
        if is_stopped(&row) {
            return Ok(());
        }
        let run = self.stand_in(row)?;
        let executor = run.runtime.require_executor()?;
        let away = Arc::new(Away::begin(&run, ticket.clone()).await?);
        let Some(order) = remote::Order::read(&self.db, ticket).await? else { return Ok(()) };
        let flight = Flight::away(&run, &order.step, order.timeout, away.clone());

        // A run that is stopped while it has no owner has nobody to recall its calls.
        let stopped = async {
            loop {
                tokio::time::sleep(CHECK).await;
                let row = ticket.row(&self.db).await;
                if row.map_or_else(|it| it.kind() == ErrorKind::NotFound, |it| is_stopped(&it)) {
                    break;
                }
            }
        };
        let give_up = async {
            select(pin!(cancelled), pin!(stopped)).await;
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

fn is_stopped(row: &RunRow) -> bool {
    row.state == RunState::Stopped || row.halt == Some(Halt::Stop)
}
