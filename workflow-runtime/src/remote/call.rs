//! The owner's side of an agent step that workers execute.

use super::wire::{
    self, ACTIONS, Action, GRANT, Grant, ORDER, Order, Outcome, POLL, RECALL, REPORT, Report,
};
use super::{Dispatcher, Ticket, heartbeat::Heartbeat, turns};
use crate::engine::step::{ActiveStep, Meter};
use crate::engine::{Remote, RemoteCall, Reply, Request, Run, StepCtx};
use crate::record::{Class, Entry, Step};
use crate::store::Change;
use crate::types::{Error, ErrorKind, Quote, Result};
use futures_util::future::{BoxFuture, Either, select};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{convert::Infallible, future::pending, pin::pin, sync::Arc, time::Duration};

/// A call that has cost this many workers may well be what kills them.
const MOST_LOST: u32 = 5;

/// The workers that a dispatcher reaches.
pub(super) struct Workers(pub Arc<dyn Dispatcher>);

struct Call {
    dispatcher: Arc<dyn Dispatcher>,
    run: Arc<Run>,
    step: Step,
    /// The attempt at the run that first sent the call.
    attempt: u64,
    /// How many tries the step's `retries` has made before this one.
    tries: u32,
    /// Whether the attempt was an earlier one.
    inherited: bool,
    timeout: Option<Duration>,
    /// One for each repair, and for each worker that was lost.
    /// Each has how many lists of actions have been heard.
    tickets: Vec<(Ticket, AtomicUsize)>,
}

/// Why a ticket brought no outcome.
struct Lost {
    cause: Error,
    /// Whether a worker had begun the call.
    begun: bool,
}

impl Remote for Workers {
    fn width(&self, tags: &BTreeMap<String, String>) -> usize {
        self.0.width(tags)
    }

    fn take(&self, active: &mut ActiveStep<'_>, request: &Request) -> Option<Box<dyn RemoteCall>> {
        let (run, step) = (active.run.clone(), active.step.clone());
        // A worker that was only paused would write beside the one that took its place.
        let is_bound =
            step.class == Class::Writing || request.isolated || request.conversation.is_some();
        if is_bound || request.stays_with_run || !self.0.takes(request) {
            return None;
        }
        let earlier = run.with_replay(|replay| replay.history.take_left_in_flight(&step.place));
        active.inherited = earlier.map(|(_, owed)| owed);
        Some(Box::new(Call {
            dispatcher: self.0.clone(),
            attempt: earlier.map_or(run.began, |(attempt, _)| attempt),
            tries: active.plan.tries,
            run,
            step,
            inherited: earlier.is_some(),
            timeout: active.timeout,
            tickets: Vec::new(),
        }))
    }
}

impl RemoteCall for Call {
    fn execute<'a>(
        &'a mut self,
        request: &'a Request,
        quote: Quote,
        ctx: &'a StepCtx,
        meter: &'a Meter,
    ) -> BoxFuture<'a, Result<Reply>> {
        Box::pin(self.send(request, quote, ctx, meter))
    }

    fn clean_up(self: Box<Self>) {
        let names = self.tickets.iter().flat_map(|(ticket, heard)| {
            let lists = (0..heard.load(Relaxed)).map(|list| format!("{ACTIONS}{list}"));
            lists.chain([ORDER.into(), REPORT.into()]).map(|part| ticket.blob(&part))
        });
        let emptied = names.map(|name| Change::Put(name, Vec::new()));
        self.run.journal.note(|batch| batch.changes.extend(emptied));
    }
}

impl Call {
    async fn send(
        &mut self,
        request: &Request,
        quote: Quote,
        ctx: &StepCtx,
        meter: &Meter,
    ) -> Result<Reply> {
        let mut lost = 0;
        loop {
            let again = if self.tries == 0 { String::new() } else { format!(".{}", self.tries) };
            let ticket = Ticket {
                runtime: self.run.runtime_id.to_string(),
                run: self.run.number,
                id: format!(
                    "{}-{}{again}-{}",
                    ctx.idempotency_key(),
                    self.attempt,
                    self.tickets.len()
                ),
            };
            self.tickets.push((ticket.clone(), 0.into()));
            let tried = self.try_once(&ticket, request, ctx, meter).await;
            meter.add_reported_calls();
            let Lost { cause, begun } = match tried? {
                Ok(Outcome { reply, transcript, took, cut_off }) => {
                    ctx.transcript().extend(transcript);
                    self.timeout = self.timeout.map(|left| left.saturating_sub(took));
                    if cut_off {
                        ctx.forfeit();
                    }
                    return reply;
                }
                Err(lost) => lost,
            };
            // An overloaded queue drops calls on their way to a worker, through no fault of theirs.
            lost += u32::from(begun || cause.kind() != ErrorKind::Timeout);
            if cause.kind().is_run_fatal() || ctx.is_cancelled() {
                return Err(cause);
            } else if lost == MOST_LOST {
                return Err(cause.context(format_args!("{lost} workers failed to answer")));
            }
            let why = if begun { "its worker was lost" } else { "no worker began it" };
            ctx.log(format_args!("sending the call again, as {why}: {cause}"));
            ctx.reset_stream();
            let quote = request.quote_after(quote, ctx.cost());
            ctx.reserve_again(quote, request.agent.model.as_deref()).await?;
        }
    }

    async fn try_once(
        &self,
        ticket: &Ticket,
        request: &Request,
        ctx: &StepCtx,
        meter: &Meter,
    ) -> Result<Result<Outcome, Lost>> {
        let recorded = turns::recorded(meter);
        if self.inherited && self.report(ticket).await?.outcome.is_some() {
            return self.conclude(ticket, ctx, meter, Ok(())).await;
        }
        let (step, request) = (self.step.clone(), request.clone());
        let order = Order { step, request, timeout: self.timeout, recorded };
        self.run.journal.note_entry(&Entry::Sent { key: self.step.place.key.clone() });
        self.put(ticket, ORDER, order.encode()?).await?;

        let sent = {
            let (listen, recall) = (self.listen(ticket, ctx, meter), self.recall(ticket, ctx));
            let (listen, recall) = (pin!(listen), pin!(recall));
            match select(pin!(self.deliver(ticket, ctx)), select(listen, recall)).await {
                Either::Left((sent, _)) => sent?,
                Either::Right((fault, _)) => match fault.factor_first().0? {},
            }
        };
        if sent.is_err() {
            // A worker reports before it reads the order. So if there is no report after this, the
            // call never begins, even on a worker that was only paused.
            self.withdraw(ticket).await?;
        }
        self.conclude(ticket, ctx, meter, sent).await
    }

    /// Hears the rest. A worker may have left its reply and only then been lost.
    async fn conclude(
        &self,
        ticket: &Ticket,
        ctx: &StepCtx,
        meter: &Meter,
        sent: Result<()>,
    ) -> Result<Result<Outcome, Lost>> {
        let report = self.report(ticket).await?;
        self.hear(ticket, ctx, meter).await?;
        report.actions.into_iter().for_each(|action| _ = enter(action, ctx, meter));
        if report.begun && report.outcome.is_none() {
            // Nobody knows what it spent.
            ctx.forfeit();
        }
        let cause = || sent.err().unwrap_or_else(|| Error::msg("it left no reply"));
        Ok(report.outcome.ok_or_else(|| Lost { cause: cause(), begun: report.begun }))
    }

    /// Waits until a worker is done with the ticket. The inner error says how it was lost.
    async fn deliver(&self, ticket: &Ticket, ctx: &StepCtx) -> Result<Result<()>> {
        let (db, mut heartbeat) = (&self.run.services.db, Heartbeat::default());
        let mut send = self.dispatcher.send(ticket);
        let sent = loop {
            match select(&mut send, pin!(heartbeat.read_later(db, ticket))).await {
                Either::Left((sent, _)) => break sent,
                Either::Right((read, _)) => read?,
            }
        };
        if sent.is_err() {
            heartbeat.read(db, ticket).await?;
            while heartbeat.beats() && !ctx.is_cancelled() {
                if self.report(ticket).await?.outcome.is_some() {
                    return Ok(Ok(()));
                }
                heartbeat.read_later(db, ticket).await?;
            }
        }
        Ok(sent)
    }

    async fn report(&self, ticket: &Ticket) -> Result<Report> {
        Ok(wire::read(&self.run.services.db, ticket, REPORT).await?.unwrap_or_default())
    }

    /// Enters the actions that are new. If the last asks for more of the budget, it gives that.
    async fn hear(&self, ticket: &Ticket, ctx: &StepCtx, meter: &Meter) -> Result<Option<Wanted>> {
        let (db, mut wanted) = (&self.run.services.db, None);
        let Some((_, heard)) = self.tickets.last() else { return Ok(None) };
        let next = || format!("{ACTIONS}{}", heard.load(Relaxed));
        while let Some(actions) = wire::read::<Vec<Action>>(db, ticket, &next()).await? {
            let list = heard.fetch_add(1, Relaxed) + 1;
            for action in actions {
                // Only text can come while the worker waits, unless that is for a top-up.
                let is_text = matches!(action, Action::Text(..));
                let is_open = |it: &Wanted| is_text || matches!(it.1, Reservation::TopUp(..));
                let asked = enter(action, ctx, meter).map(|reservation| (list, reservation));
                wanted = asked.or(wanted.filter(is_open));
            }
        }
        Ok(wanted)
    }

    /// Hears the worker as it goes, and answers its requests for more of the budget.
    async fn listen(&self, ticket: &Ticket, ctx: &StepCtx, meter: &Meter) -> Result<Infallible> {
        loop {
            tokio::time::sleep(POLL).await;
            if let Some((list, reservation)) = self.hear(ticket, ctx, meter).await? {
                let granted = match reservation {
                    Reservation::Again(quote, model) => {
                        ctx.reserve_again(quote, model.as_deref()).await
                    }
                    Reservation::TopUp(quote, model) => ctx.0.host.top_up(quote, &model).await,
                };
                let grant: Grant = (list, granted);
                self.put(ticket, GRANT, serde_json::to_vec(&grant)?).await?;
            }
        }
    }

    /// Passes on the step's cancellation.
    async fn recall(&self, ticket: &Ticket, ctx: &StepCtx) -> Result<Infallible> {
        ctx.cancelled().await;
        // This fails for an owner that has been replaced, whose successor still wants the call.
        self.withdraw(ticket).await?;
        self.dispatcher.cancel(ticket).await?;
        pending().await
    }

    /// Keeps a worker from beginning the call, and has one that has begun give it up.
    async fn withdraw(&self, ticket: &Ticket) -> Result<u64> {
        let order = Change::Put(ticket.blob(ORDER), Vec::new());
        let recall = Change::Put(ticket.blob(RECALL), b"true".into());
        self.run.journal.write(|batch| batch.changes.extend([order, recall])).await
    }

    async fn put(&self, ticket: &Ticket, part: &str, bytes: Vec<u8>) -> Result<u64> {
        let put = Change::Put(ticket.blob(part), bytes);
        self.run.journal.write(|batch| batch.changes.push(put)).await
    }
}

/// A request for more of the budget, with the number of lists up to its own.
type Wanted = (usize, Reservation);

enum Reservation {
    Again(Quote, Option<String>),
    TopUp(Quote, String),
}

/// Does for the step what its executor has done on the worker. It gives a reservation to make.
fn enter(action: Action, ctx: &StepCtx, meter: &Meter) -> Option<Reservation> {
    match action {
        Action::Reserve(quote, model) => return Some(Reservation::Again(quote, model)),
        Action::TopUp(quote, model) => return Some(Reservation::TopUp(quote, model)),
        Action::Log(text) => ctx.log(text),
        Action::Charge(usage, cost) => ctx.charge(usage, cost),
        Action::Forfeit => ctx.forfeit(),
        Action::AtRisk(most) => meter.limit_risk(most),
        Action::Text(is_stale, text) => {
            if is_stale {
                ctx.reset_stream();
            }
            ctx.stream(&text);
        }
        Action::Turn(..) | Action::Call(..) => turns::record(meter, action),
    }
    None
}
