//! The communicators of a live process, found with no call to observe.

use super::COUNTED;
use super::layout::Layout;
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::{Look, NcclCommunicator};

const MAX_COMMUNICATORS: usize = 4096;

pub struct Finder {
    layout: Layout,
    /// Where RAS keeps its array of communicators, and that array's length.
    registry: Option<(u64, u64)>,
    scanned: Option<Vec<u64>>,
}

impl Finder {
    pub fn new(module: &Module) -> Option<Self> {
        let place = |symbol| module.binary.data_symbol(symbol).map(|address| module.in_process(address));
        let registry = || place("ncclComms").zip(place("nNcclComms"));
        super::is_in(&module.binary).then(|| Self {
            layout: Layout::derive(&module.binary),
            registry: registry(),
            scanned: None,
        })
    }

    pub fn look(&mut self, process: &Process, look: &mut Look) {
        let addresses = self.registered(process).unwrap_or_else(|| self.scan(process, look));
        let new: Vec<_> = addresses.into_iter().filter_map(|address| self.read(process, address)).collect();
        // Another copy of the library may have found the same ones.
        look.nccl.retain(|known| new.iter().all(|comm| comm.address != known.address));
        look.nccl.extend(new);
    }

    fn registered(&self, process: &Process) -> Option<Vec<u64>> {
        let (array, length) = self.registry?;
        let array: u64 = process.peek(array).filter(|&array| array != 0)?;
        let mut pointers = vec![0u64; (process.peek::<u32>(length)? as usize).min(MAX_COMMUNICATORS)];
        process.read_memory(array, bytemuck::cast_slice_mut(&mut pointers));
        Some(pointers)
    }

    fn scan(&mut self, process: &Process, look: &mut Look) -> Vec<u64> {
        let Some((magic, _)) = self.layout.magic else {
            look.notes.push("this NCCL does not mark its communicators, so they cannot be found".into());
            return Vec::new();
        };
        let found = self.scanned.get_or_insert_with(|| {
            let (mut found, is_whole) = scan::word(process, magic);
            look.notes.extend((!is_whole).then(|| "not all memory was searched for NCCL communicators".into()));
            found.truncate(MAX_COMMUNICATORS);
            found
        });
        found.clone()
    }

    fn read(&self, process: &Process, address: u64) -> Option<NcclCommunicator> {
        let at = |offset: u32| address.wrapping_add(offset.into());
        let is_live = |(magic, end)| [0, end].iter().all(|&offset| process.peek(at(offset)) == Some(magic));
        let identity = self.layout.identity.filter(|_| address != 0 && self.layout.magic.is_none_or(is_live))?;
        let (id, rank, size) =
            (process.peek(at(identity.hash))?, process.peek(at(identity.rank))?, process.peek(at(identity.size))?);
        let counts: Option<[u64; COUNTED.len()]> = self.layout.counts.and_then(|counts| process.peek(at(counts)));
        let counts = COUNTED.iter().map(|kind| kind.name().to_owned()).zip(counts.into_iter().flatten()).collect();
        // A freed communicator has -1 in both, and one that is still being made has no hash yet.
        let is_sound = rank < size && size <= i32::MAX as u32 && id != 0;
        is_sound.then_some(NcclCommunicator { id, address, rank, size, counts, ..NcclCommunicator::default() })
    }
}
