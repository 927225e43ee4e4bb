//! What the body of a step, or an executor, can see.

use crate::record::{Entry, Hash, Step};
use crate::remote::Away;
use crate::run::Run;
use crate::{Error, ErrorKind, Event, Quote, Result, Spend, Usage, Usd};
use parking_lot::Mutex;
use serde_json::{Value, json};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{any, fmt, mem, sync::Arc, task::Poll, time::Duration};
use tokio::sync::Notify;

/// The context of one executing step. It cannot start other steps. Clones are cheap.
#[derive(Clone)]
pub struct StepCtx(Arc<Inner>);

struct Inner {
    run: Arc<Run>,
    key: Arc<str>,
    request: Hash,
    /// The name and key of a `once` step.
    once: Option<(Arc<str>, Arc<str>)>,
    /// Set on a worker, which does not own the run.
    away: Option<Arc<Away>>,
    meter: Mutex<Meter>,
    transcript: Mutex<Vec<Value>>,
    cancelled: AtomicBool,
    watched: AtomicBool,
    cancel: Notify,
}

#[derive(Default)]
struct Meter {
    usage: Usage,
    cost: Option<Usd>,
    spent: Spend,
    reserved: Spend,
    /// Whether the record lacks a charge, and whether it may for now; see [`StepCtx::metered`].
    unnoted: bool,
    deferring: bool,
}

impl StepCtx {
    /// Reports progress.
    pub fn log(&self, message: impl fmt::Display) {
        if let Some(away) = &self.0.away {
            return away.log(message.to_string());
        }
        let entry = Entry::Log { key: self.0.key.clone(), text: message.to_string(), after: None };
        self.0.run.journal.note_entry(&entry);
        self.0.run.announce(0, || entry);
    }

    /// The value of this type that the run's [`AgentRuntime`](crate::AgentRuntime), or else the
    /// [runner](crate::RunnerBuilder::provide), was given.
    pub fn get<X: Send + Sync + 'static>(&self) -> Result<&X> {
        let run = &self.0.run;
        run.runtime.resources.get().or_else(|| run.shared.resources.get()).ok_or_else(|| {
            let name = any::type_name::<X>();
            let message = format_args!("no `{name}` was given to `Runner::builder().provide(..)`");
            Error::new(ErrorKind::NotFound, message).not_performed()
        })
    }

    /// The step's key within its run.
    pub fn key(&self) -> &str {
        &self.0.key
    }

    /// The run's id.
    pub fn run_id(&self) -> &str {
        &self.0.run.id
    }

    /// 32 hexadecimal digits for a service that can tell a repeated request. They are the same each
    /// time that this step tries this request, and differ for every other step, run and store. A
    /// `once` step's depend only on its name and key, and forks share them.
    pub fn idempotency_key(&self) -> String {
        let Inner { run, key, request, once, .. } = &*self.0;
        let family = Hash::of_bytes(run.details.nonce.as_bytes());
        match once {
            Some((name, key)) => family.then(&[name.as_bytes(), key.as_bytes()]),
            None => family.then(&[&run.number.to_le_bytes(), key.as_bytes(), &request.0]),
        }
        .short_hex()
    }

    /// 32 hexadecimal digits that no other run has, in any store. A fork has its own, and so
    /// does a call on a worker, as that outlives the attempt that sent it.
    pub fn run_fingerprint(&self) -> String {
        if let Some(away) = &self.0.away {
            return Hash::of_bytes(away.ticket.id().as_bytes()).short_hex();
        }
        let run = &self.0.run;
        Hash::of_bytes(run.details.nonce.as_bytes()).then(&[&run.number.to_le_bytes()]).short_hex()
    }

    /// A number that is 1 until the run is first resumed or forked, and higher each time after. It
    /// tells what this attempt at the run has started from what an earlier one left behind.
    pub fn epoch(&self) -> u64 {
        self.0.run.replay.lock().began
    }

    /// The value that the run has under `name`, which is `value` if it had none. It is stored
    /// before it is given out, holds across resumes and edits, and is inherited by forks.
    pub async fn remember(&self, name: &str, value: &str) -> Result<String> {
        if self.0.away.is_some() {
            return Err(Error::invalid("a call on a worker cannot remember anything for its run"));
        }
        let run = &self.0.run;
        let value = run.remember(name, value);
        // A step that finds the value waits too, since its write may still be in the queue.
        run.journal.write(|_| ()).await.map(|_| value)
    }

    /// Completes when the step has timed out or its run is stopped.
    ///
    /// A step that never awaits this is simply dropped then. One that does gets ten seconds to
    /// clean up and return an error.
    pub async fn cancelled(&self) {
        self.0.watched.store(true, SeqCst);
        let cancel = self.0.cancel.notified();
        if !self.is_cancelled() {
            cancel.await;
        }
    }

    /// Whether the step has been cancelled, for work on another thread to check.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.load(SeqCst)
    }

    /// Adds tokens, and their cost if it is known, to the step's bill and the run's spend.
    pub fn charge(&self, usage: Usage, cost: Option<Usd>) {
        self.0.away.iter().for_each(|away| away.charge(usage, cost));
        let spent = Spend { agents: 0, tokens: usage.total(), usd: cost.unwrap_or_default() };
        let mut meter = self.0.meter.lock();
        meter.usage = meter.usage + usage;
        meter.cost = cost.map(|cost| cost + meter.cost.unwrap_or_default()).or(meter.cost);
        let owed = meter.spent + meter.reserved;
        self.spend(&mut meter, spent);
        meter.unnoted |= meter.spent + meter.reserved != owed;
        if !meter.deferring {
            drop(meter);
            self.note_charges();
        }
    }

    /// Polls an agent's work. What it charges is noted when it next waits, and not at all if it
    /// ends first, as most calls do: their outcome has the bill.
    pub(crate) fn metered<T>(&self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        self.0.meter.lock().deferring = true;
        let polled = poll();
        if polled.is_pending() {
            self.note_charges();
        }
        polled
    }

    /// Puts the charges so far in the record, so that they count even after a crash.
    pub(crate) fn note_charges(&self) {
        let mut meter = self.0.meter.lock();
        meter.deferring = false;
        if mem::take(&mut meter.unnoted) {
            let owed = meter.spent + meter.reserved;
            self.0.run.journal.note_entry(&Entry::Owed { key: self.0.key.clone(), owed });
        }
    }

    /// Counts what is left of the reservation as spent, for a request that was cut off and whose
    /// cost nobody knows. Another request then needs [`reserve_again`](Self::reserve_again).
    pub fn forfeit(&self) {
        self.0.away.iter().for_each(|away| away.forfeit());
        self.release(true);
    }

    /// Whether the run has a cap on dollars, so that a call must keep to its [`Quote`].
    pub fn has_dollar_cap(&self) -> bool {
        self.0.run.details.budget.usd.is_some()
    }

    /// Adds to an agent step's [transcript](crate::Runner::transcript), which is stored when the
    /// step ends, however it ends. The usual roles are `reasoning`, `assistant`, `call` (with the
    /// tool's name, and its arguments as the text) and `tool` (its result). The goal and the final
    /// reply are there already.
    pub fn transcribe(&self, role: &str, name: Option<&str>, text: &str) {
        self.transcript().push(json!({ "role": role, "name": name, "text": text }));
    }

    pub(crate) fn transcript(&self) -> parking_lot::MutexGuard<'_, Vec<Value>> {
        self.0.transcript.lock()
    }

    /// Tells progress displays that an executor is waiting before it calls `model` again.
    pub fn backing_off(&self, model: impl fmt::Display, wait: Duration) {
        let key = self.0.key.clone();
        self.0.run.notify(|| Event::BackingOff { key, model: model.to_string(), wait });
    }

    pub(crate) fn new(run: Arc<Run>, step: &Step, away: Option<Arc<Away>>) -> Self {
        let (key, request) = (step.place.key.clone(), step.place.request);
        let once = step.once.clone().map(|key| (step.name.clone(), key));
        let (meter, transcript, cancelled, watched, cancel) = Default::default();
        Self(Arc::new(Inner {
            run,
            key,
            request,
            once,
            away,
            meter,
            transcript,
            cancelled,
            watched,
            cancel,
        }))
    }

    pub(crate) fn run(&self) -> &Run {
        &self.0.run
    }

    /// Gives whether the step is watching.
    pub(super) fn cancel(&self) -> bool {
        self.0.cancelled.store(true, SeqCst);
        self.0.cancel.notify_waiters();
        self.0.watched.load(SeqCst)
    }

    pub(super) async fn reserve(
        &self,
        agents: u64,
        quote: Quote,
        model: Option<&str>,
    ) -> Result<()> {
        let reserved = self.0.run.ledger.reserve(agents, quote, model).await?;
        self.0.meter.lock().reserved = reserved;
        Ok(())
    }

    /// Takes what an earlier attempt owed for this call as its reservation. The worker's report
    /// then charges it from the start.
    pub(super) fn inherit(&self, owed: Spend) {
        self.0.run.journal.note_entry(&Entry::Reattached { key: self.0.key.clone() });
        self.0.run.ledger.reopen(owed);
        self.0.meter.lock().reserved = owed;
    }

    /// What the step has been charged so far, if any of it had a price.
    pub fn cost(&self) -> Option<Usd> {
        self.0.meter.lock().cost
    }

    /// Settles the last call, and reserves the budget for one more to `model`. An executor that
    /// makes several billed calls quotes the first, and awaits this before each of the others.
    pub async fn reserve_again(&self, quote: Quote, model: Option<&str>) -> Result<()> {
        if let Some(away) = &self.0.away {
            return away.reserve(quote, model).await;
        }
        self.release(false);
        self.reserve(0, quote, model).await?;
        if self.0.run.ledger.is_strict {
            let owed = Entry::Owed { key: self.0.key.clone(), owed: self.owed() };
            self.0.run.journal.write(|batch| _ = batch.append(&owed)).await?;
        }
        Ok(())
    }

    /// The agent that was reserved has started.
    pub(super) fn count_agent(&self) {
        let mut meter = self.0.meter.lock();
        let agents = meter.reserved.agents;
        if agents > 0 {
            self.spend(&mut meter, Spend { agents, ..Spend::default() });
        }
    }

    /// Ends the reservation. A call that was cut off may have cost all of it.
    pub(crate) fn release(&self, cut_off: bool) {
        let mut meter = self.0.meter.lock();
        let reserved = mem::take(&mut meter.reserved);
        if reserved != Spend::default() {
            let spent = if cut_off { reserved } else { Spend::default() };
            meter.spent = meter.spent + spent;
            self.0.run.ledger.settle(reserved, spent);
        }
    }

    pub(super) fn owed(&self) -> Spend {
        let meter = self.0.meter.lock();
        meter.spent + meter.reserved
    }

    pub(super) fn total(&self) -> (Spend, Usage, Option<Usd>) {
        let meter = self.0.meter.lock();
        (meter.spent, meter.usage, meter.cost)
    }

    fn spend(&self, meter: &mut Meter, spent: Spend) {
        let reserved = meter.reserved - spent;
        self.0.run.ledger.settle(meter.reserved - reserved, spent);
        (meter.spent, meter.reserved) = (meter.spent + spent, reserved);
    }
}

impl fmt::Debug for StepCtx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StepCtx").field("run", &self.run_id()).field("key", &self.key()).finish()
    }
}
