//! An attempt that a test is about to make.

use super::crashes::Crashes;
use super::process::{Crash, Process};
use super::{Attempt, Kit, lines};
use crate::engine::Invocation;
use crate::runner::{Launch, RunFilter};
use crate::types::{Budget, Decision, ErrorKind, Question, RunError};
use futures_util::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use std::{mem, panic::Location, pin::pin, sync::Arc};

/// Whom the kit's decisions are recorded under.
const DECIDER: &str = "test";

type Steer = Box<dyn FnOnce(Launch<Value>) -> Launch<Value> + Send>;

/// A start or a resume. Awaiting it gives an [`Attempt`] once the run has ended, waits for a person
/// or has been crashed.
///
/// Awaiting it panics if an agent call had no scripted reply, if the runner refuses the run or a
/// decision, or if a crash that was asked for never came.
#[must_use = "a run does not begin until this is awaited"]
pub struct Trial<T> {
    kit: Kit,
    invocation: Invocation<T>,
    /// The run to resume.
    id: Option<String>,
    pub(super) decisions: Vec<(Question, Decision)>,
    messages: Vec<(String, Value)>,
    steers: Vec<Steer>,
    crash: Option<Crash>,
    seed: Option<u64>,
    /// A panic in a future would otherwise point into this file.
    caller: &'static Location<'static>,
}

impl<T> Trial<T> {
    #[track_caller]
    pub(super) fn new(kit: &Kit, invocation: Invocation<T>, id: Option<String>) -> Self {
        let (decisions, messages, steers, crash, seed) = Default::default();
        let (kit, caller) = (kit.clone(), Location::caller());
        Self { kit, invocation, id, decisions, messages, steers, crash, seed, caller }
    }

    /// Sends the run a message before it is resumed.
    #[track_caller]
    pub fn send(mut self, name: &str, value: impl Serialize) -> Self {
        let value = serde_json::to_value(value).expect("a message must serialize as JSON");
        self.messages.push((name.into(), value));
        self
    }

    /// Kills the process once the outcome of the first step with this key or label is stored. Other
    /// steps in flight are lost. A label is the name of the agent, function or tool, unless `.label` set it.
    pub fn crash_after(self, step: impl Into<String>) -> Self {
        Self { crash: Some(Crash::After(step.into())), ..self }
    }

    /// Kills the process when that step has done its work and nothing of it is stored yet. This
    /// leaves a `once` step, or a call of a tool that may write, in doubt.
    pub fn crash_during(self, step: impl Into<String>) -> Self {
        Self { crash: Some(Crash::During(step.into())), ..self }
    }

    /// Kills the process when such a step or call is about to do its work. It is in doubt then too,
    /// and has had no effect.
    pub fn crash_before(self, step: impl Into<String>) -> Self {
        Self { crash: Some(Crash::Before(step.into())), ..self }
    }

    /// Kills the process once that agent has stored the turn with this number, counted from 1, and
    /// before it makes that turn's calls.
    #[track_caller]
    pub fn crash_after_turn(self, agent: impl Into<String>, turn: u32) -> Self {
        assert!(turn > 0, "turns are counted from 1");
        Self { crash: Some(Crash::AfterTurn(agent.into(), turn)), ..self }
    }

    /// Kills the process once this attempt has stored the outcomes of this many steps.
    #[track_caller]
    pub fn crash_after_steps(self, count: usize) -> Self {
        assert!(count > 0, "to crash before the first step is stored, use `.crash_during(step)`");
        Self { crash: Some(Crash::AfterSteps(count)), ..self }
    }

    pub(super) fn crash_as(self, crashes: Arc<Mutex<Crashes>>) -> Self {
        Self { crash: Some(Crash::Planned(crashes)), ..self }
    }

    /// Holds back each step by up to a second of virtual time, so that branches finish in an order
    /// that depends on `seed`. The wait does not count towards a step's timeout.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// See [`Launch::budget`].
    pub fn budget(self, budget: Budget) -> Self {
        self.launch(move |launch| launch.budget(budget))
    }

    /// Sets any other option of a [`Launch`], such as `|launch| launch.redo("a0")`.
    pub fn launch(
        mut self,
        steer: impl FnOnce(Launch<Value>) -> Launch<Value> + Send + 'static,
    ) -> Self {
        self.steers.push(Box::new(steer));
        self
    }

    /// The error is a message for the test's author.
    pub(super) async fn make(self) -> Result<Attempt<T>, String> {
        let Self { kit, invocation, id, decisions, messages, steers, crash, seed, .. } = self;
        let refused = |error: RunError| format!("the runner refused: {error}");
        let Process { runner, events, died } =
            Process::new(&kit, crash.clone(), seed).map_err(refused)?;
        for (question, decision) in decisions {
            let decided = runner.decide(&question, decision, DECIDER).await;
            decided.map_err(|error| format!("{} cannot be decided so: {error}", question.key))?;
        }

        for (name, value) in messages {
            let run = id.as_deref().ok_or("a run must have begun before it is sent a message")?;
            runner.send(run, &name, &value).await.map_err(refused)?;
        }

        let launch = match id {
            None => runner.run(invocation.clone()).output(),
            Some(id) => {
                let input = invocation.input.clone().map_err(|it| refused(it.into_std()))?;
                runner.resume(id).input_json(input).workflow(invocation.workflow.clone().output())
            }
        };
        let launch = steers.into_iter().fold(launch, |launch, steer| steer(launch));
        let result = match select(pin!(died.cancelled()), launch.into_future()).await {
            Either::Right((result, _)) if !died.is_cancelled() => result,
            _ => Err(RunError::new(ErrorKind::Interrupted, "the test crashed the run")),
        };
        if let Some(fault) = kit.take_fault() {
            return Err(fault);
        }
        let (mut id, events) = mem::take(&mut *events.lock());
        let reader = Process::new(&kit, None, None).map_err(refused)?.runner;
        if id.is_none() && died.is_cancelled() {
            // Only the replay check crashes a run before its first event, and its store has no other run.
            id = reader.list(RunFilter::default()).await.map_err(refused)?.pop().map(|run| run.id);
        }
        let Some(id) = id else {
            return Err(result.err().map_or("the run never began".into(), refused));
        };
        let info = reader.status(&id).await.map_err(refused)?;
        let questions = reader.questions(&id).await.map_err(refused)?;
        let result = result.map_err(RunError::into_inner);
        let attempt = Attempt { kit, invocation, info, result, events, questions };
        match crash.filter(|_| !died.is_cancelled()) {
            None | Some(Crash::Planned(_)) => Ok(attempt),
            Some(crash) => Err(format!(
                "the run was to crash {crash}, but never came there: {}\nsteps executed:{}",
                attempt.ending(),
                lines(attempt.executed().into_iter().map(super::attempt::describe)),
            )),
        }
    }
}

impl<T: 'static> IntoFuture for Trial<T> {
    type Output = Attempt<T>;
    type IntoFuture = BoxFuture<'static, Attempt<T>>;

    fn into_future(self) -> Self::IntoFuture {
        let caller = self.caller;
        Box::pin(async move { self.make().await.unwrap_or_else(|it| panic!("{caller}: {it}")) })
    }
}
