//! One attempt at a run: what its contexts share, and the loop that drives it.

mod control;
mod drive;
mod info;

pub(crate) use control::Control;
pub(crate) use drive::Ending;
pub(crate) use info::Details;
pub use info::{FanOutSummary, Preview, RunInfo, RunState, Summary};

use crate::budget::Ledger;
use crate::gate::Board;
use crate::record::{Entry, Finished, Hash, Journal, Replay};
use crate::runner::Shared;
use crate::step::OnceKeys;
use crate::store::Change;
use crate::{AgentRuntime, Error, Event, Result, RuntimeId, ctx::keys};
use parking_lot::Mutex;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Failures of each sort that a summary lists.
const LISTED: usize = 10;
/// Microseconds between updates of a running run's stored summary.
const REFRESH: u64 = 1_000_000;

pub(crate) struct Run {
    pub shared: Arc<Shared>,
    pub runtime: Arc<AgentRuntime>,
    pub runtime_id: RuntimeId,
    pub id: String,
    pub number: u64,
    pub details: Details,
    pub orders: Orders,
    /// Whether failures replay as they were, as when a waiting run wakes.
    pub keeps_failures: bool,
    pub control: Arc<Control>,
    pub journal: Journal,
    pub replay: Mutex<Replay>,
    pub ledger: Ledger,
    /// Its own limit on agent calls, if workers execute them.
    pub width: Option<Arc<crate::limiter::Limiter>>,
    pub gates: Board,
    pub once: OnceKeys,
    /// Set in a dry resume.
    pub preview: Option<Mutex<Preview>>,
    /// Set if it goes on with made-up answers.
    pub findings: std::sync::OnceLock<Mutex<crate::estimate::Findings>>,
    pub tally: Tally,
    /// Steps and writes in flight. An ending run waits for them.
    pub working: Counter,
    pub sleeping: Counter,
    /// Live branches.
    pub seats: Counter,
}

/// What a person has said beforehand about steps that would wait for them.
#[derive(Clone, Default)]
pub(crate) struct Orders {
    pub redo_all: bool,
    pub keep_all: bool,
    pub keep: Vec<String>,
}

impl Orders {
    pub fn keeps(&self, key: &str) -> bool {
        self.keep_all || self.keep.iter().any(|keep| keys::is_under(key, keep))
    }
}

#[derive(Default)]
pub(crate) struct Tally {
    summary: Mutex<Summary>,
    refreshed: AtomicU64,
    /// Whether the latch has kept any step from its outcome.
    refused: AtomicBool,
    /// Whether the last poll left it with nothing to do but sleep.
    pub asleep: AtomicBool,
}

#[derive(Clone, Default)]
pub(crate) struct Counter(Arc<AtomicUsize>);

/// Counts one until it is dropped.
pub(crate) struct Counted(Counter);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn add(&self, change: isize) {
        self.0.fetch_add(change as usize, Relaxed);
    }

    pub fn count(&self) -> Counted {
        self.add(1);
        Counted(self.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.add(-1);
    }
}

impl Run {
    /// Whether another step may start.
    pub fn admit(&self) -> Result<()> {
        self.control.error().map_or(Ok(()), |error| Err(self.refuse(error)))
    }

    /// Latches a run-fatal error on its way to the workflow.
    pub fn refuse(&self, error: Error) -> Error {
        self.tally.refused.store(true, Relaxed);
        self.control.latch(error.clone());
        error
    }

    pub fn was_refused(&self) -> bool {
        self.tally.refused.load(Relaxed)
    }

    pub fn notify(&self, event: impl FnOnce() -> Event) {
        if self.is_observed() {
            self.shared.observe(&self.runtime_id, &self.id, &event());
        }
    }

    /// Tells observers what an entry says.
    pub fn announce(&self, number: u64, entry: impl FnOnce() -> Entry) {
        if let Some(event) =
            self.is_observed().then(|| Event::of(&self.id, number, entry())).flatten()
        {
            self.notify(|| event);
        }
    }

    /// Stores a log line or a phase, unless an earlier attempt did.
    pub fn say(&self, said: Hash, entry: Entry) {
        if !self.replay.lock().history.said.contains(&said) {
            self.journal.note_entry(&entry);
        }
        self.announce(0, || entry);
    }

    /// The value that the run has under `name`, which is `value` if it had none.
    pub fn remember(&self, name: &str, value: &str) -> String {
        let remembered = &mut self.replay.lock().history.remembered;
        let value = remembered.entry(name.into()).or_insert_with(|| {
            self.journal.note_entry(&Entry::Remembered { name: name.into(), value: value.into() });
            value.into()
        });
        value.clone()
    }

    pub fn foresee(&self, add: impl FnOnce(&mut Preview)) {
        if let Some(preview) = &self.preview {
            add(&mut preview.lock());
        }
    }

    pub fn count_execution(&self, finished: &Finished) {
        let mut summary = self.tally.summary.lock();
        *summary.executed.entry(finished.why).or_default() += 1;
        match &finished.outcome {
            Ok(_) => summary.succeeded += 1,
            Err(error) => summary.count_failure(error),
        }
        drop(summary);

        let (now, last) = (finished.started + finished.micros, self.tally.refreshed.load(Relaxed));
        let state = || Change::State(RunState::Running, self.details_now(None).to_json());
        if self.journal.has_gap() {
            // Until the store has the extent, the gap before this result looks like damage.
            let state = state();
            drop(self.journal.write(|batch| batch.changes.push(state)));
        } else if last == 0 || now > last + REFRESH {
            self.tally.refreshed.store(now, Relaxed);
            if last != 0 {
                let state = state();
                self.journal.note(|batch| batch.changes.push(state));
            }
        }
    }

    pub fn count_replay(&self, finished: &Finished) {
        let mut summary = self.tally.summary.lock();
        match &finished.outcome {
            Ok(_) => summary.replayed += 1,
            Err(error) => summary.count_failure(error),
        }
        summary.saved = summary.saved + finished.spend;
    }

    pub fn count_fan_out<'a>(
        &self,
        key: &str,
        succeeded: usize,
        total: usize,
        failures: impl Iterator<Item = &'a Error>,
    ) {
        let failures: Vec<_> = failures.take(LISTED).map(Error::brief).collect();
        let fan_outs = &mut self.tally.summary.lock().fan_outs;
        if !failures.is_empty() && fan_outs.len() < LISTED {
            let (key, succeeded, total) = (key.into(), succeeded as u64, total as u64);
            fan_outs.push(FanOutSummary { key, succeeded, total, failures });
        }
    }

    pub fn details_now(&self, error: Option<&Error>) -> Details {
        let summary = Summary {
            unreadable: self.replay.lock().history.unreadable.len() as u64,
            spent: self.ledger.spent(),
            error: error.map(Error::brief),
            ..self.tally.summary.lock().clone()
        };
        let (heard, deadline) = (self.gates.heard(), self.gates.next_deadline());
        let extent = self.journal.extent(&self.details.extent);
        Details { summary, heard, deadline, extent, ..self.details.clone() }
    }

    fn is_observed(&self) -> bool {
        !self.shared.observers.is_empty() && self.preview.is_none()
    }
}

impl Summary {
    fn count_failure(&mut self, error: &Error) {
        // A step that was cut off has not failed; it is still to do, or no longer wanted.
        use crate::ErrorKind::{Interrupted, Skipped, Stopped};
        if !matches!(error.kind(), Stopped | Interrupted | Skipped) {
            self.failed += 1;
            self.failures.extend((self.failures.len() < LISTED).then(|| error.brief()));
        }
    }
}
