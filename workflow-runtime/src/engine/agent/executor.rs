//! The seam between the runtime and whatever answers agent calls.

use crate::engine::{Isolation, Message, Run, StepCtx};
use crate::types::{Agent, Changes, Quote, Result, Usd};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::{Arc, Weak};
use std::{collections::BTreeMap, path::PathBuf};

/// Answers agent calls: a model API, a coding agent, a model in this process.
///
/// The runtime does the rest: limits, budgets, timeouts, validation, repair and replay.
///
/// ```
/// use workflow_runtime::{Executor, Reply, Request, Result, StepCtx};
///
/// struct Shout;
///
/// impl Executor for Shout {
///     async fn execute(&self, request: &Request, _: &StepCtx) -> Result<Reply> {
///         Ok(Reply::new(request.goal.to_uppercase()))
///     }
/// }
/// ```
pub trait Executor: Send + Sync + 'static {
    /// Answers one request.
    ///
    /// Report tokens and cost with [`StepCtx::charge`] as soon as they are known, so that a call
    /// which then fails or is cancelled still counts. Retry passing faults here: an error fails
    /// the step, and one whose kind [is run-fatal](crate::ErrorKind::is_run_fatal) ends the run.
    /// On a stop or a timeout the future is dropped, unless it watches [`StepCtx::cancelled`].
    fn execute(
        &self,
        request: &Request,
        ctx: &StepCtx,
    ) -> impl Future<Output = Result<Reply>> + Send;

    /// Writes into the request whatever else decides the answer, before the request is hashed:
    /// the model that a default or an alias stands for, tool definitions, the permissions that
    /// the model implies. It is called for replayed steps too, so it should need no key.
    fn prepare(&self, request: &mut Request) -> impl Future<Output = Result<()>> + Send {
        let _ = request;
        async { Ok(()) }
    }

    /// Says what a prepared request can cost. The default knows no price and no bound.
    fn quote(&self, request: &Request) -> Quote {
        let _ = request;
        Quote::default()
    }

    /// Whether it sends a prepared request's [`history`](Request::history) to the model. If not, a
    /// call that has one fails.
    fn takes_history(&self, request: &Request) -> bool {
        let _ = request;
        false
    }

    /// What gives [isolated](crate::AgentCall::isolate) steps their own copies of a repository.
    /// [`execute`](Self::execute) then finds the copy in the request's `cwd`. Without it, an
    /// isolated step ends the run.
    fn isolation(&self) -> Option<&dyn Isolation> {
        None
    }

    /// Releases what the executor holds. Its [`AgentRuntime`](crate::AgentRuntime) calls it once.
    fn close(&self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// One agent call. Everything but `writes_allowed`, `repairs`, `notice` and the agent's `fallback`
/// goes into the step's request hash.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    /// The agent, with the call's or the run's model filled in.
    pub agent: Agent,
    /// What it is asked to do.
    pub goal: String,
    /// Images and files that go with the goal.
    pub attachments: Vec<Attachment>,
    /// The directory that it works in, if not the process's.
    pub cwd: Option<PathBuf>,
    /// Whether it works in its own copy of the repository that `cwd` is in.
    #[serde(default)]
    pub isolated: bool,
    /// The changes that its copy starts with.
    pub builds_on: Option<Changes>,
    /// The [conversation](Reply::conversation) that it continues, and leaves as it was.
    pub conversation: Option<String>,
    /// What was said before the goal, oldest first. It is filled in after [`Executor::prepare`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Message>,
    /// Whether the run [allows writing](crate::Launch::allow_writes). [`Executor::prepare`] decides
    /// what that means for the agent's permissions.
    #[serde(default)]
    pub writes_allowed: bool,
    /// The JSON Schema that the answer must fit. The reply's text is then the JSON.
    pub schema: Option<Arc<Value>>,
    /// Anything else that decides the answer, set by [`Executor::prepare`].
    pub extra: BTreeMap<String, Value>,
    /// Earlier replies that did not fit the schema, oldest first. When there are any, ask for a
    /// corrected answer and do not redo the task.
    #[serde(skip)]
    pub repairs: Vec<Repair>,
    /// What the model must be told after its recorded turns, before its next: the copy in which it
    /// made them is lost, and this one may lack their edits.
    #[serde(skip)]
    pub notice: Option<String>,
    /// See [`ext::keep_with_run`](crate::ext::keep_with_run).
    #[serde(skip)]
    pub(crate) stays_with_run: bool,
    #[serde(skip)]
    pub(crate) run: Weak<Run>,
}

impl Request {
    /// A request for text.
    pub fn new(agent: Agent, goal: impl Into<String>) -> Self {
        Self { isolated: agent.isolated, agent, goal: goal.into(), ..Self::default() }
    }

    /// A quote that is the agent's whole dollar limit shrinks by what the step has cost.
    pub(crate) fn quote_after(&self, quote: Quote, cost: Option<Usd>) -> Quote {
        let limit = quote.max_usd.filter(|most| self.agent.max_usd == Some(*most));
        Quote { max_usd: limit.map(|it| it - cost.unwrap_or_default()).or(quote.max_usd), ..quote }
    }

    /// The value that the run has [remembered](StepCtx::remember) under `name`.
    pub fn recall(&self, name: &str) -> Option<String> {
        self.run.upgrade()?.with_replay(|replay| replay.history.remembered.get(name).cloned())
    }

    /// Has the run keep a value under `name`, unless it has one. With that, [`Executor::prepare`]
    /// can give a replayed step its old request when a server has changed or is down.
    pub fn remember(&self, name: &str, value: &str) {
        self.run.upgrade().map(|run| run.remember(name, value));
    }
}

/// A reply that did not fit the schema.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repair {
    /// The reply.
    pub reply: Reply,
    /// A message for the model that says what is wrong and asks for corrected JSON.
    pub message: String,
}

/// An image or a file that goes with a goal. Its bytes are part of the request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    /// The name that the model sees.
    pub name: String,
    /// Its media type, such as `image/png`.
    pub media_type: String,
    /// Its content.
    pub bytes: Arc<[u8]>,
}

impl Attachment {
    /// An attachment with this content.
    pub fn new(
        name: impl Into<String>,
        media_type: impl Into<String>,
        bytes: impl Into<Arc<[u8]>>,
    ) -> Self {
        Self { name: name.into(), media_type: media_type.into(), bytes: bytes.into() }
    }
}

/// What an executor answers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reply {
    /// The final text.
    pub text: String,
    /// Why the model stopped.
    pub stop: StopReason,
    /// The model that really answered, if the executor knows.
    pub model: Option<String>,
    /// Whether that is another model than the one asked for.
    #[serde(default)]
    pub drifted: bool,
    /// Whether the answer certainly rests on the request alone: the model called none of its tools.
    #[serde(default)]
    pub called_no_tool: bool,
    /// An id by which the executor can continue the conversation from here.
    pub conversation: Option<String>,
    /// What the executor [transcribed](StepCtx::transcribe) on the way. The runtime fills it in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub transcript: Vec<Value>,
}

impl Reply {
    /// A complete answer.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Sets why the model stopped.
    #[must_use]
    pub fn stop(self, stop: StopReason) -> Self {
        Self { stop, ..self }
    }
}

/// Why a model stopped. Anything but `Completed` fails the step and keeps the text in the error.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StopReason {
    /// It finished its answer.
    #[default]
    Completed,
    /// It reached its token limit or filled its context.
    MaxTokens,
    /// It reached its turn limit or its own dollar limit.
    MaxTurns,
    /// It declined, or a filter did.
    Refused,
}

/// [`Executor`] in a form that can be boxed.
pub(crate) trait DynExecutor: Send + Sync {
    fn execute<'a>(
        &'a self,
        request: &'a Request,
        ctx: &'a StepCtx,
    ) -> BoxFuture<'a, Result<Reply>>;
    fn prepare<'a>(&'a self, request: &'a mut Request) -> BoxFuture<'a, Result<()>>;
    fn quote(&self, request: &Request) -> Quote;
    fn takes_history(&self, request: &Request) -> bool;
    fn isolation(&self) -> Option<&dyn Isolation>;
    fn close(&self) -> BoxFuture<'_, Result<()>>;
}

impl<E: Executor> DynExecutor for E {
    fn execute<'a>(
        &'a self,
        request: &'a Request,
        ctx: &'a StepCtx,
    ) -> BoxFuture<'a, Result<Reply>> {
        Box::pin(Executor::execute(self, request, ctx))
    }

    fn prepare<'a>(&'a self, request: &'a mut Request) -> BoxFuture<'a, Result<()>> {
        Box::pin(Executor::prepare(self, request))
    }

    fn quote(&self, request: &Request) -> Quote {
        Executor::quote(self, request)
    }

    fn takes_history(&self, request: &Request) -> bool {
        Executor::takes_history(self, request)
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        Executor::isolation(self)
    }

    fn close(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(Executor::close(self))
    }
}

/// A shared executor stays open: whoever made the `Arc` closes it.
impl<E: Executor> Executor for Arc<E> {
    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        E::execute(self, request, ctx).await
    }

    async fn prepare(&self, request: &mut Request) -> Result<()> {
        E::prepare(self, request).await
    }

    fn quote(&self, request: &Request) -> Quote {
        E::quote(self, request)
    }

    fn takes_history(&self, request: &Request) -> bool {
        E::takes_history(self, request)
    }

    fn isolation(&self) -> Option<&dyn Isolation> {
        E::isolation(self)
    }
}
