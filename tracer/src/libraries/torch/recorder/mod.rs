//! PyTorch's Flight Recorder: a ring of the last calls of each backend, read from a live process or from a dump.

pub mod anchor;
mod callers;
mod containers;
mod entry;
mod history;
pub mod live;

use std::collections::BTreeMap;

pub use callers::is_lone_transfer;
pub use history::add_history;

use crate::timeline::history::{LastNumbers, Tensor};
use crate::timeline::python::PythonFrame;
use crate::timeline::{ProcessGroup, UnixNanos};

/// What a user must set.
pub const SWITCH: &str = "TORCH_FR_BUFFER_SIZE=2000 (TORCH_NCCL_TRACE_BUFFER_SIZE in older releases)";

/// All that one recorder holds, in PyTorch's own terms.
#[derive(Debug, Default)]
pub struct Contents {
    /// Oldest first.
    pub entries: Vec<Entry>,
    /// By [`Entry::group_id`].
    pub statuses: BTreeMap<u64, LastNumbers>,
    /// By the name of a group, its ranks in the job. Gloo leaves the names out.
    pub members: BTreeMap<String, Vec<u32>>,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub id: u64,
    /// The process's own number for the backend, which other ranks need not share.
    pub group_id: u64,
    pub group: ProcessGroup,
    /// The group's counts as they were once this call had been made.
    pub collective_seq: u64,
    pub transfer_seq: u64,
    /// The entry that ends a batch has that of the batch's last call.
    pub operation_id: u64,
    /// As `nccl:all_reduce` or `nccl:send 0->1`.
    pub name: String,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    pub issuer: Option<PythonFrame>,
    pub created: UnixNanos,
    pub has_started: bool,
    pub completed: Option<UnixNanos>,
    /// PyTorch no longer waits for it, whether it ended well or not.
    pub is_retired: bool,
    /// Its stack shows that it is a send or a receive outside any batch.
    pub is_lone_transfer: bool,
}

impl Entry {
    fn is_transfer(&self) -> bool {
        self.name.contains(":send") || self.name.contains(":recv")
    }
}

impl Contents {
    /// The entries of the latest group of this name. A job that forms anew uses its names again.
    pub fn entries_of(&self, name: &str) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.entries.iter().filter(|entry| entry.group.name == name).collect();
        let latest = entries.iter().map(|entry| entry.group_id).max();
        entries.retain(|entry| Some(entry.group_id) == latest);
        entries
    }

    pub fn knows(&self, group: &str) -> bool {
        self.members.contains_key(group) || self.entries.iter().any(|entry| entry.group.name == group)
    }

    pub fn has_namesakes(&self) -> bool {
        let mut ids = BTreeMap::new();
        self.entries.iter().any(|entry| *ids.entry(&entry.group.name).or_insert(entry.group_id) != entry.group_id)
    }

    /// Whether it has every call since the process began.
    pub fn is_whole(&self) -> bool {
        self.entries.first().is_none_or(|entry| entry.id == 0)
    }
}

/// PyTorch writes -1 where no call has got that far.
pub fn last_numbers(numbers: [i64; 3]) -> LastNumbers {
    let [enqueued, started, completed] = numbers.map(|number| u64::try_from(number).ok());
    LastNumbers { enqueued, started, completed }
}
