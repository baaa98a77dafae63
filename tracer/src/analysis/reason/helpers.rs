//! Follows a rank's wait into the worker that has its data, or the thread that is busy while it waits for a lock.

use std::collections::BTreeMap;

use super::Reason;
use super::shares::{Shares, Window, driving_thread, own_threads};
use crate::analysis::Evidence;
use crate::analysis::job::Rank;
use crate::timeline::Interval;
use crate::timeline::samples::{Doing, Site, ThreadRole};

/// A thread must be at one line for this much more of the rank's wait than it sleeps there in all.
const MIN_COINCIDENCE: f64 = 0.1;

#[derive(Clone, Debug)]
pub struct Helper {
    /// Else it is a thread of the rank's own process.
    pub is_worker: bool,
    /// As the tracer sees it. `None` if the site stands for several ranks' helpers.
    pub id: Option<u32>,
    pub site: Site,
}

/// By rank, the times at which it waited.
type Waits = BTreeMap<Rank, Vec<Interval>>;

/// `is_wait` tells the sites at which the ranks wait.
pub fn find(
    evidence: &Evidence,
    windows: &[Window],
    reason: Reason,
    is_wait: impl Fn(&Site) -> bool,
) -> Option<Helper> {
    match reason {
        Reason::Data => worker(evidence, &waits(evidence, windows, is_wait)),
        Reason::Lock => busy_thread(evidence, &waits(evidence, windows, is_wait)),
        _ => None,
    }
}

fn waits(evidence: &Evidence, windows: &[Window], is_wait: impl Fn(&Site) -> bool) -> Waits {
    let mut waits = Waits::new();
    for window in windows {
        let profile = &evidence.facts.of(window.rank.process).profile;
        for thread in own_threads(evidence, window.rank) {
            let visits = thread.touching(window.time).filter(|visit| profile.site(visit).is_some_and(|it| is_wait(it)));
            waits.entry(window.rank).or_default().extend(visits.map(|visit| visit.time()));
        }
    }
    waits
}

fn worker(evidence: &Evidence, waits: &Waits) -> Option<Helper> {
    let fetches = |site: &Site| site.doing == Doing::FetchesData;
    let mut all = Shares::default();
    let mut each = Vec::new();
    for (rank, times) in waits {
        let profile = &evidence.facts.of(rank.process).profile;
        for (&pid, worker) in profile.threads.iter().filter(|(_, thread)| thread.role == ThreadRole::Worker) {
            all.add(profile, worker, times);
            let mut own = Shares::default();
            own.add(profile, worker, times);
            each.push((pid, own));
        }
    }
    let (line, _) = all.excess_line(&Shares::default(), fetches)?;
    let share = |own: &Shares| own.share(|site| fetches(site) && site.has(line));
    let (pid, _) = each.iter().max_by(|a, b| share(&a.1).total_cmp(&share(&b.1)))?;
    Some(Helper {
        is_worker: true,
        id: (waits.len() == 1).then_some(*pid),
        site: all.site_at(line, &Shares::default(), fetches)?,
    })
}

fn busy_thread(evidence: &Evidence, waits: &Waits) -> Option<Helper> {
    let is_busy = |site: &Site| !matches!(site.doing, Doing::WaitsForLock | Doing::Waits | Doing::WaitsForCpu);
    let (&rank, times) = waits.iter().max_by_key(|(_, times)| times.len())?;
    let profile = &evidence.facts.of(rank.process).profile;
    let whole = evidence.meta.extent?;
    let driving = driving_thread(evidence, rank);
    let mut best = None;
    let mut most = MIN_COINCIDENCE;
    for (&tid, thread) in
        profile.threads.iter().filter(|(tid, it)| Some(**tid) != driving && it.role != ThreadRole::Worker)
    {
        let mut meanwhile = Shares::default();
        meanwhile.add(profile, thread, times);
        let Some((line, _)) = meanwhile.excess_line(&Shares::default(), is_busy) else { continue };
        let mut always = Shares::default();
        always.add(profile, thread, &[whole]);
        let is_there = |site: &Site| is_busy(site) && site.has(line);
        // A thread that sleeps at one line for good has nothing to do with the wait. One that runs there may have.
        let is_asleep_there = |site: &Site| is_there(site) && site.is_asleep;
        let coincidence = meanwhile.share(is_there) - always.share(is_asleep_there);
        if coincidence > most {
            most = coincidence;
            let id = (waits.len() == 1).then_some(tid);
            best =
                meanwhile.site_at(line, &Shares::default(), is_busy).map(|site| Helper { is_worker: false, id, site });
        }
    }
    best
}
