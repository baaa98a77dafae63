//! The findings on speed, and how they rule one another out, so that one cause gives one finding.

use super::stall::{self, Stall};
use super::straggler::{self, MIN_SHARE, MIN_TIMES};
use super::{Doubt, Finding, Kind, host_bound, jitter, slowdown};
use crate::analysis::Evidence;
use crate::analysis::facts::Facts;
use crate::analysis::facts::wait_log::MIN_SILENCE_NANOS;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::lost_time::episodes::Episode;

pub fn find(
    evidence: &Evidence,
    baseline: Option<&Facts>,
    episodes: &[Episode],
    doubts: &mut Vec<Doubt>,
) -> Vec<Finding> {
    let mut stalls = stall::find(evidence, episodes, doubts);
    let mut stragglers = straggler::find(evidence, episodes, doubts);
    let mut drags = straggler::below::find(evidence, &stragglers, doubts);
    let stalled = |ranks: &Ranks| stalled_share(evidence, &stalls, episodes, ranks);
    stragglers.retain(|straggler| {
        let ranks = straggler.culprits.keys().copied().collect();
        let Some(stalled) = stalled(&ranks) else { return true };
        // One delay makes a rank late to every collective that its peers have run ahead to, and is one episode.
        let late = if straggler.late_at.is_some() { late_share(evidence, episodes, &ranks) } else { 1.0 };
        straggler.cost.share.min(late) - stalled >= MIN_SHARE
    });
    drags.retain(|drag| stalled(&drag.culprits).is_none_or(|stalled| drag.cost.share - stalled >= MIN_SHARE));
    let worst = stragglers.iter().map(|it| it.cost.share).reduce(f64::max);
    let mut jitter = None;
    if drags.is_empty() {
        let mut jitter_doubts = Vec::new();
        jitter = jitter::find(evidence, &without_few_stalls(episodes, &stalls), &mut jitter_doubts);
        // When the ranks are late by turns, chance makes one of them the worst.
        jitter.take_if(|jitter| worst.is_some_and(|worst| jitter.cost.share < 2.0 * worst));
        if worst.is_none() {
            doubts.extend(jitter_doubts);
        }
    }
    if jitter.is_some() {
        stragglers.clear();
        doubts.retain(|doubt| !matches!(doubt, Doubt::Straggler(_)));
        if are_many(&stalls) {
            stalls.clear();
        }
    }
    let is_straggler = |rank: &Rank| stragglers.iter().any(|it| it.culprits.contains_key(rank));
    stalls.retain(|stall| !stall.culprits.keys().any(is_straggler));
    let has_stalled = |rank: &Rank| stalls.iter().any(|stall| stall.culprits.contains_key(rank));
    doubts.retain(|doubt| !matches!(doubt, Doubt::Straggler(it) if has_stalled(&it.rank)));

    let mut slowdown = slowdown::find(evidence, baseline, doubts);
    if baseline.is_none() {
        if let Some(straggler) = stragglers.first_mut() {
            straggler.slowdown = slowdown.take();
        } else if let Some(drag) = drags.first_mut() {
            drag.slowdown = slowdown.take();
        } else if let Some(jitter) = &mut jitter {
            jitter.slowdown = slowdown.take();
        }
    }
    let mut host_bound = host_bound::find(evidence.meta, evidence.facts).map(Finding::HostBound);
    // The late rank sets the pace, however empty the other ranks' queues are.
    if !stragglers.is_empty() || jitter.is_some() {
        let kind = if jitter.is_some() { Kind::Jitter } else { Kind::Straggler };
        doubts.extend(host_bound.take().map(|finding| Doubt::Beside(kind, Box::new(finding))));
    }

    let mut findings = Vec::new();
    findings.extend(stragglers.into_iter().map(Finding::Straggler));
    findings.extend(drags.into_iter().map(Finding::Drag));
    findings.extend(jitter.map(Finding::Jitter));
    findings.extend(stalls.into_iter().map(Finding::Stall));
    findings.extend(slowdown.map(Finding::Slowdown));
    findings.extend(host_bound);
    findings
}

fn late_share(evidence: &Evidence, episodes: &[Episode], ranks: &Ranks) -> f64 {
    let own = episodes.iter().filter(|episode| ranks.contains(&episode.late));
    own.map(|episode| episode.time.nanos() as f64).sum::<f64>() / evidence.job_nanos()
}

/// The share of the job's time that these ranks took in long delays, if those are too few to make them stragglers.
fn stalled_share(evidence: &Evidence, stalls: &[Stall], episodes: &[Episode], ranks: &Ranks) -> Option<f64> {
    let own_stalls = stalls.iter().filter(|stall| stall.culprits.keys().any(|rank| ranks.contains(rank)));
    let mut delays: Vec<_> = own_stalls.flat_map(|stall| &stall.times).map(|time| time.nanos()).collect();
    // Where the waits were not measured, a stall cannot be shown, and is no straggler for all that.
    if delays.is_empty() {
        let is_silent = |episode: &&Episode| {
            let mut silences = evidence.wait_log(episode.late).silences.iter();
            silences.any(|silence| silence.overlap(episode.time) > episode.time.nanos() / 2)
        };
        let own = episodes.iter().filter(|episode| ranks.contains(&episode.late)).filter(is_silent);
        delays = own.map(|episode| episode.time.nanos()).filter(|&nanos| nanos >= MIN_SILENCE_NANOS).collect();
    }
    let share = delays.iter().map(|&nanos| nanos as f64).sum::<f64>() / evidence.job_nanos();
    (1..MIN_TIMES as usize).contains(&delays.len()).then_some(share)
}

fn are_many(stalls: &[Stall]) -> bool {
    stalls.iter().map(|stall| stall.times.len() as u64).sum::<u64>() >= MIN_TIMES
}

/// A few stalls are no part of jitter. Many are, and then they are no findings of their own.
fn without_few_stalls<'a>(episodes: &'a [Episode], stalls: &[Stall]) -> Vec<&'a Episode> {
    if are_many(stalls) {
        return episodes.iter().collect();
    }
    let times = || stalls.iter().flat_map(|stall| &stall.times);
    episodes.iter().filter(|episode| times().all(|&time| episode.time.overlap(time) == 0)).collect()
}
