//! What tokens cost.

use super::provider::Provider;
use crate::{Price, models::unavailable};
use genai_prices::{PriceRequest, UsageKey};
use parking_lot::Mutex;
use std::time::{Duration, Instant};
use workflow_runtime::{Quote, Result, Usage, Usd};

/// Below this many tokens of a kind, nearly every model has one rate for each class.
const FLAT_TOKENS: u64 = 32_000;
/// Some prices change with the time of day.
const FRESH: Duration = Duration::from_secs(1);

pub(super) enum Tariff {
    Given(Price),
    Table(Listing),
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
        let (provider, model) = (provider.into(), model.into());
        Ok(Self::Table(Listing { provider, model, rates: Mutex::default() }))
    }

    /// The cost of one request. `billed` is the provider's own figure, which beats the table.
    pub fn cost(&self, usage: Usage, billed: Option<Usd>) -> Option<Usd> {
        match self {
            Self::Given(price) => Some(at(price, usage)),
            Self::Table(listing) => billed.or_else(|| listing.cost(usage)),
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

fn at(price: &Price, usage: Usage) -> Usd {
    let millionths = usage.input as f64 * price.input
        + usage.cache_read as f64 * price.cache_read.unwrap_or(price.input)
        + usage.cache_write as f64 * price.cache_write.unwrap_or(price.input)
        + (usage.output as f64 + usage.reasoning as f64) * price.output;
    Usd::new(millionths / 1e6)
}

/// A model in the bundled table, which knows tiers and dates. The table takes a while to load, so
/// a run that only replays never asks it.
pub(super) struct Listing {
    provider: String,
    model: String,
    /// The rates of small requests, if they are flat, and when they were worked out. A look-up
    /// takes as long as the rest of the executor's own work.
    rates: Mutex<Option<(Instant, Option<Price>)>>,
}

impl Listing {
    fn cost(&self, usage: Usage) -> Option<Usd> {
        let written = usage.output.saturating_add(usage.reasoning);
        let is_small = written.max(usage.total() - written) <= FLAT_TOKENS;
        let mut rates = self.rates.lock();
        rates.take_if(|(since, _)| since.elapsed() > FRESH);
        match &rates.get_or_insert_with(|| (Instant::now(), self.flat_rates())).1 {
            Some(price) if is_small => Some(at(price, usage)),
            _ => self.look_up(usage),
        }
    }

    fn flat_rates(&self) -> Option<Price> {
        let rate = |usage| Some(self.look_up(usage)?.dollars() * 1e6 / FLAT_TOKENS as f64);
        let (n, none) = (FLAT_TOKENS, Usage::default());
        let price = Price::per_million(rate(Usage::new(n, 0))?, rate(Usage::new(0, n))?)
            .cache(rate(Usage { cache_read: n, ..none })?, rate(Usage { cache_write: n, ..none })?);
        let each = |n| Usage { input: n, cache_read: n, cache_write: n, output: n, reasoning: n };
        let agrees = |usage| self.look_up(usage) == Some(at(&price, usage));
        [each(100), each(n / 4), Usage::new(n, n)].into_iter().all(agrees).then_some(price)
    }

    fn look_up(&self, usage: Usage) -> Option<Usd> {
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
        let request = PriceRequest::new(&self.model, &counts).with_provider_id(&self.provider);
        Some(Usd::new(genai_prices::calculate(&request).ok()?.total_price))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remembered_rates_agree_with_the_table_for_every_model() {
        let mut random = fastrand::Rng::with_seed(1);
        let providers = genai_prices::Calculator::bundled().providers();
        for provider in providers.filter(|it| ["anthropic", "google", "openai"].contains(&it.id()))
        {
            for model in provider.models() {
                let (provider, model) = (provider.id().into(), model.id().into());
                let listing = Listing { provider, model, rates: Mutex::default() };
                for most in [10, 10_000, 10_000, 500_000] {
                    let [input, cache_read, cache_write, output, reasoning] =
                        [(); 5].map(|()| random.u64(..most));
                    let usage = Usage { input, cache_read, cache_write, output, reasoning };
                    let [fast, slow] = [listing.cost(usage), listing.look_up(usage)]
                        .map(|cost| cost.map_or(-1.0, Usd::dollars));
                    assert!((fast - slow).abs() < 2e-9, "{}: {fast} is not {slow}", listing.model);
                }
            }
        }
    }
}
