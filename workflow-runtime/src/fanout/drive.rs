//! Runs the branches of a fan-out inside the caller's task, so that they can borrow from it.

use super::seat::{Row, Seat, SitOnDrop};
use super::{Branch, Outcomes};
use crate::ctx::{Path, keys::Level};
use crate::gate::Grant;
use crate::record::{Entry, Hash, Place};
use crate::{Ctx, Error, ErrorKind, Event, Result};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use std::collections::HashMap;
use std::task::{Context, Poll};
use std::{future::poll_fn, panic::AssertUnwindSafe, sync::Arc};

/// Branches that may end in one poll before other tasks get a turn.
const BATCH: usize = 512;

/// Items in one fan-out. Each has its place in memory from the start.
pub(super) const MAX_WIDTH: usize = 10_000_000;

#[derive(Default)]
pub(super) struct Options {
    pub too_wide: bool,
    pub concurrency: Option<usize>,
    /// Escaped, one for each item.
    pub keys: Option<Vec<String>>,
    pub fail_fast: bool,
}

pub(super) async fn drive<I, T, F: Future<Output = Result<T>>>(
    ctx: &mut Ctx,
    letter: char,
    items: Vec<I>,
    options: Options,
    mut start: impl FnMut(Branch<I>) -> F,
) -> Result<Outcomes<T>> {
    let key = ctx.open(letter).await?;
    let seat = ctx.seat.clone();
    let _back_if_dropped = SitOnDrop(&seat);
    let mut fan = Fan::begin(ctx, key, items.len(), options)?;
    let span = crate::trace::fan_out(&fan.ctx.run, letter, &fan.place.key, fan.width);
    let mut results: Vec<Option<Result<T>>> = items.iter().map(|_| None).collect();
    let (mut items, mut running) = (items.into_iter(), FuturesUnordered::new());

    poll_fn(|cx| {
        let _entered = span.enter();
        for _ in 0..BATCH {
            while let Some((index, ctx)) = fan.admit(cx) {
                let (seat, item) = (ctx.seat.clone(), items.next().expect("one item a branch"));
                let branch = AssertUnwindSafe(start(Branch { ctx, item })).catch_unwind();
                running.push(branch.map(move |result| (index, seat, result)));
            }
            match running.poll_next_unpin(cx) {
                Poll::Ready(Some((index, seat, result))) => {
                    let result = result.unwrap_or_else(|panic| Err(Error::panicked(panic)));
                    let ended = fan.end(index, &seat, result.as_ref().err());
                    results[index] = Some(ended.and(result));
                }
                Poll::Ready(None) if fan.has_more() => return Poll::Pending,
                Poll::Ready(None) => return Poll::Ready(()),
                Poll::Pending if fan.can_seat(cx) => {}
                Poll::Pending => return fan.idle(),
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;

    crate::trace::fan_out_ended(&span, fan.failures.len());
    let skipped = fan.join()?;
    Ok(Outcomes(results.into_iter().map(|it| it.unwrap_or_else(|| Err(skipped.clone()))).collect()))
}

/// All of a fan-out that does not depend on its types.
struct Fan<'c> {
    ctx: &'c mut Ctx,
    place: Place,
    width: usize,
    options: Options,
    limit: usize,
    resized: bool,
    row: Arc<Row>,
    /// Each started branch's last fingerprint.
    ends: Vec<Hash>,
    /// How many branches started when `fail_fast` last tripped or waited here. Replay is faster than the
    /// first run was, and must not change which of them run.
    started_before: usize,
    /// The most branches to start.
    most: usize,
    succeeded: usize,
    failures: Vec<(usize, Error)>,
    grant_used: bool,
    new_grant: Option<(usize, Arc<Grant>)>,
}

impl<'c> Fan<'c> {
    fn begin(ctx: &'c mut Ctx, key: Arc<str>, width: usize, options: Options) -> Result<Self> {
        let request = ctx.check_nesting().and_then(|()| options.request(width));
        let request = request.map_err(|error| error.at(&key)).inspect_err(|_| ctx.close())?;
        let (run, place) = (&ctx.run, Place { key, request, after: ctx.path.after });

        let entry = Entry::FanOut {
            place: place.clone(),
            width: width as u64,
            phase: ctx.path.phase.clone(),
        };
        let mut replay = run.replay.lock();
        let resized = ctx.path.resized || replay.is_displaced(&place);
        if !replay.mark(&place, &run.journal) {
            run.journal.note_entry(&entry);
        }
        let tripped = replay.history.tripped.get(&place).filter(|_| options.fail_fast);
        let started_before = tripped.map_or(0, |&started| started as usize);
        drop(replay);
        run.announce(0, || entry);

        let limit = match options.concurrency {
            _ if ctx.path.depth >= run.shared.max_depth => 1,
            Some(limit) => limit,
            // With every branch started at once there would be nothing left to hold back.
            None if options.fail_fast => run.shared.agents.size,
            None => usize::MAX,
        };
        let most = if run.keeps_failures && started_before > 0 { started_before } else { width };
        let (row, ends) = (Row::new(run.seats.clone()), Vec::with_capacity(width));
        let (succeeded, failures, grant_used, new_grant) = Default::default();
        Ok(Self {
            ctx,
            place,
            width,
            options,
            limit,
            resized,
            row,
            ends,
            started_before,
            most,
            succeeded,
            failures,
            grant_used,
            new_grant,
        })
    }

    fn has_more(&self) -> bool {
        self.ends.len() < self.most && !self.ctx.run.control.is_latched()
    }

    /// Whether a branch wants a seat and one is free. A fan-out may always run one, so that
    /// nesting cannot deadlock, but only while the branch around it has a seat itself.
    fn can_seat(&self, cx: &Context<'_>) -> bool {
        let (taken, run) = (self.row.taken(), &self.ctx.run);
        (taken == 0 || (taken < self.limit && run.seats.get() < run.shared.max_branches))
            && (self.has_more() || self.row.has_returning())
            && self.ctx.seat.poll_return(cx).is_ready()
    }

    fn admit(&mut self, cx: &Context<'_>) -> Option<(usize, Ctx)> {
        while self.can_seat(cx) {
            if !self.row.seat_returning() {
                return Some((self.ends.len(), self.branch()));
            }
        }
        None
    }

    fn idle(&mut self) -> Poll<()> {
        if self.row.taken() == 0 {
            // The run may come to wait, and a wake must start the same branches.
            if self.options.fail_fast && self.ends.len() > self.started_before {
                self.started_before = self.ends.len();
                self.note_started(self.started_before);
            }
            self.ctx.seat.stand();
        }
        Poll::Pending
    }

    fn branch(&mut self) -> Ctx {
        let (index, outer) = (self.ends.len(), &self.ctx.path);
        let after = match &self.options.keys {
            Some(keys) => outer.after.then(&[b"key", keys[index].as_bytes()]),
            None => outer.after.then(&[&(index as u64).to_le_bytes(), &self.place.request.0]),
        };
        let (depth, nesting) = (outer.depth + 1, outer.nesting + 1);
        let mut path = Path { after, depth, nesting, resized: self.resized, ..outer.clone() };
        if let Some(rank) = path.rank.get_mut(outer.depth as usize) {
            *rank = index as u32;
        }
        self.ends.push(after);
        Ctx::new(self.ctx.run.clone(), self.row.seat(), path, Level::under(self.branch_key(index)))
    }

    fn branch_key(&self, index: usize) -> String {
        match &self.options.keys {
            Some(keys) => format!("{}/{}", self.place.key, keys[index]),
            None => format!("{}/{index}", self.place.key),
        }
    }

    /// Takes in a branch that has ended, and gives its error if it has one.
    fn end(&mut self, index: usize, seat: &Seat, error: Option<&Error>) -> Result<()> {
        let (path, intact) = seat.take_left().unwrap_or_else(|| (Path::default(), Ok(())));
        self.ends[index] = path.after;
        match (path.grant, &self.ctx.path.grant) {
            (None, _) => self.grant_used = true,
            (Some(kept), Some(outer)) if Arc::ptr_eq(&kept, outer) => {}
            (Some(new), _) if self.new_grant.as_ref().is_none_or(|last| last.0 < index) => {
                self.new_grant = Some((index, new));
            }
            _ => {}
        }

        let error = intact.err().or(error.cloned()).map(|error| error.at(&self.branch_key(index)));
        self.ctx.run.notify(|| Event::BranchEnded {
            key: self.place.key.clone(),
            index: index as u64,
            error: error.clone(),
        });
        let Some(error) = error else {
            self.succeeded += 1;
            return Ok(());
        };
        if !error.kind().is_run_fatal() {
            self.failures.push((index, error.clone()));
            self.trip();
        }
        Err(error)
    }

    fn trip(&mut self) {
        let admitted = self.ends.len().max(self.started_before);
        if self.options.fail_fast && self.failures.len() == 1 {
            self.most = admitted;
            self.note_started(admitted);
        }
    }

    fn note_started(&self, branches: usize) {
        let entry = Entry::Tripped { place: self.place.clone(), admitted: branches as u64 };
        self.ctx.run.journal.note_entry(&entry);
    }

    /// Links the branches into the outer path, and gives the error of those that never started.
    fn join(mut self) -> Result<Error> {
        let path = &mut self.ctx.path;
        let ends: Vec<u8> = self.ends.iter().flat_map(|end| end.0).collect();
        path.after = path.after.then(&[&self.place.request.0, &ends]);
        path.grant.take_if(|_| self.grant_used);
        path.grant = self.new_grant.take().map(|(_, grant)| grant).or(path.grant.take());
        self.ctx.close();

        let run = &self.ctx.run;
        if self.failures.is_empty() && self.started_before > 0 && self.ends.len() == self.width {
            self.note_started(0);
        }
        self.failures.sort_by_key(|(index, _)| *index);
        let failures = self.failures.iter().map(|(_, error)| error);
        run.count_fan_out(&self.place.key, self.succeeded, self.width, failures);
        if run.was_refused() || self.ends.len() < self.most {
            run.admit()?;
        }
        Ok(Error::new(ErrorKind::Skipped, "not started, because another branch had failed"))
    }
}

impl Options {
    /// What the record keeps of the fan-out's shape, if the options are sound.
    fn request(&self, width: usize) -> Result<Hash> {
        if self.concurrency == Some(0) {
            return Err(Error::invalid("`.concurrency(0)` would never start a branch"));
        }
        if self.too_wide {
            return Err(Error::invalid(format_args!("a fan-out has over {MAX_WIDTH} items")));
        }
        let mut seen = HashMap::new();
        for (index, key) in self.keys.iter().flatten().enumerate() {
            if let Some(first) = seen.insert(key, index) {
                let message = format_args!("items {first} and {index} have the same key, `{key}`");
                return Err(Error::invalid(message));
            }
        }
        Hash::of(&("fan-out", width, &self.keys))
    }
}
