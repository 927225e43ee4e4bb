//! When a step must be replayed: promises 1 and 4, and the table.

use super::*;
use std::time::Duration;

impl Answer {
    fn is_due(&self) -> bool {
        self.sure && !self.damaged && !self.replaced
    }
}

impl Reference {
    pub(super) fn check_reuse(&mut self, trial: &Trial<'_>) -> Verdict {
        for (visit, given) in trial.visits().filter(|it| !it.0.refused) {
            match visit.kind() {
                Kind::Once | Kind::NoCache => {}
                Kind::Sleep | Kind::Emit => self.check_unvalued(trial, visit)?,
                _ => self.check_own(trial, visit, given)?,
            }
            if matches!(visit.kind(), Kind::Pure | Kind::Now | Kind::Random) {
                self.check_moved(trial, visit, given)?;
            }
        }
        self.check_wake(trial)
    }

    /// Promise 1, and the table's rules for an answer that stands at the step's key.
    fn check_own(&mut self, trial: &Trial<'_>, visit: &Visit, given: Option<usize>) -> Verdict {
        let anywhere = !matches!(visit.kind(), Kind::Read | Kind::Write);
        let fits = |(_, it): &(usize, &Answer)| {
            (&it.place.key, &it.request) == (&visit.place.key, &visit.request)
                && (anywhere || it.place.tight == visit.place.tight)
        };
        let own = self
            .answers
            .iter()
            .enumerate()
            .filter(fits)
            .max_by_key(|(_, it)| it.placed.max(it.born));
        let Some((index, own)) = own.filter(|it| it.1.is_due()) else { return Ok(()) };
        if visit.outcome.is_none() && !visit.missed() && !trial.pass.whole {
            return Ok(());
        }
        // An identical step cannot be told from this one when an edit, or a list that a new
        // outcome has shifted, may have put it in this one's place.
        let edited = own.edition < self.edition || trial.announced < self.edition || self.has_gap();
        let shifted = own.place.tight != visit.place.tight;
        let movable = !matches!(visit.kind(), Kind::Read | Kind::Approve | Kind::Ask);
        if movable && (edited || shifted) && (trial.taken(index) || own.contested) {
            return Ok(());
        }
        let rule = if own.edition < self.edition { "table" } else { "1" };
        // A twin whose move a crash has left in doubt may stand here too.
        let twin = given.is_some_and(|it| {
            (edited && movable)
                || (!self.answers[it].sure
                    && self.answers[it].places.iter().any(|it| it.key == visit.place.key))
        });
        ensure(
            given == Some(index) || twin,
            &format!("{rule}: it should have got {}", own.value),
            visit,
        )?;
        self.count(if edited { "own answer after an edit" } else { "own answer" });
        Ok(())
    }

    /// Promise 4, for pure steps and for the values that are kept across edits.
    fn check_moved(&mut self, trial: &Trial<'_>, visit: &Visit, given: Option<usize>) -> Verdict {
        let pure = visit.kind() == Kind::Pure;
        let alike = |request: &str, place: &Place| {
            request == visit.request && (pure || place.branches == visit.place.branches)
        };
        let older = |it: &Answer| {
            alike(&it.request, &it.place)
                && it.is_due()
                && !it.contested
                && it.edition < self.edition
        };
        let in_gap = |it: &Answer| {
            let last = self.past.iter().rfind(|pass| pass.0.began < it.placed);
            last.is_some_and(|pass| pass.0.faulted)
        };
        let older = |it: &Answer| older(it) && !in_gap(it);
        let spare = |(index, it): &(usize, &Answer)| older(it) && !trial.taken(*index);
        if visit.executed.is_some() {
            let mut spares = self.answers.iter().enumerate().filter(spare).map(|it| it.1);
            // Where nothing announces an edit, only the steps that were there before are promised.
            let own = |it: &Answer| {
                it.place.identity == visit.place.identity && self.shows_edit(trial, visit, it)
            };
            let wasted = spares.find(|it| it.edition < trial.announced || own(it));
            return ensure(
                wasted.is_none(),
                &format!("4: it could have had {:?}", wasted.map(|it| &it.value)),
                visit,
            );
        }

        // Where the edit left a set of identical steps alone, each keeps its own sample.
        let Some(((last, edition), given)) = self.past.last().zip(given) else { return Ok(()) };
        let twins = |pass: &Pass| {
            let twins = pass
                .visits
                .iter()
                .filter(|it| it.request == visit.request && it.kind() == visit.kind());
            let mut twins: Vec<_> =
                twins.map(|it| (it.place.branches.clone(), it.place.identity)).collect();
            twins.sort_by(|a, b| a.0.cmp(&b.0));
            twins
        };
        let all_in_use = self
            .answers
            .iter()
            .filter(|it| it.request == visit.request)
            .all(|it| it.placed > last.began && it.is_due());
        let all_answered =
            last.visits.iter().all(|it| it.request != visit.request || it.value().is_some());
        let ordered = !self.has_gap();
        if *edition < trial.announced
            && ordered
            && last.whole
            && all_in_use
            && all_answered
            && trial.pass.redo.is_none()
            && self.redos.is_empty()
            && twins(last) == twins(trial.pass)
        {
            let own = self.answers[given].place.identity == visit.place.identity;
            ensure(own, "4: it got an identical step's sample", visit)?;
            self.count("sample kept across an edit");
        }
        if self.answers[given].place.key != visit.place.key {
            self.count("answer moved");
        }
        Ok(())
    }

    /// An edit that nothing announces shows only where the same history now leads elsewhere. New
    /// outcomes hide that, since they also lead elsewhere.
    fn shows_edit(&self, trial: &Trial<'_>, visit: &Visit, answer: &Answer) -> bool {
        let known = |it: &Visit| {
            self.earlier()
                .any(|old| old.place.identity == it.place.identity && old.request == it.request)
        };
        let before = trial.pass.visits.iter().take_while(|it| !std::ptr::eq(*it, visit));
        let last = self.past.last().is_some_and(|it| it.0.whole && answer.placed > it.0.began);
        // Nor does it show if damage has taken the proof, or behind a `once` step that shares
        // another's entry and so has none of its own.
        let shares = |it: &Visit| {
            let twins = trial.pass.visits.iter().filter(|other| other.once == it.once);
            it.once.is_some() && twins.count() > 1
        };
        let traced = !self.is_damaged() && !before.clone().any(shares);
        last && traced
            && !before.into_iter().any(|it| (it.missed() || it.kind() == Kind::Sleep) && known(it))
    }

    /// `sleep` and `emit`, which show only by the time they take and the events they cause.
    fn check_unvalued(&mut self, trial: &Trial<'_>, visit: &Visit) -> Verdict {
        if visit.outcome.is_none() {
            return Ok(());
        }
        let is_sleep = visit.kind() == Kind::Sleep;
        let executed =
            if is_sleep { visit.took > Duration::from_millis(1) } else { visit.executed.is_some() };
        let same = |it: &&Visit| it.request == visit.request;
        if !self.earlier().any(|it| same(&it)) {
            let slept = !is_sleep || visit.took + Duration::from_millis(1) >= visit.nap;
            return ensure(executed && slept, "table: it is new, and did nothing", visit);
        }
        let Some((last, edition)) = self.past.last().filter(|_| self.redos.is_empty()) else {
            return Ok(());
        };
        let done = || {
            last.visits
                .iter()
                .filter(same)
                .filter(|it| it.outcome.is_some() && it.ended < last.durable)
        };
        let own = *edition == trial.announced
            && *edition == self.edition
            && done().any(|it| it.place == visit.place);
        let in_branch = |it: &&Visit| !is_sleep || it.place.branches == visit.place.branches;
        let wanted = trial.pass.visits.iter().filter(same).filter(in_branch).count();
        let all_over = !is_sleep || last.whole;
        let enough =
            *edition < trial.announced && all_over && done().filter(in_branch).count() >= wanted;
        if own || (enough && (!is_sleep || last.visits.iter().all(|it| it.outcome.is_some()))) {
            ensure(!executed, "1: it was done before", visit)?;
            self.count("sleep or emit replayed");
        }
        Ok(())
    }

    /// Nothing shifts under an approval: a wake gives every step the outcome that it had.
    fn check_wake(&mut self, trial: &Trial<'_>) -> Verdict {
        let Some((last, edition)) = self.past.last() else { return Ok(()) };
        let changing = last.visits.iter().any(|it| it.kind() == Kind::NoCache)
            || self.is_damaged()
            || !self.redos.is_empty();
        let unedited = *edition == self.edition && trial.announced == self.edition;
        if !(trial.pass.woke && trial.pass.whole && last.whole && unedited) || changing {
            return Ok(());
        }
        for before in last.visits.iter().filter(|it| it.outcome.is_some()) {
            let same = |it: &Visit| it.place == before.place && it.outcome == before.outcome;
            ensure(trial.pass.visits.iter().any(same), "wake: this has shifted", before)?;
        }
        self.count("wake");
        Ok(())
    }
}
