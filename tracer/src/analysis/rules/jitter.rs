//! `jitter`: the ranks spend much of their time waiting, and a different one is late each time.

use std::collections::BTreeMap;

use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::lost_time::episodes::{Episode, Proof};
use crate::analysis::lost_time::{compare, own_lateness};
use crate::analysis::reason::{Compared, Explanation};
use crate::analysis::rules::slowdown::Slowdown;
use crate::analysis::rules::straggler::{Cost, MIN_DOMINANCE, MIN_TIMES, SCHEDULER_NANOS};
use crate::timeline::UnixNanos;

/// Of the job's time. Every job loses some to the last rank of each collective.
pub const MIN_SHARE: f64 = 0.2;

#[derive(Debug)]
pub struct Jitter {
    /// Those that were late at some time.
    pub late: Ranks,
    pub times: usize,
    pub mean_nanos: f64,
    pub cost: Cost,
    pub since: UnixNanos,
    /// What the late ranks have in common.
    pub explanation: Option<Explanation>,
    pub sites: Vec<Compared>,
    /// What it did to the steps, if it began during the recording.
    pub slowdown: Option<Slowdown>,
}

/// It is so much of the job's time, and a busy host could be all that there is to it.
#[derive(Debug)]
pub struct Doubt {
    pub share: f64,
}

pub fn find(evidence: &Evidence, episodes: &[&Episode], doubts: &mut Vec<super::Doubt>) -> Option<Jitter> {
    let is_counted = |episode: &&Episode| episode.proof != Proof::Lacking && episode.origin.is_some();
    let all: Vec<_> = episodes.iter().copied().filter(is_counted).collect();
    let share = share_of(evidence, &all);
    if share < MIN_SHARE {
        return None;
    }
    let long: Vec<_> = all.into_iter().filter(|episode| episode.nanos >= SCHEDULER_NANOS).collect();
    let jitter = judge(evidence, &long);
    if jitter.is_none() {
        doubts.push(super::Doubt::Jitter(Doubt { share }));
    }
    jitter
}

fn share_of(evidence: &Evidence, episodes: &[&Episode]) -> f64 {
    (episodes.iter().map(|episode| episode.cost()).sum::<f64>() / evidence.job_nanos()).min(1.0)
}

fn judge(evidence: &Evidence, episodes: &[&Episode]) -> Option<Jitter> {
    let share = share_of(evidence, episodes);
    let mut by_rank: BTreeMap<Rank, f64> = BTreeMap::new();
    for episode in episodes {
        *by_rank.entry(episode.origin?).or_default() += episode.cost();
    }
    let most = by_rank.values().copied().fold(0.0, f64::max);
    let is_shared = most < MIN_DOMINANCE * (by_rank.values().sum::<f64>() - most);
    let times = episodes.iter().filter(|episode| episode.origin == Some(episode.late)).count();
    if share < MIN_SHARE || !is_shared || (times as u64) < MIN_TIMES {
        return None;
    }
    let lateness = own_lateness(episodes.iter().copied());
    let comparison = compare(evidence, episodes.iter().copied());
    let explanation = comparison.explain(lateness);
    // On a busy host, whichever rank gets a CPU last is late.
    let run_queue: u64 = by_rank.keys().filter_map(|rank| evidence.facts.activity(rank.process).run_queue).sum();
    let has_own_cause = explanation
        .as_ref()
        .is_some_and(|it| !it.reason.is_lack_of_cpu() && it.share >= MIN_DOMINANCE * it.usual_share);
    if run_queue as f64 >= lateness / 2.0 && !has_own_cause {
        return None;
    }
    Some(Jitter {
        late: by_rank.into_keys().collect(),
        times,
        mean_nanos: lateness / times as f64,
        cost: Cost { share, is_upper_bound: episodes.iter().any(|episode| episode.proof == Proof::UpperBound) },
        since: episodes.iter().map(|episode| episode.time.from).min()?,
        explanation,
        sites: comparison.sites(),
        slowdown: None,
    })
}
