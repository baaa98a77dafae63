//! Describes a hang once it is known who is at fault, or that no one can be named.

use super::{Awaited, Case, CountsAre, Hang, Shape, Stall, only};
use crate::analysis::Evidence;
use crate::analysis::history::Past;
use crate::analysis::job::Ranks;
use crate::analysis::rules::below::{Blockage, Uncovered};
use crate::analysis::waiting::{Split, WaitGraph, counts, threads};

impl Case<'_> {
    pub(super) fn held_up_by(&self, mut culprits: Ranks, mut stall: Stall) -> Hang {
        stall.waiting.extend(self.graph.held_up_by(&culprits));
        let split = self.graph.awaited_split(&culprits);
        let in_setup = self.in_setup(&stall.waiting);
        let shape = if !in_setup.is_empty() {
            if self.graph.sinks(&in_setup).is_empty()
                && !self.are_in_one_place(&culprits)
                && self.has_members(&in_setup)
            {
                // Nothing says who belongs to a subgroup that is still being made.
                culprits = only(&culprits, |rank| !self.graph.held_up_by(&[rank].into()).is_empty());
            }
            Shape::InSetup(in_setup)
        } else if split.is_some() {
            Shape::NotEntered
        } else {
            Shape::Elsewhere
        };
        let awaited =
            split.map_or_else(|| self.awaited_by(&stall.waiting), |split| awaited(self.evidence, self.graph, split));
        Hang { shape, culprits, stall, awaited }
    }

    /// A few ranks that go on to their next collective, and leave the others to make a communicator, close a cycle too.
    pub(super) fn left_in_setup(&self, stall: &Stall) -> Option<Hang> {
        let in_setup = self.in_setup(&stall.waiting);
        let mut culprits = Ranks::new();
        for edge in self.graph.edges().iter().filter(|edge| !edge.waiting.is_disjoint(&in_setup)) {
            culprits.extend(&edge.awaited - &in_setup);
        }
        if culprits.is_empty() || culprits.len() > in_setup.len() {
            return None;
        }
        Some(self.left_in_setup_by(culprits, stall))
    }

    pub(super) fn blocked_below(
        &self,
        Blockage { place, culprits, member, collective }: Blockage,
        stall: Stall,
    ) -> Hang {
        let communicator = self.evidence.meta[member].communicator.clone();
        let by_calls = self.awaited_by(if culprits.is_empty() { &stall.waiting } else { &culprits });
        let awaited = match by_calls.communicator == communicator {
            true => by_calls,
            false => Awaited { collective: collective.map(|kind| kind.name().into()), seq: None, communicator },
        };
        let stall = Stall { waiting: &stall.waiting - &culprits, ..stall };
        Hang { shape: Shape::Below(place), culprits, stall, awaited }
    }

    pub(super) fn without_sink(&self, unclear: Ranks, stall: Stall, uncovered: Option<Uncovered>) -> Hang {
        let job = &self.evidence.job;
        let in_setup = self.in_setup(&stall.waiting);
        // Among more ranks, one that waits for something else may be no member of what is being made.
        if job.size == Some(2) && in_setup.len() == 1 {
            return self.left_in_setup_by(&stall.waiting - &in_setup, &stall);
        }
        let shape = if !in_setup.is_empty() {
            Shape::InSetup(in_setup)
        } else if !unclear.is_empty() {
            Shape::Unclear(unclear)
        } else if job.absent.count > 0 {
            Shape::AmongAbsent
        } else {
            Shape::AllWait {
                counts: self.counts_are(),
                were_calls_seen: job.ranks().all(|rank| self.are_calls_known(rank)),
                uncovered,
            }
        };
        let awaited = self.awaited_by(&stall.waiting);
        Hang { shape, culprits: Ranks::new(), stall, awaited }
    }

    fn left_in_setup_by(&self, culprits: Ranks, stall: &Stall) -> Hang {
        let in_setup = self.in_setup(&stall.waiting);
        let stall = Stall { waiting: &stall.waiting - &culprits, nanos: stall.nanos };
        Hang { awaited: self.awaited_by(&in_setup), shape: Shape::InSetup(in_setup), culprits, stall }
    }

    fn has_members(&self, ranks: &Ranks) -> bool {
        ranks.iter().any(|&rank| !self.evidence.job.members_of(rank).is_empty())
    }

    fn are_in_one_place(&self, ranks: &Ranks) -> bool {
        let mut places = ranks.iter().map(|&rank| threads::of(self.evidence, rank).map(crate::analysis::stacks::spots));
        let first = places.next();
        places.all(|place| Some(place) == first)
    }

    fn counts_are(&self) -> CountsAre {
        let counted: Ranks = self.graph.counts.values().flatten().map(|count| count.rank).collect();
        if self.graph.has_edges() {
            CountsAre::Uneven
        } else if counted.len() == self.evidence.job.recorded() {
            CountsAre::Level
        } else {
            CountsAre::Unknown
        }
    }

    fn awaited_by(&self, waiting: &Ranks) -> Awaited {
        let stuck = waiting.iter().filter_map(|&rank| self.evidence.stuck_call(rank));
        if let Some(oldest) = stuck.min_by_key(|past| past.call.created) {
            return awaited_call(self.evidence, oldest);
        }
        for &member in waiting.iter().flat_map(|&rank| self.evidence.job.members_of(rank)) {
            if let Some(inside) = counts::inside(self.evidence, member).into_iter().next() {
                let communicator = self.evidence.meta[member].communicator.clone();
                return Awaited { collective: Some(inside.name), seq: inside.seq, communicator };
            }
        }
        Awaited::default()
    }
}

pub fn awaited(evidence: &Evidence, graph: &WaitGraph, split: Split) -> Awaited {
    let collective = counts::name_of(evidence, &graph.counts, split);
    Awaited { collective, seq: Some(split.seq), communicator: Some(split.series.communicator.into()) }
}

pub(super) fn awaited_call(evidence: &Evidence, past: Past) -> Awaited {
    let collective = past.operation.kind().map(|kind| kind.name().into());
    Awaited { collective, seq: past.call.seq, communicator: evidence.meta[past.member].communicator.clone() }
}
