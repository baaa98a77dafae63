//! What can be said of each kind of fault. The lack of a finding is no evidence: a kind is clear only if nothing that
//! went unseen could hide it.

use super::facts::rank::{MAX_TRANSFERS, MemberFacts, RankFacts};
use super::job::{Rank, Ranks};
use super::rules::slowdown::{self, Steps};
use super::rules::{Doubt, Finding, Kind, host_bound, jitter, straggler};
use super::situation::{MIN_STALL_NANOS, Posture};
use super::{Analysis, Evidence, channels};
use crate::timeline::unread::Unread;
use crate::timeline::{ExitStatus, Topic};

pub enum Check<'a> {
    Found,
    /// It is there, and a finding of this other kind says why.
    Explained(Kind),
    Doubt(&'a Doubt),
    Unchecked(Blindness),
    Clear,
}

/// What could hide a fault.
pub enum Blindness {
    PlainMpi,
    Unread(Unread),
    NoCalls,
    /// There are histories, and no calls.
    OnlyHistory,
    /// There is neither a probe nor a look, as in a profiler's trace.
    NotWatched(Ranks),
    AbsentRanks,
    Gaps(Ranks),
    /// Their traces are cut short.
    Cut(Ranks),
    /// Their recordings end before the others' last calls.
    EndedEarly(Ranks),
    Graphs,
    Unnumbered,
    UnpairedTransfers,
    /// The ranks also wait for each other in sends and receives, whose lateness is not taken.
    Transfers,
    TooFewCollectives,
    /// Every host waits for its device for at least this share of its time.
    DeviceUnseen(f64),
    WaitsUnmeasured,
    TooFewSteps,
    HostRanAhead,
    TooFewTasks,
    NoStatus,
    UnknownExit,
    /// A fault of this kind has stopped the job, or outweighs all else.
    Stopped(Kind),
    Slowdown,
}

/// `Ok` if nothing could hide the fault.
type Sight = Result<(), Blindness>;

fn unless(is_blind: bool, blindness: Blindness) -> Sight {
    if is_blind { Err(blindness) } else { Ok(()) }
}

impl Analysis<'_> {
    pub fn check(&self, kind: Kind) -> Check<'_> {
        let findings = &self.verdict.findings;
        let standstill = findings.iter().find(|finding| finding.is_standstill()).map(Finding::kind);
        if findings.iter().any(|finding| finding.kind() == kind) {
            return Check::Found;
        } else if let Some(cause) = standstill.filter(|_| kind == Kind::Hang) {
            return Check::Explained(cause);
        } else if let Some(cause) = findings.iter().find(|finding| kind == Kind::Slowdown && finding.has_slowdown()) {
            return Check::Explained(cause.kind());
        } else if let Some(doubt) = self.verdict.doubts.iter().find(|doubt| doubt.kind() == kind) {
            return Check::Doubt(doubt);
        }
        self.sight(kind, standstill).map_or_else(Check::Unchecked, |()| Check::Clear)
    }

    fn sight(&self, kind: Kind, standstill: Option<Kind>) -> Sight {
        let evidence = &self.evidence;
        let has = |kind| self.verdict.findings.iter().any(|finding| finding.kind() == kind);
        unless(evidence.is_plain_mpi(), Blindness::PlainMpi)?;
        if let Some(lack) = evidence.lack_for(kind) {
            return Err(Blindness::Unread(lack.unread.clone()));
        }
        match kind {
            Kind::Hang => {
                unless(has(Kind::Exit), Blindness::Stopped(Kind::Exit))?;
                unless(has(Kind::QueueStall), Blindness::Stopped(Kind::QueueStall))?;
                evidence.sees_the_end()
            }
            Kind::Straggler => {
                evidence.sees_lateness()?;
                unless(has(Kind::Slowdown), Blindness::Slowdown)
            }
            Kind::Mismatch => {
                let has_calls = evidence.facts.activities().any(|activity| activity.collectives > 0);
                unless(!has_calls && evidence.has_history(), Blindness::OnlyHistory)?;
                evidence.sees_arguments()?;
                let is_in_doubt = self.verdict.doubts.iter().any(|doubt| matches!(doubt, Doubt::Hang(_)));
                let has_culprit = self
                    .verdict
                    .findings
                    .iter()
                    .any(|it| matches!(it, Finding::Hang(hang) if !hang.culprits.is_empty()));
                let waits = evidence.job.ranks().any(|rank| evidence.stance(rank).posture.waits());
                unless(
                    (standstill == Some(Kind::Hang) || is_in_doubt && waits) && !has_culprit,
                    Blindness::Stopped(Kind::Hang),
                )
            }
            Kind::Slowdown => evidence.sees_steps(),
            Kind::HostBound => evidence.sees_queues(host_bound::MIN_TASKS),
            Kind::QueueStall => {
                evidence.sees_queues(1)?;
                unless(standstill.is_some(), Blindness::Stopped(Kind::Hang))
            }
            Kind::Error => evidence.sees_results(),
            Kind::Exit => evidence.sees_exits(),
            Kind::Stall => {
                // A rank that is often late by that long is not told from one that stalls.
                unless(has(Kind::Straggler), Blindness::Stopped(Kind::Straggler))?;
                unless(has(Kind::Jitter), Blindness::Stopped(Kind::Jitter))?;
                evidence.sees_every_wait()
            }
            Kind::Jitter => {
                unless(has(Kind::Straggler), Blindness::Stopped(Kind::Straggler))?;
                evidence.sees_lateness()?;
                unless(!channels::all(evidence).is_empty(), Blindness::Transfers)?;
                let at_most = self.verdict.lost_time.as_ref().map_or(0.0, |lost| lost.share() + lost.unproven_share());
                unless(at_most >= jitter::MIN_SHARE, Blindness::WaitsUnmeasured)
            }
        }
    }
}

impl Evidence<'_> {
    fn none(&self, is_blind: impl Fn(Rank) -> bool, blindness: fn(Ranks) -> Blindness) -> Sight {
        let ranks: Ranks = self.job.ranks().filter(|&rank| is_blind(rank)).collect();
        unless(!ranks.is_empty(), blindness(ranks))
    }

    fn sees_every_rank(&self) -> Sight {
        unless(self.job.recorded() == 0, Blindness::NoCalls)?;
        unless(self.job.absent.count > 0, Blindness::AbsentRanks)
    }

    fn sees_the_end(&self) -> Sight {
        self.sees_every_rank()?;
        self.none(|rank| self.stance(rank).until.is_none(), Blindness::NotWatched)?;
        self.none(|rank| self.stance(rank).is_end_unseen(), Blindness::Gaps)?;
        self.has_no_early_end()
    }

    fn has_no_early_end(&self) -> Sight {
        let last_call = self.facts.activities().filter_map(|activity| activity.last).max();
        let ends_early = |rank: Rank| {
            let stance = self.stance(rank);
            stance.posture != Posture::Gone
                && stance.until.is_some_and(|until| Some(until.plus(MIN_STALL_NANOS)) < last_call)
        };
        self.none(ends_early, Blindness::EndedEarly)
    }

    fn sees_every_call(&self) -> Sight {
        unless(self.facts.activities().all(|activity| activity.last.is_none()), Blindness::NoCalls)?;
        self.sees_every_rank()?;
        self.none(|rank| self.coverage(rank).last_gap(Topic::Progress).is_some(), Blindness::Gaps)?;
        self.none(|rank| self.meta[rank.process].is_cut, Blindness::Cut)?;
        self.has_no_early_end()?;
        unless(self.facts.activities().any(|activity| activity.uses_graphs), Blindness::Graphs)
    }

    /// `falls_short` is given each member that has peers, and the number of collectives that it was compared in.
    fn compares_collectives(&self, falls_short: impl Fn(&MemberFacts, u64) -> bool) -> Sight {
        let has_calls_without_member = |rank: &RankFacts| {
            rank.activity.collectives > rank.members.values().fold(0, |sum, own| own.calls.saturating_add(sum))
        };
        let mut with_peers = self.facts.members().filter(|(member, _)| self.meta[*member].size != Some(1));
        let is_short = with_peers.any(|(member, own)| falls_short(own, self.facts.meetings.of(member).meetings));
        unless(is_short || self.facts.ranks.iter().any(has_calls_without_member), Blindness::Unnumbered)
    }

    fn sees_lateness(&self) -> Sight {
        self.sees_every_call()?;
        self.compares_collectives(|own, compared| own.meetings >= straggler::MIN_TIMES && compared < own.meetings / 2)?;
        unless(self.meetings() < straggler::MIN_TIMES, Blindness::TooFewCollectives)?;
        let has_transfers = !channels::all(self).is_empty();
        for rank in self.job.ranks() {
            let activity = self.facts.activity(rank.process);
            let is_paced = activity.drains >= straggler::MIN_TIMES;
            unless(
                self.runs_ahead(rank) && !is_paced || has_transfers && activity.blocked == 0,
                Blindness::WaitsUnmeasured,
            )?;
        }
        let waiting = straggler::least_waiting(self).unwrap_or(0.0);
        unless(
            self.job.ranks().any(|rank| self.runs_ahead(rank)) && waiting >= straggler::MIN_SHARE,
            Blindness::DeviceUnseen(waiting),
        )
    }

    fn sees_every_wait(&self) -> Sight {
        self.sees_every_call()?;
        let is_seen = |rank| self.has_wait_log(rank) && !self.job.shares_process(rank);
        unless(!self.job.ranks().all(is_seen), Blindness::WaitsUnmeasured)
    }

    fn sees_arguments(&self) -> Sight {
        self.sees_every_call()?;
        self.compares_collectives(|own, compared| own.numbered < own.meetings || own.meetings > 0 && compared == 0)?;
        let channels = channels::all(self);
        let is_paired =
            |it: &channels::Channel| it.sends.count <= MAX_TRANSFERS as u64 && it.sends.first == it.receives.first;
        unless(!channels.iter().all(is_paired), Blindness::UnpairedTransfers)?;
        unless(self.meetings() == 0 && channels.is_empty(), Blindness::TooFewCollectives)
    }

    fn sees_steps(&self) -> Sight {
        let steps =
            Steps::of(self).filter(|steps| steps.count() >= 2 * slowdown::MIN_STEPS).ok_or(Blindness::TooFewSteps)?;
        let has_gap = |topic| self.coverage(steps.rank).last_gap(topic).is_some();
        unless(has_gap(Topic::Steps) || has_gap(Topic::Progress), Blindness::Gaps([steps.rank].into()))?;
        self.has_no_early_end()?;
        unless(!steps.show_the_pace(), Blindness::HostRanAhead)
    }

    fn sees_queues(&self, fewest_tasks: u64) -> Sight {
        let tasks = self.facts.ranks.iter().filter_map(|rank| rank.queue.as_ref()).map(|queue| queue.tasks);
        unless(tasks.min() < Some(fewest_tasks), Blindness::TooFewTasks)?;
        unless(self.job.absent.count > 0, Blindness::AbsentRanks)?;
        self.none(|rank| self.meta[rank.process].is_cut, Blindness::Cut)?;
        self.none(|rank| !self.coverage(rank).has_no_gap(), Blindness::Gaps)
    }

    fn sees_results(&self) -> Sight {
        self.sees_every_call()?;
        unless(self.facts.activities().any(|activity| activity.with_status < activity.collectives), Blindness::NoStatus)
    }

    fn sees_exits(&self) -> Sight {
        self.sees_the_end()?;
        let has_ended_well = |rank: Rank| self.meta[rank.process].exit_status == Some(ExitStatus::Code(0));
        let has_ended =
            |rank: Rank| self.meta[rank.process].exited.is_some() || self.stance(rank).posture == Posture::Gone;
        unless(self.job.ranks().any(|rank| has_ended(rank) && !has_ended_well(rank)), Blindness::UnknownExit)
    }
}
