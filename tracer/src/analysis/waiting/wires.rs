//! The waits below the host, in one communicator that stands still: which end of each connection waits for which.
//!
//! A device that has the data it needs, and room for what it makes of that, waits for no one. Nor does a link that has
//! been given a step for which there is room at its far end. Those are the sinks; every other end waits for one of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::timeline::connections::{Connections, End, Hop, Kin, Medium, NetworkOperation, Pattern, Side};

/// A rank of a ring is at most this many steps ahead of the one before it.
const MAX_LEAD: u64 = 8;

#[derive(Default)]
pub struct Wires<'a> {
    /// Those whose connections are known, by their rank in the communicator.
    ranks: BTreeSet<u32>,
    hops: BTreeMap<End, &'a Hop>,
    operations: BTreeMap<End, &'a NetworkOperation>,
    /// All the job's processes are known, so a send that none of them has is not in another rank's process either.
    pub is_whole: bool,
}

/// Ranks that could go on and do not. There are several where the hops between them are hidden.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holder {
    pub ranks: BTreeSet<u32>,
    /// Its device is known to be inside the operation. Otherwise it may be busy with an earlier one.
    pub has_started: bool,
    /// Its host is known to have enqueued the operation.
    pub is_enqueued: bool,
    pub transfer: Option<End>,
}

/// Ranks of one channel that hidden hops join, with the hops that lead in and out.
struct Segment<'a> {
    ranks: BTreeSet<u32>,
    hops: Vec<&'a Hop>,
}

impl<'a> Wires<'a> {
    pub fn add(&mut self, rank: u32, connections: &'a Connections) {
        self.ranks.insert(rank);
        self.hops.extend(connections.hops.iter().map(|hop| (hop.end, hop)));
        self.operations.extend(connections.operations.iter().map(|operation| (operation.end, operation)));
    }

    pub fn running(&self) -> impl Iterator<Item = &'a NetworkOperation> + Clone {
        self.operations.values().copied().filter(|operation| operation.is_running())
    }

    pub fn is_all_hidden(&self) -> bool {
        !self.hops.is_empty() && self.hops.values().all(|hop| hop.medium == Medium::Hidden)
    }

    /// The send and the receive of each connection whose steps do not arrive.
    pub fn dead_links(&self) -> Vec<[&'a NetworkOperation; 2]> {
        let awaiting = || self.running().filter(|it| it.end.side == Side::Receive && it.received < it.posted);
        let mut links = Vec::new();
        for receive in awaiting() {
            let Some(send) = self.lost_send(receive) else { continue };
            // The receives of one group may be one request, which ends only when all its senders have sent.
            let is_fellow = |it: &&NetworkOperation| {
                it.end.is_for_transfers
                    && it.number == receive.number
                    && End { peer: receive.end.peer, ..it.end } == receive.end
            };
            if !receive.end.is_for_transfers || awaiting().filter(is_fellow).all(|it| self.lost_send(it).is_some()) {
                links.push([send, receive]);
            }
        }
        links
    }

    fn lost_send(&self, receive: &NetworkOperation) -> Option<&'a NetworkOperation> {
        let send = *self.operations.get(&receive.end.opposite())?;
        // A sender may need word from the receiver first, which is lost in the same way.
        let is_refused = send.first == receive.first
            && send.written > Some(send.transmitted)
            && send.transmitted < send.posted.min(receive.posted);
        (send.transmitted > receive.received || is_refused).then_some(send)
    }

    pub fn holders(&self) -> Vec<Holder> {
        let mut holders = Vec::new();
        let mut taken = BTreeSet::new();
        for end in self.hops.keys() {
            if !taken.contains(&(end.channel, end.rank)) {
                let segment = self.segment(end.channel, end.rank);
                taken.extend(segment.ranks.iter().map(|&rank| (end.channel, rank)));
                holders.extend(self.holder(segment));
            }
        }
        for transfer in self.running().filter(|it| it.end.is_for_transfers && it.waits_for_device()) {
            holders.push(Holder {
                ranks: [transfer.end.rank].into(),
                has_started: transfer.device_steps() > 0,
                is_enqueued: true,
                transfer: Some(transfer.end),
            });
        }
        holders
    }

    fn hops_of(&self, channel: u32, rank: u32) -> impl Iterator<Item = &'a Hop> {
        let from = self.hops.range(End { channel, rank, ..End::default() }..).map(|(_, hop)| *hop);
        from.take_while(move |hop| hop.end.channel == channel && hop.end.rank == rank)
    }

    fn segment(&self, channel: u32, first: u32) -> Segment<'a> {
        // Small messages leave the tail behind, and then it does not tell whether anything waits to be read.
        let is_hidden = |hop: &&Hop| hop.medium == Medium::Hidden || hop.head > hop.tail;
        let mut ranks = BTreeSet::from([first]);
        let mut pending = vec![first];
        while let Some(rank) = pending.pop() {
            let peers = self.hops_of(channel, rank).filter(is_hidden).map(|hop| hop.end.peer);
            pending.extend(peers.filter(|&peer| ranks.insert(peer)));
        }
        let all = ranks.iter().flat_map(|&rank| self.hops_of(channel, rank));
        // Two ranks of one segment may also be joined by the network, which then leads both out of it and in.
        let hops = all.filter(|hop| hop.medium == Medium::Network || !ranks.contains(&hop.end.peer)).collect();
        Segment { ranks, hops }
    }

    fn holder(&self, segment: Segment) -> Option<Holder> {
        let operations: Vec<_> = segment.hops.iter().filter_map(|hop| self.running_on(hop)).collect();
        // A host may have enqueued later collectives, which already run on the connections that this one does not use.
        let is_oldest = |own: &&&NetworkOperation| {
            operations.iter().all(|other| other.end.rank != own.end.rank || other.number >= own.number)
        };
        let oldest: Vec<_> = operations.iter().filter(is_oldest).collect();
        let pattern = oldest.first().map(|operation| operation.pattern);
        let holds = match pattern {
            _ if !segment.ranks.is_subset(&self.ranks) || oldest.iter().any(|it| Some(it.pattern) != pattern) => false,
            Some(Pattern::Ring | Pattern::Chain) => self.holds_ring(&segment),
            Some(Pattern::Tree) => self.holds_tree(&segment),
            Some(Pattern::Transfer | Pattern::Other) => false,
            None => {
                let on = |side| segment.hops.iter().filter(move |hop| hop.end.side == side);
                on(Side::Receive).any(|hop| self.waits_for_device(hop))
                    && on(Side::Send).all(|hop| self.waits_for_device(hop))
            }
        };
        let hidden_hops = segment.ranks.len() as u64 - 1;
        let has_started = |operation: &&NetworkOperation| match operation.end.side {
            Side::Send => operation.device_steps() > MAX_LEAD * hidden_hops,
            Side::Receive => operation.device_steps() > 0 && hidden_hops == 0,
        };
        holds.then(|| Holder {
            has_started: operations.iter().any(has_started),
            is_enqueued: hidden_hops == 0 && pattern.is_some(),
            ranks: segment.ranks,
            transfer: None,
        })
    }

    fn running_on(&self, hop: &Hop) -> Option<&'a NetworkOperation> {
        self.operations.get(&hop.end).copied().filter(|operation| operation.is_running())
    }

    /// Whether an input has data for the device, or an output has taken all that the device gave it.
    fn waits_for_device(&self, hop: &Hop) -> bool {
        match (hop.medium, self.running_on(hop)) {
            (Medium::Network, Some(operation)) => operation.waits_for_device(),
            (Medium::Network, None) => hop.end.side == Side::Send && self.is_whole,
            (Medium::SharedMemory, _) => hop.waits_for_device(),
            (Medium::Hidden, _) => false,
        }
    }

    /// Whether a send has steps left that need nothing from this input, since that is idle or on a later collective.
    fn needs_no_input(&self, output: &Hop, input: &Hop) -> bool {
        let Some(send) = self.running_on(output) else { return false };
        let is_own_and_seen = input.medium == Medium::Network && input.end.rank == output.end.rank;
        is_own_and_seen && self.running_on(input).is_none_or(|receive| receive.number > send.number)
    }

    fn holds_ring(&self, segment: &Segment) -> bool {
        let hop = |side| segment.hops.iter().find(|hop| hop.is_in_ring && hop.end.side == side);
        let (Some(input), Some(output)) = (hop(Side::Receive), hop(Side::Send)) else { return false };
        self.waits_for_device(output) && (self.waits_for_device(input) || self.needs_no_input(output, input))
    }

    fn holds_tree(&self, segment: &Segment) -> bool {
        let hops = |kin, side| segment.hops.iter().filter(move |hop| hop.kin == Some(kin) && hop.end.side == side);
        let are_ready = |kin, side| hops(kin, side).all(|hop| self.waits_for_device(hop));
        let number = |side| Some(self.running_on(hops(Kin::Parent, side).next()?)?.number);
        let has_children = hops(Kin::Child, Side::Receive).next().is_some();
        let has_parent = hops(Kin::Parent, Side::Send).next().is_some();
        // A leaf that has sent its share is on the next collective there, and waits for this one to come down.
        let has_own_share = number(Side::Send).is_some() && number(Side::Send) == number(Side::Receive);
        let has_data_for_parent = if has_children { are_ready(Kin::Child, Side::Receive) } else { has_own_share };
        let can_go_up = has_data_for_parent && are_ready(if has_parent { Kin::Parent } else { Kin::Child }, Side::Send);
        can_go_up || has_parent && are_ready(Kin::Parent, Side::Receive) && are_ready(Kin::Child, Side::Send)
    }
}

#[cfg(test)]
mod tests;
