//! The losers of a race stand with its winner. Their code does not run again, so their outcomes
//! are found by the keys that they had when the race ended.

use super::{History, Replay};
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

    /// What the losers have left, of the race whose outcome has the number `entry`.
    fn losers(&self, history: &History, entry: u64, raced: &Raced) -> Vec<usize> {
        let Some(winner) = &raced.winner else { return Vec::new() };
        let (prefix, winner) = (format!("{}/", raced.key), format!("{}/{winner}", raced.key));
        let key = |index: &usize| &*history.nodes[*index].place.key;
        let inside = self.0[self.0.partition_point(|it| key(it) < &*prefix)..].iter();
        let inside = inside.take_while(|it| key(it).starts_with(&prefix)).copied();
        let has_lost =
            |it: &usize| history.nodes[*it].placed < entry && !Key::new(key(it)).is_under(&winner);
        inside.filter(has_lost).collect()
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
                losers.extend(order.losers(self, node.id, &raced));
            }
        }
        losers
    }
}

impl Replay {
    /// The run has come to all that the losers did, of the race whose outcome is `entry`.
    pub fn claim_losers(&mut self, entry: u64, raced: &Raced) {
        let order = self.in_key_order.get_or_insert_with(|| InKeyOrder::of(&self.history));
        for index in order.losers(&self.history, entry, raced) {
            let node = &mut self.history.nodes[index];
            self.claims += usize::from(!node.claimed);
            // As if it had moved, so that nothing places it anew.
            (node.claimed, node.moved) = (true, true);
        }
    }

    /// The race whose outcome is `entry` has ended otherwise since.
    pub fn retire_race(&mut self, entry: u64) {
        self.history.index_of(entry).inspect(|index| self.retire(*index));
    }
}
