//! The losers of a race stand with its winner. Their code does not run again, so their outcomes
//! are found by the keys that they had when the race ended.

use super::{History, Replay, node::Node};
use crate::record::{Class, RACE, Raced};
use crate::types::Key;
use std::collections::HashSet;

/// The indexes of the nodes, in the order of their keys.
pub(super) struct InKeyOrder(Vec<usize>);

impl InKeyOrder {
    fn of(history: &History) -> Self {
        let mut all = Vec::from_iter(0..history.nodes.len());
        all.sort_unstable_by_key(|index| &history.nodes[*index].place.key);
        Self(all)
    }

    /// What the winner and what the losers have left, of the race whose outcome has the number `entry`.
    fn inside(&self, history: &History, entry: u64, raced: &Raced) -> (Vec<usize>, Vec<usize>) {
        let Some(winner) = &raced.winner else { return Default::default() };
        let (prefix, winner) = (format!("{}/", raced.key), format!("{}/{winner}", raced.key));
        let key = |index: &usize| &*history.nodes[*index].place.key;
        let inside = self.0[self.0.partition_point(|it| key(it) < &*prefix)..].iter();
        let inside = inside.take_while(|it| key(it).starts_with(&prefix)).copied();
        let counts = |node: &Node| node.placed < entry && !node.is_superseded();
        let inside = inside.filter(|it| counts(&history.nodes[*it]));
        inside.partition(|it| Key::new(key(it)).is_under(&winner))
    }
}

impl History {
    /// The indexes of the nodes that have lost a race.
    pub(super) fn all_losers(&self) -> HashSet<usize> {
        let (mut order, mut losers) = (None, HashSet::new());
        for (index, node) in self.nodes.iter().enumerate() {
            if node.class == Class::Value && !node.retired && self.name(index) == RACE {
                let answer = self.recorded(index).and_then(|it| it.1.outcome.clone().ok());
                let Some(raced) = answer.and_then(|it| serde_json::from_str(&it.json).ok()) else {
                    continue;
                };
                let order = order.get_or_insert_with(|| InKeyOrder::of(self));
                losers.extend(order.inside(self, node.id, &raced).1);
            }
        }
        losers
    }
}

impl Replay {
    fn inside_race(&mut self, entry: u64, raced: &Raced) -> (Vec<usize>, Vec<usize>) {
        let order = self.in_key_order.get_or_insert_with(|| InKeyOrder::of(&self.history));
        order.inside(&self.history, entry, raced)
    }

    /// The run has come to all that the losers did, of the race whose outcome is `entry`. Gives the
    /// indexes of the nodes that no step had claimed.
    pub fn claim_losers(&mut self, entry: u64, raced: &Raced) -> Vec<usize> {
        let mut losers = self.inside_race(entry, raced).1;
        losers.retain(|index| !self.node(*index).claimed);
        for index in &losers {
            let node = &mut self.history.nodes[*index];
            // As if it had moved, so that nothing places it anew.
            (node.claimed, node.moved) = (true, true);
        }
        self.claims += losers.len();
        losers
    }

    /// The winner's branch has ended. If it came to none of its recorded outcomes, an edit may have
    /// put another race in this one's place. The real one then needs what its `losers` have done.
    pub fn confirm_winner(&mut self, entry: u64, raced: &Raced, losers: Vec<usize>) {
        if losers.is_empty() {
            return;
        }
        let mut own = self.inside_race(entry, raced).0;
        own.retain(|index| self.node(*index).is_available() || self.node(*index).claimed);
        own.retain(|index| self.node(*index).class != Class::Mark);
        if !own.is_empty() && own.iter().all(|index| !self.node(*index).claimed) {
            losers.into_iter().for_each(|index| self.give_back(index));
        }
    }

    /// A race is about to record its end. Each branch has gone as far as its record goes, so what
    /// earlier code has left under the losers' keys belongs to another step.
    pub fn disown_leftovers(&mut self, raced: &Raced) {
        for index in self.inside_race(u64::MAX, raced).1 {
            if !(self.node(index).claimed || self.is_current(self.node(index))) {
                self.release(index);
            }
        }
    }

    /// The race whose outcome is `entry` has ended otherwise since.
    pub fn retire_race(&mut self, entry: u64) {
        self.history.index_of(entry).inspect(|index| self.retire(*index));
    }
}
