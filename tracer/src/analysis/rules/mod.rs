//! A rule for each kind of finding, and how their results make one verdict.

pub mod below;
pub mod deadlock;
pub mod error;
pub mod exit;
pub mod hang;
pub mod host_bound;
pub mod jitter;
pub mod mismatch;
pub mod queue_stall;
pub mod slowdown;
mod slowness;
pub mod stall;
pub mod straggler;
mod unstarted;

use below::Place;
use hang::{Hang, Shape};
use serde::Serialize;

use super::Evidence;
use super::facts::Facts;
use super::job::{Rank, Ranks};
use super::lost_time::{LostTime, episodes};
use super::waiting::WaitGraph;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Hang,
    Straggler,
    Mismatch,
    Slowdown,
    HostBound,
    QueueStall,
    Error,
    Exit,
    Stall,
    Jitter,
}

/// Where a fault lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Host,
    Device,
    /// A device among those of one host.
    Node,
    Link,
    /// A rendezvous, the making of a communicator, or a first connection.
    Setup,
    Deadlock,
    Unknown,
}

#[derive(Debug)]
pub enum Finding {
    Hang(Hang),
    Mismatch(mismatch::Mismatch),
    Straggler(straggler::Straggler),
    Drag(straggler::below::Drag),
    Slowdown(slowdown::Slowdown),
    HostBound(host_bound::HostBound),
    QueueStall(queue_stall::QueueStall),
    Error(error::Error),
    Exit(exit::Exit),
    Stall(stall::Stall),
    Jitter(jitter::Jitter),
}

/// What a rule saw, and could not be sure of.
#[derive(Debug)]
pub enum Doubt {
    Hang(hang::Doubt),
    Straggler(straggler::Doubt),
    Slowdown(slowdown::Doubt),
    Exit(exit::Doubt),
    Stall(stall::Doubt),
    Jitter(jitter::Doubt),
    /// It comes of a finding of that kind, as when ranks fall behind one another as they run into a hang.
    Beside(Kind, Box<Finding>),
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub findings: Vec<Finding>,
    pub doubts: Vec<Doubt>,
    pub lost_time: Option<LostTime>,
}

impl Kind {
    pub const ALL: [Self; 10] = [
        Self::Hang,
        Self::Straggler,
        Self::Mismatch,
        Self::Slowdown,
        Self::HostBound,
        Self::QueueStall,
        Self::Error,
        Self::Exit,
        Self::Stall,
        Self::Jitter,
    ];
}

impl Finding {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Hang(Hang { shape: Shape::Deadlock(_), .. }) | Self::Mismatch(_) => Kind::Mismatch,
            Self::Hang(_) => Kind::Hang,
            Self::Straggler(_) | Self::Drag(_) => Kind::Straggler,
            Self::Slowdown(_) => Kind::Slowdown,
            Self::HostBound(_) => Kind::HostBound,
            Self::QueueStall(_) => Kind::QueueStall,
            Self::Error(_) => Kind::Error,
            Self::Exit(_) => Kind::Exit,
            Self::Stall(_) => Kind::Stall,
            Self::Jitter(_) => Kind::Jitter,
        }
    }

    pub fn cause(&self, evidence: &Evidence) -> Cause {
        let is_device_timed = evidence.facts.activities().any(|activity| activity.is_device_timed);
        match self {
            Self::Hang(hang) => match hang.shape {
                Shape::InSetup(_) => Cause::Setup,
                Shape::Deadlock(_) => Cause::Deadlock,
                Shape::NotStarted | Shape::Below(Place::Device(_)) => Cause::Device,
                Shape::Below(Place::Node) => Cause::Node,
                Shape::Below(Place::Links(_)) => Cause::Link,
                Shape::Unclear(_) | Shape::AmongAbsent | Shape::AllWait { .. } | Shape::InTeardown => Cause::Unknown,
                Shape::NotEntered | Shape::Elsewhere | Shape::InKernel | Shape::Stopped => Cause::Host,
            },
            Self::Drag(drag) => drag.cause,
            Self::Mismatch(mismatch) if mismatch.stall.is_some() => Cause::Deadlock,
            Self::Straggler(straggler) => straggler.cause,
            Self::Stall(_) | Self::Jitter(_) if is_device_timed => Cause::Unknown,
            Self::Stall(_) | Self::Jitter(_) => Cause::Host,
            Self::Mismatch(_) | Self::HostBound(_) | Self::Exit(_) => Cause::Host,
            Self::Slowdown(_) | Self::QueueStall(_) | Self::Error(_) => Cause::Unknown,
        }
    }

    /// Whether it has taken in a slowdown that it caused.
    pub fn has_slowdown(&self) -> bool {
        match self {
            Self::Straggler(straggler) => straggler.slowdown.is_some(),
            Self::Drag(drag) => drag.slowdown.is_some(),
            Self::Jitter(jitter) => jitter.slowdown.is_some(),
            _ => false,
        }
    }

    /// Whether the job stands still on it.
    pub fn is_standstill(&self) -> bool {
        match self {
            Self::Mismatch(mismatch) => mismatch.stall.is_some(),
            Self::Exit(exit) => !exit.left.is_empty(),
            finding => matches!(finding, Self::Hang(_)),
        }
    }
}

impl Doubt {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Hang(_) => Kind::Hang,
            Self::Straggler(_) => Kind::Straggler,
            Self::Slowdown(_) => Kind::Slowdown,
            Self::Exit(_) => Kind::Exit,
            Self::Stall(_) => Kind::Stall,
            Self::Jitter(_) => Kind::Jitter,
            Self::Beside(_, finding) => finding.kind(),
        }
    }
}

pub fn judge(evidence: &Evidence, baseline: Option<&Facts>) -> Verdict {
    let mut doubts = Vec::new();
    let mut findings = breakdowns(evidence, &mut doubts);
    let breakdown = findings.first().map(Finding::kind);
    findings.extend(error::find(evidence).into_iter().map(Finding::Error));

    let episodes = episodes::find(evidence);
    let slowness = slowness::find(evidence, baseline, &episodes, &mut doubts);
    let lost_time = LostTime::of(evidence, &episodes, &slowness);
    match breakdown {
        Some(kind) => doubts.extend(slowness.into_iter().map(|finding| Doubt::Beside(kind, Box::new(finding)))),
        None => findings.extend(slowness),
    }
    if breakdown.is_some() {
        doubts.extend(straggler::in_history(evidence).map(Doubt::Straggler));
    }
    Verdict { findings, doubts, lost_time }
}

/// The faults that stop a job. A hang that one of the others explains is no finding of its own.
fn breakdowns(evidence: &Evidence, doubts: &mut Vec<Doubt>) -> Vec<Finding> {
    let graph = WaitGraph::of(evidence);
    let mut hang_doubts = Vec::new();
    let mut hang = hang::find(evidence, &graph, &mut hang_doubts);
    let mut mismatches = mismatch::find(evidence);
    let mut exit = exit::find(evidence, &graph, hang.as_ref().map(|hang| &hang.culprits), doubts);
    let queue_stall = queue_stall::find(evidence, &held_up_queues(evidence, &graph, hang.as_ref()));

    if let Some(mismatch) = mismatches.first_mut() {
        let is_explained =
            |hang: &mut Hang| matches!(hang.shape, Shape::Deadlock(_)) || hang.culprits.is_subset(&mismatch.culprits);
        if let Some(hang) = hang.take_if(is_explained) {
            let waiting = &hang.stall.waiting - &mismatch.culprits;
            mismatch.stall = Some(hang::Stall { waiting, ..hang.stall });
            // After a call is skipped, all that follow differ too.
            mismatches.truncate(1);
        }
        // A library may end the first rank that notices the difference.
        doubts.extend(exit.take().map(|exit| Doubt::Beside(Kind::Mismatch, Box::new(Finding::Exit(exit)))));
    }
    if exit.is_some() {
        hang = None;
    } else {
        doubts.extend(hang_doubts);
    }
    hang.take_if(|hang| hang.culprits.is_empty() && queue_stall.is_some());

    let mut findings = Vec::new();
    findings.extend(exit.map(Finding::Exit));
    findings.extend(hang.map(Finding::Hang));
    findings.extend(mismatches.into_iter().map(Finding::Mismatch));
    findings.extend(queue_stall.map(Finding::QueueStall));
    findings
}

/// The ranks whose task queues stand still for a cause that is not their own.
fn held_up_queues(evidence: &Evidence, graph: &WaitGraph, hang: Option<&Hang>) -> Ranks {
    let has_queue = |rank: &Rank| {
        let look = evidence.situation.look(rank.process);
        evidence.facts.of(rank.process).queue.is_some() || look.is_some_and(|look| !look.queues.is_empty())
    };
    let all: Ranks = evidence.job.ranks().filter(has_queue).collect();
    let Some(hang) = hang else { return hang::only(&all, |rank| graph.waits_for_a_rank(rank)) };
    // A launch also blocks behind a collective, so only a rank that all the others are seen to wait for stands out.
    let is_last =
        |rank| !graph.waits_for_a_rank(rank) && graph.held_up_by(&[rank].into()).len() + 1 == evidence.job.recorded();
    let may_blame = hang.culprits.is_empty() && matches!(hang.shape, Shape::AllWait { .. });
    hang::only(&all, |rank| !(may_blame && is_last(rank)))
}
