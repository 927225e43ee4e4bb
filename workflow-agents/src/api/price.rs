//! What tokens and searches cost.

use super::provider::Provider;
use crate::{Price, PriceTable, error::unavailable};
use genai_prices::UsageKey;
use parking_lot::Mutex;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use workflow_runtime::{Quote, Result, Usage, Usd};

/// Below this many tokens of a kind, nearly every model has one rate for each class.
const FLAT_TOKENS: u64 = 32_000;
/// Some prices change with the time of day.
const FRESH: Duration = Duration::from_secs(1);

/// OpenRouter has several routes to a model, and the table only one price. A route may cost this
/// many times as much, which is then what is reserved.
const ROUTE_MARGIN: f64 = 2.0;
/// The context of a model of which nothing is known: over that of any of the vendors' own.
pub(super) const LARGEST_WINDOW: u64 = 2 << 20;
/// Dollars for a web search that has no listed price: the most that any model in the table asks.
const SEARCH_DOLLARS: f64 = 0.035;

pub(super) struct Tariff {
    /// It beats both the table and the provider's own figure.
    given: Option<Price>,
    listing: Listing,
}

/// What a provider says of a request besides its usage.
#[derive(Clone, Copy, Default)]
pub(super) struct Bill {
    /// Its own figure, which beats the table.
    pub cost: Option<Usd>,
    /// How much of the input was audio, which has a rate of its own.
    pub audio: u64,
    /// How often the provider's own web search tool was used.
    pub searches: u64,
}

impl Tariff {
    pub fn new(
        provider: &Provider,
        model: &str,
        given: Option<Price>,
        newer: Option<&PriceTable>,
    ) -> Result<Self> {
        let provider = provider.name.as_str();
        let rates = given.iter().flat_map(|price| {
            [Some(price.input), Some(price.output), price.cache_read, price.cache_write]
        });
        if !rates.flatten().all(|rate| rate.is_finite() && rate >= 0.0) {
            let message = format_args!("the price of {provider}/{model} must be zero or more");
            return Err(unavailable(message));
        }
        let given = given.or((provider == "ollama").then(|| Price::per_million(0.0, 0.0)));
        let listed_name = if provider == "gemini" { "google" } else { provider };
        Ok(Self { given, listing: Listing::new(listed_name, model, newer) })
    }

    /// The cost of one request.
    pub fn cost(&self, usage: Usage, bill: Bill) -> Option<Usd> {
        let tokens = match (&self.given, bill.cost) {
            (Some(price), _) => at(price, usage),
            (None, Some(whole)) => return Some(whole),
            (None, None) => self.listing.cost(usage, bill.audio)?,
        };
        Some(if bill.searches == 0 {
            tokens
        } else {
            tokens + self.listing.searches(bill.searches)
        })
    }

    /// The bounds of one request with at most this much input and output, and this many searches.
    /// What a search finds is billed as input, so `input` must allow for it.
    pub fn quote(&self, input: u64, has_audio: bool, output: u32, searches: u64) -> Quote {
        let plain = Usage::new(input, output.into());
        // Writing a cache, reasoning and audio each cost extra at some providers.
        let extra = Usage { cache_write: input, reasoning: plain.output, ..Usage::default() };
        let bill = Bill { searches, ..Bill::default() };
        let audio = Bill { audio: if has_audio { input } else { 0 }, ..bill };
        let mut max_usd = self.cost(plain, audio).max(self.cost(extra, bill));
        if self.given.is_none() && self.listing.provider == "openrouter" {
            max_usd = max_usd.map(|cost| Usd::new(cost.dollars() * ROUTE_MARGIN));
        }
        Quote { priced: max_usd.is_some(), max_tokens: Some(plain.total()), max_usd }
    }

    /// The highest rates at which a route keeps within [`Tariff::quote`].
    pub fn dearest_route(&self) -> Option<Price> {
        let rate = |usage| Some(self.cost(usage, Bill::default())?.dollars() * ROUTE_MARGIN * 1e3);
        self.given.or_else(|| {
            Some(Price::per_million(rate(Usage::new(1000, 0))?, rate(Usage::new(0, 1000))?))
        })
    }

    /// The most input tokens that the model takes, if a table says.
    pub fn context_window(&self) -> Option<u64> {
        let Listing { provider, model, .. } = &self.listing;
        self.listing.find(|table| table.context_window(provider, model))
    }
}

pub(super) fn at(price: &Price, usage: Usage) -> Usd {
    let millionths = usage.input as f64 * price.input
        + usage.cache_read as f64 * price.cache_read.unwrap_or(price.input)
        + usage.cache_write as f64 * price.cache_write.unwrap_or(price.input)
        + (usage.output as f64 + usage.reasoning as f64) * price.output;
    Usd::new(millionths / 1e6)
}

/// A model in the tables, which know tiers and dates.
struct Listing {
    provider: String,
    model: String,
    newer: Option<PriceTable>,
    /// A run that only replays never asks for it.
    bundled: OnceLock<PriceTable>,
    /// The rates of small requests, if they are flat, and when they were worked out. A look-up
    /// takes as long as the rest of the executor's own work.
    rates: Mutex<Option<(Instant, Option<Price>)>>,
}

impl Listing {
    fn new(provider: &str, model: &str, newer: Option<&PriceTable>) -> Self {
        let newer = newer.cloned();
        Self {
            provider: provider.into(),
            model: model.into(),
            newer,
            bundled: OnceLock::new(),
            rates: Mutex::default(),
        }
    }

    /// Asks the newer table, and then the bundled one.
    fn find<T>(&self, ask: impl Fn(&PriceTable) -> Option<T>) -> Option<T> {
        self.newer
            .as_ref()
            .and_then(&ask)
            .or_else(|| ask(self.bundled.get_or_init(|| PriceTable::bundled(&self.provider))))
    }

    fn dollars(&self, counts: &genai_prices::Usage) -> Option<f64> {
        let calculate = |table: &PriceTable| table.calculate(&self.provider, &self.model, counts);
        Some(self.find(calculate)?.total_price)
    }

    fn searches(&self, count: u64) -> Usd {
        // The difference leaves out a fee for each request, which the tokens' cost has.
        let with = |count: f64| self.dollars(&[(UsageKey::WEB_SEARCHES, count)].into());
        let listed = with(1.0).zip(with(0.0)).map(|(one, none)| one - none);
        Usd::new(count as f64 * listed.filter(|rate| *rate > 0.0).unwrap_or(SEARCH_DOLLARS))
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
        self.dollars(&counts.chain(audio.into_iter().flatten()).collect()).map(Usd::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(provider: &str, model: &str) -> Tariff {
        Tariff { given: None, listing: Listing::new(provider, model, None) }
    }

    fn vendors_models() -> impl Iterator<Item = (String, Tariff)> {
        ["anthropic", "google", "openai"].into_iter().flat_map(|vendor| {
            let models = PriceTable::bundled(vendor).models(vendor).into_iter();
            models.map(move |model| (model.clone(), listed(vendor, &model)))
        })
    }

    fn random_usage(random: &mut fastrand::Rng, most: u64) -> Usage {
        let [input, cache_read, cache_write, output, reasoning] =
            [(); 5].map(|()| random.u64(..most));
        Usage { input, cache_read, cache_write, output, reasoning }
    }

    #[test]
    fn a_quote_covers_every_mix_of_tokens_and_searches_for_every_model() {
        let mut random = fastrand::Rng::with_seed(2);
        for (model, tariff) in vendors_models() {
            assert!(tariff.context_window() <= Some(LARGEST_WINDOW), "{model}");
            assert!(tariff.listing.searches(1) <= Usd::new(SEARCH_DOLLARS), "{model}");
            for most in [1_000, 300_000] {
                let usage = random_usage(&mut random, most);
                let (audio, searches) =
                    (random.u64(..=usage.input + usage.cache_read), random.u64(..3));
                let cost = tariff.cost(usage, Bill { cost: None, audio, searches });
                let written = usage.output + usage.reasoning;
                let quote = tariff.quote(usage.total() - written, true, written as u32, searches);
                assert_eq!(cost.is_some(), quote.priced, "{model}");
                assert!(cost <= quote.max_usd, "{model}: {cost:?} is over {quote:?}");
            }
        }
    }

    #[test]
    fn remembered_rates_agree_with_the_table_for_every_model() {
        let mut random = fastrand::Rng::with_seed(1);
        for (model, Tariff { listing, .. }) in vendors_models() {
            for most in [10, 10_000, 10_000, 500_000] {
                let usage = random_usage(&mut random, most);
                let [fast, slow] = [listing.cost(usage, 0), listing.look_up(usage, 0)]
                    .map(|cost| cost.map_or(-1.0, Usd::dollars));
                assert!((fast - slow).abs() < 2e-9, "{model}: {fast} is not {slow}");
            }
        }
    }

    #[test]
    fn a_search_costs_its_listed_price_or_else_the_highest() {
        let two = Bill { searches: 2, ..Bill::default() };
        let cost = |tariff: Tariff, bill| tariff.cost(Usage::default(), bill).map(Usd::dollars);
        let given = Some(Price::per_million(1.0, 1.0));
        assert_eq!(cost(listed("anthropic", "claude-sonnet-5-6"), two), Some(0.02));
        assert_eq!(cost(listed("anthropic", "claude-2"), two), Some(0.07));
        assert_eq!(cost(Tariff { given, ..listed("lab", "qwen3") }, two), Some(0.07));
        assert_eq!(cost(listed("lab", "qwen3"), two), None);
        let whole = Bill { cost: Some(Usd::new(0.5)), ..two };
        assert_eq!(cost(listed("openrouter", "any"), whole), Some(0.5));
    }
}
