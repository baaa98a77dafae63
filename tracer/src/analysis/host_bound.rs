//! `host_bound`: the task queue runs empty, so the device waits for the host.

use super::facts::Facts;
use super::report::{Finding, Kind, capital, culprits, named};
use crate::timeline::Metadata;
use crate::units::show_nanos;

const MIN_TASKS: u64 = 50;
const MIN_SHARE: f64 = 0.5;

pub fn find(meta: &Metadata, facts: &Facts) -> Option<Finding> {
    let shares = facts
        .queues
        .iter()
        .map(|(&id, queue)| (id, queue, queue.empty_nanos as f64 / queue.active_nanos.max(1) as f64));
    let bound: Vec<_> = shares.filter(|&(_, queue, share)| queue.tasks >= MIN_TASKS && share >= MIN_SHARE).collect();
    let &(_, queue, share) = bound.iter().max_by(|a, b| a.2.total_cmp(&b.2))?;
    let mut causes: Vec<_> = queue.causes.iter().collect();
    causes.sort_by_key(|(_, nanos)| std::cmp::Reverse(**nanos));
    let causes = causes.iter().take(3).map(|(name, nanos)| format!("{name} ({})", show_nanos(**nanos as f64)));
    let processes = bound.iter().map(|(id, ..)| *id);
    let summary = format!(
        "{}: the task queue was empty {:.0}% of the time, so the host sets the pace. Most of that came before {}; the \
         longest gap was {}, before {}.",
        capital(named(meta, processes.clone())),
        share * 100.0,
        causes.collect::<Vec<_>>().join(", "),
        show_nanos(queue.longest_gap.0 as f64),
        queue.longest_gap.1,
    );
    Some(Finding { culprits: culprits(meta, processes, |_| None), ..Finding::new(Kind::HostBound, summary) })
}
