//! The threads that are watched, and what the kernel tells of each.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use super::Subject;
use crate::libraries;
use crate::recording::Record;
use crate::snapshot::registers::{Blocked, Position, Samples};
use crate::target::process::Process;
use crate::timeline::samples::ThreadRole;

const MAX_CALLERS: usize = 16;
const MAX_WATCHED: usize = 48;
pub const STACK_BYTES: usize = 12 << 10;

#[derive(Default)]
pub struct Threads {
    /// This and the next are by the id that the tracer sees.
    pub watched: BTreeMap<u32, Thread>,
    inner_ids: BTreeMap<u32, u32>,
}

pub struct Thread {
    tid: u32,
    pub inner_tid: u32,
    pub name: String,
    pub role: ThreadRole,
    /// It is the main thread, a caller or a deputy. Only those are interrupted, to see where they run.
    pub may_call: bool,
    /// Where the last interrupt found it.
    pub latest: Option<Position>,
    interrupts: Interrupts,
    asleep: Option<Asleep>,
    syscall: Option<File>,
    schedstat: Option<File>,
}

/// Where a thread fell asleep, in which of its turns on a CPU.
struct Asleep {
    turn: u32,
    blocked: Blocked,
}

enum Interrupts {
    Off,
    On(Samples),
    Refused,
}

/// Totals since a thread started.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    pub cpu_nanos: u64,
    pub run_queue_nanos: u64,
    pub turns: u64,
}

impl Threads {
    /// Forgets those that have gone, and watches the main thread and the deputies.
    pub fn survey(&mut self, process: &Process) {
        let live = process.threads();
        self.watched.retain(|tid, _| live.contains(tid));
        self.inner_ids.retain(|tid, _| live.contains(tid));
        for tid in live {
            if self.inner_ids.contains_key(&tid) {
                continue;
            }
            let Some(status) = process.thread_status(tid) else { continue };
            self.inner_ids.extend(status.inner_id().map(|inner| (tid, inner)));
            if tid == process.pid || libraries::is_deputy(status.get("Name").unwrap_or_default().into()) {
                self.watch_for_calls(process, tid);
            }
        }
    }

    pub fn add_caller(&mut self, process: &Process, tid: u32) {
        if let Some(thread) = self.watch_for_calls(process, tid).filter(|thread| thread.role == ThreadRole::Other) {
            thread.role = ThreadRole::Caller;
        }
    }

    /// Watches the thread that has one of these ids in its own pid namespace, and returns the id that the tracer sees.
    pub fn add_by_inner_id(&mut self, process: &Process, ids: &[u32]) -> Option<u32> {
        let (&tid, _) = ids.iter().find_map(|id| self.inner_ids.iter().find(|(_, inner)| *inner == id))?;
        self.watch(process, tid).map(|_| tid)
    }

    pub fn stop_interrupts(&mut self) {
        for thread in self.watched.values_mut() {
            thread.interrupts = Interrupts::Off;
            thread.asleep = None;
            thread.latest = None;
        }
    }

    fn watch_for_calls(&mut self, process: &Process, tid: u32) -> Option<&mut Thread> {
        let has_room = self.watched.values().filter(|thread| thread.may_call).count() < MAX_CALLERS;
        let thread = self.watch(process, tid)?;
        thread.may_call |= has_room;
        Some(thread)
    }

    fn watch(&mut self, process: &Process, tid: u32) -> Option<&mut Thread> {
        if !self.watched.contains_key(&tid) && self.watched.len() < MAX_WATCHED {
            self.watched.insert(tid, Thread::open(process, tid)?);
        }
        self.watched.get_mut(&tid)
    }
}

impl Thread {
    pub fn open(process: &Process, tid: u32) -> Option<Self> {
        let status = process.thread_status(tid)?;
        let name = status.get("Name").unwrap_or_default().to_owned();
        // Opening one of these takes several times as long as reading it.
        let open = |file| File::open(process.path(format!("task/{tid}/{file}"))).ok();
        Some(Self {
            tid,
            inner_tid: status.inner_id()?,
            role: if libraries::is_deputy(name.clone()) { ThreadRole::Deputy } else { ThreadRole::Other },
            name,
            may_call: false,
            latest: None,
            interrupts: Interrupts::Off,
            asleep: None,
            syscall: open("syscall"),
            schedstat: open("schedstat"),
        })
    }

    /// As [`Self::blocked`], for far less. A thread that has woken, and has yet to get a CPU, may still seem to sleep.
    pub fn last_blocked(&mut self) -> Option<Blocked> {
        let Interrupts::On(samples) = &self.interrupts else { return self.blocked() };
        let turn = samples.turn();
        if self.asleep.as_ref().is_none_or(|asleep| asleep.turn != turn) {
            self.asleep = self.blocked().map(|blocked| Asleep { turn, blocked });
        }
        self.asleep.as_ref().map(|asleep| asleep.blocked.clone())
    }

    /// `None` if it is running, or ready to.
    pub fn blocked(&self) -> Option<Blocked> {
        Blocked::parse(self.tid, read_again(self.syscall.as_ref()?, &mut [0; 256])?)
    }

    pub fn usage(&self) -> Option<Usage> {
        let mut buffer = [0; 80];
        let mut numbers = read_again(self.schedstat.as_ref()?, &mut buffer)?.split_whitespace().map(str::parse);
        let mut next = || numbers.next()?.ok();
        // A kernel that keeps no such figures gives zeros.
        Some(Usage { cpu_nanos: next()?, run_queue_nanos: next()?, turns: next()? }).filter(|usage| usage.turns > 0)
    }

    pub fn is_interrupted(&self) -> bool {
        matches!(self.interrupts, Interrupts::On(_))
    }

    /// Where it has been found running since the last call, once in each `period` of its CPU time.
    pub fn take_positions(&mut self, period: Duration, subject: &Subject) -> Vec<Position> {
        match &mut self.interrupts {
            Interrupts::On(samples) => return samples.take(),
            Interrupts::Refused => {}
            Interrupts::Off => self.interrupts = start_interrupts(self.tid, period, subject),
        }
        Vec::new()
    }

    pub fn keep_latest(&mut self, mut positions: Vec<Position>) {
        self.latest = positions.pop().or(self.latest.take());
    }
}

fn start_interrupts(tid: u32, period: Duration, subject: &Subject) -> Interrupts {
    match Samples::start(tid, period, STACK_BYTES) {
        Ok(samples) => Interrupts::On(samples),
        Err(cause) if cause.raw_os_error() == Some(libc::ESRCH) => Interrupts::Refused,
        Err(cause) => {
            let text = format!(
                "running threads cannot be sampled, so they have no native frames, and a launch that spins is not seen to \
                 wait: {cause}"
            );
            subject.record(Record::Warning { text });
            Interrupts::Refused
        }
    }
}

fn read_again<'a>(file: &File, buffer: &'a mut [u8]) -> Option<&'a str> {
    let length = file.read_at(buffer, 0).ok()?;
    std::str::from_utf8(&buffer[..length]).ok()
}
