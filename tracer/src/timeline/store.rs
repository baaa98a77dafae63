//! Where sorted rows wait: in memory while they are few, and else compressed in one temporary file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

const MAX_HELD_BYTES: usize = 16 << 20;

pub enum Block {
    Held(Box<[u8]>),
    Spilled { offset: u64, stored: u32, expanded: u32 },
}

#[derive(Default)]
pub struct Store {
    held_bytes: AtomicUsize,
    file: OnceLock<File>,
    file_bytes: AtomicU64,
}

impl Store {
    /// Says whether this much more may stay in memory.
    pub(super) fn reserve(&self, bytes: usize) -> bool {
        let add = |held: usize| Some(held + bytes).filter(|&held| held <= MAX_HELD_BYTES);
        self.held_bytes.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    pub(super) fn spill(&self, rows: &[u8]) -> io::Result<Block> {
        let stored = lz4_flex::block::compress(rows);
        let offset = self.file_bytes.fetch_add(stored.len() as u64, Relaxed);
        self.file()?.write_all_at(&stored, offset)?;
        Ok(Block::Spilled { offset, stored: stored.len() as u32, expanded: rows.len() as u32 })
    }

    pub(super) fn read(&self, block: &Block, rows: &mut Vec<u8>) -> io::Result<()> {
        rows.clear();
        match *block {
            Block::Held(ref held) => rows.extend_from_slice(held),
            Block::Spilled { offset, stored, expanded } => {
                let mut stored = vec![0; stored as usize];
                self.file()?.read_exact_at(&mut stored, offset)?;
                rows.reserve_exact(expanded as usize);
                rows.resize(expanded as usize, 0);
                lz4_flex::block::decompress_into(&stored, rows).map_err(io::Error::other)?;
            }
        }
        Ok(())
    }

    fn file(&self) -> io::Result<&File> {
        if let Some(file) = self.file.get() {
            return Ok(file);
        }
        let file = tempfile::tempfile()?;
        Ok(self.file.get_or_init(|| file))
    }
}
