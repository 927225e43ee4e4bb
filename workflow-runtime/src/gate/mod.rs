//! Gates: steps whose result comes from a person.

mod board;
mod grant;
mod question;

pub(crate) use board::Board;
use grant::Approval;
pub(crate) use grant::Grant;
pub(crate) use question::{Decided, parse, stored};
pub use question::{Decision, Question, QuestionKind, Risk};

use crate::agent::Schema;
use crate::record::{Answer, Class, Hash};
use crate::step::{Leaf, Spec};
use crate::{Ctx, Error, ErrorKind, Result, clock, json};
use futures_util::future::BoxFuture;
use schemars::JsonSchema;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use std::time::{Duration, SystemTime};
use std::{fmt, marker::PhantomData, sync::Arc};

impl Ctx {
    /// Asks for leave to take `action`, which is shown as JSON. Awaiting it gives [`Approved`], or an
    /// error of the kind [`Rejected`](ErrorKind::Rejected).
    ///
    /// The approval covers one execution of the next step on this path that is not pure. If that
    /// step is ever to execute again, the person is asked again. Several approvals in a row cover
    /// as many steps, in order.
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
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct Approved<A> {
    action: A,
    #[serde(skip)]
    by: String,
    #[serde(skip)]
    at: u64,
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
        let grant =
            Approval { entry: 0, risk, action: shown.unwrap_or_default(), valid_for, at: 0 };
        Box::pin(async move {
            let Decided { by, at, .. } = approve(Leaf::open(ctx, 'g', spec).await?, grant).await?;
            Ok(Approved { action, by, at })
        })
    }
}

async fn approve(mut leaf: Leaf<'_>, grant: Approval) -> Result<Decided> {
    let (entry, decided) = match leaf.recall_entry().await? {
        Some(recorded) => recorded,
        None => {
            let decided = leaf.seek_approval(&grant).await?;
            leaf.store_decision(decided).await?
        }
    };
    decided.check(&leaf)?;
    if grant.risk >= Risk::G2 {
        Grant::add(&mut leaf.ctx.path.grant, Approval { entry, at: decided.at, ..grant });
    }
    Ok(decided)
}

impl Leaf<'_> {
    /// A timeout is stored as a failure, which a resume retries; a rejection stands.
    async fn store_decision(&mut self, decided: Decided) -> Result<(u64, Decided)> {
        let outcome = match decided.decision {
            Some(_) => Ok((Answer::new(serde_json::to_string(&decided)?), decided)),
            None => Err(Error::new(ErrorKind::Timeout, "nobody decided in time")),
        };
        self.store(self.blank(), outcome, None).await
    }
}

impl Decided {
    fn check(&self, leaf: &Leaf<'_>) -> Result<()> {
        let Some(Decision::Reject(reason)) = &self.decision else { return Ok(()) };
        let colon = if reason.is_empty() { "" } else { ": " };
        let message = format_args!("rejected by {}{colon}{reason}", self.by);
        Err(Error::new(ErrorKind::Rejected, message).at(&leaf.step.place.key))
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
        let spec = Spec { timeout, ..Spec::new(Class::Gate, "ask", request) };
        let kind = QuestionKind::Answer { question, schema: (*schema.value).clone() };
        let read = |decided: &Decided| match &decided.decision {
            Some(Decision::Answer(value)) => T::deserialize(value).map(Some),
            _ => Ok(None),
        };
        Box::pin(async move {
            let mut leaf = Leaf::open(ctx, 'g', spec).await?;
            let decided = match leaf.recall().await? {
                Some(decided) => decided,
                // A type can be stricter than its schema, and then the person is asked again.
                None => loop {
                    let decided = leaf.consult(kind.clone(), 0).await?;
                    let problem = match read(&decided) {
                        Ok(_) => break leaf.store_decision(decided).await?.1,
                        Err(problem) => problem,
                    };
                    leaf.ctx.log(format_args!("the answer does not fit its type: {problem}"));
                    leaf.close_questions();
                },
            };
            decided.check(&leaf)?;
            read(&decided)?.ok_or_else(|| Error::invalid("the stored decision is not an answer"))
        })
    }
}
