//! The reference: the replay table and the promises, as checks on what was seen to happen.
//!
//! It keeps a list of every answer that a step has given and searches it; it does not know how the
//! runtime finds one. A broken rule is reported under its promise's number.

mod effects;
mod reuse;
mod soundness;

use super::case::Kind;
use super::trace::{Pass, Place, Ruling, Visit, is_under};
use std::collections::BTreeMap;

type Verdict = Result<(), String>;

/// What one execution gave.
#[derive(Clone, Debug)]
struct Answer {
    execution: String,
    kind: Kind,
    request: String,
    value: String,
    /// Where it stands, and in which edition it came there.
    place: Place,
    edition: u32,
    placed: u64,
    born: u64,
    /// Every place that it may stand at, since a crash can lose the note of a move.
    places: Vec<Place>,
    /// Whether it is certainly stored at `place` and in force. Only then must it be reused.
    sure: bool,
    /// Whether a person has let a step run that may have been taken for this one.
    contested: bool,
    /// Whether a person has let another request take this writing step's place.
    replaced: bool,
    damaged: bool,
}

/// A person's wish that what is at or under a key be executed again.
struct Redo {
    key: String,
    at: u64,
    /// The edition in which it is certainly stored.
    edition: Option<u32>,
}

#[derive(Default)]
pub struct Reference {
    /// Rises with each edit.
    pub edition: u32,
    /// The last edition that the runtime was told of at the start, by a digest or the input.
    announced: u32,
    signature: Option<u64>,
    answers: Vec<Answer>,
    /// The earlier passes, each with its edition.
    past: Vec<(Pass, u32)>,
    pub rulings: Vec<Ruling>,
    redos: Vec<Redo>,
    effects: effects::Effects,
    /// How often each rule had something to say, so that a test can tell that none is idle.
    pub exercised: BTreeMap<&'static str, u64>,
}

/// A pass under judgement.
struct Trial<'a> {
    pass: &'a Pass,
    announced: u32,
    /// For each visit, the earlier answer that it was given.
    given: Vec<Option<usize>>,
}

impl Trial<'_> {
    fn taken(&self, answer: usize) -> bool {
        self.given.contains(&Some(answer))
    }

    fn visits(&self) -> impl Iterator<Item = (&Visit, Option<usize>)> {
        self.pass.visits.iter().zip(self.given.iter().copied())
    }
}

fn ensure(holds: bool, rule: &str, visit: &Visit) -> Verdict {
    if holds { Ok(()) } else { Err(format!("{rule}: {visit}")) }
}

impl Reference {
    pub fn hear(&mut self, ruling: Ruling) {
        self.effects.hear(&ruling);
        self.rulings.push(ruling);
    }

    pub fn order_redo(&mut self, key: &str, stored: bool) {
        let at = self
            .past
            .iter()
            .flat_map(|it| &it.0.visits)
            .map(|it| it.ended.max(it.executed.unwrap_or(0)))
            .max();
        self.redos.push(Redo {
            key: key.into(),
            at: at.unwrap_or(0),
            edition: stored.then_some(self.edition),
        });
        self.effects.order_redo(key);
    }

    /// Chooses a result to damage, and gives it.
    pub fn damage(&mut self, choice: usize) -> Option<String> {
        // One entry at a time: not a result that has been copied, nor in a record with a gap.
        let values: Vec<_> = self.answers.iter().map(|it| it.value.clone()).collect();
        let single = |value: &String| values.iter().filter(|it| *it == value).count() == 1;
        let intact = !self.has_gap();
        let fits = |it: &&mut Answer| {
            intact && it.sure && !it.damaged && it.value.starts_with('v') && single(&it.value)
        };
        let mut answers: Vec<_> = self.answers.iter_mut().filter(fits).collect();
        let index = choice % answers.len().max(1);
        let answer = answers.get_mut(index)?;
        answer.damaged = true;
        Some(answer.value.clone())
    }

    pub fn judge(&mut self, pass: Pass, signature: u64) -> Verdict {
        pass.redo.iter().for_each(|key| self.order_redo(key, true));
        // If a refused commit has lost the first signature, there is nothing to differ from.
        let lost = self.signature.is_none() && self.has_gap();
        let told = !lost && self.signature != Some(signature);
        let announced = if told { self.edition } else { self.announced };
        let source = |visit: &Visit| {
            let same = |it: &Answer| Some(&it.execution) == visit.execution.as_ref();
            self.answers.iter().position(same).filter(|_| visit.value().is_some())
        };
        let trial =
            Trial { pass: &pass, announced, given: pass.visits.iter().map(source).collect() };

        self.check_soundness(&trial)?;
        self.contest(&trial);
        self.check_effects(&trial)?;
        self.check_reuse(&trial)?;

        self.learn(&trial);
        if pass.durable > pass.began {
            (self.signature, self.announced) = (Some(signature), announced);
        }
        self.past.push((pass, self.edition));
        Ok(())
    }

    fn count(&mut self, rule: &'static str) {
        *self.exercised.entry(rule).or_default() += 1;
    }

    pub fn earlier(&self) -> impl DoubleEndedIterator<Item = &Visit> {
        self.past.iter().flat_map(|it| &it.0.visits)
    }

    /// A refused commit leaves a gap in the record, which may have held the proof of an edit or
    /// the order of identical steps. That may cost reuse, and nothing else.
    fn has_gap(&self) -> bool {
        self.past.iter().any(|it| it.0.faulted)
    }

    fn is_damaged(&self) -> bool {
        self.answers.iter().any(|it| it.damaged)
    }

    /// The orders to redo that cover this step.
    fn redos_of(&self, visit: &Visit) -> impl Iterator<Item = &Redo> {
        self.redos.iter().filter(|redo| is_under(&visit.place.key, &redo.key))
    }

    /// What a person has overruled need not be reused.
    fn contest(&mut self, trial: &Trial<'_>) {
        for (visit, _) in trial.visits().filter(|it| it.1.is_none()) {
            let ordered = self.redos_of(visit).map(|redo| redo.at).max();
            let allowed = visit.kind() == Kind::Write && self.may_write_again(trial.pass, visit);
            let kept = visit.kind() == Kind::Write && self.may_keep(trial.pass, visit);
            let Some(before) = (allowed || kept).then_some(u64::MAX).or(ordered) else { continue };
            for (index, it) in self.answers.iter_mut().enumerate() {
                let (here, same) = (it.place.key == visit.place.key, it.request == visit.request);
                if it.born <= before && !trial.taken(index) && it.kind == visit.kind() {
                    let overruled = same && (allowed || ordered.is_some());
                    it.sure &= !(here && overruled);
                    it.contested |= overruled;
                    it.replaced |= !same
                        && it.kind == Kind::Write
                        && (here || it.place.branches == visit.place.branches);
                }
            }
        }
    }

    fn learn(&mut self, trial: &Trial<'_>) {
        for (visit, given) in trial.visits() {
            let (place, edition, placed) = (visit.place.clone(), self.edition, visit.ended);
            if let Some(index) = given {
                let it = &mut self.answers[index];
                if placed < trial.pass.durable {
                    (it.places, it.place) = (vec![place.clone()], place);
                    (it.edition, it.placed) = (edition, placed);
                    (it.sure, it.contested, it.replaced) = (true, false, false);
                } else {
                    it.sure &= it.place == place;
                    it.places.push(place);
                }
                continue;
            }
            let value = visit.value().or(visit.produced.as_deref()).filter(|_| !visit.failed());
            let value = value.filter(|_| {
                visit.kind() != Kind::NoCache && !(visit.replayed && visit.kind() == Kind::Once)
            });
            let Some((execution, value)) = visit.execution.clone().zip(value) else { continue };
            self.answers.push(Answer {
                execution,
                kind: visit.kind(),
                request: visit.request.clone(),
                value: value.into(),
                places: vec![place.clone()],
                place,
                edition,
                placed,
                born: visit.executed.unwrap_or(placed),
                sure: visit.outcome.is_some(),
                contested: false,
                replaced: false,
                damaged: false,
            });
        }
    }
}
