//! A worker's side of an agent call: where its `StepCtx` sends what the owner must hear.

use super::parcel::{self, Deed, GRANT, Grant, POLL, REPORT, Report};
use super::{Outcome, Ticket};
use crate::store::{RunQuery, RunRow, Write, db::Db};
use crate::{Error, ErrorKind, Quote, Result, Usage, Usd, run::Run};
use parking_lot::Mutex;
use std::sync::Arc;

pub(crate) struct Away {
    db: Arc<Db>,
    pub ticket: Ticket,
    capped: bool,
    report: Mutex<Report>,
}

impl Away {
    /// Under a cap the owner must know whether a worker that it loses had begun to spend.
    pub async fn begin(run: &Run, ticket: Ticket) -> Result<Self> {
        let report = Report { begun: true, ..Report::default() };
        let (db, first) = (run.shared.db.clone(), serde_json::to_vec(&report)?);
        let away = Self { db, ticket, capped: super::is_capped(run), report: Mutex::new(report) };
        if away.capped {
            away.leave(first).await?;
        }
        Ok(away)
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
