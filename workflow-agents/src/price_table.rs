//! Tables of models' prices and context sizes: the bundled one, and newer ones from a file.

use crate::error::unavailable;
use genai_prices::{Calculator, PriceCalculation, PriceRequest, Usage};
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;
use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};
use workflow_runtime::Result;

/// Many times the size of today's table.
const MOST_BYTES: u64 = 32 << 20;

const BUNDLED: &str = include_str!("../prices/table.json");

/// Each provider's JSON. They are found by the table's layout, as parsing it takes milliseconds.
static PROVIDERS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    BUNDLED.split_inclusive("\n]}").filter_map(|text| Some(&text[text.find('{')?..])).collect()
});

/// A provider in the bundled table, with its models still unread.
#[derive(Clone, Serialize, Deserialize)]
struct Listed<'a> {
    id: &'a str,
    name: &'a str,
    /// The library compiles it, but no provider is ever looked up by its URL.
    #[serde(skip_deserializing, default = "no_url")]
    api_pattern: &'a str,
    model_match: Option<&'a RawValue>,
    provider_match: Option<&'a RawValue>,
    #[serde(default)]
    fallback_model_providers: Vec<&'a str>,
    models: Option<&'a RawValue>,
}

impl<'a> Listed<'a> {
    fn read(json: &'a str) -> Self {
        serde_json::from_str(json).expect("the tests load the bundled table")
    }
}

fn no_url() -> &'static str {
    "-"
}

/// Prices that are newer than the bundled ones, which still serve for any model that these lack.
///
/// The file is in the "v2" format of [genai-prices](https://github.com/pydantic/genai-prices).
/// It deserializes from the file's path.
///
/// ```no_run
/// use workflow_agents::{Models, PriceTable};
///
/// let models = Models::from_env().price_table(PriceTable::read("prices.json")?);
/// # Ok::<(), workflow_runtime::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PriceTable(Arc<Calculator>);

impl PriceTable {
    /// Reads a table. It fails if the file cannot be read or is not a valid table.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || -> Result<_, Box<dyn std::error::Error>> {
            let mut bytes = Vec::new();
            if File::open(path)?.take(MOST_BYTES).read_to_end(&mut bytes)? as u64 == MOST_BYTES {
                return Err(format!("it has {} MiB or more", MOST_BYTES >> 20).into());
            }
            Ok(Calculator::from_json(&*encoding_rs::UTF_8.decode(&bytes).0)?)
        };
        read().map(|table| Self(table.into())).map_err(|error| {
            let cause = error.source().map(|cause| format!(": {cause}")).unwrap_or_default();
            unavailable(format_args!(
                "cannot use the price table {}: {error}{cause}",
                path.display()
            ))
        })
    }

    /// The part of the bundled table that has this provider's prices. The whole takes ten times as
    /// long to load, which every start of a process would have to wait for.
    pub(crate) fn bundled(provider: &str) -> Self {
        static HEADS: LazyLock<Vec<String>> = LazyLock::new(|| {
            let heads = PROVIDERS.iter().filter_map(|text| text.split_once(r#""models":"#));
            heads.map(|(head, _)| format!(r#"{head}"models":[]}}"#)).collect()
        });
        static LISTED: LazyLock<Vec<Listed<'static>>> =
            LazyLock::new(|| HEADS.iter().map(|head| Listed::read(head)).collect());
        static NAMES: LazyLock<PriceTable> = LazyLock::new(|| {
            PriceTable::of(LISTED.iter().map(|it| Listed { model_match: None, ..it.clone() }))
        });
        static PARTS: Mutex<BTreeMap<String, PriceTable>> = Mutex::new(BTreeMap::new());
        let load = || {
            let id = NAMES.0.find_provider(Some(provider), None).ok().flatten().map(|it| it.id());
            let own = LISTED.iter().find(|it| Some(it.id) == id);
            let is_needed = |it: &Listed<'_>| match own {
                Some(own) => it.id == own.id || own.fallback_model_providers.contains(&it.id),
                // The library has this proxy pass for any provider.
                None => provider.eq_ignore_ascii_case("litellm"),
            };
            let needed = LISTED.iter().zip(PROVIDERS.iter()).filter(|(head, _)| is_needed(head));
            Self::of(needed.map(|(_, text)| Listed::read(text)))
        };
        PARTS.lock().entry(provider.into()).or_insert_with(load).clone()
    }

    fn of<'a>(providers: impl Iterator<Item = Listed<'a>>) -> Self {
        let json = serde_json::to_vec(&Vec::from_iter(providers)).unwrap_or_default();
        Self(Calculator::from_json(json).expect("the tests load every part").into())
    }

    pub(crate) fn calculate(
        &self,
        provider: &str,
        model: &str,
        usage: &Usage,
    ) -> Option<PriceCalculation> {
        self.0.calculate(&PriceRequest::new(model, usage).with_provider_id(provider)).ok()
    }

    pub(crate) fn context_window(&self, provider: &str, model: &str) -> Option<u64> {
        let found = self.calculate(provider, model, &Usage::default())?;
        let provider = self.0.providers().find(|it| it.id() == found.provider_id)?;
        provider.models().find(|it| it.id() == found.model_id)?.context_window()
    }

    #[cfg(test)]
    pub(crate) fn models(&self, provider: &str) -> Vec<String> {
        let listed = self.0.providers().filter(|it| it.id() == provider);
        listed.flat_map(|it| it.models()).map(|model| model.id().into()).collect()
    }
}

impl<'de> Deserialize<'de> for PriceTable {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(PathBuf::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use genai_prices::UsageKey;

    #[test]
    fn each_part_of_the_bundled_table_agrees_with_the_whole() {
        let whole = PriceTable(Calculator::from_json(BUNDLED).unwrap().into());
        let usage = [(UsageKey::INPUT_TOKENS, 300_000.0), (UsageKey::OUTPUT_TOKENS, 9.0)].into();
        let aliases = ["my-bedrock", "Vertex", "xai", "litellm", "local"];
        for provider in whole.0.providers().map(|it| it.id()).chain(aliases) {
            let others = ["claude-2", "gpt-4o", "anthropic/claude-2", "unknown"].map(String::from);
            for model in whole.models(provider).into_iter().step_by(7).chain(others) {
                let facts = |table: &PriceTable| {
                    let price = table.calculate(provider, &model, &usage).map(|it| it.total_price);
                    (price, table.context_window(provider, &model))
                };
                assert_eq!(
                    facts(&PriceTable::bundled(provider)),
                    facts(&whole),
                    "{provider}/{model}"
                );
            }
        }
    }
}
