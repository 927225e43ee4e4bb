//! The outcomes that a step can have without executing.

use super::{ActiveStep, Performed};
use crate::record::{Answer, Finished, SessionEnd};
use crate::replay::Recorded;
use crate::types::{Error, Result, Spend, StepInfo, Usage, Why};

impl ActiveStep<'_> {
    /// An outcome that took no time and cost nothing.
    pub fn outcome(&self, outcome: Result<Answer>) -> Finished {
        Finished {
            step: self.step.clone(),
            spend: Spend::default(),
            approval: self.step.covered_by,
            outcome,
            why: self.plan.why,
            started: self.run.services.clock.now(),
            micros: 0,
            usage: Usage::default(),
            cost: None,
            attempts: 0,
            model: None,
            leads_to: None,
            replaces: self.plan.replaces,
            kept_by: None,
            withheld: None,
            session: None,
        }
    }

    /// Fails the step before it has acted, which changes nothing known about its `once` key.
    pub fn decline(&self, error: Error) -> Finished {
        let mut finished = self.outcome(Err(error.not_performed()));
        finished.step.once = None;
        finished
    }

    /// An outcome that the step takes without executing, with the details of where it comes from.
    pub(super) fn adopt(
        &mut self,
        outcome: Result<Answer>,
        source: Option<&Recorded>,
        by: String,
    ) -> Box<Performed> {
        self.run.foresee(|preview| preview.would_keep.push(StepInfo::of(&self.step)));
        self.approvals.record_use(&mut self.step);
        let why = if self.plan.why == Why::Unreadable { Why::Unreadable } else { Why::New };
        let mut finished =
            Finished { kept_by: Some(by), why, replaces: None, ..self.outcome(outcome) };
        if let Some(Recorded(_, source)) = source {
            (finished.started, finished.micros) = (source.started, source.micros);
            (finished.usage, finished.cost) = (source.usage, source.cost);
            (finished.attempts, finished.model) = (source.attempts, source.model.clone());
            let turns = source.session.as_deref().cloned();
            finished.session =
                turns.map(|it| SessionEnd { earlier: Spend::default(), ..it }.into());
        }
        // In place of a transcript it has the number of the entry that has one.
        let is_call = source.filter(|it| it.1.attempts > 0);
        let transcript = is_call.map(|it| it.0.to_string().into_bytes());
        Box::new(Performed { transcript, ..finished.into() })
    }
}
