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
        let refs = unmerged_refs(site)?.into_iter();
        let worktrees =
            site.notes()?.into_iter().filter(|it| it.in_use.is_some() && !it.is_at_rest);
        let locations = refs.chain(worktrees.map(|note| note.path));
        unmerged
            .extend(locations.map(|location| Unmerged { repository: site.top.clone(), location }));
    }
    Ok(unmerged)
}

/// A commit counts as merged if one with the same files is, as when attempts have been squashed.
fn unmerged_refs(site: &Site) -> Result<Vec<String>> {
    let (git, glob) = (site.git(), format!("--glob={}", site.refs()));
    let format = "--format=%(refname) %(objectname) %(tree) %(numparent)";
    let lines = git.text(&["for-each-ref", format, &site.refs()])?;
    let fields = lines.lines().filter_map(|it| Vec::from_iter(it.split(' ')).try_into().ok());
    let mut left: Vec<[&str; 4]> = fields.collect();
    let (mut merged, mut trees) = (Vec::new(), HashSet::new());
    loop {
        let list = ["rev-list", &glob, "--not", "--branches", "--tags", "--remotes"];
        let alone = git.text(&[&list[..], &merged].concat())?;
        let alone: HashSet<_> = alone.lines().collect();
        trees.extend(left.extract_if(.., |it| !alone.contains(it[1])).map(|it| it[2]));
        let before = merged.len();
        merged.extend(left.iter().filter(|it| trees.contains(it[2])).map(|it| it[1]));
        if merged.len() == before {
            // Such a merge only joins commits that have refs of their own.
            left.retain(|[name, .., parents]| *parents == "1" || !name.contains("/whole-"));
            return Ok(left.iter().map(|it| it[0].to_owned()).collect());
        }
    }
}

/// Each ref's name and commit.
fn refs(site: &Site) -> Result<Vec<(String, String)>> {
    let lines =
        site.git().text(&["for-each-ref", "--format=%(refname) %(objectname)", &site.refs()])?;
    let refs = lines.lines().filter_map(|line| line.split_once(' '));
    Ok(refs.map(|(name, commit)| (name.to_owned(), commit.to_owned())).collect())
}
