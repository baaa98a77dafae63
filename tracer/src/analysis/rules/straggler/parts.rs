//! The part of a step in which a late rank loses its time.

use crate::analysis::facts::Facts;
use crate::analysis::facts::steps::Step;
use crate::analysis::job::Rank;

#[derive(Clone, Copy, Debug)]
pub struct Excess {
    pub part: StepPart,
    /// In one step.
    pub nanos: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum StepPart {
    Data,
    Forward,
    Optimizer,
    Unmarked,
}

impl StepPart {
    fn mean(self, steps: &[Step]) -> f64 {
        let nanos = |step: &Step| match self {
            Self::Data => step.data_wait,
            Self::Forward => step.forward,
            Self::Optimizer => step.optimizer,
            Self::Unmarked => {
                let marked = [step.data_wait, step.forward, step.backward, step.optimizer];
                marked.into_iter().fold(step.length, u64::saturating_sub)
            }
        };
        steps.iter().map(|step| step.mean(nanos(step))).sum::<f64>() / steps.len() as f64
    }
}

/// The part in which it loses the most against one of the ranks that wait for it.
pub fn excess(facts: &Facts, rank: Rank, mut waiting: impl Iterator<Item = Rank>) -> Option<Excess> {
    let steps = |rank: Rank| Some(&facts.of(rank.process).steps).filter(|steps| !steps.is_empty());
    let own = steps(rank)?;
    let other = waiting.find_map(steps)?;
    let parts = [StepPart::Data, StepPart::Forward, StepPart::Optimizer, StepPart::Unmarked];
    let excesses = parts.map(|part| Excess { part, nanos: part.mean(own) - part.mean(other) });
    excesses.into_iter().max_by(|a, b| a.nanos.total_cmp(&b.nanos)).filter(|excess| excess.nanos > 1e6)
}
