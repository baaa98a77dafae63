//! `exit`: a rank ended while its peers still needed it.

use super::hang::only;
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::Posture;
use crate::analysis::waiting::WaitGraph;
use crate::timeline::{ExitStatus, UnixNanos};

/// Processes that are ended at one moment may take this much longer than each other to go.
const TOGETHER_NANOS: u64 = 1_000_000_000;
/// What a launcher, a scheduler or a person ends a job with, and what a watchdog raises.
const SIGNALS_OF_OTHERS: [i32; 4] = [libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGABRT];

#[derive(Debug)]
pub struct Exit {
    /// They ended in one way.
    pub first: Ranks,
    pub status: Option<ExitStatus>,
    pub time: UnixNanos,
    /// The ranks that have ended since, and those that have not.
    pub followed: Ranks,
    pub left: Ranks,
}

/// These ranks ended badly, and nothing shows that one of them began it.
#[derive(Debug)]
pub struct Doubt {
    pub ranks: Ranks,
    pub status: Option<ExitStatus>,
}

struct Ended {
    rank: Rank,
    time: UnixNanos,
    status: Option<ExitStatus>,
}

impl Ended {
    /// Unlike an error or a request to end, such a signal is no answer to what another rank did.
    fn was_struck(&self) -> bool {
        matches!(self.status, Some(ExitStatus::Signal(signal)) if !SIGNALS_OF_OTHERS.contains(&signal))
    }

    fn has_failed(&self) -> bool {
        self.status.is_some_and(|status| status != ExitStatus::Code(0))
    }
}

/// `blamed` are the ranks that a hang is put down to.
pub fn find(
    evidence: &Evidence,
    graph: &WaitGraph,
    blamed: Option<&Ranks>,
    doubts: &mut Vec<super::Doubt>,
) -> Option<Exit> {
    let meta = evidence.meta;
    let ended =
        |rank: Rank| Some(Ended { rank, time: meta[rank.process].exited?, status: meta[rank.process].exit_status });
    let mut ended: Vec<_> = evidence.job.ranks().filter_map(ended).collect();
    ended.sort_by_key(|it| it.time);
    let is_needed = |it: &Ended| blamed.is_some_and(|blamed| blamed.contains(&it.rank)) || is_behind(graph, it.rank);
    // Ranks that had done their part may have left in good order before.
    let earliest = ended.iter().find(|it| it.has_failed() || is_needed(it) || graph.posture(it.rank).waits())?;
    let together = || ended.iter().filter(|it| (earliest.time..earliest.time.plus(TOGETHER_NANOS)).contains(&it.time));
    // A large process that is killed closes its sockets long before it is gone.
    let first = together().find(|it| it.was_struck()).filter(|_| earliest.has_failed()).unwrap_or(earliest);
    if graph.posture(first.rank).waits() {
        return None;
    }
    let is_alike = |it: &&Ended| it.status == first.status && is_needed(it) == is_needed(first);
    let alike = together().filter(|it| it.rank.process == first.rank.process || is_alike(it));
    let alike: Ranks = alike.map(|it| it.rank).collect();
    let others = &evidence.job.ranks().collect::<Ranks>() - &alike;
    let others = only(&others, |rank| meta[rank.process].exited.is_none_or(|time| time >= earliest.time));
    // A signal reaches the ranks wherever they are, so one that is behind may only have been the first to get it.
    let stands_out = first.was_struck() || is_needed(first) && !matches!(first.status, Some(ExitStatus::Signal(_)));
    let is_one_end =
        !stands_out && together().any(|it| it.rank.process != first.rank.process && it.status == first.status);
    let may_follow_absent =
        evidence.job.absent.count > 0 && !first.was_struck() && first.status != Some(ExitStatus::Code(0));
    let is_culprit_elsewhere = blamed.is_some_and(|blamed| !blamed.is_empty() && blamed.is_disjoint(&alike));
    if others.is_empty() || is_one_end || may_follow_absent || is_culprit_elsewhere {
        let ranks = together().filter(|it| it.status == first.status).map(|it| it.rank).collect();
        doubts.push(super::Doubt::Exit(Doubt { ranks, status: first.status }));
        return None;
    }
    let (followed, left) = others.into_iter().partition(|rank| meta[rank.process].exited.is_some());
    Some(Exit { first: alike, status: first.status, time: first.time, followed, left })
}

/// Whether a peer has entered a collective that it never will.
fn is_behind(graph: &WaitGraph, rank: Rank) -> bool {
    graph.posture(rank) == Posture::Gone && graph.behind.contains(&rank)
}
