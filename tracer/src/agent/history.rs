//! The rolling recording: segments that each stand alone, of which the oldest go.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use crate::capture::clock;
use crate::os::output;
use crate::probe::Hit;
use crate::recording::{HostRecord, Record, Sink, Store, Writer};
use crate::timeline::MonotonicNanos;

/// A segment is this share of the history, or else this long.
const SEGMENTS: u64 = 16;
const SEGMENT_NANOS: u64 = 300_000_000_000;
/// An idle host would otherwise fill its folder with tiny files.
const MAX_SEGMENTS: usize = 1024;
/// Each keeps two segments, so together they are as large as the history at most.
const MAX_STALLS: usize = 8;
/// The most threads and symbols that a new segment is told of, for one process.
const MAX_DEFINITIONS: usize = 1024;

/// In order of name, which is that of age.
pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    entries.sort();
    entries
}

fn stamp() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string().replace(':', "")
}

/// Keeps the newest segments for longer, in a folder of their own. Returns that.
pub fn keep_around_stall(data_dir: &Path) -> io::Result<PathBuf> {
    let stalls = data_dir.join("stalls");
    let folder = stalls.join(stamp());
    output::create_dir(&folder).map_err(io::Error::other)?;
    for segment in entries(&data_dir.join("history")).iter().rev().take(2) {
        fs::hard_link(segment, folder.join(segment.file_name().unwrap_or_default()))?;
    }
    for old in entries(&stalls).iter().rev().skip(MAX_STALLS) {
        fs::remove_dir_all(old)?;
    }
    Ok(folder)
}

/// A full disk costs the frames that do not fit, and no more.
struct Segments {
    folder: PathBuf,
    max_bytes: u64,
    file: Option<File>,
    failures: Arc<AtomicU64>,
}

impl Store for Segments {
    fn begin(&mut self, header: &[u8]) -> io::Result<()> {
        let mut kept = self.max_bytes / SEGMENTS;
        for (age, path) in entries(&self.folder).iter().rev().enumerate() {
            kept += fs::metadata(path).map_or(0, |file| file.len());
            if age > 0 && kept > self.max_bytes || age >= MAX_SEGMENTS {
                let _ = fs::remove_file(path);
            }
        }
        let path = self.folder.join(format!("{}.trec", stamp()));
        self.file = output::create_dir(&self.folder).and_then(|()| output::create_growing(&path)).ok();
        self.append(header)
    }

    fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        let is_written = self.file.as_mut().is_some_and(|file| file.write_all(frame).is_ok() && !is_removed(file));
        if !is_written {
            self.file = None;
            self.failures.fetch_add(1, Relaxed);
        }
        Ok(())
    }
}

fn is_removed(file: &File) -> bool {
    file.metadata().is_ok_and(|it| it.nlink() == 0)
}

pub struct History {
    pub writer: Writer,
    segment_bytes: u64,
    /// Frames that could not be written.
    failures: Arc<AtomicU64>,
    began: SegmentStart,
    host: Option<HostRecord>,
    probes: BTreeMap<u32, Record>,
    /// By process, starting with its own.
    definitions: BTreeMap<u32, Vec<Record>>,
    attachments: BTreeMap<u32, Attached>,
}

/// How things stood when a segment began.
struct SegmentStart {
    time: MonotonicNanos,
    bytes: u64,
    failures: u64,
}

struct Attached {
    process: u32,
    probes: u32,
    is_on: bool,
}

impl History {
    pub fn new(data_dir: &Path, max_bytes: u64) -> io::Result<Self> {
        let failures = Arc::<AtomicU64>::default();
        let writer = Writer::new(Segments {
            folder: data_dir.join("history"),
            max_bytes,
            file: None,
            failures: failures.clone(),
        })?;
        Ok(Self {
            writer,
            segment_bytes: max_bytes / SEGMENTS,
            failures,
            began: SegmentStart { time: clock::now(), bytes: 0, failures: 0 },
            host: None,
            probes: BTreeMap::new(),
            definitions: BTreeMap::new(),
            attachments: BTreeMap::new(),
        })
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Keeps what a new segment must be told again.
    fn remember(&mut self, record: &Record) {
        match *record {
            Record::Host(ref host) => self.host = Some(host.clone()),
            Record::Probes { id, .. } => {
                self.probes.insert(id, record.clone());
            }
            Record::Process(ref process) => {
                let own = self.definitions.entry(process.id).or_default();
                match own.first_mut() {
                    Some(first) => *first = record.clone(),
                    None => own.push(record.clone()),
                }
            }
            Record::Thread { process, .. } | Record::Symbol { process, .. } => {
                if let Some(own) = self.definitions.get_mut(&process)
                    && own.len() < MAX_DEFINITIONS
                {
                    own.push(record.clone());
                }
            }
            Record::Attach { id, process, probes } => {
                self.attachments.insert(id, Attached { process, probes, is_on: false });
            }
            Record::On { attachment, .. } | Record::Off { attachment, .. } => {
                if let Some(attached) = self.attachments.get_mut(&attachment) {
                    attached.is_on = matches!(record, Record::On { .. });
                }
            }
            Record::Exit { process, .. } | Record::Forget { process } => {
                self.definitions.remove(&process);
                self.attachments.retain(|_, attachment| attachment.process != process);
            }
            _ => {}
        }
    }

    fn begin_segment(&mut self, now: MonotonicNanos) {
        self.began = SegmentStart { time: now, bytes: self.writer.bytes(), failures: self.failures() };
        self.writer.begin_segment();
        if let Some(host) = &self.host {
            self.writer.record(&Record::Host(HostRecord { clock: clock::reading(), ..host.clone() }));
        }
        for definition in self.probes.values().chain(self.definitions.values().flatten()) {
            self.writer.record(definition);
        }
        for (&id, &Attached { process, probes, is_on }) in &self.attachments {
            self.writer.record(&Record::Attach { id, process, probes });
            if is_on {
                self.writer.record(&Record::On { attachment: id, time: now });
            }
        }
    }
}

impl Sink for History {
    fn record(&mut self, record: &Record) {
        self.remember(record);
        self.writer.record(record);
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        self.writer.hit(hit);
    }

    fn tick(&mut self, now: MonotonicNanos) {
        const SHORTEST_NANOS: u64 = 1_000_000_000;
        let age = now.0.saturating_sub(self.began.time.0);
        let is_full = self.writer.bytes() - self.began.bytes >= self.segment_bytes;
        if age >= SEGMENT_NANOS || age >= SHORTEST_NANOS && (is_full || self.failures() > self.began.failures) {
            self.begin_segment(now);
        }
        self.writer.tick(now);
    }

    fn has_room(&self) -> bool {
        self.writer.has_room()
    }
}
