//! The life of every recorded construct, in four phases:
//!
//! 1. **Resolve:** ask [`replay`](crate::replay) what it gets, and a person if that says so.
//! 2. **Authorize:** if it is to execute, see that its approvals hold.
//! 3. **Execute:** do its [`Work`].
//! 4. **Commit:** store the outcome, and only then give it to the workflow.

use super::once::{self, OnceKey};
use super::{Performed, Spec, Work, ask::ask};
use crate::engine::fanout::Arrival;
use crate::engine::gate::{self, Approvals};
use crate::engine::run::Counted;
use crate::engine::{Ctx, Run, trace};
use crate::record::{Answer, Class, Entry, Finished, Place, Step, Withheld};
use crate::replay::{Execute, Recorded, Unusable, Verdict, Wait, Wanted, fingerprint_after};
use crate::store::Change;
use crate::types::{Error, ErrorKind, Event, Result, Spend};
use crate::types::{StepInfo, StepReport, Why, clock};
use std::{future::pending, mem, sync::Arc, time::Duration};

/// The pause before the first retry. Each doubles it, up to [`LONGEST_PAUSE`].
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// A construct that has its key and no outcome yet.
pub(crate) struct ActiveStep<'c> {
    pub ctx: &'c mut Ctx,
    pub run: Arc<Run>,
    pub step: Step,
    pub timeout: Option<Duration>,
    /// Why and how it executes, if it does.
    pub plan: Execute,
    retries: u32,
    pub approvals: Approvals,
    pub(super) once: Option<Box<OnceKey>>,
    /// Questions whose decisions are used up by the next entry.
    pub decided: Vec<u64>,
    /// What an earlier attempt owed for this call, which a worker may still have.
    pub inherited: Option<Spend>,
    /// Keeps the open fan-outs around it from ending while the step executes.
    pub executing: Vec<Counted>,
    /// A gate's [turn](Ctx::arrive) in a race.
    pub arrival: Option<Box<(Arrival, Vec<Counted>)>>,
    /// Open while it executes.
    pub span: tracing::Span,
}

/// An outcome that the workflow may see.
pub(crate) struct Concluded {
    pub recorded: Recorded,
    pub replayed: bool,
    /// Whether it is the result of another step with the same `once` key.
    is_shared: bool,
}

enum Resolved {
    Concluded(Concluded),
    /// It is to be stored as the step's outcome, with nothing executed.
    Settled(Box<Performed>),
    Execute,
}

/// Takes a construct through its phases. If this succeeds, `work` has its value.
pub(crate) async fn run(
    ctx: &mut Ctx,
    letter: char,
    spec: Spec,
    work: &mut dyn Work,
) -> Result<Concluded> {
    let key = ctx.open(letter).await?;
    let concluded = run_at(ctx, key, spec, work).await?;
    concluded.recorded.1.outcome.as_ref().map_err(Error::clone)?;
    Ok(concluded)
}

/// Like [`run`], for a construct that has its key. An error ends the run.
pub(crate) async fn run_at(
    ctx: &mut Ctx,
    key: Arc<str>,
    spec: Spec,
    work: &mut dyn Work,
) -> Result<Concluded> {
    let invalid = spec.request.as_ref().err().cloned();
    let mut step = ActiveStep::new(ctx, key, spec);
    let concluded = step.phases(invalid, work).await;
    let error = concluded.as_ref().map_or_else(Some, |it| it.recorded.1.outcome.as_ref().err());
    if error.is_some_and(|error| step.run.waits_for(error)) {
        step.executing.clear();
        let _held_up = (step.run.shortage.steps.count(), step.ctx.count_wait(Class::Gate));
        return Box::pin(step.ctx.slot.while_away(pending())).await;
    }
    step.ctx.close();
    let concluded = concluded.map_err(|error| step.run.refuse(error))?;
    step.conclude(&concluded);
    Ok(concluded)
}

impl<'c> ActiveStep<'c> {
    pub fn new(ctx: &'c mut Ctx, key: Arc<str>, spec: Spec) -> Self {
        let position = &ctx.path.position;
        let request = spec.request.unwrap_or_default();
        let step = Step {
            place: Place { key, request, fingerprint: position.fingerprint },
            class: spec.class,
            name: spec.name,
            label: spec.label,
            phase: spec.phase.or_else(|| ctx.path.phase.clone()),
            once: spec.once.as_ref().map(|once| once.key.clone()),
            no_cache: spec.no_cache,
            links: Some(position.links),
            arguments: spec.arguments.unwrap_or(request).short() ^ ctx.salt(),
            takes: Vec::new(),
            covered_by: None,
            within: ctx.path.within.clone(),
        };
        let inherited = step.within.as_ref().filter(|_| step.class.is_step());
        Self {
            timeout: spec.timeout.or(inherited.and_then(|it| it.timeout)),
            run: ctx.run.clone(),
            approvals: Approvals::take(&step, spec.approvals, &mut ctx.path.grant),
            once: spec.once.map(|options| Box::new(OnceKey::new(*options))),
            ctx,
            step,
            plan: Execute::because(Why::New),
            retries: spec.retries,
            decided: Vec::new(),
            inherited: None,
            executing: Vec::new(),
            arrival: None,
            span: tracing::Span::none(),
        }
    }

    /// An error ends the run. The step's own failure is an outcome like any other.
    async fn phases(&mut self, invalid: Option<Error>, work: &mut dyn Work) -> Result<Concluded> {
        loop {
            let performed = match (self.resolve(work).await?, &invalid) {
                (Resolved::Concluded(concluded), _) => return Ok(concluded),
                (Resolved::Settled(settled), _) => *settled,
                (Resolved::Execute, Some(error)) => self.decline(error.clone()).into(),
                (Resolved::Execute, None)
                    if self.run.dry.is_some() && self.step.class.is_step() =>
                {
                    return Ok(Box::pin(self.imagine(work)).await);
                }
                (Resolved::Execute, None) => match self.authorize_and_execute(work).await? {
                    Some(performed) => performed,
                    None => continue,
                },
            };
            if let Some(concluded) = self.commit(performed).await? {
                return Ok(concluded);
            }
        }
    }

    async fn resolve(&mut self, work: &mut dyn Work) -> Result<Resolved> {
        // Outside a fan-out there is no other branch to wait for.
        let mut waited = if self.ctx.path.depth == 0 { Wait::Settled } else { Wait::No };
        loop {
            if self.once.is_some() {
                Box::pin(once::look_up(self)).await?;
            }
            let verdict = self.verdict(work, waited);
            if !matches!(verdict, Verdict::Reuse { .. } | Verdict::Share(_)) && self.has_lost() {
                return self.ctx.slot.while_away(pending()).await;
            }
            match verdict {
                Verdict::Reuse { recorded, kept } => {
                    self.close_questions();
                    self.run.gates.reached(recorded.0);
                    return Ok(Resolved::Concluded(self.replay(recorded, kept)));
                }
                Verdict::Share(recorded) => {
                    self.close_questions();
                    let concluded = self.replay(recorded, None);
                    return Ok(Resolved::Concluded(Concluded { is_shared: true, ..concluded }));
                }
                Verdict::Adopt { outcome, source, by } => {
                    self.plan.follows_up = source.as_ref().map(|it| it.0);
                    return Ok(Resolved::Settled(self.adopt(outcome, source.as_ref(), by)));
                }
                Verdict::Execute(plan) => {
                    let Execute { tries, session, goes_on, .. } = self.plan;
                    let (session, goes_on) = (plan.session.or(session), plan.goes_on || goes_on);
                    self.plan = Execute { tries: plan.tries.max(tries), session, goes_on, ..plan };
                    return Ok(Resolved::Execute);
                }
                Verdict::Wait(wait) => {
                    Box::pin(self.ctx.let_others_go_first(wait)).await;
                    waited = wait;
                }
                Verdict::Ask { kind, about } => {
                    // After a failed write, a doubt may be only that of this process.
                    if self.run.journal.has_gap() {
                        self.run.admit()?;
                    }
                    if let Some(settled) = Box::pin(ask(self, kind, about, work)).await? {
                        self.plan.follows_up = Some(about).filter(|about| *about > 0);
                        return Ok(Resolved::Settled(settled));
                    }
                }
                Verdict::Halt(error) => return Err(error),
            }
        }
    }

    /// The outcome that the record has for it, if any. If there is none, [`store`](Self::store) one.
    pub async fn recall(&mut self, work: &mut dyn Work) -> Result<Option<Recorded>> {
        Ok(match self.resolve(work).await? {
            Resolved::Concluded(concluded) => Some(concluded.recorded),
            Resolved::Settled(settled) => self.commit(*settled).await?.map(|it| it.recorded),
            Resolved::Execute => None,
        })
    }

    fn has_lost(&self) -> bool {
        self.executing.is_empty() && self.ctx.has_lost()
    }

    fn verdict(&self, work: &mut dyn Work, waited: Wait) -> Verdict {
        let run = &self.run;
        let mut accept = |answer: &Answer| {
            work.accept(&answer.json).map_err(Unusable::Type)?;
            let Some(changes) = &answer.changes else { return Ok(()) };
            match run.runtime.require_isolation().and_then(|it| it.holds(changes)) {
                Ok(held) => held.then_some(()).ok_or(Unusable::ChangesLost),
                // That is better than to pay again for work that may well be there.
                Err(error) => Err(Unusable::Unknown(Error::new(ErrorKind::Unavailable, error))),
            }
        };
        let mut wanted = Wanted {
            step: &self.step,
            position: &self.ctx.path.position,
            waited,
            listed: run.gates.was_doubted(&self.step.place.key),
            is_asked: self.step.class == Class::Gate && gate::is_asked(self),
            has_lost: self.has_lost(),
            has_session: self.plan.session.is_some(),
            once: self.once.as_ref().map(|once| &once.facts),
            accept: &mut accept,
        };
        run.with_replay(|replay| replay.resolve(&mut wanted))
    }

    async fn authorize_and_execute(&mut self, work: &mut dyn Work) -> Result<Option<Performed>> {
        if self.goes_on() {
            self.approvals.go_on(&mut self.step);
        } else if self.approvals.are_unchecked() {
            let asked = self.decided.len();
            if let Some(rejected) = Box::pin(gate::authorize(self)).await? {
                return Ok(Some(self.decline(rejected).into()));
            }
            // That can take days, in which another run may perform the step.
            if self.once.is_some() && self.decided.len() > asked && self.plan.why != Why::Redo {
                return Ok(None);
            }
        }
        work.perform(self).await
    }

    /// Stores an outcome. It gives `None` if the workflow is not to see it: the step is to be tried
    /// again, or is in doubt.
    async fn commit(&mut self, performed: Performed) -> Result<Option<Concluded>> {
        let Performed { mut finished, transcript, then, first } = performed;
        let draft = Arc::make_mut(&mut finished);
        if let Err(error) = &mut draft.outcome {
            *error = error.clone().at(&self.step.place.key);
            // That this try had no effect says nothing of the one before it.
            let follows_doubt = self.once.as_ref().is_some_and(|once| once.doubt().is_some());
            if follows_doubt && self.plan.why == Why::Interrupted && draft.kept_by.is_none() {
                *error = error.clone().perhaps_performed();
            }
        }
        draft.withheld = self.withholds(draft);
        let withheld = draft.withheld;
        let recorded = self.store(finished, transcript, first).await?;
        if let Some(then) = then {
            then();
        }
        self.executing.clear();
        match withheld {
            None => {
                let replayed = recorded.1.kept_by.is_some();
                return Ok(Some(Concluded { recorded, replayed, is_shared: false }));
            }
            Some(Withheld::InDoubt) => self.approvals.spend(),
            Some(Withheld::Retried(tries)) => {
                let was_refused = recorded.1.outcome.as_ref().is_err_and(Error::is_not_performed);
                self.approvals.outlast_retries(!was_refused);
                Box::pin(self.back_off(tries)).await;
            }
        }
        Ok(None)
    }

    fn withholds(&self, finished: &Finished) -> Option<Withheld> {
        let error = finished.outcome.as_ref().err().filter(|_| finished.kept_by.is_none())?;
        let once = self.once.as_ref().filter(|_| finished.step.once.is_some());
        let may_have_acted = once.is_some() && !error.is_not_performed();
        let may_repeat = !may_have_acted || once.is_some_and(|once| once.facts.idempotent);
        if self.plan.tries < self.retries && error.is_transient() && may_repeat {
            return Some(Withheld::Retried(self.plan.tries + 1));
        }
        (may_have_acted && !error.kind().is_run_fatal()).then_some(Withheld::InDoubt)
    }

    /// Stores an outcome, after the entries that are to come `first`.
    pub(crate) async fn store(
        &mut self,
        mut finished: Arc<Finished>,
        transcript: Option<Vec<u8>>,
        first: Vec<Entry>,
    ) -> Result<Recorded> {
        let run = self.run.clone();
        trace::step_ended(&mem::replace(&mut self.span, tracing::Span::none()), &run, &finished);
        let ends_run = |error: &&Error| error.kind().is_run_fatal() && !run.waits_for(error);
        if let Some(fatal) = finished.outcome.as_ref().err().filter(ends_run) {
            run.refuse(fatal.clone());
        }
        let _working = run.working.count();
        let forgets = self.step.no_cache && finished.outcome.is_ok();
        let ((recorded, written), stored) = run.journal.queue(|batch| {
            batch.changes.reserve_exact(first.len() + 1 + usize::from(transcript.is_some()));
            first.iter().for_each(|entry| _ = batch.append(entry));
            let (number, before) = (batch.last + 1, finished.step.place.fingerprint);
            Arc::make_mut(&mut finished).leads_to =
                Some(fingerprint_after(before, number, &finished));
            let written = match forgets {
                true => {
                    Arc::new(Finished { outcome: Ok(Answer::default()), ..(*finished).clone() })
                }
                false => finished.clone(),
            };
            batch.append(&Entry::Finished(written.clone()));
            batch.changes.extend(mem::take(&mut self.decided).into_iter().map(Change::Close));
            let transcript = transcript.filter(|_| !forgets);
            batch.changes.extend(transcript.map(|it| Change::Put(format!("step/{number}"), it)));
            (Recorded(number, finished), written)
        });
        if let Some(once) = &self.once {
            once.publish(&run, &recorded.1);
        }
        if self.step.call().is_some() || recorded.1.session.is_some() {
            run.with_replay(|replay| replay.history.add_to_sessions(&recorded));
        }
        first.iter().for_each(|entry| run.announce(0, || entry.clone()));
        stored.await?;
        if let Some(once) = self.once.as_mut().filter(|_| recorded.1.step.once.is_some()) {
            once.settle(&recorded);
        }
        let entry = || Entry::Finished(written);
        match &recorded.1.kept_by {
            _ if self.step.call().is_some() => run.announce(recorded.0, entry),
            Some(by) => self.report_replay(&recorded, Some(by)),
            None => {
                if self.step.class.is_step() {
                    run.count_execution(&recorded);
                }
                run.announce(recorded.0, entry);
            }
        }
        Ok(recorded)
    }

    /// Pauses before the next try, holding neither a permit nor the branch's slot.
    async fn back_off(&mut self, tries: u32) {
        self.plan.tries = tries;
        let longest = FIRST_PAUSE.saturating_mul(1 << (tries - 1).min(16)).min(LONGEST_PAUSE);
        // Steps that failed together should not come back together.
        let wait = longest
            .mul_f64(0.5 + (self.run.jitter(&self.step.place.key, tries) % 512) as f64 / 1024.0);
        let (key, model) = (self.step.place.key.clone(), self.step.name.to_string());
        self.run.notify(|| Event::BackingOff { key, model, wait });
        let _backing_off = self.run.backing_off.count();
        self.ctx.sleep_until(clock::later(self.run.services.clock.now(), wait)).await;
    }

    /// Lets the path go on from the step's outcome.
    fn conclude(&mut self, Concluded { recorded, replayed, is_shared }: &Concluded) {
        let (path, finished) = (&mut self.ctx.path, &recorded.1);
        let was_recorded = *replayed && recorded.0 < self.run.began;
        match is_shared {
            true => path.position.see(recorded),
            false => path.position.advance(recorded, was_recorded),
        }
        if let Some(own) = self.plan.follows_up.filter(|_| !was_recorded) {
            path.position.last_recorded = own;
        }
        path.failure = finished.outcome.is_err().then_some(recorded.0);
        self.approvals.conclude(&self.run, recorded, &mut path.grant);
        if let Some(scope) = &path.scope {
            scope.add(finished);
        }
        self.ctx.spent = self.ctx.spent + finished.whole_spend();
        self.run.ledger.concluded(finished.spend, finished.outcome.is_err());
        if let Some(once) = &self.once {
            once.forget_if_private(&self.run, &self.step.name, recorded);
        }
    }

    fn replay(&mut self, recorded: Recorded, kept: Option<String>) -> Concluded {
        self.report_replay(&recorded, kept.as_ref().or(recorded.1.kept_by.as_ref()));
        if kept.is_some() {
            self.run.foresee(|preview| preview.would_keep.push(StepInfo::of(&self.step)));
        }
        Concluded { recorded, replayed: true, is_shared: false }
    }

    fn report_replay(&self, recorded: &Recorded, kept_by: Option<&String>) {
        if self.step.class.is_step() && self.step.call().is_none() {
            self.run.tally.lock().replayed(recorded, kept_by.is_some());
            self.run.notify(|| {
                let kept_by = kept_by.map(|by| Some(by.clone()).filter(|by| !by.is_empty()));
                let report = StepReport::of(&self.step, &recorded.1);
                Event::StepReplayed(StepReport {
                    kept: kept_by.is_some(),
                    kept_by: kept_by.flatten(),
                    ..report
                })
            });
        }
    }

    /// Whether it is an agent that was cut off and has turns to start from, so that this is no new try.
    pub fn goes_on(&self) -> bool {
        self.plan
            .session
            .filter(|_| self.plan.goes_on)
            .is_some_and(|id| self.run.with_replay(|it| !it.history.turns(id).is_empty()))
    }

    pub fn close_questions(&mut self) {
        if !self.decided.is_empty() {
            let closes = mem::take(&mut self.decided).into_iter().map(Change::Close);
            self.run.journal.note(|batch| batch.changes.extend(closes));
        }
    }

    /// In a dry run: lists the step, and goes on as if it had given an answer. With none to
    /// imagine, the branch ends here.
    async fn imagine(&mut self, work: &mut dyn Work) -> Concluded {
        if self.approvals.are_unchecked() {
            gate::foresee_approvals(self);
        }
        let Some(answer) = self.run.imagine(&self.step, self.plan.why, work) else {
            return self.ctx.slot.while_away(pending()).await;
        };
        // Its number, which a write that nothing stores still counts, shows a redo to what follows.
        let finished = self.outcome(Ok(answer));
        let number = self.run.journal.write(|batch| batch.last += 1).await.unwrap_or_default();
        let recorded = Recorded(number, Arc::new(finished));
        if let Some(once) = &mut self.once {
            once.settle(&recorded);
        }
        Concluded { recorded, replayed: false, is_shared: false }
    }
}
