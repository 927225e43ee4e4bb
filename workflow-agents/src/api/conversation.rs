//! The agent loop: ask the model, record its turn, have its calls made, ask again.

use super::{
    Model, Policy, Step,
    compaction::Room,
    prompt::Prompt,
    provider::Connection,
    retry::Failure,
    thread::{Entry, Thread},
    turn::{Aside, Record, Turn, Written},
};
use crate::{Protocol, keys::Keys, tools::WEB_SEARCH};
use serde::de::IgnoredAny;
use std::{mem, sync::Arc};
use workflow_runtime::{Reply, Request, StepCtx, StopReason};

const DEFAULT_MAX_TURNS: u32 = 30;

const CONCLUDE: &str = "You have reached your limit of turns, and can call no more tools. Give \
    your final answer now, from what you have. If the task is not finished, say what is left.";

/// One model's part in a step.
pub(super) struct Conversation<'a> {
    pub model: &'a Model,
    pub connection: &'a Connection,
    pub protocol: Protocol,
    /// Whether another model can take over from this one.
    pub has_fallback: bool,
    pub policy: Policy,
    pub keys: &'a Arc<Keys>,
    pub request: &'a Request,
    pub ctx: &'a StepCtx,
}

impl Conversation<'_> {
    /// Goes on from the end of the thread. The run's budget may have `reserved` its first request.
    pub async fn run(
        &self,
        step: &Step<'_>,
        thread: &mut Thread<'_>,
        mut reserved: bool,
    ) -> Result<Reply, Failure> {
        self.check_web_search()?;
        let max_turns = self.request.agent.max_turns.unwrap_or(DEFAULT_MAX_TURNS);
        let (mut prompt, mut room) = (Prompt::new(self, thread)?, Room::new());
        let mut reply = Reply::default().stop(StopReason::MaxTurns);
        loop {
            if thread.turns >= max_turns && prompt.setup.has_tools() {
                self.ctx.log(format_args!("after {} turns, it is asked to conclude", thread.turns));
                thread.closing.push(Entry::note(CONCLUDE));
                (prompt, reserved) = (Prompt::new(self, thread)?, false);
            }
            if let Some(space) = room.lacking(|| self.model.window(), &prompt, thread) {
                if !Box::pin(self.compact(thread, space, &mut room)).await? {
                    return Ok(reply);
                }
                prompt.view.restart(thread);
                reserved = false;
            }
            let answer = match self.turn(&mut prompt, thread, mem::take(&mut reserved)).await {
                Ok(Some(answer)) => answer,
                Ok(None) => return Ok(reply),
                Err(Failure::TooLong(_)) if thread.has_past() => {
                    room.refuse(&prompt, thread);
                    continue;
                }
                Err(failure) => return Err(failure),
            };
            self.transcribe_asides(&answer.turn);
            let Turn { items, text, calls, .. } = answer.turn;
            (reply.text, reply.model) = (text, answer.model);

            // The calls of a truncated turn may be cut short, so they are not run.
            if answer.stop != StopReason::Completed {
                return Ok(reply.stop(answer.stop));
            }
            if calls.is_empty() && !answer.is_paused {
                reply.text = prompt.setup.restore(reply.text);
                // Even if all of it was held back, the runtime now sends readers the rest.
                self.ctx.stream("");
                // Not every provider tells of its searches.
                reply.called_no_tool = thread.turns == 0 && !prompt.setup.web_search;
                return Ok(reply.stop(StopReason::Completed));
            }
            if !prompt.setup.has_tools() {
                return Ok(reply);
            }

            if !reply.text.is_empty() {
                self.ctx.transcribe("assistant", None, &reply.text);
            }
            for call in &calls {
                self.ctx.transcribe("call", Some(&call.name), &call.arguments.to_string());
            }
            let is_exact = answer.counted && !answer.has_searched && prompt.view.is_whole();
            let record = Record::Turn(Written {
                model: self.model.full_name.clone(),
                protocol: self.protocol,
                items,
                tokens: is_exact.then(|| answer.usage.total()),
            });
            let go_on = async {
                self.ctx.record_turn(&record).await?;
                step.apply(record, thread).await?;
                // It returns once the step holds its permits again.
                self.ctx.next_turn::<IgnoredAny>().await
            };
            Box::pin(go_on).await?;
        }
    }

    fn transcribe_asides(&self, turn: &Turn) {
        if !turn.reasoning.is_empty() {
            self.ctx.transcribe("reasoning", None, &turn.reasoning);
        }
        for aside in &turn.asides {
            match aside {
                Aside::Remark(text) => self.ctx.transcribe("assistant", None, text),
                Aside::Search(asked) => {
                    self.ctx.transcribe("call", Some(WEB_SEARCH), &asked.to_string())
                }
                Aside::Found(text) => self.ctx.transcribe("tool", None, text),
            }
        }
    }
}
