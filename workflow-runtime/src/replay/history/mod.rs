//! What a resume needs of a record.

mod read;

use super::node::{End, Node};
use super::sessions::Sessions;
use super::{Once, Recorded, approvals::ApprovalUses, format1::Walk, graph::Join};
use crate::record::{Entry, Extent, Finished, Head, Link, Links, Place, Step};
use crate::types::{Hash, Key, Spend};
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

/// An open question.
pub(super) struct Asked {
    pub key: Arc<str>,
    pub links: Links,
    pub has_links: bool,
    /// Whether it is a gate's, and a person has decided it. That is an effect already.
    pub is_decided: bool,
    pub claimed: bool,
}

/// How many branches a `fail_fast` fan-out has started.
#[derive(Clone, Copy)]
pub(crate) struct Started {
    pub branches: u64,
    /// Whether it then stopped, so that the count is exact.
    pub tripped: bool,
}

#[derive(Default)]
pub(crate) struct History {
    pub(super) nodes: Vec<Node>,
    /// The simply completed steps as they were stored, which takes half the memory.
    packed: Vec<u8>,
    /// Where each [generation](super::edits) but the first begins.
    pub(super) generations: Vec<u64>,
    /// Each with the number of its entry: only what is older is run again.
    pub(super) redo: Vec<(String, u64)>,
    /// The number of the last entry.
    pub last: u64,
    /// The number of the last entry that was read whole.
    last_read: u64,
    /// The entries that are damaged or have vanished, in order.
    pub unreadable: Vec<u64>,
    /// The newest of those about which a person wants no more questions.
    pub(super) waived: u64,
    /// Those after `last_read` that are there, and damaged.
    damaged: BTreeSet<u64>,
    extent: Extent,
    pub spent: Spend,
    /// See [`Summary::written_off`](crate::Summary::written_off).
    pub written_off: Spend,
    /// By key, and then by the name of the step.
    pub once: HashMap<Arc<str>, HashMap<Arc<str>, Once>>,
    /// By place, and for a fan-out that an edit has moved by its shape and branch.
    started: HashMap<Place, Started>,
    last_started: HashMap<(Hash, String), Started>,
    pub(super) joins: HashMap<Link, Join>,
    /// What steps followed before an edit moved them, by their entries.
    pub(super) former_links: Vec<(u64, Link)>,
    pub(super) questions: BTreeMap<u64, Asked>,
    /// The keys at which a person has been asked whether to redo a step.
    pub(super) asked_at: HashSet<Arc<str>>,
    /// The entries at which the run was last revised, was given new input, was resumed under
    /// changed code, and completed; or 0.
    pub(super) revised: u64,
    pub(super) input_changed: u64,
    pub(super) code_changed: u64,
    pub(super) completed: u64,
    /// Whether the run has new input that has not begun a generation yet.
    has_new_input: bool,
    code: HashMap<Arc<str>, Hash>,
    /// The most that one execution of each `#[step]` has charged, if anything.
    pub charges: HashMap<Arc<str>, Spend>,
    /// The log lines and phases that are already stored.
    pub said: HashSet<Hash>,
    pub(super) approvals: ApprovalUses,
    pub remembered: BTreeMap<String, String>,
    /// The number of the `Forked` entry, or 0.
    pub forked: u64,
    /// The order in which open fan-outs have handed over their branches, by token.
    pub turns: HashMap<u64, u64>,
    turns_taken: u64,
    /// The names of the steps that were cut off, by entry.
    pub(super) unfinished: HashMap<u64, Arc<str>>,
    pub(super) sessions: Sessions,
    in_flight: HashMap<Arc<str>, (u64, Step, Spend)>,
    /// How much of what those owe is the known cost of recorded turns.
    charged: HashMap<Arc<str>, Spend>,
    reserved_again: HashSet<Arc<str>>,
    /// Calls that an attempt left with workers: the attempt that began each, and what it owed.
    left: HashMap<Arc<str>, (u64, Step, Spend)>,
    /// This attempt's calls to workers, each with the attempt that began it.
    sent: HashMap<Arc<str>, u64>,
    began: u64,
    /// What the attempt being read has replayed.
    stretches: Vec<(u64, u64)>,
    pub(super) last_walk: Walk,
    has_format_2: bool,
}

impl History {
    /// The open question with this id is being closed.
    pub fn forget_question(&mut self, id: u64) {
        self.questions.remove(&id);
    }

    /// Whether damage may have taken both entries of a `once` step.
    pub fn may_hide_an_effect(&self) -> bool {
        self.unreadable.len() > 1
    }

    /// Whether a step stands at or under `key`.
    pub fn has_key(&self, key: &str) -> bool {
        // Steps with one `once` key share an entry, which stands wherever it was wanted last.
        let executed = self.nodes.iter().filter_map(|node| Some(&node.read()?.step.place));
        let places = self.nodes.iter().map(|node| &node.place).chain(executed);
        places
            .map(|place| &place.key)
            .chain(self.questions.values().map(|asked| &asked.key))
            .any(|it| Key::new(it).is_under(key))
    }

    /// If this very call was left with a worker: the attempt that began it, and what it owed.
    #[cfg(feature = "remote")]
    pub fn take_left_in_flight(&mut self, place: &Place) -> Option<(u64, Spend)> {
        let (attempt, step, owed) = self.left.remove(&place.key)?;
        (step.place == *place).then_some((attempt, owed))
    }

    /// How far the `fail_fast` fan-out at `place` has come.
    pub fn started(&self, place: &Place) -> Option<Started> {
        let moved = || self.last_started.get(&(place.request, Key::new(&place.key).branch()));
        let is_edited = |_: &&Started| !self.generations.is_empty();
        self.started.get(place).or_else(|| moved().filter(is_edited)).copied()
    }

    pub(super) fn begin_generation(&mut self, began: u64) {
        self.generations.push(began);
        self.redo.retain(|(_, asked)| *asked > began);
        // What new input does not explain is an edit that no digest covers, as of a plain function.
        if !std::mem::take(&mut self.has_new_input) && self.has_format_2 {
            self.code_changed = began;
        }
    }

    /// The outcome of the step at this index, if it ended.
    pub(super) fn recorded(&self, index: usize) -> Option<Recorded> {
        let node = &self.nodes[index];
        let finished = match &node.end {
            End::None => return None,
            End::Read(finished) => finished.clone(),
            End::Packed(start) => {
                let mut finished: Finished = postcard::from_bytes(&self.packed[*start..]).ok()?;
                finished.step.links = (node.arguments > 0).then_some(node.links);
                finished.step.arguments = node.arguments;
                Arc::new(finished)
            }
        };
        Some(Recorded(node.id, finished))
    }

    /// The name of the function or agent at this index.
    pub(super) fn name(&self, index: usize) -> &str {
        let node = &self.nodes[index];
        match &node.end {
            End::None => self.unfinished.get(&node.id).map_or("", |name| name),
            End::Read(finished) => &finished.step.name,
            End::Packed(start) => Head::of(&self.packed[*start..]).map_or("", |head| head.name),
        }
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
}
