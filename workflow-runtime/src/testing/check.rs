//! Runs a workflow under many timings and crashes, and holds each run against its own recovery.

use super::audit::{Audit, check_same_result};
use super::crashes::Crashes;
use super::{Attempt, Kit, Trial};
use crate::engine::{Invocation, Workflow};
use crate::store::Memory;
use crate::types::{Budget, Decision, Error, ErrorKind, Question, QuestionKind, RunState};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::Value;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::Arc;

const SCHEDULES: u64 = 20;
/// Each crash costs a whole run, so the time for all points grows with the square of a run's length.
const CRASHES: usize = 500;
/// Resumes of one run, past which it is taken never to end.
const MAX_RESUMES: usize = 1000;

const ADVICE: &str = "A workflow must take the same path from the same results. Look for state \
                      that branches share, the order of a `HashMap`, `ctx.budget()`, or a clock, \
                      file or random number read outside a step.";

const LEDGER_ADVICE: &str = "Code outside a step runs again at each resume, and a step that a \
                             crash cuts off executes again unless it is `once`. Mark it so, or give \
                             its service `ctx.idempotency_key()`.";

type Decide = Box<dyn Fn(&Question) -> Decision + Send + Sync>;
type Assert<T> = Box<dyn FnOnce(&Attempt<T>) + Send>;
/// Gives a kit a new ledger, along with the assertion on it.
type Ledger<T> = Box<dyn Fn(Kit) -> (Kit, Assert<T>) + Send + Sync>;

/// Made by [`Kit::check_replay`]. Awaiting it panics unless the workflow recovers from any crash as
/// if there had been none.
///
/// It takes a new run to its end for each [shuffled](Trial::shuffle) timing, and one more for each
/// point at which a process could die, inside agents and their tools too. Every run is also crashed as its workflow returns, and so
/// replayed in full. No resume may execute a step or a tool call that has an outcome, leave one out, ask or emit
/// something else, or end with another output or error.
///
/// Each run has its own store and an unused copy of the script. `#[step]`s really execute.
#[must_use = "nothing is checked until this is awaited"]
pub struct ReplayCheck<T = Value> {
    kit: Kit,
    invocation: Invocation<T>,
    schedules: u64,
    crashes: usize,
    budget: Budget,
    decide: Option<Decide>,
    ledgers: Vec<Ledger<T>>,
    caller: &'static Location<'static>,
}

impl<T: 'static> ReplayCheck<T> {
    #[track_caller]
    pub(super) fn new(kit: &Kit, invocation: Invocation<T>) -> Self {
        Self {
            kit: kit.clone(),
            invocation,
            schedules: SCHEDULES,
            crashes: CRASHES,
            budget: Budget::new(),
            decide: None,
            ledgers: Vec::new(),
            caller: Location::caller(),
        }
    }

    /// Tries this many timings, in place of 20.
    #[track_caller]
    pub fn schedules(self, schedules: u64) -> Self {
        assert!(schedules > 0, "a check of no schedules would check nothing");
        Self { schedules, ..self }
    }

    /// Crashes at no more than this many points, in place of 500. If the run has more, they are
    /// spread over it.
    pub fn crashes(self, crashes: usize) -> Self {
        Self { crashes, ..self }
    }

    /// Gives each run this budget.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget, ..self }
    }

    /// Decides every question. Without this, each action is approved and `ctx.ask` fails the check.
    /// A doubt that one of its own crashes has caused, the check settles itself, with the truth.
    pub fn decide(self, decide: impl Fn(&Question) -> Decision + Send + Sync + 'static) -> Self {
        Self { decide: Some(Box::new(decide)), ..self }
    }

    /// [Provides](Kit::provide) each run with a new fake of the world outside, and calls `assert`
    /// on it when the run has ended. This sees what the record cannot: an effect outside a step,
    /// or one that is repeated because a crash cut its step off.
    ///
    /// ```
    /// use std::sync::{Arc, Mutex};
    /// use workflow_runtime::{prelude::*, testing::Kit};
    ///
    /// type Bank = Arc<Mutex<Vec<u64>>>;
    ///
    /// #[step(once = order)]
    /// async fn charge(ctx: &StepCtx, order: u64) -> Result<()> {
    ///     ctx.get::<Bank>()?.lock().unwrap().push(order);
    ///     Ok(())
    /// }
    ///
    /// #[workflow]
    /// async fn pay(ctx: &mut Ctx, order: u64) -> Result<()> {
    ///     charge(ctx, order).await
    /// }
    ///
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// let check = Kit::new().check_replay(pay::with(7));
    /// check.ledger(Bank::default, |bank, _| assert_eq!(*bank.lock().unwrap(), [7])).await;
    /// # }
    /// ```
    pub fn ledger<L: Clone + Send + Sync + 'static>(
        mut self,
        new: impl Fn() -> L + Send + Sync + 'static,
        assert: impl Fn(&L, &Attempt<T>) + Send + Sync + 'static,
    ) -> Self {
        let assert = Arc::new(assert);
        self.ledgers.push(Box::new(move |kit| {
            let (ledger, assert) = (new(), assert.clone());
            (kit.provide(ledger.clone()), Box::new(move |run| assert(&ledger, run)))
        }));
        self
    }

    /// Checks one run, and gives the number of points that it had.
    async fn check(&self, seed: u64, point: Option<usize>) -> usize {
        let crashes = Arc::new(Mutex::new(Crashes::at(point)));
        let checked = self.run(seed, &crashes).await;
        let Crashes { place, points, .. } = &*crashes.lock();
        if let Err(problem) = checked {
            let (caller, name) = (self.caller, self.invocation.workflow.name());
            let crash = place.as_ref().map(|it| format!(", with a crash {it}")).unwrap_or_default();
            panic!(
                "{caller}: the replay check of `{name}` failed under `.shuffle({seed})`{crash}: \
                 {problem}"
            );
        }
        *points
    }

    async fn run(&self, seed: u64, crashes: &Arc<Mutex<Crashes>>) -> Result<(), String> {
        let mut kit = Kit { script: self.kit.afresh(), store: Memory::new(), ..self.kit.clone() };
        let mut asserts = Vec::new();
        for ledger in &self.ledgers {
            let (provided, assert) = ledger(kit);
            kit = provided;
            asserts.push(assert);
        }
        let last = self.take_to_end(&kit, seed, crashes).await?;

        let (returned, was_crashed) = {
            let crashes = crashes.lock();
            (crashes.returned.clone(), crashes.place.is_some())
        };
        let kind = last.result.as_ref().err().map(Error::kind);
        // A call that a crash cuts off is paid for twice, which a tight cap may not allow.
        if was_crashed && kind == Some(ErrorKind::Budget) {
            return Ok(());
        }
        let is_cut_short = kind.is_some_and(|it| it.is_run_fatal() || it == ErrorKind::Panicked);
        let Some(returned) = returned.filter(|_| !is_cut_short) else {
            return Err(format!("the workflow must return, but {}", last.ending()));
        };
        check_same_result(&returned, &last).map_err(|it| format!("{it}\n{ADVICE}"))?;
        asserts.into_iter().try_for_each(|assert| {
            catch_unwind(AssertUnwindSafe(|| assert(&last))).map_err(|panic| {
                format!("the assertion on its ledger {}\n{LEDGER_ADVICE}", Error::panicked(panic))
            })
        })
    }

    /// Resumes a new run after each crash and wait, and gives its last attempt.
    async fn take_to_end(
        &self,
        kit: &Kit,
        seed: u64,
        crashes: &Arc<Mutex<Crashes>>,
    ) -> Result<Attempt<T>, String> {
        let (mut audit, mut random) = (Audit::default(), fastrand::Rng::with_seed(seed));
        let mut trial = kit.run(self.watched(crashes)).budget(self.budget).shuffle(seed);
        for _ in 0..MAX_RESUMES {
            let returned = crashes.lock().returned.is_some();
            let attempt = trial.crash_as(crashes.clone()).make().await?;
            let crashed = std::mem::take(&mut crashes.lock().has_struck);
            let is_ending = attempt.result.as_ref().is_err_and(|it| it.kind().is_run_fatal());
            let mut audited = audit.add(&attempt, returned, &crashes.lock().tried);
            if !is_ending {
                audited = audited.and_then(|()| audit.check_nothing_is_lost(&attempt));
            }
            audited.map_err(|it| format!("{it}\n{ADVICE}"))?;

            kit.settle_calls(crashed.then(|| attempt.executed()));
            if crashed {
                trial = attempt.resume();
            } else if attempt.state() == RunState::Waiting && !returned {
                trial = self.wake(&attempt, crashes, &mut random)?;
            } else {
                return Ok(attempt);
            }
            trial = trial.shuffle(random.u64(..));
        }
        Err(format!("the run has not ended after {MAX_RESUMES} resumes"))
    }

    /// The invocation, with a workflow that tells `crashes` when it returns.
    fn watched(&self, crashes: &Arc<Mutex<Crashes>>) -> Invocation<T> {
        let Invocation { workflow, input } = self.invocation.clone();
        let (inner, crashes) = (workflow.clone(), crashes.clone());
        let watched =
            Workflow::new(workflow.name(), workflow.package, workflow.plan(), move |input| {
                let (main, crashes) = (inner.bind(input)?, crashes.clone());
                Ok(Box::new(move |ctx| {
                    Box::pin(async move {
                        let result = main(ctx).await;
                        crashes.lock().note_return(&result);
                        result
                    })
                }))
            });
        Invocation {
            workflow: workflow.source().into_iter().fold(watched, Workflow::with_source),
            input,
        }
    }

    /// Decides half of the open questions, so that branches also pass their gates out of order.
    fn wake(
        &self,
        run: &Attempt<T>,
        crashes: &Mutex<Crashes>,
        random: &mut fastrand::Rng,
    ) -> Result<Trial<T>, String> {
        let (mut trial, mut questions) = (run.resume(), run.questions().to_vec());
        random.shuffle(&mut questions);
        questions.truncate(questions.len().div_ceil(2));
        for question in questions {
            let Question { key, kind, .. } = &question;
            let is_doubt = matches!(kind, QuestionKind::InDoubt { .. });
            let truth = is_doubt.then(|| crashes.lock().take_truth(key)).flatten();
            let decision = match (truth, kind, &self.decide) {
                (Some(truth), ..) => truth,
                (_, _, Some(decide)) => decide(&question),
                (_, QuestionKind::Approval { .. }, None) => Decision::Approve,
                _ => return Err(format!("give the check a `.decide(..)` for {key}: {kind}")),
            };
            match (kind, decision) {
                (QuestionKind::Message { name }, Decision::Answer(it)) => {
                    trial = trial.send(name, it)
                }
                (_, decision) => trial.decisions.push((question, decision)),
            }
        }
        Ok(trial)
    }
}

impl<T: 'static> IntoFuture for ReplayCheck<T> {
    type Output = ();
    type IntoFuture = BoxFuture<'static, ()>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let points = self.check(0, None).await;
            for seed in 1..self.schedules {
                self.check(seed, None).await;
            }
            let crashes = self.crashes.min(points);
            for number in 0..crashes {
                self.check(0, Some(number * points / crashes)).await;
            }
        })
    }
}
