//! Samples the connections of communicators that cross a network. It only reads memory, so the job's threads pay nothing.
//!
//! One thread samples every process, since waking one for each would cost more than the reading does. Finding a process's
//! communicators can take long, and has a thread of its own.

mod meter;
mod rings;
mod timing;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::Thread;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use meter::Meter;

use crate::capture::clock;
use crate::libraries::{Gauge, Library, Reader};
use crate::recording::Record;
use crate::target::deadline;
use crate::target::maps::{self, MappedFile};
use crate::target::process::Process;
use crate::target::symbolize::Symbolizer;

const SHORTEST_PERIOD: Duration = Duration::from_millis(1);
/// Of one CPU. The period grows to keep to this.
const MAX_SHARE: f64 = 0.04;
const ROUNDS_A_RECKONING: u32 = 32;
/// The period while no communicator crosses a network, or none has moved a step for `IDLE_AFTER`.
const IDLE_PERIOD: Duration = Duration::from_millis(20);
const IDLE_AFTER: Duration = Duration::from_secs(10);
/// A job connects as it goes, so its communicators are looked for again, each time after twice as long.
const SEARCH_SPACING: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(8)];
/// A round that takes this long is held up by a process whose memory is stuck.
const STUCK_NANOS: u64 = 1_000_000_000;

pub struct NetworkSampler {
    shared: Arc<Shared>,
    /// By process. Its searcher is woken by a message, and ends when this is dropped.
    searchers: BTreeMap<u32, mpsc::Sender<()>>,
    sampler: Option<Thread>,
    outbox: mpsc::Sender<Record>,
    records: mpsc::Receiver<Record>,
}

#[derive(Default)]
struct Shared {
    /// By process. A thread that is stuck keeps the lock of that process's meter, and no other.
    meters: Mutex<BTreeMap<u32, Arc<Mutex<Meter>>>>,
    is_on: AtomicBool,
    /// Only the thread with this number goes on sampling.
    generation: AtomicU64,
    /// When the round in hand began, or 0 between rounds.
    round_began: AtomicU64,
}

impl Shared {
    fn meters(&self) -> MutexGuard<'_, BTreeMap<u32, Arc<Mutex<Meter>>>> {
        self.meters.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn for_each_meter(&self, mut act: impl FnMut(&mut Meter)) {
        let meters: Vec<_> = self.meters().values().cloned().collect();
        for meter in meters {
            if let Ok(mut meter) = meter.try_lock() {
                act(&mut meter);
            }
        }
    }
}

impl NetworkSampler {
    pub fn new() -> Self {
        let (outbox, records) = mpsc::channel();
        Self { shared: Arc::default(), searchers: BTreeMap::new(), sampler: None, outbox, records }
    }

    pub fn has(&self, id: u32) -> bool {
        self.searchers.contains_key(&id)
    }

    /// `id` is the process's number in the recording, and `file` is its copy of the library.
    pub fn add(&mut self, id: u32, process: Arc<Process>, library: &'static Library, file: MappedFile) {
        let (waker, wakes) = mpsc::channel();
        let (finder, found) = mpsc::channel();
        let meter = Meter::new(id, process.clone(), found, self.outbox.clone());
        self.shared.meters().insert(id, Arc::new(Mutex::new(meter)));
        self.searchers.insert(id, waker);
        let shared = self.shared.clone();
        self.spawn("connections", move || {
            if let Some(reader) = open(&process, library, file) {
                search(reader, &process, &shared, &wakes, &finder);
            }
        });
    }

    /// Its last records can then be taken.
    pub fn remove(&mut self, id: u32) {
        /// A round takes microseconds, unless it is stuck.
        const PATIENCE: Duration = Duration::from_millis(20);
        self.searchers.remove(&id);
        let Some(meter) = self.shared.meters().remove(&id) else { return };
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            if let Ok(mut meter) = meter.try_lock() {
                return meter.pause();
            }
            std::thread::sleep(SHORTEST_PERIOD);
        }
    }

    /// Samples or rests until the next call, and returns the records that are ready.
    pub fn poll(&mut self, is_on: bool) -> Vec<Record> {
        let is_on = is_on && !self.searchers.is_empty();
        let is_turned_on = !self.shared.is_on.swap(is_on, Relaxed) && is_on;
        let round_began = self.shared.round_began.load(Relaxed);
        let is_stuck = round_began != 0 && clock::now().0.saturating_sub(round_began) > STUCK_NANOS;
        if is_on && (self.sampler.is_none() || is_stuck) {
            self.shared.round_began.store(0, Relaxed);
            let generation = self.shared.generation.fetch_add(1, Relaxed) + 1;
            let shared = self.shared.clone();
            self.sampler = self.spawn("network", move || sample(&shared, generation));
        }
        if is_turned_on {
            for searcher in self.searchers.values() {
                // It has ended if the library's build cannot be read.
                let _ = searcher.send(());
            }
            if let Some(sampler) = &self.sampler {
                sampler.unpark();
            }
        }
        self.take()
    }

    pub fn take(&self) -> Vec<Record> {
        self.records.try_iter().collect()
    }

    fn spawn(&self, name: &str, run: impl FnOnce() + Send + 'static) -> Option<Thread> {
        match std::thread::Builder::new().name(name.into()).spawn(run) {
            Ok(handle) => Some(handle.thread().clone()),
            Err(cause) => {
                let _ = self.outbox.send(Record::Warning { text: format!("connections are not sampled: {cause}") });
                None
            }
        }
    }
}

impl Drop for NetworkSampler {
    fn drop(&mut self) {
        self.shared.generation.fetch_add(1, Relaxed);
        if let Some(sampler) = &self.sampler {
            sampler.unpark();
        }
    }
}

fn open(process: &Arc<Process>, library: &Library, file: MappedFile) -> Option<Box<dyn Reader>> {
    // Under `run`, a file gets its probes before it is mapped, so where it lies is looked up now.
    let mapped = maps::files_with_code(&deadline::regions(process).ok()?.ok()?);
    let file = mapped.into_iter().find(|own| own.inode == file.inode || own.path == file.path)?;
    let (_, module) = Symbolizer::default().open_all(process, vec![file]).done.pop()?;
    (library.reader)(&module?)
}

fn search(
    mut reader: Box<dyn Reader>,
    process: &Process,
    shared: &Shared,
    wakes: &mpsc::Receiver<()>,
    finder: &mpsc::Sender<Vec<Box<dyn Gauge>>>,
) {
    let [mut spacing, longest] = SEARCH_SPACING;
    loop {
        if shared.is_on.load(Relaxed) && finder.send(reader.gauges(process)).is_err() {
            return;
        }
        if wakes.recv_timeout(spacing) == Err(mpsc::RecvTimeoutError::Disconnected) {
            return;
        }
        spacing = longest.min(spacing * 2);
    }
}

fn sample(shared: &Shared, generation: u64) {
    ask_to_wake_on_time();
    let mut crossing = HashSet::default();
    let mut budget = Budget::new();
    let mut moved = Instant::now();
    while shared.generation.load(Relaxed) == generation {
        if !shared.is_on.load(Relaxed) {
            shared.for_each_meter(Meter::pause);
            crossing.clear();
            std::thread::park();
            moved = Instant::now();
            continue;
        }
        shared.round_began.store(clock::now().0, Relaxed);
        shared.for_each_meter(|meter| {
            if meter.sample(&mut crossing) {
                moved = Instant::now();
            }
        });
        shared.round_began.store(0, Relaxed);
        let is_idle = crossing.is_empty() || moved.elapsed() > IDLE_AFTER;
        let period = budget.period();
        std::thread::sleep(if is_idle { period.max(IDLE_PERIOD) } else { period });
    }
}

/// On a busy host, an ordinary thread wakes milliseconds late. The lowest real-time priority is enough, and the budget
/// bounds what that can take from the job. Without the privilege, the errors that are recorded are larger.
fn ask_to_wake_on_time() {
    // SAFETY: all zeros is a valid `sched_param`, and the call only reads it. The id 0 is the calling thread.
    unsafe {
        let mut priority: libc::sched_param = std::mem::zeroed();
        priority.sched_priority = 1;
        libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority);
    }
}

/// Keeps the calling thread to its share of a CPU.
struct Budget {
    period: Duration,
    rounds: u32,
    used: Duration,
}

impl Budget {
    fn new() -> Self {
        Self { period: SHORTEST_PERIOD, rounds: 0, used: thread_time() }
    }

    /// Counts a round, and returns the pause after it.
    fn period(&mut self) -> Duration {
        self.rounds += 1;
        if self.rounds == ROUNDS_A_RECKONING {
            let before = std::mem::replace(&mut self.used, thread_time());
            let round = (self.used - before) / std::mem::take(&mut self.rounds);
            self.period = round.div_f64(MAX_SHARE).max(SHORTEST_PERIOD);
        }
        self.period
    }
}

fn thread_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
