//! Where a path is, and what its repository says of itself.

use super::plan::{blank, invalid};
use super::scope::Globs;
use super::targets::{self, Wanted};
use crate::files::uncommitted;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use workflow_agents::git::{Git, Repository, blocking, present_path};
use workflow_agents::worktree::{DESCRIPTOR, read_descriptor};
use workflow_runtime::{Result, StepCtx, step};

/// Something that a task may be allowed to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Capability {
    /// Change files.
    Write,
    /// Merge into a local branch.
    Merge,
    /// Push to a remote.
    Push,
    /// Run a deploy command.
    Deploy,
}

/// The boundary that a path is within.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Context {
    /// The workspace, and none of its repositories.
    Workspace,
    /// The main checkout of a repository.
    Repository {
        /// Its root.
        root: PathBuf,
    },
    /// A linked worktree.
    Worktree {
        /// Its root.
        root: PathBuf,
        /// The git directory of the repository that it belongs to.
        of: PathBuf,
    },
    /// Neither the workspace nor a repository.
    External,
}

impl Context {
    /// Resolves a file or a directory, following links. One that does not exist is an error.
    pub fn resolve(path: &Path, workspace: &Path) -> Result<Self> {
        let real = |path: &Path| {
            // On Windows the standard library's form, `\\?\C:\..`, never equals a path from git.
            dunce::canonicalize(path).map_err(|it| invalid(format!("{}: {it}", path.display())))
        };
        let (path, workspace) = (real(path)?, real(workspace)?);
        let inside = path.starts_with(&workspace);
        // Where there is a `.git` that git cannot read, the answer is its error and not a guess.
        let root = path.ancestors().find(|it| it.join(".git").exists());
        let Some(root) = root.filter(|root| !inside || root.starts_with(&workspace)) else {
            return Ok(if inside { Self::Workspace } else { Self::External });
        };
        let repository = Repository::around(root)?;
        if Path::new(&repository.top) != root {
            return Err(invalid(format_args!("{} has a broken `.git`", root.display())));
        }
        let own = repository.git().text(&["rev-parse", "--absolute-git-dir"])?;
        Ok(match own == repository.common {
            true => Self::Repository { root: root.into() },
            false => Self::Worktree { root: root.into(), of: repository.common.into() },
        })
    }
}

/// A folder within a repository is refused: its globs would be taken from another root.
pub(super) fn root_at(repo: &Path) -> Result<PathBuf> {
    let present = present_path(repo);
    match Context::resolve(&present, &present)? {
        Context::Repository { root } | Context::Worktree { root, .. } => Ok(root),
        _ => Err(invalid(format_args!("{} is not the root of a git repository", repo.display()))),
    }
}

/// A checkout, and the commit that it was at when the run began.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Origin {
    pub root: String,
    pub commit: String,
}

/// What is found out about a repository as the run begins.
#[derive(Serialize, Deserialize)]
pub(super) struct Located {
    #[serde(flatten)]
    head: Origin,
    /// The commits of the bases that its tasks name.
    #[serde(default)]
    bases: BTreeMap<String, String>,
    /// False in a run that release 0.1.0 began. Its workers keep the requests that are on record, in
    /// which none continues a conversation or is told of another's answer.
    #[serde(default)]
    pub converses: bool,
}

impl Located {
    pub fn origin(&self, base: Option<&String>) -> Result<Origin> {
        let Some(base) = base else { return Ok(self.head.clone()) };
        let unknown = || invalid(format_args!("the run began without the base {base}"));
        let commit = self.bases.get(base).ok_or_else(unknown)?.clone();
        Ok(Origin { commit, ..self.head.clone() })
    }
}

/// Only the path is part of the step's request, so that an edit of a task moves no other's start.
#[derive(Serialize)]
#[serde(transparent)]
pub(super) struct Repo<'a> {
    pub path: &'a Path,
    #[serde(skip)]
    pub wanted: Wanted,
}

#[step(read_only, __digest = 0x26748b81d87d9ff7e9000355ba166433_u128)]
pub(super) async fn locate(_ctx: &StepCtx, repo: &Repo<'_>) -> Result<Located> {
    let (repo, wanted) = (repo.path.to_owned(), repo.wanted.clone());
    blocking(move || {
        let root = root_at(&repo)?.to_string_lossy().into_owned();
        let commit = Git::at(&root).commit("HEAD")?;
        let commit = commit.ok_or_else(|| invalid(format_args!("{root} has no commit yet")))?;
        let bases = targets::check(Path::new(&root), &wanted)?;
        Ok(Located { head: Origin { root, commit }, bases, converses: true })
    })
    .await
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Descriptor {
    /// Files that a worker is told to read first, and may not change.
    pub rules: Vec<String>,
    pub verify: Vec<String>,
    /// Globs that no task may change.
    pub protected: Vec<String>,
    pub prohibited: BTreeSet<Capability>,
    /// These two are for the worktrees.
    setup: Vec<String>,
    copy: Vec<String>,
}

impl Descriptor {
    /// Its commands, and then those of a task.
    pub fn commands(&self, own: &[String]) -> Vec<String> {
        let own = own.iter().filter(|it| !self.verify.contains(it));
        self.verify.iter().chain(own).cloned().collect()
    }
}

/// The descriptor in the origin's commit, and how the real tree has drifted from it.
#[step(read_only, __digest = 0x8b78e57ae48f1d31b1249a820431d484_u128)]
pub(super) async fn describe(_ctx: &StepCtx, origin: &Origin) -> Result<(Descriptor, Vec<String>)> {
    let Origin { root, commit } = origin.clone();
    blocking(move || {
        let git = Git::at(&root);
        let object = |path: &str| {
            git.look_up(&["rev-parse", "--quiet", "--verify", &format!("{commit}:{path}")])
        };
        let read =
            read(&git, &commit).map_err(|it| it.context(format_args!("{root}/{DESCRIPTOR}")));
        let (descriptor, mut drift) = (read?, Vec::new());
        for rules in &descriptor.rules {
            if object(rules)?.is_none() {
                drift.push(format!("{DESCRIPTOR} names {rules}, which is not in the commit"));
            }
        }
        let edited = uncommitted(&git)?;
        if edited.iter().any(|(_, path)| path == DESCRIPTOR) {
            drift.push(format!("{DESCRIPTOR} has uncommitted changes, which do not count"));
        }
        if edited.iter().any(|(tracked, path)| *tracked && path != DESCRIPTOR) {
            drift.push("the checkout has uncommitted changes, which no worker sees".into());
        }
        Ok((descriptor, drift))
    })
    .await
}

fn read(git: &Git, commit: &str) -> Result<Descriptor> {
    let descriptor: Descriptor = read_descriptor(git, commit)?.unwrap_or_default();
    if blank(&descriptor.verify) {
        return Err(invalid("one of its `verify` commands is empty"));
    }
    Globs::new(descriptor.protected.iter().chain(&descriptor.rules))?;
    Ok(descriptor)
}
