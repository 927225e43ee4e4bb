//! What holds inside an agent that calls tools, whatever is done to its run.

use super::{Verdict, ensure, follows, is_damaged, may_keep};
use crate::ledger::case::{Case, Cut, EditsIn, Kind, Tool};
use crate::ledger::loops::CUT_OFF;
use crate::ledger::notes::{Asked, Call, Execution, Fate, Heard, Notes, Ruling, Turn, Use, Visit};
use std::collections::HashMap;
use workflow_runtime::{Decision, ErrorKind, QuestionKind};

pub fn check(case: &Case, notes: &Notes) -> Verdict {
    for it in &notes.uses {
        is_no_repeat(notes, it)?;
        has_its_approval(notes, it)?;
    }
    calls_have_their_own_idempotency_keys(notes)?;
    for turn in &notes.turns {
        is_not_paid_twice(notes, turn)?;
        starts_over_for_a_reason(case, notes, turn)?;
    }
    notes.heard.iter().try_for_each(|it| is_final_and_true(notes, it))?;
    notes.ledger().try_for_each(|(it, visit)| goes_on_with_its_own(notes, it, visit))?;
    notes.visits.iter().try_for_each(|it| times_out_for_a_reason(notes, it))?;
    notes.asked.iter().try_for_each(|it| has_a_cause(case, notes, it))
}

/// The executions of this very call that the run had by the moment `at`.
fn uses_before<'n>(
    notes: &'n Notes,
    visit: &'n Visit,
    call: &'n Call,
    at: u64,
) -> impl DoubleEndedIterator<Item = &'n Execution> + Clone {
    let uses = notes.uses.iter().filter(move |it| it.call.id == call.id).map(|it| &it.work);
    uses.filter(move |it| it.at < at && follows(notes, visit, notes.visit(it)))
}

fn is_no_repeat(notes: &Notes, Use { work, call }: &Use) -> Verdict {
    let visit = notes.visit(work);
    let detail = format_args!("{call} of {visit}");
    let twins = notes.uses.iter().filter(|it| it.work.acted && it.call.once == call.once);
    ensure(call.once.is_none() || twins.count() <= 1, "a once tool acts once", detail)?;

    let mut earlier = uses_before(notes, visit, call, work.at);
    let is_heard = |it: &Heard| {
        it.call.id == call.id && it.at < work.at && follows(notes, visit, &notes.visits[it.visit])
    };
    let has_ended =
        earlier.clone().any(|it| notes.completed(it)) || notes.heard.iter().any(is_heard);
    ensure(!has_ended, "a tool call that has ended is not made again", detail)?;
    let has_acted = work.acted && earlier.clone().any(|it| it.acted);
    ensure(!has_acted, "a tool call acts once", detail)?;

    let Some(previous) = earlier.next_back() else { return Ok(()) };
    // Another call with its `once` key may have been the one that heard that nothing had happened.
    let allows = |it: &Ruling| {
        (previous.at..work.at).contains(&it.at)
            && call.is_doubted_in(&it.question)
            && (it.decision == Decision::Redo || call.once.is_some())
    };
    let may =
        call.tool == Tool::Read || call.tool.is_idempotent() || notes.rulings.iter().any(allows);
    ensure(may, "a call that was cut off is made again only if that is safe", detail)
}

fn has_its_approval(notes: &Notes, Use { work, call }: &Use) -> Verdict {
    let visit = notes.visit(work);
    let since = uses_before(notes, visit, call, work.at).next_back().map_or(0, |it| it.at);
    let approves = |it: &Ruling| {
        (since..work.at).contains(&it.at)
            && it.decision == Decision::Approve
            && call.is_approved_in(&it.question)
    };
    let holds = !call.tool.is_approved() || notes.rulings.iter().any(approves);
    ensure(holds, "each execution of a tool has an approval of its own", call)
}

fn calls_have_their_own_idempotency_keys(notes: &Notes) -> Verdict {
    let (mut keys, mut effects) = (HashMap::new(), HashMap::new());
    notes.uses.iter().filter(|it| it.call.tool != Tool::Read).try_for_each(|Use { work, call }| {
        let (key, effect) = (&work.idempotency_key, call.once.as_ref().unwrap_or(&call.id));
        let holds = *keys.entry(effect).or_insert(key) == key
            && *effects.entry(key).or_insert(effect) == effect
            && notes.executions.iter().all(|it| it.idempotency_key != *key);
        ensure(holds, "a tool call has one idempotency key, which nothing else has", call)
    })
}

/// The turns with calls that the run had recorded when it asked for `turn`.
fn recorded<'n>(notes: &'n Notes, turn: &'n Turn) -> impl Iterator<Item = (&'n Turn, &'n Visit)> {
    let all = notes.turns.iter().map(|it| (it, notes.visit(&it.work)));
    all.filter(move |(it, by)| {
        !it.calls.is_empty()
            && it.work.at < turn.work.at
            && notes.completed(&it.work)
            && follows(notes, notes.visit(&turn.work), by)
    })
}

fn is_not_paid_twice(notes: &Notes, turn: &Turn) -> Verdict {
    let holds =
        turn.earlier.is_empty() || !recorded(notes, turn).any(|it| it.0.earlier == turn.earlier);
    ensure(holds, "no recorded turn is paid for twice", notes.visit(&turn.work))
}

fn starts_over_for_a_reason(case: &Case, notes: &Notes, turn: &Turn) -> Verdict {
    if !turn.earlier.is_empty() {
        return Ok(());
    }
    let visit = notes.visit(&turn.work);
    let begun = || {
        let firsts = recorded(notes, turn).filter(|it| it.0.earlier.is_empty());
        firsts.filter(|it| it.1.request() == visit.request())
    };
    // A step that has been tried again may have changed what there is to read.
    let is_changed = |it: &Visit| {
        let differs = |old: &Visit| {
            old.place.name == it.place.name && old.outcome.is_some() && old.outcome != it.outcome
        };
        it.at < visit.at
            && it.place.name != visit.place.name
            && it.outcome.is_some()
            && notes.visits.iter().any(|old| old.at < it.at && differs(old))
    };
    let holds = !begun().any(|it| it.1.place.name == visit.place.name)
        || notes.process(visit).edition > 0
        || is_damaged(notes, turn.work.at)
        || notes.visits.iter().any(is_changed);
    ensure(holds, "an agent that has not changed does not start over", visit)?;

    // Identical agents cannot be told apart, so they are counted, as identical steps are.
    let mut uses = HashMap::<_, HashMap<_, usize>>::new();
    for it in notes.visits.iter().filter(|it| it.pass <= visit.pass) {
        if it.request() == visit.request() && follows(notes, visit, it) {
            *uses.entry(&it.place.site).or_default().entry(it.pass).or_default() += 1;
        }
    }
    let uses: usize = uses.values().filter_map(|by_pass| by_pass.values().max()).sum();
    let has_acted = |first: &Turn| {
        let mut effects = notes.effects_in(&first.work.token);
        effects.any(|it| it.at < turn.work.at && follows(notes, visit, notes.visit(it)))
    };
    // A person may have given its conversation to another step.
    let is_given = |first: &Turn| {
        let mut others = notes.ledger().filter(|it| it.1.request() != visit.request());
        others.any(|(it, by)| {
            it.at < turn.work.at && by.at > first.work.at && by.step.agent && may_keep(notes, it.at)
        })
    };
    let acted = begun().filter(|it| has_acted(it.0) && !is_given(it.0)).count();
    ensure(acted < uses, "an agent that has acted does not start over", visit)?;

    // A fork, new input or the end of a race withdraws its question.
    let is_plain = |it: &Visit| !notes.process(it).start.is_fork() && !it.place.raced;
    let may_go_on = is_plain(visit) && case.edits_in != EditsIn::Input;
    let was_waiting = |first: &Turn| {
        let is_own = |it: &Execution| it.conversation.as_ref() == Some(&first.work.token);
        let is_asked = |it: &Asked| {
            let Some(call) = notes.call_in(&it.question.kind) else { return false };
            notes.turn_of(call).conversation() == first.work.token
                && it.at < turn.work.at
                && !notes.rulings.iter().any(|it| it.at < turn.work.at && call.is_in(&it.question))
        };
        notes.ledger().any(|(it, by)| {
            let has_waited = matches!(notes.process(by).result, Some(Err((ErrorKind::Waiting, _))));
            is_own(it) && by.pass + 1 == visit.pass && has_waited && is_plain(by)
        }) && notes.asked.iter().any(is_asked)
    };
    let waiting = begun().filter(|it| may_go_on && was_waiting(it.0) && !is_given(it.0)).count();
    ensure(waiting < uses, "an agent that waits for a person does not start over", visit)
}

fn is_final_and_true(notes: &Notes, Heard { at, visit, call, outcome }: &Heard) -> Verdict {
    let visit = &notes.visits[*visit];
    let detail = format_args!("{call} of {visit} gives {outcome:?}");
    let is_earlier = |it: &&Heard| {
        it.call.id == call.id && it.at < *at && follows(notes, visit, &notes.visits[it.visit])
    };
    if let Some(earlier) = notes.heard.iter().find(is_earlier) {
        return ensure(earlier.outcome == *outcome, "what a model has heard is final", detail);
    }
    let mut own = uses_before(notes, visit, call, *at);
    let is_shared = |it: &&Use| call.once.is_some() && it.call.once == call.once;
    let shared = notes.uses.iter().filter(is_shared).map(|it| &it.work);
    let says = |text: &str| {
        notes.rulings.iter().any(|it| text.contains(&it.by) && call.is_in(&it.question))
    };
    let is_true = match (call.tool, outcome) {
        (Tool::Workflow, _) => {
            notes.returns.iter().any(|it| it.0 == call.id && it.1 == *outcome)
                || matches!(outcome, Err((ErrorKind::Timeout, _)))
        }
        // To keep a call that is in doubt is to say that it has happened, with no result.
        (_, Ok(text)) if text.is_empty() => may_keep(notes, *at),
        (Tool::Local, Ok(text)) if text == CUT_OFF => !own.any(|it| notes.completed(it)),
        (Tool::Read, Ok(value)) => own.next_back().is_some_and(|it| it.token == *value),
        // Forks share an idempotency key, and with it the service's first answer.
        (tool, Ok(value)) if tool.is_idempotent() && call.once.is_none() => {
            notes.uses.iter().any(|it| it.call.id == call.id && it.work.token == *value)
        }
        (_, Ok(value)) => own.chain(shared).any(|it| it.acted && it.token == *value),
        (_, Err((kind, message))) => {
            !own.clone().any(|it| it.acted)
                && (*kind == ErrorKind::Timeout
                    || says(message)
                    || own.any(|it| message.contains(&it.token)))
        }
    };
    ensure(is_true, "a model hears what the ledger has for its call", detail)
}

fn goes_on_with_its_own(notes: &Notes, execution: &Execution, visit: &Visit) -> Verdict {
    let Some(conversation) = execution.conversation.as_ref() else { return Ok(()) };
    let others = || notes.ledger().filter(|it| it.0.conversation.as_ref() == Some(conversation));
    let is_shared = others().any(|(_, by)| by.pass == visit.pass && by.at != visit.at);
    ensure(!is_shared, "one conversation serves one step", visit)?;

    let Some((_, first)) = others().next() else { return Ok(()) };
    let is_kept = may_keep(notes, execution.at);
    let rule = "no agent goes on from the turns for another goal unless it is kept";
    ensure(first.request() == visit.request() || is_kept, rule, visit)?;
    let is_stale = visit.kind() == Kind::Read && first.step.definition != visit.step.definition;
    ensure(!is_stale || is_kept, "an edit applies to an agent that has only read", visit)
}

/// Waiting for a person, a permit or a workflow takes none of an agent's time.
fn times_out_for_a_reason(notes: &Notes, visit: &Visit) -> Verdict {
    let is_late = matches!(visit.outcome, Some(Err((ErrorKind::Timeout, _))));
    if !is_late || !visit.step.has_tools() || visit.step.deadline {
        return Ok(());
    }
    let mut all = notes.turns.iter().map(|it| &it.work).chain(notes.uses.iter().map(|it| &it.work));
    let is_alike = |it: &Visit| it.step.has_tools() && it.text == visit.text;
    let has_hung = all.any(|it| it.fate == Fate::Hangs && is_alike(notes.visit(it)));
    let is_twin = notes.visits.iter().any(|it| is_alike(it) && it.step.deadline);
    let holds = has_hung || is_twin || may_keep(notes, visit.ended_at);
    ensure(holds, "an agent times out only if its own work takes too long", visit)
}

fn has_a_cause(case: &Case, notes: &Notes, Asked { at, question }: &Asked) -> Verdict {
    let kind = &question.kind;
    let Some(call) = notes.call_in(kind) else { return Ok(()) };
    let processes = || notes.processes.iter().filter(|it| it.at < *at);
    let cuts = processes().filter(|it| it.cut.is_some_and(|cut| cut != Cut::Drain)).count();
    let is_same = |it: &Call| it.id == call.id || (it.once.is_some() && it.once == call.once);
    let tries = || notes.uses.iter().filter(|it| is_same(&it.call) && it.work.at < *at);
    let has_cause = match kind {
        QuestionKind::Approval { .. } => {
            let times = notes.asked.iter().filter(|it| it.at <= *at && it.question.kind == *kind);
            // A fork asks its open questions afresh, and new input voids them.
            let forks = processes().filter(|it| it.start.is_fork()).count();
            let edition = processes().map(|it| it.edition as usize).max().unwrap_or(0);
            let forks = forks + if case.edits_in == EditsIn::Input { edition } else { 0 };
            // So does the end of a race, and a pass that an edit or damage keeps from coming to the agent.
            let turn = notes.turn_of(call);
            let is_raced = notes.visit(&turn.work).place.raced;
            let is_own = |it: &Execution| it.conversation.as_deref() == Some(turn.conversation());
            let passes = notes.passes.iter().enumerate().filter(|(number, pass)| {
                (turn.work.at..*at).contains(&pass.at)
                    && (notes.processes[pass.process].edition > 0 || is_damaged(notes, pass.at))
                    && !notes.ledger().any(|(it, by)| by.pass == *number && is_own(it))
            });
            let may_ask = times.count() <= 1 + cuts + forks + passes.count() + tries().count();
            call.tool.is_approved() && (may_ask || (case.revised && is_raced))
        }
        _ if is_damaged(notes, *at) => true,
        _ => {
            let is_unknown = |it: &Execution| match it.fate {
                Fate::Succeeds | Fate::Refuses | Fate::RefusesForGood => {
                    !it.returned && notes.visit(it).step.deadline
                }
                _ => true,
            };
            // An idempotent call goes on by itself, unless it then fails, its agent's time runs out
            // first, or a fork has begun it.
            let is_late = |it: &Use| it.work.at < *at && it.work.fate == Fate::Hangs;
            let may_ask = !call.tool.is_idempotent()
                || (notes.uses.iter().any(is_late) && format!("{kind}").contains("timed out"))
                || tries().any(|it| it.work.fate != Fate::Succeeds)
                || (case.revised && call.once.is_some());
            let has_ended = |it: &Use| {
                notes.completed(&it.work) && !notes.process(notes.visit(&it.work)).start.is_fork()
            };
            !matches!(call.tool, Tool::Read | Tool::Local | Tool::Workflow)
                && !tries().any(has_ended)
                && (tries().any(|it| is_unknown(&it.work)) || (cuts > 0 && may_ask))
        }
    };
    ensure(has_cause, "a person is asked about a call only for an approval or a doubt", kind)
}
