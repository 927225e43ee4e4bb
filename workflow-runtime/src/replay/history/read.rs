//! Builds a history from a record's entries, one at a time.

use super::{Asked, History, Started};
use crate::record::{Body, Class, Entry, Extent, Finished, Head, Place, Step, parse};
use crate::replay::node::{End, Node, State};
use crate::replay::{Once, Recorded, format1::Walk, graph::Join};
use crate::store::{QuestionRow, Store, StoreResult, pages::each_entry};
use crate::types::{Error, Key, RunState, Spend};
use std::{collections::BTreeSet, sync::Arc};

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
        let dropped = std::mem::take(&mut history.sessions.dropped);
        if !dropped.is_empty() {
            history.nodes.retain(|node| !dropped.contains(&node.id));
        }
        Ok(history)
    }

    /// Ends the reading of earlier attempts, given the questions that they have left open.
    pub fn settle(&mut self, open: &[QuestionRow]) {
        self.close_attempt();
        let mut asked = std::mem::take(&mut self.questions);
        for row in open {
            let Some(mut question) = asked.remove(&row.id) else { continue };
            question.is_decided = row.decision.is_some() && is_gate(&row.body, &row.key);
            self.questions.insert(row.id, question);
        }
        self.settle_sessions();
        self.link_format_1();
    }

    /// Gives false for an entry that is damaged, or that damage has shown twice.
    fn add(&mut self, id: u64, bytes: &[u8]) -> bool {
        self.last = self.last.max(id);
        let Some(body) = Entry::intact(id, bytes).filter(|_| id > self.last_read) else {
            self.damaged.extend((id > self.last_read).then_some(id));
            return false;
        };
        self.skip_to(id);
        if let Some((head, finished)) = Head::read(body) {
            // Only a call that has reserved again can have given up a reservation.
            if !self.reserved_again.is_empty() && self.reserved_again.remove(&head.place.key) {
                let whole = postcard::from_bytes::<Finished>(finished);
                self.written_off = self.written_off
                    + whole.map_or_else(|_| Spend::default(), |it| it.written_off());
            }
            self.count(&head.place.key, head.name, head.spend);
            self.has_format_2 |= head.links.is_some();
            let end = End::Packed(self.packed.len());
            let node = Node::new(id, head.place, head.class, State::Completed, end);
            self.nodes.push(node.linked(head.links, head.arguments, head.spend.agents));
            self.packed.extend_from_slice(finished);
        } else if let Some(entry) = Entry::read(body) {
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

    pub fn apply(&mut self, id: u64, entry: Entry) {
        self.last = self.last.max(id);
        match entry {
            Entry::Began { .. } => {
                self.close_attempt();
                (self.began, self.stretches) = (id, Vec::new());
            }
            Entry::Diverged => self.begin_generation(self.began),
            Entry::Forked => {
                self.close_attempt();
                self.left.clear();
                self.questions.clear();
                (self.forked, self.spent, self.written_off) =
                    (id, Spend::default(), Spend::default());
            }
            Entry::Mark(place) | Entry::FanOut { place, .. } => {
                self.note_code(&place);
                self.nodes.push(Node::new(id, place, Class::Mark, State::None, End::None));
            }
            Entry::Tripped { place, admitted } => {
                self.note_started(place, Started { branches: admitted, tripped: true });
            }
            Entry::Admitted { place, branches } => {
                self.note_started(place, Started { branches, tripped: false });
            }
            Entry::Join { id: link, own, ends } => {
                self.joins.entry(link).or_insert(Join { entry: id, own, ends });
            }
            Entry::Started { step, owed, .. } => {
                self.has_format_2 |= step.links.is_some();
                self.set_once(&step, Some(Once::begun(id, &step)));
                self.read_intent(&step);
                self.in_flight.insert(step.place.key.clone(), (id, step, owed));
            }
            Entry::Session { step } => self.read_session(id, &step),
            Entry::Turn(turn) => {
                self.in_flight.entry(turn.key.clone()).and_modify(|step| step.2 = turn.owed);
                self.charged.insert(turn.key.clone(), turn.charged);
                self.add_turn(id, turn);
            }
            Entry::Sent { key } => _ = self.sent.entry(key).or_insert(self.began),
            Entry::Reattached { key } => {
                if let Some((attempt, step, owed)) = self.left.remove(&key) {
                    (self.spent, self.written_off) = (self.spent - owed, self.written_off - owed);
                    self.sent.insert(key.clone(), attempt);
                    self.in_flight.insert(key, (id, step, owed));
                }
            }
            Entry::Owed { key, owed } => {
                self.reserved_again.insert(key.clone());
                self.in_flight.entry(key).and_modify(|step| step.2 = owed);
            }
            Entry::Finished(finished) => self.finish(id, finished),
            Entry::Moved { entry, to, links } => {
                self.note_code(&to);
                if let Some(asked) = self.questions.get_mut(&entry) {
                    (asked.key, asked.has_links) = (to.key, true);
                    asked.links = links.unwrap_or(asked.links);
                } else if let Some(node) = self.node(entry) {
                    (node.place, node.placed, node.replaced) = (to, id, false);
                    node.has_links |= links.is_some();
                    let former = node.links.follows;
                    node.links = links.unwrap_or(node.links);
                    if node.is_effect && node.links.follows != former {
                        self.former_links.push((entry, former));
                    }
                }
            }
            Entry::Retry { entries } => {
                for entry in entries {
                    if let Some(node) = self.node(entry) {
                        (node.retired, node.retried) = (true, true);
                    }
                }
            }
            Entry::Revised { new_input } => {
                self.revised = id;
                if new_input {
                    (self.input_changed, self.has_new_input) = (id, true);
                }
            }
            Entry::Kept { entry, by } => {
                if let Some(node) = self.node(entry) {
                    (node.kept, node.kept_by_person) = (true, by.is_some());
                }
            }
            Entry::Asked { key, links, body } => {
                self.has_format_2 |= links.is_some();
                if !is_gate(&body, &key) {
                    self.asked_at.insert(key.clone());
                }
                let (links, has_links) = (links.unwrap_or_default(), links.is_some());
                self.questions
                    .insert(id, Asked { key, links, has_links, is_decided: false, claimed: false });
            }
            Entry::Retired { entry } if self.is_session(entry) => self.drop_nodes(vec![entry]),
            Entry::Retired { entry } => {
                if let Some(node) = self.node(entry) {
                    node.retired = true;
                }
            }
            Entry::Replaced { entry } => {
                if let Some(node) = self.node(entry) {
                    (node.replaced, node.passed) = (true, None);
                }
            }
            Entry::Passed { entry, by_namesake } => {
                if let Some(node) = self.node(entry) {
                    (node.replaced, node.passed) = (true, Some(by_namesake));
                }
            }
            Entry::Waived { entry } => self.waived = entry,
            Entry::Remembered { name, value } => _ = self.remembered.insert(name, value),
            Entry::Redo { key } => {
                self.left.retain(|left, _| !Key::new(left).is_under(&key));
                self.redo.push((key, id));
            }
            Entry::Log { text, fingerprint: Some(fingerprint), .. } => {
                self.said.insert(fingerprint.then(&[b"log", text.as_bytes()]));
            }
            Entry::Phase { title, fingerprint } => {
                self.said.insert(fingerprint.then(&[b"phase", title.as_bytes()]));
            }
            Entry::Replayed { stretches } => self.stretches = stretches,
            Entry::Ended { state, .. } => {
                if state == RunState::Completed {
                    self.completed = id;
                    self.redo.clear();
                }
                if matches!(state, RunState::Completed | RunState::Waiting) && !self.has_format_2 {
                    self.last_walk =
                        Walk { began: self.began, stretches: std::mem::take(&mut self.stretches) };
                }
            }
            Entry::Continued { session, arguments, .. } => {
                self.read_continued(id, session, arguments)
            }
            Entry::Underway { step, .. } => self.read_underway(&step),
            Entry::Log { .. } | Entry::Delta { .. } | Entry::Reset { .. } | Entry::Woke { .. } => {}
            Entry::Turns { taken, dropped } => {
                for token in taken {
                    self.turns_taken += 1;
                    self.turns.insert(token, self.turns_taken);
                }
                dropped.iter().for_each(|token| _ = self.turns.remove(token));
            }
        }
    }

    fn note_code(&mut self, mark: &Place) {
        if mark.key.starts_with("#code")
            && self.code.insert(mark.key.clone(), mark.request).is_some_and(|it| it != mark.request)
        {
            self.code_changed = self.began;
        }
    }

    fn note_started(&mut self, place: Place, started: Started) {
        self.last_started.insert((place.request, Key::new(&place.key).branch()), started);
        self.started.insert(place, started);
    }

    /// The step at `key` has ended, at this cost.
    fn count(&mut self, key: &str, name: &str, spend: Spend) {
        if spend.agents == 0 && spend != Spend::default() {
            let most = self.charges.entry(name.into()).or_default();
            *most = *most + (spend - *most);
        }
        if !self.in_flight.is_empty() {
            self.in_flight.remove(key);
            self.charged.remove(key);
        }
        if !self.left.is_empty() {
            self.left.remove(key);
        }
        self.spent = self.spent + spend;
    }

    fn finish(&mut self, id: u64, finished: Arc<Finished>) {
        let step = &finished.step;
        self.has_format_2 |= step.links.is_some();
        self.count(&step.place.key, &step.name, finished.spend);
        self.written_off = self.written_off + finished.written_off();
        let recorded = Recorded(id, finished.clone());
        if step.once.is_some() {
            // Its session has the result of a call that shares its key with no other.
            let is_needless = finished.outcome.is_ok() && step.has_private_key();
            self.set_once(step, Once::after(&recorded).filter(|_| !is_needless));
        }
        self.add_to_sessions(&recorded);
        if step.call().is_some() {
            return;
        }
        let mut node = Node::finished(id, finished.clone());
        let was_performed = !finished.outcome.as_ref().is_err_and(Error::is_not_performed);
        // Format 1 let a reading agent use an approval up.
        if was_performed && (step.class.writes() || node.is_effect) {
            self.use_approvals(id, step, finished.approval);
        }
        self.nest(&mut node, step);
        self.nodes.push(node);
    }

    fn set_once(&mut self, step: &Step, state: Option<Once>) {
        let Some(key) = &step.once else { return };
        let by_name = self.once.entry(key.clone()).or_default();
        let before = match state {
            Some(state) => by_name.insert(step.name.clone(), state),
            None => by_name.remove(&step.name),
        };
        if let Some(Once::InDoubt { entry, .. }) = before
            && let Some(node) = self.node(entry).filter(|node| node.state == State::InDoubt)
        {
            node.replaced = true;
        }
    }

    /// Steps still in flight when an attempt ends were interrupted, and cost what they owed.
    fn close_attempt(&mut self) {
        let sent = std::mem::take(&mut self.sent);
        if self.in_flight.is_empty() {
            return;
        }
        let mut begun = Vec::new();
        for (id, step, owed) in std::mem::take(&mut self.in_flight).into_values() {
            self.spent = self.spent + owed;
            let known = self.charged.remove(&step.place.key).unwrap_or_default();
            self.written_off = self.written_off + Spend { agents: 0, ..owed - known };
            if step.call().is_some() {
                continue;
            }
            let mut node = Node::unfinished(id, &step);
            // Another call with its `once` key may have settled it.
            let known = step.once.as_ref().and_then(|key| self.once.get(key)?.get(&step.name));
            node.replaced = step.once.is_some() && known.is_none_or(|once| once.entry() != id);
            begun.push((node, step.clone()));
            self.unfinished.insert(id, step.name.clone());
            self.use_approvals(id, &step, step.covered_by);
            if let Some(&attempt) = sent.get(&step.place.key) {
                self.left.insert(step.place.key.clone(), (attempt, step, owed));
            }
        }
        // Finding a node takes them in order, which these are not.
        begun.iter_mut().for_each(|(node, step)| self.nest(node, step));
        self.nodes.extend(begun.into_iter().map(|(node, _)| node));
        self.nodes.sort_by_key(|node| node.id);
    }

    fn node(&mut self, id: u64) -> Option<&mut Node> {
        self.index_of(id).map(|index| &mut self.nodes[index])
    }
}

fn is_gate(question: &str, key: &str) -> bool {
    parse(question, key).is_ok_and(|body: Body| body.kind.is_gate())
}
