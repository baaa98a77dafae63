//! HCCL. Its communicators are closed source, so only what was passed to make one is known of it.

use foldhash::HashMap;

use super::acl::{self, STREAM};
use super::communicators::Identity;
use super::decode::{Call, Context, Decoder, OWN, Output};
use super::digest::Digest;
use super::frames::{after_prefix, by_words};
use super::{Filter, Groups, Library, Notice, Wanted, npu_queue, owner};
use crate::probe::{Description, Edge, Field, Hit, Key, SiteDescription, Spec, Value as Raw, arg};
use crate::target::binary::Binary;
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::snapshot::FrameRole;
use crate::timeline::{
    Body, CallRole, Collective, CommLibrary, Ending, Member, MemberId, Memory, Timing, UnixNanos, Value,
};

pub const LIBRARY: Library = Library {
    name: "hccl",
    comms: Some(&COMMS),
    find,
    shares: Some(acl::GROUP_NAME),
    takes,
    filter: |_, _| Some(Box::new(Trimmer::default())),
    decoder: |_| Box::new(Comms::default()),
    category: |_| acl::CATEGORY,
    frame_role,
    file_names: &["libhccl", "libhcomm"],
    ..Library::NONE
};

static COMMS: CommLibrary = CommLibrary {
    name: "hccl",
    title: "HCCL",
    counts_each_kind: false,
    has_random_ids: false,
    shows_completion: false,
    runs_on_device: true,
};

const COUNT: Key = Key::new("count");
const DTYPE: Key = Key::new("dtype");
const OP: Key = Key::new("op");
const ROOT: Key = Key::new("root");
const PEER: Key = Key::new("peer");
const ITEMS: Key = Key::new("items");
const COMM: Key = Key::new("comm");
const RANK: Key = Key::new("rank");
const SIZE: Key = Key::new("size");
const ID: Key = Key::new("id");
const ROOT_INFO: Key = Key::new("root_info");
const SEND_COUNTS: Key = Key::new("send_counts");
const RECV_COUNTS: Key = Key::new("recv_counts");

/// Each with the arguments that are recorded, and the place of its communicator, which its stream follows.
type Row = (&'static str, CollectiveKind, &'static [(Key, u8)], u8);

const COLLECTIVES: [Row; 14] = [
    ("HcclAllReduce", AllReduce, &[(COUNT, 2), (DTYPE, 3), (OP, 4)], 5),
    ("HcclBroadcast", Broadcast, &[(COUNT, 1), (DTYPE, 2), (ROOT, 3)], 4),
    ("HcclReduceScatter", ReduceScatter, &[(COUNT, 2), (DTYPE, 3), (OP, 4)], 5),
    ("HcclReduceScatterV", ReduceScatterV, &[(SEND_COUNTS, 1), (COUNT, 4), (DTYPE, 5), (OP, 6)], 7),
    ("HcclScatter", Scatter, &[(COUNT, 2), (DTYPE, 3), (ROOT, 4)], 5),
    ("HcclAllGather", AllGather, &[(COUNT, 2), (DTYPE, 3)], 4),
    ("HcclAllGatherV", AllGatherV, &[(COUNT, 1), (RECV_COUNTS, 3), (DTYPE, 5)], 6),
    ("HcclBarrier", Barrier, &[], 0),
    ("HcclSend", Send, &[(COUNT, 1), (DTYPE, 2), (PEER, 3)], 4),
    ("HcclRecv", Recv, &[(COUNT, 1), (DTYPE, 2), (PEER, 3)], 4),
    ("HcclAlltoAllV", AllToAllV, &[(SEND_COUNTS, 1), (DTYPE, 3), (RECV_COUNTS, 5)], 8),
    ("HcclAlltoAll", AllToAll, &[(COUNT, 1), (DTYPE, 2)], 6),
    ("HcclReduce", Reduce, &[(COUNT, 2), (DTYPE, 3), (OP, 4), (ROOT, 5)], 6),
    ("HcclBatchSendRecv", BatchSendRecv, &[(ITEMS, 1)], 2),
];

const DTYPES: [&str; 18] = [
    "Char",
    "Short",
    "Int",
    "Half",
    "Float",
    "Long",
    "UInt64",
    "Byte",
    "UInt16",
    "UInt32",
    "Double",
    "BFloat16",
    "Int128",
    "",
    "HiFloat8",
    "Float8_e4m3fn",
    "Float8_e5m2",
    "Float8_e8m0fnu",
];
const OPS: [&str; 4] = ["sum", "prod", "max", "min"];
/// A probe cannot know how long an array of counts is, so it reads this many, and [`Trimmer`] keeps the true ones.
const MAX_COUNTS: u16 = 32;

pub fn takes(_description: &Description, site: &SiteDescription) -> bool {
    site.name.starts_with("Hccl")
}

fn frame_role(function: &str) -> Option<FrameRole> {
    let rest = after_prefix(function, "Hccl")?;
    if COLLECTIVES.iter().any(|(symbol, ..)| *symbol == function) {
        return Some(FrameRole::Collective);
    }
    Some(by_words(rest, &[(FrameRole::Teardown, &["Destroy"]), (FrameRole::Setup, &["CommInit", "CreateSubComm"])]))
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if !acl::is_wanted_in(binary, wanted) {
        return;
    }
    let group = groups.of(&LIBRARY, acl::SET);
    let call = |role| Spec::call(role).may_probe_return(wanted.return_probes);
    for (symbol, kind, arguments, comm) in COLLECTIVES {
        let fields = arguments.iter().map(|&(key, index)| match key {
            COUNT => arg(index).u64(key),
            SEND_COUNTS | RECV_COUNTS => arg(index).bytes(key, 8 * MAX_COUNTS),
            _ => arg(index).u32(key),
        });
        group.add_named(
            binary,
            symbol,
            call(kind.name()).with(fields).with([arg(comm).u64(COMM), arg(comm + 1).u64(STREAM)]),
        );
    }
    let mut creator = |symbol, fields: &[Field], out: u8| {
        let spec = call("create").with(fields.to_vec());
        group.add_named(binary, symbol, spec.with_at_exit([arg(out).at(0).u64(COMM)]));
    };
    let by_root = [arg(0).u32(SIZE), arg(1).bytes(ROOT_INFO, 256), arg(2).u32(RANK)];
    creator("HcclCommInitRootInfo", &by_root, 3);
    creator("HcclCommInitRootInfoConfig", &by_root, 4);
    creator("HcclCommInitClusterInfo", &[arg(1).u32(RANK)], 2);
    creator("HcclCommInitClusterInfoConfig", &[arg(1).u32(RANK)], 3);
    creator("HcclCreateSubCommConfig", &[arg(1).u32(SIZE), arg(3).u64(ID), arg(4).u32(RANK)], 6);
    group.add_named(binary, "HcclCommDestroy", call("destroy").with([arg(0).u64(COMM)]));
}

/// Keeps out of a recording what a probe had to read and no trace needs: the memory past an array of counts, and the
/// address that ranks meet at.
#[derive(Default)]
struct Trimmer {
    /// The size of the communicator that each thread is making, and of each that has been made.
    making: HashMap<u32, Option<u64>>,
    sizes: HashMap<u64, Option<u64>>,
}

impl Filter for Trimmer {
    fn see(&mut self, site: &SiteDescription, hit: &Hit, values: &mut [Raw]) -> Option<Notice> {
        let int = |key: Key| match site.fields.iter().zip(hit.values).find(|(name, _)| *name == key.name) {
            Some((_, Raw::Int(value))) => Some(*value),
            _ => None,
        };
        match (&*site.role, site.edge) {
            ("create", Edge::Exit) => self.sizes.extend(int(COMM).zip(self.making.remove(&hit.tid))),
            ("create", _) => _ = self.making.insert(hit.tid, int(SIZE)),
            _ => {}
        }
        for (name, value) in site.fields.iter().zip(values) {
            let Raw::Bytes(bytes) = *value else { continue };
            *value = if name == ROOT_INFO.name {
                Raw::Int(Digest::new().bytes(bytes).finish())
            } else {
                let size = int(COMM).and_then(|comm| *self.sizes.get(&comm)?);
                size.and_then(|size| bytes.get(..8 * size as usize)).map_or(Raw::Absent, Raw::Bytes)
            };
        }
        None
    }
}

#[derive(Clone, Copy, Default)]
struct Comm {
    member: Option<MemberId>,
    rank: Option<u32>,
    size: Option<u32>,
    /// Its collectives so far, while all of them have been seen.
    count: Option<u64>,
}

#[derive(Default)]
struct Comms(HashMap<u64, Comm>);

impl Decoder for Comms {
    fn leave(&mut self, call: Call, context: &mut Context) {
        if context.thread.is_inside(|open| open.entry.site.library.name == LIBRARY.name) {
            return;
        }
        match call.entry.site.kind {
            Some(kind) => self.collective(kind, &call, context),
            None => self.other(&call, context),
        }
    }

    fn cut(&mut self, _time: UnixNanos, _ending: Ending, _output: &mut Output) {
        for comm in self.0.values_mut() {
            comm.count = None;
        }
    }
}

impl Comms {
    fn other(&mut self, call: &Call, context: &mut Context) {
        let entry = &call.entry;
        let role = if entry.role() == "create" { CallRole::Create } else { CallRole::Teardown };
        let mut body = call.api(role, context.output);
        if let Some(address) = call.exit.as_ref().and_then(|exit| exit.u64(COMM)).filter(|_| call.result() == Some(0)) {
            let (rank, size) = (entry.u32(RANK), entry.u32(SIZE));
            let id = entry.u64(ID).or_else(|| entry.u64(ROOT_INFO));
            context.output.communicators.forget(OWN, address);
            let identity = |(rank, size)| Identity { library: &COMMS, address, id, rank, size };
            // A rank table gives the rank alone.
            let partial = Member::new(OWN, &COMMS, rank, size);
            body.member = Some(match rank.zip(size) {
                Some(place) => context.member(identity(place)),
                None => context.output.builder.meta.add_member(partial),
            });
            self.0.insert(address, Comm { member: body.member, rank, size, count: Some(0) });
        } else if let Some(comm) = entry.u64(COMM).and_then(|address| self.0.remove(&address)) {
            body.member = comm.member;
        }
        context.output.push(call.item(Body::Call(body)));
    }

    fn collective(&mut self, kind: CollectiveKind, call: &Call, context: &mut Context) {
        let (entry, result) = (&call.entry, call.result());
        let comm = self.0.entry(entry.u64(COMM).unwrap_or(0)).or_default();
        if comm.member.is_none() {
            context.output.builder.meta.warn(
                "an HCCL communicator was made before tracing began, so its collectives have no Rank, Group size, \
                 Communicator or Seq; `tracer run` sees it made",
            );
        }
        let counts = |key| entry.array(key, true);
        let mut collective = Collective {
            member: comm.member,
            dtype: context.output.dtype(&DTYPES, entry.u64(DTYPE)),
            reduce_op: context.output.named(&OPS, entry.u64(OP)),
            root: entry.u32(ROOT),
            peer: entry.u32(PEER),
            stream: entry.u64(STREAM),
            splits_in: counts(SEND_COUNTS),
            splits_out: counts(RECV_COUNTS),
            memory: Memory::Npu,
            may_share_launch: true,
            ..call.collective(kind, Timing::HostEnqueue, context.output)
        };
        if let Some(count) = entry.u64(COUNT) {
            collective.count_per_rank(count, comm.rank, comm.size);
        }
        let total = |counts: &Option<Vec<u64>>| counts.as_ref()?.iter().try_fold(0u64, |sum, &it| sum.checked_add(it));
        if matches!(kind, AllToAllV | ReduceScatterV) {
            collective.elements_in = total(&collective.splits_in);
        }
        if matches!(kind, AllToAllV | AllGatherV) {
            collective.elements_out = total(&collective.splits_out);
        }
        if !kind.is_point_to_point() && result.is_none_or(|result| result == 0) {
            collective.seq = comm.count;
            comm.count = comm.count.map(|count| count + 1);
        }
        let (is_unsized, mut item) = (collective.elements_in.is_none(), call.item(Body::Collective(collective)));
        let task = npu_queue::running_task(context);
        let output = &mut *context.output;
        output.arg(&mut item, "count", entry.u64(COUNT).filter(|_| is_unsized).map(Value::Uint));
        output.arg(&mut item, "items", entry.u64(ITEMS).map(Value::Uint));
        output.arg(&mut item, "correlation_id", task.map(|task| Value::Uint(task.number)));
        owner::tie(&mut item, context);
        context.output.push(item);
    }
}
