//! Reading runs.

use super::{Runner, conflict, read_output, watch::POLL};
use crate::record::{Details, Entry};
use crate::store::pages::each_entry;
use crate::store::{RunQuery, RunRow};
use crate::types::{Error, Event, Result, RunError, RunInfo, RunState};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::{collections::BTreeMap, ops::RangeInclusive};

/// Entries read at a time for events: few at first, and more while they fit in the bytes.
const PAGE: RangeInclusive<usize> = 32..=2048;
const PAGE_BYTES: usize = 4 << 20;

struct Page {
    events: Vec<(u64, Event)>,
    /// The number of its last entry.
    last: u64,
    /// How many entries to read for the next.
    next: usize,
}

/// Which runs [`Runner::list`] gives. Each condition narrows the choice.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RunFilter {
    query: RunQuery,
    tags: Vec<(String, String)>,
}

impl RunFilter {
    /// All runs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs of this workflow.
    pub fn workflow(mut self, name: impl Into<String>) -> Self {
        self.query.workflow = Some(name.into());
        self
    }

    /// Runs in this state, or in any of the states that are added like this.
    pub fn state(mut self, state: RunState) -> Self {
        self.query.states.get_or_insert_default().push(state);
        self
    }

    /// Runs with this tag.
    pub fn tag(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.tags.push((name.into(), value.into()));
        self
    }

    /// At most this many.
    pub fn limit(mut self, runs: usize) -> Self {
        self.query.limit = Some(runs);
        self
    }
}

impl Runner {
    /// The runs that match, newest first.
    pub async fn list(&self, filter: RunFilter) -> Result<Vec<RunInfo>, RunError> {
        let RunFilter { mut query, tags } = filter;
        query.runtime = Some(self.runtime_id().to_string());
        // The store has enqueued runs, which are pending, among the interrupted ones.
        let (states, alike) = (query.states.clone(), [RunState::Pending, RunState::Interrupted]);
        let blurred = query.states.as_mut().filter(|it| it.iter().any(|it| alike.contains(it)));
        let blurred = blurred.map(|states| states.push(RunState::Interrupted)).is_some();
        let limit = query.limit.take_if(|_| blurred || !tags.is_empty()).unwrap_or(usize::MAX);
        let rows =
            self.shared.db.read(move |store| store.runs(&query)).await.map_err(Error::into_std)?;
        let matches = |run: &RunInfo| {
            states.as_ref().is_none_or(|states| states.contains(&run.state))
                && tags.iter().all(|(name, value)| run.tags.get(name) == Some(value))
        };
        Ok(rows.into_iter().map(RunInfo::of).filter(matches).take(limit).collect())
    }

    /// One run's state and summary.
    pub async fn status(&self, id: &str) -> Result<RunInfo, RunError> {
        self.row(id).await.map(RunInfo::of).map_err(Error::into_std)
    }

    /// A run's input.
    pub async fn input(&self, id: &str) -> Result<Value, RunError> {
        let input = async { read_output(&self.shared.json(&self.row(id).await?, "input").await?) };
        input.await.map_err(Error::into_std)
    }

    /// The [`Plan`](crate::Plan) of the code that last started or resumed a run, as JSON. A
    /// [dynamic](crate::Workflow::dynamic) workflow has none.
    pub async fn plan(&self, id: &str) -> Result<Option<Value>, RunError> {
        let plan = async {
            let run = self.row(id).await?.lease.run;
            let bytes = self.shared.db.read(move |store| store.blob(run, "plan")).await?;
            Ok::<_, Error>(bytes.map(|bytes| serde_json::from_slice(&bytes)).transpose()?)
        };
        plan.await.map_err(Error::into_std)
    }

    /// A completed run's result, read from the store.
    pub async fn output<T: DeserializeOwned>(&self, id: &str) -> Result<T, RunError> {
        let output = async {
            match self.row(id).await? {
                row @ RunRow { state: RunState::Completed, .. } => {
                    self.shared.json(&row, "output").await
                }
                row => {
                    let state = RunInfo::of(row).state;
                    Err(conflict(format_args!("run {id} has no result: it is {state}")))
                }
            }
        };
        output.await.and_then(|json| read_output(&json)).map_err(Error::into_std)
    }

    /// The values that a run's steps have [remembered](crate::StepCtx::remember), by name.
    pub async fn remembered(&self, id: &str) -> Result<BTreeMap<String, String>, RunError> {
        let run = self.row(id).await.map_err(Error::into_std)?.lease.run;
        self.remembered_by(run).await.map_err(Error::into_std)
    }

    pub(super) async fn remembered_by(&self, run: u64) -> Result<BTreeMap<String, String>> {
        let read = self.shared.db.read(move |store| {
            let mut values = BTreeMap::new();
            // An entry's first byte says what it is, which spares decoding all the others.
            let kind = Entry::Remembered { name: String::new(), value: String::new() }.encode(0)[0];
            each_entry(store, run, 0, |number, bytes| {
                if bytes.first() == Some(&kind)
                    && let Some(Entry::Remembered { name, value }) = Entry::decode(number, &bytes)
                {
                    values.insert(name, value);
                }
            })?;
            Ok(values)
        });
        read.await
    }

    /// A run's stored events after a cursor (0 for all), each with its own. Cursors hold across
    /// processes and resumes. The stream follows the run for as long as it has an owner or sleeps,
    /// or this runner has it in the background or [hosts](crate::Recover::host) it.
    pub fn events(
        &self,
        id: &str,
        after: u64,
    ) -> BoxStream<'static, Result<(u64, Event), RunError>> {
        self.read_events(id, after, true)
    }

    /// Like [`events`](Self::events), but it ends with the last that is stored now.
    pub fn events_so_far(
        &self,
        id: &str,
        after: u64,
    ) -> BoxStream<'static, Result<(u64, Event), RunError>> {
        self.read_events(id, after, false)
    }

    /// The result of the step whose [`Event::StepFinished`] has this cursor. A failed or `no_cache`
    /// step has none.
    pub async fn step_output(&self, id: &str, cursor: u64) -> Result<Option<Value>, RunError> {
        let run = self.row(id).await.map_err(Error::into_std)?.lease.run;
        let read = self.shared.db.read(move |it| it.entries(run, cursor.saturating_sub(1), 1));
        let entry = read.await.map_err(Error::into_std)?.pop().filter(|entry| entry.0 == cursor);
        let Some(Entry::Finished(it)) = entry.and_then(|entry| Entry::decode(cursor, &entry.1))
        else {
            return Ok(None);
        };
        Ok(it.outcome.as_ref().ok().and_then(|answer| serde_json::from_str(&answer.json).ok()))
    }

    fn read_events(
        &self,
        id: &str,
        after: u64,
        follow: bool,
    ) -> BoxStream<'static, Result<(u64, Event), RunError>> {
        let pages = stream::try_unfold(
            (self.clone(), id.to_owned(), after, *PAGE.start()),
            move |(runner, id, after, most)| async move {
                let page = runner.next_page(&id, after, most, follow).await;
                Ok(page.map_err(Error::into_std)?.map(|Page { events, last, next }| {
                    (stream::iter(events).map(Ok), (runner, id, last, next))
                }))
            },
        );
        pages.try_flatten().boxed()
    }

    /// Whether a run that this runner does not have in hand may go on without a resume.
    fn will_go_on(&self, row: &RunRow) -> bool {
        // A process that stays for the sleep has had this many microseconds to wake it.
        let long_ago = self.shared.clock.now().saturating_sub(2_000_000);
        let sleeps = |it: Details| it.sleeps && it.deadline > Some(long_ago);
        let is_hosted = || self.shared.lives.is_hosting() && self.shared.is_own(row);
        match row.state {
            RunState::Waiting => Details::of(row).is_ok_and(sleeps) || is_hosted(),
            RunState::Interrupted => is_hosted(),
            state => state.is_owned(),
        }
    }

    /// Gives `None` if no more can come.
    async fn next_page(
        &self,
        id: &str,
        after: u64,
        most: usize,
        follow: bool,
    ) -> Result<Option<Page>> {
        loop {
            let live = self.shared.lives.get(&self.runtime_id(), id);
            let control = live.as_ref().map(|live| live.control.clone()).unwrap_or_default();
            let stored = control.stored.notified();
            // The state is read first, so that no entry can come after the last look.
            let row = self.row(id).await?;
            let run = row.lease.run;
            let entries = self.shared.db.read(move |store| store.entries(run, after, most)).await?;
            if let Some(&(last, _)) = entries.last() {
                let mean = entries.iter().map(|it| it.1.len()).sum::<usize>() / entries.len();
                let next = (PAGE_BYTES / mean.max(1)).min(most * 2).clamp(1, *PAGE.end());
                let event = |(number, bytes): (u64, Vec<u8>)| match Entry::decode(number, &bytes) {
                    Some(entry) => Some((number, Event::of(id, number, entry)?)),
                    None => Some((number, Event::Unreadable { entry: number })),
                };
                let events = entries.into_iter().filter_map(event).collect();
                return Ok(Some(Page { events, last, next }));
            }
            if !follow || (live.is_none() && !self.will_go_on(&row)) {
                return Ok(None);
            }
            let _ = tokio::time::timeout(POLL, stored).await;
        }
    }
}
