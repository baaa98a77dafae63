//! What would help most now, by the evidence.

use super::Analysis;
use super::checks::{Blindness, Check};
use super::job::Rank;
use super::links::Link;
use super::reason::{Explanation, Reason};
use super::rules::below::Place;
use super::rules::hang::{Hang, Shape};
use super::rules::straggler::below::Measure;
use super::rules::straggler::{self, Unproven};
use super::rules::{Cause, Doubt, Finding, Kind};
use crate::timeline::GapCause;

pub enum NextStep {
    TraceMpiOtherwise,
    /// Its library is not known, or not understood.
    ReadStacks,
    RecordEveryRank,
    /// There are calls, and no look.
    TakeSnapshot,
    WatchLonger,
    /// There are looks, and no calls.
    RecordCalls,
    RecordLonger,
    EnlargeBuffer,
    AddDeviceTimes,
    CompareWithBaseline,
    LookAtRank(Rank),
    /// The samples say why this rank is late, or with none, why the late ranks are.
    Mend(Reason, Option<Rank>),
    SampleStacks,
    ReadLogOf(Rank),
    CompareCode,
    LookAtDevices,
    LookAtDeviceOf(Rank),
    /// The node of this rank.
    LookAtNodeOf(Rank),
    LookAtLink(Link),
    /// Only a recording from before the hang tells a dead device from calls that differ.
    RecordFromStart,
    LookAtSetup,
    Resume,
}

fn after_lateness<'a>(mut culprits: impl Iterator<Item = (&'a Rank, &'a Option<Explanation>)>) -> NextStep {
    match culprits.next() {
        Some((&rank, Some(explanation))) => NextStep::Mend(explanation.reason, Some(rank)),
        Some((&rank, None)) => NextStep::LookAtRank(rank),
        None => NextStep::RecordEveryRank,
    }
}

impl Analysis<'_> {
    pub fn next_step(&self) -> NextStep {
        let Some(finding) = self.verdict.findings.first() else { return self.with_no_finding() };
        let has_absent = self.evidence.job.absent.count > 0;
        let first =
            |rank: Option<&Rank>, step: fn(Rank) -> NextStep| rank.copied().map_or(NextStep::RecordEveryRank, step);
        match finding {
            Finding::Hang(hang) => self.after_hang(hang),
            Finding::Mismatch(mismatch) if mismatch.culprits.is_empty() && has_absent => NextStep::RecordEveryRank,
            Finding::Mismatch(_) => NextStep::CompareCode,
            Finding::Straggler(it) if it.cause == Cause::Device => {
                let slow = it.culprits.iter().find(|(_, own)| own.slow_kernels.is_some());
                first(slow.map(|(rank, _)| rank), NextStep::LookAtDeviceOf)
            }
            Finding::Straggler(it) => after_lateness(it.culprits.iter().map(|(rank, own)| (rank, &own.explanation))),
            Finding::Stall(stall) => after_lateness(stall.culprits.iter()),
            Finding::Jitter(jitter) => {
                jitter.explanation.as_ref().map_or(NextStep::SampleStacks, |it| NextStep::Mend(it.reason, None))
            }
            Finding::Drag(drag) => match (&drag.evidence, drag.cause) {
                (Measure::Links { links, .. }, _) => NextStep::LookAtLink(links[0].clone()),
                (_, Cause::Device) => first(drag.culprits.first(), NextStep::LookAtDeviceOf),
                (_, Cause::Node) => first(drag.culprits.first(), NextStep::LookAtNodeOf),
                _ => first(drag.culprits.first(), NextStep::LookAtRank),
            },
            Finding::QueueStall(stalls) => first(stalls.0.keys().next(), NextStep::LookAtRank),
            Finding::HostBound(bound) => first(bound.ranks.first(), NextStep::LookAtRank),
            Finding::Exit(exit) => first(exit.first.first(), NextStep::ReadLogOf),
            Finding::Error(error) => first(error.ranks.first(), NextStep::ReadLogOf),
            Finding::Slowdown(_) if has_absent => NextStep::RecordEveryRank,
            Finding::Slowdown(_) => NextStep::AddDeviceTimes,
        }
    }

    fn after_hang(&self, hang: &Hang) -> NextStep {
        let has_look = |rank: Rank| self.evidence.situation.look(rank.process).is_some();
        match (&hang.shape, hang.culprits.first()) {
            (Shape::Deadlock(_), _) => NextStep::CompareCode,
            (Shape::NotStarted | Shape::Below(Place::Device(_)), Some(&rank)) => NextStep::LookAtDeviceOf(rank),
            (Shape::Below(Place::Node), Some(&rank)) => NextStep::LookAtNodeOf(rank),
            (Shape::Below(Place::Links(links)), _) => NextStep::LookAtLink(links[0].clone()),
            (Shape::Stopped, _) => NextStep::Resume,
            (_, Some(&rank)) if self.evidence.meta[rank.process].exited.is_some() => NextStep::ReadLogOf(rank),
            (_, Some(&rank)) if has_look(rank) => NextStep::LookAtRank(rank),
            (_, Some(_)) | (Shape::Unclear(_), _) => NextStep::TakeSnapshot,
            _ if self.evidence.job.absent.count > 0 => NextStep::RecordEveryRank,
            (Shape::InSetup(_), _) => NextStep::LookAtSetup,
            _ if self.evidence.lack_for(Kind::Mismatch).is_some() => NextStep::ReadStacks,
            (Shape::AllWait { were_calls_seen: true, .. }, _) => NextStep::LookAtDevices,
            _ => NextStep::RecordFromStart,
        }
    }

    fn with_no_finding(&self) -> NextStep {
        let evidence = &self.evidence;
        let has_lost = evidence.job.ranks().any(|rank| evidence.coverage(rank).gaps_with(GapCause::Lost) > 0);
        if evidence.is_plain_mpi() {
            return NextStep::TraceMpiOtherwise;
        } else if evidence.job.absent.count > 0 {
            return NextStep::RecordEveryRank;
        }
        match (self.check(Kind::Hang), self.check(Kind::Straggler), self.check(Kind::Slowdown)) {
            (_, Check::Unchecked(Blindness::Unread(_)), _) => NextStep::ReadStacks,
            (Check::Doubt(_), ..) => NextStep::WatchLonger,
            (_, Check::Unchecked(Blindness::NoCalls), _) => NextStep::RecordCalls,
            _ if has_lost => NextStep::EnlargeBuffer,
            (_, Check::Doubt(Doubt::Straggler(straggler::Doubt { why: Unproven::AheadOfDevice(_), .. })), _) => {
                NextStep::AddDeviceTimes
            }
            _ if evidence.facts.activities().all(|activity| activity.collectives < 20) => NextStep::RecordLonger,
            (_, Check::Unchecked(Blindness::DeviceUnseen(_) | Blindness::WaitsUnmeasured), _) => {
                NextStep::AddDeviceTimes
            }
            (_, _, Check::Doubt(_)) => NextStep::RecordLonger,
            _ => NextStep::CompareWithBaseline,
        }
    }
}
