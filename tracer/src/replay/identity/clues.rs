//! What each process is for, as far as it and its relatives show. Launchers and helpers have a rank's variables too.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use crate::recording::ProcessRecord;
use crate::target::labels::{self, RANKS};
use crate::timeline::{Member, MemberId, Metadata, ProcessId};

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
    let mut variables = RANKS.iter().enumerate().filter(|(_, it)| labels::numbers_the_job(it.0, &record.environment));
    variables.find_map(|(variable, &(rank, size))| {
        Some(Claim { variable, place: Place { rank: number(rank)?, size: number(size) } })
    })
}

pub struct Clues<'a> {
    pub records: &'a Records,
    /// Each process's member of its default group, or else of its largest communicator. One that drives several devices
    /// goes by its first.
    pub widest: HashMap<ProcessId, MemberId>,
    /// Its place there.
    pub places: HashMap<ProcessId, Place>,
    /// Those that are in their default group there.
    in_default: HashSet<ProcessId>,
    with_library: HashSet<ProcessId>,
    /// They have started a rank, and have no communicator themselves.
    with_ranks_below: HashSet<ProcessId>,
    /// Their stacks show that they are launchers, whether or not they have started anything yet.
    known_launchers: HashSet<ProcessId>,
}

impl<'a> Clues<'a> {
    /// Each process must know its parent.
    pub fn new(meta: &Metadata, records: &'a Records) -> Self {
        let widest = widest_members(meta);
        let place = |member: &Member| Some(Place { rank: member.rank?, size: member.size });
        let mut clues = Self {
            records,
            places: widest.iter().filter_map(|(&id, &member)| Some((id, place(&meta[member])?))).collect(),
            in_default: widest.iter().filter(|(_, member)| meta[**member].is_default()).map(|(&id, _)| id).collect(),
            widest,
            with_library: records.keys().copied().filter(|&id| !meta[id].observed.is_empty()).collect(),
            with_ranks_below: HashSet::default(),
            known_launchers: HashSet::default(),
        };
        for snapshot in &meta.snapshots {
            if snapshot.look.has_library {
                clues.with_library.insert(snapshot.process);
            }
            if snapshot.look.is_launcher {
                clues.known_launchers.insert(snapshot.process);
            }
        }
        for &id in records.keys().filter(|&&id| clues.could_be_rank(id)).collect::<Vec<_>>() {
            let own = clues.claim(id);
            for above in meta.ancestors(id) {
                // Ranks that one process starts with no variables of their own are told by their communicators.
                let is_told_apart = own.is_some() && clues.claim(above) != own || clues.is_active(id);
                let is_launched = clues.known_launchers.contains(&above) && clues.has_library(id);
                if (is_told_apart || is_launched) && !clues.is_active(above) && !clues.has_started_peer(above, id) {
                    clues.with_ranks_below.insert(above);
                }
            }
        }
        clues
    }

    pub fn claim(&self, process: ProcessId) -> Option<Claim> {
        claim(&self.records[&process])
    }

    pub fn default_place(&self, process: ProcessId) -> Option<Place> {
        self.places.get(&process).copied().filter(|_| self.in_default.contains(&process))
    }

    /// Whether the first is rank 0, and has started the second with the same variables but another rank.
    pub fn has_started_peer(&self, above: ProcessId, below: ProcessId) -> bool {
        let Some((own, theirs)) = self.claim(above).zip(self.claim(below)) else { return false };
        let others = |id: ProcessId| self.records[&id].environment.iter().filter(|(key, _)| !labels::is_rank(key));
        let is_rank_0 = own.place.rank == 0 && self.has_library(above) && !self.known_launchers.contains(&above);
        is_rank_0 && own.variable == theirs.variable && theirs.place.rank > 0 && others(above).eq(others(below))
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

/// Of the communicators of a process, the one that says most of its world is the greatest by this.
fn width(member: &Member) -> impl Ord + use<> {
    (member.is_default(), !member.is_outside_worlds(), member.size)
}

fn widest_members(meta: &Metadata) -> HashMap<ProcessId, MemberId> {
    let mut widest = HashMap::default();
    for (id, member) in meta.member_ids().zip(&meta.members).filter(|(_, it)| it.rank.is_some() && it.size.is_some()) {
        if widest.get(&member.process).is_none_or(|&known: &MemberId| width(&meta[known]) < width(member)) {
            widest.insert(member.process, id);
        }
    }
    widest
}
