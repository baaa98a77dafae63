//! What each process is for, as far as it and its relatives show. Launchers and helpers have a rank's variables too.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::recording::ProcessRecord;
use crate::target::labels::{self, RANKS};
use crate::timeline::{Metadata, ProcessId};

pub type Records = BTreeMap<ProcessId, ProcessRecord>;

/// What a process's environment says of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Claim {
    /// An index of [`RANKS`].
    pub variable: usize,
    pub place: Place,
}

/// A rank, and how many there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Place {
    pub rank: u32,
    pub size: Option<u32>,
}

pub fn claim(record: &ProcessRecord) -> Option<Claim> {
    let number = |variable| record.environment.get(variable)?.parse().ok();
    RANKS.iter().enumerate().find_map(|(variable, &(rank, size))| {
        Some(Claim { variable, place: Place { rank: number(rank)?, size: number(size) } })
    })
}

pub struct Roles<'a> {
    pub records: &'a Records,
    /// Each process's place in its largest communicator. One that drives several devices goes by its first.
    pub places: HashMap<ProcessId, Place>,
    with_library: HashSet<ProcessId>,
    /// They have started a rank, and have no communicator themselves.
    with_ranks_below: HashSet<ProcessId>,
    /// Their stacks show that they are launchers, whether or not they have started anything yet.
    known_launchers: HashSet<ProcessId>,
}

impl<'a> Roles<'a> {
    /// Each process must know its parent.
    pub fn new(meta: &Metadata, records: &'a Records) -> Self {
        let mut roles = Self {
            records,
            places: largest_places(meta),
            with_library: records.keys().copied().filter(|&id| !meta[id].observed.is_empty()).collect(),
            with_ranks_below: HashSet::default(),
            known_launchers: HashSet::default(),
        };
        for snapshot in &meta.snapshots {
            if snapshot.look.has_library {
                roles.with_library.insert(snapshot.process);
            }
            if snapshot.look.is_launcher {
                roles.known_launchers.insert(snapshot.process);
            }
        }
        for &id in records.keys().filter(|&&id| roles.could_be_rank(id)).collect::<Vec<_>>() {
            let own = roles.claim(id);
            for above in meta.ancestors(id) {
                // Ranks that one process starts with no variables of their own are told by their communicators.
                let is_told_apart = own.is_some() && roles.claim(above) != own || roles.is_active(id);
                let is_launched = roles.known_launchers.contains(&above) && roles.has_library(id);
                if (is_told_apart || is_launched) && !roles.is_active(above) {
                    roles.with_ranks_below.insert(above);
                }
            }
        }
        roles
    }

    pub fn claim(&self, process: ProcessId) -> Option<Claim> {
        claim(&self.records[&process])
    }

    /// Whether it is in a communicator.
    pub fn is_active(&self, process: ProcessId) -> bool {
        self.places.contains_key(&process)
    }

    pub fn has_library(&self, process: ProcessId) -> bool {
        self.with_library.contains(&process) || self.is_active(process)
    }

    pub fn has_ranks_below(&self, process: ProcessId) -> bool {
        self.with_ranks_below.contains(&process)
    }

    pub fn is_launcher(&self, process: ProcessId) -> bool {
        self.has_ranks_below(process) || self.is_known_launcher(process)
    }

    /// By its own stack.
    pub fn is_known_launcher(&self, process: ProcessId) -> bool {
        self.known_launchers.contains(&process) && !self.is_active(process)
    }

    /// One that has yet to load a library counts only if its variables were meant for it.
    pub fn could_be_rank(&self, process: ProcessId) -> bool {
        let is_meant = |claim: Claim| !labels::is_set_everywhere(RANKS[claim.variable].0);
        let is_numbered = !self.records[&process].is_copy && self.claim(process).is_some_and(is_meant);
        self.has_library(process) || is_numbered
    }
}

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
