//! How profilers' traces spell collectives and types.

use crate::timeline::CollectiveKind::{self, *};

/// Each has many spellings: `_allgather_base`, `all_gather`, `ncclKernel_AllGather_RING_LL`, `hcom_allGather_`.
pub fn kind_of(name: &str) -> Option<CollectiveKind> {
    // Where one word holds another, the longer comes first.
    let kinds = [
        ("allreduce", AllReduce),
        ("allgatherv", AllGatherV),
        ("allgather", AllGather),
        ("reducescatterv", ReduceScatterV),
        ("reducescatter", ReduceScatter),
        ("alltoallv", AllToAllV),
        ("alltoall", AllToAll),
        ("broadcast", Broadcast),
        ("reduce", Reduce),
        ("gather", Gather),
        ("scatter", Scatter),
        ("barrier", Barrier),
        ("sendrecv", BatchSendRecv),
        ("send", Send),
        ("recv", Recv),
        ("receive", Recv),
    ];
    let name = name.replace('_', "").to_lowercase();
    kinds.into_iter().find(|(word, _)| name.contains(word)).map(|(_, kind)| kind)
}

/// Whether a call of this name may pass another size on each rank. The forms that take a list of tensors may, and an
/// all-to-all has one name for all its forms.
pub fn may_be_uneven(name: &str) -> bool {
    match kind_of(name) {
        Some(AllGather | ReduceScatter) => !name.contains("base") && !name.contains("tensor"),
        kind => kind == Some(AllToAll),
    }
}

/// PyTorch's name for the type of a tensor that an operator's `Input type` gives as C++ does.
pub fn dtype_of_input(name: &str) -> &str {
    match name {
        "bool" => "Bool",
        "unsigned char" => "Byte",
        "signed char" => "Char",
        "short" | "short int" => "Short",
        "int" => "Int",
        "long" | "long int" | "long long" | "__int64" => "Long",
        "float" => "Float",
        "double" => "Double",
        "c10::complex<float>" => "ComplexFloat",
        "c10::complex<double>" => "ComplexDouble",
        _ => name.trim_start_matches("c10::"),
    }
}
