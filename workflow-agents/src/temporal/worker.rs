//! A process that hosts runs and executes calls.

use super::schedule::{Occasion, Recurring};
use super::{Cluster, PAUSE, fault};
use std::{sync::Arc, time::Duration};
use temporalio_macros::activities;
use temporalio_sdk::activities::{ActivityContext, ActivityError};
use temporalio_sdk::runtime::PollerBehavior;
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::{Runtime, Worker, WorkerOptions};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use workflow_runtime::{Result, RunError, Runner, Ticket};

/// As many as a runner executes by default.
const HOSTED_RUNS: usize = 1024;

#[derive(Clone)]
pub struct Node {
    runner: Runner,
    pub(super) closing: CancellationToken,
    pub(super) log: Arc<dyn Fn(&str) + Send + Sync>,
}

impl Cluster {
    /// Hosts the queue's runs and executes up to `slots` of its agent calls at a time, for any agent
    /// runtime. `runner` has no scope, and has this cluster as its dispatcher.
    ///
    /// Once `shutdown` completes it drains its runs, which other workers take up, and finishes its
    /// calls. Shut the runner down after that. `log` is told how runs end and what goes wrong.
    pub async fn work(
        &self,
        runner: &Runner,
        slots: usize,
        shutdown: impl Future<Output = ()>,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<(), RunError> {
        let (closing, drained) = (CancellationToken::new(), CancellationToken::new());
        let _on_drop = (closing.clone().drop_guard(), drained.clone().drop_guard());
        let node = Node { runner: runner.clone(), closing: closing.clone(), log: Arc::new(log) };
        let runs = self.poll(self.queue.clone(), HOSTED_RUNS, node.clone(), closing.clone());
        let calls = self.poll(self.call_queue(), slots.max(1), node.clone(), drained.clone());
        let tend = async {
            tokio::select! {
                () = shutdown => {}
                () = self.keep_waking(&node) => {}
            }
            closing.cancel();
            // This may be the only worker left to answer the calls that its runs wait for.
            runner.drain_all().await;
            drained.cancel();
            Ok(())
        };
        tokio::try_join!(runs, calls, tend).map(drop)
    }

    async fn keep_waking(&self, node: &Node) {
        loop {
            let began = Instant::now();
            if let Err(error) = self.wake(&node.runner).await {
                (node.log)(&error.to_string());
            }
            // With very many waiting runs, keep the store's load down.
            sleep((began.elapsed() * 20).clamp(PAUSE, PAUSE * 10)).await;
        }
    }

    /// Works on one task queue until `stop`, and then finishes what it has.
    async fn poll(
        &self,
        queue: String,
        slots: usize,
        node: Node,
        stop: CancellationToken,
    ) -> Result<(), RunError> {
        let (client, hosts) = (self.client.clone(), queue == self.queue);
        let work = async move || -> Result<()> {
            let fixed = FixedSizeSlotSupplier::new;
            let tuner = TunerHolder::builder()
                .activity_task_slot_supplier(fixed(slots))
                .workflow_task_slot_supplier(fixed(8))
                .local_activity_task_slot_supplier(fixed(1))
                .nexus_task_slot_supplier(fixed(1));
            let mut options = WorkerOptions::new(queue)
                .register_activities(node)
                .tuner(tuner.build())
                // Each open poll of a worker that freezes can swallow a task until it times out.
                .activity_task_poller_behavior(PollerBehavior::SimpleMaximum(if hosts {
                    1
                } else {
                    2
                }))
                // A cancellation comes back with a heartbeat.
                .max_heartbeat_throttle_interval(Duration::from_secs(2))
                .build();
            if hosts {
                options.register_workflow::<Occasion>()?;
            }
            let runtime = Runtime::from_current_tokio(Default::default())?;
            let mut worker = Worker::new(&runtime, client, options)?;
            let finish = worker.shutdown_handle();
            let stopped = async {
                stop.cancelled().await;
                finish();
                std::future::pending().await
            };
            tokio::select! {
                ended = worker.run() => Ok(ended?),
                never = stopped => never,
            }
        };
        // The SDK's worker cannot move between threads.
        let tokio = tokio::runtime::Handle::current();
        let ended = tokio::task::spawn_blocking(move || tokio.block_on(work())).await;
        ended.unwrap_or_else(|panic| Err(panic.into())).map_err(|it| fault("the worker failed", it))
    }
}

#[activities]
impl Node {
    #[activity(name = "workflow.call")]
    pub async fn call(
        self: Arc<Self>,
        activity: ActivityContext,
        ticket: Ticket,
    ) -> Result<(), ActivityError> {
        self.attend(&activity, ticket.id(), self.runner.serve(&ticket, activity.cancelled())).await
    }

    #[activity(name = "workflow.run")]
    pub async fn run(
        self: Arc<Self>,
        activity: ActivityContext,
        name: (String, String),
    ) -> Result<(), ActivityError> {
        let (runtime, id) = name;
        let host = async { self.host(&activity, &self.runner.scope(runtime.parse()?), &id).await };
        self.attend(&activity, &id, host).await
    }

    #[activity(name = "workflow.recur")]
    pub async fn recur(
        self: Arc<Self>,
        activity: ActivityContext,
        occasion: (String, Recurring),
    ) -> Result<(), ActivityError> {
        let (runtime, id) = occasion.0.split_once('/').unwrap_or_default();
        let host = async {
            let runner = self.runner.scope(runtime.parse()?);
            occasion.1.store(&runner, id).await?;
            self.host(&activity, &runner, id).await
        };
        self.attend(&activity, id, host).await
    }
}

impl Node {
    /// Tells Temporal that this worker lives for as long as `work` takes.
    async fn attend(
        &self,
        activity: &ActivityContext,
        name: &str,
        work: impl Future<Output = Result<(), RunError>>,
    ) -> Result<(), ActivityError> {
        let beating = activity.clone();
        // In a task of its own, as the work may block its thread.
        let _beat = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                sleep(PAUSE).await;
                let _ = beating.record_heartbeat(()).await;
            }
        }));
        Ok(work.await.inspect_err(|error| (self.log)(&format!("{name}: handed back: {error}")))?)
    }
}
