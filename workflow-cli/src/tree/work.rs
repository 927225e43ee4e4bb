//! What agents do inside their steps: their turns, and the tool calls that nest under them.

use super::Tree;
use crate::transcript;
use serde::Serialize;
use serde_json::Value;
use std::sync::Arc;
use workflow_runtime::{Key, Segment, StepReport, Usage, Usd};

/// An agent's work, over all the executions of its step that go on from each other.
#[derive(Default)]
pub(super) struct Work {
    /// Where its step stands.
    pub key: Arc<str>,
    pub status: Status,
    pub turns: u32,
    /// Whether more than one execution has done it.
    pub went_on: bool,
    pub tokens: u64,
    pub cost: Option<Usd>,
    /// The indexes of the items under it, but for those under another agent there.
    inside: Vec<usize>,
}

/// Where an agent that has not ended is.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Status {
    /// The tool call or command that it is at.
    pub call: Option<String>,
    pub directory: Option<String>,
    /// What `Runner::transcript` knows its last turn by.
    pub cursor: Option<u64>,
}

/// Whether it is the `t3` of `a1/t3/0`.
pub(super) fn is_turn(segment: &Segment<'_>) -> bool {
    !segment.is_branch && segment.name.starts_with('t')
}

/// The key of the nearest agent whose tool call this is, or lies in.
pub(crate) fn agent_around(key: &str) -> Option<&str> {
    if !key.contains("/t") {
        return None;
    }
    Key::new(key).segments().filter(is_turn).last()?.key.rsplit_once('/').map(|it| it.0)
}

/// The numbers of the turn and the call, if this is a tool call's own key.
pub(crate) fn call_numbers(key: &str) -> Option<[u64; 2]> {
    let (turn, index) = key[agent_around(key)?.len() + "/t".len()..].split_once('/')?;
    Some([turn.parse().ok()?, index.parse().ok()?])
}

impl Tree {
    pub fn has_turns(&self) -> bool {
        !self.turns.is_empty()
    }

    /// The work of the step that stands at `key`. The first call begins it.
    fn work_at(&mut self, key: &str) -> Option<usize> {
        let item = &mut self.items[*self.places.get(key)?];
        Some(*item.work.get_or_insert_with(|| {
            self.works.push(Work { key: item.key.clone(), ..Work::default() });
            self.works.len() - 1
        }))
    }

    /// Makes the item part of the work of the agent around it, if there is one.
    pub(super) fn nest(&mut self, index: usize) {
        let key = self.items[index].key.clone();
        if let Some(work) = agent_around(&key).and_then(|agent| self.work_at(agent)) {
            self.works[work].inside.push(index);
            self.items[index].within = Some(work);
        }
    }

    pub(super) fn add_turn(
        &mut self,
        key: &str,
        turn: u32,
        (usage, cost): (Usage, Option<Usd>),
        directory: Option<String>,
        lines: &[Value],
    ) {
        let Some(index) = self.work_at(key) else { return };
        self.turns.push((self.cursor, index));
        let work = &mut self.works[index];
        (work.turns, work.tokens, work.cost) = (turn, usage.total(), cost);
        let status = &mut work.status;
        status.cursor = Some(self.cursor);
        status.directory = directory.or(status.directory.take());
        transcript::follow_call(&mut status.call, lines);
    }

    /// What a call has cost is part of its agent's bill.
    pub(super) fn end_call(&mut self, call: &StepReport) {
        let Some(agent) = agent_around(&call.step.key) else { return };
        let Some(work) = self.work_at(agent).map(|index| &mut self.works[index]) else { return };
        let tokens = call.usage.total();
        work.status.call = None;
        (work.tokens, work.cost) = (work.tokens.saturating_add(tokens), sum(work.cost, call.cost));
        if let Some(tries) = self.failed.get_mut(agent) {
            tries.add(tokens, call.cost);
        }
    }

    /// Gives the step at `key` the work that has the turn with this cursor.
    pub(super) fn go_on(&mut self, key: &Arc<str>, turn: u64) {
        let Ok(at) = self.turns.binary_search_by_key(&turn, |it| it.0) else { return };
        let (work, Some(&index)) = (self.turns[at].1, self.places.get(key)) else { return };
        let former = self.places.get(&self.works[work].key).copied();
        if let Some(former) = former.filter(|it| self.items[*it].work == Some(work)) {
            self.unplace(former);
        }
        (self.items[index].work, self.works[work].status.cursor) = (Some(work), Some(turn));
        self.works[work].went_on = true;
        self.move_work(work, key);
    }

    /// Takes what is under an agent to where an edit has moved its step.
    pub(super) fn move_work(&mut self, work: usize, to: &Arc<str>) {
        let from = std::mem::replace(&mut self.works[work].key, to.clone());
        if from == *to {
            return;
        }
        for index in self.works[work].inside.clone() {
            let item = &self.items[index];
            if let Some(rest) = item.key.strip_prefix(&*from).filter(|_| item.is_placed) {
                self.move_item(index, format!("{to}{rest}").into());
            }
        }
    }

    /// The index of the outermost item around this one, or its own. It gives `None` if an agent on
    /// the way has started over since, or has left the tree.
    pub(super) fn outermost(&self, mut index: usize) -> Option<usize> {
        while let Some(work) = self.items[index].within {
            let agent = self.places.get(&self.works[work].key);
            index = *agent.filter(|it| self.items[**it].work == Some(work))?;
        }
        Some(index)
    }
}

pub(super) fn sum(a: Option<Usd>, b: Option<Usd>) -> Option<Usd> {
    a.into_iter().chain(b).reduce(|a, b| a + b)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_tells_its_agent_and_its_call() {
        let read = |key| (agent_around(key), call_numbers(key));
        assert_eq!(read("p0/t1/a1/t12/3"), (Some("p0/t1/a1"), Some([12, 3])));
        assert_eq!(read("a1/t3/0/c0/a2"), (Some("a1"), None));
        assert_eq!(read("a1/t3/0/a2/t1/0"), (Some("a1/t3/0/a2"), Some([1, 0])));
        // A branch may be keyed like a turn.
        assert_eq!(read("p0/t1/a1"), (None, None));
    }
}
