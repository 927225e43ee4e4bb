//! Charges a CLI's model calls as they are seen, so that one which is killed still counts.

use super::call::Call;
use workflow_runtime::{Usage, Usd};

pub(super) struct Bill<'a> {
    call: &'a Call<'a>,
    usage: Usage,
    cost: Usd,
}

impl<'a> Bill<'a> {
    pub fn new(call: &'a Call<'a>) -> Self {
        Self { call, usage: Usage::default(), cost: Usd::ZERO }
    }

    pub fn add(&mut self, model: &str, usage: Usage) {
        if usage.total() > 0 {
            self.charge(usage, self.call.coder.cost(model, usage));
        }
    }

    /// Charges whatever the CLI's closing totals add to that.
    pub fn settle(&mut self, model: &str, mut usage: Usage, mut cost: Option<Usd>) {
        // Totals too small to include the earlier conversation have not been carried over.
        let included = |earlier: Usage| usage.total() >= (earlier + self.usage).total();
        if let Some(earlier) = self.call.earlier.as_ref().filter(|it| included(it.usage)) {
            (usage, cost) = (minus(usage, earlier.usage), cost.map(|cost| cost - earlier.cost));
        }
        let mut rest = minus(usage, self.usage);
        // Reasoning that was not told apart at the time has been charged as plain output.
        rest.reasoning =
            rest.reasoning.saturating_sub(self.usage.output.saturating_sub(usage.output));
        match cost.filter(|_| self.call.coder.given_cost(rest).is_none()) {
            Some(cost) => self.charge(rest, Some(cost - self.cost)),
            None => self.add(model, rest),
        }
    }

    fn charge(&mut self, usage: Usage, cost: Option<Usd>) {
        (self.usage, self.cost) = (self.usage + usage, self.cost + cost.unwrap_or_default());
        self.call.ctx.charge(usage, cost);
    }
}

/// Class by class, stopping at zero.
pub(super) fn minus(from: Usage, less: Usage) -> Usage {
    Usage {
        input: from.input.saturating_sub(less.input),
        cache_read: from.cache_read.saturating_sub(less.cache_read),
        cache_write: from.cache_write.saturating_sub(less.cache_write),
        output: from.output.saturating_sub(less.output),
        reasoning: from.reasoning.saturating_sub(less.reasoning),
    }
}
