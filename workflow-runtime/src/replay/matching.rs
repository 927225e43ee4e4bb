//! Which recorded outcome is a step's own, and claiming it.

use super::node::{Node, State};
use super::{Once, Replay, Wait, Wanted};
use crate::record::{Class, Entry, Links, Place, Step};
use crate::types::{Key, Why};
use std::{mem, sync::Arc};

/// What a step may take if its outcome is not in its place. Where the record explains why it has
/// none, what is alike elsewhere is another step's.
enum Reach {
    /// It is `no_cache`, and so has left nothing.
    Nothing,
    /// It has turns to go on from, has lost a race and may never have begun, or its entry may be a
    /// damaged one.
    OwnKey,
    /// It is being retried, and the failure of a step like it stands.
    Answers,
    All,
}

impl Replay {
    /// The index of the step's own outcome. The error says how long it must first let other
    /// branches claim theirs.
    pub(super) fn find(&mut self, wanted: &Wanted) -> Result<Option<usize>, Wait> {
        self.observe(wanted.step);
        // The step has come to its own doubt, so no later one waits for that as an unreached effect.
        if let Some(Once::InDoubt { entry, .. }) = wanted.once.and_then(|facts| facts.own.as_ref())
            && let Some(index) = self.history.index_of(*entry)
        {
            let node = &mut self.history.nodes[index];
            node.replaced |= node.state == State::InDoubt;
        }
        if !self.has_unclaimed() {
            return Ok(None);
        }
        if let Some(own) = self.find_in_place(wanted) {
            return Ok(Some(own));
        }
        match self.reach(wanted) {
            Reach::Nothing => Ok(None),
            Reach::OwnKey => {
                let own = self.find_at_own_key(wanted);
                // Unchanged code would have come to the step of the damaged entry before this one.
                let skips_damage =
                    own.map(|own| self.node(own).links.follows).is_some_and(|link| {
                        let own_link = self.history.entry_of(wanted.position.links.follows);
                        own_link < link && self.history.unreadable.binary_search(&link).is_ok()
                    });
                if skips_damage && !self.diverged {
                    self.diverge();
                }
                Ok(own)
            }
            Reach::Answers => {
                Ok(self.find_shifted(wanted)?.filter(|&it| self.node(it).is_completed()))
            }
            Reach::All => self.find_shifted(wanted),
        }
    }

    fn reach(&self, wanted: &Wanted) -> Reach {
        let step = wanted.step;
        let last = self.at(&step.place.key).next().map(|(_, node)| node);
        let is_damaged = || self.history.generations.is_empty() && self.may_have_lost(wanted);
        match last {
            Some(it) if step.no_cache && self.is_current(it) && it.is_forgotten(step) => {
                Reach::Nothing
            }
            _ if wanted.has_lost || is_damaged() || self.has_session_in_place(wanted) => {
                Reach::OwnKey
            }
            Some(it) if it.retried && it.has_arguments_of(step) => Reach::Answers,
            _ => Reach::All,
        }
    }

    /// Something has changed, or the record ends here. The nearest candidate wins.
    fn find_shifted(&mut self, wanted: &Wanted) -> Result<Option<usize>, Wait> {
        match (self.find_final_nearby(wanted)?, self.find_at_key(wanted)) {
            // A later call's failure does not displace the answer that this very call got.
            (Some(near), Some(own))
                if !self.node(near).is_completed() && self.is_current(self.node(own)) =>
            {
                return Ok(Some(own));
            }
            (Some(own), _) | (None, Some(own)) => return Ok(Some(own)),
            (None, None) => {}
        }
        self.free_answers_at(&wanted.step.place.key);
        match self.find_final_elsewhere(wanted)? {
            Some(own) => Ok(Some(own)),
            None => self.find_moved(wanted),
        }
    }

    /// An outcome at the step's key that the same history led to.
    fn find_in_place(&mut self, wanted: &Wanted) -> Option<usize> {
        let place = &wanted.step.place;
        let (index, node) = self.at(&place.key).find(|(_, node)| {
            node.is_available()
                && node.place.fingerprint == place.fingerprint
                && node.has_arguments_of(wanted.step)
        })?;
        (node.place.request == place.request || self.is_final(index, wanted)).then_some(index)
    }

    /// Makes the node at `index` this attempt's, at `place`.
    pub(super) fn claim(&mut self, index: usize, place: &Place, links: Option<Links>) {
        let node = self.node(index);
        // A mark shows since when it has held, so one that has been covered is placed anew.
        let is_covered = node.class == Class::Mark
            && self.at(&place.key).next().is_none_or(|(newest, _)| newest != index);
        let is_relinked = node.has_links && links.is_some_and(|links| links != node.links);
        let moves = !self.is_current(node)
            || is_covered
            || is_relinked
            || node.replaced
            || node.place != *place;
        let (entry, may_skip) = (node.id, is_relinked || (moves && !node.has_links));
        if moves {
            self.entries.push(Entry::Moved { entry, to: place.clone(), links });
        }
        // Another call with its `once` key says nothing of the path of the one that executed it.
        let is_stand_in = self.node(index).class == Class::Once
            && Key::new(&self.node(index).place.key).branch() != Key::new(&place.key).branch();
        if may_skip && !is_stand_in {
            self.release_skipped(index);
        }
        let node = &mut self.history.nodes[index];
        self.claims += usize::from(!node.claimed);
        (node.claimed, node.shared, node.moved) = (true, false, moves);
        // A failure that stands is all that the run needs of what its agent did.
        if node.state == State::Failed {
            for inside in self.history.inside(index) {
                self.claims +=
                    usize::from(!mem::replace(&mut self.history.nodes[inside].claimed, true));
            }
        }
    }

    /// Claims the result of a `once` key, and says whether this step is the one that executed it. If
    /// not, the entry stays on that one's path.
    pub(super) fn claim_once(&mut self, index: usize, wanted: &Wanted) -> bool {
        let (node, step) = (self.node(index), wanted.step);
        let is_own =
            !node.is_owned() && (node.place.key == step.place.key || !self.is_current(node));
        if is_own {
            self.claim(index, &step.place, step.links);
        } else if !node.claimed {
            let node = &mut self.history.nodes[index];
            (node.claimed, node.shared) = (true, true);
            self.claims += 1;
        }
        is_own
    }

    /// The outcome is never to be replayed again.
    pub(super) fn retire(&mut self, index: usize) {
        for index in self.history.inside(index).into_iter().chain([index]) {
            let node = &mut self.history.nodes[index];
            node.retired = true;
            self.entries.push(Entry::Retired { entry: node.id });
        }
    }

    /// The run is no longer expected to come to this outcome, so nothing waits for it.
    pub(super) fn release(&mut self, index: usize) {
        let node = &mut self.history.nodes[index];
        if !node.is_superseded() {
            (node.replaced, node.passed) = (true, None);
            self.entries.push(Entry::Replaced { entry: node.id });
        }
    }

    /// A person, or `patched`, has let this step go on although the run has not come to the outcome at `index`.
    pub(super) fn go_past(&mut self, index: usize, wanted: &Wanted) {
        for index in self.history.inside(index).into_iter().chain([index]) {
            self.pass(index, wanted);
        }
    }

    fn pass(&mut self, index: usize, wanted: &Wanted) {
        let (node, step) = (self.node(index), wanted.step);
        if node.has_arguments_of(step) {
            return self.release(index);
        }
        let by_namesake = node.replaced || self.is_namesake(index, step);
        let node = &mut self.history.nodes[index];
        (node.replaced, node.passed) = (true, Some(by_namesake));
        self.entries.push(Entry::Passed { entry: node.id, by_namesake });
    }

    /// Whether the node at `index` is of the step's function or agent, and in its branch.
    pub(super) fn is_namesake(&self, index: usize, step: &Step) -> bool {
        self.history.name(index) == &*step.name
            && Key::new(&self.node(index).place.key).branch() == Key::new(&step.place.key).branch()
    }

    /// A person has answered a question at `key` about the entry `id`, with "keep" or else "redo".
    pub fn answered(&mut self, key: Arc<str>, id: u64, keeper: Option<String>) {
        if let Some(index) = self.history.index_of(id) {
            self.history.nodes[index].held = false;
        }
        self.history.asked_at.insert(key.clone());
        self.orders.kept.extend(keeper.map(|by| (key, by)));
    }

    /// A person has settled the doubt that the entry `id` left.
    pub fn settle_doubt(&mut self, id: u64) {
        if let Some(index) =
            self.history.index_of(id).filter(|&it| self.node(it).state == State::InDoubt)
        {
            self.release(index);
        }
    }

    /// The last answer given at a key, to whatever request.
    pub fn last_answer(&self, key: &str) -> Option<crate::record::Answer> {
        let (index, _) = self.at(key).find(|(_, node)| node.is_completed())?;
        self.history.recorded(index)?.1.outcome.clone().ok()
    }

    /// Whether damage may have taken the outcome of this step, and that of an effect.
    pub(super) fn may_have_lost(&self, wanted: &Wanted) -> bool {
        let (step, lost) = (wanted.step, &self.history.unreadable);
        let last = lost.last().filter(|last| **last > self.history.waived && step.class.writes());
        let Some(&last) = last else { return false };
        if let Some((session, _)) = step.call() {
            // The model may be asking again for what it had asked for in a turn that is lost.
            return last > session;
        }
        // After an edit, neither the order of the entries nor what a person has said of other
        // steps tells whose a damaged one was.
        let is_edited = self.generation_start().max(self.history.code_changed) > 0;
        if !is_edited && wanted.position.is_past_damage(last, lost.len()) {
            return false;
        }
        // A `once` step has two entries, so a single loss leaves the other in sight.
        let is_alike =
            |node: &Node| node.place.key == step.place.key || node.has_arguments_of(step);
        let mut before = self.history.nodes.iter().take_while(|node| node.id < last);
        step.class != Class::Once
            || lost.len() > 1
            || before.any(|it| it.is_unfinished() && is_alike(it))
    }

    /// Why a step that has no outcome of its own executes.
    pub(super) fn why(&mut self, step: &Step) -> Why {
        let place = &step.place;
        let same = self.at(&place.key).find(|(_, node)| node.place.request == place.request);
        let why = match same.map(|(_, node)| (node, node.read())) {
            Some((node, _)) if node.retried => Why::FailedBefore,
            Some((node, _)) if node.is_completed() => Why::EarlierChanged,
            Some((_, Some(finished))) => match &finished.outcome {
                Err(error) if error.is_interruption() => Why::Interrupted,
                Err(_) => Why::FailedBefore,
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
        // A writer has this reason only from a person's answer, which counts as settling the damage.
        if step.class.writes() {
            return if why == Why::Unreadable { Why::Interrupted } else { why };
        }
        let unexplained = self.misses_blamed_on_damage < self.history.unreadable.len();
        if unexplained && matches!(why, Why::New | Why::Unreadable) {
            self.misses_blamed_on_damage += 1;
            return Why::Unreadable;
        }
        why
    }
}
