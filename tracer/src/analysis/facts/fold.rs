//! Folds a timeline into its [`Facts`]: each process by itself, and then the joins across them.

use std::collections::BTreeMap;

use super::beats::Beats;
use super::meetings::Join;
use super::numbering::Numbering;
use super::steps::Step;
use super::{Facts, Signature, Tally, device, steps};
use crate::timeline::sorter::SpillError;
use crate::timeline::{Body, CallRole, Coverage, Item, Metadata, ProcessId, Timeline, items_of};

pub fn fold(timeline: &Timeline) -> Result<Facts, SpillError> {
    let meta = &timeline.meta;
    let coverage = Coverage::of_all(meta);
    let numbering = Numbering::new(timeline, &coverage)?;
    let join = Join::new(meta);
    let rows = profiled_rows(meta);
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
        let mut facts = tally.take(meta);
        if let Some(rows) = rows.get(&process) {
            facts.device = device::measure(timeline, rows, &mut facts.steps)?;
        }
        Ok((facts, arrivals.finish()?))
    })?;
    let (ranks, arrivals): (Vec<_>, Vec<_>) = tallied.into_iter().unzip();
    let mut facts =
        Facts { ranks, meetings: join.finish(&arrivals, |_| {})?, beats: Vec::new(), unaligned: numbering.unaligned };
    if let Some(process) = facts.needs_beats_of() {
        facts.beats = beats(timeline, process, &coverage[process.0 as usize])?;
    }
    Ok(facts)
}

/// For each process that a whole trace has a device of: itself, and then its other rows in that trace.
fn profiled_rows(meta: &Metadata) -> BTreeMap<ProcessId, Vec<ProcessId>> {
    let mut rows = BTreeMap::new();
    for row in meta.process_ids().filter(|&row| meta[row].observed.is_empty()) {
        if let Some(owner) = meta[row].parent.filter(|&owner| !meta[owner].is_cut) {
            rows.entry(owner).or_insert_with(|| vec![owner]).push(row);
        }
    }
    rows.retain(|_, rows| rows.iter().any(|&row| meta[row].device.is_some()));
    rows
}

fn beats(timeline: &Timeline, process: ProcessId, coverage: &Coverage) -> Result<Vec<Step>, SpillError> {
    let mut beats = Beats::new(coverage);
    for item in items_of(timeline.parts_of(process)) {
        let item = item?;
        if let Some(call) = item.as_call(&timeline.meta).filter(|call| !call.captured) {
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
