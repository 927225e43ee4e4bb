//! A step on model APIs: its recorded turns, and then its own model and each fallback, until one is
//! not down.

use super::{
    Conversation, Model, Policy,
    attachment::has_recording,
    retry::Failure,
    thread::{Entry, Round, Thread},
    turn::{Call, Record},
};
use crate::{
    error::invalid,
    keys::Keys,
    tools::{self, Output, StepDir, Tool},
};
use serde_json::Value;
use std::sync::Arc;
use workflow_runtime::{Reply, Request, Result, StepCtx};

const TAKEN_OVER: &str =
    "Another agent began this task and was interrupted. Check what it has done before you go on.";

/// One [`Executor::execute`](workflow_runtime::Executor::execute).
pub(crate) struct Step<'a> {
    pub policy: Policy,
    pub keys: &'a Arc<Keys>,
    pub vendor_env: bool,
    pub tools: &'a [Arc<Tool>],
    pub request: &'a Request,
    pub ctx: &'a StepCtx,
    pub dir: &'a std::sync::OnceLock<Arc<StepDir>>,
}

impl Step<'_> {
    pub async fn run(&self, first: &Model, fallbacks: &[Arc<Model>]) -> Result<Reply> {
        let mut thread = Thread::new(self.request);
        thread.mask_results(self.keys);
        let is_new = !self.replay(&mut thread).await?;
        if let Some(notice) = self.request.notice.as_ref().filter(|it| !thread.ends_with(it)) {
            // The turns that follow it make no sense without it, so it is recorded too.
            self.ctx.transcribe("note", None, notice);
            Box::pin(self.ctx.record_turn(&Record::Note(notice.clone()))).await?;
            thread.entries.push(Entry::note(notice.as_str()));
        }
        let (mut model, mut rest) = (first, fallbacks.iter());
        loop {
            let (next, is_first) = (rest.next(), std::ptr::eq(model, first));
            match (self.ask(model, next.is_some(), &mut thread, is_first && is_new).await, next) {
                (Ok(mut reply), _) => {
                    if !is_first {
                        (reply.model, reply.drifted) = (Some(model.full_name.clone()), true);
                    }
                    return Ok(reply);
                }
                (Err(Failure::Outage(error)), Some(next)) => {
                    self.ctx.log(format_args!("{} takes over from {error}", next.full_name));
                    model = next;
                }
                (
                    Err(Failure::Outage(error) | Failure::TooLong(error) | Failure::Other(error)),
                    _,
                ) => {
                    return Err(error);
                }
            }
        }
    }

    /// Adds what earlier executions have recorded. Says whether there was anything.
    async fn replay(&self, thread: &mut Thread<'_>) -> Result<bool> {
        let (mut has_any, mut is_taken_over) = (false, false);
        while let Some(recorded) = self.ctx.next_turn::<Value>().await? {
            has_any = true;
            match serde_json::from_value(recorded) {
                Ok(record) => Box::pin(self.apply(record, thread)).await?,
                // The agent was a coding agent then.
                Err(_) if is_taken_over => {}
                Err(_) => {
                    is_taken_over = true;
                    thread.entries.push(Entry::note(TAKEN_OVER));
                }
            }
        }
        Ok(has_any)
    }

    /// Adds the latest record to the thread. A turn's calls are made, unless they replay.
    pub(super) async fn apply(&self, record: Record, thread: &mut Thread<'_>) -> Result<()> {
        let written = match record {
            Record::Turn(written) => written,
            Record::Summary(summary) => {
                thread.add_summary(summary);
                return Ok(());
            }
            Record::Note(text) => {
                thread.entries.push(Entry::note(text));
                return Ok(());
            }
        };
        let Self { keys, request, policy, .. } = *self;
        let calls = written.protocol.calls(&written.items);
        let dir = self.dir.get_or_init(|| {
            let sandbox = crate::Sandbox::of(self.ctx).clone();
            StepDir::new(request.cwd.as_deref(), keys.clone(), policy.idle_timeout, sandbox).into()
        });
        let made = calls.iter().map(|Call { name, arguments, .. }| {
            let tool = self.tools.iter().find(|tool| tool.wire_name() == **name);
            tools::call(tool.map(|tool| &**tool), name, arguments, dir.clone())
        });
        let outcomes = self.ctx.call_tools(made.collect()).await?;
        let result = |outcome: Result<Value>| {
            let mut value = outcome.unwrap_or_else(|error| format!("Error: {error}").into());
            keys.mask_json(&mut value);
            Output::of(value)
        };
        let results = outcomes.into_iter().map(result).collect();
        thread.add_round(Round { written, calls, results });
        Ok(())
    }

    async fn ask(
        &self,
        model: &Model,
        has_fallback: bool,
        thread: &mut Thread<'_>,
        reserved: bool,
    ) -> Result<Reply, Failure> {
        let Self { policy, keys, request, ctx, .. } = *self;
        if request.agent.max_usd.is_some() && !model.quote(request).priced {
            return Err(unpriced(&model.full_name).into());
        }
        let connection = model.provider.connect(keys, self.vendor_env)?;
        let protocol = connection.protocol(has_recording(request));
        Conversation { model, connection, protocol, has_fallback, policy, keys, request, ctx }
            .run(self, thread, reserved)
            .await
    }
}

pub(crate) fn unpriced(model: &str) -> workflow_runtime::Error {
    invalid(format_args!("the agent's dollar limit cannot be kept, because {model} has no price"))
}
