//! Verdicts. A timeline is folded into [`Facts`], which are small, and each kind of finding is a rule over those.
//!
//! The results are data, which `report` puts into words. `docs/verdicts.md` states every threshold.

mod channels;
pub mod checks;
pub mod facts;
pub mod history;
mod involved;
pub mod job;
pub mod limits;
pub mod links;
pub mod lost_time;
pub mod next_step;
mod peers;
pub mod reason;
pub mod rules;
pub mod situation;
pub mod stacks;
pub mod standstill;
mod step;
pub mod unread;
pub mod waiting;

use facts::Facts;
use facts::wait_log::WaitLog;
use job::{Job, Rank};
use rules::Verdict;
use situation::{Situation, Stance};

use crate::timeline::{Coverage, Metadata};

/// All that the rules go by.
pub struct Evidence<'a> {
    pub meta: &'a Metadata,
    pub facts: &'a Facts,
    pub situation: Situation<'a>,
    pub job: Job<'a>,
    pub lacks: Vec<unread::Lack>,
}

/// All that a report is made from.
pub struct Analysis<'a> {
    pub evidence: Evidence<'a>,
    /// Of a good day.
    pub baseline: Option<&'a Facts>,
    pub verdict: Verdict,
}

impl<'a> Analysis<'a> {
    pub fn new(meta: &'a Metadata, facts: &'a Facts, baseline: Option<&'a Facts>) -> Self {
        let situation = Situation::new(meta, facts);
        let job = Job::new(meta, &situation);
        let lacks = unread::lacks(meta, &situation, &job);
        let evidence = Evidence { meta, facts, situation, job, lacks };
        let verdict = rules::judge(&evidence, baseline);
        Self { evidence, baseline, verdict }
    }
}

impl<'a> Evidence<'a> {
    pub fn stance(&self, rank: Rank) -> &Stance<'a> {
        self.situation.of(rank.process)
    }

    pub fn coverage(&self, rank: Rank) -> &Coverage {
        &self.stance(rank).coverage
    }

    /// Whether its host hands work to a device, and so may be far ahead of what has happened.
    pub fn runs_ahead(&self, rank: Rank) -> bool {
        let is_on_device = self.job.members_of(rank).iter().any(|&member| self.meta[member].library.runs_on_device);
        is_on_device && !self.facts.activity(rank.process).is_device_timed
    }

    /// Whether all its waits were measured. Where a host runs ahead, that takes samples of its launches.
    pub fn are_waits_whole(&self, rank: Rank) -> bool {
        self.meta[rank.process].is_sampled || !self.runs_ahead(rank)
    }

    /// Whether it is known when it waited, and so when it did not.
    pub fn has_wait_log(&self, rank: Rank) -> bool {
        self.are_waits_whole(rank) && self.facts.activity(rank.process).has_waits
    }

    pub fn wait_log(&self, rank: Rank) -> &'a WaitLog {
        &self.facts.of(rank.process).waits
    }

    /// In nanoseconds, how far the clocks of these ranks may be apart.
    pub fn clock_uncertainty(&self, ranks: &[Rank]) -> u64 {
        let hosts = || ranks.iter().map(|rank| self.meta[rank.process].host);
        if hosts().min() == hosts().max() {
            return 0;
        }
        hosts().filter_map(|host| self.meta[host].clock.uncertainty_nanos).max().unwrap_or(0)
    }

    /// Whether the job uses MPI, and nothing that can be traced was found in use.
    pub fn is_plain_mpi(&self) -> bool {
        let meta = self.meta;
        meta.events == 0 && meta.members.is_empty() && meta.snapshots.iter().any(|snapshot| snapshot.look.has_mpi)
    }
}
