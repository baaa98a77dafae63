//! NCCL's calls as items. A collective waits for its launch, which says whether it ran or was captured.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::layout::may_be_hash;
use super::series::{Reading, Series};
use super::{
    ASYNC_ERROR, CAPTURED, COMM, COMM_LIST, COMMS, COUNT, COUNTED, DEVICE, DTYPE, ERROR, HASH, NO_HASH, OP, PEER,
    PROXY_ERROR, RANK, ROOT, SEQ, SIZE, STREAM, TICKET,
};
use crate::libraries::communicators::Identity;
use crate::libraries::decode::{Call, Context, Decoder, Event, OWN, Output};
use crate::libraries::owner;
use crate::probe::Description;
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{
    Body, CallRole, Collective, CollectiveKind, Ending, Fault, Item, MemberId, Status, Timing, TrackId, UnixNanos,
};

const DTYPES: [&str; 12] = [
    "Char",
    "Byte",
    "Int",
    "UInt32",
    "Long",
    "UInt64",
    "Half",
    "Float",
    "Double",
    "BFloat16",
    "Float8_e4m3fn",
    "Float8_e5m2",
];
const OPS: [&str; 5] = ["sum", "prod", "max", "min", "avg"];
/// Far more calls than a group has. Some collectives run on copy engines, and never see a launch.
const MAX_UNLAUNCHED: usize = 1 << 14;

struct Unlaunched {
    item: Item,
    /// The index of its series, if it counts.
    series: Option<usize>,
    count: Option<u64>,
}

#[derive(Default)]
struct Comm {
    member: Option<MemberId>,
    identity: Option<Identity>,
    unlaunched: Vec<Unlaunched>,
    series: [Series<Item>; COUNTED.len()],
    /// Every call on it since its last launch has been seen.
    is_in_step: bool,
    /// Every call on it since it was made has been seen.
    is_seen_whole: bool,
    /// The last number that was taken from PyTorch. A method may make several calls, and only the first gets it.
    borrowed_seq: Option<u64>,
}

#[derive(Default)]
struct Caller {
    depth: u32,
    /// The group that it is in has a call already.
    has_grouped_call: bool,
    /// Those inside the call in hand.
    launches: Vec<Launch>,
}

struct Launch {
    /// The address of its communicator.
    comm: u64,
    item: Item,
    is_captured: bool,
}

pub struct Calls {
    has_unique_hashes: bool,
    sees_launches: bool,
    sees_groups: bool,
    /// The codes of the failures that are on the timeline.
    failures: BTreeSet<i32>,
    /// By address.
    comms: BTreeMap<u64, Comm>,
    callers: HashMap<TrackId, Caller>,
    /// How many communicators of each hash were made while tracing. Twins are made in the same order on every member.
    namesakes: HashMap<u64, u64>,
}

impl Calls {
    pub fn new(description: &Description) -> Self {
        Self {
            has_unique_hashes: description.facts.get("unique_hashes") == Some(&1),
            sees_launches: description.sites.iter().any(|site| site.role == "launch"),
            sees_groups: description.sites.iter().any(|site| site.role == "group_start"),
            failures: BTreeSet::new(),
            comms: BTreeMap::new(),
            callers: HashMap::default(),
            namesakes: HashMap::default(),
        }
    }

    /// The communicator that an event names, and this rank's place in it if the object is sound.
    fn identify(&mut self, event: &Event, context: &mut Context) -> Option<(MemberId, Identity)> {
        let address = event.u64(COMM)?;
        let rank = event.u32(RANK)?;
        let size = event.u32(SIZE)?;
        let read_hash = event.u64(HASH);
        // A freed communicator has -1 in both, and one that is still being made has no hash yet.
        if rank >= size || size > i32::MAX as u32 || read_hash == Some(0) {
            return None;
        }
        let hash = read_hash.filter(|&hash| may_be_hash(hash));
        let identity = Identity { library: &COMMS, address, id: hash, rank, size };
        let comm = self.comms.entry(address).or_default();
        let member =
            comm.member.filter(|_| comm.identity == Some(identity)).unwrap_or_else(|| context.member(identity));
        if comm.member != Some(member) {
            if comm.member.is_some() {
                std::mem::take(comm).release(context.output);
            }
            (comm.member, comm.identity) = (Some(member), Some(identity));
            if hash != read_hash {
                context.output.builder.meta[OWN].add_unread(&[Unread::new(COMMS.name, Yield::Communicators, NO_HASH)]);
            }
            let evidence = context.output.communicators.of(member);
            evidence.is_unique = self.has_unique_hashes;
            evidence.device = event.u32(DEVICE);
            if let Some(hash) = hash.filter(|_| comm.is_seen_whole) {
                let namesakes = self.namesakes.entry(hash).or_default();
                evidence.fingerprint = Some(*namesakes);
                *namesakes += 1;
            }
        }
        Some((member, identity))
    }

    fn collective(&mut self, kind: CollectiveKind, call: &Call, context: &mut Context) {
        let entry = &call.entry;
        let known = self.identify(entry, context);
        let caller = self.callers.entry(call.track).or_default();
        // With neither to go by, any call may be part of a group.
        let is_blind = !self.sees_groups && !self.sees_launches;
        let follows_in_group = std::mem::replace(&mut caller.has_grouped_call, caller.depth > 0);
        let size = known.map(|(_, identity)| identity.size);
        let mut collective = Collective {
            member: known.map(|(member, _)| member),
            dtype: context.output.dtype(&DTYPES, entry.u64(DTYPE)),
            reduce_op: context.output.named(&OPS, entry.u64(OP)),
            root: entry.u32(ROOT),
            peer: entry.u32(PEER),
            stream: entry.u64(STREAM),
            grouped: caller.depth > 0 || is_blind,
            may_share_launch: follows_in_group || is_blind,
            ticket: own_ticket(call),
            ..call.collective(kind, Timing::HostEnqueue, context.output)
        };
        let count = entry.u64(COUNT).unwrap_or(0);
        collective.count_per_rank(count, known.map(|(_, identity)| identity.rank), size);
        let has_failed = collective.has_failed();
        let mut item = call.item(Body::Collective(collective));
        owner::tie(&mut item, context);
        let launches = !has_failed && (kind.is_point_to_point() || count > 0 && size != Some(1));
        let Some(address) = entry.u64(COMM).filter(|_| launches) else { return context.output.push(item) };

        let comm = self.comms.entry(address).or_default();
        let series = COUNTED.iter().position(|&counted| counted == kind).filter(|_| known.is_some());
        if series.is_some() && entry.u64(SEQ).is_none() && !comm.is_seen_whole && caller.depth == 0 {
            comm.borrow_seq(&mut item, context);
        }
        comm.unlaunched.push(Unlaunched { item, series, count: entry.u64(SEQ) });
        // Only a call outside any group launches by itself.
        comm.is_in_step |= !caller.launches.is_empty();
        if comm.unlaunched.len() >= MAX_UNLAUNCHED || !self.sees_launches && caller.depth == 0 {
            comm.launch(false, None, context.output);
        }
    }

    fn other(&mut self, call: &Call, context: &mut Context) {
        let caller = self.callers.entry(call.track).or_default();
        let role = match call.entry.role() {
            "group_start" => {
                caller.depth += 1;
                CallRole::GroupStart
            }
            "group_end" => {
                let is_outermost = caller.depth == 1;
                caller.depth = caller.depth.saturating_sub(1);
                caller.has_grouped_call &= caller.depth > 0;
                for launch in caller.launches.iter().filter(|_| is_outermost) {
                    self.comms.entry(launch.comm).or_default().is_in_step = true;
                }
                if is_outermost && !self.sees_launches {
                    self.comms.values_mut().for_each(|comm| comm.launch(false, None, context.output));
                }
                CallRole::GroupEnd
            }
            "create" => CallRole::Create,
            "teardown" | "destroy" => CallRole::Teardown,
            _ => CallRole::Other,
        };
        let mut body = call.api(role, context.output);
        if let Some(exit) = call.exit.as_ref().filter(|_| role == CallRole::Create) {
            let has_failed = body.status.is_none() || body.has_failed();
            let made = exit.array(COMM_LIST, true).unwrap_or_default().into_iter().chain(exit.u64(COMM));
            for address in made.filter(|&address| address != 0 && !has_failed) {
                self.forget(address, context);
                self.comms.insert(address, Comm { is_in_step: true, is_seen_whole: true, ..Comm::default() });
            }
        }
        let named = call.exit.as_ref().filter(|_| role == CallRole::Create).unwrap_or(&call.entry);
        body.member = self.identify(named, context).map(|(member, _)| member);
        if let Some(address) = call.entry.u64(COMM).filter(|_| call.entry.role() == "destroy" && call.exit.is_some()) {
            self.forget(address, context);
        }
        context.output.push(call.item(Body::Call(body)));
    }

    /// A failure that no call has returned comes from the network or a peer, whatever its code.
    fn async_error(&mut self, call: &Call, output: &mut Output) {
        for code in [ERROR, PROXY_ERROR].into_iter().filter_map(|key| call.entry.u32(key)) {
            let status = call.entry.site.status(code as i32, output);
            // A job may ask for the words of any code.
            let is_failure = match call.entry.role() {
                "explain" => status.fault == Some(Fault::Peer),
                _ => status.fault.is_some(),
            };
            if is_failure && self.failures.insert(status.code) {
                let mut body = call.api(CallRole::AsyncError, output);
                body.status = Some(Status { fault: Some(Fault::Peer), ..status });
                let time = call.entry.time;
                let item = Item::new(call.track, time, time, output.text(ASYNC_ERROR), Body::Call(body));
                output.push(item);
            }
        }
    }

    fn forget(&mut self, address: u64, context: &mut Context) {
        if let Some(mut comm) = self.comms.remove(&address) {
            comm.release(context.output);
        }
        context.output.communicators.forget(OWN, address);
    }

    /// Hands each communicator the launches that the call in hand made for it.
    fn finish_launches(&mut self, track: TrackId, output: &mut Output) {
        let Some(Caller { launches, .. }) = self.callers.get_mut(&track) else { return };
        launches.sort_by_key(|launch| launch.comm);
        for own in launches.chunk_by_mut(|a, b| a.comm == b.comm) {
            let comm = self.comms.entry(own[0].comm).or_default();
            let is_captured = own[0].is_captured;
            for launch in &mut *own {
                if let Body::Call(call) = &mut launch.item.body {
                    call.member = comm.member;
                }
            }
            // Of several launches, which serves which call is unknown.
            let only = if let [launch] = own { Some(&mut launch.item) } else { None };
            comm.launch(is_captured, only, output);
        }
        for launch in launches.drain(..) {
            output.push(launch.item);
        }
    }
}

impl Comm {
    /// Numbers a call as its process group does, for a library that has no counts.
    fn borrow_seq(&mut self, item: &mut Item, context: &mut Context) {
        let seq = owner::of(context).group_call.and_then(|call| call.seq);
        if let Body::Collective(collective) = &mut item.body
            && let Some(member) = self.member
            && seq > self.borrowed_seq
        {
            collective.seq = seq;
            self.borrowed_seq = seq;
            context.output.communicators.of(member).borrows_seq = true;
        }
    }

    fn launch(&mut self, is_captured: bool, mut launch: Option<&mut Item>, output: &mut Output) {
        let is_group = self.unlaunched.len() > 1;
        for (index, Unlaunched { item, series, .. }) in self.unlaunched.iter_mut().enumerate() {
            if let Body::Collective(collective) = &mut item.body {
                collective.grouped |= is_group;
                collective.may_share_launch |= index > 0;
                collective.captured = is_captured;
                collective.seq = collective.seq.filter(|_| !is_captured);
            }
            *series = series.filter(|_| !is_captured);
            if let Some(launch) = launch.as_deref_mut().filter(|launch| item.end() < launch.start) {
                output.link("launch", item, launch);
            }
        }
        self.unlaunched.sort_by_key(|call| call.series);
        while let Some(&Unlaunched { series, count, .. }) = self.unlaunched.first() {
            let length = self.unlaunched.partition_point(|call| call.series == series);
            let may_skip = has_several_roots(&self.unlaunched[..length]);
            let calls = self.unlaunched.drain(..length).map(|call| call.item);
            let series = series.map(|index| &mut self.series[index]);
            let count =
                count.or_else(|| series.as_ref().filter(|_| self.is_seen_whole).map(|series| series.own_count()));
            match series.zip(count) {
                Some((series, count)) => {
                    let reading = Reading { count, is_whole: self.is_in_step, may_skip };
                    series.add(calls, reading, |item, seq| emit(item, seq, output));
                }
                None => calls.for_each(|item| output.push(item)),
            }
        }
        self.is_in_step = true;
    }

    fn release(&mut self, output: &mut Output) {
        self.launch(false, None, output);
        for series in &mut self.series {
            series.release(|item, seq| emit(item, seq, output));
        }
        (self.is_in_step, self.is_seen_whole) = (false, false);
    }
}

/// The calls of a group, and those that wait behind a graph, are handed to the proxy only after they have returned.
fn own_ticket(call: &Call) -> Option<u32> {
    let next = call.exit.as_ref()?.u32(TICKET)?;
    call.entry.u32(TICKET).filter(|ticket| ticket.wrapping_add(1) == next)
}

/// Newer releases run a group of such broadcasts as one gather, which they do not count.
fn has_several_roots(calls: &[Unlaunched]) -> bool {
    let root = |call: &Unlaunched| match &call.item.body {
        Body::Collective(it) if it.kind == CollectiveKind::Broadcast => it.root,
        _ => None,
    };
    calls.windows(2).any(|pair| root(&pair[0]) != root(&pair[1]))
}

fn emit(mut item: Item, seq: Option<u64>, output: &mut Output) {
    if let Body::Collective(collective) = &mut item.body {
        collective.seq = seq;
    }
    output.push(item);
}

impl Decoder for Calls {
    fn leave(&mut self, call: Call, context: &mut Context) {
        let is_nested = context.is_nested();
        if call.entry.role() == "launch" {
            let launch = Launch {
                comm: call.entry.u64(COMM).unwrap_or(0),
                item: call.item(Body::Call(call.api(CallRole::Launch, context.output))),
                is_captured: call.entry.u64(CAPTURED).is_some_and(|flag| flag != 0),
            };
            self.callers.entry(call.track).or_default().launches.push(launch);
        } else if is_nested {
            // NCCL calling its own API.
        } else if call.entry.role() == "explain" {
            self.async_error(&call, context.output);
        } else if let Some(kind) = call.entry.site.kind {
            self.collective(kind, &call, context);
        } else {
            self.async_error(&call, context.output);
            self.other(&call, context);
        }
        self.failures.extend(call.result().filter(|&code| code != 0));
        if !is_nested {
            self.finish_launches(call.track, context.output);
        }
    }

    fn cut(&mut self, _time: UnixNanos, ending: Ending, output: &mut Output) {
        self.callers.clear();
        for comm in self.comms.values_mut() {
            if ending == Ending::Unseen {
                // Whether these were captured, and so whether they count, may be among what was lost.
                for call in &mut comm.unlaunched {
                    call.series = None;
                }
            }
            comm.release(output);
        }
    }

    fn settle(&mut self, before: UnixNanos, output: &mut Output) {
        for comm in self.comms.values_mut() {
            if comm.unlaunched.first().is_some_and(|call| call.item.start < before) {
                comm.launch(false, None, output);
            }
            for series in &mut comm.series {
                series.presume(|item, seq| emit(item, seq, output));
                if series.oldest().is_some_and(|item| item.start < before) {
                    series.release(|item, seq| emit(item, seq, output));
                }
            }
        }
    }
}
