//! The operations of the proxy: the thread that moves data between a device and the network.
//!
//! It keeps a list with one running operation for each connection. The list changes as it is read, so every value is
//! checked, and a part that fails is left out.

use std::sync::Arc;

use super::channels::WINDOW;
use super::{Reader, offset};
use crate::libraries::nccl::COUNTED;
use crate::target::memory::Memory;
use crate::target::process::Process;
use crate::timeline::CollectiveKind;
use crate::timeline::connections::{End, NetworkOperation, Pattern, Side};

/// Far more than a rank has connections at work. It also ends the walk of a list that has a loop.
const MAX_PARTS: usize = 2048;
/// The operations that ended last are at the head of the free list.
const MAX_FINISHED: usize = 128;
const NETWORK_TRANSPORT: u32 = 2;
pub const SIMPLE_PROTOCOL: u8 = 2;
const FINISHED: u32 = 0;
/// Until then, an operation has the counts of the last one that used its memory.
pub const IN_PROGRESS: u32 = 2;

/// What stays the same of a connection.
#[derive(Clone)]
pub struct ProxyEnd {
    side: Side,
    rank: u32,
    peer: u32,
    nic: Option<Arc<str>>,
    /// Where the device counts the steps that it has written.
    tail: u64,
}

struct Header {
    address: u64,
    part_count: u32,
    number: u64,
    pattern: u8,
    function: u8,
    protocol: u8,
    state: u32,
    next: u64,
}

impl Header {
    fn is_transfer(&self) -> bool {
        self.number & 1 == 1
    }

    /// The first values of `ncclPattern_t` have been the same since it was made. Those after them have not.
    fn pattern(&self) -> Pattern {
        match self.pattern {
            _ if self.is_transfer() => Pattern::Transfer,
            0 | 1 => Pattern::Ring,
            2 | 3 => Pattern::Chain,
            6 => Pattern::Tree,
            _ => Pattern::Other,
        }
    }

    fn collective(&self, side: Side) -> Option<CollectiveKind> {
        match side {
            _ if !self.is_transfer() => COUNTED.get(usize::from(self.function)).copied(),
            Side::Send => Some(CollectiveKind::Send),
            Side::Receive => Some(CollectiveKind::Recv),
        }
    }
}

impl Reader {
    /// `None` if the list cannot be followed to its end.
    pub(super) fn add_running(&mut self, memory: &mut Memory, into: &mut Vec<NetworkOperation>) -> Option<()> {
        let mut address = memory.peek(offset(self.proxy, self.transports.layout.active))?;
        let mut budget = MAX_PARTS;
        while address != 0 {
            let header = self.header(memory, address)?;
            budget = budget.checked_sub(header.part_count as usize)?;
            if header.state == IN_PROGRESS {
                into.extend((0..header.part_count).filter_map(|index| self.part(memory, &header, index)));
            }
            address = header.next;
        }
        Some(())
    }

    /// A socket's send is over once the kernel has the data, which may then be lost. Only such a send shows that.
    pub(super) fn add_last_sends(&mut self, memory: &mut Memory, into: &mut Vec<NetworkOperation>) {
        let mut address = memory.peek(offset(self.proxy, self.transports.layout.active + 8)).unwrap_or(0);
        for _ in 0..MAX_FINISHED {
            let Some(header) = self.header(memory, address).filter(|header| header.state == FINISHED) else { return };
            for part in (0..header.part_count).filter_map(|index| self.part(memory, &header, index)) {
                if part.end.side == Side::Send && !part.is_running() && into.iter().all(|known| known.end != part.end) {
                    into.push(part);
                }
            }
            address = header.next;
        }
    }

    fn header(&self, memory: &mut Memory, address: u64) -> Option<Header> {
        let layout = self.transports.layout.operation;
        let start = layout.part_count;
        let fields = memory.read(offset(address, start), (layout.next + 8 - start) as usize)?;
        let header = Header {
            address,
            part_count: fields.at(0)?,
            number: fields.at(layout.number - start)?,
            pattern: fields.at(layout.pattern - start)?,
            function: fields.at(layout.pattern + 1 - start)?,
            protocol: fields.at(layout.protocol - start)?,
            state: fields.at(layout.state - start)?,
            next: fields.at(layout.next - start)?,
        };
        (1..=self.transports.layout.max_channels()).contains(&header.part_count).then_some(header)
    }

    fn part(&mut self, memory: &mut Memory, header: &Header, index: u32) -> Option<NetworkOperation> {
        let layout = self.transports.layout.part;
        let fields = memory.read(offset(header.address, index * layout.stride), layout.base as usize + 48)?;
        let connection = fields.at(0)?;
        let [channel, steps]: [u32; 2] = fields.at(layout.channel)?;
        let [first, posted, received, _flushed, transmitted, done]: [u64; 6] = fields.at(layout.base)?;
        let ProxyEnd { side, rank, peer, nic, tail } = self.end(memory.process, connection)?;
        // A send never sets this count.
        let received = if side == Side::Send { transmitted } else { received };
        let limit = first.checked_add(steps.into())?;
        let is_in_order = [done, transmitted, received, posted, steps.into()].is_sorted();
        if !is_in_order || channel >= self.transports.layout.max_channels() {
            return None;
        }
        let is_counted_by_device = header.protocol == SIMPLE_PROTOCOL;
        let written = if side == Side::Send && is_counted_by_device { memory.peek::<u64>(tail) } else { None };
        Some(NetworkOperation {
            end: End { channel, rank, peer, side, is_for_transfers: header.is_transfer() },
            nic,
            number: header.number >> 1,
            collective: header.collective(side),
            pattern: header.pattern(),
            is_counted_by_device,
            first,
            limit,
            posted: first + posted,
            received: first + received,
            transmitted: first + transmitted,
            done: first + done,
            written: written
                .filter(|tail| tail.saturating_sub(first + done) <= WINDOW)
                .map(|it| it.clamp(first, limit)),
            waits_for: None,
        })
    }

    fn end(&mut self, process: &Process, connection: u64) -> Option<ProxyEnd> {
        if !self.ends.contains_key(&connection) && self.ends.len() < MAX_PARTS {
            let end = self.read_end(process, connection);
            self.ends.insert(connection, end);
        }
        self.ends.get(&connection)?.clone()
    }

    fn read_end(&self, process: &Process, connection: u64) -> Option<ProxyEnd> {
        let layout = &self.transports.layout;
        let (side, fields) = match process.peek::<[u32; 2]>(connection)? {
            [1, NETWORK_TRANSPORT] => (Side::Send, layout.send),
            [0, NETWORK_TRANSPORT] => (Side::Receive, layout.receive),
            _ => return None,
        };
        let resources = process.peek(offset(connection, layout.resources))?;
        let [rank, _local_rank, peer]: [u32; 3] = process.peek(offset(resources, fields.rank))?;
        let nic = || {
            let plugin = process.peek(offset(self.proxy, layout.plugin?))?;
            self.transports.nics.name(process, plugin, process.peek(offset(resources, fields.nic?))?)
        };
        let tail = process.peek(offset(resources, fields.rank - 8))?;
        (rank != peer && rank.max(peer) < self.identity.size).then(|| ProxyEnd { side, rank, peer, nic: nic(), tail })
    }
}
