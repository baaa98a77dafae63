//! Where a process keeps the recorders of each backend.

use super::containers::{Object, STRING_BYTES, read_array};
use super::live::Failure;
use crate::libraries::torch::backends::Recording;
use crate::target::process::Process;
use crate::target::symbolize::Module;

/// A `std::unordered_map` from a backend's name to its recorder.
const REGISTRY: &str = "_ZZN4c10d17getFlightRecorderERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEEE8registry";
const MAX_REGISTERED: u64 = 64;

/// The address of a static variable.
#[derive(Clone, Copy)]
pub enum Anchor {
    Pointer(u64),
    /// With the start of the backend's names in it.
    Registry(u64, &'static str),
}

impl Anchor {
    /// `own` has the backend's class, and `core` is libtorch_cpu.
    pub fn find(recording: Recording, own: &Module, core: &Module) -> Option<Self> {
        let address = |module: &Module, symbol| Some(module.in_process(module.binary.data_symbol(symbol)?));
        match recording {
            Recording::Own(symbols) => symbols.iter().find_map(|symbol| address(own, symbol)).map(Self::Pointer),
            Recording::ByHook(name) => Some(Self::Registry(address(core, REGISTRY)?, name)),
            Recording::None => None,
        }
    }

    /// There is none until the first use.
    pub fn recorders(self, process: &Process) -> Result<Vec<u64>, Failure> {
        let found = match self {
            Self::Pointer(address) => process.peek(address).map(|recorder| vec![recorder]),
            Self::Registry(address, name) => registered(process, address, name),
        };
        let mut found = found.ok_or(Failure::Unsound)?;
        found.retain(|&recorder| recorder != 0);
        Ok(found)
    }
}

/// The map has its buckets and their number, and then a list of all its nodes and their number.
fn registered(process: &Process, registry: u64, name: &str) -> Option<Vec<u64>> {
    let [_, _, mut address, count]: [u64; 4] = process.peek(registry)?;
    let mut recorders = Vec::new();
    for _ in 0..count.min(MAX_REGISTERED) {
        let bytes = read_array(process, address, 8 + STRING_BYTES + 8)?;
        let node = Object { process, address, bytes: &bytes };
        if node.string(8)?.starts_with(name) {
            recorders.push(node.word(8 + STRING_BYTES)?);
        }
        address = node.word(0)?;
    }
    (address == 0).then_some(recorders)
}
