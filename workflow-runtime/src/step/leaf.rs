//! What every recorded construct has in common: a key and a request, then a replay or an
//! execution, then a link in the path's fingerprint.

use super::once::OnceGuard;
use crate::limiter::{Limiter, Permit};
use crate::record::{Answer, Class, Entry, Finished, Hash, Place, Recorded, Step};
use crate::run::{Counted, Run};
use crate::store::Change;
use crate::{Ctx, Error, ErrorKind, Event, Result, StepReport, Why};
use serde::{Serialize, de::DeserializeOwned};
use std::{mem, sync::Arc, time::Duration};

/// A construct before it has a key.
pub(crate) struct Spec {
    pub class: Class,
    pub name: Arc<str>,
    /// An error here fails the step in its place, as if it had executed.
    pub request: Result<Hash>,
    pub label: Option<Arc<str>>,
    pub phase: Option<Arc<str>>,
    pub once: Option<Arc<str>>,
    pub no_cache: bool,
    pub keep_failure: bool,
    pub timeout: Option<Duration>,
}

impl Spec {
    pub fn new(class: Class, name: &str, request: Result<Hash>) -> Self {
        let (label, phase, once, no_cache, keep_failure, timeout) = Default::default();
        Self {
            class,
            name: name.into(),
            request,
            label,
            phase,
            once,
            no_cache,
            keep_failure,
            timeout,
        }
    }
}

/// An open construct. Each way out but being dropped closes it on its context.
pub(crate) struct Leaf<'c> {
    pub ctx: &'c mut Ctx,
    pub run: Arc<Run>,
    pub step: Step,
    pub timeout: Option<Duration>,
    pub keep_failure: bool,
    pub why: Why,
    /// What an earlier attempt owed for this call, which a worker may still have.
    pub inherited: Option<crate::Spend>,
    /// The approval that an execution uses up.
    pub approval: Option<u64>,
    pub approval_expiry: Option<u64>,
    /// Questions whose decisions are used up by the next entry.
    pub decided: Vec<u64>,
    pub(super) once: Option<OnceGuard>,
    /// Keeps an open fan-out from ending while the step executes.
    pub(super) executing: Option<Counted>,
    /// The outcome, once there is one.
    pub finished: Option<Arc<Finished>>,
    /// Open while it executes.
    pub span: tracing::Span,
    /// Set in an estimate.
    pub stand_in: Option<Box<crate::estimate::StandIn>>,
}

/// A result as it is stored, and as a replay would read it back.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: T) -> Result<(Answer, T)> {
    let unstorable = |cause: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Store, format_args!("the step's result cannot be stored: {cause}"))
    };
    let json = crate::json::write(&value).map_err(|error| unstorable(&error))?;
    drop(value);
    let value = serde_json::from_str(&json)
        .map_err(|error| unstorable(&format_args!("its JSON does not read back: {error}")))?;
    Ok((Answer::new(json), value))
}

impl<'c> Leaf<'c> {
    pub async fn open(ctx: &'c mut Ctx, letter: char, spec: Spec) -> Result<Self> {
        let key = ctx.open(letter).await?;
        let request = match spec.request {
            Ok(_) if spec.no_cache && spec.once.is_some() => {
                Err(Error::invalid("a `once` step cannot be `no_cache`: its result is its proof"))
            }
            request => request,
        };
        let place =
            Place { key, request: request.clone().unwrap_or_default(), after: ctx.path.after };
        let step = Step {
            place,
            class: spec.class,
            name: spec.name,
            label: spec.label,
            phase: spec.phase.or_else(|| ctx.path.phase.clone()),
            once: spec.once.filter(|_| request.is_ok()),
            no_cache: spec.no_cache,
        };
        let (run, timeout, why) = (ctx.run.clone(), spec.timeout, Why::New);
        let (approval, decided, once, finished, stand_in) = Default::default();
        let span = tracing::Span::none();
        let mut leaf = Self {
            approval_expiry: None,
            executing: None,
            inherited: None,
            keep_failure: spec.keep_failure,
            ctx,
            run,
            step,
            timeout,
            why,
            approval,
            decided,
            once,
            finished,
            span,
            stand_in,
        };
        match request {
            Ok(_) => Ok(leaf),
            Err(error) => Box::pin(leaf.finish(Err(error))).await,
        }
    }

    pub fn permit<'a>(&self, limiter: &'a Arc<Limiter>) -> impl Future<Output = Permit> + use<'a> {
        limiter.acquire(self.run.number, self.ctx.path.rank)
    }

    /// Ends the construct with nothing stored, because the run is ending.
    pub fn refuse(&mut self, error: Error) -> Error {
        self.ctx.close();
        self.run.refuse(error)
    }

    /// An outcome that took no time and cost nothing.
    pub fn blank(&self) -> Finished {
        let (micros, spend, usage, cost, attempts, model) = Default::default();
        Finished {
            step: self.step.clone(),
            why: self.why,
            started: self.run.shared.clock.now(),
            approval: self.approval,
            leads_to: None,
            outcome: Ok(Answer::default()),
            micros,
            spend,
            usage,
            cost,
            attempts,
            model,
        }
    }

    pub async fn finish<T>(&mut self, outcome: Result<(Answer, T)>) -> Result<T> {
        self.store(self.blank(), outcome, None).await.map(|(_, value)| value)
    }

    /// Stores the outcome, and only then gives it out, with the number of its entry.
    pub async fn store<T>(
        &mut self,
        mut finished: Finished,
        outcome: Result<(Answer, T)>,
        transcript: Option<Vec<u8>>,
    ) -> Result<(u64, T)> {
        let value = outcome.map(|(answer, value)| {
            finished.outcome = Ok(answer);
            value
        });
        let value = value.map_err(|error| error.at(&self.step.place.key));
        if let Err(error) = &value {
            finished.outcome = Err(error.clone());
        }
        Ok((self.commit(finished, transcript).await?, value?))
    }

    async fn commit(&mut self, mut finished: Finished, transcript: Option<Vec<u8>>) -> Result<u64> {
        crate::trace::step_ended(&self.span, &self.run, &finished);
        let by_number = matches!(self.step.class, Class::Writing | Class::Once);
        finished.leads_to = (!by_number).then(|| self.link(0, &finished));
        let finished = Arc::new(finished);
        if let Some(fatal) = finished.outcome.as_ref().err().filter(|it| it.kind().is_run_fatal()) {
            self.run.refuse(fatal.clone());
        }
        let forget = self.step.no_cache && finished.outcome.is_ok();
        let entry = Entry::Finished(match forget {
            true => Arc::new(Finished { outcome: Ok(Answer::default()), ..(*finished).clone() }),
            false => finished.clone(),
        });
        let _working = self.run.working.count();
        let stored = self.run.journal.write(|batch| {
            let number = batch.append(&entry);
            batch.changes.extend(mem::take(&mut self.decided).into_iter().map(Change::Close));
            let transcript = transcript.filter(|_| !forget);
            batch.changes.extend(transcript.map(|it| Change::Put(format!("step/{number}"), it)));
        });
        let number = stored.await.map_err(|error| self.refuse(error))?;

        if let Some(once) = &mut self.once {
            once.settle(number, &finished);
        }
        if self.step.class.is_step() {
            self.run.count_execution(&finished);
        }
        self.run.announce(number, || entry);
        self.conclude(Recorded(number, finished));
        Ok(number)
    }

    /// Gives the step a recorded outcome.
    pub fn replay(&mut self, recorded: Recorded) {
        if self.step.class.is_step() {
            self.run.count_replay(&recorded.1);
            self.run.notify(|| Event::StepReplayed(StepReport::of(&self.step, &recorded.1)));
        }
        self.conclude(recorded);
    }

    /// Links the outcome into the path's fingerprint.
    pub(super) fn conclude(&mut self, Recorded(number, finished): Recorded) {
        let (was, is) = (&finished.step, &self.step);
        let in_place = (was.class, was.place.after, was.place.request)
            == (is.class, is.place.after, is.place.request);
        let known = finished.leads_to.filter(|_| in_place);
        self.ctx.path.after = known.unwrap_or_else(|| self.link(number, &finished));
        self.ctx.path.leash.iter().for_each(|leash| leash.count(finished.usage));
        self.ctx.spent = self.ctx.spent + finished.spend;
        self.ctx.close();
        self.once = None;
        self.finished = Some(finished);
    }

    fn link(&self, number: u64, finished: &Finished) -> Hash {
        // A message often holds a time or a request id, which should not count as a change.
        let outcome: [&[u8]; 2] = match &finished.outcome {
            Ok(answer) => [&[], answer.json.as_bytes()],
            Err(error) => [&[error.kind() as u8], &[]],
        };
        let (request, execution) = match self.step.class {
            // Doing it again changes the world even if it says the same.
            Class::Writing => (self.step.place.request, number),
            // It happened as it happened, whatever is asked now.
            Class::Once => (Hash::default(), number),
            _ => (self.step.place.request, 0),
        };
        let parts = [&request.0[..], &execution.to_le_bytes(), outcome[0], outcome[1]];
        let mut after = self.step.place.after.then(&parts);
        if let Ok(Answer { changes, conversation, .. }) = &finished.outcome
            && (changes.is_some() || conversation.is_some())
        {
            let ids = [changes.as_ref().map(|it| &it.commit), conversation.as_ref()];
            let ids = ids.map(|id| id.map_or(&[][..], String::as_bytes));
            after = after.then(&ids);
        }
        after
    }
}
