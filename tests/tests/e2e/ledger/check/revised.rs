//! What holds through edits, forks, damage and retries, as long as nobody says "redo".

use super::{Verdict, check_decision, ensure, follows, is_about, is_damaged, may_keep};
use crate::ledger::case::{Case, EditsIn, Kind};
use crate::ledger::notes::{Execution, Notes, Visit};
use std::collections::{HashMap, HashSet};
use workflow_runtime::{Decision, ErrorKind, QuestionKind};

pub fn check(case: &Case, notes: &Notes) -> Verdict {
    for (it, visit) in notes.ledger() {
        // Only the tools have effects, so a damaged last answer may simply be asked for again.
        if it.went_on && is_damaged(notes, it.at) {
            continue;
        }
        if matches!(visit.kind(), Kind::Write | Kind::Emit) {
            is_no_repeat(notes, it, visit)?;
        }
        // A revision may publish new values wherever it comes to them.
        if visit.kind().writes() || (visit.kind() == Kind::Emit && !is_revised(case, notes, visit))
        {
            passes_over_no_effect(notes, it, visit)?;
            passes_over_no_tool(notes, it, visit)?;
        }
        if visit.kind() == Kind::Pure && case.edits_in != EditsIn::Nothing {
            is_no_waste(notes, visit)?;
        }
        changes_nothing_under_an_effect(case, notes, it, visit)?;
    }
    for visit in &notes.visits {
        match visit.kind() {
            Kind::Approve | Kind::Ask => {
                check_decision(notes, visit)?;
                is_decided_once(notes, visit)?;
            }
            kind if kind.works() && kind != Kind::NoCache => has_its_own_answer(notes, visit)?,
            _ => {}
        }
    }
    answers_follow_their_questions(notes)?;
    only_an_edit_raises_questions(notes)?;
    damage_is_reported(notes)
}

/// The completed executions that the run had when it came to `visit`.
fn past<'n>(
    notes: &'n Notes,
    visit: &'n Visit,
) -> impl Iterator<Item = (&'n Execution, &'n Visit)> {
    notes.ledger().filter(move |(it, by)| {
        by.pass < visit.pass && notes.completed(it) && follows(notes, visit, by)
    })
}

/// Whether a person may have forked the run, given it new input or resumed it after it completed.
fn is_revised(case: &Case, notes: &Notes, visit: &Visit) -> bool {
    let mut earlier = notes.processes.iter().filter(|it| it.at < visit.at);
    case.edits_in == EditsIn::Input || earlier.any(|it| it.after_return || it.start.is_fork())
}

/// Identical steps cannot be told apart, so they are counted: a request may complete as often as
/// the program has had a use for it, at each site in whichever pass had most.
fn is_no_repeat(notes: &Notes, execution: &Execution, visit: &Visit) -> Verdict {
    let same = |it: &Visit| it.request() == visit.request() && follows(notes, visit, it);
    let is_asked_again = |it: &Execution| it.conversation.is_some() && it.damaged_at.is_some();
    let done = notes.ledger().filter(|(it, by)| {
        it.at < execution.at && notes.completed(it) && same(by) && !is_asked_again(it)
    });
    let mut uses = HashMap::<_, HashMap<_, usize>>::new();
    for it in notes.visits.iter().filter(|it| it.pass <= visit.pass && same(it)) {
        if !it.failed() || it.at == visit.at {
            *uses.entry(&it.place.site).or_default().entry(it.pass).or_default() += 1;
        }
    }
    let mut uses: usize = uses.values().filter_map(|by_pass| by_pass.values().max()).sum();
    // A loser's code does not run again, so no one pass has all the uses of a race in a loop or a list.
    let raced =
        notes.visits.iter().filter(|it| it.pass <= visit.pass && it.place.raced && same(it));
    // And a race that replays for another item brings its losers along, which no pass visits there.
    let mut racers = HashMap::<_, HashSet<_>>::new();
    for name in raced.map(|it| &it.place.name) {
        racers.entry(name.rsplit_once('[').map(|it| it.0)).or_default().insert(name);
    }
    uses = uses.max(racers.len() * racers.values().map(HashSet::len).max().unwrap_or(0));
    ensure(done.count() < uses, "a completed effect is not repeated", visit)
}

/// Nor is it repeated in another form, as by paying by wire what was paid by card.
fn passes_over_no_effect(notes: &Notes, execution: &Execution, visit: &Visit) -> Verdict {
    // An idempotent step that a crash has cut off is no new effect.
    let was_cut_off = |it: &Visit| {
        (it.pass < visit.pass && it.once == visit.once && it.outcome.is_none())
            && notes.process(it).cut.is_some()
    };
    if visit.kind() == Kind::Idempotent && notes.visits.iter().any(was_cut_off) {
        return Ok(());
    }
    let passed = past(notes, visit).find(|(it, by)| {
        let takes = |other: &&Visit| other.got(&it.token) && other.at != by.at;
        let is_elsewhere = |other: &Visit| other.place.branch != visit.place.branch;
        let mut takers = notes.visits.iter().filter(takes);
        by.kind().writes()
            && !is_elsewhere(by)
            && it.damaged_at.is_none()
            && !takers.any(|it| is_elsewhere(it) || (it.pass == visit.pass && it.at < visit.at))
    });
    may_pass_over(notes, execution, visit, passed.map(|it| &it.0.token))
}

/// What an agent's tools have done counts, even if the agent has not ended.
fn passes_over_no_tool(notes: &Notes, execution: &Execution, visit: &Visit) -> Verdict {
    let is_elsewhere = |other: &Visit| other.place.branch != visit.place.branch;
    let begun = notes.ledger().filter(|(it, by)| !it.went_on && by.pass < visit.pass);
    let mut begun = begun.filter(|(_, by)| !is_elsewhere(by) && follows(notes, visit, by));
    let passed = begun.find(|(it, by)| {
        let Some(first) = &it.conversation else { return false };
        let tries = || notes.ledger().filter(|own| own.0.conversation == it.conversation);
        let takes = |other: &&Visit| {
            let is_late = matches!(other.outcome, Some(Err((ErrorKind::Timeout, _))));
            (is_late && other.request() == by.request())
                || tries().any(|(own, by)| by.at == other.at || other.got(&own.token))
        };
        let is_past = |it: &Execution| it.at < visit.at && follows(notes, visit, notes.visit(it));
        let mut takers = notes.visits.iter().filter(takes);
        notes.effects_in(first).any(is_past)
            && !is_damaged(notes, execution.at)
            && !takers.any(|it| is_elsewhere(it) || (it.pass == visit.pass && it.at <= visit.at))
    });
    may_pass_over(notes, execution, visit, passed.and_then(|it| it.0.conversation.as_ref()))
}

fn may_pass_over(
    notes: &Notes,
    execution: &Execution,
    visit: &Visit,
    passed: Option<&String>,
) -> Verdict {
    let holds = passed.is_none()
        || visit.place.patched
        || may_keep(notes, execution.at)
        || is_redone(notes, execution.at);
    let detail = format_args!("{visit} passes over {passed:?}");
    ensure(holds, "no new effect goes ahead of an unreached one unasked", detail)
}

/// Whether a person has had a step, as opposed to a tool call, executed by the moment `at`.
fn is_redone(notes: &Notes, at: u64) -> bool {
    let mut rulings = notes.rulings.iter().filter(|it| it.at < at && it.decision == Decision::Redo);
    rulings.any(|it| notes.call_in(&it.question).is_none())
}

/// A step on whose outcome an effect rests does not execute again, even with other instructions.
/// Only a success may, after an edit: when a person revises the run or has a step redone, or if it reads and now comes
/// after that effect.
fn changes_nothing_under_an_effect(
    case: &Case,
    notes: &Notes,
    execution: &Execution,
    visit: &Visit,
) -> Verdict {
    if visit.kind() == Kind::NoCache || is_damaged(notes, execution.at) {
        return Ok(());
    }
    let same = |it: &Visit| it.place.name == visit.place.name && it.request() == visit.request();
    let earlier = notes.ledger().rfind(|(it, by)| {
        by.pass < visit.pass && same(by) && by.got(&it.token) && follows(notes, visit, by)
    });
    let Some((earlier, by)) = earlier else { return Ok(()) };
    let takers = || notes.visits.iter().filter(|it| it.got(&earlier.token));
    let rests = |on: &Visit| {
        // A `once` step that is given its twin's result does nothing itself.
        let acted = |it: &Visit| notes.ledger().any(|(own, by)| by.at == it.at && own.acted);
        // New input voids an approval that no step has used. A step that has is an effect itself.
        let is_void = |gate: &Visit| {
            case.edits_in == EditsIn::Input
                && gate.kind() == Kind::Approve
                && notes.process(gate).edition < notes.process(visit).edition
        };
        let is_decided = |it: &Visit| it.kind().is_gate() && !is_void(it);
        let is_effect = |it: &Visit| {
            (it.value().is_some() && (is_decided(it) || acted(it))) || notes.has_used_a_tool(it)
        };
        on.pass < visit.pass
            && follows(notes, visit, on)
            && notes.visits.iter().any(|it| is_effect(it) && it.is_after(on))
    };

    // An edit has moved it behind an effect that followed it, which has changed what there is to read.
    let is_overtaken = visit.kind() == Kind::Read
        && notes.ledger().any(|(effect, own)| {
            let is_before = |it: &Visit| it.got(&effect.token) && visit.is_after(it);
            own.kind().is_effect() && own.is_after(by) && notes.visits.iter().any(is_before)
        });
    let is_redone = is_redone(notes, visit.at);
    let may_execute = !by.failed() && (is_revised(case, notes, visit) || is_redone || is_overtaken);
    let may_change =
        notes.process(visit).edition > 0 && (may_execute || may_keep(notes, execution.at));
    let holds = may_change || !takers().all(same) || !takers().any(rests);
    ensure(holds, "an outcome on which an effect rests is final", visit)
}

/// After an edit that the runtime is told of, no pure answer goes unused while its like is paid for.
fn is_no_waste(notes: &Notes, visit: &Visit) -> Verdict {
    let process = notes.process(visit);
    // An answer may be meant for a step that the pass never came to.
    let is_whole = process.cut.is_none()
        && !matches!(process.result, Some(Err((ErrorKind::Budget | ErrorKind::Waiting, _))))
        && notes.passes[visit.pass].result.is_some();
    let pass = || notes.visits.iter().filter(|it| it.pass == visit.pass);
    let spare = past(notes, visit).find(|(it, by)| {
        (by.request(), by.step.definition) == (visit.request(), visit.step.definition)
            && notes.process(by).edition < process.edition
            && it.damaged_at.is_none()
            // The call's result stands for the steps of a workflow that was a tool.
            && !(by.place.nested || visit.place.nested)
            // What a race's loser was told stays with the race.
            && !by.place.raced
            // One that the edited code has used is kept for that step.
            && !notes.visits.iter().any(|v| v.got(&it.token) && notes.process(v).edition == process.edition)
            && !pass().any(|other| other.got(&it.token) || other.outcome.is_none())
    });
    let detail = format_args!("{visit} could have had {:?}", spare.map(|it| &it.0.token));
    // A person who has a failure tried again wants that very step executed.
    let is_retried = notes
        .visits
        .iter()
        .any(|it| it.pass < visit.pass && it.place.name == visit.place.name && it.failed());
    ensure(!is_whole || is_retried || spare.is_none(), "pure answers survive edits", detail)
}

fn has_its_own_answer(notes: &Notes, visit: &Visit) -> Verdict {
    let Some(value) = visit.value() else { return Ok(()) };
    let rule = "no step gets the answer to other arguments unless it is kept";
    let Some((_, by)) = notes.ledger().find(|(it, _)| it.token == value) else {
        return ensure(false, rule, visit);
    };
    let is_own = by.request() == visit.request() || (by.once.is_some() && by.once == visit.once);
    ensure(is_own || may_keep(notes, visit.ended_at), rule, visit)?;

    let is_stale = by.step.definition != visit.step.definition
        || (visit.kind() == Kind::Read && by.history != visit.history);
    let may_rest = |it: &Visit| it.kind().is_effect() && it.at >= by.at && it.pass < visit.pass;
    let holds = !is_stale || notes.visits.iter().any(may_rest);
    ensure(holds, "an edit applies to the steps that no effect follows", visit)
}

/// No retry or fork reopens a gate, not even one that has timed out.
fn is_decided_once(notes: &Notes, gate: &Visit) -> Verdict {
    let differs = |it: &Visit| {
        (&it.place.name, &it.text) == (&gate.place.name, &gate.text)
            && it.pass < gate.pass
            && follows(notes, gate, it)
            && it.outcome.is_some()
            && it.outcome != gate.outcome
    };
    let is_open = gate.outcome.is_none() || gate.place.raced;
    let may_differ = is_open || notes.process(gate).edition > 0 || is_damaged(notes, gate.at);
    ensure(may_differ || !notes.visits.iter().any(differs), "a gate is decided once", gate)
}

/// Where one gate asks a question both before and after a decision, it gets that decision.
fn answers_follow_their_questions(notes: &Notes) -> Verdict {
    for ruling in notes.rulings.iter().filter(|it| it.accepted) {
        let Some(after) = notes.passes.iter().position(|it| it.at > ruling.at) else { continue };
        let only_gate = |pass: usize| {
            let gates = notes.visits.iter().filter(|it| it.pass == pass);
            let mut gates = gates.filter(|it| is_about(&ruling.question, it));
            gates.next().filter(|it| gates.next().is_none() && it.kind() == Kind::Ask)
        };
        let Some((asked, gate)) = only_gate(after - 1).zip(only_gate(after)) else { continue };
        let (before, process) = (notes.process(asked), notes.process(gate));
        // A fork asks its open questions afresh.
        let mut between =
            notes.processes.iter().filter(|it| (before.at..=process.at).contains(&it.at));
        let is_plain = !between.any(|it| it.start.is_fork())
            && before.cut.is_none()
            && process.cut.is_none()
            && !matches!(process.result, Some(Err((ErrorKind::Budget, _))))
            && (&asked.place.name, &asked.place.branch) == (&gate.place.name, &gate.place.branch)
            && asked.outcome.is_none()
            && !gate.place.raced;
        // Another gate may have left a question with the same words open.
        let mut alike = notes
            .rulings
            .iter()
            .filter(|it| (asked.at..gate.at).contains(&it.at) && it.question == ruling.question);
        ensure(
            !is_plain || alike.any(|it| gate.got(&it.by)),
            "an answer follows its question",
            gate,
        )?;
    }
    Ok(())
}

/// A retry or a fork changes only what no effect rests on, so it has nothing to ask about.
fn only_an_edit_raises_questions(notes: &Notes) -> Verdict {
    use QuestionKind::*;
    notes.asked.iter().try_for_each(|asked| {
        let kind = &asked.question.kind;
        let is_edited = notes.processes.iter().any(|it| it.at < asked.at && it.edition > 0);
        let is_usual =
            matches!(kind, Approval { .. } | Answer { .. } | Message { .. } | InDoubt { .. });
        let holds = is_usual || is_edited || is_damaged(notes, asked.at);
        ensure(holds, "without an edit, nobody is asked to keep a step", kind)
    })
}

fn damage_is_reported(notes: &Notes) -> Verdict {
    notes.passes.iter().map(|it| &notes.processes[it.process]).try_for_each(|it| {
        ensure(!it.damaged || it.saw_damage || it.cut.is_some(), "damage is reported", "it was not")
    })
}
