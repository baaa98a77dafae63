//! From an address in a process to the file and the function there.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::HashMap;

use super::binary::{Address, Binary, FileOffset, demangle};
use super::files::{self, Version};
use super::maps::{self, MappedFile};
use super::process::Process;

/// Keeps each file that it has opened, for all the processes that map it.
#[derive(Default)]
pub struct Symbolizer {
    binaries: HashMap<Version, Option<Arc<Binary>>>,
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
    pub fn open(&mut self, process: &Process, mapped: &MappedFile) -> Option<Module> {
        let file = files::candidates(process, mapped).find_map(Result::ok)?;
        let known = self.binaries.entry(Version::of(&file).ok()?);
        let binary = known.or_insert_with(|| Binary::open(&file).ok().map(Arc::new)).clone()?;
        // A region's first page may start before its segment does, and its last may end after.
        let code = mapped.regions.iter().find(|region| region.executable)?;
        let bias = (0..code.range.end - code.range.start).step_by(16).take(1 << 13).find_map(|into| {
            let address =
                binary.address_of(FileOffset(code.offset.checked_add(into)?)).filter(|&it| binary.is_code(it))?;
            Some((code.range.start + into).wrapping_sub(address.0))
        })?;
        Some(Module { mapped: mapped.clone(), binary, bias })
    }

    pub fn name(&mut self, process: &Process, address: u64) -> Option<String> {
        let files = maps::files_with_code(&process.regions().ok()?);
        let mapped = files.iter().find(|file| file.regions.iter().any(|region| region.range.contains(&address)))?;
        let module = self.open(process, mapped)?;
        Some(demangle(&module.binary.symbol_at(module.in_file(address))?.name))
    }
}
