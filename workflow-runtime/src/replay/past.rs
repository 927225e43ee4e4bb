//! The part of a record that must not be lost: effects, the outcomes that they rest on, and
//! failures. It finds them for their steps wherever those have moved, and finds the ones that no
//! step has come for.

use super::node::{Node, State};
use super::queues::{self, Queues};
use super::{Position, Replay, Wait, Wanted};
use crate::record::{Class, Link};
use crate::types::Key;
use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::ops::Bound;

/// Indexes of the nodes that were unclaimed at the attempt's first miss, each in recorded order.
#[derive(Default)]
pub(super) struct Past {
    outcomes: Queues<Lookup>,
    /// All unclaimed nodes, final or not, by what they follow.
    successors: Queues<Link>,
    /// The effects that a new one would wait for, by branch.
    effects: BTreeMap<String, VecDeque<usize>>,
    /// The entry of the first effect in each fan-out, by its key.
    fan_outs: Option<HashMap<String, u64>>,
    /// The joins that the run has gone on from, by their ends.
    joined: Option<HashSet<Link>>,
    /// For a link, the last one before it that is older than the latest edit.
    before_edit: HashMap<Link, Link>,
}

#[derive(PartialEq, Eq, Hash)]
enum Lookup {
    /// By a request's or the arguments' hash.
    Anywhere(u64),
    InBranch(u64, String),
    /// By name and branch.
    Named(String, String),
    /// Effects, by name and [item](crate::record::Links::item).
    OfItem(String, u64),
}

/// What a step can claim, given how its path stands to the run's revisions.
#[derive(Clone, Copy)]
struct Claimant<'a> {
    step: &'a crate::record::Step,
    /// Only effects that were placed after this entry make anything final.
    revised: u64,
}

impl Claimant<'_> {
    fn is_final(self, node: &Node) -> bool {
        match node.state {
            State::Failed => node.rested_by > 0 || node.is_decision(),
            _ if node.replaced => false,
            _ => node.rested_by > self.revised || (node.is_effect && node.placed > self.revised),
        }
    }

    fn owns(self, node: &Node) -> bool {
        // What a reading step would see depends on all that came before it.
        let goes_by_request = self.step.class != Class::Reading || node.class == Class::Pure;
        node.is_available()
            && node.has_arguments_of(self.step)
            && (!self.step.no_cache || node.read().is_some_and(|it| it.step.no_cache))
            && ((goes_by_request && node.place.request == self.step.place.request)
                || self.is_final(node)
                // A step that was inserted before it has only been let past.
                || (node.passed.is_some() && node.rested_by > self.revised))
    }

    fn hashes(self) -> [u64; 2] {
        [self.step.place.request.short(), self.step.arguments]
    }
}

impl Replay {
    fn claimant<'a>(&self, wanted: &Wanted<'a>) -> Claimant<'a> {
        Claimant { step: wanted.step, revised: self.history.revised.max(wanted.position.redone) }
    }

    pub(super) fn is_final(&mut self, index: usize, wanted: &Wanted) -> bool {
        self.past();
        self.claimant(wanted).is_final(self.node(index))
    }

    pub(super) fn find_at_own_key(&mut self, wanted: &Wanted) -> Option<usize> {
        self.past();
        let (claimant, place) = (self.claimant(wanted), &wanted.step.place);
        let is_own = |node: &Node| node.place.request == place.request && claimant.owns(node);
        self.at(&place.key).find(|(_, node)| is_own(node)).map(|(index, _)| index)
    }

    /// What the record has right after the step that this path last had; or else, the first in the
    /// step's own branch.
    pub(super) fn find_final_nearby(&mut self, wanted: &Wanted) -> Result<Option<usize>, Wait> {
        let (claimant, position) = (self.claimant(wanted), wanted.position);
        let (past, nodes) = self.past();
        if past.outcomes.is_empty() {
            return Ok(None);
        }
        // All branches of a fan-out begin at one link, which tells nothing of whose a node is.
        let next = past.successors.find(&position.links.follows, nodes, |node| {
            position.has_own_link && node.is_in_past && claimant.owns(node)
        });
        if next.is_some() {
            return Ok(next);
        }
        let branch = Key::new(&wanted.step.place.key).branch();
        let own = claimant.hashes().into_iter().find_map(|hash| {
            past.outcomes
                .find(&Lookup::InBranch(hash, branch.clone()), nodes, |it| claimant.owns(it))
        });
        // The item that had this index may be in another branch by now, and come for it from there.
        let waits = own.is_some() && position.unkeyed && wanted.waited < Wait::Replayed;
        if waits { Err(Wait::Replayed) } else { Ok(own) }
    }

    /// One in another branch, once that branch has had its turn. A `.key` ties it to its item.
    pub(super) fn find_final_elsewhere(&mut self, wanted: &Wanted) -> Result<Option<usize>, Wait> {
        let (claimant, item) = (self.claimant(wanted), wanted.position.links.item);
        // Other branches with its `once` key queue behind it, and so cannot have their turn first.
        let is_shifted = wanted.position.reshaped > 0 || self.is_displaced(&wanted.step.place);
        let before =
            if wanted.once.is_none() || is_shifted { u64::MAX } else { self.generation_start() };
        let (past, nodes) = self.past();
        let fits = |node: &Node| {
            let is_same_item = node.links.item == item || node.links.item == 0 || item == 0;
            let may_move = !node.held && node.class != Class::Value && node.placed <= before;
            claimant.owns(node) && is_same_item && may_move
        };
        let mut hashes = claimant.hashes().into_iter();
        match hashes.find_map(|hash| past.outcomes.find(&Lookup::Anywhere(hash), nodes, fits)) {
            Some(_) if wanted.waited == Wait::No => Err(Wait::Replayed),
            Some(_) if wanted.waited < Wait::Idle => Err(Wait::Idle),
            own => Ok(own),
        }
    }

    /// An unclaimed outcome that may be this step's, from before a change that no rule replays.
    pub(super) fn find_changed(&mut self, wanted: &Wanted) -> Option<usize> {
        if !self.has_unclaimed() {
            return None;
        }
        let (claimant, step) = (self.claimant(wanted), wanted.step);
        let (item, code_changed) = (wanted.position.links.item, self.history.code_changed);
        let renamed = self.find_renamed(wanted);
        let reached = self.orders.reached.clone();
        let (past, nodes) = self.past();
        if past.outcomes.is_empty() {
            return None;
        }
        let has_written = |node: &Node| step.class.writes() && node.has_written();
        let counts = |node: &Node| {
            // A changed action is simply put to a person anew, unless the run has acted on the old one.
            let is_open = node.is_approval && node.rested_by == 0;
            let is_gone = node.replaced && node.passed != Some(false);
            let is_anothers = reached.contains(&node.id) && !node.has_arguments_of(step);
            node.is_beside(step)
                && !(is_gone || is_open || is_anothers)
                && (has_written(node) || claimant.is_final(node))
        };
        // The same call: with another definition in a revision, or under a `.key` that an edit changed.
        let same = claimant.hashes().into_iter().find_map(|hash| {
            past.outcomes.find(&Lookup::Anywhere(hash), nodes, |node| {
                let may_be_own = node.links.item == item || node.placed < code_changed;
                has_written(node) && may_be_own && !(node.is_superseded() || node.held)
            })
        });
        let named = Lookup::Named(step.name.to_string(), Key::new(&step.place.key).branch());
        let in_branch = past.outcomes.find(&named, nodes, counts);
        let is_same = |index: &usize| nodes[*index].has_arguments_of(step);
        in_branch.filter(is_same).or(same).or(in_branch).or(renamed)
    }

    /// A `once` step of earlier code that has this one's key under another name.
    fn find_renamed(&mut self, wanted: &Wanted) -> Option<usize> {
        let (key, edit) = (wanted.step.once.as_ref()?, self.generation_start());
        let (past, nodes) = self.past();
        let failure = past.successors.find(&wanted.position.links.follows, nodes, |node| {
            let has_key = node.read().is_some_and(|it| it.step.once.as_ref() == Some(key));
            let stands = node.state == State::Failed && node.rested_by > 0 && !node.replaced;
            has_key && stands && node.placed < edit
        });
        let by_name = self.history.once.get(key).into_iter().flat_map(|it| it.values());
        let indexes = by_name.filter_map(|once| self.history.index_of(once.entry()));
        let is_left =
            |node: &Node| !(node.claimed || node.retired || node.replaced || self.is_current(node));
        failure.or(indexes.filter(|&index| is_left(self.node(index))).min())
    }

    /// A recorded effect on the step's path that the run has not come to, other than its `own` entry.
    pub(super) fn find_unreached(&mut self, wanted: &Wanted, own: u64) -> Option<usize> {
        if !self.has_unclaimed() || self.past().0.effects.is_empty() {
            return None;
        }
        let (claimant, step, item) =
            (self.claimant(wanted), wanted.step, wanted.position.links.item);
        let (key, code_changed) = (Key::new(&step.place.key), self.history.code_changed);
        let known = key.fan_outs().last().and_then(|it| Some((it, self.first_effect_in(it)?)));
        let counts = |node: &Node| {
            // With the same code, what follows a fan-out's join is not missed by a new item in it.
            let is_after_join = node.placed > code_changed
                && known.is_some_and(|(fan_out, first)| {
                    node.id > first && !Key::new(&node.place.key).is_under(fan_out)
                });
            let binds = claimant.is_final(node) || (step.class.writes() && node.class.is_step());
            binds && node.is_beside(step) && !(node.replaced || is_after_join || node.id == own)
        };
        let was_here = self.at(&step.place.key).any(|(_, node)| node.is_forgotten(step));
        let (branch, (past, nodes)) = (key.branch(), self.past());
        let mut found = past.first_effect(&branch, true, nodes, counts);
        if item == 0 && known.is_none() {
            // The fan-out is new, and may stand for an effect of the branches around it.
            let mut outer = branch.rmatch_indices('/').skip(1).map(|(at, _)| at + 1).chain([0]);
            found = found.or_else(|| {
                outer.find_map(|end| past.first_effect(&branch[..end], false, nodes, counts))
            });
        }
        // An edit may have both moved a step to a sibling branch and changed its arguments.
        let edited =
            |node: &Node| !was_here && node.placed < code_changed && !node.held && counts(node);
        found.or_else(|| {
            past.outcomes.find(&Lookup::OfItem(step.name.to_string(), item), nodes, edited)
        })
    }

    fn first_effect_in(&mut self, fan_out: &str) -> Option<u64> {
        let (past, nodes) = self.past();
        let around = |node: &Node| {
            Vec::from_iter(Key::new(&node.place.key).fan_outs().map(|key| (key.into(), node.id)))
        };
        let all = || nodes.iter().rev().filter(|it| it.is_effect).flat_map(around).collect();
        past.fan_outs.get_or_insert_with(all).get(fan_out).copied()
    }

    /// Whether the list that the step works on may have changed since the node at `index`, in a
    /// fan-out without `.key` or in a loop.
    pub(super) fn may_be_another_item(&self, index: usize, wanted: &Wanted) -> bool {
        let (position, node) = (wanted.position, self.node(index));
        let has_new_data = node.placed < self.history.input_changed.max(position.redone);
        let in_fan_out = position.unkeyed
            && [&wanted.step.place, &node.place]
                .iter()
                .all(|it| !Key::new(&it.key).branch().is_empty());
        let is_revisited =
            |key: &str| Key::new(key).segments().any(|it| !it.is_branch && it.name.contains('.'));
        let in_loop = || {
            // A script's calls are numbered as they come, so there only the name shows a loop.
            let mut near = index.saturating_sub(64)..self.history.nodes.len().min(index + 64);
            let is_other_pass = |it: usize| {
                it != index && self.node(it).is_effect && self.is_namesake(it, wanted.step)
            };
            if node.place.key.contains('~') && near.any(is_other_pass) {
                return true;
            }
            let site = Key::new(&node.place.key).site();
            let later = self.history.nodes[index..].iter().filter(|it| it.is_effect && !it.retired);
            later
                .take(64)
                .any(|it| is_revisited(&it.place.key) && Key::new(&it.place.key).site() == site)
        };
        node.class.is_step()
            && ((in_fan_out && (has_new_data || node.placed < position.reshaped))
                || (has_new_data && in_loop()))
    }

    /// The path has come to the node at `index` by another way than the recorded one. What it has
    /// left out is behind it, and must not be taken for a later step with changed arguments.
    pub(super) fn release_skipped(&mut self, index: usize) {
        let (mut link, branch) =
            (self.node(index).links.follows, Key::new(&self.node(index).place.key).branch());
        self.past();
        while let Some(skipped) = self.history.index_of(link) {
            let node = self.node(skipped);
            if node.claimed || node.replaced || Key::new(&node.place.key).branch() != branch {
                break;
            }
            link = node.links.follows;
            if node.is_effect {
                break;
            } else if node.is_in_past && node.is_completed() {
                self.release(skipped);
            } else if !node.is_in_past {
                break;
            }
        }
    }

    /// Whether an earlier attempt went on from this position without a `patched` at `key`.
    pub fn has_passed(&mut self, position: &Position, key: &str) -> bool {
        let link = self.last_before_edit(position.last_recorded);
        let (branch, completed) = (Key::new(key).branch(), self.history.completed);
        let is_here = |key: &str| Key::new(key).branch().starts_with(&branch);
        let mut questions = self.history.questions.values();
        if questions.any(|it| it.links.follows == link && !it.claimed && is_here(&it.key)) {
            return true;
        }
        let (past, nodes) = self.past();
        let is_ahead =
            |node: &Node| is_here(&node.place.key) && (node.is_available() || !node.replaced);
        let goes_on = past.successors.find(&link, nodes, is_ahead).is_some();
        let recorded = self.history.entry_of(link);
        // A branch that a failure ended was joined too, without having come to its last line.
        let failed = self
            .history
            .index_of(link)
            .is_some_and(|index| self.node(index).retired && !self.node(index).is_completed());
        goes_on
            || (position.has_own_link && !failed && (recorded < completed || self.was_joined(link)))
    }

    /// The entry of a step that was cut off, where an edit has shifted its key.
    pub(super) fn find_cut_off(&mut self, wanted: &Wanted) -> Option<usize> {
        let (step, link) = (wanted.step, wanted.position.last_recorded);
        let branch = Key::new(&step.place.key).branch();
        let (past, nodes) = self.past();
        past.successors.find(&link, nodes, |node| {
            node.is_forgotten(step)
                && !node.replaced
                && Key::new(&node.place.key).branch() == branch
        })
    }

    /// Steps that were inserted by the latest edit say nothing of how far the old code had come.
    fn last_before_edit(&mut self, from: Link) -> Link {
        let edit = self.generation_start();
        if let Some(known) = self.past().0.before_edit.get(&from) {
            return *known;
        }
        let mut link = from;
        // Each link is older than the one after it, unless steps have changed places.
        for _ in 0..self.history.nodes.len() + self.history.joins.len() {
            if edit == 0 || self.history.entry_of(link) < edit {
                break;
            }
            link = self.history.before(link).next().unwrap_or_default();
        }
        *self.past().0.before_edit.entry(from).or_insert(link)
    }

    fn was_joined(&mut self, end: Link) -> bool {
        let history = &self.history;
        let all = || {
            let steps = history.nodes.iter().filter(|node| !node.retired).map(|node| node.links);
            let next = steps.chain(history.questions.values().map(|it| it.links));
            let followed: HashSet<_> = next.map(|links| links.follows).collect();
            let joins = followed.iter().filter_map(|link| history.joins.get(link));
            joins.flat_map(|join| join.ends.iter().copied()).collect()
        };
        self.past.as_mut().is_some_and(|past| past.joined.get_or_insert_with(all).contains(&end))
    }

    /// Takes back a claim that no step has made itself. Nothing waits for that outcome any more.
    pub(super) fn give_back(&mut self, index: usize) {
        let node = &mut self.history.nodes[index];
        (node.claimed, node.moved) = (false, false);
        self.claims -= 1;
        self.release(index);
        if let Some(past) = &mut self.past {
            past.take_in(&mut self.history, index);
        }
    }

    /// The index, which is built on first use, and the nodes.
    pub(super) fn past(&mut self) -> (&mut Past, &[Node]) {
        let history = &mut self.history;
        (self.past.get_or_insert_with(|| Past::of(history)), &history.nodes)
    }
}

impl Past {
    fn of(history: &mut super::History) -> Self {
        history.trace_effects();
        let mut past = Self::default();
        let mut left =
            Vec::from_iter((0..history.nodes.len()).filter(|&it| !history.nodes[it].claimed));
        left.sort_by_key(|&index| history.nodes[index].placed);
        left.into_iter().for_each(|index| past.take_in(history, index));
        past
    }

    fn take_in(&mut self, history: &mut super::History, index: usize) {
        let node = &mut history.nodes[index];
        if node.retired || node.class == Class::Mark {
            return;
        }
        self.successors.push(node.links.follows, index);
        node.is_in_past = match node.state {
            State::Completed => {
                node.is_effect || node.class == Class::Gate || node.rested_by > history.revised
            }
            State::Failed | State::InDoubt => true,
            State::None => node.is_effect,
        };
        if node.is_in_past {
            self.add(index, &history.nodes[index], history.name(index));
        }
    }

    fn add(&mut self, index: usize, node: &Node, name: &str) {
        let branch = Key::new(&node.place.key).branch();
        let hash = if node.arguments == 0 { node.place.request.short() } else { node.arguments };
        self.outcomes.push(Lookup::Anywhere(hash), index);
        self.outcomes.push(Lookup::InBranch(hash, branch.clone()), index);
        self.outcomes.push(Lookup::Named(name.into(), branch.clone()), index);
        // An approval holds nothing up by itself: the step that it covered does.
        let is_done = node.state != State::Failed || node.is_decision();
        if node.is_effect && is_done && !node.is_approval {
            self.outcomes.push(Lookup::OfItem(name.into(), node.links.item), index);
            self.effects.entry(branch).or_default().push_back(index);
        }
    }

    /// The first effect that counts in `branch`, or with `nested` also in the branches inside it.
    fn first_effect(
        &mut self,
        branch: &str,
        nested: bool,
        nodes: &[Node],
        counts: impl Fn(&Node) -> bool,
    ) -> Option<usize> {
        let from = self.effects.range_mut::<str, _>((Bound::Included(branch), Bound::Unbounded));
        let (mut found, mut emptied) = (None, Vec::new());
        for (name, queue) in
            from.take_while(|it| it.0 == branch || (nested && it.0.starts_with(branch)))
        {
            while queue.pop_front_if(|index| nodes[*index].replaced).is_some() {}
            found = queues::first(queue, nodes, &counts);
            if found.is_some() {
                break;
            }
            emptied.extend(queue.is_empty().then(|| name.clone()));
        }
        for name in emptied {
            self.effects.remove(&name);
        }
        found
    }
}
