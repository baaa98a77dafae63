//! Which frames of which files make up each capture, however the files were named, copied or joined.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use super::ReplayError;
use crate::os::parallel;
use crate::recording::{Decoder, Entry, Frame, Frames, HostRecord, ReadError, Record};

pub struct Index<'a> {
    pub captures: Vec<Capture<'a>>,
    /// The files that have no whole frame.
    pub empty: Vec<&'a Path>,
    pub warnings: Vec<String>,
}

pub struct Capture<'a> {
    pub id: u64,
    pub host: Option<HostRecord>,
    /// In order, each once, and never none.
    frames: Vec<(Frame, &'a Path)>,
}

struct Scanned {
    frames: Vec<Frame>,
    skipped_bytes: u64,
}

fn failed<E: Into<ReadError>>(path: &Path) -> impl Fn(E) -> ReplayError {
    move |cause| ReplayError::Read { path: path.into(), cause: cause.into() }
}

fn scan(path: &Path) -> Result<Scanned, ReadError> {
    let mut reader = Frames::new(File::open(path)?)?;
    let mut frames = Vec::new();
    while let Some(frame) = reader.next_frame()? {
        frames.push(frame);
    }
    Ok(Scanned { frames, skipped_bytes: reader.skipped })
}

impl<'a> Index<'a> {
    pub fn of(paths: &'a [PathBuf]) -> Result<Self, ReplayError> {
        let mut index = Self { captures: Vec::new(), empty: Vec::new(), warnings: Vec::new() };
        let mut by_capture: BTreeMap<u64, Vec<(Frame, &Path)>> = BTreeMap::new();
        for (path, scanned) in paths.iter().zip(parallel::try_map(paths, |path| scan(path).map_err(failed(path)))?) {
            if scanned.frames.is_empty() {
                index.empty.push(path);
            } else if let skipped @ 1.. = scanned.skipped_bytes {
                index
                    .warnings
                    .push(format!("{} is cut or damaged: {skipped} bytes are in no whole frame", path.display()));
            }
            for frame in scanned.frames {
                by_capture.entry(frame.capture).or_default().push((frame, path));
            }
        }
        for (id, mut frames) in by_capture {
            frames.sort_by_key(|(frame, _)| frame.number);
            frames.dedup_by_key(|(frame, _)| frame.number);
            let mut capture = Capture { id, host: None, frames };
            capture.host = capture.find_host()?;
            index.captures.push(capture);
        }
        Ok(index)
    }
}

impl Capture<'_> {
    pub fn path(&self) -> &Path {
        self.frames[0].1
    }

    pub fn bytes(&self) -> u64 {
        self.frames.iter().map(|(frame, _)| u64::from(frame.expanded_bytes)).sum()
    }

    /// Whether it is an agent's history.
    pub fn is_rolling(&self) -> bool {
        self.host.as_ref().is_some_and(|host| host.rolling)
    }

    /// Whether it began after the other, on the same host.
    pub fn follows(&self, other: &Self) -> bool {
        let hosts = self.host.as_ref().zip(other.host.as_ref());
        hosts.is_some_and(|(own, theirs)| own.name == theirs.name && own.clock.wall > theirs.clock.wall)
    }

    /// Each frame's number and content. One that cannot be had is left out, as a damaged one is.
    pub fn contents(&self) -> impl Iterator<Item = Result<(u32, Vec<u8>), ReplayError>> {
        let mut open: Option<(&Path, File)> = None;
        self.frames.iter().filter_map(move |&(frame, path)| {
            let file = match open.take() {
                Some((known, file)) if known == path => file,
                _ => match File::open(path) {
                    Ok(file) => file,
                    // An agent may be pruning its folder.
                    Err(cause) if cause.kind() == io::ErrorKind::NotFound => return None,
                    Err(cause) => return Some(Err(failed(path)(cause))),
                },
            };
            let content = frame.content(&file).map_err(failed(path));
            open = Some((path, file));
            Some(content.transpose()?.map(|content| (frame.number, content)))
        })
    }

    fn find_host(&self) -> Result<Option<HostRecord>, ReplayError> {
        for frame in self.contents() {
            let (_, content) = frame?;
            let mut decoder = Decoder::new(&content);
            while let Some(entry) = decoder.next_entry() {
                if let Entry::Record(Record::Host(host)) = entry {
                    return Ok(Some(host));
                }
            }
        }
        Ok(None)
    }
}
