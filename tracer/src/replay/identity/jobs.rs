//! Tells jobs apart. A job's name in its variables does most of that, but two jobs may have one name, or none.
//!
//! One job has each rank once. So workers with one name are one job until two of them have the same rank, and are then
//! divided by ever finer evidence until no two have.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;

use foldhash::HashMap;
use petgraph::unionfind::UnionFind;

use super::job_name;
use super::roles::{Claim, Records, Roles};
use crate::libraries::communicators::Evidence;
use crate::target::labels;
use crate::timeline::{HostId, Job, MemberId, Metadata, ProcessId};

/// Workers that are taken to be one job.
type Group = Vec<ProcessId>;

/// What only one worker of a job can have.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Seat {
    Claimed {
        variable: usize,
        rank: u32,
    },
    /// In its largest communicator.
    Member {
        rank: u32,
    },
}

/// What the workers of one job have in common.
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
    Starter(Starter),
    /// One whose id no other communicator has.
    Communicator(u64),
    NoCommunicator,
}

/// The process that has started a worker, which need not be on record.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Starter {
    host: HostId,
    pid: u32,
}

/// Ways to tell jobs apart, from the coarsest to the finest.
#[derive(Clone, Copy)]
enum Sign {
    Rendezvous,
    Step,
    StarterOrCommunicator,
    Communicator,
}

struct Workers<'a> {
    meta: &'a Metadata,
    roles: Roles<'a>,
    all: Vec<ProcessId>,
    seats: HashMap<ProcessId, Seat>,
    communicators: HashMap<ProcessId, Vec<u64>>,
}

/// Names the jobs, and gives each process its own. Each process must know its parent.
pub fn assign(meta: &mut Metadata, records: &Records, evidence: &BTreeMap<MemberId, Evidence>) {
    let workers = Workers::new(meta, records, evidence);
    let groups = workers.groups();
    let mut jobs: Vec<_> = groups.iter().map(|group| workers.job(group)).collect();
    job_name::give(meta, &mut jobs);
    let unclear: Vec<_> =
        jobs.iter().filter(|job| workers.has_rivals(&job.workers)).map(|job| job.name.clone()).collect();
    let belonging = workers.belonging(&jobs);

    for &id in records.keys() {
        meta[id].job = belonging.get(&id).map(|&index| jobs[index].name.clone());
    }
    for job in unclear {
        meta.warn(format!(
            "processes of job {job} have the same rank, so they may be several jobs; choose one by its pids, or set TRACER_JOB"
        ));
    }
    jobs.sort_by(|a, b| a.name.cmp(&b.name));
    meta.jobs = jobs;
}

impl<'a> Workers<'a> {
    fn new(meta: &'a Metadata, records: &'a Records, evidence: &BTreeMap<MemberId, Evidence>) -> Self {
        let roles = Roles::new(meta, records);
        let with_library = records.keys().filter(|&&id| roles.has_library(id));
        let wrappers: BTreeSet<_> =
            with_library.flat_map(|&id| meta.ancestors(id)).filter(|&above| !roles.has_library(above)).collect();
        let may_work = |id| roles.could_be_rank(id) && !roles.has_ranks_below(id) && !wrappers.contains(&id);
        let is_worker = |&id: &ProcessId| roles.is_active(id) || may_work(id) && !meta.ancestors(id).any(may_work);
        let all = records.keys().copied().filter(is_worker).collect();
        let mut communicators: HashMap<_, Vec<_>> = HashMap::default();
        for (&member, evidence) in evidence.iter().filter(|(member, _)| meta[**member].library.has_random_ids) {
            communicators.entry(meta[member].process).or_default().extend(evidence.id);
        }
        let mut workers = Self { meta, roles, all, seats: HashMap::default(), communicators };
        workers.seats = workers.all.iter().copied().filter_map(workers.seat_finder()).collect();
        workers
    }

    fn seat_finder(&self) -> impl Fn(ProcessId) -> Option<(ProcessId, Seat)> {
        let origin = |id: ProcessId| (self.meta[id].host, self.roles.records[&id].parent_pid, self.roles.claim(id));
        let mut member_ranks: HashMap<_, BTreeSet<u32>> = HashMap::default();
        for (&id, place) in self.roles.places.iter().filter(|(id, _)| self.roles.records.contains_key(id)) {
            member_ranks.entry(origin(id)).or_default().insert(place.rank);
        }
        move |id| {
            // Siblings that have one claim and different places have only inherited it.
            let is_inherited = member_ranks.get(&origin(id)).is_some_and(|ranks| ranks.len() > 1);
            let seat = match self.roles.claim(id) {
                // Every shell in a pod has the pod's variables.
                _ if self.roles.is_launcher(id) || !self.roles.has_library(id) => return None,
                Some(Claim { variable, place }) if !is_inherited && !self.roles.records[&id].is_copy => {
                    Seat::Claimed { variable, rank: place.rank }
                }
                _ => Seat::Member { rank: self.roles.places.get(&id)?.rank },
            };
            Some((id, seat))
        }
    }

    fn label(&self, id: ProcessId) -> Option<&'a str> {
        self.roles.records[&id].labels.get("job").map(String::as_str)
    }

    /// A shell that is only wrapped around a rank does not count.
    fn starter(&self, id: ProcessId) -> Starter {
        let own = self.roles.claim(id);
        let is_wrapper =
            |&above: &ProcessId| own.is_some() && self.roles.claim(above) == own && !self.roles.has_library(above);
        let outermost = self.meta.ancestors(id).take_while(is_wrapper).last().unwrap_or(id);
        Starter { host: self.meta[id].host, pid: self.roles.records[&outermost].parent_pid }
    }

    fn groups(&self) -> Vec<Group> {
        const SIGNS: [Sign; 4] = [Sign::Rendezvous, Sign::Step, Sign::StarterOrCommunicator, Sign::Communicator];
        let (seated, unseated): (Group, Group) = self.all.iter().partition(|id| self.seats.contains_key(id));
        let named = connected(&seated, |id| self.communicator_ties(id).chain([self.name_tie(id)]).collect());
        let mut groups: Vec<_> = named.into_iter().flat_map(|group| self.divide(group, &SIGNS)).collect();

        let known = Kin::new(self, &groups);
        let mut loners = Vec::new();
        for id in unseated {
            match known.group_of(self, id) {
                Some(index) => groups[index].push(id),
                None => loners.push(id),
            }
        }
        let ties = |id| match self.label(id) {
            Some(label) => vec![Tie::Label(label)],
            None if self.roles.records[&id].is_copy => vec![Tie::Starter(self.starter(id))],
            None => Vec::new(),
        };
        groups.extend(connected(&loners, ties));
        groups
    }

    fn name_tie(&self, id: ProcessId) -> Tie<'a> {
        let environment = &self.roles.records[&id].environment;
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

    fn divide(&self, group: Group, signs: &[Sign]) -> Vec<Group> {
        let Some((&sign, finer)) = signs.split_first() else { return vec![group] };
        if !self.has_rivals(&group) {
            return vec![group];
        }
        let parts = connected(&group, |id| self.ties(id, sign));
        parts.into_iter().flat_map(|part| self.divide(part, finer)).collect()
    }

    fn ties(&self, id: ProcessId, sign: Sign) -> Vec<Tie<'a>> {
        let record = &self.roles.records[&id];
        let variable = |name| record.environment.get(name);
        let mut ties: Vec<_> = self.communicator_ties(id).collect();
        match sign {
            Sign::Rendezvous => ties.push(Tie::Rendezvous {
                host: labels::meets_on_loopback(&record.environment).then_some(self.meta[id].host),
                variables: ["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"].map(variable),
                size: self.roles.claim(id).and_then(|claim| claim.place.size),
            }),
            Sign::Step => ties.push(Tie::Step(variable("SLURM_STEP_ID"))),
            Sign::StarterOrCommunicator => ties.push(Tie::Starter(self.starter(id))),
            // The copies of one process are its ranks, also where only the halves of a split were seen.
            Sign::Communicator if record.is_copy => ties.push(Tie::Starter(self.starter(id))),
            Sign::Communicator if ties.is_empty() => ties.push(Tie::NoCommunicator),
            Sign::Communicator => {}
        }
        ties
    }

    /// Whether two of them cannot be in one job.
    fn has_rivals(&self, group: &[ProcessId]) -> bool {
        let mut holders: HashMap<Seat, Vec<ProcessId>> = HashMap::default();
        let mut masters = HashMap::default();
        for &id in group {
            let Some(&seat) = self.seats.get(&id) else { continue };
            let others = holders.entry(seat).or_default();
            if others.iter().any(|&other| self.lived_together(id, other) && !self.are_copies_of_one(id, other)) {
                return true;
            }
            others.push(id);
            // The ranks of one host know their master by one address.
            if let Tie::Port(_) = self.name_tie(id)
                && masters.insert(self.meta[id].host, self.label(id)).is_some_and(|other| other != self.label(id))
            {
                return true;
            }
        }
        false
    }

    /// One that had ended before the other came may be of an earlier run.
    fn lived_together(&self, a: ProcessId, b: ProcessId) -> bool {
        let came = |id: ProcessId| self.meta[id].recorded.iter().map(|time| time.from).min();
        let ended_before = |first: ProcessId, second| self.meta[first].exited.is_some_and(|it| Some(it) < came(second));
        !ended_before(a, b) && !ended_before(b, a)
    }

    fn are_copies_of_one(&self, a: ProcessId, b: ProcessId) -> bool {
        let is_copy = |id| self.roles.records[&id].is_copy;
        let descends = |id, from| self.meta.ancestors(id).any(|above| above == from);
        is_copy(a) && (is_copy(b) && self.starter(a) == self.starter(b) || descends(a, b))
            || is_copy(b) && descends(b, a)
    }

    fn job(&self, group: &Group) -> Job {
        // Of several addresses of its master, the one that holds on every host.
        let is_local = |id: ProcessId| labels::meets_on_loopback(&self.roles.records[&id].environment);
        let label = group.iter().filter_map(|&id| Some((is_local(id), self.label(id)?))).min().map(|(_, label)| label);
        let is_launched =
            |id: ProcessId| self.meta[id].parent.is_some_and(|parent| self.roles.is_known_launcher(parent));
        let is_rank = |&id: &ProcessId| {
            self.seats.contains_key(&id) || self.roles.has_library(id) && (label.is_some() || is_launched(id))
        };
        let is_evident = group.iter().any(is_rank);
        Job { name: String::new(), label: label.unwrap_or_default().into(), workers: group.clone(), is_evident }
    }

    /// By process, the index of its job.
    fn belonging(&self, jobs: &[Job]) -> HashMap<ProcessId, usize> {
        let mut of_workers = HashMap::default();
        let mut below: HashMap<ProcessId, BTreeSet<usize>> = HashMap::default();
        for (index, job) in jobs.iter().enumerate() {
            for &worker in &job.workers {
                of_workers.insert(worker, index);
                for above in self.meta.ancestors(worker) {
                    below.entry(above).or_default().insert(index);
                }
            }
        }
        let groups: Vec<_> = jobs.iter().map(|job| job.workers.clone()).collect();
        let kin = Kin::new(self, &groups);
        let mut belonging = HashMap::default();
        for &id in self.roles.records.keys() {
            let mut line = std::iter::once(id).chain(self.meta.ancestors(id));
            let by_descent = line.find_map(|above| match of_workers.get(&above) {
                Some(&index) => Some(Some(index)),
                None => below.get(&above).map(only),
            });
            // What has started several jobs is in none, whatever its variables say.
            let by_kin = if below.contains_key(&id) { None } else { kin.group_of(self, id) };
            belonging.extend(by_descent.flatten().or(by_kin).map(|index| (id, index)));
        }
        belonging
    }
}

/// By what their workers have in common, the groups that a process with no seat may be of.
struct Kin<'a>(HashMap<Tie<'a>, BTreeSet<usize>>);

impl<'a> Kin<'a> {
    fn new(workers: &Workers<'a>, groups: &[Group]) -> Self {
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

    fn group_of(&self, workers: &Workers<'a>, id: ProcessId) -> Option<usize> {
        let by = |tie| only(self.0.get(&tie)?);
        let siblings = by(Tie::Starter(workers.starter(id)));
        match workers.label(id) {
            Some(label) => by(Tie::Label(label)).or(siblings.filter(|_| self.0.contains_key(&Tie::Label(label)))),
            None => siblings.filter(|_| workers.may_be_sibling_rank(id)),
        }
    }
}

impl Workers<'_> {
    /// One shell starts things that have nothing to do with each other. A process that has a library and no variables
    /// is no rank among siblings that have them.
    fn may_be_sibling_rank(&self, id: ProcessId) -> bool {
        let starter = self.starter(id);
        let is_unnumbered_sibling =
            |(&other, seat): (&ProcessId, &Seat)| matches!(seat, Seat::Member { .. }) && self.starter(other) == starter;
        !self.roles.has_library(id) || self.seats.iter().any(is_unnumbered_sibling)
    }
}

fn only(indices: &BTreeSet<usize>) -> Option<usize> {
    indices.first().copied().filter(|_| indices.len() == 1)
}

/// The sets of processes that a chain of shared ties leads through.
fn connected<T: Hash + Eq>(processes: &[ProcessId], ties: impl Fn(ProcessId) -> Vec<T>) -> Vec<Group> {
    let mut sets = UnionFind::new(processes.len());
    let mut first_with = HashMap::default();
    for (index, &id) in processes.iter().enumerate() {
        for tie in ties(id) {
            sets.union(*first_with.entry(tie).or_insert(index), index);
        }
    }
    let mut groups: BTreeMap<usize, Group> = BTreeMap::new();
    for (&id, set) in processes.iter().zip(sets.into_labeling()) {
        groups.entry(set).or_default().push(id);
    }
    groups.into_values().collect()
}
