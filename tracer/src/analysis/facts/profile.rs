//! Where the samples found a process's threads, and when. A long recording keeps an even choice of them.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::timeline::samples::{Sample, Site, ThreadRole};
use crate::timeline::{Interval, UnixNanos};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    pub sites: Vec<Arc<Site>>,
    /// By the id that the tracer sees.
    pub threads: BTreeMap<u32, ThreadProfile>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadProfile {
    pub role: ThreadRole,
    /// In order of time.
    pub visits: Vec<Visit>,
}

/// A time that one thread spent at one site.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Visit {
    pub from: UnixNanos,
    pub nanos: u64,
    pub samples: u32,
    /// An index of the profile's sites.
    pub site: u32,
}

impl Visit {
    pub fn time(&self) -> Interval {
        Interval::new(self.from, self.from.plus(self.nanos))
    }
}

impl ThreadProfile {
    pub fn touching(&self, time: Interval) -> impl Iterator<Item = &Visit> {
        let first = self.visits.partition_point(|visit| visit.time().to <= time.from);
        self.visits[first..].iter().take_while(move |visit| visit.from < time.to)
    }

    fn push(&mut self, visit: Visit, max_visits: usize) {
        self.visits.push(visit);
        if self.visits.len() > max_visits {
            self.thin(max_visits);
        }
    }

    /// Joins short neighbours, and gives the pair to one of them by a lot that keeps each site's expected time.
    fn thin(&mut self, max_visits: usize) {
        let total = self.visits.iter().fold(0u64, |total, visit| total.saturating_add(visit.nanos));
        let grain = total.saturating_mul(4) / max_visits as u64;
        let mut lots = fastrand::Rng::with_seed(total);
        self.visits.dedup_by(|later, earlier| {
            let nanos = earlier.nanos.saturating_add(later.nanos);
            if nanos > grain {
                return false;
            }
            let winner = if lots.u64(0..=nanos) < later.nanos { *later } else { *earlier };
            *earlier = Visit { from: earlier.from, nanos, ..winner };
            true
        });
    }
}

impl Profile {
    pub fn is_empty(&self) -> bool {
        self.threads.is_empty()
    }

    /// `None` for an index that stored facts should not have had.
    pub fn site(&self, visit: &Visit) -> Option<&Arc<Site>> {
        self.sites.get(visit.site as usize)
    }

    pub fn merge(&mut self, later: Self, max_visits: usize) {
        if later.is_empty() {
            return;
        }
        let mut known: HashMap<Arc<Site>, u32> = self.sites.iter().cloned().zip(0..).collect();
        for (tid, thread) in &later.threads {
            for visit in &thread.visits {
                let Some(site) = later.site(visit) else { continue };
                let site = *known.entry(site.clone()).or_insert_with(|| self.add_site(site));
                self.add_visit(*tid, thread.role, Visit { site, ..*visit }, max_visits);
            }
        }
    }

    fn add_site(&mut self, site: &Arc<Site>) -> u32 {
        self.sites.push(site.clone());
        self.sites.len() as u32 - 1
    }

    fn add_visit(&mut self, tid: u32, role: ThreadRole, visit: Visit, max_visits: usize) {
        let thread = self.threads.entry(tid).or_default();
        thread.role = role;
        // Only the threads that make the rank's calls are compared from moment to moment.
        let is_compared = matches!(role, ThreadRole::Caller | ThreadRole::Deputy);
        thread.push(visit, if is_compared { max_visits } else { max_visits / 4 });
    }
}

#[derive(Default)]
pub struct ProfileTally {
    profile: Profile,
    /// By a site's index in the metadata, that in the profile.
    indices: HashMap<u32, u32>,
}

impl ProfileTally {
    pub fn see(&mut self, sites: &[Arc<Site>], time: Interval, sample: Sample, max_visits: usize) {
        let profile = &mut self.profile;
        let site = *self.indices.entry(sample.site).or_insert_with(|| profile.add_site(&sites[sample.site as usize]));
        let visit = Visit { from: time.from, nanos: time.nanos(), samples: sample.count, site };
        profile.add_visit(sample.thread, sample.role, visit, max_visits);
    }

    pub fn take(&mut self) -> Profile {
        std::mem::take(self).profile
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_each_sites_share_although_the_job_is_periodic() {
        let mut thread = ThreadProfile::default();
        for number in 0..100_000 {
            let visit = Visit { from: UnixNanos(number * 10), nanos: 10, samples: 1, site: u32::from(number % 4 == 0) };
            thread.push(visit, 2048);
        }
        let nanos: u64 = thread.visits.iter().filter(|visit| visit.site == 1).map(|visit| visit.nanos).sum();
        assert!(thread.visits.len() <= 2048 && (200_000..300_000).contains(&nanos), "{nanos}");
    }
}
