//! Which processes are the ranks of their job, and their numbers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::roles::{Claim, Place, Records, Roles};
use crate::libraries::decode::OWN;
use crate::recording::ProcessRecord;
use crate::timeline::{HostId, Metadata, ProcessId};

/// The rank of a process that is replayed by itself, by all its evidence so far.
pub fn rank_alone(meta: &mut Metadata, record: &ProcessRecord) -> Option<u32> {
    assign(meta, &[(OWN, record.clone())].into());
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

/// Each process must know its parent and its job.
pub fn assign(meta: &mut Metadata, records: &Records) {
    let roles = Roles::new(meta, records);
    let mut jobs: BTreeMap<Option<String>, Vec<ProcessId>> = BTreeMap::new();
    for &id in records.keys() {
        meta[id].rank = None;
        meta[id].world_size = None;
        if roles.could_be_rank(id) && !roles.is_launcher(id) {
            jobs.entry(meta[id].job.clone()).or_default().push(id);
        }
    }
    for processes in jobs.values() {
        let mut ranks = places_in_job(meta, &roles, processes);
        ranks.extend(last_one_missing(meta, &roles, processes, &ranks));
        for (process, place) in ranks {
            meta[process].rank = Some(place.rank);
            meta[process].world_size = place.size;
        }
    }
}

fn places_in_job(meta: &Metadata, roles: &Roles, processes: &[ProcessId]) -> BTreeMap<ProcessId, Place> {
    let largest = processes.iter().filter_map(|id| roles.places.get(id)?.size).max();
    let mut by_claim: BTreeMap<Option<Claim>, Vec<ProcessId>> = BTreeMap::new();
    for &id in processes {
        by_claim.entry(roles.claim(id)).or_default().push(id);
    }
    // The launcher that is nearest to the ranks has numbered them. Those around it number other things, such as hosts.
    let scale = |claim: Claim| (Reverse(claim.variable), claim.place.size);
    let with_library = processes.iter().filter(|&&id| roles.has_library(id));
    let scale_of_ranks = with_library.filter_map(|&id| roles.claim(id)).map(scale).max();

    let mut places = BTreeMap::new();
    for (claim, rivals) in by_claim {
        let (active, idle): (Vec<_>, Vec<_>) = rivals.into_iter().partition(|&id| roles.is_active(id));
        match claim {
            Some(claim) if active.is_empty() => {
                let idle =
                    idle.into_iter().filter(|id| !roles.records[id].is_copy && Some(scale(claim)) >= scale_of_ranks);
                let best = idle.min_by_key(|&id| (!roles.has_library(id), meta.ancestors(id).count()));
                places.extend(best.map(|id| (id, claim.place)));
            }
            Some(claim) if !is_only_inherited(roles, claim, &active) => {
                places.extend(active.iter().map(|&id| (id, claim.place)));
            }
            _ => {
                let full: Vec<_> = active.into_iter().filter(|id| roles.places[id].size == largest).collect();
                // Two with one rank are in different communicators, of which neither need be the whole job.
                let distinct: HashSet<_> = full.iter().map(|id| roles.places[id].rank).collect();
                if distinct.len() == full.len() {
                    places.extend(full.into_iter().map(|id| (id, roles.places[&id])));
                }
            }
        }
    }
    places
}

/// All that `mp.spawn` starts have their parent's variables, which their communicators then belie.
fn is_only_inherited(roles: &Roles, claim: Claim, active: &[ProcessId]) -> bool {
    let first = roles.places[&active[0]];
    let is_outgrown = roles.records[&active[0]].is_copy && claim.place.size.is_some() && first.size > claim.place.size;
    is_outgrown || active.iter().any(|id| roles.places[id].rank != first.rank)
}

/// A rank that never got into a communicator, and has no variable of its own, has the one number that is left.
fn last_one_missing(
    meta: &Metadata,
    roles: &Roles,
    processes: &[ProcessId],
    ranks: &BTreeMap<ProcessId, Place>,
) -> Option<(ProcessId, Place)> {
    let size = ranks.values().filter_map(|place| place.size).max()?;
    let numbers: BTreeSet<_> = ranks.values().map(|place| place.rank).collect();
    if numbers.len() + 1 != size as usize {
        return None;
    }
    let origin = |id: &ProcessId| (meta[*id].host, roles.records[id].parent_pid, roles.claim(*id));
    let origins: HashSet<_> = ranks.keys().map(origin).collect();
    let is_sibling =
        |id: &&ProcessId| !ranks.contains_key(id) && !roles.is_active(**id) && origins.contains(&origin(id));
    let [&only] = processes.iter().filter(is_sibling).collect::<Vec<_>>()[..] else { return None };
    let rank = (0..size).find(|number| !numbers.contains(number))?;
    Some((only, Place { rank, size: Some(size) }))
}
