//! Where each provider is, what it speaks and how it is reached.

use crate::{
    Config, ProviderSettings,
    error::unavailable,
    http,
    keys::{Keys, variable},
};
use genai::{
    adapter::AdapterKind,
    resolver::{AuthData, Endpoint},
};
use std::sync::OnceLock;
use workflow_runtime::{Error, Result};

pub(crate) struct Vendor {
    pub name: &'static str,
    /// The first one that is set holds the key.
    pub key_variables: &'static [&'static str],
    protocol: AdapterKind,
    url_variable: &'static str,
    url: &'static str,
    /// The last path segment, if the vendor's own clients add it to a base URL.
    version: Option<&'static str>,
}

pub(crate) const VENDORS: &[Vendor] = &[
    Vendor {
        name: "anthropic",
        key_variables: &["ANTHROPIC_API_KEY"],
        protocol: AdapterKind::Anthropic,
        url_variable: "ANTHROPIC_BASE_URL",
        url: "https://api.anthropic.com",
        version: Some("v1"),
    },
    Vendor {
        name: "gemini",
        key_variables: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        protocol: AdapterKind::Gemini,
        url_variable: "GOOGLE_GEMINI_BASE_URL",
        url: "https://generativelanguage.googleapis.com",
        version: Some("v1beta"),
    },
    // genai's adapter for Ollama's own API drops schemas and all but one result of a turn's tools.
    Vendor {
        name: "ollama",
        key_variables: &["OLLAMA_API_KEY"],
        protocol: AdapterKind::OpenAI,
        url_variable: "OLLAMA_HOST",
        url: "http://127.0.0.1:11434",
        version: Some("v1"),
    },
    Vendor {
        name: "openai",
        key_variables: &["OPENAI_API_KEY"],
        protocol: AdapterKind::OpenAI,
        url_variable: "OPENAI_BASE_URL",
        url: "https://api.openai.com/v1",
        version: None,
    },
    Vendor {
        name: "openrouter",
        key_variables: &["OPENROUTER_API_KEY"],
        protocol: AdapterKind::OpenAI,
        url_variable: "OPENROUTER_BASE_URL",
        url: "https://openrouter.ai/api/v1",
        version: None,
    },
];

pub(crate) struct Provider {
    pub name: String,
    pub protocol: AdapterKind,
    vendor: Option<&'static Vendor>,
    settings: ProviderSettings,
    connection: OnceLock<Result<Connection>>,
}

pub(crate) struct Connection {
    pub client: genai::Client,
    pub endpoint: Endpoint,
    pub auth: AuthData,
    /// The scheme, host and port: all of the URL that is safe to show.
    pub origin: String,
    /// Whether the server shows an output schema to the model, besides holding it to that schema.
    pub shows_schema: bool,
}

impl Provider {
    pub fn new(name: &str, config: &Config) -> Option<Self> {
        let vendor = VENDORS.iter().find(|vendor| vendor.name == name);
        let settings = config.providers.get(name);
        (vendor.is_some() || settings.is_some()).then(|| Self {
            name: name.to_owned(),
            protocol: vendor.map_or(AdapterKind::OpenAI, |vendor| vendor.protocol),
            vendor,
            settings: settings.cloned().unwrap_or_default(),
            connection: OnceLock::new(),
        })
    }

    /// Sets the client up on first use.
    pub fn connect(&self, keys: &Keys, vendor_env: bool) -> Result<&Connection> {
        let open = || {
            let fail = |error| unavailable(format_args!("cannot use {}: {error}", self.name));
            self.open(keys, vendor_env).map_err(fail)
        };
        self.connection.get_or_init(open).as_ref().map_err(Error::clone)
    }

    /// The variable in which a person should put the key.
    pub fn key_variable(&self) -> Option<&str> {
        self.settings.key_env.as_deref().or(self.vendor.map(|vendor| vendor.key_variables[0]))
    }

    fn open(&self, keys: &Keys, vendor_env: bool) -> Result<Connection> {
        let from_env = || variable(self.vendor.filter(|_| vendor_env)?.url_variable);
        let own = self.vendor.map(|vendor| vendor.url);
        let url = self.settings.base_url.clone().or_else(from_env).or(own.map(Into::into));
        let url = self.base_url(&url.ok_or("it has no base_url")?);
        let url = url.map_err(|error| error.context("its base URL is wrong"))?;
        let origin = url.origin().ascii_serialization();
        let hosted = url.scheme() == "https"
            && own
                .and_then(|own| http::parse_url(own).ok())
                .is_some_and(|own| own.origin() == url.origin());

        let key = match (keys.of(&self.name), self.key_variable()) {
            (Some(key), _) => key,
            (None, Some(name)) if hosted || self.settings.key_env.is_some() => {
                return Err(format!("it needs a key: set {name}").into());
            }
            // Local servers want none, but the client always sends one.
            (None, _) => "none",
        };
        if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("its key has a space or a character that is not ASCII".into());
        }
        Ok(Connection {
            client: genai::Client::builder().with_reqwest(http::client(&url)?).build()?,
            endpoint: Endpoint::from_owned(url.as_str()),
            auth: AuthData::from_single(key),
            origin,
            shows_schema: hosted && self.name != "openrouter",
        })
    }

    /// Makes a base URL end in the API's version and a slash.
    fn base_url(&self, text: &str) -> Result<reqwest::Url> {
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
            ("ollama", "box", "http://box:11434/v1/"),
            ("ollama", "[::1]", "http://[::1]:11434/v1/"),
            ("ollama", "box:9", "http://box:9/v1/"),
        ] {
            let provider = Provider::new(provider, &Config::default()).unwrap();
            assert_eq!(provider.base_url(given).unwrap().as_str(), used);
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
