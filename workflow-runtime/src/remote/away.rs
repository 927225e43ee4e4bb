//! A worker's side of an agent call: where its `StepCtx` sends what the owner must hear.

use super::parcel::{self, Deed, GRANT, Grant, POLL, PULSE, RECALL, REPORT, Report};
use super::{Outcome, Ticket};
use crate::store::{Halt, RunQuery, RunRow, Write, db::Db};
use crate::{Error, ErrorKind, Quote, Result, RunState, Usage, Usd, run::Run};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};

/// How often a worker checks that a call is still wanted. Every other time it also raises its pulse.
const CHECK: Duration = Duration::from_secs(1);

pub(crate) struct Away {
    db: Arc<Db>,
    pub ticket: Ticket,
    capped: bool,
    report: Mutex<Report>,
}

impl Away {
    /// The owner must know whether a call that it loses had reached a worker, and begun to spend.
    /// Gives `None` if the call has been answered: a queue that loses its state hands it out again.
    pub async fn begin(run: &Run, ticket: Ticket) -> Result<Option<Self>> {
        match parcel::read::<Report>(&run.shared.db, &ticket, REPORT).await? {
            Some(Report { outcome: Some(_), .. }) => return Ok(None),
            Some(_) => return Err(Error::msg("another worker has begun this call")),
            None => {}
        }
        let report = Report { begun: true, ..Report::default() };
        let (db, first) = (run.shared.db.clone(), serde_json::to_vec(&report)?);
        let away = Self { db, ticket, capped: super::is_capped(run), report: Mutex::new(report) };
        away.leave(first).await?;
        Ok(Some(away))
    }

    pub fn log(&self, text: String) {
        self.report.lock().deeds.push(Deed::Log(text));
    }

    pub fn charge(&self, usage: Usage, cost: Option<Usd>) {
        self.report.lock().deeds.push(Deed::Charge(usage, cost));
    }

    pub fn forfeit(&self) {
        self.report.lock().deeds.push(Deed::Forfeit);
    }

    /// Waits for the run's owner, or for the next one, to reserve another model call.
    pub async fn reserve(&self, quote: Quote, model: Option<&str>) -> Result<()> {
        if !self.capped {
            return Ok(());
        }
        let (asked, report) = {
            let mut report = self.report.lock();
            report.deeds.push(Deed::Reserve(quote, model.map(Into::into)));
            (report.deeds.len(), serde_json::to_vec(&*report)?)
        };
        self.leave(report).await?;
        loop {
            tokio::time::sleep(POLL).await;
            let grant = parcel::read::<Grant>(&self.db, &self.ticket, GRANT).await?;
            if let Some((_, answer)) = grant.filter(|(answered, _)| *answered == asked) {
                return answer;
            }
        }
    }

    /// Keeps up the call's pulse, and completes once nobody wants the call.
    pub async fn until_unwanted(&self) {
        for checks in 1_u64.. {
            tokio::time::sleep(CHECK).await;
            if checks % 2 == 0 {
                let (run, name) = (self.ticket.run, self.ticket.blob(PULSE));
                let bytes = checks.to_string().into_bytes();
                self.db.submit(Write::Leave { run, name, bytes }, false, drop);
            }
            let recalled = parcel::read(&self.db, &self.ticket, RECALL).await;
            // A run that is stopped while it has no owner has nobody to recall its calls.
            let stopped = match self.ticket.row(&self.db).await {
                Ok(row) => is_stopped(&row),
                Err(error) => error.kind() == ErrorKind::NotFound,
            };
            if stopped || matches!(recalled, Ok(Some(true))) {
                return;
            }
        }
    }

    pub async fn finish(&self, outcome: Option<Outcome>) -> Result<()> {
        let report = Report { outcome, ..std::mem::take(&mut *self.report.lock()) };
        self.leave(serde_json::to_vec(&report)?).await
    }

    async fn leave(&self, bytes: Vec<u8>) -> Result<()> {
        let (run, name) = (self.ticket.run, self.ticket.blob(REPORT));
        self.db.write(Write::Leave { run, name, bytes }).await.map(drop)
    }
}

impl Ticket {
    /// The run that the call belongs to.
    pub(crate) async fn row(&self, db: &Db) -> Result<RunRow> {
        let (numbers, runtime) = (Some(vec![self.run]), Some(self.runtime.clone()));
        let query = RunQuery { numbers, runtime, ..RunQuery::default() };
        let row = db.read(move |store| store.runs(&query)).await?.pop();
        row.ok_or_else(|| Error::new(ErrorKind::NotFound, "the worker's store lacks the run"))
    }
}

pub(crate) fn is_stopped(row: &RunRow) -> bool {
    row.state == RunState::Stopped || row.halt == Some(Halt::Stop)
}
