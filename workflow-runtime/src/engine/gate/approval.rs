//! An approval between its gate and the execution that it covers.
//!
//! It reaches a step in one of two ways. The step takes the [`Approved`](super::Approved) value as
//! an argument, and uses it up for the whole run. Or it is the next writing step on the path that
//! takes none.

use super::{consult, grant::Grant, is_decided};
use crate::engine::{Run, step::ActiveStep};
use crate::record::{Class, Decided, Entry, POLICY, Step};
use crate::replay::Recorded;
use crate::types::{Decision, Error, ErrorKind, QuestionKind, Result, Risk, Why, clock};
use serde_json::Value;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{cell::RefCell, sync::Arc, time::Duration};

pub(crate) struct Approval {
    pub(super) entry: u64,
    pub(super) risk: Risk,
    pub(super) action: Value,
    pub(super) valid_for: Option<Duration>,
    pub(super) at: u64,
    /// Whether it was given for another action, and kept only so that the past would replay.
    pub(super) void: bool,
    /// Whether a step of this attempt has taken it as an argument.
    pub(super) taken: AtomicBool,
}

impl Approval {
    fn expiry(&self, decided: u64) -> Option<u64> {
        self.valid_for.map(|age| clock::later(decided, age))
    }
}

thread_local! {
    /// Set while a step's argument is being serialized, which is the only way to look inside one.
    static COLLECTED: RefCell<Option<Vec<Arc<Approval>>>> = const { RefCell::new(None) };
}

/// Adds to `found` each approval that `serialize` comes to, however deep in its value.
pub(crate) fn collect_approvals<T>(
    found: &mut Vec<Arc<Approval>>,
    serialize: impl FnOnce() -> T,
) -> T {
    COLLECTED.set(Some(std::mem::take(found)));
    let serialized = serialize();
    *found = COLLECTED.take().unwrap_or_default();
    serialized
}

pub(super) fn offer(approval: &Arc<Approval>) {
    COLLECTED.with_borrow_mut(|found| {
        let is_new =
            |found: &&mut Vec<_>| !found.last().is_some_and(|it| Arc::ptr_eq(it, approval));
        if let Some(found) = found.as_mut().filter(is_new) {
            found.push(approval.clone());
        }
    });
}

/// The approvals of one step. Most steps have none.
pub(crate) struct Approvals(Option<Box<Held>>);

struct Held {
    arguments: Vec<Arc<Approval>>,
    /// The one that covers it, and the path's grant as it was before.
    covering: Option<(Arc<Approval>, Option<Arc<Grant>>)>,
    writes: bool,
    checked: bool,
    /// Whether a try of this step may have had its effect, and whether no other may follow it.
    acted: bool,
    spent: bool,
    may_repeat: bool,
    /// The arguments that were unused until this step came.
    newly_taken: Vec<Arc<Approval>>,
    expiry: Option<u64>,
}

impl Approvals {
    pub fn take(
        step: &Step,
        mut arguments: Vec<Arc<Approval>>,
        grant: &mut Option<Arc<Grant>>,
    ) -> Self {
        let writes = step.class.writes();
        arguments.retain(|_| step.class != Class::Pure);
        arguments.sort_by_key(|approval| approval.entry);
        arguments.dedup_by_key(|approval| approval.entry);
        let before = grant.clone().filter(|_| writes && arguments.is_empty());
        let covering = before.and_then(|before| Some((Grant::take_first(grant)?, Some(before))));
        Self((covering.is_some() || !arguments.is_empty()).then(|| {
            let newly_taken = Vec::new();
            Box::new(Held {
                arguments,
                covering,
                writes,
                checked: false,
                acted: false,
                spent: false,
                may_repeat: false,
                newly_taken,
                expiry: None,
            })
        }))
    }

    pub fn are_unchecked(&self) -> bool {
        self.0.as_ref().is_some_and(|held| !held.checked)
    }

    pub fn cover_an_effect(&self) -> bool {
        self.0.as_ref().is_some_and(|held| held.writes)
    }

    /// Gives true if one has expired while the step queued, and must be asked for again.
    pub fn expire(&mut self, now: impl FnOnce() -> u64) -> bool {
        let Some(held) = &mut self.0 else { return false };
        held.checked &= held.expiry.is_none_or(|expiry| expiry >= now());
        !held.checked
    }

    /// The step has executed, so another execution needs new approvals.
    pub fn spend(&mut self) {
        if let Some(held) = &mut self.0 {
            (held.checked, held.acted, held.spent) = (false, true, true);
        }
    }

    /// All tries of one `retries` are one use, which has begun in time.
    pub fn outlast_retries(&mut self, has_acted: bool) {
        if let Some(held) = &mut self.0 {
            held.acted |= has_acted;
            held.expiry = None;
        }
    }

    /// An agent that goes on from its last turn repeats nothing, and is the same use.
    pub fn go_on(&mut self, step: &mut Step) {
        self.record_use(step);
        if let Some(held) = &mut self.0 {
            (held.checked, held.acted, held.expiry) = (true, true, None);
        }
    }

    /// Puts in the step's entries which approvals it uses up.
    pub fn record_use(&self, step: &mut Step) {
        if let Some(held) = self.0.as_ref().filter(|held| held.writes) {
            step.takes = held.arguments.iter().map(|approval| approval.entry).collect();
            step.covered_by = held.covering.as_ref().map(|(approval, _)| approval.entry);
        }
    }

    /// An outcome uses them up, unless it says that nothing was performed.
    pub fn conclude(&mut self, run: &Run, outcome: &Recorded, grant: &mut Option<Arc<Grant>>) {
        let Some(held) = self.0.take().filter(|held| held.writes) else { return };
        let Recorded(number, finished) = outcome;
        if held.acted || !finished.outcome.as_ref().is_err_and(Error::is_not_performed) {
            return held.arguments.iter().for_each(|approval| approval.taken.store(true, Relaxed));
        }
        held.newly_taken.iter().for_each(|approval| approval.taken.store(false, Relaxed));
        let is_unused = |approval: &Approval| {
            let key = &finished.step.place.key;
            !run.with_replay(|it| it.history.was_used_before(approval.entry, key, *number))
        };
        if let Some((_, before)) = held.covering.filter(|(approval, _)| is_unused(approval)) {
            *grant = before;
        }
    }

    /// Whether what is being asked for again is an approval that may have been acted on.
    pub(super) fn may_repeat(&self) -> bool {
        self.0.as_ref().is_some_and(|held| held.may_repeat)
    }
}

/// Those of the step's approvals that must be given again, as they are used up or have expired.
fn unfit(step: &mut ActiveStep<'_>) -> Vec<Arc<Approval>> {
    step.approvals.record_use(&mut step.step);
    let Some(held) = &mut step.approvals.0 else { return Vec::new() };
    let (run, now, mut unfit) = (&step.run, step.run.services.clock.now(), Vec::new());
    (held.checked, held.expiry) = (true, None);
    let mut check = |approval: &Arc<Approval>, is_used: bool| {
        let expiry = approval.expiry(approval.at);
        held.may_repeat |= is_used || held.spent;
        if is_used || held.spent || approval.void || expiry.is_some_and(|expiry| expiry < now) {
            unfit.push(approval.clone());
        } else {
            held.expiry = held.expiry.into_iter().chain(expiry).min();
        }
    };
    for approval in &held.arguments {
        let is_new = held.writes && !approval.taken.swap(true, Relaxed);
        held.newly_taken.extend(is_new.then(|| approval.clone()));
        let is_ours = held.newly_taken.iter().any(|it| Arc::ptr_eq(it, approval));
        let is_used = !is_ours || run.with_replay(|it| it.history.is_taken(approval.entry));
        check(approval, held.writes && is_used);
    }
    if let Some((approval, _)) = &held.covering {
        let has_covered =
            run.with_replay(|it| it.history.has_covered(approval.entry, &step.step.place.key));
        // Format 1 has no approval in the intent of a writing agent that was cut off.
        let was_tried = step.step.class == Class::Writing && step.plan.why == Why::Interrupted;
        check(approval, has_covered || was_tried);
        // A later approval may be meant for this step too. One that is older than ours was given
        // for an earlier pass through here, and may have been used then.
        unfit.extend(
            step.ctx.path.grant.as_ref().and_then(|grant| grant.older_than(approval.entry)),
        );
    }
    unfit
}

/// Sees that the step may execute under its approvals, or under new ones. It gives the step's error
/// if a person says no.
pub(crate) async fn authorize(step: &mut ActiveStep<'_>) -> Result<Option<Error>> {
    for approval in unfit(step) {
        let decided = seek_approval(step, &approval).await?;
        if let Some(rejected) = rejection(&decided) {
            return Ok(Some(rejected));
        }
        if let Some(held) = &mut step.approvals.0 {
            held.expiry = held.expiry.into_iter().chain(approval.expiry(decided.at)).min();
        }
    }
    Ok(None)
}

/// Asks for leave to make a tool call. It gives the call's error if a person says no.
pub(crate) async fn approve_call(
    step: &mut ActiveStep<'_>,
    risk: Risk,
    action: Value,
) -> Result<Option<Error>> {
    let approval = Approval {
        entry: 0,
        risk,
        action,
        valid_for: None,
        at: 0,
        void: false,
        taken: false.into(),
    };
    let decided = seek_approval(step, &approval).await?;
    if decided.decision == Some(Decision::Approve) && decided.by != POLICY {
        let (key, text) = (step.step.place.key.clone(), format!("approved by {}", decided.by));
        let entry = Entry::Log { key, text, fingerprint: None };
        step.run.journal.note_entry(&entry);
        step.run.announce(0, || entry);
    }
    Ok(rejection(&decided))
}

/// In a dry run, lists what [`authorize`] would ask.
pub(crate) fn foresee_approvals(step: &mut ActiveStep<'_>) {
    for approval in unfit(step).iter().filter(|it| approver(step, it.risk).is_none()) {
        let kind = QuestionKind::Approval { risk: approval.risk, action: approval.action.clone() };
        step.run.foresee(|preview| preview.would_ask.push((step.step.place.key.to_string(), kind)));
    }
}

/// Who approves this risk without being asked.
fn approver(step: &ActiveStep<'_>, risk: Risk) -> Option<String> {
    match (risk, &step.run.details.delegate_g2) {
        (Risk::G0 | Risk::G1, _) => Some(POLICY.into()),
        (Risk::G2, Some(person)) => Some(format!("delegation by {person}")),
        _ => None,
    }
}

pub(super) async fn seek_approval(
    step: &mut ActiveStep<'_>,
    approval: &Approval,
) -> Result<Decided> {
    // A delegation, or a lower risk, overrules nobody who has said no.
    if let Some(by) = approver(step, approval.risk).filter(|_| !is_decided(step, approval.entry)) {
        return Ok(Decided {
            decision: Some(Decision::Approve),
            by,
            at: step.run.services.clock.now(),
        });
    }
    loop {
        let kind = QuestionKind::Approval { risk: approval.risk, action: approval.action.clone() };
        let decided = consult(step, kind, step.step.place.request, approval.entry).await?;
        let expired =
            approval.expiry(decided.at).is_some_and(|it| it < step.run.services.clock.now());
        if !(expired && decided.decision == Some(Decision::Approve)) {
            return Ok(decided);
        }
        step.close_questions();
    }
}

pub(super) fn rejection(decided: &Decided) -> Option<Error> {
    let Some(Decision::Reject(reason)) = &decided.decision else { return None };
    let colon = if reason.is_empty() { "" } else { ": " };
    Some(Error::new(ErrorKind::Rejected, format_args!("rejected by {}{colon}{reason}", decided.by)))
}
