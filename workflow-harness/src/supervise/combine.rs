//! Accepted work put together: combined within a repository, and checked across them.

use super::context::Origin;
use super::evidence::{Check, keep};
use super::plan::{Integration, invalid};
use std::{collections::BTreeMap, path::Path};
use workflow_agents::git::{Git, blocking};
use workflow_agents::worktree::scratch_at;
use workflow_runtime::Changes;
use workflow_runtime::prelude::*;

/// One commit with all of `parts` in it, as a place to start from; or else what conflicts.
#[step(read_only, __digest = 0x68e4c61428c979429e6e68d94f37ca94_u128)]
pub(super) async fn combine(
    _ctx: &StepCtx,
    origin: &Origin,
    parts: &[Changes],
) -> Result<Result<Changes, String>> {
    let (Origin { root, commit: mut head }, parts) = (origin.clone(), parts.to_vec());
    blocking(move || {
        let git = Git::at(&root);
        for part in &parts {
            match merge(&git, &head, part)? {
                Ok(merged) => head = merged,
                Err(paths) => {
                    let paths = paths.join(", ");
                    return Ok(Err(format!("accepted tasks conflict in {root}: {paths}")));
                }
            }
        }
        Ok(Ok(Changes::none(root, head)))
    })
    .await
}

/// A commit with what each of the `others` has changed made on top of `start`, but for those that conflict.
#[step(read_only)]
pub(super) async fn add_most(
    _ctx: &StepCtx,
    start: &Changes,
    others: &[Changes],
) -> Result<Changes> {
    let (Changes { repository, commit: mut head, .. }, others) = (start.clone(), others.to_vec());
    blocking(move || {
        for other in others.iter().filter(|it| it.base != it.commit) {
            let (moved, conflicts) = pick(&Git::at(&repository), other, &other.base, &head)?;
            head = if conflicts.is_empty() { moved } else { head };
        }
        Ok(Changes::none(repository, head))
    })
    .await
}

fn pick(git: &Git, work: &Changes, from: &str, onto: &str) -> Result<(String, Vec<String>)> {
    // As a child of `from`, so that git merges from there.
    let ours = git.commit_tree(&format!("{onto}^{{tree}}"), &[from], "The newer work")?;
    let (tree, conflicts) = git.merge_tree(&ours, &work.commit)?;
    // By its second parent, pruning knows that the old commit lives on in it.
    Ok((git.commit_tree(&tree, &[onto, &work.commit], &git.message(&work.commit)?)?, conflicts))
}

/// A commit that has both `head` and the work, or else the paths that conflict. No branch moves.
pub(super) fn merge(git: &Git, head: &str, work: &Changes) -> Result<Result<String, Vec<String>>> {
    if git.is_ancestor(head, &work.commit)? {
        return Ok(Ok(work.commit.clone()));
    } else if git.is_ancestor(&work.commit, head)? {
        return Ok(Ok(head.into()));
    }
    let (tree, conflicts) = git.merge_tree(head, &work.commit)?;
    if !conflicts.is_empty() {
        return Ok(Err(conflicts));
    }
    let message = git.message(&work.commit)?;
    let message = format!("Merge: {}", message.lines().next().unwrap_or_default());
    let merged = git.commit_tree(&tree, &[head, &work.commit], &message)?;
    keep(git, work, &merged).map(|_| Ok(merged))
}

/// What the work has changed since `from`, made on top of `onto`, and the paths that conflict.
#[step(read_only)]
pub(super) async fn rebase(
    _ctx: &StepCtx,
    work: &Changes,
    from: &str,
    onto: &str,
) -> Result<(Changes, Vec<String>)> {
    let (mut work, from, onto) = (work.clone(), from.to_owned(), onto.to_owned());
    blocking(move || {
        if work.commit == from {
            return Ok((Changes::none(work.repository, onto), Vec::new()));
        }
        let git = Git::at(&work.repository);
        let (moved, conflicts) = pick(&git, &work, &from, &onto)?;
        (work.reference, work.base, work.commit) = (keep(&git, &work, &moved)?, onto, moved);
        Ok((work, conflicts))
    })
    .await
}

/// Names each repository's copy in an integration check.
pub(super) fn folders<'a>(
    origins: impl IntoIterator<Item = &'a Origin>,
) -> Result<BTreeMap<String, &'a Origin>> {
    let mut folders = BTreeMap::<_, &Origin>::new();
    for origin in origins {
        let name = Path::new(&origin.root).file_name().unwrap_or_default().to_string_lossy();
        if folders.entry(name.to_string()).or_insert(origin).root != origin.root {
            return Err(invalid(format_args!(
                "an integration check cannot tell apart two repositories in folders named {name}"
            )));
        }
    }
    Ok(folders)
}

#[step(read_only, __digest = 0x5b909010e4ae0946c82bfa1c6c6665c2_u128)]
pub(super) async fn integrate(
    ctx: &StepCtx,
    work: &BTreeMap<String, Changes>,
    integration: &Integration,
) -> Result<Vec<Check>> {
    let directory = tempfile::Builder::new().prefix("workflow-integration-").tempdir()?;
    let (commits, mut trees) =
        (Vec::from_iter(work.values().map(|it| it.commit.clone())), Vec::new());
    for (name, work) in work {
        match scratch_at(ctx, work, &directory.path().join(name)).await {
            Ok(tree) => trees.push(tree),
            Err(error) => return Check::all_failed(error, &commits, &integration.verify),
        }
    }
    let Integration { verify, deadline } = integration;
    let checks = Check::all(ctx, directory.path(), &commits, verify, *deadline).await;
    for tree in trees {
        tree.close().await?;
    }
    checks
}

/// Why the checks keep the work from being published, if they do.
pub(super) fn verdict(checks: &[Check]) -> Option<String> {
    let failed = checks.iter().find(|check| !check.passed())?;
    Some(format!("the integration check failed: {}", failed.outcome()))
}
