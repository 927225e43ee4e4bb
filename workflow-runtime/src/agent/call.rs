//! An agent call as a step.

use super::executor::DynExecutor;
use super::{Agent, Attachment, Permissions, Repair, Reply, Request, Schema, StopReason};
use crate::record::{Answer, Class, Finished, Hash};
use crate::step::{Leaf, Spec};
use crate::{Ctx, Error, ErrorKind, Result, StepCtx, Usage, Usd};
use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::{fmt, marker::PhantomData, panic::AssertUnwindSafe, path::PathBuf};
use std::{sync::Arc, time::Duration};

const DEFAULT_REPAIRS: u32 = 2;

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
        AgentCall { call: Call { ctx: self, spec, request, schema: None }, output: PhantomData }
    }
}

/// A call made by [`Ctx::agent`]. Awaiting it gives a `T`, or a [`Detailed<T>`].
#[must_use = "an agent call does nothing until it is awaited"]
pub struct AgentCall<'c, T = String, const DETAILED: bool = false> {
    call: Call<'c>,
    output: PhantomData<fn() -> T>,
}

struct Call<'c> {
    ctx: &'c mut Ctx,
    spec: Spec,
    request: Request,
    schema: Option<Arc<Schema>>,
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
    /// Whether it came from the record. The other fields are as they were when it was executed.
    pub replayed: bool,
}

impl<'c, T, const DETAILED: bool> AgentCall<'c, T, DETAILED> {
    /// Asks for JSON that fits `U`'s schema. An answer that does not is sent back for repair, twice
    /// unless the agent says otherwise.
    pub fn output<U: JsonSchema + DeserializeOwned + 'static>(
        mut self,
    ) -> AgentCall<'c, U, DETAILED> {
        self.call.schema = Some(Schema::of::<U>());
        AgentCall { call: self.call, output: PhantomData }
    }

    /// Like [`output`](Self::output), with a JSON Schema that is known only at run time.
    pub fn schema(mut self, schema: Value) -> AgentCall<'c, Value, DETAILED> {
        self.call.schema = Some(Schema::new(schema));
        AgentCall { call: self.call, output: PhantomData }
    }

    /// Gives usage, cost, attempts and whether it was replayed, along with the value.
    pub fn detailed(self) -> AgentCall<'c, T, true> {
        AgentCall { call: self.call, output: PhantomData }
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

    /// Fails the call if it executes for longer than this, repairs included. Waiting for a permit
    /// does not count.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.call.spec.timeout = Some(limit);
        self
    }

    /// Executes it on every attempt and never stores its answer.
    pub fn no_cache(mut self) -> Self {
        self.call.spec.no_cache = true;
        self
    }
}

impl<'c, T: DeserializeOwned + Send + 'c> IntoFuture for AgentCall<'c, T, true> {
    type Output = Result<Detailed<T>>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.call.run())
    }
}

impl<'c, T: DeserializeOwned + Send + 'c> IntoFuture for AgentCall<'c, T, false> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.call.run().map_ok(|detailed| detailed.value))
    }
}

/// Tries JSON against the call's type, and keeps the value if it fits.
type Accept<'a> = &'a mut (dyn FnMut(&str) -> Result<(), String> + Send);

impl Call<'_> {
    async fn run<T: DeserializeOwned + Send>(mut self) -> Result<Detailed<T>> {
        self.spec.request = self.prepare().await;
        let mut leaf = Leaf::open(self.ctx, 'a', self.spec).await?;
        let mut value = leaf.recall().await?;
        let replayed = value.is_some();
        if !replayed {
            let mut accept = |json: &str| {
                let read =
                    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json));
                read.map(|read| value = Some(read)).map_err(|error| error.to_string())
            };
            Box::pin(execute(&mut leaf, self.request, self.schema.as_deref(), &mut accept)).await?;
        }
        let (value, finished) = value.zip(leaf.finished).expect("a step that succeeds has both");
        let Finished { usage, cost, attempts, .. } = *finished;
        let (stop, model) = (StopReason::Completed, finished.model.clone());
        Ok(Detailed { value, stop, usage, cost, attempts, model, replayed })
    }

    /// Completes the request, and hashes it.
    async fn prepare(&mut self) -> Result<Hash> {
        let (run, request) = (&self.ctx.run, &mut self.request);
        request.schema = self.schema.as_ref().map(|schema| schema.value.clone());
        if request.agent.model.is_none() {
            request.agent.model = run.details.model.clone();
        }
        let prepared = AssertUnwindSafe(run.runtime.require_executor()?.prepare(request));
        prepared.catch_unwind().await.map_err(Error::panicked)??;

        let Request { agent, goal, attachments, cwd, extra, .. } = &*request;
        self.spec.class = match agent.permissions {
            Permissions::None if agent.tools.is_empty() => Class::Pure,
            Permissions::None | Permissions::Read => Class::Reading,
            Permissions::Write => Class::Writing,
        };
        let attachments =
            attachments.iter().map(|it| (&it.name, &it.media_type, Hash::of_bytes(&it.bytes)));
        let attachments: Vec<_> = attachments.collect();
        let schema = self.schema.as_ref().map(|schema| schema.hash.clone()).transpose()?;
        Hash::of(&("agent", agent, goal, attachments, cwd, schema, extra))
    }
}

async fn execute(
    leaf: &mut Leaf<'_>,
    mut request: Request,
    schema: Option<&Schema>,
    accept: Accept<'_>,
) -> Result<()> {
    let run = leaf.run.clone();
    let checked = schema.map(Schema::validator).transpose().and(run.runtime.require_executor());
    let executor = match checked {
        Ok(executor) => executor,
        Err(error) => return leaf.decline(error).await,
    };
    // The narrow limit first, so that calls which queue for one model do not hold up the others.
    // Both are kept until the answer is stored: a crash then loses no more calls than the limit.
    let model = request.agent.model.clone();
    let _for_model = match model.as_ref().and_then(|model| run.shared.models.get(model)) {
        Some(limiter) => Some(leaf.permit(limiter).await),
        None => None,
    };
    let _permit = leaf.permit(&run.shared.agents).await;

    let flight = leaf.take_off(Some((executor.quote(&request), model.as_deref()))).await?;
    let mut last = None;
    let talk = converse(executor, &mut request, schema, &flight.ctx, &mut last, accept);
    let outcome = flight.guard(talk).await;
    let finished = Finished {
        attempts: request.repairs.len() as u32 + 1,
        model: last.as_ref().and_then(|reply| reply.model.clone()).or(model),
        ..leaf.bill(flight)
    };
    let transcript = transcript(request, last);
    leaf.store(finished, outcome.map(|answer| (answer, ())), Some(transcript)).await.map(drop)
}

/// Calls the executor until its answer fits, or the repairs run out.
async fn converse(
    executor: &dyn DynExecutor,
    request: &mut Request,
    schema: Option<&Schema>,
    ctx: &StepCtx,
    last: &mut Option<Reply>,
    accept: Accept<'_>,
) -> Result<Answer> {
    loop {
        let reply = last.insert(executor.execute(request, ctx).await?);
        let failure =
            |kind, message: &str| Err(Error::new(kind, message).with_text(reply.text.clone()));
        match reply.stop {
            StopReason::Completed => {}
            StopReason::MaxTokens => {
                return failure(ErrorKind::Truncated, "the answer was cut off at its token limit");
            }
            StopReason::MaxTurns => {
                return failure(ErrorKind::Truncated, "the agent reached its turn or dollar limit");
            }
            StopReason::Refused => return failure(ErrorKind::Refused, "the model refused"),
        }
        let json = match schema {
            Some(schema) => schema.extract(&reply.text).map(str::to_owned),
            None => serde_json::to_string(&reply.text).map_err(|error| error.to_string()),
        };
        let problem = match json.and_then(|json| accept(&json).map(|()| json)) {
            Ok(json) => return Ok(Answer { json }),
            Err(problem) => problem,
        };
        if request.repairs.len() as u32 >= request.agent.max_repairs.unwrap_or(DEFAULT_REPAIRS) {
            let message = format!("the answer does not fit its schema: {problem}");
            return failure(ErrorKind::InvalidOutput, &message);
        }
        let message = format!(
            "Your answer does not fit the JSON Schema: {problem}\n\
             Do not redo the task. Reply with the corrected JSON and nothing else."
        );
        request.repairs.extend(last.take().map(|reply| Repair { reply, message }));
        ctx.reserve_again(executor.quote(request), request.agent.model.as_deref()).await?;
    }
}

/// The whole exchange as JSON, for people to read.
fn transcript(request: Request, last: Option<Reply>) -> Vec<u8> {
    let Request { agent, goal, attachments, cwd, schema, repairs, .. } = request;
    let attachments = attachments
        .iter()
        .map(|it| json!({"name": it.name, "media_type": it.media_type, "size": it.bytes.len()}));
    let repairs = repairs.iter().map(|it| json!({"reply": it.reply, "message": it.message}));
    let transcript = json!({
        "agent": agent,
        "goal": goal,
        "attachments": Value::from_iter(attachments),
        "cwd": cwd.as_deref().map(|cwd| cwd.to_string_lossy()),
        "schema": schema,
        "repairs": Value::from_iter(repairs),
        "reply": last,
    });
    transcript.to_string().into_bytes()
}
