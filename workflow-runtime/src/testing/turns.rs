//! The turns of a scripted agent, which go through the same record as a model's.

use super::lines;
use super::script::{Line, Rule, Script};
use crate::engine::agent::ScriptedTool;
use crate::engine::{Request, StepCtx, ToolCall};
use crate::types::{Permissions, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::sync::Arc;

/// What a scripted agent records.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Turn {
    calls: Vec<Call>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Call {
    name: String,
    arguments: Value,
}

impl Call {
    #[track_caller]
    fn new(name: String, arguments: impl Serialize) -> Self {
        let arguments = serde_json::to_value(arguments);
        Self { name, arguments: arguments.expect("a tool's arguments must serialize as JSON") }
    }
}

impl Rule<'_> {
    /// Takes a turn before the reply, in which the agent calls a [tool](Script::tool). Each use adds a
    /// turn, and each turn has the rule's delay, cost and usage, as the reply does.
    ///
    /// An agent that has recorded some turns goes on with those that are left. A repair takes none.
    #[track_caller]
    pub fn calls(mut self, tool: impl Into<String>, arguments: impl Serialize) -> Self {
        self.terms.turns.push(Turn { calls: vec![Call::new(tool.into(), arguments)] });
        self
    }

    /// Adds a call to the last turn.
    #[track_caller]
    pub fn and_calls(mut self, tool: impl Into<String>, arguments: impl Serialize) -> Self {
        let turn = self.terms.turns.last_mut().expect("`.and_calls(..)` must follow `.calls(..)`");
        turn.calls.push(Call::new(tool.into(), arguments));
        self
    }
}

impl Script {
    /// Offers a tool, such as `NAME::tool()` of a `#[tool]` function, to the agents that name it. It
    /// really executes when a rule [calls](Rule::calls) it, and replaces any other of that name.
    pub fn tool(&self, tool: impl ScriptedTool) {
        self.state().tools.insert(tool.name().into(), Arc::new(tool));
    }

    /// Makes an agent a reading or a writing one, as its tools do for a model.
    pub(super) fn imply_permissions(&self, request: &mut Request) {
        let (state, agent) = (self.state(), &mut request.agent);
        for tool in agent.tools.iter().filter_map(|name| state.tools.get(name)) {
            let implied = if tool.is_read_only() { Permissions::Read } else { Permissions::Write };
            agent.permissions = agent.permissions.max(implied);
        }
    }

    /// Takes a call up to its reply. It gives the call's rule, and the results of its tools.
    pub(super) async fn take_turns(
        &self,
        request: &Request,
        ctx: &StepCtx,
    ) -> Result<(Line, Vec<Result<Value>>)> {
        let mut recorded = ctx.next_turn::<Turn>().await?;
        let mut session =
            recorded.is_some().then(|| ctx.turns().map(|it| it.session().id)).transpose()?;
        let (index, line) = self.pick(request, ctx.key(), session.as_deref())?;
        let turns = if request.repairs.is_empty() { &line.terms.turns[..] } else { &[] };
        let mut results = Vec::new();
        for taken in 0.. {
            let turn = match recorded {
                Some(turn) => turn,
                None => {
                    line.terms.think(request, ctx, taken > 0).await?;
                    let Some(turn) = turns.get(taken) else { break };
                    for Call { name, arguments } in &turn.calls {
                        ctx.transcribe("call", Some(name), &arguments.to_string());
                    }
                    ctx.record_turn(turn).await?;
                    turn.clone()
                }
            };
            let id = session.insert(ctx.turns()?.session().id);
            self.state().begun.insert(id.clone(), (ctx.key().into(), index));

            let tools = turn.calls.iter().map(|call| self.find_tool(request, &call.name));
            let tools = tools.collect::<Result<Vec<_>>>()?;
            let calls = tools.iter().zip(turn.calls);
            let calls: Vec<ToolCall<'_>> =
                calls.map(|(tool, call)| tool.call(call.arguments, request)).collect();
            results.extend(ctx.call_tools(calls).await?);
            recorded = ctx.next_turn().await?;
        }
        if let Some(session) = session {
            self.state().begun.remove(&session);
        }
        Ok((line, results))
    }

    fn find_tool(&self, request: &Request, name: &str) -> Result<Arc<dyn ScriptedTool>> {
        let (mut state, agent) = (self.state(), &request.agent.name);
        let problem = match state.tools.get(name) {
            Some(tool) if request.agent.tools.iter().any(|it| it == name) => {
                return Ok(tool.clone());
            }
            Some(_) => format!("the agent does not have it; add it to `.tools([{name:?}])`"),
            None => format!(
                "there is no such tool; offer it with `.tool(..)`\nthe script's tools:{}",
                lines(state.tools.keys())
            ),
        };
        Err(state.fault(format!("`{agent}` is scripted to call `{name}`, but {problem}")))
    }
}
