//! The ranks of the job: those that were recorded, with their communicators, and those that were not.

use std::collections::{BTreeMap, BTreeSet};

use super::situation::Situation;
use crate::timeline::snapshot::PlannedRanks;
use crate::timeline::{MemberId, Metadata, ProcessId};

/// Beyond this, a job's size is more likely a mistake in its environment.
const MAX_LISTED: u32 = 1 << 20;

/// What a finding can name. A process that drives several devices holds one for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Rank {
    /// `None` where it is not known, and for a process that is no rank of the job.
    pub number: Option<u32>,
    pub process: ProcessId,
}

pub type Ranks = BTreeSet<Rank>;

impl Rank {
    pub fn of(meta: &Metadata, process: ProcessId) -> Self {
        Self { number: meta[process].rank, process }
    }
}

/// The ranks that the job has and the evidence lacks.
#[derive(Debug, Default)]
pub struct Absent {
    pub count: usize,
    /// Empty if some recorded rank has no number, and in a job of several worlds.
    pub numbers: Vec<u32>,
}

pub struct Job<'a> {
    meta: &'a Metadata,
    members: BTreeMap<Rank, Vec<MemberId>>,
    /// By member.
    owners: Vec<Rank>,
    /// The processes that hold several ranks.
    shared: BTreeSet<ProcessId>,
    /// By name, in order of rank there.
    pub communicators: BTreeMap<&'a str, Vec<MemberId>>,
    /// Of all its worlds together.
    pub size: Option<u32>,
    pub absent: Absent,
}

impl<'a> Job<'a> {
    pub fn new(meta: &'a Metadata, situation: &Situation) -> Self {
        let mut communicators: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in meta.member_ids() {
            if let Some(name) = meta[member].communicator.as_deref() {
                communicators.entry(name).or_default().push(member);
            }
        }
        for members in communicators.values_mut() {
            members.sort_by_key(|&member| meta[member].rank);
        }
        let sizes = meta.size_of_worlds(meta.process_ids()).into_iter();
        let mut job = Self {
            meta,
            members: BTreeMap::new(),
            owners: meta.members.iter().map(|member| Rank::of(meta, member.process)).collect(),
            shared: BTreeSet::new(),
            communicators,
            size: sizes.chain(meta.members.iter().filter_map(|member| member.size)).max(),
            absent: Absent::default(),
        };
        job.split_shared_processes();
        for (member, &rank) in meta.member_ids().zip(&job.owners) {
            job.members.entry(rank).or_default().push(member);
        }
        job.add_ranks_without_members(situation);
        job.find_absent(situation);
        job
    }

    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        self.members.keys().copied()
    }

    /// `None` where only traces or dumps tell of it.
    pub fn name(&self) -> Option<&'a str> {
        let meta = self.meta;
        let of_ranks = self.ranks().find_map(|rank| meta[rank.process].job.as_deref());
        meta.evident_jobs().next().map(|job| &*job.name).or(of_ranks)
    }

    pub fn recorded(&self) -> usize {
        self.members.len()
    }

    pub fn owner(&self, member: MemberId) -> Rank {
        self.owners[member.0 as usize]
    }

    pub fn members_of(&self, rank: Rank) -> &[MemberId] {
        self.members.get(&rank).map_or(&[], Vec::as_slice)
    }

    pub fn shares_process(&self, rank: Rank) -> bool {
        self.shared.contains(&rank.process)
    }

    /// The member with this rank in the communicator of `own`.
    pub fn peer(&self, own: MemberId, rank: u32) -> Option<MemberId> {
        let members = self.communicators.get(self.meta[own].communicator.as_deref()?)?;
        let index = members.binary_search_by_key(&Some(rank), |&member| self.meta[member].rank).ok()?;
        Some(members[index])
    }

    /// Whether so many of a communicator's members are more than half of it, whatever the others did.
    pub fn is_majority(&self, communicator: &str, count: usize) -> bool {
        let members = &self.communicators[communicator];
        count * 2 > self.meta[members[0]].size.map_or(members.len(), |size| size as usize)
    }

    /// A process that is in one communicator several times goes by its places in the largest such.
    fn split_shared_processes(&mut self) {
        let meta = self.meta;
        let mut seats: BTreeMap<ProcessId, Vec<MemberId>> = BTreeMap::new();
        for members in self.communicators.values() {
            let mut by_process: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for &member in members {
                by_process.entry(meta[member].process).or_default().push(member);
            }
            for (process, mut own) in by_process {
                own.dedup_by_key(|member| meta[*member].rank);
                if own.len() > 1 && seats.get(&process).is_none_or(|known| meta[known[0]].size < meta[own[0]].size) {
                    seats.insert(process, own);
                }
            }
        }
        for (id, member) in meta.member_ids().zip(&meta.members) {
            let Some(seats) = seats.get(&member.process) else { continue };
            let on_device = seats.iter().find(|&&seat| member.device.is_some() && meta[seat].device == member.device);
            let seat = seats.iter().find(|&&seat| seat == id).or(on_device).unwrap_or(&seats[0]);
            self.owners[id.0 as usize].number = meta[*seat].rank;
        }
        self.shared = seats.into_keys().collect();
    }

    fn add_ranks_without_members(&mut self, situation: &Situation) {
        let meta = self.meta;
        let mut processes: BTreeSet<_> = self.ranks().map(|rank| rank.process).collect();
        processes.extend(meta.process_ids().filter(|&id| meta[id].device.is_none() && meta[id].rank.is_some()));
        if processes.is_empty() {
            processes = unnumbered_ranks(meta, situation);
        }
        processes.extend(self.unnumbered_siblings(&processes));
        // A rank whose memory is stuck cannot be asked for its number, and is known by its siblings.
        let parents: BTreeSet<_> = processes.iter().map(|&id| meta[id].parent).collect();
        let is_sibling = |id: ProcessId| parents.is_empty() || parents.contains(&meta[id].parent);
        processes.extend(meta.process_ids().filter(|&id| situation.is_stuck_in_kernel(id) && is_sibling(id)));
        for &process in processes.difference(&self.shared) {
            self.members.entry(Rank::of(meta, process)).or_default();
        }
    }

    /// The workers that never got into a communicator, if they are exactly as many as the ranks that are missing.
    fn unnumbered_siblings(&self, ranks: &BTreeSet<ProcessId>) -> Vec<ProcessId> {
        let meta = self.meta;
        let parents: BTreeSet<_> = ranks.iter().filter_map(|&id| meta[id].parent).collect();
        let is_sibling =
            |id: &ProcessId| !ranks.contains(id) && meta[*id].parent.is_some_and(|it| parents.contains(&it));
        let siblings: Vec<_> = meta.evident_jobs().flat_map(|job| &job.workers).copied().filter(is_sibling).collect();
        let are_the_missing = self.shared.is_empty() && self.size == u32::try_from(ranks.len() + siblings.len()).ok();
        if are_the_missing { siblings } else { Vec::new() }
    }

    fn find_absent(&mut self, situation: &Situation) {
        let planned: Vec<PlannedRanks> =
            self.ranks().filter_map(|rank| situation.look(rank.process)?.will_start).collect();
        if self.ranks().any(|rank| self.meta[rank.process].world.is_some()) {
            self.absent.count = (self.size.unwrap_or(0).min(MAX_LISTED) as usize).saturating_sub(self.recorded());
            return;
        }
        let mut present: BTreeSet<_> = self.ranks().filter_map(|rank| rank.number).collect();
        let mut unnumbered = self.ranks().filter(|rank| rank.number.is_none()).count();
        if let Some(first) = planned.first() {
            self.size = Some(first.world_size);
            present =
                planned.iter().flat_map(|it| it.first..it.first.saturating_add(it.count).min(MAX_LISTED)).collect();
            unnumbered = 0;
        }
        let size = self.size.unwrap_or(0).min(MAX_LISTED);
        let numbers: Vec<_> = (0..size).filter(|number| !present.contains(number)).collect();
        let count = numbers.len().saturating_sub(unnumbered);
        self.absent = Absent { count, numbers: if unnumbered == 0 { numbers } else { Vec::new() } };
    }
}

/// With no numbers to go by, only siblings can be taken for peers: not their launcher, and not their helpers.
fn unnumbered_ranks(meta: &Metadata, situation: &Situation) -> BTreeSet<ProcessId> {
    let with_library = || meta.process_ids().filter(|&id| situation.look(id).is_some_and(|look| look.has_library));
    let origin = |id: ProcessId| (meta[id].host, meta[id].parent);
    let origins: BTreeSet<_> = with_library().filter(|&id| situation.of(id).posture.waits()).map(origin).collect();
    with_library().filter(|&id| origins.contains(&origin(id))).collect()
}
