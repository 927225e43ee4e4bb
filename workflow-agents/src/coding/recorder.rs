//! Hands what a program says to the runtime, in order, without making its output wait for the store.

use super::progress::{Conversation, Progress};
use crate::{excerpt::shorten, keys::Keys};
use parking_lot::Mutex;
use std::collections::VecDeque;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use workflow_runtime::{Result, StepCtx, ext};

/// How much of each end of one text a transcript keeps.
const END_BYTES: usize = 16 << 10;
const TRANSCRIPT_BYTES: usize = 8 << 20;
/// How much of each end of a tool call is kept to remind the agent of it.
const CALL_END_BYTES: usize = 120;

pub(super) struct Recorder<'a> {
    ctx: &'a StepCtx,
    keys: &'a Keys,
    state: Mutex<State>,
    added: Notify,
    /// Cancelled when a record cannot be stored. The program must not go on without.
    pub failed: CancellationToken,
}

#[derive(Default)]
struct State {
    progress: Progress,
    queue: VecDeque<Item>,
    transcript_bytes: usize,
    /// The tool calls that have begun, in short.
    calls: Vec<String>,
    /// The end of the streamed text, while it may be the start of a key.
    held_back: String,
    /// Whether the next record is the first of a turn.
    is_turn: bool,
    is_closed: bool,
}

enum Item {
    Line { role: &'static str, name: Option<String>, text: String },
    Text(String),
    Record { call: Option<String>, is_turn: bool },
}

impl<'a> Recorder<'a> {
    pub fn new(ctx: &'a StepCtx, keys: &'a Keys, progress: Progress) -> Self {
        let state = Mutex::new(State { progress, ..State::default() });
        Self { ctx, keys, state, added: Notify::new(), failed: CancellationToken::new() }
    }

    pub fn progress(&self) -> Progress {
        self.state.lock().progress.clone()
    }

    /// Changes what the next record says.
    pub fn update(&self, change: impl FnOnce(&mut Progress)) {
        change(&mut self.state.lock().progress);
    }

    pub fn conversation(&self) -> Conversation {
        self.state.lock().progress.conversation.clone()
    }

    /// Adds to the transcript, with long texts shortened.
    pub fn line(&self, role: &'static str, name: Option<&str>, text: &str) {
        let mut state = self.state.lock();
        if state.transcript_bytes > TRANSCRIPT_BYTES {
            return;
        }
        let text = shorten(text, END_BYTES).into_owned();
        state.transcript_bytes += text.len() + 64;
        state.queue.push_back(Item::Line { role, name: name.map(str::to_owned), text });
        if state.transcript_bytes > TRANSCRIPT_BYTES {
            let text = "The rest is left out.".into();
            state.queue.push_back(Item::Line { role: "note", name: None, text });
        }
        self.added.notify_one();
    }

    /// Streams more of the answer.
    pub fn text(&self, text: &str) {
        let mut state = self.state.lock();
        let mut text = self.keys.redact(std::mem::take(&mut state.held_back) + text);
        state.held_back = text.split_off(text.len() - self.keys.possible_start(&text));
        if !text.is_empty() {
            state.queue.push_back(Item::Text(text));
            self.added.notify_one();
        }
    }

    /// Notes that a model has asked for tools once more.
    pub fn begin_turn(&self) {
        self.state.lock().is_turn = true;
    }

    /// Records that a tool call has begun.
    pub fn call(&self, name: &str, arguments: &str) {
        self.line("call", Some(name), arguments);
        let call = format!("{name} {}", shorten(arguments, CALL_END_BYTES)).replace('\n', " ");
        self.state.lock().calls.push(call.clone());
        self.queue_record(Some(call));
    }

    pub fn take_calls(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().calls)
    }

    /// Records the progress, with the lines and charges since the last record.
    pub fn record(&self) {
        self.queue_record(None);
    }

    /// Lets [`store`](Self::store) end.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.added.notify_one();
    }

    /// Works through the queue until it is closed. After a failure it still passes the lines on.
    pub async fn store(&self) -> Result<()> {
        let mut stored = Ok(());
        loop {
            let (item, is_closed) = {
                let mut state = self.state.lock();
                (state.queue.pop_front(), state.is_closed)
            };
            match item {
                Some(Item::Line { role, name, text }) => {
                    self.ctx.transcribe(role, name.as_deref(), &text);
                }
                Some(Item::Text(text)) => self.ctx.stream(&text),
                Some(Item::Record { call, is_turn }) if stored.is_ok() => {
                    // Charges do not queue, so the record has them all, and must say so.
                    let progress = Progress { call, ..self.progress() };
                    stored = ext::record_part(self.ctx, &progress, is_turn).await;
                    if stored.is_err() {
                        self.failed.cancel();
                    }
                }
                Some(Item::Record { .. }) => {}
                None if is_closed => return stored,
                None => self.added.notified().await,
            }
        }
    }

    fn queue_record(&self, call: Option<String>) {
        let mut state = self.state.lock();
        // Without a session there is nothing to go on from.
        if state.progress.conversation.session.is_empty() {
            return;
        }
        state.held_back.clear();
        let is_turn = std::mem::take(&mut state.is_turn);
        let is_queued = matches!(state.queue.back(), Some(Item::Record { .. }));
        if is_turn || call.is_some() || !is_queued {
            state.queue.push_back(Item::Record { call, is_turn });
        }
        self.added.notify_one();
    }
}
