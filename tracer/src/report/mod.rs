//! Puts the results of an analysis into words, tables, JSON and HTML.

mod below;
mod caveats;
mod checks;
mod findings;
mod hangs;
mod hints;
mod history;
pub mod html;
mod json;
mod names;
mod places;
#[cfg(test)]
mod simulation;
mod tables;
pub mod text;

pub use hints::Invocation;
pub use json::Report;

use crate::analysis::rules::Kind;
use crate::analysis::{Analysis, facts};
use crate::timeline::Timeline;
use crate::timeline::sorter::SpillError;

impl Report {
    pub fn of(timeline: &Timeline, invocation: &Invocation) -> Result<Self, SpillError> {
        Ok(Self::new(&Analysis::new(&timeline.meta, &facts::fold(timeline)?, None), invocation))
    }

    pub fn new(analysis: &Analysis, invocation: &Invocation) -> Self {
        let Analysis { evidence, baseline, verdict } = analysis;
        let mut caveats: Vec<_> = evidence.limits().iter().map(|limit| caveats::limit(evidence.meta, limit)).collect();
        caveats.extend(verdict.doubts.iter().map(|doubt| caveats::doubt(evidence, doubt)));
        caveats.extend(evidence.meta.warnings.iter().cloned());
        let checks = Kind::ALL.into_iter().map(|kind| (kind, checks::word(analysis, kind))).collect();
        Self {
            findings: verdict.findings.iter().map(|finding| findings::word(evidence, finding)).collect(),
            collectives: tables::collectives(evidence.facts, *baseline),
            ranks: tables::ranks(evidence),
            steps: tables::steps(evidence.facts),
            links: below::rows(evidence),
            history: history::rows(evidence),
            caveats,
            ruled_out: checks::listed(&checks, |state| state == json::State::Clear),
            checks,
            next: hints::word(evidence.meta, analysis.next_step(), invocation),
            stacks: places::groups(evidence),
            processes: places::processes(evidence),
            heat: tables::heat(evidence.meta, evidence.facts),
        }
    }
}
