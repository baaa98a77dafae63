//! `hang`: ranks wait, and nothing moves. The culprits are the sinks of the wait graph.

mod alone;
mod shapes;
mod suspects;

pub use shapes::awaited;
use shapes::awaited_call;

use super::below::{Below, Place, Uncovered};
use super::deadlock::{self, Deadlock};
use super::unstarted;
use crate::analysis::Evidence;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::Posture;
use crate::analysis::waiting::WaitGraph;

/// A shorter stall may be one long step.
const LONG_STALL_NANOS: u64 = 10_000_000_000;

#[derive(Debug)]
pub struct Hang {
    pub shape: Shape,
    pub culprits: Ranks,
    pub stall: Stall,
    pub awaited: Awaited,
}

#[derive(Clone, Debug)]
pub struct Stall {
    pub waiting: Ranks,
    pub nanos: u64,
}

/// What the ranks wait in, as far as that is known.
#[derive(Debug, Default)]
pub struct Awaited {
    pub collective: Option<String>,
    pub seq: Option<u64>,
    pub communicator: Option<String>,
}

#[derive(Debug)]
pub enum Shape {
    /// The counts show that the culprits are behind.
    NotEntered,
    /// The stacks show that the culprits are in no library.
    Elsewhere,
    /// The culprits' hosts have enqueued what their peers' devices have started, and their own have not.
    NotStarted,
    /// The connections show where the data has stopped.
    Below(Place),
    /// These ranks wait for others to come.
    InSetup(Ranks),
    InKernel,
    InTeardown,
    /// Every recorded rank is stopped or frozen.
    Stopped,
    Deadlock(Deadlock),
    /// These ranks are behind, and nothing shows whether they wait too.
    Unclear(Ranks),
    /// Every recorded rank waits, and the job has more.
    AmongAbsent,
    AllWait {
        counts: CountsAre,
        were_calls_seen: bool,
        uncovered: Option<Uncovered>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CountsAre {
    Level,
    Uneven,
    Unknown,
}

#[derive(Debug)]
pub enum Doubt {
    AtWork {
        stall: Stall,
        working: Ranks,
    },
    IdleServer {
        waiting: Ranks,
        servers: Ranks,
    },
    /// They wait, but not for long enough, or not for a peer.
    Waiting(Stall),
    /// They do not wait, and were not seen to get anywhere either.
    Still {
        ranks: Ranks,
        nanos: u64,
    },
    BrieflyWatched(u64),
    NoProbes,
}

/// Also gives what is in doubt beside a hang, or in place of one.
pub fn find(evidence: &Evidence, graph: &WaitGraph, doubts: &mut Vec<super::Doubt>) -> Option<Hang> {
    let mut doubt = |doubt| doubts.push(super::Doubt::Hang(doubt));
    let case = Case { evidence, graph };
    let hang = match case.judge() {
        Ok(hang) => hang,
        Err(own) => {
            own.into_iter().for_each(doubt);
            return None;
        }
    };
    // Ranks that go round a loop of untraced calls look the same at any two moments. One that has not run at all is stuck.
    let may_have_run = |rank: &Rank| evidence.situation.may_have_run(rank.process);
    if evidence.is_plain_mpi() && (hang.culprits.is_empty() || hang.culprits.iter().any(may_have_run)) {
        return None;
    }
    let is_unseen = |&rank: &Rank| evidence.stance(rank).whole_since.is_none() && evidence.stance(rank).stuck.is_none();
    let rests_on_stacks = !graph.has_edges() && hang.stall.waiting.iter().any(is_unseen);
    // Probes are paused for a job that makes many calls, and that is the job which two looks may well find in the same wait.
    if rests_on_stacks && hang.stall.waiting.iter().any(|&rank| evidence.stance(rank).are_probes_off) {
        doubt(Doubt::Waiting(hang.stall));
        return None;
    }
    if hang.stall.nanos < LONG_STALL_NANOS {
        doubt(Doubt::BrieflyWatched(hang.stall.nanos));
    }
    if rests_on_stacks {
        doubt(Doubt::NoProbes);
    }
    Some(hang)
}

struct Case<'a> {
    evidence: &'a Evidence<'a>,
    graph: &'a WaitGraph<'a>,
}

impl Case<'_> {
    /// The error is `None` where every rank gets on.
    fn judge(&self) -> Result<Hang, Option<Doubt>> {
        let waiting = self.graph.with(Posture::waits);
        let stalled = only(&waiting, |rank| self.evidence.stance(rank).is_stalled);
        if stalled.is_empty() {
            return self.stuck_alone().ok_or_else(|| self.lack_of_progress(&waiting));
        }
        let stall = self.stall(stalled);
        let sinks = self.graph.sinks(&stall.waiting);
        let suspects = if sinks.is_empty() { self.suspects_by_stacks(&stall.waiting) } else { sinks.clone() };
        let below = Below::new(self.evidence, self.graph);
        let mut certain = below.certain();
        // A host may be anywhere while its device is stuck.
        if suspects.iter().all(|&rank| self.graph.posture(rank) == Posture::Elsewhere)
            && let Some(blockage) = certain.take()
        {
            return Ok(self.blocked_below(blockage, stall));
        }
        let working = only(&suspects, |rank| self.is_at_work(rank, &stall));
        if !working.is_empty() {
            return Err(Some(Doubt::AtWork { stall, working }));
        }
        if !suspects.is_empty() && suspects.iter().all(|rank| self.evidence.situation.is_listening(rank.process)) {
            return Err(Some(Doubt::IdleServer { waiting: stall.waiting, servers: suspects }));
        }
        let culprits = only(&suspects, |rank| self.has_stayed_away(rank, &stall.waiting));
        if !culprits.is_empty() {
            return Ok(self.held_up_by(culprits, stall));
        }
        if let Some((deadlock, culprits, awaited)) = deadlock::find(self.evidence, self.graph) {
            if matches!(deadlock, Deadlock::Crossed)
                && let Some(hang) = self.left_in_setup(&stall)
            {
                return Ok(hang);
            }
            return Ok(Hang { shape: Shape::Deadlock(deadlock), culprits, stall, awaited });
        }
        // A rank that still gets through its waits may be what the others wait for.
        let working = only(&waiting, |rank| self.is_at_work(rank, &stall));
        if !working.is_empty() {
            return Err(Some(Doubt::AtWork { stall, working }));
        }
        if self.evidence.job.recorded() == 1 && self.evidence.job.size <= Some(1) && self.in_setup(&waiting).is_empty()
        {
            return Err(Some(Doubt::Waiting(stall)));
        }
        let blockage = certain.or_else(|| below.unstarted(|rank| self.are_calls_known(rank)));
        let unstarted = unstarted::find(self.evidence, &stall.waiting);
        // A history that has the devices' own times can tell which of a node's it is.
        if let Some(blockage) = blockage.filter(|blockage| blockage.place != Place::Node || unstarted.is_none()) {
            return Ok(self.blocked_below(blockage, stall));
        }
        if let Some((culprits, call)) = unstarted {
            let stall = Stall { waiting: &stall.waiting - &culprits, ..stall };
            return Ok(Hang { shape: Shape::NotStarted, culprits, stall, awaited: awaited_call(self.evidence, call) });
        }
        Ok(self.without_sink(suspects, stall, below.uncovered()))
    }

    fn stall(&self, waiting: Ranks) -> Stall {
        let stances = waiting.iter().map(|&rank| self.evidence.stance(rank));
        let nanos = stances.filter_map(|it| it.quiet.max(it.stuck.filter(|_| it.is_stalled))).min().unwrap_or(0);
        Stall { waiting, nanos }
    }

    fn in_setup(&self, ranks: &Ranks) -> Ranks {
        only(ranks, |rank| self.graph.posture(rank) == Posture::Setup)
    }
}

pub fn only(ranks: &Ranks, is_wanted: impl Fn(Rank) -> bool) -> Ranks {
    ranks.iter().copied().filter(|&rank| is_wanted(rank)).collect()
}
