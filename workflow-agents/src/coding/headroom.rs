//! Keeps a CLI within the caps of its run.
//!
//! A CLI asks nobody before it calls its model. So enough for one whole call is reserved before it
//! starts, and topped up as each call begins. If there is no room for that, the CLI is stopped, and
//! goes on in its session once there is.

use super::{Kind, call::Call};
use std::sync::atomic::Ordering::Relaxed;
use workflow_runtime::{Quote, Result, Usage, Usd, ext};

/// The tokens of a first prompt, and those that one turn's tool results may add to a prompt.
const PROMPT_GROWTH: u64 = 30_000;
/// Claude Code's output limit under a cap. Its own is up to four times that, and would be reserved.
const CLAUDE_OUTPUT: u32 = 32_000;
/// Codex takes no limit, so this is that of its models.
const CODEX_OUTPUT: u64 = 128_000;
/// It pays for a first prompt, by which time the CLI has said what an alias stands for.
const UNKNOWN_MODEL_DOLLARS: f64 = 1.0;
/// A start reserves this many times as much, so that the first calls fit even if nothing else is free.
const START_MARGIN: f64 = 1.25;

impl Call<'_> {
    /// Reserves what is left of the agent's dollar limit, and at least its first calls.
    pub async fn reserve(&self) -> Result<()> {
        let mut quote = Quote { max_usd: self.dollars_left(), ..self.coder.quote(self.request) };
        if self.is_capped() {
            let headroom = self.headroom(START_MARGIN);
            quote = Quote { max_usd: quote.max_usd.max(headroom.max_usd), ..headroom };
        } else if !self.past.was_interrupted {
            // The runtime has reserved the limit.
            return Ok(());
        }
        self.ctx.reserve_again(quote, Some(self.coder.full_name)).await
    }

    /// Notes that the CLI is calling `model`, with a prompt of about this many tokens.
    pub fn calls_model(&self, model: &str, prompt: u64) {
        self.recorder.update(|it| (it.model, it.prompt) = (Some(model.into()), prompt));
        if self.is_capped() {
            self.wanted.send_replace(self.headroom(1.0));
        }
    }

    /// Tops the reservation up for each call, and completes when that fails.
    pub async fn run_out_of_budget(&self) {
        let mut wanted = self.wanted.subscribe();
        // The first call may have begun already.
        wanted.mark_changed();
        while wanted.changed().await.is_ok() {
            let quote = *wanted.borrow_and_update();
            if ext::top_up(self.ctx, quote, self.coder.full_name).await.is_err() {
                break;
            }
        }
        self.is_out_of_budget.store(true, Relaxed);
    }

    /// The output limit to give Claude Code.
    pub fn claude_output(&self) -> Option<u32> {
        let set = || self.coder.program.variable(super::claude::MAX_OUTPUT)?.parse().ok();
        self.request.agent.max_tokens.or_else(set).or(self.is_capped().then_some(CLAUDE_OUTPUT))
    }

    fn is_capped(&self) -> bool {
        self.ctx.has_dollar_cap() || self.ctx.has_token_cap()
    }

    /// The most that one call can use, with the prompt of the next, which is sent before it is seen.
    fn headroom(&self, times: f64) -> Quote {
        let progress = self.recorder.progress();
        let output = self.claude_output().filter(|_| self.coder.kind == Kind::Claude);
        let output = output.map_or(CODEX_OUTPUT, Into::into);
        let input = progress.prompt.saturating_add(PROMPT_GROWTH).saturating_mul(2);
        let plain = Usage::new(input, output);
        let model = progress.model.as_deref().or(self.coder.model).unwrap_or_default();
        let cost = |usage| self.coder.cost(model, usage);
        let most = cost(plain).max(cost(Usage { input: 0, cache_write: input, ..plain }));
        let dollars = most.map_or(UNKNOWN_MODEL_DOLLARS, Usd::dollars);
        let tokens = plain.total();
        Quote {
            max_tokens: self.ctx.has_token_cap().then_some((tokens as f64 * times) as u64),
            max_usd: Some(Usd::new(dollars * times)),
            ..self.coder.quote(self.request)
        }
    }
}
