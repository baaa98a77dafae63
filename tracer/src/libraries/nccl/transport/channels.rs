//! A communicator's neighbours in each channel's ring and tree, and what connects it to each.

use super::{TABLE_BYTES, Transports, offset};
use crate::libraries::communicators::Identity;
use crate::target::memory::Memory;
use crate::target::process::Process;
use crate::timeline::connections::{End, Hop, Kin, Medium, Side};

/// A sender is at most this many steps ahead of its receiver.
pub const WINDOW: u64 = 8;
/// The ranks of one node are taken to lie within this many of each other.
const NEARBY_RANKS: u32 = 16;

/// A hop, and where its counters are.
pub struct Route {
    hop: Hop,
    tail: u64,
    head: u64,
}

impl Route {
    pub fn read(&self, memory: &mut Memory) -> Hop {
        if self.hop.medium != Medium::SharedMemory {
            return self.hop;
        }
        // The head is read last, so a step that moves in between is not seen as one that waits.
        match (memory.peek::<u64>(self.tail), memory.peek::<u64>(self.head)) {
            (Some(tail), Some(head)) if tail.saturating_sub(head) <= WINDOW => Hop { tail, head, ..self.hop },
            _ => Hop { medium: Medium::Hidden, ..self.hop },
        }
    }
}

struct Channel<'a> {
    transports: &'a Transports,
    process: &'a Process,
    identity: Identity,
    number: u32,
    address: u64,
    peers: u64,
}

fn channels<'a>(
    transports: &'a Transports,
    process: &'a Process,
    identity: Identity,
) -> impl Iterator<Item = Channel<'a>> {
    let layout = transports.layout.channel;
    (0..transports.layout.max_channels()).map_while(move |number| {
        let address = offset(identity.address, layout.first).wrapping_add(u64::from(layout.stride) * u64::from(number));
        let peers = process.peek(address).filter(|&peers| peers != 0)?;
        Some(Channel { transports, process, identity, number, address, peers })
    })
}

/// Those that have been connected, which a ring or a tree may be only as it is first used.
pub fn routes(transports: &Transports, process: &Process, identity: Identity) -> Vec<Route> {
    channels(transports, process, identity).filter_map(|channel| channel.routes()).flatten().collect()
}

pub fn has_unseen_transfers(transports: &Transports, process: &Process, identity: Identity) -> bool {
    let nearby = identity.rank.saturating_sub(NEARBY_RANKS)..identity.size.min(identity.rank + NEARBY_RANKS + 1);
    for channel in channels(transports, process, identity) {
        for connectors in nearby.clone().filter_map(|peer| channel.connectors(peer)) {
            let medium = |side| channel.medium(channel.connector(connectors, side, true));
            if [Side::Send, Side::Receive].into_iter().filter_map(medium).any(|medium| medium != Medium::Network) {
                return true;
            }
        }
    }
    false
}

impl Channel<'_> {
    fn routes(&self) -> Option<Vec<Route>> {
        let layout = &self.transports.layout;
        let [previous, next]: [u32; 2] = self.process.peek(offset(self.address, layout.channel.previous))?;
        let tree: [u32; 4] = self.process.peek(offset(self.address, layout.channel.parent))?;
        let mut wanted = vec![(previous, Side::Receive), (next, Side::Send)];
        wanted.extend(tree.into_iter().flat_map(|peer| [(peer, Side::Receive), (peer, Side::Send)]));
        wanted.sort_unstable();
        wanted.dedup();

        let mut routes = Vec::new();
        for (peer, side) in wanted {
            let Some(connectors) = self.connectors(peer) else { continue };
            let connector = self.connector(connectors, side, false);
            let Some(medium) = self.medium(connector) else { continue };
            let [tail, head] = self.process.peek(offset(connector, layout.connector.tail))?;
            let hop = Hop {
                end: End { channel: self.number, rank: self.identity.rank, peer, side, is_for_transfers: false },
                medium,
                is_in_ring: peer == if side == Side::Send { next } else { previous },
                kin: tree.iter().position(|&kin| kin == peer).map(|at| if at == 0 { Kin::Parent } else { Kin::Child }),
                ..Hop::default()
            };
            routes.push(Route { hop, tail, head });
        }
        Some(routes)
    }

    /// A neighbour that is not there is -1.
    fn connectors(&self, peer: u32) -> Option<u64> {
        let is_other = peer < self.identity.size && peer != self.identity.rank;
        is_other.then(|| self.process.peek(self.peers.wrapping_add(8 * u64::from(peer))))?
    }

    fn connector(&self, connectors: u64, side: Side, is_for_transfers: bool) -> u64 {
        let index = 2 * u32::from(side == Side::Receive) + u32::from(is_for_transfers);
        offset(connectors, index * self.transports.layout.connector.size)
    }

    /// `None` if it is not connected.
    fn medium(&self, connector: u64) -> Option<Medium> {
        let transport: u64 = self.process.peek(offset(connector, self.transports.layout.connector.transport))?;
        let holding = self.transports.tables.iter().filter(|(table, _)| transport.wrapping_sub(*table) < TABLE_BYTES);
        let nearest = holding.max_by_key(|(table, _)| *table);
        (transport != 0).then(|| nearest.map_or(Medium::Hidden, |&(_, medium)| medium))
    }
}
