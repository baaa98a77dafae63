//! `straggler`: a rank that keeps coming late, and not because it had to wait itself.

use std::collections::{BTreeMap, BTreeSet};

use super::Processes;
use super::slowdown::Slowdown;
use crate::analysis::facts::Facts;
use crate::analysis::facts::channels::channels;
use crate::analysis::facts::meetings::Lateness;
use crate::analysis::facts::steps::Step;
use crate::timeline::{MemberId, Metadata, ProcessId};

pub const MIN_TIMES: u64 = 4;
/// Of the time that it was active: what its lateness must cost.
const MIN_SHARE: f64 = 0.1;
/// Its lateness over that of its median peer.
const MIN_DOMINANCE: u64 = 4;
/// Below this, lateness that the wait for a CPU could explain is noise.
const SCHEDULER_NANOS: u64 = 12_000_000;

/// The late ranks of one host, which have one cause. The figures are those of the worst.
#[derive(Debug)]
pub struct Straggler {
    /// Each with the part of a step in which it loses the most, where that is known.
    pub culprits: BTreeMap<ProcessId, Option<Excess>>,
    pub waiting: Processes,
    pub member: MemberId,
    pub lateness: Lateness,
    /// Of the others' time.
    pub share: f64,
    pub clock_uncertainty: Option<u64>,
    /// What it did to the steps, if it began during the recording.
    pub slowdown: Option<Slowdown>,
}

#[derive(Clone, Copy, Debug)]
pub struct Excess {
    pub part: StepPart,
    /// In one step.
    pub nanos: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum StepPart {
    Data,
    Forward,
    Optimizer,
    Unmarked,
}

/// Each has the mean lateness.
#[derive(Debug)]
pub enum Doubt {
    WithinClocks(ProcessId, u64),
    ExplainedByCpu(ProcessId, u64),
}

struct Late<'a> {
    member: MemberId,
    share: f64,
    peers: &'a [MemberId],
}

pub fn find(meta: &Metadata, facts: &Facts, doubts: &mut Vec<super::Doubt>) -> Vec<Straggler> {
    let mut communicators: BTreeMap<_, Vec<MemberId>> = BTreeMap::new();
    let mut waited = vec![0u64; meta.processes.len()];
    for id in meta.member_ids().filter(|&id| facts.meetings.of(id).meetings > 0) {
        communicators.entry(&meta[id].communicator).or_default().push(id);
        waited[meta[id].process.0 as usize] += facts.meetings.of(id).waited_nanos;
    }
    let neighbours = neighbours(meta, facts);
    let mut worst: BTreeMap<ProcessId, Late> = BTreeMap::new();
    for members in communicators.values().filter(|it| it.len() > 1 && !are_a_pipeline(meta, it, &neighbours)) {
        let comparison = Comparison::new(meta, facts, members, &waited);
        for late in members.iter().filter_map(|&member| comparison.judge(member, doubts)) {
            let process = meta[late.member].process;
            if worst.get(&process).is_none_or(|known| known.share < late.share) {
                worst.insert(process, late);
            }
        }
    }
    let mut by_host: BTreeMap<_, Vec<Late>> = BTreeMap::new();
    for (process, late) in worst {
        by_host.entry(meta[process].host).or_default().push(late);
    }
    by_host.values().filter_map(|late| straggler(meta, facts, late)).collect()
}

/// By process, those that it sends to or receives from.
fn neighbours(meta: &Metadata, facts: &Facts) -> BTreeMap<ProcessId, Processes> {
    let mut neighbours: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    for channel in channels(meta, facts) {
        let sender = meta[channel.sender].process;
        let receiver = meta[channel.receiver].process;
        neighbours.entry(sender).or_default().insert(receiver);
        neighbours.entry(receiver).or_default().insert(sender);
    }
    neighbours
}

/// The stages of a pipeline reach a common collective at different times by design. A ring has no ends.
fn are_a_pipeline(meta: &Metadata, members: &[MemberId], neighbours: &BTreeMap<ProcessId, Processes>) -> bool {
    let processes: Processes = members.iter().map(|&member| meta[member].process).collect();
    processes.iter().filter_map(|id| neighbours.get(id)).any(|own| own.len() == 1 && !own.is_disjoint(&processes))
}

/// One figure of each member, in order.
struct Figures(Vec<u64>);

impl Figures {
    fn new(members: &[MemberId], figure: impl Fn(MemberId) -> u64) -> Self {
        let mut figures: Vec<_> = members.iter().map(|&member| figure(member)).collect();
        figures.sort_unstable();
        Self(figures)
    }

    /// The lower median, without one figure that equals `own`.
    fn median_of_others(&self, own: u64) -> u64 {
        let at = (self.0.len() - 2) / 2;
        self.0[at + usize::from(own <= self.0[at])]
    }
}

/// The members of one communicator, against each other.
struct Comparison<'a> {
    meta: &'a Metadata,
    facts: &'a Facts,
    members: &'a [MemberId],
    /// By process, the time from its arrivals to the last member's.
    waited: &'a [u64],
    lateness: Figures,
    measured_waits: Figures,
    inferred_waits: Figures,
}

impl<'a> Comparison<'a> {
    fn new(meta: &'a Metadata, facts: &'a Facts, members: &'a [MemberId], waited: &'a [u64]) -> Self {
        Self {
            meta,
            facts,
            members,
            waited,
            lateness: Figures::new(members, |member| facts.meetings.of(member).late_nanos),
            measured_waits: Figures::new(members, |member| facts.activity(meta[member].process).blocked),
            inferred_waits: Figures::new(members, |member| waited[meta[member].process.0 as usize]),
        }
    }

    fn judge(&self, member: MemberId, doubts: &mut Vec<super::Doubt>) -> Option<Late<'a>> {
        let process = self.meta[member].process;
        let lateness = self.facts.meetings.of(member);
        let late_nanos = lateness.late_nanos;
        let activity = self.facts.activity(process);
        let active = activity.last?.since(activity.first?).max(1);
        if lateness.late < MIN_TIMES || late_nanos / MIN_DOMINANCE < self.lateness.median_of_others(late_nanos) {
            return None;
        }
        // A rank that was held up elsewhere has waited as much as its peers here have. Measured waits need no clocks.
        let peers_blocked = self.measured_waits.median_of_others(activity.blocked);
        let is_measured = peers_blocked as f64 >= MIN_SHARE / 2.0 * active as f64;
        let cost = if is_measured {
            peers_blocked.saturating_sub(activity.blocked)
        } else if late_nanos > active {
            // Hosts that never wait may run far ahead of their devices. Only a lead that grows or resets is lost time.
            lateness.growth()
        } else {
            let own = self.waited[process.0 as usize];
            self.inferred_waits.median_of_others(own).saturating_sub(own)
        };
        let cost = cost.min(late_nanos);
        let share = cost as f64 / active as f64;
        if share < MIN_SHARE {
            return None;
        }
        let mean = late_nanos / lateness.late;
        let uncertainty = clock_uncertainty(self.meta, self.members);
        let doubt = if !is_measured && self.is_whole_host_late(member) && uncertainty >= Some(mean) {
            Doubt::WithinClocks(process, mean)
        } else if mean < SCHEDULER_NANOS && activity.run_queue.is_some_and(|delay| delay >= cost / 2) {
            Doubt::ExplainedByCpu(process, mean)
        } else {
            return Some(Late { member, share, peers: self.members });
        };
        doubts.push(super::Doubt::Straggler(doubt));
        None
    }

    /// Whether no member on its own host, and so by its own clock, came much sooner.
    fn is_whole_host_late(&self, member: MemberId) -> bool {
        let host = |member: MemberId| self.meta[self.meta[member].process].host;
        let late_nanos = |member| self.facts.meetings.of(member).late_nanos;
        let mut neighbours = self.members.iter().filter(|&&other| host(other) == host(member));
        neighbours.all(|&other| late_nanos(other) > late_nanos(member) / 2)
    }
}

fn clock_uncertainty(meta: &Metadata, members: &[MemberId]) -> Option<u64> {
    members.iter().filter_map(|&member| meta[meta[meta[member].process].host].clock.uncertainty_nanos).max()
}

fn straggler(meta: &Metadata, facts: &Facts, all: &[Late]) -> Option<Straggler> {
    let worst = all.iter().max_by(|a, b| a.share.total_cmp(&b.share))?;
    let processes = all.iter().map(|late| meta[late.member].process);
    let culprits: BTreeMap<_, _> = processes.map(|process| (process, excess(meta, facts, process))).collect();
    let peers = all.iter().flat_map(|late| late.peers).map(|&peer| meta[peer].process);
    Some(Straggler {
        waiting: peers.filter(|peer| !culprits.contains_key(peer)).collect(),
        culprits,
        member: worst.member,
        lateness: facts.meetings.of(worst.member).clone(),
        share: worst.share.min(1.0),
        clock_uncertainty: clock_uncertainty(meta, worst.peers).filter(|&nanos| nanos > 0),
        slowdown: None,
    })
}

impl StepPart {
    fn mean(self, steps: &[Step]) -> f64 {
        let nanos = |step: &Step| match self {
            Self::Data => step.data_wait,
            Self::Forward => step.forward,
            Self::Optimizer => step.optimizer,
            Self::Unmarked => {
                step.length.saturating_sub(step.data_wait + step.forward + step.backward + step.optimizer)
            }
        };
        steps.iter().map(|step| step.mean(nanos(step))).sum::<f64>() / steps.len() as f64
    }
}

/// The part of a step in which it loses the most against another rank.
fn excess(meta: &Metadata, facts: &Facts, process: ProcessId) -> Option<Excess> {
    let steps = |id| Some(&facts.of(id).steps).filter(|steps| !steps.is_empty());
    let own = steps(process)?;
    let other = meta.process_ids().filter(|&id| id != process).find_map(steps)?;
    let parts = [StepPart::Data, StepPart::Forward, StepPart::Optimizer, StepPart::Unmarked];
    let excesses = parts.map(|part| Excess { part, nanos: part.mean(own) - part.mean(other) });
    excesses.into_iter().max_by(|a, b| a.nanos.total_cmp(&b.nanos)).filter(|excess| excess.nanos > 1e6)
}
