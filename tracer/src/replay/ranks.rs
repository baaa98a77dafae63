//! Which processes are the ranks of their job. Launchers and helpers have a rank's variables too.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::recording::ProcessRecord;
use crate::target::labels::RANKS;
use crate::timeline::{HostId, Metadata, ProcessId};

/// What a process's environment says: which variable, the rank, and the job's size.
type Claim = (usize, u32, Option<u32>);

pub fn claim(record: &ProcessRecord) -> Option<Claim> {
    let number = |variable| record.environment.get(variable)?.parse().ok();
    RANKS.iter().enumerate().find_map(|(index, &(rank, size))| Some((index, number(rank)?, number(size))))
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
    for &id in records.keys() {
        (meta[id].rank, meta[id].world_size) = (None, None);
    }
    let places = largest_places(meta);
    let mut launchers = HashSet::default();
    let mut rivals: BTreeMap<_, Vec<ProcessId>> = BTreeMap::new();
    for (&id, record) in records {
        let own = claim(record);
        // Ranks that one process starts with no variables of their own are told by their communicators.
        let is_rank = |above: &ProcessId| own.is_some() && claim(&records[above]) != own || places.contains_key(&id);
        launchers.extend(meta.ancestors(id).filter(is_rank).filter(|above| !places.contains_key(above)));
        rivals.entry((record.labels.get("job"), own)).or_default().push(id);
    }
    let largest = places.values().map(|&(_, size)| size).max();
    for ((_, claim), rivals) in rivals {
        let active: Vec<_> = rivals.iter().filter_map(|id| Some((*id, *places.get(id)?))).collect();
        let is_contested = active.windows(2).any(|pair| pair[0].1.0 != pair[1].1.0);
        let ranks: Vec<_> = match claim.filter(|_| !is_contested) {
            Some((_, rank, size)) if active.is_empty() => {
                let idle = rivals.iter().copied().filter(|id| !launchers.contains(id) && !records[id].is_copy);
                let is_probed = |id: ProcessId| {
                    !meta[id].observed.is_empty()
                        || meta.snapshots.iter().any(|it| it.process == id && it.look.has_library)
                };
                let best = idle.min_by_key(|&id| (!is_probed(id), meta.ancestors(id).count()));
                best.map(|id| (id, rank, size)).into_iter().collect()
            }
            Some((_, rank, size)) => active.iter().map(|&(id, _)| (id, rank, size)).collect(),
            None => {
                let full = active.iter().filter(|(_, place)| Some(place.1) == largest);
                let ranks: Vec<_> = full.map(|&(id, (rank, size))| (id, rank, Some(size))).collect();
                // Two with one rank are in different communicators, of which neither need be the whole job.
                let distinct: HashSet<_> = ranks.iter().map(|(_, rank, _)| rank).collect();
                if distinct.len() == ranks.len() { ranks.clone() } else { Vec::new() }
            }
        };
        for (id, rank, size) in ranks {
            (meta[id].rank, meta[id].world_size) = (Some(rank), size);
        }
    }
}

/// Each process's rank and size in its largest communicator. One that drives several devices goes by its first.
fn largest_places(meta: &Metadata) -> HashMap<ProcessId, (u32, u32)> {
    let mut places: HashMap<ProcessId, (u32, u32)> = HashMap::default();
    for member in &meta.members {
        if let Some((rank, size)) = member.rank.zip(member.size) {
            let place = places.entry(member.process).or_insert((rank, size));
            if size > place.1 {
                *place = (rank, size);
            }
        }
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::{CommLibrary, Host, Member, Process};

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
                meta.add_member(Member::new(process, CommLibrary::Gloo, rank, Some(2)));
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
