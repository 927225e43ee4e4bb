//! A fan-out whose branches are added as it goes, for code that finds its own shape.

mod group;
mod order;
mod trail;

pub use group::Group;
pub use trail::Trail;

use crate::engine::fanout::scheduler::{Next, Scheduler};
use crate::engine::fanout::{BranchScope, BranchSlot, Scope};
use crate::engine::{Ctx, ctx::Path, limiter::Rank};
use crate::replay::Position;
use crate::store::Change;
use crate::types::{Budget, Error, Hash, Result, Usage, clock};
use futures_util::{FutureExt, future::BoxFuture};
use order::{Order, Ticket};
use std::collections::BTreeMap;
use std::sync::{Arc, atomic::Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::{fmt, future::poll_fn, mem, panic::AssertUnwindSafe, pin::pin, time::SystemTime};

type Start<T> = Box<dyn FnOnce(Ctx) -> BoxFuture<'static, Result<T>> + Send>;

/// A fan-out for an interpreter or an event loop, which adds branches as earlier ones end.
///
/// It records the order in which it hands over ended branches, and a resume hands them over in that
/// order again. So a caller that acts only on what it is handed adds the same branches on every
/// attempt, even if it races them or shares state between them. A step that is tried again keeps
/// its turn, and branches that the record does not know start once it has no turn left to give.
///
/// ```
/// use workflow_runtime::{ext::OpenFanOut, prelude::*};
///
/// /// The first of two answers.
/// async fn race(ctx: &mut Ctx) -> Result<String> {
///     let (mut fan, start) = OpenFanOut::open(ctx)?;
///     for (index, model) in [(0, "openai/gpt-6.1-terra"), (1, "gemini/gemini-3.5-flash")] {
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
    scheduler: Scheduler<BoxFuture<'static, (Ticket, Ended<T>)>>,
    scope: Arc<Scope>,
    /// Branches that wait for a slot, the earliest items first.
    queued: BTreeMap<(Rank, u64), Added<T>>,
    /// Branches that the record does not know.
    held: Vec<Added<T>>,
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

impl<'c, T: Send + 'static> OpenFanOut<'c, T> {
    /// Begins one, and gives the place where it starts.
    pub fn open(ctx: &'c mut Ctx) -> Result<(Self, Trail)> {
        ctx.check_nesting()?;
        ctx.run.admit()?;
        let trail = Trail::new(ctx.run.clone(), ctx.hand_over_keys(), Path::clone(&ctx.path));
        let fan = Self {
            scheduler: Scheduler::new(ctx, usize::MAX),
            scope: Arc::new(Scope::inside(ctx.path.scope.as_ref().map(|it| it.scope.clone()))),
            ctx,
            queued: BTreeMap::new(),
            held: Vec::new(),
            order: Order::new(),
            added: 0,
        };
        Ok((fan, trail))
    }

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
                    ready!(self.poll_quiet());
                    return Poll::Ready(run.admit().map(|()| Vec::new()));
                }
                self.order.pass_over_absent(run);
                if self.order.is_past_record() && !self.held.is_empty() {
                    mem::take(&mut self.held).into_iter().for_each(|added| self.queue(added));
                } else if self.order.is_ready() {
                    ready!(self.ctx.slot.poll_return(cx));
                    let has_others = !(self.scheduler.is_empty() && self.queued.is_empty());
                    return Poll::Ready(Ok(self.order.take(run, has_others)));
                } else if self.scheduler.is_empty() && self.queued.is_empty() {
                    return Poll::Ready(Ok(Vec::new()));
                } else {
                    self.scheduler.rest(self.ctx);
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
        self.scope.closed.store(true, Relaxed);
        // A branch that lost may have had an effect, which the run must come to on every attempt.
        if !self.scheduler.is_empty() || !self.held.is_empty() || !self.queued.is_empty() {
            let run = self.ctx.run.clone();
            if run.with_replay(|replay| replay.has_unclaimed()) {
                mem::take(&mut self.held).into_iter().for_each(|added| self.queue(added));
                self.alongside(run.replayed()).await;
            }
        }
        self.queued.clear();
        poll_fn(|cx| {
            self.advance(cx);
            self.poll_quiet()
        })
        .await;
        let (path, end) = (&mut self.ctx.path, &trail.path);
        let Position { unkeyed, unrecorded, .. } = path.position;
        path.position = end.position.clone();
        (path.position.unkeyed, path.position.unrecorded) = (unkeyed, unrecorded);
        (path.grant, path.failure) = (end.grant.clone(), end.failure);
    }

    /// Like [`close`](Self::close), when what is left is no longer wanted: steps that have no
    /// effects are cancelled, and questions are withdrawn.
    pub async fn cancel(self, trail: &Trail) {
        let (scope, run) = (self.scope.clone(), self.ctx.run.clone());
        scope.call_off();
        self.close(trail).await;
        let asked = mem::take(&mut *scope.asked.lock());
        asked.iter().for_each(|id| run.gates.withdraw(*id));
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
        run.with_replay(|replay| replay.enter(name, Hash::of_bytes(version).digest()));
    }

    /// The value that the run has under `name`, which is `value` if it had none. It is stored
    /// before any later result is, holds across resumes and edits, and is inherited by forks.
    pub fn remember(&self, name: &str, value: &str) -> String {
        self.ctx.run.remember(name, value)
    }

    /// When the run first asked this, and a random number drawn then.
    pub fn origin(&self) -> (SystemTime, u64) {
        let fresh = (self.ctx.run.services.clock.now(), clock::entropy());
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

    fn poll_quiet(&self) -> Poll<()> {
        if self.scope.executing.get() == 0 { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Starts and polls the branches until none can go on.
    fn advance(&mut self, cx: &mut Context<'_>) {
        while let Some(next) = self.scheduler.next(cx, self.ctx, !self.queued.is_empty()) {
            match next {
                Next::Start(slot) => {
                    let (_, added) =
                        self.queued.pop_first().expect("a slot is given only if one is queued");
                    self.start(added, slot);
                }
                Next::Ended((ticket, ended)) => {
                    if let Some(fatal) = ended.result.as_ref().err().filter(is_fatal) {
                        self.ctx.run.refuse(fatal.clone());
                    }
                    self.order.ended(ticket, ended);
                }
            }
        }
    }

    fn start(&mut self, Added { id, trail, ticket, start, .. }: Added<T>, slot: Arc<BranchSlot>) {
        let scope = BranchScope::new(self.scope.clone());
        let mut path = Path {
            depth: self.ctx.path.depth + 1,
            nesting: self.ctx.path.nesting + 1,
            scope: Some(scope.clone()),
            ..trail.path.clone()
        };
        path.position.unrecorded = ticket.turn.is_none();
        let outer = self.ctx.path.scope.clone();
        self.order.started(ticket, &slot);
        let branch = AssertUnwindSafe(start(self.context(&trail, slot.clone(), path)));
        self.scheduler.push(Box::pin(branch.catch_unwind().map(move |result| {
            let result = result.unwrap_or_else(|panic| Err(Error::panicked(panic)));
            let Path { position, grant, failure, .. } =
                slot.take_left().map(|it| it.0).unwrap_or_default();
            slot.release();
            let trail = trail.past(Path { position, grant, failure, ..trail.path.clone() });
            let usage = *scope.used.lock();
            if let Some(outer) = outer {
                outer.absorb(&scope);
            }
            (ticket, Ended { id, result, trail, usage })
        })));
    }

    fn context(&self, trail: &Trail, slot: Arc<BranchSlot>, path: Path) -> Ctx {
        Ctx::new(self.ctx.run.clone(), slot, path, trail.level())
    }
}

fn is_fatal(error: &&Error) -> bool {
    error.kind().is_run_fatal()
}

impl<T> Drop for OpenFanOut<'_, T> {
    fn drop(&mut self) {
        self.ctx.slot.retake();
    }
}

impl<T> fmt::Debug for OpenFanOut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenFanOut").field("added", &self.added).finish_non_exhaustive()
    }
}
