//! The rows that a sort holds in memory, and the run of blocks that they become.

use std::io;

use postcard::ser_flavors::Flavor;
use serde::Serialize;

use super::Key;
use crate::timeline::store::Block;

/// A merge holds one block of each run that it is in the middle of.
const BLOCK_BYTES: usize = 16 << 10;
/// A row in a block starts with its key and its length.
pub const ROW_HEAD: usize = 20;

struct Row {
    key: Key,
    start: u32,
    end: u32,
}

#[derive(Default)]
pub struct Batch {
    rows: Vec<Row>,
    bytes: Vec<u8>,
}

/// Rows in order.
pub struct Run {
    pub first: Key,
    pub blocks: Vec<Block>,
}

impl Batch {
    pub fn size(&self) -> usize {
        self.bytes.len() + self.rows.len() * size_of::<Row>()
    }

    #[inline]
    pub fn push(&mut self, key: Key, value: &impl Serialize) -> postcard::Result<()> {
        let start = self.bytes.len() as u32;
        postcard::serialize_with_flavor(value, Appender(&mut self.bytes))?;
        self.rows.push(Row { key, start, end: self.bytes.len() as u32 });
        Ok(())
    }

    /// The batch is not empty.
    pub fn into_run(mut self, mut keep: impl FnMut(&[u8]) -> io::Result<Block>) -> io::Result<Run> {
        self.rows.sort_by_key(|row| row.key);
        let mut run = Run { first: self.rows[0].key, blocks: Vec::new() };
        let mut block = Vec::new();
        for (index, row) in self.rows.iter().enumerate() {
            block.extend_from_slice(&row.key.0.to_ne_bytes());
            block.extend_from_slice(&row.key.1.to_ne_bytes());
            block.extend_from_slice(&(row.end - row.start).to_ne_bytes());
            block.extend_from_slice(&self.bytes[row.start as usize..row.end as usize]);
            if block.len() >= BLOCK_BYTES || index + 1 == self.rows.len() {
                run.blocks.push(keep(&block)?);
                block.clear();
            }
        }
        Ok(run)
    }
}

/// A number takes a few bytes, for which postcard's own output would call `memcpy`.
struct Appender<'a>(&'a mut Vec<u8>);

impl Flavor for Appender<'_> {
    type Output = ();

    #[inline(always)]
    fn try_push(&mut self, byte: u8) -> postcard::Result<()> {
        self.0.push(byte);
        Ok(())
    }

    #[inline(always)]
    fn try_extend(&mut self, bytes: &[u8]) -> postcard::Result<()> {
        const LONGEST_NUMBER: usize = 10;
        if bytes.len() > LONGEST_NUMBER {
            self.0.extend_from_slice(bytes);
            return Ok(());
        }
        for &byte in bytes {
            self.0.push(byte);
        }
        Ok(())
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}
