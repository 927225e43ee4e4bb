//! The turns and tool calls of an agent on a worker, on their way to the record and back.

use super::link::WorkerLink;
use super::wire::{Action, Recorded};
use crate::engine::agent::tool_call::{self, Body};
use crate::engine::step::{Host, Meter};
use crate::engine::{StepCtx, ToolCall, agent::SessionInfo, agent::Turns};
use crate::types::{Error, Result, Spend};
use futures_util::future::{BoxFuture, try_join_all};
use serde_json::Value;
use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

impl Turns for WorkerLink {
    fn next_turn(&self) -> BoxFuture<'_, Option<String>> {
        let turn = self.recorded.lock().turns.pop_front();
        Box::pin(async { turn.inspect(|_| _ = self.pass_turn()) })
    }

    fn record_turn(
        &self,
        json: String,
        lines: Vec<Value>,
        counts: bool,
    ) -> BoxFuture<'_, Result<()>> {
        self.tell(Action::Turn(self.pass_turn(), json, lines, counts));
        let left = self.flush();
        Box::pin(async { left.await.map(drop) })
    }

    /// Only an agent that reads is sent to a worker, so its calls all run together.
    fn call_tools<'a>(
        &'a self,
        ctx: &'a StepCtx,
        calls: Vec<ToolCall<'a>>,
    ) -> BoxFuture<'a, Result<Vec<Result<Value>>>> {
        let (turn, first) =
            (self.recorded.lock().index, self.next_call.fetch_add(calls.len() as u32, Relaxed));
        let call = move |(index, call): (u32, ToolCall<'a>)| async move {
            let find = |all: &mut Recorded| {
                let at = all.calls.iter().rposition(|it| it.0 == (turn, index))?;
                Some(all.calls.remove(at).1)
            };
            let recorded = find(&mut self.recorded.lock());
            let outcome = match (recorded, &call.body) {
                (Some(outcome), _) => return Ok(outcome),
                (None, Body::Function(run)) if call.is_read_only && call.risk.is_none() => {
                    run(ctx.clone()).await
                }
                _ => return Err(Error::invalid("on a worker, an agent's tools can only read")),
            };
            if let Some(error) = outcome.as_ref().err().filter(|error| error.is_interruption()) {
                return Err(error.clone());
            }
            self.tell(Action::Call(index, call.name, call.arguments, outcome.clone()));
            self.flush().await.map(|_| outcome)
        };
        Box::pin(try_join_all((first..).zip(calls).map(call)))
    }

    fn session(&self) -> SessionInfo {
        let is_continued = !self.recorded.lock().turns.is_empty();
        SessionInfo { id: self.instance().0.short_hex(), is_continued, ..SessionInfo::default() }
    }

    fn set_at_risk(&self, most: Option<Spend>) {
        self.tell(Action::AtRisk(most));
    }
}

impl WorkerLink {
    /// Gives how many turns came before.
    fn pass_turn(&self) -> u32 {
        self.next_call.store(0, Relaxed);
        let index = &mut self.recorded.lock().index;
        std::mem::replace(index, *index + 1)
    }
}

/// What the step has recorded since its last repair. The owner's own place moves to the end of that.
pub(super) fn recorded(meter: &Meter) -> Recorded {
    let (session, run) = (meter.agent(), &meter.run);
    let all = session.turns(run);
    let index = all.iter().rposition(|(_, turn)| turn.is_reply).map_or(0, |reply| reply + 1);
    let places: HashMap<_, _> = all.iter().map(|(entry, turn)| (*entry, turn.index + 1)).collect();
    let mut calls = Vec::new();
    if let Some((entry, last)) = all.last() {
        session.pass(*entry, last);
        calls = run.with_replay(|it| {
            Vec::from_iter(it.history.calls(last.session).map(|(number, it)| (*number, it.clone())))
        });
    }
    // The worker takes them from the end.
    calls.sort_by_key(|(number, _)| std::cmp::Reverse(*number));
    let read = |((turn, call), recorded): ((u64, u32), crate::replay::Recorded)| {
        let outcome = recorded.1.outcome.clone().and_then(|it| Ok(serde_json::from_str(&it.json)?));
        Some(((*places.get(&turn)?, call), outcome))
    };
    Recorded {
        index: index as u32,
        turns: all[index..].iter().map(|(_, turn)| turn.json.clone()).collect(),
        calls: calls.into_iter().filter_map(read).collect(),
        cost: meter.cost(),
    }
}

/// Puts a worker's turn or call in the record, unless an earlier owner has. Nothing waits for the
/// write, as the worker's own is durable.
pub(super) fn record(meter: &Meter, action: Action) {
    let session = meter.agent();
    match action {
        Action::Turn(index, json, lines, counts) => match session.turn(&meter.run, index) {
            Some((entry, turn)) => session.pass(entry, &turn),
            None => {
                meter.add_reported_calls();
                drop(meter.append_turn(session, json, &lines, counts, false));
            }
        },
        Action::Call(index, name, arguments, outcome) => {
            tool_call::record(meter, index, &name, &arguments, outcome);
        }
        _ => {}
    }
}
