//! Verdicts. A timeline is folded into [`Facts`], which are small, and each kind of finding is a rule over those.
//!
//! `docs/verdicts.md` states every threshold.

mod caveats;
mod error;
pub mod facts;
pub mod fold;
mod hang;
mod host_bound;
pub mod html;
pub mod meetings;
mod mismatch;
pub mod numbering;
mod queue;
mod queue_stall;
mod report;
#[cfg(test)]
mod simulation;
pub mod slowdown;
mod stacks;
mod steps;
mod straggler;
mod tables;
pub mod tally;
pub mod text;
mod waits;

use facts::Facts;
pub use report::Report;
use report::{Finding, Kind};

use crate::timeline::sorter::SpillError;
use crate::timeline::{Metadata, Timeline};

pub fn analyze(timeline: &Timeline, baseline: Option<&Timeline>) -> Result<Report, SpillError> {
    let baseline = baseline.map(fold::facts).transpose()?;
    Ok(judge(&timeline.meta, &fold::facts(timeline)?, baseline.as_ref()))
}

pub fn judge(meta: &Metadata, facts: &Facts, baseline: Option<&Facts>) -> Report {
    let mut caveats = caveats::of(meta, facts);
    let situation = stacks::Situation::new(meta, facts);
    let mut findings = mismatch::find(meta, facts, &situation);
    let hang = hang::find(meta, facts, &situation, &mut caveats);
    let has_cause = !findings.is_empty();
    match hang {
        // Ranks that wait for each other after they have disagreed are that one fault.
        Some(hang) if has_cause && (hang.kind == Kind::Mismatch || hang.culprits.is_empty()) => {
            (findings[0].stalled_seconds, findings[0].waiting_ranks) = (hang.stalled_seconds, hang.waiting_ranks);
        }
        hang => findings.splice(..0, hang).for_each(drop),
    }
    findings.extend(queue_stall::find(meta, facts, &situation));
    findings.extend(error::find(meta, facts));
    let mut doubts = [(Kind::Straggler, Vec::new()), (Kind::Slowdown, Vec::new())];
    let mut stragglers = straggler::find(meta, facts, &mut doubts[0].1);
    match (slowdown::find(facts, baseline, &mut doubts[1].1), stragglers.first_mut()) {
        (Some(Finding { summary, .. }), Some(straggler)) if baseline.is_none() => {
            straggler.summary += &format!(" {summary}")
        }
        (slowdown, _) => stragglers.extend(slowdown),
    }
    // As ranks run into a hang they fall behind one another, which is that one fault.
    if findings.iter().any(|it| matches!(it.kind, Kind::Hang | Kind::Mismatch) && it.stalled_seconds.is_some()) {
        for finding in stragglers.drain(..) {
            let doubt = format!("before the hang: {}", finding.summary);
            doubts[usize::from(finding.kind == Kind::Slowdown)].1.push(doubt);
        }
    }
    findings.extend(stragglers);
    findings.extend(host_bound::find(meta, facts));
    for finding in &mut findings {
        let group = finding.communicator.as_ref().and_then(|name| meta.process_group(name));
        finding.process_group = group.map(|group| group.description.clone());
    }
    let doubted = doubts.iter().filter(|(_, doubts)| !doubts.is_empty()).map(|(kind, _)| *kind);
    let open: Vec<_> = findings.iter().map(|finding| finding.kind).chain(doubted).collect();
    caveats.extend(doubts.into_iter().flat_map(|(_, doubts)| doubts).chain(meta.warnings.iter().cloned()));
    Report {
        ruled_out: caveats::ruled_out(meta, facts, &situation, &open),
        next: findings.is_empty().then(|| caveats::next(meta, facts)),
        findings,
        collectives: tables::collectives(facts, baseline),
        ranks: tables::ranks(meta, facts),
        steps: tables::steps(facts),
        caveats,
        stacks: situation.groups(),
        processes: situation.processes(),
        heat: tables::heat(meta, facts),
    }
}
