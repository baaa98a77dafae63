//! A device that has not started a collective which its host has enqueued, and which its peers' devices have started.

use crate::analysis::Evidence;
use crate::analysis::history::Past;
use crate::analysis::job::{Rank, Ranks};
use crate::timeline::history::CallState;

/// The ranks of such devices, and the collective that the first of them has not started.
pub fn find<'a>(evidence: &Evidence<'a>, waiting: &Ranks) -> Option<(Ranks, Past<'a>)> {
    let found: Vec<_> = waiting.iter().filter_map(|&rank| Some((rank, unstarted(evidence, rank)?))).collect();
    let &(_, first) = found.first()?;
    Some((found.into_iter().map(|(rank, _)| rank).collect(), first))
}

/// Only its oldest unfinished call counts. A later one may be waiting behind a collective of another group.
fn unstarted<'a>(evidence: &Evidence<'a>, rank: Rank) -> Option<Past<'a>> {
    let stuck = evidence.stuck_call(rank).filter(|past| past.call.state == CallState::NotStarted)?;
    let has_peer_started = evidence.counterparts(stuck).iter().any(|past| past.call.state == CallState::Started);
    (has_peer_started && !may_wait_unseen(evidence, rank)).then_some(stuck)
}

/// Whether its device may be inside a collective that no history has.
fn may_wait_unseen(Evidence { meta, facts, job, .. }: &Evidence, rank: Rank) -> bool {
    let mut members = job.members_of(rank).iter().map(|&member| &meta[member]);
    facts.activity(rank.process).uses_graphs || members.any(|it| it.process_group.is_none() && it.size != Some(1))
}
