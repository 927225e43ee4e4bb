//! The [sessions](crate::record::session) of agents that have not completed, and which step goes on
//! with each.
//!
//! To other steps a session is one node, which is an effect once the agent may have written. Its
//! turns and calls are found by their numbers, so no edit can mistake one for another. When the agent
//! completes, its outcome stands for all of that.

use super::node::{End, Node, State};
use super::{History, Recorded, Replay, Verdict, Wait, Wanted};
use crate::record::{CallNumber, Step, Turn};
use crate::types::{ErrorKind, Key, Why};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Sessions {
    open: HashMap<u64, Session>,
    /// Their ids, by their steps' [arguments](Step::arguments).
    by_arguments: HashMap<u64, Vec<u64>>,
    /// The nodes that an outcome has made needless.
    pub dropped: HashSet<u64>,
}

#[derive(Default)]
struct Session {
    /// Each with the number of its entry.
    turns: Vec<(u64, Arc<Turn>)>,
    calls: HashMap<CallNumber, Recorded>,
    /// The `once` keys of the writing calls that have begun and have no outcome.
    begun: HashMap<CallNumber, Arc<str>>,
    underway: HashSet<CallNumber>,
    /// The nodes of the workflows that it has called as tools.
    nested: Vec<u64>,
    /// The entry with which its last execution has ended, or 0.
    failure: u64,
    /// The entry with which a step has gone on with it, if no turn has come since, or 0.
    continued: u64,
    is_asking: bool,
}

impl History {
    /// This attempt begins a session. It has no node, as its step holds on to it.
    pub fn begin_session(&mut self, id: u64) {
        self.sessions.open.insert(id, Session::default());
    }

    /// The turns of a session, each with the number of its entry.
    pub fn turns(&self, session: u64) -> &[(u64, Arc<Turn>)] {
        self.sessions.open.get(&session).map_or(&[], |it| &it.turns)
    }

    /// The calls of a session that have outcomes.
    #[cfg(feature = "remote")]
    pub fn calls(&self, session: u64) -> impl Iterator<Item = (&CallNumber, &Recorded)> {
        self.sessions.open.get(&session).into_iter().flat_map(|it| &it.calls)
    }

    pub fn call(&self, session: u64, call: CallNumber) -> Option<&Recorded> {
        self.sessions.open.get(&session)?.calls.get(&call)
    }

    /// The `once` key under which this call has begun, whatever its tool has become since.
    pub fn begun_under(&self, session: u64, call: CallNumber) -> Option<Arc<str>> {
        self.sessions.open.get(&session)?.begun.get(&call).cloned()
    }

    pub fn add_turn(&mut self, entry: u64, turn: Arc<Turn>) {
        let (id, index) = (turn.session, turn.index as usize);
        if turn.may_have_written {
            self.has_acted(id);
        }
        // A turn that follows a damaged one makes no sense without it.
        if let Some(session) = self.sessions.open.get_mut(&id).filter(|it| index <= it.turns.len())
        {
            session.turns.truncate(index);
            session.turns.push((entry, turn));
            session.continued = 0;
        }
    }

    /// Takes in the outcome of a tool call, or of an agent that has a session.
    pub fn add_to_sessions(&mut self, recorded: &Recorded) {
        let Recorded(entry, finished) = recorded;
        let error = finished.outcome.as_ref().err();
        if let Some((id, call)) = finished.step.call()
            && finished.withheld.is_none()
            && !error.is_some_and(|error| error.is_interruption())
            && let Some(session) = self.sessions.open.get_mut(&id)
        {
            session.begun.remove(&call);
            session.calls.insert(call, recorded.clone());
            let (nested, key) = (std::mem::take(&mut session.nested), &finished.step.place.key);
            let is_inside = |node: &Node| Key::new(&node.place.key).is_under(key);
            let (inside, others): (Vec<_>, _) = nested
                .into_iter()
                .partition(|id| self.index_of(*id).is_none_or(|it| is_inside(&self.nodes[it])));
            self.sessions.open.entry(id).and_modify(|session| session.nested = others);
            self.drop_nodes(inside);
        }
        let Some(id) = finished.session.as_ref().map(|it| it.id) else { return };
        match (error, self.sessions.open.get_mut(&id)) {
            // An outcome that a step has only been given is no end of the session that it names.
            _ if finished.kept_by.is_some() => {}
            (Some(error), Some(session)) => {
                session.failure = *entry;
                // Another try would only come to the same end with those replies.
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidOutput | ErrorKind::Truncated | ErrorKind::Refused
                ) {
                    self.forget_repairs(id);
                }
            }
            _ => self.drop_nodes(vec![id]),
        }
    }

    /// Takes a session back to before the first reply that did not fit.
    pub fn forget_repairs(&mut self, session: u64) {
        if let Some(Session { turns, .. }) = self.sessions.open.get_mut(&session) {
            turns.truncate(turns.iter().position(|it| it.1.is_reply).unwrap_or(usize::MAX));
        }
    }

    /// The sessions that have turns, and in whose place no step has started over.
    pub fn open_sessions(&self) -> Vec<u64> {
        let is_over = |node: &Node| node.retired || node.is_superseded();
        let is_open = |id: &u64| self.index_of(*id).is_none_or(|it| !is_over(&self.nodes[it]));
        let with_turns = self.sessions.open.iter().filter(|(_, it)| !it.turns.is_empty());
        with_turns.map(|(id, _)| *id).filter(is_open).collect()
    }

    pub(super) fn read_session(&mut self, id: u64, step: &Step) {
        let node = Node::new(id, step.place.clone(), step.class, State::None, End::None);
        let mut node = node.linked(step.links, step.arguments, 0);
        self.nest(&mut node, step);
        self.nodes.push(node);
        self.unfinished.insert(id, step.name.clone());
        self.sessions.by_arguments.entry(step.arguments).or_default().push(id);
        self.begin_session(id);
    }

    /// A person may have kept the session for another goal.
    pub(super) fn read_continued(&mut self, entry: u64, id: u64, arguments: u64) {
        self.sessions.open.entry(id).and_modify(|it| it.continued = entry);
        if let Some(index) = self.index_of(id)
            && std::mem::replace(&mut self.nodes[index].arguments, arguments) != arguments
        {
            self.sessions.by_arguments.entry(arguments).or_default().push(id);
        }
    }

    pub(super) fn read_underway(&mut self, step: &Step) {
        if let Some((id, call)) = step.call() {
            self.sessions.open.entry(id).and_modify(|it| _ = it.underway.insert(call));
        }
    }

    /// Whether an earlier attempt got as far as to start this call's workflow.
    pub fn was_underway(&self, (session, call): (u64, CallNumber)) -> bool {
        self.sessions.open.get(&session).is_some_and(|it| it.underway.contains(&call))
    }

    /// Takes note of a step inside an agent that has stored its intent.
    pub(super) fn read_intent(&mut self, step: &Step) {
        if let Some(((id, call), key)) = step.call().zip(step.once.clone()) {
            self.sessions.open.entry(id).and_modify(|it| _ = it.begun.insert(call, key));
            self.has_acted(id);
        }
    }

    /// Adds a step's node to the session that it is in, if any.
    pub(super) fn nest(&mut self, node: &mut Node, step: &Step) {
        if let Some(within) = &step.within {
            node.within = within.session as u32;
            self.sessions.open.entry(within.session).and_modify(|it| it.nested.push(node.id));
            if node.is_effect {
                self.has_acted(within.session);
            }
        }
    }

    /// Finds the sessions in which a question is open.
    pub(super) fn settle_sessions(&mut self) {
        let around = |key: &'_ Arc<str>| {
            Vec::from_iter(key.match_indices("/t").map(|it| key[..it.0].to_owned()))
        };
        let mut newest = HashMap::new();
        for (id, question) in &self.questions {
            for key in around(&question.key) {
                newest.entry(key).and_modify(|it| *it = u64::max(*it, *id)).or_insert(*id);
            }
        }
        for (id, session) in &mut self.sessions.open {
            let node = self.nodes.binary_search_by_key(id, |node| node.id).ok();
            // An older question is that of an agent which had this key before an edit.
            session.is_asking =
                node.and_then(|it| newest.get(&*self.nodes[it].place.key)) > Some(id);
        }
    }

    /// Forgets these nodes, and the sessions among them with all that is inside those.
    pub(super) fn drop_nodes(&mut self, mut ids: Vec<u64>) {
        while let Some(id) = ids.pop() {
            ids.extend(self.sessions.open.remove(&id).into_iter().flat_map(|it| it.nested));
            if let Some(index) = self.index_of(id) {
                let node = &mut self.nodes[index];
                (node.retired, node.replaced) = (true, true);
                self.sessions.dropped.insert(id);
            }
        }
    }

    pub(super) fn is_session(&self, id: u64) -> bool {
        self.sessions.open.contains_key(&id)
    }

    /// The indexes of the nodes that belong to the session or the failed agent at `index`.
    pub(super) fn inside(&self, index: usize) -> Vec<usize> {
        let node = &self.nodes[index];
        if self.sessions.open.is_empty() {
            return Vec::new();
        }
        let named =
            node.read().filter(|it| it.kept_by.is_none()).and_then(|it| it.session.as_ref());
        let (mut open, mut inside) = (vec![named.map_or(node.id, |it| it.id)], Vec::new());
        while let Some(id) = open.pop() {
            open.extend(self.sessions.open.get(&id).into_iter().flat_map(|it| &it.nested));
            inside.extend(self.index_of(id).filter(|it| *it != index));
        }
        inside
    }

    fn has_acted(&mut self, session: u64) {
        let mut next = self.index_of(session);
        // The agent may itself be in a workflow that another has called.
        while let Some(index) = next.filter(|&index| !self.nodes[index].is_effect) {
            self.nodes[index].is_effect = true;
            let id = self.nodes[index].id;
            let is_nested = self.nodes[index].place.key.contains("/t");
            let mut outer = self.sessions.open.iter().take_while(|_| is_nested);
            next =
                outer.find(|(_, it)| it.nested.contains(&id)).and_then(|it| self.index_of(*it.0));
        }
    }
}

impl Replay {
    /// Whether `key` is inside an agent that has gone on in this attempt.
    pub fn is_in_a_claimed_session(&self, key: &str) -> bool {
        let mut agents = key.match_indices("/t").flat_map(|(end, _)| self.at(&key[..end]));
        agents.any(|(_, node)| node.claimed && self.history.is_session(node.id))
    }

    /// The outcome that this very tool call has had.
    pub(super) fn find_call(&self, step: &Step) -> Option<Recorded> {
        let (session, call) = step.call()?;
        let recorded = self.history.call(session, call)?;
        (recorded.1.step.place.request == step.place.request).then(|| recorded.clone())
    }

    pub(super) fn has_session_in_place(&self, wanted: &Wanted) -> bool {
        let place = &wanted.step.place;
        !self.history.sessions.open.is_empty()
            && self.at(&place.key).any(|(_, node)| {
                let is_over = node.claimed || node.retired || node.replaced;
                node.place == *place && !is_over && !self.history.turns(node.id).is_empty()
            })
    }

    /// Whether a damaged entry may be the outcome of an execution that went on with the session at
    /// `index` and recorded no turn. An edit may have given it an executor that records none.
    pub(super) fn may_have_ended(&self, index: usize) -> bool {
        let session = self.history.sessions.open.get(&self.node(index).id);
        let continued = session.map(|it| &it.continued).filter(|entry| **entry > 0);
        continued.is_some() && self.history.unreadable.last() > continued
    }

    /// The index of the session that is this step's. One that has acted, or is asking a person,
    /// follows its step through any edit that leaves the goal alone. Any other has only read, and
    /// counts for as long as a reading step's result would, or has had a limit raised.
    pub(super) fn find_session(&self, wanted: &Wanted) -> Result<Option<usize>, Wait> {
        let (step, sessions) = (wanted.step, &self.history.sessions);
        let Some(alike) = sessions.by_arguments.get(&step.arguments) else { return Ok(None) };
        let is_own = |index: &usize| {
            let node = self.node(*index);
            let Some(session) = sessions.open.get(&node.id) else { return false };
            let failure = self.history.index_of(session.failure).map(|it| self.node(it));
            let error = failure.and_then(|it| it.read()?.outcome.as_ref().err());
            let is_at_a_limit = error.is_some_and(|it| it.kind() == ErrorKind::Truncated);
            let is_unchanged = (node.place.request == step.place.request || is_at_a_limit)
                && node.place.fingerprint == step.place.fingerprint;
            !(node.claimed || node.retired || node.is_superseded())
                && node.has_arguments_of(step)
                && failure.is_none_or(|it| it.state != State::Failed || it.retired)
                && (is_unchanged || node.is_effect || session.is_asking)
        };
        if let Some(here) = self.at(&step.place.key).map(|(index, _)| index).find(is_own) {
            return Ok(Some(here));
        }
        // Its own outcome may be a damaged one, and then the session of a like agent is not its own.
        if self.history.generations.is_empty() && self.may_have_lost(wanted) {
            return Ok(None);
        }
        let (branch, item) = (Key::new(&step.place.key).branch(), wanted.position.links.item);
        let mut others = alike.iter().filter_map(|id| self.history.index_of(*id)).filter(is_own);
        let is_near = |index: &usize| Key::new(&self.node(*index).place.key).branch() == branch;
        if let Some(near) = others.clone().find(is_near) {
            return Ok(Some(near));
        }
        // One that has failed right here has not moved, so another branch's session is not its own.
        if self.at(&step.place.key).any(|(_, node)| node.retried && node.place == step.place) {
            return Ok(None);
        }
        let is_same_item = |other: u64| other == item || other == 0 || item == 0;
        let may_move = |node: &Node| !node.held && is_same_item(node.links.item);
        match others.find(|&index| may_move(self.node(index))) {
            Some(_) if wanted.waited == Wait::No => Err(Wait::Replayed),
            Some(_) if wanted.waited < Wait::Idle => Err(Wait::Idle),
            other => Ok(other),
        }
    }

    /// Executes the step from the last turn of the session at `index`. `redone` is its verdict if a
    /// person has had it execute in place of an earlier outcome.
    pub(super) fn go_on(
        &mut self,
        wanted: &Wanted,
        index: usize,
        redone: Option<Verdict>,
    ) -> Verdict {
        let why = match self.why(wanted.step) {
            Why::FailedBefore => Why::FailedBefore,
            _ => Why::Interrupted,
        };
        self.claim(index, &wanted.step.place, wanted.step.links);
        let mut verdict = redone.unwrap_or_else(|| self.execute(wanted, why, None));
        if let Verdict::Execute(plan) = &mut verdict {
            plan.session = Some(self.node(index).id);
            plan.goes_on = why == Why::Interrupted;
        }
        verdict
    }
}
