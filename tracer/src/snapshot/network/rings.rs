//! Adds up, from one sample to the next, whom a member's rings wait for.

use std::collections::BTreeMap;

use crate::timeline::connections::{Connections, Hop, Medium, NetworkOperation, Pattern, Side};
use crate::timeline::network::Watch;

/// A broadcast shifts a rank's lead for good, so the least one is remembered for only one or two of these.
const LEAD_MEMORY_NANOS: u64 = 500_000_000;

#[derive(Default)]
pub struct Rings {
    pub watch: Watch,
    channels: BTreeMap<u32, Channel>,
    /// How long the hold that goes on has lasted.
    hold_nanos: u64,
}

#[derive(Default)]
struct Channel {
    /// How far it had got at the last sample.
    progress: Option<u64>,
    /// The least by which the steps written have led those read, lately and before that. A rank starts a ring by
    /// writing, so that is its lead between two collectives.
    least_leads: [Option<i64>; 2],
    lead_age_nanos: u64,
}

/// Where one channel's ring stands at this rank. See [`Watch`].
#[derive(Clone, Copy, Default)]
struct Position {
    is_held: bool,
    is_waiting: bool,
    is_blocked: bool,
}

/// A ring's input or output.
struct Port<'a> {
    hop: &'a Hop,
    operation: Option<&'a NetworkOperation>,
}

impl Rings {
    /// `nanos` have passed since the last sample. Says whether a step has moved.
    pub fn see(&mut self, connections: &Connections, nanos: u64) -> bool {
        let mut has_moved = false;
        let mut is_held = false;
        let mut still = Position::default();
        for hops in connections.hops.chunk_by(|a, b| a.end.channel == b.end.channel) {
            let number = hops[0].end.channel;
            let channel = self.channels.entry(number).or_default();
            let progress = Some(connections.progress(|own| own == number));
            let is_still = std::mem::replace(&mut channel.progress, progress) == progress;
            has_moved |= !is_still;

            let Some(input) = Port::of(connections, hops, Side::Receive) else { continue };
            let Some(output) = Port::of(connections, hops, Side::Send) else { continue };
            let hidden = [input.hop, output.hop].into_iter().filter(|hop| hop.medium == Medium::Hidden);
            self.watch.hidden_peers.extend(hidden.map(|hop| hop.end.peer));
            self.watch.sends_to_network |= output.operation.is_some();
            let position = channel.position(&input, &output, nanos);
            is_held |= position.is_held;
            if is_still {
                still.is_held |= position.is_held;
                still.is_waiting |= position.is_waiting;
                still.is_blocked |= position.is_blocked;
            }
        }
        // More data may come while the device stands still.
        if !is_held {
            self.hold_nanos = 0;
        }
        self.count(still, nanos);
        has_moved
    }

    fn count(&mut self, position: Position, nanos: u64) {
        let watch = &mut self.watch;
        watch.sampled_nanos += nanos;
        if position.is_held {
            watch.held_nanos += nanos;
            watch.holds += u64::from(self.hold_nanos == 0);
            self.hold_nanos += nanos;
            watch.longest_hold_nanos = watch.longest_hold_nanos.max(self.hold_nanos);
        } else if position.is_waiting {
            watch.waited_nanos += nanos;
        }
        if position.is_blocked {
            watch.blocked_nanos += nanos;
        }
    }
}

impl Channel {
    fn position(&mut self, input: &Port, output: &Port, nanos: u64) -> Position {
        let has_sent = output.operation.is_some_and(|it| it.device_steps() > 0);
        // Inside a collective, data also waits for a device that only takes its time over each step.
        let is_before_start = match output.hop.medium {
            Medium::Network => !has_sent,
            Medium::SharedMemory => {
                self.is_at_least_lead(input, output, nanos) && input.operation.is_none_or(|it| it.device_steps() == 0)
            }
            // The rank that has not started may be any that comes after it in the node.
            Medium::Hidden => true,
        };
        let has_room = output.waits_for_device() == Some(true) || output.hop.medium == Medium::Hidden;
        Position {
            is_held: is_before_start && has_room && input.waits_for_device() == Some(true),
            is_waiting: has_sent,
            is_blocked: output.waits_for_device() == Some(false),
        }
    }

    fn is_at_least_lead(&mut self, input: &Port, output: &Port, nanos: u64) -> bool {
        let read = match input.hop.medium {
            Medium::SharedMemory => Some(input.hop.head),
            _ => input.operation.map(|operation| operation.done),
        };
        let Some(read) = read else { return false };
        let lead = output.hop.tail.wrapping_sub(read) as i64;
        self.lead_age_nanos += nanos;
        if self.lead_age_nanos >= LEAD_MEMORY_NANOS {
            self.lead_age_nanos = 0;
            self.least_leads = [None, self.least_leads[0]];
        }
        self.least_leads[0] = Some(self.least_leads[0].map_or(lead, |least| least.min(lead)));
        self.least_leads.into_iter().flatten().all(|least| lead <= least)
    }
}

impl<'a> Port<'a> {
    fn of(connections: &'a Connections, hops: &'a [Hop], side: Side) -> Option<Self> {
        let hop = hops.iter().find(|hop| hop.is_in_ring && hop.end.side == side)?;
        Some(Self { hop, operation: connections.running().find(|it| it.end == hop.end && it.pattern == Pattern::Ring) })
    }

    /// `None` where that cannot be told.
    fn waits_for_device(&self) -> Option<bool> {
        match self.hop.medium {
            Medium::Network => self.operation.filter(|it| it.is_counted_by_device).map(|it| it.waits_for_device()),
            Medium::SharedMemory => (self.hop.head <= self.hop.tail).then(|| self.hop.waits_for_device()),
            Medium::Hidden => None,
        }
    }
}
