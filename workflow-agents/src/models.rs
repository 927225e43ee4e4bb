//! The executor that routes each call by its model's name.

use crate::{
    Config, McpServer, ModelSettings, Price, PriceTable, Program, ProviderSettings, Sandbox, Tool,
    api::{Api, Model, Policy, Step, check_attachments, unpriced},
    coding::Coder,
    error::{invalid, unavailable},
    keys::Keys,
    tools::Toolbox,
    worktree::Worktrees,
};
use std::{
    collections::BTreeMap,
    fmt,
    num::NonZeroU32,
    sync::{Arc, OnceLock},
    time::Duration,
};
use workflow_runtime::{Executor, Isolation, Quote, Reply, Request, Result, StepCtx};

/// Answers each agent call with the model that it names, such as `anthropic/claude-sonnet-5`.
///
/// Making one does no work and cannot fail. Keys are needed only when a call goes out, so a run
/// that replays in full needs none.
///
/// ```
/// use workflow_agents::{Models, Price};
///
/// let models = Models::from_env()
///     .default_model("fast")
///     .alias("fast", "openai/gpt-6.1-terra")
///     .requests_per_minute("fast", 500)
///     .base_url("lab", "http://127.0.0.1:8000/v1")
///     .price("lab/qwen3", Price::per_million(0.1, 0.4));
/// ```
#[derive(Default)]
pub struct Models {
    config: Config,
    given_keys: BTreeMap<String, String>,
    vendor_env: bool,
    policy: Policy,
    tools: Toolbox,
    api: Api,
    keys: OnceLock<Arc<Keys>>,
}

impl Models {
    /// An executor that takes keys and base URLs from each vendor's usual variables.
    pub fn from_env() -> Self {
        Self { vendor_env: true, ..Self::default() }
    }

    /// An executor that ignores the vendors' variables.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the settings in `config`. Its entries replace earlier ones of the same name.
    #[must_use]
    pub fn config(mut self, config: Config) -> Self {
        let Config {
            model,
            fallback,
            aliases,
            models,
            providers,
            commands,
            mcp,
            retries,
            idle_timeout,
            price_table,
        } = config;
        self.config.model = model.or(self.config.model);
        self.config.price_table = price_table.or(self.config.price_table);
        if !fallback.is_empty() {
            self.config.fallback = fallback;
        }
        self.config.aliases.extend(aliases);
        self.config.models.extend(models);
        self.config.providers.extend(providers);
        self.config.commands.extend(commands);
        self.policy.retries = retries.or(self.policy.retries);
        if let Some(seconds) = idle_timeout {
            self.policy.idle_timeout = Duration::from_secs(seconds.get().into());
        }
        mcp.into_iter().fold(self, |models, (name, server)| models.mcp(name, server))
    }

    /// Whether an agent on this model can have the tool `WebSearch`.
    pub fn has_web_search(&self, model: &str) -> bool {
        let Ok(name) = self.config.unalias(model) else { return false };
        match self.coder(name) {
            Some(_) => name.split('/').next() == Some("claude-code"),
            None => self
                .api
                .model(name, &self.config)
                .is_ok_and(|it| it.has_web_search(self.keys(), self.vendor_env)),
        }
    }

    /// Sets the model of an agent for which neither it nor its run names one.
    #[must_use]
    pub fn default_model(mut self, model: impl Into<String>) -> Self {
        self.config.model = Some(model.into());
        self
    }

    /// Adds a model that takes over from one that is down, for agents with no
    /// [fallback](workflow_runtime::Agent::fallback) of their own.
    #[must_use]
    pub fn fallback(mut self, model: impl Into<String>) -> Self {
        self.config.fallback.push(model.into());
        self
    }

    /// Lets `alias` stand for `model`. Steps are recorded under the model, not the alias.
    #[must_use]
    pub fn alias(mut self, alias: impl Into<String>, model: impl Into<String>) -> Self {
        self.config.aliases.insert(alias.into(), model.into());
        self
    }

    /// Sets a provider's base URL. A new name adds a provider that speaks Chat Completions.
    #[must_use]
    pub fn base_url(mut self, provider: impl Into<String>, url: impl Into<String>) -> Self {
        self.config.providers.entry(provider.into()).or_default().base_url = Some(url.into());
        self
    }

    /// Adds a provider, or replaces the settings of one.
    #[must_use]
    pub fn provider(mut self, name: impl Into<String>, settings: ProviderSettings) -> Self {
        self.config.providers.insert(name.into(), settings);
        self
    }

    /// Sets a provider's key.
    #[must_use]
    pub fn key(mut self, provider: impl Into<String>, key: impl Into<String>) -> Self {
        self.given_keys.insert(provider.into(), key.into());
        self
    }

    /// Sets a model's price, in place of the bundled table's.
    #[must_use]
    pub fn price(self, model: impl Into<String>, price: Price) -> Self {
        self.set(model, |settings| settings.price = Some(price))
    }

    /// Takes prices from `table` for the models that it lists, in place of the bundled table's.
    #[must_use]
    pub fn price_table(mut self, table: PriceTable) -> Self {
        self.config.price_table = Some(table);
        self
    }

    /// Spaces the requests to a model evenly. Zero lifts the limit.
    #[must_use]
    pub fn requests_per_minute(self, model: impl Into<String>, requests: u32) -> Self {
        self.set(model, |settings| settings.requests_per_minute = NonZeroU32::new(requests))
    }

    /// Spaces the requests to a model by the tokens that they use. Zero lifts the limit.
    #[must_use]
    pub fn tokens_per_minute(self, model: impl Into<String>, tokens: u32) -> Self {
        self.set(model, |settings| settings.tokens_per_minute = NonZeroU32::new(tokens))
    }

    /// Sets a model's output limit for agents that set none. Zero restores the default.
    #[must_use]
    pub fn max_tokens(self, model: impl Into<String>, tokens: u32) -> Self {
        self.set(model, |settings| settings.max_tokens = NonZeroU32::new(tokens))
    }

    /// Sets the most input tokens that a model takes, in place of the bundled table's figure. A
    /// conversation is compacted to fit it, and a budget reserves that many for a PDF, audio, video
    /// or a web search. Zero restores the default.
    #[must_use]
    pub fn context_window(self, model: impl Into<String>, tokens: u32) -> Self {
        self.set(model, |settings| settings.context_window = NonZeroU32::new(tokens))
    }

    /// Sets how often a call is repeated after a passing fault; 8 unless set.
    #[must_use]
    pub fn retries(mut self, retries: u32) -> Self {
        self.policy.retries = Some(retries);
        self
    }

    /// Sets how long a silence counts as a hung model or MCP tool; ten minutes unless set.
    #[must_use]
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.policy.idle_timeout = timeout;
        self
    }

    /// Lets `name`, and `name/MODEL`, stand for a program.
    #[must_use]
    pub fn command(mut self, name: impl Into<String>, program: Program) -> Self {
        self.config.commands.insert(name.into(), program);
        self
    }

    /// Offers a tool to the agents that name it. It replaces any other of that name.
    ///
    /// It takes `NAME::tool()` of a [`#[tool]`](macro@crate::tool), and `NAME::workflow().tool()`.
    #[must_use]
    pub fn tool(mut self, tool: impl Into<Tool>) -> Self {
        self.tools.add(tool.into());
        self
    }

    /// Offers an MCP server's tools to the agents that name `name` or `name/TOOL`. The server is
    /// started when an agent first needs it, and shared. Using it takes the `mcp` feature.
    #[must_use]
    pub fn mcp(mut self, name: impl Into<String>, server: McpServer) -> Self {
        let name = name.into();
        self.tools.add_server(name.clone(), server.clone());
        self.config.mcp.insert(name, server);
        self
    }

    fn set(mut self, model: impl Into<String>, change: impl FnOnce(&mut ModelSettings)) -> Self {
        change(self.config.models.entry(model.into()).or_default());
        self
    }

    fn keys(&self) -> &Arc<Keys> {
        let gather = || Keys::gather(&self.config, &self.given_keys, self.vendor_env).into();
        self.keys.get_or_init(gather)
    }

    fn coder<'a>(&'a self, name: &'a str) -> Option<Coder<'a>> {
        Coder::named(name, &self.config, &self.api)
    }

    /// The models that may take over from `first`, in order.
    fn fallbacks(&self, request: &Request, first: &str) -> Result<Vec<Arc<Model>>> {
        let own = &request.agent.fallback;
        let mut models = Vec::new();
        for name in if own.is_empty() { &self.config.fallback } else { own } {
            let name = self.config.unalias(name)?;
            if self.coder(name).is_some() {
                let message = format_args!("{name} cannot be a fallback: name a model of an API");
                return Err(unavailable(message));
            }
            if name != first {
                let model = self.api.model(name, &self.config);
                models.push(model.map_err(|error| error.context("the fallback is wrong"))?);
            }
        }
        Ok(models)
    }

    /// The model that a request's name, or the lack of one, stands for.
    fn model_name<'a>(&'a self, request: &'a Request) -> Result<&'a str> {
        let name = request.agent.model.as_ref().or(self.config.model.as_ref()).ok_or_else(|| {
            unavailable(format_args!(
                "no model is named for agent `{}`: pass --model, set `model` in workflow.toml, or \
                 call Agent::model or Models::default_model with a name such as openai/gpt-6.1-terra",
                request.agent.name
            ))
        })?;
        self.config.unalias(name)
    }
}

impl Executor for Models {
    async fn prepare(&self, request: &mut Request) -> Result<()> {
        let name = self.model_name(request)?.to_owned();
        request.agent.model = Some(name.clone());
        if let Some(coder) = self.coder(&name) {
            return coder.prepare(request);
        }
        self.api.model(&name, &self.config)?;
        // A mistake there should not wait for an outage to show.
        self.fallbacks(request, &name)?;
        if request.conversation.is_some() {
            let message = format_args!("{name} cannot continue a coding agent's conversation");
            return Err(invalid(message));
        }
        check_attachments(request)?;
        self.tools.prepare(request, self.keys()).await
    }

    fn quote(&self, request: &Request) -> Quote {
        if let Some(coder) = self.model_name(request).ok().and_then(|name| self.coder(name)) {
            return coder.quote(request);
        }
        let model = self.model_name(request).and_then(|name| self.api.model(name, &self.config));
        model.map_or_else(|_| Quote::default(), |model| model.quote(request))
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        let name = self.model_name(request)?;
        if let Some(coder) = self.coder(name) {
            if request.agent.max_usd.is_some() && !coder.quote(request).priced {
                return Err(unpriced(name));
            }
            if !request.agent.fallback.is_empty() {
                ctx.log(format_args!("no fallback can take over from {name}"));
            }
            return Box::pin(coder.execute(request, ctx, self.keys())).await;
        }
        let (model, fallbacks) =
            (self.api.model(name, &self.config)?, self.fallbacks(request, name)?);
        let Self { policy, vendor_env, .. } = *self;
        let keys = self.keys();
        // A history is not there yet when a request is prepared.
        if !request.history.is_empty() {
            check_attachments(request)?;
        }
        let tools = self.tools.defined(request, keys).await?;
        if tools.iter().any(|tool| tool.starts_programs()) {
            Sandbox::of(ctx).require()?;
        }
        let step =
            Step { policy, keys, vendor_env, tools: &tools, request, ctx, dir: &OnceLock::new() };
        step.run(&model, &fallbacks).await
    }

    fn takes_history(&self, request: &Request) -> bool {
        self.model_name(request).is_ok_and(|name| self.coder(name).is_none())
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Some(&Worktrees)
    }

    async fn close(&self) -> Result<()> {
        self.tools.close().await
    }
}

impl fmt::Debug for Models {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Models").field("model", &self.config.model).finish_non_exhaustive()
    }
}

impl Config {
    /// Follows aliases to a model's name.
    pub fn unalias<'a>(&'a self, name: &'a str) -> Result<&'a str> {
        std::iter::successors(Some(name), |name| self.aliases.get(*name).map(String::as_str))
            .take(self.aliases.len() + 1)
            .find(|name| !self.aliases.contains_key(*name))
            .ok_or_else(|| unavailable(format_args!("the alias `{name}` leads back to itself")))
    }
}
