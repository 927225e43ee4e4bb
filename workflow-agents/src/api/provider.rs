//! Where each provider is, what it speaks and how it is reached.

use super::{
    headers::{Headers, KEY, fill},
    protocol::merge,
};
use crate::{
    Config, Protocol, ProviderSettings,
    error::unavailable,
    http,
    keys::{Keys, expand, variable},
};
use reqwest::{Client, Url};
use serde_json::Value;
use std::sync::OnceLock;
use workflow_runtime::{Error, Result};

const USER_AGENT: &str = concat!("workflow-agents/", env!("CARGO_PKG_VERSION"));
/// `{model}` in the path of a parsed URL.
const MODEL: &str = "%7Bmodel%7D";

/// Fields of a request that a provider's `body` may not set: steps and budgets rest on them.
const OUR_FIELDS: &[&str] = &[
    "/model",
    "/messages",
    "/input",
    "/contents",
    "/tools",
    "/stream",
    "/n",
    "/max_tokens",
    "/max_completion_tokens",
    "/max_output_tokens",
    "/generationConfig/maxOutputTokens",
    "/generationConfig/candidateCount",
    "/options/num_predict",
];

pub(crate) struct Vendor {
    pub name: &'static str,
    /// The first one that is set holds the key.
    pub key_variables: &'static [&'static str],
    protocol: Protocol,
    url_variable: &'static str,
    url: &'static str,
    /// The last path segment, if the vendor's own clients add it to a base URL.
    version: Option<&'static str>,
}

pub(crate) const VENDORS: &[Vendor] = &[
    Vendor {
        name: "anthropic",
        key_variables: &["ANTHROPIC_API_KEY"],
        protocol: Protocol::Messages,
        url_variable: "ANTHROPIC_BASE_URL",
        url: "https://api.anthropic.com",
        version: Some("v1"),
    },
    Vendor {
        name: "gemini",
        key_variables: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        protocol: Protocol::Gemini,
        url_variable: "GOOGLE_GEMINI_BASE_URL",
        url: "https://generativelanguage.googleapis.com",
        version: Some("v1beta"),
    },
    Vendor {
        name: "ollama",
        key_variables: &["OLLAMA_API_KEY"],
        protocol: Protocol::Ollama,
        url_variable: "OLLAMA_HOST",
        url: "http://127.0.0.1:11434",
        version: Some("v1"),
    },
    Vendor {
        name: "openai",
        key_variables: &["OPENAI_API_KEY"],
        protocol: Protocol::ChatCompletions,
        url_variable: "OPENAI_BASE_URL",
        url: "https://api.openai.com/v1",
        version: None,
    },
    Vendor {
        name: "openrouter",
        key_variables: &["OPENROUTER_API_KEY"],
        protocol: Protocol::ChatCompletions,
        url_variable: "OPENROUTER_BASE_URL",
        url: "https://openrouter.ai/api/v1",
        version: None,
    },
];

pub(crate) struct Provider {
    pub name: String,
    vendor: Option<&'static Vendor>,
    settings: ProviderSettings,
    connection: OnceLock<Result<Connection>>,
}

pub(super) struct Connection {
    pub client: Client,
    pub headers: Headers,
    /// The scheme, host and port: all of the URL that is safe to show.
    pub origin: String,
    /// Whether the server shows an output schema to the model, besides holding it to that schema.
    pub shows_schema: bool,
    url: Url,
    protocol: Protocol,
    /// The protocol of a request with audio or video, which OpenAI takes only in Chat Completions.
    protocol_of_recordings: Protocol,
    /// Fields for every request.
    body: Option<Value>,
}

impl Connection {
    pub fn protocol(&self, has_recording: bool) -> Protocol {
        if has_recording { self.protocol_of_recordings } else { self.protocol }
    }

    /// Whether [`adjust`](Self::adjust) changes anything.
    pub fn adjusts(&self) -> bool {
        self.body.is_some() || self.url.path().contains(MODEL)
    }

    /// Makes the changes to a request's fields that the provider's settings ask for.
    pub fn adjust(&self, fields: &mut Value) {
        if self.url.path().contains(MODEL) {
            fields.as_object_mut().and_then(|fields| fields.shift_remove("model"));
        }
        merge(fields, self.body.clone().unwrap_or_default());
    }

    pub fn url(&self, protocol: Protocol, model: &str) -> Url {
        let (mut url, base) = (self.url.clone(), self.url.path());
        if base.contains(MODEL) {
            url.set_path(&base.replace(MODEL, model));
        } else {
            url.set_path(&[base, &protocol.path(model)].concat());
        }
        if protocol == Protocol::Gemini {
            url.query_pairs_mut().append_pair("alt", "sse");
        }
        url
    }
}

impl Provider {
    pub fn new(name: &str, config: &Config) -> Option<Self> {
        let vendor = VENDORS.iter().find(|vendor| vendor.name == name);
        let settings = config.providers.get(name);
        (vendor.is_some() || settings.is_some()).then(|| Self {
            name: name.to_owned(),
            vendor,
            settings: settings.cloned().unwrap_or_default(),
            connection: OnceLock::new(),
        })
    }

    /// Sets the client up on first use.
    pub(super) fn connect(&self, keys: &Keys, vendor_env: bool) -> Result<&Connection> {
        let open = || {
            let fail = |error| unavailable(format_args!("cannot use {}: {error}", self.name));
            self.open(keys, vendor_env).map_err(fail)
        };
        self.connection.get_or_init(open).as_ref().map_err(Error::clone)
    }

    /// What a person should check if the key is wrong.
    pub fn key_source(&self) -> Option<&str> {
        let command = self.settings.key_command.as_ref().map(|_| "its key_command");
        let vendors = self.vendor.map(|vendor| vendor.key_variables[0]);
        command.or(self.settings.key_env.as_deref()).or(vendors)
    }

    fn open(&self, keys: &Keys, vendor_env: bool) -> Result<Connection> {
        let from_env = || variable(self.vendor.filter(|_| vendor_env)?.url_variable);
        let own = self.vendor.map(|vendor| vendor.url);
        let url = self.settings.base_url.clone().or_else(from_env).or(own.map(Into::into));
        let url = self.base_url(&url.ok_or("it has no base_url")?);
        let url = url.map_err(|error| error.context("its base URL is wrong"))?;
        let hosted = url.scheme() == "https"
            && own
                .and_then(|own| http::parse_url(own).ok())
                .is_some_and(|own| own.origin() == url.origin());
        // OpenAI's regional hosts, such as eu.api.openai.com, are as new as its main one.
        let is_openai =
            url.domain().is_some_and(|it| format!(".{it}").ends_with(".api.openai.com"));
        let protocol = match self.settings.protocol {
            None if is_openai => Protocol::Responses,
            _ => self.protocol(),
        };

        let body = Some(&self.settings.body).filter(|it| !it.is_empty()).cloned().map(Value::from);
        let is_set = |field: &&&str| body.as_ref().is_some_and(|it| it.pointer(field).is_some());
        if let Some(field) = OUR_FIELDS.iter().find(is_set) {
            let field = field[1..].replace('/', ".");
            return Err(format!("its body may not set `{field}`, which the agent decides").into());
        }
        Ok(Connection {
            client: http::client(&url)?,
            headers: self.headers(keys, vendor_env, hosted)?,
            origin: url.origin().ascii_serialization(),
            shows_schema: hosted && self.name != "openrouter",
            url,
            protocol,
            protocol_of_recordings: self.protocol(),
            body,
        })
    }

    /// What it speaks, unless it is at OpenAI.
    pub(super) fn protocol(&self) -> Protocol {
        let vendors = self.vendor.map(|vendor| vendor.protocol);
        self.settings.protocol.or(vendors).unwrap_or(Protocol::ChatCompletions)
    }

    fn headers(&self, keys: &Keys, vendor_env: bool, hosted: bool) -> Result<Headers> {
        let ProviderSettings { key_env, key_command, headers, .. } = &self.settings;
        if key_env.is_some() && key_command.is_some() {
            return Err("it has both key_env and key_command; keep one".into());
        }
        // The message for a missing key names the variable, and would so print a key.
        let is_name = |name: &str| name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_');
        if key_env.as_deref().is_some_and(|name| !is_name(name)) {
            return Err("its key_env must be the name of a variable, and not the key".into());
        }
        let mut key = keys.of(&self.name).map(str::to_owned);
        let mut key_header = self.protocol().key_header();
        // Gateways in front of Anthropic usually take a bearer token.
        if self.name == "anthropic"
            && vendor_env
            && key.is_none()
            && key_env.is_none()
            && key_command.is_none()
            && let Some(token) = variable("ANTHROPIC_AUTH_TOKEN")
        {
            (key, key_header) = (Some(token), Protocol::ChatCompletions.key_header());
        }

        let mut usual = vec![("content-type", "application/json"), ("user-agent", USER_AGENT)];
        if self.protocol() == Protocol::Messages {
            // Version 2026-10-21 takes no temperature, and Bedrock lacks it for some models.
            usual.push(("anthropic-version", "2023-06-01"));
        }
        if !headers.values().any(|value| value.contains(KEY)) {
            usual.push(key_header);
        }
        let mut templates: Vec<_> = usual.into_iter().map(|(a, b)| (a.into(), b.into())).collect();
        for (name, value) in headers {
            let unset = |variable| format!("its header `{name}` needs {variable} to be set");
            templates.push((name.clone(), expand(value).map_err(unset)?));
        }

        if let Some(command) = key_command.clone() {
            let provider = self.name.clone();
            return Ok(Headers::Fetched {
                provider,
                command,
                templates,
                latest: Default::default(),
            });
        }
        let key = match (&key, self.key_source()) {
            (Some(key), _) => key,
            (None, Some(name)) if hosted || key_env.is_some() => {
                return Err(format!("it needs a key: set {name}").into());
            }
            // Local servers want no key, but some want the header.
            (None, _) => "none",
        };
        fill(&templates, key).map(Headers::Fixed)
    }

    /// Makes a base URL end in the API's version and a slash. One with `{model}` is complete.
    fn base_url(&self, text: &str) -> Result<Url> {
        let mut url = if self.name == "ollama" && !text.contains("://") {
            // OLLAMA_HOST is usually `host` or `host:port`.
            let has_port =
                text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
            http::parse_url(&format!("http://{text}{}", if has_port { "" } else { ":11434" }))?
        } else {
            http::parse_url(text)?
        };
        let path = url.path().trim_end_matches('/');
        let path = match self.vendor.and_then(|vendor| vendor.version) {
            _ if path.contains(MODEL) => path.to_owned(),
            // Only its Chat Completions are under `/v1`, which many give as its address.
            _ if self.protocol() == Protocol::Ollama => {
                format!("{}/", path.strip_suffix("/v1").unwrap_or(path))
            }
            Some(version) if path.rsplit('/').next() != Some(version) => {
                format!("{path}/{version}/")
            }
            _ => format!("{path}/"),
        };
        url.set_path(&path);
        Ok(url)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base_urls_take_the_forms_that_vendors_document() {
        for (provider, given, used) in [
            ("openai", "http://h:1/v1", "http://h:1/v1/"),
            ("openai", " https://h/x/?api-version=2\r\n", "https://h/x/?api-version=2"),
            ("anthropic", "https://h", "https://h/v1/"),
            ("anthropic", "https://h/proxy/v1/", "https://h/proxy/v1/"),
            ("gemini", "https://h/", "https://h/v1beta/"),
            ("ollama", "box", "http://box:11434/"),
            ("ollama", "[::1]", "http://[::1]:11434/"),
            ("ollama", "box:9", "http://box:9/"),
            ("ollama", "http://box:9/v1", "http://box:9/"),
        ] {
            let provider = Provider::new(provider, &Config::default()).unwrap();
            assert_eq!(provider.base_url(given).unwrap().as_str(), used);
        }
    }

    #[test]
    fn only_openai_itself_is_taken_to_speak_responses() {
        use Protocol::{ChatCompletions as Chat, Responses};
        for (base_url, protocol, spoken) in [
            (None, None, [Responses, Chat]),
            (Some("https://eu.api.openai.com/v1"), None, [Responses, Chat]),
            (Some("https://gateway.example/v1"), None, [Chat, Chat]),
            (None, Some(Chat), [Chat, Chat]),
        ] {
            let base_url = base_url.map(Into::into);
            let settings = ProviderSettings { base_url, protocol, ..Default::default() };
            let config =
                Config { providers: [("openai".into(), settings)].into(), ..Config::default() };
            let keys = Keys::gather(&config, &[("openai".into(), "key".into())].into(), false);
            let provider = Provider::new("openai", &config).unwrap();
            let connection = provider.connect(&keys, false).unwrap();
            assert_eq!([false, true].map(|recording| connection.protocol(recording)), spoken);
        }
    }

    #[test]
    fn a_hosted_provider_without_a_key_names_the_variable() {
        let config = Config::default();
        let keys = Keys::gather(&config, &Default::default(), false);
        let provider = Provider::new("anthropic", &config).unwrap();
        let error = provider.connect(&keys, false).err().unwrap();
        assert!(error.kind().is_run_fatal());
        assert_eq!(error.message(), "cannot use anthropic: it needs a key: set ANTHROPIC_API_KEY");
    }
}
