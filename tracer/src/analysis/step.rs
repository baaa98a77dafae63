//! The training step that a finding is about, where the job's own code shows it.

use super::Evidence;
use super::rules::Finding;
use crate::timeline::snapshot::StepCounter;

impl<'a> Evidence<'a> {
    /// A look has the step of its own moment, so only a job that stands still has one. It is the culprits', or with no
    /// culprit that of the ranks that wait, and they must agree.
    pub fn step_of(&self, finding: &Finding) -> Option<&'a StepCounter> {
        let (culprits, stall) = match finding {
            Finding::Hang(hang) => (&hang.culprits, &hang.stall),
            Finding::Mismatch(mismatch) => (&mismatch.culprits, mismatch.stall.as_ref()?),
            _ => return None,
        };
        let ranks = if culprits.is_empty() { &stall.waiting } else { culprits };
        let mut steps = ranks.iter().map(|rank| self.situation.look(rank.process)?.step.as_ref());
        let first = steps.next()??;
        steps.all(|step| step == Some(first)).then_some(first)
    }
}
