//! A race: a fan-out whose first success is recorded, as the result of a step beside its branches.
//! With that record only the winner runs again. Without it all do, as nothing has followed yet.

use super::contest::Contest;
use super::fan::{Fan, Options};
use super::scheduler::{Next, Scheduler};
use super::slot::{BranchSlot, RetakeOnDrop};
use super::{Branch, BranchScope, Scope};
use crate::engine::ctx::Path;
use crate::engine::step::{self, ActiveStep, Performed, Spec, Work};
use crate::engine::{Ctx, trace};
use crate::record::{Answer, Class, RACE, Raced};
use crate::replay::Recorded;
use crate::types::{Error, ErrorKind, Event, Hash, Result, key::Level};
use futures_util::{FutureExt, future::BoxFuture};
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::{future::poll_fn, mem, panic::AssertUnwindSafe, pin::pin, task::Poll};
use tracing::Instrument;

/// The errors that the message of a lost race quotes.
const QUOTED: usize = 5;

/// A branch that has ended, or has been dropped.
struct Ran<T> {
    index: usize,
    slot: Arc<BranchSlot>,
    scope: Arc<BranchScope>,
    result: Option<Result<T>>,
}

pub(super) async fn race<I, T, F: Future<Output = Result<T>>>(
    ctx: &mut Ctx,
    items: Vec<I>,
    options: Options,
    mut start: impl FnMut(Branch<I>) -> F,
) -> Result<T> {
    let key = ctx.open('r').await?;
    let (run, slot) = (ctx.run.clone(), ctx.slot.clone());
    let _back_if_dropped = RetakeOnDrop(&slot);
    let mut fan = Fan::begin(ctx, key, items.len(), options)?;
    let span = trace::fan_out(&run, 'r', &fan.place.key, fan.width);

    // The step that records the end has a path of its own, which the join takes in.
    let mut path = Path { grant: None, ..Path::clone(&fan.ctx.path) };
    path.position.fingerprint = path.position.fingerprint.then(&[b"race", &fan.place.request.0]);
    let mut beside = Ctx::new(run.clone(), slot.clone(), path, Level::default());
    // A race is resolved before those inside it, and must not take the record of one that is like it.
    let scopes = fan.ctx.path.scope.iter().flat_map(|it| it.scope.all());
    let depth = (scopes.filter(|it| it.contest.is_some()).count() as u64).to_le_bytes();
    let arguments = Some(Hash::of_bytes(RACE.as_bytes()).then(&[&depth]));
    let spec =
        Spec { arguments, ..Spec::new(Class::Value, RACE, Ok(fan.place.request.then(&[&depth]))) };
    let mut step =
        Box::new(ActiveStep::new(&mut beside, format!("{}~w0", fan.place.key).into(), spec));
    let mut known = Known(None);
    let recorded = Box::pin(step.recall(&mut known)).await;
    let recorded = recorded.map_err(|error| run.refuse(error)).inspect_err(|_| fan.ctx.close())?;
    let earlier = recorded.zip(known.0);

    let winner = earlier.as_ref().and_then(|(_, raced)| fan.find_winner(raced));
    let decided = earlier.as_ref().filter(|_| winner.is_some()).map(|(recorded, raced)| {
        (recorded.0, raced, run.with_replay(|replay| replay.claim_losers(recorded.0, raced)))
    });
    let entrants = items.into_iter().enumerate().filter(|it| winner.is_none_or(|own| own == it.0));
    let entrants = Vec::from_iter(entrants);
    let mut all =
        compete(&fan, entrants, winner.is_none(), &mut start).instrument(span.clone()).await;
    // A loser's effect may have been cut off, and must be come to again.
    run.admit().inspect_err(|_| fan.ctx.close())?;
    if let Some((entry, raced, losers)) = decided {
        run.with_replay(|replay| replay.confirm_winner(entry, raced, losers));
    }

    let won = if winner.is_some() { Some(0) } else { choose(&all) }.map(|at| all.remove(at));
    let (recorded, raced) = match earlier {
        Some(same) if winner.is_some() || (won.is_none() && same.1.winner.is_none()) => same,
        outdated => {
            outdated.inspect(|(old, _)| run.with_replay(|replay| replay.retire_race(old.0)));
            let stored =
                Box::pin(record(&mut step, &fan, won.as_ref().map(|it| it.index), &mut all));
            stored.await.map_err(|error| run.refuse(error)).inspect_err(|_| fan.ctx.close())?
        }
    };
    drop(step);
    beside.path.position.advance(&recorded, recorded.0 < run.began);

    let result = match won {
        Some(won) => {
            let key = &fan.place.key;
            for index in (0..fan.width as u64).filter(|index| *index != won.index as u64) {
                run.notify(|| Event::BranchEnded { key: key.clone(), index, error: None });
            }
            fan.take_in(won)
        }
        None => {
            all.sort_by_key(|it| it.index);
            Err(all_failed(all.into_iter().filter_map(|it| fan.take_in(it).err()).collect()))
        }
    };
    fan.grant_used |= raced.used_grant;
    fan.follow(&beside.path.position);
    trace::fan_out_ended(&span, fan.failures.len());
    let key = fan.place.key.clone();
    fan.join().and(result.map_err(|error| error.at(&key)))
}

/// Runs the branches until each has ended or has lost, and gives them in that order.
async fn compete<I, T, F: Future<Output = Result<T>>>(
    fan: &Fan<'_>,
    entrants: Vec<(usize, I)>,
    is_open: bool,
    start: &mut impl FnMut(Branch<I>) -> F,
) -> Vec<Ran<T>> {
    let (ctx, contest) = (&*fan.ctx, Arc::new(Contest::default()));
    let outer = ctx.path.scope.as_ref().map(|it| it.scope.clone());
    // A crash may have cut a loser's effect off, so each branch gets as far as its record goes, and
    // begins its next effect, before any is called off.
    let is_resumed = is_open && ctx.run.with_replay(|replay| replay.has_unclaimed());
    contest.is_replaying.store(is_resumed, Relaxed);
    let (mut replayed, is_dry) = (pin!(ctx.run.replayed()), ctx.run.dry.is_some());

    let (mut scheduler, mut entrants) = (Scheduler::new(ctx, usize::MAX), entrants.into_iter());
    let (mut scopes, mut all) = (Vec::new(), Vec::new());
    let mut begin = |(index, item), slot: Arc<BranchSlot>| {
        let (mut ctx, scope) = (fan.context(index, slot.clone()), outer.clone());
        let scope = BranchScope::new(Arc::new(Scope::racing(scope, &contest)));
        ctx.path.scope = Some(scope.clone());
        let branch = AssertUnwindSafe(start(Branch { ctx, item })).catch_unwind();
        let own = scope.scope.clone();
        let ran = async move {
            let result = until_lost(branch, &scope.scope).await;
            slot.release();
            let result = result.map(|it| it.unwrap_or_else(|panic| Err(Error::panicked(panic))));
            Ran { index, slot, scope, result }
        };
        (own, ran)
    };
    poll_fn(|cx| {
        loop {
            let is_won = contest.is_won.load(Relaxed);
            let is_replaying = contest.is_replaying.load(Relaxed);
            if is_won && !is_replaying {
                scopes.drain(..).for_each(|scope: Arc<Scope>| scope.call_off());
            }
            let is_through =
                entrants.len() == 0 || (is_won && !is_replaying) || ctx.run.control.is_latched();
            match scheduler.next(cx, ctx, !is_through) {
                Some(Next::Start(slot)) => {
                    let (scope, ran) = begin(entrants.next().expect("one is left"), slot);
                    scopes.push(scope);
                    scheduler.push(ran);
                }
                Some(Next::Ended(ran)) => {
                    let ran: Ran<T> = ran;
                    contest.is_won.fetch_or(ran.ends_race() && !is_dry, Relaxed);
                    all.push(ran);
                }
                None if scheduler.is_empty() && is_through => return ctx.slot.poll_return(cx),
                None if is_replaying && replayed.as_mut().poll(cx).is_ready() => {
                    contest.is_replaying.store(false, Relaxed);
                }
                // A dry run goes through every branch, as it cannot know which would win.
                None if is_dry
                    && !is_won
                    && scheduler.is_idle()
                    && all.iter().any(Ran::ends_race) =>
                {
                    contest.is_won.store(true, Relaxed);
                }
                None => {
                    scheduler.rest(ctx);
                    return Poll::Pending;
                }
            }
        }
    })
    .await;
    all
}

/// Gives `None` once the branch has been called off and has no step in flight.
async fn until_lost<T>(branch: impl Future<Output = T>, scope: &Scope) -> Option<T> {
    let (mut branch, mut called_off) = (pin!(branch), pin!(scope.unwanted.cancelled().fuse()));
    poll_fn(|cx| {
        let _ = called_off.as_mut().poll(cx);
        match branch.as_mut().poll(cx) {
            Poll::Pending if scope.closed.load(Relaxed) && scope.executing.get() == 0 => {
                Poll::Ready(None)
            }
            polled => polled.map(Some),
        }
    })
    .await
}

impl<T> Ran<T> {
    /// A message that does not fit ends the race too. Otherwise nobody would hear of it, nor of the
    /// right one that follows.
    fn ends_race(&self) -> bool {
        match &self.result {
            Some(Err(error)) => {
                error.kind() == ErrorKind::Invalid && self.scope.has_received.load(Relaxed)
            }
            result => result.is_some(),
        }
    }
}

/// The first success, unless another has been given a message or a decision, which must not be lost.
fn choose<T>(all: &[Ran<T>]) -> Option<usize> {
    let successes = all.iter().enumerate().filter(|(_, it)| it.ends_race());
    successes.min_by_key(|(_, it)| !it.scope.has_received.load(Relaxed)).map(|(at, _)| at)
}

/// Stores the end of the race, in the commit that withdraws the questions of its losers.
async fn record<T>(
    step: &mut ActiveStep<'_>,
    fan: &Fan<'_>,
    winner: Option<usize>,
    others: &mut [Ran<T>],
) -> Result<(Recorded, Raced)> {
    let (run, mut used_grant) = (step.run.clone(), false);
    for loser in others.iter().filter(|_| winner.is_some()) {
        if let Some((path, _)) = loser.slot.take_left() {
            used_grant |= path.grant.is_none();
            path.failure.inspect(|failure| run.tally.lock().handled(*failure));
        }
        step.decided.extend(mem::take(&mut *loser.scope.scope.asked.lock()));
    }
    step.decided.iter().for_each(|id| run.gates.withdraw(*id));
    let raced = Raced {
        key: fan.place.key.to_string(),
        winner: winner.map(|index| fan.name(index)),
        item: winner.map_or(0, |index| fan.item(index)),
        used_grant: used_grant && fan.ctx.path.grant.is_some(),
    };
    run.with_replay(|replay| replay.disown_leftovers(&raced));
    let outcome = step.outcome(Ok(Answer::new(serde_json::to_string(&raced)?)));
    let recorded = step.store(outcome.into(), None, Vec::new()).await?;
    run.with_replay(|replay| replay.claim_losers(recorded.0, &raced));
    Ok((recorded, raced))
}

fn all_failed(errors: Vec<Error>) -> Error {
    let Some(first) = errors.first() else {
        return Error::invalid("a race needs a branch");
    };
    let is_alike = errors.iter().all(|it| it.kind() == first.kind());
    let quoted = errors.iter().take(QUOTED).map(|it| it.brief().to_string());
    let (count, quoted) = (errors.len(), Vec::from_iter(quoted).join("; "));
    let kind = if is_alike { first.kind() } else { ErrorKind::Failed };
    Error::new(kind, format_args!("all {count} branches of the race failed: {quoted}"))
        .with_data(&errors)
}

impl Fan<'_> {
    fn name(&self, index: usize) -> String {
        self.options.keys.as_ref().map_or_else(|| index.to_string(), |keys| keys[index].clone())
    }

    fn item(&self, index: usize) -> u32 {
        self.options.contents.get(index).copied().unwrap_or_default()
    }

    /// The index that the recorded winner has now, unless an edit has taken its item away.
    fn find_winner(&self, raced: &Raced) -> Option<usize> {
        let (name, mut all) = (raced.winner.as_ref()?, 0..self.width);
        let has_item = |index: &usize| self.item(*index) == raced.item;
        let in_place = all.clone().filter(has_item).find(|index| self.name(*index) == *name);
        in_place.or_else(|| all.find(|index| raced.item != 0 && has_item(index)))
    }

    /// Joins a branch that has run to its end.
    fn take_in<T>(&mut self, Ran { index, slot, scope, result }: Ran<T>) -> Result<T> {
        self.ctx.path.scope.as_ref().inspect(|outer| outer.absorb(&scope));
        let result = result.expect("only a loser is dropped");
        self.end(index, &slot, result.as_ref().err()).and(result)
    }
}

/// Reads the record of a race.
struct Known(Option<Raced>);

impl Work for Known {
    fn accept(&mut self, json: &str) -> Result<(), String> {
        step::read(json, &mut self.0)
    }

    fn perform<'a>(
        &'a mut self,
        _: &'a mut ActiveStep<'_>,
    ) -> BoxFuture<'a, Result<Option<Performed>>> {
        unreachable!("the end of a race is only recalled")
    }
}
