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
use crate::output;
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
    let (stalls, segments) = (data_dir.join("stalls"), entries(&data_dir.join("history")));
    let folder = stalls.join(stamp());
    output::create_dir(&folder).map_err(io::Error::other)?;
    segments
        .iter()
        .rev()
        .take(2)
        .try_for_each(|segment| fs::hard_link(segment, folder.join(segment.file_name().unwrap_or_default())))?;
    entries(&stalls).iter().rev().skip(MAX_STALLS).try_for_each(fs::remove_dir_all)?;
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
        // What is written to a file that has been removed is lost too.
        self.file.take_if(|file| file.write_all(frame).is_err() || file.metadata().is_ok_and(|it| it.nlink() == 0));
        self.failures.fetch_add(self.file.is_none().into(), Relaxed);
        Ok(())
    }
}

pub struct History {
    pub writer: Writer,
    segment_bytes: u64,
    /// Frames that could not be written.
    failures: Arc<AtomicU64>,
    /// The time, the bytes and the failures when this segment began.
    began: (MonotonicNanos, u64, u64),
    host: Option<HostRecord>,
    probes: BTreeMap<u32, Record>,
    /// By process, starting with its own.
    definitions: BTreeMap<u32, Vec<Record>>,
    /// By attachment: its process, its probes, and whether it is on.
    attachments: BTreeMap<u32, (u32, u32, bool)>,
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
        let (probes, definitions, attachments) = Default::default();
        let (segment_bytes, began) = (max_bytes / SEGMENTS, (clock::now(), 0, 0));
        Ok(Self { writer, segment_bytes, failures, began, host: None, probes, definitions, attachments })
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    fn remember(&mut self, record: &Record) -> Option<()> {
        match *record {
            Record::Host(ref host) => self.host = Some(host.clone()),
            Record::Probes { id, .. } => _ = self.probes.insert(id, record.clone()),
            Record::Process(ref process) => {
                let own = self.definitions.entry(process.id).or_default();
                own.splice(..own.len().min(1), [record.clone()]);
            }
            Record::Thread { process, .. } | Record::Symbol { process, .. } => {
                self.definitions.get_mut(&process).filter(|own| own.len() < MAX_DEFINITIONS)?.push(record.clone());
            }
            Record::Attach { id, process, probes } => _ = self.attachments.insert(id, (process, probes, false)),
            Record::On { attachment, .. } => self.attachments.get_mut(&attachment)?.2 = true,
            Record::Off { attachment, .. } => self.attachments.get_mut(&attachment)?.2 = false,
            Record::Exit { process, .. } | Record::Forget { process } => {
                self.definitions.remove(&process);
                self.attachments.retain(|_, attachment| attachment.0 != process);
            }
            _ => {}
        }
        Some(())
    }

    fn begin_segment(&mut self, now: MonotonicNanos) {
        self.began = (now, self.writer.bytes(), self.failures());
        let host = self.host.iter().map(|host| Record::Host(HostRecord { clock: clock::reading(), ..host.clone() }));
        let attachments = self.attachments.iter().flat_map(|(&id, &(process, probes, is_on))| {
            [Some(Record::Attach { id, process, probes }), is_on.then_some(Record::On { attachment: id, time: now })]
        });
        let records = host
            .chain(self.probes.values().chain(self.definitions.values().flatten()).cloned())
            .chain(attachments.flatten());
        self.writer.begin_segment();
        records.for_each(|record| self.writer.record(&record));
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
        let (age, is_full) =
            (now.0.saturating_sub(self.began.0.0), self.writer.bytes() - self.began.1 >= self.segment_bytes);
        if age >= SEGMENT_NANOS || age >= SHORTEST_NANOS && (is_full || self.failures() > self.began.2) {
            self.begin_segment(now);
        }
        self.writer.tick(now);
    }

    fn has_room(&self) -> bool {
        self.writer.has_room()
    }
}
