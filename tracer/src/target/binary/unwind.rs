//! `.eh_frame`: the bounds of functions that have no symbol, and the frame at any instruction.

use gimli::{BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, LittleEndian, UnwindContext, UnwindSection};

use super::{Address, Arch, Binary, Function};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameBase {
    Sp,
    /// `rbp` or `x29`.
    Fp,
}

/// The stack pointer as it was at the function's entry is `base + add`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub base: FrameBase,
    pub add: i64,
}

impl Frame {
    pub const ENTRY: Self = Self { base: FrameBase::Sp, add: 0 };
}

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// The unwind information of one function, or of one part of it.
pub struct UnwindEntry<'a> {
    arch: Arch,
    section: EhFrame<Bytes<'a>>,
    bases: BaseAddresses,
    entry: gimli::FrameDescriptionEntry<Bytes<'a>>,
}

/// Each query replays the entry from its start, so a huge one would make a function's queries quadratic.
const MAX_ENTRY_BYTES: usize = 1 << 16;

impl Binary {
    /// Where `.eh_frame_hdr` and `.eh_frame` start.
    pub fn unwind_tables(&self) -> Option<(Address, Address)> {
        let at = self.unwind_header?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(at.0);
        let header = EhFrameHdr::new(self.bytes_from(at)?, LittleEndian).parse(&bases, 8).ok()?;
        Some((at, Address(header.eh_frame_ptr().direct().ok()?)))
    }

    pub fn unwind_entry(&self, address: Address) -> Option<UnwindEntry<'_>> {
        let at = self.unwind_header?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(at.0);
        let bytes = self.bytes_from(at)?;
        let header = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, 8).ok()?;
        // gimli multiplies the table's length unchecked. Every linker writes it as four bytes after a 4-byte pointer.
        if bytes.get(2) != Some(&gimli::DW_EH_PE_udata4.0) {
            return None;
        }
        let start = header.eh_frame_ptr().direct().ok()?;
        let offset = header.table()?.lookup(address.0, &bases).ok()?.direct().ok()?.checked_sub(start)?;
        let section = EhFrame::new(self.bytes_from(Address(start))?, LittleEndian);
        let bases = bases.set_eh_frame(start);
        let offset = gimli::EhFrameOffset(usize::try_from(offset).ok()?);
        let entry = section.fde_from_offset(&bases, offset, EhFrame::cie_from_offset).ok()?;
        let found = UnwindEntry { arch: self.arch, section, bases, entry };
        found.function().contains(address).then_some(found)
    }
}

impl UnwindEntry<'_> {
    pub fn function(&self) -> Function {
        Function { name: String::new(), address: Address(self.entry.initial_address()), size: self.entry.len() }
    }

    /// Whether the unwinder can resume execution in here, at a `catch` or a clean-up.
    pub fn has_landing_pads(&self) -> bool {
        self.entry.lsda().is_some()
    }

    /// The frame just before the instruction at `address` runs.
    pub fn frame(&self, address: Address) -> Option<Frame> {
        if self.entry.entry_len().max(self.entry.cie().entry_len()) > MAX_ENTRY_BYTES {
            return None;
        }
        let mut section = self.section;
        // The tables count from the caller's stack pointer, which on x86 is above the return address.
        let (sp, fp, return_address) = match self.arch {
            Arch::X86_64 => (gimli::X86_64::RSP, gimli::X86_64::RBP, 8),
            Arch::Aarch64 => {
                section.set_vendor(gimli::Vendor::AArch64);
                (gimli::AArch64::SP, gimli::AArch64::X29, 0)
            }
        };
        let mut context = UnwindContext::new();
        let row = self.entry.unwind_info_for_address(&section, &self.bases, &mut context, address.0).ok()?;
        let &CfaRule::RegisterAndOffset { register, offset } = row.cfa() else { return None };
        let (_, base) = [(sp, FrameBase::Sp), (fp, FrameBase::Fp)].into_iter().find(|(it, _)| *it == register)?;
        Some(Frame { base, add: offset.checked_sub(return_address)? })
    }
}
