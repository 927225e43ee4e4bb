//! Has an [`Isolation`](crate::Isolation) give up the copies that no step can go on in any more.

use super::{Runner, Shared};
use crate::engine::agent::{Leftovers, session_id};
use crate::engine::{AgentRuntime, Run};
use crate::store::RunRow;
use std::collections::HashSet;

impl Leftovers {
    /// `None` if no step of the run can have left a copy.
    pub(super) fn of(run: &Run) -> Option<Self> {
        run.runtime.isolation()?;
        let (open, remembered) = run.with_replay(|replay| {
            let open = replay.history.open_sessions();
            let may_have_any =
                run.began > 1 || !open.is_empty() || !replay.history.remembered.is_empty();
            may_have_any.then(|| (open, replay.history.remembered.clone().into_iter().collect()))
        })?;
        let open_sessions = open.into_iter().map(|id| session_id(run, id)).collect();
        Some(Self { id: run.id.to_string(), remembered, epoch: Some(run.began), open_sessions })
    }
}

impl Shared {
    /// Once a workflow has returned, only a retry can take up a session.
    pub(super) async fn clean_up_after(&self, run: &Run, mut leftovers: Leftovers) {
        // Only the stored record shows what rests on this attempt's failures.
        if !leftovers.open_sessions.is_empty()
            && let Ok(mut loaded) = self.load(run.number, &run.details, false).await
        {
            let sessions = loaded.history.sessions_to_retry().into_iter();
            leftovers.open_sessions = sessions.map(|id| session_id(run, id)).collect();
        }
        clean_up(&run.runtime, leftovers).await;
    }
}

impl Runner {
    /// What to clean up once this run is deleted, when that can no longer be read.
    pub(super) async fn leftovers(&self, row: &RunRow) -> Option<Leftovers> {
        self.shared.agent_runtime(&self.runtime_id()).ok()?.isolation()?;
        let remembered = self.remembered_by(row.lease.run).await.ok()?;
        Some(Leftovers {
            id: row.id.clone(),
            remembered,
            epoch: None,
            open_sessions: HashSet::new(),
        })
    }

    pub(super) async fn clean_up(&self, leftovers: Leftovers) {
        if let Ok(runtime) = self.shared.agent_runtime(&self.runtime_id()) {
            clean_up(&runtime, leftovers).await;
        }
    }
}

async fn clean_up(runtime: &AgentRuntime, leftovers: Leftovers) {
    let (id, Some(isolation)) = (leftovers.id.clone(), runtime.isolation()) else { return };
    if let Err(error) = isolation.clean_up(leftovers).await {
        tracing::warn!("the worktrees of run {id} could not be cleaned up: {error}");
    }
}
