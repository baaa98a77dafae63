//! HCCL. Nothing is read from its communicators. A call that PyTorch makes goes by its process group, and any other by
//! what was passed to make its communicator.

mod decoder;

use foldhash::HashMap;

use super::acl::{self, STREAM};
use super::digest::Digest;
use super::frames::{after_prefix, by_words};
use super::{Filter, Groups, Library, Notice, Wanted};
use crate::probe::{Description, Edge, Field, Hit, Key, SiteDescription, Spec, Value as Raw, arg};
use crate::target::binary::Binary;
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::CommLibrary;
use crate::timeline::snapshot::FrameRole;

pub const LIBRARY: Library = Library {
    name: "hccl",
    comms: Some(&COMMS),
    find,
    shares: Some(acl::GROUP_NAME),
    takes,
    filter: |_, _| Some(Box::new(Trimmer::default())),
    decoder: |_| Box::new(decoder::Comms::default()),
    category: |_| acl::CATEGORY,
    frame_role,
    file_names: &["libhccl", "libhcomm"],
    ..Library::NONE
};

pub static COMMS: CommLibrary = CommLibrary {
    name: "hccl",
    title: "HCCL",
    counts_each_kind: false,
    has_random_ids: false,
    shows_completion: false,
    runs_on_device: true,
    is_wrapper: false,
    may_count_transfers: true,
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
/// The first two of a sub-communicator's ranks in its parent.
const FIRST_RANKS: Key = Key::new("first_ranks");
const ROOT_INFO: Key = Key::new("root_info");
const SEND_COUNTS: Key = Key::new("send_counts");
const RECV_COUNTS: Key = Key::new("recv_counts");

/// Each with the arguments that are recorded, and the place of its communicator, which its stream follows.
type Row = (&'static str, CollectiveKind, &'static [(Key, u8)], u8);

const COLLECTIVES: [Row; 15] = [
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
    ("HcclAlltoAllVC", AllToAllV, &[(DTYPE, 2)], 5),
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
/// The same types, as msprof spells them.
const PROFILED_DTYPES: [&str; 18] = [
    "INT8", "INT16", "INT32", "FP16", "FP32", "INT64", "UINT64", "UINT8", "UINT16", "UINT32", "FP64", "BFP16",
    "INT128", "", "HIF8", "FP8E4M3", "FP8E5M2", "FP8E8M0",
];
const OPS: [&str; 4] = ["sum", "prod", "max", "min"];
/// A probe cannot know how long an array of counts is, so it reads this many, and [`Trimmer`] keeps the true ones.
const MAX_COUNTS: u16 = 32;

/// PyTorch's name for the `data_type` of a collective in a profile.
pub fn dtype_in_profile(name: &str) -> &str {
    PROFILED_DTYPES.iter().position(|known| known.eq_ignore_ascii_case(name)).map_or(name, |index| DTYPES[index])
}

pub fn takes(_description: &Description, site: &SiteDescription) -> bool {
    site.name.starts_with("Hccl")
}

fn frame_role(function: &str) -> Option<FrameRole> {
    let rest = after_prefix(function, "Hccl")?;
    if COLLECTIVES.iter().any(|(symbol, ..)| *symbol == function) {
        return Some(FrameRole::Collective);
    }
    let rows: [(_, &[_]); 3] = [
        (FrameRole::Teardown, &["Destroy"]),
        (FrameRole::Setup, &["CommInit", "CreateSubComm"]),
        (FrameRole::Collective, &["GroupEnd"]),
    ];
    Some(by_words(rest, &rows))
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
    creator(
        "HcclCreateSubCommConfig",
        &[arg(1).u32(SIZE), arg(2).at(0).u64(FIRST_RANKS), arg(3).u64(ID), arg(4).u32(RANK)],
        6,
    );
    group.add_named(binary, "HcclGroupStart", call("group_start"));
    group.add_named(binary, "HcclGroupEnd", call("group_end"));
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
