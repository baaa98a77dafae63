//! `hang`: ranks wait, and nothing moves. The culprits are the sinks of the wait graph.

use super::below::{Below, Blockage, Place, Uncovered};
use super::deadlock::{self, Deadlock};
use super::unstarted;
use crate::analysis::Evidence;
use crate::analysis::history::Past;
use crate::analysis::job::{Rank, Ranks};
use crate::analysis::situation::{MIN_STALL_NANOS, Posture};
use crate::analysis::waiting::{Split, WaitGraph, counts, threads};
use crate::timeline::CollectiveKind;
use crate::timeline::snapshot::RunState;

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

    /// A few ranks that go on to their next collective, and leave the others to make a communicator, close a cycle too.
    fn left_in_setup(&self, stall: &Stall) -> Option<Hang> {
        let in_setup = self.in_setup(&stall.waiting);
        let mut culprits = Ranks::new();
        for edge in self.graph.edges().iter().filter(|edge| !edge.waiting.is_disjoint(&in_setup)) {
            culprits.extend(&edge.awaited - &in_setup);
        }
        if culprits.is_empty() || culprits.len() > in_setup.len() {
            return None;
        }
        let stall = Stall { waiting: &stall.waiting - &culprits, nanos: stall.nanos };
        Some(Hang { awaited: self.awaited_by(&in_setup), shape: Shape::InSetup(in_setup), culprits, stall })
    }

    fn blocked_below(&self, Blockage { place, culprits, member, collective }: Blockage, stall: Stall) -> Hang {
        let communicator = self.evidence.meta[member].communicator.clone();
        let by_calls = self.awaited_by(if culprits.is_empty() { &stall.waiting } else { &culprits });
        let awaited = match by_calls.communicator == communicator {
            true => by_calls,
            false => Awaited { collective: collective.map(|kind| kind.name().into()), seq: None, communicator },
        };
        let stall = Stall { waiting: &stall.waiting - &culprits, ..stall };
        Hang { shape: Shape::Below(place), culprits, stall, awaited }
    }

    fn are_calls_known(&self, rank: Rank) -> bool {
        self.is_fully_counted(rank) || self.is_met_by_all(rank)
    }

    fn stall(&self, waiting: Ranks) -> Stall {
        let stances = waiting.iter().map(|&rank| self.evidence.stance(rank));
        let nanos = stances.filter_map(|it| it.quiet.max(it.stuck.filter(|_| it.is_stalled))).min().unwrap_or(0);
        Stall { waiting, nanos }
    }

    fn in_setup(&self, ranks: &Ranks) -> Ranks {
        only(ranks, |rank| self.graph.posture(rank) == Posture::Setup)
    }

    /// With no edge to follow, those that wait do so for those that do not.
    fn suspects_by_stacks(&self, waiting: &Ranks) -> Ranks {
        let outside = self.graph.with(|posture| !posture.waits() && posture != Posture::Unknown);
        // A rank that has entered all that the others have, and gone on, holds no one up.
        let are_waits_explained =
            waiting.iter().all(|&rank| self.graph.posture(rank) == Posture::Waiting && self.is_fully_counted(rank));
        only(&outside, |rank| {
            !(are_waits_explained && self.is_fully_counted(rank) && self.graph.posture(rank) != Posture::Teardown)
        })
    }

    /// Whether the counts cover all that it has lately asked of its peers.
    fn is_fully_counted(&self, rank: Rank) -> bool {
        let facts = self.evidence.facts.of(rank.process);
        let is_watched =
            self.evidence.stance(rank).whole_since.is_some_and(|since| Some(since) <= facts.activity.first);
        let is_counted = facts.members.values().all(|own| own.numbered == own.calls);
        is_watched && is_counted && !facts.members.is_empty() && !facts.activity.uses_graphs
    }

    fn is_at_work(&self, rank: Rank, stall: &Stall) -> bool {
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
    fn has_stayed_away(&self, rank: Rank, waiting: &Ranks) -> bool {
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

    fn held_up_by(&self, mut culprits: Ranks, mut stall: Stall) -> Hang {
        stall.waiting.extend(self.graph.held_up_by(&culprits));
        let split = self.graph.awaited_split(&culprits);
        let in_setup = self.in_setup(&stall.waiting);
        let shape = if !in_setup.is_empty() {
            if self.graph.sinks(&in_setup).is_empty()
                && !self.are_in_one_place(&culprits)
                && self.has_members(&in_setup)
            {
                // Nothing says who belongs to a subgroup that is still being made.
                culprits = only(&culprits, |rank| !self.graph.held_up_by(&[rank].into()).is_empty());
            }
            Shape::InSetup(in_setup)
        } else if split.is_some() {
            Shape::NotEntered
        } else {
            Shape::Elsewhere
        };
        let awaited =
            split.map_or_else(|| self.awaited_by(&stall.waiting), |split| awaited(self.evidence, self.graph, split));
        Hang { shape, culprits, stall, awaited }
    }

    fn has_members(&self, ranks: &Ranks) -> bool {
        ranks.iter().any(|&rank| !self.evidence.job.members_of(rank).is_empty())
    }

    fn are_in_one_place(&self, ranks: &Ranks) -> bool {
        let mut places = ranks.iter().map(|&rank| threads::of(self.evidence, rank).map(crate::analysis::stacks::spots));
        let first = places.next();
        places.all(|place| Some(place) == first)
    }

    fn without_sink(&self, unclear: Ranks, mut stall: Stall, uncovered: Option<Uncovered>) -> Hang {
        let job = &self.evidence.job;
        let in_setup = self.in_setup(&stall.waiting);
        let mut culprits = Ranks::new();
        let shape = if !in_setup.is_empty() {
            // Among more ranks, one that waits for something else may be no member of what is being made.
            if job.size == Some(2) && in_setup.len() == 1 {
                culprits = &stall.waiting - &in_setup;
                stall.waiting.clone_from(&in_setup);
            }
            Shape::InSetup(in_setup)
        } else if !unclear.is_empty() {
            Shape::Unclear(unclear)
        } else if job.absent.count > 0 {
            Shape::AmongAbsent
        } else {
            Shape::AllWait {
                counts: self.counts_are(),
                were_calls_seen: job.ranks().all(|rank| self.are_calls_known(rank)),
                uncovered,
            }
        };
        let awaited = self.awaited_by(&stall.waiting);
        Hang { shape, culprits, stall, awaited }
    }

    /// Whether every member remembers the collective that it is stuck in. One with a root may differ in that.
    fn is_met_by_all(&self, rank: Rank) -> bool {
        let Some(stuck) = self.evidence.stuck_call(rank) else { return false };
        stuck.operation.kind().is_some_and(CollectiveKind::synchronizes)
            && self.evidence.meta[stuck.member].size == Some(self.evidence.counterparts(stuck).len() as u32)
    }

    fn counts_are(&self) -> CountsAre {
        let counted: Ranks = self.graph.counts.values().flatten().map(|count| count.rank).collect();
        if self.graph.has_edges() {
            CountsAre::Uneven
        } else if counted.len() == self.evidence.job.recorded() {
            CountsAre::Level
        } else {
            CountsAre::Unknown
        }
    }

    fn awaited_by(&self, waiting: &Ranks) -> Awaited {
        let stuck = waiting.iter().filter_map(|&rank| self.evidence.stuck_call(rank));
        if let Some(oldest) = stuck.min_by_key(|past| past.call.created) {
            return awaited_call(self.evidence, oldest);
        }
        for &member in waiting.iter().flat_map(|&rank| self.evidence.job.members_of(rank)) {
            if let Some(inside) = counts::inside(self.evidence, member).into_iter().next() {
                let communicator = self.evidence.meta[member].communicator.clone();
                return Awaited { collective: Some(inside.name), seq: inside.seq, communicator };
            }
        }
        Awaited::default()
    }

    /// A rank can be hung with no other waiting for it.
    fn stuck_alone(&self) -> Option<Hang> {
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

    fn lack_of_progress(&self, waiting: &Ranks) -> Option<Doubt> {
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
        (!ranks.is_empty()).then_some(Doubt::Still { ranks, nanos })
    }
}

pub fn awaited(evidence: &Evidence, graph: &WaitGraph, split: Split) -> Awaited {
    let collective = counts::name_of(evidence, &graph.counts, split);
    Awaited { collective, seq: Some(split.seq), communicator: Some(split.series.communicator.into()) }
}

fn awaited_call(evidence: &Evidence, past: Past) -> Awaited {
    let collective = past.operation.kind().map(|kind| kind.name().into());
    Awaited { collective, seq: past.call.seq, communicator: evidence.meta[past.member].communicator.clone() }
}

pub fn only(ranks: &Ranks, is_wanted: impl Fn(Rank) -> bool) -> Ranks {
    ranks.iter().copied().filter(|&rank| is_wanted(rank)).collect()
}
