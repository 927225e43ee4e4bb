//! What is known of a `once` step's key: by this run, and by the others that share it.
//!
//! Runs cannot read each other's records cheaply, so each execution is also noted in two
//! [claims](crate::record::Claim). One is for the run's forks, or with `across_runs` for all runs.
//! The other is for runs with the same workflow and input. The store decides races for them.

use super::ActiveStep;
use crate::engine::Run;
use crate::record::{Answer, Claim, ClaimState, Details, Finished};
use crate::replay::{Elsewhere, History, Once, OnceFacts, Recorded};
use crate::store::{Lease, RunQuery, RunRow, Store, StoreResult, Written};
use crate::types::{Error, ErrorKind, Hash, Result, RunState};
use futures_util::future::join_all;
use futures_util::lock::{Mutex as AsyncMutex, OwnedMutexGuard};
use parking_lot::Mutex;
use std::collections::{HashMap, hash_map::Entry};
use std::{sync::Arc, time::Duration};
use tokio::sync::OnceCell;

/// How often a step looks whether another run has finished executing its key.
const POLL: Duration = Duration::from_millis(100);

pub(crate) struct OnceOptions {
    pub key: Arc<str>,
    /// The path of the step's function.
    pub function: &'static str,
    pub idempotent: bool,
    pub across_runs: bool,
    /// Whether the key stands for one tool call, so that no other step or run needs to know of it.
    pub is_private: bool,
}

type NameAndKey = (Arc<str>, Arc<str>);
type Slot = Arc<AsyncMutex<Option<Once>>>;

/// What one attempt knows of all `once` steps.
#[derive(Default)]
pub(crate) struct OnceKeys {
    slots: Mutex<HashMap<NameAndKey, Slot>>,
    functions: Mutex<HashMap<Arc<str>, &'static str>>,
    /// The runs that this one was forked from. What they did in format 1 has no claims.
    ancestors: OnceCell<Vec<(String, History)>>,
    /// The [final refusals](History::final_refusals) of runs with the same input, by their numbers.
    refusals: AsyncMutex<HashMap<u64, HashMap<NameAndKey, Error>>>,
}

/// One step's view of its key.
pub(super) struct OnceKey {
    options: OnceOptions,
    pub facts: OnceFacts,
    /// The sole right to the key in this run, held until the step has ended.
    slot: Option<OwnedMutexGuard<Option<Once>>>,
    claims: Vec<Seen>,
    /// Whether an earlier attempt has left a question of the rules at the step's key.
    was_asked: bool,
}

/// A claim as it was last read or written.
struct Seen {
    id: String,
    /// `None` if there is none yet.
    lease: Option<Lease>,
    /// Whether this run may write the step's outcome to it.
    is_ours: bool,
    lasting: bool,
}

/// A claim that is in the store, with the run that made it if that still exists.
struct Found {
    lease: Lease,
    claim: Claim,
    result: Option<String>,
    run: Option<RunRow>,
}

/// Brings the step's facts up to date.
pub(super) async fn look_up(step: &mut ActiveStep<'_>) -> Result<()> {
    let (run, name) = (step.run.clone(), step.step.name.clone());
    let Some(once) = step.once.as_mut() else { return Ok(()) };
    if once.slot.is_none() {
        once.was_asked = run.gates.was_doubted(&step.step.place.key);
        let function = once.options.function;
        let other = match once.options.is_private {
            true => function,
            false => *run.once.functions.lock().entry(name.clone()).or_insert(function),
        };
        if other != function {
            let message = format_args!(
                "`{other}` and `{function}` are `once` steps with one name, so one would be taken \
                 for the other; give the one that has not run yet `name = \"..\"`, and resume"
            );
            return Err(Error::new(ErrorKind::Halted, message).at(&step.step.place.key));
        }
        let key = &once.options.key;
        let recorded = run.with_replay(|it| it.history.once.get(key)?.get(&name).cloned());
        let fresh = || Arc::new(AsyncMutex::new(recorded));
        let slot =
            run.once.slots.lock().entry((name.clone(), key.clone())).or_insert_with(fresh).clone();
        once.slot = Some(match slot.try_lock_owned() {
            Some(guard) => guard,
            // The holder may be waiting for a person, and then so is this branch.
            None => step.ctx.slot.while_away(slot.lock_owned()).await,
        });
    }
    once.facts.own = once.slot.as_deref().cloned().flatten();
    // It is still in flight for all that anyone knows, so a race that it loses waits for it.
    if matches!(once.facts.own, Some(Once::InDoubt { .. }))
        && let Some(branch) = step.ctx.path.scope.as_ref().filter(|it| it.scope.is_in_race())
    {
        step.executing = branch.scope.count();
    }
    let has_lost = step.executing.is_empty() && step.ctx.has_lost();
    if !matches!(once.facts.own, Some(Once::Done(_))) && !has_lost {
        once.read_claims(&run, &name).await?;
    }
    Ok(())
}

impl OnceKey {
    pub fn new(options: OnceOptions) -> Self {
        let facts = OnceFacts { idempotent: options.idempotent, ..OnceFacts::default() };
        Self { options, facts, slot: None, claims: Vec::new(), was_asked: false }
    }

    pub fn is_across_runs(&self) -> bool {
        self.options.across_runs
    }

    /// If this run has left the key in doubt: the request that did, and how it ended.
    pub fn doubt(&self) -> Option<(Hash, Error)> {
        match &self.facts.own {
            Some(Once::InDoubt { request, error, .. }) => Some((*request, error.clone())),
            _ => None,
        }
    }

    /// Reads the claims, unless that has been done. A redo of a completed step has not needed them.
    pub async fn prepare(&mut self, run: &Run, name: &str) -> Result<()> {
        if self.claims.is_empty() { self.read_claims(run, name).await } else { Ok(()) }
    }

    /// Queues the taking of the claims, to share a commit with the step's intent. The future gives
    /// each one's new lease, unless another run was first.
    pub fn begin(
        &mut self,
        run: &Run,
        intent: Once,
    ) -> impl Future<Output = Result<Vec<Option<Lease>>>> + use<> {
        self.set(Some(intent));
        let taken = self.claims.iter().map(|seen| {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            seen.write(run, ClaimState::Begun, None, |written| drop(sender.send(written)));
            async {
                match receiver.await?? {
                    Written::Owner(row) => Ok(Some(row.lease)),
                    _ => Ok(None),
                }
            }
        });
        let taken = join_all(Vec::from_iter(taken));
        async { taken.await.into_iter().collect() }
    }

    /// Takes in what [`begin`](Self::begin) gave, and says whether the step may execute.
    pub fn has_begun(&mut self, taken: Vec<Option<Lease>>) -> bool {
        for (seen, taken) in self.claims.iter_mut().zip(&taken) {
            (seen.is_ours, seen.lease) = (taken.is_some(), *taken);
        }
        !taken.contains(&None)
    }

    /// Queues the outcome for other runs to see. It follows the entry, mostly in the same commit.
    pub fn publish(&self, run: &Run, finished: &Finished) {
        let (state, result) = match &finished.outcome {
            _ if finished.step.once.is_none() || run.dry.is_some() => return,
            Ok(answer) => (ClaimState::Done, Some(&*answer.json)),
            Err(error) if error.is_not_performed() => (ClaimState::Free, None),
            Err(_) => (ClaimState::InDoubt, None),
        };
        // If this is refused or lost, other runs find the step in doubt, which is safe.
        for seen in self.claims.iter().filter(|seen| seen.is_ours) {
            seen.write(run, state, result, drop);
        }
    }

    pub fn settle(&mut self, recorded: &Recorded) {
        self.set(Once::after(recorded));
    }

    /// The session has the outcome of a call with a private key, and lets go of it in time.
    pub fn forget_if_private(&self, run: &Run, name: &Arc<str>, outcome: &Recorded) {
        if self.options.is_private && !outcome.1.outcome.as_ref().is_err_and(Error::is_interruption)
        {
            run.once.slots.lock().remove(&(name.clone(), self.options.key.clone()));
        }
    }

    fn set(&mut self, state: Option<Once>) {
        if let Some(slot) = &mut self.slot {
            **slot = state;
        }
    }

    /// Waits for as long as another run is executing the step.
    async fn read_claims(&mut self, run: &Run, name: &str) -> Result<()> {
        if self.options.is_private {
            return Ok(());
        }
        let (details, key) = (&run.details, &*self.options.key);
        let scopes = match self.options.across_runs {
            true => vec![String::new()],
            false => vec![details.nonce.clone(), format!("{} {}", run.workflow, details.input)],
        };
        let ids =
            Vec::from_iter(scopes.iter().map(|scope| Claim::id(&run.runtime_id, scope, name, key)));
        let found = loop {
            let (wanted, working) = (ids.clone(), run.working.count());
            let read =
                move |store: &dyn Store| wanted.iter().map(|id| Found::read(store, id)).collect();
            let found: Vec<Option<Found>> = run.services.db.read(read).await?;
            drop(working);
            let is_busy = |it: &Found| it.claim.run != run.number && it.is_executing();
            if run.dry.is_some() || !found.iter().flatten().any(is_busy) {
                break found;
            }
            tokio::time::sleep(POLL).await;
            run.admit()?;
        };

        let shared = found[0].as_ref();
        self.facts.shared = match shared {
            // The run's own record says more than its claim, unless damage has taken the result.
            Some(it) if it.claim.run == run.number && it.result.is_none() => None,
            Some(it) => it.elsewhere(),
            None => inherited(run, name, key).await?,
        };
        let is_twin = |it: &&Found| {
            // It need only have been unfinished when this run began, or when it asked about it.
            let overlaps = |row: &RunRow| {
                row.state != RunState::Completed || row.updated > run.created || self.was_asked
            };
            it.claim.family != details.nonce && it.run.as_ref().is_some_and(overlaps)
        };
        self.facts.twin = match found.get(1).and_then(|it| it.as_ref().filter(is_twin)) {
            Some(Found { claim, run: Some(row), .. }) if claim.state == ClaimState::Free => {
                final_refusal(run, row, (name.into(), self.options.key.clone())).await?
            }
            twin => twin.and_then(Found::elsewhere),
        };
        let lasting = self.options.across_runs;
        let seen = ids.into_iter().zip(&found).enumerate().map(|(index, (id, found))| {
            // A person who settles a doubt does so for all who share the key.
            let is_ours =
                |it: &Found| it.claim.run == run.number || (index == 0 && it.result.is_none());
            Seen {
                id,
                lease: found.as_ref().map(|it| it.lease),
                is_ours: found.as_ref().is_none_or(is_ours),
                lasting,
            }
        });
        self.claims = seen.collect();
        Ok(())
    }
}

impl Seen {
    fn write(
        &self,
        run: &Run,
        state: ClaimState,
        result: Option<&str>,
        then: impl FnOnce(Result<Written>) + Send + 'static,
    ) {
        let (family, run_id) = (run.details.nonce.clone(), run.id.clone());
        let claim = Claim {
            state,
            run: run.number,
            run_id,
            epoch: run.journal.epoch(),
            family,
            lasting: self.lasting,
        };
        run.services.db.submit(claim.write(&self.id, self.lease, result), false, then);
    }
}

impl Found {
    fn read(store: &dyn Store, id: &str) -> StoreResult<Option<Self>> {
        let Some((lease, claim, result)) = Claim::read(store, id)? else { return Ok(None) };
        let run =
            store.runs(&RunQuery { numbers: Some(vec![claim.run]), ..RunQuery::default() })?.pop();
        Ok(Some(Self { lease, claim, result, run }))
    }

    fn is_executing(&self) -> bool {
        let is_live = |run: &RunRow| run.state.is_owned() && run.lease.epoch == self.claim.epoch;
        self.claim.state == ClaimState::Begun && self.run.as_ref().is_some_and(is_live)
    }

    fn elsewhere(&self) -> Option<Elsewhere> {
        let outcome = self.result.clone().map(|json| Ok(Answer::new(json)));
        let run = self.claim.run_id.clone();
        (self.claim.state != ClaimState::Free).then_some(Elsewhere { run, outcome })
    }
}

fn load(store: &dyn Store, row: &RunRow) -> StoreResult<History> {
    History::load(store, row.lease.run, Details::of(row).unwrap_or_default().extent, |_, _| {})
}

/// The refusal that the run of this row got for a step, if it has acted on that.
async fn final_refusal(run: &Run, row: &RunRow, step: NameAndKey) -> Result<Option<Elsewhere>> {
    let _working = run.working.count();
    let mut known = run.once.refusals.lock().await;
    let refusals = match known.entry(row.lease.run) {
        Entry::Occupied(refusals) => refusals.into_mut(),
        Entry::Vacant(place) => {
            let row = row.clone();
            let mut history = run.services.db.read(move |store| load(store, &row)).await?;
            history.settle(&[]);
            place.insert(history.final_refusals())
        }
    };
    let outcome = refusals.get(&step).cloned().map(Err);
    Ok(outcome.is_some().then(|| Elsewhere { run: row.id.clone(), outcome }))
}

/// What the records of the runs that this one was forked from say of a key.
async fn inherited(run: &Run, name: &str, key: &str) -> Result<Option<Elsewhere>> {
    if run.details.ancestors.is_empty() {
        return Ok(None);
    }
    let query = RunQuery { numbers: Some(run.details.ancestors.clone()), ..RunQuery::default() };
    let load = move |store: &dyn Store| {
        store.runs(&query)?.iter().map(|row| Ok((row.id.clone(), load(store, row)?))).collect()
    };
    let _working = run.working.count();
    let mut doubt = None;
    for (id, history) in run.once.ancestors.get_or_try_init(|| run.services.db.read(load)).await? {
        match history.once.get(key).and_then(|by_name| by_name.get(name)) {
            Some(Once::Done(Recorded(_, done))) => {
                return Ok(Some(Elsewhere {
                    run: id.clone(),
                    outcome: Some(done.outcome.clone()),
                }));
            }
            None if !history.may_hide_an_effect() => {}
            _ => doubt = Some(Elsewhere { run: id.clone(), outcome: None }),
        }
    }
    Ok(doubt)
}
