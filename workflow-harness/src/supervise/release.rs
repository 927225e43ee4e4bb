//! An accepted task's way through its gates, and back to its worker if need be.

use super::acceptance::{Failure, Objection};
use super::combine::{add_most, combine, integrate, verdict};
use super::context::Origin;
use super::decision::requested_changes;
use super::plan::{Integration, Publish, Task, default_deadline};
use super::publish::{Release, Trial, has_moved, publish, try_merge};
use super::siblings::{Milestone, within};
use super::task::{Job, move_over, send_back};
use std::collections::{BTreeMap, HashMap, HashSet};
use tokio::sync::Mutex;
use workflow_runtime::Changes;
use workflow_runtime::prelude::*;

/// How often a merge is verified before a branch that keeps moving is given up on.
const TRIALS: u32 = 10;

/// What the tasks share while they are published.
pub(super) struct Stage<'p> {
    pub published: Milestone<'p>,
    /// One merge at a time in each repository, or each would void the others' checks.
    pub merging: HashMap<&'p str, Mutex<()>>,
}

/// An integration check that has passed, and must pass again for work that changes.
pub(super) struct Integrated<'a> {
    pub check: &'a Integration,
    pub folders: &'a BTreeMap<String, &'a Origin>,
    /// The work that it has passed for, each task after those that it depends on.
    pub work: Vec<(&'a Task, Changes)>,
}

/// Publishes as the task asks. An error says why it has not.
#[workflow]
pub(super) async fn release(
    ctx: &mut Ctx,
    job: &mut Job<'_>,
    stage: &Stage<'_>,
    integrated: Option<&Integrated<'_>>,
) -> Result<()> {
    let (task, mut done, mut checked) = (job.task, 0, job.work.commit.clone());
    loop {
        if !job.status.is_accepted() {
            return Err(job.status.note.as_str().into());
        }
        if let Some(integrated) = integrated.filter(|_| checked != job.work.commit) {
            integrate_again(ctx, job, integrated).await?;
            checked.clone_from(&job.work.commit);
        }
        // It asks before its inputs are published, so that one look at a plan's gates is enough.
        let approved = match task.publish.get(done) {
            None => None,
            Some(effect) => match ctx.approve(effect.risk(), action(job, effect)).await {
                Ok(approved) => Some(approved),
                Err(error) if error.kind() == ErrorKind::Rejected => {
                    turn_down(ctx, job, error).await?;
                    done = 0;
                    continue;
                }
                Err(error) => return Err(error),
            },
        };
        let inputs = ctx.wait_for_sibling(stage.published.inputs(task)).await?;
        let inputs = inputs.map_err(|input| format!("{input} is not"))?;
        if inputs.chain != job.setting.inputs.chain {
            job.setting.inputs = inputs;
            move_over(ctx, job, None).await?;
            continue;
        }
        let Some(approved) = approved else { return Ok(()) };
        match take_effect(ctx, job, stage, &approved).await? {
            None => {
                job.status.published.push(approved.publish.to_string());
                job.status.record(ctx).await?;
                done += 1;
            }
            Some((head, why)) => {
                job.setting.origin.commit = head;
                move_over(ctx, job, Some(why)).await?;
            }
        }
    }
}

fn action(job: &Job<'_>, effect: &Publish) -> Release {
    Release {
        publish: effect.clone(),
        task: job.task.id.clone(),
        repository: job.setting.origin.root.clone(),
        base: job.setting.origin.commit.clone(),
        commit: job.work.commit.clone(),
        evidence: job.status.note.clone(),
    }
}

/// Acts on the rejection of a gate, and gives it back unless it asks for changes.
#[workflow]
async fn turn_down(ctx: &mut Ctx, job: &mut Job<'_>, rejection: Error) -> Result<()> {
    let is_public = !job.status.published.is_empty();
    if let Some(why) = requested_changes(&rejection) {
        if is_public {
            // Others may have that commit, so the changes go on top of it.
            job.work.base.clone_from(&job.work.commit);
            job.status.published.clear();
        }
        return send_back(ctx, job, why).await;
    }
    if !is_public {
        job.status.reject(Failure::Approval, rejection.message())?;
        job.status.record(ctx).await?;
    }
    Err(rejection)
}

/// Gives the commit of a branch that the work does not fit, and why.
#[workflow]
async fn take_effect(
    ctx: &mut Ctx,
    job: &Job<'_>,
    stage: &Stage<'_>,
    approved: &Approved<Release>,
) -> Result<Option<(String, Objection)>> {
    // A short deadline is meant for a worker, and a deployment should not be cut off by it.
    let (effect, deadline) = (&approved.publish, job.task.deadline.max(default_deadline()));
    let Publish::Merge { merge: branch } = effect else {
        return publish(ctx, approved, deadline, "").label(effect).await.map(|_| None);
    };
    let _turn = ctx.wait_for_sibling(stage.merging[approved.repository.as_str()].lock()).await;
    let (mut work, mut trials) = (job.work.clone(), 0);
    work.base.clone_from(&approved.base);
    loop {
        trials += 1;
        let verified = match try_merge(
            ctx,
            &work,
            Some(branch),
            &job.terms.verify,
            job.task.deadline,
        )
        .await?
        {
            Trial::Verified(commit) => commit,
            Trial::Failed(head, why) => return Ok(Some((head, why))),
        };
        match publish(ctx, approved, deadline, &verified).label(effect).await {
            Err(error) if has_moved(&error) && trials < TRIALS => {}
            merged => return merged.map(|_| None),
        }
    }
}

/// Runs the check with the job's work and its inputs as they now are. Other work that conflicts with
/// those is left out, as it will go back to its own worker and be checked then.
#[workflow]
async fn integrate_again(ctx: &mut Ctx, job: &Job<'_>, integrated: &Integrated<'_>) -> Result<()> {
    let mut upstream = HashSet::from([&job.task.id]);
    for (task, _) in integrated.work.iter().rev() {
        if upstream.contains(&task.id) {
            upstream.extend(&task.after);
        }
    }
    let others = integrated.work.iter().filter(|(task, _)| !upstream.contains(&task.id));
    let (others, mut work) = (others.map(|(_, work)| work), BTreeMap::new());
    for (name, origin) in integrated.folders {
        let own = job.setting.inputs.chain.iter().map(|it| &**it).chain([&job.work]);
        let start = combine(ctx, origin, &within(origin, own)).await??;
        work.insert(name.clone(), add_most(ctx, &start, &within(origin, others.clone())).await?);
    }
    let checks = integrate(ctx, &work, integrated.check).label("integration").await?;
    verdict(&checks).map_or(Ok(()), |why| Err(why.into()))
}
