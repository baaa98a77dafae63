//! Below the host: how far the data of one member's collectives has got between its device and its peers.
//!
//! Data moves in steps. Both ends of a connection count them from the same start, so their counts can be compared.
//!
//! Recordings and agents store these as JSON: add fields with defaults, and never rename one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::CollectiveKind;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Connections {
    /// To its neighbours in each channel's ring and tree.
    pub hops: Vec<Hop>,
    /// What its process moves over the network: on each connection the running operation, or the last that was sent.
    pub operations: Vec<NetworkOperation>,
    /// It has sent to or received from a rank of its node, which no counter here shows.
    pub has_unseen_transfers: bool,
    /// The words of a block in which its device counts its collectives, where the job has that on. Only their change is used.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub device_counters: Vec<u64>,
}

/// One end of a connection. Ranks are those of the communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct End {
    /// The channels of a collective each carry a share of its data, and do not wait for each other.
    pub channel: u32,
    /// Whose end it is. A rank may have another of its node send for it.
    pub rank: u32,
    pub peer: u32,
    pub side: Side,
    /// Sends and receives have connections of their own.
    pub is_for_transfers: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    #[default]
    Send,
    Receive,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hop {
    pub end: End,
    pub medium: Medium,
    pub is_in_ring: bool,
    /// What the peer is to this rank in the channel's tree.
    pub kin: Option<Kin>,
    /// Over shared memory: the steps that the sender's device has written, and that the receiver's has read.
    pub tail: u64,
    pub head: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Medium {
    Network,
    SharedMemory,
    /// Its counters cannot be read, as NVLink's, which are in the devices' own memory.
    #[default]
    #[serde(other)]
    Hidden,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kin {
    Parent,
    Child,
}

/// The part of one collective or transfer that goes over one connection of the network.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkOperation {
    pub end: End,
    pub nic: Option<Arc<str>>,
    /// It rises with each of one rank's collectives. Ranks differ in it.
    pub number: u64,
    pub collective: Option<CollectiveKind>,
    pub pattern: Pattern,
    /// The device counts the steps that it writes. Under the protocols for small messages, it only flags the data.
    pub is_counted_by_device: bool,
    /// Its first step, and the one after its last. The counts below lie between the two.
    pub first: u64,
    pub limit: u64,
    /// The steps that there is room for.
    pub posted: u64,
    /// Of a receive: those that have come.
    pub received: u64,
    /// Those that were handed on: by a send to the network, and by a receive to the device.
    pub transmitted: u64,
    /// Those of them that the network or the device is done with. A socket is done once the kernel has the data.
    pub done: u64,
    /// Of a send: those that the device has written, where that can be read.
    pub written: Option<u64>,
    /// As this end alone sees it. It is for people: the rules go by both ends.
    pub waits_for: Option<Awaits>,
}

/// How a collective's data goes from rank to rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pattern {
    /// Every rank starts by sending to the next.
    Ring,
    /// Along the ring, from one rank to the one before it.
    Chain,
    /// Up to the root, and down again.
    Tree,
    Transfer,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Awaits {
    Device,
    /// For a receive, this takes in the network.
    Peer,
    Network,
}

impl End {
    pub fn opposite(self) -> Self {
        let side = if self.side == Side::Send { Side::Receive } else { Side::Send };
        Self { rank: self.peer, peer: self.rank, side, ..self }
    }

    pub fn sender(self) -> u32 {
        if self.side == Side::Send { self.rank } else { self.peer }
    }

    pub fn receiver(self) -> u32 {
        if self.side == Side::Send { self.peer } else { self.rank }
    }
}

impl NetworkOperation {
    pub fn is_running(&self) -> bool {
        self.done < self.limit
    }

    /// How far this rank's device has got with it.
    pub fn device_steps(&self) -> u64 {
        let reached = match self.end.side {
            Side::Send => self.transmitted.max(self.written.unwrap_or(0)),
            Side::Receive => self.done,
        };
        reached.saturating_sub(self.first)
    }

    /// Whether only the device can take it further: a receive has data for it, or a send has sent all that it gave.
    pub fn waits_for_device(&self) -> bool {
        match self.end.side {
            Side::Receive => self.is_counted_by_device && self.done < self.transmitted,
            Side::Send => {
                let is_drained = self.done == self.transmitted && self.written.is_some_and(|it| it <= self.transmitted);
                self.is_counted_by_device && is_drained && self.transmitted < self.posted
            }
        }
    }

    pub fn awaited(&self) -> Option<Awaits> {
        let is_on_the_way = match self.end.side {
            Side::Send => self.done < self.transmitted,
            Side::Receive => self.transmitted < self.received,
        };
        if self.waits_for_device() {
            Some(Awaits::Device)
        } else if is_on_the_way {
            Some(Awaits::Network)
        } else if self.end.side == Side::Send {
            (self.written > Some(self.transmitted)).then_some(Awaits::Peer)
        } else {
            (self.received < self.posted).then_some(Awaits::Peer)
        }
    }
}

impl Hop {
    /// Of a hop over shared memory, as [`NetworkOperation::waits_for_device`]. Small messages move only the head.
    pub fn waits_for_device(&self) -> bool {
        match self.end.side {
            Side::Receive => self.head < self.tail,
            Side::Send => self.head == self.tail,
        }
    }
}

impl Connections {
    pub fn crosses_network(&self) -> bool {
        self.hops.iter().any(|hop| hop.medium == Medium::Network) || !self.operations.is_empty()
    }

    pub fn running(&self) -> impl Iterator<Item = &NetworkOperation> + Clone {
        self.operations.iter().filter(|operation| operation.is_running())
    }

    /// A figure that changes whenever a step moves on one of these channels.
    pub fn progress(&self, is_wanted: impl Fn(u32) -> bool) -> u64 {
        let shared = self.hops.iter().filter(|hop| is_wanted(hop.end.channel)).flat_map(|hop| [hop.tail, hop.head]);
        let operations = self.running().filter(|it| is_wanted(it.end.channel));
        let network = operations.flat_map(|it| [it.received, it.transmitted, it.done, it.written.unwrap_or(0)]);
        shared.chain(network).chain(self.device_counters.iter().copied()).fold(0, u64::wrapping_add)
    }
}
