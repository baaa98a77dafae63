//! Samples the threads of one process without stopping them: for their stacks, and for the launches that block.

mod batch;
mod cpu_waits;
mod frames;
mod pacing;
mod stacks;
mod threads;
mod waits;
mod workers;

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use pacing::Pacing;
use stacks::Stacks;
use threads::Threads;
use waits::Waits;

use super::modules::Modules;
use crate::recording::Record;
use crate::target::process::Process;
use crate::target::symbolize::Symbolizer;

/// How soon new threads and libraries are noticed.
const SURVEY_EVERY: Duration = Duration::from_secs(1);
/// An estimate of what sampling its stacks costs a running thread: an interrupt of 25 µs in each period.
pub const STACK_SAMPLING_SHARE: f64 = 25e3 / pacing::PERIOD.as_nanos() as f64;

/// Samples one process on a thread of its own, until it is dropped.
pub struct ThreadSampler {
    orders: mpsc::Sender<Order>,
    records: mpsc::Receiver<Record>,
}

pub enum Order {
    /// This thread has been seen to call a library.
    AddCaller(u32),
    /// The process's descendants, among which are its data loader's workers.
    SetDescendants(Vec<u32>),
    /// Sample the stacks from now on, or stop.
    SampleStacks(bool),
    /// Look for blocked launches from now on.
    SampleWaits,
}

impl ThreadSampler {
    /// `id` is the process's number in the recording. It samples nothing until it is told to.
    pub fn start(id: u32, process: Arc<Process>, symbolizer: Symbolizer) -> Self {
        let (orders, inbox) = mpsc::channel();
        let (outbox, records) = mpsc::channel();
        let failures = outbox.clone();
        let run = move || {
            let subject = Subject { id, process, modules: Modules::default(), outbox };
            Sampler::new(subject, symbolizer).run(&inbox);
        };
        if let Err(cause) = std::thread::Builder::new().name("samples".into()).spawn(run) {
            let text = format!("stacks and blocked launches are not sampled: {cause}");
            let _ = failures.send(Record::Warning { text });
        }
        Self { orders, records }
    }

    pub fn tell(&self, order: Order) {
        // It has stopped if it has failed, which it has said.
        let _ = self.orders.send(order);
    }

    pub fn take(&self) -> Vec<Record> {
        self.records.try_iter().collect()
    }

    /// Tells it to stop. Its last records follow, with the waits that are not over.
    pub fn stop(self) -> mpsc::Receiver<Record> {
        self.records
    }
}

/// The process that is sampled, and where its records go.
struct Subject {
    id: u32,
    process: Arc<Process>,
    modules: Modules,
    outbox: mpsc::Sender<Record>,
}

impl Subject {
    fn record(&self, record: Record) {
        // Nobody listens once the capture has ended.
        let _ = self.outbox.send(record);
    }
}

struct Sampler {
    subject: Subject,
    symbolizer: Symbolizer,
    threads: Threads,
    waits: Option<Waits>,
    stacks: Stacks,
    /// `None` while no stacks are wanted.
    pacing: Option<Pacing>,
    mapped_code: Option<u64>,
    surveyed: Option<Instant>,
    next_round: Instant,
}

impl Sampler {
    fn new(subject: Subject, symbolizer: Symbolizer) -> Self {
        Self {
            subject,
            symbolizer,
            threads: Threads::default(),
            waits: None,
            stacks: Stacks::default(),
            pacing: None,
            mapped_code: None,
            surveyed: None,
            next_round: Instant::now(),
        }
    }

    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        // An agent's window is too short to open the files in.
        self.survey();
        loop {
            let order = if self.waits.is_some() || self.pacing.is_some() {
                orders.recv_timeout(self.next_round.saturating_duration_since(Instant::now()))
            } else {
                orders.recv().map_err(RecvTimeoutError::from)
            };
            match order {
                Ok(order) => self.obey(order),
                Err(RecvTimeoutError::Timeout) => self.round(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.stacks.pause(&self.subject);
        if let Some(waits) = self.waits {
            waits.finish(&self.subject);
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::AddCaller(tid) => self.threads.add_caller(&self.subject.process, tid),
            Order::SetDescendants(pids) => self.stacks.workers.set(pids),
            Order::SampleStacks(true) => self.pacing = Some(Pacing::start()),
            Order::SampleStacks(false) => {
                self.pacing = None;
                self.stacks.pause(&self.subject);
                if self.waits.is_none() {
                    self.threads.stop_interrupts();
                }
            }
            Order::SampleWaits => {
                self.waits = Some(Waits::new(&self.subject.modules));
                // They start again, with the shorter period.
                self.threads.stop_interrupts();
            }
        }
    }

    fn survey(&mut self) {
        let Subject { process, modules, .. } = &mut self.subject;
        self.surveyed = Some(Instant::now());
        self.threads.survey(process);
        if let Some(waits) = &mut self.waits {
            waits.retain(|tid| self.threads.watched.contains_key(&tid));
        }
        // Reading the maps takes a lock that the job needs, and this does not.
        let mapped_code = process.status().and_then(|status| status.number("VmLib"));
        if std::mem::replace(&mut self.mapped_code, mapped_code) == mapped_code {
            return;
        }
        modules.refresh(process, &self.symbolizer);
        self.stacks.learn(modules);
        if let Some(waits) = &mut self.waits {
            waits.learn(modules);
        }
    }

    fn round(&mut self) {
        if self.surveyed.is_none_or(|time| time.elapsed() >= SURVEY_EVERY) {
            self.survey();
        }
        let period = if self.waits.is_some() { waits::PERIOD } else { pacing::PERIOD };
        for (&tid, thread) in self.threads.watched.iter_mut().filter(|(_, thread)| thread.may_call) {
            let positions = thread.take_positions(period, &self.subject);
            if let Some(waits) = &mut self.waits {
                waits.sample(&mut self.subject, tid, thread, &positions);
            }
            thread.keep_latest(positions);
        }
        self.next_round = Instant::now() + waits::PERIOD;
        if let Some(pacing) = &mut self.pacing {
            pacing.if_due(|| self.stacks.sample(&mut self.subject, &mut self.threads));
            if self.waits.is_none() {
                self.next_round = pacing.due;
            }
        }
    }
}
