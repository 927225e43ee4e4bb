//! Reads a record into what a resume needs of it.

use super::{Class, Entry, Finished, Hash, Place, Step};
use crate::store::{Store, StoreResult};
use crate::{RunState, Spend, ctx::keys};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

/// An entry that stood at a place: a step's outcome, a step that never finished, or a mark.
pub(super) struct Node {
    /// The entry's number.
    pub id: u64,
    pub place: Place,
    pub class: Class,
    pub finished: Option<Arc<Finished>>,
    /// The entry that last put it at its place.
    pub placed: u64,
    pub retired: bool,
    pub replaced: bool,
    /// Whether a construct of this attempt has taken it.
    pub claimed: bool,
    /// Whether this attempt has been to its key and wanted something else.
    pub orphaned: bool,
    /// Whether the writing step at its key is asking a person about it.
    pub held: bool,
    /// The node placed before it at the same key.
    pub previous: Option<usize>,
}

impl Node {
    /// Whether it is a completed writing step that nothing has taken or overruled.
    pub fn has_written(&self) -> bool {
        self.class == Class::Writing
            && self.completed().is_some()
            && !(self.claimed || self.retired || self.replaced)
    }

    /// Whether it is a step that began, and of whose end there is no entry.
    pub fn is_unfinished(&self) -> bool {
        self.class != Class::Mark && self.finished.is_none()
    }

    /// The step, if it completed and was saved.
    pub fn completed(&self) -> Option<&Arc<Finished>> {
        self.finished.as_ref().filter(|it| it.outcome.is_ok() && !it.step.no_cache)
    }
}

/// What is known of one `once` key.
#[derive(Clone, Debug)]
pub(crate) enum Once {
    /// By the entry with this number.
    Done(u64, Arc<Finished>),
    /// It began, and this entry is all that is known of how it ended.
    InDoubt(u64, String),
}

#[derive(Default)]
pub(crate) struct History {
    pub(super) nodes: Vec<Node>,
    /// Where each generation but the first begins. A generation is the attempts that, as far as
    /// anything shows, ran the same code on the same input.
    pub(super) generations: Vec<u64>,
    /// Each with the number of its entry: only what is older is run again.
    pub(super) redo: Vec<(String, u64)>,
    /// The number of the last entry.
    pub last: u64,
    pub unreadable: Vec<u64>,
    pub spent: Spend,
    /// By key, and then by the name of the step.
    pub once: HashMap<Arc<str>, HashMap<Arc<str>, Once>>,
    pub tripped: HashMap<Place, u64>,
    /// The log lines and phases that are already stored.
    pub said: HashSet<Hash>,
    /// For each approval, the entry of the first step that completed under it, and the branches in
    /// which any did.
    approvals_used: HashMap<u64, (u64, HashSet<String>)>,
    pub remembered: BTreeMap<String, String>,
    /// The number of the `Forked` entry, or 0.
    pub forked: u64,
    /// The order in which open fan-outs have handed over their branches, by token.
    pub turns: HashMap<u64, u64>,
    turns_taken: u64,
    in_flight: HashMap<Arc<str>, (u64, Step, Spend)>,
    /// Calls that an attempt left with workers: the attempt that began each, and what it owed.
    left: HashMap<Arc<str>, (u64, Step, Spend)>,
    /// This attempt's calls to workers, each with the attempt that began it.
    sent: HashMap<Arc<str>, u64>,
    began: u64,
    /// The first entry of the last attempt that ended by waiting.
    pub(super) began_before: u64,
}

/// Visits the entries above `after` a page at a time, and gives the last number seen.
pub(crate) fn each_entry(
    store: &dyn Store,
    run: u64,
    mut after: u64,
    mut visit: impl FnMut(u64, Vec<u8>),
) -> StoreResult<u64> {
    // Small enough that one page's memory serves the next.
    const PAGE: usize = 512;
    loop {
        let page = store.entries(run, after, PAGE)?;
        let full = page.len() == PAGE;
        for (number, bytes) in page {
            after = number;
            visit(number, bytes);
        }
        if !full {
            return Ok(after);
        }
    }
}

impl History {
    /// Adds what the record has gained.
    pub fn read_on(&mut self, store: &dyn Store, run: u64) -> StoreResult<()> {
        each_entry(store, run, self.last, |id, bytes| self.add(id, &bytes)).map(drop)
    }

    /// Whether a step stands at or under `key`.
    pub fn has_key(&self, key: &str) -> bool {
        // Steps with one `once` key share an entry, which stands wherever it was wanted last.
        let executed =
            self.nodes.iter().filter_map(|node| Some(&node.finished.as_ref()?.step.place));
        let places = self.nodes.iter().map(|node| &node.place).chain(executed);
        places
            .map(|place| &place.key)
            .chain(self.in_flight.keys())
            .any(|it| keys::is_under(it, key))
    }

    /// If this very call was left with a worker: the attempt that began it, and what it owed.
    pub fn left_in_flight(&self, place: &Place) -> Option<(u64, Spend)> {
        let (attempt, step, owed) = self.left.get(&place.key)?;
        (step.place == *place).then_some((*attempt, *owed))
    }

    /// Whether the approval with this entry number has had its one execution, as a step at `key`
    /// sees it. Branches share one from before their fan-out, but an edit may have renamed them,
    /// and the run that this one was forked from may yet use what it was given.
    pub fn is_spent(&self, approval: u64, key: &str) -> bool {
        approval < self.forked
            || self.approvals_used.get(&approval).is_some_and(|(first, branches)| {
                self.generations.last().is_some_and(|edit| edit > first)
                    || branches.contains(&keys::branches(key))
            })
    }

    pub fn add(&mut self, id: u64, bytes: &[u8]) {
        self.last = id;
        match Entry::decode(bytes) {
            Some(entry) => self.apply(id, entry),
            None => self.unreadable.push(id),
        }
    }

    pub fn apply(&mut self, id: u64, entry: Entry) {
        self.last = id;
        match entry {
            Entry::Began { .. } => {
                self.close_attempt();
                self.began = id;
            }
            Entry::Diverged => {
                self.generations.push(self.began);
                self.redo.retain(|(_, asked)| *asked > self.began);
            }
            Entry::Forked => {
                self.close_attempt();
                self.left.clear();
                (self.forked, self.spent) = (id, Spend::default());
            }
            Entry::Mark(place) | Entry::FanOut { place, .. } => {
                self.push(id, place, Class::Mark, None);
            }
            Entry::Tripped { place, admitted } => {
                self.tripped.insert(place, admitted);
            }
            Entry::Started { step, owed, .. } => {
                self.set_once(&step, Some(Once::InDoubt(id, "it was cut off".into())));
                self.in_flight.insert(step.place.key.clone(), (id, step, owed));
            }
            Entry::Sent { key } => _ = self.sent.entry(key).or_insert(self.began),
            Entry::Reattached { key } => {
                if let Some((attempt, step, owed)) = self.left.remove(&key) {
                    self.spent = self.spent - owed;
                    self.sent.insert(key.clone(), attempt);
                    self.in_flight.insert(key, (id, step, owed));
                }
            }
            Entry::Owed { key, owed } => {
                self.in_flight.entry(key).and_modify(|step| step.2 = owed);
            }
            Entry::Finished(finished) => self.finish(id, finished),
            Entry::Moved { entry, to } => {
                if let Some(node) = self.node(entry) {
                    (node.place, node.placed, node.replaced) = (to, id, false);
                }
            }
            Entry::Retired { entry } => {
                if let Some(node) = self.node(entry) {
                    node.retired = true;
                }
            }
            Entry::Replaced { entry } => {
                if let Some(node) = self.node(entry) {
                    node.replaced = true;
                }
            }
            Entry::Remembered { name, value } => _ = self.remembered.insert(name, value),
            Entry::Redo { key } => {
                self.left.retain(|left, _| !keys::is_under(left, &key));
                self.redo.push((key, id));
            }
            Entry::Log { text, after: Some(after), .. } => {
                self.said.insert(after.then(&[b"log", text.as_bytes()]));
            }
            Entry::Phase { title, after } => {
                self.said.insert(after.then(&[b"phase", title.as_bytes()]));
            }
            Entry::Ended { state: RunState::Waiting, .. } => self.began_before = self.began,
            Entry::Ended { state: RunState::Completed, .. } => self.redo.clear(),
            Entry::Asked { .. } | Entry::Log { .. } | Entry::Ended { .. } => {}
            Entry::Replayed { .. } => {}
            Entry::Turns { taken, dropped } => {
                for token in taken {
                    self.turns_taken += 1;
                    self.turns.insert(token, self.turns_taken);
                }
                dropped.iter().for_each(|token| _ = self.turns.remove(token));
            }
        }
    }

    fn finish(&mut self, id: u64, finished: Arc<Finished>) {
        let step = &finished.step;
        if !self.in_flight.is_empty() {
            self.in_flight.remove(&step.place.key);
        }
        if !self.left.is_empty() {
            self.left.remove(&step.place.key);
        }
        self.spent = self.spent + finished.spend;
        if step.once.is_some() {
            self.set_once(step, Once::after(id, &finished));
        }
        if let (Some(approval), Ok(_)) = (finished.approval, &finished.outcome) {
            let used = self.approvals_used.entry(approval).or_insert((id, HashSet::new()));
            used.1.insert(keys::branches(&step.place.key));
        }
        self.push(id, step.place.clone(), step.class, Some(finished));
    }

    fn set_once(&mut self, step: &Step, state: Option<Once>) {
        if let Some(key) = &step.once {
            let by_name = self.once.entry(key.clone()).or_default();
            match state {
                Some(state) => by_name.insert(step.name.clone(), state),
                None => by_name.remove(&step.name),
            };
        }
    }

    /// Steps still in flight when an attempt ends were interrupted, and cost what they owed.
    fn close_attempt(&mut self) {
        let sent = std::mem::take(&mut self.sent);
        if self.in_flight.is_empty() {
            return;
        }
        for (id, step, owed) in std::mem::take(&mut self.in_flight).into_values() {
            self.spent = self.spent + owed;
            self.push(id, step.place.clone(), step.class, None);
            if let Some(&attempt) = sent.get(&step.place.key) {
                self.left.insert(step.place.key.clone(), (attempt, step, owed));
            }
        }
        self.nodes.sort_by_key(|node| node.id);
    }

    fn push(&mut self, id: u64, place: Place, class: Class, finished: Option<Arc<Finished>>) {
        let (retired, replaced, claimed, orphaned, held, previous) = Default::default();
        self.nodes.push(Node {
            id,
            place,
            class,
            finished,
            placed: id,
            retired,
            replaced,
            claimed,
            orphaned,
            held,
            previous,
        });
    }

    /// What this attempt has taken from the record, if anything.
    pub fn replayed(&self) -> Option<Entry> {
        let taken = |node: &Node| node.claimed && !node.retired;
        // A stretch passes over entries that are no nodes, so a plain resume makes only one.
        let stretches = self.nodes.split(|node| !taken(node));
        let stretches = stretches.filter_map(|it| Some((it.first()?.id, it.last()?.id)));
        let stretches: Vec<_> = stretches.map(|(first, last)| (first, last - first + 1)).collect();
        (!stretches.is_empty()).then_some(Entry::Replayed { stretches })
    }

    pub(super) fn index_of(&self, id: u64) -> Option<usize> {
        self.nodes.binary_search_by_key(&id, |node| node.id).ok()
    }

    fn node(&mut self, id: u64) -> Option<&mut Node> {
        self.index_of(id).map(|index| &mut self.nodes[index])
    }
}

impl Once {
    /// What a finished step leaves known; nothing if it certainly had no effect.
    pub fn after(id: u64, finished: &Arc<Finished>) -> Option<Self> {
        match &finished.outcome {
            Ok(_) => Some(Self::Done(id, finished.clone())),
            Err(error) if error.is_not_performed() => None,
            Err(error) => Some(Self::InDoubt(id, error.to_string())),
        }
    }
}
