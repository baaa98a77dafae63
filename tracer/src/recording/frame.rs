//! Frames: each says which capture it is from and checks itself, so a reader finds its way past any damage.

use std::io::{self, Read};

use bytemuck::{Pod, Zeroable};

/// A file starts with this and its format version.
pub const MAGIC: &[u8; 4] = b"TREC";
const VERSION: u32 = 1;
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
    [*MAGIC, VERSION.to_le_bytes()].concat()
}

/// A frame as it is stored.
pub fn seal(capture: u64, number: u32, content: &[u8], zstd: &mut zstd::bulk::Compressor) -> io::Result<Vec<u8>> {
    let stored = zstd.compress(content)?;
    let (length, expanded, stored_crc) = (stored.len() as u32, content.len() as u32, crc32fast::hash(&stored));
    let header = Header { magic: *FRAME_MAGIC, header_crc: 0, capture, number, stored: length, expanded, stored_crc };
    Ok([bytemuck::bytes_of(&Header { header_crc: header.crc(), ..header }), &stored].concat())
}

pub struct Frame {
    /// Random, and the same in every frame and segment of one capture.
    pub capture: u64,
    /// From 0 within the capture.
    pub number: u32,
    pub content: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it has format version {0}, and this release reads version {VERSION}\n  Use a newer tracer.")]
    Version(u32),
}

/// The whole frames of a file, or of several files joined.
pub struct Frames<R> {
    source: R,
    buffer: Vec<u8>,
    at: usize,
    /// Bytes that belong to no whole frame.
    pub skipped: u64,
}

impl<R: Read> Frames<R> {
    pub fn new(source: R) -> Result<Self, ReadError> {
        let mut frames = Self { source, buffer: Vec::new(), at: 0, skipped: 0 };
        match frames.peek(8)?.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk().copied()).map(u32::from_le_bytes) {
            Some(version) if version > VERSION => Err(ReadError::Version(version)),
            _ => Ok(frames),
        }
    }

    /// At least `wanted` bytes, unless the source ends first.
    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.buffer.len() - self.at < wanted {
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
            } else if ahead.starts_with(&file_header()) {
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
        let stored =
            self.peek(end)?.get(Header::BYTES..end).filter(|bytes| crc32fast::hash(bytes) == header.stored_crc);
        let content = stored.and_then(|stored| zstd::bulk::decompress(stored, header.expanded as usize).ok());
        self.at += if content.is_some() { end } else { 0 };
        Ok(content.map(|content| Frame { capture: header.capture, number: header.number, content }))
    }
}
