//! A fan-out's place in the record: the paths of its branches, and their join.

use super::{BranchSlot, fail_fast::FailFast};
use crate::engine::{Ctx, ctx::Path, gate::Grant};
use crate::record::{Entry, Link, Place};
use crate::replay::Position;
use crate::types::{Error, ErrorKind, Event, Hash, Result, key::Level};
use std::{collections::HashMap, sync::Arc};

/// Items in one fan-out. Each has its place in memory from the start.
pub(super) const MAX_WIDTH: usize = 10_000_000;

#[derive(Default)]
pub(super) struct Options {
    pub too_wide: bool,
    pub concurrency: Option<usize>,
    /// Escaped, one for each item.
    pub keys: Option<Vec<String>>,
    /// Without keys: the hash of each item, or 0. A tuple has none.
    pub contents: Vec<u32>,
    pub fail_fast: bool,
}

/// All of a fan-out that does not depend on its types.
pub(super) struct Fan<'c> {
    pub ctx: &'c mut Ctx,
    pub place: Place,
    pub width: usize,
    pub options: Options,
    pub limit: usize,
    reshaped: u64,
    fail_fast: Option<FailFast>,
    /// Each started branch's last fingerprint and link.
    ends: Vec<(Hash, Link)>,
    /// The rest of what the ended branches bring to the join.
    joined: Position,
    succeeded: usize,
    pub failures: Vec<(usize, Error)>,
    pub grant_used: bool,
    new_grant: Option<(usize, Arc<Grant>)>,
}

impl<'c> Fan<'c> {
    pub fn begin(ctx: &'c mut Ctx, key: Arc<str>, width: usize, options: Options) -> Result<Self> {
        let request = ctx.check_nesting().and_then(|()| options.request(width));
        let request = request.map_err(|error| error.at(&key)).inspect_err(|_| ctx.close())?;
        let (run, path) = (&ctx.run, &ctx.path);
        let place = Place { key, request, fingerprint: path.position.fingerprint };

        let (reshaped, is_known, started) = run.with_replay(|replay| {
            let (reshaped, is_known) = (replay.reshaped(&place), replay.mark(&place));
            (
                reshaped,
                is_known,
                options.fail_fast.then(|| replay.history.started(&place)).flatten(),
            )
        });
        let entry =
            Entry::FanOut { place: place.clone(), width: width as u64, phase: path.phase.clone() };
        if !is_known {
            run.journal.note_entry(&entry);
        }
        run.announce(0, || entry);

        let limit = match options.concurrency {
            _ if path.depth >= run.services.max_depth => 1,
            Some(limit) => limit,
            // With every branch started at once there would be nothing left to hold back.
            None if options.fail_fast => run.services.agents.size,
            None => usize::MAX,
        };
        Ok(Self {
            reshaped: path.position.reshaped.max(reshaped),
            fail_fast: options.fail_fast.then(|| FailFast::new(started, limit, width)),
            ends: Vec::with_capacity(width),
            joined: Position::default(),
            succeeded: 0,
            failures: Vec::new(),
            grant_used: false,
            new_grant: None,
            ctx,
            place,
            width,
            options,
            limit,
        })
    }

    pub fn has_more(&self, is_idle: bool) -> bool {
        let started = self.ends.len();
        started < self.width && self.fail_fast.as_ref().is_none_or(|it| it.allows(started, is_idle))
    }

    /// Whether it has started every branch that it is to, the end of the run aside.
    fn is_through(&self) -> bool {
        let started = self.ends.len();
        started == self.width || self.fail_fast.as_ref().is_some_and(|it| it.has_stopped(started))
    }

    pub fn has_started_all(&self) -> bool {
        self.is_through() || self.ctx.run.control.is_latched()
    }

    pub fn branch(&mut self, slot: Arc<BranchSlot>) -> (usize, Ctx) {
        let index = self.ends.len();
        let ctx = self.context(index, slot);
        self.ends.push((ctx.path.position.fingerprint, ctx.path.position.links.follows));
        if let Some(fail_fast) = &mut self.fail_fast {
            fail_fast.started(&self.ctx.run, &self.place, index + 1);
        }
        (index, ctx)
    }

    /// The context of the branch with this index.
    pub fn context(&self, index: usize, slot: Arc<BranchSlot>) -> Ctx {
        let outer = &self.ctx.path;
        let (key, before) =
            (self.options.keys.as_ref().map(|keys| &*keys[index]), outer.position.fingerprint);
        let fingerprint = match key {
            Some(key) => before.then(&[b"key", key.as_bytes()]),
            None => before.then(&[&(index as u64).to_le_bytes(), &self.place.request.0]),
        };
        let mut position = outer.position.branch(fingerprint, key);
        position.reshaped = self.reshaped;
        position.hold(self.options.contents.get(index).copied().unwrap_or_default());
        let mut path = Path {
            position,
            depth: outer.depth + 1,
            nesting: outer.nesting + 1,
            ..Path::clone(outer)
        };
        if let Some(rank) = path.rank.get_mut(outer.depth as usize) {
            *rank = index as u32;
        }
        Ctx::new(self.ctx.run.clone(), slot, path, Level::under(self.branch_key(index)))
    }

    /// Has the join follow this position too, though it is no branch's.
    pub fn follow(&mut self, position: &Position) {
        self.ends.push((Hash::default(), position.links.follows));
        self.joined.absorb(position);
    }

    fn branch_key(&self, index: usize) -> String {
        match &self.options.keys {
            Some(keys) => format!("{}/{}", self.place.key, keys[index]),
            None => format!("{}/{index}", self.place.key),
        }
    }

    /// Takes in a branch that has ended, and gives its error if it has one.
    pub fn end(&mut self, index: usize, slot: &BranchSlot, error: Option<&Error>) -> Result<()> {
        let (path, intact) = slot.take_left().unwrap_or_else(|| (Path::default(), Ok(())));
        let end = (path.position.fingerprint, path.position.links.follows);
        match self.ends.get_mut(index) {
            Some(started) => *started = end,
            // A race takes in only the branches that count, in order.
            None => self.ends.push(end),
        }
        self.joined.absorb(&path.position);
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
            if let Some(fail_fast) = &mut self.fail_fast {
                fail_fast.failed(&self.ctx.run, &self.place, self.ends.len());
            }
        }
        Err(error)
    }

    /// Links the branches into the outer path, and gives the error of those that never started.
    pub fn join(mut self) -> Result<Error> {
        let (run, path) = (self.ctx.run.clone(), &mut self.ctx.path);
        let position = &mut path.position;
        let ends: Vec<u8> = self.ends.iter().flat_map(|(fingerprint, _)| fingerprint.0).collect();
        position.fingerprint = position.fingerprint.then(&[&self.place.request.0, &ends]);
        position.absorb(&self.joined);
        // Nothing follows a fan-out that the end of the run has cut short.
        if !run.was_refused() {
            let ends = self.ends.iter().map(|(_, link)| *link).collect();
            position.joined(run.with_replay(|replay| replay.join(position.links.follows, ends)));
        }
        path.grant.take_if(|_| self.grant_used);
        path.grant = self.new_grant.take().map(|(_, grant)| grant).or(path.grant.take());
        self.ctx.close();

        self.failures.sort_by_key(|(index, _)| *index);
        let failures = self.failures.iter().map(|(_, error)| error);
        run.tally.lock().fan_out(&self.place.key, self.succeeded, self.width, failures);
        if run.was_refused() || !self.is_through() {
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
