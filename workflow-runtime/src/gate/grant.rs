//! An approval between its gate and the one execution that it covers.

use super::{Decided, Decision, QuestionKind, Risk};
use crate::record::Class;
use crate::step::Leaf;
use crate::{Error, ErrorKind, Result, Why, clock};
use parking_lot::Mutex;
use serde_json::Value;
use std::{ops::Range, sync::Arc, time::Duration};

/// The approvals on a path that no step has taken yet, oldest first.
pub(crate) struct Grant {
    /// Only ever added to, and shared with the grants before this one: a script keeps them all.
    line: Arc<Mutex<Vec<Arc<Approval>>>>,
    held: Range<usize>,
}

pub(crate) struct Approval {
    pub(super) entry: u64,
    pub(super) risk: Risk,
    pub(super) action: Value,
    pub(super) valid_for: Option<Duration>,
    pub(super) at: u64,
}

impl Grant {
    pub(super) fn add(grant: &mut Option<Arc<Self>>, approval: Approval) {
        let (mut line, mut held) =
            grant.as_ref().map(|it| (it.line.clone(), it.held.clone())).unwrap_or_default();
        // Another branch has gone on from the same grant. Branches never run at the same time.
        if line.lock().len() > held.end {
            let own = line.lock()[held].to_vec();
            (held, line) = (0..own.len(), Arc::new(Mutex::new(own)));
        }
        line.lock().push(Arc::new(approval));
        *grant = Some(Arc::new(Self { line, held: held.start..held.end + 1 }));
    }

    pub fn take_first(grant: &mut Option<Arc<Self>>) -> Option<Arc<Approval>> {
        let Self { line, held } = &*grant.take()?;
        let rest = Some(held.start + 1..held.end).filter(|rest| !rest.is_empty());
        *grant = rest.map(|held| Arc::new(Self { line: line.clone(), held }));
        line.lock().get(held.start).cloned()
    }

    fn older_than(&self, entry: u64) -> Option<Arc<Approval>> {
        self.line.lock()[self.held.clone()].iter().find(|it| it.entry < entry).cloned()
    }
}

impl Approval {
    fn expiry(&self, decided: u64) -> Option<u64> {
        self.valid_for.map(|age| clock::later(decided, age))
    }
}

impl Leaf<'_> {
    /// Lets the step execute under `approval`, or under a new one if that is spent or has expired.
    pub async fn use_approval(&mut self, approval: &Approval) -> Result<()> {
        // A writer that failed or was cut off may well have done what was approved.
        let tried = self.step.class == Class::Writing
            && matches!(self.why, Why::FailedBefore | Why::Interrupted);
        let spent = self.run.replay.lock().history.is_spent(approval.entry, &self.step.place.key);
        (self.approval, self.approval_expiry) =
            (Some(approval.entry), approval.expiry(approval.at));
        // A later approval may be meant for this step too. One that is older than ours was given
        // for an earlier pass through here, and may have been used then.
        let stale = self.ctx.path.grant.as_ref().and_then(|it| it.older_than(approval.entry));
        let unfit = tried || spent || self.has_passed(self.approval_expiry);
        self.approval_expiry.take_if(|_| unfit);
        for approval in [unfit.then_some(approval), stale.as_deref()].into_iter().flatten() {
            let decided = self.seek_approval(approval).await?;
            if let Err(rejected) = decided.check(self) {
                return self.decline(rejected).await;
            }
            let expiries = [self.approval_expiry, approval.expiry(decided.at)];
            self.approval_expiry = expiries.into_iter().flatten().min();
        }
        Ok(())
    }

    /// Fails the step if its approval has expired while it queued.
    pub async fn check_approval(&mut self) -> Result<()> {
        if !self.has_passed(self.approval_expiry) {
            return Ok(());
        }
        let message = "its approval expired while it waited to start; a resume asks again";
        Box::pin(self.decline(Error::new(ErrorKind::Timeout, message))).await
    }

    pub(super) async fn seek_approval(&mut self, approval: &Approval) -> Result<Decided> {
        let by = match (approval.risk, &self.run.details.delegate_g2) {
            (Risk::G0 | Risk::G1, _) => Some("policy".into()),
            (Risk::G2, Some(person)) => Some(format!("delegation by {person}")),
            _ => None,
        };
        if let Some(by) = by {
            let at = self.run.shared.clock.now();
            return Ok(Decided { decision: Some(Decision::Approve), by, at });
        }
        loop {
            let (risk, action) = (approval.risk, approval.action.clone());
            let decided =
                self.consult(QuestionKind::Approval { risk, action }, approval.entry).await?;
            let expired = self.has_passed(approval.expiry(decided.at));
            if !(expired && decided.decision == Some(Decision::Approve)) {
                return Ok(decided);
            }
            self.close_questions();
        }
    }

    fn has_passed(&self, time: Option<u64>) -> bool {
        time.is_some_and(|time| time < self.run.shared.clock.now())
    }
}
