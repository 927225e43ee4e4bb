//! A gate that a message opens.

use super::consult::{imagine, is_asked, pose, wait};
use super::{Asks, Gate};
use crate::engine::Ctx;
use crate::engine::step::{ActiveStep, Spec};
use crate::record::{Class, Decided};
use crate::types::{Decision, Error, Hash, QuestionKind, Result};
use futures_util::future::{BoxFuture, Either, select};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{future::pending, marker::PhantomData, pin::pin, time::Duration};

/// Who has decided such a gate. The second is recorded so that a replay does not take a message
/// which never fitted its type for one whose type has been edited.
const A_MESSAGE: &str = "a message";
pub(super) const A_MISFIT: &str = "a message that did not fit";

const NAME_BYTES: usize = 256;

impl Ctx {
    /// Takes the oldest message that has been [sent](crate::Runner::send) to the run under this
    /// name, or waits for one. Each is received once. While the run only waits it needs no process.
    ///
    /// A message that does not fit `T` is received too, and gives an error of the kind
    /// [`Invalid`](crate::ErrorKind::Invalid) with its JSON as the [text](Error::text).
    ///
    /// ```
    /// # use workflow_runtime::prelude::*;
    /// #[workflow]
    /// async fn order(ctx: &mut Ctx) -> Result<u64> {
    ///     ctx.receive::<u64>("paid").timeout(std::time::Duration::from_secs(3600)).await
    /// }
    /// ```
    pub fn receive<T: DeserializeOwned>(&mut self, name: impl Into<String>) -> Receive<'_, T> {
        Receive { ctx: self, name: name.into(), timeout: None, output: PhantomData }
    }
}

/// A gate made by [`Ctx::receive`].
#[must_use = "no message is received until this is awaited"]
pub struct Receive<'c, T> {
    ctx: &'c mut Ctx,
    name: String,
    timeout: Option<Duration>,
    output: PhantomData<fn() -> T>,
}

impl<T> Receive<'_, T> {
    /// Fails with the kind [`Timeout`](crate::ErrorKind::Timeout) if none has been stored this long
    /// after the run first waited here. A later one stays in the queue.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self }
    }
}

impl<'c, T: DeserializeOwned + Send + 'c> IntoFuture for Receive<'c, T> {
    type Output = Result<T>;
    type IntoFuture = BoxFuture<'c, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { ctx, name, timeout, .. } = self;
        let request = check_name(&name).and_then(|()| Hash::of(&("receive", &name)));
        // With its name in the step's, an edit does not take it for another message's gate.
        let step = request.as_ref().map_or("receive".into(), |_| format!("receive {name}"));
        let spec = Spec { timeout, ..Spec::new(Class::Gate, &step, request) };
        Box::pin(async move {
            let mut fits = |it: &Value| T::deserialize(it).map(drop).map_err(|it| it.to_string());
            let mut gate = Gate { asks: Asks::Message(&name, &mut fits), decided: None };
            let (recorded, decided) = gate.pass(ctx, spec).await?;
            let Some(Decision::Answer(value)) = decided.decision else {
                return Err(Error::invalid("the stored decision is not a message"));
            };
            T::deserialize(&value).map_err(|cause| {
                let message = format_args!(
                    "the message {name:?} does not fit its type: {cause}; to take another, resume \
                     with `--redo` and this step's key, and then send it"
                );
                Error::invalid(message).with_text(value.to_string()).at(&recorded.1.step.place.key)
            })
        })
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    match (1..=NAME_BYTES).contains(&name.len()) {
        true => Ok(()),
        false => Err(Error::invalid(format_args!("a message's name has 1 to {NAME_BYTES} bytes"))),
    }
}

/// Waits for a message, a person or the deadline. Nothing is awaited between taking a message and
/// queueing the outcome, whose commit also closes it, so it is neither lost nor received twice.
pub(super) async fn receive(
    step: &mut ActiveStep<'_>,
    name: &str,
    fits: &mut (dyn FnMut(&Value) -> Result<(), String> + Send),
) -> Result<Decided> {
    let (run, key) = (step.run.clone(), step.step.place.key.clone());
    step.arrival = None;
    // The question of an earlier attempt has the deadline.
    if !is_asked(step)
        && let Some(received) = take(step, name, None, fits).await
    {
        return Ok(received);
    }
    let kind = QuestionKind::Message { name: name.into() };
    let (id, deadline) = pose(step, &kind, step.step.place.request, 0).await?;
    let (mut decided, _waits) = (run.gates.take_decision(id), step.ctx.count_wait(Class::Gate));
    let decided = loop {
        if step.ctx.has_lost() {
            step.ctx.slot.while_away(pending::<()>()).await;
        }
        let by_a_person = decided.as_ref().is_some_and(|it| it.decision.is_some());
        if !by_a_person && let Some(received) = take(step, name, deadline, fits).await {
            break received;
        }
        if let Some(decided) = decided {
            step.arrival = step.ctx.arrive(decided.at).await.map(Box::new);
            break decided;
        }
        if run.dry.is_some() {
            break imagine(step, kind, deadline).await;
        }
        let news = async {
            let decision = pin!(wait(&run, id, &key, kind.tag(), deadline));
            match select(decision, pin!(run.gates.inbox.filled(name, deadline, id))).await {
                Either::Left((decided, _)) => decided.map(Some),
                Either::Right(_) => Ok(None).inspect(|_| run.gates.stop_waiting(id)),
            }
        };
        decided = step.ctx.slot.while_away(news).await?;
    };
    run.gates.withdraw(id);
    step.decided.push(id);
    Ok(decided)
}

async fn take(
    step: &mut ActiveStep<'_>,
    name: &str,
    deadline: Option<u64>,
    fits: &mut (dyn FnMut(&Value) -> Result<(), String> + Send),
) -> Option<Decided> {
    let inbox = &step.run.gates.inbox;
    let arrival = step.ctx.arrive(inbox.next_at(name, deadline)?).await;
    let (id, sent) = inbox.take(name, deadline)?;
    step.arrival = arrival.map(Box::new);
    step.decided.push(id);
    let by = if fits(&sent.value).is_ok() { A_MESSAGE } else { A_MISFIT };
    Some(Decided { decision: Some(Decision::Answer(sent.value)), by: by.into(), at: sent.at })
}
