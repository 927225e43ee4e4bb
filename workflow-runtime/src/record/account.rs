//! A shared budget as it is stored.
//!
//! Like a [claim](super::claim), it is a row like a run's under a runtime of its own. Each change
//! claims its next epoch, so of two processes that have read the same balance only one can spend it.

use crate::store::seal::{seal, unseal};
use crate::store::{Change, Lease, RunQuery, RunRow, Store, StoreResult, Write, fault};
use crate::types::{Budget, Period, RunState, RuntimeId, SharedBudget, Spend, clock};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const RUNTIME: &str = "budget";

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Account {
    pub name: String,
    pub caps: Budget,
    pub per: Period,
    /// Counts the changes of those two.
    pub version: u64,
    /// When the period that `spent` is of ends.
    pub renews: Option<u64>,
    pub spent: Spend,
    /// By run: the attempts that are spending from it, or that were cut off while they did.
    pub shares: BTreeMap<u64, Share>,
    /// The runs that it has turned away in this period, each with its version at the time.
    pub waiting: BTreeMap<u64, u64>,
    /// The most that one execution of each `#[step]` has charged.
    pub charges: BTreeMap<String, Spend>,
    /// The row as it was read. `None` if there is none yet.
    #[serde(skip)]
    lease: Option<Lease>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share {
    pub epoch: u64,
    /// The run's own total, as far as `spent` has taken it in.
    pub counted: Spend,
    pub reserved: Spend,
}

impl Account {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The one with this name, or all of the runtime's.
    pub fn read(
        store: &dyn Store,
        runtime: &RuntimeId,
        name: Option<&str>,
    ) -> StoreResult<Vec<Self>> {
        let (id, workflow) = (name.map(|name| id(runtime, name)), Some(runtime.to_string()));
        let query = RunQuery { runtime: Some(RUNTIME.into()), workflow, id, ..RunQuery::default() };
        let parse = |row: &RunRow| {
            // One that has lost its balance must not go on without.
            let read = unseal(&row.details, &row.id).and_then(|it| serde_json::from_str(it).ok());
            let read = read.ok_or_else(|| fault(format_args!("the budget {} is damaged", row.id)));
            Ok(Self { lease: Some(row.lease), ..read? })
        };
        store.runs(&query)?.iter().map(parse).collect()
    }

    /// It is refused if the row has changed since it was read.
    pub fn write(&self, runtime: &RuntimeId) -> Write {
        let (id, json) =
            (id(runtime, &self.name), serde_json::to_string(self).expect("plain data"));
        let changes = vec![Change::State(RunState::Completed, seal(json, &id))];
        let (runtime, workflow) = (RUNTIME.into(), runtime.to_string());
        match self.lease {
            Some(lease) => Write::Claim(lease, changes),
            None => Write::Create { runtime, workflow, id: Some(id), changes },
        }
    }

    /// Counts as spent what attempts that have died had reserved, as their own runs will.
    pub fn write_off(&mut self, store: &dyn Store) -> StoreResult<()> {
        let mut holders = Vec::from_iter(self.shares.iter_mut());
        holders.retain(|(_, share)| share.reserved != Spend::default());
        let numbers = Some(holders.iter().map(|(run, _)| **run).collect());
        let rows = store.runs(&RunQuery { numbers, ..RunQuery::default() })?;
        let owned = rows.iter().filter(|row| row.state.is_owned());
        let epochs = BTreeMap::from_iter(owned.map(|row| (row.lease.run, row.lease.epoch)));
        for (run, share) in holders {
            if epochs.get(run) != Some(&share.epoch) {
                let reserved = std::mem::take(&mut share.reserved);
                (self.spent, share.counted) = (self.spent + reserved, share.counted + reserved);
            }
        }
        Ok(())
    }

    /// Begins a new period, if the last has ended.
    pub fn renew(&mut self, store: &dyn Store, now: u64) -> StoreResult<()> {
        if self.renews.is_some_and(|end| end <= now) {
            self.write_off(store)?;
            self.shares.retain(|_, share| share.reserved != Spend::default());
            (self.spent, self.renews, self.waiting) =
                (Spend::default(), self.per.end(now), <_>::default());
        }
        Ok(())
    }

    pub fn reserved(&self) -> Spend {
        self.shares.values().fold(Spend::default(), |sum, share| sum + share.reserved)
    }
}

fn id(runtime: &RuntimeId, name: &str) -> String {
    format!("{runtime}/{name}")
}

impl From<Account> for SharedBudget {
    fn from(account: Account) -> Self {
        let (reserved, Account { name, caps, per, renews, spent, .. }) =
            (account.reserved(), account);
        Self { name, caps, per, renews: renews.map(clock::time), spent, reserved }
    }
}
