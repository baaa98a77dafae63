//! Pairs the sends that a rank remembers with the receives that its peer does.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::Past;
use crate::analysis::Evidence;
use crate::analysis::channels::Balance;
use crate::timeline::CollectiveKind::{Recv, Send};
use crate::timeline::MemberId;

/// Two members with a transfer between them that is not over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pair {
    pub sender: MemberId,
    pub receiver: MemberId,
}

/// The numbers, in each end's own history, of the first calls that are counted.
struct Start {
    sender: u64,
    receiver: u64,
}

pub fn open_pairs(evidence: &Evidence) -> BTreeSet<Pair> {
    let pair = |past: Past| {
        let peer = evidence.job.peer(past.member, past.operation.peer?)?;
        evidence.history(peer)?;
        Some(match past.operation.kind()? {
            Send => Pair { sender: past.member, receiver: peer },
            _ => Pair { sender: peer, receiver: past.member },
        })
    };
    evidence.job.ranks().flat_map(|rank| evidence.pending_calls(rank)).filter_map(pair).collect()
}

impl Pair {
    /// `None` unless both histories reach back to a moment at which the two were level.
    pub fn balance(self, evidence: &Evidence) -> Option<Balance> {
        let start = self.level_start(evidence)?;
        let sends = self.sends(evidence).filter(|past| past.call.number >= start.sender).count();
        let receives = self.receives(evidence).filter(|past| past.call.number >= start.receiver).count();
        Some(Balance { sender: self.sender, receiver: self.receiver, surplus: sends as i64 - receives as i64 })
    }

    /// The end whose unfinished call has no other half.
    ///
    /// A small send can end before its receive starts. So without a balance, a receive that stands alone says that its
    /// sender is behind only if the sender does not wait itself.
    pub fn waiting_end(self, evidence: &Evidence, sender_waits: bool) -> Option<MemberId> {
        let sends = self.sends(evidence).filter(|past| past.call.state.is_pending()).count();
        let receives = self.receives(evidence).filter(|past| past.call.state.is_pending()).count();
        match self.balance(evidence).map(|balance| balance.surplus) {
            Some(1..) if sends > 0 => Some(self.sender),
            Some(..=-1) if receives > 0 => Some(self.receiver),
            None if sends > receives => Some(self.sender),
            None if receives > sends && !sender_waits => Some(self.receiver),
            _ => None,
        }
    }

    fn sends<'a>(self, evidence: &Evidence<'a>) -> impl Iterator<Item = Past<'a>> {
        let peer = evidence.meta[self.receiver].rank;
        evidence
            .past_calls(self.sender)
            .filter(move |it| it.operation.peer == peer && it.operation.kind() == Some(Send))
    }

    fn receives<'a>(self, evidence: &Evidence<'a>) -> impl Iterator<Item = Past<'a>> {
        let peer = evidence.meta[self.sender].rank;
        evidence
            .past_calls(self.receiver)
            .filter(move |it| it.operation.peer == peer && it.operation.kind() == Some(Recv))
    }

    /// The group's first call, or else the last collective that both have completed. No transfer straddles one.
    fn level_start(self, evidence: &Evidence) -> Option<Start> {
        if evidence.history(self.sender)?.is_whole && evidence.history(self.receiver)?.is_whole {
            return Some(Start { sender: 0, receiver: 0 });
        }
        let senders = completed_collectives(evidence, self.sender);
        let receivers = completed_collectives(evidence, self.receiver);
        let common = senders.iter().filter_map(|(key, &sender)| Some(Start { sender, receiver: *receivers.get(key)? }));
        common.max_by_key(|start| start.sender)
    }
}

/// By communicator and `Seq`, the numbers of the collectives in the same recorder as this member's calls.
fn completed_collectives<'a>(evidence: &Evidence<'a>, end: MemberId) -> HashMap<(&'a str, u64), u64> {
    let meta = evidence.meta;
    let own = evidence.job.members_of(evidence.job.owner(end)).iter();
    let calls = own.filter(|&&it| meta[it].library == meta[end].library).flat_map(|&it| evidence.past_calls(it));
    let keyed = |past: Past| Some(((meta[past.member].communicator.as_deref()?, past.call.seq?), past.call.number));
    calls.filter(|past| !past.call.state.is_pending()).filter_map(keyed).collect()
}
