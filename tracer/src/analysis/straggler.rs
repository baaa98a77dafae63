//! `straggler`: a rank that keeps coming late, and not because it had to wait itself.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Facts, Lateness};
use super::report::{Finding, Kind, capital, culprits, named, ranks};
use crate::timeline::{MemberId, Metadata, ProcessId};
use crate::units::show_nanos;

const MIN_TIMES: u64 = 4;
/// Of the time that it was active: what its lateness must cost.
const MIN_SHARE: f64 = 0.1;
/// Its lateness over that of its middle peer.
const MIN_DOMINANCE: u64 = 4;
/// Below this, lateness that the wait for a CPU could explain is noise.
const SCHEDULER_NANOS: u64 = 12_000_000;

struct Charge {
    member: MemberId,
    share: f64,
    peers: Vec<ProcessId>,
}

pub fn find(meta: &Metadata, facts: &Facts, caveats: &mut Vec<String>) -> Vec<Finding> {
    let mut communicators: BTreeMap<&str, Vec<MemberId>> = BTreeMap::new();
    let mut waited = vec![0u64; meta.processes.len()];
    for (id, member) in
        (0..).map(MemberId).zip(&meta.members).filter(|(id, _)| facts.lateness[id.0 as usize].meetings > 0)
    {
        communicators.entry(member.communicator.as_deref().unwrap_or_default()).or_default().push(id);
        waited[member.process.0 as usize] += facts.lateness[id.0 as usize].waited_nanos;
    }
    let stages = Stages::new(meta, facts);
    let mut charges: BTreeMap<ProcessId, Charge> = BTreeMap::new();
    for members in communicators.values().filter(|members| members.len() > 1 && !stages.are_a_pipeline(meta, members)) {
        let court = Court::new(meta, facts, members, &waited);
        for charge in members.iter().filter_map(|&member| court.charge(member, caveats)) {
            let process = meta[charge.member].process;
            if charges.get(&process).is_none_or(|known| known.share < charge.share) {
                charges.insert(process, charge);
            }
        }
    }
    // Ranks of one host that are late together have one cause.
    let mut hosts: BTreeMap<_, Vec<Charge>> = BTreeMap::new();
    charges.into_iter().for_each(|(process, charge)| hosts.entry(meta[process].host).or_default().push(charge));
    hosts.into_values().map(|charges| finding(meta, facts, &charges)).collect()
}

/// Who sends to whom.
struct Stages(BTreeMap<ProcessId, BTreeSet<ProcessId>>);

impl Stages {
    fn new(meta: &Metadata, facts: &Facts) -> Self {
        let mut peers: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for (from, to) in facts.channels.values().filter_map(|it| it.sends.member.zip(it.receives.member)) {
            let (from, to) = (meta[from].process, meta[to].process);
            peers.entry(from).or_default().insert(to);
            peers.entry(to).or_default().insert(from);
        }
        Self(peers)
    }

    /// The stages of a pipeline reach a common collective at different times by design. A ring has no ends.
    fn are_a_pipeline(&self, meta: &Metadata, members: &[MemberId]) -> bool {
        let processes: BTreeSet<_> = members.iter().map(|&member| meta[member].process).collect();
        processes.iter().filter_map(|id| self.0.get(id)).any(|peers| peers.len() == 1 && !peers.is_disjoint(&processes))
    }
}

/// One communicator. Each list is sorted, so that the middle of a member's peers is quick to find.
struct Court<'a> {
    meta: &'a Metadata,
    facts: &'a Facts,
    members: &'a [MemberId],
    waited: &'a [u64],
    lateness: Vec<u64>,
    blocked: Vec<u64>,
    inferred: Vec<u64>,
}

/// The lower middle of the sorted values, without one that equals `own`.
fn middle_of_others(sorted: &[u64], own: u64) -> u64 {
    let at = (sorted.len() - 2) / 2;
    sorted[at + usize::from(own <= sorted[at])]
}

impl<'a> Court<'a> {
    fn new(meta: &'a Metadata, facts: &'a Facts, members: &'a [MemberId], waited: &'a [u64]) -> Self {
        let sorted = |value: &dyn Fn(MemberId) -> u64| {
            let mut values: Vec<_> = members.iter().map(|&member| value(member)).collect();
            values.sort_unstable();
            values
        };
        let lateness = sorted(&|member| facts.lateness[member.0 as usize].late_nanos);
        let blocked = sorted(&|member| facts.of(meta[member].process).blocked);
        Self {
            meta,
            facts,
            members,
            waited,
            lateness,
            blocked,
            inferred: sorted(&|member| waited[meta[member].process.0 as usize]),
        }
    }

    fn charge(&self, member: MemberId, caveats: &mut Vec<String>) -> Option<Charge> {
        let (meta, process) = (self.meta, self.meta[member].process);
        let (&Lateness { late, late_nanos, ends, .. }, activity) =
            (&self.facts.lateness[member.0 as usize], self.facts.of(process));
        let active = activity.last?.since(activity.first?).max(1);
        if late < MIN_TIMES || late_nanos < MIN_DOMINANCE * middle_of_others(&self.lateness, late_nanos) {
            return None;
        }
        // A rank that was held up elsewhere has waited as much as its peers here have. Measured waits need no clocks.
        let peers_blocked = middle_of_others(&self.blocked, activity.blocked);
        let is_measured = peers_blocked as f64 >= MIN_SHARE / 2.0 * active as f64;
        let own = self.waited[process.0 as usize];
        let cost = match is_measured {
            true => peers_blocked.saturating_sub(activity.blocked),
            // Hosts that never wait may run far ahead of their devices. Only a lead that grows or resets is lost time.
            false if late_nanos > active => ends.1.saturating_sub(ends.0),
            false => middle_of_others(&self.inferred, own).saturating_sub(own),
        };
        let (share, mean) = (cost.min(late_nanos) as f64 / active as f64, late_nanos / late);
        if share < MIN_SHARE {
            return None;
        }
        let (who, by) = (named(meta, [process]), show_nanos(mean as f64));
        let is_alone = self.members.iter().all(|&other| {
            other == member
                || meta[meta[other].process].host != meta[process].host
                || self.facts.lateness[other.0 as usize].late_nanos * 2 > late_nanos
        });
        let uncertainty =
            self.members.iter().filter_map(|&other| meta[meta[meta[other].process].host].clock.uncertainty_nanos).max();
        if !is_measured && is_alone && uncertainty >= Some(mean) {
            caveats.push(format!("{who} seems late by {by}, which is within what its clock may be off by"));
            return None;
        } else if mean < SCHEDULER_NANOS && activity.run_queue.is_some_and(|delay| delay * 2 >= cost.min(late_nanos)) {
            caveats.push(format!("{who} is often late by {by}, which its waits for a CPU can explain"));
            return None;
        }
        Some(Charge { member, share, peers: self.members.iter().map(|&other| meta[other].process).collect() })
    }
}

fn finding(meta: &Metadata, facts: &Facts, charges: &[Charge]) -> Finding {
    let worst = charges.iter().max_by(|a, b| a.share.total_cmp(&b.share)).expect("each host has one");
    let (lateness, processes) =
        (&facts.lateness[worst.member.0 as usize], charges.iter().map(|it| meta[it.member].process));
    let uncertainty =
        worst.peers.iter().filter_map(|&peer| meta[meta[peer].host].clock.uncertainty_nanos).max().filter(|&it| it > 0);
    let group = meta[worst.member].communicator.as_ref().and_then(|name| meta.process_group(name));
    let summary = format!(
        "{} came late to {} of {} collectives{}, by {} on average{}, which cost the others {:.0}% of their time.",
        capital(named(meta, processes.clone())),
        lateness.late,
        lateness.meetings,
        group.map(|group| format!(" of group {}", group.title())).unwrap_or_default(),
        show_nanos((lateness.late_nanos / lateness.late) as f64),
        uncertainty.map(|it| format!(" (clocks agree within {})", show_nanos(it as f64))).unwrap_or_default(),
        worst.share.min(1.0) * 100.0,
    );
    let waiting =
        charges.iter().flat_map(|charge| &charge.peers).copied().filter(|peer| processes.clone().all(|it| it != *peer));
    Finding {
        waiting_ranks: ranks(meta, waiting),
        culprits: culprits(meta, processes, |id| phase(facts, id)),
        communicator: meta[worst.member].communicator.clone(),
        clock_uncertainty_ms: uncertainty.map(|nanos| nanos as f64 / 1e6),
        ..Finding::new(Kind::Straggler, summary)
    }
}

/// The part of a step in which it loses the most against the other ranks.
fn phase(facts: &Facts, process: ProcessId) -> Option<String> {
    let means = |steps: &Vec<super::facts::Step>| {
        let parts = steps.iter().map(|it| {
            let named = [it.data_wait, it.forward, it.optimizer, it.backward];
            [named[0], named[1], named[2], it.length.saturating_sub(named.iter().sum())]
        });
        parts.fold([0.0; 4], |sums, parts| std::array::from_fn(|at| sums[at] + parts[at] as f64 / steps.len() as f64))
    };
    let (own, other) =
        (means(facts.steps.get(&process)?), means(facts.steps.iter().find(|(id, _)| **id != process)?.1));
    let names = ["waiting for data", "in the forward pass", "in the optimizer", "outside the marked phases"];
    let (excess, name) = (0..4).map(|at| (own[at] - other[at], names[at])).max_by(|a, b| a.0.total_cmp(&b.0))?;
    (excess > 1e6).then(|| format!("{} more a step {name}", show_nanos(excess)))
}
