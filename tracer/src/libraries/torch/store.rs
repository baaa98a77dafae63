//! The store at which the members of a group met. Groups of different worlds have the same names, and different stores.
//!
//! A backend points to a chain of stores, of which each adds a prefix to its keys and the last has an address. They are
//! known by the names of their classes, which C++ keeps beside their tables of methods.

use crate::libraries::digest::Digest;
use crate::target::process::Process;

/// How far into a backend, and into a store, the fields are looked for.
const BACKEND_WORDS: u64 = 128;
const STORE_WORDS: u64 = 12;
const MAX_CHAIN: usize = 8;
const MAX_TEXT_BYTES: usize = 4096;
const MAX_CLASS_BYTES: usize = 128;
const STRING_BYTES: u64 = 32;

struct Store {
    address: u64,
    /// Mangled.
    class: String,
}

/// Equal on all members. `None` for a store that is neither a port nor a file.
pub fn fingerprint(process: &Process, backend: u64) -> Option<u64> {
    let mut digest = Digest::new();
    let mut store = Store::first_in(process, backend, BACKEND_WORDS)?;
    for _ in 0..MAX_CHAIN {
        match &*store.class {
            // Hosts may know the server by different names, so only the port that follows its name counts.
            "N4c10d8TCPStoreE" => {
                let (host, _) = store.first_string(process)?;
                return Some(digest.number(process.peek::<u16>(host + STRING_BYTES)?.into()).finish());
            }
            "N4c10d9FileStoreE" => return Some(digest.bytes(store.first_string(process)?.1).finish()),
            "N4c10d11PrefixStoreE" => digest = digest.bytes(store.first_string(process)?.1),
            _ => {}
        }
        store = Store::first_in(process, store.address, STORE_WORDS)?;
    }
    None
}

fn fields(object: u64, words: u64) -> impl Iterator<Item = u64> {
    (1..words).map(move |index| object.wrapping_add(8 * index))
}

impl Store {
    fn first_in(process: &Process, object: u64, words: u64) -> Option<Self> {
        fields(object, words).find_map(|field| Self::at(process, process.peek(field)?))
    }

    fn at(process: &Process, address: u64) -> Option<Self> {
        let table: u64 = process.peek(address)?;
        let type_info: u64 = process.peek(table.wrapping_sub(8))?;
        let class = process.peek_text(process.peek(type_info.wrapping_add(8))?, MAX_CLASS_BYTES)?;
        (class.starts_with('N') && class.ends_with("StoreE")).then_some(Self { address, class })
    }

    /// Its address and its text. A string is a pointer to its characters, and then their count.
    fn first_string(&self, process: &Process) -> Option<(u64, String)> {
        fields(self.address, STORE_WORDS).find_map(|field| {
            let [characters, length]: [u64; 2] = process.peek(field)?;
            let text = process.peek_text(characters, MAX_TEXT_BYTES.min(length.saturating_add(1) as usize))?;
            (text.len() as u64 == length).then_some((field, text))
        })
    }
}
