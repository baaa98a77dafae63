//! What the evidence cannot show, whatever is asked of it.

use std::collections::BTreeMap;

use super::Evidence;
use super::job::{Rank, Ranks};
use crate::timeline::GapCause;

/// Of the limits that there may be many of.
const MAX_ALIKE: usize = 8;

pub enum Limit<'a> {
    RanksMissing {
        recorded: usize,
        size: u32,
    },
    PlainMpi,
    Gaps {
        cause: GapCause,
        ranks: Ranks,
        count: usize,
    },
    HostTimesOnly,
    Graphs,
    Unaligned(&'a str),
    Clocks {
        uncertainty_nanos: u64,
        is_assumed: bool,
    },
    Dumps,
    /// What a look could not read.
    Note {
        text: &'a str,
        ranks: Ranks,
    },
}

impl Evidence<'_> {
    pub fn limits(&self) -> Vec<Limit<'_>> {
        let Self { meta, facts, job, .. } = self;
        let mut limits = Vec::new();
        if let Some(size) = job.size.filter(|_| job.absent.count > 0 && job.recorded() > 0) {
            limits.push(Limit::RanksMissing { recorded: job.recorded(), size });
        }
        if self.is_plain_mpi() {
            limits.push(Limit::PlainMpi);
        }
        let causes = [GapCause::Lost, GapCause::Paused, GapCause::Debugger, GapCause::Blocked, GapCause::Damaged];
        limits.extend(causes.into_iter().filter_map(|cause| self.gaps(cause)));
        let has_device_times = facts.totals().values().any(|totals| totals.timed().is_some());
        if facts.activities().any(|activity| activity.has_enqueue_timing) && !has_device_times {
            limits.push(Limit::HostTimesOnly);
        }
        if facts.activities().any(|activity| activity.uses_graphs) {
            limits.push(Limit::Graphs);
        }
        limits.extend(facts.unaligned.iter().take(MAX_ALIKE).map(|name| Limit::Unaligned(name)));
        if let Some(uncertainty_nanos @ 1..) = meta.hosts.iter().filter_map(|host| host.clock.uncertainty_nanos).max() {
            let is_assumed = meta.hosts.iter().any(|host| host.clock.is_assumed);
            limits.push(Limit::Clocks { uncertainty_nanos, is_assumed });
        }
        if meta.snapshots.iter().any(|snapshot| snapshot.look.is_dump) {
            limits.push(Limit::Dumps);
        }
        let mut notes = BTreeMap::<&str, Ranks>::new();
        for snapshot in &meta.snapshots {
            for note in &snapshot.look.notes {
                notes.entry(note).or_default().insert(Rank::of(meta, snapshot.process));
            }
        }
        limits.extend(notes.into_iter().take(MAX_ALIKE).map(|(text, ranks)| Limit::Note { text, ranks }));
        limits
    }

    fn gaps(&self, cause: GapCause) -> Option<Limit<'_>> {
        let count = |rank: &Rank| self.coverage(*rank).gaps_with(cause);
        let ranks: Ranks =
            self.meta.process_ids().map(|id| Rank::of(self.meta, id)).filter(|rank| count(rank) > 0).collect();
        let count = ranks.iter().map(count).sum();
        (count > 0).then_some(Limit::Gaps { cause, ranks, count })
    }

    /// The most collectives that any member was compared in.
    pub fn meetings(&self) -> u64 {
        self.facts.meetings.lateness.iter().map(|lateness| lateness.meetings).max().unwrap_or(0)
    }
}
