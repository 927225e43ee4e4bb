//! Checks where tasks start and where they are to go, before any worker is paid.

use super::plan::{Publish, Task, invalid};
use std::collections::BTreeMap;
use std::{path::Path, process::Command};
use workflow_agents::git::Git;
use workflow_runtime::Result;

/// Each base and effect that a repository's tasks name, with the id of one of those tasks.
#[derive(Clone)]
pub(super) struct Wanted(BTreeMap<(Option<String>, Option<Publish>), String>);

impl Wanted {
    pub fn of(tasks: &[&Task]) -> Self {
        let mut all = BTreeMap::new();
        for task in tasks.iter().rev() {
            let effects = task.publish.iter().cloned().map(Some);
            for effect in effects.chain(task.base.as_ref().map(|_| None)) {
                all.insert((task.base.clone(), effect), task.id.clone());
            }
        }
        Self(all)
    }
}

/// Gives the commit of each base.
pub(super) fn check(root: &Path, Wanted(wanted): &Wanted) -> Result<BTreeMap<String, String>> {
    let (git, mut bases) = (Git::at(root), BTreeMap::new());
    for ((base, effect), task) in wanted {
        let fault = |why| invalid(format_args!("task `{task}`: {} {why}", root.display()));
        let name = base.as_deref().unwrap_or("HEAD");
        let start = git.commit(name)?.ok_or_else(|| fault(format!("has no commit {name}")))?;
        if let Some(why) = effect.iter().find_map(|it| obstacle(&git, root, name, it).transpose()) {
            return Err(fault(why?));
        }
        bases.extend(base.clone().map(|base| (base, start)));
    }
    Ok(bases)
}

fn obstacle(git: &Git, root: &Path, start: &str, effect: &Publish) -> Result<Option<String>> {
    let (remote, branch) = match effect {
        Publish::Deploy { .. } => return Ok(None),
        Publish::Merge { merge } => {
            return Ok(match git.commit(&format!("refs/heads/{merge}"))? {
                None => Some(format!("has no branch {merge} to merge into")),
                Some(head) if git.is_ancestor(&git.require_commit(start)?, &head)? => None,
                Some(_) => Some(format!(
                    "has commits at {start} that {merge} lacks, which a merge would bring in too; \
                     give the task `base = \"{merge}\"`"
                )),
            });
        }
        Publish::PullRequest { .. } if Command::new("gh").arg("--version").output().is_err() => {
            return Ok(Some("needs GitHub's `gh` on PATH for a pull request".into()));
        }
        Publish::Push { push, branch } | Publish::PullRequest { push, branch, .. } => {
            (push, branch)
        }
    };
    let is_named = git.text(&["remote"])?.lines().any(|it| it == remote);
    if !is_named && !remote.contains(':') && !root.join(remote).exists() {
        return Ok(Some(format!("has no remote {remote}")));
    }
    let is_name = git.ask(&["check-ref-format", &format!("refs/heads/{branch}")])?.0;
    Ok((!is_name).then(|| format!("cannot push to {branch:?}, which is no name for a branch")))
}
