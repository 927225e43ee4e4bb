//! Runs that a Temporal schedule starts.

use super::node::Node;
use super::runs::until_hosted;
use super::{Cluster, LIVENESS, QUEUE_TAG, UNLIMITED, fault};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, time::Duration};
use temporalio_client::schedules::{
    CreateScheduleOptions, ScheduleAction, ScheduleOverlapPolicy, ScheduleSpec,
};
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{ActivityOptions, WorkflowContext, WorkflowResult};
use workflow_runtime::{Budget, ErrorKind, Launch, RunError, Runner, RuntimeId};

/// Temporal warns of larger payloads.
const MAX_INPUT: usize = 200 << 10;

/// What a schedule starts each time. Temporal keeps it, the input included.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recurring {
    /// The workflow's name. Unless it has a source, the workers must have registered it.
    pub workflow: String,
    /// Its [source](workflow_runtime::Workflow::source), if it is a script.
    pub source: Option<String>,
    /// Its input, as JSON. With the source, it may have 200 KiB.
    pub input: String,
    /// The caps of each run.
    pub budget: Budget,
    /// See [`Launch::charge_to`].
    #[serde(default)]
    pub charge_to: Option<String>,
    /// See [`Launch::wait_for_quota`].
    #[serde(default)]
    pub wait_for_quota: bool,
    /// See [`Launch::model`].
    pub model: Option<String>,
    /// See [`Launch::allow_writes`].
    pub allow_writes: bool,
    /// See [`Launch::delegate_g2`].
    pub delegate_g2: Option<String>,
    /// The tags of each run.
    pub tags: BTreeMap<String, String>,
}

impl Cluster {
    /// Has Temporal start a run named `NAME-TIME` at each time of `cron`, in UTC, unless the last
    /// one is still executing. Gives the schedule's id, by which Temporal's tools pause or delete it.
    pub async fn schedule(
        &self,
        runtime: &RuntimeId,
        name: &str,
        cron: &str,
        mut run: Recurring,
    ) -> Result<String, RunError> {
        let invalid = |message| Err(RunError::new(ErrorKind::Invalid, message));
        if name.trim().is_empty() || name.len() > 200 || name.contains(char::is_control) {
            return invalid("a schedule's name has 1 to 200 bytes, and no control characters");
        } else if run.input.len() + run.source.as_ref().map_or(0, String::len) > MAX_INPUT {
            return invalid(
                "a schedule's input and script have at most 200 KiB; let a step fetch the rest",
            );
        }
        run.tags.insert(QUEUE_TAG.into(), self.queue.clone());
        let id = format!("{runtime}/{name}");
        let input = Scheduled { run, liveness: Some(self.liveness) };
        let options = CreateScheduleOptions::builder()
            .action(ScheduleAction::start_workflow(Occasion::run, input, &self.queue, &id))
            .spec(ScheduleSpec::builder().cron_strings(vec![cron.into()]).build())
            .overlap_policy(ScheduleOverlapPolicy::Skip);
        let created = self.client.create_schedule(&id, options.build()).await;
        created.map_err(|error| fault(format_args!("cannot create the schedule {id}"), error))?;
        Ok(id)
    }
}

impl Recurring {
    /// Stores the run, unless an earlier worker has.
    pub(super) async fn store(self, runner: &Runner, id: &str) -> Result<(), RunError> {
        match runner.status(id).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            known => return known.map(drop),
        }
        let workflow = runner.workflow(&self.workflow, self.source.as_deref())?;
        let mut launch = runner.run(workflow.with_json(self.input)).id(id);
        launch = launch.budget(self.budget).allow_writes(self.allow_writes);
        launch = self.charge_to.into_iter().fold(launch, Launch::charge_to);
        launch = launch.wait_for_quota(self.wait_for_quota);
        launch = self.model.into_iter().fold(launch, Launch::model);
        launch = self.delegate_g2.into_iter().fold(launch, Launch::delegate_g2);
        launch = self.tags.into_iter().fold(launch, |it, (name, value)| it.tag(name, value));
        launch.enqueue().await.map(drop)
    }
}

/// What Temporal keeps of a schedule.
#[derive(Serialize, Deserialize)]
pub struct Scheduled {
    #[serde(flatten)]
    run: Recurring,
    /// Schedules of release 0.1.0 have none.
    liveness: Option<Duration>,
}

/// One time of a schedule, which can start nothing but a Temporal workflow.
#[workflow]
#[derive(Default)]
pub struct Occasion;

#[workflow_methods]
impl Occasion {
    #[run(name = "workflow.occasion")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, input: Scheduled) -> WorkflowResult<()> {
        let options = ActivityOptions::with_start_to_close_timeout(UNLIMITED)
            .heartbeat_timeout(input.liveness.unwrap_or(LIVENESS))
            .retry_policy(until_hosted());
        let name = ctx.workflow_id().to_owned();
        Ok(ctx.execute_activity(Node::recur, (name, input.run), options.build()).await?)
    }
}
