//! The entries of a record that stand at a key, as a resume holds them.

use super::{Class, Finished, Hash, Place};
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table};
use std::{cell::Cell, hash::BuildHasher, ops::Range, sync::Arc};

/// An entry that stood at a place: a step's outcome, a step that never finished, or a mark.
pub(super) struct Node {
    /// The entry's number.
    pub id: u64,
    pub place: Place,
    pub class: Class,
    pub end: End,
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
    previous: Option<u32>,
    /// Whether another was placed after it there.
    covered: bool,
}

/// How a node's step ended.
pub(super) enum End {
    /// It is a mark, or was cut off.
    None,
    /// It is a [`Plain`](super::entry::Plain) step, which starts here in its history's bytes.
    Packed(usize),
    Read(Arc<Finished>),
}

impl Node {
    pub fn new(id: u64, place: Place, class: Class, end: End) -> Self {
        let (retired, replaced, claimed, orphaned, held, previous, covered) = Default::default();
        Self {
            id,
            place,
            class,
            end,
            placed: id,
            retired,
            replaced,
            claimed,
            orphaned,
            held,
            previous,
            covered,
        }
    }

    /// Whether it is a completed writing step that nothing has taken or overruled.
    pub fn has_written(&self) -> bool {
        self.class == Class::Writing
            && self.is_completed()
            && !(self.claimed || self.retired || self.replaced)
    }

    /// Whether it is a step that began, and of whose end there is no entry.
    pub fn is_unfinished(&self) -> bool {
        self.class != Class::Mark && matches!(self.end, End::None)
    }

    /// Whether it is a step that completed and was saved.
    pub fn is_completed(&self) -> bool {
        match &self.end {
            End::None => false,
            End::Packed(_) => true,
            End::Read(it) => it.outcome.is_ok() && !it.step.no_cache,
        }
    }

    /// The step, if it ended and is not a plain one.
    pub fn read(&self) -> Option<&Finished> {
        match &self.end {
            End::Read(finished) => Some(finished),
            End::None | End::Packed(_) => None,
        }
    }
}

/// The nodes at each key when an attempt begins. A run has under 2^32 entries, so that is an index.
pub(super) struct ByKey {
    newest: HashTable<u32>,
    hasher: RandomState,
    /// The last one found. A replay mostly wants it again, or the next, which spares a cache miss.
    recent: Cell<u32>,
}

impl ByKey {
    pub fn new(nodes: &mut [Node]) -> Self {
        let mut order: Vec<u32> = (0..).take(nodes.len()).collect();
        order.sort_by_key(|&index| nodes[index as usize].placed);
        let (mut newest, hasher) = (HashTable::with_capacity(nodes.len()), RandomState::default());
        for index in order {
            let key = |index: &u32| &*nodes[*index as usize].place.key;
            let hash = |index: &u32| hasher.hash_one(key(index));
            match newest.entry(hash(&index), |other| key(other) == key(&index), hash) {
                hash_table::Entry::Occupied(mut slot) => {
                    let previous = std::mem::replace(slot.get_mut(), index);
                    nodes[index as usize].previous = Some(previous);
                    nodes[previous as usize].covered = true;
                }
                hash_table::Entry::Vacant(slot) => _ = slot.insert(index),
            }
        }
        Self { newest, hasher, recent: Cell::new(0) }
    }

    pub fn is_empty(&self) -> bool {
        self.newest.is_empty()
    }

    /// Newest first, each with its index.
    pub fn at<'a>(
        &self,
        key: &str,
        nodes: &'a [Node],
    ) -> impl Iterator<Item = (usize, &'a Node)> + use<'a> {
        let here = |index: &u32| {
            nodes.get(*index as usize).is_some_and(|node| !node.covered && *node.place.key == *key)
        };
        let near = (self.recent.get()..).take(2).find(here);
        let newest = near.or_else(|| self.newest.find(self.hasher.hash_one(key), here).copied());
        self.recent.set(newest.unwrap_or(self.recent.get()));
        std::iter::successors(newest, |&index| nodes[index as usize].previous)
            .map(|index| (index as usize, &nodes[index as usize]))
    }
}

/// The fingerprints that led to some of the nodes.
pub(super) struct Leads(HashTable<u32>);

impl Leads {
    /// Of those placed by these entries.
    pub fn new(nodes: &[Node], placed: Range<u64>) -> Self {
        let mut leads = HashTable::with_capacity(nodes.len());
        let after = |index: &u32| nodes[*index as usize].place.after;
        let hash = |index: &u32| after(index).digest() as u64;
        for (index, _) in (0..).zip(nodes).filter(|(_, node)| placed.contains(&node.placed)) {
            leads.entry(hash(&index), |other| after(other) == after(&index), hash).or_insert(index);
        }
        Self(leads)
    }

    pub fn contains(&self, after: Hash, nodes: &[Node]) -> bool {
        let same = |index: &u32| nodes[*index as usize].place.after == after;
        self.0.find(after.digest() as u64, same).is_some()
    }
}
