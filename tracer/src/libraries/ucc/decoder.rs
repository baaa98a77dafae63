//! Pairs each post with its completion.

use foldhash::HashMap;

use super::arguments::{self, Arguments};
use super::{COMMS, RANK, REQUEST, SEQ, SIZE, STATUS, TEAM};
use super::{EVENT, FAILED, ID, MAP_ARRAY, MAP_FIRST, MAP_HEAD, MAP_SECOND, MAP_SIZE, MAP_TYPE};
use crate::libraries::communicators::Identity;
use crate::libraries::decode::{Call, Context, Decoder, Event, OWN, Output};
use crate::libraries::digest::Digest;
use crate::libraries::owner;
use crate::timeline::{Body, CallRole, Ending, Item, UnixNanos, Value};

/// The status of a request that has never been posted.
const INITIALIZED: u32 = 2;
/// Far more than any job has in flight, so only requests whose end goes unseen reach it.
const MAX_IN_FLIGHT: usize = 1 << 16;

#[derive(Default)]
pub struct Requests {
    in_flight: HashMap<u64, Item>,
}

fn identity(event: &Event) -> Option<Identity> {
    let (address, rank, size) = (event.u64(TEAM)?, event.u32(RANK)?, event.u32(SIZE)?);
    (rank < size).then_some(Identity { library: &COMMS, address, id: event.u64(ID), rank, size })
}

/// A digest of the team's first members, where its map lists them rather than calls back for them.
fn fingerprint(post: &Event, size: u32) -> Option<u64> {
    const FULL: u32 = 1;
    const STRIDED: u32 = 2;
    let (first, second) = (post.u64(MAP_FIRST)?, post.u64(MAP_SECOND)?);
    let members: Vec<u64> = match post.u32(MAP_TYPE).filter(|_| post.u64(MAP_SIZE) == Some(size.into()))? {
        FULL => (0..4).collect(),
        STRIDED => (0..4).map(|rank| first.wrapping_add(second.wrapping_mul(rank))).collect(),
        MAP_ARRAY if second == 4 => post.array(MAP_HEAD, false)?,
        _ => return None,
    };
    Some(members.into_iter().take(size as usize).fold(Digest::new(), Digest::number).finish())
}

impl Requests {
    fn post(&mut self, call: &Call, context: &mut Context) {
        let post = &call.entry;
        let team = identity(post);
        let member = team.map(|team| context.member(team));
        let place = team.map(|team| (team.rank, team.size));
        let mut item = match arguments::decode(call, place, context.output) {
            Some(Arguments { name, mut collective, has_active_set, is_empty }) => {
                // A persistent request keeps the number of its first post.
                let seq = post.u64(SEQ).filter(|_| post.u32(STATUS) == Some(INITIALIZED) && !is_empty);
                (collective.member, collective.seq) = (member, seq.filter(|_| !has_active_set));
                if let Some((member, team)) = member.zip(team) {
                    let evidence = context.output.communicators.of(member);
                    evidence.fingerprint = evidence.fingerprint.or_else(|| fingerprint(post, team.size));
                    evidence.transfers.extend(seq.filter(|_| has_active_set && team.size > 2));
                }
                Item { name: context.output.text(name), ..call.item(Body::Collective(collective)) }
            }
            None => {
                let body = Body::Span { category: context.output.text("collective_comm") };
                Item { name: context.output.text("ucc_collective"), ..call.item(body) }
            }
        };
        owner::tie(&mut item, context);
        if self.in_flight.len() >= MAX_IN_FLIGHT {
            self.cut(post.time, Ending::Unseen, context.output);
        }
        if let Some(earlier) = self.in_flight.insert(post.u64(REQUEST).unwrap_or(0), item) {
            context.output.push(ended(earlier, post.time, Ending::Unseen));
        }
    }

    fn complete(&mut self, event: &Event, output: &mut Output) {
        let Some(mut item) = event.u64(REQUEST).and_then(|request| self.in_flight.remove(&request)) else { return };
        let (status, is_final) = (event.u32(STATUS).map(|status| status as i32), event.role() == "finalize");
        let result = match event.u32(EVENT) {
            Some(FAILED) => status.filter(|&status| status < 0),
            // A task that completes as it is posted does not always set its own status first.
            Some(_) => status.map(|status| status.min(0)),
            None => status.filter(|&status| status <= 0),
        };
        if let Body::Collective(collective) = &mut item.body {
            collective.status = result.map(|code| event.site.status(code, output));
        }
        output.arg(&mut item, "ends at finalize", is_final.then_some(Value::Bool(true)));
        output.push(ended(item, event.time, if is_final && result.is_none() { Ending::Unseen } else { Ending::Seen }));
    }
}

fn ended(item: Item, time: UnixNanos, ending: Ending) -> Item {
    Item { duration: time.since(item.start), ending, ..item }
}

impl Decoder for Requests {
    fn leave(&mut self, call: Call, context: &mut Context) {
        match call.entry.role() {
            "post" => self.post(&call, context),
            "complete" | "finalize" => self.complete(&call.entry, context.output),
            role => {
                let role = if role == "create" { CallRole::Create } else { CallRole::Teardown };
                let mut body = call.api(role, context.output);
                body.member = identity(&call.entry).map(|team| context.member(team));
                if let Some(team) = call.entry.u64(TEAM).filter(|_| call.result() == Some(0)) {
                    context.output.communicators.forget(OWN, team);
                }
                // Destruction is polled until it is done.
                if call.result().is_none_or(|result| result <= 0) {
                    context.output.push(call.item(Body::Call(body)));
                }
            }
        }
    }

    fn cut(&mut self, time: UnixNanos, ending: Ending, output: &mut Output) {
        let mut open: Vec<_> = self.in_flight.drain().map(|(_, item)| item).collect();
        open.sort_by_key(|item| item.start);
        for item in open {
            output.push(ended(item, time, ending));
        }
    }

    fn settle(&mut self, before: UnixNanos, output: &mut Output) {
        let stale: Vec<_> = self.in_flight.extract_if(|_, item| item.start < before).collect();
        for (_, item) in stale {
            output.push(ended(item, before, Ending::Unseen));
        }
    }
}
