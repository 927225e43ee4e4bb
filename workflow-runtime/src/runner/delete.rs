//! Deleting runs.

use super::Runner;
use crate::record::{Claim, Details};
use crate::store::{RunQuery, RunRow, Write, Written};
use crate::types::{Error, Result, RunError, RunInfo};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

/// Runs deleted in one commit, during which no other process can write.
const BATCH: usize = 64;

impl Runner {
    /// Deletes runs with all that they hold, and gives those that are gone.
    ///
    /// It leaves a run that has an owner or has changed since it was listed, and one that a
    /// remaining fork descends from, which has that fork's earlier transcripts. What an
    /// `across_runs` step has done is never forgotten. The executor's [isolation](crate::Isolation)
    /// saves and removes the worktrees that unfinished steps have kept.
    pub async fn delete(&self, runs: &[RunInfo]) -> Result<Vec<RunInfo>, RunError> {
        let delete = async {
            let (mut rows, mut gone) = (self.free_rows(runs).await?, Vec::new());
            // Forks go in an earlier round than their ancestors, so a fork that turns out to stay
            // keeps its own. The runs of one round share commits.
            while !rows.is_empty() {
                let needed: HashSet<_> = rows.iter().flat_map(ancestors).collect();
                let round: Vec<_> =
                    rows.extract_if(.., |row| !needed.contains(&row.lease.run)).collect();
                let mut kept = HashSet::new();
                for batch in round.chunks(BATCH) {
                    let mut leftovers = HashMap::new();
                    for row in batch {
                        leftovers.extend(self.leftovers(row).await.map(|it| (row.lease.run, it)));
                    }
                    let delete =
                        |row: &RunRow| self.shared.db.write_then(Write::Delete(row.lease), |it| it);
                    for (row, written) in batch.iter().zip(Vec::from_iter(batch.iter().map(delete)))
                    {
                        match written.await? {
                            Written::Refused => kept.extend(ancestors(row)),
                            _ => {
                                if let Some(leftovers) = leftovers.remove(&row.lease.run) {
                                    self.clean_up(leftovers).await;
                                }
                                gone.push(row.clone());
                            }
                        }
                    }
                }
                rows.retain(|row| !kept.contains(&row.lease.run));
            }
            self.delete_claims(&gone).await?;
            gone.sort_by_key(|row| Reverse(row.lease.run));
            Ok(gone.into_iter().map(RunInfo::of).collect())
        };
        delete.await.map_err(Error::into_std)
    }

    /// Those of `runs` that [`delete`](Self::delete) would delete now.
    pub async fn deletable(&self, runs: &[RunInfo]) -> Result<Vec<RunInfo>, RunError> {
        let rows = self.free_rows(runs).await.map_err(Error::into_std)?;
        Ok(rows.into_iter().map(RunInfo::of).collect())
    }

    /// Deletes what the `once` steps of these runs told their forks, unless one of those remains.
    async fn delete_claims(&self, gone: &[RunRow]) -> Result<()> {
        let family = |row: &RunRow| Details::of(row).ok().map(|details| details.nonce);
        let mut families: HashSet<_> = gone.iter().filter_map(family).collect();
        let query =
            RunQuery { runtime: Some(self.runtime_id().to_string()), ..RunQuery::default() };
        let read = self.shared.db.read(move |store| {
            let mut claims = if families.is_empty() { Vec::new() } else { Claim::all(store)? };
            if !claims.is_empty() {
                for left in store.runs(&query)?.iter().filter_map(family) {
                    families.remove(&left);
                }
            }
            claims.retain(|(_, claim)| !claim.lasting && families.contains(&claim.family));
            Ok(claims)
        });
        for batch in read.await?.chunks(BATCH) {
            let deleted =
                batch.iter().map(|(lease, _)| self.shared.db.write(Write::Delete(*lease)));
            futures_util::future::try_join_all(deleted).await?;
        }
        Ok(())
    }

    /// Newest first.
    async fn free_rows(&self, runs: &[RunInfo]) -> Result<Vec<RunRow>> {
        let query =
            RunQuery { runtime: Some(self.runtime_id().to_string()), ..RunQuery::default() };
        let rows = self.shared.db.read(move |store| store.runs(&query)).await?;
        let listed: HashMap<_, _> = runs.iter().map(|run| (&run.id, run)).collect();
        let (mut free, kept): (Vec<_>, Vec<_>) = rows.into_iter().partition(|row| {
            let unchanged = |run: &&RunInfo| **run == RunInfo::of(row.clone());
            !row.state.is_owned() && listed.get(&row.id).is_some_and(unchanged)
        });
        let needed: HashSet<_> = kept.iter().flat_map(ancestors).collect();
        free.retain(|row| !needed.contains(&row.lease.run));
        Ok(free)
    }
}

/// A run whose details are damaged cannot be resumed, and so needs nobody.
fn ancestors(row: &RunRow) -> impl Iterator<Item = u64> + use<> {
    let (own, all) = (row.lease.run, Details::of(row).map(|details| details.ancestors));
    all.unwrap_or_default().into_iter().filter(move |run| *run < own)
}
