//! Which processes are the ranks of their job, and their numbers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::clues::{Claim, Clues, Place, Records};
use crate::libraries::decode::OWN;
use crate::recording::ProcessRecord;
use crate::timeline::{HostId, MemberId, Metadata, ProcessId};

/// The rank of a process that is replayed by itself, by all its evidence so far.
pub fn rank_alone(meta: &mut Metadata, record: &ProcessRecord) -> Option<u32> {
    assign(meta, &[(OWN, record.clone())].into(), &BTreeSet::new());
    meta[OWN].rank
}

pub fn find_parents(meta: &mut Metadata, records: &Records) {
    let by_pid: HashMap<(HostId, u32), ProcessId> =
        records.iter().map(|(&id, it)| ((meta[id].host, it.pid), id)).collect();
    for (&id, record) in records {
        let parent = by_pid.get(&(meta[id].host, record.parent_pid)).copied();
        meta[id].parent = parent.filter(|&parent| parent != id && records[&parent].started <= record.started);
    }
}

/// Each process must know its parent, its job and its world. `joining` are the members of communicators that join worlds.
pub fn assign(meta: &mut Metadata, records: &Records, joining: &BTreeSet<MemberId>) {
    let clues = Clues::new(meta, records);
    let mut worlds: BTreeMap<_, Vec<ProcessId>> = BTreeMap::new();
    for &id in records.keys() {
        meta[id].rank = None;
        meta[id].world_size = None;
        if clues.could_be_rank(id) && !clues.is_launcher(id) {
            worlds.entry((meta[id].job.clone(), meta[id].world.clone())).or_default().push(id);
        }
    }
    for processes in worlds.values() {
        let mut ranks = places_in_world(meta, &clues, processes);
        ranks.extend(last_one_missing(meta, &clues, processes, &ranks));
        for (process, place) in ranks {
            let is_claimed = clues.claim(process).is_some_and(|claim| claim.place == place);
            let is_of_several_worlds = !is_claimed && clues.widest.get(&process).is_some_and(|it| joining.contains(it));
            meta[process].rank = Some(place.rank);
            meta[process].world_size = place.size.filter(|_| !is_of_several_worlds);
        }
    }
}

fn places_in_world(meta: &Metadata, clues: &Clues, processes: &[ProcessId]) -> BTreeMap<ProcessId, Place> {
    let of_default_group = processes.iter().filter_map(|&id| clues.default_place(id)?.size).max();
    let largest = of_default_group.or_else(|| processes.iter().filter_map(|id| clues.places.get(id)?.size).max());
    let mut by_claim: BTreeMap<Option<Claim>, Vec<ProcessId>> = BTreeMap::new();
    for &id in processes {
        by_claim.entry(clues.claim(id)).or_default().push(id);
    }
    // The launcher that is nearest to the ranks has numbered them. Those around it number other things, such as hosts.
    let scale = |claim: Claim| (Reverse(claim.variable), claim.place.size);
    let with_library = processes.iter().filter(|&&id| clues.has_library(id));
    let scale_of_ranks = with_library.filter_map(|&id| clues.claim(id)).map(scale).max();

    let mut places = BTreeMap::new();
    for (claim, rivals) in by_claim {
        let (active, idle): (Vec<_>, Vec<_>) = rivals.into_iter().partition(|&id| clues.is_active(id));
        match claim {
            Some(claim) if active.is_empty() => {
                let idle =
                    idle.into_iter().filter(|id| !clues.records[id].is_copy && Some(scale(claim)) >= scale_of_ranks);
                let best = idle.min_by_key(|&id| (!clues.has_library(id), meta.ancestors(id).count()));
                places.extend(best.map(|id| (id, claim.place)));
            }
            Some(claim) if !is_only_inherited(clues, claim, &active) => {
                places.extend(active.iter().map(|&id| (id, claim.place)));
            }
            _ => {
                let full: Vec<_> = active.into_iter().filter(|id| clues.places[id].size == largest).collect();
                // Two with one rank are in different communicators, of which neither need be the whole job.
                let distinct: HashSet<_> = full.iter().map(|id| clues.places[id].rank).collect();
                if distinct.len() == full.len() {
                    places.extend(full.into_iter().map(|id| (id, clues.places[&id])));
                }
            }
        }
    }
    places
}

/// All that `mp.spawn` starts have their parent's variables, which their communicators then belie.
fn is_only_inherited(clues: &Clues, claim: Claim, active: &[ProcessId]) -> bool {
    let first = clues.places[&active[0]];
    let is_outgrown = clues.records[&active[0]].is_copy && claim.place.size.is_some() && first.size > claim.place.size;
    is_outgrown || active.iter().any(|id| clues.places[id].rank != first.rank)
}

/// A rank that never got into a communicator, and has no variable of its own, has the one number that is left.
fn last_one_missing(
    meta: &Metadata,
    clues: &Clues,
    processes: &[ProcessId],
    ranks: &BTreeMap<ProcessId, Place>,
) -> Option<(ProcessId, Place)> {
    let size = ranks.values().filter_map(|place| place.size).max()?;
    let numbers: BTreeSet<_> = ranks.values().map(|place| place.rank).collect();
    if numbers.len() + 1 != size as usize {
        return None;
    }
    let origin = |id: &ProcessId| (meta[*id].host, clues.records[id].parent_pid);
    let origins: HashSet<_> = ranks.keys().map(origin).collect();
    let claims: HashSet<_> = ranks.keys().filter_map(|&id| clues.claim(id)).collect();
    let has_own_claim = |id| !clues.records[&id].is_copy && clues.claim(id).is_some_and(|own| !claims.contains(&own));
    let is_unplaced = |id: &ProcessId| !ranks.contains_key(id) && !clues.is_active(*id) && !has_own_claim(*id);
    let is_sibling = |id: &&ProcessId| is_unplaced(id) && origins.contains(&origin(id));
    let [&only] = processes.iter().filter(is_sibling).collect::<Vec<_>>()[..] else { return None };
    let rank = (0..size).find(|number| !numbers.contains(number))?;
    Some((only, Place { rank, size: Some(size) }))
}
