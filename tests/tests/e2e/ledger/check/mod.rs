//! Judges the notes of a case. This file has the rules that hold whatever is done to a run.

mod loops;
mod revised;
mod unchanged;

use super::case::{Case, Cut, Kind, Start};
use super::notes::{Notes, Visit};
use std::fmt::Display;
use workflow_runtime::{Decision, ErrorKind, QuestionKind};

pub struct Broken {
    pub rule: &'static str,
    pub detail: String,
}

type Verdict = Result<(), Broken>;

fn ensure(holds: bool, rule: &'static str, detail: impl Display) -> Verdict {
    if holds { Ok(()) } else { Err(Broken { rule, detail: detail.to_string() }) }
}

/// Gives the first rule that is broken.
pub fn check(case: &Case, notes: &Notes) -> Verdict {
    once_steps_act_once(notes)?;
    loops::check(case, notes)?;
    if case.revised { revised::check(case, notes) } else { unchanged::check(notes) }?;
    answers_are_stored_and_serve_one_step(notes)?;
    notes.faults.iter().try_for_each(|(rule, detail)| ensure(false, rule, detail))?;
    processes_end_for_a_reason(case, notes)
}

fn once_steps_act_once(notes: &Notes) -> Verdict {
    let acts = || notes.ledger().filter(|(it, visit)| it.acted && visit.once.is_some());
    acts().try_for_each(|(_, visit)| {
        let count = acts().filter(|other| other.1.once == visit.once).count();
        ensure(count == 1, "a once step acts once", visit)
    })
}

fn answers_are_stored_and_serve_one_step(notes: &Notes) -> Verdict {
    for (number, visit) in notes.visits.iter().enumerate() {
        let Some(value) = visit.value() else { continue };
        let own = notes.executions.iter().rfind(|it| it.visit == number);
        if visit.kind() == Kind::NoCache {
            ensure(own.is_some(), "a no_cache step always executes", visit)?;
        } else if let Some(own) = own.filter(|it| it.succeeded() && it.token == value) {
            let stored = own.stored.is_some_and(|it| it.0 < visit.ended_at);
            ensure(stored, "a result is stored before it is seen", visit)?;
        }
        if value.starts_with('#') && visit.once.is_none() {
            let same = |it: &&Visit| it.pass == visit.pass && it.value() == Some(value);
            let count = notes.visits.iter().filter(same).count();
            // After damage a person may give one result to each of several identical steps.
            let given = notes.rulings.iter().filter(|it| {
                matches!(it.question, QuestionKind::InDoubt { .. })
                    && it.decision == Decision::Answer(value.into())
            });
            ensure(
                count <= 1 + given.count() || may_keep(notes, u64::MAX),
                "one answer serves one step",
                visit,
            )?;
        }
    }
    Ok(())
}

fn processes_end_for_a_reason(case: &Case, notes: &Notes) -> Verdict {
    use ErrorKind::*;
    for (number, process) in notes.processes.iter().enumerate() {
        let Some(result) = &process.result else { continue };
        let last = notes.passes.iter().rfind(|it| it.process <= number);
        let expected = match result {
            Err((Waiting, _)) => true,
            Err((Store, _)) => process.cut == Some(Cut::Fault),
            Err((Stopped | Interrupted, _)) => process.cut.is_some(),
            // The stop came while the run was being taken.
            Err((Conflict, _)) => process.cut == Some(Cut::Stop),
            Err((Budget, _)) => case.cap.is_some(),
            // The last pass may be that of a fork which was left aside.
            _ if case.revised => notes.passes.iter().any(|it| it.result.as_ref() == Some(result)),
            _ => last.is_some_and(|it| it.result.as_ref() == Some(result)),
        };
        let detail = format_args!("process {number} gave {result:?}");
        ensure(expected, "a run gives what its workflow returned", detail)?;
    }
    Ok(())
}

/// Whether the run that comes to `visit` has `earlier` in its past, which a fork left aside is not.
fn follows(notes: &Notes, visit: &Visit, earlier: &Visit) -> bool {
    notes.process(earlier).start != Start::ForkAside
        || notes.passes[earlier.pass].process == notes.passes[visit.pass].process
}

fn is_damaged(notes: &Notes, at: u64) -> bool {
    notes.executions.iter().any(|it| it.damaged_at.is_some_and(|damaged| damaged < at))
}

/// Whether a person has said by the moment `at` that some step is to be kept.
fn may_keep(notes: &Notes, at: u64) -> bool {
    let mut processes = notes.processes.iter().filter(|it| it.at < at);
    processes.any(|it| matches!(it.start, Start::KeepAll | Start::KeepChanged))
        || notes.rulings.iter().any(|it| it.at < at && it.decision == Decision::Keep)
}

/// Whether a question is the one that this gate asks.
fn is_about(question: &QuestionKind, gate: &Visit) -> bool {
    match question {
        QuestionKind::Approval { action, .. } => {
            gate.kind() == Kind::Approve && *action == gate.text
        }
        QuestionKind::Answer { question, .. } | QuestionKind::Message { name: question } => {
            gate.kind() == Kind::Ask && *question == gate.text
        }
        _ => false,
    }
}

/// A gate gets only what a person said to its own question, or a timeout if it has one.
fn check_decision(notes: &Notes, gate: &Visit) -> Verdict {
    let holds = match &gate.outcome {
        None | Some(Err((ErrorKind::Timeout, _))) => true,
        _ => notes.rulings.iter().any(|it| gate.got(&it.by) && is_about(&it.question, gate)),
    };
    ensure(
        holds || may_keep(notes, gate.ended_at),
        "a gate gets the decision on its own question",
        gate,
    )
}
