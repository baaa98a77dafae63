//! Pairs each rank's sends with its peer's receives.

use foldhash::HashMap;

use super::Facts;
use super::rank::Transfers;
use crate::timeline::{MemberId, Metadata};

/// All that one member sent to another, where both ends are on record.
pub struct Channel<'a> {
    pub sender: MemberId,
    pub receiver: MemberId,
    pub sends: &'a Transfers,
    pub receives: &'a Transfers,
}

/// Finds a member by its communicator and its rank there.
pub struct Peers<'a> {
    meta: &'a Metadata,
    members: HashMap<(&'a str, u32), MemberId>,
}

impl<'a> Peers<'a> {
    pub fn new(meta: &'a Metadata) -> Self {
        let place = |id: MemberId| Some(((meta[id].communicator.as_deref()?, meta[id].rank?), id));
        Self { meta, members: meta.member_ids().filter_map(place).collect() }
    }

    /// The member with this rank in the communicator of `own`.
    pub fn of(&self, own: MemberId, rank: u32) -> Option<MemberId> {
        self.members.get(&(self.meta[own].communicator.as_deref()?, rank)).copied()
    }
}

pub fn channels<'a>(meta: &Metadata, facts: &'a Facts) -> Vec<Channel<'a>> {
    let peers = Peers::new(meta);
    let mut channels = Vec::new();
    for (sender, own) in facts.members() {
        for (&peer, sends) in &own.sends {
            if let Some(receiver) = peers.of(sender, peer)
                && let Some(theirs) = facts.member(meta, receiver)
                && let Some(receives) = meta[sender].rank.and_then(|rank| theirs.receives.get(&rank))
            {
                channels.push(Channel { sender, receiver, sends, receives });
            }
        }
    }
    channels.sort_by_key(|it| (&meta[it.sender].communicator, meta[it.sender].rank, meta[it.receiver].rank));
    channels
}
