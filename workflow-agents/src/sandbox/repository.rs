//! The git directory of an isolated step, as the programs in its sandbox see it.
//!
//! A linked worktree shares its objects, branches and stash with the user's checkout, and git cannot
//! commit without writing to those. So the sandbox shows a whole repository in place of the
//! worktree's git directory, which borrows the user's objects and begins with a copy of their refs.
//! An agent may have written anything in it, so from outside it is only ever fetched from.

use crate::git::Git;
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};
use workflow_runtime::Result;

/// A worktree that a step of this process is using.
#[derive(Clone)]
pub(crate) struct Worktree {
    pub git_dir: PathBuf,
    pub common: PathBuf,
    /// The user's checkout.
    pub checkout: PathBuf,
}

/// By their real paths. A worktree's `.git` file is no evidence, as an agent can write one.
static OPEN: Mutex<BTreeMap<PathBuf, Worktree>> = Mutex::new(BTreeMap::new());

/// While it lives, the sandbox takes a folder for an isolated step's.
pub(crate) struct Registration(PathBuf);

impl Registration {
    pub fn new(root: &Path, worktree: Worktree) -> Result<Self> {
        let root = root.canonicalize()?;
        OPEN.lock().insert(root.clone(), worktree);
        Ok(Self(root))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        OPEN.lock().remove(&self.0);
    }
}

/// The worktree that a real path is in, with its root.
pub(crate) fn around(directory: &Path) -> Option<(PathBuf, Worktree)> {
    let open = OPEN.lock();
    directory.ancestors().find_map(|root| Some((root.to_owned(), open.get(root)?.clone())))
}

/// That worktree, or else those that are in the folder itself.
pub(super) fn at(directory: &Path) -> Vec<(PathBuf, Worktree)> {
    around(directory).map(|it| vec![it]).unwrap_or_else(|| {
        let open = OPEN.lock();
        let within = open.iter().filter(|(root, _)| root.parent() == Some(directory));
        within.map(|(root, worktree)| (root.clone(), worktree.clone())).collect()
    })
}

/// Where it is kept, in a worktree's real git directory.
pub(crate) fn path(git_dir: &Path) -> PathBuf {
    git_dir.join("sandbox")
}

/// The ignore file for what `setup` and `copy` have put in a worktree.
pub(crate) fn provided(git_dir: &Path) -> PathBuf {
    git_dir.join("provided")
}

/// Makes it, unless an earlier program of the step has needed it.
pub(super) fn prepare(Worktree { git_dir, common, .. }: &Worktree) -> Result<PathBuf> {
    let own = path(git_dir);
    if own.is_dir() {
        return Ok(own);
    }
    let (draft, git) = (tempfile::tempdir_in(git_dir)?, Git::at(git_dir));
    let file = |name: &str| draft.path().join(name);
    for folder in ["objects/info", "refs", "info"] {
        fs::create_dir_all(file(folder))?;
    }
    let listed = ["refs/heads", "refs/tags", "refs/remotes"];
    let list = [&["for-each-ref", "--format=%(objectname) %(refname)"], &listed[..]].concat();
    fs::write(file("packed-refs"), git.bytes(&list)?)?;
    let head = git.require_commit("HEAD")?;
    fs::write(file("HEAD"), format!("{head}\n"))?;
    fs::write(file("objects/info/alternates"), format!("{}/objects\n", common.display()))?;
    crate::git::copy_index(&git_dir.join("index"), &file("index"))?;
    for (from, name) in
        [(common, "shallow"), (common, "info/attributes"), (git_dir, "info/sparse-checkout")]
    {
        if from.join(name).is_file() {
            fs::copy(from.join(name), file(name))?;
        }
    }
    let excluded = [common.join("info/exclude"), provided(git_dir)];
    let excluded = excluded.map(|it| fs::read_to_string(it).unwrap_or_default()).join("\n");
    fs::write(file("info/exclude"), excluded)?;

    let format = if head.len() == 64 { "sha256" } else { "sha1" };
    let shared = serde_json::json!(common.join("config"));
    // A push that needs no login would get past the sandbox, so each goes to a helper that is not there.
    let config = format!(
        "[include]\npath = {shared}\n[core]\nrepositoryformatversion = 1\nbare = false\n\
         [extensions]\nobjectformat = {format}\n[gc]\nauto = 0\n\
         [url \"an-isolated-step-cannot-push::\"]\npushInsteadOf = \"\"\n"
    );
    fs::write(file("config"), config)?;
    fs::rename(draft.keep(), &own)?;
    Ok(own)
}

/// Brings the commits that were made in the sandbox into the user's repository, and gives the last.
pub(crate) fn fetch_head(git: &Git, git_dir: &Path) -> Option<String> {
    let own = Some(path(git_dir)).filter(|it| it.is_dir())?;
    let only_it = ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-auto-gc"];
    // An agent that has wrecked it has still left its files.
    git.bytes(&[&only_it[..], &["--", own.to_str()?, "HEAD"]].concat()).ok()?;
    git.commit("FETCH_HEAD").ok()?
}

/// Brings along the files that git-lfs has stored in the sandbox, which a fetch leaves behind.
pub(crate) fn fetch_large_files(git_dir: &Path, common: &Path) -> Result<()> {
    let stored = |git_dir: &Path| git_dir.join("lfs/objects");
    let own = stored(&path(&git_dir.canonicalize()?));
    // A link could lead to files that the sandbox hides.
    if !own.canonicalize().is_ok_and(|real| real == own) {
        return Ok(());
    }
    for entry in ignore::WalkBuilder::new(&own).standard_filters(false).build().flatten() {
        let is_known = |name| stored(common).join(name).exists();
        if entry.file_type().is_some_and(|it| it.is_file())
            && !entry.path().strip_prefix(&own).is_ok_and(is_known)
        {
            // It stores a file under the hash of its bytes, whatever an agent has named it.
            Git::at(git_dir).reading(fs::File::open(entry.path())?).bytes(&["lfs", "clean"])?;
        }
    }
    Ok(())
}
