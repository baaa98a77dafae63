//! The names of PyTorch's process groups, and in a live process, the NCCL communicators that each one owns.

use super::backends::{self, HCCL, NCCL};
use crate::libraries::decode::{Context, Event};
use crate::probe::{Field, Key, Place};
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions};
use crate::target::process::Process;
use crate::timeline::{MemberId, ProcessGroup};

/// On a call that makes collectives for a process group.
const NAME: Key = Key::new("group_name");
const DESCRIPTION: Key = Key::new("group_description");

const STRING_BYTES: u32 = 32;
/// In libstdc++'s old ABI a string is one pointer. In both, the pointer to the characters comes first.
const OLD_STRING_BYTES: u32 = 8;
/// The rank, the size and the level of debugging lie before the name.
const RANK_TO_NAME: u32 = 16;
const MAX_TEXT_BYTES: u16 = 256;
/// Bounds on the search through a backend, one of its maps, and PyTorch's wrapper of a communicator.
const BACKEND_BYTES: u64 = 4096;
const MAX_MAP_ENTRIES: usize = 4096;
const WRAPPER_BYTES: u64 = 512;

/// Where a `c10d::Backend` has the name of its group, which the description follows.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    pub name: u32,
    string_bytes: u32,
}

impl Names {
    pub fn derive(binary: &Binary) -> Option<Self> {
        Self::from_setter(binary)
            .or_else(|| Self::from_constructor(binary))
            .or_else(|| Self::from_log_prefix(binary))
            .or_else(|| Self::in_older_torch_npu(binary))
    }

    /// The setter passes the field on to be assigned to, or does that itself. Before 2.10 there is none.
    fn from_setter(binary: &Binary) -> Option<Self> {
        let setter = binary.functions_starting("_ZN4c10d7Backend11setGroupUidE").pop()?;
        let touched = |action| match action {
            Action::Call { arguments, .. } => Some(arguments[0]),
            Action::Load { at, .. } | Action::Store { at, .. } => Some(at),
            _ => None,
        };
        let fields = actions(binary, &setter).into_iter().filter_map(|it| touched(it)?.field_of(Value::argument(0)));
        let name = fields.filter(|&field| field > 0).min()?;
        let string_bytes = if setter.name.ends_with("RKSs") { OLD_STRING_BYTES } else { STRING_BYTES };
        Some(Self { name, string_bytes })
    }

    /// An empty string points into itself, and a backend starts with two of them side by side.
    fn from_constructor(binary: &Binary) -> Option<Self> {
        let stores = backends::stores(binary, backends::CONSTRUCTOR);
        let is_string = |&&(at, value): &&(u32, Value)| value.field_of(Value::argument(0)) == Some(at + 16);
        let strings: Vec<_> = stores.iter().filter(is_string).map(|(at, _)| *at).collect();
        let name = *strings.iter().min()?;
        strings.contains(&(name + STRING_BYTES)).then_some(Self { name, string_bytes: STRING_BYTES })
    }

    /// The method that starts each line of NCCL's log must look at the description, to see whether it is empty.
    fn from_log_prefix(binary: &Binary) -> Option<Self> {
        let name = backends::rank(binary, &NCCL)? + RANK_TO_NAME;
        let this = Value::argument(super::result_arguments(binary));
        let reads = |method, field| backends::loads(binary, &NCCL.constant_method(method), this, 8).contains(&field);
        if reads("15createLogPrefixB5cxx11Ev", name + STRING_BYTES + 8) {
            Some(Self { name, string_bytes: STRING_BYTES })
        } else if reads("15createLogPrefixEv", name + OLD_STRING_BYTES) {
            Some(Self { name, string_bytes: OLD_STRING_BYTES })
        } else {
            None
        }
    }

    /// Before 2.10 it has no code that touches the names. Its base class has had them in one place since it could split.
    fn in_older_torch_npu(binary: &Binary) -> Option<Self> {
        binary.function("_ZNK4c10d7Backend17supportsSplittingEv")?;
        let has_new_strings = binary.function(&HCCL.constant_method("14getBackendNameB5cxx11Ev")).is_some();
        let string_bytes = if has_new_strings { STRING_BYTES } else { OLD_STRING_BYTES };
        Some(Self { name: backends::rank(binary, &HCCL)? + RANK_TO_NAME, string_bytes })
    }

    pub fn fields(self, backend: &Place) -> [Field; 2] {
        [
            backend.at(self.name).text(NAME, MAX_TEXT_BYTES),
            backend.at(self.name + self.string_bytes).text(DESCRIPTION, MAX_TEXT_BYTES),
        ]
    }

    pub fn read(self, process: &Process, backend: u64) -> Option<ProcessGroup> {
        let name = backend + u64::from(self.name);
        ProcessGroup::new(&string(process, name)?, &string(process, name + u64::from(self.string_bytes))?)
    }
}

/// The process group that a call was made for, where its site reads that.
pub fn group_of(call: &Event) -> Option<ProcessGroup> {
    ProcessGroup::new(&call.text(NAME)?, &call.text(DESCRIPTION)?)
}

/// Gives a communicator the group of the innermost open call that has one.
pub fn name_group(member: MemberId, context: &mut Context) {
    if context.thread.open.is_empty() {
        return;
    }
    let known = &mut context.output.communicators.of(member).process_group;
    if known.is_none() {
        *known = context.thread.open.iter().rev().find_map(|open| group_of(&open.entry));
    }
}

fn string(process: &Process, address: u64) -> Option<String> {
    process.peek_text(process.peek(address)?, MAX_TEXT_BYTES.into())
}

/// The words at `address`, as far as they can be read.
fn words(process: &Process, address: u64, bytes: u64) -> Vec<u64> {
    let mut words = vec![0; bytes as usize / 8];
    let length = process.read_memory(address, bytemuck::cast_slice_mut(&mut words));
    words.truncate(length / 8);
    words
}

impl Names {
    /// Those of `communicators` that an NCCL backend holds. No more than `room` bytes are the backend's.
    pub fn communicators_of(
        self,
        process: &Process,
        backend: u64,
        room: Option<u64>,
        communicators: &[u64],
    ) -> Vec<u64> {
        let fields = words(process, backend, room.unwrap_or(u64::MAX).min(BACKEND_BYTES));
        let mut maps = fields.into_iter().map(|field| self.communicators_in_map(process, field, communicators));
        maps.find(|held| !held.is_empty()).unwrap_or_default()
    }

    /// Reads `first` as the first node of a hash map from a device's key, such as `0` or `0:1`, to a wrapper.
    fn communicators_in_map(self, process: &Process, first: u64, communicators: &[u64]) -> Vec<u64> {
        let is_key = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b':');
        let mut held = Vec::new();
        let mut node = first;
        for _ in 0..MAX_MAP_ENTRIES {
            let key = node.wrapping_add(8);
            if node == 0 || !string(process, key).is_some_and(|text| is_key(&text)) {
                break;
            }
            let Some(wrapper) = process.peek(key + u64::from(self.string_bytes)) else { break };
            held.extend(words(process, wrapper, WRAPPER_BYTES).into_iter().find(|word| communicators.contains(word)));
            node = process.peek(node).unwrap_or(0);
        }
        held
    }
}
