//! PyTorch's process groups: the methods that every backend has, and the time that is spent around them.

use super::after_result;
use super::groups::Names;
use crate::libraries::decode::{Call, Context};
use crate::libraries::{Wanted, gloo};
use crate::probe::{Field, Group, Spec};
use crate::target::binary::{Binary, Function};
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::{Body, CallRole};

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

/// Their own libraries record their collectives, so these give only the time that PyTorch spends around them.
const OTHER_BACKENDS: [&str; 4] =
    [NCCL_BACKENDS[0], NCCL_BACKENDS[1], "_ZN4c10d15ProcessGroupUCC", "_ZN4c10d15ProcessGroupMPI"];
pub const NCCL_BACKENDS: [&str; 2] = ["_ZN4c10d16ProcessGroupNCCL", "_ZN4c10d5nccl216ProcessGroupNCCL"];

pub fn may_be_in(binary: &Binary) -> bool {
    OTHER_BACKENDS.iter().any(|class| binary.function(&format!("{class}7barrierERKNS_14BarrierOptionsE")).is_some())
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
    if wanted.lean {
        return;
    }
    for (function, method) in OTHER_BACKENDS.into_iter().flat_map(|class| methods(binary, class)) {
        let spec = Spec::span("c10d").named(format!("c10d::{}", method.name));
        group.add(binary, &function, spec.with(group_fields(binary, names)));
    }
    if !methods(binary, gloo::CLASS).is_empty() {
        let mut add = |prefix, name, role| group.add_starting(binary, prefix, name, Spec::span(role));
        add("_ZN4c10d16ProcessGroupGloo9AsyncWork7executeE", "gloo::execute", "c10d");
        add("_ZN4c10d4Work4waitE", "c10d::Work::wait", "c10d_wait");
        add("_ZN4c10d7Reducer17finalize_backwardE", "c10d::Reducer::finalize_backward", "c10d_wait");
    }
}

pub(super) fn leave(call: Call, context: &mut Context) {
    let role = if call.entry.role() == "c10d_wait" { CallRole::Synchronize } else { CallRole::Other };
    let body = Body::Call(call.api(role, context.output));
    context.output.push(call.item(body));
}
