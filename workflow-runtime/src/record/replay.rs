//! The replay rules: which recorded outcome, if any, belongs to a step.
//!
//! The same history always leads unchanged code to the same next construct. So a fingerprint that
//! the record shows leading somewhere else proves an edit, and only then may any answer move to
//! any step with its request. Without that proof a new outcome can still shift a list, so an
//! answer may also move once its own key has been passed, or between the branches and visits of
//! its own site when the step that wants it may have been displaced and its own step's history
//! has changed too.

use super::load::History;
use super::node::{ByKey, Leads, Node};
use super::pools::{Pool, Pools};
use super::{Class, Entry, Finished, Hash, Journal, Place, Step};
use crate::{Why, ctx::keys};
use std::collections::HashSet;
use std::{cmp::Reverse, sync::Arc};

pub(crate) struct Replay {
    pub history: History,
    /// Whether failures replay as they were, as when a waiting run wakes.
    keep_failures: bool,
    by_key: ByKey,
    /// The fingerprints that led somewhere in this generation. Like `pools`, built on a miss.
    leads: Option<Leads>,
    pools: Option<Pools>,
    diverged: bool,
    /// The number of this attempt's first entry.
    pub began: u64,
    code_seen: HashSet<u128>,
    misses_blamed_on_damage: usize,
    /// Rises while branches are still finding their own answers.
    pub progress: u64,
    /// How often it has stood still while a step waited to look elsewhere.
    pub lulls: u64,
}

/// A step in search of its outcome.
pub(crate) struct Wanted<'a> {
    pub step: &'a Step,
    /// Whether its own failure is an outcome to replay.
    pub keep_failure: bool,
    /// Whether a fan-out around it has another width than it had.
    pub resized: bool,
    /// Whether every step that the record leads to has taken its own answer already.
    pub unrecorded: bool,
}

/// A recorded outcome, and the number of its entry.
#[derive(Clone)]
pub(crate) struct Recorded(pub u64, pub Arc<Finished>);

pub(crate) enum Found {
    Outcome(Recorded),
    /// Not at this key, but the same was asked elsewhere: let the other branches take what is
    /// theirs, then call [`Replay::find_moved`].
    MaybeMoved,
    /// A writing step that completed, in other circumstances.
    Wrote(Recorded, Why),
    Nothing(Why),
}

impl Replay {
    pub fn new(mut history: History, began: u64, keep_failures: bool) -> Self {
        let by_key = ByKey::new(&mut history.nodes);
        let (leads, pools, diverged, code_seen, misses_blamed_on_damage, progress, lulls) =
            Default::default();
        Self {
            history,
            keep_failures,
            by_key,
            leads,
            pools,
            diverged,
            began,
            code_seen,
            misses_blamed_on_damage,
            progress,
            lulls,
        }
    }

    /// Frees the record of an attempt that has ended.
    pub fn forget(&mut self) {
        let unreadable = std::mem::take(&mut self.history.unreadable);
        *self = Self::new(History::default(), self.began, false);
        self.history.unreadable = unreadable;
    }

    /// Notes which code a workflow has, the first time that this attempt enters it.
    pub fn enter(&mut self, name: &str, digest: u128, journal: &Journal) {
        if self.code_seen.insert(digest) {
            let request = Hash::of_bytes(&digest.to_le_bytes());
            self.declare(&format!("#code {name}"), request, journal);
        }
    }

    /// Notes something that stays the same for as long as nothing is edited.
    pub fn declare(&mut self, key: &str, request: Hash, journal: &Journal) {
        let place = Place { key: key.into(), request, after: Hash::of_bytes(key.as_bytes()) };
        if !self.mark(&place, journal) {
            journal.note_entry(&Entry::Mark(place));
        }
    }

    /// Whether the record has this mark already.
    pub fn mark(&mut self, place: &Place, journal: &Journal) -> bool {
        self.observe(place, journal);
        let known = |(_, it): &(usize, &Node)| it.class == Class::Mark && it.place == *place;
        let known = self.at(&place.key).find(known).map(|(index, _)| index);
        known.inspect(|&index| self.claim(index, place, journal)).is_some()
    }

    /// Whether something else was asked at this key.
    pub fn is_displaced(&self, place: &Place) -> bool {
        self.at(&place.key).any(|(_, node)| node.place.request != place.request)
    }

    /// Looks for proof of an edit in the fact that this history has led to `place`.
    pub fn observe(&mut self, place: &Place, journal: &Journal) {
        let known = |node: &Node| node.place == *place && self.is_current(node);
        if self.diverged || self.by_key.is_empty() || self.at(&place.key).any(|it| known(it.1)) {
            return;
        }
        let start = self.generation_start();
        let nodes = &self.history.nodes;
        let leads = self.leads.get_or_insert_with(|| Leads::new(nodes, start..self.began));
        if leads.contains(place.after, nodes) {
            self.diverge(journal);
        }
    }

    pub fn find(&mut self, wanted: &Wanted<'_>, journal: &Journal) -> Found {
        let Step { place, class, no_cache, .. } = wanted.step;
        self.observe(place, journal);
        if *no_cache {
            return Found::Nothing(Why::NoCache);
        }
        let anywhere = matches!(class, Class::Pure | Class::Value | Class::Emit | Class::Gate);
        let fits = |node: &Node| {
            // A reading call that was recorded as pure used none of its tools.
            let unaided = (node.class, *class) == (Class::Pure, Class::Reading);
            (node.class == *class || unaided)
                && node.place.request == place.request
                && (anywhere || unaided || node.place.after == place.after)
                && !(node.claimed || node.retired || node.replaced)
        };
        let own = self.at(&place.key).find(|(_, it)| {
            fits(it) && (it.is_completed() || self.failure_stands(it, wanted.keep_failure))
        });
        let own =
            own.map(|(index, _)| index).map(|index| self.earlier_twin(index).unwrap_or(index));
        if own.is_none() && *class == Class::Writing {
            // It is this step's to keep or redo, so a sibling with the same request is not asked.
            let here = self
                .at(&place.key)
                .find(|(_, it)| it.place.request == place.request && it.has_written());
            if let Some(index) = here.map(|(index, _)| index) {
                self.history.nodes[index].held = true;
            }
        }
        self.pass(&place.key, own);
        match own {
            Some(index) => self.take(index, place, journal),
            None if self.by_key.is_empty() => Found::Nothing(self.why(place)),
            None if *class == Class::Writing || self.first(Pool::Any(place.request)).is_some() => {
                Found::MaybeMoved
            }
            None => Found::Nothing(self.why(place)),
        }
    }

    /// The failure that a `once` step had here when the run began to wait.
    pub fn find_failure(&mut self, place: &Place, journal: &Journal) -> Option<Recorded> {
        let fits =
            |node: &Node| node.place == *place && !node.retired && self.failure_stands(node, false);
        let (index, _) = self.at(&place.key).find(|(_, node)| fits(node))?;
        match self.take(index, place, journal) {
            Found::Outcome(recorded) => Some(recorded),
            _ => None,
        }
    }

    /// A wake replays only the failures that the waiting attempt had. It was retrying older ones.
    fn failure_stands(&self, node: &Node, asked: bool) -> bool {
        let error = node.read().and_then(|it| it.outcome.as_ref().err());
        let asked = asked && error.is_some_and(|it| it.kind() != crate::ErrorKind::Invalid);
        (asked || (self.keep_failures && node.placed > self.history.began_before))
            && error.is_some_and(|error| !error.kind().is_run_fatal())
    }

    pub fn find_moved(&mut self, wanted: &Wanted<'_>, journal: &Journal) -> Found {
        let Step { place, class, name, .. } = wanted.step;
        let branches = keys::branches(&place.key);
        let mut twin = self.first(Pool::FreeIn(place.request, branches.clone()));
        // Another branch's clock reading or deadline would be stale here.
        if *class != Class::Value {
            twin = twin.or_else(|| self.first(Pool::Free(place.request)));
            // Numbering as it runs shifts without a trace, and a writing step must not be missed.
            let unseen = *class == Class::Writing || place.key.contains('~');
            if twin.is_none() && (unseen || wanted.resized || self.is_displaced(place)) {
                twin = self.shifted_twin(place);
            }
            if twin.is_none() && wanted.unrecorded {
                twin = self.first(Pool::Any(place.request));
            }
        }
        if *class != Class::Writing {
            return match twin {
                Some(index) => self.take(index, place, journal),
                None => Found::Nothing(self.why(place)),
            };
        }

        let written = || self.at(&place.key).filter(|(_, node)| node.has_written());
        let here = written().next().map(|(index, _)| index);
        let held = written().find(|(_, node)| node.held).map(|(index, _)| index);
        let (earlier, why) = match held.or(twin) {
            Some(index) => (Some(index), Why::EarlierChanged),
            None => {
                let moved = || self.first(Pool::Writer(name.to_string(), branches));
                (here.or_else(moved), Why::RequestChanged)
            }
        };
        match earlier.and_then(|index| self.recorded(index)) {
            Some(recorded) => Found::Wrote(recorded, why),
            None => Found::Nothing(self.why(place)),
        }
    }

    /// Whether a person asked for the entry `id`, wanted at `key`, to be run again.
    pub fn is_redone(&self, key: &str, id: u64, exactly: bool) -> bool {
        self.history.redo.iter().any(|(redo, asked)| {
            id < *asked && if exactly { key == redo } else { keys::is_under(key, redo) }
        })
    }

    /// Makes the entry `id` the outcome of `place`. Gives false if another step has it.
    pub fn adopt(&mut self, id: u64, place: &Place, journal: &Journal) -> bool {
        let index = self.history.index_of(id).filter(|&index| !self.history.nodes[index].claimed);
        index.inspect(|&index| self.claim(index, place, journal)).is_some()
    }

    /// Gives `place` the writing step `earlier`, as a person has asked. Gives false if it has to
    /// stay as it is, for its own request or for a step that has it, and a copy must do.
    pub fn keep(&mut self, earlier: &Recorded, place: &Place, journal: &Journal) -> bool {
        let node = self.history.index_of(earlier.0).map(|index| &self.history.nodes[index]);
        if node.is_some_and(|node| node.place.request == place.request) {
            return self.adopt(earlier.0, place, journal);
        }
        self.overrule(earlier, place, journal);
        false
    }

    pub fn retire(&mut self, id: u64, journal: &Journal) {
        if let Some(index) = self.history.index_of(id) {
            let node = &mut self.history.nodes[index];
            (node.claimed, node.retired) = (true, true);
        }
        journal.note_entry(&Entry::Retired { entry: id });
    }

    /// A person has let `place` run although the writing step `earlier` completed.
    pub fn overrule(&mut self, earlier: &Recorded, place: &Place, journal: &Journal) {
        let Some(index) = self.history.index_of(earlier.0) else { return };
        let node = &mut self.history.nodes[index];
        // Another step may have been asked about it too, and have kept it.
        if node.claimed && node.place != *place {
            return;
        }
        if node.place.request == place.request {
            return self.retire(earlier.0, journal);
        }
        node.replaced = true;
        journal.note_entry(&Entry::Replaced { entry: earlier.0 });
    }

    /// Whether the entry `id` comes from other code and no step of this attempt has taken it.
    pub fn is_left_over(&self, id: u64) -> bool {
        let node = self.history.index_of(id).map(|index| &self.history.nodes[index]);
        node.is_some_and(|node| {
            !(node.claimed || node.retired || node.replaced || self.is_current(node))
        })
    }

    /// The last answer given at a key, to whatever request.
    pub fn last_answer(&self, key: &str) -> Option<Recorded> {
        self.at(key).find(|(_, node)| node.is_completed()).and_then(|it| self.recorded(it.0))
    }

    /// Whether damage may have taken the result of a step with effects.
    pub fn may_have_lost(&self, place: &Place) -> bool {
        // Such a step has two entries, so a single loss leaves the other in sight.
        let alike = |other: &Place| other.key == place.key || other.request == place.request;
        match self.history.unreadable[..] {
            [] => false,
            [lost] => {
                let mut before = self.history.nodes.iter().take_while(|node| node.id < lost);
                before.any(|node| node.is_unfinished() && alike(&node.place))
            }
            _ => true,
        }
    }

    pub fn why(&mut self, place: &Place) -> Why {
        let same = self.at(&place.key).find(|(_, node)| node.place.request == place.request);
        let why = match same.map(|(_, node)| (node, node.read())) {
            Some((node, _)) if node.retired => Why::Redo,
            Some((node, _)) if node.is_completed() => Why::EarlierChanged,
            Some((_, Some(finished))) => match &finished.outcome {
                Err(error) if !error.kind().is_run_fatal() => Why::FailedBefore,
                Err(_) => Why::Interrupted,
                // It was marked `no_cache` then.
                Ok(_) => Why::RequestChanged,
            },
            Some((node, None)) if self.history.unreadable.last() > Some(&node.id) => {
                Why::Unreadable
            }
            Some((_, None)) => Why::Interrupted,
            None if self.is_displaced(place) => Why::RequestChanged,
            None => Why::New,
        };
        let unexplained = self.misses_blamed_on_damage < self.history.unreadable.len();
        if unexplained && matches!(why, Why::New | Why::Unreadable) {
            self.misses_blamed_on_damage += 1;
            return Why::Unreadable;
        }
        why
    }

    /// The nodes that stand at a key, newest first.
    fn at(&self, key: &str) -> impl Iterator<Item = (usize, &Node)> + use<'_> {
        self.by_key.at(key, &self.history.nodes)
    }

    fn generation_start(&self) -> u64 {
        self.history.generations.last().copied().unwrap_or(0)
    }

    fn generation(&self, node: &Node) -> usize {
        self.history.generations.partition_point(|&start| start < node.placed)
    }

    fn is_current(&self, node: &Node) -> bool {
        node.placed > self.generation_start()
    }

    /// Starts a generation with this attempt, and carries into it what the attempt has taken.
    fn diverge(&mut self, journal: &Journal) {
        self.diverged = true;
        self.history.generations.push(self.began);
        self.history.redo.retain(|(_, asked)| *asked > self.began);
        (self.leads, self.pools) = (None, None);
        journal.note(|batch| {
            batch.append(&Entry::Diverged);
            for node in self
                .history
                .nodes
                .iter_mut()
                .filter(|it| it.claimed && !it.retired && it.placed < self.began)
            {
                node.placed =
                    batch.append(&Entry::Moved { entry: node.id, to: node.place.clone() });
            }
        });
    }

    /// After an edit, equal requests in one branch keep their order, wherever their keys went.
    fn earlier_twin(&mut self, index: usize) -> Option<usize> {
        let node = &self.history.nodes[index];
        if self.is_current(node) || node.class == Class::Writing || !node.is_completed() {
            return None;
        }
        let twin = self.first(Pool::FreeIn(node.place.request, keys::branches(&node.place.key)))?;
        let generation = |index: usize| self.generation(&self.history.nodes[index]);
        (generation(twin) == generation(index)).then_some(twin)
    }

    /// An answer that a shifted list may have left in another branch or visit of this site. Its own
    /// step must not be able to come for it with an unchanged history, so it lies either further
    /// along this branch, or under a fan-out that has changed since it was given.
    fn shifted_twin(&mut self, place: &Place) -> Option<usize> {
        let unanswered = |node: &Node| !node.is_completed();
        let last = self.at(&place.key).next().map(|(_, node)| node);
        if last.is_some_and(|node| node.place.request == place.request && unanswered(node)) {
            return None;
        }
        let site = keys::site(&place.key);
        keys::fan_outs(&place.key).chain([&*place.key]).find_map(|key| {
            let mark = self.at(key).find(|(_, node)| node.claimed && node.class == Class::Mark);
            let changed = mark.map_or(u64::MAX, |(_, node)| node.placed);
            let twin = self.first(Pool::Site(place.request, site.clone(), keys::branches(key)));
            twin.filter(|&index| self.history.nodes[index].placed < changed)
        })
    }

    /// This attempt has been to `key`, so the answers there that it left are free.
    fn pass(&mut self, key: &str, taken: Option<usize>) {
        let left = |(index, node): &(usize, &Node)| {
            Some(*index) != taken && !node.claimed && self.is_current(node)
        };
        for index in self.at(key).filter(left).map(|(index, _)| index).collect::<Vec<_>>() {
            self.history.nodes[index].orphaned = true;
            if let Some(pools) = &mut self.pools {
                pools.free(index, &self.history.nodes[index]);
            }
        }
    }

    fn first(&mut self, pool: Pool) -> Option<usize> {
        let mut pools = self.pools.take().unwrap_or_else(|| {
            let mut nodes: Vec<_> = self.history.nodes.iter().enumerate().collect();
            nodes.retain(|(_, node)| !node.claimed);
            nodes.sort_by_key(|(_, node)| (Reverse(self.generation(node)), node.placed));
            let mut pools = Pools::default();
            for (index, node) in nodes {
                pools.add(index, node);
                if node.orphaned || !self.is_current(node) {
                    pools.free(index, node);
                }
            }
            pools
        });
        let first = pools.first(&pool, &self.history.nodes);
        self.pools = Some(pools);
        first
    }

    fn recorded(&self, index: usize) -> Option<Recorded> {
        Some(Recorded(self.history.nodes[index].id, self.history.finished(index)?))
    }

    fn take(&mut self, index: usize, place: &Place, journal: &Journal) -> Found {
        match self.recorded(index) {
            Some(recorded) if !self.is_redone(&place.key, recorded.0, false) => {
                self.claim(index, place, journal);
                Found::Outcome(recorded)
            }
            _ => {
                self.retire(self.history.nodes[index].id, journal);
                Found::Nothing(Why::Redo)
            }
        }
    }

    fn claim(&mut self, index: usize, place: &Place, journal: &Journal) {
        let current = self.is_current(&self.history.nodes[index]);
        // A failure must show that this attempt had it, and a mark since when it has held.
        let dated = match &self.history.nodes[index] {
            Node { class: Class::Mark, .. } => {
                self.at(&place.key).next().is_none_or(|(newest, _)| newest != index)
            }
            node => !node.is_completed(),
        };
        let node = &mut self.history.nodes[index];
        node.claimed = true;
        self.progress += 1;
        if !current || dated || node.place != *place {
            // The node stays in its old key's chain, where it shows what was asked there.
            journal.note(|batch| {
                node.placed = batch.append(&Entry::Moved { entry: node.id, to: place.clone() });
            });
        }
    }
}
