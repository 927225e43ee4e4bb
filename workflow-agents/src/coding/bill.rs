//! Charges a CLI's model calls as they are seen, so that one which is killed still counts.

use super::{Kind, call::Call, progress::Conversation};
use workflow_runtime::{Error, ErrorKind, Spend, Usage, Usd, ext};

/// What a model call is taken to use until one has been seen: a large prompt and a long answer.
const FIRST_CALL: Usage =
    Usage { input: 50_000, cache_read: 0, cache_write: 0, output: 4_000, reasoning: 0 };

pub(super) struct Bill<'a> {
    call: &'a Call<'a>,
    /// What has been charged since the program started.
    usage: Usage,
    cost: Usd,
    /// The CLI's totals before that, as far as they are known.
    before: (Usage, Usd),
    /// A model that the CLI has turned to, and that has no price.
    unpriced: Option<String>,
}

impl<'a> Bill<'a> {
    pub fn new(call: &'a Call<'a>) -> Self {
        let Conversation { usage, cost, .. } = call.recorder.conversation();
        let before = (usage, cost);
        Self { call, usage: Usage::default(), cost: Usd::ZERO, before, unpriced: None }
    }

    /// Notes that the CLI is about to call `model`.
    pub fn expect(&mut self, model: &str) {
        self.price(model, Usage::default());
        self.note_risk(model);
    }

    pub fn add(&mut self, model: &str, usage: Usage) {
        if usage.total() > 0 {
            let cost = self.price(model, usage);
            self.charge(usage, cost);
        }
    }

    /// Notes all that one model call has used. One that is cut off is taken to cost as much.
    pub fn compare(&mut self, model: &str, usage: Usage) {
        let cost = self.price(model, usage);
        self.call.recorder.update(|progress| progress.dearest = progress.dearest.max(cost));
        self.note_risk(model);
    }

    /// A cut-off costs one model call, not all that is reserved, as long as the others are charged.
    pub fn note_risk(&self, model: &str) {
        let progress = self.call.recorder.progress();
        let usd = progress.dearest.or_else(|| self.call.coder.cost(model, FIRST_CALL));
        let prompt = if progress.prompt > 0 { progress.prompt } else { FIRST_CALL.input };
        let most = usd.map(|usd| Spend {
            agents: 0,
            tokens: prompt.saturating_add(FIRST_CALL.output),
            usd,
        });
        ext::set_at_risk(self.call.ctx, most.filter(|_| self.unpriced.is_none()));
    }

    /// Takes the totals that the CLI will start from, and charges what they have that is not paid
    /// for: calls that ended after the step's process, or that only the CLI could put a price on.
    pub fn carry_over(&mut self, model: &str, usage: Usage, cost: Option<Usd>) {
        if usage.total() >= self.before.0.total() {
            self.settle(model, usage, cost);
        }
        *self = Self::new(self.call);
        self.before = (usage, cost.unwrap_or_default());
        self.note_totals(self.before);
    }

    /// Why the CLI must not go on: a dollar limit rests on charges that cannot be worked out.
    pub fn refusal(&self) -> Option<Error> {
        let (model, Call { coder, request, ctx, .. }) = (self.unpriced.as_ref()?, self.call);
        let (kind, or_else) = match (coder.kind, request.agent.max_usd) {
            // It keeps that limit by prices of its own, and a cap has reserved all of it.
            (Kind::Claude, Some(_)) => return None,
            (Kind::Claude, None) => (ErrorKind::Budget, ", or give the agent a `max_usd`"),
            _ if ctx.has_dollar_cap() => (ErrorKind::Budget, ""),
            _ => (ErrorKind::Invalid, ""),
        };
        let message = format_args!(
            "the dollar limit cannot be kept, because {} uses {model}, which has no price; give \
             it one, or set a newer `price_table`{or_else}",
            coder.full_name
        );
        (ctx.has_dollar_cap() || request.agent.max_usd.is_some()).then(|| Error::new(kind, message))
    }

    /// The CLI has ended without its totals. Calls with no price may have cost all that was reserved.
    pub fn cut_off(&self) {
        if self.unpriced.is_some() {
            self.call.ctx.forfeit();
        }
    }

    /// Charges whatever the CLI's closing totals add to that.
    pub fn settle(&mut self, model: &str, mut usage: Usage, mut cost: Option<Usd>) {
        let totals = (usage, cost.unwrap_or_default());
        // Totals too small to include the earlier conversation have not been carried over.
        if usage.total() >= (self.before.0 + self.usage).total() {
            (usage, cost) = (minus(usage, self.before.0), cost.map(|cost| cost - self.before.1));
        } else if self.call.coder.kind == Kind::Codex && self.usage.total() > 0 {
            // It loses count of a call whose command is killed. Its session file has them all.
            usage = self.usage;
        }
        let mut rest = minus(usage, self.usage);
        // Reasoning that was not told apart at the time has been charged as plain output.
        rest.reasoning =
            rest.reasoning.saturating_sub(self.usage.output.saturating_sub(usage.output));
        match cost.filter(|_| self.call.coder.given_cost(rest).is_none()) {
            Some(cost) => self.charge(rest, Some(cost - self.cost)),
            None => self.add(model, rest),
        }
        // One that fails as it starts says that nothing was ever used.
        if totals.0.total() > 0 {
            self.note_totals(totals);
        }
    }

    fn price(&mut self, model: &str, usage: Usage) -> Option<Usd> {
        let cost = self.call.coder.cost(model, usage);
        if cost.is_none() {
            self.unpriced = Some(model.into());
            ext::set_at_risk(self.call.ctx, None);
        }
        cost
    }

    fn charge(&mut self, usage: Usage, cost: Option<Usd>) {
        (self.usage, self.cost) = (self.usage + usage, self.cost + cost.unwrap_or_default());
        self.call.ctx.charge(usage, cost);
        self.note_totals((self.before.0 + self.usage, self.before.1 + self.cost));
    }

    fn note_totals(&self, (usage, cost): (Usage, Usd)) {
        let recorder = &self.call.recorder;
        recorder.update(|it| (it.conversation.usage, it.conversation.cost) = (usage, cost));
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
