//! Stopping and shutting down.

use super::Runner;
use super::live::{Live, Status};
use super::watch::POLL;
use crate::engine::{Control, agent::all_closed};
use crate::record::Details;
use crate::store::{Change, Halt, RunRow, Write, Written};
use crate::types::{Error, Result, RunError, RunInfo, RunState};
use futures_util::future::join_all;
use std::{sync::Arc, time::Duration};

impl Runner {
    /// Stops a run, in this process or another, and cancels its steps in flight. It returns once
    /// the run has stopped; one that completes first stays completed.
    pub async fn stop(&self, id: &str) -> Result<RunInfo, RunError> {
        self.halt(id, Halt::Stop).await.map_err(Error::into_std)
    }

    /// Starts no more steps in a run, and returns once those in flight have finished and are
    /// stored. The run is then `interrupted`.
    pub async fn drain(&self, id: &str) -> Result<RunInfo, RunError> {
        self.halt(id, Halt::Drain).await.map_err(Error::into_std)
    }

    /// Refuses new runs and drains all that it has. Its executor stays open, to
    /// execute other runs' calls until [`shutdown`](Self::shutdown).
    pub async fn drain_all(&self) {
        join_all(self.shared.lives.close().iter().map(|live| halt_live(live, Halt::Drain))).await;
    }

    /// Refuses new runs, drains all that it has, and closes its own executor. Steps still in flight
    /// after `grace` are cancelled. The runs are left `interrupted`, for [`recover`](Self::recover).
    pub async fn shutdown(&self, grace: Duration) -> Result<(), RunError> {
        let lives = self.shared.lives.close();
        let drained = || join_all(lives.iter().map(|live| halt_live(live, Halt::Drain)));
        if tokio::time::timeout(grace, drained()).await.is_err() {
            lives.iter().for_each(|live| live.control.cancel_steps());
            drained().await;
        }
        // Any other write that failed has been reported by its run.
        let unsent = self.shared.db.flush().await.err().filter(|_| self.shared.db.has_unsent());
        let failures = self.shared.closed.get_or_init(|| self.shared.runtime.close()).await;
        all_closed(unsent.into_iter().chain(failures.clone()).collect())
    }

    async fn halt(&self, id: &str, halt: Halt) -> Result<RunInfo> {
        if let Some(live) = self.shared.lives.get(&self.runtime_id(), id) {
            // A drain leaves a waiting run as it is, and so in hand.
            if halt == Halt::Stop || !matches!(*live.status.borrow(), Status::Parked) {
                halt_live(&live, halt).await;
            }
        }
        loop {
            let row = self.row(id).await?;
            if row.state.is_owned() {
                if row.halt < Some(halt) {
                    self.shared.db.write(Write::Halt(row.lease, halt)).await?;
                }
                tokio::time::sleep(POLL / 4).await;
            } else if halt == Halt::Stop
                && matches!(row.state, RunState::Waiting | RunState::Interrupted)
            {
                self.mark_stopped(&row).await?;
            } else {
                return Ok(RunInfo::of(row));
            }
        }
    }

    /// Stops a run that has no owner, unless it gains one first.
    async fn mark_stopped(&self, row: &RunRow) -> Result<Written> {
        let (mut details, control) = (Details::of(row)?, Control::default());
        control.halt(Halt::Stop);
        details.summary.error = control.error();
        let stopped = Change::State(RunState::Stopped, details.to_json());
        self.shared.db.write(Write::Claim(row.lease, vec![stopped])).await
    }
}

async fn halt_live(live: &Arc<Live>, halt: Halt) {
    live.control.halt(halt);
    live.wake(&live.state.lock());
    live.until(|status| matches!(status, Status::Ended(_) | Status::Abandoned)).await;
}
