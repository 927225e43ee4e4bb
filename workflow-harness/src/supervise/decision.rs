//! What a person can do with a task's work from outside its run.

use super::acceptance::{Failure, Objection};
use super::context::{Origin, describe};
use super::plan::Task;
use super::publish::{Trial, fast_forward, try_merge};
use workflow_agents::git::{Git, blocking};
use workflow_runtime::prelude::*;
use workflow_runtime::{Changes, Decision, Question, QuestionKind};

/// How the reason of a rejection begins that sends the work back. The inspector's page has it too.
const REQUESTED: &str = "changes requested: ";

/// The work that a gate of [`supervise`](super::supervise()) asks about.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Submission {
    /// The task's id.
    pub task: String,
    /// Its repository, base and commit.
    pub work: Changes,
    /// The remote that it would be pushed to.
    remote: Option<String>,
}

impl Submission {
    /// That of a question, if it asks whether to accept or to publish a task's work.
    pub fn of(question: &Question) -> Option<Self> {
        let QuestionKind::Approval { action, .. } = &question.kind else { return None };
        let field = |name: &str| action.get(name)?.as_str();
        let task = field("accept").or(field("task").filter(|_| action.get("publish").is_some()))?;
        let mut work = Changes::none(field("repository")?, field("commit")?);
        work.base = field("base")?.into();
        let remote = action["publish"]["push"].as_str().map(Into::into);
        Some(Self { task: task.into(), work, remote })
    }

    /// All that approving would publish. A push also sends the commits beneath the work that the
    /// remote lacks, as far as the checkout knows the remote's branches.
    ///
    /// # Errors
    ///
    /// If git cannot read the repository.
    pub async fn published(&self) -> Result<Changes> {
        let Self { mut work, remote, .. } = self.clone();
        let Some(remote) = remote else { return Ok(work) };
        blocking(move || {
            let (git, known) = (Git::at(&work.repository), format!("--remotes={remote}"));
            let unpushed = ["rev-list", "--boundary", "--topo-order", &work.base, "--not", &known];
            let unpushed = git.text(&unpushed)?;
            if let Some(pushed) = unpushed.lines().find_map(|line| line.strip_prefix('-')) {
                work.base = pushed.into();
            }
            Ok(work)
        })
        .await
    }

    /// The decision on that question which sends the task back to its worker, with this text.
    pub fn request_changes(text: &str) -> Decision {
        Decision::Reject(format!("{REQUESTED}{text}"))
    }
}

pub(super) fn requested_changes(rejection: &Error) -> Option<Objection> {
    let (by, text) = rejection.message().strip_prefix("rejected by ")?.split_once(": ")?;
    let summary = format!("{by} asks for changes: {}", text.strip_prefix(REQUESTED)?);
    Some(Objection::new(Failure::Approval, summary, ""))
}

/// Merges a task's accepted work into what is checked out. If that takes a new commit, the task's
/// commands must pass on it first.
#[workflow]
pub async fn merge_verified(ctx: &mut Ctx, task: Task, work: Changes) -> Result<()> {
    let origin = Origin { root: work.repository.clone(), commit: work.base.clone() };
    let commands = describe(ctx, &origin).await?.0.commands(&task.verify);
    match try_merge(ctx, &work, None, &commands, task.deadline).await? {
        Trial::Verified(commit) => advance(ctx, work, commit).await,
        Trial::Failed(_, why) => Err(format!("{}\n{}", why.summary, why.details).trim().into()),
    }
}

#[step]
async fn advance(_ctx: &StepCtx, work: Changes, commit: String) -> Result<()> {
    blocking(move || fast_forward(&work, &commit, None)).await
}
