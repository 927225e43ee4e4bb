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
mod context;
mod dispatch;
mod evidence;
mod lease;
mod plan;
mod release;
mod review;
mod scope;
mod task;
#[cfg(all(test, unix))]
mod tests;

pub use acceptance::Failure;
pub use context::{Capability, Context, DESCRIPTOR};
pub use dispatch::equip;
pub use evidence::Check;
pub use lease::{Acceptance, LeaseState, Status, statuses};
pub use plan::{Integration, Plan, Publish, Task, Worker};

use context::{Origin, locate};
use evidence::Roots;
use release::{combine, folders, integrate, publish_task};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::{path::Path, sync::Arc};
use task::{Setting, carry_out};
use tokio::sync::watch;
use workflow_runtime::Changes;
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

type Origins<'p> = BTreeMap<&'p Path, Origin>;

/// Supervises a plan's tasks, checks them together and publishes them.
///
/// A task that is not accepted is part of the report, not an error.
#[workflow]
pub async fn supervise(ctx: &mut Ctx, plan: Plan) -> Result<Report> {
    let order = plan.order()?;
    let mut origins = Origins::new();
    for repo in BTreeSet::from_iter(plan.tasks.iter().map(|task| task.repo.as_path())) {
        let name = repo.file_name().unwrap_or_default().display();
        origins.insert(repo, locate(ctx, repo).label(format!("repository {name}")).await?);
    }
    let folders = plan.integration.as_ref().map(|_| folders(origins.values())).transpose()?;
    let roots = Roots::new(origins.values().map(|origin| origin.root.clone()).collect());

    ctx.phase("Tasks");
    let (mut branches, mut finished) = (Vec::new(), HashMap::new());
    for task in &plan.tasks {
        let (sender, receiver) = watch::channel(None);
        branches.push((task, sender));
        finished.insert(task.id.as_str(), receiver);
    }
    let tasks = parallel!(ctx, branches, async |ctx, branch| {
        let (task, sender) = branch;
        let (origin, mut status) = (&origins[task.repo.as_path()], Status::new(task));
        let mut chain = Vec::new();
        match ctx.wait_for_sibling(inputs(task, &finished, &mut chain)).await {
            Err(input) => status.reject(Failure::Dependency, format!("{input} is not accepted"))?,
            Ok(inputs) => {
                let beneath = within(origin, chain.iter().map(|it| &**it));
                let setting = Setting { plan: &plan, origin, roots: &roots, inputs, beneath };
                match carry_out(ctx, task, setting, &mut status).await {
                    Err(error) if error.kind().is_run_fatal() => return Err(error),
                    Err(error) => status.reject(Failure::Runtime, error)?,
                    Ok(()) => {}
                }
            }
        }
        status.record(ctx).await?;
        ctx.emit(&json!({ "task": task.id, "state": status.state(), "note": status.note })).await?;
        if let Some(work) = status.work.clone().filter(|_| status.is_accepted()) {
            chain.push(Arc::new(work));
            sender.send_replace(Some(chain));
        }
        Ok(status)
    });
    let tasks = tasks.key(|(task, _)| task.id.clone()).await?.all()?;
    let mut report = Report { tasks, integration: Vec::new(), unreleased: None };
    if !report.is_success() {
        return Ok(report);
    }

    if let Some((integration, folders)) = plan.integration.as_ref().zip(folders) {
        ctx.phase("Integration");
        let mut work = BTreeMap::new();
        for (name, origin) in folders {
            let parts = within(origin, report.tasks.iter().filter_map(|it| it.work.as_ref()));
            match combine(ctx, origin, &parts).await? {
                Ok(whole) => work.insert(name, whole),
                Err(conflict) => return Ok(Report { unreleased: Some(conflict), ..report }),
            };
        }
        report.integration = integrate(ctx, &work, integration).label("integration").await?;
        if let Some(failed) = report.integration.iter().find(|check| !check.passed()) {
            let unreleased = Some(format!("the integration check failed: {}", failed.outcome()));
            return Ok(Report { unreleased, ..report });
        }
    }

    let mut by_id: HashMap<_, _> =
        report.tasks.iter_mut().map(|it| (it.task.clone(), it)).collect();
    for task in order.into_iter().filter(|task| !task.publish.is_empty()) {
        ctx.phase("Release");
        let status = by_id.get_mut(&task.id).ok_or("a task has no status")?;
        match publish_task(ctx, task, &origins[task.repo.as_path()], status).await {
            Err(error) if error.kind().is_run_fatal() => return Err(error),
            Err(error) => {
                report.unreleased = Some(format!("{} is not published: {error}", task.id));
                break;
            }
            Ok(()) => {}
        }
    }
    Ok(report)
}

/// An accepted task's work, last, after all that it depends on.
type Chain = Vec<Arc<Changes>>;

/// Waits for the work that `task` names, and fills `chain`; or gives an input that is not accepted.
async fn inputs<'t>(
    task: &'t Task,
    finished: &HashMap<&str, watch::Receiver<Option<Chain>>>,
    chain: &mut Chain,
) -> Result<BTreeMap<String, Changes>, &'t str> {
    let mut inputs = BTreeMap::new();
    for id in &task.after {
        let mut input = finished[id.as_str()].clone();
        let accepted = input.wait_for(Option::is_some).await.map_err(|_| id.as_str())?;
        let accepted = accepted.as_deref().unwrap_or_default();
        inputs.extend(accepted.last().map(|work| (id.clone(), Changes::clone(work))));
        chain.extend_from_slice(accepted);
    }
    // Work that other work starts from is part of that, so a long line of tasks stays short here.
    let bases: BTreeSet<_> =
        chain.iter().filter(|it| it.base != it.commit).map(|it| key(it, &it.base)).collect();
    let mut seen = BTreeSet::new();
    chain.retain(|it| !bases.contains(&key(it, &it.commit)) && seen.insert(key(it, &it.commit)));
    Ok(inputs)
}

fn key(work: &Changes, commit: &str) -> (String, String) {
    (work.repository.clone(), commit.into())
}

fn within<'a>(origin: &Origin, work: impl Iterator<Item = &'a Changes>) -> Vec<Changes> {
    work.filter(|work| work.repository == origin.root).cloned().collect()
}

/// Whether a failed call says that the run or the plan is at fault, so that no retry can help.
fn is_not_the_workers(error: &Error) -> bool {
    error.kind().is_run_fatal() || error.kind() == ErrorKind::Invalid
}
