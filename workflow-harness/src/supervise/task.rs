//! One task, from its lease to its verdict.

use super::acceptance::{Accepted, Doubt, Evidence, Failure, Objection, Verdict, ends, list};
use super::combine::{combine, rebase};
use super::context::{Capability, Origin, describe};
use super::decision::requested_changes;
use super::dispatch::{Proposal, Terms, issue};
use super::evidence::{Roots, inspect, survey, verify};
use super::lease::{Acceptance, LeaseState, Status};
use super::plan::{Plan, Task, Worker};
use super::review::review;
use super::{is_not_the_workers, scope::Scope, siblings::Inputs};
use serde_json::json;
use std::collections::BTreeSet;
use workflow_runtime::prelude::*;
use workflow_runtime::{Changes, Detailed, Usd};

/// What the plan as a whole gives a task.
pub(super) struct Setting<'a> {
    pub plan: &'a Plan,
    /// Where the work starts from, apart from that of other tasks.
    pub origin: Origin,
    /// Every checkout of the plan.
    pub roots: &'a Roots,
    /// See [`Located`](super::context::Located).
    pub converses: bool,
    pub inputs: Inputs,
}

/// Takes the task until its status is accepted or rejected. Gives its job, if it has had a lease.
#[workflow]
pub(super) async fn carry_out<'a>(
    ctx: &mut Ctx,
    task: &'a Task,
    setting: Setting<'a>,
    status: &mut Status,
) -> Result<Option<Job<'a>>> {
    let (descriptor, drift) = describe(ctx, &setting.origin).label("descriptor").await?;
    drift.iter().for_each(|drift| ctx.log(format_args!("{}: drift: {drift}", task.id)));
    status.drift = drift;
    let writes = (!task.writable.is_empty()).then_some(Capability::Write);
    for needed in task.publish.iter().map(|it| it.capability()).chain(writes) {
        let layers = [("plan", &setting.plan.prohibited), ("repository", &descriptor.prohibited)];
        if let Some((layer, _)) = layers.iter().find(|(_, it)| it.contains(&needed)) {
            let note = format!("the {layer} prohibits {}", json!(needed));
            return status.reject(Failure::Prohibited, note).map(|()| None);
        }
    }
    let beneath = setting.inputs.beneath(&setting.origin);
    let start = match beneath.is_empty() {
        true => Changes::none(&setting.origin.root, &setting.origin.commit),
        false => match combine(ctx, &setting.origin, &beneath).await? {
            Ok(start) => start,
            Err(conflict) => return status.reject(Failure::Dependency, conflict).map(|()| None),
        },
    };

    let terms = Terms {
        task: task.id.clone(),
        reason: task.reason.clone().unwrap_or_else(|| "the plan lists it".into()),
        start,
        scope: Scope::new(&task.writable, &descriptor),
        verify: descriptor.commands(&task.verify),
        rules: descriptor.rules,
        inputs: setting.inputs.named.clone(),
        answers: setting.inputs.answers.clone(),
        attempts: task.attempts,
        max_usd: task.max_usd.map(Usd::new),
        expires_after: task.deadline,
    };
    let terms = issue(ctx, &terms).label("lease").await?;
    status.advance(LeaseState::Issued)?;
    let (work, outside) = (terms.start.clone(), BTreeSet::new());
    let (refused, said) = (None, None);
    let mut job =
        Job { task, setting, terms, status: status.clone(), work, outside, refused, said };

    let (mut last, mut done) = (None, Ok(()));
    while job.status.is_open() && done.is_ok() {
        done = attempt(ctx, &mut job, last.take()).await.map(|objection| last = objection);
    }
    status.clone_from(&job.status);
    done.map(|()| Some(job))
}

/// Opens the lease again, for a person's request or a check that has failed since.
#[workflow]
pub(super) async fn send_back(ctx: &mut Ctx, job: &mut Job<'_>, why: Objection) -> Result<()> {
    if job.status.lease.last() != Some(&LeaseState::ChangesRequested) {
        job.status.advance(LeaseState::ChangesRequested)?;
    }
    job.terms.attempts = job.status.attempts + job.task.attempts;
    job.refused = Some((job.work.commit.clone(), why.clone()));
    object(ctx, job, &why).await?;
    let mut last = Some(why);
    while job.status.is_open() {
        last = attempt(ctx, job, last).await?;
    }
    job.status.record(ctx).await
}

/// Puts the work on top of the job's origin and inputs as they now are, and has it accepted anew.
/// The worker is started if there is a conflict or an objection.
#[workflow]
pub(super) async fn move_over(
    ctx: &mut Ctx,
    job: &mut Job<'_>,
    why: Option<Objection>,
) -> Result<()> {
    let Setting { origin, inputs, .. } = &job.setting;
    let start = combine(ctx, origin, &inputs.beneath(origin)).await??;
    let (work, conflicts) = rebase(ctx, &job.work, &job.terms.start.commit, &start.commit).await?;
    (job.terms.start, job.terms.inputs) = (start, inputs.named.clone());
    job.take(&work);
    job.status.advance(LeaseState::ChangesRequested)?;
    let why = match why {
        _ if !conflicts.is_empty() => {
            let summary = format!("it conflicts with newer work in {}", conflicts.join(", "));
            let details =
                "That work is here too, with git's conflict markers. Keep the intent of both:";
            Objection::new(Failure::Conflict, summary, format!("{details}\n{}", list(&conflicts)))
        }
        Some(why) => why,
        None => {
            job.status.advance(LeaseState::Submitted)?;
            match judge(ctx, job).await? {
                Ok(proof) => {
                    job.status.accept(proof)?;
                    return job.status.record(ctx).await;
                }
                Err(why) => why,
            }
        }
    };
    send_back(ctx, job, why).await
}

/// What lasts from one attempt to the next.
pub(super) struct Job<'a> {
    pub task: &'a Task,
    pub setting: Setting<'a>,
    pub terms: Terms,
    pub status: Status,
    pub work: Changes,
    outside: BTreeSet<String>,
    /// The last commit that was judged and sent back, and why.
    refused: Option<(String, Objection)>,
    /// The worker's last answer, whose conversation the next attempt continues.
    said: Option<Detailed<String>>,
}

impl Job<'_> {
    fn dollars_left(&self) -> Option<Usd> {
        self.terms.max_usd.map(|most| most - self.status.spent.usd)
    }

    fn take(&mut self, work: &Changes) {
        (self.work, self.status.work) = (work.clone(), Some(work.clone()));
    }
}

type Judged = Result<Accepted, Objection>;

/// Starts the worker once. That ends the lease, or gives what the next attempt is to be told.
#[workflow]
async fn attempt(
    ctx: &mut Ctx,
    job: &mut Job<'_>,
    last: Option<Objection>,
) -> Result<Option<Objection>> {
    let judged = match dispatch(ctx, job, last.as_ref()).await? {
        Err(objection) => Err(objection),
        Ok(Some(proposal)) => Err(widen(ctx, job, proposal).await?),
        // Judging it again would let a worker wait for a flaky test or a kinder reviewer.
        // A task that only reads has a new answer, though.
        Ok(None) => match job
            .refused
            .clone()
            .filter(|it| it.0 == job.work.commit && job.status.answer.is_none())
        {
            Some((_, objection)) => Err(objection),
            None => {
                let judged = judge(ctx, job).await?;
                job.refused = judged.as_ref().err().map(|it| (job.work.commit.clone(), it.clone()));
                judged
            }
        },
    };
    let is_last = job.status.attempts >= job.terms.attempts;
    let judged = match judged {
        Err(it) if it.failure == Failure::Review && is_last && job.setting.converses => {
            let doubt = format!("it has passed its checks, but not its review: {}", it.summary);
            ask(ctx, job, format!("{doubt}\n{}", it.details.trim_end())).await?
        }
        judged => judged,
    };
    match judged {
        Ok(proof) => job.status.accept(proof).map(|()| None),
        Err(objection) => object(ctx, job, &objection).await.map(|()| Some(objection)),
    }
}

/// Ends the lease, unless the worker can try again.
#[workflow]
async fn object(ctx: &mut Ctx, job: &mut Job<'_>, objection: &Objection) -> Result<()> {
    let (failure, note) = (objection.failure, objection.summary.clone());
    if failure == Failure::Deadline || job.status.attempts >= job.terms.attempts {
        job.status.reject(failure, note)?;
    } else if job.dollars_left() == Some(Usd::ZERO) {
        job.status.reject(Failure::Budget, format!("its dollars are spent, and {note}"))?;
    } else {
        if job.status.lease.last() != Some(&LeaseState::ChangesRequested) {
            job.status.advance(LeaseState::ChangesRequested)?;
        }
        (job.status.failure, job.status.note) = (Some(failure), note);
        job.status.record(ctx).await?;
    }
    Ok(())
}

/// Runs the worker until it has submitted its work, with or without a proposal, or has failed.
#[workflow]
async fn dispatch(
    ctx: &mut Ctx,
    job: &mut Job<'_>,
    last: Option<&Objection>,
) -> Result<Result<Option<Proposal>, Objection>> {
    let brief = job.terms.brief(job.task, last)?;
    job.status.attempts += 1;
    let worker = job.terms.worker(job.task, job.status.attempts, job.dollars_left())?;
    job.status.advance(LeaseState::Running)?;
    job.status.record(ctx).await?;

    let before = survey(ctx, job.setting.roots).label("checkouts before").await?;
    let spent = ctx.spent();
    let mut earlier = job.said.take();
    let answer = loop {
        let call = ctx.agent(&worker, &brief).cwd(&job.work.repository).isolate_from(&job.work);
        let call = earlier.iter().fold(call, |call, earlier| call.continuing(earlier));
        match call.timeout(job.terms.expires_after).detailed().await {
            // Not every executor can continue a conversation, and the brief is whole without it.
            Err(error) if error.kind() == ErrorKind::Invalid && earlier.take().is_some() => {}
            answer => break answer,
        }
    };
    job.status.spent = job.status.spent + (ctx.spent() - spent);
    let answer = match answer {
        Err(error) if is_not_the_workers(&error) => return Err(error),
        answer => answer,
    };
    let after = survey(ctx, job.setting.roots).label("checkouts after").await?;
    job.outside.extend(after.changed_since(&before));

    let answer = match answer {
        Ok(answer) => answer,
        Err(error) => {
            error.changes().into_iter().for_each(|work| job.take(work));
            let failure = match error.kind() {
                ErrorKind::Timeout => Failure::Deadline,
                _ if job.dollars_left() == Some(Usd::ZERO) => Failure::Budget,
                _ => Failure::Runtime,
            };
            let summary = format!("the worker failed: {}", ends(error.message(), 20));
            return Ok(Err(Objection::new(failure, summary, "")));
        }
    };
    job.take(answer.changes()?);
    let proposal = Proposal::within(&answer.value);
    if job.setting.converses {
        job.status.answer = job.task.writable.is_empty().then(|| answer.value.clone());
        job.said = Some(answer).filter(|_| matches!(job.task.worker, Worker::Model(_)));
    }
    job.status.advance(LeaseState::Submitted)?;
    job.status.record(ctx).await?;
    Ok(Ok(proposal))
}

/// Gathers evidence, the cheapest first, for as long as none of it objects.
#[workflow]
async fn judge(ctx: &mut Ctx, job: &mut Job<'_>) -> Result<Judged> {
    let diff = inspect(ctx, &job.work, &job.terms.scope).label("diff against scope").await?;
    job.take(&diff.work);
    let has_markers = diff.patch.contains("\n+<<<<<<< ");
    if has_markers && job.refused.as_ref().is_some_and(|it| it.1.failure == Failure::Conflict) {
        return Ok(Err(Objection::new(Failure::Conflict, "conflict markers are left in it", "")));
    }
    let (task, required, commit) = (job.task, &job.terms.verify, &diff.work.commit);
    let (expects_changes, mut checks, mut votes) = (!task.writable.is_empty(), vec![], vec![]);
    if Objection::to_diff(&diff, expects_changes).is_none() {
        if !required.is_empty() {
            checks = verify(ctx, &diff.work, required, task.deadline).await?;
        }
        if !task.reviewers.is_empty() && Objection::to_checks(commit, required, &checks).is_none() {
            if job.dollars_left() == Some(Usd::ZERO) {
                return Ok(Err(Objection::new(
                    Failure::Budget,
                    "no dollars are left for review",
                    "",
                )));
            }
            votes = review(ctx, task, &job.terms, &diff, job.dollars_left()).await?;
            job.status.spent = votes.iter().fold(job.status.spent, |sum, vote| sum + vote.spent);
        }
    }

    let (diff, checks, votes, outside) = (&diff, &checks, &votes, &job.outside);
    match (Evidence { diff, expects_changes, required, checks, votes, outside }).judge() {
        Verdict::Accepted(proof) => Ok(Ok(proof)),
        Verdict::Returned(objection) => Ok(Err(objection)),
        Verdict::NeedsPerson(doubt) => ask(ctx, job, doubt).await,
    }
}

/// Has a person judge the work.
#[workflow]
async fn ask(ctx: &mut Ctx, job: &mut Job<'_>, doubt: String) -> Result<Judged> {
    (job.status.acceptance, job.status.note) = (Acceptance::NeedsPerson, doubt.clone());
    job.status.record(ctx).await?;
    let (Changes { repository, base, commit, .. }, answer) =
        (&job.work, job.status.answer.as_deref());
    let doubt = Doubt { accept: &job.task.id, repository, base, commit, doubt: &doubt, answer };
    let error = match ctx.approve(Risk::G3, doubt).await {
        Ok(approval) => return Ok(Ok(Accepted::by_person(&approval))),
        Err(error) if error.kind() == ErrorKind::Rejected => error,
        Err(error) => return Err(error),
    };
    let requested = requested_changes(&error);
    if requested.is_some() {
        job.terms.attempts = job.status.attempts + job.task.attempts;
    }
    Ok(Err(requested.unwrap_or_else(|| Objection::new(Failure::Approval, error.message(), ""))))
}

/// Puts a worker's proposal to a person. It is G3, so that no delegation can grant it.
#[workflow]
async fn widen(ctx: &mut Ctx, job: &mut Job<'_>, proposal: Proposal) -> Result<Objection> {
    if job.task.writable.is_empty() {
        // Nobody has checked that its plan and its repository let it write at all.
        return Ok(Objection::new(Failure::Scope, "a task that only reads cannot be widened", ""));
    }
    let paths = proposal.writable.join(", ");
    job.status.acceptance = Acceptance::NeedsPerson;
    job.status.note = format!("the worker asks to change {paths}");
    job.status.record(ctx).await?;
    let action = json!({ "widen": job.task.id, "proposal": proposal });
    let summary = match ctx.approve(Risk::G3, action).await {
        Ok(_) => {
            job.terms.scope.writable.extend(proposal.writable);
            job.terms.attempts += 1;
            job.terms = issue(ctx, &job.terms).label("wider lease").await?;
            job.refused = None;
            format!("the scope now includes {paths}, so the work can be finished")
        }
        Err(error) if error.kind() == ErrorKind::Rejected => format!("more scope was {error}"),
        Err(error) => return Err(error),
    };
    Ok(Objection::new(Failure::Scope, summary, ""))
}
