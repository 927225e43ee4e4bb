//! The one place that decides what a step gets.
//!
//! A run's [`History`] and a [`Wanted`] step go in. A [`Verdict`] comes out, with the entries to
//! append. Nothing here locks, writes or waits. Start with [`rules`], which lists the rules in order.
//!
//! | File | Job |
//! |---|---|
//! | `rules` | What a step gets, given the recorded outcome that is its own, if any |
//! | `verdicts` | The verdicts that several rules give, and what each appends |
//! | `matching`, `moved` | Which recorded outcome is a step's own |
//! | `past` | Which outcomes are final, and which effects the run has not come to |
//! | `sessions` | Which recorded turns an agent goes on from |
//! | `races` | Which outcomes have lost a race, and stand with its winner |
//! | `retry` | Which failures a resume tries again |
//! | `edits` | Evidence that the code has changed |
//! | `position` | What a path carries from one step to the next |
//! | `history`, `node`, `graph`, `once`, `approvals`, `format1` | The record, as read |

mod approvals;
mod edits;
mod format1;
mod graph;
mod history;
mod matching;
mod moved;
mod node;
mod once;
mod past;
mod position;
mod queues;
mod races;
mod retry;
mod rules;
mod sessions;
#[cfg(test)]
mod tests;
mod verdicts;

pub(crate) use history::{History, Started};
pub(crate) use once::Once;
pub(crate) use position::{Position, fingerprint_after};
pub(crate) use retry::Retry;

use crate::record::{Answer, Entry, Finished, Step};
use crate::types::{Error, Key, QuestionKind, Why};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// One attempt's reading of a record. It remembers which outcomes the attempt's steps have claimed.
pub(crate) struct Replay {
    pub history: History,
    /// The number of this attempt's first entry.
    pub began: u64,
    /// How many nodes have been claimed. It rises for as long as branches find their own outcomes.
    pub claims: usize,
    orders: Orders,
    entries: Vec<Entry>,
    by_key: node::ByKey,
    /// Like the two after it, this index is built on the first miss. A plain resume has none.
    fingerprints: Option<node::Fingerprints>,
    movable: Option<queues::Queues<moved::Pool>>,
    past: Option<past::Past>,
    in_key_order: Option<races::InKeyOrder>,
    diverged: bool,
    code_seen: HashSet<u128>,
    misses_blamed_on_damage: usize,
}

/// What a person has said of the steps that would wait for them. Redos by key are in the record.
#[derive(Clone, Default)]
pub(crate) struct Orders {
    pub redo_all: bool,
    pub redo_changed: bool,
    pub keep_all: bool,
    pub keep_changed: bool,
    /// Keys, which cover the steps under them.
    pub keep: Vec<String>,
    /// Who gave these orders.
    pub by: Option<String>,
    /// The keys at which a question was answered with "keep", and by whom.
    kept: HashMap<Arc<str>, String>,
    /// The entries that their own steps will come for.
    reached: Arc<HashSet<u64>>,
    /// The steps that have their old arguments in some branch, or if they write, in some pass.
    unchanged: HashSet<String>,
}

/// A step in search of its outcome.
pub(crate) struct Wanted<'a> {
    pub step: &'a Step,
    pub position: &'a Position,
    /// How long it has let the other branches go first.
    pub waited: Wait,
    /// Whether a person could see a question of these rules at its key before this attempt began.
    pub listed: bool,
    /// Whether it is a gate whose own question an earlier attempt has left open.
    pub is_asked: bool,
    /// Whether it is in a race that is over, so that it may never have begun.
    pub has_lost: bool,
    /// Whether it is an agent that has its session already, from an earlier try.
    pub has_session: bool,
    pub once: Option<&'a OnceFacts>,
    /// Tries a recorded answer, and keeps its value if it can be used.
    pub accept: &'a mut dyn FnMut(&Answer) -> Result<(), Unusable>,
}

/// What is known of a `once` step's name and key.
#[derive(Default)]
pub(crate) struct OnceFacts {
    pub idempotent: bool,
    /// By this run.
    pub own: Option<Once>,
    /// By its forks and the runs that it was forked from, or with `across_runs` by any run.
    pub shared: Option<Elsewhere>,
    /// By an unfinished run with the same workflow and input.
    pub twin: Option<Elsewhere>,
}

/// Another run's execution of a `once` step.
pub(crate) struct Elsewhere {
    pub run: String,
    /// `None` if it is in doubt. An error is a refusal on which an effect rests.
    pub outcome: Option<Result<Answer, Error>>,
}

/// Why a recorded answer cannot be given to its step.
pub(crate) enum Unusable {
    /// It does not fit the step's type, for this reason.
    Type(String),
    /// Its commit no longer exists. The value was accepted.
    ChangesLost,
    /// There is no telling now, which ends the run.
    Unknown(Error),
}

/// How long a step lets other branches go first, so that it takes nothing which is theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Wait {
    No,
    /// Until the running branches have gone as far as the record takes them.
    Replayed,
    /// Until nothing in the run executes, so that queued branches have had their turn too.
    Idle,
    /// Until, besides, every step that waited for `Idle` has gone on.
    Settled,
}

/// A recorded outcome, and the number of its entry.
#[derive(Clone, Debug)]
pub(crate) struct Recorded(pub u64, pub Arc<Finished>);

#[derive(Debug)]
pub(crate) enum Verdict {
    /// Give the step this outcome. `kept` is set if the step has changed: to who kept it, if anyone.
    Reuse {
        recorded: Recorded,
        kept: Option<String>,
    },
    /// Give the step the result of another with its `once` key. It has done nothing itself.
    Share(Recorded),
    /// Store this outcome as the step's own, without executing it.
    Adopt {
        outcome: Result<Answer, Error>,
        source: Option<Recorded>,
        by: String,
    },
    Execute(Execute),
    /// Put this to a person, and then come again. `about` is the entry that it concerns, or 0.
    Ask {
        kind: QuestionKind,
        about: u64,
    },
    /// Come again after this long.
    Wait(Wait),
    /// End the run.
    Halt(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Execute {
    pub why: Why,
    /// The effect that a person has let it execute in place of.
    pub replaces: Option<u64>,
    /// The step's own last entry, such as that of its failure.
    pub follows_up: Option<u64>,
    /// How many tries its `retries` had made when the run was cut off.
    pub tries: u32,
    /// The session whose turns an agent starts from.
    pub session: Option<u64>,
    /// Whether that was only cut off, so that this is no new try.
    pub goes_on: bool,
}

impl Execute {
    pub fn because(why: Why) -> Self {
        Self { why, replaces: None, follows_up: None, tries: 0, session: None, goes_on: false }
    }
}

impl Replay {
    pub fn new(mut history: History, began: u64, orders: Orders) -> Self {
        Self {
            by_key: node::ByKey::new(&mut history.nodes),
            history,
            began,
            claims: 0,
            orders,
            entries: Vec::new(),
            fingerprints: None,
            movable: None,
            past: None,
            in_key_order: None,
            diverged: false,
            code_seen: HashSet::new(),
            misses_blamed_on_damage: 0,
        }
    }

    /// The entries that the calls so far want appended.
    pub fn take_entries(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.entries)
    }

    pub fn has_unclaimed(&self) -> bool {
        self.claims < self.history.nodes.len()
    }

    /// The orders, with what this attempt has found out about keeping. A step cannot tell whether it
    /// is new or changed until the steps after it have come, so a dry run tries such orders first.
    pub fn informed_orders(&mut self) -> Orders {
        let reached = self.history.nodes.iter().filter(|it| it.is_owned());
        Orders {
            reached: Arc::new(reached.map(|it| it.id).collect()),
            ..std::mem::take(&mut self.orders)
        }
    }

    /// Whether that dry run has seen its own step come for this entry.
    pub fn will_be_reached(&self, entry: u64) -> bool {
        self.orders.reached.contains(&entry)
    }

    /// Frees the record of an attempt that has ended.
    pub fn forget(&mut self) {
        let unreadable = std::mem::take(&mut self.history.unreadable);
        *self = Self::new(History::default(), self.began, Orders::default());
        self.history.unreadable = unreadable;
    }

    /// The nodes that stand at a key, newest first, each with its index.
    fn at(&self, key: &str) -> impl Iterator<Item = (usize, &node::Node)> + use<'_> {
        self.by_key.at(key, &self.history.nodes)
    }

    fn node(&self, index: usize) -> &node::Node {
        &self.history.nodes[index]
    }
}

impl Orders {
    pub fn is_empty(&self) -> bool {
        let for_many = self.redo_all || self.redo_changed || self.keep_all || self.keep_changed;
        !for_many && self.keep.is_empty()
    }

    pub fn keeps(&self) -> bool {
        self.keep_all || self.keep_changed || !self.keep.is_empty()
    }

    /// Takes a key, `all` or `changed`.
    pub fn add_keep(&mut self, key: String) {
        match &*key {
            "all" => self.keep_all = true,
            "changed" => self.keep_changed = true,
            _ => self.keep.push(key),
        }
    }

    fn names(&self, key: &str) -> bool {
        self.keep.iter().any(|keep| Key::new(key).is_under(keep))
    }

    /// Who, if anyone, wants the step at `key` kept although it would wait for this reason.
    fn keeper(&self, key: &str, why: Why) -> Option<String> {
        let is_ordered =
            self.keep_all || (self.keep_changed && why == Why::RequestChanged) || self.names(key);
        let by = || self.by.clone().unwrap_or_else(|| "a person".into());
        self.kept.get(key).cloned().or_else(|| is_ordered.then(by))
    }
}
