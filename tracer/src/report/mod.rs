//! Puts the results of an analysis into words, tables, JSON and HTML.

mod caveats;
mod findings;
pub mod html;
mod json;
mod names;
mod places;
#[cfg(test)]
mod simulation;
mod tables;
pub mod text;

pub use json::Report;

use crate::analysis::{Analysis, facts};
use crate::timeline::Timeline;
use crate::timeline::sorter::SpillError;

impl Report {
    /// `baseline` is of a good day.
    pub fn of(timeline: &Timeline, baseline: Option<&facts::Facts>) -> Result<Self, SpillError> {
        Ok(Self::new(&Analysis::new(&timeline.meta, &facts::fold(timeline)?, baseline)))
    }

    pub fn new(analysis: &Analysis) -> Self {
        let Analysis { meta, facts, baseline, verdict, .. } = analysis;
        let mut caveats: Vec<_> = analysis.limits().iter().map(|limit| caveats::limit(meta, limit)).collect();
        caveats.extend(verdict.doubts.iter().map(|doubt| caveats::doubt(analysis, doubt)));
        caveats.extend(meta.warnings.iter().cloned());
        Self {
            findings: verdict.findings.iter().map(|finding| findings::word(analysis, finding)).collect(),
            collectives: tables::collectives(facts, *baseline),
            ranks: tables::ranks(meta, facts),
            steps: tables::steps(facts),
            caveats,
            ruled_out: analysis.ruled_out().into_iter().map(|kind| caveats::ruled_out(analysis, kind)).collect(),
            next: verdict.findings.is_empty().then(|| caveats::next_step(analysis.next_step()).into()),
            stacks: places::groups(analysis),
            processes: places::processes(analysis),
            heat: tables::heat(meta, facts),
        }
    }
}
