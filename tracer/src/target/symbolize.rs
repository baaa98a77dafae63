//! From an address in a process to the file and the function there.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;

use super::binary::{Address, Binary, FileOffset, demangle};
use super::deadline::{self, FileResults};
use super::files::{self, Version};
use super::maps::{self, MappedFile};
use super::process::Process;

/// Keeps each file that it has opened, for all the processes that map it.
#[derive(Clone, Default)]
pub struct Symbolizer {
    binaries: Arc<Mutex<HashMap<Version, Arc<Binary>>>>,
}

/// A mapped file that has been opened.
#[derive(Clone)]
pub struct Module {
    pub mapped: MappedFile,
    pub binary: Arc<Binary>,
    /// What the loader added to the file's addresses.
    pub bias: u64,
}

impl Module {
    /// The file's name, without its folder.
    pub fn name(&self) -> Cow<'_, str> {
        self.mapped.path.file_name().unwrap_or_default().to_string_lossy()
    }

    pub fn in_file(&self, address: u64) -> Address {
        Address(address.wrapping_sub(self.bias))
    }

    pub fn in_process(&self, address: Address) -> u64 {
        address.0.wrapping_add(self.bias)
    }
}

impl Symbolizer {
    pub fn open_all(&self, process: &Arc<Process>, files: Vec<MappedFile>) -> FileResults<Option<Module>> {
        let own = self.clone();
        deadline::for_each_file(process, files, move |process, mapped| own.open(process, mapped))
    }

    pub fn forget_unused(&self) {
        self.binaries.lock().unwrap_or_else(PoisonError::into_inner).retain(|_, binary| Arc::strong_count(binary) > 1);
    }

    fn open(&self, process: &Process, mapped: &MappedFile) -> Option<Module> {
        let file = files::candidates(process, mapped).find_map(Result::ok)?;
        // The lock is not held while a file is read, which may take for good.
        let binaries = || self.binaries.lock().unwrap_or_else(PoisonError::into_inner);
        let known = binaries().get(&file.version).cloned();
        let binary = known.or_else(|| Binary::new(file.contents).ok().map(Arc::new))?;
        let binary = binaries().entry(file.version).or_insert(binary).clone();
        // A region's first page may start before its segment does, and its last may end after.
        let code = mapped.regions.iter().find(|region| region.executable)?;
        let bias = (0..code.range.end - code.range.start).step_by(16).take(1 << 13).find_map(|into| {
            let address =
                binary.address_of(FileOffset(code.offset.checked_add(into)?)).filter(|&it| binary.is_code(it))?;
            Some((code.range.start + into).wrapping_sub(address.0))
        })?;
        Some(Module { mapped: mapped.clone(), binary, bias })
    }

    /// The names of the functions at these addresses, where they can be had.
    pub fn names(&self, process: &Arc<Process>, addresses: &[u64]) -> HashMap<u64, String> {
        let Ok(Ok(regions)) = deadline::regions(process) else { return HashMap::default() };
        let mut files = maps::files_with_code(&regions);
        files.retain(|file| addresses.iter().any(|&address| file.holds(address)));
        let own = self.clone();
        let addresses = addresses.to_vec();
        let name_all = move |process: &Process, mapped: &MappedFile| {
            let module = own.open(process, mapped)?;
            let name =
                |&address: &u64| Some((address, demangle(&module.binary.symbol_at(module.in_file(address))?.name)));
            Some(addresses.iter().filter(|&&address| mapped.holds(address)).filter_map(name).collect::<Vec<_>>())
        };
        deadline::for_each_file(process, files, name_all)
            .done
            .into_iter()
            .filter_map(|(_, names)| names)
            .flatten()
            .collect()
    }
}
