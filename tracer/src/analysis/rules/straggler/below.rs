//! A straggler below the hosts: a device that keeps starting late, or a link that holds its collectives back.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cost, Doubt, MIN_DOMINANCE, MIN_SHARE, MIN_TIMES, Straggler, Unproven};
use crate::analysis::Evidence;
use crate::analysis::facts::network::NetworkFacts;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::links::{self, Link, MeasuredLink};
use crate::analysis::rules::slowdown::Slowdown;
use crate::analysis::rules::{self, Cause};
use crate::timeline::network::Watch;
use crate::timeline::{MemberId, median};

/// With fewer steps on their way, a link is idle for much of each collective.
const MIN_STEPS_IN_FLIGHT: f64 = 2.0;

#[derive(Debug)]
pub struct Drag {
    pub evidence: Measure,
    pub cause: Cause,
    pub culprits: Ranks,
    pub waiting: Ranks,
    /// One of the communicator in which it was found.
    pub member: MemberId,
    pub cost: Cost,
    /// What it did to the steps, if it began during the recording.
    pub slowdown: Option<Slowdown>,
}

#[derive(Debug)]
pub enum Measure {
    /// For so much of the time that was sampled, data waited for the culprits' devices.
    Holds { nanos: u64, sampled_nanos: u64 },
    /// How long a step is on its way over the worst of them, and over the median of the others.
    Links { links: Vec<Link>, transit_nanos: u64, usual_nanos: u64 },
}

/// Members between which nothing can be seen. Most often it is one.
struct Segment {
    members: Vec<MemberId>,
    watch: Watch,
}

/// `stragglers` are the late hosts. A doubt about a rank that this names is settled, and goes.
pub fn find(evidence: &Evidence, stragglers: &[Straggler], doubts: &mut Vec<rules::Doubt>) -> Vec<Drag> {
    let late: BTreeMap<&str, Vec<Segment>> =
        evidence.job.communicators.iter().map(|(&name, members)| (name, late_segments(evidence, members))).collect();
    let mut found = Vec::new();
    for (name, members) in &evidence.job.communicators {
        found.extend(slow_links(evidence, members));
        for segment in &late[name] {
            found.extend(late_device(evidence, members, segment, &late, doubts));
        }
    }
    found.retain(|drag| {
        !stragglers.iter().any(|host| drag.culprits.iter().any(|rank| host.culprits.contains_key(rank)))
    });
    // One device or link may hold up several communicators.
    found.sort_by(|a, b| b.cost.share.total_cmp(&a.cost.share));
    let mut drags: Vec<Drag> = Vec::new();
    for drag in found {
        let is_link = |it: &Drag| it.cause == Cause::Link;
        if !drags.iter().any(|known| is_link(known) && is_link(&drag) || !known.culprits.is_disjoint(&drag.culprits)) {
            // The hosts after a slow link see each collective end later, and so enqueue the next one later.
            let is_settled =
                |rank: &Rank| drag.culprits.contains(rank) || is_link(&drag) && drag.waiting.contains(rank);
            doubts.retain(|doubt| !matches!(doubt, rules::Doubt::Straggler(it) if is_settled(&it.rank)));
            drags.push(drag);
        }
    }
    drags
}

fn facts_of<'a>(evidence: &Evidence<'a>, member: MemberId) -> Option<&'a NetworkFacts> {
    evidence.facts.network(evidence.meta, member).filter(|facts| facts.watch.sampled_nanos > 0)
}

fn owners(evidence: &Evidence, members: &[MemberId]) -> Ranks {
    members.iter().map(|&member| evidence.job.owner(member)).collect()
}

fn slow_links(evidence: &Evidence, members: &[MemberId]) -> Option<Drag> {
    let mut all = evidence.measured_links(members);
    all.retain(|link| link.crossings as u64 >= MIN_TIMES);
    // With two links, the lower median is the better one.
    let usual_nanos = median(all.iter().map(|link| link.transit_nanos))?;
    let is_slow = |it: &&MeasuredLink| {
        it.steps_in_flight >= MIN_STEPS_IN_FLIGHT
            && it.transit_nanos as f64 >= MIN_DOMINANCE * usual_nanos.max(it.error_nanos) as f64
    };
    let worst = all.iter().filter(is_slow).max_by_key(|link| link.transit_nanos)?;
    let sender = facts_of(evidence, worst.sender)?;
    let cost = Cost::up_to(sender.watch.share(sender.collective_nanos));
    let links: Vec<_> = all.iter().filter(is_slow).map(|it| it.link.clone()).collect();
    let culprits: Ranks = links::common_end(evidence, &links).into_iter().map(|(rank, _)| rank).collect();
    (cost.share >= MIN_SHARE).then(|| Drag {
        evidence: Measure::Links { links, transit_nanos: worst.transit_nanos, usual_nanos },
        cause: Cause::Link,
        waiting: &owners(evidence, members) - &culprits,
        culprits,
        member: worst.sender,
        cost,
        slowdown: None,
    })
}

fn segments(evidence: &Evidence, members: &[MemberId]) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut taken = BTreeSet::new();
    for &first in members.iter().filter(|&&member| facts_of(evidence, member).is_some()) {
        if !taken.insert(first) {
            continue;
        }
        let mut joined = vec![first];
        let mut watches = Vec::new();
        let mut next = 0;
        while let Some(&member) = joined.get(next) {
            next += 1;
            let Some(facts) = facts_of(evidence, member) else { continue };
            for peer in facts.watch.hidden_peers.iter().filter_map(|&peer| evidence.job.peer(member, peer)) {
                if taken.insert(peer) {
                    joined.push(peer);
                }
            }
            watches.push(&facts.watch);
        }
        let most = |figure: fn(&Watch) -> u64| watches.iter().map(|watch| figure(watch)).max().unwrap_or(0);
        // Data also backs up into a segment whose own output is not taken.
        let passed_on = if joined.len() > 1 { most(|it| it.blocked_nanos) } else { 0 };
        let watch = Watch {
            sampled_nanos: most(|it| it.sampled_nanos),
            held_nanos: most(|it| it.held_nanos).saturating_sub(passed_on),
            holds: most(|it| it.holds),
            longest_hold_nanos: most(|it| it.longest_hold_nanos),
            waited_nanos: most(|it| it.waited_nanos),
            sends_to_network: watches.iter().any(|it| it.sends_to_network),
            ..Watch::default()
        };
        segments.push(Segment { members: joined, watch });
    }
    segments
}

/// Those that data waits for far longer than for the others, while the others have started and wait too.
fn late_segments(evidence: &Evidence, members: &[MemberId]) -> Vec<Segment> {
    let all = segments(evidence, members);
    let millionths = |watch: &Watch, nanos| (watch.share(nanos) * 1e6) as u64;
    let is_late = |index: usize| {
        let own = &all[index].watch;
        // One long hold does not make a straggler.
        if own.holds < MIN_TIMES || own.share(own.held_nanos.saturating_sub(own.longest_hold_nanos)) < MIN_SHARE {
            return false;
        }
        let others = || all.iter().enumerate().filter(|&(other, _)| other != index).map(|(_, segment)| &segment.watch);
        let held = millionths(own, own.held_nanos);
        let usual = median(others().map(|it| millionths(it, it.held_nanos)));
        // Data also waits for the rank after one that is early, and then the rest have not started either.
        let waited = median(others().filter(|it| it.sends_to_network).map(|it| millionths(it, it.waited_nanos)));
        usual.is_some_and(|usual| held as f64 >= MIN_DOMINANCE * usual as f64) && waited >= Some(held / 2)
    };
    let verdicts: Vec<_> = (0..all.len()).map(is_late).collect();
    all.into_iter().zip(verdicts).filter_map(|(segment, is_late)| is_late.then_some(segment)).collect()
}

fn late_device(
    evidence: &Evidence,
    members: &[MemberId],
    segment: &Segment,
    late: &BTreeMap<&str, Vec<Segment>>,
    doubts: &mut Vec<rules::Doubt>,
) -> Option<Drag> {
    let Watch { held_nanos, holds, sampled_nanos, .. } = segment.watch;
    let own = owners(evidence, &segment.members);
    let culprits = match follow(evidence, members, &own, late) {
        Upstream::Among(ranks) => ranks,
        Upstream::Another => return None,
        Upstream::Unknown => {
            let why = Unproven::MayHaveWaited(held_nanos as f64 / holds as f64);
            doubts.push(rules::Doubt::Straggler(Doubt { rank: *own.first()?, why }));
            return None;
        }
    };
    // A host that was late at the start of a step leaves its device behind for the rest of it.
    let is_host_in_doubt =
        |doubt: &rules::Doubt| matches!(doubt, rules::Doubt::Straggler(it) if culprits.contains(&it.rank));
    let is_host_seen =
        |&member: &MemberId| evidence.facts.member(evidence.meta, member).is_some_and(|it| it.calls >= MIN_TIMES);
    let cause = if doubts.iter().any(is_host_in_doubt) || !segment.members.iter().all(is_host_seen) {
        Cause::Unknown
    } else if culprits.len() == 1 {
        Cause::Device
    } else {
        Cause::Node
    };
    Some(Drag {
        evidence: Measure::Holds { nanos: held_nanos, sampled_nanos },
        cause,
        waiting: &owners(evidence, members) - &culprits,
        culprits,
        member: segment.members[0],
        cost: Cost::up_to(segment.watch.share(held_nanos)),
        slowdown: None,
    })
}

/// Where a device's lateness comes from.
enum Upstream {
    Among(Ranks),
    /// It waited for a rank or a link that is late in another communicator.
    Another,
    Unknown,
}

/// A device may be late in one communicator for having waited in another.
fn follow(evidence: &Evidence, late_in: &[MemberId], own: &Ranks, late: &BTreeMap<&str, Vec<Segment>>) -> Upstream {
    let Evidence { meta, facts, job, .. } = evidence;
    let mut suspects = own.clone();
    for &member in own.iter().flat_map(|&rank| job.members_of(rank)) {
        let Some(calls) = facts.member(meta, member).filter(|it| it.calls >= MIN_TIMES) else { continue };
        if !meta[member].library.runs_on_device || meta[member].size == Some(1) {
            continue;
        }
        let Some(name) = meta[member].communicator.as_deref().filter(|_| calls.meetings == calls.calls) else {
            return Upstream::Unknown;
        };
        let others = &job.communicators[name];
        let is_another = |segment: &Segment| owners(evidence, &segment.members).is_disjoint(own);
        let host = |rank: Rank| meta[rank.process].host;
        if late_in.contains(&member) {
            continue;
        } else if late[name].iter().any(is_another) || slow_links(evidence, others).is_some() {
            return Upstream::Another;
        } else if meta[member].size != Some(others.len() as u32) {
            return Upstream::Unknown;
        } else if others.iter().all(|&other| facts_of(evidence, other).is_some()) {
            continue;
        } else if others.iter().any(|&other| host(job.owner(other)) != host(job.owner(member))) {
            return Upstream::Unknown;
        }
        // A communicator within one node is not sampled.
        suspects.extend(owners(evidence, others));
    }
    Upstream::Among(suspects)
}
