//! The entries of a record. Postcard stores fields and variants by position, so a released
//! format can only gain variants at the end. The fields that serde skips are those of format 2,
//! which [`codec`](super::codec) stores in front of the entry.

use super::{CallNumber, SessionEnd, Turn, Within};
use crate::types::{Changes, Error, Hash, RunState, Spend, Usage, Usd, Why};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// Where a construct stood, what it asked, and what had led to it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Place {
    pub key: Arc<str>,
    pub request: Hash,
    /// A hash of the requests and outcomes before it on its path.
    pub fingerprint: Hash,
}

/// The number of a step's entry, the id of a [`Join`](Entry::Join), or 0 for the start of the run.
pub(crate) type Link = u64;

/// How a step is connected to the others. These links make the record a graph, which tells what
/// each effect rests on.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Links {
    /// What came right before it on its path.
    pub follows: Link,
    /// A hash of the `.key`s of the branches around it, or 0 if they have none.
    pub item: u64,
    /// A hash of the items of the branches around it that have no `.key`, or 0 if none is known.
    pub content: u32,
}

/// Other items are no news as long as the step asks for the same.
impl PartialEq for Links {
    fn eq(&self, other: &Self) -> bool {
        (self.follows, self.item) == (other.follows, other.item)
    }
}

/// Which replay rule applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Class {
    Pure,
    Reading,
    Writing,
    Once,
    Gate,
    /// `now`, `random`, `sleep`, `patched`, and who has won a race.
    Value,
    Emit,
    /// A fan-out, a workflow's code or the input: nothing to replay, but evidence of an edit.
    Mark,
}

impl Class {
    /// Whether it is work that progress and summaries count.
    pub fn is_step(self) -> bool {
        matches!(self, Self::Pure | Self::Reading | Self::Writing | Self::Once)
    }

    /// Whether it is a step that changes the world.
    pub fn writes(self) -> bool {
        matches!(self, Self::Writing | Self::Once)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub place: Place,
    pub class: Class,
    /// The agent's or the `#[step]`'s name.
    pub name: Arc<str>,
    pub label: Option<Arc<str>>,
    pub phase: Option<Arc<str>>,
    pub once: Option<Arc<str>>,
    pub no_cache: bool,
    /// `None` in format 1.
    #[serde(skip)]
    pub links: Option<Links>,
    /// A hash of its name and its goal or arguments: the request without the definition. It is 0
    /// in format 1.
    #[serde(skip)]
    pub arguments: u64,
    /// The entries of the approvals that it has taken as arguments.
    #[serde(skip)]
    pub takes: Vec<u64>,
    /// The entry of the approval that covers it without being an argument.
    #[serde(skip)]
    pub covered_by: Option<u64>,
    /// Set if it is part of an agent's work.
    #[serde(skip)]
    pub within: Option<Arc<Within>>,
}

impl Step {
    /// Its session and its number there, if it is a tool call.
    pub fn call(&self) -> Option<(u64, CallNumber)> {
        self.within.as_ref().and_then(|within| Some((within.session, within.call?)))
    }

    /// Whether it is a tool call whose `once` key stands for that call alone.
    pub fn has_private_key(&self) -> bool {
        self.call().is_some() && self.once.as_deref() == Some(&self.place.request.short_hex())
    }
}

/// A step's result.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub json: String,
    pub changes: Option<Box<Changes>>,
    pub conversation: Option<String>,
    pub drifted: bool,
}

impl Answer {
    pub fn new(json: String) -> Self {
        Self { json, ..Self::default() }
    }
}

/// Why the workflow was not given a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Withheld {
    /// A person must say whether the `once` step had its effect.
    InDoubt,
    /// `retries` tries again, after this many tries.
    Retried(u32),
}

/// Its first fields are those of [`Head`](super::Head).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Finished {
    pub step: Step,
    /// What the budget was charged: for a call that was cut off, its whole reservation.
    pub spend: Spend,
    /// A copy of [`Step::covered_by`], which format 1 has only here.
    pub approval: Option<u64>,
    pub outcome: Result<Answer, Error>,
    pub why: Why,
    pub started: u64,
    pub micros: u64,
    pub usage: Usage,
    pub cost: Option<Usd>,
    pub attempts: u32,
    pub model: Option<String>,
    /// The fingerprint after it, which spares a replay in the same place from hashing the outcome.
    /// Format 1 has none for a step that writes.
    pub leads_to: Option<Hash>,
    /// The entry of the effect in whose place a person let it execute.
    #[serde(skip)]
    pub replaces: Option<u64>,
    /// Set if it did not execute: the person who kept or gave its outcome, or empty if none did.
    #[serde(skip)]
    pub kept_by: Option<String>,
    #[serde(skip)]
    pub withheld: Option<Withheld>,
    /// Set if it is an agent that has recorded turns.
    #[serde(skip)]
    pub session: Option<Box<SessionEnd>>,
}

impl Finished {
    /// What the step has cost, with the executions that it went on from.
    pub fn whole_spend(&self) -> Spend {
        self.spend + self.session.as_ref().map_or_else(Spend::default, |it| it.earlier)
    }

    /// What the step counts beyond its known bill.
    pub fn written_off(&self) -> Spend {
        let (tokens, usd) = (self.usage.total(), self.cost.unwrap_or_default());
        Spend { agents: 0, ..self.whole_spend() - Spend { agents: 0, tokens, usd } }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Entry {
    /// It is first for [`Head::read`](super::Head::read).
    Finished(Arc<Finished>),
    /// An attempt begins.
    Began {
        at: u64,
    },
    /// This attempt's code or input is not that of the earlier ones, whose answers are now free
    /// to move.
    Diverged,
    /// All that came before was copied from another run.
    Forked,
    /// A workflow's code, or the run's input.
    Mark(Place),
    FanOut {
        place: Place,
        width: u64,
        phase: Option<Arc<str>>,
    },
    /// A `fail_fast` fan-out started this many branches and no more; 0 once it has started all.
    Tripped {
        place: Place,
        admitted: u64,
    },
    /// An agent call, or a step that is `once`, approved or charged for, is about to act.
    /// If it never finishes, it cost `owed`.
    Started {
        step: Step,
        at: u64,
        owed: Spend,
    },
    /// A new `owed` for a step in flight.
    Owed {
        key: Arc<str>,
        owed: Spend,
    },
    /// The entry with this number now stands at `to`.
    Moved {
        entry: u64,
        to: Place,
        #[serde(skip)]
        links: Option<Links>,
    },
    /// The entry with this number is not to be replayed again.
    Retired {
        entry: u64,
    },
    /// The run is no longer expected to come to the entry with this number. It replays if it does.
    Replaced {
        entry: u64,
    },
    /// A person wants the steps at or under this key run again.
    Redo {
        key: String,
    },
    /// The entry's number is the question's id.
    Asked {
        key: Arc<str>,
        body: String,
        #[serde(skip)]
        links: Option<Links>,
    },
    /// The fingerprint tells a line that is replayed from a new one.
    Log {
        key: Arc<str>,
        text: String,
        fingerprint: Option<Hash>,
    },
    Phase {
        title: Arc<str>,
        fingerprint: Hash,
    },
    Ended {
        at: u64,
        state: RunState,
    },
    /// A value that holds for the rest of the run, and for its forks.
    Remembered {
        name: String,
        value: String,
    },
    /// The earlier entries that this attempt has used, as the first and the length of each stretch.
    Replayed {
        stretches: Vec<(u64, u64)>,
    },
    /// Branches of an open fan-out, by token: those that it handed over next, in order, and those
    /// that lost their turn.
    Turns {
        taken: Vec<u64>,
        dropped: Vec<u64>,
    },
    /// The call in flight at this key is going to a worker, and so can outlive the attempt.
    Sent {
        key: Arc<str>,
    },
    /// This attempt takes up the call that an earlier one left with a worker, and what it owed.
    Reattached {
        key: Arc<str>,
    },
    /// A plain step is taking a while. It is for those who watch, and means nothing to a resume.
    Underway {
        step: Step,
        at: u64,
    },
    /// A path that had come to `own` goes on from the `ends` of other branches too.
    Join {
        id: Link,
        own: Link,
        ends: Vec<Link>,
    },
    /// The failures, or the voided approvals, with these entry numbers are to be tried again.
    Retry {
        entries: Vec<u64>,
    },
    /// The run is forked, has new input, or is resumed after it completed. From here on, edits
    /// apply to its past too.
    Revised {
        new_input: bool,
    },
    /// The step with this entry number has changed, and keeps its outcome.
    Kept {
        entry: u64,
        by: Option<String>,
    },
    /// A `fail_fast` fan-out has started this many branches so far.
    Admitted {
        place: Place,
        branches: u64,
    },
    /// A person has let another step go ahead of this effect. It holds up no new step any more, but
    /// its own step may still come for it.
    Passed {
        entry: u64,
        /// Whether that other step is of the same function and branch, and so has taken its place
        /// for any step but one with its very arguments.
        by_namesake: bool,
    },
    /// A person has said that no step is to be in doubt for the damaged entries up to this one.
    Waived {
        entry: u64,
    },
    /// An agent step begins to record its work. The entry's number is the [session](super::session)'s id.
    Session {
        step: Step,
    },
    Turn(Arc<Turn>),
    /// More of an agent's answer, for those who watch.
    Delta {
        key: Arc<str>,
        text: String,
    },
    /// The text so far at this key is void.
    Reset {
        key: Arc<str>,
    },
    /// The agent at this key goes on with this session, from the turn with this entry number.
    Continued {
        key: Arc<str>,
        session: u64,
        /// The [arguments](Step::arguments) by which the session is found from now on.
        arguments: u64,
        turn: u64,
    },
    /// The attempt that has ended to wait goes on in its process, and replays nothing.
    Woke {
        at: u64,
    },
}
