//! When a step may be replayed (promises 2 and 3, and the table), and what it may say when it is
//! not (promise 7).

use super::*;
use crate::model::trace::Outcome;
use workflow_runtime::{Decision, QuestionKind, Why};

impl Reference {
    pub(super) fn check_soundness(&mut self, trial: &Trial<'_>) -> Verdict {
        for (number, (visit, given)) in trial.visits().enumerate() {
            match (visit.kind(), given) {
                _ if visit.outcome.is_none() => {}
                (Kind::NoCache, _) => {
                    ensure(visit.executed.is_some(), "no_cache: it was loaded", visit)?
                }
                _ if visit.failed() && visit.replayed => self.check_failure(trial, visit)?,
                (Kind::Once | Kind::Sleep | Kind::Emit, _) => {}
                (_, Some(index)) => {
                    ensure(
                        !trial.given[..number].contains(&given),
                        "3: its answer serves twice",
                        visit,
                    )?;
                    self.check_replay(trial, visit, &self.answers[index])?;
                    self.count("replayed");
                }
                (_, None) => self.check_fresh(trial, visit)?,
            }
            if let Some(why) = visit.why.filter(|_| visit.executed.is_some()) {
                ensure(self.is_true(trial, visit, why), "7: that is not why", visit)?;
                self.count("why");
            }
        }
        Ok(())
    }

    fn check_replay(&self, trial: &Trial<'_>, visit: &Visit, answer: &Answer) -> Verdict {
        let Place { key, loose, .. } = &visit.place;
        ensure(visit.value() == Some(&answer.value), "6: it replays another value", visit)?;
        ensure(!answer.damaged, "6: it replays a damaged entry", visit)?;
        let redone = |redo: &Redo| {
            answer.born <= redo.at
                && redo.edition == Some(self.edition)
                && answer.edition <= self.edition
                && answer.placed <= redo.at
                && (trial.pass.redo.as_ref() == Some(&redo.key) || self.stands(redo, trial))
        };
        ensure(!self.redos_of(visit).any(redone), "redo: it was replayed", visit)?;

        ensure(answer.request == visit.request, "2: it answers another request", visit)?;
        if visit.kind() == Kind::Write && self.may_keep(trial.pass, visit) {
            return Ok(());
        }
        let mut here = answer.places.iter().filter(|it| it.key == *key);
        match visit.kind() {
            Kind::Read | Kind::Write => {
                ensure(here.any(|it| it.loose == *loose), "table: something earlier differs", visit)
            }
            Kind::Approve | Kind::Ask => {
                ensure(here.count() > 0, "table: another gate's decision", visit)
            }
            Kind::Now | Kind::Random => {
                let own = answer.places.iter().any(|it| it.branches == visit.place.branches);
                ensure(own, "table: another branch's value", visit)
            }
            _ => Ok(()),
        }
    }

    /// An order outlasts crashes and waits, but not the run's end.
    fn stands(&self, redo: &Redo, trial: &Trial<'_>) -> bool {
        let since = self.past.iter().filter(|it| it.0.began > redo.at);
        trial.announced == self.edition
            && since.into_iter().all(|it| !it.0.whole && it.0.durable > it.0.began)
    }

    fn check_fresh(&self, trial: &Trial<'_>, visit: &Visit) -> Verdict {
        let said = |it: &&Ruling| {
            it.key == visit.place.key && visit.value().is_some_and(|value| value.ends_with(&it.by))
        };
        let ruling = self.rulings.iter().find(said);
        let text = visit.request.split_once(' ').map_or("", |it| it.1);
        let holds = match (visit.kind(), ruling.map(|it| &it.question)) {
            (Kind::Now | Kind::Random, _) => true,
            (Kind::Approve, Some(QuestionKind::Approval { action, .. })) => action == text,
            (Kind::Ask, Some(QuestionKind::Answer { question, .. })) => question == text,
            (Kind::Write, Some(QuestionKind::InDoubt { .. })) => true,
            // A copy of the result that a person kept, made now or just before a crash.
            (Kind::Write, _) if visit.replayed => {
                let kept = |pass| self.may_keep(pass, visit);
                (kept(trial.pass) || self.past.iter().any(|it| kept(&it.0)))
                    && self
                        .answers
                        .iter()
                        .any(|it| it.kind == Kind::Write && visit.value() == Some(&it.value))
            }
            _ => visit.failed() || (visit.value() == visit.produced.as_deref()),
        };
        ensure(holds, "2: its value is from nowhere", visit)
    }

    fn check_failure(&mut self, trial: &Trial<'_>, visit: &Visit) -> Verdict {
        self.count("failure replayed");
        ensure(trial.pass.woke, "1: a resume did not retry it", visit)?;
        let same = |it: &Visit| {
            (&it.execution, &it.place.key, &it.request)
                == (&visit.execution, &visit.place.key, &visit.request)
        };
        ensure(self.earlier().any(same), "2: it got another step's failure", visit)
    }

    fn is_true(&self, trial: &Trial<'_>, visit: &Visit, why: Why) -> bool {
        let here = || self.earlier().filter(|it| it.place.key == visit.place.key);
        let same = || here().filter(|it| it.request == visit.request);
        let allowed =
            self.may_write_again(trial.pass, visit) || self.redos_of(visit).next().is_some();
        let overruled = visit.kind() == Kind::Write && allowed;
        let standing = |(index, it): (usize, &Answer)| {
            (&it.place.key, &it.request) == (&visit.place.key, &visit.request)
                && it.sure
                && !(it.damaged || it.contested || trial.taken(index))
        };
        let said_redo = |it: &Ruling| it.key == visit.place.key && it.decision == Decision::Redo;
        match why {
            _ if visit.kind() == Kind::NoCache => why == Why::NoCache,
            Why::New => {
                !same().any(|it| it.failed() && it.executed.is_some() && it.kind() == visit.kind())
                    && !self.answers.iter().enumerate().any(standing)
                    && !self.answers.iter().any(|it| {
                        let other = it.place.key == visit.place.key && it.request != visit.request;
                        other && it.sure && !it.damaged && it.kind != Kind::Once
                    })
            }
            Why::FailedBefore => {
                same().any(|it| it.value().is_none() && it.produced.is_none() || it.failed())
            }
            Why::Interrupted => same().any(|it| it.outcome.is_none()),
            Why::RequestChanged => {
                overruled
                    || self.edition > 0
                    || here().any(|it| it.request != visit.request)
                    || visit.place.key.contains(['~', '.'])
            }
            Why::EarlierChanged => {
                overruled || same().any(|it| !matches!(it.outcome, Some(Outcome::Failure(_))))
            }
            Why::Unreadable => self.is_damaged(),
            Why::Redo => {
                !self.redos.is_empty()
                    || trial.pass.redo_all
                    || self.past.iter().any(|it| it.0.redo_all)
                    || self.rulings.iter().any(said_redo)
                    || visit.kind() == Kind::Write
                        && self.rulings.iter().any(|it| it.decision == Decision::Redo)
            }
            _ => false,
        }
    }
}
