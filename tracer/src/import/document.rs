//! A JSON trace of another tool's, and which dialect it is.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::Arc;

use super::{ImportError, dump, walk};
use crate::os::mapping::Mapping;
use crate::timeline::SourceFile;

/// Real traces shrink some twentyfold. Past both of these, a file is taken for a bomb.
pub const MAX_EXPANSION: u64 = 500;
const ALWAYS_EXPANDED_BYTES: u64 = 256 << 20;
/// A pass over all the text keeps this much of it in memory.
const CHUNK_BYTES: usize = 8 << 20;
pub const NO_EVENTS: &str = "it has no trace events";

/// The text of a JSON file, which a gzipped one is expanded for.
pub struct Document {
    pub source: SourceFile,
    pub(super) text: Mapping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Kineto,
    /// torch_npu's own trace, which has its marks beside msprof's rows.
    TraceView,
    Msprof,
    /// Of PyTorch's Flight Recorder. It may be a pickle.
    Dump,
}

/// The text of a gzipped file, as far as it goes. `None` for any other file.
pub fn expand(path: &Path, mut file: &File) -> Result<Option<File>, ImportError> {
    let failed = |cause| ImportError::Read { path: path.into(), cause };
    let mut head = Vec::new();
    file.take(2).read_to_end(&mut head).and_then(|_| file.rewind()).map_err(failed)?;
    if head != [0x1f, 0x8b] {
        return Ok(None);
    }
    let size = file.metadata().map_err(failed)?.len();
    let most = ALWAYS_EXPANDED_BYTES.max(size.saturating_mul(MAX_EXPANSION));
    let expanded = tempfile::tempfile().map_err(failed)?;
    let mut writer = io::BufWriter::with_capacity(1 << 20, &expanded);
    let copied = io::copy(&mut flate2::read::MultiGzDecoder::new(file).take(most), &mut writer);
    writer.into_inner().map_err(|error| failed(error.into_error()))?;
    match copied {
        Ok(length) if length == most => return Err(ImportError::Bomb(path.into())),
        Ok(_) => {}
        Err(cause) if cause.kind() != io::ErrorKind::UnexpectedEof => return Err(failed(cause)),
        Err(_) if expanded.metadata().map_err(failed)?.len() == 0 => {
            return Err(ImportError::Cut { path: path.into(), at: size as usize });
        }
        // Its reader will find the text cut short.
        Err(_) => {}
    }
    Ok(Some(expanded))
}

impl Document {
    pub fn new(path: &Path, file: Arc<File>) -> Result<Self, ImportError> {
        let failed = |cause| ImportError::Read { path: path.into(), cause };
        if file.metadata().map_err(failed)?.len() == 0 {
            return Err(ImportError::Empty(path.into()));
        }
        let text = Mapping::new(&file).map_err(failed)?;
        Ok(Self { source: SourceFile { path: path.into(), text: file }, text })
    }

    /// Whether its text is the other's, or the first part of that.
    pub(super) fn is_start_of(&self, other: &Self) -> bool {
        self.text.len() <= other.text.len()
            && (0..self.text.len()).step_by(CHUNK_BYTES).all(|start| {
                let chunk = start..self.text.len().min(start + CHUNK_BYTES);
                let is_same = self.text[chunk.clone()] == other.text[chunk.clone()];
                self.text.release(chunk.clone());
                other.text.release(chunk);
                is_same
            })
    }

    /// Where these bytes first come. It does not keep the pages that it reads.
    pub(super) fn find(&self, needle: &str) -> Option<usize> {
        (0..self.text.len()).step_by(CHUNK_BYTES).find_map(|start| {
            let end = self.text.len().min(start + CHUNK_BYTES + needle.len());
            let found = memchr::memmem::find(&self.text[start..end], needle.as_bytes());
            self.text.release(start..end);
            Some(start + found?)
        })
    }

    /// The value of a top-level key, which may come after the events that depend on it.
    pub(super) fn value<'a, T: serde::Deserialize<'a>>(&'a self, key: &str) -> Option<T> {
        let quoted = format!("\"{key}\"");
        let rest = self.text[self.find(&quoted)? + quoted.len()..].trim_ascii_start().strip_prefix(b":")?;
        let mut stream = serde_json::Deserializer::from_slice(rest).into_iter();
        // A number at the very end may have been cut.
        stream.next()?.ok().filter(|_| stream.byte_offset() < rest.len())
    }

    /// Whether it is a trace that `tracer export` wrote.
    pub fn is_own(&self) -> bool {
        memchr::memmem::find(&self.text[..self.text.len().min(4096)], b"\n\"tracer\": {").is_some()
    }

    pub fn dialect(&self) -> Result<Dialect, ImportError> {
        let (start, has) = (walk::start(&self.text), |word| self.find(word).is_some());
        let foreign = |why| Err(ImportError::Foreign { path: self.source.path.clone(), why });
        let is_object = self.text.get(start) == Some(&b'{');
        if start == self.text.len() {
            Err(ImportError::Empty(self.source.path.clone()))
        } else if dump::is_dump(self) {
            Ok(Dialect::Dump)
        } else if !is_object && self.text[start] != b'[' {
            let is_utf16 = self.text.starts_with(b"\xff\xfe") || self.text.starts_with(b"\xfe\xff");
            foreign(if is_utf16 { "it is in UTF-16, and must be saved as UTF-8" } else { "it is not JSON" })
        } else if is_object
            && memchr::memmem::find(&self.text[..self.text.len().min(4096)], b"\"schemaVersion\"").is_some()
        {
            Ok(Dialect::Kineto)
        } else if !has("\"ph\"") && !has("\"traceEvents\"") {
            foreign(NO_EVENTS)
        } else if has("\"dequeue\"") || !is_object && has("\"cpu_op\"") {
            Ok(Dialect::TraceView)
        } else if !is_object || has("\"Ascend Hardware\"") {
            Ok(Dialect::Msprof)
        } else {
            Ok(Dialect::Kineto)
        }
    }
}
