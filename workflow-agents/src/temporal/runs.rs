//! Hosting a run is a standalone activity, which Temporal repeats until the run ends or waits.

use super::node::Node;
use super::{Cluster, PAUSE, QUEUE_TAG, UNLIMITED, fault};
use std::time::{Duration, UNIX_EPOCH};
use temporalio_client::{ActivityIdConflictPolicy, ActivityStartOptions, RetryPolicy};
use temporalio_sdk::activities::ActivityContext;
use workflow_runtime::{ErrorKind, Launch, RunError, RunInfo, RunState, Runner};

impl Cluster {
    /// Stores a run and hands it to the queue's workers. For a known id this is a resume.
    pub async fn submit<T>(&self, launch: Launch<T>) -> Result<RunInfo, RunError> {
        let run = launch.tag(QUEUE_TAG, &self.queue).enqueue().await?;
        // The last host of this run may not have signed off yet, and must not be taken for this one.
        let unsent = format!("run {} is stored, but not queued; submit it again", run.id);
        self.find_host(&run, fastrand::u128(..)).await.map_err(|it| fault(unsent, it))?;
        Ok(run)
    }

    /// Queues a waiting run that can go on. Workers hear of these from the store, so a decision
    /// counts from the moment that it is stored, whatever becomes of the process that made it.
    pub(super) async fn wake(&self, run: &RunInfo) -> Result<(), RunError> {
        if run.tags.get(QUEUE_TAG) != Some(&self.queue) {
            return Ok(());
        }
        // Every worker comes to the same id, so only one is queued.
        let since = run.updated.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis();
        self.find_host(run, since).await.map_err(|it| fault("cannot wake a run", it))
    }

    async fn find_host(&self, run: &RunInfo, occasion: u128) -> workflow_runtime::Result<()> {
        let id = format!("{}/{}/{occasion:x}", run.runtime, run.id);
        let options = ActivityStartOptions::with_start_to_close_timeout(&self.queue, id, UNLIMITED)
            .heartbeat_timeout(self.liveness)
            .retry_policy(until_hosted())
            .id_conflict_policy(ActivityIdConflictPolicy::UseExisting);
        let name = (run.runtime.clone(), run.id.clone());
        self.client.start_activity(Node::run, name, options.build()).await?;
        Ok(())
    }
}

pub(super) fn until_hosted() -> RetryPolicy {
    RetryPolicy::builder().initial_interval(PAUSE).maximum_interval(Duration::from_secs(10)).build()
}

impl Node {
    /// An error sends the run to another worker.
    pub(super) async fn host(
        &self,
        activity: &ActivityContext,
        runner: &Runner,
        id: &str,
    ) -> Result<(), RunError> {
        loop {
            let error = runner.carry_on(id).await.err();
            let state = match runner.status(id).await {
                Ok(run) => run.state,
                Err(gone) if gone.kind() == ErrorKind::NotFound => {
                    (self.log)(&format!("{gone}: it was deleted, or submitted to another store"));
                    return Ok(());
                }
                Err(fault) => return Err(fault),
            };
            let settled = match (state, error) {
                (RunState::Completed | RunState::Failed | RunState::Stopped, _) | (_, None) => true,
                (_, Some(error)) => match error.kind() {
                    ErrorKind::Waiting if state == RunState::Waiting => true,
                    _ if self.closing.is_cancelled() || activity.is_cancelled() => {
                        return Err(error);
                    }
                    // A person has drained it.
                    ErrorKind::Interrupted => true,
                    // Its owner lives, or has died and its lease is running out.
                    ErrorKind::Waiting => false,
                    _ => return Err(error),
                },
            };
            if settled {
                (self.log)(&format!("{id}: {state}"));
                return Ok(());
            }
            tokio::time::sleep(PAUSE).await;
        }
    }
}
