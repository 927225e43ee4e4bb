//! Finds a recorded answer whose step has moved, in constant time however many requests are alike.

use super::{Class, Hash, node::Node};
use crate::ctx::keys;
use std::collections::{HashMap, VecDeque};

/// A way to look for an answer away from its key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Pool {
    /// All answers to a request.
    Any(Hash),
    /// Those given at one site, in whichever visit, within one branch and the branches inside it.
    Site(Hash, String, String),
    /// Those that their own step can no longer claim.
    Free(Hash),
    /// The free ones in one branch.
    FreeIn(Hash, String),
    /// The free writing steps of one agent in one branch, whatever they were asked.
    Writer(String, String),
}

/// Queues of node indexes. A claimed node is dropped when it comes to the front.
#[derive(Default)]
pub(super) struct Pools(HashMap<Pool, VecDeque<usize>>);

impl Pools {
    pub fn add(&mut self, index: usize, node: &Node) {
        if is_movable(node) {
            let request = node.place.request;
            self.push(Pool::Any(request), index);
            let (site, branches) = (keys::site(&node.place.key), keys::branches(&node.place.key));
            for end in branches.match_indices('/').map(|(at, _)| at + 1).chain([0]) {
                self.push(Pool::Site(request, site.clone(), branches[..end].into()), index);
            }
        }
    }

    pub fn free(&mut self, index: usize, node: &Node) {
        if !is_movable(node) {
            return;
        }
        let (request, branches) = (node.place.request, keys::branches(&node.place.key));
        if let Some(finished) = node.read().filter(|_| node.class == Class::Writing) {
            self.push(Pool::Writer(finished.step.name.to_string(), branches.clone()), index);
        }
        self.push(Pool::FreeIn(request, branches), index);
        self.push(Pool::Free(request), index);
    }

    pub fn first(&mut self, pool: &Pool, nodes: &[Node]) -> Option<usize> {
        let queue = self.0.get_mut(pool)?;
        // A replaced step still happened, so asking for the very same again needs a person.
        let gone = |node: &Node| {
            node.claimed || node.held || (node.replaced && matches!(pool, Pool::Writer(..)))
        };
        while queue.pop_front_if(|index| gone(&nodes[*index])).is_some() {}
        queue.front().copied()
    }

    fn push(&mut self, pool: Pool, index: usize) {
        self.0.entry(pool).or_default().push_back(index);
    }
}

fn is_movable(node: &Node) -> bool {
    matches!(node.class, Class::Pure | Class::Value | Class::Emit | Class::Writing)
        && !(node.claimed || node.retired)
        && node.is_completed()
}
