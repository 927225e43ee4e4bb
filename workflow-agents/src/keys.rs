//! Finds keys, and keeps them out of everything that is stored or shown.

use crate::{Config, Program, api::VENDORS, coding};
use parking_lot::RwLock;
use serde_json::Value;
use std::collections::BTreeMap;

/// Local servers are given keys such as `none`. Masking those would mangle ordinary text.
const SHORTEST_SECRET: usize = 8;

/// The keys that an executor knows.
pub(crate) struct Keys {
    by_provider: BTreeMap<String, String>,
    secrets: RwLock<Vec<String>>,
    variables: Vec<String>,
}

impl Keys {
    /// A key `given` in code wins over the configured variable, and that over the vendor's.
    pub fn gather(config: &Config, given: &BTreeMap<String, String>, vendor_env: bool) -> Self {
        let mut by_provider = BTreeMap::new();
        let mut secrets = Vec::new();
        let mut found = |provider: Option<&str>, key: Option<String>| {
            secrets.extend(key.clone().filter(|key| key.len() >= SHORTEST_SECRET));
            by_provider.extend(provider.map(str::to_owned).zip(key));
        };
        let mut variables = Vec::new();
        for vendor in VENDORS {
            for &name in vendor.key_variables.iter().rev() {
                found(Some(vendor.name), vendor_env.then(|| variable(name)).flatten());
                variables.push(name.to_owned());
            }
        }
        let providers = config.providers.iter().map(|(name, it)| (Some(&**name), &it.key_env));
        for (provider, name) in providers.chain(config.mcp.values().map(|it| (None, &it.key_env))) {
            found(provider, name.as_deref().and_then(variable));
            variables.extend(name.clone());
        }
        for (name, value) in config.providers.values().flat_map(|it| &it.headers) {
            let name = name.to_lowercase();
            if ["auth", "key", "token", "secret"].iter().any(|word| name.contains(word)) {
                variables.extend(variables_in(value).map(str::to_owned));
                // The last word, as in `Bearer TOKEN`.
                let literal = value.split_whitespace().last().filter(|it| !it.contains('{'));
                found(None, literal.map(str::to_owned));
            }
        }
        // A coding agent inherits these and may print them, even if the vendors' are ignored here.
        variables.extend(coding::KEY_VARIABLES.map(str::to_owned));
        variables.iter().for_each(|name| found(None, variable(name)));
        let own = config.commands.values().flat_map(Program::secrets);
        own.for_each(|secret| found(None, Some(secret.clone())));
        for (provider, key) in given {
            found(Some(provider), Some(key.trim().to_owned()));
        }
        // A vendor's key must not go to an endpoint for which another variable was named.
        for (provider, settings) in &config.providers {
            let unset = settings.key_env.as_deref().is_some_and(|name| variable(name).is_none());
            if unset && !given.contains_key(provider) {
                by_provider.remove(provider);
            }
        }
        Self { by_provider, secrets: secrets.into(), variables }
    }

    /// Masks a key that was fetched later, too.
    pub fn add_secret(&self, key: &str) {
        let mut secrets = self.secrets.write();
        if key.len() >= SHORTEST_SECRET && !secrets.iter().any(|known| known == key) {
            secrets.push(key.to_owned());
        }
    }

    pub fn of(&self, provider: &str) -> Option<&str> {
        self.by_provider.get(provider).map(String::as_str)
    }

    /// The variables that a tool's process must not inherit.
    pub fn variables(&self) -> &[String] {
        &self.variables
    }

    /// Masks every known key in `text`.
    pub fn redact(&self, mut text: String) -> String {
        self.mask(&mut text);
        text
    }

    /// The same in place.
    pub fn mask(&self, text: &mut String) {
        for secret in self.secrets.read().iter() {
            if text.contains(secret) {
                *text = text.replace(secret, "[key]");
            }
        }
    }

    /// The same in all of a value's strings and names.
    pub fn mask_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => self.mask(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mask_json(item)),
            Value::Object(fields) => {
                fields.values_mut().for_each(|field| self.mask_json(field));
                let has_key =
                    |name: &String| self.secrets.read().iter().any(|it| name.contains(it));
                if fields.keys().any(has_key) {
                    let all = std::mem::take(fields).into_iter();
                    fields.extend(all.map(|(name, field)| (self.redact(name), field)));
                }
            }
            _ => {}
        }
    }

    /// How many bytes at the end of an unfinished text may be the start of a key.
    pub fn possible_start(&self, text: &str) -> usize {
        let overlap = |secret: &String| {
            let mut ends = (1..secret.len().min(text.len() + 1)).rev();
            ends.find(|&end| secret.get(..end).is_some_and(|start| text.ends_with(start)))
        };
        self.secrets.read().iter().filter_map(overlap).max().unwrap_or(0)
    }
}

/// Replaces each `${NAME}` with that variable. The error is the name of one that is not set.
pub(crate) fn expand(template: &str) -> Result<String, &str> {
    variables_in(template).try_fold(template.to_owned(), |text, name| {
        Ok(text.replace(&format!("${{{name}}}"), &variable(name).ok_or(name)?))
    })
}

fn variables_in(template: &str) -> impl Iterator<Item = &str> {
    template.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0))
}

/// An environment variable, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}
