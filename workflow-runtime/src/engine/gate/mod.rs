//! Gates: steps whose result comes from a person, or in a message.

mod approval;
mod board;
mod consult;
mod grant;
mod inbox;
mod receive;

pub(crate) use approval::{
    Approval, Approvals, approve_call, authorize, collect_approvals, foresee_approvals,
};
pub(crate) use board::Board;
pub(crate) use consult::{consult, is_asked, is_decided, listen};
pub(crate) use grant::Grant;
pub use receive::Receive;
pub(crate) use receive::check_name;

use super::Ctx;
use super::step::{self, ActiveStep, Performed, Spec, Work};
use crate::record::{Answer, Class, Decided};
use crate::replay::Recorded;
use crate::types::{
    Decision, Error, ErrorKind, Hash, QuestionKind, Result, Risk, Schema, clock, json,
};
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::{Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;
use std::time::{Duration, SystemTime};
use std::{fmt, marker::PhantomData, sync::Arc};

impl Ctx {
    /// Asks for leave to take `action`, which is shown as JSON. Awaiting it gives [`Approved`], or an
    /// error of the kind [`Rejected`](ErrorKind::Rejected).
    ///
    /// A writing step that takes the [`Approved`] value uses the approval up, even if it then fails,
    /// unless its error is [`not_performed`](Error::not_performed). Until one has, the approval also
    /// covers the next writing step on this path that takes none. If such a step is ever to execute
    /// again, the person is asked again.
    ///
    /// ```
    /// use workflow_runtime::prelude::*;
    ///
    /// #[step(once = order.as_str())]
    /// async fn refund(ctx: &StepCtx, order: &Approved<String>) -> Result<()> {
    ///     ctx.log(format_args!("refunding {}, as {} allowed", order.as_str(), order.by()));
    ///     Ok(())
    /// }
    ///
    /// #[workflow]
    /// async fn complaint(ctx: &mut Ctx, order: String) -> Result<()> {
    ///     let order = ctx.approve(Risk::G3, order).await?;
    ///     refund(ctx, &order).await
    /// }
    /// ```
    pub fn approve<A: Serialize>(&mut self, risk: Risk, action: A) -> Approve<'_, A> {
        Approve { ctx: self, risk, action, timeout: None, valid_for: None }
    }

    /// Asks a person for a value. Their answer is checked against `T`'s schema when they give it.
    pub fn ask<T: JsonSchema + DeserializeOwned + 'static>(
        &mut self,
        question: impl fmt::Display,
    ) -> Ask<'_, T> {
        let (question, schema) = (question.to_string(), Schema::of::<T>());
        Ask { ctx: self, question, schema, timeout: None, output: PhantomData }
    }
}

/// A gate made by [`Ctx::approve`].
#[must_use = "a gate asks nobody until it is awaited"]
pub struct Approve<'c, A> {
    ctx: &'c mut Ctx,
    risk: Risk,
    action: A,
    timeout: Option<Duration>,
    valid_for: Option<Duration>,
}

/// An action that has been approved. Only a gate makes one, so a step that takes it as an argument
/// cannot be called without. It dereferences and serializes as the action.
pub struct Approved<A> {
    action: A,
    by: String,
    at: u64,
    /// `None` for what policy allows, which needs no asking again.
    approval: Option<Arc<Approval>>,
}

impl<A: Serialize> Serialize for Approved<A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if let Some(approval) = &self.approval {
            approval::offer(approval);
        }
        self.action.serialize(serializer)
    }
}

impl<A: fmt::Debug> fmt::Debug for Approved<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { action, by, at, .. } = self;
        f.debug_struct("Approved").field("action", action).field("by", by).field("at", at).finish()
    }
}

impl<A> Approved<A> {
    /// Who decided: a person's name, `policy`, or `delegation by NAME`.
    pub fn by(&self) -> &str {
        &self.by
    }

    /// When they decided.
    pub fn at(&self) -> SystemTime {
        clock::time(self.at)
    }

    /// The action.
    pub fn into_inner(self) -> A {
        self.action
    }
}

impl<A> std::ops::Deref for Approved<A> {
    type Target = A;

    fn deref(&self) -> &A {
        &self.action
    }
}

impl<A> Approve<'_, A> {
    /// Fails the gate if nobody has decided this long after it was first asked.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Asks again if the approval is older than this when its step is to execute.
    pub fn expires_in(self, age: Duration) -> Self {
        Self { valid_for: Some(age), ..self }
    }
}

impl<'c, A: Serialize + Send + 'c> IntoFuture for Approve<'c, A> {
    type Output = Result<Approved<A>>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { ctx, risk, action, timeout, valid_for } = self;
        let shown = json::value(&action).map_err(|it| it.context("the action cannot be shown"));
        let request = shown.clone().and_then(|_| Hash::of(&("approve", risk, &action)));
        let spec = Spec { timeout, ..Spec::new(Class::Gate, "approve", request) };
        let shown = shown.unwrap_or_default();
        let approval = Approval {
            entry: 0,
            risk,
            action: shown,
            valid_for,
            at: 0,
            void: false,
            taken: false.into(),
        };
        Box::pin(async move {
            let (Decided { by, at, .. }, approval) = approve(ctx, spec, approval).await?;
            Ok(Approved { action, by, at, approval })
        })
    }
}

async fn approve(
    ctx: &mut Ctx,
    spec: Spec,
    approval: Approval,
) -> Result<(Decided, Option<Arc<Approval>>)> {
    let mut gate = Gate { asks: Asks::Approval(&approval), decided: None };
    let (Recorded(entry, finished), decided) = gate.pass(ctx, spec).await?;
    // It was kept from another question.
    let void = finished.kept_by.is_some();
    let approval = (approval.risk >= Risk::G2)
        .then(|| Arc::new(Approval { entry, at: decided.at, void, ..approval }));
    if let Some(approval) = &approval {
        Grant::add(&mut ctx.path.grant, approval.clone());
    }
    Ok((decided, approval))
}

/// A gate as the work of a step.
struct Gate<'a> {
    asks: Asks<'a>,
    decided: Option<Decided>,
}

enum Asks<'a> {
    Approval(&'a Approval),
    /// With what keeps an answer that fits its type.
    Answer(QuestionKind, &'a mut (dyn FnMut(&Value) -> Result<(), String> + Send)),
    /// With its name, and what tries a value against its type.
    Message(&'a str, &'a mut (dyn FnMut(&Value) -> Result<(), String> + Send)),
}

impl Asks<'_> {
    fn check(&mut self, decided: &Decided) -> Result<(), String> {
        match (self, &decided.decision) {
            (Self::Message(..), _) if decided.by == receive::A_MISFIT => Ok(()),
            (Self::Answer(_, fits) | Self::Message(_, fits), Some(Decision::Answer(value))) => {
                fits(value)
            }
            _ => Ok(()),
        }
    }
}

impl Gate<'_> {
    /// Gives its entry and its decision.
    async fn pass(&mut self, ctx: &mut Ctx, spec: Spec) -> Result<(Recorded, Decided)> {
        let recorded = step::run(ctx, 'g', spec, self).await?.recorded;
        let decided = self.decided.take().expect("a gate that succeeds has a decision");
        match approval::rejection(&decided) {
            Some(rejected) => Err(rejected.at(&recorded.1.step.place.key)),
            None => Ok((recorded, decided)),
        }
    }

    async fn decide(&mut self, step: &mut ActiveStep<'_>) -> Result<Decided> {
        // A type can be stricter than its schema, and then the person is asked again.
        loop {
            let decided = match &mut self.asks {
                Asks::Approval(approval) => approval::seek_approval(step, approval).await,
                Asks::Answer(kind, _) => {
                    consult(step, kind.clone(), step.step.place.request, 0).await
                }
                Asks::Message(name, fits) => receive::receive(step, name, *fits).await,
            }?;
            let Err(problem) = self.asks.check(&decided) else { return Ok(decided) };
            step.ctx.log(format_args!("the answer does not fit its type: {problem}"));
            step.close_questions();
        }
    }
}

impl Work for Gate<'_> {
    fn accept(&mut self, json: &str) -> Result<(), String> {
        step::read(json, &mut self.decided)?;
        self.decided.as_ref().map_or(Ok(()), |decided| self.asks.check(decided))
    }

    /// A rejection is a decision like any other. A timeout is stored as a failure.
    fn perform<'a>(
        &'a mut self,
        step: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>> {
        Box::pin(async {
            let decided = self.decide(step).await?;
            let outcome = match decided.decision {
                Some(_) => Ok(Answer::new(serde_json::to_string(&decided)?)),
                None if let Asks::Message(name, _) = self.asks => Err(Error::new(
                    ErrorKind::Timeout,
                    format_args!("no message {name:?} came in time"),
                )),
                None => Err(Error::new(ErrorKind::Timeout, "nobody decided in time")),
            };
            self.decided = Some(decided);
            Ok(Some(step.outcome(outcome).into()))
        })
    }
}

/// A gate made by [`Ctx::ask`].
#[must_use = "a gate asks nobody until it is awaited"]
pub struct Ask<'c, T> {
    ctx: &'c mut Ctx,
    question: String,
    schema: Arc<Schema>,
    timeout: Option<Duration>,
    output: PhantomData<fn() -> T>,
}

impl<'c, T> Ask<'c, T> {
    /// Fails the gate if nobody has answered this long after it was first asked.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }

    /// Checks the answer against a JSON Schema that is known only at run time, in place of `T`'s.
    pub fn schema(self, schema: Value) -> Self {
        Self { schema: Schema::new(schema), ..self }
    }
}

impl<'c, T: DeserializeOwned + Send + 'c> IntoFuture for Ask<'c, T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { ctx, question, schema, timeout, .. } = self;
        let fits = json::write(&schema.value).map_err(|it| it.context("the schema is wrong"));
        let request = fits.and_then(|_| schema.validator()).and(schema.hash.clone());
        let request = request.and_then(|schema| Hash::of(&("ask", &question, schema)));
        let arguments = Some(Hash::of_bytes(b"ask").then(&[question.as_bytes()]));
        let spec = Spec { timeout, arguments, ..Spec::new(Class::Gate, "ask", request) };
        let kind = QuestionKind::Answer { question, schema: (*schema.value).clone() };
        Box::pin(async move {
            let mut answer = None;
            let mut fits = |value: &Value| {
                T::deserialize(value)
                    .map(|value| answer = Some(value))
                    .map_err(|error| error.to_string())
            };
            Gate { asks: Asks::Answer(kind, &mut fits), decided: None }.pass(ctx, spec).await?;
            answer.ok_or_else(|| Error::invalid("the stored decision is not an answer"))
        })
    }
}
