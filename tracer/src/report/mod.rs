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
mod unread;
mod verdicts;

pub use hints::Invocation;
pub use json::{Finding, Report};
pub use verdicts::{MissingHost, Verdicts};

use crate::analysis::Analysis;
use crate::analysis::facts::{self, Facts};
use crate::analysis::rules::Kind;
use crate::text::some_of;
use crate::timeline::Timeline;
use crate::timeline::sorter::SpillError;

impl Report {
    pub fn of(timeline: &Timeline, baseline: Option<&Facts>, invocation: &Invocation) -> Result<Self, SpillError> {
        Ok(Self::new(&Analysis::new(&timeline.meta, &facts::fold(timeline)?, baseline), invocation))
    }

    /// Beside a job that stands still, the time that it lost before is of no use to a reader.
    fn lost_time_to_show(&self) -> Option<&json::LostTime> {
        if self.checks[&Kind::Hang].state == json::State::Found { None } else { self.lost_time.as_ref() }
    }

    pub fn new(analysis: &Analysis, invocation: &Invocation) -> Self {
        let Analysis { evidence, baseline, verdict } = analysis;
        let unread: Vec<_> = evidence.lacks.iter().map(|lack| unread::row(evidence.meta, lack)).collect();
        let mut caveats: Vec<_> = unread.iter().map(json::UnreadRow::caveat).collect();
        caveats.extend(evidence.limits().iter().map(|limit| caveats::limit(evidence.meta, limit)));
        caveats.extend(verdict.doubts.iter().map(|doubt| caveats::doubt(evidence, doubt)));
        caveats.extend(evidence.meta.warnings.iter().cloned());
        let job = invocation.job.clone().or_else(|| evidence.job.name().map(String::from));
        if !evidence.meta.other_jobs.is_empty() {
            let own = job.as_ref().map_or("the processes with no job's name".into(), |job| format!("job {job}"));
            let others = some_of(&evidence.meta.other_jobs);
            caveats.push(format!("this is about {own}; --job chooses among the others: {others}"));
        }
        let checks = Kind::ALL.into_iter().map(|kind| (kind, checks::word(analysis, kind))).collect();
        let word = |finding| json::Finding { job: job.clone(), ..findings::word(evidence, finding) };
        let findings: Vec<_> = verdict.findings.iter().map(word).collect();
        let stacks = processes::groups(evidence, &findings);
        Self {
            figures: html::Figures::of(analysis, job.clone(), &findings, &stacks),
            job,
            findings,
            unread,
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
