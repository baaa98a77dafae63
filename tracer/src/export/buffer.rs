//! The buffer between a writer and its file.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::os::output::{OutputError, OutputFile};

const CHUNK_BYTES: usize = 128 << 10;
/// On traces, the last level that costs little more time than writing them.
const GZIP_LEVEL: u32 = 2;

pub struct Buffer {
    /// Writers append here, which cannot fail, and call [`Self::drain`] between events.
    pub bytes: Vec<u8>,
    gzip: Option<GzEncoder<Vec<u8>>>,
    output: OutputFile,
    size: Size,
}

pub struct Size {
    pub path: PathBuf,
    pub stored: u64,
    /// Before gzip, so what a viewer has to parse.
    pub expanded: u64,
}

impl Buffer {
    pub fn plain(path: &Path) -> Result<Self, OutputError> {
        let size = Size { path: path.to_owned(), stored: 0, expanded: 0 };
        Ok(Self { bytes: Vec::new(), gzip: None, output: OutputFile::create(path)?, size })
    }

    pub fn gzipped(path: &Path) -> Result<Self, OutputError> {
        Ok(Self { gzip: Some(GzEncoder::new(Vec::new(), Compression::new(GZIP_LEVEL))), ..Self::plain(path)? })
    }

    /// Writes the buffer out if it is full.
    pub fn drain(&mut self) -> Result<(), OutputError> {
        if self.bytes.len() < CHUNK_BYTES {
            return Ok(());
        }
        self.write_out(false).map_err(OutputError::at(&self.size.path))
    }

    pub fn finish(mut self) -> Result<Size, OutputError> {
        self.write_out(true).map_err(OutputError::at(&self.size.path))?;
        self.output.commit()?;
        Ok(self.size)
    }

    fn write_out(&mut self, last: bool) -> io::Result<()> {
        self.size.expanded += self.bytes.len() as u64;
        let ready = match &mut self.gzip {
            None => &mut self.bytes,
            Some(gzip) => {
                gzip.write_all(&self.bytes)?;
                self.bytes.clear();
                if last {
                    gzip.try_finish()?;
                }
                gzip.get_mut()
            }
        };
        self.output.write_all(ready)?;
        self.size.stored += ready.len() as u64;
        ready.clear();
        Ok(())
    }
}
