//! The communicators whose members are known before their jobs are. Processes that share one are in one job.

use std::collections::{BTreeMap, BTreeSet};

use super::clues::Records;
use crate::libraries::communicators::Evidence;
use crate::timeline::{MemberId, Metadata};

/// The members of each.
pub fn communicators(
    meta: &Metadata,
    records: &Records,
    evidence: &BTreeMap<MemberId, Evidence>,
) -> Vec<Vec<MemberId>> {
    let mut by_hash: BTreeMap<_, Vec<_>> = BTreeMap::new();
    let mut by_name: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (&id, own) in evidence.iter().filter(|(_, own)| own.id.is_some()) {
        let member = &meta[id];
        if member.library.has_random_ids {
            by_hash.entry(own.id).or_default().push(id);
        } else if member.is_outside_worlds() {
            by_name.entry((member.library, own.id, member.size)).or_default().push(id);
        }
    }
    let starter = |id: MemberId| (meta[meta[id].process].host, records.get(&meta[id].process).map(|it| it.parent_pid));
    let by_store = |namesakes: Vec<MemberId>| {
        let are_known = namesakes.iter().all(|id| evidence[id].fingerprint.is_some());
        split(namesakes, |id| evidence[&id].fingerprint.filter(|_| are_known))
    };
    let by_starter = |members: Vec<_>| if is_whole(meta, &members) { vec![members] } else { split(members, starter) };
    // Any job may choose a name, so it counts only where each rank is there, and only once.
    let named = by_name.into_values().flat_map(by_store).flat_map(by_starter);
    by_hash.into_values().chain(named.filter(|members| is_whole(meta, members))).collect()
}

fn split<K: Ord>(members: Vec<MemberId>, key: impl Fn(MemberId) -> K) -> Vec<Vec<MemberId>> {
    let mut parts: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for member in members {
        parts.entry(key(member)).or_default().push(member);
    }
    parts.into_values().collect()
}

fn is_whole(meta: &Metadata, members: &[MemberId]) -> bool {
    let ranks: BTreeSet<_> = members.iter().map(|&member| meta[member].rank).collect();
    ranks.len() == members.len() && meta[members[0]].size == Some(members.len() as u32)
}
