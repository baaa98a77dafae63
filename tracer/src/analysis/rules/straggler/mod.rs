//! `straggler`: a rank keeps holding the others up, and not because it had to wait itself.

pub mod below;
mod cost;
mod kernels;
mod pace;
mod parts;
mod remembered;
mod starved;

use std::collections::{BTreeMap, BTreeSet};

use cost::Comparison;
pub use cost::Cost;
use kernels::Devices;
pub use kernels::SlowKernels;
use pace::Pace;
pub use parts::{Excess, StepPart};
pub use remembered::in_history;

use super::Cause;
use super::slowdown::Slowdown;
use crate::analysis::Evidence;
use crate::analysis::facts::meetings::Lateness;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::lost_time::episodes::{Episode, Proof};
use crate::analysis::peers::{PeerGroup, Peers};
use crate::analysis::reason::{self, Compared, Explanation, Window};
use crate::timeline::MemberId;

pub const MIN_TIMES: u64 = 4;
/// Of the job's time: what a rank must cost.
pub const MIN_SHARE: f64 = 0.1;
/// Its lateness over that of its median peer, and its excess over its own waits.
pub const MIN_DOMINANCE: f64 = 4.0;
/// A stage with no replica can be compared only with the other stages, of which the last has the loss to compute too.
const MIN_RATIO_TO_OTHER_STAGES: f64 = 1.75;
/// Below this, lateness that the wait for a CPU could explain is noise.
pub const SCHEDULER_NANOS: f64 = 12e6;
/// So many of the ranks that wait for it have their samples compared with its own.
const MAX_COMPARED: usize = 8;

/// The late ranks of one host, which have one cause. The figures are those of the worst.
#[derive(Debug)]
pub struct Straggler {
    pub culprits: BTreeMap<Rank, Culprit>,
    pub waiting: Ranks,
    /// `None` where the others wait for its sends and receives, or only its kernels show it.
    pub late_at: Option<(MemberId, Lateness)>,
    pub cost: Cost,
    /// In nanoseconds, if steps are marked.
    pub delay_a_step: Option<f64>,
    pub clock_uncertainty: Option<u64>,
    pub cause: Cause,
    /// What it did to the steps, if it began during the recording.
    pub slowdown: Option<Slowdown>,
}

#[derive(Debug)]
pub struct Culprit {
    /// The part of a step in which it loses the most.
    pub excess: Option<Excess>,
    pub slow_kernels: Option<SlowKernels>,
    pub explanation: Option<Explanation>,
    pub sites: Vec<Compared>,
}

#[derive(Debug)]
pub struct Doubt {
    pub rank: Rank,
    pub why: Unproven,
}

#[derive(Clone, Copy, Debug)]
pub enum Unproven {
    /// This and the next three have the mean lateness.
    WithinClocks(f64),
    ExplainedByCpu(f64),
    AheadOfDevice(f64),
    /// It may have been held up itself, in a wait that was not measured.
    MayHaveWaited(f64),
    /// By this share of its time. Stages may differ by design.
    BusierStage(f64),
    /// Only the histories show it, with this mean lateness.
    Remembered {
        late: u64,
        meetings: u64,
        nanos: f64,
    },
}

/// The evidence against one rank from one group of peers, or from its pipeline.
struct Late {
    cost: Cost,
    member: Option<MemberId>,
    others: Vec<Rank>,
}

type Judgement = Option<Result<Late, Unproven>>;

pub fn find(evidence: &Evidence, episodes: &[Episode], doubts: &mut Vec<super::Doubt>) -> Vec<Straggler> {
    let case = Case::new(evidence, episodes);
    let mut late = BTreeMap::<Rank, Late>::new();
    let mut unproven = BTreeMap::new();
    for (rank, judgement) in case.in_groups().into_iter().chain(case.in_pipelines()) {
        match judgement {
            Some(Ok(new))
                if late.get(&rank).is_none_or(|known| known.cost.share < new.cost.share && new.member.is_some()) =>
            {
                _ = late.insert(rank, new)
            }
            Some(Err(why)) => _ = unproven.entry(rank).or_insert(why),
            _ => {}
        }
    }
    for rank in case.devices.ranks() {
        if let Some(SlowKernels { share, .. }) = case.devices.slow_kernels(rank) {
            let others = case.devices.ranks();
            late.entry(rank).or_insert(Late { cost: Cost::up_to(share), member: None, others });
        }
    }
    unproven.retain(|rank, _| !late.contains_key(rank));
    doubts.extend(unproven.into_iter().map(|(rank, why)| super::Doubt::Straggler(Doubt { rank, why })));

    let mut by_host: BTreeMap<_, BTreeMap<Rank, Late>> = BTreeMap::new();
    for (rank, late) in late {
        by_host.entry(evidence.meta[rank.process].host).or_default().insert(rank, late);
    }
    by_host.values().filter_map(|late| case.straggler(late)).collect()
}

/// The share of its time that the rank which waits least was measured to wait.
pub fn least_waiting(evidence: &Evidence) -> Option<f64> {
    evidence.job.ranks().filter_map(|rank| Some(Pace::of(evidence, rank)?.waiting)).reduce(f64::min)
}

/// The members of a group in the order of one figure.
struct Ranking<T>(Vec<(f64, T)>);

impl<T: Copy + PartialEq> Ranking<T> {
    fn new(all: impl Iterator<Item = (f64, T)>) -> Self {
        let mut all: Vec<_> = all.collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self(all)
    }

    /// The lower median, without the member whose figure this is.
    fn median_of_others(&self, own: f64) -> Option<(f64, T)> {
        let at = self.0.len().checked_sub(2)? / 2;
        Some(self.0[at + usize::from(own <= self.0[at].0)])
    }
}

struct Case<'a> {
    evidence: &'a Evidence<'a>,
    episodes: &'a [Episode],
    peers: Peers,
    devices: Devices<'a>,
    paces: BTreeMap<Rank, Pace>,
    /// The members that come late often, and far more than their median peer.
    latecomers: BTreeSet<MemberId>,
    /// By rank, the nanoseconds that it spent ahead of a latecomer. These are the edges that lateness passes back along.
    waits_for_latecomers: BTreeMap<Rank, f64>,
    /// For each rank that has peers, their median pace where that is quickest.
    usual: BTreeMap<Rank, Pace>,
}

impl<'a> Case<'a> {
    fn new(evidence: &'a Evidence<'a>, episodes: &'a [Episode]) -> Self {
        // What a cut trace lacks would pass for time in which its rank did not wait.
        let whole = evidence.job.ranks().filter(|rank| !evidence.meta[rank.process].is_cut);
        let paces = whole.filter_map(|rank| Some((rank, Pace::of(evidence, rank)?))).collect();
        let mut case = Self {
            evidence,
            episodes,
            peers: Peers::of(evidence),
            devices: Devices::of(evidence),
            paces,
            latecomers: BTreeSet::new(),
            waits_for_latecomers: BTreeMap::new(),
            usual: BTreeMap::new(),
        };
        for group in std::mem::take(&mut case.peers.groups) {
            case.add_lateness(&group);
            case.add_usual_paces(&group);
            case.peers.groups.push(group);
        }
        case
    }

    fn lateness(&self, member: MemberId) -> &'a Lateness {
        self.evidence.facts.meetings.of(member)
    }

    fn add_lateness(&mut self, group: &PeerGroup) {
        let ranking = Ranking::new(group.members.iter().map(|&member| (self.lateness(member).late_nanos as f64, ())));
        let mut late_nanos = 0;
        for &member in &group.members {
            let own = self.lateness(member);
            let usual = ranking.median_of_others(own.late_nanos as f64).map_or(0.0, |(nanos, ())| nanos);
            if own.late >= MIN_TIMES && own.late_nanos as f64 >= MIN_DOMINANCE * usual {
                self.latecomers.insert(member);
                late_nanos = late_nanos.max(own.late_nanos);
            }
        }
        for (&member, &rank) in group.members.iter().zip(&group.ranks) {
            let own = self.lateness(member);
            *self.waits_for_latecomers.entry(rank).or_default() += late_nanos.saturating_sub(own.late_nanos) as f64;
        }
    }

    fn add_usual_paces(&mut self, group: &PeerGroup) {
        let paces = || group.ranks.iter().filter_map(|rank| Some((*rank, *self.paces.get(rank)?)));
        let ranking = Ranking::new(paces().map(|(rank, pace)| (pace.busy(), rank)));
        for (rank, own) in paces() {
            let Some((busy, peer)) = ranking.median_of_others(own.busy()) else { continue };
            // Of several that are equally busy, the median may be the rank itself.
            let peer =
                if peer == rank { *group.ranks.iter().find(|&&other| other != rank).unwrap_or(&peer) } else { peer };
            if self.usual.get(&rank).is_none_or(|known| busy < known.busy()) {
                self.usual.extend(self.paces.get(&peer).map(|pace| (rank, *pace)));
            }
        }
    }

    /// By how much of its time a rank is surely busier than one that keeps this pace.
    fn excess(own: &Pace, usual: &Pace) -> f64 {
        own.surely_busy(usual) - usual.busy() * own.workload_over(usual)
    }

    fn in_groups(&self) -> Vec<(Rank, Judgement)> {
        let mut judgements = Vec::new();
        for group in &self.peers.groups {
            for (&member, &rank) in group.members.iter().zip(&group.ranks) {
                if self.peers.is_stage(rank) {
                    continue;
                }
                if self.latecomers.contains(&member) {
                    judgements.push((rank, self.judge_latecomer(group, member, rank)));
                }
                // The others wait for it in an all-to-all, and then all come to the next collective together.
                if self.evidence.facts.member(self.evidence.meta, member).is_some_and(|own| !own.sends.is_empty()) {
                    let judgement = self.judge_stage(rank, &[]);
                    judgements
                        .push((rank, judgement.map(|it| it.map(|late| Late { others: group.ranks.clone(), ..late }))));
                }
            }
        }
        judgements
    }

    fn judge_latecomer(&self, group: &PeerGroup, member: MemberId, rank: Rank) -> Judgement {
        let own = *self.paces.get(&rank)?;
        let usual = *self.usual.get(&rank)?;
        let lateness = self.lateness(member);
        let mean_lateness = lateness.late_nanos as f64 / lateness.late as f64;
        let late_share = (lateness.late_nanos as f64 / own.nanos).min(1.0);
        let excess = Self::excess(&own, &usual);
        let passed_on = self.waits_for_latecomers[&rank] / lateness.late_nanos as f64;
        if late_share < MIN_SHARE || passed_on >= 0.5 && excess < MIN_SHARE {
            return None;
        }
        let is_measured = usual.waiting >= MIN_SHARE / 2.0;
        let cost = if self.evidence.runs_ahead(rank) {
            let comparison = Comparison { own, usual, excess, mean_lateness, is_stage: false };
            let cost = self
                .cost_by_starved_steps(group, rank, excess)
                .or_else(|| comparison.cost_behind_device())
                .or_else(|| self.cost_by_episodes(rank, own.nanos));
            match cost {
                Some(cost) => cost,
                None => return Some(Err(Unproven::AheadOfDevice(mean_lateness))),
            }
        } else if is_measured && excess < MIN_SHARE {
            return (excess + own.unseen >= MIN_SHARE).then_some(Err(Unproven::MayHaveWaited(mean_lateness)));
        } else if is_measured {
            Cost::exactly(excess)
        } else {
            // Several collectives in a row may be late by one delay.
            Cost::up_to(own.step_nanos.map_or(late_share, |step| mean_lateness / step))
        };
        let cost = Cost { share: cost.share.min(late_share), ..cost };
        if cost.share < MIN_SHARE {
            return None;
        }
        let are_waits_whole = is_measured && self.evidence.are_waits_whole(rank);
        let run_queue = self.evidence.facts.activity(rank.process).run_queue.unwrap_or(0) as f64;
        let uncertainty = self.clock_uncertainty(&group.ranks).unwrap_or(0) as f64;
        Some(if !are_waits_whole && (passed_on >= 0.5 || self.may_wait_unseen(rank, member)) {
            Err(Unproven::MayHaveWaited(mean_lateness))
        } else if !is_measured && uncertainty >= mean_lateness && self.is_whole_host_late(group, member) {
            Err(Unproven::WithinClocks(mean_lateness))
        } else if mean_lateness < SCHEDULER_NANOS && run_queue >= cost.share * own.nanos / 2.0 {
            Err(Unproven::ExplainedByCpu(mean_lateness))
        } else {
            Ok(Late { cost, member: Some(member), others: group.ranks.clone() })
        })
    }

    /// From the delays before which its device was seen to be idle for longer than a peer's. `nanos` is its whole time.
    fn cost_by_episodes(&self, rank: Rank, nanos: f64) -> Option<Cost> {
        let is_own =
            |episode: &&Episode| episode.late == rank && episode.origin == Some(rank) && episode.proof == Proof::Exact;
        let own: Vec<_> = self.episodes.iter().filter(is_own).collect();
        let share = own.iter().map(|episode| episode.nanos).sum::<f64>() / nanos;
        (own.len() as u64 >= MIN_TIMES && share >= MIN_SHARE).then_some(Cost::exactly(share))
    }

    /// Where it applies, this is the truest cost: a peer's blocked launches also take in its device's long kernels.
    fn cost_by_starved_steps(&self, group: &PeerGroup, rank: Rank, excess: f64) -> Option<Cost> {
        let steps = |rank: Rank| &self.evidence.facts.of(rank.process).steps;
        let mut peers = group.ranks.iter().filter(|&&peer| peer != rank).take(MAX_COMPARED);
        let share = peers.find_map(|&peer| starved::cost_to_peer(steps(rank), excess, steps(peer)))?;
        (share >= MIN_SHARE).then_some(Cost::exactly(share))
    }

    /// Whether it has calls on another communicator, whose lateness could not be followed back.
    fn may_wait_unseen(&self, rank: Rank, late_at: MemberId) -> bool {
        let Evidence { meta, facts, job, .. } = self.evidence;
        job.members_of(rank).iter().filter(|&&member| member != late_at).any(|&member| {
            let recorded = meta[member].communicator.as_deref().map_or(1, |name| job.communicators[name].len());
            let is_compared = Some(recorded as u32) == meta[member].size && self.lateness(member).meetings > 0;
            facts.member(meta, member).is_some_and(|own| own.calls >= MIN_TIMES)
                && meta[member].size > Some(1)
                && !is_compared
        })
    }

    /// Whether no member on its own host, and so by its own clock, came much sooner.
    fn is_whole_host_late(&self, group: &PeerGroup, member: MemberId) -> bool {
        let meta = self.evidence.meta;
        let host = |member: MemberId| meta[meta[member].process].host;
        let mut neighbours = group.members.iter().filter(|&&other| host(other) == host(member));
        neighbours.all(|&other| self.lateness(other).late_nanos > self.lateness(member).late_nanos / 2)
    }

    /// A pipeline goes at the pace of its busiest stage, and every other stage waits for that one's transfers.
    fn in_pipelines(&self) -> Vec<(Rank, Judgement)> {
        let mut judgements = Vec::new();
        for stages in &self.peers.pipelines {
            judgements.extend(stages.iter().map(|&stage| (stage, self.judge_stage(stage, stages))));
        }
        judgements
    }

    fn judge_stage(&self, rank: Rank, stages: &[Rank]) -> Judgement {
        let Evidence { meta, facts, .. } = self.evidence;
        let own = *self.paces.get(&rank).filter(|_| facts.activity(rank.process).collectives >= MIN_TIMES)?;
        // Another stage that is slow too does not excuse this one.
        let should_be = |stage: &Rank| {
            self.paces.get(stage).into_iter().chain(self.usual.get(stage)).min_by(|a, b| a.busy().total_cmp(&b.busy()))
        };
        let others = || stages.iter().filter(|&&stage| stage != rank);
        let replica = self.usual.get(&rank);
        let usual = *others().filter_map(should_be).chain(replica).max_by(|a, b| a.busy().total_cmp(&b.busy()))?;
        let excess = Self::excess(&own, &usual);
        let at_most = replica.map_or(excess, |replica| Self::excess(&own, replica)) + own.unseen;
        if excess < MIN_SHARE {
            return (at_most >= MIN_SHARE).then_some(Err(Unproven::BusierStage(at_most)));
        }
        let is_far_busier =
            own.surely_busy(&usual) >= MIN_RATIO_TO_OTHER_STAGES * usual.busy() * own.workload_over(&usual);
        // Where waits go unmeasured, every stage of a slow pipeline seems busy.
        let is_as_slow = |stage: &Rank| {
            let theirs = self.paces.get(stage).zip(self.usual.get(stage)).map(|(own, usual)| own.busy() - usual.busy());
            meta[stage.process].host != meta[rank.process].host && theirs >= Some(excess / 2.0)
        };
        let run_queue = facts.activity(rank.process).run_queue.unwrap_or(0) as f64;
        let is_explained_by_cpu = run_queue >= excess * own.nanos / 2.0;
        let has_absent_stages = self.evidence.job.absent.count > 0 && !self.evidence.are_waits_whole(rank);
        if replica.is_none() && !is_far_busier || others().any(is_as_slow) || is_explained_by_cpu || has_absent_stages {
            return Some(Err(Unproven::BusierStage(excess)));
        }
        let comparison = Comparison { own, usual, excess, mean_lateness: 0.0, is_stage: true };
        let cost =
            if self.evidence.runs_ahead(rank) { comparison.cost_behind_device() } else { Some(Cost::exactly(excess)) };
        Some(cost.map(|cost| Late { cost, member: None, others: stages.to_vec() }).ok_or(Unproven::BusierStage(excess)))
    }

    fn clock_uncertainty(&self, ranks: &[Rank]) -> Option<u64> {
        let meta = self.evidence.meta;
        ranks.iter().filter_map(|rank| meta[meta[rank.process].host].clock.uncertainty_nanos).max()
    }

    fn culprit(&self, rank: Rank, cost: Cost, waiting: &Ranks) -> Culprit {
        let facts = self.evidence.facts;
        let time = facts.activity(rank.process).span().unwrap_or_default();
        let usual: Vec<_> = waiting.iter().take(MAX_COMPARED).map(|&rank| Window { rank, time }).collect();
        let comparison = reason::Comparison::new(self.evidence, vec![Window { rank, time }], &usual);
        Culprit {
            excess: parts::excess(facts, rank, waiting.iter().copied()),
            slow_kernels: self.slow_kernels(rank, cost),
            explanation: comparison.explain(cost.share * time.nanos() as f64),
            sites: comparison.sites(),
        }
    }

    /// If they explain half of what it costs.
    fn slow_kernels(&self, rank: Rank, cost: Cost) -> Option<SlowKernels> {
        self.devices.slow_kernels(rank).filter(|slow| slow.share >= cost.share / 2.0)
    }

    fn cause(&self, rank: Rank, cost: Cost) -> Cause {
        // The times of the collectives' kernels alone do not tell a late host from a slow device.
        let is_device_timed = self.evidence.facts.activity(rank.process).is_device_timed;
        if self.slow_kernels(rank, cost).is_some() {
            Cause::Device
        } else if !is_device_timed || self.devices.extra_idle_share(rank) >= Some(cost.share / 2.0) {
            Cause::Host
        } else {
            Cause::Unknown
        }
    }

    fn straggler(&self, all: &BTreeMap<Rank, Late>) -> Option<Straggler> {
        let (rank, worst) = all.iter().max_by(|a, b| a.1.cost.share.total_cmp(&b.1.cost.share))?;
        let waiting: Ranks =
            all.values().flat_map(|late| &late.others).copied().filter(|rank| !all.contains_key(rank)).collect();
        Some(Straggler {
            culprits: all.iter().map(|(&rank, late)| (rank, self.culprit(rank, late.cost, &waiting))).collect(),
            late_at: worst.member.map(|member| (member, self.lateness(member).clone())),
            cost: worst.cost,
            delay_a_step: self.paces.get(rank).and_then(|pace| pace.step_nanos).map(|step| step * worst.cost.share),
            clock_uncertainty: self.clock_uncertainty(&worst.others).filter(|&nanos| nanos > 0),
            cause: self.cause(*rank, worst.cost),
            slowdown: None,
            waiting,
        })
    }
}
