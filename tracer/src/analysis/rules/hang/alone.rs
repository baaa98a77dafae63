//! A job in which no rank is stuck waiting for another.

use super::{Awaited, Case, Doubt, Hang, Shape, Stall, only};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::rules::Kind;
use crate::analysis::situation::{MIN_STALL_NANOS, Posture};
use crate::timeline::snapshot::RunState;

impl Case<'_> {
    /// A rank can be hung with no other waiting for it.
    pub(super) fn stuck_alone(&self) -> Option<Hang> {
        let Evidence { situation, job, .. } = self.evidence;
        let stalled = only(&job.ranks().collect(), |rank| self.evidence.stance(rank).is_stalled);
        let in_kernel = only(&stalled, |rank| situation.is_stuck_in_kernel(rank.process));
        let in_teardown = only(&stalled, |rank| self.graph.posture(rank) == Posture::Teardown);
        let is_stopped = |rank: Rank| situation.look(rank.process).is_some_and(|look| look.state == RunState::Stopped);
        // Teardown may wait for the peers, so those that are in it are not at fault while most are and some are not.
        let elsewhere =
            self.graph.with(|posture| matches!(posture, Posture::Elsewhere | Posture::Held | Posture::Unknown));
        let (shape, stuck) = if !in_kernel.is_empty() {
            (Shape::InKernel, in_kernel)
        } else if !in_teardown.is_empty() && (elsewhere.is_empty() || in_teardown.len() <= elsewhere.len()) {
            (Shape::InTeardown, in_teardown)
        } else if !stalled.is_empty() && job.ranks().all(is_stopped) {
            (Shape::Stopped, stalled)
        } else {
            return None;
        };
        let stall = self.stall(stuck);
        if matches!(shape, Shape::InTeardown) && elsewhere.iter().any(|&rank| self.is_at_work(rank, &stall)) {
            return None;
        }
        // A job that is stopped as a whole has no rank at fault.
        let is_whole_job = matches!(shape, Shape::Stopped) && job.absent.count == 0;
        let (culprits, waiting) =
            if is_whole_job { (Ranks::new(), stall.waiting) } else { (stall.waiting, Ranks::new()) };
        Some(Hang { shape, culprits, stall: Stall { waiting, nanos: stall.nanos }, awaited: Awaited::default() })
    }

    pub(super) fn lack_of_progress(&self, waiting: &Ranks) -> Option<Doubt> {
        let gets_on = |rank: Rank| {
            let stance = self.evidence.stance(rank);
            let activity = self.evidence.facts.activity(rank.process);
            let usual = if waiting.contains(&rank) { activity.longest_pause.saturating_mul(2) } else { u64::MAX };
            // A gap at the end is no sign of progress.
            let probed = stance.coverage.probed.filter(|_| !stance.are_probes_off);
            let since_call = activity.last.zip(probed).map(|(last, probed)| probed.to.since(last));
            let has_moved = stance.moved == Some(true) && stance.quiet == Some(0);
            stance.posture == Posture::Gone
                || has_moved
                || since_call.is_some_and(|nanos| nanos <= usual.min(MIN_STALL_NANOS))
        };
        let is_seen = |rank: Rank| {
            let stance = self.evidence.stance(rank);
            stance.until.is_some() && !stance.is_end_unseen() && !self.evidence.is_plain_mpi()
        };
        let still = only(&self.evidence.job.ranks().collect(), |rank| is_seen(rank) && !gets_on(rank));
        if !still.is_disjoint(waiting) {
            return Some(Doubt::Waiting(self.stall(&still & waiting)));
        }
        let Stall { waiting: ranks, nanos } = self.stall(still);
        let would_calls_show = self.evidence.lack_for(Kind::Hang).is_none();
        (!ranks.is_empty() && would_calls_show).then_some(Doubt::Still { ranks, nanos })
    }
}
