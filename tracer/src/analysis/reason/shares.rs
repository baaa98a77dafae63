//! How the samples of some ranks, in some stretches of time, are spread over sites and lines.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use crate::analysis::Evidence;
use crate::analysis::facts::profile::{Profile, ThreadProfile};
use crate::analysis::job::Rank;
use crate::timeline::Interval;
use crate::timeline::samples::{Doing, Line, Site, ThreadRole};

/// A stretch of one rank's time.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub rank: Rank,
    pub time: Interval,
}

#[derive(Default)]
pub struct Shares<'a> {
    nanos_at: BTreeMap<&'a Site, f64>,
    /// These two are of the threads that drive the ranks. A deputy works while such a thread waits, so it adds no time.
    nanos: f64,
    pub samples: f64,
}

/// The time at one line and below it, as a share of all.
#[derive(Default)]
struct AtLine {
    share: f64,
    /// How many callers it has at most.
    depth: usize,
}

/// The lines of one function at which a rank spends more time than its peers.
struct Function<'a> {
    excess: f64,
    depth: usize,
    worst: &'a Line,
    worst_excess: f64,
}

/// The thread that drives a rank: the main one, unless that makes no calls or the process has several ranks.
pub fn driving_thread(evidence: &Evidence, rank: Rank) -> Option<u32> {
    let Evidence { meta, facts, job, .. } = evidence;
    let threads = &facts.of(rank.process).profile.threads;
    let is_caller = |tid: &u32| threads.get(tid).is_some_and(|thread| thread.role == ThreadRole::Caller);
    let main = meta[rank.process].pid as u32;
    let mut last_callers =
        job.members_of(rank).iter().filter_map(|&member| Some(facts.member(meta, member)?.thread? as u32));
    if job.shares_process(rank) {
        return last_callers.find(is_caller);
    }
    [main].into_iter().chain(last_callers).chain(threads.keys().copied()).find(is_caller)
}

/// The threads whose time is the rank's own: the one that drives it first, and then its deputies.
pub fn own_threads<'a>(evidence: &Evidence<'a>, rank: Rank) -> Vec<&'a ThreadProfile> {
    let threads = &evidence.facts.of(rank.process).profile.threads;
    let Some(driving) = driving_thread(evidence, rank) else { return Vec::new() };
    let mut own = vec![&threads[&driving]];
    if !evidence.job.shares_process(rank) {
        own.extend(threads.values().filter(|thread| thread.role == ThreadRole::Deputy));
    }
    own
}

impl<'a> Shares<'a> {
    pub fn of(evidence: &Evidence<'a>, windows: &[Window]) -> Self {
        let mut by_rank: BTreeMap<Rank, Vec<Interval>> = BTreeMap::new();
        for window in windows {
            by_rank.entry(window.rank).or_default().push(window.time);
        }
        let mut shares = Self::default();
        for (rank, times) in by_rank {
            for thread in own_threads(evidence, rank) {
                shares.add(&evidence.facts.of(rank.process).profile, thread, &times);
            }
        }
        shares
    }

    pub fn add(&mut self, profile: &'a Profile, thread: &ThreadProfile, times: &[Interval]) {
        let mut by_index: HashMap<u32, f64> = HashMap::default();
        for &time in times {
            for visit in thread.touching(time) {
                let nanos = visit.time().overlap(time) as f64;
                *by_index.entry(visit.site).or_default() += nanos;
                if thread.role != ThreadRole::Deputy {
                    self.nanos += nanos;
                    self.samples += f64::from(visit.samples) * nanos / visit.nanos.max(1) as f64;
                }
            }
        }
        for (index, nanos) in by_index {
            let Some(site) = profile.sites.get(index as usize).filter(|site| site.doing != Doing::Idle) else {
                continue;
            };
            *self.nanos_at.entry(site).or_default() += nanos;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.nanos == 0.0
    }

    pub fn share(&self, is_wanted: impl Fn(&Site) -> bool) -> f64 {
        let nanos: f64 = self.nanos_at.iter().filter(|(site, _)| is_wanted(site)).map(|(_, nanos)| nanos).sum();
        // An empty sum is minus zero.
        (nanos / self.nanos.max(1.0)).abs().min(1.0)
    }

    /// Among the wanted sites, the line that best stands for the time beyond `usual`, and that time as a share.
    ///
    /// Every caller of a slow function has its excess too. So it is the innermost function that has half of the largest.
    pub fn excess_line(&self, usual: &Self, is_wanted: impl Fn(&Site) -> bool) -> Option<(&'a Line, f64)> {
        self.excess_among(usual, |site| if is_wanted(site) { &site.lines } else { &[] })
    }

    fn excess_among(&self, usual: &Self, lines_of: impl Fn(&Site) -> &[Arc<Line>]) -> Option<(&'a Line, f64)> {
        let usual = usual.by_line(&lines_of);
        let mut functions: BTreeMap<_, Function> = BTreeMap::new();
        for (line, own) in self.by_line(&lines_of) {
            let excess = own.share - usual.get(line).map_or(0.0, |usual| usual.share);
            if excess <= 0.0 {
                continue;
            }
            let new = Function { excess: 0.0, depth: own.depth, worst: line, worst_excess: 0.0 };
            let function = functions.entry((&line.function, &line.file)).or_insert(new);
            function.excess += excess;
            if excess > function.worst_excess {
                *function = Function { depth: own.depth, worst: line, worst_excess: excess, ..*function };
            }
        }
        let largest = functions.values().map(|function| function.excess).reduce(f64::max)?;
        let large = functions.values().filter(|function| function.excess >= largest / 2.0);
        Some((large.max_by_key(|function| function.depth)?.worst, largest))
    }

    /// The wanted site that stands for the time beyond `usual` at this line, from the line outwards. It has a
    /// framework's line and an activity only if they account for half of that time.
    pub fn site_at(&self, line: &Line, usual: &Self, is_wanted: impl Fn(&Site) -> bool) -> Option<Site> {
        let is_there = |site: &Site| is_wanted(site) && site.has(line);
        let excess = |is_counted: &dyn Fn(&Site) -> bool| self.share(is_counted) - usual.share(is_counted);
        let least = excess(&is_there) / 2.0;

        let is_innermost = |site: &Site| is_wanted(site) && site.lines.first().is_some_and(|first| **first == *line);
        let inner = self.excess_among(usual, |site| if is_innermost(site) { &site.inner_lines } else { &[] });
        let inner = inner.filter(|(_, excess)| *excess >= least).map(|(inner, _)| inner);
        let has_inner = |site: &Site| inner.is_none_or(|inner| site.inner_lines.iter().any(|own| **own == *inner));
        let activities: BTreeSet<_> = self.nanos_at.keys().filter_map(|site| site.activity).collect();
        let activity = activities
            .into_iter()
            .find(|&activity| excess(&|site| is_there(site) && site.activity == Some(activity)) >= least);

        let with_line = self.nanos_at.iter().filter(|(site, _)| is_there(site) && has_inner(site));
        let (site, _) = with_line.max_by(|a, b| a.1.total_cmp(b.1))?;
        let depth = site.lines.iter().position(|own| **own == *line)?;
        Some(Site {
            lines: site.lines[depth..].to_vec(),
            inner_lines: inner.map(|inner| Arc::new(inner.clone())).into_iter().collect(),
            activity,
            within: if depth == 0 || site.has_target { site.within.clone() } else { None },
            ..(*site).clone()
        })
    }

    /// Shares of the time, by sites that do not say what their innermost line was in.
    pub fn by_innermost_line(&self) -> BTreeMap<Site, f64> {
        let mut shares = BTreeMap::new();
        for (site, nanos) in self.nanos_at.iter().filter(|(site, _)| !site.lines.is_empty()) {
            let plain = Site { lines: site.lines.clone(), doing: site.doing, ..Site::default() };
            *shares.entry(plain).or_default() += nanos / self.nanos;
        }
        shares
    }

    fn by_line(&self, lines_of: impl Fn(&Site) -> &[Arc<Line>]) -> BTreeMap<&'a Line, AtLine> {
        let mut lines: BTreeMap<&Line, AtLine> = BTreeMap::new();
        for (site, nanos) in &self.nanos_at {
            let stack = lines_of(site);
            for (index, line) in stack.iter().enumerate() {
                // A recursive call is at the line only once.
                if stack[..index].contains(line) {
                    continue;
                }
                let at_line = lines.entry(line).or_default();
                at_line.share += nanos / self.nanos.max(1.0);
                at_line.depth = at_line.depth.max(stack.len() - 1 - index);
            }
        }
        lines
    }
}
