//! Deleting runs.

use super::Runner;
use crate::run::Details;
use crate::store::{RunQuery, RunRow, Write, Written};
use crate::{Error, Result, RunError, RunInfo};
use std::collections::{HashMap, HashSet};

impl Runner {
    /// Deletes runs with all that they hold, and gives those that are gone.
    ///
    /// It leaves a run that has an owner or has changed since it was listed, and one that a
    /// remaining fork descends from, since a fork asks its ancestors which `once` steps are done.
    pub async fn delete(&self, runs: &[RunInfo]) -> Result<Vec<RunInfo>, RunError> {
        let delete = async {
            let (mut gone, mut needed) = (Vec::new(), HashSet::new());
            // Forks come before their ancestors, so a fork that turns out to stay keeps its own.
            for row in self.free_rows(runs).await? {
                if needed.contains(&row.lease.run) {
                    continue;
                }
                match self.shared.db.write(Write::Delete(row.lease)).await? {
                    Written::Refused => needed.extend(ancestors(&row)),
                    _ => gone.push(RunInfo::of(row)),
                }
            }
            Ok(gone)
        };
        delete.await.map_err(Error::into_std)
    }

    /// Those of `runs` that [`delete`](Self::delete) would delete now.
    pub async fn deletable(&self, runs: &[RunInfo]) -> Result<Vec<RunInfo>, RunError> {
        let rows = self.free_rows(runs).await.map_err(Error::into_std)?;
        Ok(rows.into_iter().map(RunInfo::of).collect())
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
fn ancestors(row: &RunRow) -> Vec<u64> {
    Details::of(row).map(|details| details.ancestors).unwrap_or_default()
}
