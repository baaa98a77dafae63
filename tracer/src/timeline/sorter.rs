//! A stable sort that spills to disk, so that memory does not grow with the input.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io;
use std::marker::PhantomData;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::bulk::{Compressor, Decompressor};

use super::store::{Block, Store};

pub type Key = (i64, u64);

/// Bytes held before a run goes to disk.
pub const RUN_BYTES: usize = 16 << 20;
/// A merge holds one block of each run that it is in the middle of.
const BLOCK_BYTES: usize = 16 << 10;
/// A row in a block starts with its key and its length.
const ROW_HEAD: usize = 20;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot use a temporary file in {}: {cause}\n  Make room there, or set TMPDIR to a folder with more.",
    std::env::temp_dir().display()
)]
pub struct SpillError {
    cause: io::Error,
}

impl From<io::Error> for SpillError {
    fn from(cause: io::Error) -> Self {
        Self { cause }
    }
}

impl From<postcard::Error> for SpillError {
    fn from(cause: postcard::Error) -> Self {
        io::Error::other(cause).into()
    }
}

struct Row {
    key: Key,
    start: u32,
    end: u32,
}

/// Rows in order.
struct Run {
    first: Key,
    blocks: Vec<Block>,
}

pub struct Sorter<T> {
    run_bytes: usize,
    rows: Vec<Row>,
    bytes: Vec<u8>,
    sorted: Sorted<T>,
}

/// The outcome of a sort, which can be read any number of times.
pub struct Sorted<T> {
    store: Arc<Store>,
    runs: Vec<Run>,
    element: PhantomData<fn() -> T>,
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self::new(Arc::default(), RUN_BYTES)
    }
}

impl<T> Sorter<T> {
    /// Many sorters can share a store, and so one temporary file.
    pub fn new(store: Arc<Store>, run_bytes: usize) -> Self {
        let sorted = Sorted { store, runs: Vec::new(), element: PhantomData };
        Self { run_bytes, rows: Vec::new(), bytes: Vec::new(), sorted }
    }

    /// What it holds in memory.
    pub fn held_bytes(&self) -> usize {
        self.bytes.len() + self.rows.len() * size_of::<Row>()
    }

    /// Moves what it holds to the disk.
    pub fn spill(&mut self) -> Result<(), SpillError> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let store = self.sorted.store.clone();
        let mut compressor = Compressor::new(-1)?;
        Ok(self.end_run(|block| store.spill(block, &mut compressor))?)
    }

    pub fn finish(mut self) -> Result<Sorted<T>, SpillError> {
        if self.sorted.runs.is_empty() && self.sorted.store.reserve(self.held_bytes()) {
            self.end_run(|block| Ok(Block::Held(block.into())))?;
        } else {
            self.spill()?;
        }
        Ok(self.sorted)
    }

    fn end_run(&mut self, mut keep: impl FnMut(&[u8]) -> io::Result<Block>) -> io::Result<()> {
        let mut rows = std::mem::take(&mut self.rows);
        let bytes = std::mem::take(&mut self.bytes);
        rows.sort_by_key(|row| row.key);
        let Some(first) = rows.first() else { return Ok(()) };
        let mut run = Run { first: first.key, blocks: Vec::new() };
        let mut block = Vec::new();
        for (index, row) in rows.iter().enumerate() {
            block.extend_from_slice(&row.key.0.to_ne_bytes());
            block.extend_from_slice(&row.key.1.to_ne_bytes());
            block.extend_from_slice(&(row.end - row.start).to_ne_bytes());
            block.extend_from_slice(&bytes[row.start as usize..row.end as usize]);
            if block.len() >= BLOCK_BYTES || index + 1 == rows.len() {
                run.blocks.push(keep(&block)?);
                block.clear();
            }
        }
        self.sorted.runs.push(run);
        Ok(())
    }
}

impl<T: Serialize> Sorter<T> {
    #[inline]
    pub fn push(&mut self, key: Key, value: &T) -> Result<(), SpillError> {
        let start = self.bytes.len() as u32;
        self.bytes = postcard::to_extend(value, std::mem::take(&mut self.bytes))?;
        self.rows.push(Row { key, start, end: self.bytes.len() as u32 });
        if self.held_bytes() >= self.run_bytes { self.spill() } else { Ok(()) }
    }
}

impl<T: DeserializeOwned> Sorted<T> {
    /// The values in order of key; those with equal keys in the order they were pushed.
    pub fn iter(&self) -> impl Iterator<Item = Result<T, SpillError>> + Send + '_ {
        let mut merge = Merge::new([self]);
        std::iter::from_fn(move || Some(merge.next()?.and_then(|row| row.value())))
    }
}

/// A row of a [`Merge`].
pub struct Merged<'a, T> {
    /// An index of the merge's inputs.
    pub input: usize,
    pub key: Key,
    bytes: &'a [u8],
    element: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Merged<'_, T> {
    #[inline]
    pub fn value(&self) -> Result<T, SpillError> {
        Ok(postcard::from_bytes(self.bytes)?)
    }
}

/// A place in one run.
struct Cursor<'a> {
    input: usize,
    store: &'a Store,
    blocks: std::slice::Iter<'a, Block>,
    block: Vec<u8>,
    at: usize,
}

impl Cursor<'_> {
    #[inline]
    fn word<const N: usize>(&self, offset: usize) -> [u8; N] {
        *self.block[self.at + offset..].first_chunk().expect("a block holds whole rows")
    }

    #[inline]
    fn row_end(&self) -> usize {
        self.at + ROW_HEAD + u32::from_ne_bytes(self.word(16)) as usize
    }

    /// The key of the row here, reading the next block if this one is used up.
    #[inline]
    fn key(&mut self, decompressor: &mut Decompressor) -> io::Result<Option<Key>> {
        if self.at == self.block.len() {
            let Some(next) = self.blocks.next() else {
                self.block = Vec::new();
                return Ok(None);
            };
            self.store.read(next, decompressor, &mut self.block)?;
            self.at = 0;
        }
        Ok(Some((i64::from_ne_bytes(self.word(0)), u64::from_ne_bytes(self.word(8)))))
    }
}

/// A cursor's next key, and its index.
type Head = (Key, usize);

/// The rows of several sorts, in order of key. Of equal keys, an earlier input's come first.
pub struct Merge<'a, T> {
    cursors: Vec<Cursor<'a>>,
    decompressor: Decompressor<'static>,
    /// The runs that have not been reached, the next one last. Until then they take no memory.
    unopened: Vec<Head>,
    heads: BinaryHeap<Reverse<Head>>,
    /// The first head's row has been handed out.
    is_spent: bool,
    element: PhantomData<fn() -> T>,
}

impl<'a, T> Merge<'a, T> {
    pub fn new(inputs: impl IntoIterator<Item = &'a Sorted<T>>) -> Self
    where
        T: 'a,
    {
        let mut cursors = Vec::new();
        let mut unopened = Vec::new();
        for (input, sorted) in inputs.into_iter().enumerate() {
            for run in &sorted.runs {
                unopened.push((run.first, cursors.len()));
                cursors.push(Cursor {
                    input,
                    store: &sorted.store,
                    blocks: run.blocks.iter(),
                    block: Vec::new(),
                    at: 0,
                });
            }
        }
        unopened.sort_unstable_by_key(|&head| Reverse(head));
        let decompressor = Decompressor::default();
        Self { cursors, decompressor, unopened, heads: BinaryHeap::new(), is_spent: false, element: PhantomData }
    }

    #[inline]
    pub fn next(&mut self) -> Option<Result<Merged<'_, T>, SpillError>> {
        if let Err(cause) = self.advance() {
            self.heads.clear();
            self.unopened.clear();
            return Some(Err(cause.into()));
        }
        let &Reverse((key, index)) = self.heads.peek()?;
        self.is_spent = true;
        let cursor = &self.cursors[index];
        let bytes = &cursor.block[cursor.at + ROW_HEAD..cursor.row_end()];
        Some(Ok(Merged { input: cursor.input, key, bytes, element: PhantomData }))
    }

    #[inline]
    fn advance(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_spent)
            && let Some(mut head) = self.heads.peek_mut()
        {
            let cursor = &mut self.cursors[head.0.1];
            cursor.at = cursor.row_end();
            match cursor.key(&mut self.decompressor)? {
                Some(key) => head.0.0 = key,
                None => drop(PeekMut::pop(head)),
            }
        }
        while let Some(head) = self.unopened.pop_if(|head| self.heads.peek().is_none_or(|first| *head < first.0)) {
            self.cursors[head.1].key(&mut self.decompressor)?;
            self.heads.push(Reverse(head));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(64))]

        #[test]
        fn equals_a_stable_sort_however_often_it_spills(
            keys in prop::collection::vec((-5i64..5, 0u64..3), 0..300),
            run_bytes in 1usize..4000,
        ) {
            let mut sorter = Sorter::new(Arc::default(), run_bytes);
            let mut expected: Vec<(Key, usize)> = keys.into_iter().zip(0..).collect();
            for row in &expected {
                sorter.push(row.0, row).unwrap();
            }
            expected.sort_by_key(|row| row.0);
            let sorted = sorter.finish().unwrap();
            for _replay in 0..2 {
                prop_assert_eq!(&sorted.iter().collect::<Result<Vec<_>, _>>().unwrap(), &expected);
            }
        }
    }
}
