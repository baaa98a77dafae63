//! NCCL: its public calls, its kernel launches, and the steps of its network proxy.

mod decoder;
mod layout;
pub mod live;
mod net;
mod series;

use layout::Layout;

use super::{Library, Wanted};
use crate::probe::{Field, Group, Key, Place, Spec, arg};
use crate::target::binary::Binary;
use crate::timeline::CollectiveKind::{self, *};

pub const LIBRARY: Library = Library {
    name: "nccl",
    find,
    decoder: |description| match &*description.set {
        "nccl-net" => Box::new(net::Steps::default()),
        _ => Box::new(decoder::Calls::new(description)),
    },
};

const COUNT: Key = Key::new("count");
const DTYPE: Key = Key::new("dtype");
const OP: Key = Key::new("op");
const ROOT: Key = Key::new("root");
const PEER: Key = Key::new("peer");
const STREAM: Key = Key::new("stream");
const COMM: Key = Key::new("comm");
const HASH: Key = Key::new("hash");
const RANK: Key = Key::new("rank");
const SIZE: Key = Key::new("size");
const SEQ: Key = Key::new("seq");
const CAPTURED: Key = Key::new("captured");
const COMMS: Key = Key::new("comms");

const LAUNCH: &str = "_Z16ncclLaunchKernelP8ncclCommP14ncclKernelPlan";

/// Each takes its buffers, a count and a type, then these, then a communicator and a stream. `ncclBcast` calls
/// `ncclBroadcast`.
const COLLECTIVES: [(&str, CollectiveKind, &[Key]); 10] = [
    ("ncclAllReduce", AllReduce, &[OP]),
    ("ncclAllGather", AllGather, &[]),
    ("ncclReduceScatter", ReduceScatter, &[OP]),
    ("ncclBroadcast", Broadcast, &[ROOT]),
    ("ncclReduce", Reduce, &[OP, ROOT]),
    ("ncclAlltoAll", AllToAll, &[]),
    ("ncclGather", Gather, &[ROOT]),
    ("ncclScatter", Scatter, &[ROOT]),
    ("ncclSend", Send, &[PEER]),
    ("ncclRecv", Recv, &[PEER]),
];

/// The collectives that a communicator counts, in the order of `ncclFunc_t`. The others run as sends and receives.
pub const COUNTED: [CollectiveKind; 5] = [Broadcast, Reduce, AllGather, ReduceScatter, AllReduce];

/// With the argument that the new communicator is returned through.
const CREATORS: [(&str, u8); 6] = [
    ("ncclCommInitRank", 0),
    ("ncclCommInitRankConfig", 0),
    ("ncclCommInitRankScalable", 0),
    ("ncclCommSplit", 3),
    ("ncclCommShrink", 3),
    ("ncclCommGrow", 4),
];

/// With the argument that is their communicator.
const OTHERS: [(&str, &str, u8); 9] = [
    ("ncclCommFinalize", "teardown", 0),
    ("ncclCommRevoke", "teardown", 0),
    ("ncclCommAbort", "destroy", 0),
    ("ncclCommDestroy", "destroy", 0),
    ("ncclCommSuspend", "other", 0),
    ("ncclCommResume", "other", 0),
    ("ncclPutSignal", "other", 9),
    ("ncclSignal", "other", 4),
    ("ncclWaitSignal", "other", 2),
];

/// A shim that only forwards `ncclAllReduce` has no communicators of its own.
pub fn is_in(binary: &Binary) -> bool {
    ["ncclAllReduce", "ncclGroupEnd"].iter().all(|symbol| binary.function(symbol).is_some())
}

fn find(binary: &Binary, wanted: &Wanted) -> Vec<Group> {
    let is_wanted = |set| wanted.has(set) && is_in(binary);
    let calls = is_wanted("nccl").then(|| calls(binary, wanted));
    calls.into_iter().chain(is_wanted("nccl-net").then(|| net::find(binary))).collect()
}

fn calls(binary: &Binary, wanted: &Wanted) -> Group {
    let layout = Layout::derive(binary);
    let mut group = Group::new(LIBRARY.name, "nccl");
    describe(&mut group, &layout);
    let call = |role| Spec::call(role).may_probe_return(wanted.return_probes);
    let hot = |spec: Spec| if wanted.lean { spec.entry_only() } else { spec };
    let identity = |comm: &Place| identity(&layout, comm);

    for (symbol, kind, between) in COLLECTIVES {
        let count = if kind.is_point_to_point() { 1 } else { 2 };
        let comm = count + 2 + between.len() as u8;
        let counter = layout.counts.zip(COUNTED.iter().position(|&counted| counted == kind));
        let spec = hot(call(kind.name()))
            .with([arg(count).u64(COUNT), arg(count + 1).u32(DTYPE), arg(comm + 1).u64(STREAM)])
            .with(between.iter().zip(count + 2..).map(|(&key, index)| arg(index).u32(key)))
            .with(identity(&arg(comm)))
            .with(counter.map(|(counts, index)| arg(comm).at(counts + 8 * index as u32).u64(SEQ)));
        group.add_named(binary, symbol, spec.clone());
        group.add_named(binary, &format!("{symbol}Config"), spec);
    }
    if !wanted.lean {
        group.add_named(binary, "ncclGroupStart", call("group_start"));
        group.add_named(binary, "ncclGroupEnd", call("group_end"));
        group.add_named(binary, "ncclGroupSimulateEnd", call("group_end"));
    }
    for (symbol, out) in CREATORS {
        group.add_named(binary, symbol, call("create").with_at_exit(identity(&arg(out).at(0))));
    }
    group.add_named(binary, "ncclCommInitAll", call("create").with_at_exit([arg(0).array(COMMS, arg(1), None)]));
    for (symbol, role, comm) in OTHERS {
        group.add_named(binary, symbol, call(role).with(identity(&arg(comm))));
    }
    let launch = hot(call("launch")).named("ncclLaunchKernel").with([arg(0).u64(COMM)]);
    if !group.add_named(binary, LAUNCH, launch.with(layout.persistent.map(|flag| arg(1).at(flag).u8(CAPTURED)))) {
        group.missing.push(("ncclLaunchKernel".into(), "the file is stripped of its local symbols".into()));
    }
    group
}

fn identity(layout: &Layout, comm: &Place) -> Vec<Field> {
    let fields =
        layout.identity.map(|at| [comm.at(at.hash).u64(HASH), comm.at(at.rank).u32(RANK), comm.at(at.size).u32(SIZE)]);
    fields.into_iter().flatten().chain([comm.u64(COMM)]).collect()
}

fn describe(group: &mut Group, layout: &Layout) {
    let offsets = [
        ("commHash", layout.identity.map(|it| it.hash)),
        ("rank", layout.identity.map(|it| it.rank)),
        ("nRanks", layout.identity.map(|it| it.size)),
        ("seqNumber", layout.counts),
        ("endMagic", layout.magic.map(|(_, end)| end)),
        ("persistent", layout.persistent),
    ];
    offsets.into_iter().for_each(|(name, offset)| offset.into_iter().for_each(|offset| group.fact(name, offset)));
    layout.version.into_iter().for_each(|version| group.fact("version", version));
    group.fact("unique_hashes", layout.has_unique_hashes());
    if layout.identity.is_none() {
        let text =
            "its communicator's layout failed the checks, so Rank, Group size, Communicator and Seq are left out";
        group.warnings.push(text.into());
    } else if layout.counts.is_none() && layout.should_have_counts() {
        let text =
            "its counts of collectives were not found, so Seq is given only for communicators made while tracing";
        group.warnings.push(text.into());
    }
}
