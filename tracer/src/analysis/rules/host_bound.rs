//! `host_bound`: the task queue runs empty, so the device waits for the host.

use crate::analysis::facts::Facts;
use crate::analysis::facts::queue::Queue;
use crate::analysis::job::{Rank, Ranks};
use crate::timeline::Metadata;

pub const MIN_TASKS: u64 = 50;
const MIN_SHARE: f64 = 0.5;

#[derive(Debug)]
pub struct HostBound {
    pub ranks: Ranks,
    /// The one that was empty the most, and for what share of the time.
    pub queue: Queue,
    pub share: f64,
}

fn empty_share(queue: &Queue) -> f64 {
    queue.empty_nanos as f64 / queue.active_nanos.max(1) as f64
}

pub fn find(meta: &Metadata, facts: &Facts) -> Option<HostBound> {
    // A host that is ahead of its device has an empty queue too.
    let may_be_idle = |id| match &facts.of(id).device {
        Some(device) => device.time.share(device.time.idle) >= MIN_SHARE,
        None => !meta[id].is_cut,
    };
    let is_empty = |queue: &&Queue| queue.tasks >= MIN_TASKS && empty_share(queue) >= MIN_SHARE;
    let bound = |id| facts.of(id).queue.as_ref().filter(is_empty).filter(|_| may_be_idle(id));
    let queue = meta.process_ids().filter_map(bound).max_by(|a, b| empty_share(a).total_cmp(&empty_share(b)))?;
    let ranks = meta.process_ids().filter(|&id| bound(id).is_some()).map(|id| Rank::of(meta, id)).collect();
    Some(HostBound { ranks, queue: queue.clone(), share: empty_share(queue) })
}
