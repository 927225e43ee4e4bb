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
    /// The node placed before it at the same key.
    pub previous: Option<usize>,
}

impl Node {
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
    /// Each approval with the branch in which a step completed under it.
    pub approvals_used: HashSet<(u64, String)>,
    pub remembered: BTreeMap<String, String>,
    /// The number of the `Forked` entry, or 0.
    pub forked: u64,
    in_flight: HashMap<Arc<str>, (u64, Step, Spend)>,
    began: u64,
}

/// Visits the entries above `after` a page at a time, and gives the last number seen.
pub(crate) fn each_entry(
    store: &dyn Store,
    run: u64,
    mut after: u64,
    mut visit: impl FnMut(u64, Vec<u8>),
) -> StoreResult<u64> {
    const PAGE: usize = 4096;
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
        let keys = self.nodes.iter().map(|node| &node.place.key).chain(self.in_flight.keys());
        keys.into_iter().any(|it| keys::is_under(it, key))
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
            Entry::Redo { key } => self.redo.push((key, id)),
            Entry::Log { text, after: Some(after), .. } => {
                self.said.insert(after.then(&[b"log", text.as_bytes()]));
            }
            Entry::Phase { title, after } => {
                self.said.insert(after.then(&[b"phase", title.as_bytes()]));
            }
            Entry::Ended { state: RunState::Completed, .. } => self.redo.clear(),
            Entry::Asked { .. } | Entry::Log { .. } | Entry::Ended { .. } => {}
            Entry::Replayed { .. } => {}
        }
    }

    fn finish(&mut self, id: u64, finished: Arc<Finished>) {
        let step = &finished.step;
        if !self.in_flight.is_empty() {
            self.in_flight.remove(&step.place.key);
        }
        self.spent = self.spent + finished.spend;
        if step.once.is_some() {
            self.set_once(step, Once::after(id, &finished));
        }
        if let (Some(approval), Ok(_)) = (finished.approval, &finished.outcome) {
            self.approvals_used.insert((approval, keys::branches(&step.place.key)));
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
        if self.in_flight.is_empty() {
            return;
        }
        for (id, step, owed) in std::mem::take(&mut self.in_flight).into_values() {
            self.spent = self.spent + owed;
            self.push(id, step.place, step.class, None);
        }
        self.nodes.sort_by_key(|node| node.id);
    }

    fn push(&mut self, id: u64, place: Place, class: Class, finished: Option<Arc<Finished>>) {
        let (retired, replaced, claimed, orphaned, previous) = Default::default();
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
