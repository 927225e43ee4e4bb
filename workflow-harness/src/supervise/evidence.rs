//! What the harness finds out for itself about a commit.

use super::scope::Scope;
use crate::files::uncommitted;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant, UNIX_EPOCH};
use tokio::sync::Mutex;
use workflow_agents::Sandbox;
use workflow_agents::git::{Git, blocking, present_path};
use workflow_agents::worktree::{self, Ran, scratch};
use workflow_runtime::{Changes, Error, Result, StepCtx, step};

/// The most of a patch that is stored and shown to reviewers.
const PATCH_BYTES: usize = 200_000;
const LINK: &str = "120000";
const NESTED_REPOSITORY: &str = "160000";

/// How one command went.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Check {
    /// The `sh` line.
    pub command: String,
    /// The commit that it ran against; for an integration check, one for each repository.
    pub commits: Vec<String>,
    /// Its exit status, unless it was ended at its deadline.
    pub code: Option<i32>,
    /// How long it took.
    pub seconds: f64,
    /// Its standard output and error. Of a long one, the first and the last 32 KiB.
    pub log: String,
}

impl Check {
    /// Whether its exit status is 0.
    pub fn passed(&self) -> bool {
        self.code == Some(0)
    }

    pub(super) fn outcome(&self) -> String {
        match self.code {
            Some(code) => format!("`{}` exited with {code}", self.command),
            None => format!("`{}` outlived its deadline", self.command),
        }
    }

    /// No command can pass where the work has broken the repository's `setup`.
    pub(super) fn all_failed(
        error: Error,
        commits: &[String],
        commands: &[String],
    ) -> Result<Vec<Self>> {
        let Ran { code, output, .. } = error.data().ok_or(error)?;
        let failed = |command: &String| Self {
            command: command.clone(),
            commits: commits.into(),
            code: Some(code),
            seconds: 0.0,
            log: output.clone(),
        };
        Ok(commands.iter().map(failed).collect())
    }

    pub(super) async fn all(
        ctx: &StepCtx,
        directory: &Path,
        commits: &[String],
        commands: &[String],
        deadline: Duration,
    ) -> Result<Vec<Self>> {
        let mut checks = Vec::new();
        for command in commands {
            checks.push(
                Self::run(ctx, Sandbox::of(ctx), directory, commits, command, deadline).await?,
            );
        }
        Ok(checks)
    }

    pub(super) async fn run(
        ctx: &StepCtx,
        sandbox: &Sandbox,
        directory: &Path,
        commits: &[String],
        command: &str,
        deadline: Duration,
    ) -> Result<Self> {
        let began = Instant::now();
        let stop = async { _ = tokio::time::timeout(deadline, ctx.cancelled()).await };
        // Of several lines, the last one that passes must not hide an earlier one that fails.
        let strict = if command.trim().contains('\n') { "set -e\n" } else { "" };
        let (code, log) =
            sandbox.shell(ctx, directory, &format!("{strict}{command}"), stop).await?;
        if code.is_none() && ctx.is_cancelled() {
            return Err("the command was stopped".into());
        }
        let seconds = began.elapsed().as_millis() as f64 / 1000.0;
        Ok(Self { command: command.into(), commits: commits.into(), code, seconds, log })
    }
}

/// A commit held against a scope.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Diff {
    pub work: Changes,
    pub violations: Vec<String>,
    pub patch: String,
}

#[step(read_only, __digest = 0x108115c6ad85126ac0e5347fe5a62fde_u128)]
pub(super) async fn inspect(_ctx: &StepCtx, work: &Changes, scope: &Scope) -> Result<Diff> {
    let mut patch = worktree::diff(work).await?;
    if patch.len() > PATCH_BYTES {
        patch.truncate(patch.floor_char_boundary(PATCH_BYTES));
        patch += &format!("\n[The rest is in `git diff {} {}`.]", work.base, work.commit);
    }
    let (mut work, scope) = (work.clone(), scope.matcher()?);
    blocking(move || {
        let (git, mut violations) = (Git::at(&work.repository), Vec::new());
        // Without rename detection, both ends of a rename are checked.
        let raw = ["diff-tree", "-r", "-z", "--no-renames", "--ignore-submodules=none"];
        let fields = git.fields(&[&raw[..], &[&work.base, &work.commit]].concat())?;
        work.files.clear();
        for [change, path] in fields.as_chunks().0 {
            let [_, mode, _, object, _] = change.split(' ').collect::<Vec<_>>()[..] else {
                return Err(format!("git diff-tree gave {change:?}").into());
            };
            if let Some(objection) = scope.objection(path) {
                violations.push(format!("{path} {objection}"));
            } else if mode == NESTED_REPOSITORY {
                violations.push(format!("{path} is another repository"));
            } else if mode == LINK {
                let target = git.bytes(&["cat-file", "blob", object])?;
                let target = String::from_utf8_lossy(&target);
                if !scope.allows_link(path, &target) {
                    violations.push(format!("{path} links to {target}, outside the task's scope"));
                }
            }
            work.files.push(path.clone());
        }

        // What an earlier commit strayed into, and a later one undid, must not be published either.
        let range = format!("{}..{}", work.base, work.commit);
        let own = git.text(&["rev-list", "--first-parent", "--parents", &range])?;
        if violations.is_empty() && own.split_whitespace().count() > 2 {
            // The first says what the task is about, and the others what was wrong with it.
            let first = own.lines().last().and_then(|it| it.split(' ').next());
            let message = git.message(first.unwrap_or(&work.commit))?;
            let tree = format!("{}^{{tree}}", work.commit);
            let one = git.commit_tree(&tree, &[&work.base], &message)?;
            work.reference = keep(&git, &work, &one)?;
            work.commit = one;
        }
        Ok(Diff { work, violations, patch })
    })
    .await
}

/// Gives `commit` a ref beside that of `work`, where pruning the run will find it.
pub(super) fn keep(git: &Git, work: &Changes, commit: &str) -> Result<Option<String>> {
    let beside = work.reference.as_ref().and_then(|it| it.rsplit_once('/'));
    let reference = beside.map(|(run, _)| format!("{run}/whole-{commit}"));
    reference.iter().try_for_each(|name| git.bytes(&["update-ref", name, commit]).map(drop))?;
    Ok(reference)
}

/// Runs the commands, in order, in one fresh worktree of the commit.
#[step(read_only, __digest = 0x1438c4e5719bc4ca0a3225f94627ec1c_u128)]
pub(super) async fn verify(
    ctx: &StepCtx,
    work: &Changes,
    commands: &[String],
    deadline: Duration,
) -> Result<Vec<Check>> {
    let commits = [work.commit.clone()];
    let tree = match scratch(ctx, work).await {
        Ok(tree) => tree,
        Err(error) => return Check::all_failed(error, &commits, commands),
    };
    let checks = Check::all(ctx, tree.directory(), &commits, commands, deadline).await;
    tree.close().await.and(checks)
}

/// The user's own checkouts, which no worker has any business in.
#[derive(Serialize)]
pub(super) struct Roots {
    paths: BTreeSet<String>,
    /// The latest look at them, and when it began.
    #[serde(skip)]
    latest: Mutex<Option<(Instant, Checkouts)>>,
}

/// Their state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Checkouts(BTreeMap<String, String>);

impl Roots {
    pub fn new(paths: BTreeSet<String>) -> Self {
        Self { paths, latest: Mutex::default() }
    }
}

/// Tasks that ask during one look share the next, or each would run git in every repository.
#[step(read_only, __digest = 0xdfa82d152168ec21fb7f71e54120decb_u128)]
pub(super) async fn survey(ctx: &StepCtx, roots: &Roots) -> Result<Checkouts> {
    // Whatever changes there while workers are confined is the user's own doing.
    if Sandbox::of(ctx).is_on() {
        return Ok(Checkouts(BTreeMap::new()));
    }
    let asked = Instant::now();
    let mut latest = roots.latest.lock().await;
    if let Some((_, checkouts)) = latest.as_ref().filter(|(began, _)| *began > asked) {
        return Ok(checkouts.clone());
    }
    let (began, paths) = (Instant::now(), roots.paths.clone());
    let checkouts = blocking(move || Checkouts::of(&paths)).await?;
    Ok(latest.insert((began, checkouts)).1.clone())
}

impl Checkouts {
    fn of(roots: &BTreeSet<String>) -> Result<Self> {
        let mut marks = BTreeMap::new();
        for root in roots {
            let git = Git::at(root);
            marks.insert(format!("the HEAD of {root}"), git.commit("HEAD")?.unwrap_or_default());
            for (tracked, path) in uncommitted(&git)? {
                if path.split('/').any(|part| part == ".workflow") {
                    continue;
                }
                let path = Path::new(root).join(path);
                // An untracked file that grows is most likely this run's own log.
                let changed =
                    present_path(&path).symlink_metadata().and_then(|it| it.modified()).ok();
                let changed = changed.filter(|_| tracked).map(|at| at.duration_since(UNIX_EPOCH));
                marks.insert(
                    path.display().to_string(),
                    format!("{:?}", changed.and_then(Result::ok)),
                );
            }
        }
        Ok(Self(marks))
    }

    pub fn changed_since(&self, before: &Self) -> BTreeSet<String> {
        let names = self.0.keys().chain(before.0.keys());
        let names = names.filter(|_| !self.0.is_empty() && !before.0.is_empty());
        names.filter(|name| self.0.get(*name) != before.0.get(*name)).cloned().collect()
    }
}
