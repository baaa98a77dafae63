//! Pairs each rank's sends with its peer's receives. No library numbers them, and a recording may begin between a send
//! and its receive, so the two counts are compared only from a moment at which they are known to have been level.

use std::collections::BTreeSet;

use super::Evidence;
use super::facts::rank::Transfers;
use super::facts::recent::{Recent, RecentCall};
use crate::timeline::{CollectiveKind, Interval, MemberId, Topic, UnixNanos};

/// Two ranks that neither waited nor made a call for this long had no transfer half done.
const QUIET_NANOS: u64 = 50_000_000;

static NO_TRANSFERS: Transfers = Transfers { count: 0, first: Vec::new() };

/// All that one member sent to another, where both were recorded.
#[derive(Clone, Copy)]
pub struct Channel<'a> {
    evidence: &'a Evidence<'a>,
    pub sender: MemberId,
    pub receiver: MemberId,
    pub sends: &'a Transfers,
    pub receives: &'a Transfers,
}

/// By how many the sends from one member to another outnumber the receives at the end.
#[derive(Clone, Copy)]
pub struct Balance {
    pub sender: MemberId,
    pub receiver: MemberId,
    pub surplus: i64,
}

pub fn all<'a>(evidence: &'a Evidence) -> Vec<Channel<'a>> {
    let Evidence { meta, facts, job, .. } = evidence;
    let mut pairs = BTreeSet::new();
    for (member, own) in facts.members() {
        pairs.extend(own.sends.keys().filter_map(|&peer| Some((member, job.peer(member, peer)?))));
        pairs.extend(own.receives.keys().filter_map(|&peer| Some((job.peer(member, peer)?, member))));
    }
    let channel = |(sender, receiver): (MemberId, MemberId)| {
        let sends = facts.member(meta, sender).and_then(|own| own.sends.get(&meta[receiver].rank?));
        let receives = facts.member(meta, receiver).and_then(|own| own.receives.get(&meta[sender].rank?));
        Channel {
            evidence,
            sender,
            receiver,
            sends: sends.unwrap_or(&NO_TRANSFERS),
            receives: receives.unwrap_or(&NO_TRANSFERS),
        }
    };
    let mut channels: Vec<_> = pairs.into_iter().map(channel).collect();
    channels.sort_by_key(|it| (&meta[it.sender].communicator, meta[it.sender].rank, meta[it.receiver].rank));
    channels
}

impl<'a> Channel<'a> {
    fn has(&self, call: &RecentCall) -> bool {
        let meta = self.evidence.meta;
        match call.kind {
            CollectiveKind::Send => call.member == self.sender && call.peer == meta[self.receiver].rank,
            CollectiveKind::Recv => call.member == self.receiver && call.peer == meta[self.sender].rank,
            _ => false,
        }
    }

    /// Whether the first send on record is for the first receive, and none of either is missing since.
    pub fn began_level(&self) -> bool {
        let Evidence { meta, facts, situation, .. } = self.evidence;
        let ends = [self.sender, self.receiver].map(|member| meta[member].process);
        let Some(watched) = ends.iter().map(|&id| situation.of(id).coverage.probed).reduce(Option::max).flatten()
        else {
            return false;
        };
        ends.iter().all(|&id| {
            let stance = situation.of(id);
            let is_quiet = facts.activity(id).first.is_none_or(|first| first.since(watched.from) >= QUIET_NANOS);
            is_quiet && stance.coverage.probed.is_some() && stance.coverage.has_no_gap() && !stance.waited_at_first
        })
    }

    pub fn balance(&self) -> Option<Balance> {
        Some(Balance { sender: self.sender, receiver: self.receiver, surplus: self.surplus()? })
    }

    fn surplus(&self) -> Option<i64> {
        if self.began_level() {
            return Some(self.sends.count.wrapping_sub(self.receives.count) as i64);
        }
        let (sends, receives) = self.since_last_meeting()?;
        Some(sends as i64 - receives as i64)
    }

    /// The end that has made a call whose other half has not been made.
    pub fn waiting_end(&self) -> Option<MemberId> {
        match self.surplus() {
            Some(0) => None,
            Some(1..) => Some(self.sender),
            Some(_) => Some(self.receiver),
            None if self.has_more_pending(self.sender, self.receiver) == Some(true) => Some(self.sender),
            None if self.has_more_pending(self.receiver, self.sender) == Some(true) => Some(self.receiver),
            None => None,
        }
    }

    /// The sends and the receives since the last collective that both ends have entered. No transfer straddles one.
    pub fn since_last_meeting(&self) -> Option<(usize, usize)> {
        let meta = self.evidence.meta;
        let senders = self.recent(self.sender)?;
        let receivers = self.recent(self.receiver)?;
        let is_same = |one: &RecentCall, other: &RecentCall| {
            let communicator = &meta[one.member].communicator;
            one.seq == other.seq
                && one.kind == other.kind
                && communicator.is_some()
                && *communicator == meta[other.member].communicator
        };
        let meetings = senders.calls.iter().rev().filter(|call| call.seq.is_some() && call.peer.is_none());
        let (sent, received) = meetings
            .into_iter()
            .find_map(|one| Some((one, receivers.calls.iter().find(|other| is_same(one, other))?)))?;
        let count = |end: MemberId, recent: &Recent, since: UnixNanos| {
            let own = recent.calls.iter().filter(|call| call.start > since && call.member == end && self.has(call));
            self.is_watched(end, since).then(|| own.count())
        };
        Some((count(self.sender, senders, sent.start)?, count(self.receiver, receivers, received.start)?))
    }

    /// A call that began after the other end's device had finished everything can only be matched by a later one.
    fn has_more_pending(&self, own: MemberId, other: MemberId) -> Option<bool> {
        let meta = self.evidence.meta;
        let theirs = self.recent(other)?;
        let drain = theirs.drain.filter(|drain| self.is_watched(other, drain.from))?;
        let uncertainty = meta[meta[meta[own].process].host].clock.uncertainty_nanos.unwrap_or(0);
        let is_later = |call: &&RecentCall| self.has(call) && call.start > drain.to.plus(uncertainty);
        let later = self.recent(own)?.calls.iter().filter(is_later).count();
        Some(later > theirs.pending()?.filter(|call| self.has(call)).count())
    }

    fn recent(&self, end: MemberId) -> Option<&'a Recent> {
        let Evidence { meta, facts, job, .. } = self.evidence;
        // The calls of several ranks in one list say nothing of the order of each.
        facts.of(meta[end].process).recent.as_ref().filter(|_| !job.shares_process(job.owner(end)))
    }

    fn is_watched(&self, end: MemberId, since: UnixNanos) -> bool {
        let coverage = self.evidence.coverage(self.evidence.job.owner(end));
        coverage.probed.is_some_and(|probed| coverage.is_whole(Topic::Progress, Interval::new(since, probed.to)))
    }
}
