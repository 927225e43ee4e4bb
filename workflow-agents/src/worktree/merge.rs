//! Merges a step's changes. The merge is made apart from any checkout, which then either moves
//! forward to it in one piece or is not touched.

use crate::git::{self, Git, Repository, blocking};
use serde::{Deserialize, Serialize};
use std::{collections::HashSet, path::Path};
use workflow_runtime::{Changes, Result, StepCtx, step};

/// What a merge did. If there is any conflict, it did nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Merge {
    /// The branch that was merged into, unless it was a detached HEAD.
    pub branch: Option<String>,
    /// The commit that the branch is now at.
    pub head: String,
    /// The paths that the merge changed: none, if the branch had the changes already.
    pub files: Vec<String>,
    /// What stood in its way.
    pub conflicts: Vec<Conflict>,
}

impl Merge {
    /// Whether the branch now has the changes.
    pub fn is_merged(&self) -> bool {
        self.conflicts.is_empty()
    }
}

/// A path that could not be merged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Conflict {
    /// The path, from the root of the repository.
    pub path: String,
    /// What it conflicts with.
    pub with: ConflictWith,
}

/// The other side of a [`Conflict`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConflictWith {
    /// A commit on the branch.
    Commit,
    /// An edit in the checkout that is not committed, or an untracked or ignored file there.
    Uncommitted,
}

/// Merges changes into whatever is checked out in the checkout that they were split from, and
/// updates its files. Merging the same changes again does nothing.
#[step(__digest = 0xae8c45b94c5d1b6e3fc3d2663654b398_u128)]
pub async fn merge(_ctx: &StepCtx, changes: &Changes) -> Result<Merge> {
    let changes = changes.clone();
    blocking(move || merge_blocking(&changes, None)).await
}

/// Merges changes into a branch, which is made if there is none of that name. No file is touched,
/// unless that branch is checked out.
#[step(__digest = 0x23a57997fc106062d52c15e9627be237_u128)]
pub async fn merge_into(_ctx: &StepCtx, changes: &Changes, branch: &str) -> Result<Merge> {
    let (changes, branch) = (changes.clone(), branch.to_owned());
    blocking(move || merge_blocking(&changes, Some(&branch))).await
}

/// What is to be merged into.
struct Target {
    branch: Option<String>,
    /// `None` for a branch that does not exist yet.
    head: Option<String>,
    checkout: Option<String>,
}

/// What [`merge_into`] does, or without a branch [`merge()`], for a step of your own to call through
/// [`blocking`].
pub fn merge_blocking(changes: &Changes, branch: Option<&str>) -> Result<Merge> {
    advance(changes, branch, true)?.ok_or_else(|| "the merge made no commit".into())
}

/// The same if the branch has the changes' commit, or can move forward to exactly that one. `None` if
/// it would take a new commit, which nobody has tested.
pub fn fast_forward_blocking(changes: &Changes, branch: Option<&str>) -> Result<Option<Merge>> {
    advance(changes, branch, false)
}

fn advance(changes: &Changes, branch: Option<&str>, may_commit: bool) -> Result<Option<Merge>> {
    let repository = Repository::around(Path::new(&changes.repository))?;
    let git = repository.git();
    let one_at_a_time = git::lock(&repository.common, "merge")?;
    let (base, commit) = (git.require_commit(&changes.base)?, git.require_commit(&changes.commit)?);
    let target = target(&repository, branch.map(str::to_owned))?;
    let old = target.head.clone().unwrap_or(base.clone());
    let name = target.branch.as_deref().unwrap_or("HEAD");
    let report = |head: &str, files, paths: Vec<String>, with| {
        let conflicts = paths.into_iter().map(|path| Conflict { path, with }).collect();
        Ok(Some(Merge { branch: target.branch.clone(), head: head.to_owned(), files, conflicts }))
    };

    let new = if commit == base || git.is_ancestor(&commit, &old)? {
        old.clone()
    } else if !git.is_ancestor(&base, &old)? {
        return Err(format!(
            "{name} does not contain {base}, which the changes began at, so a merge would bring in \
             other commits too; check out the branch that the run began on"
        )
        .into());
    } else if git.is_ancestor(&old, &commit)? {
        commit
    } else if may_commit {
        let (tree, conflicts) = git.merge_tree(&old, &commit)?;
        if !conflicts.is_empty() {
            return report(&old, Vec::new(), conflicts, ConflictWith::Commit);
        }
        let message = git.message(&commit)?;
        let message = format!("Merge: {}", message.lines().next().unwrap_or_default());
        git.commit_tree(&tree, &[&old, &commit], &message)?
    } else {
        return Ok(None);
    };

    let files = git.changed_files(&old, &new)?;
    match &target.checkout {
        _ if target.head.as_ref() == Some(&new) => {}
        Some(checkout) => {
            let edited = uncommitted(checkout, &old, &new, &files)?;
            if !edited.is_empty() {
                return report(&old, Vec::new(), edited, ConflictWith::Uncommitted);
            }
            // Git checks again, and so refuses an edit or a commit that was made just now.
            let options = ["merge", "--ff-only", "--no-overwrite-ignore", "--no-autostash"];
            let quiet = ["--no-squash", "--no-verify-signatures", "--quiet"];
            Git::at(checkout)
                .holding(one_at_a_time)
                .bytes(&[&options[..], &quiet, &[&new]].concat())?;
        }
        None => {
            let expected = target.head.as_deref().unwrap_or_default();
            git.bytes(&["update-ref", &format!("refs/heads/{name}"), &new, expected])?;
        }
    }
    report(&new, files, Vec::new(), ConflictWith::Commit)
}

fn target(repository: &Repository, branch: Option<String>) -> Result<Target> {
    let git = repository.git();
    let Some(branch) = branch else {
        for operation in ["rebase-merge", "rebase-apply", "BISECT_LOG"] {
            let path =
                git.text(&["rev-parse", "--path-format=absolute", "--git-path", operation])?;
            if Path::new(&path).exists() {
                return Err(format!("{} is in a rebase or a bisection", repository.top).into());
            }
        }
        let branch = git.look_up(&["branch", "--show-current"])?.filter(|name| !name.is_empty());
        let head = Some(git.require_commit("HEAD")?);
        return Ok(Target { branch, head, checkout: Some(repository.top.clone()) });
    };

    let reference = format!("refs/heads/{branch}");
    if branch == "HEAD" || branch.starts_with('-') || !git.ask(&["check-ref-format", &reference])?.0
    {
        return Err(format!("{branch:?} cannot be the name of a branch").into());
    }
    let _steady = git::lock(&repository.common, "worktrees")?;
    let lines = git.fields(&["worktree", "list", "--porcelain", "-z"])?;
    let mut worktrees = lines.split(String::is_empty);
    let checkout = worktrees.find(|lines| lines.contains(&format!("branch {reference}")));
    let checkout = checkout.and_then(|lines| lines[0].strip_prefix("worktree ")).map(str::to_owned);
    Ok(Target { head: git.commit(&reference)?, branch: Some(branch), checkout })
}

/// Those of the `files` that cannot be updated without losing something that only the checkout has.
fn uncommitted(checkout: &str, old: &str, new: &str, files: &[String]) -> Result<Vec<String>> {
    let git = Git::at(checkout);
    let status = ["status", "--porcelain", "-z", "--no-renames", "--untracked-files=no"];
    let status = git.fields(&status)?;
    let edited: HashSet<_> = status.iter().filter_map(|line| line.get(3..)).collect();
    let only = |filter| {
        let list = ["diff-tree", "-r", "-t", "-z", "--name-only", "--no-renames", filter, old, new];
        git.fields(&list).map(HashSet::<_>::from_iter)
    };
    // Both include directories.
    let (added, deleted) = (only("--diff-filter=A")?, only("--diff-filter=D")?);
    let is_taken = |file: &str| {
        let paths = Path::new(file).ancestors().filter_map(Path::to_str);
        paths.filter(|&path| added.contains(path) && !deleted.contains(path)).any(|path| {
            let there = Path::new(checkout).join(path).symlink_metadata();
            there.is_ok_and(|there| path == file || !there.is_dir())
        })
    };
    // A directory that becomes a file takes its untracked files with it.
    let holds_others = |file: &str| -> Result<bool> {
        let others = ["ls-files", "--others", "--", &format!(":(literal){file}/")];
        Ok(added.contains(file) && deleted.contains(file) && !git.bytes(&others)?.is_empty())
    };
    let mut in_the_way = Vec::new();
    for file in files {
        if edited.contains(file.as_str()) || is_taken(file) || holds_others(file)? {
            in_the_way.push(file.clone());
        }
    }
    Ok(in_the_way)
}
