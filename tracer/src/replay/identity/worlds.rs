//! Tells worlds apart: the sets of workers that number their ranks together. Most jobs are one world.
//!
//! A world has each rank once. So workers with one name are one world until two of them have the same rank, and are then
//! divided by ever finer evidence until no two have.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;

use foldhash::{HashMap, HashSet};
use petgraph::unionfind::UnionFind;

use super::clues::{Claim, Clues, Records};
use super::shared;
use crate::libraries::communicators::Evidence;
use crate::target::labels;
use crate::timeline::{HostId, MemberId, Metadata, ProcessId};

pub type World = Vec<ProcessId>;

/// What only one worker of a world can have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Seat {
    Claimed {
        variable: usize,
        rank: u32,
    },
    /// In its default group, or else in its largest communicator.
    Member {
        rank: u32,
    },
}

/// What the workers of one world have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Tie<'a> {
    Label(&'a str),
    /// The hosts of a job may know their master by different addresses.
    Port(&'a str),
    /// No variable names their job.
    NoName,
    /// Where they meet, and the variables that are the same on all ranks.
    Rendezvous {
        host: Option<HostId>,
        variables: [Option<&'a String>; 3],
        size: Option<u32>,
    },
    Step(Option<&'a String>),
    /// Of their default group.
    Fingerprint(Option<u64>),
    /// `None` for those whose title does not tell.
    Title(Option<&'a String>),
    Starter(Starter),
    /// An index of the shared ones.
    Communicator(usize),
    NoCommunicator,
}

/// The process that has started a worker, which need not be on record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Starter {
    host: HostId,
    pid: u32,
}

/// Ways to tell worlds apart, from the coarsest to the finest.
#[derive(Clone, Copy)]
enum Sign {
    Rendezvous,
    Step,
    Fingerprint,
    Title,
    StarterOrCommunicator,
    Communicator,
}

pub struct Workers<'a> {
    pub meta: &'a Metadata,
    pub clues: Clues<'a>,
    /// The members of each communicator that is known without knowing the jobs.
    pub shared: Vec<Vec<MemberId>>,
    default_fingerprints: HashMap<ProcessId, u64>,
    all: Vec<ProcessId>,
    seats: HashMap<ProcessId, Vec<Seat>>,
    /// Those of the shared communicators that may lie within one world.
    communicators: HashMap<ProcessId, Vec<usize>>,
}

impl<'a> Workers<'a> {
    pub fn new(meta: &'a Metadata, records: &'a Records, evidence: &BTreeMap<MemberId, Evidence>) -> Self {
        let clues = Clues::new(meta, records);
        let with_library = records.keys().filter(|&&id| clues.has_library(id));
        let wrappers: BTreeSet<_> =
            with_library.flat_map(|&id| meta.ancestors(id)).filter(|&above| !clues.has_library(above)).collect();
        let may_work = |id| clues.could_be_rank(id) && !clues.has_ranks_below(id) && !wrappers.contains(&id);
        let is_helper = |id| meta.ancestors(id).any(|above| may_work(above) && !clues.has_started_peer(above, id));
        let is_worker = |&id: &ProcessId| clues.is_active(id) || may_work(id) && !is_helper(id);
        let all = records.keys().copied().filter(is_worker).collect();
        let shared = shared::communicators(meta, records, evidence);
        let of_stores = evidence.iter().filter(|(id, _)| meta[**id].is_default() && !meta[**id].library.has_random_ids);
        let default_fingerprints =
            of_stores.filter_map(|(&id, it)| Some((meta[id].process, it.fingerprint?))).collect();
        let mut workers = Self {
            meta,
            clues,
            shared,
            default_fingerprints,
            all,
            seats: HashMap::default(),
            communicators: HashMap::default(),
        };
        workers.seats = workers.all.iter().copied().filter_map(workers.seat_finder()).collect();
        workers.communicators = workers.communicators_within_worlds();
        workers
    }

    fn seat_finder(&self) -> impl Fn(ProcessId) -> Option<(ProcessId, Vec<Seat>)> {
        let origin = |id: ProcessId| {
            let record = &self.clues.records[&id];
            (self.meta[id].host, record.parent_pid, labels::master(&record.environment), self.clues.claim(id))
        };
        let mut member_ranks: HashMap<_, BTreeSet<u32>> = HashMap::default();
        for (&id, place) in self.clues.places.iter().filter(|(id, _)| self.clues.records.contains_key(id)) {
            member_ranks.entry(origin(id)).or_default().insert(place.rank);
        }
        move |id| {
            // Siblings that have one claim and different places have only inherited it.
            let is_inherited = member_ranks.get(&origin(id)).is_some_and(|ranks| ranks.len() > 1);
            let seats = match self.clues.claim(id) {
                // Every shell in a pod has the pod's variables.
                _ if self.clues.is_launcher(id) || !self.clues.has_library(id) => return None,
                Some(Claim { variable, place }) if !is_inherited && !self.clues.records[&id].is_copy => {
                    let in_default = self.clues.default_place(id).filter(|own| own.rank == place.rank);
                    let in_default = in_default.map(|own| Seat::Member { rank: own.rank });
                    [Seat::Claimed { variable, rank: place.rank }].into_iter().chain(in_default).collect()
                }
                _ => vec![Seat::Member { rank: self.clues.places.get(&id)?.rank }],
            };
            Some((id, seats))
        }
    }

    fn communicators_within_worlds(&self) -> HashMap<ProcessId, Vec<usize>> {
        let mut default_groups: HashMap<ProcessId, BTreeSet<usize>> = HashMap::default();
        for (index, members) in self.shared.iter().enumerate() {
            for member in members.iter().map(|&member| &self.meta[member]).filter(|member| member.is_default()) {
                default_groups.entry(member.process).or_default().insert(index);
            }
        }
        let mut communicators: HashMap<_, Vec<_>> = HashMap::default();
        for (index, members) in self.shared.iter().enumerate() {
            let processes: BTreeSet<_> = members.iter().map(|&member| self.meta[member].process).collect();
            let defaults: Vec<_> = processes.iter().filter_map(|id| default_groups.get(id)).collect();
            // A place in any other communicator may be one in a half of a split.
            let is_surely_seated = |id: &ProcessId| {
                matches!(self.seats_of(*id), [Seat::Claimed { .. }, ..]) || self.clues.default_place(*id).is_some()
            };
            let joins_worlds = members.iter().any(|&member| self.meta[member].is_outside_worlds())
                || defaults.iter().any(|own| own.is_disjoint(defaults[0]))
                || self.has_seat_twice(&processes.iter().copied().filter(is_surely_seated).collect::<Vec<_>>());
            if joins_worlds {
                continue;
            }
            for id in processes {
                communicators.entry(id).or_default().push(index);
            }
        }
        communicators
    }

    fn seats_of(&self, id: ProcessId) -> &[Seat] {
        self.seats.get(&id).map_or(&[], Vec::as_slice)
    }

    pub fn is_seated(&self, id: ProcessId) -> bool {
        self.seats.contains_key(&id)
    }

    pub fn label(&self, id: ProcessId) -> Option<&'a str> {
        self.clues.records[&id].labels.get("job").map(String::as_str)
    }

    /// A shell that is only wrapped around a rank does not count, and neither does a rank that has started its peers.
    fn starter(&self, id: ProcessId) -> Starter {
        let own = self.clues.claim(id);
        let is_wrapper = |above| own.is_some() && self.clues.claim(above) == own && !self.clues.has_library(above);
        let is_passed = |&above: &ProcessId| is_wrapper(above) || self.clues.has_started_peer(above, id);
        let outermost = self.meta.ancestors(id).take_while(is_passed).last().unwrap_or(id);
        Starter { host: self.meta[id].host, pid: self.clues.records[&outermost].parent_pid }
    }

    pub fn worlds(&self) -> Vec<World> {
        use Sign::*;
        const SIGNS: [Sign; 6] = [Rendezvous, Step, Fingerprint, Title, StarterOrCommunicator, Communicator];
        let (seated, unseated): (World, World) = self.all.iter().partition(|&&id| self.is_seated(id));
        let named = connected(&seated, |id| self.communicator_ties(id).chain([self.name_tie(id)]).collect());
        let mut worlds: Vec<_> = named.into_iter().flat_map(|workers| self.divide(workers, &SIGNS)).collect();

        let known = Kin::new(self, &worlds);
        let mut loners = Vec::new();
        for id in unseated {
            match known.group_of(self, id) {
                Some(index) => worlds[index].push(id),
                None => loners.push(id),
            }
        }
        let ties = |id| match self.label(id) {
            Some(label) => vec![Tie::Label(label)],
            None if self.clues.records[&id].is_copy => vec![Tie::Starter(self.starter(id))],
            None => Vec::new(),
        };
        worlds.extend(connected(&loners, ties));
        worlds
    }

    fn name_tie(&self, id: ProcessId) -> Tie<'a> {
        let environment = &self.clues.records[&id].environment;
        match self.label(id) {
            Some(label) if labels::master(environment).as_deref() == Some(label) => {
                Tie::Port(&environment["MASTER_PORT"])
            }
            Some(label) => Tie::Label(label),
            None => Tie::NoName,
        }
    }

    fn communicator_ties(&self, id: ProcessId) -> impl Iterator<Item = Tie<'a>> {
        self.communicators.get(&id).into_iter().flatten().copied().map(Tie::Communicator)
    }

    fn divide(&self, workers: World, signs: &[Sign]) -> Vec<World> {
        let Some((&sign, finer)) = signs.split_first() else { return vec![workers] };
        if !self.has_rivals(&workers) {
            return vec![workers];
        }
        // What is not known of one of them would set it apart from its own.
        if matches!(sign, Sign::Fingerprint) && workers.iter().any(|&id| self.fingerprint(id).is_none()) {
            return self.divide(workers, finer);
        }
        let titles = if matches!(sign, Sign::Title) { self.titles_of_worlds(&workers) } else { HashSet::default() };
        let parts = connected(&workers, |id| self.ties(id, sign, &titles));
        parts.into_iter().flat_map(|part| self.divide(part, finer)).collect()
    }

    fn fingerprint(&self, id: ProcessId) -> Option<u64> {
        self.default_fingerprints.get(&id).copied()
    }

    /// The size of its world.
    fn size(&self, id: ProcessId) -> Option<u32> {
        self.clues.default_place(id).or(self.clues.claim(id).map(|claim| claim.place))?.size
    }

    /// The titles whose bearers have each rank of a world once.
    fn titles_of_worlds(&self, workers: &[ProcessId]) -> HashSet<&'a String> {
        let mut bearers: HashMap<_, Vec<_>> = HashMap::default();
        for &id in workers {
            if let Some(title) = &self.meta[id].title {
                bearers.entry(title).or_default().push(id);
            }
        }
        bearers.retain(|_, own| own.iter().all(|&id| self.size(id) == Some(own.len() as u32)) && !self.has_rivals(own));
        bearers.into_keys().collect()
    }

    fn ties(&self, id: ProcessId, sign: Sign, titles: &HashSet<&'a String>) -> Vec<Tie<'a>> {
        let record = &self.clues.records[&id];
        let variable = |name| record.environment.get(name);
        let mut ties: Vec<_> = self.communicator_ties(id).collect();
        match sign {
            Sign::Rendezvous => ties.push(Tie::Rendezvous {
                host: labels::meets_on_loopback(&record.environment).then_some(self.meta[id].host),
                variables: ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"].map(variable),
                size: self.size(id),
            }),
            Sign::Step => ties.push(Tie::Step(variable("SLURM_STEP_ID"))),
            Sign::Fingerprint => ties.push(Tie::Fingerprint(self.fingerprint(id))),
            Sign::Title => ties.push(Tie::Title(record.title.as_ref().filter(|title| titles.contains(title)))),
            Sign::StarterOrCommunicator => ties.push(Tie::Starter(self.starter(id))),
            // The copies of one process are its ranks, also where only the halves of a split were seen.
            Sign::Communicator if self.is_unplaced_copy(id) => ties.push(Tie::Starter(self.starter(id))),
            Sign::Communicator if ties.is_empty() => ties.push(Tie::NoCommunicator),
            Sign::Communicator => {}
        }
        ties
    }

    /// Whether two of them cannot be in one world.
    pub fn has_rivals(&self, workers: &[ProcessId]) -> bool {
        // The ranks of one host know their master by one address.
        let mut masters = HashMap::default();
        let mut by_port = workers.iter().filter(|&&id| self.is_seated(id) && matches!(self.name_tie(id), Tie::Port(_)));
        let has_other_master = |&id: &ProcessId| {
            masters.insert(self.meta[id].host, self.label(id)).is_some_and(|other| other != self.label(id))
        };
        self.has_seat_twice(workers) || by_port.any(has_other_master)
    }

    fn has_seat_twice(&self, workers: &[ProcessId]) -> bool {
        let mut holders: HashMap<Seat, Vec<ProcessId>> = HashMap::default();
        for &id in workers {
            for &seat in self.seats_of(id) {
                let others = holders.entry(seat).or_default();
                if others.iter().any(|&other| self.meta.lived_together(id, other) && !self.are_copies_of_one(id, other))
                {
                    return true;
                }
                others.push(id);
            }
        }
        false
    }

    /// Two that have the same place in a default group are two ranks, whoever has started them.
    fn is_unplaced_copy(&self, id: ProcessId) -> bool {
        self.clues.records[&id].is_copy && self.clues.default_place(id).is_none()
    }

    fn are_copies_of_one(&self, a: ProcessId, b: ProcessId) -> bool {
        let is_copy = |id| self.is_unplaced_copy(id);
        let descends = |id, from| self.meta.ancestors(id).any(|above| above == from);
        is_copy(a) && (is_copy(b) && self.starter(a) == self.starter(b) || descends(a, b))
            || is_copy(b) && descends(b, a)
    }

    /// One shell starts things that have nothing to do with each other. A process that has a library and no variables
    /// is no rank among siblings that were given them. A copy may have yet to set its own.
    fn may_be_sibling_rank(&self, id: ProcessId) -> bool {
        let starter = self.starter(id);
        let is_unnumbered_sibling = |&other: &ProcessId| {
            matches!(self.seats_of(other), [Seat::Member { .. }]) && self.starter(other) == starter
        };
        !self.clues.has_library(id) || self.clues.records[&id].is_copy || self.seats.keys().any(is_unnumbered_sibling)
    }
}

/// By what their workers have in common, the worlds or the jobs that a process with no seat may be of.
pub struct Kin<'a>(HashMap<Tie<'a>, BTreeSet<usize>>);

impl<'a> Kin<'a> {
    pub fn new(workers: &Workers<'a>, groups: &[Vec<ProcessId>]) -> Self {
        let mut kin: HashMap<_, BTreeSet<_>> = HashMap::default();
        for (index, group) in groups.iter().enumerate() {
            for &id in group {
                kin.entry(Tie::Starter(workers.starter(id))).or_default().insert(index);
                if let Some(label) = workers.label(id) {
                    kin.entry(Tie::Label(label)).or_default().insert(index);
                }
            }
        }
        Self(kin)
    }

    pub fn group_of(&self, workers: &Workers<'a>, id: ProcessId) -> Option<usize> {
        let by = |tie| only(self.0.get(&tie)?);
        let siblings = by(Tie::Starter(workers.starter(id)));
        match workers.label(id) {
            Some(label) if self.0.contains_key(&Tie::Label(label)) => by(Tie::Label(label)).or(siblings),
            None if workers.may_be_sibling_rank(id) => siblings,
            _ => None,
        }
    }
}

pub fn only(indices: &BTreeSet<usize>) -> Option<usize> {
    if indices.len() == 1 { indices.first().copied() } else { None }
}

/// The sets that a chain of shared ties leads through.
pub fn connected<I: Copy, T: Hash + Eq>(all: &[I], ties: impl Fn(I) -> Vec<T>) -> Vec<Vec<I>> {
    let mut sets = UnionFind::new(all.len());
    let mut first_with = HashMap::default();
    for (index, &one) in all.iter().enumerate() {
        for tie in ties(one) {
            sets.union(*first_with.entry(tie).or_insert(index), index);
        }
    }
    let mut groups: BTreeMap<usize, Vec<I>> = BTreeMap::new();
    for (&one, set) in all.iter().zip(sets.into_labeling()) {
        groups.entry(set).or_default().push(one);
    }
    groups.into_values().collect()
}
