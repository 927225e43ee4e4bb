//! The owner's side of an agent step that workers execute.

use super::parcel::{self, Deed, GRANT, Grant, ORDER, Order, POLL, RECALL, REPORT, Report};
use super::{Dispatcher, Outcome, Ticket, pulse::Pulse};
use crate::record::{Class, Entry, Step};
use crate::run::Run;
use crate::store::Change;
use crate::{Error, ErrorKind, Quote, Reply, Request, Result, StepCtx, step::Leaf};
use futures_util::future::{Either, select};
use std::{convert::Infallible, future::pending, pin::pin, sync::Arc, time::Duration};

/// A call that has cost this many workers may well be what kills them.
const MOST_LOST: u32 = 5;

pub(crate) struct Errand {
    dispatcher: Arc<dyn Dispatcher>,
    run: Arc<Run>,
    step: Step,
    /// The attempt at the run that first sent the call.
    attempt: u64,
    /// Whether that was an earlier one.
    inherited: bool,
    timeout: Option<Duration>,
    /// One for each repair, and for each worker that was lost.
    tickets: Vec<Ticket>,
}

/// Why a ticket brought no outcome.
struct Lost {
    cause: Error,
    /// Whether a worker had begun the call.
    begun: bool,
}

impl Errand {
    /// Takes charge of the step, with its time limit, if a worker is to execute it.
    pub fn of(leaf: &mut Leaf<'_>, request: &Request) -> Option<Self> {
        let (run, step) = (leaf.run.clone(), &leaf.step);
        // A worker that was only paused would write beside the one that took its place.
        let bound =
            step.class == Class::Writing || request.isolated || request.conversation.is_some();
        let dispatcher = run.shared.dispatcher.clone().filter(|it| !bound && it.takes(request))?;
        let replay = run.replay.lock();
        let (earlier, began) = (replay.history.left_in_flight(&step.place), replay.began);
        drop(replay);
        leaf.inherited = earlier.map(|(_, owed)| owed);
        Some(Self {
            dispatcher,
            run,
            step: step.clone(),
            attempt: earlier.map_or(began, |(attempt, _)| attempt),
            inherited: earlier.is_some(),
            timeout: leaf.timeout.take(),
            tickets: Vec::new(),
        })
    }

    /// Stands for one [`Executor::execute`](crate::Executor::execute).
    pub async fn execute(
        &mut self,
        request: &Request,
        quote: Quote,
        ctx: &StepCtx,
    ) -> Result<Reply> {
        let mut lost = 0;
        loop {
            let ticket = Ticket {
                runtime: self.run.runtime_id.to_string(),
                run: self.run.number,
                id: format!("{}-{}-{}", ctx.idempotency_key(), self.attempt, self.tickets.len()),
            };
            self.tickets.push(ticket.clone());
            let Lost { cause, begun } = match self.try_once(&ticket, request, ctx).await? {
                Ok(Outcome { reply, transcript, took, cut_off }) => {
                    ctx.transcript().extend(transcript);
                    self.timeout = self.timeout.map(|left| left.saturating_sub(took));
                    if cut_off {
                        ctx.release(true);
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
            ctx.reserve_again(quote, request.agent.model.as_deref()).await?;
        }
    }

    /// Empties the step's parcels, once its outcome is in the record.
    pub fn tidy(self) {
        let names = self.tickets.iter().flat_map(|it| [it.blob(ORDER), it.blob(REPORT)]);
        let emptied = names.map(|name| Change::Put(name, Vec::new()));
        self.run.journal.note(|batch| batch.changes.extend(emptied));
    }

    async fn try_once(
        &self,
        ticket: &Ticket,
        request: &Request,
        ctx: &StepCtx,
    ) -> Result<Result<Outcome, Lost>> {
        let mut heard = 0;
        if self.inherited
            && let Some(outcome) = self.hear(ticket, ctx, &mut heard).await?.outcome
        {
            return Ok(Ok(outcome));
        }
        let order =
            Order { step: self.step.clone(), request: request.clone(), timeout: self.timeout };
        self.run.journal.note_entry(&Entry::Sent { key: self.step.place.key.clone() });
        self.put(ticket, ORDER, order.encode()?).await?;

        let sent = {
            let (grant, recall) = (self.grant(ticket, ctx, &mut heard), self.recall(ticket, ctx));
            let (grant, recall) = (pin!(grant), pin!(recall));
            match select(pin!(self.deliver(ticket, ctx)), select(grant, recall)).await {
                Either::Left((sent, _)) => sent?,
                Either::Right((fault, _)) => match fault.factor_first().0? {},
            }
        };
        if sent.is_err() {
            // A worker reports before it reads the order. So if there is no report after this, the
            // call never begins, even on a worker that was only paused.
            self.withdraw(ticket).await?;
        }
        // A worker may have left its reply and only then been lost.
        let report = self.hear(ticket, ctx, &mut heard).await?;
        if report.begun && report.outcome.is_none() {
            // Nobody knows what it spent.
            ctx.release(true);
        }
        let cause = || sent.err().unwrap_or_else(|| Error::msg("it left no reply"));
        Ok(report.outcome.ok_or_else(|| Lost { cause: cause(), begun: report.begun }))
    }

    /// Waits until a worker is done with the ticket. The inner error says how it was lost.
    async fn deliver(&self, ticket: &Ticket, ctx: &StepCtx) -> Result<Result<()>> {
        let (db, mut pulse) = (&self.run.shared.db, Pulse::default());
        let mut send = self.dispatcher.send(ticket);
        let sent = loop {
            match select(&mut send, pin!(pulse.read_later(db, ticket))).await {
                Either::Left((sent, _)) => break sent,
                Either::Right((read, _)) => read?,
            }
        };
        if sent.is_err() {
            pulse.read(db, ticket).await?;
            while pulse.beats() && !ctx.is_cancelled() {
                if self.report(ticket).await?.outcome.is_some() {
                    return Ok(Ok(()));
                }
                pulse.read_later(db, ticket).await?;
            }
        }
        Ok(sent)
    }

    async fn report(&self, ticket: &Ticket) -> Result<Report> {
        Ok(parcel::read(&self.run.shared.db, ticket, REPORT).await?.unwrap_or_default())
    }

    /// Reads the worker's report, and enters the deeds that are new.
    async fn hear(&self, ticket: &Ticket, ctx: &StepCtx, heard: &mut usize) -> Result<Report> {
        let report = self.report(ticket).await?;
        for deed in report.deeds.iter().skip(*heard) {
            match deed {
                Deed::Log(text) => ctx.log(text),
                Deed::Charge(usage, cost) => ctx.charge(*usage, *cost),
                Deed::Forfeit => ctx.forfeit(),
                Deed::Reserve(..) => {}
            }
            *heard += 1;
        }
        Ok(report)
    }

    /// Answers the worker's requests for more of the budget.
    async fn grant(&self, ticket: &Ticket, ctx: &StepCtx, heard: &mut usize) -> Result<Infallible> {
        if !super::is_capped(&self.run) {
            return pending().await;
        }
        let mut answered = 0;
        loop {
            tokio::time::sleep(POLL).await;
            let Report { deeds, outcome, .. } = self.hear(ticket, ctx, heard).await?;
            if let (Some(Deed::Reserve(quote, model)), None) = (deeds.last(), outcome)
                && deeds.len() > answered
            {
                answered = deeds.len();
                let grant: Grant = (answered, ctx.reserve_again(*quote, model.as_deref()).await);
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
