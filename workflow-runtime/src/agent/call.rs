//! An agent call as a step.

use super::execute::{Turn, execute};
use super::{Agent, Attachment, Changes, Permissions, Request, Schema, StopReason};
use crate::record::{Class, Finished, Hash};
use crate::step::{Leaf, Spec};
use crate::{Ctx, Error, Result, Usage, Usd};
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{fmt, panic::AssertUnwindSafe, path::PathBuf};
use std::{sync::Arc, time::Duration};

impl Ctx {
    /// Asks an agent. Awaiting the call gives its text.
    ///
    /// ```
    /// use workflow_runtime::prelude::*;
    ///
    /// #[workflow]
    /// async fn rate(ctx: &mut Ctx, poem: String) -> Result<u8> {
    ///     let critic = Agent::new("critic").instructions("Rate this poem from 1 to 10.");
    ///     ctx.agent(&critic, poem).output::<u8>().await
    /// }
    /// ```
    pub fn agent(&mut self, agent: &Agent, goal: impl fmt::Display) -> AgentCall<'_> {
        let spec = Spec::new(Class::Pure, &agent.name, Ok(Hash::default()));
        let request = Request::new(agent.clone(), goal.to_string());
        Call { ctx: self, spec, request, schema: None, may_be_pure: false }.giving()
    }
}

/// A call made by [`Ctx::agent`]. Awaiting it gives a `T`, or a [`Detailed<T>`].
#[must_use = "an agent call does nothing until it is awaited"]
pub struct AgentCall<'c, T = String, const DETAILED: bool = false> {
    call: Call<'c>,
    /// Chosen where `T` is, so that a type which cannot be an answer is one error and not three.
    run: fn(Call<'c>) -> BoxFuture<'c, Result<Detailed<T>>>,
}

/// A type that an agent can answer with.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be an agent's answer",
    label = "needs a schema, and a way to read it from JSON",
    note = "add `#[derive(Deserialize, JsonSchema)]` to it"
)]
pub trait Output: JsonSchema + DeserializeOwned + Send + 'static {}

#[diagnostic::do_not_recommend]
impl<T: JsonSchema + DeserializeOwned + Send + 'static> Output for T {}

struct Call<'c> {
    ctx: &'c mut Ctx,
    spec: Spec,
    request: Request,
    schema: Option<Arc<Schema>>,
    may_be_pure: bool,
}

/// An answer, with how it came about.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Detailed<T> {
    /// The text, or the validated value.
    pub value: T,
    /// Why the model stopped. Any other reason than `Completed` is an error instead.
    pub stop: StopReason,
    /// The tokens of all attempts.
    pub usage: Usage,
    /// The cost of all attempts, if the model has a price.
    pub cost: Option<Usd>,
    /// One, and one more for each repair.
    pub attempts: u32,
    /// The model that answered.
    pub model: Option<String>,
    /// Whether that is another model than the one asked for.
    pub drifted: bool,
    /// What it changed, if it was [isolated](AgentCall::isolate).
    pub changes: Option<Changes>,
    /// The id of its conversation, if the executor can [continue](AgentCall::continuing) it.
    pub conversation: Option<String>,
    /// Whether it came from the record. The other fields are as they were when it was executed.
    pub replayed: bool,
}

impl<T> Detailed<T> {
    /// What it changed. It is an error to ask this of a step that was not isolated.
    pub fn changes(&self) -> Result<&Changes> {
        let message = "only a step with `.isolate()` has changes";
        self.changes.as_ref().ok_or_else(|| Error::invalid(message))
    }
}

impl<'c, T, const DETAILED: bool> AgentCall<'c, T, DETAILED> {
    /// Asks for JSON that fits `U`'s schema. An answer that does not is sent back for repair, twice
    /// unless the agent says otherwise.
    pub fn output<U: Output>(mut self) -> AgentCall<'c, U, DETAILED> {
        self.call.schema = Some(Schema::of::<U>());
        self.call.giving()
    }

    /// Like [`output`](Self::output), with a JSON Schema that is known only at run time.
    pub fn schema(mut self, schema: Value) -> AgentCall<'c, Value, DETAILED> {
        self.call.schema = Some(Schema::new(schema));
        self.call.giving()
    }

    /// Gives usage, cost, attempts and whether it was replayed, along with the value.
    pub fn detailed(self) -> AgentCall<'c, T, true> {
        AgentCall { call: self.call, run: self.run }
    }

    /// Names it in progress and reports. A label is not part of the request.
    pub fn label(mut self, label: impl fmt::Display) -> Self {
        self.call.spec.label = Some(label.to_string().into());
        self
    }

    /// Puts it in another phase than its context's.
    pub fn phase(mut self, title: impl fmt::Display) -> Self {
        self.call.spec.phase = Some(title.to_string().into());
        self
    }

    /// Uses this model in place of the agent's or the run's.
    pub fn model(mut self, model: impl Into<String>) -> Self {
        self.call.request.agent.model = Some(model.into());
        self
    }

    /// Sends an image or a file along with the goal.
    pub fn attach(mut self, attachment: Attachment) -> Self {
        self.call.request.attachments.push(attachment);
        self
    }

    /// Sets the directory that the agent works in.
    pub fn cwd(mut self, directory: impl Into<PathBuf>) -> Self {
        self.call.request.cwd = Some(directory.into());
        self
    }

    /// Gives the agent its own copy of the repository that its directory is in, as of the commit
    /// that the run has recorded for it. What it changes is saved as a commit, which
    /// [`detailed`](Self::detailed) gives. Isolation that cannot be had ends the run.
    pub fn isolate(mut self) -> Self {
        self.call.request.isolated = true;
        self
    }

    /// Like [`isolate`](Self::isolate), in a copy that starts with an earlier step's changes.
    pub fn isolate_from(mut self, changes: &Changes) -> Self {
        self.call.request.builds_on = Some(changes.clone());
        self.isolate()
    }

    /// Sends the goal as the next message of an earlier step's conversation. That conversation
    /// stays as it was, so several steps can continue it, and so can a retry.
    pub fn continuing<U>(mut self, earlier: &Detailed<U>) -> Self {
        self.call.request.conversation.clone_from(&earlier.conversation);
        if earlier.conversation.is_none() {
            let message = "the earlier step's model keeps no conversation to continue";
            self.call.spec.request = Err(Error::invalid(message));
        }
        self
    }

    /// Fails the call if it executes for longer than this, repairs included. Waiting for a permit
    /// does not count.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.call.spec.timeout = Some(limit);
        self
    }

    /// Records a reading call as a pure one if the model [calls none of its
    /// tools](crate::Reply::called_no_tool), so that it then replays whatever has changed before it.
    pub fn pure_if_no_tool_is_called(mut self) -> Self {
        self.call.may_be_pure = true;
        self
    }

    /// Replays its failure instead of trying it again on resume, for a workflow that acts on the
    /// failure itself and would otherwise lose all that it did next. `redo` still executes it, and
    /// an error that is [`Invalid`](crate::ErrorKind::Invalid) or ends the run is not kept.
    pub fn replay_failure(mut self) -> Self {
        self.call.spec.keep_failure = true;
        self
    }

    /// Executes it on every attempt and never stores its answer.
    pub fn no_cache(mut self) -> Self {
        self.call.spec.no_cache = true;
        self
    }
}

impl<'c, T: 'c> IntoFuture for AgentCall<'c, T, true> {
    type Output = Result<Detailed<T>>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        (self.run)(self.call)
    }
}

impl<'c, T: 'c> IntoFuture for AgentCall<'c, T, false> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin((self.run)(self.call).map_ok(|detailed| detailed.value))
    }
}

impl<'c> Call<'c> {
    fn giving<T: Output, const DETAILED: bool>(self) -> AgentCall<'c, T, DETAILED> {
        AgentCall { call: self, run: |call| Box::pin(call.run()) }
    }

    async fn run<T: DeserializeOwned + Send>(mut self) -> Result<Detailed<T>> {
        if self.spec.request.is_ok() {
            self.spec.request = self.prepare().await;
        }
        let mut leaf = Leaf::open(self.ctx, 'a', self.spec).await?;
        leaf.imagine_call(&self.request);
        let mut value = leaf.recall().await?;
        let replayed = value.is_some();
        if !replayed {
            let mut accept = |json: &str| {
                let read =
                    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
                read.map(|read| value = Some(read)).map_err(|error| error.to_string())
            };
            let turn = Turn::wait(&mut leaf, &self.request).await;
            let (request, schema) = (&mut self.request, self.schema.as_deref());
            Box::pin(execute(&mut leaf, turn, request, schema, self.may_be_pure, &mut accept))
                .await?;
        }
        let (value, finished) = value.zip(leaf.finished).expect("a step that succeeds has both");
        let Finished { usage, cost, attempts, .. } = *finished;
        let (stop, model) = (StopReason::Completed, finished.model.clone());
        let answer = finished.outcome.as_ref().map_err(Error::clone)?;
        let (changes, drifted) = (answer.changes.as_deref().cloned(), answer.drifted);
        let conversation = answer.conversation.clone();
        Ok(Detailed {
            value,
            stop,
            usage,
            cost,
            attempts,
            model,
            drifted,
            changes,
            conversation,
            replayed,
        })
    }

    /// Completes the request, and hashes it.
    async fn prepare(&mut self) -> Result<Hash> {
        let (run, request) = (&self.ctx.run, &mut self.request);
        request.schema = self.schema.as_ref().map(|schema| schema.value.clone());
        if request.agent.model.is_none() {
            request.agent.model = run.details.model.clone();
        }
        request.writes_allowed = run.details.allow_writes;
        if request.isolated {
            run.runtime.require_isolation()?;
        }
        let prepared = AssertUnwindSafe(run.runtime.require_executor()?.prepare(request));
        prepared.catch_unwind().await.map_err(Error::panicked)??;

        let Request { agent, goal, attachments, cwd, extra, conversation, .. } = &*request;
        self.spec.class = match agent.permissions {
            _ if request.isolated => Class::Reading,
            Permissions::None if agent.tools.is_empty() => Class::Pure,
            Permissions::None | Permissions::Read => Class::Reading,
            Permissions::Write => Class::Writing,
        };
        let attachments =
            attachments.iter().map(|it| (&it.name, &it.media_type, Hash::of_bytes(&it.bytes)));
        let attachments: Vec<_> = attachments.collect();
        let schema = self.schema.as_ref().map(|schema| schema.hash.clone()).transpose()?;
        let isolation = request.isolated.then_some(&request.builds_on);
        Hash::of(&("agent", agent, goal, attachments, cwd, schema, extra, isolation, conversation))
    }
}
