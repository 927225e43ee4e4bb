//! The settings of [`Models`](crate::Models) as data.

use crate::{PriceTable, Program};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use std::{collections::BTreeMap, fmt, num::NonZeroU32};

/// The settings of [`Models`](crate::Models), in the shape that `workflow.toml` has them.
///
/// A file names the variable that holds a key, never the key.
///
/// ```
/// use workflow_agents::{Config, Models};
///
/// let config: Config = serde_json::from_str(
///     r#"{ "model": "fast", "aliases": { "fast": "anthropic/claude-haiku-4-5" } }"#,
/// )?;
/// let models = Models::from_env().config(config);
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// The model of an agent for which neither it nor its run names one.
    pub model: Option<String>,
    /// The models that take over, in order, from one that is down, for agents that name none. One
    /// may stand without a list.
    #[serde(deserialize_with = "one_or_more")]
    pub fallback: Vec<String>,
    /// Short names for models.
    pub aliases: BTreeMap<String, String>,
    /// Prices and limits, by `provider/NAME` or alias.
    pub models: BTreeMap<String, ModelSettings>,
    /// Newer prices than the bundled ones, given as the path of their file.
    pub price_table: Option<PriceTable>,
    /// Endpoints, by provider. A new name adds a provider.
    pub providers: BTreeMap<String, ProviderSettings>,
    /// Programs that answer as models, by name; and how to start `claude-code` and `codex`.
    pub commands: BTreeMap<String, Program>,
    /// MCP servers, by name. Using one takes the `mcp` feature.
    pub mcp: BTreeMap<String, McpServer>,
    /// How often a call is repeated after a passing fault; 8 unless set.
    pub retries: Option<u32>,
    /// How many seconds of silence count as a hung model or tool; 600 unless set.
    pub idle_timeout: Option<NonZeroU32>,
}

fn one_or_more<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a model's name, or a list of them")]
    enum Names {
        Line(String),
        List(Vec<String>),
    }
    Ok(match Names::deserialize(deserializer)? {
        // As in an agent file.
        Names::Line(line) => line.split(',').map(|name| name.trim().into()).collect(),
        Names::List(names) => names,
    })
}

/// The price and limits of one model.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ModelSettings {
    /// Its price, in place of the bundled table's.
    pub price: Option<Price>,
    /// The most requests a minute. Requests are spaced evenly.
    pub requests_per_minute: Option<NonZeroU32>,
    /// The most tokens a minute, of all classes.
    pub tokens_per_minute: Option<NonZeroU32>,
    /// The output limit of agents that set none.
    pub max_tokens: Option<NonZeroU32>,
    /// The most input tokens that it takes, in place of the bundled table's figure. A conversation
    /// is compacted to fit it, a budget reserves that many for a PDF, audio, video or a web search,
    /// and Ollama loads that context.
    pub context_window: Option<NonZeroU32>,
}

/// Dollars per million tokens. Reasoning costs the same as other output.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    /// Plain input.
    pub input: f64,
    /// Output.
    pub output: f64,
    /// Input read from a prompt cache; as `input` unless set.
    pub cache_read: Option<f64>,
    /// Input written to a prompt cache; as `input` unless set.
    pub cache_write: Option<f64>,
}

impl Price {
    /// A price for input and for output.
    pub fn per_million(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: None, cache_write: None }
    }

    /// Sets the prices of reading and writing a prompt cache.
    #[must_use]
    pub fn cache(self, read: f64, write: f64) -> Self {
        Self { cache_read: Some(read), cache_write: Some(write), ..self }
    }
}

/// The API that a provider speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Protocol {
    /// OpenAI's `/responses`.
    Responses,
    /// OpenAI's `/chat/completions`, which most other servers speak too.
    ChatCompletions,
    /// Anthropic's `/messages`.
    Messages,
    /// Google's `/models/NAME:streamGenerateContent`.
    Gemini,
    /// Ollama's `/api/chat`.
    Ollama,
}

/// Where a provider is, what it speaks and how to get its key.
///
/// ```
/// use workflow_agents::{Models, Protocol, ProviderSettings};
///
/// let gateway = ProviderSettings::url("https://gateway.example.com/anthropic/v1")
///     .protocol(Protocol::Messages)
///     .key_command(["vault", "read", "-field=token", "secret/gateway"])
///     .header("authorization", "Bearer {key}")
///     .body("service_tier", "standard_only");
/// let models = Models::from_env().provider("gateway", gateway);
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ProviderSettings {
    /// Its base URL, in the form that the vendor's own variable takes. One with `{model}` in its
    /// path is the whole URL, and names the model in place of the request's body.
    pub base_url: Option<String>,
    /// What it speaks; unless set, its vendor's protocol, or else Chat Completions.
    pub protocol: Option<Protocol>,
    /// The environment variable that holds its key.
    pub key_env: Option<String>,
    /// A program that prints its key, with its arguments. It is run again every five minutes, and
    /// when the key is rejected.
    pub key_command: Option<Vec<String>>,
    /// Headers for every request. `${NAME}` in a value stands for that variable. `{key}` stands for
    /// the key, which then goes in no other header.
    pub headers: BTreeMap<String, String>,
    /// Fields to merge into every request's body.
    pub body: Map<String, Value>,
}

impl ProviderSettings {
    /// A provider at this [base URL](Self::base_url).
    pub fn url(base_url: impl Into<String>) -> Self {
        Self { base_url: Some(base_url.into()), ..Self::default() }
    }

    /// Sets what it speaks.
    #[must_use]
    pub fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    /// Names the environment variable that holds its key.
    #[must_use]
    pub fn key_env(self, variable: impl Into<String>) -> Self {
        Self { key_env: Some(variable.into()), ..self }
    }

    /// Sets the [program](field@Self::key_command) that prints its key.
    #[must_use]
    pub fn key_command(self, command: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { key_command: Some(command.into_iter().map(Into::into).collect()), ..self }
    }

    /// Adds a [header](Self::headers) to every request.
    #[must_use]
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Adds a field to every request's body.
    #[must_use]
    pub fn body(mut self, field: impl Into<String>, value: impl Into<Value>) -> Self {
        self.body.insert(field.into(), value.into());
        self
    }
}

// The URL, headers and arguments often carry tokens.
impl fmt::Debug for ProviderSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProviderSettings")
            .field("protocol", &self.protocol)
            .field("key_env", &self.key_env)
            .finish_non_exhaustive()
    }
}

/// A Model Context Protocol server: a program to start, or a URL.
///
/// ```
/// use workflow_agents::McpServer;
///
/// let time = McpServer::command("uvx", ["mcp-server-time"]).read_only(["convert_time"]);
/// ```
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct McpServer {
    /// The program, which speaks MCP on its standard input and output.
    pub command: Option<String>,
    /// The program's arguments.
    pub args: Vec<String>,
    /// Variables to add to the program's environment.
    pub env: BTreeMap<String, String>,
    /// The address of a streamable HTTP server.
    pub url: Option<String>,
    /// The environment variable that holds that server's bearer token.
    pub key_env: Option<String>,
    /// Tools that change nothing, besides those that the server marks so.
    pub read_only: Vec<String>,
    /// Tools whose every call waits for a person, as with [`Risk::G3`](workflow_runtime::Risk::G3).
    pub approve: Vec<String>,
}

impl McpServer {
    /// A server that is started as a child process.
    pub fn command(
        program: impl Into<String>,
        args: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        let args = args.into_iter().map(Into::into).collect();
        Self { command: Some(program.into()), args, ..Self::default() }
    }

    /// A server that is reached over streamable HTTP.
    pub fn url(url: impl Into<String>) -> Self {
        Self { url: Some(url.into()), ..Self::default() }
    }

    /// Adds a variable to the program's environment.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Declares that these tools change nothing.
    #[must_use]
    pub fn read_only(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        self.read_only.extend(tools.into_iter().map(Into::into));
        self
    }

    /// Has every call of these tools wait for a person. A name that the server lacks ends the run.
    #[must_use]
    pub fn approve(mut self, tools: impl IntoIterator<Item: Into<String>>) -> Self {
        self.approve.extend(tools.into_iter().map(Into::into));
        self
    }
}

// Arguments, variables and the URL often carry tokens.
impl fmt::Debug for McpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("McpServer").field("command", &self.command).finish_non_exhaustive()
    }
}
