//! A run's part in a budget that it shares with others.
//!
//! The stored [`Account`] has each attempt's reservations, and how much of its run's spend it has
//! counted. An attempt only ever stores its present totals there, so doing that twice changes
//! nothing, and the attempt after a crash puts right whatever was written off.

use super::ledger::{Full, excess, unpriced};
use super::{Run, Services};
use crate::record::{Account, Share};
use crate::store::Written;
use crate::types::{Budget, Error, ErrorKind, Quote, Result, RuntimeId, Spend};
use parking_lot::Mutex;
use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};

/// How long a settled call waits to be stored with the next one's reservation.
const LINGER: Duration = Duration::from_millis(20);
/// The longest pause of a call that waits for other runs' calls to settle.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// The runs of one runner take turns at an account, rather than have their writes refused.
#[derive(Default)]
pub(crate) struct Turns(Mutex<HashMap<(RuntimeId, String), Weak<Turn>>>);

type Turn = AsyncMutex<()>;

impl Turns {
    fn of(&self, runtime: &RuntimeId, name: &str) -> Arc<Turn> {
        let (mut all, key) = (self.0.lock(), (runtime.clone(), name.to_owned()));
        all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            all.retain(|_, turn| turn.strong_count() > 0);
            let turn = Arc::default();
            all.insert(key, Arc::downgrade(&turn));
            turn
        })
    }
}

impl Services {
    /// Changes an account as it is now, or makes one if `may_create`. Gives what it has stored.
    pub async fn change_account<T>(
        &self,
        (runtime, name): (&RuntimeId, &str),
        Change { may_create, writes_off }: Change,
        mut change: impl FnMut(&mut Account) -> Result<T>,
    ) -> Result<(Account, T)> {
        let turn = self.accounts.of(runtime, name);
        let _turn = tokio::task::coop::unconstrained(turn.lock()).await;
        loop {
            let (owner, own, now) = (runtime.clone(), name.to_owned(), self.clock.now());
            let read = self.db.read(move |store| {
                let Some(stored) = Account::read(store, &owner, Some(&own))?.pop() else {
                    return Ok(None);
                };
                let mut account = stored.clone();
                account.renew(store, now)?;
                if writes_off {
                    account.write_off(store)?;
                }
                Ok(Some((stored, account)))
            });
            let (stored, mut account) = match read.await? {
                Some(read) => read,
                None if may_create => (Account::default(), Account::new(name)),
                None => return Err(no_budget(name)),
            };
            let changed = change(&mut account)?;
            if account == stored || self.db.write(account.write(runtime)).await? != Written::Refused
            {
                return Ok((account, changed));
            }
        }
    }
}

/// How an account is read for a change.
#[derive(Clone, Copy, Default)]
pub(crate) struct Change {
    pub may_create: bool,
    /// Whether to look for [dead attempts](Account::write_off) first.
    pub writes_off: bool,
}

pub(crate) fn no_budget(name: &str) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format_args!("there is no budget {name:?}; give it a cap first"),
    )
}

pub(crate) struct Charged {
    pub name: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The run's totals as the account last took them in.
    stored: (Spend, Spend),
    left: Budget,
    used_up: Option<UsedUp>,
}

/// Why the account has turned a call away, and as of when.
#[derive(Clone)]
pub(crate) struct UsedUp {
    pub error: Error,
    pub renews: Option<u64>,
    pub version: u64,
}

impl UsedUp {
    pub fn is(&self, error: &Error) -> bool {
        error.kind() == ErrorKind::Budget && self.error.message() == error.message()
    }
}

impl Charged {
    /// `spent` is the run's total so far.
    pub fn new((name, left): (String, Budget), spent: Spend) -> Self {
        let state = State { stored: (spent, Spend::default()), left, ..State::default() };
        Self { name, state: Mutex::new(state) }
    }

    /// What was left when the run last looked.
    pub fn left(&self) -> Budget {
        self.state.lock().left
    }

    /// Set if the account has turned a call of this attempt away.
    pub fn used_up(&self) -> Option<UsedUp> {
        self.state.lock().used_up.clone()
    }

    /// Stores the reservation of a call, once the account has room for it.
    pub async fn admit<'r>(
        &self,
        run: &'r Run,
        need: Spend,
        quote: Quote,
        model: Option<&str>,
        full: Full,
    ) -> Result<MutexGuard<'r, ()>> {
        let (mut pause, mut writes_off) = (LINGER, false);
        loop {
            let alone = run.ledger.asking.lock().await;
            run.admit()?;
            let admitted = self.store(run, writes_off, |account| {
                if account.caps.usd.is_some() && !quote.priced {
                    return Err(unpriced(model));
                }
                let of = format!("budget {:?}", self.name);
                if let Some(cause) = excess(account.caps, account.spent, need, quote, &of) {
                    account.waiting.insert(run.number, account.version);
                    return Ok(Err(cause));
                }
                let used = account.spent + account.reserved();
                let fits = excess(account.caps, used, need, quote, &of).is_none();
                if let Some(share) = account.shares.get_mut(&run.number).filter(|_| fits) {
                    share.reserved = share.reserved + need;
                    account.waiting.remove(&run.number);
                }
                Ok(Ok(fits))
            });
            match admitted.await? {
                (_, Ok(true)) => return Ok(alone),
                (_, Ok(false)) if !writes_off => writes_off = true,
                (_, Ok(false)) => {
                    full.check()?;
                    drop(alone);
                    let _ = tokio::time::timeout(pause, run.ledger.settled()).await;
                    pause = LONGEST_PAUSE.min(pause * 2);
                }
                (Account { caps, renews, version, .. }, Err(cause)) => {
                    let could_fit = excess(caps, Spend::default(), need, quote, "").is_none();
                    let until =
                        if renews.is_some() && could_fit { "its next period or " } else { "" };
                    let message = format_args!("{cause}; the run waits for {until}a higher cap");
                    let error = Error::new(ErrorKind::Budget, message);
                    let used_up = UsedUp { error, renews, version };
                    return Err(self.state.lock().used_up.get_or_insert(used_up).error.clone());
                }
            }
        }
    }

    /// The most that a `#[step]` of this name has charged in any run, if one has ended.
    pub async fn most_charged(&self, run: &Run, name: &str) -> Result<Option<Spend>> {
        Ok(self.update(run, |_| ()).await?.charges.get(name).copied())
    }

    /// Tells the account of calls as they settle. Ends only on a fault.
    pub async fn report(&self, run: &Run) -> Error {
        loop {
            let settled = run.ledger.settled();
            if self.state.lock().stored == run.ledger.admitted() {
                settled.await;
                tokio::time::sleep(LINGER).await;
            } else if let Err(error) = self.update(run, |_| ()).await {
                return error;
            }
        }
    }

    /// Stores the last totals of an attempt that is ending, and gives up its share.
    pub async fn close(&self, run: &Run) -> Result<()> {
        // Even an attempt that has spent nothing may have a dead one's share to put right.
        self.update(run, |account| _ = account.shares.remove(&run.number)).await.map(drop)
    }

    async fn update(&self, run: &Run, change: impl Fn(&mut Account)) -> Result<Account> {
        let _alone = run.ledger.asking.lock().await;
        let change = move |account: &mut Account| {
            change(account);
            Ok(())
        };
        Ok(self.store(run, false, change).await?.0)
    }

    /// Brings the account up to date with the run, and makes a change to it in the same write.
    async fn store<T>(
        &self,
        run: &Run,
        writes_off: bool,
        mut change: impl FnMut(&mut Account) -> Result<T>,
    ) -> Result<(Account, T)> {
        let (ledger, epoch) = (&run.ledger, run.journal.epoch());
        let how = Change { writes_off, ..Change::default() };
        let changed = run.services.change_account((&run.runtime_id, &self.name), how, |account| {
            let (spent, reserved) = ledger.admitted();
            let fresh = Share { epoch, counted: self.state.lock().stored.0, ..Share::default() };
            let share = account.shares.entry(run.number).or_insert(fresh);
            if share.epoch > epoch {
                return Err(run.control.fence());
            }
            account.spent = account.spent + spent - share.counted;
            *share = Share { epoch, counted: spent, reserved };
            ledger.share_charges(&mut account.charges);
            Ok((spent, change(account)?))
        });
        let (account, (spent, changed)) = changed.await?;
        let reserved = account.shares.get(&run.number).map(|it| it.reserved).unwrap_or_default();
        let mut state = self.state.lock();
        (state.stored, state.left) = ((spent, reserved), account.caps.less(account.spent));
        drop(state);
        Ok((account, changed))
    }
}
