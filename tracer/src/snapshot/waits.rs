//! Finds, by sampling, the time that threads are held inside a device's driver while they hand it work.
//!
//! A launch blocks while the device's queue is full. There are far too many launches to probe, and most come from
//! libraries with a private copy of the runtime, so the threads are looked at instead.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::modules::Modules;
use super::registers::{Blocked, Position, Samples};
use crate::capture::clock;
use crate::libraries::{self, Driver};
use crate::recording::{Record, WaitRecord};
use crate::target::process::Process;
use crate::target::symbolize::Symbolizer;
use crate::timeline::MonotonicNanos;

const PERIOD: Duration = Duration::from_millis(10);
/// How soon new threads and libraries are noticed.
const SURVEY_EVERY: Duration = Duration::from_secs(1);
const MAX_THREADS: usize = 16;
const STACK_BYTES: usize = 12 << 10;
/// The C library and the kernel's clock lie between a wait and the driver.
const MAX_FRAMES_BELOW_DRIVER: usize = 6;
/// So much of the callers' stack tells one call from the next.
const CALLER_BYTES: usize = 2048;

/// Samples one process on a thread of its own, until it is dropped.
pub struct WaitSampler {
    callers: mpsc::Sender<u32>,
    records: mpsc::Receiver<Record>,
}

impl WaitSampler {
    /// `id` is the process's number in the recording.
    pub fn start(id: u32, process: Arc<Process>, symbolizer: Symbolizer) -> Self {
        let (callers, inbox) = mpsc::channel();
        let (outbox, records) = mpsc::channel();
        let failures = outbox.clone();
        let run = move || Sampler::new(id, process, symbolizer, outbox).run(&inbox);
        if let Err(cause) = std::thread::Builder::new().name("waits".into()).spawn(run) {
            let _ = failures.send(Record::Warning { text: format!("blocked launches are not measured: {cause}") });
        }
        Self { callers, records }
    }

    /// Also watches this thread, which has been seen to call a library.
    pub fn add_caller(&self, tid: u32) {
        // It has stopped if the process has exited.
        let _ = self.callers.send(tid);
    }

    pub fn take(&self) -> Vec<Record> {
        self.records.try_iter().collect()
    }

    /// Tells it to stop. Its last records follow, with the waits that are not over.
    pub fn stop(self) -> mpsc::Receiver<Record> {
        self.records
    }
}

/// A thread that was found inside a call that hands the device work.
#[derive(Clone)]
struct Enqueue {
    function: String,
    /// The callers' frames, which stay the same to the byte for as long as one call lasts.
    callers: Vec<u8>,
    is_asleep: bool,
}

/// Consecutive samples of one call.
struct Run {
    enqueue: Enqueue,
    from: MonotonicNanos,
    /// An ordinary launch never sleeps, and is far too short to be sampled twice.
    is_wait: bool,
}

#[derive(Debug, PartialEq)]
struct Wait {
    function: String,
    from: MonotonicNanos,
    to: MonotonicNanos,
}

/// Turns the samples of one thread into waits. A wait reaches halfway to the samples on either side of it.
#[derive(Default)]
struct Runs {
    last_sample: Option<MonotonicNanos>,
    run: Option<Run>,
}

impl Runs {
    /// Returns the wait that this sample shows to be over.
    fn see(&mut self, time: MonotonicNanos, enqueue: Option<Enqueue>) -> Option<Wait> {
        let before = self.last_sample.unwrap_or(time);
        let time = time.max(before);
        self.last_sample = Some(time);
        if let (Some(run), Some(enqueue)) = (&mut self.run, &enqueue)
            && run.enqueue.callers == enqueue.callers
            && (enqueue.is_asleep || !enqueue.callers.is_empty())
        {
            run.is_wait = true;
            return None;
        }
        let halfway = MonotonicNanos(before.0.midpoint(time.0));
        let ended = self.end(halfway);
        self.run = enqueue.map(|enqueue| Run { from: halfway, is_wait: enqueue.is_asleep, enqueue });
        ended
    }

    fn end(&mut self, to: MonotonicNanos) -> Option<Wait> {
        let run = self.run.take().filter(|run| run.is_wait)?;
        Some(Wait { function: run.enqueue.function, from: run.from, to })
    }
}

struct Thread {
    inner_tid: u32,
    /// `None` without the privilege to sample. Then only the waits that sleep are seen.
    samples: Option<Samples>,
    /// Where it was last found asleep outside the driver, which spares reading its stack there again.
    idle_at: Option<Blocked>,
    runs: Runs,
}

struct Sampler {
    id: u32,
    process: Arc<Process>,
    symbolizer: Symbolizer,
    outbox: mpsc::Sender<Record>,
    modules: Modules,
    /// For each module, the device's driver that it is part of.
    drivers: Vec<Option<&'static Driver>>,
    mapped_code: Option<u64>,
    /// By the id that the tracer sees.
    threads: BTreeMap<u32, Thread>,
}

impl Sampler {
    fn new(id: u32, process: Arc<Process>, symbolizer: Symbolizer, outbox: mpsc::Sender<Record>) -> Self {
        let modules = Modules::default();
        Self {
            id,
            process,
            symbolizer,
            outbox,
            modules,
            drivers: Vec::new(),
            mapped_code: None,
            threads: BTreeMap::new(),
        }
    }

    fn run(mut self, callers: &mpsc::Receiver<u32>) {
        self.survey();
        let mut surveyed = Instant::now();
        loop {
            match callers.recv_timeout(PERIOD) {
                Ok(tid) => self.watch(tid),
                Err(mpsc::RecvTimeoutError::Timeout) => self.sample(),
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
            if surveyed.elapsed() >= SURVEY_EVERY {
                self.survey();
                surveyed = Instant::now();
            }
        }
        for mut thread in std::mem::take(&mut self.threads).into_values() {
            if let Some(wait) = thread.runs.last_sample.and_then(|time| thread.runs.end(time)) {
                self.report(&thread, wait, false);
            }
        }
    }

    fn survey(&mut self) {
        // Reading the maps takes a lock that the job needs, and this does not.
        let mapped_code = self.process.status().and_then(|status| status.number("VmLib"));
        if std::mem::replace(&mut self.mapped_code, mapped_code) != mapped_code {
            self.modules.refresh(&self.process, &self.symbolizer);
            let driver_in =
                |binary| libraries::drivers().map(|(_, driver)| driver).find(|driver| (driver.is_in)(binary));
            self.drivers = self.modules.all.iter().map(|module| driver_in(&module.binary)).collect();
        }
        let live = self.process.threads();
        self.threads.retain(|tid, _| live.contains(tid));
        for tid in live {
            let name = self.process.text(format!("task/{tid}/comm")).unwrap_or_default();
            if tid == self.process.pid || libraries::is_deputy(name) {
                self.watch(tid);
            }
        }
    }

    fn watch(&mut self, tid: u32) {
        if self.threads.contains_key(&tid) || self.threads.len() >= MAX_THREADS {
            return;
        }
        let Some(inner_tid) = self.process.thread_status(tid).and_then(|status| status.inner_id()) else { return };
        let samples = Samples::start(tid, PERIOD, STACK_BYTES);
        if let Err(cause) = &samples
            && cause.raw_os_error() != Some(libc::ESRCH)
        {
            let text =
                format!("running threads cannot be sampled, so a launch that spins is not seen to wait: {cause}");
            let _ = self.outbox.send(Record::Warning { text });
        }
        if samples.is_ok() && tid == self.process.pid {
            let _ = self.outbox.send(Record::Sampled { process: self.id });
        }
        self.threads.insert(tid, Thread { inner_tid, samples: samples.ok(), idle_at: None, runs: Runs::default() });
    }

    fn sample(&mut self) {
        let mut threads = std::mem::take(&mut self.threads);
        for (&tid, thread) in &mut threads {
            for position in thread.samples.as_mut().map(Samples::take).unwrap_or_default() {
                let enqueue = self.enqueue_at(&position);
                self.see(thread, position.time, enqueue);
            }
            match Blocked::read(&self.process, tid) {
                Some(blocked) if thread.idle_at.as_ref() == Some(&blocked) => self.see(thread, clock::now(), None),
                Some(blocked) => self.sample_blocked(thread, blocked),
                None if thread.samples.is_none() => self.see(thread, clock::now(), None),
                None => {}
            }
        }
        self.threads = threads;
    }

    fn sample_blocked(&mut self, thread: &mut Thread, blocked: Blocked) {
        let Some(position) = blocked.position(&self.process, STACK_BYTES) else { return };
        let enqueue = self.enqueue_at(&position);
        thread.idle_at = if enqueue.is_none() { Some(blocked) } else { None };
        self.see(thread, position.time, enqueue);
    }

    fn see(&self, thread: &mut Thread, time: MonotonicNanos, enqueue: Option<Enqueue>) {
        if let Some(wait) = thread.runs.see(time, enqueue) {
            self.report(thread, wait, true);
        }
    }

    fn report(&self, thread: &Thread, Wait { function, from, to }: Wait, is_over: bool) {
        let wait = WaitRecord { process: self.id, tid: thread.inner_tid, function, from, to, is_over };
        // Nobody listens once the capture has ended.
        let _ = self.outbox.send(Record::Wait(wait));
    }

    fn enqueue_at(&mut self, position: &Position) -> Option<Enqueue> {
        let Modules { all, unwinder } = &mut self.modules;
        let mut depth = 0;
        let mut in_driver = Vec::new();
        let mut callers_sp = None;
        unwinder.walk(&self.process, position, all, |frame| {
            depth += 1;
            if self.drivers[frame.module].is_some() {
                in_driver.push(frame);
            } else if !in_driver.is_empty() {
                callers_sp = Some(frame.sp);
                return ControlFlow::Break(());
            } else if depth > MAX_FRAMES_BELOW_DRIVER {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        });
        let driver = self.drivers[in_driver.last()?.module]?;
        let outermost = in_driver.last()?.named(all);
        let functions: Vec<_> = in_driver.iter().filter_map(|frame| frame.named(all).function).collect();
        if !(driver.may_be_enqueuing)(&functions) {
            return None;
        }
        let callers = callers_sp.and_then(|sp| position.stack.get(sp.checked_sub(position.sp)? as usize..));
        Some(Enqueue {
            function: outermost.function.filter(|name| (driver.is_api)(name)).unwrap_or(outermost.module),
            callers: callers.unwrap_or_default().iter().take(CALLER_BYTES).copied().collect(),
            is_asleep: position.syscall.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One character a sample, 10 apart: `.` is outside the driver, a letter is a call, and a capital is asleep in it.
    fn waits(samples: &str) -> Vec<(u64, u64)> {
        let mut runs = Runs::default();
        let mut waits = Vec::new();
        for (sample, time) in samples.bytes().zip((0..).step_by(10)) {
            let callers = vec![sample.to_ascii_lowercase()];
            let enqueue = Enqueue { function: String::new(), callers, is_asleep: sample.is_ascii_uppercase() };
            let wait = runs.see(MonotonicNanos(time), (sample != b'.').then_some(enqueue));
            waits.extend(wait.map(|wait| (wait.from.0, wait.to.0)));
        }
        waits
    }

    #[test]
    fn a_busy_host_that_is_often_found_launching_does_not_wait() {
        assert_eq!(waits(".abc.a.ba."), []);
    }

    #[test]
    fn a_call_that_is_sampled_twice_or_asleep_is_a_wait() {
        assert_eq!(waits(".aaa.B.cCd."), [(5, 35), (45, 55), (65, 85)]);
    }
}
