//! What the loader will write into the file's pointers.

use foldhash::HashMap;
use object::{
    LittleEndian as Le, elf,
    read::elf::{Rela, SectionHeader},
};

use super::{Address, Arch, Binary, array, section_range};

/// The `.dynsym` index behind each slot of the global offset table.
pub(super) type Imports = HashMap<Address, u32>;

impl Binary {
    /// The symbol that the loader binds a slot of the global offset table to, and this file's definition of it.
    pub fn import(&self, slot: Address) -> Option<(&str, Option<Address>)> {
        let imports = self.imports.get_or_init(|| {
            let kinds = match self.arch {
                Arch::X86_64 => [elf::R_X86_64_GLOB_DAT, elf::R_X86_64_JUMP_SLOT],
                Arch::Aarch64 => [elf::R_AARCH64_GLOB_DAT, elf::R_AARCH64_JUMP_SLOT],
            };
            let bound = self.relocations().filter(|relocation| kinds.contains(&relocation.r_type(Le, false)));
            bound.map(|relocation| (Address(relocation.r_offset(Le)), relocation.r_sym(Le, false))).collect()
        });
        self.dynamic_symbol(*imports.get(&slot)?)
    }

    /// Each pointer from this file's data into this file, as its place and its value.
    pub fn pointers(&self) -> impl Iterator<Item = (Address, Address)> {
        let (relative, absolute) = match self.arch {
            Arch::X86_64 => (elf::R_X86_64_RELATIVE, elf::R_X86_64_64),
            Arch::Aarch64 => (elf::R_AARCH64_RELATIVE, elf::R_AARCH64_ABS64),
        };
        self.relocations().filter_map(move |relocation| {
            let base = match relocation.r_type(Le, false) {
                kind if kind == relative => Address(0),
                kind if kind == absolute => self.dynamic_symbol(relocation.r_sym(Le, false))?.1?,
                _ => return None,
            };
            Some((Address(relocation.r_offset(Le)), base.plus(relocation.r_addend(Le) as u64)))
        })
    }

    fn relocations(&self) -> impl Iterator<Item = &elf::Rela64<Le>> {
        self.sections()
            .iter()
            .filter(|section| {
                section.sh_type(Le) == elf::SHT_RELA && section.sh_flags(Le) & u64::from(elf::SHF_ALLOC) != 0
            })
            // `.rela.dyn` and `.rela.plt`, with room to spare.
            .take(4)
            .filter_map(|section| section_range(&self.map, section))
            .flat_map(|range| array(&self.map, &range))
    }
}
