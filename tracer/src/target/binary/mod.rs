//! An ELF file on disk: its segments, symbols, relocations and unwind tables.
//!
//! The file is untrusted. Opening it reads the headers alone; every index is built on first use.

mod relocations;
mod symbols;
mod unwind;

use std::{
    fmt,
    fs::File,
    io,
    ops::Range,
    sync::{Arc, OnceLock},
};

use object::{
    LittleEndian as Le, Pod, elf,
    read::elf::{FileHeader, ProgramHeader, SectionHeader},
};

use crate::os::mapping::Mapping;

pub use symbols::{Function, demangle};
pub use unwind::{Frame, FrameBase};

type Header = elf::FileHeader64<Le>;
type Section = elf::SectionHeader64<Le>;

/// A virtual address as the ELF file states it, before the loader adds its bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Address {
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// A position in the file, which is how the kernel names a uprobe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arch {
    X86_64,
    Aarch64,
}

#[derive(Debug, thiserror::Error)]
pub enum BinaryError {
    #[error("cannot map the file: {0}")]
    Map(#[source] io::Error),
    #[error("not an ELF file; name an executable or a shared library")]
    NotElf,
    #[error("damaged, or not 64-bit little-endian ELF ({0}); use an intact x86-64 or arm64 build")]
    Unreadable(#[from] object::Error),
    #[error("built for ELF machine {0}; only x86-64 and arm64 can be traced")]
    Machine(u16),
}

/// The part of a loadable segment that the file backs.
struct Segment {
    address: u64,
    file: Range<usize>,
    executable: bool,
}

pub struct Binary {
    map: Arc<Mapping>,
    arch: Arch,
    segments: Vec<Segment>,
    symbols: symbols::Symbols,
    imports: OnceLock<relocations::Imports>,
    unwind_header: Option<Address>,
}

impl fmt::Debug for Binary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binary").field("arch", &self.arch).field("bytes", &self.map.len()).finish_non_exhaustive()
    }
}

/// Linkers make two to six; the bound keeps every address lookup short.
const MAX_SEGMENTS: usize = 64;

impl Binary {
    pub fn open(file: &File) -> Result<Self, BinaryError> {
        Self::new(Arc::new(Mapping::new(file).map_err(BinaryError::Map)?))
    }

    pub fn new(map: Arc<Mapping>) -> Result<Self, BinaryError> {
        if !map.starts_with(&elf::ELFMAG) {
            return Err(BinaryError::NotElf);
        }
        let header = Header::parse(&map[..])?;
        let arch = match header.e_machine(header.endian()?) {
            elf::EM_X86_64 => Arch::X86_64,
            elf::EM_AARCH64 => Arch::Aarch64,
            other => return Err(BinaryError::Machine(other)),
        };
        let headers = header.program_headers(Le, &map[..])?;
        let of_type = |kind| headers.iter().filter(move |header| header.p_type(Le) == kind);
        let segments = of_type(elf::PT_LOAD)
            .filter_map(|header| {
                let file = within(&map, header.file_range(Le))?;
                Some(Segment { address: header.p_vaddr(Le), file, executable: header.p_flags(Le) & elf::PF_X != 0 })
            })
            .take(MAX_SEGMENTS)
            .collect();
        let unwind_header = of_type(elf::PT_GNU_EH_FRAME).next().map(|header| Address(header.p_vaddr(Le)));
        let symbols = symbols::Symbols::new(&map, header.section_headers(Le, &map[..])?);
        Ok(Self { map, arch, segments, symbols, imports: OnceLock::new(), unwind_header })
    }

    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Whether the file was truncated while it was being read, which voids what was derived from it.
    pub fn was_cut(&self) -> bool {
        self.map.was_cut()
    }

    /// The GNU build id in hexadecimal.
    pub fn build_id(&self) -> Option<String> {
        let headers = Header::parse(&self.map[..]).ok()?.program_headers(Le, &self.map[..]).ok()?;
        let notes = headers.iter().take(MAX_SEGMENTS).filter_map(|header| header.notes(Le, &self.map[..]).ok()?);
        let note = notes
            .flat_map(|notes| notes.map_while(Result::ok))
            .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(Le) == elf::NT_GNU_BUILD_ID)?;
        Some(note.desc().iter().take(64).map(|byte| format!("{byte:02x}")).collect())
    }

    pub fn file_offset(&self, address: Address) -> Option<FileOffset> {
        self.locate(address).map(|(_, offset)| FileOffset(offset as u64))
    }

    pub fn address_of(&self, offset: FileOffset) -> Option<Address> {
        let offset = usize::try_from(offset.0).ok()?;
        let segment = self.segments.iter().find(|segment| segment.file.contains(&offset))?;
        segment.address.checked_add((offset - segment.file.start) as u64).map(Address)
    }

    pub fn bytes(&self, address: Address, length: usize) -> Option<&[u8]> {
        self.bytes_from(address)?.get(..length)
    }

    /// Everything from `address` to the end of its segment.
    pub fn bytes_from(&self, address: Address) -> Option<&[u8]> {
        let (segment, offset) = self.locate(address)?;
        self.map.get(offset..segment.file.end)
    }

    pub fn is_code(&self, address: Address) -> bool {
        self.locate(address).is_some_and(|(segment, _)| segment.executable)
    }

    /// The text at `address`, up to its NUL.
    pub fn text(&self, address: Address) -> Option<&str> {
        terminated(self.bytes_from(address)?)
    }

    /// Where the file has these bytes.
    pub fn search(&self, needle: &[u8]) -> impl Iterator<Item = Address> {
        self.segments.iter().flat_map(move |segment| {
            let found = memchr::memmem::find_iter(&self.map[segment.file.clone()], needle);
            found.map(|at| Address(segment.address).plus(at as u64))
        })
    }

    fn locate(&self, address: Address) -> Option<(&Segment, usize)> {
        self.segments.iter().find_map(|segment| {
            let into = usize::try_from(address.0.checked_sub(segment.address)?).ok()?;
            (into < segment.file.len()).then(|| (segment, segment.file.start + into))
        })
    }

    fn sections(&self) -> &[Section] {
        Header::parse(&self.map[..]).and_then(|header| header.section_headers(Le, &self.map[..])).unwrap_or_default()
    }
}

fn within(file: &[u8], (offset, size): (u64, u64)) -> Option<Range<usize>> {
    let (start, end) = (usize::try_from(offset).ok()?, usize::try_from(offset.checked_add(size)?).ok()?);
    (end <= file.len()).then_some(start..end)
}

fn section_range(file: &[u8], section: &Section) -> Option<Range<usize>> {
    within(file, section.file_range(Le)?)
}

/// A table of the file, or nothing if it is cut or misaligned.
fn array<'a, T: Pod>(file: &'a [u8], range: &Range<usize>) -> &'a [T] {
    file.get(range.clone()).and_then(|bytes| object::pod::slice_from_all_bytes(bytes).ok()).unwrap_or_default()
}

/// The longest name read. Without a bound, a string table with no NUL would cost its whole length for each symbol.
const MAX_TEXT: usize = 4096;

fn terminated(bytes: &[u8]) -> Option<&str> {
    let bytes = &bytes[..bytes.len().min(MAX_TEXT)];
    str::from_utf8(&bytes[..memchr::memchr(0, bytes)?]).ok()
}
