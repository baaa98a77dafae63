//! Frames: each says which capture it is from and checks itself, so a reader finds its way past any damage.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use bytemuck::{Pod, Zeroable};

/// A file starts with this and its format version.
pub const MAGIC: &[u8; 4] = b"TREC";
const VERSION: u32 = 2;
const FRAME_MAGIC: &[u8; 4] = b"TRFM";
/// A hundred times a usual frame, and room for the description of a hundred thousand sites.
pub const MAX_FRAME_BYTES: usize = 64 << 20;

const _: () = assert!(cfg!(target_endian = "little"));

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    magic: [u8; 4],
    /// Of the rest of the header.
    header_crc: u32,
    capture: u64,
    number: u32,
    stored: u32,
    expanded: u32,
    stored_crc: u32,
}

impl Header {
    const BYTES: usize = size_of::<Self>();

    fn crc(&self) -> u32 {
        crc32fast::hash(&bytemuck::bytes_of(self)[8..])
    }
}

pub fn file_header() -> Vec<u8> {
    header_of(VERSION).concat()
}

fn header_of(version: u32) -> [[u8; 4]; 2] {
    [*MAGIC, version.to_le_bytes()]
}

/// A frame as it is stored.
pub fn seal(capture: u64, number: u32, content: &[u8], zstd: &mut zstd::bulk::Compressor) -> io::Result<Vec<u8>> {
    let stored = zstd.compress(content)?;
    let (length, expanded, stored_crc) = (stored.len() as u32, content.len() as u32, crc32fast::hash(&stored));
    let header = Header { magic: *FRAME_MAGIC, header_crc: 0, capture, number, stored: length, expanded, stored_crc };
    Ok([bytemuck::bytes_of(&Header { header_crc: header.crc(), ..header }), &stored].concat())
}

/// A whole frame, and where its content lies in its file.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    /// Random, and the same in every frame and segment of one capture.
    pub capture: u64,
    /// From 0 within the capture.
    pub number: u32,
    pub expanded_bytes: u32,
    offset: u64,
    stored_bytes: u32,
}

impl Frame {
    /// `None` if it cannot be expanded, although its checksum held.
    pub fn content(&self, file: &File) -> io::Result<Option<Vec<u8>>> {
        let mut stored = vec![0; self.stored_bytes as usize];
        file.read_exact_at(&mut stored, self.offset)?;
        Ok(zstd::bulk::decompress(&stored, self.expanded_bytes as usize).ok())
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has format version {0}, and this release reads up to version {VERSION}\n  Use a newer tracer.")]
    Version(u32),
}

/// The whole frames of a file, or of several files joined.
pub struct Frames<R> {
    source: R,
    buffer: Vec<u8>,
    at: usize,
    /// How much of the source lies before the buffer.
    passed: u64,
    /// Bytes that belong to no whole frame.
    pub skipped: u64,
}

impl<R: Read> Frames<R> {
    pub fn new(source: R) -> Result<Self, ReadError> {
        let mut frames = Self { source, buffer: Vec::new(), at: 0, passed: 0, skipped: 0 };
        match frames.peek(8)?.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk().copied()).map(u32::from_le_bytes) {
            Some(version) if version > VERSION => Err(ReadError::Version(version)),
            _ => Ok(frames),
        }
    }

    /// At least `wanted` bytes, unless the source ends first.
    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.buffer.len() - self.at < wanted {
            self.passed += self.at as u64;
            self.buffer.drain(..std::mem::take(&mut self.at));
            let more = (wanted - self.buffer.len()).max(16 << 10);
            self.source.by_ref().take(more as u64).read_to_end(&mut self.buffer)?;
        }
        Ok(&self.buffer[self.at..])
    }

    pub fn next_frame(&mut self) -> io::Result<Option<Frame>> {
        loop {
            let ahead = self.peek(Header::BYTES)?;
            if ahead.is_empty() {
                return Ok(None);
            } else if (1..=VERSION).any(|version| ahead.starts_with(header_of(version).as_flattened())) {
                self.at += file_header().len();
                continue;
            }
            let header = ahead.get(..Header::BYTES).map(bytemuck::pod_read_unaligned::<Header>).filter(|header| {
                let is_bounded = header.stored.max(header.expanded) as usize <= MAX_FRAME_BYTES;
                header.magic == *FRAME_MAGIC && header.header_crc == header.crc() && is_bounded
            });
            if let Some(header) = header
                && let Some(frame) = self.body(&header)?
            {
                return Ok(Some(frame));
            }
            // Both magics start with the same letter.
            let rest = &self.buffer[self.at + 1..];
            let distance = 1 + memchr::memchr(MAGIC[0], rest).unwrap_or(rest.len());
            self.at += distance;
            self.skipped += distance as u64;
        }
    }

    fn body(&mut self, header: &Header) -> io::Result<Option<Frame>> {
        let end = Header::BYTES + header.stored as usize;
        let stored = self.peek(end)?.get(Header::BYTES..end);
        if stored.is_none_or(|bytes| crc32fast::hash(bytes) != header.stored_crc) {
            return Ok(None);
        }
        let offset = self.passed + (self.at + Header::BYTES) as u64;
        self.at += end;
        let &Header { capture, number, stored, expanded, .. } = header;
        Ok(Some(Frame { capture, number, expanded_bytes: expanded, offset, stored_bytes: stored }))
    }
}
