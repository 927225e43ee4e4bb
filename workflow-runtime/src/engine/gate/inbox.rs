//! The messages that a run has been sent and has not received.

use crate::record::{Sent, parse};
use crate::store::QuestionRow;
use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::future::poll_fn;
use std::task::{Poll, Waker};

#[derive(Default)]
pub(super) struct Inbox(Mutex<State>);

#[derive(Default)]
struct State {
    by_name: HashMap<String, Queue>,
    /// The id of the newest. The store may show one again until it has been closed.
    newest: u64,
}

#[derive(Default)]
struct Queue {
    /// Each with its id, oldest first.
    messages: VecDeque<(u64, Sent)>,
    /// By the ids of their questions, so that the first to wait is woken first.
    receivers: BTreeMap<u64, Waker>,
}

/// Leaves nothing behind of a wait that has ended without a message.
struct Receiver<'a>(&'a Inbox, &'a str, u64);

impl Drop for Receiver<'_> {
    fn drop(&mut self) {
        let Self(inbox, name, question) = self;
        if let Some(queue) = inbox.0.lock().by_name.get_mut(*name) {
            queue.receivers.remove(question);
        }
    }
}

impl Queue {
    fn has_one_by(&self, deadline: Option<u64>) -> bool {
        self.messages.front().is_some_and(|(_, it)| deadline.is_none_or(|last| it.at <= last))
    }
}

impl Inbox {
    /// Takes in a message. They must come in the order of their ids.
    pub fn add(&self, row: &QuestionRow) {
        let mut state = self.0.lock();
        if row.id <= state.newest {
            return;
        }
        state.newest = row.id;
        let Ok(sent) = parse::<Sent>(&row.body, &row.key) else {
            return tracing::warn!("a stored message is damaged, and cannot be received");
        };
        let queue = state.by_name.entry(sent.name.clone()).or_default();
        queue.messages.push_back((row.id, sent));
        std::mem::take(&mut queue.receivers).into_values().for_each(Waker::wake);
    }

    /// When the one that [`take`](Self::take) would give was stored.
    pub fn next_at(&self, name: &str, deadline: Option<u64>) -> Option<u64> {
        let state = self.0.lock();
        Some(state.by_name.get(name).filter(|it| it.has_one_by(deadline))?.messages.front()?.1.at)
    }

    /// The oldest with this name, unless it came after the deadline.
    pub fn take(&self, name: &str, deadline: Option<u64>) -> Option<(u64, Sent)> {
        let mut state = self.0.lock();
        state.by_name.get_mut(name).filter(|it| it.has_one_by(deadline))?.messages.pop_front()
    }

    /// Completes when there is one to take. It takes none, so it can be dropped.
    pub async fn filled(&self, name: &str, deadline: Option<u64>, question: u64) {
        let _receiver = Receiver(self, name, question);
        poll_fn(|cx| {
            let mut state = self.0.lock();
            let queue = state.by_name.entry(name.into()).or_default();
            if queue.has_one_by(deadline) {
                return Poll::Ready(());
            }
            queue.receivers.insert(question, cx.waker().clone());
            Poll::Pending
        })
        .await
    }
}
