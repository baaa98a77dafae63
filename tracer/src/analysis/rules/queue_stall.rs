//! `queue_stall`: one task holds up the task queue.

use std::collections::BTreeMap;

use crate::analysis::facts::Facts;
use crate::analysis::situation::Situation;
use crate::timeline::snapshot::TaskQueue;
use crate::timeline::{Metadata, ProcessId};

const MIN_NANOS: u64 = 800_000_000;

/// It has at least one.
#[derive(Debug)]
pub struct QueueStall(pub BTreeMap<ProcessId, Stall>);

#[derive(Debug)]
pub struct Stall {
    pub nanos: u64,
    /// The queue as it stood. `None` where all that is known is that an enqueue is blocked.
    pub queue: Option<TaskQueue>,
}

pub fn find(meta: &Metadata, facts: &Facts, situation: &Situation) -> Option<QueueStall> {
    let mut stalls = BTreeMap::new();
    for id in meta.process_ids() {
        if let Some(stall) = by_looks(situation, id).or_else(|| by_probes(facts, id))
            && stall.nanos >= MIN_NANOS
        {
            stalls.insert(id, stall);
        }
    }
    (!stalls.is_empty()).then_some(QueueStall(stalls))
}

fn by_looks(situation: &Situation, id: ProcessId) -> Option<Stall> {
    let first = situation.of(id).first?;
    let last = situation.of(id).last?;
    let was_oldest = |number| first.look.queues.iter().any(|earlier| earlier.oldest_number == Some(number));
    let queue = last.look.queues.iter().find(|queue| queue.oldest_number.is_some_and(was_oldest))?;
    Some(Stall { nanos: last.time.since(first.time), queue: Some(queue.clone()) })
}

fn by_probes(facts: &Facts, id: ProcessId) -> Option<Stall> {
    let queue = facts.of(id).queue.as_ref()?;
    let blocked = queue.blocked_enqueue.map(|nanos| Stall { nanos, queue: None });
    let held = queue.stall.as_ref().map(|stall| {
        let depth = stall.waiting.saturating_add(1);
        let queue = TaskQueue { depth, oldest_task: Some(stall.task.clone()), ..TaskQueue::default() };
        Stall { nanos: stall.nanos, queue: Some(queue) }
    });
    [blocked, held].into_iter().flatten().max_by_key(|stall| stall.nanos)
}
