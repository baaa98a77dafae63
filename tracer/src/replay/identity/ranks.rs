//! Which processes are the ranks of their job. Launchers and helpers have a rank's variables too.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::libraries::decode::OWN;
use crate::recording::ProcessRecord;
use crate::target::labels::RANKS;
use crate::timeline::{HostId, Metadata, ProcessId};

/// What a process's environment says of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    /// An index of [`RANKS`].
    variable: usize,
    place: Place,
}

/// A rank, and how many there are.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    rank: u32,
    size: Option<u32>,
}

pub fn claim(record: &ProcessRecord) -> Option<Claim> {
    let number = |variable| record.environment.get(variable)?.parse().ok();
    RANKS.iter().enumerate().find_map(|(variable, &(rank, size))| {
        Some(Claim { variable, place: Place { rank: number(rank)?, size: number(size) } })
    })
}

/// The rank of a process that is replayed by itself, by all its evidence so far.
pub fn rank_alone(meta: &mut Metadata, record: &ProcessRecord) -> Option<u32> {
    assign(meta, &[(OWN, record.clone())].into());
    meta[OWN].rank
}

pub fn find_parents(meta: &mut Metadata, records: &BTreeMap<ProcessId, ProcessRecord>) {
    let by_pid: HashMap<(HostId, u32), ProcessId> =
        records.iter().map(|(&id, it)| ((meta[id].host, it.pid), id)).collect();
    for (&id, record) in records {
        let parent = by_pid.get(&(meta[id].host, record.parent_pid)).copied();
        meta[id].parent = parent.filter(|&parent| parent != id && records[&parent].started <= record.started);
    }
}

/// Each process must know its parent.
pub fn assign(meta: &mut Metadata, records: &BTreeMap<ProcessId, ProcessRecord>) {
    let places = largest_places(meta);
    let largest = places.values().map(|place| place.size).max().flatten();
    let launchers = launchers(meta, records, &places);
    let mut by_claim: BTreeMap<_, Vec<ProcessId>> = BTreeMap::new();
    for (&id, record) in records {
        by_claim.entry((record.labels.get("job"), claim(record))).or_default().push(id);
        meta[id].rank = None;
        meta[id].world_size = None;
    }
    let looked_at = meta.snapshots.iter().filter(|snapshot| snapshot.look.has_library);
    let with_library: HashSet<_> = looked_at.map(|snapshot| snapshot.process).collect();
    for ((_, claim), rivals) in by_claim {
        let active: Vec<_> = rivals.iter().copied().filter(|id| places.contains_key(id)).collect();
        let is_contested = active.iter().any(|id| places[id].rank != places[&active[0]].rank);
        let Some(claim) = claim.filter(|_| !is_contested) else {
            let full: Vec<_> = active.into_iter().filter(|id| places[id].size == largest).collect();
            // Two with one rank are in different communicators, of which neither need be the whole job.
            let distinct: HashSet<_> = full.iter().map(|id| places[id].rank).collect();
            if distinct.len() == full.len() {
                for id in full {
                    give(meta, id, places[&id]);
                }
            }
            continue;
        };
        if active.is_empty() {
            let is_probed = |id: ProcessId| !meta[id].observed.is_empty() || with_library.contains(&id);
            let idle = rivals.into_iter().filter(|id| !launchers.contains(id) && !records[id].is_copy);
            if let Some(best) = idle.min_by_key(|&id| (!is_probed(id), meta.ancestors(id).count())) {
                give(meta, best, claim.place);
            }
        }
        for id in active {
            give(meta, id, claim.place);
        }
    }
}

fn give(meta: &mut Metadata, process: ProcessId, place: Place) {
    meta[process].rank = Some(place.rank);
    meta[process].world_size = place.size;
}

/// The processes that have started a rank, and have no communicator themselves.
fn launchers(
    meta: &Metadata,
    records: &BTreeMap<ProcessId, ProcessRecord>,
    places: &HashMap<ProcessId, Place>,
) -> HashSet<ProcessId> {
    let mut launchers = HashSet::default();
    for (&id, record) in records {
        let own = claim(record);
        for above in meta.ancestors(id).filter(|above| !places.contains_key(above)) {
            // Ranks that one process starts with no variables of their own are told by their communicators.
            if own.is_some() && claim(&records[&above]) != own || places.contains_key(&id) {
                launchers.insert(above);
            }
        }
    }
    launchers
}

/// Each process's place in its largest communicator. One that drives several devices goes by its first.
fn largest_places(meta: &Metadata) -> HashMap<ProcessId, Place> {
    let mut places: HashMap<ProcessId, Place> = HashMap::default();
    for member in &meta.members {
        if let (Some(rank), size @ Some(_)) = (member.rank, member.size)
            && places.get(&member.process).is_none_or(|known| known.size < size)
        {
            places.insert(member.process, Place { rank, size });
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::{Host, Member, Process};

    /// Each process has its parent's index, its variable, whether it is a copy, and its rank in a communicator of 2.
    fn ranks(processes: &[(u32, &str, bool, Option<u32>)]) -> Vec<Option<u32>> {
        let (mut meta, mut records) = (Metadata::default(), BTreeMap::new());
        let host = meta.add_host(Host::default());
        for (&(parent_pid, variable, is_copy, rank), pid) in processes.iter().zip(0..) {
            let process = meta.add_process(Process::new(host, pid.into(), "python"));
            let environment =
                variable.split_once('=').map(|(key, value)| (key.into(), value.into())).into_iter().collect();
            records.insert(process, ProcessRecord { pid, parent_pid, environment, is_copy, ..Default::default() });
            if rank.is_some() {
                meta.add_member(Member::new(process, &crate::libraries::nccl::COMMS, rank, Some(2)));
            }
        }
        find_parents(&mut meta, &records);
        assign(&mut meta, &records);
        meta.processes.iter().map(|process| process.rank).collect()
    }

    #[test]
    fn torchrun_under_srun_and_a_loaders_worker_are_not_ranks() {
        let job = [(9, "SLURM_PROCID=0", false, None), (0, "RANK=1", false, None), (1, "RANK=1", true, None)];
        assert_eq!(ranks(&job), [None, Some(1), None]);
    }

    #[test]
    fn a_shell_around_a_rank_is_not_the_rank() {
        assert_eq!(ranks(&[(9, "RANK=1", false, None), (0, "RANK=1", false, Some(1))]), [None, Some(1)]);
    }

    #[test]
    fn ranks_spawned_with_their_parents_variable_go_by_their_communicator() {
        let inherited = "SLURM_PROCID=0";
        let job = [(9, inherited, false, None), (0, inherited, true, Some(1)), (0, inherited, true, Some(0))];
        assert_eq!(ranks(&job), [None, Some(1), Some(0)]);
    }

    #[test]
    fn the_halves_of_a_split_give_no_rank_in_the_job() {
        assert_eq!(ranks(&[(9, "", false, Some(0)), (9, "", false, Some(0))]), [None, None]);
    }
}
