//! A run that was only gone on with must have done what an uninterrupted run could have.
//!
//! The last call of the workflow goes from start to end without a break, so it is such a run,
//! provided that each outcome it is given is the one in the ledger and that the ledger holds
//! nothing else. The one allowance is that a step in flight at a cut executes again.

use super::{Verdict, check_decision, ensure, is_about};
use crate::ledger::case::{Cut, Kind};
use crate::ledger::notes::{Execution, Fate, Notes, Visit};
use crate::ledger::steps::NAP;
use std::collections::HashMap;
use std::time::Duration;
use workflow_runtime::{Decision, ErrorKind, QuestionKind};

/// All that happened at one place of the program, over all passes.
#[derive(Default)]
struct History<'n> {
    visits: Vec<&'n Visit>,
    executions: Vec<&'n Execution>,
}

pub fn check(notes: &Notes) -> Verdict {
    let mut places = HashMap::<_, History<'_>>::new();
    for visit in &notes.visits {
        places.entry((&visit.place.name, &visit.text)).or_default().visits.push(visit);
    }
    for (it, visit) in notes.ledger() {
        places.entry((&visit.place.name, &visit.text)).or_default().executions.push(it);
    }
    let mut places: Vec<_> = places.into_values().collect();
    places.sort_by_key(|it| it.visits[0].at);

    places.iter().try_for_each(|it| nothing_completed_is_repeated(notes, it))?;
    places.iter().try_for_each(|it| outcomes_are_final_and_true(notes, it))?;
    questions_have_a_cause(notes)?;
    // Without an end there is no last pass to hold the ledger against.
    if notes.faults.is_empty() {
        places.iter().try_for_each(|it| the_last_pass_accounts_for(notes, it))?;
        nothing_is_lost(notes)?;
    }
    idempotency_keys_name_one_effect(notes)
}

/// For a workflow that was a tool, that is the last pass which came to each of its steps.
fn last_pass(notes: &Notes) -> impl Iterator<Item = &Visit> + Clone {
    notes.visits.iter().filter(|it| match it.place.nested {
        true => {
            !notes.visits.iter().any(|later| later.at > it.at && later.place.name == it.place.name)
        }
        false => it.pass + 1 == notes.passes.len(),
    })
}

fn nothing_completed_is_repeated(notes: &Notes, place: &History<'_>) -> Verdict {
    let first = place.visits[0];
    if first.kind() == Kind::NoCache {
        return Ok(());
    }
    let seen_at = place.visits.iter().find(|it| it.outcome.is_some()).map(|it| it.ended_at);
    for (number, it) in place.executions.iter().enumerate() {
        let (visit, earlier) = (notes.visit(it), &place.executions[..number]);
        let repeats = seen_at.is_some_and(|at| at < it.at)
            || earlier.iter().any(|earlier| notes.completed(earlier));
        ensure(!repeats, "a step that has ended does not execute again", visit)?;

        let Some(previous) = earlier.last() else { continue };
        let decided = notes.rulings.iter().any(|ruling| (previous.at..it.at).contains(&ruling.at));
        let stored = earlier.iter().filter(|earlier| earlier.stored.is_some()).count();
        let has_tries = stored <= visit.step.retries as usize || visit.once.is_some();
        ensure(has_tries, "a step is tried no more often than it says", visit)?;
        if previous.visit == it.visit {
            let tries = earlier.iter().filter(|earlier| earlier.visit == it.visit).count();
            let may = tries <= visit.step.retries as usize && previous.fate != Fate::RefusesForGood;
            ensure(may || decided, "a step is tried no more often than it says", visit)?;
        } else if visit.approved && visit.once.is_none() && previous.acted && !it.went_on {
            ensure(decided, "an approval covers one execution", visit)?;
        }
    }
    Ok(())
}

fn outcomes_are_final_and_true(notes: &Notes, place: &History<'_>) -> Verdict {
    let mut seen = place.visits.iter().filter(|it| it.outcome.is_some());
    let Some(&visit) = seen.next() else { return Ok(()) };
    seen.try_for_each(|it| ensure(it.outcome == visit.outcome, "an outcome is final", it))?;

    let last = place.executions.last();
    let is_true = match visit.kind() {
        Kind::Approve | Kind::Ask => return check_decision(notes, visit),
        Kind::Now | Kind::Random | Kind::Emit => !visit.failed(),
        Kind::Sleep => visit.ended + Duration::from_millis(1) >= place.visits[0].time + NAP,
        Kind::Once | Kind::Idempotent => {
            let mut acts = notes.ledger().filter(|(it, by)| it.acted && by.once == visit.once);
            match (acts.next(), visit.value()) {
                (Some((it, _)), Some(value)) => it.token == value,
                // Another step with its key may have acted since.
                (Some((it, by)), None) => {
                    by.place.name != visit.place.name && { last.is_none_or(|last| last.at < it.at) }
                }
                (None, value) => value.is_none(),
            }
        }
        _ => last.is_some_and(|last| match &visit.outcome {
            Some(Ok(value)) => last.token == *value,
            Some(Err((ErrorKind::Timeout, _))) => last.fate == Fate::Hangs,
            _ => last.fate != Fate::Succeeds && visit.got(&last.token),
        }),
    };
    ensure(is_true, "a step gets the outcome that the ledger has for it", visit)?;

    let gave_up = visit.failed() && visit.once.is_none();
    let could_go_on = last.is_some_and(|it| matches!(it.fate, Fate::Refuses | Fate::Fails))
        && place.executions.len() <= visit.step.retries as usize;
    ensure(!(gave_up && could_go_on), "a step is tried as often as it says", visit)
}

fn the_last_pass_accounts_for(notes: &Notes, place: &History<'_>) -> Verdict {
    let last = place.visits[place.visits.len() - 1];
    let counts = place.executions.iter().any(|it| it.acted)
        || place.visits.iter().any(|it| it.outcome.is_some() && it.kind() != Kind::NoCache);
    let is_last = last.pass + 1 == notes.passes.len() || last.place.nested;
    let is_on_path = is_last && last.outcome.is_some();
    ensure(!counts || is_on_path || last.place.raced, "a run keeps to one path", last)
}

fn nothing_is_lost(notes: &Notes) -> Verdict {
    // A loop in a tool may come to further steps after a stop, a drain or a fault of the store, and never again.
    let is_after_a_fault = |it: &Visit| {
        let ended = &notes.process(it).result;
        let is_cut =
            |kind| matches!(kind, ErrorKind::Store | ErrorKind::Stopped | ErrorKind::Interrupted);
        it.place.nested && matches!(ended, Some(Err((kind, _))) if is_cut(*kind))
    };
    for visit in last_pass(notes).filter(|it| !it.place.raced && !is_after_a_fault(it)) {
        ensure(visit.outcome.is_some(), "a run ends only after all its steps", visit)?;
    }
    let emits = notes.visits.iter().filter(|it| it.kind() == Kind::Emit);
    for visit in emits.clone() {
        let same = |it: &&Visit| it.kind() == Kind::Emit && it.text == visit.text;
        let wanted = last_pass(notes).filter(same).count();
        let published = notes.published.iter().filter(|it| **it == visit.text).count();
        let raced = emits.clone().filter(same).any(|it| it.place.raced);
        ensure(raced || published == wanted, "each emit is published once", visit)?;
    }
    for ruling in notes.rulings.iter().filter(|it| it.accepted) {
        let gates = || notes.visits.iter().filter(|it| is_about(&ruling.question, it));
        let may_go_unseen = gates().all(|it| it.kind() == Kind::Approve)
            && ruling.decision == Decision::Approve
            && writers_cut_off(notes) > 0;
        // Where gates share a queue, more may have been sent than they take.
        let is_spare = matches!(ruling.question, QuestionKind::Message { .. })
            && gates().any(|it| gates().any(|other| other.place.name != it.place.name))
            && gates()
                .filter(|it| it.pass + 1 == notes.passes.len())
                .all(|it| it.outcome.is_some());
        let heard = gates().next().is_none()
            || is_spare
            || gates().any(|it| it.place.raced)
            || last_pass(notes).any(|it| it.got(&ruling.by));
        ensure(heard || may_go_unseen, "a decision that was accepted is heard", &ruling.by)?;
    }
    let again = notes.passes.iter().find(|it| notes.processes[it.process].after_return);
    ensure(again.is_none(), "a run that has returned is not called again", "by its id")
}

/// Each of these may have been under an approval, which is then asked for again.
fn writers_cut_off(notes: &Notes) -> usize {
    let was_cut = |it: &Visit| {
        let process = notes.process(it);
        process.cut.is_some() || matches!(process.result, Some(Err((ErrorKind::Budget, _))))
            // It was left in doubt, and a branch that shares its `once` key may get the verdict.
            || notes.ledger().any(|(_, by)| by.at == it.at)
    };
    notes
        .visits
        .iter()
        .filter(|it| it.kind().writes() && it.outcome.is_none() && was_cut(it))
        .count()
}

fn questions_have_a_cause(notes: &Notes) -> Verdict {
    for asked in notes.asked.iter().filter(|it| notes.call_in(&it.question.kind).is_none()) {
        let kind = &asked.question.kind;
        let has_cause = match kind {
            QuestionKind::Approval { .. }
            | QuestionKind::Answer { .. }
            | QuestionKind::Message { .. } => {
                let gates = notes.visits.iter().filter(|it| is_about(kind, it));
                let mut gates: Vec<_> = gates.map(|it| &it.place.name).collect();
                gates.sort();
                gates.dedup();
                let is_approval = matches!(kind, QuestionKind::Approval { .. });
                let again = if is_approval { writers_cut_off(notes) } else { 0 };
                let times = notes.asked.iter().filter(|it| it.question.kind == *kind).count();
                times <= gates.len() + again
            }
            QuestionKind::InDoubt { once: once @ Some(_), .. } => {
                let tries = || notes.ledger().filter(|it| it.1.once == *once && it.0.at < asked.at);
                let is_unknown =
                    |it: &Execution| matches!(it.fate, Fate::Fails | Fate::Panics | Fate::Hangs);
                let was_cut = |it: &Visit| {
                    let cut = notes.process(it).cut.is_some_and(|cut| cut != Cut::Drain);
                    it.once == *once && it.at < asked.at && it.outcome.is_none() && cut
                };
                // An idempotent step goes on by itself, unless it then fails.
                let may_ask = |it: &Visit| {
                    it.kind() == Kind::Once || tries().any(|it| it.0.fate != Fate::Succeeds)
                };
                !tries().any(|it| notes.completed(it.0))
                    && (tries().any(|it| is_unknown(it.0))
                        || notes.visits.iter().any(|it| was_cut(it) && may_ask(it)))
            }
            _ => false,
        };
        ensure(has_cause, "a person is asked only at a gate or about a doubt", kind)?;
    }
    Ok(())
}

fn idempotency_keys_name_one_effect(notes: &Notes) -> Verdict {
    let writes = || notes.ledger().filter(|it| it.1.kind().writes());
    let effect =
        |it: &Visit| it.once.clone().ok_or_else(|| (it.place.name.clone(), it.text.clone()));
    let (mut keys, mut effects) = (HashMap::new(), HashMap::new());
    writes().try_for_each(|(it, visit)| {
        let key = &it.idempotency_key;
        let holds = *keys.entry(effect(visit)).or_insert(key) == key
            && *effects.entry(key).or_insert(effect(visit)) == effect(visit);
        ensure(holds, "an effect has one idempotency key, which no other has", visit)
    })
}
