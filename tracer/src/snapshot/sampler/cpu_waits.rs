//! Marks the samples in which a thread waits for a CPU.
//!
//! The kernel does not tell a thread that runs from one that is ready to. It does add up the waits for a CPU as they end,
//! so as many samples are marked as those waits come to.

use super::threads::Usage;

#[derive(Default)]
pub struct CpuWaits {
    /// Waits that no sample stands for yet.
    owed_nanos: u64,
    /// Samples that stand for a wait which has not ended.
    prepaid_nanos: u64,
}

impl CpuWaits {
    /// Whether this sample, which stands for `nanos`, counts as a wait for a CPU.
    pub fn marks(&mut self, before: Usage, now: Usage, is_runnable: bool, nanos: u64) -> bool {
        if now == before {
            if is_runnable {
                self.prepaid_nanos += nanos;
            }
            return is_runnable;
        }
        let waited = now.run_queue_nanos.saturating_sub(before.run_queue_nanos);
        self.owed_nanos += waited.saturating_sub(std::mem::take(&mut self.prepaid_nanos));
        // A wait must not be put down to a much later sample.
        self.owed_nanos = self.owed_nanos.min(3 * nanos);
        let is_marked = is_runnable && self.owed_nanos >= nanos;
        if is_marked {
            self.owed_nanos -= nanos;
        }
        is_marked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The samples that are marked, of a thread that is always runnable and has these totals, 10 apart.
    fn marked(totals: impl Iterator<Item = (u64, u64)>) -> usize {
        let usages: Vec<_> =
            totals.map(|(cpu_nanos, run_queue_nanos)| Usage { cpu_nanos, run_queue_nanos, turns: 1 }).collect();
        let mut waits = CpuWaits::default();
        usages.windows(2).filter(|pair| waits.marks(pair[0], pair[1], true, 10)).count()
    }

    #[test]
    fn short_waits_mark_their_share_of_the_samples() {
        assert_eq!(marked((0..=100).map(|sample| (7 * sample, 3 * sample))), 30);
    }

    #[test]
    fn a_long_wait_is_counted_once_although_the_kernel_adds_it_as_it_ends() {
        // It waits for 90 of each 100.
        assert_eq!(marked((0..=100).map(|sample| (sample / 10 * 10, sample / 10 * 90))), 90);
    }
}
