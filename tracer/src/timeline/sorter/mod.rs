//! A stable sort that spills to disk, so that memory does not grow with the input.

mod batch;
mod merge;

use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use batch::{Batch, Run};
pub use merge::Merge;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::store::{Block, Store};

pub type Key = (i64, u64);

/// Bytes held before a run goes to disk.
const RUN_BYTES: usize = 4 << 20;
/// A batch of this size is spilled by a thread of its own. Smaller ones come from sorts that share the cores already.
const BACKGROUND_BYTES: usize = 2 << 20;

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

pub struct Sorter<T> {
    run_bytes: usize,
    batch: Batch,
    /// The spill that is under way.
    spilling: Option<JoinHandle<io::Result<Run>>>,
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
        Self { run_bytes, batch: Batch::default(), spilling: None, sorted }
    }

    /// What it holds in memory.
    pub fn held_bytes(&self) -> usize {
        self.batch.size()
    }

    /// Moves what it holds to the disk.
    pub fn spill(&mut self) -> Result<(), SpillError> {
        self.wait_for_spill()?;
        let size = self.held_bytes();
        let batch = std::mem::take(&mut self.batch);
        let store = self.sorted.store.clone();
        let work = move || batch.into_run(|block| store.spill(block));
        if size >= BACKGROUND_BYTES {
            self.spilling = Some(thread::Builder::new().spawn(work)?);
        } else if size > 0 {
            self.sorted.runs.push(work()?);
        }
        Ok(())
    }

    fn wait_for_spill(&mut self) -> io::Result<()> {
        if let Some(thread) = self.spilling.take() {
            self.sorted.runs.push(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Sorted<T>, SpillError> {
        self.wait_for_spill()?;
        let size = self.held_bytes();
        if size > 0 {
            let store = &self.sorted.store;
            let is_held = self.sorted.runs.is_empty() && store.reserve(size);
            let keep = |block: &[u8]| if is_held { Ok(Block::Held(block.into())) } else { store.spill(block) };
            self.sorted.runs.push(self.batch.into_run(keep)?);
        }
        Ok(self.sorted)
    }
}

impl<T: Serialize> Sorter<T> {
    #[inline]
    pub fn push(&mut self, key: Key, value: &T) -> Result<(), SpillError> {
        self.batch.push(key, value)?;
        if self.held_bytes() >= self.run_bytes { self.spill() } else { Ok(()) }
    }
}

impl<T: DeserializeOwned> Sorted<T> {
    /// The values in order of key; those with equal keys in the order they were pushed.
    pub fn iter(&self) -> impl Iterator<Item = Result<T, SpillError>> + Send + '_ {
        let mut merge = Merge::new([self]);
        std::iter::from_fn(move || Some(merge.next()?.and_then(|row| row.value())))
    }

    /// The same, with their keys.
    pub fn with_keys(&self) -> impl Iterator<Item = Result<(Key, T), SpillError>> + Send + '_ {
        let mut merge = Merge::new([self]);
        std::iter::from_fn(move || Some(merge.next()?.and_then(|row| Ok((row.key, row.value()?)))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn runs_that_are_spilled_in_the_background_keep_their_order() {
        let mut sorter = Sorter::new(Arc::default(), BACKGROUND_BYTES);
        for number in 0..300_000u64 {
            sorter.push((0, number % 2), &number).unwrap();
        }
        let sorted = sorter.finish().unwrap();
        assert!(sorted.runs.len() > 2);
        let evens_then_odds = (0..300_000).step_by(2).chain((1..300_000).step_by(2));
        assert!(sorted.iter().map(Result::unwrap).eq(evens_then_odds));
    }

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
