//! Between opening a step and executing it: the record, and a person where the record needs one.

use super::Leaf;
use crate::ctx::{Path, yield_now};
use crate::gate::Grant;
use crate::record::{Answer, Class, Entry, Finished, Found, Recorded, Wanted};
use crate::{Decision, Error, ErrorKind, QuestionKind, Result, StepInfo, Why};
use serde::de::DeserializeOwned;
use std::sync::Arc;

/// Tries a stored result against the step's type, and keeps the value if it fits.
pub(super) type Reader<'a> = &'a mut (dyn FnMut(&str) -> serde_json::Result<()> + Send);

impl Leaf<'_> {
    /// The step's recorded value or failure, or `None` if it is to execute.
    pub async fn recall<T: DeserializeOwned + Send>(&mut self) -> Result<Option<T>> {
        Ok(self.recall_entry().await?.map(|(_, value)| value))
    }

    /// The same, with the number of the entry.
    pub async fn recall_entry<T: DeserializeOwned + Send>(&mut self) -> Result<Option<(u64, T)>> {
        let mut value = None;
        let mut read = |json: &str| serde_json::from_str(json).map(|read| value = Some(read));
        let number = self.resolve(&mut read).await?;
        Ok(number.zip(value))
    }

    async fn resolve(&mut self, read: Reader<'_>) -> Result<Option<u64>> {
        let acts = matches!(self.step.class, Class::Reading | Class::Writing | Class::Once);
        let grant = acts.then(|| Grant::take_first(&mut self.ctx.path.grant)).flatten();
        let recalled = match self.step.class {
            Class::Once => Box::pin(self.recall_once(read)).await?,
            _ => self.recall_recorded(read).await?,
        };
        if recalled.is_some() {
            return Ok(recalled);
        }
        if self.run.preview.is_some() && self.step.class.is_step() {
            return Box::pin(self.rehearse(read)).await.map(Some);
        }
        if let Some(grant) = grant {
            Box::pin(self.use_approval(&grant)).await?;
            // That can take days, in which the run that this one was forked from goes on.
            if self.step.class == Class::Once && self.why != Why::Redo {
                return Box::pin(self.recall_from_ancestors(read)).await;
            }
        }
        Ok(None)
    }

    async fn recall_recorded(&mut self, read: Reader<'_>) -> Result<Option<u64>> {
        let run = self.run.clone();
        let Path { resized, unrecorded, .. } = self.ctx.path;
        let keep_failure = self.keep_failure;
        let wanted = Wanted { step: &self.step, keep_failure, resized, unrecorded };
        let mut found = run.replay.lock().find(&wanted, &run.journal);
        if matches!(found, Found::MaybeMoved) {
            self.let_others_replay().await;
            found = run.replay.lock().find_moved(&wanted, &run.journal);
        }
        let (earlier, why) = match found {
            Found::Outcome(recorded) => match recorded.1.outcome.as_ref() {
                Err(error) => {
                    let error = error.clone();
                    self.replay(recorded);
                    return Err(error);
                }
                // It is not retired, as its repository may only be out of reach for now.
                Ok(answer) if self.has_lost_changes(answer)? => (None, Why::ChangesLost),
                Ok(answer) if read(&answer.json).is_ok() => {
                    let number = recorded.0;
                    self.replay(recorded);
                    return Ok(Some(number));
                }
                Ok(_) if self.step.class == Class::Writing => (Some(recorded), Why::Unreadable),
                Ok(_) => {
                    run.replay.lock().retire(recorded.0, &run.journal);
                    (None, Why::Unreadable)
                }
            },
            Found::Wrote(recorded, why) => (Some(recorded), why),
            Found::Nothing(why) => (None, why),
            Found::MaybeMoved => (None, Why::New),
        };
        self.why = why;
        match earlier {
            Some(earlier) if Box::pin(self.keeps(&earlier)).await? => {
                Box::pin(self.keep(earlier, read)).await.map(Some)
            }
            Some(earlier) => {
                run.replay.lock().overrule(&earlier, &self.step.place, &run.journal);
                Ok(None)
            }
            None if self.step.class == Class::Writing && self.may_be_lost() => {
                Box::pin(self.settle_doubt(0, "the record is damaged".into(), read)).await
            }
            None => Ok(None),
        }
    }

    /// A check that fails ends the run, rather than pay again for work that may well be there.
    fn has_lost_changes(&mut self, answer: &Answer) -> Result<bool> {
        let Some(changes) = &answer.changes else { return Ok(false) };
        match self.run.runtime.require_isolation().and_then(|it| it.holds(changes)) {
            Ok(held) => Ok(!held),
            Err(error) => Err(self.refuse(Error::new(ErrorKind::Unavailable, error))),
        }
    }

    pub(super) fn may_be_lost(&self) -> bool {
        !self.step.no_cache && self.run.replay.lock().may_have_lost(&self.step.place)
    }

    /// Replay never waits, so a few quiet turns show that every other branch has gone as far as
    /// the record takes it, and has claimed its own answers. One such lull serves all who wait, or
    /// each answer that moved would make the rest start over.
    async fn let_others_replay(&self) {
        if self.ctx.path.depth == 0 {
            return;
        }
        let (replay, mut quiet) = (&self.run.replay, 0);
        let lulls = replay.lock().lulls;
        while replay.lock().lulls == lulls {
            let before = replay.lock().progress;
            yield_now().await;
            let mut replay = replay.lock();
            quiet = if replay.progress == before { quiet + 1 } else { 0 };
            if quiet == 2 {
                replay.lulls = replay.lulls.max(lulls + 1);
            }
        }
    }

    /// Whether a person wants the `earlier` result kept, rather than this step executed.
    pub(super) async fn keeps(&mut self, earlier: &Recorded) -> Result<bool> {
        let (key, orders) = (&self.step.place.key, &self.run.orders);
        let once = self.step.class == Class::Once;
        if self.run.replay.lock().is_redone(key, earlier.0, once) {
            return Ok(false);
        }
        if orders.keeps(key) || (orders.redo_all && !once) {
            return Ok(orders.keeps(key));
        }
        let (label, why) = (StepInfo::of(&self.step).label.to_string(), self.why);
        let earlier_key = earlier.1.step.place.key.to_string();
        let kind = QuestionKind::Rerun { label, why, earlier_key };
        Ok(self.consult(kind, earlier.0).await?.decision == Some(Decision::Keep))
    }

    /// Makes `earlier` this step's outcome.
    async fn keep(&mut self, mut earlier: Recorded, read: Reader<'_>) -> Result<u64> {
        let json = earlier.1.outcome.as_ref().map_or("", |answer| &answer.json);
        if let Err(error) = read(json) {
            let message = format!("the kept result does not fit the step's type: {error}");
            return self.finish(Err(Error::invalid(message))).await;
        }
        let run = self.run.clone();
        if !run.replay.lock().keep(&earlier, &self.step.place, &run.journal) {
            let copy = Arc::new(Finished { outcome: earlier.1.outcome.clone(), ..self.blank() });
            let entry = Entry::Finished(copy.clone());
            let _working = run.working.count();
            let stored = run.journal.write(|batch| _ = batch.append(&entry)).await;
            earlier = Recorded(stored.map_err(|error| self.refuse(error))?, copy);
        }
        let number = earlier.0;
        self.close_questions();
        self.replay(earlier);
        Ok(number)
    }

    /// In a dry resume: lists the step, and goes on as if it gave its last answer again, or in
    /// an estimate a made-up one.
    async fn rehearse(&mut self, read: Reader<'_>) -> Result<u64> {
        self.run.foresee(|preview| preview.would_run.push((StepInfo::of(&self.step), self.why)));
        let last = match self.stand_in {
            Some(_) => self.pretend(|json| read(json).is_ok()),
            None => self.run.replay.lock().last_answer(&self.step.place.key),
        };
        let fits = |last: &Recorded| last.1.outcome.as_ref().is_ok_and(|it| read(&it.json).is_ok());
        match last.filter(fits) {
            Some(Recorded(number, finished)) => {
                // A writing step that runs again is always a change for what follows.
                self.conclude(Recorded(0, finished));
                Ok(number)
            }
            None => self.ctx.seat.while_away(std::future::pending()).await,
        }
    }
}
