//! PyTorch's process groups: the methods that every backend has, and the time that is spent around them.

use super::after_result;
use super::backends::{self, Class};
use super::groups::{self, Names};
use super::threads::ThreadState;
use crate::libraries::Wanted;
use crate::libraries::communicators::Identity;
use crate::libraries::decode::{Call, Context, Event};
use crate::probe::{Field, Group, Key, Spec};
use crate::target::binary::{Binary, Function};
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::unread::Yield;
use crate::timeline::{Body, CallRole, MemberId};

pub struct Method {
    pub name: &'static str,
    pub kind: CollectiveKind,
    pub share: Share,
}

const fn method(name: &'static str, kind: CollectiveKind, share: Share) -> Method {
    Method { name, kind, share }
}

/// Where a method has the tensor whose size is what one rank has for one other.
#[derive(Clone, Copy)]
pub enum Share {
    Tensor(u8),
    /// The first of a vector.
    First(u8),
    Unknown,
}

pub const METHODS: [Method; 23] = [
    method("allreduce", AllReduce, Share::First(1)),
    method("allreduce_coalesced", AllReduce, Share::Unknown),
    method("broadcast", Broadcast, Share::First(1)),
    method("reduce", Reduce, Share::First(1)),
    method("allgather", AllGather, Share::First(2)),
    method("_allgather_base", AllGather, Share::Tensor(2)),
    method("all_gather_single", AllGather, Share::Tensor(2)),
    method("allgather_coalesced", AllGather, Share::Unknown),
    method("allgather_into_tensor_coalesced", AllGather, Share::Unknown),
    method("all_gather_single_coalesced", AllGather, Share::Unknown),
    method("gather", Gather, Share::First(2)),
    method("scatter", Scatter, Share::First(1)),
    method("reduce_scatter", ReduceScatter, Share::First(1)),
    method("_reduce_scatter_base", ReduceScatter, Share::Tensor(1)),
    method("reduce_scatter_single", ReduceScatter, Share::Tensor(1)),
    method("reduce_scatter_tensor_coalesced", ReduceScatter, Share::Unknown),
    method("alltoall_base", AllToAll, Share::Unknown),
    method("all_to_all_single", AllToAll, Share::Unknown),
    method("alltoall", AllToAll, Share::Unknown),
    method("barrier", Barrier, Share::Unknown),
    method("send", Send, Share::First(1)),
    method("recv", Recv, Share::First(1)),
    method("recvAnysource", Recv, Share::First(1)),
];

/// These tell the library's calls what it may not know itself.
static NUMBERING_BACKENDS: [&Class; 3] = [&backends::NCCL, &backends::NCCL2, &backends::HCCL];

const BACKEND: Key = Key::new("backend");
const RANK: Key = Key::new("group_rank");
const SIZE: Key = Key::new("group_size");
/// How many collectives came before. NCCL's groups start their `Seq` at one, and have a key of their own.
const HCCL_COUNT: Key = Key::new("hccl_count");
const NCCL_COUNT: Key = Key::new("nccl_count");
const PEER: Key = Key::new("group_peer");

/// What a process group says of the call that it is making.
#[derive(Clone, Copy, PartialEq)]
pub struct GroupCall {
    /// For HCCL, whose own communicators show nothing.
    pub member: Option<MemberId>,
    /// Of the first collective that the call makes.
    pub seq: Option<u64>,
    /// By its rank in the group.
    pub peer: Option<u32>,
}

fn has_class(binary: &Binary, prefix: &str) -> bool {
    ["NS_", "N4c10d"]
        .iter()
        .any(|scope| binary.function(&format!("{prefix}7barrierERK{scope}14BarrierOptionsE")).is_some())
}

pub fn may_be_in(binary: &Binary) -> bool {
    plain_prefixes().any(|prefix| has_class(binary, &prefix))
        || NUMBERING_BACKENDS.iter().any(|class| has_class(binary, class.prefix))
}

fn plain_prefixes() -> impl Iterator<Item = String> {
    backends::PLAIN_CLASSES.into_iter().map(|name| format!("_ZN4c10d{}{name}", name.len()))
}

/// The functions of a backend's class that are such methods.
pub fn methods(binary: &Binary, class: &str) -> Vec<(Function, &'static Method)> {
    let mut found = Vec::new();
    for function in binary.functions_starting(class).into_iter().filter(|function| !function.name.contains('.')) {
        let rest = &function.name[class.len()..];
        if let Some(method) = METHODS.iter().find(|it| rest.starts_with(&format!("{}{}E", it.name.len(), it.name))) {
            found.push((function, method));
        }
    }
    found
}

/// The fields that give the name of a method's group.
pub fn group_fields(binary: &Binary, names: Option<Names>) -> Vec<Field> {
    names.into_iter().flat_map(|names| names.fields(&after_result(binary, 0))).collect()
}

pub(super) fn add(binary: &Binary, wanted: &Wanted, group: &mut Group) {
    let names = Names::derive(binary);
    group.offsets([("pg_uid_", names.map(|names| names.name))]);
    let span = |method: &Method| {
        let spec = Spec::span("c10d").named(format!("c10d::{}", method.name));
        spec.with(group_fields(binary, names)).yielding(Some(Yield::Groups))
    };
    for class in NUMBERING_BACKENDS.into_iter().filter(|class| has_class(binary, class.prefix)) {
        // Without these, HCCL's calls have no communicator at all.
        if wanted.lean && class.library.is_wrapper {
            continue;
        }
        let layout = Layout { rank: backends::rank(binary, class), count: backends::count(binary, class) };
        group.offsets([("backend.rank_", layout.rank), ("backend.seq_", layout.count)]);
        for (function, method) in methods(binary, class.prefix) {
            group.add(binary, &function, span(method).with(numbering_fields(binary, class, layout, method)));
        }
    }
    if wanted.lean {
        return;
    }
    for (function, method) in plain_prefixes().flat_map(|prefix| methods(binary, &prefix)) {
        group.add(binary, &function, span(method));
    }
    if !methods(binary, backends::GLOO.prefix).is_empty() {
        let mut add = |prefix, name, spec| group.add_starting(binary, prefix, name, spec);
        add("_ZN4c10d16ProcessGroupGloo9AsyncWork7executeE", "gloo::execute", Spec::span("c10d").yielding(None));
        add("_ZN4c10d4Work4waitE", "c10d::Work::wait", Spec::span("c10d_wait"));
        add("_ZN4c10d7Reducer17finalize_backwardE", "c10d::Reducer::finalize_backward", Spec::span("c10d_wait"));
    }
}

/// Where a backend keeps what.
#[derive(Clone, Copy)]
struct Layout {
    /// Its size follows.
    rank: Option<u32>,
    count: Option<u32>,
}

fn numbering_fields(binary: &Binary, class: &Class, layout: Layout, method: &Method) -> Vec<Field> {
    let this = after_result(binary, 0);
    let count = layout.count.filter(|_| !method.kind.is_point_to_point());
    if class.library.is_wrapper {
        return count.map(|count| this.at(count).u64(NCCL_COUNT)).into_iter().collect();
    }
    let mut fields = vec![this.u64(BACKEND)];
    fields.extend(layout.rank.into_iter().flat_map(|rank| [this.at(rank).u32(RANK), this.at(rank + 4).u32(SIZE)]));
    fields.extend(count.map(|count| this.at(count).u64(HCCL_COUNT)));
    if matches!(method.name, "send" | "recv") {
        fields.push(after_result(binary, 2).u32(PEER));
    }
    fields
}

pub(super) fn enter(entry: &Event, context: &mut Context) {
    let seq_of = |key, class: &Class| entry.u64(key).map(|count| class.next_seq(count));
    let call = GroupCall {
        member: hccl_member(entry, context),
        seq: seq_of(NCCL_COUNT, &backends::NCCL).or_else(|| seq_of(HCCL_COUNT, &backends::HCCL)),
        peer: entry.u32(PEER),
    };
    context.thread.states.get_or_default::<ThreadState>().group_calls.push(call);
}

fn hccl_member(entry: &Event, context: &mut Context) -> Option<MemberId> {
    let address = entry.u64(BACKEND)?;
    let group = groups::group_of(entry)?;
    let size = entry.u32(SIZE)?;
    let rank = entry.u32(RANK).filter(|&rank| rank < size)?;
    let id = Some(backends::id_of(&group.name));
    let member = context.member(Identity { library: backends::HCCL.library, address, id, rank, size });
    let evidence = context.output.communicators.of(member);
    evidence.is_unique = true;
    evidence.process_group = Some(group);
    Some(member)
}

pub(super) fn leave(call: Call, context: &mut Context) {
    if call.entry.role() == "c10d" {
        context.thread.states.get_or_default::<ThreadState>().group_calls.pop();
    }
    let role = if call.entry.role() == "c10d_wait" { CallRole::Synchronize } else { CallRole::Other };
    let body = Body::Call(call.api(role, context.output));
    context.output.push(call.item(body));
}
