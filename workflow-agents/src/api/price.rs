//! What tokens cost.

use super::provider::Provider;
use crate::{Price, models::unavailable};
use genai_prices::{PriceRequest, UsageKey};
use std::sync::OnceLock;
use workflow_runtime::{Quote, Result, Usage, Usd};

pub(super) enum Tariff {
    Given(Price),
    /// The bundled table, which knows tiers and dates. It takes a while to load, so a run that
    /// only replays never asks it.
    Table {
        provider: String,
        model: String,
        listed: OnceLock<bool>,
    },
}

impl Tariff {
    pub fn new(provider: &Provider, model: &str, given: Option<Price>) -> Result<Self> {
        let provider = match (given, provider.name.as_str()) {
            (Some(price), provider) => {
                let rates =
                    [Some(price.input), Some(price.output), price.cache_read, price.cache_write];
                if rates.into_iter().flatten().all(|rate| rate.is_finite() && rate >= 0.0) {
                    return Ok(Self::Given(price));
                }
                return Err(unavailable(format_args!(
                    "the price of {provider}/{model} must be zero or more"
                )));
            }
            (None, "ollama") => return Ok(Self::Given(Price::per_million(0.0, 0.0))),
            (None, "gemini") => "google",
            (None, provider) => provider,
        };
        Ok(Self::Table { provider: provider.into(), model: model.into(), listed: OnceLock::new() })
    }

    /// The cost of one request. `billed` is the provider's own figure, which beats the table.
    pub fn cost(&self, usage: Usage, billed: Option<Usd>) -> Option<Usd> {
        match self {
            Self::Given(price) => {
                let millionths = usage.input as f64 * price.input
                    + usage.cache_read as f64 * price.cache_read.unwrap_or(price.input)
                    + usage.cache_write as f64 * price.cache_write.unwrap_or(price.input)
                    + (usage.output as f64 + usage.reasoning as f64) * price.output;
                Some(Usd::new(millionths / 1e6))
            }
            Self::Table { provider, model, listed } => billed.or_else(|| {
                let listed =
                    listed.get_or_init(|| look_up(provider, model, Usage::new(1, 1)).is_some());
                listed.then(|| look_up(provider, model, usage))?
            }),
        }
    }

    /// The bounds of one request with at most this much input, if that is known, and output.
    pub fn quote(&self, input: Option<u64>, output: u32) -> Quote {
        let plain = Usage::new(input.unwrap_or_default(), output.into());
        // Writing a cache costs more than plain input at some providers.
        let cached = Usage { input: 0, cache_write: plain.input, ..plain };
        let dearest = self.cost(plain, None).max(self.cost(cached, None));
        Quote {
            priced: dearest.is_some(),
            max_tokens: input.map(|_| plain.total()),
            max_usd: input.and(dearest),
        }
    }
}

fn look_up(provider: &str, model: &str, usage: Usage) -> Option<Usd> {
    // The table's totals include their parts.
    let [input, cache_read, cache_write, output, reasoning] =
        [usage.input, usage.cache_read, usage.cache_write, usage.output, usage.reasoning]
            .map(|tokens| tokens as f64);
    let counts = [
        (UsageKey::INPUT_TOKENS, input + cache_read + cache_write),
        (UsageKey::CACHE_READ_TOKENS, cache_read),
        (UsageKey::CACHE_WRITE_TOKENS, cache_write),
        (UsageKey::OUTPUT_TOKENS, output + reasoning),
        (UsageKey::OUTPUT_REASONING_TOKENS, reasoning),
    ];
    let counts = counts.into_iter().filter(|(_, tokens)| *tokens > 0.0).collect();
    let price =
        genai_prices::calculate(&PriceRequest::new(model, &counts).with_provider_id(provider));
    Some(Usd::new(price.ok()?.total_price))
}
