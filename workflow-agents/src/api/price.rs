//! What tokens cost.

use super::provider::Provider;
use crate::{Price, error::unavailable};
use genai_prices::{Calculator, PriceRequest, UsageKey};
use parking_lot::Mutex;
use std::time::{Duration, Instant};
use workflow_runtime::{Quote, Result, Usage, Usd};

/// Below this many tokens of a kind, nearly every model has one rate for each class.
const FLAT_TOKENS: u64 = 32_000;
/// Some prices change with the time of day.
const FRESH: Duration = Duration::from_secs(1);

/// OpenRouter has several routes to a model, and the table only one price. A route may cost this
/// many times as much, which is then what is reserved.
const ROUTE_MARGIN: f64 = 2.0;
/// The context of a model of which nothing is known: over that of any in the table.
const LARGEST_WINDOW: u64 = 2 << 20;

pub(super) enum Tariff {
    Given(Price),
    Table(Listing),
}

/// What a provider says of a request besides its usage.
#[derive(Clone, Copy, Default)]
pub(super) struct Bill {
    /// Its own figure, which beats the table.
    pub cost: Option<Usd>,
    /// How much of the input was audio, which has a rate of its own.
    pub audio: u64,
}

impl Tariff {
    pub fn new(provider: &Provider, model: &str, given: Option<Price>) -> Result<Self> {
        let Some(price) = given else {
            return Ok(match provider.name.as_str() {
                "ollama" => Self::Given(Price::per_million(0.0, 0.0)),
                _ => Self::Table(Listing::new(listed_name(provider), model)),
            });
        };
        let rates = [Some(price.input), Some(price.output), price.cache_read, price.cache_write];
        if rates.into_iter().flatten().all(|rate| rate.is_finite() && rate >= 0.0) {
            return Ok(Self::Given(price));
        }
        Err(unavailable(format_args!(
            "the price of {}/{model} must be zero or more",
            provider.name
        )))
    }

    /// The cost of one request.
    pub fn cost(&self, usage: Usage, bill: Bill) -> Option<Usd> {
        match self {
            Self::Given(price) => Some(at(price, usage)),
            Self::Table(listing) => bill.cost.or_else(|| listing.cost(usage, bill.audio)),
        }
    }

    /// The bounds of one request with at most this much input and output.
    pub fn quote(&self, input: u64, has_audio: bool, output: u32) -> Quote {
        let plain = Usage::new(input, output.into());
        // Writing a cache, reasoning and audio each cost extra at some providers.
        let extra = Usage { cache_write: input, reasoning: plain.output, ..Usage::default() };
        let audio = Bill { cost: None, audio: if has_audio { input } else { 0 } };
        let dearest = self.cost(plain, audio).max(self.cost(extra, Bill::default()));
        let max_usd = match self {
            Self::Table(listing) if listing.provider == "openrouter" => {
                dearest.map(|cost| Usd::new(cost.dollars() * ROUTE_MARGIN))
            }
            _ => dearest,
        };
        Quote { priced: max_usd.is_some(), max_tokens: Some(plain.total()), max_usd }
    }

    /// The highest rates at which a route keeps within [`Tariff::quote`].
    pub fn dearest_route(&self) -> Option<Price> {
        let rate = |usage| Some(self.cost(usage, Bill::default())?.dollars() * ROUTE_MARGIN * 1e3);
        match self {
            Self::Given(price) => Some(*price),
            Self::Table(_) => {
                Some(Price::per_million(rate(Usage::new(1000, 0))?, rate(Usage::new(0, 1000))?))
            }
        }
    }
}

/// The most input tokens that a model takes.
pub(super) fn context_window(provider: &Provider, model: &str) -> u64 {
    let listed = || {
        let (table, none) = (Calculator::bundled(), genai_prices::Usage::default());
        let request = PriceRequest::new(model, &none).with_provider_id(listed_name(provider));
        let found = table.calculate(&request).ok()?;
        let provider = table.providers().find(|it| it.id() == found.provider_id)?;
        provider.models().find(|it| it.id() == found.model_id)?.context_window()
    };
    listed().unwrap_or(LARGEST_WINDOW)
}

fn listed_name(provider: &Provider) -> &str {
    if provider.name == "gemini" { "google" } else { &provider.name }
}

pub(super) fn at(price: &Price, usage: Usage) -> Usd {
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
    fn new(provider: &str, model: &str) -> Self {
        Self { provider: provider.into(), model: model.into(), rates: Mutex::default() }
    }

    fn cost(&self, usage: Usage, audio: u64) -> Option<Usd> {
        let written = usage.output.saturating_add(usage.reasoning);
        let is_small = written.max(usage.total() - written) <= FLAT_TOKENS;
        let mut rates = self.rates.lock();
        rates.take_if(|(since, _)| since.elapsed() > FRESH);
        match &rates.get_or_insert_with(|| (Instant::now(), self.flat_rates())).1 {
            Some(price) if is_small && audio == 0 => Some(at(price, usage)),
            _ => self.look_up(usage, audio),
        }
    }

    fn flat_rates(&self) -> Option<Price> {
        let rate = |usage| Some(self.look_up(usage, 0)?.dollars() * 1e6 / FLAT_TOKENS as f64);
        let (n, none) = (FLAT_TOKENS, Usage::default());
        let price = Price::per_million(rate(Usage::new(n, 0))?, rate(Usage::new(0, n))?)
            .cache(rate(Usage { cache_read: n, ..none })?, rate(Usage { cache_write: n, ..none })?);
        let each = |n| Usage { input: n, cache_read: n, cache_write: n, output: n, reasoning: n };
        let agrees = |usage| self.look_up(usage, 0) == Some(at(&price, usage));
        [each(100), each(n / 4), Usage::new(n, n)].into_iter().all(agrees).then_some(price)
    }

    fn look_up(&self, usage: Usage, audio: u64) -> Option<Usd> {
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
        // The table wants to know how audio overlaps with the cache. As little as can be is dearest.
        let heard = (audio as f64).min(input + cache_read);
        let audio = (heard > 0.0).then_some([
            (UsageKey::INPUT_AUDIO_TOKENS, heard),
            (UsageKey::CACHE_AUDIO_READ_TOKENS, (heard - input).max(0.0)),
            (UsageKey::CACHE_AUDIO_WRITE_TOKENS, 0.0),
        ]);
        let counts = counts.into_iter().filter(|(_, tokens)| *tokens > 0.0);
        let counts = counts.chain(audio.into_iter().flatten()).collect();
        let request = PriceRequest::new(&self.model, &counts).with_provider_id(&self.provider);
        Some(Usd::new(genai_prices::calculate(&request).ok()?.total_price))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_covers_every_mix_of_tokens_for_every_model() {
        let mut random = fastrand::Rng::with_seed(2);
        let providers = Calculator::bundled().providers();
        for provider in providers.filter(|it| ["anthropic", "google", "openai"].contains(&it.id()))
        {
            for model in provider.models() {
                assert!(model.context_window() <= Some(LARGEST_WINDOW), "{model:?}");
                let tariff = Tariff::Table(Listing::new(provider.id(), model.id()));
                for most in [1_000, 300_000] {
                    let [input, cache_read, cache_write, output, reasoning] =
                        [(); 5].map(|()| random.u64(..most));
                    let usage = Usage { input, cache_read, cache_write, output, reasoning };
                    let cost = tariff
                        .cost(usage, Bill { cost: None, audio: random.u64(..=input + cache_read) });
                    let written = (output + reasoning) as u32;
                    let quote = tariff.quote(input + cache_read + cache_write, true, written);
                    assert_eq!(cost.is_some(), quote.priced, "{model:?}");
                    assert!(cost <= quote.max_usd, "{model:?}: {cost:?} is over {quote:?}");
                }
            }
        }
    }

    #[test]
    fn remembered_rates_agree_with_the_table_for_every_model() {
        let mut random = fastrand::Rng::with_seed(1);
        let providers = Calculator::bundled().providers();
        for provider in providers.filter(|it| ["anthropic", "google", "openai"].contains(&it.id()))
        {
            for model in provider.models() {
                let listing = Listing::new(provider.id(), model.id());
                for most in [10, 10_000, 10_000, 500_000] {
                    let [input, cache_read, cache_write, output, reasoning] =
                        [(); 5].map(|()| random.u64(..most));
                    let usage = Usage { input, cache_read, cache_write, output, reasoning };
                    let [fast, slow] = [listing.cost(usage, 0), listing.look_up(usage, 0)]
                        .map(|cost| cost.map_or(-1.0, Usd::dollars));
                    assert!((fast - slow).abs() < 2e-9, "{}: {fast} is not {slow}", listing.model);
                }
            }
        }
    }
}
