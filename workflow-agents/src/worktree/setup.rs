//! Gives a new worktree what its repository's `copy` and `setup` ask for.

use super::setup_cache::{self, Inputs};
use super::site::{Note, Site};
use super::{DESCRIPTOR, Ran, read_descriptor, shell};
use crate::git::{self, Git, blocking};
use crate::{error::unavailable, sandbox::repository};
use serde::Deserialize;
use std::{
    fs,
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Duration,
};
use workflow_runtime::{Changes, Error, Result, StepCtx};

pub(super) use setup_cache::forget;

/// For each command.
const DEADLINE: Duration = Duration::from_secs(3600);

/// The fields of the descriptor that worktrees use.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Recipe {
    setup: Vec<String>,
    copy: Vec<String>,
}

/// A worktree that has just been checked out.
pub(super) struct Fresh {
    pub site: Site,
    pub path: String,
    pub start: Changes,
    git_dir: PathBuf,
}

impl Fresh {
    pub fn new(site: &Site, note: &Note, git_dir: &Path) -> Arc<Self> {
        let (path, start) = (note.path.clone(), note.start.clone());
        Arc::new(Self { site: site.clone(), path, start, git_dir: git_dir.into() })
    }

    pub fn git(&self) -> Git {
        Git::pinned(Path::new(&self.path), &self.git_dir).marked(self.site.mark())
    }

    /// Its untracked files and folders, ignored or not.
    pub fn others(&self) -> Result<Vec<String>> {
        self.git().fields(&["ls-files", "-z", "--others", "--directory"])
    }

    async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let fresh = self.clone();
        blocking(move || work(&fresh)).await
    }

    /// That of the base, so that no agent can ask for the user's files or choose the commands.
    fn recipe(&self) -> Result<Recipe> {
        let read = read_descriptor(&self.git(), &self.start.base);
        let fault = |error| unavailable(format_args!("{}/{DESCRIPTOR}: {error}", self.site.top));
        Ok(read.map_err(fault)?.unwrap_or_default())
    }

    fn copy(&self, name: &str) -> Result<()> {
        let fault = |why: &str| unavailable(format_args!("{DESCRIPTOR} would copy {name}, {why}"));
        let is_plain = |part| matches!(part, Component::Normal(name) if name != ".git");
        let inner = Path::new(name.trim_start_matches("./"));
        if name.is_empty() || !inner.components().all(is_plain) {
            return Err(fault("which is not a path within the repository"));
        }
        let (from, root) = (Path::new(&self.site.top).join(inner), Path::new(&self.path));
        if !from.exists() {
            return Err(fault(&format!("which is not in {}", self.site.top)));
        }
        // A link that an agent has committed could lead the copy out of the worktree.
        let to = root.join(inner);
        if to.exists() || inner.ancestors().any(|it| root.join(it).is_symlink() && it != "") {
            return Ok(());
        }
        setup_cache::copy(self, &from.canonicalize()?, &to)
    }

    /// Keeps all that is untracked now out of the worktree's commits, and lists it.
    fn settle(&self) -> Result<Vec<String>> {
        let (git, others) = (self.git(), self.others()?);
        // The file stands in for the user's own list of what to ignore.
        let own = git.look_up(&["config", "--type=path", "core.excludesFile"])?.map(PathBuf::from);
        let config = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let config = config.or_else(|| Some(std::env::home_dir()?.join(".config")));
        let own = own.or(config.map(|it| it.join("git/ignore")));
        let mut lines = own.and_then(|it| fs::read_to_string(it).ok()).unwrap_or_default();
        for path in &others {
            let escaped = ["\\", "[", "*", "?", " "].iter();
            lines += "\n/";
            lines += &escaped.fold(path.clone(), |path, it| path.replace(it, &format!("\\{it}")));
        }
        fs::write(repository::provided(&self.git_dir), lines)?;
        // The agent is not to find what the commands have done to their repository.
        let _ = fs::remove_dir_all(repository::path(&self.git_dir));
        Ok(others)
    }
}

/// Gives the untracked files and folders that the worktree then has.
///
/// A base that cannot be set up ends the run. Changes that break the setup are for an agent to
/// mend, so a worktree in which one works is made all the same.
pub(super) async fn provide(
    fresh: Arc<Fresh>,
    is_work: bool,
    ctx: &StepCtx,
) -> Result<Vec<String>> {
    let Recipe { setup, copy } = fresh.with(Fresh::recipe).await?;
    if setup.is_empty() && copy.is_empty() {
        return Ok(Vec::new());
    }
    fresh.with(move |it| copy.iter().try_for_each(|name| it.copy(name))).await?;
    match set_up(&fresh, &setup, ctx).await? {
        None => {}
        Some(failed) if fresh.start.base == fresh.start.commit => {
            let (top, base) = (&fresh.site.top, &fresh.start.base);
            return Err(unavailable(format_args!("{top} at {base:.12}: {}", failed.output)));
        }
        Some(failed) if is_work => ctx.log(failed.output),
        Some(failed) => return Err(Error::msg(&failed.output).with_data(&failed)),
    }
    fresh.with(Fresh::settle).await
}

/// Gives the command that has failed, if one has.
async fn set_up(fresh: &Arc<Fresh>, commands: &[String], ctx: &StepCtx) -> Result<Option<Ran>> {
    if commands.is_empty() {
        return Ok(None);
    }
    let turn = fresh.with(|it| {
        let commit = &it.start.commit;
        for earlier in setup_cache::commits(it)? {
            if setup_cache::restore(it, &earlier)? {
                return Ok(None);
            }
        }
        // Worktrees of one commit wait for the first. Sixteen locks serve all commits.
        let lock = git::lock(&it.site.common, &format!("setup-{commit:.1}"))?;
        if setup_cache::has(it, commit)? {
            drop(lock);
            return setup_cache::restore(it, commit).map(|_| None);
        }
        Ok(Some((lock, it.others()?, Inputs::watch(it)?)))
    });
    let Some((_lock, copied, inputs)) = turn.await? else { return Ok(None) };
    let mut failed = None;
    for command in commands {
        ctx.log(format_args!("setup: {command}"));
        let stop = async { _ = tokio::time::timeout(DEADLINE, ctx.cancelled()).await };
        let line = format!("set -e\n{command}");
        let (code, output) = shell(ctx, Path::new(&fresh.path), &line, stop).await?;
        let stopped = || format!("the setup command `{command}` was stopped, or took over an hour");
        let code = code.ok_or_else(stopped)?;
        if code != 0 {
            let output = format!("the setup command `{command}` exited with {code}:\n{output}");
            failed = Some(Ran { commit: fresh.start.commit.clone(), code, output });
            break;
        }
    }
    let has_passed = failed.is_none();
    let finish = fresh.with(move |it| {
        let inputs = inputs.read(it);
        // A lock file that was rewritten is no change of the agent's.
        it.git().bytes(&["checkout-index", "--all", "--force", "--index"])?;
        if has_passed { setup_cache::store(it, &copied, inputs) } else { Ok(()) }
    });
    finish.await.map(|()| failed)
}
