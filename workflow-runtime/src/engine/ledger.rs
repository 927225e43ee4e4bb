//! The count of what a run has spent and reserved, against its budget.

use super::{Run, shared_budget::Charged};
use crate::types::{Budget, Error, ErrorKind, Quote, Result, Spend, Usd};
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use tokio::sync::{Mutex as AsyncMutex, Notify, futures::Notified};

/// The agents that a run may start with no cap, and that may fail at no cost with no cap on agents.
const GUARD: u64 = 1000;

pub(crate) struct Ledger {
    cap: Budget,
    /// Whether a person set the cap. Then each reservation is synced before its call.
    pub is_strict: bool,
    /// The shared budget that the run spends from too.
    pub shared: Option<Charged>,
    /// Held from asking that for a call until `totals` has the answer. Totals that were stored in
    /// between would lack a reservation that the account has granted.
    pub asking: AsyncMutex<()>,
    totals: Mutex<Totals>,
    /// The most that one execution of each `#[step]` has charged; `None` while the first goes alone.
    steps: Mutex<HashMap<Arc<str>, Option<Spend>>>,
    settled: Notify,
}

/// What a reservation does if other calls have reserved the room that it needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Full {
    Wait,
    Fail,
}

impl Full {
    pub(super) fn check(self) -> Result<()> {
        let taken = || Error::new(ErrorKind::Budget, "other calls have reserved the budget");
        (self == Self::Wait).then_some(()).ok_or_else(taken)
    }
}

#[derive(Default)]
struct Totals {
    spent: Spend,
    reserved: Spend,
    /// The part of that which the shared budget has yet to admit.
    asked: Spend,
    /// The calls in a row that have failed without coming closer to a cap.
    free_failures: u64,
}

impl Ledger {
    pub fn new(
        cap: Budget,
        shared: Option<(String, Budget)>,
        spent: Spend,
        charges: &HashMap<Arc<str>, Spend>,
    ) -> Self {
        let is_strict = cap != Budget::new() || shared.is_some();
        Self {
            cap: if is_strict { cap } else { cap.agents(GUARD) },
            is_strict,
            shared: shared.map(|shared| Charged::new(shared, spent)),
            asking: AsyncMutex::default(),
            totals: Mutex::new(Totals { spent, ..Totals::default() }),
            steps: Mutex::new(
                charges.iter().map(|(name, most)| (name.clone(), Some(*most))).collect(),
            ),
            settled: Notify::new(),
        }
    }

    pub fn spent(&self) -> Spend {
        self.totals.lock().spent
    }

    pub fn left(&self) -> Budget {
        self.cap.less(self.spent()).min(self.shared.as_ref().map(Charged::left).unwrap_or_default())
    }

    /// What is spent, and what is reserved for calls that the shared budget has admitted.
    pub fn admitted(&self) -> (Spend, Spend) {
        let totals = self.totals.lock();
        (totals.spent, totals.reserved - totals.asked)
    }

    /// Completes when a call next settles.
    pub fn settled(&self) -> Notified<'_> {
        self.settled.notified()
    }

    /// Adds what it has learnt of each `#[step]` to what other runs have.
    pub fn share_charges(&self, known: &mut BTreeMap<String, Spend>) {
        for (name, most) in self.steps.lock().iter().filter_map(|(name, it)| Some((name, (*it)?))) {
            let known = known.entry(name.to_string()).or_default();
            *known = *known + (most - *known);
        }
    }

    /// Sets aside the most that a call can cost, in the run's own budget and then in its shared one.
    /// Gives what it set aside.
    pub async fn reserve(
        &self,
        run: &Run,
        agents: u64,
        quote: Quote,
        model: Option<&str>,
        full: Full,
    ) -> Result<Spend> {
        let need = self.reserve_own(agents, quote, model, full).await?;
        let Some(shared) = &self.shared else { return Ok(need) };
        let mut asked = Asked { ledger: self, need, is_admitted: false };
        let _alone = Box::pin(shared.admit(run, need, quote, model, full)).await?;
        asked.is_admitted = true;
        drop(asked);
        Ok(need)
    }

    async fn reserve_own(
        &self,
        agents: u64,
        quote: Quote,
        model: Option<&str>,
        full: Full,
    ) -> Result<Spend> {
        if self.cap.usd.is_some() && !quote.priced {
            return Err(unpriced(model));
        }
        // A shared budget may be given another cap at any time, so it needs all axes.
        let is_shared = self.shared.is_some();
        let need = Spend {
            agents,
            tokens: quote
                .max_tokens
                .filter(|_| is_shared || self.cap.tokens.is_some())
                .unwrap_or(0),
            usd: quote.max_usd.filter(|_| is_shared || self.cap.usd.is_some()).unwrap_or_default(),
        };
        let excess = |used| {
            let cause = excess(self.cap, used, need, quote, "budget")?;
            Some(format!("{cause}; resume with a higher one"))
        };
        loop {
            let settled = self.settled.notified();
            {
                let mut totals = self.totals.lock();
                let guard = (agents > 0 && totals.free_failures >= GUARD).then(|| {
                    format!(
                        "the budget of {} agents is used up, as {GUARD} calls have failed at no \
                         cost and no other cap would end them; resume with a higher one",
                        totals.spent.agents
                    )
                });
                if let Some(message) = guard.or_else(|| excess(totals.spent)) {
                    return Err(Error::new(ErrorKind::Budget, message));
                }
                if excess(totals.spent + totals.reserved).is_none() {
                    totals.reserved = totals.reserved + need;
                    totals.asked = totals.asked + if is_shared { need } else { Spend::default() };
                    return Ok(need);
                }
            }
            full.check()?;
            settled.await;
        }
    }

    /// A step that cost this much has been given its outcome, new or replayed.
    pub fn concluded(&self, spend: Spend, has_failed: bool) {
        if self.cap.agents.is_none() && spend.agents > 0 {
            let is_free = (self.cap.tokens.is_none() || spend.tokens == 0)
                && (self.cap.usd.is_none() || spend.usd == Usd::default());
            let count = &mut self.totals.lock().free_failures;
            *count = if is_free && has_failed { *count + 1 } else { 0 };
        }
    }

    /// Whether tokens or dollars are capped.
    pub fn caps_cost(&self) -> bool {
        self.cap.tokens.is_some() || self.cap.usd.is_some() || self.shared.is_some()
    }

    /// A `#[step]` has no quote, so this gives the most that its function has charged so far.
    /// It gives `None` to the first of a name, and holds the others until [`learn`](Self::learn).
    pub async fn most_charged(&self, name: &Arc<str>) -> Option<Spend> {
        loop {
            let settled = self.settled.notified();
            {
                let mut steps = self.steps.lock();
                match steps.get(name) {
                    Some(Some(most)) => return Some(*most),
                    Some(None) => {}
                    None => return steps.insert(name.clone(), None).flatten(),
                }
            }
            settled.await;
        }
    }

    /// Sets aside the `most` that a `#[step]` has charged in this run, or in others of its budget.
    pub async fn reserve_step(&self, run: &Run, name: &str, most: Option<Spend>) -> Result<Spend> {
        let most = match (most, &self.shared) {
            (None, Some(shared)) => shared.most_charged(run, name).await?,
            (most, _) => Some(most.unwrap_or_default()),
        };
        if most == Some(Spend::default()) {
            return Ok(Spend::default());
        }
        let (max_tokens, max_usd) = (most.map(|it| it.tokens), most.map(|it| it.usd));
        self.reserve(run, 0, Quote { priced: true, max_tokens, max_usd }, None, Full::Wait).await
    }

    /// An execution of the `#[step]` of this name has charged this much, or has never started.
    pub fn learn(&self, name: &str, charged: Option<Spend>) {
        let mut steps = self.steps.lock();
        match (steps.get_mut(name), charged) {
            (Some(most), Some(charged)) => {
                let before = most.unwrap_or_default();
                *most = Some(before + (charged - before));
            }
            (Some(None), None) => _ = steps.remove(name),
            _ => {}
        }
        self.settled.notify_waiters();
    }

    /// Makes a reservation again of what was counted as spent when its call was left in flight.
    pub fn reopen(&self, owed: Spend) {
        let mut totals = self.totals.lock();
        (totals.spent, totals.reserved) = (totals.spent - owed, totals.reserved + owed);
    }

    pub fn settle(&self, released: Spend, spent: Spend) {
        let mut totals = self.totals.lock();
        (totals.spent, totals.reserved) = (totals.spent + spent, totals.reserved - released);
        drop(totals);
        self.settled.notify_waiters();
    }
}

/// A reservation that the shared budget is being asked for. It is given back unless it is admitted.
struct Asked<'a> {
    ledger: &'a Ledger,
    need: Spend,
    is_admitted: bool,
}

impl Drop for Asked<'_> {
    fn drop(&mut self) {
        let mut totals = self.ledger.totals.lock();
        totals.asked = totals.asked - self.need;
        if !self.is_admitted {
            totals.reserved = totals.reserved - self.need;
            self.ledger.settled.notify_waiters();
        }
    }
}

pub(super) fn unpriced(model: Option<&str>) -> Error {
    let message = format_args!(
        "the dollar cap cannot be kept, because {} has no price; give it one, or lift that cap \
         (--max-usd none) and cap the tokens",
        model.unwrap_or("the executor's model")
    );
    Error::new(ErrorKind::Budget, message)
}

/// Why a call does not fit. One with no bound fits while anything at all is left.
pub(super) fn excess(
    caps: Budget,
    used: Spend,
    need: Spend,
    quote: Quote,
    of: &str,
) -> Option<String> {
    fn passes<T: Ord>(cap: T, with_call: T, bounded: bool) -> bool {
        with_call > cap || (with_call == cap && !bounded)
    }
    let explain = |cap: String, used: String, need: Option<String>| {
        let next = need.map(|need| format!(", and the next call could take {need}"));
        let next = next.unwrap_or_default();
        format!("the {of} of {cap} is used up ({used} spent{next})")
    };
    let total = used + need;
    if let Some(cap) = caps.agents.filter(|&cap| need.agents > 0 && total.agents > cap) {
        return Some(explain(format!("{cap} agents"), used.agents.to_string(), None));
    }
    let bound = quote.max_tokens;
    if let Some(cap) = caps.tokens.filter(|&it| passes(it, total.tokens, bound.is_some())) {
        let bound = bound.map(|it| it.to_string());
        return Some(explain(format!("{cap} tokens"), used.tokens.to_string(), bound));
    }
    let bound = quote.max_usd;
    let cap = caps.usd.filter(|&cap| passes(cap, total.usd, bound.is_some()))?;
    Some(explain(cap.to_string(), used.usd.to_string(), bound.map(|it| it.to_string())))
}
