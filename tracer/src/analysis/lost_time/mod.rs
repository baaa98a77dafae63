//! The time that the job spent waiting for a late rank, by the rank and the reason that caused it.

pub mod episodes;

use std::collections::BTreeMap;

use episodes::{Episode, Proof};

use super::Evidence;
use super::job::{Rank, Ranks};
use super::reason::{Comparison, Explanation, Window};
use super::rules::Finding;
use super::rules::straggler::Cost;
use crate::timeline::Topic;

#[derive(Debug, Default)]
pub struct LostTime {
    /// All times are in nanoseconds.
    pub job_nanos: f64,
    /// The largest first.
    pub losses: Vec<Loss>,
    pub is_upper_bound: bool,
    /// Hosts were late by this much more, and nothing shows whether their devices still had work.
    pub unproven_nanos: f64,
}

#[derive(Debug)]
pub struct Loss {
    /// `None` where the ranks waited for one that had waited itself, and nothing shows for whom; and for a link.
    pub rank: Option<Rank>,
    pub nanos: f64,
    pub explanation: Option<Explanation>,
}

impl Evidence<'_> {
    /// In nanoseconds, the longest that any rank was seen at work. Gaps do not count.
    pub fn job_nanos(&self) -> f64 {
        let seen = |rank: Rank| {
            let span = self.facts.activity(rank.process).span()?;
            let unseen: u64 = self.coverage(rank).gaps(Topic::Progress).map(|gap| gap.overlap(span)).sum();
            Some(span.nanos().saturating_sub(unseen))
        };
        self.job.ranks().filter_map(seen).max().unwrap_or(0).max(1) as f64
    }
}

/// The late ranks of these episodes beside the ranks that waited, each from when they were last in step.
pub fn compare<'a, 'b>(evidence: &'a Evidence<'a>, episodes: impl Iterator<Item = &'b Episode>) -> Comparison<'a> {
    let mut own = Vec::new();
    let mut usual = Vec::new();
    for episode in episodes.filter(|episode| episode.origin == Some(episode.late)) {
        own.push(Window { rank: episode.late, time: episode.lead_up });
        usual.push(Window { rank: episode.witness, time: episode.lead_up });
    }
    Comparison::new(evidence, own, &usual)
}

/// What the late ranks of these episodes lost by themselves, in nanoseconds.
pub fn own_lateness<'b>(episodes: impl Iterator<Item = &'b Episode>) -> f64 {
    episodes.filter(|episode| episode.origin == Some(episode.late)).map(|episode| episode.nanos).sum()
}

impl LostTime {
    /// `None` if no two ranks were compared. `slowness` are the findings on speed, whose own figures are kept.
    pub fn of(evidence: &Evidence, episodes: &[Episode], slowness: &[Finding]) -> Option<Self> {
        let callers = evidence.job.ranks().filter(|rank| evidence.facts.activity(rank.process).collectives > 0);
        if callers.count() < 2 || evidence.meetings() == 0 && slowness.is_empty() {
            return None;
        }
        let mut lost = Self { job_nanos: evidence.job_nanos(), ..Self::default() };
        let chronic = lost.add_chronic(slowness);
        let mut stalls = Vec::new();
        for finding in slowness {
            let Finding::Stall(stall) = finding else { continue };
            for (&rank, explanation) in &stall.culprits {
                lost.add(Some(rank), stall.total_nanos() / stall.culprits.len() as f64, explanation.clone());
            }
            stalls.extend(&stall.times);
        }
        // A slow device or link makes every host late in turn.
        if !slowness.iter().any(|finding| matches!(finding, Finding::Drag(_))) {
            let is_counted = |episode: &&Episode| {
                let is_chronic = !chronic.is_empty() && episode.origin.is_none_or(|rank| chronic.contains(&rank));
                !is_chronic && !stalls.iter().any(|&&stall| episode.time.overlap(stall) > episode.time.nanos() / 2)
            };
            lost.add_episodes(evidence, episodes.iter().filter(is_counted));
        }
        lost.losses.sort_by(|a, b| b.nanos.total_cmp(&a.nanos));
        Some(lost)
    }

    pub fn nanos(&self) -> f64 {
        self.losses.iter().fold(0.0, |sum, loss| sum + loss.nanos)
    }

    pub fn share(&self) -> f64 {
        (self.nanos() / self.job_nanos).clamp(0.0, 1.0)
    }

    pub fn unproven_share(&self) -> f64 {
        (self.unproven_nanos / self.job_nanos).clamp(0.0, 1.0 - self.share())
    }

    /// Stragglers are late at the same times, so together they cost what the worst of them does. Returns their ranks.
    fn add_chronic(&mut self, slowness: &[Finding]) -> Ranks {
        let mut all = Vec::new();
        let mut add = |rank, cost: Cost, explanation| {
            self.is_upper_bound |= cost.is_upper_bound;
            all.push(Loss { rank, nanos: cost.share * self.job_nanos, explanation });
        };
        for finding in slowness {
            match finding {
                Finding::Straggler(straggler) => {
                    for (&rank, own) in &straggler.culprits {
                        add(Some(rank), straggler.cost, own.explanation.clone());
                    }
                }
                Finding::Drag(drag) if drag.culprits.is_empty() => add(None, drag.cost, None),
                Finding::Drag(drag) => {
                    for &rank in &drag.culprits {
                        add(Some(rank), drag.cost, None);
                    }
                }
                _ => {}
            }
        }
        let worst = all.iter().map(|loss| loss.nanos).fold(0.0, f64::max);
        let sum: f64 = all.iter().map(|loss| loss.nanos).sum();
        let ranks = all.iter().filter_map(|loss| loss.rank).collect();
        self.losses.extend(all.into_iter().map(|loss| Loss { nanos: loss.nanos * worst / sum, ..loss }));
        ranks
    }

    fn add_episodes<'b>(&mut self, evidence: &Evidence, episodes: impl Iterator<Item = &'b Episode>) {
        let mut by_origin: BTreeMap<Option<Rank>, Vec<&Episode>> = BTreeMap::new();
        for episode in episodes {
            if episode.proof == Proof::Lacking {
                self.unproven_nanos += episode.cost();
            } else {
                self.is_upper_bound |= episode.proof == Proof::UpperBound;
                by_origin.entry(episode.origin).or_default().push(episode);
            }
        }
        for (origin, own) in by_origin {
            let explanation = compare(evidence, own.iter().copied()).explain(own_lateness(own.iter().copied()));
            self.add(origin, own.iter().map(|episode| episode.cost()).sum(), explanation);
        }
    }

    fn add(&mut self, rank: Option<Rank>, nanos: f64, explanation: Option<Explanation>) {
        self.losses.push(Loss { rank, nanos, explanation });
    }
}
