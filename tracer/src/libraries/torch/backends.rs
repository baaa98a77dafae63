//! The objects behind PyTorch's process groups. Each knows its rank, its size, its group's name and its count of
//! collectives, whether or not the library beneath shows those.

use crate::libraries::digest::Digest;
use crate::libraries::{gloo, hccl, unanimous};
use crate::target::binary::{Binary, Function};
use crate::target::code::{Action, Value, actions, actions_of};
use crate::timeline::CommLibrary;

/// The groups of `ProcessGroupNCCL`. One may have several communicators, and numbers all its collectives together.
pub static GROUPS: CommLibrary = CommLibrary {
    name: "c10d",
    title: "group",
    counts_each_kind: false,
    has_random_ids: false,
    shows_completion: false,
    runs_on_device: true,
    is_wrapper: true,
    may_count_transfers: false,
};

pub struct Class {
    /// How the symbols of its methods start.
    pub prefix: &'static str,
    /// As a stack shows it.
    pub name: &'static str,
    pub package: &'static str,
    pub library: &'static CommLibrary,
    pub recording: Recording,
    /// The `Seq` of a group's first collective.
    first_seq: u64,
}

/// How the calls of a backend get into a Flight Recorder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recording {
    /// It has a recorder of its own. These are the symbols that the pointer to it has had.
    Own(&'static [&'static str]),
    /// A hook on its process group writes them to a recorder whose name starts this way.
    ByHook(&'static str),
    None,
}

pub static CLASSES: [&Class; 4] = [&HCCL, &NCCL, &NCCL2, &GLOO];

/// Their own libraries record their collectives, so these give only the time that PyTorch spends around them.
pub const PLAIN_CLASSES: [&str; 2] = ["ProcessGroupUCC", "ProcessGroupMPI"];

pub static GLOO: Class = Class {
    prefix: "_ZN4c10d16ProcessGroupGloo",
    name: "c10d::ProcessGroupGloo",
    package: "torch",
    library: &gloo::COMMS,
    recording: Recording::Own(&["_ZZN4c10d14FlightRecorderIN3c105EventEE3getEvE8instance"]),
    first_seq: 0,
};

/// Its `Seq` is the number that PyTorch's own logs and dumps give.
pub static NCCL: Class = Class {
    prefix: "_ZN4c10d16ProcessGroupNCCL",
    name: "c10d::ProcessGroupNCCL",
    package: "torch",
    library: &GROUPS,
    recording: Recording::Own(&[
        "_ZZN4c10d14FlightRecorderIN3c104cuda9CUDAEventEE3getEvE8instance",
        "_ZZN4c10d14FlightRecorderIN2at4cuda9CUDAEventEE3getEvE8instance",
        "_ZZN4c10d14FlightRecorder3getEvE8instance",
    ]),
    first_seq: 1,
};

/// The backend `nccl2`, which `nccl` means from 2.15 on, and which `nccl-lazy` wraps.
pub static NCCL2: Class = Class {
    prefix: "_ZN4c10d5nccl216ProcessGroupNCCL",
    name: "c10d::nccl2::ProcessGroupNCCL",
    recording: Recording::ByHook("nccl"),
    ..NCCL
};

pub static HCCL: Class = Class {
    prefix: "_ZN8c10d_npu16ProcessGroupHCCL",
    name: "c10d_npu::ProcessGroupHCCL",
    package: "torch_npu",
    library: &hccl::COMMS,
    recording: Recording::None,
    first_seq: 0,
};

/// The class of backend that a function is a method of: `c10d::ProcessGroupGloo` of `c10d::ProcessGroupGloo::runLoop`.
pub fn class_of(function: &str) -> Option<&str> {
    const WORD: &str = "::ProcessGroup";
    let start = function.find(WORD).filter(|_| function.starts_with("c10d"))? + WORD.len();
    let length = function[start..].find("::").filter(|&length| length > 0)?;
    Some(&function[..start + length])
}

pub fn is_known(class: &str) -> bool {
    CLASSES.iter().any(|known| known.name == class) || PLAIN_CLASSES.iter().any(|name| class.ends_with(name))
}

/// The class that writes a Flight Recorder's entry of this name, such as `nccl2:all_reduce`.
pub fn of_entry(name: &str) -> Option<&'static Class> {
    match name.split_once(':')?.0 {
        "gloo" => Some(&GLOO),
        backend if backend != "nccl" && backend.starts_with("nccl") => Some(&NCCL2),
        _ => Some(&NCCL),
    }
}

impl Class {
    /// The `Seq` of the collective that follows so many.
    pub fn next_seq(&self, count: u64) -> u64 {
        count.saturating_add(self.first_seq)
    }

    pub fn is_hooked(&self) -> bool {
        matches!(self.recording, Recording::ByHook(_))
    }

    pub fn constant_method(&self, mangled: &str) -> String {
        format!("_ZNK{}{mangled}", &self.prefix[3..])
    }

    pub fn table_symbol(&self) -> String {
        format!("_ZTV{}E", &self.prefix[2..])
    }
}

/// The id of the communicator that stands for a group of this name.
pub fn id_of(name: &str) -> u64 {
    name.parse().unwrap_or_else(|_| Digest::new().bytes(name).finish())
}

/// Where a backend has its count of collectives, if every member has the same.
pub fn count(binary: &Binary, class: &Class) -> Option<u32> {
    if class.prefix == GLOO.prefix {
        return gloo_count(binary);
    }
    let getter = format!("{}25getSequenceNumberForGroupEv", class.prefix);
    let count = unanimous(loads(binary, &getter, Value::argument(0), 8))?;
    counts_only_collectives(binary, class, count).then_some(count)
}

/// Where a backend that has only one communicator keeps it.
pub fn communicator(binary: &Binary, class: &Class) -> Option<u32> {
    unanimous(loads(binary, &class.constant_method("10getCommPtrEv"), Value::argument(0), 8))
}

/// From a backend's own file. One method reads the rank alone, and another the size behind it.
pub fn rank(binary: &Binary, class: &Class) -> Option<u32> {
    let rank = unanimous(loads(binary, &class.constant_method("10globalRankEv"), Value::argument(0), 4))?;
    loads(binary, &class.constant_method("10groupRanksEv"), Value::argument(0), 4).contains(&(rank + 4)).then_some(rank)
}

/// The fields of its object that a method reads.
pub fn loads(binary: &Binary, symbol: &str, this: Value, wanted_width: u8) -> Vec<u32> {
    let field = |action| match action {
        Action::Load { at, width } if width == wanted_width => at.field_of(this),
        _ => None,
    };
    actions_of(binary, symbol).into_iter().filter_map(field).collect()
}

/// The fields of its object that a method writes, each with its value.
pub fn stores(binary: &Binary, symbol: &str) -> Vec<(u32, Value)> {
    let field = |action| match action {
        Action::Store { at, value, .. } => Some((at.field_of(Value::argument(0))?, value)),
        _ => None,
    };
    actions_of(binary, symbol).into_iter().filter_map(field).collect()
}

pub const CONSTRUCTOR: &str = "_ZN4c10d7BackendC2Eii";

/// Where every backend has its rank, from libtorch_cpu. It comes after the table of methods and the reference counts,
/// which start as constants.
pub fn base_rank(binary: &Binary) -> Option<u32> {
    let given = stores(binary, CONSTRUCTOR).into_iter().filter(|(at, value)| *at > 0 && value.as_constant().is_none());
    given.map(|(at, _)| at).min()
}

fn gloo_count(binary: &Binary) -> Option<u32> {
    unanimous(stores(binary, "_ZN4c10d16ProcessGroupGloo7nextTagEv").into_iter().map(|(at, _)| at))
}

/// Older releases add their sends and receives to the count, and so differ by rank.
fn counts_only_collectives(binary: &Binary, class: &Class, count: u32) -> bool {
    let writes = |method: &str, this: Value| {
        let functions = binary.functions_starting(&format!("{}{method}", class.prefix));
        functions.iter().filter(|it| !it.is_cold_twin()).any(|it| writes_field(binary, it, this, count, 2))
    };
    let this = Value::argument(super::result_arguments(binary));
    writes("9broadcastE", this) && !writes("4sendE", this) && !writes("15startCoalescingE", Value::argument(0))
}

/// Follows `this` into the functions that it is passed to, `depth` calls deep.
fn writes_field(binary: &Binary, function: &Function, this: Value, field: u32, depth: u32) -> bool {
    actions(binary, function).into_iter().any(|action| match action {
        // A compiler may add to two neighbouring counts at once.
        Action::Store { at, width, .. } => {
            at.field_of(this).is_some_and(|start| (start..start + u32::from(width)).contains(&field))
        }
        Action::Call { callee, arguments, .. } if depth > 0 => {
            let index = arguments[..2].iter().position(|&argument| argument == this);
            index
                .and_then(|index| Some((callee.function(binary)?, Value::argument(index as u8))))
                .is_some_and(|(callee, this)| writes_field(binary, &callee, this, field, depth - 1))
        }
        _ => false,
    })
}
