//! `.dynsym` and `.symtab`, by name and by address.

use std::{hash::BuildHasher, ops::Range, sync::OnceLock};

use foldhash::{HashSet, fast::FixedState};
use object::{
    LittleEndian as Le, elf,
    read::elf::{SectionHeader, Sym},
};

use super::{Address, Binary, Section, array, section_range, terminated};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Function {
    /// As in the symbol table, so mangled. Empty for a function known only from the unwind tables.
    pub name: String,
    pub address: Address,
    /// Zero where neither the symbol nor the unwind tables give it.
    pub size: u64,
}

impl Function {
    pub fn contains(&self, address: Address) -> bool {
        address.0.checked_sub(self.address.0).is_some_and(|into| into < self.size)
    }

    /// Whether this is the rarely run half of another function, which is jumped to and never called.
    pub fn is_cold_twin(&self) -> bool {
        is_cold_twin(&self.name)
    }
}

fn is_cold_twin(name: &str) -> bool {
    name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.').ends_with(".cold")
}

/// A C++ name as its source spells it; any other name as it is.
pub fn demangle(name: &str) -> String {
    /// Substitutions let a short symbol stand for a text of exponential length.
    struct Bounded(String);
    impl std::fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> std::fmt::Result {
            self.0.push_str(text);
            if self.0.len() > 1 << 16 { Err(std::fmt::Error) } else { Ok(()) }
        }
    }
    let mut text = Bounded(String::new());
    // The demangler also takes bare types, and would turn a C function `f` into `float`.
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    match symbol.map(|symbol| symbol.structured_demangle(&mut text, &Default::default())) {
        Some(Ok(())) => text.0,
        _ => name.to_owned(),
    }
}

/// Several times what the largest PyTorch library has.
const MAX_SYMBOLS: usize = 1 << 22;

/// Only this much of a name is hashed, which spares the index most of the string table.
const HASHED_PREFIX: usize = 48;

#[derive(Default)]
struct Table {
    symbols: Range<usize>,
    names: Range<usize>,
}

/// A symbol's place in `.dynsym` followed by `.symtab`, so that exported names sort first.
type Id = u32;

pub(super) struct Symbols {
    tables: [Table; 2],
    versions: Range<usize>,
    by_name: OnceLock<Vec<(u32, Id)>>,
    by_address: OnceLock<Vec<(Address, Id)>>,
}

impl Symbols {
    pub(super) fn new(file: &[u8], sections: &[Section]) -> Self {
        let find = |kind| sections.iter().find(|section| section.sh_type(Le) == kind);
        let table = |kind| {
            let section = find(kind)?;
            let names = section_range(file, sections.get(section.sh_link(Le) as usize)?)?;
            let mut symbols = section_range(file, section)?;
            symbols.end = symbols.start + symbols.len().min(MAX_SYMBOLS * size_of::<elf::Sym64<Le>>());
            Some(Table { symbols, names })
        };
        Self {
            tables: [elf::SHT_DYNSYM, elf::SHT_SYMTAB].map(|kind| table(kind).unwrap_or_default()),
            versions: find(elf::SHT_GNU_VERSYM).and_then(|section| section_range(file, section)).unwrap_or_default(),
            by_name: OnceLock::new(),
            by_address: OnceLock::new(),
        }
    }
}

#[derive(Clone, Copy)]
struct Symbol<'a> {
    id: Id,
    raw: &'a elf::Sym64<Le>,
    names: &'a [u8],
}

impl<'a> Symbol<'a> {
    fn name_onwards(self) -> &'a [u8] {
        self.names.get(self.raw.st_name(Le) as usize..).unwrap_or_default()
    }

    fn name(self) -> Option<&'a str> {
        terminated(self.name_onwards())
    }

    fn address(self) -> Address {
        Address(self.raw.st_value(Le))
    }

    fn defines(self, kind: u8) -> bool {
        self.raw.st_type() == kind && !self.raw.is_undefined(Le)
    }
}

fn hash(name: &[u8]) -> u32 {
    let prefix = &name[..name.len().min(HASHED_PREFIX)];
    FixedState::default().hash_one(&prefix[..memchr::memchr(0, prefix).unwrap_or(prefix.len())]) as u32
}

impl Binary {
    /// The function of this name. Of several, the exported one in its default version.
    pub fn function(&self, name: &str) -> Option<Function> {
        let symbol = self.named(name, elf::STT_FUNC).min_by_key(|symbol| self.is_superseded(symbol.id))?;
        self.to_function(symbol).filter(|function| !function.is_cold_twin())
    }

    /// It reads `.dynsym` alone, and so is quick also where no index of all the symbols has been made.
    pub fn exports(&self, function: &str) -> bool {
        let is_named = |symbol: &Symbol| {
            symbol.name_onwards().strip_prefix(function.as_bytes()).is_some_and(|rest| rest.first() == Some(&0))
        };
        self.all_symbols().take(self.table(0).0.len()).filter(|it| it.defines(elf::STT_FUNC)).any(|it| is_named(&it))
    }

    /// The functions whose mangled names start this way. It reads only that much of the others' names.
    pub fn functions_starting(&self, prefix: &str) -> Vec<Function> {
        self.functions_among(self.all_symbols().filter(|it| it.name_onwards().starts_with(prefix.as_bytes())), |_| true)
    }

    /// The functions whose mangled names are wanted, exported ones first, and one for each address.
    pub fn functions(&self, wanted: impl FnMut(&str) -> bool) -> Vec<Function> {
        self.functions_among(self.all_symbols(), wanted)
    }

    fn functions_among<'a>(
        &self,
        symbols: impl Iterator<Item = Symbol<'a>>,
        mut wanted: impl FnMut(&str) -> bool,
    ) -> Vec<Function> {
        let mut seen = HashSet::default();
        symbols
            .filter(|symbol| symbol.defines(elf::STT_FUNC))
            .filter(|symbol| symbol.name().is_some_and(|name| wanted(name) && !is_cold_twin(name)))
            .filter(|symbol| seen.insert(symbol.address()))
            .filter_map(|symbol| self.to_function(symbol))
            .collect()
    }

    /// The twin of `function`, unless static functions share its name and leave the owner in doubt.
    pub fn cold_twin(&self, function: &Function) -> Option<Function> {
        if self.named(&function.name, elf::STT_FUNC).any(|namesake| namesake.address() != function.address) {
            return None;
        }
        self.to_function(self.named(&format!("{}.cold", function.name), elf::STT_FUNC).next()?)
    }

    /// Whether it has only the symbols that it exports.
    pub fn is_stripped(&self) -> bool {
        self.table(1).0.is_empty()
    }

    pub fn data_symbol(&self, name: &str) -> Option<Address> {
        self.named(name, elf::STT_OBJECT).next().map(Symbol::address)
    }

    /// The function symbol that covers `address`, which may be a cold twin.
    pub fn symbol_at(&self, address: Address) -> Option<Function> {
        let index = self.symbols.by_address.get_or_init(|| {
            let functions = self.all_symbols().filter(|symbol| symbol.defines(elf::STT_FUNC));
            let mut index: Vec<_> = functions.map(|symbol| (symbol.address(), symbol.id)).collect();
            index.sort_unstable();
            index.dedup_by_key(|(address, _)| *address);
            index
        });
        let (_, id) = index[index.partition_point(|(start, _)| *start <= address).checked_sub(1)?];
        self.to_function(self.symbol(id)?).filter(|function| function.address == address || function.contains(address))
    }

    /// The function that covers `address`, by its symbol or else by the unwind tables.
    pub fn function_at(&self, address: Address) -> Option<Function> {
        self.symbol_at(address).or_else(|| self.unwind_entry(address).map(|entry| entry.function()))
    }

    /// The name and, if this file defines it, the address of entry `index` of `.dynsym`.
    pub(super) fn dynamic_symbol(&self, index: u32) -> Option<(&str, Option<Address>)> {
        let symbol = self.symbol(index).filter(|_| (index as usize) < self.table(0).0.len())?;
        Some((symbol.name()?, (!symbol.raw.is_undefined(Le)).then(|| symbol.address())))
    }

    fn named<'a>(&'a self, name: &str, kind: u8) -> impl Iterator<Item = Symbol<'a>> {
        let index = self.symbols.by_name.get_or_init(|| {
            let defined = self.all_symbols().filter(|it| it.defines(elf::STT_FUNC) || it.defines(elf::STT_OBJECT));
            let mut index: Vec<_> = defined.map(|symbol| (hash(symbol.name_onwards()), symbol.id)).collect();
            index.sort_unstable();
            index
        });
        let key = hash(name.as_bytes());
        index[index.partition_point(|(hash, _)| *hash < key)..]
            .iter()
            .take_while(move |(hash, _)| *hash == key)
            .filter_map(|(_, id)| self.symbol(*id))
            .filter(move |symbol| symbol.defines(kind) && symbol.name() == Some(name))
    }

    /// Whether this is an old version of an exported name, kept for programs linked long ago.
    fn is_superseded(&self, id: Id) -> bool {
        let versions: &[elf::Versym<Le>] = array(&self.map, &self.symbols.versions);
        versions.get(id as usize).is_some_and(|version| version.0.get(Le) & elf::VERSYM_HIDDEN != 0)
    }

    fn to_function(&self, symbol: Symbol) -> Option<Function> {
        let address = Some(symbol.address()).filter(|address| self.is_code(*address))?;
        let size = match symbol.raw.st_size(Le) {
            // Assembly often leaves the size out.
            0 => self
                .unwind_entry(address)
                .map(|it| it.function())
                .filter(|it| it.address == address)
                .map_or(0, |it| it.size),
            size => size,
        };
        Some(Function { name: symbol.name()?.to_owned(), address, size })
    }

    fn table(&self, which: usize) -> (&[elf::Sym64<Le>], &[u8]) {
        let table = &self.symbols.tables[which];
        (array(&self.map, &table.symbols), array(&self.map, &table.names))
    }

    fn all_symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        let tables = [self.table(0), self.table(1)].into_iter();
        let symbols = tables.flat_map(|(symbols, names)| symbols.iter().map(move |raw| (raw, names)));
        symbols.zip(0..).map(|((raw, names), id)| Symbol { id, raw, names })
    }

    fn symbol(&self, id: Id) -> Option<Symbol<'_>> {
        let (which, index) = match (id as usize).checked_sub(self.table(0).0.len()) {
            Some(index) => (1, index),
            None => (0, id as usize),
        };
        let (symbols, names) = self.table(which);
        Some(Symbol { id, raw: symbols.get(index)?, names })
    }
}
