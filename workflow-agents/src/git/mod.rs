//! Calls the `git` program, for steps of your own that work on agents' commits.
//!
//! ```
//! use workflow_agents::git::{self, Git};
//! use workflow_runtime::{Changes, prelude::*};
//!
//! #[step(read_only)]
//! async fn summary(_: &StepCtx, changes: &Changes) -> Result<String> {
//!     let Changes { repository, base, commit, .. } = changes.clone();
//!     git::blocking(move || Git::at(repository).text(&["diff", "--stat", &base, &commit])).await
//! }
//! ```

pub(crate) mod head;
mod moves;

pub(crate) use moves::first_path;
pub use moves::{Moves, present_path};

use crate::process::{GIT_VARIABLES, Mark};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Output},
};
use workflow_runtime::ext::AGENT_MARKER;
use workflow_runtime::{Error, Result};

/// The address of the author of unfinished work, and of any commit where git knows no user.
pub(crate) const EMAIL: &str = "workflow@localhost";

const SETTINGS: &[&str] = &[
    // A hook or a monitor may be a file that an agent has just written.
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    // A commit must be on disk before the record says that it exists.
    "core.fsync=committed,reference",
    // With `git replace`, an agent could make a commit read as another.
    "core.useReplaceRefs=false",
    "core.quotePath=false",
    "maintenance.auto=false",
    "gc.auto=0",
    "submodule.recurse=false",
];

/// Git in one directory. It runs no hook, asks no question, commits as `workflow` and syncs what it
/// commits. Its methods block; see [`blocking`].
pub struct Git {
    directory: PathBuf,
    git_dir: Option<PathBuf>,
    index: Option<PathBuf>,
    mark: Option<Mark>,
    /// Its standard input.
    input: Option<File>,
    is_users: bool,
}

impl Git {
    /// Git as if it were started in `directory`. That and the absolute paths among its arguments
    /// follow the installed [`Moves`].
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        let directory = present_path(directory.into());
        Self { directory, git_dir: None, index: None, mark: None, input: None, is_users: false }
    }

    /// For a worktree whose `.git` file may have been deleted or replaced.
    pub(crate) fn pinned(directory: &Path, git_dir: &Path) -> Self {
        Self { git_dir: Some(present_path(git_dir)), ..Self::at(directory) }
    }

    /// With another index than the worktree's own.
    pub(crate) fn with_index(self, index: PathBuf) -> Self {
        Self { index: Some(index), ..self }
    }

    /// Git outlives this process if that is killed. A resume ends one that is marked.
    pub(crate) fn marked(self, mark: Mark) -> Self {
        Self { mark: Some(mark), ..self }
    }

    /// A resume waits for one that holds a lock, for work that must not be cut short.
    pub(crate) fn holding(self, lock: File) -> Self {
        self.reading(lock)
    }

    pub(crate) fn reading(self, input: File) -> Self {
        Self { input: Some(input), ..self }
    }

    /// Runs a command that answers with its exit status, 0 for yes and 1 for no, and gives
    /// what it prints too.
    pub fn ask(&self, args: &[&str]) -> Result<(bool, Vec<u8>)> {
        let output = self.run(args)?;
        match output.status.code() {
            Some(code @ (0 | 1)) => Ok((code == 0, output.stdout)),
            _ => Err(self.failure(args, &output)),
        }
    }

    /// What a command prints. Any exit status but 0 is an error.
    pub fn bytes(&self, args: &[&str]) -> Result<Vec<u8>> {
        let output = self.run(args)?;
        if output.status.success() { Ok(output.stdout) } else { Err(self.failure(args, &output)) }
    }

    /// The same as text, without its last line break.
    pub fn text(&self, args: &[&str]) -> Result<String> {
        line(self.bytes(args)?)
    }

    /// The one line that a command prints, unless it says no.
    pub fn look_up(&self, args: &[&str]) -> Result<Option<String>> {
        let (found, text) = self.ask(args)?;
        found.then(|| line(text)).transpose()
    }

    /// The fields of a command that was given `-z`.
    pub fn fields(&self, args: &[&str]) -> Result<Vec<String>> {
        Ok(fields(&self.bytes(args)?))
    }

    /// The id of the commit that `name` stands for.
    pub fn commit(&self, name: &str) -> Result<Option<String>> {
        let name = format!("{name}^{{commit}}");
        self.look_up(&["rev-parse", "--quiet", "--verify", "--end-of-options", &name])
    }

    /// The same, where it is an error that there is none.
    pub fn require_commit(&self, name: &str) -> Result<String> {
        let missing = || format!("{} has no commit {name}", self.directory.display());
        Ok(self.commit(name)?.ok_or_else(missing)?)
    }

    /// Whether a commit is another, or leads to it.
    pub fn is_ancestor(&self, ancestor: &str, of: &str) -> Result<bool> {
        Ok(ancestor == of || self.ask(&["merge-base", "--is-ancestor", ancestor, of])?.0)
    }

    /// Makes a commit under the user's name and address, or as `workflow` if git has none.
    pub fn commit_tree(&self, tree: &str, parents: &[&str], message: &str) -> Result<String> {
        let mut args = vec!["-c", "user.useConfigOnly=true", "commit-tree", "-m", message, tree];
        args.extend(parents.iter().flat_map(|parent| ["-p", parent]));
        let user =
            Self { git_dir: self.git_dir.clone(), is_users: true, ..Self::at(&self.directory) };
        user.text(&args).or_else(|_| self.text(&args[2..]))
    }

    /// The tree of a merge of two commits, and the paths that conflict. Those have git's markers in it.
    pub fn merge_tree(&self, ours: &str, theirs: &str) -> Result<(String, Vec<String>)> {
        let merge = ["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z"];
        let (is_clean, said) = self.ask(&[&merge[..], &[ours, theirs]].concat())?;
        let mut said = fields(&said).into_iter();
        let tree = said.next().ok_or("git merge-tree gave no tree")?;
        let mut paths = Vec::from_iter(said);
        // Some conflicts, such as over a renamed directory, belong to no one file.
        paths.extend((!is_clean && paths.is_empty()).then(|| ".".to_owned()));
        Ok((tree, paths))
    }

    /// The message of a commit.
    pub fn message(&self, commit: &str) -> Result<String> {
        let message =
            self.bytes(&["rev-list", "-1", "--no-commit-header", "--format=%B", commit])?;
        Ok(String::from_utf8_lossy(&message).trim_end().to_owned())
    }

    /// The path and the commit of each submodule or nested repository in the index.
    pub(crate) fn links(&self) -> Result<Vec<(String, String)>> {
        let entries = self.fields(&["ls-files", "--stage", "-z"])?;
        let link = |entry: &String| {
            let (commit, rest) = entry.strip_prefix("160000 ")?.split_once(' ')?;
            Some((rest.split_once('\t')?.1.to_owned(), commit.to_owned()))
        };
        Ok(entries.iter().filter_map(link).collect())
    }

    pub(crate) fn changed_files(&self, from: &str, to: &str) -> Result<Vec<String>> {
        self.fields(&["diff-tree", "-r", "-z", "--name-only", "--no-renames", from, to])
    }

    fn run(&self, args: &[&str]) -> Result<Output> {
        let mut git = Command::new("git");
        git.arg("-C").arg(&self.directory).args(SETTINGS.iter().flat_map(|it| ["-c", it]));
        if let Some(git_dir) = &self.git_dir {
            git.arg("--git-dir").arg(git_dir).arg("--work-tree=.");
        }
        GIT_VARIABLES.iter().for_each(|name| _ = git.env_remove(name));
        git.envs(self.index.iter().map(|index| ("GIT_INDEX_FILE", index)));
        for role in ["AUTHOR", "COMMITTER"].into_iter().filter(|_| !self.is_users) {
            git.env(format!("GIT_{role}_NAME"), "workflow");
            git.env(format!("GIT_{role}_EMAIL"), EMAIL);
        }
        git.env("GIT_OPTIONAL_LOCKS", "0").env("GIT_TERMINAL_PROMPT", "0");
        // An agent can set a filter in the repository's configuration, which git then runs.
        git.env(AGENT_MARKER, "git");
        git.envs(self.mark.iter().map(|mark| (&mark.name, &mark.value)));
        if let Some(input) = &self.input {
            git.stdin(input.try_clone()?);
        }
        // Ctrl-C lets steps finish, so it must not reach git in the middle of a merge.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut git, 0);
        #[cfg(windows)]
        std::os::windows::process::CommandExt::creation_flags(
            &mut git,
            crate::process::NEW_PROCESS_GROUP,
        );
        // Such as the repository that is cloned, or pushed to.
        git.args(args.iter().map(present_path))
            .output()
            .map_err(|error| Error::from(error).context("cannot run git"))
    }

    fn failure(&self, args: &[&str], output: &Output) -> Error {
        let said = String::from_utf8_lossy(&output.stderr);
        let said = &said[said.ceil_char_boundary(said.len().saturating_sub(2000))..];
        let (command, directory) =
            (args[if args[0] == "-c" { 2 } else { 0 }], self.directory.display());
        Error::msg(format_args!("git {command} failed in {directory}: {}", said.trim()))
    }
}

fn line(bytes: Vec<u8>) -> Result<String> {
    let text = String::from_utf8(bytes).map_err(|_| "the repository's path is not UTF-8")?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

pub(crate) fn fields(bytes: &[u8]) -> Vec<String> {
    String::from_utf8_lossy(bytes).split_terminator('\0').map(str::to_owned).collect()
}

/// Git goes by the time of an index to tell which files may have changed since.
pub(crate) fn copy_index(from: &Path, to: &Path) -> std::io::Result<()> {
    let Ok(original) = fs::metadata(from) else { return Ok(()) };
    fs::copy(from, to)?;
    File::options().write(true).open(to)?.set_modified(original.modified()?)
}

/// One of the user's checkouts.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Repository {
    /// Its root.
    pub top: String,
    /// The git directory that all of the repository's worktrees share.
    pub common: String,
    /// The way from `top` to the directory that it was found from.
    pub prefix: String,
}

impl Repository {
    /// The checkout that a directory is in.
    pub fn around(directory: &Path) -> Result<Self> {
        let git = Git::at(std::path::absolute(directory)?);
        let parts = ["--show-toplevel", "--git-common-dir", "--show-prefix"];
        let text = git.text(&[&["rev-parse", "--path-format=absolute"], &parts[..]].concat())?;
        match <[_; 3]>::try_from(Vec::from_iter(text.split('\n').map(str::to_owned))) {
            Ok([top, common, prefix]) => Ok(Self { top, common, prefix }),
            Err(_) => Err("worktrees need git 2.38 or later, and paths without line breaks".into()),
        }
    }

    /// Whether a recorded path is that of its root.
    pub(crate) fn is_at(&self, recorded: &str) -> bool {
        present_path(recorded) == Path::new(&self.top)
    }

    /// Git at its root.
    pub fn git(&self) -> Git {
        Git::at(&self.top)
    }
}

/// Waits for a lock that is shared by every process that works on a repository.
pub(crate) fn lock(common: &str, name: &str) -> Result<File> {
    let directory = Path::new(common).join("workflow");
    let locked = fs::create_dir_all(&directory).and_then(|()| {
        let file = File::create(directory.join(name).with_extension("flock"))?;
        file.lock().map(|()| file)
    });
    locked.map_err(|error| Error::from(error).context(directory.display()))
}

/// Runs work that calls git off the async threads, and to its end: a stop cannot drop it halfway.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
