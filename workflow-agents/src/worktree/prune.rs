//! Clears a run's refs out of its repositories, once their work is merged.

use super::{salvage::clean_up, site::Site};
use crate::git::blocking;
use serde::Serialize;
use std::{collections::HashSet, fmt};
use workflow_runtime::{Error, ErrorKind, Result, RunError, Runner};

/// Work of a run that no branch or tag contains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Unmerged {
    /// The checkout that it was split from.
    pub repository: String,
    /// Its ref; or the path of its worktree, if it has not been saved.
    pub location: String,
}

impl fmt::Display for Unmerged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.location, self.repository)
    }
}

/// Lists a run's unmerged work, and changes nothing.
pub async fn unmerged(runner: &Runner, run: &str) -> Result<Vec<Unmerged>, RunError> {
    let sites = sites(runner, run).await?;
    blocking(move || list(&sites)).await.map_err(Error::into_std)
}

/// Removes a run's refs, unless it has unmerged work: that is given instead, and every ref stays.
/// Call it before deleting a run. Its worktrees are saved to refs and removed either way.
pub async fn prune(runner: &Runner, run: &str) -> Result<Vec<Unmerged>, RunError> {
    if runner.status(run).await?.state.is_owned() {
        return Err(RunError::new(ErrorKind::Conflict, format_args!("run {run} is running")));
    }
    let sites = sites(runner, run).await?;
    let prune = blocking(move || {
        clean_up(&sites, &HashSet::new())?;
        // Listed first, so that a ref which a resume adds meanwhile is not deleted unchecked.
        let refs = sites.iter().map(refs).collect::<Result<Vec<_>>>()?;
        let unmerged = list(&sites)?;
        for (site, refs) in sites.iter().zip(refs).filter(|_| unmerged.is_empty()) {
            for (name, commit) in refs {
                site.git().bytes(&["update-ref", "-d", &name, &commit])?;
            }
        }
        Ok(unmerged)
    });
    prune.await.map_err(Error::into_std)
}

async fn sites(runner: &Runner, run: &str) -> Result<Vec<Site>, RunError> {
    Ok(Site::all(run, &runner.remembered(run).await?))
}

fn list(sites: &[Site]) -> Result<Vec<Unmerged>> {
    let mut unmerged = Vec::new();
    for site in sites {
        let (refs, glob) = (refs(site)?, format!("--glob={}", site.refs()));
        let alone = ["rev-list", &glob, "--not", "--branches", "--tags", "--remotes"];
        let alone = site.git().text(&alone)?;
        let alone: HashSet<_> = alone.lines().collect();
        let refs = refs.into_iter().filter(|(_, commit)| alone.contains(commit.as_str()));
        let worktrees =
            site.notes()?.into_iter().filter(|it| it.in_use.is_some() && !it.is_at_rest);
        let locations = refs.map(|(name, _)| name).chain(worktrees.map(|note| note.path));
        unmerged
            .extend(locations.map(|location| Unmerged { repository: site.top.clone(), location }));
    }
    Ok(unmerged)
}

/// Each ref's name and commit.
fn refs(site: &Site) -> Result<Vec<(String, String)>> {
    let lines =
        site.git().text(&["for-each-ref", "--format=%(refname) %(objectname)", &site.refs()])?;
    let refs = lines.lines().filter_map(|line| line.split_once(' '));
    Ok(refs.map(|(name, commit)| (name.to_owned(), commit.to_owned())).collect())
}
