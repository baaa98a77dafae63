//! Imported files whose text is read again on demand, so that it never passes through a sort.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::ProcessId;

/// A stretch of a file's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Excerpt {
    pub offset: u64,
    pub len: u32,
}

/// The text of an imported file.
#[derive(Clone, Debug)]
pub struct SourceFile {
    /// The path to show. For a gzipped input, `text` is another file.
    pub path: PathBuf,
    pub text: Arc<File>,
}

/// A Kineto trace, which a Chrome trace repeats word for word.
#[derive(Clone, Debug)]
pub struct Source {
    pub file: SourceFile,
    /// The process that was profiled.
    pub process: Option<ProcessId>,
    /// Its `baseTimeNanoseconds`, or 0 where it has none.
    pub base: i64,
    /// Every top-level key but `traceEvents`, with its value.
    pub keys: Vec<(String, Excerpt)>,
    /// One more than the largest flow id that is a plain number.
    pub flow_ids: u64,
}

/// The event of a [`Source`] that an item stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// An index of [`super::Metadata::sources`].
    pub source: u32,
    pub excerpt: Excerpt,
    /// The event's `ph`.
    pub phase: u8,
    /// The event's own `ts` in nanoseconds, which counts from [`Source::base`].
    pub ts: i64,
    /// The text is valid JSON as it stands.
    pub strict: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read {} again: {cause}\n  Leave an input as it is until the command ends.", path.display())]
pub struct RereadError {
    pub path: PathBuf,
    pub cause: io::Error,
}

const BLOCK_BYTES: u64 = 16 << 10;
const BLOCKS: usize = 1021;

/// Reads excerpts through a cache. In order of time, a trace's events come from a few runs that each move forward.
pub struct Rereader<'a> {
    files: Vec<&'a SourceFile>,
    blocks: Vec<Block>,
    joined: Vec<u8>,
}

#[derive(Clone, Default)]
struct Block {
    /// The file and the offset that `bytes` start at.
    place: Option<(u32, u64)>,
    bytes: Vec<u8>,
}

impl<'a> Rereader<'a> {
    pub fn new(files: impl IntoIterator<Item = &'a SourceFile>) -> Self {
        Self { files: files.into_iter().collect(), blocks: vec![Block::default(); BLOCKS], joined: Vec::new() }
    }

    pub fn read(&mut self, file: u32, excerpt: Excerpt) -> Result<&[u8], RereadError> {
        let SourceFile { path, text } = self.files[file as usize];
        let failed = |cause| RereadError { path: path.clone(), cause };
        let (number, skip) = (excerpt.offset / BLOCK_BYTES, (excerpt.offset % BLOCK_BYTES) as usize);
        let wanted = skip..skip + excerpt.len as usize;
        let block = &mut self.blocks[(number as usize + file as usize * 397) % BLOCKS];
        let start = number * BLOCK_BYTES;
        if block.place != Some((file, start)) {
            block.bytes.resize(BLOCK_BYTES as usize, 0);
            let len = text.read_at(&mut block.bytes, start).map_err(failed)?;
            block.bytes.truncate(len);
            block.place = Some((file, start));
        }
        if let Some(bytes) = block.bytes.get(wanted) {
            return Ok(bytes);
        }
        self.joined.resize(excerpt.len as usize, 0);
        text.read_exact_at(&mut self.joined, excerpt.offset).map_err(failed)?;
        Ok(&self.joined)
    }
}
