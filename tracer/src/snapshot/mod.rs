//! Looks at live processes without stopping them: no ptrace, no signal, and no lock that the job could hold.

mod modules;
mod native;
mod python;
mod registers;
mod syscall;
mod waits;

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

pub use modules::Files;
use modules::Modules;
pub use waits::WaitSampler;

use crate::capture::clock;
use crate::libraries::{ascend, nccl, torch, ucc};
use crate::target::binary::Binary;
use crate::target::process::Process;
use crate::timeline::snapshot::{Look, RunState, ThreadLook};

/// Reading a process's memory waits for a lock that a stuck driver can hold for good.
pub const PATIENCE: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 2048;

/// Keeps what it has learnt of one process from one look to the next. It works on a thread of its own.
pub struct Observer {
    pub process: Arc<Process>,
    requests: mpsc::Sender<()>,
    looks: mpsc::Receiver<Look>,
    /// Looks that have been asked for and not taken.
    owed: usize,
}

impl Observer {
    pub fn new(process: Arc<Process>, files: &Files) -> Self {
        let ((requests, inbox), (outbox, looks)) = (mpsc::channel(), mpsc::channel());
        let (files, own) = (files.clone(), process.clone());
        // Without the thread there is no look, which is reported like a process that does not answer.
        let _ = std::thread::Builder::new().name("look".into()).spawn(move || {
            let mut subject = Subject::default();
            inbox.iter().try_for_each(|()| outbox.send(subject.look(&own, &files)).ok())
        });
        Self { process, requests, looks, owed: 0 }
    }

    pub fn ask(&mut self) {
        self.owed += 1;
        let _ = self.requests.send(());
    }

    /// The looks that are ready by the deadline.
    pub fn take(&mut self, deadline: Instant) -> Vec<Look> {
        let wait = || self.looks.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
        let looks: Vec<_> = std::iter::from_fn(wait).take(self.owed).collect();
        self.owed -= looks.len();
        looks
    }

    /// Every look that is owed, or in place of the rest, one that says why not.
    pub fn finish(&mut self, since: Instant) -> Vec<Look> {
        let mut looks = self.take(since + PATIENCE);
        looks.extend(self.give_up());
        looks
    }

    pub fn is_idle(&self) -> bool {
        self.owed == 0
    }

    pub fn give_up(&mut self) -> Option<Look> {
        (std::mem::take(&mut self.owed) > 0).then(|| {
            let notes = vec!["its memory could not be read in time, as when a driver is stuck".into()];
            Look { at: clock::now(), state: state(&self.process, "stat"), notes, ..Look::default() }
        })
    }
}

#[derive(Default)]
struct Subject {
    modules: Modules,
    python: python::Interpreter,
    nccl: Vec<nccl::live::Finder>,
    ucc: Vec<ucc::live::Finder>,
    queues: Vec<ascend::live::Finder>,
    process_groups: Vec<torch::groups::Finder>,
    has_torch: bool,
    has_mpi: bool,
}

impl Subject {
    fn learn(&mut self, process: &Process, files: &Files) {
        let kept = self.modules.refresh(process, files);
        if kept == 0 {
            *self = Self { modules: std::mem::take(&mut self.modules), ..Self::default() };
        }
        for module in &self.modules.all[kept..] {
            self.python.is_there |= module.binary.function("Py_Initialize").is_some();
            self.has_torch |= torch::is_in(&module.binary);
            self.has_mpi |= module.binary.exports("MPI_Allreduce");
            self.nccl.extend(nccl::live::Finder::new(module));
            self.ucc.extend(ucc::live::Finder::new(module));
            self.queues.extend(ascend::live::Finder::new(module));
            self.process_groups.extend(torch::groups::Finder::new(module));
        }
    }

    fn look(&mut self, process: &Process, files: &Files) -> Look {
        self.learn(process, files);
        let has_library = self.has_torch || self.nccl.len() + self.ucc.len() + self.queues.len() > 0;
        let state = state(process, "stat");
        let mut look = Look { at: clock::now(), state, has_library, has_mpi: self.has_mpi, ..Look::default() };
        self.nccl.iter_mut().for_each(|finder| finder.look(process, &mut look));
        let tids: Vec<_> = process.threads().into_iter().take(MAX_THREADS).collect();
        look.threads = tids.iter().filter_map(|&tid| self.thread(process, tid)).collect();
        self.python.add_stacks(process, &mut look);
        self.ucc.iter().for_each(|finder| finder.look(process, &mut look));
        if !self.has_only_inherited(process, &look, ascend::has_queue) {
            self.queues.iter_mut().for_each(|finder| finder.look(process, &mut look));
        }
        if self.has_only_inherited(process, &look, nccl::is_in) {
            look.nccl.clear();
        }
        self.process_groups.iter_mut().for_each(|finder| finder.look(process, &mut look));
        look
    }

    /// NCCL's communicators and torch_npu's queues have threads that serve them. A fork gets a copy of the objects and
    /// none of the threads, so one that is known to have no thread of the library's has made no object of its own.
    fn has_only_inherited(&self, process: &Process, look: &Look, is_library: fn(&Binary) -> bool) -> bool {
        let library: Vec<_> = self.modules.all.iter().filter(|it| is_library(&it.binary)).map(|it| it.name()).collect();
        let may_serve = |thread: &ThreadLook| {
            let is_inside = thread.native.iter().any(|frame| library.iter().any(|name| *name == frame.module));
            is_inside || thread.native_partial && thread.python.is_empty()
        };
        process.is_fork() && !look.threads.iter().any(may_serve)
    }

    fn thread(&mut self, process: &Process, tid: u32) -> Option<ThreadLook> {
        let (stat, status) = (process.stat(format!("task/{tid}/stat"))?, process.thread_status(tid)?);
        let position = registers::read(process, tid);
        let Modules { all, unwinder } = &mut self.modules;
        let stack = position.as_ref().map(|position| unwinder.unwind(process, position, all));
        let (native, is_whole) = stack.unwrap_or_default();
        Some(ThreadLook {
            tid: tid.into(),
            state: run_state(stat.state),
            cpu_nanos: (stat.utime + stat.stime) * (1_000_000_000 / rustix::param::clock_ticks_per_second()),
            name: stat.comm,
            voluntary_switches: status.number("voluntary_ctxt_switches").unwrap_or(0),
            involuntary_switches: status.number("nonvoluntary_ctxt_switches").unwrap_or(0),
            syscall: position.and_then(|position| position.syscall).map(|call| syscall::describe(process, call)),
            inside: native::library_call(&native),
            native,
            native_partial: !is_whole,
            ..ThreadLook::default()
        })
    }
}

fn state(process: &Process, stat: &str) -> RunState {
    process.stat(stat).map_or(RunState::Zombie, |stat| run_state(stat.state))
}

fn run_state(letter: char) -> RunState {
    match letter {
        'R' => RunState::Running,
        'S' | 'I' => RunState::Sleeping,
        'D' => RunState::Uninterruptible,
        'T' | 't' => RunState::Stopped,
        'Z' | 'X' => RunState::Zombie,
        _ => RunState::Unknown,
    }
}
