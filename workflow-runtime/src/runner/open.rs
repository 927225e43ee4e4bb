//! From an order to an owned run: check the input, read the record, and take the run.

use super::{Shared, conflict};
use crate::limiter::Permit;
use crate::record::{Batch, Entry, Extent, History};
use crate::run::{Details, Orders, Run};
use crate::store::{Change, Lease, QuestionQuery, QuestionRow, RunRow, Write, Written, db::Db};
use crate::workflow::{Main, difference, input_hash};
use crate::{AgentRuntime, Budget, Error, ErrorKind, Result, RunState, RuntimeId, Workflow};
use crate::{clock, ctx::keys};
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio_util::sync::CancellationToken;

const MAX_ID: usize = 256;

#[derive(Clone, Default, PartialEq)]
pub(super) enum Origin {
    /// A new run, or a known one with the same input.
    #[default]
    Start,
    Resume,
    /// A resume that the runner itself began, which a full queue does not refuse.
    Wake,
    Fork(String),
}

#[derive(Clone, Default)]
pub(super) struct Order {
    pub origin: Origin,
    pub id: Option<String>,
    pub workflow: Option<Workflow>,
    pub input: Option<Result<String>>,
    pub budget: Budget,
    pub model: Option<String>,
    pub allow_writes: Option<bool>,
    pub tags: BTreeMap<String, String>,
    pub delegate_g2: Option<String>,
    pub parent: Option<CancellationToken>,
    pub redo: Vec<String>,
    pub orders: Orders,
    pub retry_failed: bool,
}

/// All that an attempt needs.
pub(super) struct Prepared {
    pub runtime: Arc<AgentRuntime>,
    pub workflow: Workflow,
    pub main: Main,
    pub details: Details,
    pub history: History,
    pub questions: Vec<QuestionRow>,
    /// How many decisions `questions` is known to include.
    pub heard: u64,
    pub orders: Orders,
    pub keeps_failures: bool,
    /// The number of the attempt's first entry.
    pub began: u64,
}

pub(super) struct Opened {
    pub prepared: Prepared,
    pub ownership: Ownership,
    /// A permit to run if the row says `Running`, and otherwise a place in the queue.
    pub place: Option<Permit>,
}

/// Releases the run as interrupted if it is dropped while still held.
pub(super) struct Ownership {
    db: Arc<Db>,
    pub row: RunRow,
    pub run: Option<Arc<Run>>,
    pub held: bool,
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if self.held {
            let details = self.run.as_ref().map(|run| run.details_now(None).to_json());
            let state =
                Change::State(RunState::Interrupted, details.unwrap_or(self.row.details.clone()));
            self.db.insist(Write::Change(self.row.lease, vec![state]));
        }
    }
}

impl Order {
    pub fn new(origin: Origin) -> Self {
        Self { origin, ..Self::default() }
    }

    /// Refuses to treat a run of another workflow, or with other input, as this one.
    pub async fn check_same(&self, shared: &Shared, row: &RunRow, details: &Details) -> Result<()> {
        if let Some(workflow) = self.workflow.as_ref().filter(|it| it.name() != row.workflow) {
            let (id, is, wanted) = (&row.id, &row.workflow, workflow.name());
            return Err(conflict(format_args!("{id} is a run of {is}, not of {wanted}")));
        }
        if let (Origin::Start, Some(Ok(input))) = (&self.origin, &self.input)
            && input_hash(input)? != details.input
        {
            return Err(conflict(format_args!(
                "run {} has other input: {}; choose a new id, or resume it with the new input",
                row.id,
                difference(&shared.json(row, "input").await?, input)?
            )));
        }
        Ok(())
    }

    fn check_keys(&self, history: &History, questions: &[QuestionRow]) -> Result<()> {
        let asked = |key: &str| questions.iter().any(|it| keys::is_under(&it.key, key));
        let mut named = self.redo.iter().chain(&self.orders.keep);
        match named.find(|key| !history.has_key(key) && !asked(key)) {
            Some(key) => {
                Err(Error::new(ErrorKind::NotFound, format!("the run has no step {key:?}")))
            }
            None if self.orders.redo_all && self.orders.keep_all => {
                Err(Error::invalid("a run cannot both redo all and keep all"))
            }
            None => Ok(()),
        }
    }
}

impl Shared {
    pub(super) async fn open(&self, runtime: &RuntimeId, order: &Order) -> Result<Opened> {
        if let Some(id) = order.id.as_deref().filter(|id| !is_valid_id(id)) {
            return Err(Error::invalid(format_args!(
                "{id:?} cannot be a run id: it must have 1 to {MAX_ID} bytes, and no control characters"
            )));
        }
        let id = order.id.as_deref().unwrap_or_default();
        match &order.origin {
            Origin::Start if order.redo.is_empty() && order.orders.keep.is_empty() => {
                if let Some(opened) = self.create(runtime, order, None).await? {
                    return Ok(opened);
                }
            }
            Origin::Fork(from) => {
                let forked =
                    self.create(runtime, order, Some(self.row(runtime, from).await?)).await?;
                return forked
                    .ok_or_else(|| conflict(format_args!("there is a run {id:?} already")));
            }
            _ => {}
        }

        let mut row = self.row(runtime, id).await?;
        if row.state.is_owned() {
            // The owner may be this runner, with its release still in the queue.
            self.db.flush().await?;
            row = self.row(runtime, id).await?;
        }
        let busy =
            || conflict(format_args!("run {id} is running elsewhere; stop it or wait for it"));
        if row.state.is_owned() {
            order.check_same(self, &row, &Details::of(&row)?).await?;
            return Err(busy());
        }
        // It may have been stopped since the runner last looked.
        if order.origin == Origin::Wake
            && !matches!(row.state, RunState::Waiting | RunState::Interrupted)
        {
            return Err(busy());
        }
        let (prepared, changes) = self.prepare(runtime, order, Some(&row)).await?;
        self.take(order, prepared, changes, |changes| Write::Claim(row.lease, changes))
            .await?
            .ok_or_else(busy)
    }

    /// Gives `None` if the id is taken.
    async fn create(
        &self,
        runtime: &RuntimeId,
        order: &Order,
        from: Option<RunRow>,
    ) -> Result<Option<Opened>> {
        let (prepared, changes) = self.prepare(runtime, order, from.as_ref()).await?;
        let (runtime, workflow) = (runtime.to_string(), prepared.workflow.name().to_owned());
        let create = |changes| Write::Create { runtime, workflow, id: order.id.clone(), changes };
        self.take(order, prepared, changes, create).await
    }

    async fn take(
        &self,
        order: &Order,
        prepared: Prepared,
        mut changes: Vec<Change>,
        write: impl FnOnce(Vec<Change>) -> Write,
    ) -> Result<Option<Opened>> {
        let (state, place) = match self.runs.try_acquire() {
            Some(permit) => (RunState::Running, Some(permit)),
            None => (RunState::Pending, self.queue.try_acquire()),
        };
        if place.is_none() && order.origin != Origin::Wake {
            let message = format_args!("{} runs are pending already; try later", self.queue.size);
            return Err(Error::new(ErrorKind::QueueFull, message));
        }
        changes.push(Change::State(state, prepared.details.to_json()));
        let db = self.db.clone();
        // Made on the writer's side, so that the run is released even if this future is dropped.
        let taken = self.db.write_then(write(changes), |written| match written? {
            Written::Owner(row) => Ok(Some(Ownership { db, row: *row, run: None, held: true })),
            _ => Ok(None),
        });
        Ok(taken.await?.map(|ownership| Opened { prepared, ownership, place }))
    }

    /// Reads and checks everything, and gives the changes that begin the attempt. `known` is the
    /// run to resume or to fork.
    pub(super) async fn prepare(
        &self,
        runtime_id: &RuntimeId,
        order: &Order,
        known: Option<&RunRow>,
    ) -> Result<(Prepared, Vec<Change>)> {
        let mut details = known.map(Details::of).transpose()?.unwrap_or_default();
        if let Some(row) = known {
            order.check_same(self, row, &details).await?;
        }
        let name = known.map_or("", |row| &row.workflow);
        let workflow = order.workflow.as_ref().or(self.workflows.get(name)).cloned();
        let workflow = workflow.ok_or_else(|| {
            let message = format_args!("this program has no workflow named {name}; register it");
            Error::new(ErrorKind::NotFound, message)
        })?;
        let input = match (&order.input, known) {
            (Some(input), _) => input.clone()?,
            (None, Some(row)) => self.json(row, "input").await?,
            (None, None) => "{}".into(),
        };
        let main = workflow.bind(&input)?;
        let runtime = self.agent_runtime(runtime_id)?;

        let forks = matches!(order.origin, Origin::Fork(_));
        let (mut history, questions, mut changes) = match known {
            Some(row) => self.load(row.lease, details.extent.clone(), forks).await?,
            None => Default::default(),
        };
        order.check_keys(&history, &questions)?;
        if !history.unreadable.is_empty() {
            // Damage must not refund what it hides.
            history.spent = history.spent + (details.summary.spent - history.spent);
        }
        details.extent.reaches = history.last;
        // Their numbers are used again.
        details.extent.refused.retain(|first| *first <= history.last);
        let hash = input_hash(&input)?;
        if hash != details.input || forks {
            changes.push(Change::Put("input".into(), input.into_bytes()));
        }

        // For readers that do not have the code. A wake runs the code that was here already.
        if let Some(plan) = workflow.plan().filter(|_| order.origin != Origin::Wake) {
            changes.push(Change::Put("plan".into(), serde_json::to_vec(plan)?));
        }

        let mut batch = Batch { changes, last: history.last };
        let mut append = |entry: Entry| {
            let number = batch.append(&entry);
            history.apply(number, entry);
            number
        };
        if let Some(row) = known.filter(|_| forks) {
            append(Entry::Forked);
            details.ancestors.insert(0, row.lease.run);
            details.forked_from = Some(row.id.clone());
        }
        let began = append(Entry::Began { at: self.clock.now() });
        for key in &order.redo {
            append(Entry::Redo { key: key.clone() });
        }

        if details.nonce.is_empty() {
            details.nonce = format!("{:016x}{:016x}", clock::entropy(), clock::entropy());
        }
        details.input = hash;
        details.budget = order.budget.or(details.budget);
        details.model = order.model.clone().or(details.model);
        details.allow_writes = order.allow_writes.unwrap_or(details.allow_writes);
        details.delegate_g2 = order.delegate_g2.clone().or(details.delegate_g2);
        details.tags.extend(order.tags.clone());
        details.summary = crate::Summary { spent: history.spent, ..Default::default() };

        let waits = known.is_some_and(|row| row.state == RunState::Waiting);
        let prepared = Prepared {
            runtime,
            workflow,
            main,
            details,
            history,
            questions,
            heard: known.filter(|_| !forks).map_or(0, |row| row.decisions),
            orders: order.orders.clone(),
            keeps_failures: waits && !order.retry_failed,
            began,
        };
        Ok((prepared, batch.changes))
    }

    /// A run's history and open questions; or, for a fork, its history and a copy of its record.
    async fn load(
        &self,
        Lease { run, .. }: Lease,
        extent: Extent,
        copy: bool,
    ) -> Result<(History, Vec<QuestionRow>, Vec<Change>)> {
        let open = QuestionQuery { run: Some(run), open: true, ..QuestionQuery::default() };
        let load = self.db.read(move |store| {
            let mut changes = Vec::new();
            let history = History::load(store, run, extent, |number, bytes| {
                changes.extend(copy.then_some(Change::Append(number, bytes)));
            })?;
            Ok((history, if copy { Vec::new() } else { store.questions(&open)? }, changes))
        });
        load.await
    }
}

fn is_valid_id(id: &str) -> bool {
    !id.trim().is_empty() && id.len() <= MAX_ID && !id.contains(char::is_control)
}
