//! A step while it executes: its intent, its time limit, its cancellation and its bill.

use super::{Leaf, StepCtx};
use crate::fanout::Reins;
use crate::record::{Answer, Class, Entry, Finished, Step};
use crate::remote::Away;
use crate::run::{Counted, Run};
use crate::store::Change;
use crate::{Error, ErrorKind, Event, Quote, Result, StepInfo, clock};
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Either, select};
use std::future::{pending, poll_fn};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};
use tracing::{Instrument, Span};

/// How long a step that watches for cancellation gets to clean up.
const GRACE: Duration = Duration::from_secs(10);

const NOTICEABLE: Duration = Duration::from_millis(250);

pub(crate) struct Flight {
    pub ctx: StepCtx,
    started: u64,
    timeout: Option<Duration>,
    reins: Option<Arc<Reins>>,
    /// Whether a result that comes after cancellation still counts.
    has_effects: bool,
    /// Whether the body came to its own end, so that its bill is complete.
    returned: AtomicBool,
    span: Span,
    _working: Counted,
}

impl Leaf<'_> {
    /// Checks that the step may start, and stores its intent. An agent brings its quote.
    pub async fn take_off(&mut self, agent: Option<(Quote, Option<&str>)>) -> Result<Flight> {
        let run = self.run.clone();
        if let Some(hold) = &run.shared.under_test {
            hold().await;
        }
        let reins = self.ctx.path.leash.as_ref().map(|leash| leash.reins.clone());
        if let Some(reins) = &reins {
            self.executing = Some(reins.enter().await);
        }
        run.admit().map_err(|error| self.refuse(error))?;
        let mut flight = Flight {
            ctx: StepCtx::new(run.clone(), &self.step, None),
            started: 0,
            timeout: self.timeout,
            reins,
            has_effects: matches!(self.step.class, Class::Writing | Class::Once),
            returned: AtomicBool::new(true),
            span: Span::none(),
            _working: run.working.count(),
        };
        if let Some((quote, model)) = agent.filter(|_| self.inherited.is_none()) {
            let reserved = flight.ctx.reserve(1, quote, model).await;
            reserved.and_then(|()| run.admit()).map_err(|error| self.refuse(error))?;
        }

        run.journal.confirm_ownership().await.map_err(|error| self.refuse(error))?;
        self.check_approval().await?;

        self.inherited.into_iter().for_each(|owed| flight.ctx.inherit(owed));
        flight.started = run.shared.clock.now();
        let (at, owed) = (flight.started, flight.ctx.owed());
        let intent = || Entry::Started { step: self.step.clone(), at, owed };
        run.notify(|| Event::StepStarted { step: StepInfo::of(&self.step), at: clock::time(at) });
        if self.once.is_some() || (agent.is_some() && run.ledger.is_strict) {
            let intent = intent();
            let stored = run.journal.write(|batch| {
                batch.changes.extend(mem::take(&mut self.decided).into_iter().map(Change::Close));
                let number = batch.append(&intent);
                self.once.iter_mut().for_each(|once| once.begin(number));
            });
            stored.await.map_err(|error| self.refuse(error))?;
        } else {
            if agent.is_some() {
                run.journal.note_entry(&intent());
            }
            self.close_questions();
        }
        self.span = crate::trace::step(&run, &self.step, self.why, agent.map(|(_, model)| model));
        flight.span = self.span.clone();
        flight.ctx.count_agent();
        flight.returned = AtomicBool::new(false);
        Ok(flight)
    }

    /// Awaits a `#[step]`'s body, and stores that it has begun if it takes long enough to be seen.
    pub fn watch<'a, T: 'a>(
        &'a self,
        flight: &'a Flight,
        mut body: BoxFuture<'a, T>,
    ) -> impl Future<Output = T> + 'a {
        let (step, mut timer, mut is_stored) = (&self.step, None, self.once.is_some());
        poll_fn(move |cx| {
            let polled = body.as_mut().poll(cx);
            if polled.is_pending() && !is_stored {
                let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(NOTICEABLE)));
                is_stored = timer.as_mut().poll(cx).is_ready();
                if is_stored {
                    let entry = Entry::Underway { step: step.clone(), at: flight.started };
                    flight.ctx.run().journal.note_entry(&entry);
                }
            }
            polled
        })
    }

    pub fn close_questions(&mut self) {
        if !self.decided.is_empty() {
            let closes = mem::take(&mut self.decided).into_iter().map(Change::Close);
            self.run.journal.note(|batch| batch.changes.extend(closes));
        }
    }

    /// The entry for a flight, still without its outcome.
    pub fn bill(&self, flight: Flight) -> Finished {
        let (ctx, started) = (flight.ctx.clone(), flight.started);
        drop(flight);
        let (spend, usage, cost) = ctx.total();
        let blank = self.blank();
        Finished {
            micros: blank.started.saturating_sub(started),
            started,
            spend,
            usage,
            cost,
            ..blank
        }
    }

    pub async fn land<T>(&mut self, flight: Flight, outcome: Result<(Answer, T)>) -> Result<T> {
        self.store(self.bill(flight), outcome, None).await.map(|(_, value)| value)
    }
}

impl Flight {
    /// A call on a worker.
    pub fn away(run: &Arc<Run>, step: &Step, timeout: Option<Duration>, away: Arc<Away>) -> Self {
        Self {
            ctx: StepCtx::new(run.clone(), step, Some(away)),
            started: 0,
            timeout,
            reins: None,
            has_effects: false,
            returned: AtomicBool::new(false),
            span: Span::none(),
            _working: run.working.count(),
        }
    }

    pub fn is_cut_off(&self) -> bool {
        !self.returned.load(Relaxed)
    }

    /// Runs the body until it ends, panics, times out or is cancelled.
    pub async fn guard<T>(&self, body: impl Future<Output = Result<T>>) -> Result<T> {
        // A stop that came while the intent was being stored must not leave the step in doubt.
        let control = &self.ctx.run().control;
        if control.is_cancelled() {
            self.returned.store(true, Relaxed);
            return Err(control.cancelled().await.not_performed());
        }
        let body = AssertUnwindSafe(body.instrument(self.span.clone())).catch_unwind();
        let body = pin!(body.map(|it| it.unwrap_or_else(|panic| Err(Error::panicked(panic)))));
        let (error, body) = match select(body, pin!(self.cut_off())).await {
            Either::Left((outcome, _)) => {
                self.returned.store(true, Relaxed);
                return outcome;
            }
            Either::Right(cut_off) => cut_off,
        };
        if !self.ctx.cancel() {
            return Err(error);
        }
        match tokio::time::timeout(GRACE, body).await {
            // Anything else that it returns now may be half done, and is safe to do again.
            Ok(Ok(value)) if self.has_effects => Ok(value),
            Ok(Err(own)) if own.is_not_performed() => Err(error.not_performed()),
            _ => Err(error),
        }
    }

    async fn cut_off(&self) -> Error {
        let timeout = async {
            let Some(limit) = self.timeout else { return pending().await };
            Box::pin(tokio::time::sleep(limit)).await;
            Error::new(ErrorKind::Timeout, format_args!("timed out after {limit:?}"))
        };
        let unwanted = async {
            let reins = self.reins.as_ref().filter(|_| !self.has_effects);
            let Some(reins) = reins else { return pending().await };
            Box::pin(reins.cut.cancelled()).await;
            Error::new(ErrorKind::Skipped, "cancelled, because nothing waits for it any more")
        };
        let own = async { select(pin!(timeout), pin!(unwanted)).await.factor_first().0 };
        select(pin!(self.ctx.run().control.cancelled()), pin!(own)).await.factor_first().0
    }
}

impl Drop for Flight {
    fn drop(&mut self) {
        let cut_off = self.is_cut_off();
        if cut_off {
            self.ctx.cancel();
        }
        self.ctx.release(cut_off);
    }
}
