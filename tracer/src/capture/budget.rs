//! Keeps probes to a share of a thread's time, by saying when they must be off.

use std::time::Duration;

use crate::timeline::MonotonicNanos;

/// A token bucket of nanoseconds. It fills by the share of all time that passes, and the probes' cost empties it.
#[derive(Clone, Debug)]
pub struct Budget {
    share: f64,
    /// The most that it holds: the share of its period.
    full: f64,
    credit: f64,
    since: MonotonicNanos,
    pub is_paused: bool,
}

impl Budget {
    /// It starts half full, so that a short capture keeps to the share too.
    pub fn new(share: f64, period: Duration, now: MonotonicNanos) -> Self {
        let full = share * period.as_nanos() as f64;
        Self { share, full, credit: full / 2.0, since: now, is_paused: false }
    }

    pub fn spend(&mut self, nanos: u64, now: MonotonicNanos) {
        let (full, earned) = (self.full, now.0.saturating_sub(self.since.0) as f64 * self.share);
        self.credit = (self.credit + earned - nanos as f64).min(full);
        self.since = now;
        self.is_paused = self.credit < if self.is_paused { full / 2.0 } else { 0.0 };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of a minute that probes take, which take `load` of the time while they are on; and their pauses.
    fn simulate(share: f64, load: f64) -> (f64, u32) {
        const TICK: u64 = 10_000_000;
        let (mut budget, mut spent, mut pauses) = (Budget::new(share, Duration::from_secs(1), MonotonicNanos(0)), 0, 0);
        for tick in 1..=6000 {
            let was_paused = budget.is_paused;
            let cost = if was_paused { 0 } else { (TICK as f64 * load) as u64 };
            budget.spend(cost, MonotonicNanos(tick * TICK));
            spent += cost;
            pauses += u32::from(budget.is_paused && !was_paused);
        }
        (spent as f64 / 60e9, pauses)
    }

    #[test]
    fn a_load_within_the_share_is_never_paused() {
        assert_eq!(simulate(0.1, 0.09).1, 0);
    }

    #[test]
    fn any_heavier_load_gets_the_share() {
        for (share, load) in [(0.1, 1.0), (0.1, 0.2), (0.0025, 1.0)] {
            let taken = simulate(share, load).0;
            assert!((taken / share - 1.0).abs() < 0.1, "{taken} of {share}");
        }
    }
}
