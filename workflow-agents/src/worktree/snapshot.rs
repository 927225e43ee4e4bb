//! Turns whatever is in a worktree into a commit on a ref.

use super::site::{Note, Site, slug};
use crate::git::{self, Git};
use std::{
    fs::{self, File},
    io,
    path::Path,
};
use workflow_runtime::{Changes, Result};

/// A worktree's files as a commit.
pub(super) struct Snapshot {
    pub commit: String,
    /// A submodule or a nested clone with files in it. The commit has only the id of its HEAD.
    inner_repository: Option<String>,
}

impl Snapshot {
    /// It changes nothing in the worktree, not even its index. `None` if there is no worktree.
    pub fn take(site: &Site, note: &Note) -> Result<Option<Self>> {
        let take = |git_dir: &Path| -> Result<Self> {
            let (path, temp) = (Path::new(&note.path), tempfile::tempdir_in(git_dir)?);
            let index = temp.path().join("index");
            copy_index(&git_dir.join("index"), &index)?;
            let git = Git::pinned(path, git_dir).marked(site.mark()).with_index(index);
            let commit = commit(&git, site, note)?;
            Ok(Self { commit, inner_repository: inner_repository(&git, path)? })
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
    if let Some(Snapshot { commit, inner_repository }) = Snapshot::take(site, note)? {
        let is_changed = commit != note.start.commit;
        if is_changed {
            let reference = match fate {
                // With the commit in its name, a step that runs again never overwrites its work.
                Fate::Final => format!("{}/{}-{}", site.refs(), slug(&note.key), &commit[..12]),
                Fate::Kept | Fate::Abandoned => unfinished.clone(),
            };
            git.bytes(&["update-ref", &reference, &commit])?;
            changes.files = git.changed_files(&note.start.base, &commit)?;
            (changes.commit, changes.reference) = (commit, Some(reference));
        }
        // What it has outgrown would count as unmerged work for ever.
        if note.has_gone_on && (fate == Fate::Final || !is_changed) {
            git.bytes(&["update-ref", "-d", &unfinished])?;
        }
        if fate == Fate::Kept {
            return site.write(&Note { is_at_rest: true, ..note.clone() }).map(|()| changes);
        }
        if let Some(inner) = inner_repository {
            let path = &note.path;
            report(format!("the worktree {path} is left: no commit can hold the files of {inner}"));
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
    let Some(head) = git_dir.map(|it| Git::at(it).commit("HEAD")).transpose()?.flatten() else {
        return Ok(None);
    };
    let (git, start) = (site.git(), &note.start.commit);
    let saved = git.commit(&site.unfinished_ref(note))?.unwrap_or_else(|| start.clone());
    Ok((git.is_ancestor(start, &head)? && !git.is_ancestor(&head, &saved)?).then_some(head))
}

/// Git goes by the time of an index to tell which files may have changed since.
fn copy_index(from: &Path, to: &Path) -> io::Result<()> {
    let Ok(original) = fs::metadata(from) else { return Ok(()) };
    fs::copy(from, to)?;
    File::options().write(true).open(to)?.set_modified(original.modified()?)
}

fn commit(git: &Git, site: &Site, note: &Note) -> Result<String> {
    let start = &note.start;
    git.bytes(&["add", "--all", "--sparse"])?;
    let tree = git.text(&["write-tree"])?;
    // The agent's own commits are kept, as long as they lead on from where it started.
    let parent = match git.commit("HEAD")? {
        Some(head) if git.is_ancestor(&start.commit, &head)? => head,
        _ => start.commit.clone(),
    };
    if git.text(&["rev-parse", &format!("{parent}^{{tree}}")])? == tree {
        return Ok(parent);
    }
    let message = format!("Apply step {} of run {}", note.key, site.run);
    git.text(&["commit-tree", "-p", &parent, "-m", &message, &tree])
}

fn inner_repository(git: &Git, path: &Path) -> Result<Option<String>> {
    let entries = git.fields(&["ls-files", "--stage", "-z"])?;
    let links =
        entries.iter().filter_map(|it| Some(it.strip_prefix("160000 ")?.split_once('\t')?.1));
    let has_files =
        |link: &&str| fs::read_dir(path.join(link)).is_ok_and(|mut it| it.next().is_some());
    Ok(links.into_iter().find(has_files).map(str::to_owned))
}
