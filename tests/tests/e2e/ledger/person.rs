//! Who decides: they tell the truth about what the ledger shows, and never have an effect repeated.

use super::case::{Kind, Start, hash};
use super::notes::{Asked, Call, Ruling, Use};
use super::world::{Shared, World};
use std::collections::HashSet;
use workflow_runtime::{Decision, Question, QuestionKind, Runner, Why};

/// How often they reply to the same question about keeping a step.
const PATIENCE: usize = 3;

pub async fn decide(runner: &Runner, world: &Shared, question: &Question) {
    let Some((number, decision, by)) = world.lock().rule(question) else { return };
    let accepted = match (&question.kind, decision) {
        // As a webhook does, it comes again until one of its name has been received.
        (QuestionKind::Message { name }, Decision::Answer(value)) => {
            let id = format!("{} {}", question.id, world.lock().received(name));
            let is_new = runner.send(&question.run, name, &value).id(id).await == Ok(true);
            is_new && question.deadline.is_none_or(|last| world.lock().clock() < last)
        }
        (_, decision) => runner.decide(question, decision, &by).await.is_ok(),
    };
    world.lock().notes.rulings[number].accepted = accepted;
}

impl World {
    pub fn note_question(&mut self, question: &Question) {
        let same = |it: &Asked| (&it.question.run, it.question.id) == (&question.run, question.id);
        if self.is_alive() && !self.notes.asked.iter().any(same) {
            let at = self.moment();
            self.notes.asked.push(Asked { at, question: question.clone() });
        }
    }

    fn received(&self, name: &str) -> usize {
        let gates = self.notes.visits.iter().filter(|it| it.kind() == Kind::Ask && it.text == name);
        HashSet::<_>::from_iter(gates.filter_map(|it| it.value())).len()
    }

    /// Noted first, because it may be stored although the process dies before it hears so.
    fn rule(&mut self, question: &Question) -> Option<(usize, Decision, String)> {
        self.is_alive().then_some(())?;
        // By its text, so that an action which is put to them again gets the same verdict.
        let dice = hash((self.dice, question.kind.to_string()));
        let by = self.token(hash(dice));
        let decision = match &question.kind {
            QuestionKind::Approval { .. } | QuestionKind::Answer { .. } if dice % 6 == 5 => {
                Decision::Reject(String::new())
            }
            QuestionKind::Approval { .. } => Decision::Approve,
            QuestionKind::Answer { .. } | QuestionKind::Message { .. } => {
                Decision::Answer(by.as_str().into())
            }
            QuestionKind::InDoubt { label, once, .. } => match self.notes.call_in(&question.kind) {
                Some(call) => self.settle_call(call),
                None => self.settle(label, once.as_deref()),
            },
            QuestionKind::Rerun { label, why, .. } => self.weigh(question, label, *why)?,
        };
        let at = self.moment();
        self.notes.rulings.push(Ruling {
            at,

            question: question.kind.clone(),
            decision: decision.clone(),
            by: by.clone(),
            accepted: false,
        });
        Some((self.notes.rulings.len() - 1, decision, by))
    }

    /// A new step may go ahead if the ledger has nothing like it. Otherwise they try to keep what
    /// there is, and if the run cannot go on with that, they leave it waiting.
    fn weigh(&self, question: &Question, label: &str, why: Why) -> Option<Decision> {
        let asking = self.notes.visits.iter().rfind(|it| it.place.name == label);
        let is_new = matches!(why, Why::EffectNotReached | Why::ItemChanged)
            && asking.is_some_and(|asking| {
                !self.notes.ledger().any(|(it, by)| {
                    // An agent that has not ended goes on, unless its item has changed.
                    let has_begun =
                        it.conversation.iter().any(|it| self.notes.effects_in(it).count() > 0);
                    (it.acted || (has_begun && why == Why::ItemChanged))
                        && (by.request() == asking.request()
                            || (by.once.is_some() && by.once == asking.once))
                })
            });
        let tried = self.notes.rulings.iter().filter(|it| it.question == question.kind).count();
        (tried < PATIENCE).then_some(if is_new { Decision::Redo } else { Decision::Keep })
    }

    /// A call that has not happened they have made after all, or give up.
    fn settle_call(&self, call: &Call) -> Decision {
        let is_same = |it: &Call| it.id == call.id || (it.once.is_some() && it.once == call.once);
        let mut uses = self.notes.uses.iter().filter(|it| is_same(&it.call));
        let is_aside = |it: &Use| {
            self.notes.process(self.notes.visit(&it.work)).start == Start::ForkAside
                && self.notes.passes[self.notes.visit(&it.work).pass].process + 1
                    < self.notes.processes.len()
        };
        let tries = uses.clone().count();
        let is_shared = call.once.is_some() || call.tool.is_idempotent();
        match uses.rfind(|it| it.work.acted && (is_shared || !is_aside(it))) {
            Some(it) => Decision::Answer(it.work.token.as_str().into()),
            None if hash((call.dice, tries, "redo")).is_multiple_of(2) => Decision::Redo,
            None => Decision::Reject(String::new()),
        }
    }

    fn settle(&self, label: &str, once: Option<&str>) -> Decision {
        let asking = self.notes.visits.iter().rfind(|it| it.place.name == label);
        let happened = self.notes.ledger().rfind(|(it, visit)| {
            let same = match (once, asking) {
                (None, Some(asking)) => {
                    (visit.place.name == label || it.damaged_at.is_some())
                        && visit.request() == asking.request()
                }
                _ => visit.once.as_deref() == once,
            };
            it.acted && same
        });
        match happened {
            Some((it, _)) => Decision::Answer(it.token.as_str().into()),
            None => Decision::Reject(String::new()),
        }
    }
}
