//! Agents that are durable inside, on an executor of our own. Its goal is its plan: turns apart by
//! spaces, and the calls of a turn by `+`.

mod conversations;
mod resuming;
mod streams;
mod waiting;

use crate::support::{HOUR, World, list, ms};
use serde_json::{Value, json};
use std::sync::{Arc, Mutex};
use workflow_runtime::prelude::*;
use workflow_runtime::{
    Executor, Message, Quote, Reply, Request, RunnerBuilder, ToolCall, Usage, Usd,
};

/// Each model call is the world's action `turnN`. A tool is the action of its name, and its first
/// letter says what it is: `r` reads, `o` is once, `i` is idempotent, `a` needs approval, `f` is a
/// file tool, `n` is a nested workflow, and any other writes.
#[derive(Clone, Default)]
pub struct Looper {
    pub world: World,
    /// The idempotency key of each tool call that has begun.
    pub keys: Arc<Mutex<Vec<String>>>,
    pub history: Arc<Mutex<Vec<Message>>>,
    /// Whether every tool needs approval.
    pub guards_all: bool,
}

const QUOTE: Quote = Quote { priced: true, max_tokens: Some(100), max_usd: None };

impl Looper {
    pub fn builder(&self) -> RunnerBuilder {
        self.world.builder().executor(self.clone()).register(task::workflow())
    }

    pub fn runner(&self) -> Runner {
        self.builder().build().unwrap()
    }

    fn call<'a>(&'a self, name: &'a str) -> ToolCall<'a> {
        let call = ToolCall::new(name, json!({}), move |ctx| async move {
            self.keys.lock().unwrap().push(ctx.idempotency_key());
            self.world.act(name).await.map(Value::from)
        });
        let call = match name.chars().next() {
            Some('r') => call.read_only(),
            Some('o') => call.once("key"),
            Some('i') => call.idempotent(),
            Some('a') => call.approve(Risk::G3),
            Some('f') => call.if_cut_off("cut off".into()),
            Some('n') => {
                let steps = json!({ "goals": Vec::from_iter(name.split(',').skip(1)) });
                ToolCall::workflow("nested", nested::workflow().output(), steps)
            }
            _ => call,
        };
        if self.guards_all { call.approve(Risk::G3) } else { call }
    }
}

impl Executor for Looper {
    fn quote(&self, _: &Request) -> Quote {
        QUOTE
    }

    fn takes_history(&self, _: &Request) -> bool {
        true
    }

    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        self.history.lock().unwrap().clone_from(&request.history);
        if !request.repairs.is_empty() {
            return self.world.act("repair").await.map(|_| Reply::new("7"));
        }
        let (mut plan, mut seen) = (request.goal.split_whitespace(), Vec::new());
        for number in 1.. {
            let planned = plan.next();
            let turn: String = match ctx.next_turn().await? {
                Some(turn) => turn,
                None => {
                    ctx.reserve_again(QUOTE, None).await?;
                    ctx.stream("Well, ");
                    self.world.act(&format!("turn{number}")).await?;
                    ctx.charge(Usage::new(10, 0), Some(Usd::new(1.0)));
                    let Some(turn) = planned else { break };
                    turn.split('+').for_each(|name| ctx.transcribe("call", Some(name), "{}"));
                    ctx.record_turn(turn).await.map(|()| turn.into())?
                }
            };
            for result in ctx.call_tools(turn.split('+').map(|it| self.call(it)).collect()).await? {
                seen.push(match result {
                    Ok(value) => value.as_str().map_or(value.to_string(), Into::into),
                    Err(error) => error.message().into(),
                });
            }
        }
        Ok(Reply::new(format!("Well, {}", seen.join(" "))))
    }
}

#[step]
async fn write(ctx: &StepCtx, what: &str) -> Result<String> {
    ctx.get::<World>()?.act(what).await
}

#[workflow]
async fn nested(ctx: &mut Ctx, goals: Vec<String>) -> Result<usize> {
    for goal in &goals {
        match goal.starts_with('g') {
            true => drop(ctx.approve(Risk::G3, goal).await?),
            false => drop(write(ctx, goal).await?),
        }
    }
    Ok(goals.len())
}

fn worker() -> Agent {
    Agent::new("worker").permissions(Permissions::Write)
}

#[workflow]
pub async fn task(ctx: &mut Ctx, plan: String) -> Result<String> {
    let writes = plan.split([' ', '+']).any(|call| !call.starts_with('r'));
    let permissions = if writes { Permissions::Write } else { Permissions::Read };
    ctx.agent(&worker().permissions(permissions), plan).await
}

async fn asked(runner: &Runner) -> Vec<String> {
    runner.questions("r").await.unwrap().into_iter().map(|question| question.key).collect()
}
