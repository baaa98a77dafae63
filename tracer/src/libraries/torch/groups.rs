//! The names of PyTorch's process groups, and in a live process, the NCCL communicators that each one owns.

use std::collections::BTreeMap;

use super::c10d::NCCL_BACKENDS;
use crate::libraries::decode::{Context, Event};
use crate::libraries::{Reader, nccl, unanimous};
use crate::probe::{Field, Key, Place};
use crate::target::binary::Binary;
use crate::target::code::{Action, Value, actions};
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::Look;
use crate::timeline::{MemberId, ProcessGroup};

/// On a call that makes collectives for a process group.
const NAME: Key = Key::new("group_name");
const DESCRIPTION: Key = Key::new("group_description");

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
    /// The setter of the name passes that field on, to be assigned to.
    pub fn derive(binary: &Binary) -> Option<Self> {
        let setter = binary.functions_starting("_ZN4c10d7Backend11setGroupUidE").pop()?;
        let name = unanimous(actions(binary, &setter).into_iter().filter_map(|action| match action {
            Action::Call { arguments, .. } => arguments[0].field_of(Value::argument(0)),
            _ => None,
        }))?;
        // In libstdc++'s old ABI a string is one pointer. In both, the pointer to the characters comes first.
        let string_bytes = if setter.name.ends_with("RKSs") { 8 } else { 32 };
        Some(Self { name, string_bytes })
    }

    pub fn fields(self, backend: &Place) -> [Field; 2] {
        [
            backend.at(self.name).text(NAME, MAX_TEXT_BYTES),
            backend.at(self.name + self.string_bytes).text(DESCRIPTION, MAX_TEXT_BYTES),
        ]
    }

    fn read(self, process: &Process, backend: u64) -> Option<ProcessGroup> {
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

/// Finds the NCCL backends of a live process by their table of methods, with no call to observe.
struct Finder {
    names: Names,
    table: u64,
    /// In order of address.
    backends: Vec<u64>,
    /// The communicators that there were when memory was last searched.
    searched_for: Vec<u64>,
}

pub fn reader(module: &Module) -> Option<Box<dyn Reader>> {
    let table = NCCL_BACKENDS.iter().find_map(|class| module.binary.data_symbol(&format!("_ZTV{}E", &class[2..])))?;
    // An object points past the two words that the table starts with.
    let table = module.in_process(table.plus(16));
    let names = Names::derive(&module.binary)?;
    Some(Box::new(Finder { names, table, backends: Vec::new(), searched_for: Vec::new() }))
}

impl Reader for Finder {
    /// Gives the look's communicators their groups.
    fn read(&mut self, process: &Process, look: &mut Look) {
        let members = look.members.iter().filter(|member| member.library == nccl::COMMS.name);
        let communicators: Vec<_> = members.map(|member| member.address).collect();
        if communicators.iter().any(|address| !self.searched_for.contains(address)) {
            let has_all =
                |backends: &[u64]| self.owners(process, backends, &communicators).len() == communicators.len();
            self.backends = scan::word_until(process, self.table, has_all).0;
            self.searched_for.clone_from(&communicators);
        }
        let mut owners = self.owners(process, &self.backends, &communicators);
        for comm in &mut look.members {
            if let Some(claims) = owners.remove(&comm.address) {
                comm.process_group = unanimous(claims);
            }
        }
    }
}

impl Finder {
    /// By communicator, the groups that hold it.
    fn owners(&self, process: &Process, backends: &[u64], communicators: &[u64]) -> BTreeMap<u64, Vec<ProcessGroup>> {
        let mut owners: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for &backend in backends.iter().filter(|&&backend| process.peek(backend) == Some(self.table)) {
            let Some(group) = self.names.read(process, backend) else { continue };
            // Its size is unknown, and another may lie right behind it.
            let room = backends.iter().filter(|&&other| other > backend).map(|other| other - backend).min();
            let fields = words(process, backend, room.unwrap_or(u64::MAX).min(BACKEND_BYTES));
            let mut maps = fields.into_iter().map(|field| self.communicators_in_map(process, field, communicators));
            for communicator in maps.find(|held| !held.is_empty()).unwrap_or_default() {
                owners.entry(communicator).or_default().push(group.clone());
            }
        }
        owners
    }

    /// Reads `first` as the first node of a hash map from a device's key, such as `0` or `0:1`, to a wrapper.
    fn communicators_in_map(&self, process: &Process, first: u64, communicators: &[u64]) -> Vec<u64> {
        let is_key = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b':');
        let mut held = Vec::new();
        let mut node = first;
        for _ in 0..MAX_MAP_ENTRIES {
            let key = node.wrapping_add(8);
            if node == 0 || !string(process, key).is_some_and(|text| is_key(&text)) {
                break;
            }
            let Some(wrapper) = process.peek(key + u64::from(self.names.string_bytes)) else { break };
            held.extend(words(process, wrapper, WRAPPER_BYTES).into_iter().find(|word| communicators.contains(word)));
            node = process.peek(node).unwrap_or(0);
        }
        held
    }
}
