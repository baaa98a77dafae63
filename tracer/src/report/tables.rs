//! The figures beneath the verdicts.

use super::json::{CollectiveRow, RankRow, StepRow};
use crate::analysis::Evidence;
use crate::analysis::facts::Facts;
use crate::analysis::facts::meetings::Lateness;
use crate::analysis::facts::rank::{Activity, Totals};
use crate::analysis::facts::steps::Step;
use crate::analysis::job::Rank;
use crate::timeline::{Metadata, ProcessId, Timing};

fn milliseconds(nanos: u64) -> f64 {
    nanos as f64 / 1e6
}

/// `None` if it has no times of that sort. With no sort, they are the host's.
fn nanos_a_call(totals: &Totals, timing: Option<Timing>) -> Option<f64> {
    match totals.timed() {
        Some((own, timed)) if Some(own) == timing => Some(timed.nanos as f64 / timed.calls as f64),
        _ => (timing.is_none() && totals.device.is_empty()).then(|| totals.host_nanos as f64 / totals.calls as f64),
    }
}

pub fn collectives(facts: &Facts, baseline: Option<&Facts>) -> Vec<CollectiveRow> {
    let baseline = baseline.map(Facts::totals).unwrap_or_default();
    let mut rows = Vec::new();
    for (kind, totals) in facts.totals() {
        let (timing, timed) = totals.timed().unzip();
        let with_traffic = timed.filter(|timed| timed.traffic_nanos > 0);
        let usual = baseline.get(&kind).and_then(|usual| nanos_a_call(usual, timing));
        rows.push(CollectiveRow {
            name: kind.name(),
            // A call that has both a host's side and a device's counts once.
            calls: totals.calls.max(timed.map_or(0, |timed| timed.calls)),
            bytes: totals.bytes.max(timed.map_or(0, |timed| timed.bytes)),
            host_time_us: totals.host_nanos as f64 / 1e3,
            timing: timing.map(Timing::name),
            timed_calls: timed.map(|timed| timed.calls),
            device_time_us: timed.map(|timed| timed.nanos as f64 / 1e3),
            algbw_gbps: with_traffic.map(|timed| timed.algorithm_bytes / timed.traffic_nanos as f64),
            busbw_gbps: with_traffic.map(|timed| timed.bus_bytes / timed.traffic_nanos as f64),
            against_baseline: nanos_a_call(&totals, timing)
                .zip(usual)
                .map(|(own, usual)| own / usual)
                .filter(|it| it.is_finite()),
        });
    }
    rows
}

pub fn callers(meta: &Metadata, facts: &Facts) -> Vec<ProcessId> {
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
    all.sort_by_key(|rank| (rank.number.is_none(), &meta[rank.process].world, rank.number, meta[rank.process].pid));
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
            role: meta[rank.process].role.clone(),
            world: meta[rank.process].world.clone(),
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
            compute_ms: mean_ms(&near, |step| Some(step.device?.compute)),
            exposed_communication_ms: mean_ms(&near, |step| Some(step.device?.exposed_communication)),
            idle_ms: mean_ms(&near, |step| Some(step.device?.idle)),
        });
        number = number.saturating_add(own.count as usize);
    }
    rows
}
