//! Tools: what an agent can call, and which ones a request gets.

mod call;
mod dir;
mod fetch;
mod files;
#[cfg(feature = "mcp")]
mod mcp;
#[cfg(feature = "mcp")]
mod mcp_result;
mod output;
mod rules;
mod search;
mod shell;
mod toolbox;

pub(crate) use call::call;
pub use dir::StepDir;
pub(crate) use output::Output;
pub(crate) use toolbox::Toolbox;

use futures_util::future::BoxFuture;
use output::RESULT_BYTES;
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{borrow::Cow, fmt, sync::Arc};
use workflow_runtime::{Error, Result, Risk, StepCtx, Workflow, WorkflowTool};

/// Where among a request's `extra` the definitions of its tools are.
pub(crate) const DEFINITIONS: &str = "tools";

/// The provider's own web search. Claude Code has this name for its own.
pub(crate) const WEB_SEARCH: &str = "WebSearch";

/// The shell in which nothing can be changed.
pub(crate) const READ_ONLY_SHELL: &str = "read_only_shell";

/// The names of providers' own tools, with which ours must not clash.
const PROVIDER_TOOLS: &[&str] =
    &["web_search", "googleSearch", "googleSearchRetrieval", "codeExecution", "urlContext"];

type Handler =
    dyn for<'a> Fn(Value, &'a StepCtx, &'a StepDir) -> BoxFuture<'a, Result<Output>> + Send + Sync;

type OnceKey = dyn Fn(&Value) -> Result<String> + Send + Sync;

/// Something that a model can call. [`#[tool]`](macro@crate::tool) makes one from a function, and
/// `Tool::from(NAME::workflow().tool())` from a workflow.
#[derive(Clone)]
pub struct Tool {
    name: String,
    description: String,
    /// A workflow may have none, which fails the steps that name it.
    schema: Result<Value>,
    origin: Origin,
    read_only: bool,
    idempotent: bool,
    once: Option<Arc<OnceKey>>,
    approve: Option<Risk>,
    /// Checks a function's arguments without calling it.
    fits: fn(&Value) -> Result<()>,
    body: Body,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Program,
    BuiltIn,
    Server,
}

#[derive(Clone)]
enum Body {
    Function(Arc<Handler>),
    Workflow(Workflow),
}

impl Tool {
    /// A tool whose arguments are the fields of `A`. A string result reaches the model as it is,
    /// and any other as JSON. The tool is assumed to change things.
    ///
    /// ```
    /// use workflow_agents::Tool;
    ///
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Sum { numbers: Vec<f64> }
    ///
    /// let sum = Tool::new("sum", "Adds numbers.", |sum: Sum, _ctx, _dir| {
    ///     Box::pin(async move { Ok(sum.numbers.iter().sum::<f64>()) })
    /// })
    /// .read_only();
    /// ```
    pub fn new<A, T, F>(name: impl Into<String>, description: impl Into<String>, run: F) -> Self
    where
        A: DeserializeOwned + JsonSchema,
        T: Serialize + 'static,
        F: for<'a> Fn(A, &'a StepCtx, &'a StepDir) -> BoxFuture<'a, Result<T>>
            + Send
            + Sync
            + 'static,
    {
        let mut settings = SchemaSettings::draft2020_12();
        settings.meta_schema = None;
        settings.inline_subschemas = true;
        let mut schema = settings.into_generator().into_root_schema_for::<A>();
        schema.remove("title");
        schema.ensure_object().entry("properties").or_insert(Value::Object(Default::default()));
        let body = Body::function(move |arguments, ctx, dir| {
            let running = parse(&arguments).map(|parsed| run(parsed, ctx, dir));
            Box::pin(async move { Ok(Output::plain(serde_json::to_value(running?.await?)?)) })
        });
        let fits = |arguments: &Value| parse::<A>(arguments).map(drop);
        Self { fits, ..Self::of(name.into(), description.into(), Ok(schema.into()), body) }
    }

    /// Declares that the tool changes nothing, so a step that has it is only a reading step. Its
    /// calls in one turn run together, and one that is cut off runs again.
    #[must_use]
    pub fn read_only(self) -> Self {
        Self { read_only: true, ..self }
    }

    /// Has the tool's effect once for each `key` of its arguments, in a run and its forks. A later
    /// call with that key gets the first one's result. If a call fails, a person says what happened,
    /// unless its error is [`not_performed`](Error::not_performed).
    ///
    /// ```
    /// use workflow_agents::Tool;
    /// use workflow_runtime::Risk;
    ///
    /// #[derive(serde::Deserialize, schemars::JsonSchema)]
    /// struct Refund { order: u64, cents: u64 }
    ///
    /// let refund = Tool::new("refund", "Pays an order back.", |it: Refund, _ctx, _dir| {
    ///     Box::pin(async move { Ok(format!("{} cents are on their way", it.cents)) })
    /// })
    /// .once(|it: Refund| it.order)
    /// .approve(Risk::G3);
    /// ```
    #[must_use]
    pub fn once<A: DeserializeOwned, K: ToString>(
        self,
        key: impl Fn(A) -> K + Send + Sync + 'static,
    ) -> Self {
        let key = move |arguments: &Value| Ok(key(parse(arguments)?).to_string());
        Self { once: Some(Arc::new(key)), ..self }
    }

    /// Declares that a call which was cut off may simply run again, under the same
    /// [idempotency key](StepCtx::idempotency_key). Otherwise a person says what happened.
    #[must_use]
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }

    /// Has each call wait for an approval of its arguments. The model is told of a rejection.
    #[must_use]
    pub fn approve(self, risk: Risk) -> Self {
        Self { approve: Some(risk), ..self }
    }

    fn of(name: String, description: String, schema: Result<Value>, body: Body) -> Self {
        Self {
            name,
            description,
            schema,
            origin: Origin::Program,
            read_only: false,
            idempotent: false,
            once: None,
            approve: None,
            fits: |_| Ok(()),
            body,
        }
    }

    pub(crate) fn wire_name(&self) -> Cow<'_, str> {
        wire_name(&self.name)
    }
}

impl Body {
    fn function<F>(handler: F) -> Self
    where
        F: for<'a> Fn(Value, &'a StepCtx, &'a StepDir) -> BoxFuture<'a, Result<Output>>
            + Send
            + Sync
            + 'static,
    {
        Self::Function(Arc::new(handler))
    }
}

impl From<WorkflowTool> for Tool {
    fn from(WorkflowTool { workflow, description, schema, .. }: WorkflowTool) -> Self {
        Self::of(workflow.name().into(), description, schema, Body::Workflow(workflow))
    }
}

/// The name by which a model knows a tool.
pub(crate) fn wire_name(name: &str) -> Cow<'_, str> {
    if PROVIDER_TOOLS.contains(&name) { format!("{name}_").into() } else { name.into() }
}

fn parse<A: DeserializeOwned>(arguments: &Value) -> Result<A> {
    serde_path_to_error::deserialize(arguments).map_err(Error::msg)
}

impl fmt::Debug for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tool").field("name", &self.name).finish_non_exhaustive()
    }
}
