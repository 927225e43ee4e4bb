//! What `setup` has made of a commit, kept while a run lasts so that its other worktrees can copy it.

use super::{DESCRIPTOR, setup::Fresh, site::Site};
use crate::process::Mark;
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeSet,
    fs::{self, File, FileTimes},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};
use workflow_runtime::Result;

const FOLDER: &str = ".setup";
const ENTRY: &str = "entry.json";
/// A larger file is no script or list of paths.
const TEXT_BYTES: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The worktree in which it was made.
    path: String,
    outputs: Vec<String>,
    /// The text files and links among those that name that worktree, as a virtual environment's do.
    bound: Vec<PathBuf>,
    /// The tracked files and folders that the commands have read. `None` if that is not known.
    inputs: Option<BTreeSet<String>>,
}

/// Finds which tracked files the commands read, by their times of access.
pub(super) struct Inputs(Option<BTreeSet<String>>);

impl Inputs {
    /// Linux renews such a time once it is a day old.
    const LONG_AGO: Duration = Duration::from_secs(86_400);

    pub fn watch(fresh: &Fresh) -> Result<Self> {
        let (git, root) = (fresh.git(), Path::new(&fresh.path));
        let mut paths = BTreeSet::from([String::new()]);
        for file in git.fields(&["ls-files", "-z", "--recurse-submodules"])? {
            paths.extend(Path::new(&file).ancestors().filter_map(Path::to_str).map(str::to_owned));
        }
        let times = FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH + Self::LONG_AGO);
        let age = |path: &str| File::open(root.join(path)).and_then(|it| it.set_times(times));
        // Some file systems keep no such times.
        let is_kept = age(".git").and(fs::read(root.join(".git"))).is_ok() && is_read(root, ".git");
        // A link keeps its new time, and so counts as read.
        paths.iter().filter(|it| !root.join(it).is_symlink()).for_each(|path| _ = age(path));
        Ok(Self(is_kept.then_some(paths)))
    }

    pub fn read(mut self, fresh: &Fresh) -> Self {
        self.0.iter_mut().for_each(|it| it.retain(|path| is_read(Path::new(&fresh.path), path)));
        self
    }
}

fn is_read(root: &Path, path: &str) -> bool {
    let accessed = root.join(path).symlink_metadata().and_then(|it| it.accessed());
    !accessed.is_ok_and(|it| it == SystemTime::UNIX_EPOCH + Inputs::LONG_AGO)
}

fn folder(fresh: &Fresh, commit: &str) -> Result<PathBuf> {
    Ok(fresh.site.folder()?.join(FOLDER).join(commit))
}

/// The few that are most likely to serve: the worktree's base, and the first that were set up.
pub(super) fn commits(fresh: &Fresh) -> Result<Vec<String>> {
    let all = fs::read_dir(folder(fresh, "")?).into_iter().flatten().flatten();
    let made = |it: fs::DirEntry| {
        let (commit, at) =
            (it.file_name().into_string().ok()?, it.metadata().ok()?.modified().ok()?);
        Some((commit != fresh.start.base, at, commit))
    };
    Ok(BTreeSet::from_iter(all.filter_map(made)).into_iter().take(4).map(|it| it.2).collect())
}

pub(super) fn has(fresh: &Fresh, commit: &str) -> Result<bool> {
    Ok(folder(fresh, commit)?.join(ENTRY).exists())
}

/// Keeps the untracked files of a worktree, but for those that were `copied` into it.
pub(super) fn store(fresh: &Fresh, copied: &[String], Inputs(inputs): Inputs) -> Result<()> {
    let (folder, mut outputs) = (folder(fresh, &fresh.start.commit)?, fresh.others()?);
    outputs.retain(|it| !copied.contains(it));
    // A process may have been killed here.
    let _ = fs::remove_dir_all(&folder);
    let files = folder.join("files");
    fs::create_dir_all(&files)?;
    copy_all(fresh, Path::new(&fresh.path), &files, &outputs)?;
    let is_bound = |path: &Path| match path.read_link() {
        Ok(target) => target.starts_with(&fresh.path),
        Err(_) => text(path).is_some_and(|text| text.contains(&fresh.path)),
    };
    let all = ignore::WalkBuilder::new(&files).standard_filters(false).build().flatten();
    let bound = all.filter(|it| is_bound(it.path()));
    let bound = bound.filter_map(|it| Some(it.path().strip_prefix(&files).ok()?.into())).collect();
    let entry = Entry { path: fresh.path.clone(), outputs, bound, inputs };
    fs::write(folder.join("draft"), serde_json::to_vec(&entry)?)?;
    Ok(fs::rename(folder.join("draft"), folder.join(ENTRY))?)
}

/// Copies what was made of `commit`, unless the worktree differs from that in what the commands read.
pub(super) fn restore(fresh: &Fresh, commit: &str) -> Result<bool> {
    let (folder, root) = (folder(fresh, commit)?, Path::new(&fresh.path));
    let Ok(entry) = fs::read(folder.join(ENTRY)) else { return Ok(false) };
    let Entry { path: first, outputs, bound, inputs } = serde_json::from_slice(&entry)?;
    let raw = ["diff-tree", "-r", "-t", "-z", "--name-status", commit, &fresh.start.commit];
    let (changes, is_known) = (fresh.git().fields(&raw)?, inputs.is_some());
    let is_input =
        |path: &str| path == DESCRIPTOR || inputs.as_ref().is_some_and(|it| it.contains(path));
    let matters = |[status, path]: &[String; 2]| match status.as_str() {
        // The folder of a changed file is listed too, and is the same to whoever has only listed it.
        "M" if root.join(path).is_dir() && !root.join(path).join(".git").exists() => false,
        "M" => is_input(path) || root.join(path).is_dir(),
        _ => {
            let is_output = outputs.iter().any(|it| Path::new(it).starts_with(path));
            is_output || is_input(path) || is_input(path.rsplit_once('/').map_or("", |it| it.0))
        }
    };
    if changes.as_chunks().0.iter().any(|change| !is_known || matters(change)) {
        return Ok(false);
    }
    copy_all(fresh, &folder.join("files"), root, &outputs)?;
    for path in bound.iter().map(|it| root.join(it)) {
        if let Ok(target) = path.read_link() {
            fs::remove_file(&path)?;
            #[cfg(unix)]
            std::os::unix::fs::symlink(root.join(target.strip_prefix(&first)?), &path)?;
        } else if let Some(text) = text(&path) {
            // It may be read-only, or have other names.
            let permissions = path.metadata()?.permissions();
            fs::remove_file(&path)?;
            fs::write(&path, text.replace(&first, &fresh.path))?;
            fs::set_permissions(&path, permissions)?;
        }
    }
    Ok(true)
}

/// It is only a cache, so what cannot be removed may stay.
pub(super) fn forget(site: &Site) {
    if let Ok(folder) = site.folder()
        && fs::remove_dir_all(folder.join(FOLDER)).is_ok()
    {
        let _ = fs::remove_dir(folder);
    }
}

fn text(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().filter(|it| it.is_file() && it.len() <= TEXT_BYTES)?;
    fs::read_to_string(path).ok().filter(|it| !it.contains('\0'))
}

fn copy_all(fresh: &Fresh, from: &Path, to: &Path, paths: &[String]) -> Result<()> {
    let mut paths = paths.iter().map(|it| it.trim_end_matches('/'));
    paths.try_for_each(|path| copy(fresh, &from.join(path), &to.join(path)))
}

/// `cp` keeps links, modes and times, and shares the blocks where the file system can.
pub(super) fn copy(fresh: &Fresh, from: &Path, to: &Path) -> Result<()> {
    to.parent().map(fs::create_dir_all).transpose()?;
    // It outlives this process if that is killed. A resume ends one that is marked.
    let Mark { name, value } = fresh.site.mark();
    let copied = Command::new("cp").arg("-a").arg(from).arg(to).env(name, value).output()?;
    let said = String::from_utf8_lossy(&copied.stderr);
    Ok(copied.status.success().then_some(()).ok_or(said.trim())?)
}
