//! A fan-out whose branches are added as it goes, for code that finds its own shape.

mod group;
mod leash;
mod order;
mod trail;

pub use group::Group;
pub(crate) use leash::{Leash, Reins};
pub use trail::Trail;

use super::seat::{Row, Seat};
use crate::ctx::Path;
use crate::limiter::Rank;
use crate::record::Hash;
use crate::store::Change;
use crate::{Budget, Ctx, Error, Result, Usage, clock};
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use order::{Order, Ticket};
use std::collections::BTreeMap;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::{fmt, future::poll_fn, mem, panic::AssertUnwindSafe, pin::pin, time::SystemTime};

/// Branches that may end in one poll before other tasks get a turn.
const BATCH: usize = 512;

type Start<T> = Box<dyn FnOnce(Ctx) -> BoxFuture<'static, Result<T>> + Send>;

/// A fan-out for an interpreter or an event loop, which adds branches as earlier ones end.
///
/// It records the order in which it hands over ended branches, and a resume hands them over in that
/// order again. So a caller that acts only on what it is handed adds the same branches on every
/// attempt, even if it races them or shares state between them. A step that is tried again keeps
/// its turn, and branches that the record does not know start once it has no turn left to give.
///
/// ```
/// use workflow_runtime::prelude::*;
///
/// /// The first of two answers.
/// async fn race(ctx: &mut Ctx) -> Result<String> {
///     let (mut fan, start) = ctx.open_fan_out()?;
///     for (index, model) in [(0, "openai/gpt-5"), (1, "gemini/gemini-3-pro")] {
///         fan.add(start.branch(index), index.into(), model.as_bytes(), move |mut ctx| {
///             Box::pin(async move { ctx.agent(&Agent::new("oracle").model(model), "Why?").await })
///         });
///     }
///     let first = fan.next().await?.remove(0);
///     fan.cancel(&start.join([&first.trail])).await;
///     first.result
/// }
/// ```
pub struct OpenFanOut<'c, T> {
    ctx: &'c mut Ctx,
    row: Arc<Row>,
    reins: Arc<Reins>,
    /// Branches that wait for a seat, the earliest items first.
    queued: BTreeMap<(Rank, u64), Added<T>>,
    /// Branches that the record does not know.
    held: Vec<Added<T>>,
    running: FuturesUnordered<BoxFuture<'static, (Ticket, Ended<T>)>>,
    order: Order<Ended<T>>,
    added: u64,
}

struct Added<T> {
    id: u64,
    number: u64,
    trail: Trail,
    ticket: Ticket,
    start: Start<T>,
}

/// A branch of an [`OpenFanOut`] that has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Ended<T> {
    /// The number that it was added with.
    pub id: u64,
    /// What it gave.
    pub result: Result<T>,
    /// The place after it.
    pub trail: Trail,
    /// The tokens of its steps, as they were when they executed.
    pub usage: Usage,
}

impl Ctx {
    /// Begins an [`OpenFanOut`], and gives the place where it starts.
    pub fn open_fan_out<T: Send + 'static>(&mut self) -> Result<(OpenFanOut<'_, T>, Trail)> {
        self.check_nesting()?;
        self.run.admit()?;
        let trail = Trail::new(self.hand_over_keys(), self.path.clone());
        let (row, order) = (Row::new(self.run.seats.clone()), Order::new());
        let (reins, queued, held, running, added) = Default::default();
        Ok((OpenFanOut { ctx: self, row, reins, queued, held, running, order, added }, trail))
    }
}

impl<T: Send + 'static> OpenFanOut<'_, T> {
    /// Adds a branch that makes one step, gate or workflow call, at `trail`. After an edit it keeps
    /// its turn only if its `identity`, which should describe its work, is the same.
    pub fn add(
        &mut self,
        mut trail: Trail,
        id: u64,
        identity: &[u8],
        start: impl FnOnce(Ctx) -> BoxFuture<'static, Result<T>> + Send + 'static,
    ) {
        let ticket = self.order.expect(&self.ctx.run, trail.token(identity));
        trail.path.phase.clone_from(&self.ctx.path.phase);
        self.added += 1;
        let added = Added { id, number: self.added, trail, ticket, start: Box::new(start) };
        match ticket.turn {
            Some(_) => self.queue(added),
            None => self.held.push(added),
        }
    }

    /// The next branches to have ended, in order; none if there is none left to wait for. Add all
    /// that follows from them before calling this again. An error ends the run.
    pub async fn next(&mut self) -> Result<Vec<Ended<T>>> {
        poll_fn(|cx| {
            loop {
                self.advance(cx);
                let run = &self.ctx.run;
                if run.control.is_latched() {
                    // Steps in flight finish and are kept.
                    ready!(self.poll_landed());
                    return Poll::Ready(run.admit().map(|()| Vec::new()));
                }
                self.order.pass_over_absent(run);
                if self.order.is_past_record() && !self.held.is_empty() {
                    mem::take(&mut self.held).into_iter().for_each(|added| self.queue(added));
                } else if self.order.is_ready() {
                    ready!(self.ctx.seat.poll_return(cx));
                    return Poll::Ready(Ok(self.order.take(run)));
                } else if self.running.is_empty() && self.queued.is_empty() {
                    return Poll::Ready(Ok(Vec::new()));
                } else {
                    if self.row.taken() == 0 {
                        self.ctx.seat.stand();
                    }
                    return Poll::Pending;
                }
            }
        })
        .await
    }

    /// Awaits the caller's own work while the branches go on.
    pub async fn alongside<R>(&mut self, work: impl Future<Output = R>) -> R {
        let mut work = pin!(work);
        poll_fn(|cx| {
            self.advance(cx);
            work.as_mut().poll(cx)
        })
        .await
    }

    /// Ends at `trail`. No more steps start, and those in flight finish and are kept for a resume.
    pub async fn close(mut self, trail: &Trail) {
        self.reins.closed.store(true, Relaxed);
        self.queued.clear();
        poll_fn(|cx| {
            self.advance(cx);
            self.poll_landed()
        })
        .await;
        let path = &mut self.ctx.path;
        (path.after, path.grant) = (trail.path.after, trail.path.grant.clone());
    }

    /// Like [`close`](Self::close), when what is left is no longer wanted: steps that have no
    /// effects are cancelled, and questions are withdrawn.
    pub async fn cancel(self, trail: &Trail) {
        let (reins, run) = (self.reins.clone(), self.ctx.run.clone());
        reins.cut.cancel();
        self.close(trail).await;
        let asked = mem::take(&mut *reins.asked.lock());
        run.journal.note(|batch| batch.changes.extend(asked.into_iter().map(Change::Close)));
    }

    /// [`Ctx::log`] at `trail`.
    pub fn log(&self, trail: &Trail, message: impl fmt::Display) {
        self.context(trail, Arc::default(), trail.path.clone()).log(message);
    }

    /// [`Ctx::phase`] at `trail`, for all branches that are added from now on.
    pub fn phase(&mut self, trail: &Trail, title: &str) {
        self.context(trail, Arc::default(), trail.path.clone()).phase(title);
        self.ctx.path.phase = Some(title.into());
    }

    /// Notes that the code called `name` is now this `version`, which tells a resume of an edit.
    pub fn declare(&self, name: &str, version: &[u8]) {
        let run = &self.ctx.run;
        run.replay.lock().enter(name, Hash::of_bytes(version).digest(), &run.journal);
    }

    /// The value that the run has under `name`, which is `value` if it had none. It is stored
    /// before any later result is, holds across resumes and edits, and is inherited by forks.
    pub fn remember(&self, name: &str, value: &str) -> String {
        self.ctx.run.remember(name, value)
    }

    /// When the run first asked this, and a random number drawn then.
    pub fn origin(&self) -> (SystemTime, u64) {
        let fresh = (self.ctx.run.shared.clock.now(), clock::entropy());
        let stored = self.remember("origin", &format!("[{},{}]", fresh.0, fresh.1));
        let (time, seed) = serde_json::from_str(&stored).unwrap_or(fresh);
        (clock::time(time), seed)
    }

    /// The run's caps, whatever has been spent.
    pub fn caps(&self) -> Budget {
        self.ctx.run.details.budget
    }

    fn queue(&mut self, added: Added<T>) {
        self.queued.insert((added.trail.path.rank, added.number), added);
    }

    fn poll_landed(&self) -> Poll<()> {
        if self.reins.executing.get() == 0 { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Seats and polls the branches until none can go on.
    fn advance(&mut self, cx: &mut Context<'_>) {
        for _ in 0..BATCH {
            while self.can_seat(cx) {
                if !self.row.seat_returning()
                    && let Some((_, added)) = self.queued.pop_first()
                {
                    self.start(added);
                }
            }
            match self.running.poll_next_unpin(cx) {
                Poll::Ready(Some((ticket, ended))) => {
                    if let Some(fatal) = ended.result.as_ref().err().filter(is_fatal) {
                        self.ctx.run.refuse(fatal.clone());
                    }
                    self.order.ended(ticket, ended);
                }
                _ if self.can_seat(cx) => {}
                _ => return,
            }
        }
        cx.waker().wake_by_ref();
    }

    fn can_seat(&self, cx: &Context<'_>) -> bool {
        let run = &self.ctx.run;
        let has_more = !self.queued.is_empty() && !run.control.is_latched();
        (self.row.taken() == 0 || run.seats.get() < run.shared.max_branches)
            && (has_more || self.row.has_returning())
            && self.ctx.seat.poll_return(cx).is_ready()
    }

    fn start(&mut self, Added { id, trail, ticket, start, .. }: Added<T>) {
        let leash = Arc::new(Leash { reins: self.reins.clone(), used: Default::default() });
        let path = Path {
            depth: self.ctx.path.depth + 1,
            nesting: self.ctx.path.nesting + 1,
            leash: Some(leash.clone()),
            unrecorded: ticket.turn.is_none(),
            ..trail.path.clone()
        };
        let (seat, outer) = (self.row.seat(), self.ctx.path.leash.clone());
        self.order.seated(ticket, &seat);
        let branch = AssertUnwindSafe(start(self.context(&trail, seat.clone(), path)));
        self.running.push(Box::pin(branch.catch_unwind().map(move |result| {
            let result = result.unwrap_or_else(|panic| Err(Error::panicked(panic)));
            let Path { after, grant, .. } = seat.take_left().map(|it| it.0).unwrap_or_default();
            seat.stand();
            let trail = trail.past(Path { after, grant, ..trail.path.clone() });
            let usage = *leash.used.lock();
            outer.inspect(|outer| outer.count(usage));
            (ticket, Ended { id, result, trail, usage })
        })));
    }

    fn context(&self, trail: &Trail, seat: Arc<Seat>, path: Path) -> Ctx {
        Ctx::new(self.ctx.run.clone(), seat, path, trail.level())
    }
}

fn is_fatal(error: &&Error) -> bool {
    error.kind().is_run_fatal()
}

impl<T> Drop for OpenFanOut<'_, T> {
    fn drop(&mut self) {
        self.ctx.seat.sit();
    }
}

impl<T> fmt::Debug for OpenFanOut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenFanOut").field("added", &self.added).finish_non_exhaustive()
    }
}
