//! An agent's tool calls, each as a step under the agent's key.

use super::session::Session;
use crate::engine::ctx::Path;
use crate::engine::fanout::scheduler::{Next, Scheduler};
use crate::engine::fanout::{BranchScope, BranchSlot, Scope};
use crate::engine::step::{
    self, ActiveStep, Cost, Execution, Meter, OnceOptions, Performed, Spec, Work,
};
use crate::engine::{Ctx, StepCtx, Workflow, gate};
use crate::record::{CallNumber, Class, Entry, Within};
use crate::replay::{Position, Recorded, Wait};
use crate::types::{Error, ErrorKind, Event, Hash, Result, Risk, Why, key::Level, shorten};
use futures_util::{FutureExt, future::BoxFuture};
use serde_json::{Value, json};
use std::{fmt, future::poll_fn, panic::AssertUnwindSafe, sync::Arc, task::Poll, time::Duration};

/// How much of a call's arguments its label shows.
const LABEL: usize = 200;

type Function<'a> = Box<dyn Fn(StepCtx) -> BoxFuture<'a, Result<Value>> + Send + Sync + 'a>;

/// A call that a model has asked for. Hand it to [`StepCtx::call_tools`].
///
/// It may write unless it says otherwise. If it is cut off, or gives an error that is not
/// [`not_performed`](Error::not_performed), a person says what happened.
#[must_use]
pub struct ToolCall<'a> {
    pub(crate) name: String,
    pub(crate) arguments: Value,
    pub(crate) body: Body<'a>,
    pub(crate) is_read_only: bool,
    once: Option<String>,
    is_idempotent: bool,
    pub(crate) risk: Option<Risk>,
    if_cut_off: Option<Value>,
    frees_permit: bool,
}

pub(crate) enum Body<'a> {
    Function(Function<'a>),
    Workflow(Workflow),
}

impl<'a> ToolCall<'a> {
    /// `run` gets the call's own context, with its own idempotency key.
    pub fn new<F>(
        name: impl Into<String>,
        arguments: Value,
        run: impl Fn(StepCtx) -> F + Send + Sync + 'a,
    ) -> Self
    where
        F: Future<Output = Result<Value>> + Send + 'a,
    {
        Self::of(name.into(), arguments, Body::Function(Box::new(move |ctx| Box::pin(run(ctx)))))
    }

    /// A call of a workflow, whose steps nest under the call's key.
    pub fn workflow(name: impl Into<String>, workflow: Workflow, arguments: Value) -> Self {
        Self::of(name.into(), arguments, Body::Workflow(workflow)).frees_permit()
    }

    /// It changes nothing, so it runs again if it is cut off.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// It is done once for its name and this key, like a [`once` step](macro@crate::step).
    pub fn once(self, key: impl Into<String>) -> Self {
        Self { once: Some(key.into()), ..self }
    }

    /// If it is cut off, it runs again under the same idempotency key.
    pub fn idempotent(self) -> Self {
        Self { is_idempotent: true, ..self }
    }

    /// It waits for an approval of its name and arguments.
    pub fn approve(self, risk: Risk) -> Self {
        Self { risk: Some(risk), ..self }
    }

    /// It changes only the agent's own directory. If it is cut off, this is its result, and nobody
    /// is asked.
    pub fn if_cut_off(self, result: Value) -> Self {
        Self { if_cut_off: Some(result), ..self }
    }

    /// The agent gives up its permits meanwhile, since the tool may wait for other agents.
    pub fn frees_permit(self) -> Self {
        Self { frees_permit: true, ..self }
    }

    fn of(name: String, arguments: Value, body: Body<'a>) -> Self {
        Self {
            name,
            arguments,
            body,
            is_read_only: false,
            once: None,
            is_idempotent: false,
            risk: None,
            if_cut_off: None,
            frees_permit: false,
        }
    }
}

/// A call is known by where the model asked for it, and not by what its tool is like now.
fn spec(session: u64, number: CallNumber, name: &str, arguments: &Value) -> Spec {
    let request = Hash::of(&("call", session, number, name, arguments));
    let label = Some(shorten(&format!("{name} {arguments}"), LABEL).into());
    Spec { label, ..Spec::new(Class::Pure, &shorten(name, LABEL), request) }
}

/// Records a reading call of the latest turn that a worker has made.
#[cfg(feature = "remote")]
pub(crate) fn record(
    meter: &Meter,
    index: u32,
    name: &str,
    arguments: &Value,
    outcome: Result<Value>,
) {
    let (run, session) = (&meter.run, meter.agent());
    let (id, number) = (session.open(run), (session.number_calls(0).0, index));
    if run.with_replay(|replay| replay.history.call(id, number).is_none()) {
        let mut ctx = context(meter, id, number, Arc::default());
        let step = ActiveStep::new(
            &mut ctx,
            session.key_of_call(index),
            spec(id, number, name, arguments),
        );
        let finished = Arc::new(step.outcome(outcome.and_then(|it| step::encode(it, &mut None))));
        let (entry, _) =
            run.journal.queue(|batch| batch.append(&Entry::Finished(finished.clone())));
        run.with_replay(|replay| {
            replay.history.add_to_sessions(&Recorded(entry, finished.clone()))
        });
        run.announce(entry, || Entry::Finished(finished));
    }
}

impl fmt::Debug for ToolCall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ToolCall").field(&self.name).finish()
    }
}

/// See [`StepCtx::call_tools`].
pub(super) async fn call_all(
    meter: &Meter,
    agent: &StepCtx,
    calls: Vec<ToolCall<'_>>,
) -> Result<Vec<Result<Value>>> {
    let (run, session) = (&meter.run, meter.agent());
    let (id, (turn, first)) = (session.open(run), session.number_calls(calls.len()));
    meter.end_reservation();
    let outer = Ctx::new(run.clone(), session.slot.clone(), session.path.clone(), Level::default());
    let mut outcomes: Vec<_> = calls.iter().map(|_| None).collect();
    let mut calls = (first..).zip(calls).peekable();
    let mut scheduler = Scheduler::new(&outer, usize::MAX);
    // The slots of the calls that may write.
    let mut writers = Vec::<Arc<BranchSlot>>::new();
    let (_calling, mut paused, mut fault) = (Calling::begin(meter), None, None);

    poll_fn(|cx| {
        session.keep_scope();
        loop {
            writers.retain(|slot| Arc::strong_count(slot) > 1);
            let may_start = |call: &ToolCall<'_>| match call.is_read_only {
                true => writers.iter().all(|slot| slot.is_away()),
                false => scheduler.is_idle(),
            };
            let has_more = fault.is_none() && calls.peek().is_some_and(|it| may_start(&it.1));
            match scheduler.next(cx, &outer, has_more) {
                Some(Next::Start(slot)) => {
                    let Some((index, call)) = calls.next() else { continue };
                    writers.extend((!call.is_read_only).then(|| slot.clone()));
                    paused = None;
                    let ctx = context(meter, id, (turn, index), slot);
                    scheduler.push(call_one(ctx, session, call).map(move |it| (index, it)));
                }
                Some(Next::Ended((index, Ok(outcome)))) => {
                    outcomes[(index - first) as usize] = Some(outcome);
                }
                Some(Next::Ended((_, Err(error)))) => _ = fault.get_or_insert(error),
                // The calls so far have come to wait, which lets the next one start.
                None if !has_more
                    && fault.is_none()
                    && !run.control.is_latched()
                    && calls.peek().is_some()
                    && scheduler.is_idle() => {}
                None => break,
            }
        }
        let is_over = fault.is_some() || run.control.is_latched();
        // A stop reaches the calls themselves, which may need a moment to clean up.
        let is_unwanted = agent.is_cancelled() && !run.control.is_cancelled();
        let is_done = scheduler.is_empty() && calls.peek().is_none();
        if is_done || is_unwanted || (is_over && scheduler.is_idle()) {
            return Poll::Ready(());
        }
        if scheduler.is_idle() {
            session.state.lock().permits.give_up();
            session.state.lock().executing.clear();
            paused.get_or_insert_with(|| session.stopwatch.pause());
        } else {
            paused = None;
        }
        scheduler.rest(&outer);
        Poll::Pending
    })
    .await;

    let is_whole = outcomes.iter().all(Option::is_some);
    let mut results = Vec::with_capacity(outcomes.len());
    for (recorded, result) in outcomes.into_iter().map_while(|outcome| outcome) {
        meter.add_call(session, &recorded);
        results.push(result);
    }
    if !is_whole || agent.is_cancelled() {
        fault.map_or_else(|| run.admit(), Err)?;
        return Err(Error::new(ErrorKind::Skipped, "cancelled"));
    }
    session.stopwatch.check().map(|()| results)
}

/// While it lives, the agent is its calls: they keep the run going, and have its time limit.
struct Calling<'a>(&'a Meter);

impl<'a> Calling<'a> {
    fn begin(meter: &'a Meter) -> Self {
        meter.agent().state.lock().working = None;
        meter.agent().stopwatch.lend(true);
        Self(meter)
    }
}

impl Drop for Calling<'_> {
    fn drop(&mut self) {
        let session = self.0.agent();
        session.slot.retake();
        session.stopwatch.lend(false);
        session.state.lock().working = Some(self.0.run.working.count());
    }
}

/// A call's own branch. Its effects rest on what came before the agent, and the agent's approval,
/// failures and race are not its own.
fn context(meter: &Meter, session: u64, call: CallNumber, slot: Arc<BranchSlot>) -> Ctx {
    let Session { path: outer, .. } = meter.agent();
    let name = format!("{session} {call:?}");
    let mut position = Position::start().branch(Hash::of_bytes(name.as_bytes()), Some(&name));
    (position.links.follows, position.last_write) =
        (outer.position.links.follows, call.0.max(session));
    position.last_recorded = outer.position.last_recorded;
    let path = Path {
        position,
        rank: outer.rank,
        depth: outer.depth + 1,
        nesting: outer.nesting + 1,
        phase: outer.phase.clone(),
        scope: outer
            .scope
            .as_ref()
            .map(|branch| BranchScope::new(Arc::new(Scope::shielded(branch.scope.clone())))),
        within: Some(Arc::new(Within { session, call: Some(call), salt: 0, timeout: None })),
        ..Path::default()
    };
    Ctx::new(meter.run.clone(), slot, path, Level::default())
}

/// An error ends the agent's step.
async fn call_one(
    mut ctx: Ctx,
    session: &Session,
    call: ToolCall<'_>,
) -> Result<(Recorded, Result<Value>)> {
    let (id, number) =
        ctx.path.within.as_ref().and_then(|it| Some((it.session, it.call?))).unwrap_or_default();
    let mut spec = spec(id, number, &call.name, &call.arguments);
    let private: Option<Arc<str>> = spec.request.as_ref().ok().map(|it| it.short_hex().into());
    let writes = !call.is_read_only && matches!(call.body, Body::Function(_));
    let begun = ctx.run.with_replay(|replay| replay.history.begun_under(id, number));
    let key = begun.or(call.once.as_deref().map(Into::into)).or(private.clone().filter(|_| writes));
    if let Some(key) = key {
        let idempotent = call.is_idempotent || call.if_cut_off.is_some();
        let is_private = Some(&key) == private.as_ref();
        let once =
            OnceOptions { key, function: "a tool", idempotent, across_runs: false, is_private };
        (spec.class, spec.once) = (Class::Once, Some(Box::new(once)));
    }
    if call.if_cut_off.is_none() && !call.is_read_only {
        session.state.lock().has_left_a_mark = true;
    }
    let key = session.key_of_call(number.1);
    // Another call with its `once` key may have been asked about, and must keep its question.
    if call.once.is_some()
        && call.risk.is_some()
        && ctx.run.gates.has_listed()
        && !ctx.run.gates.was_asked(&key)
        && ctx.run.with_replay(|replay| replay.history.call(id, number).is_none())
    {
        ctx.let_others_go_first(Wait::Replayed).await;
    }
    let mut work = Invoke { session, call, is_approved: false, value: None };
    let recorded = step::run_at(&mut ctx, key, spec, &mut work).await?.recorded;
    let result = match &recorded.1.outcome {
        Ok(_) => Ok(work.value.unwrap_or_default()),
        Err(error) if error.is_interruption() => return Err(error.clone()),
        Err(error) => Err(error.clone()),
    };
    Ok((recorded, result))
}

/// A tool call as the work of a step.
struct Invoke<'s, 'a> {
    session: &'s Session,
    call: ToolCall<'a>,
    is_approved: bool,
    value: Option<Value>,
}

impl Invoke<'_, '_> {
    async fn invoke(&mut self, step: &mut ActiveStep<'_>) -> Result<Option<Performed>> {
        let Self { session, call, value, .. } = self;
        if let Some(result) = call.if_cut_off.clone().filter(|_| step.plan.why == Why::Interrupted)
        {
            return Ok(Some(step.outcome(step::encode(result, value)).into()));
        }
        // A workflow that has begun only goes on, and a decision holds if its tool has been edited.
        let goes_on = matches!(call.body, Body::Workflow(_))
            && step
                .step
                .call()
                .is_some_and(|at| step.run.with_replay(|it| it.history.was_underway(at)));
        let risk = call.risk.or_else(|| gate::is_decided(step, 0).then_some(Risk::G3));
        if let Some(risk) = risk.filter(|_| !self.is_approved && !goes_on) {
            let action = json!({ "tool": call.name, "arguments": call.arguments });
            if let Some(rejected) = gate::approve_call(step, risk, action).await? {
                return Ok(Some(step.decline(rejected).into()));
            }
            self.is_approved = true;
            // That can take days, in which another run may make the call.
            if call.once.is_some() && step.plan.why != Why::Redo {
                return Ok(None);
            }
        }
        if call.frees_permit {
            session.state.lock().permits.give_up();
        }
        if let Err(error) = session.stopwatch.check() {
            // A call that was cut off may have acted, so it stays in doubt.
            let is_in_doubt = step.plan.why == Why::Interrupted && step.step.once.is_some();
            let finished = if is_in_doubt { step.outcome(Err(error)) } else { step.decline(error) };
            return Ok(Some(finished.into()));
        }
        let function = match &call.body {
            Body::Function(function) => function,
            Body::Workflow(workflow) => {
                // Its steps may have to queue, so each has the whole limit for itself.
                let _paused = session.stopwatch.pause();
                let result = nest(step, workflow, &call.arguments, session.stopwatch.limit()).await;
                if step.run.was_refused() {
                    step.run.admit()?;
                }
                return Ok(Some(
                    step.outcome(result.and_then(|it| step::encode(it, value))).into(),
                ));
            }
        };
        step.timeout = session.stopwatch.left();
        let Some(execution) = Execution::begin(step, Cost::Step(false)).await? else {
            return Ok(None);
        };
        self.is_approved = false;
        let result = match (
            execution.run(&step.step, function(execution.ctx.clone())).await,
            &call.if_cut_off,
        ) {
            (Err(error), Some(result)) if error.kind() == ErrorKind::Timeout => Ok(result.clone()),
            (result, _) => result,
        };
        Ok(Some(execution.end(step, result.and_then(|it| step::encode(it, value))).into()))
    }
}

/// Runs a workflow under the call's key.
async fn nest(
    step: &mut ActiveStep<'_>,
    workflow: &Workflow,
    input: &Value,
    timeout: Option<Duration>,
) -> Result<Value> {
    step.close_questions();
    let (run, mut path) = (step.run.clone(), Path::clone(&step.ctx.path));
    let salt = step.step.place.request.short();
    path.within =
        path.within.map(|it| Arc::new(Within { session: it.session, call: None, salt, timeout }));
    let at = run.services.clock.now();
    run.journal.note_entry(&Entry::Underway { step: step.step.clone(), at });
    run.notify(|| Event::started(&step.step, at));
    let mut ctx = Ctx::new(run, step.ctx.slot.clone(), path, Level::under(&*step.step.place.key));
    let called = AssertUnwindSafe(workflow.call(&mut ctx, input)).catch_unwind();
    called.await.unwrap_or_else(|panic| Err(Error::panicked(panic)))
}

impl Work for Invoke<'_, '_> {
    fn accept(&mut self, json: &str) -> Result<(), String> {
        step::read(json, &mut self.value)
    }

    fn perform<'a>(
        &'a mut self,
        step: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>> {
        Box::pin(self.invoke(step))
    }
}
