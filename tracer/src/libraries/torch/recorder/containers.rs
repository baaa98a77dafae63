//! The containers of libstdc++ and c10, in a copy of a process's memory. Each is checked, and bounded in size.

use bytemuck::Pod;

use crate::target::process::Process;

pub const STRING_BYTES: usize = 32;
pub const VECTOR_BYTES: usize = 24;
/// What a `c10::SmallVector` has before the elements that it keeps in itself.
pub const SMALL_VECTOR_HEAD_BYTES: usize = 16;

const MAX_STRING_BYTES: u64 = 1024;
const MAX_MAP_ENTRIES: u64 = 4096;
/// A node of a `std::map` has its colour, its parent and its two children before its key.
const NODE_HEAD_BYTES: usize = 32;

/// Bytes that were read from `address`. What they point to is read as it is needed.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    pub process: &'a Process,
    pub address: u64,
    pub bytes: &'a [u8],
}

pub fn read_array<T: Pod>(process: &Process, address: u64, count: usize) -> Option<Vec<T>> {
    let mut elements = vec![T::zeroed(); count];
    let bytes = bytemuck::cast_slice_mut(&mut elements);
    let is_whole = count == 0 || process.read_memory(address, bytes) == bytes.len();
    is_whole.then_some(elements)
}

impl Object<'_> {
    pub fn get<T: Pod>(&self, offset: usize) -> Option<T> {
        self.bytes.get(offset..offset + size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub fn word(&self, offset: usize) -> Option<u64> {
        self.get(offset)
    }

    pub fn flag(&self, offset: usize) -> Option<bool> {
        self.get::<u8>(offset).filter(|&byte| byte <= 1).map(|byte| byte == 1)
    }

    fn address_of(&self, offset: usize) -> u64 {
        self.address.wrapping_add(offset as u64)
    }

    /// A short string lies in the object itself, where a long one has its capacity.
    pub fn string(&self, offset: usize) -> Option<String> {
        let [characters, length, capacity]: [u64; 3] = self.get(offset)?;
        let mut bytes = if characters == self.address_of(offset + 16) {
            self.bytes.get(offset + 16..offset + STRING_BYTES)?.get(..=usize::try_from(length).ok()?)?.to_vec()
        } else if length <= capacity && (16..=MAX_STRING_BYTES).contains(&capacity) {
            read_array(self.process, characters, length as usize + 1)?
        } else {
            return None;
        };
        if bytes.pop() != Some(0) {
            return None;
        }
        String::from_utf8(bytes).ok().filter(|text| !text.contains(char::is_control))
    }

    pub fn vector<T: Pod>(&self, offset: usize, most: usize) -> Option<Vec<T>> {
        let [begin, end, capacity]: [u64; 3] = self.get(offset)?;
        let bytes = end.checked_sub(begin)? as usize;
        if end > capacity || !bytes.is_multiple_of(size_of::<T>()) || bytes / size_of::<T>() > most {
            return None;
        }
        read_array(self.process, begin, bytes / size_of::<T>())
    }

    /// How many elements a `c10::SmallVector` has room for in itself, if it has its elements there.
    pub fn inline_capacity(&self, offset: usize) -> Option<usize> {
        let [length, capacity]: [u32; 2] = self.get(offset + 8)?;
        let is_inline = self.word(offset)? == self.address_of(offset + SMALL_VECTOR_HEAD_BYTES);
        (is_inline && length <= capacity && capacity as usize <= self.bytes.len()).then_some(capacity as usize)
    }

    pub fn small_vector(&self, offset: usize, most: usize) -> Option<Vec<u64>> {
        let [length, capacity] = self.get::<[u32; 2]>(offset + 8)?.map(|number| number as usize);
        if capacity == 0 || length > capacity.min(most) {
            None
        } else if self.inline_capacity(offset).is_some() {
            (0..length).map(|index| self.word(offset + SMALL_VECTOR_HEAD_BYTES + 8 * index)).collect()
        } else {
            read_array(self.process, self.word(offset)?, length)
        }
    }

    /// Whether the header of a `std::map` lies here: its root points back at it, or it is empty and points at itself.
    pub fn is_map(&self, offset: usize) -> bool {
        let header = self.address_of(offset);
        match self.get::<[u64; 4]>(offset + 8) {
            Some([0, first, last, 0]) => first == header && last == header,
            Some([root, ..]) => self.process.peek(root.wrapping_add(8)) == Some(header),
            None => false,
        }
    }

    /// What `read` makes of each key with its value, which are `pair_bytes` long.
    pub fn map<T>(
        &self,
        offset: usize,
        pair_bytes: usize,
        mut read: impl FnMut(Object) -> Option<T>,
    ) -> Option<Vec<T>> {
        let [root, _, _, count]: [u64; 4] = self.get(offset + 8)?;
        let mut pairs = Vec::new();
        let mut nodes = vec![root];
        while let Some(address) = nodes.pop() {
            if address == 0 {
                continue;
            } else if pairs.len() as u64 == count.min(MAX_MAP_ENTRIES) {
                return None;
            }
            let bytes = read_array(self.process, address, NODE_HEAD_BYTES + pair_bytes)?;
            let node = Object { process: self.process, address, bytes: &bytes };
            nodes.extend(node.get::<[u64; 2]>(16)?);
            pairs.push(read(Object {
                address: node.address_of(NODE_HEAD_BYTES),
                bytes: &bytes[NODE_HEAD_BYTES..],
                ..node
            })?);
        }
        (pairs.len() as u64 == count).then_some(pairs)
    }
}
