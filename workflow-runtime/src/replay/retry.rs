//! Which failures a resume tries again. It stores them before it starts; all others stand.
//!
//! | What followed the failure | Tried again by |
//! |---|---|
//! | It ended its branch | A fork, or a resume after the workflow has returned |
//! | Its own branch went on | `retry_failed`, unless a later try of the same request succeeded |
//! | An effect rests on it, or it is a gate's timeout | `redo` of its key; `redo_failed` if it ended its branch |
//! | It has lost a race | `redo` of the race |

use super::History;
use super::node::{Node, State};
use crate::record::{Entry, Finished, Link};
use crate::types::{Error, Failure, Key, RetriedBy, StepInfo};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// What a resume has been asked to try again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Retry {
    pub ended_branches: bool,
    pub handled: bool,
    pub redo_failed: bool,
}

impl History {
    /// The entries that take these failures out of the record.
    pub fn retry(&mut self, retry: Retry) -> Vec<Entry> {
        if !(retry.ended_branches || retry.handled || retry.redo_failed) {
            return Vec::new();
        }
        let (mut retried, mut entries) = (Vec::new(), Vec::new());
        for (index, by) in self.classify_failures() {
            let entry = self.nodes[index].id;
            match by {
                RetriedBy::Resume => retried.push(entry),
                RetriedBy::RetryFailed if retry.handled => retried.push(entry),
                RetriedBy::RedoFailed if retry.redo_failed => {
                    entries.push(Entry::Retired { entry })
                }
                _ => {}
            }
        }
        entries.extend((!retried.is_empty()).then_some(Entry::Retry { entries: retried }));
        entries
    }

    /// The failures that a resume would replay or retry.
    pub fn failures(&mut self) -> Vec<Failure> {
        let all = self.classify_failures();
        // An edit leaves the old failure behind the new outcome.
        let mut newest = HashMap::new();
        for node in self.nodes.iter().filter(|node| node.state != State::None) {
            let placed: &mut u64 = newest.entry(&*node.place.key).or_default();
            *placed = node.placed.max(*placed);
        }
        let failure = |(index, retried_by): (usize, RetriedBy)| {
            let node = Some(&self.nodes[index]).filter(|it| newest[&*it.place.key] == it.placed)?;
            let error = node.read()?.outcome.clone().err()?;
            Some(Failure { step: self.info(index)?, error, retried_by })
        };
        all.into_iter().filter_map(failure).collect()
    }

    /// The sessions that a retry of the failures would go on with. A redo starts over.
    pub fn sessions_to_retry(&mut self) -> Vec<u64> {
        let mut failures = self.classify_failures();
        failures.retain(|(_, by)| matches!(by, RetriedBy::Resume | RetriedBy::RetryFailed));
        let inside = failures.into_iter().flat_map(|(index, _)| self.inside(index));
        let inside: HashSet<_> = inside.map(|index| self.nodes[index].id).collect();
        self.open_sessions().into_iter().filter(|id| inside.contains(id)).collect()
    }

    /// The effects that rest on the steps at or under these keys.
    pub fn effects_resting_on(&self, keys: &[String]) -> Vec<StepInfo> {
        let mut next = HashMap::<Link, Vec<Link>>::new();
        let steps = self.nodes.iter().filter(|node| !node.retired).map(|node| node.id);
        for link in steps.chain(self.joins.keys().copied()) {
            self.before(link).for_each(|before| next.entry(before).or_default().push(link));
        }
        let exact: HashSet<_> = keys.iter().map(String::as_str).collect();
        let is_named = |node: &&Node| {
            let key = &*node.place.key;
            let mut outer = key.match_indices(['/', '~']).map(|(at, _)| &key[..at]).chain([key]);
            !node.retired && outer.any(|key| exact.contains(key))
        };
        let mut open = Vec::from_iter(self.nodes.iter().filter(is_named).map(|node| node.id));
        let mut later = HashSet::new();
        while let Some(link) = open.pop() {
            open.extend(
                next.remove(&link).into_iter().flatten().filter(|link| later.insert(*link)),
            );
        }
        let effects =
            self.nodes.iter().enumerate().filter(|(_, it)| it.is_effect && later.contains(&it.id));
        effects.filter_map(|(index, _)| self.info(index)).collect()
    }

    /// The failures of `once` steps on which an effect rests, by name and key.
    pub fn final_refusals(&mut self) -> HashMap<(Arc<str>, Arc<str>), Error> {
        self.trace_effects();
        let stands = |node: &&Node| node.state == State::Failed && !node.retired;
        let refusal = |node: &Node| {
            let Finished { step, outcome, .. } = node.read().filter(|_| node.rested_by > 0)?;
            Some(((step.name.clone(), step.once.clone()?), outcome.clone().err()?))
        };
        self.nodes.iter().filter(stands).filter_map(refusal).collect()
    }

    fn info(&self, index: usize) -> Option<StepInfo> {
        let info = StepInfo::of(&self.recorded(index)?.1.step);
        Some(StepInfo { key: self.nodes[index].place.key.clone(), ..info })
    }

    fn classify_failures(&mut self) -> Vec<(usize, RetriedBy)> {
        let is_failure = |node: &Node| node.state == State::Failed && !node.retired;
        if !self.nodes.iter().any(is_failure) {
            return Vec::new();
        }
        self.trace_effects();
        let (followed, mut succeeded) = (self.followed_in_own_branch(), HashMap::new());
        let request = |node: &Node| (node.place.request, Key::new(&node.place.key).branch());
        let losers = self.all_losers();
        let counts = |(index, node): &(usize, &Node)| is_failure(node) && !losers.contains(index);
        let failures = || self.nodes.iter().enumerate().filter(counts);
        let failed: HashSet<_> = failures().map(|(_, node)| node.place.request).collect();
        for node in
            self.nodes.iter().filter(|it| it.is_completed() && failed.contains(&it.place.request))
        {
            succeeded.insert(request(node), node.id);
        }
        let classify = |node: &Node| {
            let is_final = node.rested_by > 0 || node.is_decision();
            match (followed.contains(&node.id), is_final) {
                (false, false) => RetriedBy::Resume,
                (false, true) => RetriedBy::RedoFailed,
                (true, false) if succeeded.get(&request(node)) < Some(&node.id) => {
                    RetriedBy::RetryFailed
                }
                (true, _) => RetriedBy::Redo,
            }
        };
        let all = failures().map(|(index, node)| (index, classify(node))).collect();
        // The attempt traces again, without what is about to be retired.
        self.nodes.iter_mut().for_each(|node| node.rested_by = 0);
        all
    }

    /// The links after which their own branch has another step or a question.
    fn followed_in_own_branch(&self) -> HashSet<Link> {
        let steps = self.nodes.iter().filter(|node| !node.retired).map(|node| node.links);
        let mut followed = HashSet::new();
        for links in steps.chain(self.questions.values().map(|asked| asked.links)) {
            let mut link = links.follows;
            while followed.insert(link)
                && let Some(join) = self.joins.get(&link)
            {
                link = join.own;
            }
        }
        followed
    }
}
