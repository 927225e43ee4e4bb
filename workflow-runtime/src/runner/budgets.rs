//! Budgets that runs share.

use super::{Runner, Shared};
use crate::engine::Run;
use crate::engine::shared_budget::{Change, no_budget};
use crate::record::{Account, Details};
use crate::store::{self, RunQuery, Write};
use crate::types::{Budget, Error, ErrorKind, Period, Result, RunError, RunState};
use crate::types::{RuntimeId, SharedBudget};
use futures_util::future::{BoxFuture, try_join_all};

const NAME_BYTES: usize = 256;

/// Made by [`Runner::budget`]. Awaiting it gives the budget as it is then.
#[must_use = "nothing is read or changed until this is awaited"]
pub struct Budgeting {
    runner: Runner,
    name: String,
    caps: Budget,
    per: Option<Period>,
}

impl Runner {
    /// Reads the shared budget of this name, or with [`caps`](Budgeting::caps) makes or changes it.
    /// Each call of the runs that are [charged to it](crate::Launch::charge_to) is reserved there
    /// first, in whichever process.
    ///
    /// ```
    /// # use workflow_runtime::{Period, prelude::*};
    /// # async fn example(runner: Runner) -> Result<()> {
    /// runner.budget("acme").caps(Budget::new().usd(50.0)).per(Period::Month).await?;
    /// println!("{} spent", runner.budget("acme").await?.spent.usd);
    /// # Ok(()) }
    /// ```
    pub fn budget(&self, name: impl Into<String>) -> Budgeting {
        Budgeting { runner: self.clone(), name: name.into(), caps: Budget::new(), per: None }
    }

    /// All shared budgets, by name.
    pub async fn budgets(&self) -> Result<Vec<SharedBudget>, RunError> {
        let mut all =
            self.shared.accounts(&self.runtime_id(), None).await.map_err(Error::into_std)?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all.into_iter().map(Into::into).collect())
    }
}

impl Budgeting {
    /// Each cap that is set replaces the stored one, and wakes the runs that wait for the budget.
    pub fn caps(self, caps: Budget) -> Self {
        Self { caps, ..self }
    }

    /// Has it start afresh this often. What has been spent counts until the first such time.
    pub fn per(self, period: Period) -> Self {
        Self { per: Some(period), ..self }
    }

    async fn store(self) -> Result<Account> {
        let Self { runner, name, caps, per } = self;
        let (shared, runtime) = (&runner.shared, runner.runtime_id());
        if caps == Budget::new() && per.is_none() {
            return shared.account(&runtime, &name).await;
        }
        runner.require_person("change a budget")?;
        if name.trim().is_empty() || name.len() > NAME_BYTES || name.contains(char::is_control) {
            return Err(Error::invalid(format_args!(
                "a budget's name has 1 to {NAME_BYTES} bytes, and no control characters"
            )));
        }
        let how = Change { may_create: caps != Budget::new(), writes_off: true };
        let changed = shared.change_account((&runtime, &name), how, |account| {
            let wanted = (caps.or(account.caps), per.unwrap_or(account.per));
            if wanted != (account.caps, account.per) {
                (account.caps, account.per) = wanted;
                (account.version, account.renews) =
                    (account.version + 1, wanted.1.end(shared.clock.now()));
            }
            Ok(())
        });
        let (account, ()) = changed.await?;
        let is_outdated =
            |(run, version): (&u64, &u64)| (*version < account.version).then_some(*run);
        shared.make_due(account.waiting.iter().filter_map(is_outdated).collect()).await?;
        Ok(account)
    }
}

impl IntoFuture for Budgeting {
    type Output = Result<SharedBudget, RunError>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.store().await.map(Into::into).map_err(Error::into_std) })
    }
}

impl Shared {
    /// As they stand now, which nobody may have stored yet.
    async fn accounts(&self, runtime: &RuntimeId, name: Option<&str>) -> Result<Vec<Account>> {
        let (runtime, name, now) = (runtime.clone(), name.map(str::to_owned), self.clock.now());
        let read = self.db.read(move |store| {
            let mut all = Account::read(store, &runtime, name.as_deref())?;
            for account in &mut all {
                account.renew(store, now)?;
                account.write_off(store)?;
            }
            Ok(all)
        });
        read.await
    }

    pub(super) async fn account(&self, runtime: &RuntimeId, name: &str) -> Result<Account> {
        self.accounts(runtime, Some(name)).await?.pop().ok_or_else(|| no_budget(name))
    }

    /// A change that came while the run was still ending could not wake it.
    pub(super) async fn wake_if_raised(&self, run: &Run, version: u64) -> Result<()> {
        let Some(shared) = &run.ledger.shared else { return Ok(()) };
        match self.account(&run.runtime_id, &shared.name).await?.version > version {
            true => self.make_due(vec![run.number]).await,
            false => Ok(()),
        }
    }

    /// Has those of these runs that wait for their budget try it again.
    async fn make_due(&self, runs: Vec<u64>) -> Result<()> {
        let query = RunQuery { numbers: Some(runs), ..RunQuery::default() };
        let rows = self.db.read(move |store| store.runs(&query)).await?;
        let wake = async |row: store::RunRow| {
            let is_held_up = |it: &Details| {
                let cause = it.summary.error.as_ref().map(Error::kind);
                row.state == RunState::Waiting && cause == Some(ErrorKind::Budget)
            };
            if let Some(details) = Details::of(&row).ok().filter(is_held_up) {
                let due = Details { deadline: Some(0), ..details }.to_json();
                let changes = vec![store::Change::State(RunState::Waiting, due)];
                if let store::Written::Owner(row) =
                    self.db.write(Write::Claim(row.lease, changes)).await?
                {
                    self.lives.hear(&row);
                }
            }
            Ok::<_, Error>(())
        };
        try_join_all(rows.into_iter().map(wake)).await.map(drop)
    }
}
