//! Turns whatever is in a worktree into a commit on a ref.

use super::site::{Note, Site};
use crate::git::{self, Git};
use crate::sandbox::{repository, untrusted_git};
use std::{fs, path::Path};
use workflow_runtime::{Changes, Result};

/// Folders that tools leave behind, which are nobody's output.
const CACHES: &[&str] =
    &["__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", "node_modules"];

/// A worktree's files as a commit.
pub(super) struct Snapshot {
    pub commit: String,
    /// Work that the commit cannot hold, in words.
    unsaved: Option<String>,
}

impl Snapshot {
    /// It changes nothing in the worktree, not even its index. `None` if there is no worktree.
    pub fn take(site: &Site, note: &Note, fate: Fate) -> Result<Option<Self>> {
        let take = |git_dir: &Path| -> Result<Self> {
            let (path, temp) = (Path::new(&note.path), tempfile::tempdir_in(git_dir)?);
            let index = temp.path().join("index");
            git::copy_index(&git_dir.join("index"), &index)?;
            let git = Git::pinned(path, git_dir).marked(site.mark()).with_index(index);
            let commit = commit(&git, git_dir, site, note, fate)?;
            let mut unsaved = inner_work(&git, git_dir, note)?;
            if unsaved.is_none() && fate == Fate::Final && commit == note.start.commit {
                unsaved = ignored_output(&git, note)?;
            }
            Ok(Self { commit, unsaved })
        };
        note.git_dir().map(|git_dir| take(&git_dir)).transpose().map_err(|error| {
            error.context(format_args!("the work could not be saved, and is left in {}", note.path))
        })
    }
}

/// What becomes of a worktree's work.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    /// It is the result of its step, and the worktree goes.
    Final,
    /// Its step may go on in the worktree.
    Kept,
    /// It is unfinished, and the worktree goes.
    Abandoned,
}

/// Saves a worktree's work to a ref. `report` is told of a worktree that has to stay.
pub(super) fn save(
    site: &Site,
    note: &Note,
    fate: Fate,
    report: &dyn Fn(String),
) -> Result<Changes> {
    let (git, unfinished, mut changes) =
        (site.git(), site.unfinished_ref(note), note.start.clone());
    if let Some(Snapshot { commit, unsaved }) = Snapshot::take(site, note, fate)? {
        let is_changed = commit != note.start.commit;
        if is_changed {
            let reference = match fate {
                Fate::Final => site.save_result(note, &commit)?,
                Fate::Kept | Fate::Abandoned => {
                    git.bytes(&["update-ref", &unfinished, &commit])?;
                    unfinished.clone()
                }
            };
            changes.files = git.changed_files(&note.start.base, &commit)?;
            (changes.commit, changes.reference) = (commit, Some(reference));
        }
        // What it has outgrown would count as unmerged work for ever.
        if note.has_gone_on && (fate == Fate::Final || !is_changed) {
            let session = note.session.as_deref().unwrap_or_default();
            let unrecorded = site.results(Path::new(&note.path), session)?;
            for old in unrecorded.iter().chain([&unfinished]) {
                if changes.reference.as_ref() != Some(old) {
                    git.bytes(&["update-ref", "-d", old])?;
                }
            }
        }
        if fate == Fate::Kept {
            return site.write(&Note { is_at_rest: true, ..note.clone() }).map(|()| changes);
        }
        if let Some(unsaved) = unsaved {
            report(format!("the worktree {} is left: {unsaved}", note.path));
            return site.forget(note).map(|()| changes);
        }
    } else if let Some(head) = unsaved_head(site, note)? {
        git.bytes(&["update-ref", &unfinished, &head])?;
    }
    site.remove(note).unwrap_or_else(|error| report(error.to_string()));
    Ok(changes)
}

/// The agent's own last commit in a worktree whose folder is gone, unless that is saved already.
fn unsaved_head(site: &Site, note: &Note) -> Result<Option<String>> {
    let git_dir = note.in_use.as_ref().map(git::present_path).filter(|it| it.is_dir());
    let Some(head) = git_dir.map(|it| head(&Git::at(&it), &it, site)).transpose()?.flatten() else {
        return Ok(None);
    };
    let (git, start) = (site.git(), &note.start.commit);
    let saved = git.commit(&site.unfinished_ref(note))?.unwrap_or_else(|| start.clone());
    Ok((git.is_ancestor(start, &head)? && !git.is_ancestor(&head, &saved)?).then_some(head))
}

/// The commit that the agent is at, in the sandbox's repository if it has had one.
fn head(git: &Git, git_dir: &Path, site: &Site) -> Result<Option<String>> {
    repository::fetch_large_files(git_dir, &git::present_path(&site.common))?;
    repository::fetch_head(git, git_dir).map_or_else(|| git.commit("HEAD"), |it| Ok(Some(it)))
}

fn commit(git: &Git, git_dir: &Path, site: &Site, note: &Note, fate: Fate) -> Result<String> {
    let start = &note.start;
    // The agent's own commits are kept, as long as they lead on from where it started.
    let parent = match head(git, git_dir, site)? {
        Some(head) if git.is_ancestor(&start.commit, &head)? => head,
        _ => start.commit.clone(),
    };
    if parent != start.commit && repository::path(git_dir).is_dir() {
        // It may have committed files that git ignores.
        git.bytes(&["read-tree", "--reset", &parent])?;
    }
    // `add` would look into a nested repository, and run what an agent has configured there.
    let links = Vec::from_iter(git.links()?.into_iter().map(|(path, _)| path));
    let excluded = Vec::from_iter(links.iter().map(|it| format!(":(exclude,literal){it}")));
    let provided = repository::provided(git_dir);
    let setting = format!("core.excludesFile={}", provided.display());
    let mut add = if provided.exists() { vec!["-c", &setting] } else { Vec::new() };
    add.extend(["add", "--all", "--sparse", "--", "."]);
    add.extend(excluded.iter().map(String::as_str));
    git.bytes(&add)?;
    let named = [links, forced(git_dir, note)].concat();
    for paths in named.chunks(1000) {
        let update = ["update-index", "--add", "--remove", "--replace", "--"].into_iter();
        git.bytes(&Vec::from_iter(update.chain(paths.iter().map(String::as_str))))?;
    }
    let tree = git.text(&["write-tree"])?;
    if git.text(&["rev-parse", &format!("{parent}^{{tree}}")])? == tree {
        return Ok(parent);
    }
    let message = format!("{}\n\nStep {} of run {}.", note.subject, note.key, site.run);
    match fate {
        Fate::Final => git.commit_tree(&tree, &[&parent], message.trim_start()),
        // By its author, a step that goes on knows it from the agent's own commits.
        _ => git.text(&["commit-tree", "-p", &parent, "-m", message.trim_start(), &tree]),
    }
}

/// The ignored files that the agent has staged in the sandbox's repository.
fn forced(git_dir: &Path, note: &Note) -> Vec<String> {
    let (index, root) = (repository::path(git_dir).join("index"), Path::new(&note.path));
    if !index.symlink_metadata().is_ok_and(|it| it.is_file()) {
        return Vec::new();
    }
    let git = Git::pinned(root, git_dir).with_index(index);
    let staged = git.fields(&["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"]);
    staged.unwrap_or_default().into_iter().filter(|it| root.join(it).is_file()).collect()
}

/// A commit has only the id of a submodule's or a nested clone's HEAD. So one that has changed
/// would be lost.
fn inner_work(git: &Git, git_dir: &Path, note: &Note) -> Result<Option<String>> {
    for (link, _) in git.links()? {
        let path = Path::new(&note.path).join(&link);
        if !fs::read_dir(&path).is_ok_and(|mut it| it.next().is_some()) {
            continue;
        }
        let given = format!("{}:{link}", note.start.commit);
        let given = git.look_up(&["rev-parse", "--quiet", "--verify", &given])?;
        let mut status = untrusted_git(git_dir);
        status.arg("-C").arg(&path).args(["status", "--porcelain=v2", "--branch"]);
        let status = String::from_utf8_lossy(&status.output()?.stdout).into_owned();
        let is_as_given = given.is_some_and(|it| status.starts_with(&format!("# branch.oid {it}")));
        if !is_as_given || status.lines().any(|line| !line.starts_with('#')) {
            return Ok(Some(format!("no commit can hold the files of {link}")));
        }
    }
    Ok(None)
}

/// The ignored files of an agent that has changed nothing else, and so may have been asked for them.
fn ignored_output(git: &Git, note: &Note) -> Result<Option<String>> {
    let is_cache = |path: &str| path.split('/').any(|part| CACHES.contains(&part));
    let mut others =
        git.fields(&["ls-files", "-z", "--others", "--directory", "--no-empty-directory"])?;
    others.retain(|path| !is_cache(path) && !note.provided.contains(path));
    let more = if others.len() > 10 { " and more" } else { "" };
    others.truncate(10);
    Ok((!others.is_empty()).then(|| format!("git ignores its output, {}{more}", others.join(", "))))
}
