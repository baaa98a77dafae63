//! The times at which ranks waited for one that was late: whose fault each was, and what it cost.

use std::collections::BTreeMap;

use crate::analysis::Evidence;
use crate::analysis::facts::BRIEF_NANOS;
use crate::analysis::job::Rank;
use crate::analysis::peers::Peers;
use crate::analysis::rules::straggler::{MIN_DOMINANCE, MIN_SHARE};
use crate::timeline::{Interval, MemberId, Topic, UnixNanos};

/// So many of the ranks that wait are tried as the one to compare with.
const MAX_WITNESSES: usize = 4;

/// Collectives in a row that one rank came late to by one delay.
#[derive(Clone, Debug)]
pub struct Episode {
    /// The late rank, or the one that it had waited for itself. `None` if that is not known.
    pub origin: Option<Rank>,
    pub late: Rank,
    /// A rank that waited.
    pub witness: Rank,
    pub time: Interval,
    /// From when the two were last known to be in step, to the late rank's arrival.
    pub lead_up: Interval,
    /// Of one rank that waited.
    pub nanos: f64,
    /// The share of the job's other ranks that did.
    pub reach: f64,
    pub proof: Proof,
}

/// Whether the job lost that time. A late host costs nothing while its device still has work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    Exact,
    /// It lost time, and no more than that.
    UpperBound,
    Lacking,
}

impl Episode {
    /// Of the job's time.
    pub fn cost(&self) -> f64 {
        self.nanos * self.reach
    }
}

/// Ranks that do like work, and have one communicator or several.
struct Group {
    ranks: Vec<Rank>,
    /// A lateness within this may be the clocks'.
    clock_uncertainty: u64,
}

/// Delays that overlap, of one rank in one group.
struct Lateness {
    group: usize,
    late: Rank,
    time: Interval,
    longest: u64,
    /// The end of the group's last one.
    after: UnixNanos,
}

pub fn find(evidence: &Evidence) -> Vec<Episode> {
    let (groups, group_of) = groups(evidence);
    let step = evidence.facts.median_step();
    let mut episodes: Vec<Episode> = Vec::new();
    // By group, an index of the episodes.
    let mut latest: Vec<Option<usize>> = vec![None; groups.len()];
    for lateness in latenesses(evidence, &groups, &group_of) {
        let Some(mut episode) = episode(evidence, &groups[lateness.group], &lateness, step) else { continue };
        if has_waited_itself(evidence, &episode) {
            let own_groups = evidence.job.members_of(episode.late).iter().filter_map(|member| group_of.get(member));
            let earlier = own_groups.filter_map(|&group| latest[group]).map(|index| &episodes[index]);
            let causes = earlier.filter(|it| it.late != episode.late && it.time.overlap(episode.lead_up) > 0);
            episode.origin = causes.max_by_key(|it| it.time.overlap(episode.lead_up)).and_then(|it| it.origin);
        }
        latest[lateness.group] = Some(episodes.len());
        episodes.push(episode);
    }
    episodes
}

/// Also gives each member's. The stages of a pipeline come to a collective at different times by design, so have none.
fn groups(evidence: &Evidence) -> (Vec<Group>, BTreeMap<MemberId, usize>) {
    let Evidence { meta, facts, job, .. } = evidence;
    let mut groups = Vec::new();
    let mut indices = BTreeMap::new();
    let mut group_of = BTreeMap::new();
    for peers in Peers::of(evidence).groups {
        let Some(name) = meta[peers.members[0]].communicator.as_deref() else { continue };
        let compared = job.communicators[name].iter().filter(|&&member| facts.meetings.of(member).meetings > 0);
        if compared.count() > peers.members.len() {
            continue;
        }
        let index = *indices.entry(peers.ranks).or_insert_with_key(|ranks| {
            groups.push(Group { ranks: ranks.clone(), clock_uncertainty: evidence.clock_uncertainty(ranks) });
            groups.len() - 1
        });
        group_of.extend(peers.members.into_iter().map(|member| (member, index)));
    }
    (groups, group_of)
}

/// In order of their ends, so that a cause comes before what it leads to.
fn latenesses(evidence: &Evidence, groups: &[Group], group_of: &BTreeMap<MemberId, usize>) -> Vec<Lateness> {
    let mut delays = evidence.facts.meetings.delays.clone();
    delays.sort_by_key(|delay| (delay.time, delay.last));
    let mut all: Vec<Lateness> = Vec::new();
    let mut open: Vec<Option<usize>> = vec![None; groups.len()];
    for delay in delays {
        let Some(&group) = group_of.get(&delay.last) else { continue };
        let late = evidence.job.owner(delay.last);
        let mut after = UnixNanos::default();
        if let Some(last) = open[group].map(|index| &mut all[index]) {
            if last.late == late && last.time.touches(delay.time) {
                last.time = delay.time.widened(Some(last.time));
                last.longest = last.longest.max(delay.time.nanos());
                continue;
            }
            after = last.time.to;
        }
        let time = Interval::new(delay.time.from.max(after), delay.time.to);
        if time.nanos() > groups[group].clock_uncertainty {
            open[group] = Some(all.len());
            all.push(Lateness { group, late, time, longest: time.nanos(), after });
        }
    }
    all.sort_by_key(|lateness| lateness.time.to);
    all
}

fn episode(evidence: &Evidence, group: &Group, lateness: &Lateness, step: u64) -> Option<Episode> {
    let &Lateness { late, time, longest, after, .. } = lateness;
    let waited = |rank: &Rank| evidence.wait_log(*rank).waited_in(time);
    let others = group.ranks.iter().copied().filter(|&rank| rank != late).take(MAX_WITNESSES);
    let witness = others.max_by(|a, b| waited(a).total_cmp(&waited(b)))?;
    let lead_up = Interval::new(time.from.minus(step.max(2 * longest)).max(after), time.to);
    let reach = (group.ranks.len() - 1) as f64 / (evidence.job.recorded() - 1).max(1) as f64;
    let mut episode =
        Episode { origin: Some(late), late, witness, time, lead_up, nanos: longest as f64, reach, proof: Proof::Exact };
    if evidence.runs_ahead(late) {
        let (proof, nanos) = behind_device(evidence, &episode).unwrap_or((Proof::Lacking, waited(&witness)));
        episode.proof = proof;
        episode.nanos = episode.nanos.min(nanos);
    } else if evidence.facts.activity(witness.process).has_enqueue_timing && evidence.has_wait_log(witness) {
        // A rank may go on with its work while a collective that it has begun is not over.
        episode.nanos = episode.nanos.min(waited(&witness));
    }
    Some(episode)
}

/// What shows that the late rank's device had run out of work, and for how many nanoseconds.
fn behind_device(evidence: &Evidence, &Episode { late, witness, time, nanos, .. }: &Episode) -> Option<(Proof, f64)> {
    let is_whole = |rank| evidence.coverage(rank).is_whole(Topic::Progress, time) && !evidence.job.shares_process(rank);
    if !is_whole(late) || !is_whole(witness) {
        return None;
    }
    // It began the same work later, with an empty queue.
    let idle = evidence.wait_log(late).last_idle(time.to).zip(evidence.wait_log(witness).last_idle(time.from));
    if let Some(later) = idle.map(|(own, theirs)| own.since(theirs) as f64).filter(|&later| later >= nanos / 2.0) {
        return Some((Proof::Exact, later));
    }
    // The others were in one long wait, which ended as soon as it came.
    if let Some(wait) = evidence.wait_log(witness).longest_wait_in(time).filter(|wait| wait.to >= time.to) {
        let before = wait.overlap(time);
        let is_drained = evidence.wait_log(witness).last_idle(wait.to) == Some(wait.to);
        if (is_drained || before >= BRIEF_NANOS) && before as f64 >= MIN_DOMINANCE * wait.to.since(time.to) as f64 {
            return Some((Proof::UpperBound, before as f64));
        }
    }
    // A forward pass keeps the device no longer than the rest of the step does.
    let steps = &evidence.facts.of(late.process).steps;
    let step = steps.get(steps.partition_point(|step| step.end < time.to)).filter(|step| step.count == 1)?;
    let beyond_forward = 2.0 * step.before_backward as f64 / step.length.max(1) as f64 - 1.0;
    (beyond_forward >= MIN_SHARE && step.start() <= time.to).then_some((Proof::UpperBound, nanos))
}

/// Whether half of its lateness or more may have been a wait of its own.
fn has_waited_itself(evidence: &Evidence, &Episode { late, witness, time, lead_up, nanos, .. }: &Episode) -> bool {
    let Evidence { meta, facts, job, .. } = evidence;
    let used = || job.members_of(late).iter().filter_map(|&member| Some((&meta[member], facts.member(meta, member)?)));
    let has_transfers = used().any(|(_, own)| !own.sends.is_empty() || !own.receives.is_empty());
    let has_other_peers =
        has_transfers || used().filter(|(member, own)| own.calls > 0 && member.size > Some(1)).count() > 1;
    if !evidence.has_wait_log(late) && has_other_peers {
        return true;
    }
    if !has_other_peers && !evidence.runs_ahead(late) {
        return false;
    }
    let own = evidence.wait_log(late).waited_in(lead_up);
    let usual = evidence.wait_log(witness).waited_in(Interval::new(lead_up.from, time.from));
    own - usual >= nanos / 2.0
}
