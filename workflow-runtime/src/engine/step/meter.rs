//! The bill of a step that executes in its run's own process.

use super::StepCtx;
use super::context::{Host, RunView};
use crate::engine::agent::{Session, Streams, Turns};
use crate::engine::{Run, ledger::Full};
use crate::record::Entry;
use crate::types::{Event, Hash, Quote, Result, Spend, Usage, Usd};
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use std::sync::{Arc, OnceLock};
use std::{mem, pin::pin, task::Poll};

pub(crate) struct Meter {
    pub run: Arc<Run>,
    key: Arc<str>,
    bill: Mutex<Bill>,
    /// Set if the step is an agent.
    pub session: OnceLock<Box<Session>>,
}

#[derive(Default)]
struct Bill {
    usage: Usage,
    cost: Option<Usd>,
    spent: Spend,
    reserved: Spend,
    /// See [`ext::set_at_risk`](crate::ext::set_at_risk).
    at_risk: Option<Spend>,
    /// See [`SessionEnd::earlier`](crate::record::SessionEnd::earlier).
    earlier: Spend,
    /// Whether the record lacks a charge, and whether it may for now; see [`Meter::defer_charges`].
    unnoted: bool,
    deferring: bool,
}

impl Bill {
    /// What counts as spent of the reservation, if the step is cut off now.
    fn forfeit(&self) -> Spend {
        let (most, all) = (self.at_risk.unwrap_or(self.reserved), self.reserved);
        Spend { tokens: most.tokens.min(all.tokens), usd: most.usd.min(all.usd), ..all }
    }

    fn owed(&self) -> Spend {
        self.spent + self.forfeit()
    }

    fn add(&mut self, usage: Usage, cost: Option<Usd>) {
        self.usage = self.usage + usage;
        self.cost = cost.map(|cost| cost + self.cost.unwrap_or_default()).or(self.cost);
    }
}

impl Host for Meter {
    fn run(&self) -> RunView<'_> {
        let Run { id, number, details, runtime, services, .. } = &*self.run;
        RunView { id, number: *number, details, runtime, services }
    }

    fn instance(&self) -> (Hash, u64) {
        let family = Hash::of_bytes(self.run.details.nonce.as_bytes());
        (family.then(&[&self.run.number.to_le_bytes()]), self.run.began)
    }

    fn log(&self, text: String) {
        let entry = Entry::Log { key: self.key.clone(), text, fingerprint: None };
        self.run.journal.note_entry(&entry);
        self.run.announce(0, || entry);
    }

    fn notify(&self, event: Event) {
        self.run.notify(|| event);
    }

    fn remember<'a>(&'a self, name: &'a str, value: &'a str) -> BoxFuture<'a, Result<String>> {
        let value = self.run.remember(name, value);
        // A step that finds the value waits too, since its write may still be in the queue.
        Box::pin(async { self.run.journal.write(|_| ()).await.map(|_| value) })
    }

    fn charge(&self, usage: Usage, cost: Option<Usd>) {
        let mut bill = self.bill.lock();
        bill.add(usage, cost);
        let owed = bill.owed();
        self.spend(
            &mut bill,
            Spend { agents: 0, tokens: usage.total(), usd: cost.unwrap_or_default() },
        );
        bill.unnoted |= bill.owed() != owed;
        if !bill.deferring {
            drop(bill);
            self.note_charges();
        }
    }

    fn cost(&self) -> Option<Usd> {
        self.bill.lock().cost
    }

    fn forfeit(&self) {
        self.release(true);
    }

    fn reserve_again<'a>(
        &'a self,
        quote: Quote,
        model: Option<&'a str>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            self.release(false);
            let mut reserve = pin!(self.run.ledger.reserve(&self.run, 0, quote, model, Full::Wait));
            let reserved = match (&mut reserve).now_or_never() {
                Some(reserved) => reserved,
                None => {
                    // Others take the room that it has given up, so a crash must not count it twice.
                    let owed = Entry::Owed { key: self.key.clone(), owed: self.owed() };
                    self.run.journal.note_entry(&owed);
                    reserve.await
                }
            };
            self.hold(reserved?);
            self.store_owed().await
        })
    }

    fn top_up<'a>(&'a self, quote: Quote, model: &'a str) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let held = self.bill.lock().reserved;
            let max_tokens = quote.max_tokens.map(|most| most.saturating_sub(held.tokens));
            let max_usd = quote.max_usd.map(|most| most - held.usd);
            if max_tokens.unwrap_or(0) == 0 && max_usd.unwrap_or_default() == Usd::ZERO {
                return Ok(());
            }
            let more = Quote { max_tokens, max_usd, ..quote };
            self.hold(self.run.ledger.reserve(&self.run, 0, more, Some(model), Full::Fail).await?);
            self.store_owed().await
        })
    }

    fn turns(&self) -> Option<&dyn Turns> {
        self.session.get().map(|_| self as _)
    }

    fn has_text(&self, ctx: &StepCtx) {
        if self.session.get().is_some() {
            Streams::queue(&self.run, ctx);
        }
    }

    fn has_run_before(&self) -> bool {
        self.session.get().is_some_and(|session| session.has_run_before)
    }

    fn is_calling(&self) -> bool {
        self.session.get().is_some_and(|session| session.is_calling())
    }
}

impl Meter {
    pub fn new(run: Arc<Run>, key: Arc<str>) -> Self {
        Self { run, key, bill: Mutex::default(), session: OnceLock::new() }
    }

    /// Adds to the step's bill what the budget has been charged under another entry.
    pub fn carry(&self, usage: Usage, cost: Option<Usd>, spend: Spend) {
        let mut bill = self.bill.lock();
        bill.add(usage, cost);
        // What that entry has written off is not to be counted so again.
        let (tokens, usd) =
            (spend.tokens.min(usage.total()), spend.usd.min(cost.unwrap_or_default()));
        bill.earlier = bill.earlier + Spend { tokens, usd, ..spend };
    }

    /// What it has [carried](Self::carry) and what it owes, for an entry that stores both.
    pub fn for_turn(&self) -> (Spend, Spend) {
        let mut bill = self.bill.lock();
        bill.unnoted = false;
        (bill.earlier, bill.owed())
    }

    /// Gives back what is reserved, before work that may take long and makes no model call.
    pub fn end_reservation(&self) {
        let owed = self.owed();
        self.release(false);
        let has_changed = owed != self.owed();
        self.bill.lock().unnoted |= has_changed;
        self.note_charges();
    }

    /// See [`ext::set_at_risk`](crate::ext::set_at_risk).
    pub fn limit_risk(&self, most: Option<Spend>) {
        let mut bill = self.bill.lock();
        let owed = bill.owed();
        bill.at_risk = most;
        bill.unnoted |= bill.owed() != owed;
        if !bill.deferring {
            drop(bill);
            self.note_charges();
        }
    }

    /// Polls an agent's work. What it charges is noted when it next waits, and not at all if it
    /// ends first, as most calls do: their outcome has the bill.
    pub fn defer_charges<T>(&self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        self.bill.lock().deferring = true;
        let polled = poll();
        if polled.is_pending() {
            self.note_charges();
        }
        polled
    }

    /// Puts the charges so far in the record, so that they count even after a crash.
    pub fn note_charges(&self) {
        let mut bill = self.bill.lock();
        bill.deferring = false;
        if mem::take(&mut bill.unnoted) {
            let owed = bill.owed();
            self.run.journal.note_entry(&Entry::Owed { key: self.key.clone(), owed });
        }
    }

    /// Takes over a reservation from the ledger.
    pub fn hold(&self, reserved: Spend) {
        let mut bill = self.bill.lock();
        bill.reserved = bill.reserved + reserved;
    }

    /// Under a cap, a crash must find what was reserved.
    async fn store_owed(&self) -> Result<()> {
        if self.run.ledger.is_strict {
            let owed = Entry::Owed { key: self.key.clone(), owed: self.owed() };
            self.run.journal.write(|batch| _ = batch.append(&owed)).await?;
        }
        Ok(())
    }

    /// Takes what an earlier attempt owed for this call as its reservation. The worker's report
    /// then charges it from the start.
    pub fn inherit(&self, owed: Spend) {
        self.run.journal.note_entry(&Entry::Reattached { key: self.key.clone() });
        self.run.ledger.reopen(owed);
        self.run.tally.lock().reattached(owed);
        self.hold(owed);
    }

    /// The agent that was reserved has started.
    pub fn count_agent(&self) {
        let mut bill = self.bill.lock();
        let agents = bill.reserved.agents;
        if agents > 0 {
            self.spend(&mut bill, Spend { agents, ..Spend::default() });
        }
    }

    /// Ends the reservation. A call that was cut off may have cost all of it.
    pub fn release(&self, cut_off: bool) {
        let mut bill = self.bill.lock();
        let spent = if cut_off { bill.forfeit() } else { Spend::default() };
        let reserved = mem::take(&mut bill.reserved);
        bill.at_risk = None;
        if reserved != Spend::default() {
            bill.spent = bill.spent + spent;
            self.run.ledger.settle(reserved, spent);
        }
    }

    pub fn owed(&self) -> Spend {
        self.bill.lock().owed()
    }

    pub fn total(&self) -> (Spend, Usage, Option<Usd>) {
        let bill = self.bill.lock();
        (bill.spent, bill.usage, bill.cost)
    }

    fn spend(&self, bill: &mut Bill, spent: Spend) {
        let reserved = bill.reserved - spent;
        self.run.ledger.settle(bill.reserved - reserved, spent);
        (bill.spent, bill.reserved) = (bill.spent + spent, reserved);
    }
}
