//! `queue_stall`: one task holds up the task queue.

use super::facts::Facts;
use super::report::{Finding, Kind, capital, culprits, named};
use super::stacks::Situation;
use crate::timeline::{Metadata, ProcessId};
use crate::units::show_nanos;

const MIN_NANOS: u64 = 800_000_000;

pub fn find(meta: &Metadata, facts: &Facts, situation: &Situation) -> Option<Finding> {
    let stall = |id| by_looks(situation, id).or_else(|| by_probes(facts, id)).filter(|(nanos, _)| *nanos >= MIN_NANOS);
    let stalls: Vec<_> = meta.process_ids().filter_map(|id| Some((id, stall(id)?))).collect();
    let (_, (nanos, what)) = stalls.iter().max_by_key(|(_, stall)| stall.0)?;
    let (processes, time) = (stalls.iter().map(|(id, _)| *id), show_nanos(*nanos as f64));
    let summary =
        format!("{}: the task queue stood still for at least {time}, {what}.", capital(named(meta, processes.clone())));
    Some(Finding {
        culprits: culprits(meta, processes, |id| stall(id).map(|(_, what)| what)),
        stalled_seconds: Some((nanos / 100_000_000) as f64 / 10.0),
        ..Finding::new(Kind::QueueStall, summary)
    })
}

fn by_looks(situation: &Situation, id: ProcessId) -> Option<(u64, String)> {
    let (first, last) = situation.of(id).first.zip(situation.of(id).last)?;
    let is_stuck = |number| first.look.queues.iter().any(|earlier| earlier.oldest_number == Some(number));
    let queue = last.look.queues.iter().find(|queue| queue.oldest_number.is_some_and(is_stuck))?;
    let full = if queue.capacity == Some(queue.depth + 1) { " (full, so enqueues block)" } else { "" };
    let oldest = queue.oldest_task.as_deref().unwrap_or("unnamed");
    let what =
        format!("with a depth of {}{full}, behind the oldest task, {oldest} #{}", queue.depth, queue.oldest_number?);
    Some((last.time.since(first.time), what))
}

fn by_probes(facts: &Facts, id: ProcessId) -> Option<(u64, String)> {
    let queue = facts.queues.get(&id)?;
    let behind = queue.stall.as_ref().map(|(name, nanos, waiting)| {
        (*nanos, format!("with a depth of {}, behind the oldest task, {name}", waiting + 1))
    });
    behind.into_iter().chain(queue.blocked_enqueue.map(|nanos| (nanos, "and an enqueue is blocked".into()))).max()
}
