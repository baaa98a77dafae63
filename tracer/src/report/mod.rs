//! Puts the results of an analysis into words, tables, JSON and HTML.

mod below;
mod caveats;
mod checks;
mod findings;
mod frames;
mod hangs;
mod hints;
mod history;
pub mod html;
mod json;
mod lateness;
mod names;
mod places;
mod processes;
mod reasons;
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

    /// Beside a job that stands still, the time that it lost before is of no use to a reader.
    fn lost_time_to_show(&self) -> Option<&json::LostTime> {
        if self.checks[&Kind::Hang].state == json::State::Found { None } else { self.lost_time.as_ref() }
    }

    pub fn new(analysis: &Analysis, invocation: &Invocation) -> Self {
        let Analysis { evidence, baseline, verdict } = analysis;
        let mut caveats: Vec<_> = evidence.limits().iter().map(|limit| caveats::limit(evidence.meta, limit)).collect();
        caveats.extend(verdict.doubts.iter().map(|doubt| caveats::doubt(evidence, doubt)));
        caveats.extend(evidence.meta.warnings.iter().cloned());
        let checks = Kind::ALL.into_iter().map(|kind| (kind, checks::word(analysis, kind))).collect();
        let findings: Vec<_> = verdict.findings.iter().map(|finding| findings::word(evidence, finding)).collect();
        let stacks = processes::groups(evidence, &findings);
        Self {
            figures: html::Figures::of(analysis, &findings, &stacks),
            findings,
            lost_time: verdict.lost_time.as_ref().map(|lost| lateness::lost_time(evidence.meta, lost)),
            collectives: tables::collectives(evidence.facts, *baseline),
            ranks: tables::ranks(evidence),
            steps: tables::steps(evidence.facts),
            links: below::rows(evidence),
            history: history::rows(evidence),
            caveats,
            ruled_out: checks::listed(&checks, |state| state == json::State::Clear),
            checks,
            next: hints::word(evidence.meta, analysis.next_step(), invocation),
            stacks,
            processes: processes::rows(evidence),
        }
    }
}
