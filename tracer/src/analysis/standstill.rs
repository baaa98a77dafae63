//! What each rank does while its job stands still. One host cannot tell whom its ranks wait for, but it can tell whether
//! they wait.

use super::Evidence;
use super::job::Rank;
use super::situation::Posture;
use super::waiting::{WaitGraph, threads};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conduct {
    /// For its peers or for its device.
    Waiting,
    /// On something of its own, as when it evaluates or saves a checkpoint.
    Working,
    /// It neither waits for a peer nor gets anywhere.
    Stuck,
}

impl Conduct {
    pub fn name(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Working => "working",
            Self::Stuck => "stuck",
        }
    }
}

/// Of the ranks that are known to have made no call for too long, and were looked at.
pub fn conduct(evidence: &Evidence) -> Vec<(Rank, Conduct)> {
    let graph = WaitGraph::of(evidence);
    let of = |rank: Rank| {
        let stance = evidence.stance(rank);
        let thread = threads::of(evidence, rank).filter(|_| stance.is_stalled && !stance.are_probes_off)?;
        let is_at_work = stance.moved == Some(true) || evidence.situation.is_at_work(rank.process, thread);
        Some(match graph.posture(rank) {
            Posture::Gone | Posture::Unknown => return None,
            Posture::Held => Conduct::Stuck,
            Posture::Waiting | Posture::Setup | Posture::Teardown => Conduct::Waiting,
            Posture::Elsewhere if graph.waits_for_a_rank(rank) => Conduct::Waiting,
            // A server waits for a request, and holds no one up.
            Posture::Elsewhere if evidence.situation.is_listening(rank.process) => return None,
            Posture::Elsewhere if is_at_work => Conduct::Working,
            Posture::Elsewhere => Conduct::Stuck,
        })
    };
    evidence.job.ranks().filter_map(|rank| Some((rank, of(rank)?))).collect()
}
