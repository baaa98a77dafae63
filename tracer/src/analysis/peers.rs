//! Which ranks do like work, and so can be compared. The stages of a pipeline differ by design, and so do the
//! worlds of a job.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use crate::analysis::job::Rank;
use crate::analysis::{Evidence, channels};
use crate::timeline::MemberId;

/// Members of one communicator that do one sort of work, and hold the same place in their pipelines, or have none.
pub struct PeerGroup {
    pub members: Vec<MemberId>,
    pub ranks: Vec<Rank>,
}

pub struct Peers {
    pub groups: Vec<PeerGroup>,
    /// The recorded stages of each.
    pub pipelines: Vec<Vec<Rank>>,
    /// For each stage, how far off the ranks are that it passes work to and from.
    places: BTreeMap<Rank, BTreeSet<i64>>,
}

impl Peers {
    pub fn of(evidence: &Evidence) -> Self {
        let Evidence { meta, facts, job, .. } = evidence;
        let mut places: BTreeMap<Rank, BTreeSet<i64>> = BTreeMap::new();
        for (member, own) in facts.members().filter(|(member, _)| !is_all_to_all(evidence, *member)) {
            for &peer in own.sends.keys().chain(own.receives.keys()) {
                let distance = i64::from(peer) - i64::from(meta[member].rank.unwrap_or(0));
                places.entry(job.owner(member)).or_default().insert(distance);
            }
        }
        let size_of_world = |member: MemberId| match &meta[meta[member].process] {
            process if process.world.is_some() => process.world_size,
            _ => job.size,
        };
        let mut groups = Vec::new();
        for members in job.communicators.values() {
            let mut by_place: BTreeMap<_, Vec<MemberId>> = BTreeMap::new();
            for &member in members.iter().filter(|&&member| facts.meetings.of(member).meetings > 0) {
                let place = places.get(&job.owner(member));
                // The whole job has every stage, and those in the middle look alike.
                if place.is_none() || meta[member].size < size_of_world(member) {
                    by_place.entry((meta[meta[member].process].sort_of_work(), place)).or_default().push(member);
                }
            }
            for members in by_place.into_values().filter(|members| members.len() > 1) {
                groups.push(PeerGroup { ranks: members.iter().map(|&member| job.owner(member)).collect(), members });
            }
        }
        Self { groups, pipelines: pipelines(evidence, &places.keys().copied().collect::<Vec<_>>()), places }
    }

    pub fn is_stage(&self, rank: Rank) -> bool {
        self.places.contains_key(&rank)
    }
}

/// An all-to-all may be made of sends and receives. In a pipeline, no stage sends to itself or to more than two others.
fn is_all_to_all(Evidence { meta, facts, .. }: &Evidence, member: MemberId) -> bool {
    let Some(own) = facts.member(meta, member) else { return false };
    own.sends.len() > 2 || meta[member].rank.is_some_and(|rank| own.sends.contains_key(&rank))
}

/// `stages` are in order.
fn pipelines(evidence: &Evidence, stages: &[Rank]) -> Vec<Vec<Rank>> {
    let mut joined = UnionFind::new(stages.len());
    let index = |member| stages.binary_search(&evidence.job.owner(member)).ok();
    for channel in channels::all(evidence).iter().filter(|channel| !is_all_to_all(evidence, channel.sender)) {
        if let Some((sender, receiver)) = index(channel.sender).zip(index(channel.receiver)) {
            joined.union(sender, receiver);
        }
    }
    let mut pipelines: BTreeMap<usize, Vec<Rank>> = BTreeMap::new();
    for (pipeline, &stage) in joined.into_labeling().into_iter().zip(stages) {
        pipelines.entry(pipeline).or_default().push(stage);
    }
    pipelines.into_values().collect()
}
