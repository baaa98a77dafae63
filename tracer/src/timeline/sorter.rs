//! A stable sort that spills to disk, so that memory does not grow with the input.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::fs::File;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::unix::fs::FileExt;
use std::thread::{self, JoinHandle};

use serde::Serialize;
use serde::de::DeserializeOwned;
use zstd::bulk::Decompressor;

pub type Key = (i64, u64);

/// Bytes held before a run goes to disk.
const RUN_BYTES: usize = 16 << 20;
/// A merge holds one block of each run.
const BLOCK_BYTES: usize = 64 << 10;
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

/// Where a compressed block lies in the spill file.
struct Block {
    offset: u64,
    stored: usize,
    expanded: usize,
}

/// Rows in memory.
#[derive(Default)]
struct Run {
    rows: Vec<Row>,
    bytes: Vec<u8>,
}

/// Runs on disk.
struct Spill {
    file: File,
    runs: Vec<Vec<Block>>,
}

pub struct Sorter<T> {
    run_bytes: usize,
    run: Run,
    /// Writes the run before this one meanwhile, and then hands its buffers back.
    spilling: Option<JoinHandle<io::Result<(Spill, Run)>>>,
    element: PhantomData<fn() -> T>,
}

/// The outcome of a sort, which can be read any number of times.
pub struct Sorted<T> {
    run: Run,
    spill: Option<Spill>,
    element: PhantomData<fn() -> T>,
}

impl<T> Default for Sorter<T> {
    fn default() -> Self {
        Self { run_bytes: RUN_BYTES, run: Run::default(), spilling: None, element: PhantomData }
    }
}

impl<T: Serialize> Sorter<T> {
    pub fn push(&mut self, key: Key, value: &T) -> Result<(), SpillError> {
        let Run { rows, bytes } = &mut self.run;
        let start = bytes.len() as u32;
        *bytes = postcard::to_extend(value, std::mem::take(bytes))?;
        rows.push(Row { key, start, end: bytes.len() as u32 });
        if bytes.len() + rows.len() * size_of::<Row>() >= self.run_bytes {
            let first = || Ok((Spill { file: tempfile::tempfile()?, runs: Vec::new() }, Run::default()));
            let (mut spill, empty) = self.spilled().unwrap_or_else(first)?;
            let mut run = std::mem::replace(&mut self.run, empty);
            self.spilling = Some(thread::Builder::new().spawn(move || spill.add(&mut run).map(|()| (spill, run)))?);
        }
        Ok(())
    }

    fn spilled(&mut self) -> Option<io::Result<(Spill, Run)>> {
        Some(self.spilling.take()?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }

    pub fn finish(mut self) -> Result<Sorted<T>, SpillError> {
        let mut spill = self.spilled().transpose()?.map(|(spill, _)| spill);
        if let Some(spill) = &mut spill {
            spill.add(&mut std::mem::take(&mut self.run))?;
        }
        self.run.rows.sort_by_key(|row| row.key);
        Ok(Sorted { run: self.run, spill, element: PhantomData })
    }
}

impl Spill {
    /// Leaves the run empty.
    fn add(&mut self, Run { rows, bytes }: &mut Run) -> io::Result<()> {
        rows.sort_by_key(|row| row.key);
        let mut offset = self.file.metadata()?.len();
        let mut compressor = zstd::bulk::Compressor::new(-1)?;
        let (mut run, mut block) = (Vec::new(), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            block.extend_from_slice(&row.key.0.to_ne_bytes());
            block.extend_from_slice(&row.key.1.to_ne_bytes());
            block.extend_from_slice(&(row.end - row.start).to_ne_bytes());
            block.extend_from_slice(&bytes[row.start as usize..row.end as usize]);
            if block.len() >= BLOCK_BYTES || index + 1 == rows.len() {
                let stored = compressor.compress(&block)?;
                self.file.write_all(&stored)?;
                run.push(Block { offset, stored: stored.len(), expanded: block.len() });
                offset += stored.len() as u64;
                block.clear();
            }
        }
        self.runs.push(run);
        rows.clear();
        bytes.clear();
        Ok(())
    }
}

impl<T: DeserializeOwned> Sorted<T> {
    /// The values in order of key; those with equal keys in the order they were pushed.
    pub fn iter(&self) -> impl Iterator<Item = Result<T, SpillError>> + Send + '_ {
        // All rows are either in memory or on disk, so one of the two halves is empty.
        let held = self
            .run
            .rows
            .iter()
            .map(|row| Ok(postcard::from_bytes(&self.run.bytes[row.start as usize..row.end as usize])?));
        let mut merge = self.spill.as_ref().map(|spill| Merge::new(&spill.file, &spill.runs));
        held.chain(std::iter::from_fn(move || merge.as_mut()?.next().transpose()))
    }
}

/// A place in one run.
struct Cursor<'a> {
    blocks: std::slice::Iter<'a, Block>,
    block: Vec<u8>,
    at: usize,
}

impl Cursor<'_> {
    fn word<const N: usize>(&self, offset: usize) -> [u8; N] {
        *self.block[self.at + offset..].first_chunk().expect("a block holds whole rows")
    }

    /// The key of the row here, reading the next block if this one is used up.
    fn key(&mut self, file: &File, decompressor: &mut Decompressor) -> io::Result<Option<Key>> {
        if self.at == self.block.len() {
            let Some(next) = self.blocks.next() else { return Ok(None) };
            let mut stored = vec![0; next.stored];
            file.read_exact_at(&mut stored, next.offset)?;
            self.block.clear();
            self.block.reserve_exact(next.expanded);
            decompressor.decompress_to_buffer(&stored, &mut self.block)?;
            self.at = 0;
        }
        Ok(Some((i64::from_ne_bytes(self.word(0)), u64::from_ne_bytes(self.word(8)))))
    }

    fn take(&mut self) -> &[u8] {
        let start = self.at + ROW_HEAD;
        self.at = start + u32::from_ne_bytes(self.word(16)) as usize;
        &self.block[start..self.at]
    }
}

struct Merge<'a> {
    file: &'a File,
    decompressor: Decompressor<'static>,
    cursors: Vec<Cursor<'a>>,
    /// How many cursors have put their first key in `heads`.
    started: usize,
    heads: BinaryHeap<Reverse<(Key, usize)>>,
}

impl<'a> Merge<'a> {
    fn new(file: &'a File, runs: &'a [Vec<Block>]) -> Self {
        let cursors = runs.iter().map(|run| Cursor { blocks: run.iter(), block: Vec::new(), at: 0 }).collect();
        Self { file, decompressor: Decompressor::default(), cursors, started: 0, heads: BinaryHeap::new() }
    }

    fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, SpillError> {
        while let Some(cursor) = self.cursors.get_mut(self.started) {
            self.heads.extend(cursor.key(self.file, &mut self.decompressor)?.map(|key| Reverse((key, self.started))));
            self.started += 1;
        }
        let Some(mut head) = self.heads.peek_mut() else { return Ok(None) };
        let cursor = &mut self.cursors[head.0.1];
        let value = postcard::from_bytes(cursor.take())?;
        match cursor.key(self.file, &mut self.decompressor)? {
            Some(key) => head.0.0 = key,
            None => drop(PeekMut::pop(head)),
        }
        Ok(Some(value))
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
            let mut sorter = Sorter { run_bytes, ..Sorter::default() };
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
