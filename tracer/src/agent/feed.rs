//! Takes hits off the thread that drains the ring, to one that replays them.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use super::harvest::Harvest;
use super::live::Live;
use crate::probe::Hit;
use crate::recording::{Encoder, Record, Sink};
use crate::timeline::MonotonicNanos;

const CHUNK_BYTES: usize = 64 << 10;
/// Past this many chunks waiting for the replay, hits are left in the ring.
const MAX_WAITING: usize = 32;

enum Job {
    Replay(Vec<u8>),
    Harvest { drained: MonotonicNanos, clock_error_nanos: Option<u64>, reply: mpsc::Sender<Vec<Harvest>> },
}

pub struct Feed {
    encoder: Encoder,
    /// Every hit before this has come.
    drained: MonotonicNanos,
    jobs: mpsc::Sender<Job>,
    waiting: Arc<AtomicUsize>,
}

/// The harvests that the replay will give once it has caught up.
pub struct Promised(mpsc::Receiver<Vec<Harvest>>);

impl Promised {
    pub fn wait(self) -> Vec<Harvest> {
        self.0.recv().expect("the replay lasts as long as its feed")
    }
}

impl Feed {
    pub fn start() -> io::Result<Self> {
        let (jobs, inbox) = mpsc::channel();
        let waiting = Arc::<AtomicUsize>::default();
        let left = waiting.clone();
        std::thread::Builder::new().name("replay".into()).spawn(move || {
            let mut live = Live::new();
            for job in inbox {
                match job {
                    Job::Replay(entries) => live.replay.entries(&entries),
                    Job::Harvest { drained, clock_error_nanos, reply } => {
                        _ = reply.send(live.harvest(drained, clock_error_nanos))
                    }
                }
                left.fetch_sub(1, Relaxed);
            }
        })?;
        Ok(Self { encoder: Encoder::default(), drained: MonotonicNanos::default(), jobs, waiting })
    }

    /// What each process has done since the last call.
    pub fn harvest(&mut self, clock_error_nanos: Option<u64>) -> Promised {
        let (reply, promised) = mpsc::channel();
        self.hand_over();
        self.send(Job::Harvest { drained: self.drained, clock_error_nanos, reply });
        Promised(promised)
    }

    fn send(&self, job: Job) {
        self.waiting.fetch_add(1, Relaxed);
        // A failure shows at the next harvest.
        let _ = self.jobs.send(job);
    }

    fn hand_over(&mut self) {
        let entries = self.encoder.take();
        self.send(Job::Replay(entries));
    }

    #[inline]
    fn hand_over_if_full(&mut self) {
        if self.encoder.len() >= CHUNK_BYTES {
            self.hand_over();
        }
    }
}

impl Sink for Feed {
    fn record(&mut self, record: &Record) {
        self.encoder.record(record);
        self.hand_over_if_full();
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        self.encoder.hit(hit);
        self.hand_over_if_full();
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.drained = now;
    }

    fn has_room(&self) -> bool {
        self.waiting.load(Relaxed) < MAX_WAITING
    }
}
