//! Steps that must not happen twice. They go by their own key, not by their place in the code.

use super::{Leaf, recall::Reader};
use crate::record::{Answer, Finished, History, Once, Recorded};
use crate::{Decision, Error, QuestionKind, Result, StepInfo, Why};
use crate::{run::Details, store::RunQuery};
use futures_util::lock::{Mutex as AsyncMutex, OwnedMutexGuard};
use parking_lot::Mutex;
use std::{collections::HashMap, mem, sync::Arc};

type NameAndKey = (Arc<str>, Arc<str>);
type Slot = Arc<AsyncMutex<Option<Once>>>;

/// What this attempt knows of each step name and `once` key.
pub(crate) struct OnceKeys {
    slots: Mutex<HashMap<NameAndKey, Slot>>,
    /// The runs that this one was forked from, which may have gone on since.
    ancestors: AsyncMutex<Vec<(u64, History)>>,
}

impl OnceKeys {
    pub fn new(ancestors: &[u64]) -> Self {
        let ancestors = ancestors.iter().map(|run| (*run, History::default())).collect();
        Self { slots: Mutex::default(), ancestors: AsyncMutex::new(ancestors) }
    }
}

/// The sole right to one key, held until its step has ended.
pub(super) struct OnceGuard(OwnedMutexGuard<Option<Once>>);

impl OnceGuard {
    /// In doubt from here on, even if the step is dropped.
    pub fn begin(&mut self, number: u64) {
        *self.0 = Some(Once::InDoubt(number, "it was cut off".into()));
    }

    pub fn settle(&mut self, number: u64, finished: &Arc<Finished>) {
        *self.0 = Once::after(number, finished);
    }
}

impl Leaf<'_> {
    pub(super) async fn recall_once(&mut self, read: Reader<'_>) -> Result<Option<u64>> {
        let (run, place) = (self.run.clone(), self.step.place.clone());
        let (name, key) = (self.step.name.clone(), self.step.once.clone().unwrap_or_default());
        let (failure, recorded) = {
            let mut replay = run.replay.lock();
            replay.observe(&place, &run.journal);
            self.why = replay.why(&place);
            let recorded = replay.history.once.get(&key).cloned().unwrap_or_default();
            (replay.find_failure(&place, &run.journal), recorded)
        };
        if let Some(failure) = failure
            && let Err(error) = failure.1.outcome.clone()
        {
            self.replay(failure);
            return Err(error);
        }
        let fresh = || Arc::new(AsyncMutex::new(recorded.get(&name).cloned()));
        let slot =
            run.once.slots.lock().entry((name.clone(), key.clone())).or_insert_with(fresh).clone();
        let guard = match slot.try_lock_owned() {
            Some(guard) => guard,
            // The holder may be waiting for a person, and then so is this branch.
            None => self.ctx.seat.while_away(slot.lock_owned()).await,
        };

        let mut known = guard.clone();
        if !matches!(known, Some(Once::Done(..))) {
            match self.inherited(&name, &key).await.map_err(|error| self.refuse(error))? {
                Some(Once::Done(_, finished)) => {
                    self.once = Some(OnceGuard(guard));
                    let json = finished.outcome.clone().unwrap_or_default().json;
                    return self.take_as_done(json, read).await.map(Some);
                }
                inherited => known = known.or(inherited),
            }
        }
        let left_over = |once: &&Once| match once {
            Once::Done(number, _) | Once::InDoubt(number, _) => {
                run.replay.lock().is_left_over(*number)
            }
        };
        // The same key under another name, after an edit, may be this step renamed.
        let renamed = recorded.values().filter(|_| known.is_none()).find(left_over).cloned();

        let outcome = match (known, renamed) {
            (Some(Once::Done(number, _)), _)
                if run.replay.lock().is_redone(&place.key, number, true) =>
            {
                self.why = Why::Redo;
                None
            }
            (Some(Once::Done(number, finished)), _) => {
                run.replay.lock().adopt(number, &place, &run.journal);
                let json = finished.outcome.as_ref().map_or("", |answer| &answer.json);
                self.check_fit(json, read).await?;
                self.replay(Recorded(number, finished));
                return Ok(Some(number));
            }
            (Some(Once::InDoubt(number, cause)), _) | (_, Some(Once::InDoubt(number, cause))) => {
                Some((number, cause))
            }
            (None, Some(Once::Done(number, finished))) => {
                self.why = Why::RequestChanged;
                let earlier = Recorded(number, finished.clone());
                if self.keeps(&earlier).await? {
                    self.once = Some(OnceGuard(guard));
                    let json = finished.outcome.clone().unwrap_or_default().json;
                    return self.take_as_done(json, read).await.map(Some);
                }
                None
            }
            (None, None) => self.may_be_lost().then(|| (0, "the record is damaged".into())),
        };
        self.once = Some(OnceGuard(guard));
        match outcome {
            Some((number, cause)) => self.settle_doubt(number, cause, read).await,
            None => Ok(None),
        }
    }

    /// A second look, for a step that was free to execute at the first.
    pub(super) async fn recall_from_ancestors(&mut self, read: Reader<'_>) -> Result<Option<u64>> {
        let (name, key) = (self.step.name.clone(), self.step.once.clone().unwrap_or_default());
        match self.inherited(&name, &key).await.map_err(|error| self.refuse(error))? {
            Some(Once::Done(_, finished)) => {
                let json = finished.outcome.clone().unwrap_or_default().json;
                self.take_as_done(json, read).await.map(Some)
            }
            Some(Once::InDoubt(number, cause)) => self.settle_doubt(number, cause, read).await,
            None => Ok(None),
        }
    }

    /// What the runs that this one was forked from know of the key by now.
    async fn inherited(&self, name: &str, key: &str) -> Result<Option<Once>> {
        let mut ancestors = self.run.once.ancestors.lock().await;
        let mut found = None;
        for (run, history) in ancestors.iter_mut() {
            let (run, mut known) = (*run, mem::take(history));
            let read = self.run.shared.db.read(move |store| {
                let row =
                    store.runs(&RunQuery { numbers: Some(vec![run]), ..RunQuery::default() })?;
                let details = row.first().and_then(|row| Details::of(row).ok()).unwrap_or_default();
                known.read_on(store, run, details.extent).map(|()| known)
            });
            *history = read.await?;
            match history.once.get(key).and_then(|by_name| by_name.get(name)) {
                Some(done @ Once::Done(..)) => return Ok(Some(done.clone())),
                // The entry's number means nothing in this run.
                Some(Once::InDoubt(_, cause)) => found = Some(Once::InDoubt(0, cause.clone())),
                None if history.may_hide_an_effect() => {
                    let cause = "the record of a run that this one was forked from is damaged";
                    found = found.or(Some(Once::InDoubt(0, cause.into())));
                }
                None => {}
            }
        }
        Ok(found)
    }

    /// Asks a person what became of the attempt that the entry `number` left in doubt.
    pub(super) async fn settle_doubt(
        &mut self,
        number: u64,
        mut cause: String,
        read: Reader<'_>,
    ) -> Result<Option<u64>> {
        let key = self.step.place.key.clone();
        let listed = self.run.gates.was_asked(&key);
        if self.run.replay.lock().is_redone(&key, number, true)
            || (self.run.orders.redo_all && listed)
        {
            self.why = Why::Redo;
            return Ok(None);
        }
        if listed && self.run.orders.keeps(&key) && read("null").is_ok() {
            return self.take_as_done("null".into(), read).await.map(Some);
        }
        loop {
            let label = StepInfo::of(&self.step).label.to_string();
            let once = self.step.once.as_deref().map(str::to_owned);
            let kind = QuestionKind::InDoubt { label, once, cause };
            let json = match self.consult(kind, number).await?.decision {
                Some(Decision::Answer(value)) => value.to_string(),
                Some(Decision::Keep) => "null".into(),
                _ => {
                    self.why = Why::Redo;
                    return Ok(None);
                }
            };
            match read(&json) {
                Ok(()) => return self.take_as_done(json, read).await.map(Some),
                Err(error) => cause = format!("the result given does not fit its type: {error}"),
            }
        }
    }

    /// Records that the effect has happened, without executing it.
    async fn take_as_done(&mut self, json: String, read: Reader<'_>) -> Result<u64> {
        self.check_fit(&json, read).await?;
        let answer = Answer::new(json);
        Ok(self.store(self.blank(), Ok((answer, ())), None).await?.0)
    }

    async fn check_fit(&mut self, json: &str, read: Reader<'_>) -> Result<()> {
        let Err(error) = read(json) else { return Ok(()) };
        let message = format!("it has happened, but its result no longer fits its type: {error}");
        self.decline(Error::invalid(message)).await
    }

    /// Fails the step before it has acted, which changes nothing known about its `once` key.
    pub async fn decline<T>(&mut self, error: Error) -> Result<T> {
        (self.once, self.step.once) = (None, None);
        self.finish(Err(error)).await
    }
}
