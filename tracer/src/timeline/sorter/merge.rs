//! Reads the runs of one or more sorts together, in order of key.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;
use std::io;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use super::batch::ROW_HEAD;
use super::{Key, Sorted, SpillError};
use crate::timeline::store::{Block, Store};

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
    fn key(&mut self) -> io::Result<Option<Key>> {
        if self.at == self.block.len() {
            let Some(next) = self.blocks.next() else {
                self.block = Vec::new();
                return Ok(None);
            };
            self.store.read(next, &mut self.block)?;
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
        Self { cursors, unopened, heads: BinaryHeap::new(), is_spent: false, element: PhantomData }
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
            match cursor.key()? {
                Some(key) => head.0.0 = key,
                None => drop(PeekMut::pop(head)),
            }
        }
        while let Some(head) = self.unopened.pop_if(|head| self.heads.peek().is_none_or(|first| *head < first.0)) {
            self.cursors[head.1].key()?;
            self.heads.push(Reverse(head));
        }
        Ok(())
    }
}
