//! An agent's answer on its way to readers.
//!
//! They read it from the record like any other event, so none can hold up the run and a late one
//! misses nothing. Pieces are gathered for a moment first, since each entry is a write.

use crate::engine::step::{Host, Shared};
use crate::engine::{Run, StepCtx};
use crate::record::Entry;
use parking_lot::Mutex;
use std::sync::{Arc, Weak};
use std::{mem, time::Duration};
use tokio::runtime::Handle;

const GATHERING: Duration = Duration::from_millis(50);

/// What an executor has streamed.
#[derive(Default)]
pub(crate) struct Text {
    /// All since the last reset, and how much of that has been sent.
    text: String,
    sent: usize,
    /// Whether readers have text that is void.
    is_stale: bool,
    is_queued: bool,
    is_used: bool,
    has_ended: bool,
}

impl Text {
    /// Whether readers must start afresh, and the text that they lack.
    pub fn take_news(&mut self) -> (bool, String) {
        self.is_queued = false;
        let sent = mem::replace(&mut self.sent, self.text.len());
        (mem::take(&mut self.is_stale), self.text[sent..].into())
    }

    fn reset(&mut self) {
        self.is_stale |= mem::take(&mut self.sent) > 0;
        self.text.clear();
    }

    fn take_entries(&mut self, key: &Arc<str>) -> Vec<Entry> {
        let (is_stale, text) = self.take_news();
        let reset = is_stale.then(|| Entry::Reset { key: key.clone() });
        let delta = (!text.is_empty()).then(|| Entry::Delta { key: key.clone(), text });
        reset.into_iter().chain(delta).collect()
    }
}

impl StepCtx {
    /// Passes on more of an agent's answer, as [`Event::Delta`](crate::Event::Delta). It never waits,
    /// and any thread may call it. If the reply turns out to be another text, the runtime mends that.
    pub fn stream(&self, text: &str) {
        self.change_text(|it| {
            // An earlier execution may have left some.
            it.is_stale |= !mem::replace(&mut it.is_used, true) && self.0.host.has_run_before();
            it.text += text;
        });
    }

    /// Voids the text so far, as when a request is cut off and sent again.
    pub fn reset_stream(&self) {
        self.change_text(Text::reset);
    }

    /// The last entries of a step that has this answer, or has failed.
    pub(super) fn end_stream(&self, answer: Option<&str>) -> Vec<Entry> {
        let mut it = self.0.text.lock();
        it.has_ended = true;
        if !it.is_used {
            return Vec::new();
        }
        if answer.is_none_or(|answer| !answer.starts_with(&it.text[..it.sent])) {
            it.reset();
        }
        answer.unwrap_or_default().clone_into(&mut it.text);
        it.take_entries(&self.0.key)
    }

    fn change_text(&self, change: impl FnOnce(&mut Text)) {
        let mut it = self.0.text.lock();
        change(&mut it);
        if (it.is_stale || it.sent < it.text.len()) && !mem::replace(&mut it.is_queued, true) {
            drop(it);
            self.0.host.has_text(self);
        }
    }
}

/// The steps of a run that have text to send. They share one timer.
pub(crate) struct Streams {
    queued: Mutex<Vec<Weak<Shared<dyn Host>>>>,
    tokio: Handle,
}

impl Streams {
    pub fn new() -> Self {
        Self { queued: Mutex::default(), tokio: Handle::current() }
    }

    pub fn queue(run: &Arc<Run>, ctx: &StepCtx) {
        let mut queued = run.streams.queued.lock();
        queued.push(Arc::downgrade(&ctx.0));
        if queued.len() == 1 {
            let weak = Arc::downgrade(run);
            run.streams.tokio.spawn(async move {
                tokio::time::sleep(GATHERING).await;
                weak.upgrade().inspect(|run| Self::flush(run));
            });
        }
    }

    fn flush(run: &Run) {
        let queued = mem::take(&mut *run.streams.queued.lock());
        for ctx in queued.iter().filter_map(Weak::upgrade).map(StepCtx) {
            // Held until the entries have their numbers, so that the step's end cannot overtake them.
            let mut text = ctx.0.text.lock();
            let entries = if text.has_ended { continue } else { text.take_entries(&ctx.0.key) };
            run.journal.note(|batch| entries.iter().for_each(|entry| _ = batch.append(entry)));
            entries.into_iter().for_each(|entry| run.announce(0, || entry));
        }
    }
}
