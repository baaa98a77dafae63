//! Turns what samples showed of a member's connections into items.

use crate::libraries;
use crate::libraries::communicators::Identity;
use crate::libraries::decode::{OWN, Output};
use crate::recording::{NetworkRecord, Timed};
use crate::timeline::connections::{End, Side};
use crate::timeline::network::Network;
use crate::timeline::{Body, Collective, HostClock, Item, Timing, Value};

pub fn add(record: NetworkRecord, clock: &HostClock, output: &mut Output) {
    let NetworkRecord { address, id, rank, size, .. } = record;
    let Some(library) = libraries::comm_library(&record.library) else { return };
    let member =
        output.communicators.member(&mut output.builder.meta, OWN, Identity { library, address, id, rank, size });
    // The same few digits that a communicator's name starts with.
    let lanes = format!("network {:04x}", id.unwrap_or(0) >> 48);

    let track = output.named_track(lanes.clone());
    for Timed { from, to, what } in record.collectives {
        let name = output.text(what.kind.name());
        let mut item = Item::new(track, clock.unix(from), clock.unix(to), name, Body::Function);
        output.arg(&mut item, "sampling error (us)", Some(Value::Float(what.error_nanos as f64 / 1e3)));
        let plain = Collective::new(output.text(library.name), what.kind, Timing::Network);
        let collective = Collective { member: Some(member), ticket: Some(what.number as u32), ..plain };
        output.push_network_span(member, collective, item);
    }
    for Timed { from, to, what } in record.legs {
        let track = output.named_track(format!("{lanes}, {}", lane_of(what.end)));
        let name = output.text(if what.end.side == Side::Send { "sending" } else { "receiving" });
        let body = Body::Network(Box::new(Network::Leg(member, what, clock.unix(from))));
        output.push(Item::new(track, clock.unix(from), clock.unix(to), name, body));
    }
    let track = output.named_track(format!("{lanes}, sampled"));
    let name = output.text("sampled");
    let body = Body::Network(Box::new(Network::Watch(member, record.watch)));
    output.push(Item::new(track, clock.unix(record.from), clock.unix(record.to), name, body));
}

fn lane_of(end: End) -> String {
    let transfers = if end.is_for_transfers { ", transfers" } else { "" };
    format!("channel {:02}, {} to {}{transfers}", end.channel, end.sender(), end.receiver())
}
