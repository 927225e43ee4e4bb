//! The replay rules. The first in [`RULES`] that has a verdict for a step decides.
//!
//! An *effect* is what the world may have seen: a step that writes, an `emit`, a person's decision.
//! It *rests on* every outcome before it on its path. Those outcomes, and the effect itself, are
//! *final*: no edit changes them until the run is revised by a fork, new input or a resume after it
//! has completed. Even then a step that has written, or a failure that an effect rests on, stays.

use super::node::{Node, State};
use super::verdicts::{accept_or_halt, ask_rerun, halt};
use super::{Elsewhere, Execute, Once, Replay, Unusable, Verdict, Wait, Wanted};
use crate::record::{Class, Entry};
use crate::types::{Error, Why};

/// `own` is the index of the recorded outcome that [`matching`](super::matching) has found for the
/// step: one with its request, or a final one with its arguments, wherever an edit has moved it.
type Rule = fn(&mut Replay, &mut Wanted<'_>, own: Option<usize>) -> Option<Verdict>;

const RULES: [Rule; 13] = [
    a_redo_executes,
    a_failure_stands,
    an_agent_goes_on,
    no_cache_executes,
    once_is_once,
    doubt_waits,
    a_writer_after_a_replaced_effect_waits,
    a_completed_step_replays,
    another_runs_once_step_waits,
    a_redo_that_was_cut_off_executes,
    damage_is_doubt,
    changed_arguments_wait,
    a_new_effect_waits_for_unreached_ones,
];

/// No edit changes or moves what a model has asked for, so a tool call needs only these.
const CALL_RULES: [Rule; 5] =
    [a_call_replays, once_is_once, doubt_waits, another_runs_once_step_waits, damage_is_doubt];

impl Replay {
    pub fn resolve(&mut self, wanted: &mut Wanted<'_>) -> Verdict {
        let (rules, own) = match wanted.step.call() {
            Some(_) => (&CALL_RULES[..], None),
            None => match self.find(wanted) {
                Ok(own) => (&RULES[..], own),
                Err(wait) => return Verdict::Wait(wait),
            },
        };
        let verdict = rules.iter().find_map(|rule| rule(self, wanted, own));
        verdict.unwrap_or_else(|| {
            let why = self.why(wanted.step);
            self.execute(wanted, why, None)
        })
    }
}

/// A person has named the step, or with `--redo changed` all that an edit would keep.
fn a_redo_executes(it: &mut Replay, wanted: &mut Wanted, own: Option<usize>) -> Option<Verdict> {
    let node = it.node(own?);
    let is_kept = node.place.request != wanted.step.place.request || node.kept_by_person;
    let is_ordered = it.is_named(wanted, own?, node.class == Class::Once && node.is_completed())
        || (it.orders.redo_changed && is_kept && node.class != Class::Once);
    let (own, has_failed) = (own.filter(|_| is_ordered)?, node.state == State::Failed);
    // The redo of a refused try must not repeat a later try of its `once` key.
    let later = has_failed
        .then(|| once_is_once(it, wanted, None).or_else(|| doubt_waits(it, wanted, None)));
    Some(match later.flatten() {
        Some(verdict) => {
            it.retire(own);
            verdict
        }
        None => it.execute_instead(wanted, own, Why::Redo),
    })
}

/// The workflow may have acted on a failure, so it replays. Those that a resume is to try again
/// were [retired](super::retry) before the attempt began, and are nobody's own.
fn a_failure_stands(it: &mut Replay, wanted: &mut Wanted, own: Option<usize>) -> Option<Verdict> {
    let failure = own.filter(|&index| it.node(index).state == State::Failed)?;
    it.reuse(wanted, failure, None)
}

/// An agent that was cut off, or whose failure is tried again, starts from its last recorded turn.
/// Only a redo of its key has it start over.
fn an_agent_goes_on(it: &mut Replay, wanted: &mut Wanted, own: Option<usize>) -> Option<Verdict> {
    if own.is_some() || wanted.has_session {
        return None;
    }
    let session = match it.find_session(wanted) {
        Ok(session) => session?,
        Err(wait) => return Some(Verdict::Wait(wait)),
    };
    // Its next calls are new effects, so it waits as a new step would for one that it used to follow.
    let acts = wanted.step.class.writes() && !wanted.has_lost;
    let unreached = acts.then(|| it.find_unreached(wanted, it.node(session).id)).flatten();
    // If its outcome is damaged, the effects since may be those that followed it.
    let began = it.node(session).id;
    let end = if it.history.unreadable.last() > Some(&began) { began } else { u64::MAX };
    let counts = |&index: &usize| (wanted.position.patched + 1..end).contains(&it.node(index).id);
    if let Some(earlier) = unreached.filter(counts) {
        match it.consult_once_settled(wanted, earlier, Why::EffectNotReached) {
            // Placing it anew keeps that "redo" from being taken for an order to start it over.
            Verdict::Execute(Execute { session: None, .. }) => it.release(session),
            verdict => {
                it.history.nodes[session].held |= it.is_namesake(session, wanted.step);
                return Some(verdict);
            }
        }
    } else if it.may_have_ended(session)
        && let Some(verdict) = damage_is_doubt(it, wanted, None)
    {
        // A redo that settles the doubt is no order to start over either.
        if !matches!(verdict, Verdict::Execute(_)) {
            return Some(verdict);
        }
    } else if it.is_named(wanted, session, false) {
        return Some(it.execute_instead(wanted, session, Why::Redo));
    }
    let redone = a_redo_that_was_cut_off_executes(it, wanted, None);
    Some(it.go_on(wanted, session, redone))
}

/// The model has been told how the call ended, or is about to be, so even a failure is not retried.
fn a_call_replays(it: &mut Replay, wanted: &mut Wanted, _: Option<usize>) -> Option<Verdict> {
    let recorded = it.find_call(wanted.step)?;
    let halt = recorded.1.outcome.as_ref().ok().and_then(|answer| accept_or_halt(wanted, answer));
    Some(halt.unwrap_or(Verdict::Reuse { recorded, kept: None }))
}

fn no_cache_executes(it: &mut Replay, wanted: &mut Wanted, _: Option<usize>) -> Option<Verdict> {
    wanted.step.no_cache.then(|| it.execute(wanted, Why::NoCache, None))
}

/// A `once` step goes by its name and key, whatever else has changed, in this run or in those that
/// share its keys. Only a redo of its exact key executes it again.
fn once_is_once(it: &mut Replay, wanted: &mut Wanted, _: Option<usize>) -> Option<Verdict> {
    let facts = wanted.once?;
    if let Some(Once::Done(recorded)) = &facts.own {
        let index = it.history.index_of(recorded.0);
        if let Some(index) = index.filter(|&index| it.is_named(wanted, index, true)) {
            it.retire(index);
            return Some(it.execute(wanted, Why::Redo, Some(recorded.0)));
        }
        let reuse = match index.is_some_and(|index| it.claim_once(index, wanted)) {
            true => Verdict::Reuse { recorded: recorded.clone(), kept: None },
            false => Verdict::Share(recorded.clone()),
        };
        return Some(accept_or_halt(wanted, recorded.1.outcome.as_ref().ok()?).unwrap_or(reuse));
    }
    let answer = facts.shared.as_ref()?.outcome.clone()?.ok()?;
    let halt = accept_or_halt(wanted, &answer);
    Some(halt.unwrap_or(Verdict::Adopt { outcome: Ok(answer), source: None, by: String::new() }))
}

/// A `once` step that began, and has neither a result nor an error that says `not_performed`, waits
/// for a person. An `idempotent` one that was only cut off executes again.
fn doubt_waits(it: &mut Replay, wanted: &mut Wanted, _: Option<usize>) -> Option<Verdict> {
    let facts = wanted.once?;
    match (&facts.own, &facts.shared) {
        (Some(Once::InDoubt { cut_off: true, .. }), _) if facts.idempotent => {
            Some(it.execute(wanted, Why::Interrupted, None))
        }
        (Some(Once::InDoubt { entry, error, .. }), _) => {
            Some(it.doubt(wanted, *entry, error, Why::Redo))
        }
        (None, Some(Elsewhere { run, outcome: None })) => {
            let cause = Error::msg(format_args!("run {run} began it, and has no outcome"));
            Some(it.doubt(wanted, 0, &cause, Why::Redo))
        }
        _ => None,
    }
}

/// What a step wrote may no longer hold once a person has had an effect before it done anew.
fn a_writer_after_a_replaced_effect_waits(
    it: &mut Replay,
    wanted: &mut Wanted,
    own: Option<usize>,
) -> Option<Verdict> {
    let (own, (new, old)) = (own?, wanted.position.replaced?);
    // If the run has come to the old effect after all, the new one was only inserted before it.
    // And a step does not rest on one that came after it.
    let is_gone =
        |old: &Node| !old.claimed && (old.id < it.node(own).id || old.placed < it.node(own).placed);
    let waits = it.history.index_of(old).is_some_and(|old| is_gone(it.node(old)))
        && wanted.step.class.writes()
        && it.node(own).placed < new;
    waits.then(|| it.consult(wanted, own, Why::EarlierChanged))
}

/// If the value no longer fits its type, a step that is not final executes again, and any other
/// halts the run: an error would let the workflow take a paid order for a failed one.
fn a_completed_step_replays(
    it: &mut Replay,
    wanted: &mut Wanted,
    own: Option<usize>,
) -> Option<Verdict> {
    let (own, recorded) = own.and_then(|own| Some((own, it.history.recorded(own)?)))?;
    let answer = recorded.1.outcome.as_ref().ok()?;
    match (wanted.accept)(answer) {
        Ok(()) => {}
        Err(Unusable::Unknown(error)) => return Some(Verdict::Halt(error)),
        Err(Unusable::Type(cause)) if wanted.step.class.writes() || it.is_final(own, wanted) => {
            return Some(halt(wanted, &cause));
        }
        Err(Unusable::Type(_)) => return Some(it.execute_instead(wanted, own, Why::Unreadable)),
        Err(Unusable::ChangesLost) if it.is_final(own, wanted) => {}
        // It is not retired, as its repository may only be out of reach for now.
        Err(Unusable::ChangesLost) => return Some(it.execute(wanted, Why::ChangesLost, None)),
    }
    if wanted.step.once.is_some() && wanted.step.once != recorded.1.step.once {
        // The same call has gained a `once` key or has another. A copy makes that key known.
        return it.copy(wanted, own, String::new());
    }
    let is_changed = it.node(own).place.request != wanted.step.place.request;
    it.reuse(wanted, own, is_changed.then(String::new))
}

/// Starting the same command again after Ctrl-C makes a new run, which must not pay a second time:
/// neither with this step, nor where the other run was refused and has paid in another way.
fn another_runs_once_step_waits(
    it: &mut Replay,
    wanted: &mut Wanted,
    _: Option<usize>,
) -> Option<Verdict> {
    let Elsewhere { run, outcome } = wanted.once?.twin.as_ref()?;
    let Some(outcome) = outcome else {
        let cause =
            format_args!("run {run}, which has the same input, began it and has no outcome");
        return Some(it.doubt(wanted, 0, &Error::msg(cause), Why::New));
    };
    if it.is_redone(wanted, 0, true) || (it.orders.redo_all && wanted.listed) {
        return Some(it.execute(wanted, Why::New, None));
    }
    let by = it.orders.keeper(&wanted.step.place.key, Why::OtherRun);
    Some(match by.filter(|_| outcome.iter().all(|answer| (wanted.accept)(answer).is_ok())) {
        Some(by) => Verdict::Adopt { outcome: outcome.clone(), source: None, by },
        None => ask_rerun(wanted, Why::OtherRun, run, 0),
    })
}

/// Its old outcome was retired by an order, in an attempt that ended before the new one was stored.
fn a_redo_that_was_cut_off_executes(
    it: &mut Replay,
    wanted: &mut Wanted,
    _: Option<usize>,
) -> Option<Verdict> {
    let step = wanted.step;
    let is_own = |node: &Node| node.has_arguments_of(step) && node.state != State::None;
    let (_, last) = it.at(&step.place.key).find(|(_, node)| is_own(node))?;
    let replaces = (last.is_effect && step.class.writes()).then_some(last.id);
    let is_redone = last.retired && !last.retried;
    is_redone.then(|| it.execute(wanted, Why::Redo, replaces))
}

/// A damaged entry may have been this step's. A redo of all steps ends the questions about it.
fn damage_is_doubt(it: &mut Replay, wanted: &mut Wanted, _: Option<usize>) -> Option<Verdict> {
    let entry = *it.history.unreadable.last().filter(|_| it.may_have_lost(wanted))?;
    if it.orders.redo_all && wanted.listed {
        it.history.waived = entry;
        it.entries.push(Entry::Waived { entry });
    }
    Some(it.doubt(wanted, 0, &Error::msg("the record is damaged"), Why::Unreadable))
}

/// The step's branch has a final outcome of the same function or agent that no step has claimed.
/// That may be this step with other arguments, and only a person can tell.
fn changed_arguments_wait(
    it: &mut Replay,
    wanted: &mut Wanted,
    _: Option<usize>,
) -> Option<Verdict> {
    let earlier = it.find_changed(wanted).filter(|_| !wanted.is_asked)?;
    // Under another name it may as well be another effect, such as a fallback with the same key.
    let is_renamed = it.history.name(earlier) != &*wanted.step.name && wanted.once.is_some();
    let why = if is_renamed { Why::EffectNotReached } else { Why::RequestChanged };
    Some(it.consult_once_settled(wanted, earlier, why))
}

/// A changed condition must not pay by wire what was already paid by card. A gate is exempt, as it
/// asks a person anyway, and so is an effect under `patched`.
fn a_new_effect_waits_for_unreached_ones(
    it: &mut Replay,
    wanted: &mut Wanted,
    _: Option<usize>,
) -> Option<Verdict> {
    if !(wanted.step.class.writes() || wanted.step.class == Class::Emit) {
        return None;
    }
    loop {
        let earlier = it.find_unreached(wanted, 0)?;
        if it.node(earlier).id > wanted.position.patched || wanted.waited < Wait::Settled {
            return Some(it.consult_once_settled(wanted, earlier, Why::EffectNotReached));
        }
        it.go_past(earlier, wanted);
    }
}
