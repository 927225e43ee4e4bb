//! From an order to an owned run.

use super::order::{Order, Origin};
use super::prepare::Prepared;
use super::{Shared, conflict};
use crate::engine::{Run, limiter::Permit};
use crate::record::Details;
use crate::store::{Change, RunRow, Write, Written, db::Db};
use crate::types::{Error, ErrorKind, Result, RunState, RuntimeId};
use std::sync::Arc;

const MAX_ID: usize = 256;

/// A result as JSON.
pub(super) type Returned = Result<Arc<str>>;

pub(super) enum Open {
    Owned(Box<Opened>),
    /// The run that was to be started has been there all along.
    Returned(Returned),
}

pub(super) struct Opened {
    pub prepared: Prepared,
    pub taken: Taken,
}

pub(super) struct Taken {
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

impl Shared {
    pub(super) async fn open(&self, runtime: &RuntimeId, order: &Order) -> Result<Open> {
        if let Some(id) = order.id.as_deref().filter(|id| !is_valid_id(id)) {
            let id = crate::types::shorten(id, MAX_ID);
            return Err(Error::invalid(format_args!(
                "{id:?} cannot be a run id: it must have 1 to {MAX_ID} bytes, and no control characters"
            )));
        }
        let id = order.id.as_deref().unwrap_or_default();
        match &order.origin {
            Origin::Start if !order.names_steps() => {
                if let Some(opened) = self.create(runtime, order, None).await? {
                    return Ok(Open::Owned(opened));
                }
            }
            Origin::Fork(from) => {
                let forked =
                    self.create(runtime, order, Some(self.row(runtime, from).await?)).await?;
                return forked
                    .map(Open::Owned)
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
        let is_due = matches!(row.state, RunState::Waiting | RunState::Interrupted);
        let is_halted =
            || Details::of(&row).is_ok_and(|it| row.state == RunState::Failed && it.is_halted());
        if order.origin == Origin::Wake && !(is_due || is_halted()) {
            return Err(busy());
        }
        if let Some(result) = self.stored_result(order, &row).await? {
            return Ok(Open::Returned(result));
        }
        let (prepared, changes) = self.prepare(runtime, order, Some(&row)).await?;
        let claim = |changes| Write::Claim(row.lease, changes);
        let taken = self.take(&order.origin, &prepared.details, changes, claim).await?;
        Ok(Open::Owned(Box::new(Opened { prepared, taken: taken.ok_or_else(busy)? })))
    }

    /// What the workflow has returned, if the order only starts that run again.
    pub(super) async fn stored_result(
        &self,
        order: &Order,
        row: &RunRow,
    ) -> Result<Option<Returned>> {
        if order.origin != Origin::Start || order.revisits() {
            return Ok(None);
        }
        let details = Details::of(row)?;
        if !details.has_returned(row) {
            return Ok(None);
        }
        order.check_same(self, row, &details).await?;
        order.input.clone().transpose()?;
        self.returned(row, details).await.map(Some)
    }

    /// How a run has ended.
    pub(super) async fn returned(&self, row: &RunRow, details: Details) -> Result<Returned> {
        if row.state == RunState::Completed {
            return Ok(Ok(self.json(row, "output").await?.into()));
        }
        // Format 1 has only the summary's error, and so has a run whose workflow did not return.
        let whole =
            if details.has_returned(row) { self.json(row, "error").await.ok() } else { None };
        let error =
            whole.and_then(|json| serde_json::from_str(&json).ok()).or(details.summary.error);
        Ok(Err(error.unwrap_or_else(|| Error::msg(row.state))))
    }

    /// Gives `None` if the id is taken.
    async fn create(
        &self,
        runtime: &RuntimeId,
        order: &Order,
        from: Option<RunRow>,
    ) -> Result<Option<Box<Opened>>> {
        let (prepared, changes) = self.prepare(runtime, order, from.as_ref()).await?;
        let (runtime, workflow) = (runtime.to_string(), prepared.workflow.name().to_owned());
        let create = |changes| Write::Create { runtime, workflow, id: order.id.clone(), changes };
        let taken = self.take(&order.origin, &prepared.details, changes, create).await?;
        Ok(taken.map(|taken| Box::new(Opened { prepared, taken })))
    }

    /// Gives `None` if the store refuses.
    pub(super) async fn take(
        &self,
        origin: &Origin,
        details: &Details,
        mut changes: Vec<Change>,
        write: impl FnOnce(Vec<Change>) -> Write,
    ) -> Result<Option<Taken>> {
        let (state, place) = match self.runs.try_acquire() {
            Some(permit) => (RunState::Running, Some(permit)),
            None => (RunState::Pending, self.queue.try_acquire()),
        };
        if place.is_none() && *origin != Origin::Wake {
            let message = format_args!("{} runs are pending already; try later", self.queue.size);
            return Err(Error::new(ErrorKind::QueueFull, message));
        }
        changes.push(Change::State(state, details.to_json()));
        let db = self.db.clone();
        // Made on the writer's side, so that the run is released even if this future is dropped.
        let taken = self.db.write_then(write(changes), |written| match written? {
            Written::Owner(row) => Ok(Some(Ownership { db, row: *row, run: None, held: true })),
            _ => Ok(None),
        });
        Ok(taken.await?.map(|ownership| Taken { ownership, place }))
    }
}

fn is_valid_id(id: &str) -> bool {
    !id.trim().is_empty() && id.len() <= MAX_ID && !id.contains(char::is_control)
}
