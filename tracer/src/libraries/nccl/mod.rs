//! NCCL: its public calls, its kernel launches, and the steps of its network proxy.

mod decoder;
mod layout;
mod live;
mod net;
mod series;
mod transport;

use layout::Layout;
use transport::Tickets;

use super::frames::{after_prefix, by_words};
use super::{Failure, Groups, Library, Wanted};
use crate::probe::{Field, Group, Key, Place, Spec, arg};
use crate::target::binary::Binary;
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::snapshot::{Duty, FrameRole, ThreadLook};
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{CommLibrary, Fault, ProbeSet, SetDefault};

pub const LIBRARY: Library = Library {
    name: "nccl",
    title: Some("NCCL"),
    sets: &[
        ProbeSet { name: CALLS, default: SetDefault::On, shows_progress: true, marks_steps: false },
        ProbeSet { name: NETWORK, default: SetDefault::Off, shows_progress: false, marks_steps: false },
    ],
    comms: Some(&COMMS),
    find,
    decoder: |description| match &*description.set {
        NETWORK => Box::new(net::Steps::default()),
        _ => Box::new(decoder::Calls::new(description)),
    },
    category: |_| "cuda_runtime",
    failure,
    marks_a_job: is_in,
    reader: live::reader,
    has_gauges: true,
    frame_role,
    alias_prefix: Some("p"),
    duty,
    ..Library::NONE
};

/// A profiler knows them as PyTorch does: by the names of its groups, and with one count for all kinds.
pub static PROFILED_COMMS: CommLibrary = CommLibrary { counts_each_kind: false, has_random_ids: false, ..COMMS };

/// The name of one of its kernels or of RCCL's, without the arguments. `None` for any other kernel.
pub fn own_kernel(name: &str) -> Option<&str> {
    let name = name.trim_start_matches("void ");
    ["nccl", "rccl", "msccl"].iter().any(|start| name.starts_with(start)).then(|| name.split('(').next())?
}

pub static COMMS: CommLibrary = CommLibrary {
    name: "nccl",
    title: "NCCL",
    counts_each_kind: true,
    has_random_ids: true,
    shows_completion: false,
    runs_on_device: true,
    is_wrapper: false,
    may_count_transfers: false,
};

const CALLS: &str = "nccl";
const NETWORK: &str = "nccl-net";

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
const DEVICE: Key = Key::new("device");
const ERROR: Key = Key::new("error");
const PROXY_ERROR: Key = Key::new("proxy_error");
const SEQ: Key = Key::new("seq");
const TICKET: Key = Key::new("ticket");
const CAPTURED: Key = Key::new("captured");
const COMM_LIST: Key = Key::new("comms");

/// It has no probe, since NCCL calls it for every collective. What it would give is read from the communicator.
const ASYNC_ERROR: &str = "ncclCommGetAsyncError";
const NO_HASH: &str = "this build of NCCL or RCCL has no hash that can be trusted in its communicators";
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

fn failure(code: i32) -> Option<Failure> {
    let (fault, meaning) = match code {
        // Success, and work in progress.
        0 | 7 => return None,
        1 => (Fault::Own, Some("unhandled CUDA error")),
        // A socket that a peer has closed gives this too.
        2 => (Fault::Peer, Some("system error")),
        3 => (Fault::Own, Some("internal error")),
        4 => (Fault::Own, Some("invalid argument")),
        5 => (Fault::Own, Some("invalid usage")),
        6 => (Fault::Peer, Some("remote error")),
        8 => (Fault::Peer, Some("timeout")),
        _ => (Fault::Own, None),
    };
    Some(Failure { fault, meaning })
}

fn frame_role(function: &str) -> Option<FrameRole> {
    let rest = after_prefix(function, "nccl")?;
    if COLLECTIVES.iter().any(|(symbol, ..)| *symbol == function) {
        return Some(FrameRole::Collective);
    }
    let rows: [(_, &[_]); 3] = [
        (FrameRole::Teardown, &["Destroy", "Abort", "Finalize"]),
        (FrameRole::Setup, &["CommInit", "CommSplit", "CommShrink", "CommGrow"]),
        (FrameRole::Collective, &["GroupEnd"]),
    ];
    Some(by_words(rest, &rows))
}

fn duty(thread: &ThreadLook) -> Option<Duty> {
    let mut functions = thread.native.iter().filter_map(|frame| after_prefix(frame.function.as_deref()?, "nccl"));
    functions.any(|name| name.contains("Preconnect") || name == "TransportP2pSetup").then_some(Duty::Connects)
}

fn find(binary: &Binary, wanted: &Wanted, groups: &mut Groups) {
    if wanted.has(CALLS) && is_in(binary) {
        add_calls(binary, wanted, groups.of(&LIBRARY, CALLS));
    }
    if wanted.has(NETWORK) && is_in(binary) {
        net::add(binary, groups.of(&LIBRARY, NETWORK));
    }
}

fn add_calls(binary: &Binary, wanted: &Wanted, group: &mut Group) {
    let layout = Layout::derive(binary);
    describe(group, &layout);
    let tickets = Tickets::derive(binary);
    describe_transports(binary, tickets, group);
    let call = |role| Spec::call(role).may_probe_return(wanted.return_probes);
    let hot = |spec: Spec| if wanted.lean { spec.entry_only() } else { spec };
    let identity = |comm: &Place| identity(&layout, comm);

    for (symbol, kind, between) in COLLECTIVES {
        let count = if kind.is_point_to_point() { 1 } else { 2 };
        let comm = count + 2 + between.len() as u8;
        let counter = layout.counts.zip(COUNTED.iter().position(|&counted| counted == kind));
        // What the call adds to this count shows which of the proxy's operations are its own.
        let ticket = tickets.filter(|_| COUNTED.contains(&kind) && !wanted.lean);
        let ticket = ticket.map(|at| arg(comm).at(at.shared).at(at.count).u32(TICKET));
        let spec = hot(call(kind.name()).with(ticket.clone()).with_at_exit(ticket))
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
    group.add_named(binary, "ncclCommInitAll", call("create").with_at_exit([arg(0).array(COMM_LIST, arg(1), None)]));
    for (symbol, role, comm) in OTHERS {
        group.add_named(binary, symbol, call(role).with(identity(&arg(comm))).with(errors(&layout, &arg(comm))));
    }
    // A job asks for the words as it gives up, and may be gone before any look.
    group.add_named(binary, "ncclGetErrorString", Spec::point("explain").with([arg(0).u32(ERROR)]));
    let launch = hot(call("launch")).named("ncclLaunchKernel").with([arg(0).u64(COMM)]);
    if !group.add_named(binary, LAUNCH, launch.with(layout.persistent.map(|flag| arg(1).at(flag).u8(CAPTURED)))) {
        group.miss("ncclLaunchKernel", "the file is stripped of its local symbols", None);
    }
    group.description.unread.extend(lacks(binary, &layout));
    for unread in &mut group.description.unread {
        unread.version = layout.shown_version();
    }
}

/// What this file can yield neither to probes nor to looks.
fn lacks(binary: &Binary, layout: &Layout) -> Vec<Unread> {
    let mut lacks = Vec::new();
    if layout.identity.is_none() {
        lacks.push(layout.unread(Yield::Communicators, "the layout of a communicator failed the checks"));
    } else if layout.identity.is_some_and(|identity| identity.hash.is_none()) {
        lacks.push(layout.unread(Yield::Communicators, NO_HASH));
    } else if layout.counts.is_none() && layout.should_have_counts() {
        let why = "a communicator's counts were not found, so Seq is given only for communicators made while tracing, or by PyTorch";
        lacks.push(layout.unread(Yield::Counts, why));
    }
    if binary.function(LAUNCH).is_none() {
        lacks.push(layout.unread(Yield::Launches, "the file is stripped of its local symbols"));
    }
    lacks
}

fn identity(layout: &Layout, comm: &Place) -> Vec<Field> {
    let mut fields = Vec::new();
    if let Some(at) = layout.identity {
        fields.extend(at.hash.map(|hash| comm.at(hash).u64(HASH)));
        fields.extend([comm.at(at.rank).u32(RANK), comm.at(at.size).u32(SIZE), comm.at(at.device).u32(DEVICE)]);
    }
    fields.push(comm.u64(COMM));
    fields
}

fn errors(layout: &Layout, comm: &Place) -> Vec<Field> {
    let own = layout.error.map(|error| comm.at(error).u32(ERROR));
    own.into_iter().chain(layout.proxy_error.map(|at| comm.at(at.proxy).at(at.error).u32(PROXY_ERROR))).collect()
}

fn describe(group: &mut Group, layout: &Layout) {
    group.offsets([
        ("commHash", layout.identity.and_then(|it| it.hash)),
        ("rank", layout.identity.map(|it| it.rank)),
        ("nRanks", layout.identity.map(|it| it.size)),
        ("seqNumber", layout.counts),
        ("endMagic", layout.magic.map(|(_, end)| end)),
        ("persistent", layout.persistent),
        ("asyncResult", layout.error),
        ("proxyState", layout.proxy_error.map(|at| at.proxy)),
        ("proxyAsyncResult", layout.proxy_error.map(|at| at.error)),
    ]);
    if let Some(version) = layout.version {
        group.fact("version", version);
    }
    group.fact("unique_hashes", layout.has_unique_hashes());
}

/// Only `tracer probes` shows most of these: a look derives them for itself.
fn describe_transports(binary: &Binary, tickets: Option<Tickets>, group: &mut Group) {
    group.offsets([("sharedRes", tickets.map(|at| at.shared)), ("shared.collOpCount", tickets.map(|at| at.count))]);
    if let Some(layout) = transport::Layout::derive(binary) {
        group.offsets(layout.offsets());
    }
    group.offsets([("progress counters", transport::ProgressBlock::derive(binary).map(|block| block.pointer))]);
    for table in transport::nic_tables(binary) {
        group.fact(&format!("{} device size", table.plugin), table.stride);
    }
}
