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

impl Document {
    pub fn open(path: &Path, mut file: File) -> Result<Self, ImportError> {
        let failed = |cause| ImportError::Read { path: path.into(), cause };
        let (mut head, size) = (Vec::new(), file.metadata().map_err(failed)?.len());
        file.by_ref().take(2).read_to_end(&mut head).and_then(|_| file.rewind()).map_err(failed)?;
        if head == [0x1f, 0x8b] {
            let (mut expanded, most) =
                (tempfile::tempfile().map_err(failed)?, ALWAYS_EXPANDED_BYTES.max(size.saturating_mul(MAX_EXPANSION)));
            match io::copy(
                &mut flate2::read::MultiGzDecoder::new(file).take(most),
                &mut io::BufWriter::with_capacity(1 << 20, &mut expanded),
            ) {
                Ok(length) if length == most => return Err(ImportError::Bomb(path.into())),
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(ImportError::Cut { path: path.into(), at: size as usize });
                }
                copied => copied.map_err(failed)?,
            };
            file = expanded;
        }
        if file.metadata().map_err(failed)?.len() == 0 {
            return Err(ImportError::Empty(path.into()));
        }
        let text = Mapping::new(&file).map_err(failed)?;
        Ok(Self { source: SourceFile { path: path.into(), text: Arc::new(file) }, text })
    }

    /// Where these bytes first come. It does not keep the pages that it reads.
    pub(super) fn find(&self, needle: &str) -> Option<usize> {
        const CHUNK: usize = 8 << 20;
        (0..self.text.len()).step_by(CHUNK).find_map(|start| {
            let end = self.text.len().min(start + CHUNK + needle.len());
            let found = memchr::memmem::find(&self.text[start..end], needle.as_bytes());
            self.text.release(start..end);
            Some(start + found?)
        })
    }

    /// The value of a top-level key, which may come after the events that depend on it.
    pub(super) fn value<'a, T: serde::Deserialize<'a>>(&'a self, key: &str) -> Option<T> {
        let quoted = format!("\"{key}\"");
        let rest = self.text[self.find(&quoted)? + quoted.len()..].trim_ascii_start().strip_prefix(b":")?;
        serde_json::Deserializer::from_slice(rest).into_iter().next()?.ok()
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
            foreign("it is not JSON")
        } else if is_object
            && memchr::memmem::find(&self.text[..self.text.len().min(4096)], b"\"schemaVersion\"").is_some()
        {
            Ok(Dialect::Kineto)
        } else if !has("\"ph\"") && !has("\"traceEvents\"") {
            foreign("it has no trace events")
        } else if has("\"dequeue\"") || !is_object && has("\"cpu_op\"") {
            Ok(Dialect::TraceView)
        } else if !is_object || has("\"Ascend Hardware\"") {
            Ok(Dialect::Msprof)
        } else {
            Ok(Dialect::Kineto)
        }
    }
}
