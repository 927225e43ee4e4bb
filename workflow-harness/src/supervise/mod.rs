//! Gives tasks to workers under a lease, and accepts only what it has checked itself.
//!
//! ```no_run
//! use workflow_agents::Models;
//! use workflow_harness::supervise::{Plan, Task, Worker, supervise};
//! use workflow_runtime::prelude::*;
//!
//! # async fn example() -> Result<()> {
//! let worker = Worker::Model("claude-code".into());
//! let mut task = Task::new("api", "backend", "Add pagination to GET /orders", worker);
//! task.writable.push("src/**".into());
//! task.verify.push("cargo test".into());
//!
//! let runner = Runner::builder().executor(Models::from_env()).build()?;
//! let report = runner.run(supervise::with(Plan::new([task]))).await?;
//! assert!(report.is_success());
//! # Ok(()) }
//! ```

mod acceptance;
mod combine;
mod context;
mod decision;
mod dispatch;
mod evidence;
mod lease;
mod plan;
mod publish;
mod release;
mod review;
mod scope;
mod siblings;
mod targets;
mod task;
#[cfg(all(test, unix))]
mod tests;

pub use acceptance::Failure;
pub use context::{Capability, Context};
pub use decision::{Submission, merge_verified};
pub use dispatch::equip;
pub use evidence::Check;
pub use lease::{Acceptance, LeaseState, Status, statuses};
pub use plan::{Integration, Plan, Publish, Task, Worker};
pub use workflow_agents::worktree::DESCRIPTOR;

use combine::{combine, folders, integrate, verdict};
use context::{Repo, locate};
use evidence::Roots;
use release::{Integrated, Stage};
use serde_json::json;
use siblings::{Groups, Milestone, within};
use std::collections::BTreeMap;
use task::{Job, Setting, carry_out};
use workflow_runtime::prelude::*;

/// How a plan went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Each task, in the plan's order.
    pub tasks: Vec<Status>,
    /// The integration check, if it came to that.
    pub integration: Vec<Check>,
    /// Why accepted work was not released in full: a failed integration check, gate or publish.
    pub unreleased: Option<String>,
}

impl Report {
    /// Whether every task is accepted, and integrated and published as the plan asks.
    pub fn is_success(&self) -> bool {
        self.tasks.iter().all(Status::is_accepted) && self.unreleased.is_none()
    }
}

/// Supervises a plan's tasks, checks them together and publishes them.
///
/// A task that is not accepted is part of the report, not an error.
#[workflow]
pub async fn supervise(ctx: &mut Ctx, plan: Plan) -> Result<Report> {
    let order = plan.order()?;
    let mut located = BTreeMap::new();
    for (path, tasks) in plan.by_repository() {
        let name = path.file_name().unwrap_or_default().display();
        let repo = Repo { path, wanted: targets::Wanted::of(&tasks) };
        located.insert(path, locate(ctx, &repo).label(format!("repository {name}")).await?);
    }
    let origin = |task: &Task| located[task.repo.as_path()].origin(task.base.as_ref());
    let origins = plan.tasks.iter().map(origin).collect::<Result<Vec<_>>>()?;
    let folders = plan.integration.as_ref().map(|_| folders(&origins)).transpose()?;
    let roots = Roots::new(origins.iter().map(|origin| origin.root.clone()).collect());
    let (accepted, groups) = (Milestone::new(&plan.tasks), Groups::new(&plan.tasks));
    let merging = origins.iter().map(|origin| (origin.root.as_str(), <_>::default())).collect();
    let stage = Stage { published: Milestone::new(&plan.tasks), merging };
    let publishes = plan.tasks.iter().any(|task| !task.publish.is_empty());

    ctx.phase("Tasks");
    let branches = Vec::from_iter(plan.tasks.iter().zip(&origins));
    let ends = parallel!(ctx, branches, async |ctx, branch| {
        let (task, origin) = branch;
        let (origin, converses) = (origin.clone(), located[task.repo.as_path()].converses);
        let setting =
            Setting { plan: &plan, origin, roots: &roots, converses, inputs: <_>::default() };
        let end = see_through(ctx, task, setting, &accepted).await;
        let job = end.as_ref().map(|end| end.job.as_ref()).map_err(Error::clone);
        groups.settle(task, matches!(job, Ok(Some(_))));
        accepted.settle(task, job.map(|job| job.map(|it| (&it.setting.inputs, &it.status))));
        let mut end = end?;
        if publishes
            && plan.integration.is_none()
            && ctx.wait_for_sibling(groups.is_accepted(task)).await
        {
            end = publish_task(ctx, end, &stage, None).await?;
        }
        Ok(end)
    });
    let mut ends = ends.key(|(task, _)| task.id.clone()).await?.all()?;

    let mut checks = Vec::new();
    let is_accepted = ends.iter().all(|end| end.status.is_accepted());
    if let Some((check, folders)) = plan.integration.as_ref().zip(folders).filter(|_| is_accepted) {
        ctx.phase("Integration");
        let work = Vec::from_iter(ends.iter().filter_map(|end| end.status.work.clone()));
        let mut wholes = BTreeMap::new();
        for (name, origin) in &folders {
            match combine(ctx, origin, &within(origin, work.iter())).await? {
                Ok(whole) => wholes.insert(name.clone(), whole),
                Err(conflict) => return Ok(report(ends, checks, Some(conflict))),
            };
        }
        checks = integrate(ctx, &wholes, check).label("integration").await?;
        if let Some(why) = verdict(&checks) {
            return Ok(report(ends, checks, Some(why)));
        }
        if publishes {
            ctx.phase("Release");
            let statuses = BTreeMap::from_iter(ends.iter().map(|it| (&it.status.task, &it.status)));
            let work = order.iter().filter_map(|it| Some((*it, statuses[&it.id].work.clone()?)));
            let integrated = Integrated { check, folders: &folders, work: work.collect() };
            let released = parallel!(ctx, ends, async |ctx, end| {
                publish_task(ctx, end, &stage, Some(&integrated)).await
            });
            ends = released.key(|end| end.status.task.clone()).await?.all()?;
        }
    }
    Ok(report(ends, checks, None))
}

/// Where a task has come to.
struct End<'a> {
    status: Status,
    /// If it is accepted, and has yet to be published.
    job: Option<Job<'a>>,
    unreleased: Option<String>,
}

fn report(ends: Vec<End<'_>>, integration: Vec<Check>, why: Option<String>) -> Report {
    let (tasks, reasons): (_, Vec<_>) =
        ends.into_iter().map(|it| (it.status, it.unreleased)).unzip();
    let reasons = Vec::from_iter(why.into_iter().chain(reasons.into_iter().flatten()));
    Report { tasks, integration, unreleased: (!reasons.is_empty()).then(|| reasons.join("\n")) }
}

/// Waits for a task's inputs, and takes it to its verdict.
#[workflow]
async fn see_through<'a>(
    ctx: &mut Ctx,
    task: &'a Task,
    setting: Setting<'a>,
    accepted: &Milestone<'_>,
) -> Result<End<'a>> {
    let (mut status, mut job) = (Status::new(task), None);
    match ctx.wait_for_sibling(accepted.inputs(task)).await? {
        Err(input) => status.reject(Failure::Dependency, format!("{input} is not accepted"))?,
        Ok(inputs) => {
            match carry_out(ctx, task, Setting { inputs, ..setting }, &mut status).await {
                Err(error) if can_resume(&error) => return Err(error),
                Err(error) => status.reject(Failure::Runtime, error)?,
                Ok(leased) => job = leased.filter(|_| status.is_accepted()),
            }
        }
    }
    status.record(ctx).await?;
    ctx.emit(&json!({ "task": task.id, "state": status.state(), "note": status.note })).await?;
    Ok(End { status, job, unreleased: None })
}

/// It takes no step after a failure, so that a resume tries that again.
#[workflow]
async fn publish_task<'a>(
    ctx: &mut Ctx,
    end: End<'a>,
    stage: &Stage<'_>,
    integrated: Option<&Integrated<'_>>,
) -> Result<End<'a>> {
    let mut job = end.job.ok_or("it is not accepted")?;
    let (task, released) = (job.task, release::release(ctx, &mut job, stage, integrated).await);
    let how = match &released {
        Ok(()) => Ok(Some((&job.setting.inputs, &job.status))),
        Err(error) if can_resume(error) => Err(error.clone()),
        Err(_) => Ok(None),
    };
    stage.published.settle(task, how.clone());
    how?;
    let why = released.err().filter(|_| !task.publish.is_empty());
    let unreleased = why.map(|why| format!("{} is not published: {why}", task.id));
    Ok(End { status: job.status, job: None, unreleased })
}

/// Whether an error says nothing of the task, so that it should go on from there at a resume.
fn can_resume(error: &Error) -> bool {
    error.kind().is_run_fatal() || workflow_agents::is_outage(error)
}

/// Whether a failed call says that the run, the provider or the plan is at fault.
fn is_not_the_workers(error: &Error) -> bool {
    can_resume(error) || error.kind() == ErrorKind::Invalid
}
