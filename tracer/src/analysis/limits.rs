//! What the evidence cannot show, what it rules out, and what to try next.

use std::collections::BTreeSet;

use super::Analysis;
use super::rules::{Kind, Processes, host_bound, slowdown, straggler};
use crate::timeline::{GapCause, Metadata};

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
        processes: Processes,
        count: usize,
    },
    HostTimesOnly,
    Graphs,
    Unaligned(&'a str),
    Clocks {
        uncertainty_nanos: u64,
        is_assumed: bool,
    },
    /// What a look could not read.
    Note {
        text: &'a str,
        processes: Processes,
    },
}

pub enum NextStep {
    TraceMpiOtherwise,
    RecordEveryRank,
    RecordLonger,
    AddDeviceTimes,
    CompareWithBaseline,
}

pub fn job_size(meta: &Metadata) -> Option<u32> {
    let sizes = meta.processes.iter().filter_map(|process| process.world_size);
    sizes.chain(meta.members.iter().filter_map(|member| member.size)).max()
}

fn recorded_ranks(meta: &Metadata) -> usize {
    meta.processes.iter().filter_map(|process| process.rank).collect::<BTreeSet<_>>().len()
}

/// Whether the job uses MPI, and nothing that can be traced was found in use.
pub fn is_plain_mpi(meta: &Metadata) -> bool {
    meta.events == 0 && meta.members.is_empty() && meta.snapshots.iter().any(|snapshot| snapshot.look.has_mpi)
}

impl Analysis<'_> {
    pub fn limits(&self) -> Vec<Limit<'_>> {
        let Self { meta, facts, .. } = self;
        let mut limits = Vec::new();
        let recorded = recorded_ranks(meta);
        if let Some(size) = job_size(meta).filter(|&size| recorded > 0 && recorded < size as usize) {
            limits.push(Limit::RanksMissing { recorded, size });
        }
        if is_plain_mpi(meta) {
            limits.push(Limit::PlainMpi);
        }
        let causes = [GapCause::Lost, GapCause::Paused, GapCause::Debugger, GapCause::Blocked, GapCause::Damaged];
        limits.extend(causes.into_iter().filter_map(|cause| self.gaps(cause)));
        let has_device_times = facts.totals().values().any(|totals| totals.device.calls > 0);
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
        let mut notes = std::collections::BTreeMap::<&str, Processes>::new();
        for snapshot in &meta.snapshots {
            for note in &snapshot.look.notes {
                notes.entry(note).or_default().insert(snapshot.process);
            }
        }
        limits.extend(notes.into_iter().take(MAX_ALIKE).map(|(text, processes)| Limit::Note { text, processes }));
        limits
    }

    fn gaps(&self, cause: GapCause) -> Option<Limit<'_>> {
        let count = |id| self.situation.of(id).coverage.gaps_with(cause);
        let processes: Processes = self.meta.process_ids().filter(|&id| count(id) > 0).collect();
        let count = processes.iter().map(|&id| count(id)).sum();
        (count > 0).then_some(Limit::Gaps { cause, processes, count })
    }

    /// The most collectives that any member was compared in.
    pub fn meetings(&self) -> u64 {
        self.facts.meetings.lateness.iter().map(|lateness| lateness.meetings).max().unwrap_or(0)
    }

    pub fn ruled_out(&self) -> Vec<Kind> {
        let Self { meta, facts, situation, .. } = self;
        let is_active = facts.activities().any(|activity| activity.last.is_some());
        let has_stacks = meta.process_ids().any(|id| situation.main_thread(id).is_some());
        let tasks: u64 = facts.ranks.iter().filter_map(|rank| rank.queue.as_ref()).map(|queue| queue.tasks).sum();
        let checks = [
            (Kind::Hang, (is_active || has_stacks) && !is_plain_mpi(meta)),
            (Kind::Straggler, self.meetings() >= straggler::MIN_TIMES),
            (Kind::Mismatch, self.meetings() > 0),
            (Kind::Slowdown, slowdown::step_times(facts).len() >= 10),
            (Kind::HostBound, tasks >= host_bound::MIN_TASKS),
            (Kind::Error, is_active),
        ];
        checks
            .into_iter()
            .filter(|&(kind, is_known)| is_known && !self.verdict.is_open(kind))
            .map(|(kind, _)| kind)
            .collect()
    }

    pub fn next_step(&self) -> NextStep {
        if is_plain_mpi(self.meta) {
            NextStep::TraceMpiOtherwise
        } else if job_size(self.meta) > Some(recorded_ranks(self.meta) as u32) {
            NextStep::RecordEveryRank
        } else if self.facts.activities().all(|activity| activity.collectives < 20) {
            NextStep::RecordLonger
        } else if self.facts.activities().any(|activity| activity.has_enqueue_timing) {
            NextStep::AddDeviceTimes
        } else {
            NextStep::CompareWithBaseline
        }
    }
}
