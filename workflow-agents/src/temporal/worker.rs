//! A process that hosts runs and executes calls: its pollers, and how it leaves.

use super::{Cluster, LIVENESS, PAUSE, fault, node::Node, schedule::Occasion};
use futures_util::{FutureExt, Stream, StreamExt};
use std::{sync::Arc, time::Duration};
use temporalio_sdk::runtime::PollerBehavior;
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::{Runtime, Worker, WorkerOptions};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use workflow_runtime::{ErrorKind, Result, RunError, RunFilter, RunInfo, Runner};

/// As many as a runner executes by default.
const HOSTED_RUNS: usize = 1024;
/// How long the SDK gets to sign off once it has no work. It would wait for an absent server for ever.
const FAREWELL: Duration = Duration::from_secs(3);

impl Cluster {
    /// Hosts the queue's runs and executes its agent calls, for any agent runtime. `runner` has no
    /// scope and has this cluster as its dispatcher; its
    /// [concurrency](workflow_runtime::RunnerBuilder::concurrency) is the number of calls at a time.
    /// `log` is told how runs end and what goes wrong.
    ///
    /// Once `shutdown` completes it drains its runs, which other workers take up, finishes its calls
    /// and shuts the runner down. If the store is away for 15 seconds of that, it gives up with an
    /// error; end the process then, since dropping the runner would wait for the store.
    ///
    /// A connection and its clones can work only once.
    pub async fn work(
        &self,
        runner: &Runner,
        shutdown: impl Future<Output = ()>,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<(), RunError> {
        if self.closing.is_cancelled() {
            let message = "this connection has worked before; connect again to work again";
            return Err(RunError::new(ErrorKind::Invalid, message));
        }
        let (closing, drained) = (&self.closing, CancellationToken::new());
        let _on_drop = (closing.clone().drop_guard(), drained.clone().drop_guard());
        let (log, due) = (Arc::new(log), runner.watch_due()?);
        let node = || Node {
            runner: runner.clone(),
            closing: closing.clone(),
            log: log.clone(),
            busy: TaskTracker::new(),
        };
        let runs = self.poll(self.queue.clone(), HOSTED_RUNS, node(), closing.clone());
        let calls = self.poll(self.call_queue(), runner.concurrency(), node(), drained.clone());
        let tend = async {
            tokio::select! {
                () = shutdown => {}
                () = self.keep_waking(due, &*log) => {}
            }
            closing.cancel();
            // This may be the only worker left to answer the calls that its runs wait for.
            runner.drain_all().await;
            drained.cancel();
            Ok(())
        };
        let work = async {
            tokio::try_join!(runs, calls, tend)?;
            runner.shutdown(Duration::ZERO).await
        };
        tokio::select! {
            ended = work => ended,
            error = self.stranded(runner) => Err(error),
        }
    }

    async fn keep_waking(&self, mut due: impl Stream<Item = RunInfo> + Unpin, log: impl Fn(&str)) {
        while let Some(run) = due.next().await {
            let Err(error) = self.wake(&run).await else { continue };
            log(&error.to_string());
            // Whatever is still due is given again, and must not pile up while Temporal is away.
            sleep(PAUSE).await;
            while due.next().now_or_never().flatten().is_some() {}
        }
    }

    /// Completes if the worker is leaving and the store does not answer. By then the other workers
    /// take it for dead anyway.
    async fn stranded(&self, runner: &Runner) -> RunError {
        self.closing.cancelled().await;
        while timeout(LIVENESS, runner.list(RunFilter::new().limit(1))).await.is_ok() {
            sleep(PAUSE).await;
        }
        let message = "the store does not answer; what was in flight is left to other workers";
        RunError::new(ErrorKind::Store, message)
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
        // Each open poll of a worker that freezes can swallow a task until it times out.
        let (busy, polls) = (node.busy.clone(), if hosts { 1 } else { 4 });
        busy.close();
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
                .activity_task_poller_behavior(PollerBehavior::SimpleMaximum(polls))
                .max_heartbeat_throttle_interval(LIVENESS / 5)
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
                loop {
                    busy.wait().await;
                    sleep(FAREWELL).await;
                    if busy.is_empty() {
                        break;
                    }
                }
            };
            tokio::select! {
                ended = worker.run() => ended?,
                () = stopped => {}
            }
            busy.wait().await;
            Ok(())
        };
        // The SDK's worker cannot move between threads.
        let tokio = tokio::runtime::Handle::current();
        let ended = tokio::task::spawn_blocking(move || tokio.block_on(work())).await;
        ended.unwrap_or_else(|panic| Err(panic.into())).map_err(|it| fault("the worker failed", it))
    }
}
