//! Runs the branches of a fan-out inside the caller's task, so that they can borrow from it.

use super::fan::{Fan, Options};
use super::scheduler::{Next, Scheduler};
use super::slot::{BranchSlot, RetakeOnDrop};
use super::{Branch, Outcomes};
use crate::engine::{Ctx, trace};
use crate::types::{Error, Result};
use futures_util::FutureExt;
use std::{future::poll_fn, panic::AssertUnwindSafe, sync::Arc, task::Poll};

pub(super) async fn drive<I, T, F: Future<Output = Result<T>>>(
    ctx: &mut Ctx,
    letter: char,
    items: Vec<I>,
    options: Options,
    mut start: impl FnMut(Branch<I>) -> F,
) -> Result<Outcomes<T>> {
    let key = ctx.open(letter).await?;
    let slot = ctx.slot.clone();
    let _back_if_dropped = RetakeOnDrop(&slot);
    let mut fan = Fan::begin(ctx, key, items.len(), options)?;
    let span = trace::fan_out(&fan.ctx.run, letter, &fan.place.key, fan.width);
    let mut results: Vec<Option<Result<T>>> = items.iter().map(|_| None).collect();
    let (mut items, mut scheduler) = (items.into_iter(), Scheduler::new(fan.ctx, fan.limit));

    // Apart from the loop below, whose frame is on the stack once for each level of nesting.
    let mut begin = |fan: &mut Fan<'_>, slot: Arc<BranchSlot>| {
        let ((index, ctx), item) =
            (fan.branch(slot.clone()), items.next().expect("one item a branch"));
        let branch = AssertUnwindSafe(start(Branch { ctx, item })).catch_unwind();
        branch.map(move |result| (index, slot, result))
    };

    poll_fn(|cx| {
        let _entered = span.enter();
        loop {
            let has_more = fan.has_more(scheduler.is_idle());
            match scheduler.next(cx, fan.ctx, has_more) {
                Some(Next::Start(slot)) => scheduler.push(begin(&mut fan, slot)),
                Some(Next::Ended((index, slot, result))) => {
                    let result = result.unwrap_or_else(|panic| Err(Error::panicked(panic)));
                    let ended = fan.end(index, &slot, result.as_ref().err());
                    results[index] = Some(ended.and(result));
                }
                None if scheduler.is_empty() && fan.has_started_all() => return Poll::Ready(()),
                // Its branches have all come to wait, which lets `fail_fast` start more.
                None if !has_more && fan.has_more(scheduler.is_idle()) => {}
                None => {
                    scheduler.rest(fan.ctx);
                    return Poll::Pending;
                }
            }
        }
    })
    .await;

    trace::fan_out_ended(&span, fan.failures.len());
    let skipped = fan.join()?;
    Ok(Outcomes(results.into_iter().map(|it| it.unwrap_or_else(|| Err(skipped.clone()))).collect()))
}
