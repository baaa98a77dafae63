//! Gathers records and hits into frames, which a thread of their own compresses and stores.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use super::codec::Encoder;
use super::frame::{file_header, seal};
use super::{Record, Sink};
use crate::probe::Hit;
use crate::timeline::MonotonicNanos;

const FRAME_BYTES: usize = 512 << 10;
/// Half of the second that the format promises, which leaves the rest for a late tick.
const FRAME_NANOS: u64 = 500_000_000;
/// Past this many frames waiting for a slow disk, hits are left in the ring.
const MAX_WAITING: usize = 64;
const ZSTD_LEVEL: i32 = 1;

/// Where frames end up.
pub trait Store: Send + 'static {
    /// Starts a file, with this header.
    fn begin(&mut self, header: &[u8]) -> io::Result<()>;
    fn append(&mut self, frame: &[u8]) -> io::Result<()>;
}

/// One file or pipe.
pub struct Stream<W>(pub W);

impl<W: Write + Send + 'static> Store for Stream<W> {
    fn begin(&mut self, header: &[u8]) -> io::Result<()> {
        self.append(header)
    }

    fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        self.0.write_all(frame)?;
        self.0.flush()
    }
}

enum Job {
    Begin,
    Frame(Vec<u8>),
    Tell(mpsc::Sender<()>),
}

#[derive(Default)]
struct Progress {
    waiting: AtomicUsize,
    bytes: AtomicU64,
    failure: OnceLock<io::Error>,
}

pub struct Writer {
    encoder: Encoder,
    /// The definitions in this frame. The next repeats them, so that one damaged frame costs only its own hits.
    definitions: Vec<Record>,
    /// How much of this frame is such a repeat.
    repeated: usize,
    frame_began: MonotonicNanos,
    jobs: mpsc::Sender<Job>,
    progress: Arc<Progress>,
    thread: JoinHandle<()>,
}

impl Writer {
    pub fn new(mut store: impl Store) -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let progress = Arc::new(Progress::default());
        let (shared, mut zstd) = (progress.clone(), zstd::bulk::Compressor::new(ZSTD_LEVEL)?);
        let capture = RandomState::new().hash_one(std::time::SystemTime::now());
        let thread = thread::Builder::new().name("writer".into()).spawn(move || {
            let mut numbers = 0..;
            for job in inbox {
                let done = match job {
                    Job::Tell(waiter) => waiter.send(()).or(Ok(())),
                    _ if shared.failure.get().is_some() => Ok(()),
                    Job::Begin => store.begin(&file_header()),
                    Job::Frame(content) => seal(capture, numbers.next().unwrap_or(0), &content, &mut zstd)
                        .inspect(|frame| _ = shared.bytes.fetch_add(frame.len() as u64, Relaxed))
                        .and_then(|frame| store.append(&frame)),
                };
                let _ = done.map_err(|error| shared.failure.set(error));
                shared.waiting.fetch_sub(1, Relaxed);
            }
        })?;
        let encoder = Encoder::default();
        let frame_began = MonotonicNanos::default();
        let writer = Self { encoder, definitions: Vec::new(), repeated: 0, frame_began, jobs, progress, thread };
        writer.send(Job::Begin);
        Ok(writer)
    }

    fn send(&self, job: Job) {
        self.progress.waiting.fetch_add(1, Relaxed);
        // The thread ends only after this sender is gone.
        let _ = self.jobs.send(job);
    }

    fn end_frame(&mut self) {
        if self.encoder.len() > self.repeated {
            let content = self.encoder.take();
            self.send(Job::Frame(content));
            for definition in self.definitions.drain(..) {
                self.encoder.record(&definition);
            }
            self.repeated = self.encoder.len();
        }
    }

    /// Goes on in a new file. The caller repeats the definitions that it needs to stand alone.
    pub fn begin_segment(&mut self) {
        self.end_frame();
        self.send(Job::Begin);
    }

    /// Hands over all so far. The answer comes once it is stored.
    pub fn flush(&mut self) -> mpsc::Receiver<()> {
        let (tell, told) = mpsc::channel();
        self.end_frame();
        self.send(Job::Tell(tell));
        told
    }

    pub fn bytes(&self) -> u64 {
        self.progress.bytes.load(Relaxed)
    }

    pub fn has_failed(&self) -> bool {
        self.progress.failure.get().is_some()
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.end_frame();
        let Self { jobs, progress, thread, .. } = self;
        drop(jobs);
        thread.join().map_err(|_| io::Error::other("the writing thread failed"))?;
        Arc::into_inner(progress).and_then(|progress| progress.failure.into_inner()).map_or(Ok(()), Err)
    }
}

impl Sink for Writer {
    fn record(&mut self, record: &Record) {
        self.encoder.record(record);
        if record.is_definition() {
            self.definitions.push(record.clone());
        }
        if self.encoder.len() - self.repeated >= FRAME_BYTES {
            self.end_frame();
        }
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        self.encoder.hit(hit);
        if self.encoder.len() - self.repeated >= FRAME_BYTES || !self.encoder.has_room_for_a_stream() {
            self.end_frame();
        }
    }

    fn tick(&mut self, now: MonotonicNanos) {
        if now.0.saturating_sub(self.frame_began.0) >= FRAME_NANOS {
            self.frame_began = now;
            self.end_frame();
        }
    }

    fn has_room(&self) -> bool {
        self.progress.waiting.load(Relaxed) < MAX_WAITING
    }
}
