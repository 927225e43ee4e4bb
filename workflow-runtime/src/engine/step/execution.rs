//! A step while it executes: its reservation, its stored intent and its bill.

use super::context::{Identity, Shared};
use super::window::Place;
use super::{ActiveStep, Limits, Meter, StepCtx, Stopwatch};
use crate::engine::agent::Session;
use crate::engine::fanout::Scope;
use crate::engine::run::Counted;
use crate::engine::{Run, ledger::Full, trace};
use crate::record::{Answer, Class, Entry, Finished, Step};
use crate::replay::Once;
use crate::store::Change;
use crate::types::{Error, ErrorKind, Event, Hash, Quote, Result, Spend};
use parking_lot::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{future::poll_fn, mem, pin::pin, sync::Arc, time::Duration};
use tracing::{Instrument, Span};

/// A step that takes longer than this is stored as under way, for those who watch.
const NOTICEABLE: Duration = Duration::from_millis(250);

/// What a step may cost.
#[derive(Clone, Copy)]
pub(crate) enum Cost<'a> {
    /// An agent call, with its quote and its model.
    Call(Quote, Option<&'a str>),
    /// A `#[step]`, with whether its body may charge anything.
    Step(bool),
}

pub(crate) struct Execution {
    pub ctx: StepCtx,
    shared: Arc<Shared<Meter>>,
    started: u64,
    timeout: Option<Duration>,
    scope: Option<Arc<Scope>>,
    has_effects: bool,
    has_intent: bool,
    has_started: bool,
    /// The name of a `#[step]` whose cost the ledger is to learn, and whether it goes alone for that.
    sampled: Option<(Arc<str>, bool)>,
    starting: Mutex<Option<Place>>,
    /// Whether the body has begun and not come to its own end, so that its bill is not complete.
    cut_off: AtomicBool,
    span: Span,
    working: Option<Counted>,
}

impl Execution {
    /// Checks that the step may start, and stores its intent. It gives `None` if the step must be
    /// resolved again: its approval has expired meanwhile, or another run has taken its `once` key.
    pub async fn begin(step: &mut ActiveStep<'_>, cost: Cost<'_>) -> Result<Option<Self>> {
        let run = step.run.clone();
        if let Some(hold) = &run.services.under_test {
            hold().await;
        }
        let is_guarded = step.once.is_some() || step.approvals.cover_an_effect();
        let scope = step.ctx.path.scope.as_ref().map(|branch| branch.scope.clone());
        if let Some(scope) = scope.as_ref().filter(|_| step.executing.is_empty()) {
            if !step.step.class.writes() {
                Box::pin(step.ctx.let_race_replay()).await;
            }
            step.executing = scope.enter().await;
        }
        run.admit()?;
        let key = step.step.place.key.clone();
        let shared = Shared::new(key.clone(), identity(step), Meter::new(run.clone(), key));
        let mut execution = Self {
            ctx: StepCtx(shared.clone()),
            shared,
            started: 0,
            timeout: step.timeout,
            scope,
            has_effects: step.step.class.writes(),
            has_intent: false,
            has_started: false,
            sampled: None,
            starting: Mutex::new(None),
            cut_off: AtomicBool::new(false),
            span: Span::none(),
            working: Some(run.working.count()),
        };
        execution.reserve(step, cost).await?;
        if execution.has_effects && !is_guarded {
            run.journal.store_choices().await?;
        }
        if is_guarded {
            *execution.starting.get_mut() = Box::pin(run.windows.enter(&step.step.name)).await;
        }
        run.admit()?;
        run.journal.confirm_ownership().await?;
        if step.approvals.expire(|| run.services.clock.now()) {
            step.executing.clear();
            return Ok(None);
        }

        if let Some(owed) = step.inherited {
            execution.meter().inherit(owed);
        }
        execution.started = run.services.clock.now();
        let (at, owed) = (execution.started, execution.meter().owed());
        run.notify(|| Event::started(&step.step, at));
        // A crash must find what was reserved, or charged by the step that goes first.
        let is_billed = matches!(cost, Cost::Call(..))
            || owed != Spend::default()
            || execution.sampled.as_ref().is_some_and(|it| it.1);
        // If it is cut off it may have acted on that failure, which must then not be retried.
        let is_fallback = execution.has_effects && step.ctx.path.position.has_open_failure;
        execution.has_intent = is_guarded || is_billed || is_fallback;
        if is_guarded || is_fallback || (owed != Spend::default() && run.ledger.is_strict) {
            if !Box::pin(store_intent(step, at, owed)).await? {
                return Ok(None);
            }
        } else {
            if is_billed {
                run.journal.note_entry(&Entry::Started { step: step.step.clone(), at, owed });
            }
            step.close_questions();
        }
        let model = match cost {
            Cost::Call(_, model) => Some(model),
            Cost::Step(_) => None,
        };
        // A tool call's span is its executor's to make.
        if step.step.call().is_none() {
            step.span = trace::step(&run, &step.step, step.plan.why, model);
        }
        execution.span = step.span.clone();
        execution.meter().count_agent();
        (execution.has_started, *execution.cut_off.get_mut()) = (true, true);
        Ok(Some(execution))
    }

    pub fn meter(&self) -> &Meter {
        &self.shared.host
    }

    /// Makes it an agent's execution. From here on the session says whether the step is working.
    pub fn attach(&mut self, session: Session) -> &Session {
        self.working = None;
        self.meter().session.get_or_init(|| Box::new(session))
    }

    /// Runs the body within the step's limits.
    pub async fn run<T>(&self, step: &Step, body: impl Future<Output = Result<T>>) -> Result<T> {
        let run = &self.meter().run;
        let (mut body, mut timer) = (pin!(body.instrument(self.span.clone())), None);
        let mut is_stored = self.has_intent;
        let body = poll_fn(|cx| {
            let starting = self.starting.lock().take();
            let polled = match starting {
                Some(place) => place.begin(|| body.as_mut().poll(cx)),
                None => body.as_mut().poll(cx),
            };
            if polled.is_pending() && !is_stored {
                let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(NOTICEABLE)));
                is_stored = timer.as_mut().poll(cx).is_ready();
                if is_stored {
                    run.journal
                        .note_entry(&Entry::Underway { step: step.clone(), at: self.started });
                }
            }
            polled
        });
        let unwanted = self.scope.as_ref().map(|scope| &scope.unwanted);
        let (session, own) = (self.meter().session.get(), Stopwatch::new(self.timeout));
        let limits = Limits {
            control: &run.control,
            stopwatch: session.map_or(&own, |session| &session.stopwatch),
            unwanted,
            has_effects: self.has_effects,
        };
        let (outcome, cut_off) = limits.run(&self.ctx, body).await;
        self.cut_off.store(cut_off, Relaxed);
        outcome
    }

    /// The entry for this outcome, with what it has cost.
    pub fn end(self, step: &ActiveStep<'_>, outcome: Result<Answer>) -> Finished {
        let (shared, started) = (self.shared.clone(), self.started);
        drop(self);
        let ((spend, usage, cost), now) = (shared.host.total(), step.outcome(outcome));
        Finished { micros: now.started.saturating_sub(started), started, spend, usage, cost, ..now }
    }

    async fn reserve(&mut self, step: &ActiveStep<'_>, cost: Cost<'_>) -> Result<()> {
        let (ledger, name) = (&step.run.ledger, &step.step.name);
        let reserved = match cost {
            Cost::Call(..) if step.inherited.is_some() => return Ok(()),
            Cost::Call(..) if let Some(used_up) = step.run.lacks_quota() => return Err(used_up),
            Cost::Call(quote, model) => {
                Box::pin(ledger.reserve(
                    &step.run,
                    u64::from(!step.goes_on()),
                    quote,
                    model,
                    Full::Wait,
                ))
                .await?
            }
            Cost::Step(may_charge) if may_charge && ledger.caps_cost() => {
                let most = Box::pin(ledger.most_charged(name)).await;
                self.sampled = Some((name.clone(), most.is_none()));
                Box::pin(ledger.reserve_step(&step.run, name, most)).await?
            }
            Cost::Step(_) => return Ok(()),
        };
        self.meter().hold(reserved);
        Ok(())
    }
}

fn identity(active: &ActiveStep<'_>) -> Identity {
    let (run, Step { place, name, class, .. }) = (&active.run, &active.step);
    if let Some((once, key)) = active.once.as_ref().zip(active.step.once.clone()) {
        let runtime =
            once.is_across_runs().then(|| Hash::of_bytes(run.runtime_id.as_str().as_bytes()));
        return Identity::Once(name.clone(), key, runtime);
    }
    // Two lines of work in an open fan-out can have equal branch names at the same time.
    match *class == Class::Writing && run.details.format > 1 && active.ctx.path.scope.is_none() {
        true => Identity::AfterWrite(place.request, active.ctx.path.position.last_write),
        false => Identity::AtKey(place.request),
    }
}

/// Gives false if another run has taken the step's `once` key since it was resolved.
async fn store_intent(step: &mut ActiveStep<'_>, at: u64, owed: Spend) -> Result<bool> {
    let run: Arc<Run> = step.run.clone();
    if let Some(once) = &mut step.once {
        once.prepare(&run, &step.step.name).await?;
    }
    let (claimed, stored) = run.journal.queue(|batch| {
        batch.changes.extend(mem::take(&mut step.decided).into_iter().map(Change::Close));
        let number = batch.append(&Entry::Started { step: step.step.clone(), at, owed });
        step.once.as_mut().map(|once| once.begin(&run, Once::begun(number, &step.step)))
    });
    stored.await?;
    let Some((claimed, once)) = claimed.zip(step.once.as_mut()) else { return Ok(true) };
    if once.has_begun(claimed.await?) {
        return Ok(true);
    }
    let error = Error::new(ErrorKind::Skipped, "another run began it first").not_performed();
    step.store(step.outcome(Err(error)).into(), None, Vec::new()).await?;
    step.executing.clear();
    Ok(false)
}

impl Drop for Execution {
    fn drop(&mut self) {
        let (meter, cut_off) = (self.meter(), self.cut_off.load(Relaxed));
        if cut_off {
            self.ctx.cancel();
        }
        if let Some((name, _)) = &self.sampled {
            meter.run.ledger.learn(name, self.has_started.then(|| meter.total().0));
        }
        meter.release(cut_off);
        meter.session.get().map(|session| session.release());
    }
}
