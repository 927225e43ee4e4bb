//! The steps and agents of generated workflows. They write what they do in the ledger.

use super::case::{Kind, Step, hash};
use super::notes::{Execution, Fate};
use super::world::{Shared, World};
use std::future::pending;
use std::time::{Duration, UNIX_EPOCH};
use workflow_runtime::prelude::*;
use workflow_runtime::{Executor, Quote, Reply, Request, Usage};

const TIMEOUT: Duration = Duration::from_millis(60);
/// More than an agent with tools needs, unless something hangs.
const AMPLE: Duration = Duration::from_secs(1);
pub const NAP: Duration = Duration::from_millis(30);
/// The most tokens that one call takes.
pub const QUOTE: u64 = 10;

tokio::task_local! {
    /// The visit that is being polled. An argument could not say this, as it would tell identical
    /// requests apart.
    pub static VISIT: usize;
}

/// Makes the call that `step` describes. `label` comes back in questions about it.
pub async fn call(
    ctx: &mut Ctx,
    world: &Shared,
    step: Step,
    (label, once, text): (&str, &str, &str),
) -> Result<String> {
    let timeout = if step.has_tools() && !step.deadline { AMPLE } else { TIMEOUT };
    macro_rules! finish {
        ($call:expr) => {{
            let call = $call.label(label).timeout(timeout).retries(step.retries);
            if step.kind == Kind::NoCache { call.no_cache() } else { call }.await
        }};
    }
    match step.kind {
        _ if step.agent => finish!(ctx.agent(&agent(step), text)),
        Kind::Pure => finish!(think(ctx, text)).map(Said::text),
        Kind::Read | Kind::NoCache => finish!(read(ctx, text)).map(Said::text),
        Kind::Write => finish!(post(ctx, text)).map(Said::text),
        Kind::Once => finish!(charge(ctx, once, text)),
        Kind::Idempotent => finish!(transfer(ctx, once, text)),
        Kind::Approve => {
            let gate = ctx.approve(Risk::G3, text);
            if step.deadline { gate.timeout(TIMEOUT) } else { gate }.await.map(|it| it.by().into())
        }
        Kind::Ask if step.text % 2 == 1 => {
            let gate = ctx.receive::<String>(text);
            if step.deadline { gate.timeout(TIMEOUT) } else { gate }.await
        }
        Kind::Ask => {
            let gate = ctx.ask::<String>(text);
            if step.deadline { gate.timeout(TIMEOUT) } else { gate }.await
        }
        Kind::Emit => ctx.emit(text).await.map(|()| String::new()),
        Kind::Now => Ok(ctx.now().await?.duration_since(UNIX_EPOCH)?.as_millis().to_string()),
        Kind::Random => ctx.random().await.map(|it| world.lock().name_random(it)),
        Kind::Sleep => ctx.sleep(NAP).await.map(|()| String::new()),
    }
}

fn agent(step: Step) -> Agent {
    let agent = match step.kind {
        Kind::Read => Agent::new("reader").permissions(Permissions::Read),
        Kind::Write => Agent::new("writer").permissions(Permissions::Write),
        // A `no_cache` call asks what a pure one does, and must still not get its answer.
        _ => Agent::new("thinker"),
    };
    agent.instructions(format!("Edition {}.", step.definition))
}

/// A result with a part that storing loses.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct Said(String, #[serde(skip)] bool);

impl Said {
    fn text(self) -> String {
        if self.1 { format!("{}, with what a replay would not have", self.0) } else { self.0 }
    }
}

#[step(pure)]
async fn think(ctx: &StepCtx, _text: &str) -> Result<Said> {
    Ok(Said(ctx.get::<Shared>()?.work(ctx).await?, true))
}

#[step(read_only)]
async fn read(ctx: &StepCtx, _text: &str) -> Result<Said> {
    Ok(Said(ctx.get::<Shared>()?.work(ctx).await?, true))
}

#[step]
async fn post(ctx: &StepCtx, _text: &str) -> Result<Said> {
    Ok(Said(ctx.get::<Shared>()?.work(ctx).await?, true))
}

#[step(once = key)]
async fn charge(ctx: &StepCtx, key: &str, text: &str) -> Result<String> {
    ctx.log(format_args!("charging {text} as {key}"));
    ctx.get::<Shared>()?.work(ctx).await
}

#[step(once = key, idempotent)]
async fn transfer(ctx: &StepCtx, key: &str, text: &str) -> Result<String> {
    ctx.log(format_args!("transferring {text} as {key}"));
    ctx.get::<Shared>()?.work(ctx).await
}

impl Executor for Shared {
    async fn execute(&self, _: &Request, ctx: &StepCtx) -> Result<Reply> {
        if self.lock().notes.visits[VISIT.get()].step.has_tools() {
            return Box::pin(self.converse(ctx)).await;
        }
        let is_given = ctx.next_turn::<serde_json::Value>().await?.is_some();
        self.lock().notes.visits[VISIT.get()].is_given = is_given;
        let _in_flight = InFlight::begin(self);
        self.work(ctx).await.map(Reply::new)
    }

    fn quote(&self, _: &Request) -> Quote {
        Quote { max_tokens: Some(QUOTE), ..Quote::default() }
    }
}

/// A call to a model.
pub struct InFlight<'a>(&'a Shared);

impl<'a> InFlight<'a> {
    pub fn begin(world: &'a Shared) -> Self {
        world.lock().life.calls_in_flight += 1;
        Self(world)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.lock().life.calls_in_flight -= 1;
    }
}

pub fn result(fate: Fate, token: String) -> Result<String> {
    match fate {
        Fate::Succeeds => Ok(token),
        Fate::Refuses => Err(Error::msg(&token).not_performed().with_data(&token)),
        Fate::RefusesForGood => Err(Error::msg(token).not_performed().permanent()),
        Fate::Fails | Fate::Hangs => Err(Error::msg(token)),
        Fate::Panics => std::panic::resume_unwind(Box::new(token)),
    }
}

pub async fn delay(dice: u64) {
    match dice % 5 {
        0 | 1 => {}
        2 => tokio::task::yield_now().await,
        _ => tokio::time::sleep(Duration::from_millis(hash(dice) % 25)).await,
    }
}

impl Shared {
    /// The body of every step and agent.
    async fn work(&self, ctx: &StepCtx) -> Result<String> {
        let Some((number, dice)) = self.lock().begin_execution(ctx) else { return pending().await };
        delay(hash((dice, "before"))).await;
        let Some(tokens) = self.lock().act(number, dice) else { return pending().await };
        if tokens > 0 {
            ctx.charge(Usage::new(tokens, 0), None);
        }
        delay(hash((dice, "after"))).await;
        let Some((fate, token)) = self.lock().end_execution(number) else { return pending().await };
        result(fate, token)
    }
}

impl Execution {
    /// The result that a service has given to the first request with this idempotency key.
    pub fn first_under_its_key<'n>(
        &self,
        mut all: impl Iterator<Item = &'n Self>,
    ) -> Option<String> {
        all.find(|it| it.acted && it.idempotency_key == self.idempotency_key)
            .map(|it| it.token.clone())
    }

    /// Has its effect, unless the service answers as it did the `first` time.
    pub fn act(&mut self, writes: bool, first: Option<String>, dice: u64) {
        match (first, self.fate) {
            (Some(token), Fate::Succeeds) => self.token = token,
            (Some(_), _) | (_, Fate::Refuses | Fate::RefusesForGood) => {}
            (None, Fate::Succeeds) => self.acted = writes,
            (None, _) => self.acted = writes && hash((dice, "acts")).is_multiple_of(2),
        }
    }

    /// Gives `None` if it never returns.
    pub fn end(&mut self, lives: bool) -> Option<(Fate, String)> {
        self.returned = lives && self.fate != Fate::Hangs;
        self.returned.then(|| (self.fate, self.token.clone()))
    }
}

impl World {
    pub fn begin_execution(&mut self, ctx: &StepCtx) -> Option<(usize, u64)> {
        self.point().then_some(())?;
        let number = VISIT.get();
        self.check_not_ending(number);
        self.check_limit(number);
        let visit = self.notes.visits[number].clone();
        self.spent.0 += u64::from(visit.step.agent && !visit.step.has_tools() && !visit.is_given);

        // By place, so that shrinking one part of a case leaves the luck of the others alone.
        let tries = self.notes.ledger().filter(|it| it.1.place.name == visit.place.name).count();
        let dice = hash((self.dice, &visit.place.name, tries));
        let (fate, token) = match (visit.kind(), self.fate(dice, 1)) {
            // Its result is not stored, so a run can take the same path only if it is steady.
            (Kind::NoCache, _) => (Fate::Succeeds, format!("steady:{}", hash(&visit.text) % 8)),
            // Until its model ends it, only a timeout can.
            _ if visit.step.has_tools() => (Fate::Hangs, self.token(0)),
            (_, Fate::Succeeds) => (Fate::Succeeds, self.token(hash(dice))),
            (_, fate) => (fate, self.token(0)),
        };
        let (at, idempotency_key) = (self.moment(), ctx.idempotency_key());
        let execution =
            Execution { at, visit: number, idempotency_key, token, fate, ..Execution::default() };
        self.notes.executions.push(execution);
        Some((self.notes.executions.len() - 1, dice))
    }

    pub fn check_limit(&mut self, visit: usize) {
        if self.episode.limit.is_some_and(|limit| self.life.calls_in_flight > limit) {
            self.fault("calls in flight keep to their limit", self.notes.visits[visit].to_string());
        }
    }

    /// It fails `rarer` times less often than the case says.
    pub fn fate(&self, dice: u64, rarer: u64) -> Fate {
        use Fate::*;
        let failures = [Refuses, Refuses, RefusesForGood, Fails, Fails, Panics, Hangs];
        match dice % (100 * rarer) >= self.failures {
            true => Succeeds,
            false => failures[hash(dice) as usize % failures.len()],
        }
    }

    /// Has the effect, if there is one, and gives the tokens that it took.
    fn act(&mut self, number: usize, dice: u64) -> Option<u64> {
        let Step { kind, agent, .. } = self.notes.visit(&self.notes.executions[number]).step;
        let tokens = if agent { self.bill(dice)? } else { self.point().then_some(0)? };
        let all = &mut self.notes.executions;
        let first = (kind == Kind::Idempotent).then(|| all[number].first_under_its_key(all.iter()));
        all[number].act(kind.writes(), first.flatten(), dice);
        Some(tokens)
    }

    /// Gives the tokens that a model takes.
    pub fn bill(&mut self, dice: u64) -> Option<u64> {
        self.point().then_some(())?;
        let tokens = 1 + hash((dice, "tokens")) % QUOTE;
        self.spent.1 += tokens;
        Some(tokens)
    }

    fn end_execution(&mut self, number: usize) -> Option<(Fate, String)> {
        let lives = self.point();
        self.notes.executions[number].end(lives)
    }

    /// An observer has been shown a value.
    pub fn note_emitted(&mut self) {
        if self.is_alive() {
            let (at, visit, token) = (self.moment(), VISIT.get(), self.token(0));
            let (acted, returned, stored) = (true, true, Some((at, 0, 0)));
            let execution =
                Execution { at, visit, token, acted, returned, stored, ..Execution::default() };
            self.notes.executions.push(execution);
        }
    }
}
