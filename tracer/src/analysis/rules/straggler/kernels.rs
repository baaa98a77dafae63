//! A device whose kernels are slower than the same kernels on its peers.

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::{MIN_SHARE, MIN_TIMES, Ranking};
use crate::analysis::Evidence;
use crate::analysis::facts::device::{DeviceFacts, Kernel, Runs};
use crate::analysis::job::Rank;

#[derive(Clone, Copy, Debug)]
pub struct SlowKernels {
    /// Their time over what they take on the median peer.
    pub ratio: f64,
    /// The time that they take beyond that, as a share of the device's time.
    pub share: f64,
}

/// The ranks whose devices a profiler has seen.
pub struct Devices<'a> {
    all: BTreeMap<Rank, &'a DeviceFacts>,
    mean_nanos: HashMap<Kernel, Ranking<()>>,
    exposed_shares: Ranking<()>,
    idle_shares: Ranking<()>,
}

fn mean(runs: &Runs) -> f64 {
    runs.nanos as f64 / runs.count as f64
}

fn exposed_share(device: &DeviceFacts) -> f64 {
    device.time.share(device.time.exposed_communication)
}

fn idle_share(device: &DeviceFacts) -> f64 {
    device.time.share(device.time.idle)
}

impl<'a> Devices<'a> {
    pub fn of(evidence: &Evidence<'a>) -> Self {
        let ranks = evidence.job.ranks().filter(|&rank| !evidence.job.shares_process(rank));
        let all: BTreeMap<_, _> =
            ranks.filter_map(|rank| Some((rank, evidence.facts.of(rank.process).device.as_ref()?))).collect();
        let mut means: HashMap<Kernel, Vec<(f64, ())>> = HashMap::default();
        for (&kernel, runs) in all.values().flat_map(|device| &device.kernels) {
            means.entry(kernel).or_default().push((mean(runs), ()));
        }
        Self {
            mean_nanos: means.into_iter().map(|(kernel, means)| (kernel, Ranking::new(means.into_iter()))).collect(),
            exposed_shares: Ranking::new(all.values().map(|device| (exposed_share(device), ()))),
            idle_shares: Ranking::new(all.values().map(|device| (idle_share(device), ()))),
            all,
        }
    }

    pub fn ranks(&self) -> Vec<Rank> {
        self.all.keys().copied().collect()
    }

    /// `None` unless they cost it as much as a straggler must.
    pub fn slow_kernels(&self, rank: Rank) -> Option<SlowKernels> {
        let device = self.all.get(&rank)?;
        let mut compared = Runs::default();
        let mut usual_nanos = 0.0;
        for (kernel, runs) in &device.kernels {
            let Some((usual, ())) = self.mean_nanos[kernel].median_of_others(mean(runs)) else { continue };
            compared.count += runs.count;
            compared.nanos = compared.nanos.saturating_add(runs.nanos);
            usual_nanos += usual * runs.count as f64;
        }
        let share = device.time.share(compared.nanos.saturating_sub(usual_nanos as u64)).min(1.0);
        // Kernels also slow down beside a collective that waits, since that takes some of the device.
        let (usual_exposed, ()) = self.exposed_shares.median_of_others(exposed_share(device))?;
        let is_waiting = exposed_share(device) > usual_exposed;
        let is_slow = compared.count >= MIN_TIMES && share >= MIN_SHARE && !is_waiting;
        is_slow.then(|| SlowKernels { ratio: compared.nanos as f64 / usual_nanos.max(1.0), share })
    }

    /// The share of its time by which it is idle for longer than its median peer.
    pub fn extra_idle_share(&self, rank: Rank) -> Option<f64> {
        let own = idle_share(self.all.get(&rank)?);
        Some(own - self.idle_shares.median_of_others(own)?.0)
    }
}
