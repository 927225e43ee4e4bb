//! Model APIs.
//!
//! A [`Step`] rebuilds its `thread` from the record, and then asks its model, and a fallback if
//! that is down. Each holds a `conversation` of turns, with a `compaction` whenever the thread
//! outgrows it. A turn is one answer to a `prompt`, retried until it arrives (`retry`), and each try
//! is one streamed request (`attempt`) in the provider's `protocol`. All calls to a model share its
//! `throttle`, its `breaker` and the `lessons` of its refusals.

mod attachment;
mod attempt;
mod bounds;
mod breaker;
mod compaction;
mod conversation;
mod fault;
mod headers;
mod lessons;
mod price;
mod prompt;
mod protocol;
mod provider;
mod relay;
mod retry;
mod schema;
mod size;
mod span;
mod step;
mod stream;
mod thread;
mod throttle;
mod tool_schema;
mod turn;
mod view;

pub(crate) use attachment::check_attachments;
pub(crate) use provider::VENDORS;
pub(crate) use retry::Policy;
pub(crate) use schema::Format;
pub(crate) use step::{Step, unpriced};

use crate::{Config, ModelSettings, coding, error::unavailable};
use breaker::Breaker;
use conversation::Conversation;
use lessons::Learnt;
use parking_lot::Mutex;
use price::{Bill, Tariff};
use provider::Provider;
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use throttle::Throttle;
use workflow_runtime::{Agent, Error, Result, Usage, Usd};

/// Room for a long answer, yet small enough that a budget can reserve it for many calls at once.
const DEFAULT_MAX_TOKENS: u32 = 16_000;
/// Reasoning comes out of the same limit, and may be given up to 24,000 tokens.
const DEFAULT_MAX_TOKENS_WITH_EFFORT: u32 = 32_000;
/// The steps in which Ollama's context grows.
const CONTEXT_STEP: u64 = 8_192;

/// The providers and models that have been named so far.
#[derive(Default)]
pub(crate) struct Api {
    providers: Mutex<HashMap<String, Arc<Provider>>>,
    models: Mutex<HashMap<String, Arc<Model>>>,
}

impl Api {
    /// The state that all calls to `provider/NAME` share.
    pub fn model(&self, full_name: &str, config: &Config) -> Result<Arc<Model>> {
        let mut models = self.models.lock();
        if let Some(model) = models.get(full_name) {
            return Ok(model.clone());
        }
        let (provider, name) = full_name.split_once('/').unwrap_or_default();
        let provider = self.provider(provider, config).filter(|_| !name.trim().is_empty());
        let provider = provider.ok_or_else(|| unknown_model(full_name, config))?;
        let settings = settings(full_name, config);
        let model = Arc::new(Model {
            tariff: Tariff::new(&provider, name, settings.price, config.price_table.as_ref())?,
            throttle: Throttle::new(settings.requests_per_minute, settings.tokens_per_minute),
            max_tokens: settings.max_tokens.map(Into::into),
            given_window: settings.context_window.map(|tokens| tokens.get().into()),
            listed_window: OnceLock::new(),
            context: AtomicU64::new(0),
            begins_in_thought: AtomicBool::new(false),
            breaker: Breaker::default(),
            learnt: Learnt::default(),
            full_name: full_name.to_owned(),
            name: name.to_owned(),
            provider,
        });
        models.insert(full_name.to_owned(), model.clone());
        Ok(model)
    }

    /// What tokens cost at the price that is set for a name, if one is.
    pub fn given_cost(name: &str, usage: Usage, config: &Config) -> Option<Usd> {
        Some(price::at(&settings(name, config).price?, usage))
    }

    fn provider(&self, name: &str, config: &Config) -> Option<Arc<Provider>> {
        let provider = Provider::new(name, config)?;
        Some(self.providers.lock().entry(name.to_owned()).or_insert(provider.into()).clone())
    }
}

pub(crate) struct Model {
    provider: Arc<Provider>,
    full_name: String,
    /// The name that the provider knows.
    name: String,
    max_tokens: Option<u32>,
    /// The most input that it takes, by the settings and by the table, which is slow to ask.
    given_window: Option<u64>,
    listed_window: OnceLock<Option<u64>>,
    /// The largest context that Ollama has been asked for.
    context: AtomicU64,
    /// Whether its latest answer closed a `<think>` that its chat template had opened.
    begins_in_thought: AtomicBool,
    tariff: Tariff,
    throttle: Throttle,
    breaker: Breaker,
    learnt: Learnt,
}

impl Model {
    /// The most input tokens that it takes, if that is known.
    fn window(&self) -> Option<u64> {
        self.given_window
            .or_else(|| *self.listed_window.get_or_init(|| self.tariff.context_window()))
    }

    pub fn cost(&self, usage: Usage) -> Option<Usd> {
        self.tariff.cost(usage, Bill::default())
    }

    /// The output limit that is set, or else the default for a model that `reasons` unasked or not.
    fn wanted_output(&self, agent: &Agent, reasons: bool) -> u32 {
        agent.max_tokens.unwrap_or_else(|| self.usual_output(reasons || agent.effort.is_some()))
    }

    fn usual_output(&self, reasons: bool) -> u32 {
        let default = if reasons { DEFAULT_MAX_TOKENS_WITH_EFFORT } else { DEFAULT_MAX_TOKENS };
        self.max_tokens.unwrap_or(default)
    }

    /// The context that a request of this many tokens has Ollama load. It never shrinks, since each
    /// change loads the model again.
    fn context_for(&self, tokens: u64) -> u64 {
        let needed = tokens.div_ceil(CONTEXT_STEP).saturating_mul(CONTEXT_STEP);
        self.given_window.unwrap_or_else(|| self.context.fetch_max(needed, Relaxed).max(needed))
    }
}

/// Merges what is set under a model's name with what is set under its aliases.
fn settings(full_name: &str, config: &Config) -> ModelSettings {
    let own = config.models.get(full_name).copied().unwrap_or_default();
    let named = |name: &str| config.unalias(name).is_ok_and(|name| name == full_name);
    config.models.iter().filter(|(name, _)| named(name)).fold(own, |own, (_, other)| {
        ModelSettings {
            price: own.price.or(other.price),
            requests_per_minute: own.requests_per_minute.or(other.requests_per_minute),
            tokens_per_minute: own.tokens_per_minute.or(other.tokens_per_minute),
            max_tokens: own.max_tokens.or(other.max_tokens),
            context_window: own.context_window.or(other.context_window),
        }
    })
}

fn unknown_model(name: &str, config: &Config) -> Error {
    let vendors = VENDORS.iter().map(|vendor| vendor.name);
    let providers: std::collections::BTreeSet<_> =
        vendors.chain(config.providers.keys().map(String::as_str)).collect();
    let forms = providers.iter().map(|provider| format!("{provider}/NAME"));
    let commands = config.commands.keys().filter(|name| !coding::BUILT_IN.contains(&name.as_str()));
    let forms = forms.chain(coding::BUILT_IN.map(str::to_owned)).chain(commands.cloned());
    let forms: Vec<_> = forms.chain(config.aliases.keys().cloned()).collect();
    unavailable(format_args!("`{name}` names no model: use one of {}", forms.join(", ")))
}
