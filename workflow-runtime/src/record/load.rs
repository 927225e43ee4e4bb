//! Reads a record into what a resume needs of it.

use super::entry::Plain;
use super::node::{End, Node};
use super::{Class, Entry, Extent, Finished, Hash, Place, Step};
use crate::store::{Store, StoreResult};
use crate::{RunState, Spend, ctx::keys};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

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
    /// The plain steps as they were stored, which takes half the memory.
    packed: Vec<u8>,
    /// Where each generation but the first begins. A generation is the attempts that, as far as
    /// anything shows, ran the same code on the same input.
    pub(super) generations: Vec<u64>,
    /// Each with the number of its entry: only what is older is run again.
    pub(super) redo: Vec<(String, u64)>,
    /// The number of the last entry.
    pub last: u64,
    /// The number of the last entry that was read whole.
    last_read: u64,
    /// The entries that are damaged or have vanished, in order.
    pub unreadable: Vec<u64>,
    /// Those after `last_read` that are there, and damaged.
    damaged: BTreeSet<u64>,
    extent: Extent,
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
    store: &(impl Store + ?Sized),
    run: u64,
    mut after: u64,
    mut visit: impl FnMut(u64, Vec<u8>),
) -> StoreResult<u64> {
    let mut seen = 0;
    loop {
        // Small beside what the reader keeps, yet few round trips for a long record.
        let size = (seen / 8).clamp(128, 4096);
        let page = store.entries(run, after, size)?;
        let full = page.len() == size;
        seen += page.len();
        // Damage can put a number out of order.
        let (before, greatest) = (after, page.iter().map(|(number, _)| *number).max());
        after = greatest.unwrap_or(0).max(after);
        page.into_iter().for_each(|(number, bytes)| visit(number, bytes));
        if !full || after == before {
            return Ok(after);
        }
    }
}

impl History {
    /// Reads a run's record, and shows each entry to `also`.
    pub fn load(
        store: &dyn Store,
        run: u64,
        extent: Extent,
        mut also: impl FnMut(u64, Vec<u8>),
    ) -> StoreResult<Self> {
        // Damage can hide entries from a reader that comes from the front.
        let last = store.last_entry(run)?.max(extent.reaches);
        let mut history = Self { last, extent, ..Self::default() };
        each_entry(store, run, 0, |number, bytes| {
            // Room that stays unused costs nothing, while growing into it would copy.
            if history.nodes.len() == 32 {
                history.nodes.reserve(2 << 10);
                history.packed.reserve(1 << 20);
            }
            if history.add(number, &bytes) {
                also(number, bytes);
            }
        })?;
        history.skip_to(history.last + 1);
        Ok(history)
    }

    /// Adds what the record has gained.
    pub fn read_on(&mut self, store: &dyn Store, run: u64, extent: Extent) -> StoreResult<()> {
        self.extent = extent;
        each_entry(store, run, self.last, |id, bytes| _ = self.add(id, &bytes)).map(drop)
    }

    /// Whether damage may have taken both entries of a `once` step from what was read so far.
    pub fn may_hide_an_effect(&self) -> bool {
        let tail = self.last.max(self.extent.reaches) - self.last_read;
        self.unreadable.len() as u64 + tail > 1
    }

    /// Whether a step stands at or under `key`.
    pub fn has_key(&self, key: &str) -> bool {
        // Steps with one `once` key share an entry, which stands wherever it was wanted last.
        let executed = self.nodes.iter().filter_map(|node| Some(&node.read()?.step.place));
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

    /// Gives false for an entry that is damaged, or that damage has shown twice.
    fn add(&mut self, id: u64, bytes: &[u8]) -> bool {
        self.last = self.last.max(id);
        let Some(body) = Entry::intact(id, bytes).filter(|_| id > self.last_read) else {
            self.damaged.extend((id > self.last_read).then_some(id));
            return false;
        };
        self.skip_to(id);
        if let Some((Plain { place, class, spend, .. }, finished)) = Plain::read(body) {
            self.land(&place.key, spend);
            self.nodes.push(Node::new(id, place, class, End::Packed(self.packed.len())));
            self.packed.extend_from_slice(finished);
        } else if let Ok(entry) = postcard::from_bytes(body) {
            self.apply(id, entry);
        } else {
            self.unreadable.push(id);
        }
        true
    }

    /// Takes note of whatever should have come between the last whole entry and `id`.
    fn skip_to(&mut self, id: u64) {
        let absent = std::mem::replace(&mut self.last_read, id) + 1..id;
        if !absent.is_empty() {
            let mut lost: BTreeSet<_> = self.extent.vanished(self.began, absent).collect();
            lost.extend(self.damaged.extract_if(..id, |_| true));
            self.unreadable.extend(lost);
        }
    }

    /// How the step at this index ended, if it did.
    pub(super) fn finished(&self, index: usize) -> Option<Arc<Finished>> {
        match &self.nodes[index].end {
            End::None => None,
            End::Packed(start) => postcard::from_bytes(&self.packed[*start..]).ok().map(Arc::new),
            End::Read(finished) => Some(finished.clone()),
        }
    }

    pub fn apply(&mut self, id: u64, entry: Entry) {
        self.last = self.last.max(id);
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
                self.nodes.push(Node::new(id, place, Class::Mark, End::None));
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
            Entry::Replayed { .. } | Entry::Underway { .. } => {}
            Entry::Turns { taken, dropped } => {
                for token in taken {
                    self.turns_taken += 1;
                    self.turns.insert(token, self.turns_taken);
                }
                dropped.iter().for_each(|token| _ = self.turns.remove(token));
            }
        }
    }

    fn land(&mut self, key: &str, spend: Spend) {
        if !self.in_flight.is_empty() {
            self.in_flight.remove(key);
        }
        if !self.left.is_empty() {
            self.left.remove(key);
        }
        self.spent = self.spent + spend;
    }

    fn finish(&mut self, id: u64, finished: Arc<Finished>) {
        let step = &finished.step;
        self.land(&step.place.key, finished.spend);
        if step.once.is_some() {
            self.set_once(step, Once::after(id, &finished));
        }
        if let (Some(approval), Ok(_)) = (finished.approval, &finished.outcome) {
            let used = self.approvals_used.entry(approval).or_insert((id, HashSet::new()));
            used.1.insert(keys::branches(&step.place.key));
        }
        self.nodes.push(Node::new(id, step.place.clone(), step.class, End::Read(finished)));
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
            self.nodes.push(Node::new(id, step.place.clone(), step.class, End::None));
            if let Some(&attempt) = sent.get(&step.place.key) {
                self.left.insert(step.place.key.clone(), (attempt, step, owed));
            }
        }
        self.nodes.sort_by_key(|node| node.id);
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
