//! The figures beneath the verdicts.

use super::json::{CollectiveRow, HeatRow, RankRow, StepRow};
use super::names::named;
use crate::analysis::Evidence;
use crate::analysis::facts::Facts;
use crate::analysis::facts::meetings::{HEAT_COLUMNS, Lateness};
use crate::analysis::facts::rank::{Activity, Totals};
use crate::analysis::facts::steps::Step;
use crate::analysis::job::Rank;
use crate::timeline::{Metadata, ProcessId};

fn milliseconds(nanos: u64) -> f64 {
    nanos as f64 / 1e6
}

fn nanos_a_call(totals: &Totals) -> f64 {
    if totals.device.calls > 0 {
        totals.device.nanos as f64 / totals.device.calls as f64
    } else {
        totals.host_nanos as f64 / totals.calls as f64
    }
}

pub fn collectives(facts: &Facts, baseline: Option<&Facts>) -> Vec<CollectiveRow> {
    let baseline = baseline.map(Facts::totals).unwrap_or_default();
    let mut rows = Vec::new();
    for (kind, totals) in facts.totals() {
        let device = &totals.device;
        let usual = baseline.get(&kind).filter(|usual| (usual.device.calls > 0) == (device.calls > 0));
        let bandwidth = |bytes: f64| (device.traffic_nanos > 0).then(|| bytes / device.traffic_nanos as f64);
        rows.push(CollectiveRow {
            name: kind.name(),
            // A call that has both a host's side and a device's counts once.
            calls: totals.calls.max(device.calls),
            bytes: totals.bytes.max(device.bytes),
            host_time_us: totals.host_nanos as f64 / 1e3,
            device_time_us: (device.calls > 0).then(|| device.nanos as f64 / 1e3),
            algbw_gbps: bandwidth(device.algorithm_bytes),
            busbw_gbps: bandwidth(device.bus_bytes),
            against_baseline: usual
                .map(|usual| nanos_a_call(&totals) / nanos_a_call(usual))
                .filter(|it| it.is_finite()),
        });
    }
    rows
}

fn callers(meta: &Metadata, facts: &Facts) -> Vec<ProcessId> {
    let mut callers: Vec<_> = meta.process_ids().filter(|&id| facts.activity(id).collectives > 0).collect();
    callers.sort_by_key(|&id| (meta[id].rank.is_none(), meta[id].rank, meta[id].pid));
    callers
}

pub fn ranks(Evidence { meta, facts, job, .. }: &Evidence) -> Vec<RankRow> {
    let mut all: Vec<_> = callers(meta, facts)
        .into_iter()
        .map(|id| Rank::of(meta, id))
        .filter(|&rank| !job.shares_process(rank))
        .collect();
    all.extend(job.ranks().filter(|&rank| job.shares_process(rank) && facts.activity(rank.process).collectives > 0));
    all.sort_by_key(|rank| (rank.number.is_none(), rank.number, meta[rank.process].pid));
    let mut rows = Vec::new();
    for rank in all {
        let mut lateness = Lateness::default();
        for &member in job.members_of(rank) {
            lateness.add(facts.meetings.of(member));
        }
        let Activity { mut collectives, mut blocked, .. } = *facts.activity(rank.process);
        if job.shares_process(rank) {
            let own = || job.members_of(rank).iter().filter_map(|&member| facts.member(meta, member));
            collectives = own().fold(0, |sum, own| own.calls.saturating_add(sum));
            blocked = own().map(|own| own.thread_blocked).max().unwrap_or(0);
        }
        rows.push(RankRow {
            rank: rank.number,
            host: meta[meta[rank.process].host].name.clone(),
            pid: meta[rank.process].pid,
            collectives,
            late: lateness.late,
            lateness_ms: milliseconds(lateness.late_nanos),
            waiting_ms: milliseconds(lateness.waited_nanos),
            blocked_ms: milliseconds(blocked),
        });
    }
    rows
}

/// Over the steps that have this part.
fn mean_ms(steps: &[&Step], part: fn(&Step) -> Option<u64>) -> Option<f64> {
    let known: Vec<_> = steps.iter().filter_map(|step| Some(step.mean(part(step)?))).collect();
    (!known.is_empty()).then(|| known.iter().sum::<f64>() / known.len() as f64 / 1e6)
}

/// One rank's steps set the rows, and each other rank adds its step that ends nearest.
pub fn steps(facts: &Facts) -> Vec<StepRow> {
    let mut rows = Vec::new();
    let mut number = 0usize;
    for own in facts.most_steps() {
        let earliest = own.end.0.saturating_sub_unsigned(own.length / 2);
        let next =
            facts.ranks.iter().filter_map(|it| it.steps.get(it.steps.partition_point(|step| step.end.0 < earliest)));
        let near: Vec<_> = next.filter(|step| step.end <= own.end.plus(own.length / 2)).collect();
        let mean = |part| mean_ms(&near, part).unwrap_or(0.0);
        rows.push(StepRow {
            step: number,
            end_ns: own.end.0,
            time_ms: mean(|step| Some(step.length)),
            data_wait_ms: mean(|step| Some(step.data_wait)),
            forward_ms: mean(|step| Some(step.forward)),
            backward_ms: mean(|step| Some(step.backward)),
            optimizer_ms: mean(|step| Some(step.optimizer)),
            synchronization_ms: mean(|step| Some(step.synchronization)),
            run_queue_ms: mean_ms(&near, |step| step.run_queue),
            throttled_ms: mean_ms(&near, |step| step.throttled),
        });
        number = number.saturating_add(own.count as usize);
    }
    rows
}

pub fn heat(meta: &Metadata, facts: &Facts) -> Vec<HeatRow> {
    let row = |id| {
        let nanos = facts.meetings.heat.get(&id).map_or(&[0; HEAT_COLUMNS][..], |row| row);
        HeatRow {
            who: named(meta, &[Rank::of(meta, id)]),
            lateness_ms: nanos.iter().copied().map(milliseconds).collect(),
        }
    };
    callers(meta, facts).into_iter().map(row).collect()
}
