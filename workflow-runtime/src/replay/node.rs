//! The entries of a record that stand at a key, as a resume holds them.

use crate::record::{Class, Decided, Finished, Links, POLICY, Place, Step};
use crate::types::{Error, ErrorKind, Hash};
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table};
use std::{cell::Cell, hash::BuildHasher, ops::Range, sync::Arc};

/// An entry that stood at a place: a step's outcome, a step that never finished, or a mark. During
/// an attempt it stays where it stood when the attempt began, and only its flags change.
pub(super) struct Node {
    /// The entry's number.
    pub id: u64,
    pub place: Place,
    pub class: Class,
    pub state: State,
    pub end: End,
    pub links: Links,
    /// Whether the links were stored. Those of format 1 are [inferred](super::format1).
    pub has_links: bool,
    /// See [`Step::arguments`].
    pub arguments: u64,
    /// The session whose tool it is a step of, or 0.
    pub within: u32,
    /// The entry that last put it at its place.
    pub placed: u64,
    /// The `placed` of the newest effect that rests on it, or 0.
    pub rested_by: u64,
    pub is_effect: bool,
    pub is_approval: bool,
    /// Whether [`Past`](super::past::Past) has it.
    pub is_in_past: bool,
    /// Whether it is never to be replayed again, and whether that is because it is being retried.
    pub retired: bool,
    pub retried: bool,
    /// See [`Entry::Replaced`](crate::record::Entry::Replaced).
    pub replaced: bool,
    /// See [`Entry::Passed`](crate::record::Entry::Passed).
    pub passed: Option<bool>,
    /// Whether it has been given to a step that had changed, and whether a person said so.
    pub kept: bool,
    pub kept_by_person: bool,
    /// Whether a construct of this attempt has taken it, and whether that has placed it anew.
    pub claimed: bool,
    pub moved: bool,
    /// Whether it is claimed only by other steps with its `once` key, or by one that keeps its turns.
    pub shared: bool,
    /// Whether this attempt has been to its key and wanted something else.
    pub orphaned: bool,
    /// Whether its own step is asking a person about it, so that no other may take it.
    pub held: bool,
    /// The node placed before it at the same key.
    previous: Option<u32>,
    /// Whether another was placed after it there.
    covered: bool,
}

/// What a node has to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Completed,
    /// A failure that the workflow was given.
    Failed,
    /// A `once` step that may have had its effect.
    InDoubt,
    /// Nothing: it is a mark or `no_cache`, was cut off, or was tried again at once.
    None,
}

/// Where a node's outcome is.
pub(super) enum End {
    /// It is a mark, or was cut off.
    None,
    /// It simply [completed](crate::record::Head), and starts here in its history's bytes.
    Packed(usize),
    Read(Arc<Finished>),
}

impl Node {
    pub fn new(id: u64, place: Place, class: Class, state: State, end: End) -> Self {
        Self {
            id,
            place,
            class,
            state,
            end,
            links: Links::default(),
            has_links: false,
            arguments: 0,
            within: 0,
            placed: id,
            rested_by: 0,
            is_effect: false,
            is_approval: false,
            is_in_past: false,
            retired: false,
            retried: false,
            replaced: false,
            passed: None,
            kept: false,
            kept_by_person: false,
            claimed: false,
            moved: false,
            shared: false,
            orphaned: false,
            held: false,
            previous: None,
            covered: false,
        }
    }

    /// Adds what format 2 stores of a step. In format 1 a plain `#[step]` has the class `Reading`,
    /// and differs from a reading agent in that it counted no agent.
    pub fn linked(mut self, links: Option<Links>, arguments: u64, agents: u64) -> Self {
        let was_plain = links.is_none() && self.class == Class::Reading && agents == 0;
        let acts =
            was_plain || self.class.writes() || matches!(self.class, Class::Emit | Class::Gate);
        self.is_effect = acts && self.state != State::None;
        (self.links, self.has_links) = (links.unwrap_or_default(), links.is_some());
        Self { arguments, ..self }
    }

    pub fn unfinished(id: u64, step: &Step) -> Self {
        let state = if step.once.is_some() { State::InDoubt } else { State::None };
        Self::new(id, step.place.clone(), step.class, state, End::None).linked(
            step.links,
            step.arguments,
            0,
        )
    }

    pub fn finished(id: u64, it: Arc<Finished>) -> Self {
        let step = &it.step;
        let state = match &it.outcome {
            Ok(_) if step.no_cache => State::None,
            Ok(_) => State::Completed,
            Err(error) if !error.is_interruption() && it.withheld.is_none() => State::Failed,
            Err(error) if step.once.is_some() && !error.is_not_performed() => State::InDoubt,
            Err(_) => State::None,
        };
        let node = Self::new(id, step.place.clone(), step.class, state, End::Read(it.clone()));
        let mut node = node.linked(step.links, step.arguments, it.spend.agents);
        node.is_approval = step.class == Class::Gate && &*step.name == "approve";
        node.kept_by_person = it.kept_by.as_ref().is_some_and(|by| !by.is_empty());
        node.is_effect = match &it.outcome {
            Ok(answer) if node.is_approval => {
                serde_json::from_str::<Decided>(&answer.json).is_ok_and(|it| it.by != POLICY)
            }
            // It failed before it could act, unless that was a person's doing.
            Err(error) if error.is_not_performed() => node.is_decision(),
            _ => node.is_effect && !step.no_cache,
        };
        node
    }

    /// Whether it has an outcome that nothing has taken or ruled out.
    pub fn is_available(&self) -> bool {
        matches!(self.state, State::Completed | State::Failed) && !(self.claimed || self.retired)
    }

    /// Whether its own step has had another outcome in its place.
    pub fn is_superseded(&self) -> bool {
        self.replaced && self.passed.is_none()
    }

    pub fn is_completed(&self) -> bool {
        self.state == State::Completed
    }

    /// Whether it is a step that has changed the world, or may have and is in doubt.
    pub fn has_written(&self) -> bool {
        self.is_effect && self.class.is_step() && self.state != State::Failed
    }

    /// Whether it is an execution of a writing step that ended with no outcome for the workflow.
    pub fn may_have_written(&self) -> bool {
        let has_acted = |it: &Finished| it.outcome.as_ref().is_err_and(|it| !it.is_not_performed());
        self.class == Class::Writing
            && self.state == State::None
            && self.read().is_none_or(has_acted)
    }

    /// Whether its own step has come for it in this attempt.
    pub fn is_owned(&self) -> bool {
        self.claimed && !self.shared
    }

    /// Whether it is a failure that a person or a deadline has decided.
    pub fn is_decision(&self) -> bool {
        let error = self.read().and_then(|it| it.outcome.as_ref().err());
        error.is_some_and(|error| match error.kind() {
            ErrorKind::Timeout => self.class == Class::Gate,
            kind => kind == ErrorKind::Rejected && error.is_not_performed(),
        })
    }

    /// Whether it is a step that began, and of whose end there is no entry.
    pub fn is_unfinished(&self) -> bool {
        self.class != Class::Mark && matches!(self.end, End::None)
    }

    /// Whether it is that, or was stopped.
    pub fn was_cut_off(&self) -> bool {
        let is_stopped = |it: &Finished| it.outcome.as_ref().is_err_and(Error::is_interruption);
        self.is_unfinished() || self.read().is_some_and(is_stopped)
    }

    /// Whether at most its definition differs from the step's.
    pub fn has_arguments_of(&self, step: &Step) -> bool {
        match self.arguments {
            0 => self.place.request == step.place.request,
            arguments => arguments == step.arguments,
        }
    }

    /// Whether both are outside agents, or in the tools of one. To any other step, a session stands
    /// for all that is in it.
    pub fn is_beside(&self, step: &Step) -> bool {
        u64::from(self.within) == step.within.as_ref().map_or(0, |it| it.session)
    }

    /// Whether it is this step's, and has no outcome to give.
    pub fn is_forgotten(&self, step: &Step) -> bool {
        self.has_arguments_of(step) && (self.state == State::None || self.retired)
    }

    /// The step, if it ended and is not packed.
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
pub(super) struct Fingerprints(HashTable<u32>);

impl Fingerprints {
    /// Of those placed by these entries.
    pub fn new(nodes: &[Node], placed: Range<u64>) -> Self {
        let mut table = HashTable::with_capacity(nodes.len());
        let fingerprint = |index: &u32| nodes[*index as usize].place.fingerprint;
        let hash = |index: &u32| fingerprint(index).digest() as u64;
        for (index, _) in (0..).zip(nodes).filter(|(_, node)| placed.contains(&node.placed)) {
            table
                .entry(hash(&index), |other| fingerprint(other) == fingerprint(&index), hash)
                .or_insert(index);
        }
        Self(table)
    }

    pub fn contains(&self, fingerprint: Hash, nodes: &[Node]) -> bool {
        let same = |index: &u32| nodes[*index as usize].place.fingerprint == fingerprint;
        self.0.find(fingerprint.digest() as u64, same).is_some()
    }
}
