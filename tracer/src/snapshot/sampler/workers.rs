//! Follows a rank's wait for data into its workers. They get Python stacks and system calls, and no interrupts.

use std::collections::BTreeMap;

use super::batch::Batch;
use super::threads::{Thread, Usage};
use crate::libraries;
use crate::recording::stacks::Stack;
use crate::snapshot::python::Interpreter;
use crate::snapshot::syscall::{self, Peers};
use crate::target::process::Process;
use crate::timeline::MonotonicNanos;
use crate::timeline::samples::ThreadRole;
use crate::timeline::snapshot::{Duty, RunState, ThreadLook};

const MAX_WORKERS: usize = 64;
/// So many of those that have run are read for one sample. They take turns.
const MAX_READS: usize = 4;
/// After so many failures in a row, a descendant is no Python process.
const MAX_FAILURES: u32 = 2;

#[derive(Default)]
pub struct Workers {
    /// By pid. Each is opened when it is first needed.
    all: BTreeMap<u32, Option<Worker>>,
    peers: Peers,
}

struct Worker {
    process: Process,
    thread: Thread,
    /// `None` for a fork of the rank, which is read like the rank.
    python: Option<Interpreter>,
    failures: u32,
    /// When it was last read, with what it had used by then, and what was found.
    read: MonotonicNanos,
    usage: Option<Usage>,
    stack: Option<Stack>,
}

pub fn are_awaited_in(stack: &Stack) -> bool {
    if stack.status.state == RunState::Running {
        return false;
    }
    let mut thread = ThreadLook { python: stack.python.clone(), ..ThreadLook::default() };
    libraries::explain_thread(&mut thread);
    thread.duty == Some(Duty::WaitsForData)
}

impl Workers {
    pub fn set(&mut self, pids: Vec<u32>) {
        self.all.retain(|pid, _| pids.contains(pid));
        for pid in pids.into_iter().take(MAX_WORKERS) {
            self.all.entry(pid).or_default();
        }
    }

    /// `rank` is the rank's own interpreter.
    pub fn sample(&mut self, rank_pid: u32, rank: &mut Interpreter, batch: &mut Batch, now: MonotonicNanos) {
        for (&pid, worker) in self.all.iter_mut().filter(|(_, worker)| worker.is_none()) {
            *worker = Worker::open(pid, rank_pid);
        }
        let mut workers: Vec<_> = self.all.values_mut().flatten().filter(|it| it.failures < MAX_FAILURES).collect();
        workers.sort_by_key(|worker| worker.read);
        let mut reads = 0;
        for worker in workers {
            let usage = worker.thread.usage();
            let is_asleep = worker.stack.as_ref().is_some_and(|stack| stack.status.state != RunState::Running);
            if !is_asleep || usage.is_none() || usage != worker.usage {
                if reads == MAX_READS {
                    continue;
                }
                reads += 1;
                worker.read = now;
                worker.usage = usage;
                worker.stack = worker.read_stack(rank, &mut self.peers);
                worker.failures = if worker.stack.is_some() { 0 } else { worker.failures + 1 };
            }
            if let Some(stack) = &worker.stack {
                batch.add(worker.process.pid, &worker.thread, stack, now);
            }
        }
    }
}

impl Worker {
    fn open(pid: u32, rank_pid: u32) -> Option<Self> {
        let process = Process::open(pid).ok()?;
        let mut thread = Thread::open(&process, pid)?;
        thread.role = ThreadRole::Worker;
        let is_fork_of_rank = process.is_fork() && process.stat("stat")?.ppid as u32 == rank_pid;
        let python = if is_fork_of_rank { None } else { Some(Interpreter::default()) };
        Some(Self { process, thread, python, failures: 0, read: MonotonicNanos(0), usage: None, stack: None })
    }

    fn read_stack(&mut self, rank: &mut Interpreter, peers: &mut Peers) -> Option<Stack> {
        let threads = self.python.as_mut().unwrap_or(rank).threads(&self.process).ok()?;
        let main = threads.into_iter().find(|thread| thread.ids.contains(&self.process.inner_pid))?;
        let mut stack = Stack { python: main.frames, ..Stack::default() };
        let blocked = self.thread.blocked();
        stack.status.state = if blocked.is_some() { RunState::Sleeping } else { RunState::Running };
        let call = blocked.and_then(|blocked| blocked.syscall());
        stack.status.syscall = call.map(|call| syscall::describe(&self.process, call, peers));
        Some(stack)
    }
}
