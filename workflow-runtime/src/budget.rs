//! What a run may spend, and the count of what it has.

use crate::{Error, ErrorKind, Quote, Result, Spend, Usd};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

/// Caps on what one run spends over all its attempts. With none set, it may start 1,000 agents.
///
/// ```
/// use workflow_runtime::Budget;
///
/// let budget = Budget::new().usd(2.50).agents(200);
/// assert_eq!(budget.tokens, None);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget {
    /// Agent steps started.
    pub agents: Option<u64>,
    /// Tokens of all classes.
    pub tokens: Option<u64>,
    /// Money.
    pub usd: Option<Usd>,
}

impl Budget {
    /// A budget with no cap set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Caps the agent steps started.
    #[must_use]
    pub fn agents(self, agents: u64) -> Self {
        Self { agents: Some(agents), ..self }
    }

    /// Caps the tokens of all classes.
    #[must_use]
    pub fn tokens(self, tokens: u64) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// Caps the money. Models with no price are then refused. `f64::INFINITY` lifts the cap that
    /// a resumed run had.
    #[must_use]
    pub fn usd(self, dollars: f64) -> Self {
        Self { usd: Some(Usd::new(dollars)), ..self }
    }

    /// Cap by cap, so that raising one does not lift the others. Infinite dollars are no cap.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            agents: self.agents.or(other.agents),
            tokens: self.tokens.or(other.tokens),
            usd: self.usd.or(other.usd).filter(|usd| *usd != Usd::new(f64::INFINITY)),
        }
    }
}

pub(crate) struct Ledger {
    cap: Budget,
    /// Whether a person set the cap. Then each reservation is synced before its call.
    pub is_strict: bool,
    totals: Mutex<Totals>,
    settled: Notify,
}

struct Totals {
    spent: Spend,
    reserved: Spend,
}

impl Ledger {
    pub fn new(cap: Budget, spent: Spend) -> Self {
        let is_strict = cap != Budget::new();
        Self {
            cap: if is_strict { cap } else { cap.agents(1000) },
            is_strict,
            totals: Mutex::new(Totals { spent, reserved: Spend::default() }),
            settled: Notify::new(),
        }
    }

    pub fn spent(&self) -> Spend {
        self.totals.lock().spent
    }

    pub fn left(&self) -> Budget {
        let spent = self.spent();
        Budget {
            agents: self.cap.agents.map(|cap| cap.saturating_sub(spent.agents)),
            tokens: self.cap.tokens.map(|cap| cap.saturating_sub(spent.tokens)),
            usd: self.cap.usd.map(|cap| cap - spent.usd),
        }
    }

    /// Sets aside the most that a call can cost on the capped axes, waiting for other calls to
    /// settle if that would make room. Gives what it set aside.
    pub async fn reserve(&self, agents: u64, quote: Quote, model: Option<&str>) -> Result<Spend> {
        if self.cap.usd.is_some() && !quote.priced {
            return Err(Error::new(
                ErrorKind::Budget,
                format_args!(
                    "the dollar cap cannot be kept, because {} has no price; give it one, or \
                     lift that cap (--max-usd none) and cap the tokens",
                    model.unwrap_or("the executor's model")
                ),
            ));
        }
        let need = Spend {
            agents,
            tokens: self.cap.tokens.and(quote.max_tokens).unwrap_or(0),
            usd: self.cap.usd.and(quote.max_usd).unwrap_or_default(),
        };
        loop {
            let settled = self.settled.notified();
            {
                let mut totals = self.totals.lock();
                if let Some(message) = self.excess(totals.spent, need, quote) {
                    return Err(Error::new(ErrorKind::Budget, message));
                }
                if self.excess(totals.spent + totals.reserved, need, quote).is_none() {
                    totals.reserved = totals.reserved + need;
                    return Ok(need);
                }
            }
            settled.await;
        }
    }

    /// Makes a reservation again of what was counted as spent when its call was left in flight.
    pub fn reopen(&self, owed: Spend) {
        let mut totals = self.totals.lock();
        *totals = Totals { spent: totals.spent - owed, reserved: totals.reserved + owed };
    }

    pub fn settle(&self, released: Spend, spent: Spend) {
        let mut totals = self.totals.lock();
        *totals = Totals { spent: totals.spent + spent, reserved: totals.reserved - released };
        drop(totals);
        self.settled.notify_waiters();
    }

    /// Why a call does not fit. One with no bound fits while anything at all is left.
    fn excess(&self, used: Spend, need: Spend, quote: Quote) -> Option<String> {
        fn passes<T: Ord>(cap: T, with_call: T, bounded: bool) -> bool {
            with_call > cap || (with_call == cap && !bounded)
        }
        let explain = |cap: String, used: String, need: Option<String>| {
            let next = need.map(|need| format!(", and the next call could take {need}"));
            let next = next.unwrap_or_default();
            format!("the budget of {cap} is used up ({used} spent{next}); resume with a higher one")
        };
        let total = used + need;
        if let Some(cap) = self.cap.agents.filter(|&cap| need.agents > 0 && total.agents > cap) {
            return Some(explain(format!("{cap} agents"), used.agents.to_string(), None));
        }
        let bound = quote.max_tokens;
        if let Some(cap) = self.cap.tokens.filter(|&it| passes(it, total.tokens, bound.is_some())) {
            let bound = bound.map(|it| it.to_string());
            return Some(explain(format!("{cap} tokens"), used.tokens.to_string(), bound));
        }
        let bound = quote.max_usd;
        let cap = self.cap.usd.filter(|&cap| passes(cap, total.usd, bound.is_some()))?;
        Some(explain(cap.to_string(), used.usd.to_string(), bound.map(|it| it.to_string())))
    }
}
