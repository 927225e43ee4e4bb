//! A scripted outside world, as an executor and as steps.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use workflow_runtime::prelude::*;
use workflow_runtime::{Executor, Launch, Quote, Reply, Request, RunnerBuilder, Usage, Usd};

/// Answers `x` with `x#N`, where no two calls get the same N.
#[derive(Clone, Default)]
pub struct World {
    state: Arc<Mutex<State>>,
    pub store: Arc<Memory>,
}

#[derive(Default)]
pub struct State {
    calls: Vec<String>,
    began: Option<tokio::time::Instant>,
    count: usize,
    in_flight: usize,
    pub peak: usize,
    pub failing: HashSet<String>,
    pub hanging: HashSet<String>,
    /// Calls take 1 to 50 ms with it, and 10 ms without.
    pub delays: Option<fastrand::Rng>,
    pub quote: Quote,
    pub bill: (Usage, Option<Usd>),
}

struct InFlight<'a>(&'a World);

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.0.state().in_flight -= 1;
    }
}

impl World {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// A new process on the same data.
    pub fn builder(&self) -> RunnerBuilder {
        Runner::builder()
            .store(Memory::clone(&self.store))
            .executor(self.clone())
            .provide(self.clone())
    }

    pub fn runner(&self) -> Runner {
        self.builder().build().unwrap()
    }

    /// A runner whose wall clock follows Tokio's paused one.
    pub fn paused(&self, builder: RunnerBuilder) -> Runner {
        let began = *self.state().began.get_or_insert_with(tokio::time::Instant::now);
        builder.__simulate(move || std::time::UNIX_EPOCH + HOUR + began.elapsed(), None).unwrap()
    }

    pub fn fail(&self, goals: &[&str]) {
        self.state().failing = goals.iter().map(ToString::to_string).collect();
    }

    pub fn hang(&self, goals: &[&str]) {
        self.state().hanging = goals.iter().map(ToString::to_string).collect();
    }

    /// The calls since the last look, in the order that they began.
    pub fn calls(&self) -> Vec<String> {
        std::mem::take(&mut self.state().calls)
    }

    /// Drops the run once it is stuck in the calls that hang. Needs a paused clock.
    pub async fn crash<T: serde::de::DeserializeOwned + 'static>(
        &self,
        hanging: &[&str],
        run: Launch<T>,
    ) {
        self.hang(hanging);
        assert!(tokio::time::timeout(HOUR, run).await.is_err(), "the run ended before its crash");
        self.hang(&[]);
    }

    pub async fn act(&self, goal: &str) -> Result<String> {
        let (count, delay, hangs) = {
            let state = &mut *self.state();
            state.calls.push(goal.into());
            (state.count, state.in_flight) = (state.count + 1, state.in_flight + 1);
            state.peak = state.peak.max(state.in_flight);
            (
                state.count,
                state.delays.as_mut().map_or(10, |rng| rng.u64(1..=50)),
                state.hanging.contains(goal),
            )
        };
        let _in_flight = InFlight(self);
        tokio::time::sleep(if hangs { HOUR * 1000 } else { ms(delay) }).await;
        assert!(!goal.starts_with("panic"), "as scripted");
        if self.state().failing.contains(goal) {
            return Err(Error::msg(format!("{goal} broke")));
        }
        Ok(format!("{goal}#{count}"))
    }
}

impl Executor for World {
    async fn execute(&self, request: &Request, ctx: &StepCtx) -> Result<Reply> {
        let text = self.act(&request.goal).await;
        let (usage, cost) = self.state().bill;
        ctx.charge(usage, cost);
        text.map(Reply::new)
    }

    fn quote(&self, _: &Request) -> Quote {
        self.state().quote
    }
}

pub const HOUR: Duration = Duration::from_secs(3600);

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn list(words: &str) -> Vec<String> {
    words.split_whitespace().map(Into::into).collect()
}

pub fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|n| n.to_string()).collect()
}

pub fn pure() -> Agent {
    Agent::new("pure")
}

pub fn writer() -> Agent {
    Agent::new("writer").permissions(Permissions::Write)
}

#[step(read_only)]
pub async fn read(ctx: &StepCtx, what: &str) -> Result<String> {
    ctx.get::<World>()?.act(what).await
}

#[step(once = to)]
pub async fn send(ctx: &StepCtx, to: &str, text: &str) -> Result<String> {
    let sent = ctx.get::<World>()?.act(to).await;
    sent.map_err(|error| if text == "refusable" { error.not_performed() } else { error })
}

/// One step by its first letter: `r` reads, `w` writes, `s` sends once, `g` is a gate, and anything
/// else is a pure agent call.
pub async fn perform(ctx: &mut Ctx, goal: &str) -> Result<String> {
    match goal.chars().next() {
        Some('r') => read(ctx, goal).await,
        Some('w') => ctx.agent(&writer(), goal).await,
        Some('s') => send(ctx, goal, "").await,
        Some('g') => Ok(ctx.approve(Risk::G3, goal).await?.by().to_owned()),
        _ => ctx.agent(&pure(), goal).await,
    }
}

#[workflow]
pub async fn in_turn(ctx: &mut Ctx, goals: Vec<String>) -> Result<Vec<String>> {
    let mut answers = Vec::new();
    for goal in &goals {
        answers.push(perform(ctx, goal).await?);
    }
    Ok(answers)
}

/// One branch for each item, whose steps are joined by `+`. Failures are ignored.
#[workflow]
pub async fn at_once(ctx: &mut Ctx, goals: Vec<String>) -> Result<Vec<String>> {
    let branches = parallel!(ctx, &goals, async |ctx, goals| {
        Ok(in_turn(ctx, goals.split('+').map(Into::into).collect()).await?.join("+"))
    });
    Ok(branches.await?.successes())
}

/// Resumes the run `r`, with this code.
pub fn again<T>(runner: &Runner, workflow: workflow_runtime::Workflow<T>) -> Launch<T> {
    runner.resume("r").workflow(workflow)
}

/// Resumes the run `r` of [`in_turn`] or [`at_once`] with other steps, as after an edit.
pub fn edited(
    runner: &Runner,
    workflow: workflow_runtime::Workflow<Vec<String>>,
    goals: &str,
) -> Launch<Vec<String>> {
    let input = serde_json::json!({ "goals": list(goals) });
    runner.resume("r").workflow(workflow).input_json(input.to_string())
}

/// The keys of a run's executed steps, in the order that they were stored.
pub async fn keys(runner: &Runner, id: &str) -> Vec<String> {
    let finished = |event| match event {
        workflow_runtime::Event::StepFinished(report) => Some(report.step.key.to_string()),
        _ => None,
    };
    events(runner, id).await.into_iter().filter_map(finished).collect()
}

pub async fn events(runner: &Runner, id: &str) -> Vec<workflow_runtime::Event> {
    use futures_util::StreamExt;
    runner.events(id, 0).map(|event| event.unwrap().1).collect().await
}
