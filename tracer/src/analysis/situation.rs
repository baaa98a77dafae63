//! Where each process stands at the end, by its looks and by its open calls.

use super::facts::Facts;
use super::stacks::has_moved;
use crate::timeline::snapshot::{Duty, FrameRole, Look, RunState, Snapshot, ThreadLook};
use crate::timeline::{Coverage, Metadata, ProcessId, Topic, UnixNanos};

/// Two looks closer than this say nothing of progress.
const MIN_APART_NANOS: u64 = 200_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posture {
    /// Inside a collective, or waiting for the device.
    Waiting,
    Teardown,
    /// In no library, or gone.
    Elsewhere,
    Unknown,
}

pub struct Stance<'a> {
    pub last: Option<&'a Snapshot>,
    /// The first look since its last sign of progress, where that is a different one.
    pub first: Option<&'a Snapshot>,
    pub moved: Option<bool>,
    /// How long it is known to have made no call.
    pub stalled: Option<u64>,
    /// When all its calls were last on record without a gap until the end.
    pub whole_since: Option<UnixNanos>,
    pub posture: Posture,
    pub coverage: Coverage,
}

/// A process that a rank waits for.
pub struct Helper<'a> {
    pub process: ProcessId,
    pub thread: &'a ThreadLook,
}

pub struct Situation<'a> {
    meta: &'a Metadata,
    stances: Vec<Stance<'a>>,
}

impl<'a> Situation<'a> {
    pub fn new(meta: &'a Metadata, facts: &Facts) -> Self {
        let mut looks = vec![Vec::new(); meta.processes.len()];
        for snapshot in &meta.snapshots {
            looks[snapshot.process.0 as usize].push(snapshot);
        }
        let mut stances = Vec::new();
        for ((id, looks), coverage) in meta.process_ids().zip(looks).zip(Coverage::of_all(meta)) {
            stances.push(stance(meta, facts, id, looks, coverage));
        }
        Self { meta, stances }
    }

    pub fn of(&self, process: ProcessId) -> &Stance<'a> {
        &self.stances[process.0 as usize]
    }

    pub fn look(&self, process: ProcessId) -> Option<&'a Look> {
        self.of(process).last.map(|snapshot| &snapshot.look)
    }

    pub fn main_thread(&self, process: ProcessId) -> Option<&'a ThreadLook> {
        self.look(process)?.threads.first()
    }

    /// The descendant that a process waits for, if that stands still.
    pub fn awaited_helper(&self, process: ProcessId) -> Option<Helper<'a>> {
        let main = self.main_thread(process)?;
        let waits_for_child = main.syscall.as_ref().is_some_and(|call| call.name.starts_with("wait"));
        let mut helpers = self.meta.process_ids().filter(|&id| self.meta[id].rank.is_none());
        helpers.find_map(|id| {
            let thread = self.main_thread(id).filter(|_| self.of(id).moved != Some(true))?;
            let brings_data = main.duty == Some(Duty::WaitsForData) && thread.duty == Some(Duty::FetchesData);
            let is_awaited = (brings_data || waits_for_child) && self.meta.ancestors(id).any(|above| above == process);
            is_awaited.then_some(Helper { process: id, thread })
        })
    }

    /// False only if two looks show that its main thread was never woken between them.
    pub fn may_have_run(&self, process: ProcessId) -> bool {
        let main = |snapshot: Option<&'a Snapshot>| snapshot?.look.threads.first();
        main(self.of(process).first)
            .zip(main(self.of(process).last))
            .is_none_or(|(first, last)| last.has_run_since(first))
    }

    /// Whether the kernel holds it, and held the tracer too when that came near: as a dead file system does.
    pub fn is_stuck_in_kernel(&self, process: ProcessId) -> bool {
        is_held_by_kernel(self.of(process).first, self.of(process).last)
            && self.look(process).is_some_and(|look| look.stuck.is_some())
    }

    /// Whether its main thread waits for a request, as a server's does.
    pub fn is_listening(&self, process: ProcessId) -> bool {
        let call = self.look(process).and_then(|look| look.threads.first()?.syscall.as_ref());
        call.is_some_and(|call| {
            call.name.starts_with("accept")
                || call.name.starts_with("epoll_")
                || call.target.as_ref().is_some_and(|it| it.starts_with("listening"))
        })
    }
}

fn stance<'a>(
    meta: &Metadata,
    facts: &Facts,
    id: ProcessId,
    mut looks: Vec<&'a Snapshot>,
    coverage: Coverage,
) -> Stance<'a> {
    let last_call = facts.activity(id).last;
    let watched = coverage.watched_at_end();
    looks.sort_by_key(|snapshot| snapshot.time);
    // A look from before its last call is of another moment, but the calls made as the probes left do not spoil one.
    let last = looks.last().copied().filter(|last| Some(last.time) >= last_call && meta[id].exited.is_none());
    let quiet_since = last_call.max(coverage.last_gap(Topic::Progress));
    let first = looks.iter().copied().find(|look| Some(look.time) >= quiet_since || watched.is_none());
    let first = first.filter(|first| last.is_some_and(|last| last.time.since(first.time) >= MIN_APART_NANOS));

    let mut moved = None;
    let mut stalled = watched.map(|watched| watched.to.since(watched.from.max(last_call.unwrap_or_default())));
    if let Some((first, last)) = first.zip(last) {
        let has_called = first.look.stuck == last.look.stuck && first.look.counts() != last.look.counts();
        moved = Some(has_called || has_moved(&first.look, &last.look));
        if has_called {
            stalled = Some(0);
        } else if stalled.is_none() {
            stalled = Some(if moved == Some(true) { 0 } else { last.time.since(first.time) });
        }
    }
    // No peer can end a wait for the kernel, whichever call it is made in.
    let is_held = is_held_by_kernel(first, last);
    let posture = if is_held { Posture::Elsewhere } else { posture(meta, facts, id, last.map(|last| &last.look)) };
    Stance { last, first, moved, stalled, whole_since: watched.map(|watched| watched.from), posture, coverage }
}

/// Whether a thread that works for the job has been in one wait for the kernel from one look to the other.
fn is_held_by_kernel(first: Option<&Snapshot>, last: Option<&Snapshot>) -> bool {
    let Some((first, last)) = first.zip(last) else { return false };
    let mut held = last.look.callers().filter(|thread| thread.is_held_by_kernel());
    held.any(|thread| first.look.threads.iter().any(|was| was.tid == thread.tid && !thread.has_run_since(was)))
}

fn posture(meta: &Metadata, facts: &Facts, id: ProcessId, look: Option<&Look>) -> Posture {
    let open = &facts.of(id).open;
    let roles: Vec<_> = look.iter().flat_map(|look| look.callers()).filter_map(|thread| thread.role).collect();
    if meta[id].exited.is_some() || look.is_some_and(|look| matches!(look.state, RunState::Stopped | RunState::Zombie))
    {
        Posture::Elsewhere
    } else if open.iter().any(|open| open.is_teardown) || roles.contains(&FrameRole::Teardown) {
        Posture::Teardown
    } else if !open.is_empty() || !roles.is_empty() || look.is_some_and(Look::has_work_in_flight) {
        Posture::Waiting
    } else if look.and_then(|look| look.threads.first()).is_some_and(is_placed_outside) {
        Posture::Elsewhere
    } else {
        Posture::Unknown
    }
}

/// A native stack that stops short may hide the library that the thread is in. No library opens a file or sleeps in Python.
fn is_placed_outside(thread: &ThreadLook) -> bool {
    !thread.native_partial
        || thread.syscall.as_ref().is_some_and(|call| call.name != "futex" && call.name != "sched_yield")
}
