//! Finds a variable of the C library in a live process, by the dynamic linker's own tables.
//!
//! It opens no file and reads no maps, so it is cheap enough for every process of a host.

use object::elf;

use super::process::Process;

const MAX_HEADERS: u64 = 64;
const MAX_TAGS: u64 = 1024;
/// The C library is among the first that a program loads.
const MAX_OBJECTS: usize = 256;
const MAX_CHAIN: usize = 256;
const MAX_PATH_BYTES: usize = 1024;

const HEADER_BYTES: u64 = 56;
const SYMBOL_BYTES: u64 = 24;

/// A loaded file.
#[derive(Clone, Copy)]
struct Object {
    /// What the loader added to the file's addresses.
    bias: u64,
    /// Where its dynamic section is.
    dynamic: u64,
}

/// The address of the variable that has these names. A program that uses it has a copy, which the library then uses too.
/// `None` for a static program.
pub fn libc_variable(process: &Process, names: &[&str]) -> Option<u64> {
    let program = Object::program(process)?;
    let defined_by = |object: Object| names.iter().find_map(|name| object.symbol(process, name));
    defined_by(program).or_else(|| defined_by(program.libc(process)?))
}

fn at<T: bytemuck::Pod>(process: &Process, table: u64, index: u64) -> Option<T> {
    process.peek(table.wrapping_add(index.wrapping_mul(size_of::<T>() as u64)))
}

impl Object {
    fn program(process: &Process) -> Option<Self> {
        let auxv = process.read("auxv").ok()?;
        let pairs = || auxv.chunks_exact(16).map(bytemuck::pod_read_unaligned::<[u64; 2]>);
        let given = |wanted| pairs().find(|&[key, _]| key == wanted).map(|[_, value]| value);
        let headers = given(libc::AT_PHDR)?;
        let count = given(libc::AT_PHNUM)?.min(MAX_HEADERS);
        let address_of = |kind: u32| {
            let mut all = (0..count).map(|index| headers.wrapping_add(index * HEADER_BYTES));
            at::<u64>(process, all.find(|&header| process.peek(header) == Some(kind))?, 2)
        };
        let bias = headers.wrapping_sub(address_of(elf::PT_PHDR)?);
        Some(Self { bias, dynamic: bias.wrapping_add(address_of(elf::PT_DYNAMIC)?) })
    }

    /// The program's `DT_DEBUG` leads to the list of all that is loaded.
    fn libc(self, process: &Process) -> Option<Self> {
        let mut link: u64 = at(process, self.tag(process, elf::DT_DEBUG)?, 1)?;
        for _ in 0..MAX_OBJECTS {
            let [bias, path, dynamic, next]: [u64; 4] = process.peek(link)?;
            let path = process.peek_text(path, MAX_PATH_BYTES).unwrap_or_default();
            let name = path.rsplit('/').next().unwrap_or_default();
            if ["libc.", "libc-", "ld-musl"].iter().any(|start| name.starts_with(start)) {
                return Some(Self { bias, dynamic });
            }
            link = next;
        }
        None
    }

    fn tag(self, process: &Process, wanted: i64) -> Option<u64> {
        let all = (0..MAX_TAGS).map_while(|index| at::<[u64; 2]>(process, self.dynamic, index));
        all.take_while(|&[tag, _]| tag != 0).find(|&[tag, _]| tag == wanted as u64).map(|[_, value]| value)
    }

    /// glibc adds the bias to these tags in place, and musl does not.
    fn table(self, process: &Process, tag: i64) -> Option<u64> {
        let value = self.tag(process, tag)?;
        Some(if value < self.bias { value.wrapping_add(self.bias) } else { value })
    }

    fn symbol(self, process: &Process, name: &str) -> Option<u64> {
        let symbols = self.table(process, elf::DT_SYMTAB)?;
        let names = self.table(process, elf::DT_STRTAB)?;
        let candidates = match self.table(process, elf::DT_GNU_HASH) {
            Some(table) => gnu_chain(process, table, name)?,
            None => sysv_chain(process, self.table(process, elf::DT_HASH)?, name)?,
        };
        candidates.into_iter().find_map(|index| {
            let symbol = symbols.wrapping_add(u64::from(index) * SYMBOL_BYTES);
            let own_name = names.wrapping_add(process.peek::<u32>(symbol)?.into());
            let is_defined = at::<u16>(process, symbol, 3)? != elf::SHN_UNDEF;
            let is_it = is_defined && process.peek_text(own_name, name.len() + 1)? == name;
            is_it.then_some(self.bias.wrapping_add(at(process, symbol, 1)?))
        })
    }
}

/// The symbols in the name's bucket. They lie side by side, and the last has an odd hash.
fn gnu_chain(process: &Process, table: u64, name: &str) -> Option<Vec<u32>> {
    let [bucket_count, first_symbol, filter_words, _]: [u32; 4] = process.peek(table)?;
    let buckets = table.wrapping_add(16 + 8 * u64::from(filter_words));
    let bucket = elf::gnu_hash(name.as_bytes()).checked_rem(bucket_count)?;
    let first = at::<u32>(process, buckets, bucket.into()).filter(|&first| first != 0)?;
    let next = |&index: &u32| {
        let hash: u32 = at(process, buckets, u64::from(bucket_count) + u64::from(index.checked_sub(first_symbol)?))?;
        index.checked_add(1).filter(|_| hash & 1 == 0)
    };
    Some(std::iter::successors(Some(first), next).take(MAX_CHAIN).collect())
}

/// The same in the older table, where each symbol names the next.
fn sysv_chain(process: &Process, table: u64, name: &str) -> Option<Vec<u32>> {
    let bucket_count: u32 = process.peek(table)?;
    let entry = |index: u64| at::<u32>(process, table, 2 + index).filter(|&symbol| symbol != 0);
    let first = entry(elf::hash(name.as_bytes()).checked_rem(bucket_count)?.into());
    let next = |&index: &u32| entry(u64::from(bucket_count) + u64::from(index));
    Some(std::iter::successors(first, next).take(MAX_CHAIN).collect())
}
