//! Folds a timeline into its [`Facts`]: each process by itself, and then the joins across them.

use super::beats::Beats;
use super::meetings::Join;
use super::numbering::Numbering;
use super::steps::Step;
use super::tally::as_call;
use super::{Facts, Signature, Tally, steps};
use crate::timeline::sorter::SpillError;
use crate::timeline::{Body, CallRole, Coverage, Item, ProcessId, Timeline, items_of};

pub fn fold(timeline: &Timeline) -> Result<Facts, SpillError> {
    let meta = &timeline.meta;
    let coverage = Coverage::of_all(meta);
    let numbering = Numbering::new(timeline, &coverage)?;
    let join = Join::new(meta);
    let tallied = timeline.map_processes(|process, parts| {
        let mut tally = Tally::new(steps::max_steps(meta.processes.len()));
        tally.coverage = coverage[process.0 as usize].clone();
        tally.counters = numbering.counters(meta, process);
        let mut arrivals = join.sorter();
        for item in items_of(parts) {
            if let Some(arrival) = tally.see(meta, &item?) {
                join.add(&arrival, &mut arrivals)?;
            }
        }
        Ok((tally.take(meta), arrivals.finish()?))
    })?;
    let (ranks, arrivals): (Vec<_>, Vec<_>) = tallied.into_iter().unzip();
    let mut facts =
        Facts { ranks, meetings: join.finish(&arrivals, |_| {})?, beats: Vec::new(), unaligned: numbering.unaligned };
    if let Some(process) = facts.needs_beats_of() {
        facts.beats = beats(timeline, process, &coverage[process.0 as usize])?;
    }
    Ok(facts)
}

fn beats(timeline: &Timeline, process: ProcessId, coverage: &Coverage) -> Result<Vec<Step>, SpillError> {
    let mut beats = Beats::new(coverage);
    for item in items_of(timeline.parts_of(process)) {
        let item = item?;
        if let Some(call) = as_call(&timeline.meta, &item).filter(|call| !call.captured) {
            beats.see(call.member, Signature::of(call), item.start);
        }
    }
    Ok(beats.rarest())
}

/// Whether an item of a recording can change the facts.
pub fn matters(item: &Item) -> bool {
    match &item.body {
        Body::Call(call) => {
            call.has_failed() || !matches!(call.role, CallRole::Launch | CallRole::Copy | CallRole::Fill)
        }
        body => !matches!(body, Body::Function | Body::Span { .. } | Body::Instant { .. }),
    }
}
