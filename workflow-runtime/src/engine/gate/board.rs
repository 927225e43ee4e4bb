//! The questions of one attempt: those that earlier ones left open, and the decisions that come in.

use super::inbox::Inbox;
use crate::record::{Body, Decided, parse};
use crate::store::{MESSAGE_IDS, QuestionRow};
use crate::types::{Key, QuestionKind};
use parking_lot::Mutex;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Poll, Waker};
use tokio_util::sync::CancellationToken;

pub(crate) struct Board {
    /// The keys at which a person could see a question before the attempt began, each with whether
    /// one of those was the replay rules'.
    listed: HashMap<String, bool>,
    /// Whether any step has asked to redo or keep. Until then a replay need not lock the state.
    has_reruns: AtomicBool,
    state: Mutex<State>,
    pub(super) inbox: Inbox,
}

#[derive(Default)]
struct State {
    /// Questions of earlier attempts that this one has not come to, by subject and branch.
    earlier: HashMap<(String, String), Vec<Earlier>>,
    /// The branches that have such a question, by subject and item.
    branches: HashMap<(String, u64), Vec<String>>,
    /// Those whose text or decision cannot be read. They are closed, and asked afresh.
    damaged: Vec<u64>,
    /// The present keys of those that an edit has moved.
    moved: BTreeMap<u64, String>,
    /// The keys under which the earlier ones are stored.
    stored_keys: HashMap<u64, String>,
    /// The questions whose decisions may still come.
    undecided: BTreeSet<u64>,
    decided: HashMap<u64, Decided>,
    waiting: HashMap<u64, Waiting>,
    /// What to cancel when a step replays the entry with this number.
    unreached: HashMap<u64, CancellationToken>,
    /// How many of the run's decisions have been read.
    heard: u64,
}

pub(super) struct Earlier {
    pub id: u64,
    pub key: String,
    pub body: Body,
}

struct Waiting {
    key: Arc<str>,
    kind: &'static str,
    deadline: Option<u64>,
    waker: Waker,
}

/// Where an earlier question may be found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    Key,
    Branch,
    /// Any branch with the same `.key`s around it.
    Item,
}

impl Board {
    pub fn new(open: Vec<QuestionRow>, moved: &BTreeMap<u64, String>, heard: u64) -> Self {
        let mut board = Self {
            listed: HashMap::new(),
            has_reruns: false.into(),
            state: Mutex::default(),
            inbox: Inbox::default(),
        };
        board.hear(&open, heard);
        let state = board.state.get_mut();
        for row in open.into_iter().filter(|row| row.id < MESSAGE_IDS) {
            let is_whole = row.decision.is_none() || state.decided.contains_key(&row.id);
            let Some(body) = parse::<Body>(&row.body, &row.key).ok().filter(|_| is_whole) else {
                state.damaged.push(row.id);
                continue;
            };
            state.undecided.extend(row.decision.is_none().then_some(row.id));
            let moved = moved.get(&row.id).cloned();
            state.moved.extend(moved.clone().map(|key| (row.id, key)));
            state.stored_keys.insert(row.id, row.key.clone());
            let key = moved.unwrap_or(row.key);
            let (subject, branch) = (body.subject.clone(), Key::new(&key).branch());
            *board.listed.entry(key.clone()).or_default() |= !body.kind.is_gate();
            state.branches.entry((subject.clone(), body.item)).or_default().push(branch.clone());
            state.earlier.entry((subject, branch)).or_default().push(Earlier {
                id: row.id,
                key,
                body,
            });
        }
        board
    }

    pub fn has_listed(&self) -> bool {
        !self.listed.is_empty()
    }

    pub fn was_asked(&self, key: &str) -> bool {
        self.has_listed() && self.listed.contains_key(key)
    }

    /// The same for a doubt, or whether to redo or keep.
    pub fn was_doubted(&self, key: &str) -> bool {
        self.has_listed() && self.listed.get(key) == Some(&true)
    }

    pub fn heard(&self) -> u64 {
        self.state.lock().heard
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.state.lock().waiting.values().filter_map(|waiting| waiting.deadline).min()
    }

    pub fn moved(&self) -> BTreeMap<u64, String> {
        self.state.lock().moved.clone()
    }

    /// The earlier questions that are to be closed as an attempt ends. While the run only `waits`,
    /// it may still come to a gate's question: one that a person has decided is never dropped, nor
    /// one whose branch is held up by a question of another kind.
    pub fn moot(&self, waits: bool) -> Vec<u64> {
        let state = self.state.lock();
        let mut holding = HashMap::<_, HashSet<_>>::new();
        for waiting in state.waiting.values() {
            holding.entry(Key::new(&waiting.key).branch()).or_default().insert(waiting.kind);
        }
        let may_be_reached = |branch: &str, earlier: &Earlier| {
            let kind = &earlier.body.kind;
            let mut outer = branch.match_indices('/').map(|(at, _)| &branch[..=at]).chain([""]);
            let is_other = |kinds: &HashSet<&str>| kinds.iter().any(|it| *it != kind.tag());
            let is_accepted = state.decided.contains_key(&earlier.id)
                && !matches!(kind, QuestionKind::Rerun { .. });
            is_accepted
                || (kind.is_gate() && outer.any(|branch| holding.get(branch).is_some_and(is_other)))
        };
        let all = state
            .earlier
            .iter()
            .flat_map(|((_, branch), all)| all.iter().map(move |it| (branch, it)));
        let moot = all.filter(|(branch, it)| !(waits && may_be_reached(branch, it)));
        moot.map(|(_, it)| it.id).chain(state.damaged.iter().copied()).collect()
    }

    /// The keys of the decided questions that no step has come to.
    pub fn unused_decisions(&self) -> Vec<String> {
        let state = self.state.lock();
        let decided =
            state.earlier.values().flatten().filter(|it| state.decided.contains_key(&it.id));
        decided.map(|it| it.key.clone()).collect()
    }

    /// Whether [`take`](Self::take) would find a question.
    pub(super) fn has(&self, subject: &str, key: &str, item: u64, reach: Reach) -> bool {
        self.state.lock().find(subject, key, item, reach).is_some()
    }

    pub(super) fn has_decided(&self, subject: &str, key: &str, item: u64, reach: Reach) -> bool {
        let mut state = self.state.lock();
        state.find(subject, key, item, reach).is_some_and(|(branch, index)| {
            state.decided.contains_key(&state.earlier[&(subject.into(), branch)][index].id)
        })
    }

    /// The earlier question about `subject`, which from now on stands at `key`.
    pub(super) fn take(
        &self,
        subject: &str,
        key: &str,
        item: u64,
        reach: Reach,
    ) -> Option<Earlier> {
        let mut state = self.state.lock();
        let (branch, index) = state.find(subject, key, item, reach)?;
        let earlier = state.earlier.get_mut(&(subject.into(), branch))?.remove(index);
        if earlier.key != key {
            state.moved.insert(earlier.id, key.into());
        }
        Some(earlier)
    }

    pub(super) fn hear(&self, rows: &[QuestionRow], heard: u64) {
        let mut state = self.state.lock();
        state.heard = state.heard.max(heard);
        for row in rows {
            if row.id >= MESSAGE_IDS {
                self.inbox.add(row);
            } else if let Some(decided) =
                row.decision.as_deref().and_then(|it| parse(it, &row.key).ok())
            {
                state.undecided.remove(&row.id);
                state.decided.insert(row.id, decided);
                if let Some(waiting) = state.waiting.remove(&row.id) {
                    waiting.waker.wake();
                }
            }
        }
    }

    /// Cancelled once its own step has come for this entry, after which there is nothing to ask.
    pub(super) fn watch(&self, entry: u64) -> CancellationToken {
        self.has_reruns.store(true, Relaxed);
        self.state.lock().unreached.entry(entry).or_default().clone()
    }

    /// A step has replayed this entry.
    pub fn reached(&self, entry: u64) {
        if self.has_reruns.load(Relaxed) {
            self.state.lock().unreached.remove(&entry).inspect(CancellationToken::cancel);
        }
    }

    /// This question is being stored.
    pub(super) fn expect(&self, id: u64) {
        self.state.lock().undecided.insert(id);
    }

    pub(super) fn oldest_undecided(&self) -> Option<u64> {
        self.state.lock().undecided.first().copied()
    }

    /// This question is being closed without a decision.
    pub fn withdraw(&self, id: u64) {
        let mut state = self.state.lock();
        state.undecided.remove(&id);
        state.waiting.remove(&id);
    }

    pub(super) fn stop_waiting(&self, id: u64) {
        self.state.lock().waiting.remove(&id);
    }

    pub(super) fn stored_key(&self, id: u64) -> Option<String> {
        self.state.lock().stored_keys.get(&id).cloned()
    }

    pub(super) fn is_decided(&self, id: u64) -> bool {
        self.state.lock().decided.contains_key(&id)
    }

    pub(super) fn take_decision(&self, id: u64) -> Option<Decided> {
        self.state.lock().decided.remove(&id)
    }

    pub(super) async fn decision(
        &self,
        id: u64,
        key: &Arc<str>,
        kind: &'static str,
        deadline: Option<u64>,
    ) -> Decided {
        poll_fn(|cx| {
            let mut state = self.state.lock();
            state.decided.remove(&id).map(Poll::Ready).unwrap_or_else(|| {
                let waiting =
                    Waiting { key: key.clone(), kind, deadline, waker: cx.waker().clone() };
                state.waiting.insert(id, waiting);
                Poll::Pending
            })
        })
        .await
    }
}

impl State {
    /// The branch that has the question, and its index there.
    fn find(
        &mut self,
        subject: &str,
        key: &str,
        item: u64,
        reach: Reach,
    ) -> Option<(String, usize)> {
        if self.earlier.is_empty() {
            return None;
        }
        let of = |branch: &String| {
            self.earlier.get(&(subject.into(), branch.clone())).filter(|it| !it.is_empty())
        };
        if reach == Reach::Item {
            let branches = self.branches.get_mut(&(subject.into(), item))?;
            while branches.pop_if(|branch| of(branch).is_none()).is_some() {}
            return Some((branches.last()?.clone(), 0));
        }
        let branch = Key::new(key).branch();
        let index = of(&branch)?.iter().position(|it| reach == Reach::Branch || it.key == key)?;
        Some((branch, index))
    }
}
