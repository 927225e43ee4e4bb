//! What an executor calls to make an agent durable inside.

use super::tool_call::ToolCall;
use crate::engine::StepCtx;
use crate::types::{Error, ErrorKind, Result, Spend, json};
use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::{collections::HashSet, mem, path::PathBuf};

/// Where an agent's turns are kept: in its run's record, or by a worker that reports to the run's owner.
pub(crate) trait Turns: Send + Sync {
    fn next_turn(&self) -> BoxFuture<'_, Option<String>>;
    fn record_turn(
        &self,
        json: String,
        lines: Vec<Value>,
        counts: bool,
    ) -> BoxFuture<'_, Result<()>>;
    fn call_tools<'a>(
        &'a self,
        ctx: &'a StepCtx,
        calls: Vec<ToolCall<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Result<Value>>>>;
    /// See [`ext::session`](crate::ext::session).
    fn session(&self) -> SessionInfo;
    /// See [`ext::open_sessions`](crate::ext::open_sessions).
    fn open_sessions(&self) -> HashSet<String> {
        HashSet::new()
    }
    /// See [`ext::set_at_risk`](crate::ext::set_at_risk).
    fn set_at_risk(&self, most: Option<Spend>);
}

/// Which line of work an agent's execution belongs to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct SessionInfo {
    /// 32 hexadecimal digits that all executions share which go on from each other, within one run.
    /// A call on a worker has its own.
    pub id: String,
    /// Whether an earlier execution has begun it, in this run or in one that it was forked from.
    pub is_continued: bool,
    /// How many turns it has recorded so far, as [`Event::Turn`](crate::Event::Turn) counts them.
    pub turns: u32,
    /// Where it worked when it last recorded anything, if its request had a directory.
    pub directory: Option<PathBuf>,
}

/// Whether a person would count a turn with this transcript.
pub(crate) fn has_spoken(lines: &[Value]) -> bool {
    lines.iter().any(|line| line["role"] == "assistant" || line["role"] == "call")
}

impl StepCtx {
    /// The next turn that this agent step has [recorded](Self::record_turn) before it was cut off,
    /// failed or came to wait. Await it before each model call: `None` says that the record ends here,
    /// and that the step has its permit.
    ///
    /// ```
    /// use serde_json::json;
    /// use workflow_runtime::{Executor, Reply, Request, Result, StepCtx, ToolCall};
    ///
    /// struct Poster;
    /// # async fn ask_model(_: &str, _: &[String]) -> Result<Option<String>> { Ok(None) }
    /// # async fn post(_: &str, _: String) -> Result<()> { Ok(()) }
    ///
    /// impl Executor for Poster {
    ///     async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
    ///         let mut posted = Vec::new();
    ///         loop {
    ///             let text: String = match ctx.next_turn().await? {
    ///                 Some(text) => text,
    ///                 None => match ask_model(&request.goal, &posted).await? {
    ///                     Some(text) => ctx.record_turn(&text).await.map(|()| text)?,
    ///                     None => return Ok(Reply::new("done")),
    ///                 },
    ///             };
    ///             let call = ToolCall::new("post", json!({ "text": text }), |ctx| {
    ///                 let posted = post(&text, ctx.idempotency_key());
    ///                 async { posted.await.map(|()| json!("posted")) }
    ///             });
    ///             ctx.call_tools(vec![call]).await?;
    ///             posted.push(text);
    ///         }
    ///     }
    /// }
    /// ```
    pub async fn next_turn<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let Some(json) = self.turns()?.next_turn().await else { return Ok(None) };
        // To start over could repeat what the agent has done.
        serde_json::from_str(&json).map(Some).map_err(|cause| {
            let key = self.key();
            let message = format_args!(
                "the executor cannot read a turn that {key} has recorded ({cause}); resume with \
                 the executor that began it, or redo {key} to start it over"
            );
            Error::new(ErrorKind::Halted, message)
        })
    }

    /// Stores a turn, with what has been [transcribed](Self::transcribe) and charged since the
    /// last. The final answer is no turn: it is stored as the step's outcome.
    ///
    /// A model call that follows a turn, replayed or new, needs
    /// [`reserve_again`](Self::reserve_again).
    pub async fn record_turn(&self, turn: &(impl Serialize + ?Sized)) -> Result<()> {
        self.record(turn, None).await
    }

    /// Unless it is told whether the turn `counts`, it goes by the transcript.
    pub(crate) async fn record(
        &self,
        turn: &(impl Serialize + ?Sized),
        counts: Option<bool>,
    ) -> Result<()> {
        let json = json::write(turn).map_err(|it| it.context("the turn cannot be stored"))?;
        self.reset_stream();
        let lines = mem::take(&mut *self.transcript());
        let counts = counts.unwrap_or_else(|| has_spoken(&lines));
        self.turns()?.record_turn(json, lines, counts).await
    }

    /// Makes the tool calls of the latest turn, replayed or new. Each is a recorded step, so one that
    /// has ended gives its outcome again. Neighbours that only read run together and the others in
    /// order, and one that waits for a person lets the rest go on.
    ///
    /// The outer error ends the step. An inner one, such as a rejection, is for the model to hear.
    pub async fn call_tools<'a>(&'a self, calls: Vec<ToolCall<'a>>) -> Result<Vec<Result<Value>>> {
        self.turns()?.call_tools(self, calls).await
    }

    pub(crate) fn turns(&self) -> Result<&dyn Turns> {
        let message = "only an executor has turns and tool calls, and not a step or a tool";
        self.0.host.turns().ok_or_else(|| Error::invalid(message))
    }
}
