//! An agent call as a step.

use super::execute::{Permits, Task, execute};
use super::history::Exchange;
use super::{Attachment, Message, Request, StopReason};
use crate::engine::step::{self, ActiveStep, Concluded, Performed, Spec, Work};
use crate::engine::{Ctx, Run, run::StandIn};
use crate::record::{Class, Finished, text::Chunks};
use crate::types::{Agent, Changes, Error, Hash, Permissions, Result, Schema, Usage, Usd};
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{fmt, mem, panic::AssertUnwindSafe, path::PathBuf};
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
        let (earlier, schema) = (None, None);
        Call { ctx: self, spec, request, earlier, schema, may_be_pure: false, is_detailed: false }
            .giving()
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
    earlier: Option<Arc<Exchange>>,
    schema: Option<Arc<Schema>>,
    may_be_pure: bool,
    is_detailed: bool,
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
    /// The id of its conversation, if the executor keeps that itself, as a coding agent does.
    pub conversation: Option<String>,
    /// Whether it came from the record. The other fields are as they were when it was executed.
    pub replayed: bool,
    exchange: Option<Arc<Exchange>>,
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
        AgentCall { call: Call { is_detailed: true, ..self.call }, run: self.run }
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
        self.call.earlier = earlier.exchange.clone().filter(|_| earlier.conversation.is_none());
        self
    }

    /// Starts from a conversation that the caller has kept. It is part of the request, like the goal.
    ///
    /// ```
    /// use workflow_runtime::{Message, prelude::*};
    ///
    /// #[workflow]
    /// async fn reply(ctx: &mut Ctx, before: Vec<Message>, text: String) -> Result<String> {
    ///     ctx.agent(&Agent::new("support"), text).history(before).await
    /// }
    /// ```
    pub fn history(mut self, messages: impl IntoIterator<Item = Message>) -> Self {
        self.call.request.history.extend(messages);
        self
    }

    /// Fails the call if it executes for longer than this, repairs and tool calls included.
    /// Waiting for a permit, a person or a workflow that is its tool does not count.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.call.spec.timeout = Some(limit);
        self
    }

    /// Tries it up to this many more times if it fails, as [`Step::retries`](crate::Step::retries)
    /// does. Each try is charged, and goes on from the last recorded turn.
    pub fn retries(mut self, retries: u32) -> Self {
        self.call.spec.retries = retries;
        self
    }

    pub(crate) fn pure_unless_aided(mut self) -> Self {
        self.call.may_be_pure = true;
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
        let said = self.said_before();
        let with_history = |hash: Hash| Ok(said.clone()?.map_or(hash, |it| hash.then(&[&it.0])));
        self.spec.arguments = self.arguments().and_then(with_history).ok();
        let history = mem::take(&mut self.request.history);
        let asked = self.is_detailed.then(|| {
            let Request { goal, attachments, .. } = &self.request;
            let goal = Message { attachments: attachments.clone(), ..Message::user(goal) };
            history.iter().cloned().chain([goal]).collect()
        });
        self.spec.request = self.prepare(said != Ok(None)).await.and_then(with_history);
        let Self { ctx, spec, mut request, earlier, schema, may_be_pure, .. } = self;
        let (run, arguments) = (ctx.run.clone(), spec.arguments.map(|it| it.short() ^ ctx.salt()));
        let (is_retried, is_stored, chunks) =
            (spec.retries > 0, !spec.no_cache, Chunks::of(&request.goal));
        request.history = history;
        let mut work = Talk {
            run,
            request,
            earlier,
            schema,
            chunks,
            may_be_pure,
            is_retried,
            has_history: false,
            value: None,
        };
        let Concluded { recorded, replayed, .. } = step::run(ctx, 'a', spec, &mut work).await?;
        let (value, finished) = (work.value.expect("a step that succeeds has a value"), recorded.1);
        let has_its_goal = arguments == Some(finished.step.arguments) && finished.kept_by.is_none();
        if let Some(chunks) =
            work.chunks.filter(|_| has_its_goal && is_stored && finished.attempts > 0)
        {
            work.run.goals.lock().add(recorded.0, &chunks);
        }
        let exchange = asked.map(|asked| {
            let (earlier, finished, is_text) =
                (work.earlier, finished.clone(), work.schema.is_none());
            Arc::new(Exchange {
                earlier,
                asked,
                run: work.run.number,
                finished,
                is_text,
                turns: Default::default(),
            })
        });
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
            exchange,
        })
    }

    /// A hash of the messages before the goal, if there are any.
    fn said_before(&self) -> Result<Option<Hash>> {
        let (earlier, history) = (self.earlier.as_ref().map(|it| it.hash()), &self.request.history);
        match history.is_empty() {
            true => Ok(earlier),
            false => Hash::of(&(earlier, history)).map(Some),
        }
    }

    /// A hash of what is asked, whatever agent's definition it is asked of.
    fn arguments(&self) -> Result<Hash> {
        let Request { agent, goal, attachments, cwd, builds_on, conversation, .. } = &self.request;
        let base = builds_on.as_ref().map(|changes| &changes.commit);
        Hash::of(&(&agent.name, goal, digests(attachments), cwd, base, conversation))
    }

    /// Completes the request, and hashes it.
    async fn prepare(&mut self, has_history: bool) -> Result<Hash> {
        let (run, request) = (&self.ctx.run, &mut self.request);
        request.run = Arc::downgrade(run);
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
        if has_history && !run.runtime.require_executor()?.takes_history(request) {
            let message = "this model keeps no conversation to continue, and takes no history";
            return Err(Error::invalid(message));
        }

        // Left out of the hash, so that one can be added during an outage.
        let fallback = mem::take(&mut request.agent.fallback);
        let Request { agent, goal, attachments, cwd, extra, conversation, .. } = &*request;
        self.spec.class = match agent.permissions {
            _ if request.isolated => Class::Reading,
            Permissions::None if agent.tools.is_empty() => Class::Pure,
            Permissions::None | Permissions::Read => Class::Reading,
            Permissions::Write => Class::Writing,
        };
        let attachments = digests(attachments);
        let schema = self.schema.as_ref().map(|schema| schema.hash.clone()).transpose()?;
        let isolation = request.isolated.then_some(&request.builds_on);
        let hash = Hash::of(&(
            "agent",
            agent,
            goal,
            attachments,
            cwd,
            schema,
            extra,
            isolation,
            conversation,
        ));
        request.agent.fallback = fallback;
        hash
    }
}

fn digests(attachments: &[Attachment]) -> Vec<(&str, &str, Hash)> {
    attachments.iter().map(|it| (&*it.name, &*it.media_type, Hash::of_bytes(&it.bytes))).collect()
}

/// An agent call as the work of a step.
struct Talk<T> {
    run: Arc<Run>,
    request: Request,
    earlier: Option<Arc<Exchange>>,
    /// Whether the request has the messages of `earlier` by now.
    has_history: bool,
    /// Those of a long goal.
    chunks: Option<Chunks>,
    schema: Option<Arc<Schema>>,
    may_be_pure: bool,
    is_retried: bool,
    value: Option<T>,
}

/// An error names the place in the answer, for a model to repair.
fn read<T: DeserializeOwned>(json: &str, value: &mut Option<T>) -> Result<(), String> {
    let read = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
    read.map(|read| *value = Some(read)).map_err(|error| error.to_string())
}

impl<T: DeserializeOwned + Send> Work for Talk<T> {
    fn accept(&mut self, json: &str) -> Result<(), String> {
        step::read(json, &mut self.value)
    }

    fn perform<'a>(
        &'a mut self,
        step: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>> {
        Box::pin(async {
            if let Some(earlier) = self.earlier.as_ref().filter(|_| !self.has_history) {
                self.request.history.splice(..0, Box::pin(earlier.messages(&self.run)).await?);
                self.has_history = true;
            }
            let (permits, remote) = Permits::for_call(step, &self.request).await;
            // It would keep them for ever, and an agent that has begun may need one to end.
            if step.ctx.has_lost() {
                return Ok(None);
            }
            // An execution adds its repairs and its workspace to the request.
            let mut copy = self.is_retried.then(|| Box::new(self.request.clone()));
            let request = copy.as_deref_mut().unwrap_or(&mut self.request);
            let mut accept = |json: &str| read(json, &mut self.value);
            let (schema, chunks) = (self.schema.as_deref(), self.chunks.as_ref());
            let task = Task {
                request,
                schema,
                chunks,
                may_be_pure: self.may_be_pure,
                accept: &mut accept,
            };
            Box::pin(execute(step, permits, remote, task)).await
        })
    }

    fn stand_in(&self) -> Option<StandIn<'_>> {
        let quote =
            self.run.runtime.require_executor().map(|executor| executor.quote(&self.request));
        Some(StandIn::Call(&self.request, quote.unwrap_or_default()))
    }
}
