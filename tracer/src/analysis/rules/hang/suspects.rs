//! What is known of a rank that others may be waiting for: whether it is at work, has stayed away, or was merely unseen.

use super::{Case, Stall, only};
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::{MIN_STALL_NANOS, Posture};
use crate::analysis::waiting::threads;
use crate::timeline::CollectiveKind;

impl Case<'_> {
    /// With no edge to follow, those that wait do so for those that do not.
    pub(super) fn suspects_by_stacks(&self, waiting: &Ranks) -> Ranks {
        let outside = self.graph.with(|posture| !posture.waits() && posture != Posture::Unknown);
        // A rank that has entered all that the others have, and gone on, holds no one up.
        let are_waits_explained =
            waiting.iter().all(|&rank| self.graph.posture(rank) == Posture::Waiting && self.is_fully_counted(rank));
        only(&outside, |rank| {
            !(are_waits_explained && self.is_fully_counted(rank) && self.graph.posture(rank) != Posture::Teardown)
        })
    }

    pub(super) fn is_at_work(&self, rank: Rank, stall: &Stall) -> bool {
        let Evidence { facts, situation, job, .. } = self.evidence;
        let stance = self.evidence.stance(rank);
        let posture = self.graph.posture(rank);
        if matches!(posture, Posture::Gone | Posture::Held) {
            return false;
        }
        // The probes of a snapshot come late, so a short silence alone says nothing.
        let has_called = facts.activity(rank.process).last.is_some() || stance.moved == Some(true);
        let called_lately =
            has_called && stance.quiet.is_some_and(|quiet| quiet < MIN_STALL_NANOS.min(stall.nanos / 2));
        let thread = threads::of(self.evidence, rank).filter(|thread| !posture.waits() && thread.role.is_none());
        let has_moved = !posture.waits() && !job.shares_process(rank) && stance.moved == Some(true);
        called_lately || has_moved || thread.is_some_and(|thread| situation.is_at_work(rank.process, thread))
    }

    /// Whether it is known to have been away, and not merely unseen, while these waited.
    pub(super) fn has_stayed_away(&self, rank: Rank, waiting: &Ranks) -> bool {
        let stance = self.evidence.stance(rank);
        let began = waiting.iter().filter_map(|other| self.evidence.facts.activity(other.process).last).max();
        let is_seen_since =
            stance.until >= began && (stance.is_stalled || stance.until >= began.map(|it| it.plus(MIN_STALL_NANOS)));
        match self.graph.posture(rank) {
            Posture::Gone => true,
            Posture::Unknown => is_seen_since && self.would_wait_show(rank),
            _ => is_seen_since,
        }
    }

    pub(super) fn are_calls_known(&self, rank: Rank) -> bool {
        self.is_fully_counted(rank) || self.is_met_by_all(rank)
    }

    /// Whether the probes alone show that it does not wait for its device.
    fn would_wait_show(&self, rank: Rank) -> bool {
        let facts = self.evidence.facts.of(rank.process);
        let is_watched = self.evidence.stance(rank).whole_since.is_some_and(|since| Some(since) <= facts.activity.last);
        let pending = facts.recent.as_ref().and_then(|recent| recent.pending());
        let is_drained = pending.is_some_and(|mut calls| calls.next().is_none());
        if self.evidence.runs_ahead(rank) {
            is_watched && !facts.activity.uses_graphs && (is_drained || self.evidence.meta[rank.process].is_sampled)
        } else {
            is_watched && facts.last_transfer.is_none()
        }
    }

    /// Whether the counts cover all that it has lately asked of its peers.
    fn is_fully_counted(&self, rank: Rank) -> bool {
        let facts = self.evidence.facts.of(rank.process);
        let is_watched =
            self.evidence.stance(rank).whole_since.is_some_and(|since| Some(since) <= facts.activity.first);
        let is_counted = facts.members.values().all(|own| own.numbered == own.calls);
        is_watched && is_counted && !facts.members.is_empty() && !facts.activity.uses_graphs
    }

    /// Whether every member remembers the collective that it is stuck in. One with a root may differ in that.
    fn is_met_by_all(&self, rank: Rank) -> bool {
        let Some(stuck) = self.evidence.stuck_call(rank) else { return false };
        stuck.operation.kind().is_some_and(CollectiveKind::synchronizes)
            && self.evidence.meta[stuck.member].size == Some(self.evidence.counterparts(stuck).len() as u32)
    }
}
