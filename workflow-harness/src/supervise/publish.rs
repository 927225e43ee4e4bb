//! The effects that make accepted work public: a merge, a push, a pull request and a deployment.

use super::acceptance::{Failure, Objection};
use super::combine::merge;
use super::context::Capability;
use super::evidence::{Check, verify};
use super::plan::Publish;
use serde_json::json;
use std::{fmt, process::Command, time::Duration};
use workflow_agents::Sandbox;
use workflow_agents::git::{Git, blocking, present_path};
use workflow_agents::worktree::{fast_forward_blocking, scratch};
use workflow_runtime::Changes;
use workflow_runtime::prelude::*;

/// The data of the error of a merge whose branch has moved on since it was verified.
const MOVED: &str = "moved";

impl Publish {
    pub(crate) fn capability(&self) -> Capability {
        match self {
            Self::Merge { .. } => Capability::Merge,
            Self::Push { .. } | Self::PullRequest { .. } => Capability::Push,
            Self::Deploy { .. } => Capability::Deploy,
        }
    }

    pub(super) fn risk(&self) -> Risk {
        match self {
            Self::Merge { .. } | Self::Push { .. } | Self::PullRequest { .. } => Risk::G2,
            // Nobody can tell what a command does.
            Self::Deploy { .. } => Risk::G3,
        }
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Merge { merge } => write!(f, "merge into {merge}"),
            Self::Push { push, branch } => write!(f, "push to {branch} on {push}"),
            Self::PullRequest { pull_request, push, branch } => {
                write!(f, "pull request from {branch} to {pull_request} on {push}")
            }
            Self::Deploy { deploy } => write!(f, "deploy with `{deploy}`"),
        }
    }
}

/// What a person approves.
#[derive(Clone, Serialize)]
pub(super) struct Release {
    pub publish: Publish,
    pub task: String,
    pub repository: String,
    /// The commit that the tasks started at, so the diff from it covers the tasks beneath this one.
    pub base: String,
    pub commit: String,
    pub evidence: String,
}

/// What merging work into a branch would give.
pub(super) enum Trial {
    /// The commit that the branch is to move to. It has passed the commands.
    Verified(String),
    /// The branch's commit, and what is wrong with the work on top of that.
    Failed(String, Objection),
}

/// Tries the merge apart from the branch. `None` stands for what is checked out.
#[workflow]
pub(super) async fn try_merge(
    ctx: &mut Ctx,
    work: &Changes,
    branch: Option<&str>,
    commands: &[String],
    deadline: Duration,
) -> Result<Trial> {
    let (head, merged) = stage(ctx, work, branch).label("trial merge").await?;
    let name = branch.unwrap_or("HEAD");
    let commit = match merged {
        Ok(commit) if commit == head => return Ok(Trial::Verified(work.commit.clone())),
        Ok(commit) if commit == work.commit || commands.is_empty() => {
            return Ok(Trial::Verified(commit));
        }
        Ok(commit) => commit,
        Err(paths) => {
            let summary = format!("it conflicts with {name} in {}", paths.join(", "));
            return Ok(Trial::Failed(head, Objection::new(Failure::Conflict, summary, "")));
        }
    };
    let mut merged = Changes::none(&work.repository, &commit);
    merged.base.clone_from(&head);
    let checks = verify(ctx, &merged, commands, deadline).label("verify the merge").await?;
    Ok(match Objection::to_checks(&commit, commands, &checks) {
        None => Trial::Verified(commit),
        Some(it) => {
            let summary = format!("together with what is new on {name}, {}", it.summary);
            Trial::Failed(head, Objection { summary, ..it })
        }
    })
}

/// The branch's commit, and its merge with the work or else the paths that conflict.
#[step(read_only)]
async fn stage(
    _ctx: &StepCtx,
    work: &Changes,
    branch: Option<&str>,
) -> Result<(String, Result<String, Vec<String>>)> {
    let (work, name) =
        (work.clone(), branch.map_or("HEAD".into(), |it| format!("refs/heads/{it}")));
    blocking(move || {
        let git = Git::at(&work.repository);
        // Release 0.1.0 let a merge make its branch, and such a run may be waiting still.
        let head = git.commit(&name)?.unwrap_or_else(|| work.base.clone());
        if !git.is_ancestor(&work.base, &head)? {
            let base = &work.base;
            return Err(format!("{name} does not contain {base}, which the work began at").into());
        }
        Ok((head.clone(), merge(&git, &head, &work)?))
    })
    .await
}

pub(super) fn has_moved(error: &Error) -> bool {
    error.data::<String>().is_some_and(|it| it == MOVED)
}

/// Moves a branch to the commit of a [`Trial::Verified`], and to no other.
pub(super) fn fast_forward(work: &Changes, verified: &str, branch: Option<&str>) -> Result<()> {
    let mut work = work.clone();
    verified.clone_into(&mut work.commit);
    let moved =
        || Error::msg("the branch has moved on since the merge was verified").with_data(MOVED);
    let conflicts = fast_forward_blocking(&work, branch)?.ok_or_else(moved)?.conflicts;
    let paths: Vec<_> = conflicts.iter().map(|it| it.path.as_str()).collect();
    match paths.is_empty() {
        true => Ok(()),
        false => {
            Err(format!("the merge conflicts in {}, which you have edited", paths.join(", "))
                .into())
        }
    }
}

/// Gives a deploy command's log. A person who settles a doubt about it need give none.
#[step(once = json!([release.repository, release.commit, release.publish]))]
pub(super) async fn publish(
    ctx: &StepCtx,
    release: &Approved<Release>,
    deadline: Duration,
    verified: &str,
) -> Result<Option<Check>> {
    let Release { publish, repository, base, commit, evidence, .. } = (**release).clone();
    let (mut work, verified) = (Changes::none(&repository, &commit), verified.to_owned());
    work.base = base;
    // Merging or pushing the same commit again changes nothing, so their errors leave no doubt.
    let done = match publish {
        Publish::Merge { merge } => {
            blocking(move || fast_forward(&work, &verified, Some(&merge))).await
        }
        Publish::Push { push: remote, branch } => {
            blocking(move || push(&work, &remote, &branch)).await
        }
        Publish::PullRequest { pull_request, push: remote, branch } => {
            let open = blocking(move || {
                push(&work, &remote, &branch)?;
                open_pull_request(&work, &remote, [&branch, &pull_request], &evidence)
            });
            open.await.map(|url| ctx.log(url))
        }
        Publish::Deploy { deploy } => {
            let tree = scratch(ctx, &work).await.map_err(Error::not_performed)?;
            // A person has approved this very command and commit, and it needs their credentials.
            let off = Sandbox::off();
            let check =
                Check::run(ctx, &off, tree.directory(), &[commit], &deploy, deadline).await?;
            tree.close().await.map(drop).unwrap_or_else(|error| ctx.log(error));
            return match check.passed() {
                true => Ok(Some(check)),
                false => Err(format!("{}: {}", check.outcome(), check.log).into()),
            };
        }
    };
    done.map(|()| None).map_err(Error::not_performed)
}

fn push(Changes { repository, commit, .. }: &Changes, remote: &str, branch: &str) -> Result<()> {
    let git = Git::at(repository);
    // That is the job of a hook, and none runs.
    if git.ask(&["grep", "--quiet", "filter=lfs", commit, "--", "*.gitattributes"])?.0 {
        git.bytes(&["lfs", "push", remote, commit])?;
    }
    let target = format!("{commit}:refs/heads/{branch}");
    git.bytes(&["push", "--quiet", "--no-follow-tags", "--", remote, &target]).map(drop)
}

/// Gives its address. One that is open already has got the commit by the push.
fn open_pull_request(
    work: &Changes,
    remote: &str,
    [head, base]: [&str; 2],
    evidence: &str,
) -> Result<String> {
    let git = Git::at(&work.repository);
    let url = git.text(&["ls-remote", "--get-url", remote])?;
    let gh = |args: &[&str]| -> Result<String> {
        let mut gh = Command::new("gh");
        gh.arg("pr").args(args).args(["--repo", &url, "--head", head, "--base", base]);
        let output = gh.current_dir(present_path(&work.repository)).output()?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
        match output.status.success() {
            true => Ok(text(&output.stdout)),
            false => Err(format!("gh pr {} failed: {}", args[0], text(&output.stderr)).into()),
        }
    };
    let open = gh(&["list", "--json", "url", "--jq", ".[].url"])?;
    if !open.is_empty() {
        return Ok(open);
    }
    let message = git.message(&work.commit)?;
    let (title, body) = message.split_once('\n').unwrap_or((&message, ""));
    gh(&["create", "--title", title, "--body", format!("{body}\n\n{evidence}").trim()])
}
