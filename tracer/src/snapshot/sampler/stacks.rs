//! Takes one sample of the stacks of a process's threads.

use std::collections::BTreeMap;

use super::Subject;
use super::batch::Batch;
use super::cpu_waits::CpuWaits;
use super::frames::NativeFrames;
use super::threads::{STACK_BYTES, Thread, Threads, Usage};
use super::workers::{self, Workers};
use crate::capture::clock;
use crate::libraries;
use crate::recording::Record;
use crate::recording::stacks::{Stack, ThreadStatus};
use crate::snapshot::modules::Modules;
use crate::snapshot::python::{Collector, Interpreter, PythonThread};
use crate::snapshot::registers::Blocked;
use crate::snapshot::syscall::{self, Peers};
use crate::timeline::MonotonicNanos;
use crate::timeline::samples::ThreadRole;
use crate::timeline::snapshot::RunState;

const RECORD_NANOS: u64 = 1_000_000_000;
/// A sample stands for no longer than this, as when the sampler itself was held up.
const MAX_APART_NANOS: u64 = 2_000_000_000;
/// After so many failures in a row, the interpreter is one that cannot be read.
const MAX_FAILURES: u32 = 8;

#[derive(Default)]
pub struct Stacks {
    pub workers: Workers,
    python: Interpreter,
    failures: u32,
    /// The inner `None` is for an interpreter in which it was not found.
    collector: Option<Option<Collector>>,
    frames: NativeFrames,
    peers: Peers,
    /// By thread.
    trails: BTreeMap<u32, Trail>,
    last_sample: Option<MonotonicNanos>,
    batch: Option<Batch>,
}

/// What is carried from one sample of a thread to the next.
#[derive(Default)]
struct Trail {
    stack: Option<Stack>,
    usage: Option<Usage>,
    cpu_waits: CpuWaits,
}

/// What a sample has read of a thread before it comes to that thread's own turn.
struct Sighting {
    usage: Option<Usage>,
    python: Option<PythonThread>,
    is_collecting: bool,
}

impl Stacks {
    pub fn learn(&mut self, modules: &Modules) {
        self.frames = NativeFrames::new(modules);
        self.python.is_there = self.frames.interpreter.is_some() && self.failures < MAX_FAILURES;
    }

    /// Records what it has. The next sample stands for none of the time in between.
    pub fn pause(&mut self, subject: &Subject) {
        self.flush(subject);
        self.last_sample = None;
        self.trails.clear();
    }

    pub fn sample(&mut self, subject: &mut Subject, threads: &mut Threads) {
        self.trails.retain(|tid, _| threads.watched.contains_key(tid));
        let awake = self.awake(subject, threads);
        let mut python = BTreeMap::new();
        if self.python.is_there && !awake.is_empty() {
            let Some(read) = self.read_python(subject, threads) else { return };
            python = read;
        }
        let is_collecting = self.collector.iter().flatten().any(|collector| collector.is_collecting(&subject.process));
        let now = clock::now();
        if self.last_sample.is_some_and(|last| now.0 - last.0 > MAX_APART_NANOS) {
            self.pause(subject);
        }
        let since = self.last_sample.replace(now).unwrap_or(now);
        let mut batch = self.batch.take().unwrap_or_else(|| Batch::new(subject.id, since));
        let mut waits_for_data = false;
        for (&tid, thread) in &mut threads.watched {
            let own = python.remove(&tid);
            let is_known = self.is_sampled(subject, tid, thread) && self.trails.contains_key(&tid);
            if awake.contains_key(&tid) || own.is_some() && !is_known {
                let sighting = Sighting {
                    usage: awake.get(&tid).copied().flatten(),
                    is_collecting: is_collecting && own.as_ref().is_some_and(|own| own.holds_gil),
                    python: own,
                };
                self.resample(subject, tid, thread, sighting, now.0 - since.0);
            } else if !is_known {
                continue;
            }
            if let Some(stack) = self.trails.get(&tid).and_then(|trail| trail.stack.as_ref()).filter(|_| now > since) {
                batch.add(tid, thread, stack, now);
                waits_for_data |= workers::are_awaited_in(stack);
            }
        }
        if waits_for_data {
            self.workers.sample(subject.process.pid, &mut self.python, &mut batch, now);
        }
        batch.advance(now);
        let is_full = batch.nanos() >= RECORD_NANOS;
        self.batch = Some(batch);
        if is_full {
            self.flush(subject);
        }
    }

    /// In a Python job, the libraries' own threads say nothing of the user's code.
    fn is_sampled(&self, subject: &Subject, tid: u32, thread: &Thread) -> bool {
        let has_python =
            self.trails.get(&tid).and_then(|trail| trail.stack.as_ref()).is_some_and(|it| !it.python.is_empty());
        has_python || tid == subject.process.pid || thread.role == ThreadRole::Deputy || !self.python.is_there
    }

    /// The threads that need a new sample, each with its usage. That is read before any frames are: a thread may move on and
    /// fall asleep while they are read, and must then count as having run, or the old frames would stand for all its sleep.
    fn awake(&self, subject: &Subject, threads: &Threads) -> BTreeMap<u32, Option<Usage>> {
        let mut awake = BTreeMap::new();
        for (&tid, thread) in threads.watched.iter().filter(|(tid, thread)| self.is_sampled(subject, **tid, thread)) {
            let usage = thread.usage();
            if !self.is_still(tid, thread, usage) {
                awake.insert(tid, usage);
            }
        }
        awake
    }

    /// Whether it has been asleep since its last sample, which then still holds.
    fn is_still(&self, tid: u32, thread: &Thread, usage: Option<Usage>) -> bool {
        let Some(Trail { stack: Some(stack), usage: Some(before), .. }) = self.trails.get(&tid) else { return false };
        stack.status.state != RunState::Running && usage == Some(*before) && thread.blocked().is_some()
    }

    /// By thread. `None` if they could not be read this time.
    fn read_python(&mut self, subject: &Subject, threads: &mut Threads) -> Option<BTreeMap<u32, PythonThread>> {
        let process = &subject.process;
        let all = match self.python.threads(process) {
            Ok(all) => all,
            Err(cause) => {
                self.fail(subject, &cause);
                return None;
            }
        };
        self.failures = 0;
        if self.collector.is_none() {
            let module = &subject.modules.all[self.frames.interpreter?];
            self.collector = Some(Collector::find(process, module, self.python.address()?));
            if matches!(self.collector, Some(None)) {
                let text =
                    "the garbage collector of the job's Python was not found, so collections count as plain code";
                subject.record(Record::Warning { text: text.into() });
            }
        }
        Some(all.into_iter().filter_map(|own| Some((threads.add_by_inner_id(process, &own.ids)?, own))).collect())
    }

    fn fail(&mut self, subject: &Subject, cause: &str) {
        self.failures += 1;
        if self.failures < MAX_FAILURES {
            return;
        }
        self.python.is_there = false;
        // A process that is on its way out has let go of its memory before it counts as exited.
        if subject.process.status().is_some_and(|status| status.number("VmLib").is_some()) {
            let pid = subject.process.pid;
            let text =
                format!("the Python stacks of process {pid} cannot be sampled, so no line is named for it: {cause}");
            subject.record(Record::Warning { text });
        }
    }

    fn resample(&mut self, subject: &mut Subject, tid: u32, thread: &mut Thread, sighting: Sighting, nanos: u64) {
        let Sighting { usage, python, is_collecting } = sighting;
        let mut trail = self.trails.remove(&tid).unwrap_or_default();
        let mut stack = Stack { python: python.map(|own| own.frames).unwrap_or_default(), ..Stack::default() };
        match thread.blocked() {
            Some(blocked) => self.add_blocked(subject, tid, &blocked, &mut stack),
            None => self.add_running(subject, thread, trail.stack.as_ref(), &mut stack),
        }
        thread.latest = None;
        stack.status.is_collecting = is_collecting;
        if let Some((before, now)) = trail.usage.zip(usage) {
            stack.status.lacks_cpu = trail.cpu_waits.marks(before, now, stack.status.state == RunState::Running, nanos);
        }
        self.trails.insert(tid, Trail { stack: Some(stack), usage, ..trail });
    }

    fn add_blocked(&mut self, subject: &mut Subject, tid: u32, blocked: &Blocked, stack: &mut Stack) {
        if let Some(position) = blocked.position(&subject.process, STACK_BYTES) {
            stack.native = self.frames.at(subject, &position, !stack.python.is_empty());
        }
        stack.status.inside = libraries::call_among(&stack.native);
        stack.status.syscall = blocked.syscall().map(|call| syscall::describe(&subject.process, call, &mut self.peers));
        stack.status.state = RunState::Sleeping;
        // It is in a page fault, or it has been stopped.
        if stack.status.syscall.is_none() {
            let status = subject.process.thread_status(tid);
            stack.status.state = status.map_or(RunState::Unknown, |status| crate::snapshot::run_state(status.state()));
        }
    }

    /// An interrupt found its native frames at some moment since the last sample. They go with the Python frames only if
    /// those are the same as they were then.
    fn add_running(&mut self, subject: &mut Subject, thread: &Thread, before: Option<&Stack>, stack: &mut Stack) {
        stack.status = ThreadStatus { state: RunState::Running, ..ThreadStatus::default() };
        let Some(before) = before.filter(|before| before.python == stack.python) else { return };
        let Some(position) = &thread.latest else {
            // No interrupt has come since, so the last one still stands for it.
            if before.status.state == RunState::Running {
                stack.native.clone_from(&before.native);
                stack.status.inside.clone_from(&before.status.inside);
                stack.status.syscall.clone_from(&before.status.syscall);
            }
            return;
        };
        stack.native = self.frames.at(subject, position, !stack.python.is_empty());
        stack.status.inside = libraries::call_among(&stack.native);
        if let Some(argument) = position.first_argument {
            let mut wrappers =
                stack.native.iter().take_while(|frame| frame.is_system()).filter_map(|it| it.function.as_ref());
            stack.status.syscall = wrappers
                .find_map(|function| syscall::describe_running(&subject.process, function, argument, &mut self.peers));
        }
    }

    fn flush(&mut self, subject: &Subject) {
        if let Some(record) = self.batch.take().and_then(Batch::finish) {
            subject.record(Record::Stacks(Box::new(record)));
        }
    }
}
