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

/// Of all of a job's processes on this host.
#[derive(Default)]
struct Progress {
    moved: Option<UnixNanos>,
    now: UnixNanos,
    has_called: bool,
    first_seen: UnixNanos,
}

impl Stalls {
    /// A job in which no rank on this host has made progress for `after`, and that has not been looked at since.
    pub fn next(&mut self, harvests: &[Harvest], after: Duration) -> Option<String> {
        let after = after.as_nanos() as u64;
        let mut jobs: BTreeMap<&str, Progress> = BTreeMap::new();
        for Harvest { owner, state, time, has_ended, .. } in harvests {
            let job = jobs.entry(&owner.job).or_default();
            job.now = *time;
            job.has_called |= state.last_call.is_some();
            job.first_seen = job.first_seen.max(state.first_seen);
            if !has_ended && !state.observed.is_empty() {
                // A job may have been hung since before the agent came.
                job.moved = job.moved.max(state.last_call.or((!state.process.is_copy).then_some(state.first_seen)));
            }
        }
        self.looked.retain(|job, _| jobs.contains_key(job.as_str()));
        let (job, progress) = jobs.into_iter().find(|&(job, Progress { moved, now, .. })| {
            let is_due =
                self.looked.get(job).is_none_or(|&looked| Some(looked) < moved && now.since(looked) >= SPACING * after);
            is_due && moved.is_some_and(|moved| now.since(moved) >= after)
        })?;
        // A look at a job that had yet to start must not put off the one at its first hang.
        self.looked.insert(job.into(), if progress.has_called { progress.now } else { progress.first_seen });
        Some(job.into())
    }
}
