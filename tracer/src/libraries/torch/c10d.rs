//! PyTorch's process groups. Gloo has no API of its own beneath them, so its collectives are recorded here.

use super::groups::Names;
use super::{add_starting, after_result};
use crate::libraries::communicators::{Identity, digest};
use crate::libraries::decode::{Call, Context};
use crate::libraries::{Wanted, unanimous};
use crate::probe::{Field, Group, Key, Place, Spec};
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions_of};
use crate::timeline::CollectiveKind::{self, *};
use crate::timeline::{Api, Body, CallRole, Collective, CommLibrary, Timing};

const GROUP: Key = Key::new("group");
const NAME: Key = Key::new("name");
const RANK: Key = Key::new("rank");
const SIZE: Key = Key::new("size");
const SEQ: Key = Key::new("seq");
const COUNT: Key = Key::new("count");
const DTYPE: Key = Key::new("dtype");
const PEER: Key = Key::new("peer");
const ROOT: Key = Key::new("root");

/// Where a method has the tensor whose size is what one rank has for one other.
#[derive(Clone, Copy)]
enum Share {
    Tensor(u8),
    /// The first of a vector.
    First(u8),
    Unknown,
}

const METHODS: [(&str, CollectiveKind, Share); 23] = [
    ("allreduce", AllReduce, Share::First(1)),
    ("allreduce_coalesced", AllReduce, Share::Unknown),
    ("broadcast", Broadcast, Share::First(1)),
    ("reduce", Reduce, Share::First(1)),
    ("allgather", AllGather, Share::First(2)),
    ("_allgather_base", AllGather, Share::Tensor(2)),
    ("all_gather_single", AllGather, Share::Tensor(2)),
    ("allgather_coalesced", AllGather, Share::Unknown),
    ("allgather_into_tensor_coalesced", AllGather, Share::Unknown),
    ("all_gather_single_coalesced", AllGather, Share::Unknown),
    ("gather", Gather, Share::First(2)),
    ("scatter", Scatter, Share::First(1)),
    ("reduce_scatter", ReduceScatter, Share::First(1)),
    ("_reduce_scatter_base", ReduceScatter, Share::Tensor(1)),
    ("reduce_scatter_single", ReduceScatter, Share::Tensor(1)),
    ("reduce_scatter_tensor_coalesced", ReduceScatter, Share::Unknown),
    ("alltoall_base", AllToAll, Share::Unknown),
    ("all_to_all_single", AllToAll, Share::Unknown),
    ("alltoall", AllToAll, Share::Unknown),
    ("barrier", Barrier, Share::Unknown),
    ("send", Send, Share::First(1)),
    ("recv", Recv, Share::First(1)),
    ("recvAnysource", Recv, Share::First(1)),
];

/// `c10::ScalarType`, as far as it has been the same in every release.
const DTYPES: [&str; 16] = [
    "Byte",
    "Char",
    "Short",
    "Int",
    "Long",
    "Half",
    "Float",
    "Double",
    "ComplexHalf",
    "ComplexFloat",
    "ComplexDouble",
    "Bool",
    "",
    "",
    "",
    "BFloat16",
];

const GLOO: &str = "_ZN4c10d16ProcessGroupGloo";
/// Their own libraries record their collectives, so these give only the time that PyTorch spends around them.
const OTHER_BACKENDS: [&str; 4] =
    [NCCL_BACKENDS[0], NCCL_BACKENDS[1], "_ZN4c10d15ProcessGroupUCC", "_ZN4c10d15ProcessGroupMPI"];
pub const NCCL_BACKENDS: [&str; 2] = ["_ZN4c10d16ProcessGroupNCCL", "_ZN4c10d5nccl216ProcessGroupNCCL"];

pub fn may_be_in(binary: &Binary) -> bool {
    OTHER_BACKENDS.iter().any(|class| binary.function(&format!("{class}7barrierERKNS_14BarrierOptionsE")).is_some())
}

#[derive(Debug, Default)]
struct Layout {
    /// In a backend: its rank, which its size follows; its group's name; and gloo's count of collectives.
    rank: Option<u32>,
    name: Option<u32>,
    count: Option<u32>,
    /// In a tensor: its type, which follows its number of elements.
    dtype: Option<u32>,
}

impl Layout {
    fn derive(binary: &Binary) -> Self {
        let this = Value::argument(0);
        let stores = |symbol| {
            actions_of(binary, symbol).into_iter().filter_map(move |action| match action {
                Action::Store { at, value, .. } => Some((at.field_of(this)?, value)),
                _ => None,
            })
        };
        let built: Vec<_> = stores("_ZN4c10d7BackendC2Eii").collect();
        // After the table of methods and the reference counts, which start as constants.
        let rank = built.iter().filter(|(at, value)| *at > 0 && value.as_constant().is_none()).map(|(at, _)| *at).min();
        // An empty string points into itself.
        let name = built.iter().filter(|(at, value)| value.field_of(this) == Some(at + 16)).map(|(at, _)| *at).min();
        let count = unanimous(stores("_ZN4c10d16ProcessGroupGloo7nextTagEv").map(|(at, _)| at));
        let loads = |symbol, wanted| {
            actions_of(binary, symbol).into_iter().filter_map(move |action| match action {
                Action::Load { at, width } if width == wanted => at.field_of(at.base()),
                _ => None,
            })
        };
        let dtype = unanimous(loads("_ZNK3c1010TensorImpl8itemsizeEv", 2))
            .filter(|&dtype| loads("_ZN2at6native9sym_numelERKNS_6TensorE", 8).any(|numel| numel + 8 == dtype));
        Self { rank, name, count, dtype }
    }

    fn fields(&self, argument: impl Fn(u8) -> Place, method: &str, kind: CollectiveKind, share: Share) -> Vec<Field> {
        let this = argument(0);
        let mut fields = vec![this.u64(GROUP)];
        fields.extend(self.rank.into_iter().flat_map(|rank| [this.at(rank).u32(RANK), this.at(rank + 4).u32(SIZE)]));
        fields.extend(self.name.map(|name| this.at(name).text(NAME, 48)));
        fields.extend(self.count.filter(|_| !kind.is_point_to_point()).map(|count| this.at(count).u32(SEQ)));
        let tensor = match share {
            Share::Tensor(index) => Some(argument(index).at(0)),
            Share::First(index) => Some(argument(index).at(0).at(0)),
            Share::Unknown => None,
        };
        if let Some((tensor, dtype)) = tensor.zip(self.dtype) {
            fields.extend([tensor.at(dtype - 8).u64(COUNT), tensor.at(dtype).u16(DTYPE)]);
        }
        // These options start with the root. Those of a reduction start with an operation whose size has changed.
        fields.extend(match method {
            "send" | "recv" => Some(argument(2).u32(PEER)),
            "broadcast" => Some(argument(2).at(0).u32(ROOT)),
            "gather" | "scatter" => Some(argument(3).at(0).u32(ROOT)),
            _ => None,
        });
        fields
    }
}

pub fn add(binary: &Binary, wanted: &Wanted, group: &mut Group) {
    let members = binary.functions_starting("_ZN4c10d");
    let methods = |class: &'static str| {
        members.iter().filter(|function| !function.name.contains('.')).filter_map(move |function| {
            let rest = function.name.strip_prefix(class)?;
            let is_it = |method: &str| rest.starts_with(&format!("{}{method}E", method.len()));
            METHODS.iter().find(|(method, ..)| is_it(method)).map(|row| (function, row))
        })
    };
    let names = Names::derive(binary);
    let group_names = || names.into_iter().flat_map(|names| names.fields(&after_result(binary, 0)));
    if let Some(names) = names {
        group.fact("pg_uid_", names.name);
    }
    if methods(GLOO).next().is_some() {
        let layout = Layout::derive(binary);
        for (function, &(method, kind, share)) in methods(GLOO) {
            let fields = layout.fields(|index| after_result(binary, index), method, kind, share);
            let spec = Spec::span(kind.name()).named(format!("gloo_{}", kind.name()));
            group.add(binary, function, spec.with(fields).with(group_names()));
        }
        let offsets =
            [("rank_", layout.rank), ("pg_uid_", layout.name), ("counter", layout.count), ("dtype", layout.dtype)];
        offsets.iter().for_each(|&(name, offset)| offset.into_iter().for_each(|offset| group.fact(name, offset)));
    }
    if wanted.lean {
        return;
    }
    for (function, (method, ..)) in OTHER_BACKENDS.into_iter().flat_map(methods) {
        group.add(binary, function, Spec::span("c10d").named(format!("c10d::{method}")).with(group_names()));
    }
    if methods(GLOO).next().is_some() {
        let mut add = |prefix, name, role| add_starting(binary, group, prefix, name, Spec::span(role));
        add("_ZN4c10d16ProcessGroupGloo9AsyncWork7executeE", "gloo::execute", "c10d");
        add("_ZN4c10d4Work4waitE", "c10d::Work::wait", "c10d_wait");
        add("_ZN4c10d7Reducer17finalize_backwardE", "c10d::Reducer::finalize_backward", "c10d_wait");
    }
}

pub fn leave(call: Call, context: &mut Context) {
    let entry = &call.entry;
    let Some(kind) = CollectiveKind::from_name(entry.role()) else {
        let role = if entry.role() == "c10d_wait" { CallRole::Synchronize } else { CallRole::Other };
        return context.output.push(call.item(Body::Call(call.api(Api::C10d, role))));
    };
    // Gloo makes some collectives out of others.
    if context.thread.is_inside(|open| CollectiveKind::from_name(open.entry.role()).is_some()) {
        return;
    }
    let place = entry.u32(RANK).zip(entry.u32(SIZE)).filter(|(rank, size)| rank < size);
    let member = place.zip(entry.u64(GROUP)).map(|((rank, size), address)| {
        let name = entry.text(NAME).filter(|name| !name.is_empty());
        let id = name.map(|name| name.parse().unwrap_or_else(|_| digest(&name)));
        let member = context.member(Identity { library: CommLibrary::Gloo, address, id, rank, size });
        let evidence = context.output.communicators.of(member);
        evidence.is_unique = true;
        if evidence.process_group.is_none() {
            evidence.process_group = entry.process_group();
        }
        member
    });
    let mut collective = Collective {
        member,
        seq: entry.u64(SEQ),
        dtype: context.output.dtype(&DTYPES, entry.u64(DTYPE)),
        root: entry.u32(ROOT),
        peer: entry.u32(PEER),
        ..Collective::new(CommLibrary::Gloo, kind, Timing::HostEnqueue)
    };
    if let Some(count) = entry.u64(COUNT) {
        collective.count_per_rank(count, place.map(|(rank, _)| rank), place.map(|(_, size)| size));
    }
    let mut item = call.item(Body::Collective(collective));
    context.issue(&mut item);
    context.output.push(item);
}
