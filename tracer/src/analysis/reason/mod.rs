//! Why a rank is slow: what its samples have that its peers' lack.
//!
//! A rank that is late by a slow line does its usual work while the others wait, since it is behind them. So the time in
//! which they wait says little, and whole stretches are compared, in which all ranks go through the same parts of a step.

mod helpers;
mod shares;

use std::collections::BTreeMap;

pub use helpers::Helper;
use serde::Serialize;
use shares::Shares;
pub use shares::Window;

use super::Evidence;
use super::job::Rank;
use crate::timeline::samples::{Doing, Line, Site};

/// Of the time that was lost: what an explanation must account for.
const MIN_EXPLAINED: f64 = 1.0 / 3.0;
/// A difference between two shares must be this many standard errors.
const MIN_ERRORS: f64 = 3.0;
const MIN_SAMPLES: f64 = 4.0;
/// A rank that has more to do also waits more for a CPU, so that wait must be this many times any other excess.
const CPU_DOMINANCE: f64 = 2.0;
const MAX_COMPARED: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Data,
    Gc,
    Io,
    Lock,
    CpuWait,
    Throttled,
    Code,
}

#[derive(Clone, Debug)]
pub struct Explanation {
    pub reason: Reason,
    /// Its innermost line is the one at fault. A lack of CPU has none.
    pub site: Option<Site>,
    /// Of the time that was sampled, or for a quota, of the rank's time.
    pub share: f64,
    pub usual_share: f64,
    pub helper: Option<Helper>,
}

/// One site, and the shares of their time that the late ranks and their peers spent there.
#[derive(Clone, Debug)]
pub struct Compared {
    pub site: Site,
    pub share: f64,
    pub usual_share: f64,
}

impl Reason {
    pub fn of(doing: Doing) -> Option<Self> {
        match doing {
            Doing::Code => Some(Self::Code),
            Doing::Collects => Some(Self::Gc),
            Doing::Io => Some(Self::Io),
            Doing::WaitsForLock => Some(Self::Lock),
            Doing::WaitsForCpu => Some(Self::CpuWait),
            Doing::WaitsForData | Doing::FetchesData => Some(Self::Data),
            Doing::Waits | Doing::Idle => None,
        }
    }

    pub fn is_lack_of_cpu(self) -> bool {
        matches!(self, Self::CpuWait | Self::Throttled)
    }
}

/// The samples of late ranks, beside those of their peers at the same times.
pub struct Comparison<'a> {
    evidence: &'a Evidence<'a>,
    windows: Vec<Window>,
    peers: Vec<Rank>,
    own: Shares<'a>,
    usual: Shares<'a>,
}

/// The line at which a rank spends the most time beyond its peers, for one reason.
struct Suspect<'a> {
    reason: Reason,
    line: Option<&'a Line>,
    /// That of the line's whole function, or of the largest above it, as a share of the time.
    excess: f64,
}

impl<'a> Comparison<'a> {
    pub fn new(evidence: &'a Evidence<'a>, windows: Vec<Window>, usual: &[Window]) -> Self {
        let mut peers: Vec<_> = usual.iter().map(|window| window.rank).collect();
        peers.sort_unstable();
        peers.dedup();
        Self { evidence, own: Shares::of(evidence, &windows), usual: Shares::of(evidence, usual), windows, peers }
    }

    /// `lost_nanos` were lost in the windows. `None` if nothing that was seen accounts for them.
    pub fn explain(&self, lost_nanos: f64) -> Option<Explanation> {
        let window_nanos: f64 = self.windows.iter().map(|window| window.time.nanos() as f64).sum();
        let least = MIN_EXPLAINED * lost_nanos / window_nanos.max(1.0);
        let sampled = self.likeliest().filter(|suspect| suspect.excess >= least).and_then(|it| self.describe(&it));
        match (sampled, self.by_quota(least)) {
            (Some(sampled), _) if sampled.reason != Reason::CpuWait => Some(sampled),
            (sampled, by_quota) => by_quota.or(sampled),
        }
    }

    /// The sites at which either side spent the most time.
    pub fn sites(&self) -> Vec<Compared> {
        if self.own.is_empty() || self.usual.is_empty() {
            return Vec::new();
        }
        let own = self.own.by_innermost_line();
        let usual = self.usual.by_innermost_line();
        let mut all = Vec::new();
        for site in own.keys().chain(usual.keys().filter(|site| !own.contains_key(site))) {
            let share = |side: &BTreeMap<Site, f64>| side.get(site).copied().unwrap_or(0.0);
            all.push(Compared { site: site.clone(), share: share(&own), usual_share: share(&usual) });
        }
        all.sort_by(|a, b| b.share.max(b.usual_share).total_cmp(&a.share.max(a.usual_share)));
        all.truncate(MAX_COMPARED);
        all.sort_by(|a, b| (b.share - b.usual_share).total_cmp(&(a.share - a.usual_share)));
        all
    }

    fn likeliest(&self) -> Option<Suspect<'a>> {
        if self.usual.is_empty() {
            return None;
        }
        let reasons = [Reason::Data, Reason::Gc, Reason::Io, Reason::Lock, Reason::Code];
        let suspect =
            reasons.into_iter().filter_map(|it| self.suspect(it)).max_by(|a, b| a.excess.total_cmp(&b.excess));
        let lacks_cpu = |site: &Site| site.doing == Doing::WaitsForCpu;
        let excess = self.own.share(lacks_cpu) - self.usual.share(lacks_cpu);
        if suspect.as_ref().is_none_or(|other| excess >= CPU_DOMINANCE * other.excess) {
            return Some(Suspect { reason: Reason::CpuWait, line: None, excess });
        }
        suspect
    }

    fn suspect(&self, reason: Reason) -> Option<Suspect<'a>> {
        let is_for_reason = |site: &Site| Reason::of(site.doing) == Some(reason);
        let (line, excess) = self.own.excess_line(&self.usual, is_for_reason)?;
        Some(Suspect { reason, line: Some(line), excess })
    }

    fn describe(&self, &Suspect { reason, line, .. }: &Suspect<'a>) -> Option<Explanation> {
        let is_for_reason = |site: &Site| Reason::of(site.doing) == Some(reason);
        let is_there = |site: &Site| is_for_reason(site) && line.is_none_or(|line| site.has(line));
        let is_counted = |site: &Site| match reason {
            // A collection starts at whichever line makes an object, so all of them count.
            Reason::Gc => is_for_reason(site),
            Reason::Code if site.doing == Doing::WaitsForCpu => line.is_some_and(|line| site.has(line)),
            _ => is_there(site),
        };
        let share = self.own.share(is_counted);
        let usual_share = self.usual.share(is_counted);
        if !self.is_significant(share, usual_share) {
            return None;
        }
        let helper = helpers::find(self.evidence, &self.windows, reason, is_there);
        let site = line.and_then(|line| self.own.site_at(line, &self.usual, is_for_reason));
        Some(Explanation { reason, site, share, usual_share, helper })
    }

    fn is_significant(&self, share: f64, usual_share: f64) -> bool {
        let samples = self.own.samples;
        let usual_samples = self.usual.samples;
        let pooled = (share * samples + usual_share * usual_samples) / (samples + usual_samples);
        let variance = pooled * (1.0 - pooled).max(0.0) * (1.0 / samples + 1.0 / usual_samples);
        share * samples >= MIN_SAMPLES && share > usual_share && share - usual_share >= MIN_ERRORS * variance.sqrt()
    }

    /// The kernel counts that itself, so it needs no samples.
    fn by_quota(&self, least: f64) -> Option<Explanation> {
        let throttled = |rank: Rank| {
            let activity = self.evidence.facts.activity(rank.process);
            let span = activity.span().map_or(0, |span| span.nanos());
            (activity.throttled.unwrap_or(0) as f64 / span.max(1) as f64).min(1.0)
        };
        let share = self.windows.iter().map(|window| throttled(window.rank)).reduce(f64::min)?;
        let usual_share = self.peers.iter().map(|&rank| throttled(rank)).reduce(f64::min)?;
        let explanation = Explanation { reason: Reason::Throttled, site: None, share, usual_share, helper: None };
        (share > 0.0 && share - usual_share >= least).then_some(explanation)
    }
}
