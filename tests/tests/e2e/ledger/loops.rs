//! Agents that call tools. Their model never answers the same way twice, so a turn that is asked for
//! again leads to other calls.

use super::case::{Step, Tool, hash};
use super::notes::{Call, Execution, Fate, Heard, Turn, Use};
use super::steps::{InFlight, QUOTE, VISIT, delay, result};
use super::world::{Shared, World};
use serde_json::Value;
use std::future::pending;
use workflow_runtime::prelude::*;
use workflow_runtime::{Quote, Reply, ToolCall, Usage, Workflow};

/// What the model is told of a [`Tool::Local`] that was cut off.
pub const CUT_OFF: &str = "cut off";

tokio::task_local! {
    /// The statements under the agent that is being polled, as a workflow that takes a call's id.
    pub static NESTED: Workflow;
}

/// A turn as it is recorded: its token and its calls.
type Said = (String, Vec<Call>);

enum Answer {
    Turn(Said),
    Last(Fate, String),
}

impl Shared {
    /// One try of an agent that has tools.
    pub async fn converse(&self, ctx: &StepCtx) -> Result<Reply> {
        let Some((own, _)) = self.lock().begin_execution(ctx) else { return pending().await };
        let (visit, mut turns, mut told) = (VISIT.get(), Vec::new(), Vec::new());
        loop {
            let (token, calls) = match ctx.next_turn::<Said>().await? {
                Some(said) => {
                    self.lock().note_replayed(own, &said.0, &turns, &told);
                    said
                }
                None => match self.ask_model(ctx, own, &turns, &told).await? {
                    Answer::Turn(said) => ctx.record_turn(&said).await.map(|()| said)?,
                    Answer::Last(fate, token) => return result(fate, token).map(Reply::new),
                },
            };
            let made = calls.iter().map(|call| self.tool_call(visit, call)).collect();
            let results = ctx.call_tools(made).await?;
            let mut world = self.lock();
            for (call, result) in calls.into_iter().zip(results) {
                let text = |value: Value| value.as_str().unwrap_or_default().to_owned();
                let outcome = super::interpret::outcome(&result.map(text));
                told.push(format!("{outcome:?}"));
                if world.is_alive() {
                    let at = world.moment();
                    world.notes.heard.push(Heard { at, visit, call, outcome });
                }
            }
            turns.push(token);
        }
    }

    async fn ask_model(
        &self,
        ctx: &StepCtx,
        own: usize,
        turns: &[String],
        told: &[String],
    ) -> Result<Answer> {
        if !turns.is_empty() {
            ctx.reserve_again(Quote { max_tokens: Some(QUOTE), ..Quote::default() }, None).await?;
        }
        let _in_flight = InFlight::begin(self);
        let Some((number, dice)) = self.lock().begin_turn(own, turns, told) else {
            return pending().await;
        };
        delay(hash((dice, "before"))).await;
        let Some(tokens) = self.lock().bill(dice) else { return pending().await };
        ctx.charge(Usage::new(tokens, 0), None);
        delay(hash((dice, "after"))).await;
        let Some(answer) = self.lock().end_turn(own, number) else { return pending().await };
        Ok(answer)
    }

    fn tool_call<'a>(&'a self, visit: usize, call: &'a Call) -> ToolCall<'a> {
        let (name, arguments) = (format!("{:?}", call.tool), Value::from(&*call.id));
        let mut made = match call.tool {
            Tool::Workflow => return ToolCall::workflow(name, NESTED.get(), arguments),
            _ => ToolCall::new(name, arguments, move |ctx| self.use_tool(ctx, visit, call)),
        };
        if let Some(key) = &call.once {
            made = made.once(key);
        }
        if call.tool.is_approved() {
            made = made.approve(Risk::G3);
        }
        match call.tool {
            Tool::Read => made.read_only(),
            Tool::Local => made.if_cut_off(CUT_OFF.into()),
            Tool::Idempotent | Tool::IdempotentOnce => made.idempotent(),
            _ => made.frees_permit(),
        }
    }

    async fn use_tool(&self, ctx: StepCtx, visit: usize, call: &Call) -> Result<Value> {
        let Some((number, dice)) = self.lock().begin_use(&ctx, visit, call) else {
            return pending().await;
        };
        delay(hash((dice, "before"))).await;
        let Some(()) = self.lock().act_as_tool(number, dice) else { return pending().await };
        delay(hash((dice, "after"))).await;
        let ended = {
            let world = &mut *self.lock();
            let lives = world.point();
            world.notes.uses[number].work.end(lives)
        };
        let Some((fate, token)) = ended else { return pending().await };
        result(fate, token).map(Value::from)
    }
}

impl World {
    fn note_replayed(&mut self, own: usize, token: &str, turns: &[String], told: &[String]) {
        if !self.is_alive() {
            return;
        }
        let said = self.notes.turns.iter().find(|it| it.work.token == token);
        if !said.is_some_and(|it| it.earlier == turns && it.told == told) {
            self.fault("a turn replays only after what led to it", token);
        }
        let execution = &mut self.notes.executions[own];
        execution.conversation.get_or_insert_with(|| token.into());
        execution.went_on = true;
    }

    fn begin_turn(
        &mut self,
        own: usize,
        turns: &[String],
        told: &[String],
    ) -> Option<(usize, u64)> {
        self.point().then_some(())?;
        let number = self.notes.executions[own].visit;
        self.check_limit(number);
        self.spent.0 += u64::from(turns.is_empty());
        let visit = &self.notes.visits[number];
        let is_here = |it: &&Turn| self.notes.visit(&it.work).place.name == visit.place.name;
        let tries = self.notes.turns.iter().filter(is_here).count();
        let (dice, step) = (hash((self.dice, &visit.place.name, tries)), visit.step);
        // Failures are spread over the turns, or few agents would come to a late one.
        let fate = self.fate(dice, 2);
        let token = self.token(if fate == Fate::Succeeds { hash(dice) } else { 0 });
        let goes_on = turns.len() < step.turns.into() && !hash((dice, "ends")).is_multiple_of(8);
        let calls = match goes_on && fate == Fate::Succeeds {
            true => choose_calls(step, &token, dice),
            false => Vec::new(),
        };
        let work =
            Execution { at: self.moment(), visit: number, token, fate, ..Execution::default() };
        self.notes.turns.push(Turn { work, earlier: turns.into(), told: told.into(), calls });
        Some((self.notes.turns.len() - 1, dice))
    }

    /// An answer without calls, or a failure, is how the agent's try ends.
    fn end_turn(&mut self, own: usize, number: usize) -> Option<Answer> {
        let lives = self.point();
        let turn = &mut self.notes.turns[number];
        let (fate, token) = turn.work.end(lives)?;
        let execution = &mut self.notes.executions[own];
        if !turn.calls.is_empty() {
            execution.conversation.get_or_insert_with(|| token.clone());
            return Some(Answer::Turn((token, turn.calls.clone())));
        }
        let writes = self.notes.visits[execution.visit].kind().writes();
        (execution.fate, execution.token) = (fate, token.clone());
        (execution.returned, execution.acted) = (true, writes && fate == Fate::Succeeds);
        Some(Answer::Last(fate, token))
    }

    fn begin_use(&mut self, ctx: &StepCtx, visit: usize, call: &Call) -> Option<(usize, u64)> {
        self.point().then_some(())?;
        let tries = self.notes.uses.iter().filter(|it| it.call.id == call.id).count();
        let dice = hash((call.dice, tries));
        let fate = match self.fate(dice, 1) {
            // Such a tool makes text of its errors.
            Fate::Fails | Fate::Panics if call.tool == Tool::Local => Fate::Succeeds,
            fate => fate,
        };
        let (token, at, idempotency_key) = (self.token(0), self.moment(), ctx.idempotency_key());
        let work = Execution { at, visit, idempotency_key, token, fate, ..Execution::default() };
        self.notes.uses.push(Use { work, call: call.clone() });
        Some((self.notes.uses.len() - 1, dice))
    }

    fn act_as_tool(&mut self, number: usize, dice: u64) -> Option<()> {
        self.point().then_some(())?;
        let Use { work, call } = &self.notes.uses[number];
        let earlier = self.notes.uses.iter().map(|it| &it.work);
        let first = call.tool.is_idempotent().then(|| work.first_under_its_key(earlier)).flatten();
        let writes = call.tool != Tool::Read;
        self.notes.uses[number].work.act(writes, first, dice);
        Some(())
    }
}

fn choose_calls(step: Step, turn: &str, dice: u64) -> Vec<Call> {
    let tools = step.tools();
    let call = |index: u64| {
        let dice = hash((dice, "call", index));
        let tool = tools[dice as usize % tools.len()];
        // Few keys are in use, so that other turns, agents and forks ask for the same.
        let once = tool.is_once().then(|| format!("{tool:?} k{}", hash(dice) % 4));
        Call { id: format!("{turn}.{index};"), tool, once, dice }
    };
    (0..[1, 1, 2, 3][hash((dice, "calls")) as usize % 4]).map(call).collect()
}
