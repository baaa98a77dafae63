//! `queue_stall`: one task holds up the task queue, and not because it waits for another rank.

use std::collections::BTreeMap;

use crate::analysis::Evidence;
use crate::analysis::facts::Facts;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::Situation;
use crate::timeline::ProcessId;
use crate::timeline::snapshot::{Duty, FrameRole, TaskQueue};

const MIN_NANOS: u64 = 800_000_000;

/// It has at least one.
#[derive(Debug)]
pub struct QueueStall(pub BTreeMap<Rank, Stall>);

#[derive(Debug)]
pub struct Stall {
    pub nanos: u64,
    /// The queue as it stood. `None` where all that is known is that an enqueue is blocked.
    pub queue: Option<TaskQueue>,
}

/// `waiting` are known to wait for other ranks.
pub fn find(evidence: &Evidence, waiting: &Ranks) -> Option<QueueStall> {
    let Evidence { meta, facts, situation, job, .. } = evidence;
    let has_peers = job.size > Some(1);
    let mut stalls = BTreeMap::new();
    for id in meta.process_ids() {
        let rank = Rank::of(meta, id);
        if let Some(stall) = by_looks(situation, id).or_else(|| by_probes(facts, id))
            && stall.nanos >= MIN_NANOS
            && !(has_peers && (waiting.contains(&rank) || is_worker_waiting(situation, id)))
        {
            stalls.insert(rank, stall);
        }
    }
    (!stalls.is_empty()).then_some(QueueStall(stalls))
}

fn is_worker_waiting(situation: &Situation, id: ProcessId) -> bool {
    let mut workers =
        situation.look(id).into_iter().flat_map(|look| &look.threads).filter(|it| it.duty == Some(Duty::Deputy));
    workers.any(|worker| matches!(worker.role, Some(FrameRole::Collective | FrameRole::Wait | FrameRole::Setup)))
        || situation.look(id).is_some_and(|look| look.queues.iter().any(|queue| queue.is_collective))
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
