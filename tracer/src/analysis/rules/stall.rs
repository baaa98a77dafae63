//! `stall`: a rank stayed away for long, its peers waited, and then the job went on.

use std::collections::{BTreeMap, BTreeSet};

use crate::analysis::Evidence;
use crate::analysis::facts::wait_log::MIN_SILENCE_NANOS;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::lost_time::episodes::Episode;
use crate::analysis::reason::{Compared, Comparison, Explanation, Window};
use crate::analysis::rules::straggler::{MIN_DOMINANCE, MIN_TIMES};
use crate::timeline::Interval;

/// So many members of each of a rank's communicators are asked whether they waited, and are compared with it.
const MAX_WITNESSES: usize = 4;
/// The edges of a wait that is known from samples are this far off at most.
const SAMPLE_NANOS: u64 = 10_000_000;
/// The longest are kept.
const MAX_FINDINGS: usize = 8;

/// The stalls that the same ranks caused.
#[derive(Debug)]
pub struct Stall {
    pub culprits: BTreeMap<Rank, Option<Explanation>>,
    pub waiting: Ranks,
    /// When the others waited, with the longest time first.
    pub times: Vec<Interval>,
    /// Of the first culprit, in that time.
    pub sites: Vec<Compared>,
}

/// A rank has waited for unusually long, and nothing shows for whom.
#[derive(Debug)]
pub struct Doubt {
    pub rank: Rank,
    pub time: Interval,
}

/// One time that a rank stayed away.
struct Absence {
    rank: Rank,
    silence: Interval,
    /// The part of that in which a peer waited.
    awaited: Interval,
}

impl Stall {
    pub fn total_nanos(&self) -> f64 {
        self.times.iter().map(|time| time.nanos() as f64).sum()
    }
}

pub fn find(evidence: &Evidence, episodes: &[Episode], doubts: &mut Vec<super::Doubt>) -> Vec<Stall> {
    let step = evidence.facts.median_step();
    let mut absences = Vec::new();
    for rank in
        evidence.job.ranks().filter(|&rank| !evidence.job.shares_process(rank) && !has_only_arrivals(evidence, rank))
    {
        absences.extend(
            evidence.wait_log(rank).silences.iter().filter_map(|&silence| absence(evidence, rank, silence, step)),
        );
    }
    absences.extend(episodes.iter().filter_map(|episode| absence_by_arrivals(evidence, episode)));
    absences.sort_by_key(|absence| absence.awaited.from);
    let mut by_culprits: BTreeMap<Ranks, Vec<&[Absence]>> = BTreeMap::new();
    for together in absences.chunk_by(|one, next| one.awaited.overlap(next.awaited) > 0) {
        let culprits: Ranks = together.iter().map(|absence| absence.rank).collect();
        if is_sure(evidence, &culprits, together[0].awaited) {
            by_culprits.entry(culprits).or_default().push(together);
        }
    }
    let mut stalls: Vec<_> = by_culprits.into_values().map(|all| stall(evidence, all)).collect();
    if let Some(doubt) = unexplained_wait(evidence, &stalls) {
        doubts.push(super::Doubt::Stall(doubt));
    }
    stalls.sort_by(|a, b| b.total_nanos().total_cmp(&a.total_nanos()));
    stalls.truncate(MAX_FINDINGS);
    stalls
}

fn witnesses(evidence: &Evidence, rank: Rank) -> Ranks {
    let Evidence { meta, job, .. } = evidence;
    let names: BTreeSet<_> =
        job.members_of(rank).iter().filter_map(|&member| meta[member].communicator.as_deref()).collect();
    // Those that do other work wait for it by design.
    let work = meta[rank.process].sort_of_work();
    let is_peer = |peer: &Rank| *peer != rank && meta[peer.process].sort_of_work() == work;
    let peers = |name| job.communicators[name].iter().map(|&member| job.owner(member)).filter(is_peer);
    names.into_iter().flat_map(|name| peers(name).take(MAX_WITNESSES)).collect()
}

/// `step` is the job's usual one, in nanoseconds.
fn absence(evidence: &Evidence, rank: Rank, silence: Interval, step: u64) -> Option<Absence> {
    let awaited =
        witnesses(evidence, rank).into_iter().filter_map(|peer| wait_for(evidence, peer, rank, silence, step));
    let awaited = awaited.max_by_key(|time| time.nanos())?;
    // A rank that only passes a stall on has been in one long wait itself. One that evaluates has many short ones.
    let own_wait = evidence.wait_log(rank).longest_wait_in(awaited).map_or(0, |wait| wait.overlap(awaited));
    (MIN_DOMINANCE * own_wait as f64 <= awaited.nanos() as f64).then_some(Absence { rank, silence, awaited })
}

/// With no device and no measured waits, a peer that came long before it, and then made no call either, has waited.
fn absence_by_arrivals(evidence: &Evidence, episode: &Episode) -> Option<Absence> {
    let &Episode { late, witness, time, origin, .. } = episode;
    if origin != Some(late) || time.nanos() < MIN_SILENCE_NANOS || !has_only_arrivals(evidence, witness) {
        return None;
    }
    let awaited = silence_in(evidence, witness, time).filter(|silence| silence.overlap(time) >= MIN_SILENCE_NANOS)?;
    let awaited = Interval::new(awaited.from.max(time.from), time.to);
    Some(Absence { rank: late, silence: silence_in(evidence, late, time)?, awaited })
}

fn has_only_arrivals(evidence: &Evidence, rank: Rank) -> bool {
    !evidence.has_wait_log(rank) && !evidence.runs_ahead(rank)
}

/// The one that has most of this time.
fn silence_in(evidence: &Evidence, rank: Rank, time: Interval) -> Option<Interval> {
    evidence.wait_log(rank).silences.iter().copied().find(|silence| silence.overlap(time) > time.nanos() / 2)
}

/// The part of a rank's silence that a peer spent in one wait, if that was long, and ended when the rank came.
fn wait_for(evidence: &Evidence, peer: Rank, rank: Rank, silence: Interval, step: u64) -> Option<Interval> {
    let wait = evidence.wait_log(peer).longest_wait_in(silence)?;
    let awaited = Interval::new(wait.from.max(silence.from), wait.to.min(silence.to));
    let has_ended_before = wait.to.plus(evidence.clock_uncertainty(&[peer, rank]) + SAMPLE_NANOS) < silence.to;
    // The device then still has a step to do. After two steps' time, it can have had none left from before.
    let work = if awaited.nanos() >= 2 * step { step } else { 0 };
    let has_ended_soon = MIN_DOMINANCE * wait.to.since(silence.to.plus(work)) as f64 <= awaited.nanos() as f64;
    (awaited.nanos() >= MIN_SILENCE_NANOS && has_ended_soon && !has_ended_before).then_some(awaited)
}

/// A rank whose launches are not sampled may only have been blocked in one. Then every other rank must be seen to wait.
fn is_sure(evidence: &Evidence, culprits: &Ranks, time: Interval) -> bool {
    if culprits.iter().all(|&rank| evidence.has_wait_log(rank) || has_only_arrivals(evidence, rank)) {
        return true;
    }
    let was_last = |rank: Rank| {
        let mut delays = evidence.facts.meetings.delays.iter();
        delays.any(|delay| evidence.job.owner(delay.last) == rank && delay.time.overlap(time) > time.nanos() / 2)
    };
    let are_others_waiting =
        waiting(evidence, time).len() + 1 == evidence.job.recorded() && evidence.job.absent.count == 0;
    culprits.len() == 1 && are_others_waiting && culprits.iter().copied().all(was_last)
}

fn waiting(evidence: &Evidence, time: Interval) -> Ranks {
    let has_waited = |&rank: &Rank| {
        if has_only_arrivals(evidence, rank) {
            return silence_in(evidence, rank, time).is_some();
        }
        evidence.wait_log(rank).longest_wait_in(time).is_some_and(|wait| wait.overlap(time) > time.nanos() / 2)
    };
    evidence.job.ranks().filter(has_waited).collect()
}

/// Each of `all` has the absences of one time.
fn stall(evidence: &Evidence, mut all: Vec<&[Absence]>) -> Stall {
    let time_of =
        |together: &[Absence]| together.iter().map(|it| it.awaited).max_by_key(|it| it.nanos()).unwrap_or_default();
    all.sort_by_key(|together| std::cmp::Reverse(time_of(together).nanos()));
    let times: Vec<_> = all.iter().map(|together| time_of(together)).collect();
    let mut waiting = waiting(evidence, times[0]);
    waiting.retain(|&rank| all[0].iter().all(|absence| absence.rank != rank));
    let mut culprits = BTreeMap::new();
    let mut sites = None;
    for &Absence { rank, silence, awaited } in all[0] {
        let usual: Vec<_> = waiting.iter().take(MAX_WITNESSES).map(|&rank| Window { rank, time: silence }).collect();
        let comparison = Comparison::new(evidence, vec![Window { rank, time: silence }], &usual);
        culprits.insert(rank, comparison.explain(awaited.nanos() as f64));
        sites.get_or_insert_with(|| comparison.sites());
    }
    Stall { culprits, waiting, times, sites: sites.unwrap_or_default() }
}

/// Long waits that keep coming are the job's own way.
fn unexplained_wait(evidence: &Evidence, stalls: &[Stall]) -> Option<Doubt> {
    let is_explained =
        |time: Interval| stalls.iter().flat_map(|stall| &stall.times).any(|known| known.overlap(time) > 0);
    let longest_of = |rank: Rank| {
        let spells =
            evidence.wait_log(rank).spells.iter().filter(|it| it.is_one_wait() && it.nanos >= MIN_SILENCE_NANOS);
        let long: Vec<_> = spells.map(|spell| spell.time()).filter(|&time| !is_explained(time)).collect();
        let time = long.iter().copied().max_by_key(|time| time.nanos())?;
        let alike = long.iter().filter(|other| other.nanos() >= time.nanos() / 2).count();
        ((alike as u64) < MIN_TIMES).then_some(Doubt { rank, time })
    };
    evidence.job.ranks().filter_map(longest_of).max_by_key(|doubt| doubt.time.nanos())
}
