//! When a job has stopped making progress, and is worth a look.

use std::time::Duration;

use super::memory::Memory;
use crate::timeline::UnixNanos;

/// A job that keeps pausing, as a server does, comes to be looked at once in this many times `stall_after`.
const MAX_SPACING: u64 = 6;

/// Of all of a job's processes on this host.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub now: UnixNanos,
    /// `None` if none of them lives and has probes.
    pub moved: Option<UnixNanos>,
    pub has_called: bool,
    /// Some probes have been off since the last call, as over the budget. Then a lack of calls shows nothing.
    pub may_have_missed_calls: bool,
}

impl Progress {
    pub fn of(processes: &[&Memory]) -> Self {
        let mut progress = Self::default();
        for Memory { row, has_ended, .. } in processes {
            let state = &row.state;
            progress.now = progress.now.max(row.time);
            progress.has_called |= state.last_call.is_some();
            if !has_ended && !state.observed.is_empty() {
                // A job may have been hung since before the agent came.
                let moved = state.last_call.or((!state.process.is_copy).then_some(state.first_seen));
                progress.moved = progress.moved.max(moved);
                let is_watched = |since| state.observed.iter().any(|on| on.from <= since && on.to >= row.time);
                progress.may_have_missed_calls |= !state.last_call.is_none_or(is_watched);
            }
        }
        progress
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    NewStall,
    /// The stall has lasted twice as long as at the last look. A rank that was at work then may be stuck by now.
    SameStall,
}

#[derive(Default)]
pub struct Stalls {
    looked: Option<UnixNanos>,
    /// In times `stall_after`, from that look to one at another stall.
    spacing: u64,
}

impl Stalls {
    pub fn occasion(&self, progress: Progress, after: Duration) -> Option<Occasion> {
        let after = after.as_nanos() as u64;
        let moved = progress.moved.filter(|&moved| progress.now.since(moved) >= after)?;
        match self.looked {
            None => Some(Occasion::NewStall),
            Some(looked) if looked < moved => {
                (progress.now.since(looked) >= self.spacing.saturating_mul(after)).then_some(Occasion::NewStall)
            }
            Some(looked) => (progress.now.since(looked) >= looked.since(moved)).then_some(Occasion::SameStall),
        }
    }

    pub fn note_look(&mut self, progress: Progress, occasion: Occasion, after: Duration) {
        let calm = self.looked.map_or(Duration::MAX, |looked| Duration::from_nanos(progress.now.since(looked)));
        if !progress.has_called {
            // A look at a job that has yet to start must not put off the one at its first hang.
            self.spacing = 0;
        } else if occasion == Occasion::NewStall {
            let keeps_pausing = calm < after.saturating_mul(2 * MAX_SPACING as u32);
            self.spacing = if keeps_pausing { (self.spacing + 2).min(MAX_SPACING) } else { 2 };
        }
        self.looked = Some(progress.now);
    }

    /// Whether it has made no call since it was looked at.
    pub fn stands_still(&self, progress: Progress) -> bool {
        progress.moved.is_some() && self.looked >= progress.moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a job is looked at, which makes calls in the seconds that `moves` accepts.
    fn looks(moves: impl Fn(i64) -> bool) -> Vec<i64> {
        let after = Duration::from_secs(5);
        let mut stalls = Stalls::default();
        let mut progress = Progress { has_called: true, ..Progress::default() };
        let mut seconds = Vec::new();
        for second in 0..100 {
            progress.now = UnixNanos(second * 1_000_000_000);
            if moves(second) {
                progress.moved = Some(progress.now);
            }
            if let Some(occasion) = stalls.occasion(progress, after) {
                stalls.note_look(progress, occasion, after);
                seconds.push(second);
            }
        }
        seconds
    }

    #[test]
    fn looks_get_rarer_at_a_job_that_stays_hung_and_at_one_that_keeps_pausing() {
        assert_eq!(looks(|_| true), [] as [i64; 0]);
        assert_eq!(looks(|second| second <= 10), [15, 20, 30, 50, 90]);
        assert_eq!(looks(|second| second % 6 == 0), [5, 17, 41, 71]);
    }
}
