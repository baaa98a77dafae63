//! When a job has stopped making progress, and is worth a snapshot.

use std::collections::BTreeMap;
use std::time::Duration;

use super::harvest::Harvest;
use crate::timeline::UnixNanos;

/// A job that keeps pausing, as a server does, is looked at once in this many times `stall_after`.
const SPACING: u64 = 6;

#[derive(Default)]
pub struct Stalls {
    /// By job, when it was last looked at.
    looked: BTreeMap<String, UnixNanos>,
}

impl Stalls {
    /// A job in which no rank on this host has made progress for `after`, and that has not been looked at since.
    pub fn next(&mut self, harvests: &[Harvest], after: Duration) -> Option<String> {
        let (mut jobs, after) = (BTreeMap::new(), after.as_nanos() as u64);
        for it in harvests.iter().filter(|it| !it.has_ended && !it.state.observed.is_empty()) {
            // A job may have been hung since before the agent came.
            let moved = it.state.last_call.or((!it.state.process.is_copy).then_some(it.state.first_seen));
            let job = jobs.entry(&it.job).or_insert((moved, it.time));
            job.0 = job.0.max(moved);
        }
        self.looked.retain(|job, _| jobs.contains_key(job));
        let (job, (_, now)) = jobs.into_iter().find(|&(job, (moved, now))| {
            let is_due =
                self.looked.get(job).is_none_or(|&looked| Some(looked) < moved && now.since(looked) >= SPACING * after);
            is_due && moved.is_some_and(|moved| now.since(moved) >= after)
        })?;
        // A look at a job that had yet to start must not put off the one at its first hang.
        let has_called = harvests.iter().any(|it| it.job == *job && it.state.last_call.is_some());
        let first_seen = harvests.iter().filter(|it| it.job == *job).map(|it| it.state.first_seen).max();
        self.looked.insert(job.clone(), if has_called { now } else { first_seen.unwrap_or(now) });
        Some(job.clone())
    }
}
