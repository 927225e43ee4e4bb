//! Promise 5, and approvals: effects happen again only when a person says so.

use super::*;
use std::collections::{HashMap, HashSet};
use workflow_runtime::{Decision, QuestionKind};

#[derive(Default)]
pub(super) struct Effects {
    /// The keys of the writing steps that a person has let run again, until one completes there.
    writers: Vec<String>,
    /// Leave for one execution each: the `once` keys and step keys that a person has named.
    sends: Vec<String>,
    /// By `once` key.
    sent: HashMap<String, Sent>,
    /// The approvals that an execution has used up.
    spent: HashSet<String>,
    /// Leave for one execution each: the keys of steps that have been approved again.
    renewed: Vec<String>,
}

#[derive(Default)]
struct Sent {
    /// Whether it may have happened.
    begun: bool,
    /// What the workflow saw of it.
    result: Option<String>,
    results: Vec<String>,
    /// Whether a person has ever had it happen twice.
    redone: bool,
}

impl Effects {
    pub fn hear(&mut self, ruling: &Ruling) {
        match (&ruling.question, &ruling.decision) {
            (QuestionKind::InDoubt { once: Some(key), .. }, Decision::Redo) => {
                self.sends.push(key.clone())
            }
            (_, Decision::Redo) => self.writers.push(ruling.key.clone()),
            (QuestionKind::InDoubt { once: Some(key), .. }, _) => {
                self.sent.entry(key.clone()).or_default().results.push(ruling.by.clone());
            }
            (_, Decision::Approve) => self.renewed.push(ruling.key.clone()),
            _ => {}
        }
    }

    pub fn order_redo(&mut self, key: &str) {
        self.sends.push(key.into());
    }
}

fn use_up(leave: &mut Vec<String>, key: &str) -> bool {
    leave.iter().position(|it| it == key).map(|index| leave.remove(index)).is_some()
}

impl Reference {
    /// The run that was forked may yet use its approvals, so the fork may not.
    pub fn fork(&mut self) {
        let approvals = self.answers.iter().filter(|it| it.kind == Kind::Approve);
        self.effects.spent.extend(approvals.map(|it| it.value.clone()));
    }

    pub(super) fn may_write_again(&self, pass: &Pass, visit: &Visit) -> bool {
        pass.redo_all || self.effects.writers.contains(&visit.place.key)
    }

    pub(super) fn may_keep(&self, pass: &Pass, visit: &Visit) -> bool {
        let said = |it: &Ruling| it.key == visit.place.key && it.decision == Decision::Keep;
        let ordered = pass.keep.as_ref().is_some_and(|keep| is_under(&visit.place.key, keep));
        ordered || self.rulings.iter().any(said)
    }

    pub(super) fn check_effects(&mut self, trial: &Trial<'_>) -> Verdict {
        let mut visits: Vec<_> = trial.pass.visits.iter().collect();
        visits.sort_by_key(|it| {
            it.executed.or(it.outcome.as_ref().map(|_| it.ended)).unwrap_or(u64::MAX)
        });
        for visit in visits {
            match (visit.kind(), &visit.once) {
                (Kind::Write, _) if visit.executed.is_some() => self.check_writer(trial, visit)?,
                (_, Some(key)) => self.check_once(trial, visit, key)?,
                _ => {}
            }
            if let Some(approval) = visit.approval.clone().filter(|_| visit.executed.is_some()) {
                if self.effects.spent.contains(&approval) && !self.is_damaged() {
                    let renewed = self.effects.renewed.contains(&visit.place.key);
                    ensure(renewed, "gates: its approval was used up", visit)?;
                    self.count("approved again");
                }
                if visit.value().is_some() {
                    self.effects.renewed.retain(|key| *key != visit.place.key);
                    self.effects.spent.insert(approval);
                }
            }
        }
        Ok(())
    }

    fn check_writer(&mut self, trial: &Trial<'_>, visit: &Visit) -> Verdict {
        if self.may_write_again(trial.pass, visit) {
            self.count("writer redone");
            if visit.value().is_some() {
                use_up(&mut self.effects.writers, &visit.place.key);
            }
            return Ok(());
        }
        let repeats = |(index, it): &(usize, &Answer)| {
            let (same, here) = (it.request == visit.request, it.place.key == visit.place.key);
            let itself = it.place.identity == visit.place.identity;
            // With another request in another branch, nothing tells it from a new step.
            let told = !it.damaged
                && it.edition < trial.announced
                && it.place.branches == visit.place.branches;
            let overruled = it.contested
                && !(here
                    && it.place.tight == visit.place.tight
                    && it.edition == trial.announced
                    && it.edition == self.edition);
            // An identical step has come to its key, and is asking about it.
            let asks = |other: &Visit| {
                other.outcome.is_none()
                    && other.executed.is_none()
                    && (&other.place.key, &other.request) == (&it.place.key, &it.request)
            };
            let overruled = overruled || (!here && trial.pass.visits.iter().any(asks));
            (it.kind == Kind::Write && it.sure && !overruled && !trial.taken(*index))
                && ((same && here) || (itself && (same || (!it.replaced && (here || told)))))
        };
        let repeated = self.answers.iter().enumerate().find(repeats).map(|it| &it.1.value);
        let ordered = self.redos_of(visit).next().is_some();
        ensure(repeated.is_none() || ordered, &format!("5: it wrote {repeated:?} before"), visit)
    }

    fn check_once(&mut self, trial: &Trial<'_>, visit: &Visit, key: &str) -> Verdict {
        let damaged = self.is_damaged();
        let Effects { sends, sent, .. } = &mut self.effects;
        let sent = sent.entry(key.into()).or_default();
        let named = self.redos.iter().any(|it| it.key == visit.place.key);
        sent.redone |= named && visit.outcome.is_none() && !trial.pass.whole;
        if visit.executed.is_some() {
            let in_doubt = sent.result.is_none() || damaged || sent.redone;
            let allowed = !sent.begun
                || use_up(sends, key)
                || use_up(sends, &visit.place.key)
                || (trial.pass.redo_all && in_doubt);
            ensure(allowed, "5: it may have been sent before", visit)?;
            sent.redone |= sent.result.is_some();
            sent.begun = !visit.not_performed;
            sent.results.extend(visit.produced.clone());
        } else if let Some(result) =
            sent.result.as_deref().filter(|_| !(damaged || sent.redone || named))
        {
            let same =
                visit.value().is_none_or(|it| it == result) && (visit.refused || !visit.missed());
            ensure(same, &format!("table: it was sent, and gave {result}"), visit)?;
        }
        if let Some(value) = visit.value() {
            ensure(
                sent.results.iter().any(|it| it == value),
                "2: it is not this key's result",
                visit,
            )?;
            (sent.begun, sent.result) = (true, Some(value.into()));
            self.count("once");
        }
        Ok(())
    }
}
