//! A worker's side of an agent call: where its `StepCtx` sends what the owner must hear.

use super::Ticket;
use super::wire::{self, ACTIONS, Action, GRANT, Grant, HEARTBEAT, Outcome, POLL, RECALL, REPORT};
use super::wire::{Recorded, Report};
use crate::engine::agent::Turns;
use crate::engine::step::{Host, RunView};
use crate::engine::{AgentRuntime, Services, StepCtx};
use crate::record::Details;
use crate::store::{Halt, RunQuery, RunRow, Write, db::Db};
use crate::types::{Error, ErrorKind, Event, Hash, Quote, Result, RunState, Usage, Usd};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use std::sync::{Arc, atomic::AtomicU32};
use std::{mem, time::Duration};

/// How often a worker checks that a call is still wanted. Every other time it also raises its heartbeat.
const CHECK: Duration = Duration::from_secs(1);

pub(super) struct WorkerLink {
    db: Arc<Db>,
    services: Arc<Services>,
    runtime: Arc<AgentRuntime>,
    row: RunRow,
    details: Details,
    ticket: Ticket,
    /// What the owner has yet to be told, and how many lists of that have been left.
    actions: Mutex<(Vec<Action>, usize)>,
    /// With the cost so far.
    pub recorded: Mutex<Recorded>,
    /// The index of the next tool call.
    pub next_call: AtomicU32,
}

impl Host for WorkerLink {
    fn run(&self) -> RunView<'_> {
        let Self { row, details, runtime, services, .. } = self;
        RunView { id: &row.id, number: row.lease.run, details, runtime, services }
    }

    fn instance(&self) -> (Hash, u64) {
        (Hash::of_bytes(self.ticket.id().as_bytes()), 1)
    }

    fn log(&self, text: String) {
        self.tell(Action::Log(text));
    }

    fn notify(&self, event: Event) {
        if let Ok(runtime) = self.row.runtime.parse() {
            self.services
                .observers
                .iter()
                .for_each(|observer| observer(&runtime, &self.row.id, &event));
        }
    }

    fn remember<'a>(&'a self, _: &'a str, _: &'a str) -> BoxFuture<'a, Result<String>> {
        Box::pin(async {
            Err(Error::invalid("a call on a worker cannot remember anything for its run"))
        })
    }

    fn charge(&self, usage: Usage, cost: Option<Usd>) {
        let so_far = &mut self.recorded.lock().cost;
        *so_far = cost.map(|cost| cost + so_far.unwrap_or_default()).or(*so_far);
        self.tell(Action::Charge(usage, cost));
    }

    fn cost(&self) -> Option<Usd> {
        self.recorded.lock().cost
    }

    fn forfeit(&self) {
        self.tell(Action::Forfeit);
    }

    fn reserve_again<'a>(
        &'a self,
        quote: Quote,
        model: Option<&'a str>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.reserve(Action::Reserve(quote, model.map(Into::into))))
    }

    fn top_up<'a>(&'a self, quote: Quote, model: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.reserve(Action::TopUp(quote, model.into())))
    }

    fn turns(&self) -> Option<&dyn Turns> {
        Some(self)
    }
}

impl WorkerLink {
    /// The owner must know whether a call that it loses had reached a worker, and begun to spend.
    /// Gives `None` if the call has been answered: a queue that loses its state hands it out again.
    pub async fn begin(
        services: Arc<Services>,
        runtime: Arc<AgentRuntime>,
        row: RunRow,
        ticket: Ticket,
    ) -> Result<Option<Self>> {
        let (db, details) = (services.db.clone(), Details::of(&row)?);
        match wire::read::<Report>(&db, &ticket, REPORT).await? {
            Some(Report { outcome: Some(_), .. }) => return Ok(None),
            Some(_) => return Err(Error::msg("another worker has begun this call")),
            None => {}
        }
        let (actions, recorded, next_call) = Default::default();
        let link =
            Self { db, services, runtime, row, details, ticket, actions, recorded, next_call };
        link.report(Report { begun: true, ..Report::default() }).await?;
        Ok(Some(link))
    }

    pub fn tell(&self, action: Action) {
        self.actions.lock().0.push(action);
    }

    /// Leaves the actions so far, in the order of the calls of this. It gives how many lists there are.
    pub fn flush(&self) -> BoxFuture<'static, Result<usize>> {
        let (actions, lists) = &mut *self.actions.lock();
        let (run, name) = (self.ticket.run, self.ticket.blob(&format!("{ACTIONS}{lists}")));
        *lists += 1;
        let bytes = serde_json::to_vec(&mem::take(actions)).expect("actions are plain data");
        let (left, lists) =
            (self.db.write_then(Write::Leave { run, name, bytes }, |it| it), *lists);
        Box::pin(async move { left.await.map(|_| lists) })
    }

    /// Passes on the text that the executor streams. It ends only on a fault.
    pub async fn relay(&self, ctx: &StepCtx) -> Error {
        loop {
            tokio::time::sleep(POLL).await;
            if self.tell_text(ctx)
                && let Err(error) = self.flush().await
            {
                return error;
            }
        }
    }

    /// Gives whether there was any.
    pub fn tell_text(&self, ctx: &StepCtx) -> bool {
        let (is_stale, text) = ctx.0.text.lock().take_news();
        let is_news = is_stale || !text.is_empty();
        is_news.then(|| self.tell(Action::Text(is_stale, text))).is_some()
    }

    /// Waits for the run's owner, or for the next one, to reserve another model call.
    async fn reserve(&self, request: Action) -> Result<()> {
        if !super::is_capped(&self.details) {
            return Ok(());
        }
        self.tell(request);
        let asked = self.flush().await?;
        loop {
            tokio::time::sleep(POLL).await;
            let grant = wire::read::<Grant>(&self.db, &self.ticket, GRANT).await?;
            if let Some((_, answer)) = grant.filter(|(answered, _)| *answered == asked) {
                return answer;
            }
        }
    }

    /// Keeps up the call's heartbeat, and completes once nobody wants the call.
    pub async fn until_unwanted(&self) {
        for checks in 1_u64.. {
            tokio::time::sleep(CHECK).await;
            if checks % 2 == 0 {
                let (run, name) = (self.ticket.run, self.ticket.blob(HEARTBEAT));
                let bytes = checks.to_string().into_bytes();
                self.db.submit(Write::Leave { run, name, bytes }, false, drop);
            }
            let recalled = wire::read(&self.db, &self.ticket, RECALL).await;
            // A run that is stopped while it has no owner has nobody to recall its calls.
            let stopped = match self.ticket.row(&self.db).await {
                Ok(row) => is_stopped(&row),
                Err(error) => error.kind() == ErrorKind::NotFound,
            };
            if stopped || matches!(recalled, Ok(Some(true))) {
                return;
            }
        }
    }

    pub async fn finish(&self, outcome: Option<Outcome>) -> Result<()> {
        let actions = mem::take(&mut self.actions.lock().0);
        self.report(Report { begun: true, actions, outcome }).await
    }

    async fn report(&self, report: Report) -> Result<()> {
        let bytes = serde_json::to_vec(&report)?;
        let (run, name) = (self.ticket.run, self.ticket.blob(REPORT));
        self.db.write(Write::Leave { run, name, bytes }).await.map(drop)
    }
}

impl Ticket {
    /// The run that the call belongs to.
    pub(crate) async fn row(&self, db: &Db) -> Result<RunRow> {
        let (numbers, runtime) = (Some(vec![self.run]), Some(self.runtime.clone()));
        let query = RunQuery { numbers, runtime, ..RunQuery::default() };
        let row = db.read(move |store| store.runs(&query)).await?.pop();
        row.ok_or_else(|| Error::new(ErrorKind::NotFound, "the worker's store lacks the run"))
    }
}

pub(crate) fn is_stopped(row: &RunRow) -> bool {
    row.state == RunState::Stopped || row.halt == Some(Halt::Stop)
}
