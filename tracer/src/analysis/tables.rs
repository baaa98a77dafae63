//! The figures beneath the verdicts.

use super::facts::{Facts, HEAT_COLUMNS, Step, Totals};
use super::report::{CollectiveRow, RankRow, StepRow, named};
use crate::timeline::{Metadata, ProcessId};

pub fn collectives(facts: &Facts, baseline: Option<&Facts>) -> Vec<CollectiveRow> {
    let each = |it: &Totals| {
        if it.device_calls > 0 {
            it.device_nanos as f64 / it.device_calls as f64
        } else {
            it.host_nanos as f64 / it.calls as f64
        }
    };
    let rows = facts.totals.iter().map(|(kind, totals)| {
        let (algorithm, bus, nanos) = totals.traffic;
        let usual =
            baseline.and_then(|it| it.totals.get(kind)).filter(|it| (it.device_calls > 0) == (totals.device_calls > 0));
        CollectiveRow {
            name: kind.name(),
            // A call that has both a host's side and a device's counts once.
            calls: totals.calls.max(totals.device_calls),
            bytes: totals.bytes.max(totals.device_bytes),
            host_time_us: totals.host_nanos as f64 / 1e3,
            device_time_us: (totals.device_calls > 0).then(|| totals.device_nanos as f64 / 1e3),
            algbw_gbps: (nanos > 0).then(|| algorithm / nanos as f64),
            busbw_gbps: (nanos > 0).then(|| bus / nanos as f64),
            against_baseline: usual.map(|usual| each(totals) / each(usual)).filter(|ratio| ratio.is_finite()),
        }
    });
    rows.collect()
}

fn active(meta: &Metadata, facts: &Facts) -> Vec<ProcessId> {
    let mut active: Vec<_> = meta.process_ids().filter(|&id| facts.of(id).collectives > 0).collect();
    active.sort_by_key(|&id| (meta[id].rank.is_none(), meta[id].rank, meta[id].pid));
    active
}

pub fn ranks(meta: &Metadata, facts: &Facts) -> Vec<RankRow> {
    let mut sums = vec![(0, 0, 0); meta.processes.len()];
    for (member, lateness) in meta.members.iter().zip(&facts.lateness) {
        let sum = &mut sums[member.process.0 as usize];
        *sum = (sum.0 + lateness.late, sum.1 + lateness.late_nanos, sum.2 + lateness.waited_nanos);
    }
    let row = |id: ProcessId| {
        let ((late, lateness, waiting), process) = (sums[id.0 as usize], &meta[id]);
        let (host, collectives) = (meta[process.host].name.clone(), facts.of(id).collectives);
        RankRow {
            rank: process.rank,
            host,
            pid: process.pid,
            collectives,
            late,
            lateness_ms: lateness as f64 / 1e6,
            waiting_ms: waiting as f64 / 1e6,
            blocked_ms: facts.of(id).blocked as f64 / 1e6,
        }
    };
    active(meta, facts).into_iter().map(row).collect()
}

/// One rank's steps set the rows, and each other rank adds its step that ends nearest.
pub fn steps(facts: &Facts) -> Vec<StepRow> {
    let reference = facts.steps.values().max_by_key(|steps| steps.len()).into_iter().flatten();
    let rows = reference.enumerate().map(|(step, own)| {
        let earliest = own.end.0.saturating_sub_unsigned(own.length / 2);
        let nearest =
            facts.steps.values().filter_map(|steps| steps.get(steps.partition_point(|it| it.end.0 < earliest)));
        let all: Vec<_> = nearest.filter(|it| it.end <= own.end.plus(own.length / 2)).collect();
        let known = |part: fn(&Step) -> Option<u64>| {
            let values: Vec<_> = all.iter().filter_map(|it| part(it)).collect();
            (!values.is_empty()).then(|| values.iter().sum::<u64>() as f64 / values.len() as f64 / 1e6)
        };
        let mean =
            |part: fn(&Step) -> u64| all.iter().map(|it| part(it) as f64).sum::<f64>() / all.len().max(1) as f64 / 1e6;
        StepRow {
            step,
            end_ns: own.end.0,
            time_ms: mean(|it| it.length),
            data_wait_ms: mean(|it| it.data_wait),
            forward_ms: mean(|it| it.forward),
            backward_ms: mean(|it| it.backward),
            optimizer_ms: mean(|it| it.optimizer),
            synchronization_ms: mean(|it| it.synchronization),
            run_queue_ms: known(|it| it.run_queue),
            throttled_ms: known(|it| it.throttled),
        }
    });
    rows.collect()
}

pub fn heat(meta: &Metadata, facts: &Facts) -> Vec<(String, Vec<f64>)> {
    let row = |id| {
        facts.heat.get(&id).map_or(vec![0.0; HEAT_COLUMNS], |row| row.iter().map(|&nanos| nanos as f64 / 1e6).collect())
    };
    active(meta, facts).into_iter().map(|id| (named(meta, [id]), row(id))).collect()
}
