//! What the rules judge: the facts of each rank, and the joins of their calls across ranks.
//!
//! Files and ClickHouse get a rank's facts from the same [`Tally`]. Only the joins are written twice, here and in SQL.

pub mod beats;
pub mod device;
mod fold;
pub mod meetings;
pub mod network;
pub mod numbering;
pub mod profile;
pub mod queue;
pub mod rank;
pub mod recent;
mod signature;
pub mod steps;
mod tally;
pub mod wait_log;
mod waits;

use std::collections::{BTreeMap, BTreeSet};

pub use fold::{fold, matters};
use meetings::Meetings;
use network::NetworkFacts;
pub use rank::RankFacts;
use rank::{Activity, MemberFacts, Totals};
pub use signature::Signature;
use steps::Step;
pub use tally::Tally;
pub use waits::BRIEF_NANOS;

use crate::timeline::{CollectiveKind, MemberId, Metadata, ProcessId};

#[derive(Default)]
pub struct Facts {
    /// By process.
    pub ranks: Vec<RankFacts>,
    pub meetings: Meetings,
    /// Where no optimizer marks the steps: the times between one rank's rarest recurring collectives.
    pub beats: Vec<Step>,
    /// Communicators whose calls could not be lined up across ranks.
    pub unaligned: BTreeSet<String>,
}

impl Facts {
    pub fn of(&self, process: ProcessId) -> &RankFacts {
        &self.ranks[process.0 as usize]
    }

    pub fn activity(&self, process: ProcessId) -> &Activity {
        &self.of(process).activity
    }

    pub fn activities(&self) -> impl Iterator<Item = &Activity> {
        self.ranks.iter().map(|rank| &rank.activity)
    }

    pub fn member(&self, meta: &Metadata, member: MemberId) -> Option<&MemberFacts> {
        self.of(meta[member].process).members.get(&member)
    }

    pub fn network(&self, meta: &Metadata, member: MemberId) -> Option<&NetworkFacts> {
        self.of(meta[member].process).network.get(&member)
    }

    pub fn members(&self) -> impl Iterator<Item = (MemberId, &MemberFacts)> {
        self.ranks.iter().flat_map(|rank| &rank.members).map(|(&member, facts)| (member, facts))
    }

    /// Over all ranks.
    pub fn totals(&self) -> BTreeMap<CollectiveKind, Totals> {
        let mut all: BTreeMap<_, Totals> = BTreeMap::new();
        for (&kind, totals) in self.ranks.iter().flat_map(|rank| &rank.totals) {
            all.entry(kind).or_default().add(totals);
        }
        all
    }

    /// The process that has the most steps, if any has one.
    pub fn with_most_steps(&self) -> Option<ProcessId> {
        let all = (0..).map(ProcessId).zip(&self.ranks).filter(|(_, rank)| !rank.steps.is_empty());
        all.max_by_key(|(_, rank)| rank.step_count()).map(|(process, _)| process)
    }

    pub fn most_steps(&self) -> &[Step] {
        self.with_most_steps().map_or(&[], |process| &self.of(process).steps)
    }

    /// The steps that an optimizer marks, or else the times between recurring collectives.
    pub fn steps_or_beats(&self) -> &[Step] {
        if self.most_steps().is_empty() { &self.beats } else { self.most_steps() }
    }

    /// In nanoseconds, or 0 if there is none.
    pub fn median_step(&self) -> u64 {
        crate::timeline::median(self.steps_or_beats().iter().map(|step| step.mean(step.length) as u64)).unwrap_or(0)
    }

    /// The rank whose collectives must stand for the steps, if none has any: the first to get anywhere.
    pub fn needs_beats_of(&self) -> Option<ProcessId> {
        let callers = (0..).map(ProcessId).zip(self.activities()).filter(|(_, activity)| activity.collectives > 0);
        let (first, _) = callers.min_by_key(|(_, activity)| activity.first)?;
        self.most_steps().is_empty().then_some(first)
    }
}
