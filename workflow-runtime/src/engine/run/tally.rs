//! The counts behind an attempt's summary.

use crate::record::Withheld;
use crate::replay::Recorded;
use crate::types::{Error, FanOutSummary, Spend, Summary};
use std::collections::BTreeMap;

/// Failures of each sort that a summary lists.
const LISTED: usize = 10;

pub(crate) struct Tally {
    summary: Summary,
    /// The failures that nothing has followed in their own branch, by entry.
    unhandled: BTreeMap<u64, Error>,
}

impl Tally {
    /// `written_off` is that of the earlier attempts.
    pub fn new(written_off: Spend) -> Self {
        Self { summary: Summary { written_off, ..Summary::default() }, unhandled: BTreeMap::new() }
    }

    /// A call that was written off is going on at its worker after all.
    pub fn reattached(&mut self, owed: Spend) {
        self.summary.written_off = self.summary.written_off - owed;
    }

    pub fn executed(&mut self, recorded: &Recorded) {
        *self.summary.executed.entry(recorded.1.why).or_default() += 1;
        self.summary.written_off = self.summary.written_off + recorded.1.written_off();
        self.summary.succeeded += u64::from(self.succeeded(recorded));
    }

    pub fn replayed(&mut self, recorded: &Recorded, kept: bool) {
        if self.succeeded(recorded) {
            self.summary.replayed += 1;
            self.summary.kept += u64::from(kept);
        }
        self.summary.saved = self.summary.saved + recorded.1.whole_spend();
    }

    /// The branch has gone on from the failure with this entry number.
    pub fn handled(&mut self, entry: u64) {
        self.summary.handled += u64::from(self.unhandled.remove(&entry).is_some());
    }

    pub fn fan_out<'a>(
        &mut self,
        key: &str,
        succeeded: usize,
        total: usize,
        failures: impl Iterator<Item = &'a Error>,
    ) {
        let failures: Vec<_> = failures.take(LISTED).map(Error::brief).collect();
        if !failures.is_empty() && self.summary.fan_outs.len() < LISTED {
            let (key, succeeded, total) = (key.into(), succeeded as u64, total as u64);
            self.summary.fan_outs.push(FanOutSummary { key, succeeded, total, failures });
        }
    }

    pub fn summary(&self) -> Summary {
        let failures = self.unhandled.values().take(LISTED).map(Error::brief).collect();
        Summary { failed: self.unhandled.len() as u64, failures, ..self.summary.clone() }
    }

    /// Counts the outcome if it is a failure.
    fn succeeded(&mut self, Recorded(entry, finished): &Recorded) -> bool {
        use crate::types::ErrorKind::{Interrupted, Skipped, Stopped};
        let Err(error) = &finished.outcome else {
            self.summary.repaired += u64::from(finished.attempts > 1);
            let changes = finished.outcome.iter().filter_map(|it| it.changes.as_deref());
            let saved = changes.filter(|it| !it.is_empty()).filter_map(|it| it.reference.clone());
            let room = LISTED - self.summary.changed.len();
            self.summary
                .changed
                .extend(saved.take(room).map(|it| (finished.step.place.key.to_string(), it)));
            return true;
        };
        match finished.withheld {
            Some(Withheld::Retried(_)) => self.summary.handled += 1,
            Some(Withheld::InDoubt) => {}
            // A step that was cut off has not failed; it is still to do, or no longer wanted.
            None if matches!(error.kind(), Stopped | Interrupted | Skipped) => {}
            None => _ = self.unhandled.insert(*entry, error.clone()),
        }
        false
    }
}
