//! When a process's task queue ran empty, and when it stood still.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::timeline::{
    Body, CallRole, Coverage, Ending, Interval, Item, Metadata, QueueSide, QueueTask, Text, Topic, TrackId, UnixNanos,
};

/// A job that enqueues nothing for this long is doing something else, and is not held back by its host.
const SILENCE_NANOS: u64 = 1_000_000_000;
const MAX_CAUSES: usize = 1024;
/// Sixteen full queues: tasks whose dequeue was lost are forgotten past this.
const MAX_WAITING: usize = 1 << 16;

/// Agents store this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub tasks: u64,
    /// From the first task to the last, without the long silences and the waits for the device.
    pub active_nanos: u64,
    pub empty_nanos: u64,
    /// The empty time, by the operator or the task that ended it.
    pub causes: BTreeMap<String, u64>,
    pub longest_gap: EmptySpell,
    /// The longest that one task kept the worker while others waited.
    pub stall: Option<Stall>,
    /// How long an enqueue that never ended had been blocked.
    pub blocked_enqueue: Option<u64>,
}

/// It is stored as a list.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct EmptySpell {
    pub nanos: u64,
    pub ended_by: String,
}

/// It is stored as a list.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Stall {
    pub task: String,
    pub nanos: u64,
    pub waiting: u64,
}

impl Serialize for EmptySpell {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.nanos, &self.ended_by).serialize(serializer)
    }
}

impl Serialize for Stall {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.task, self.nanos, self.waiting).serialize(serializer)
    }
}

impl Queue {
    pub fn merge(&mut self, other: Self) {
        self.tasks = self.tasks.saturating_add(other.tasks);
        self.active_nanos = self.active_nanos.saturating_add(other.active_nanos);
        self.empty_nanos = self.empty_nanos.saturating_add(other.empty_nanos);
        for (cause, nanos) in other.causes {
            self.add_cause(&cause, nanos);
        }
        if other.longest_gap.nanos > self.longest_gap.nanos {
            self.longest_gap = other.longest_gap;
        }
        self.stall = [self.stall.take(), other.stall].into_iter().flatten().max_by_key(|stall| stall.nanos);
        self.blocked_enqueue = self.blocked_enqueue.max(other.blocked_enqueue);
    }

    fn add_cause(&mut self, cause: &str, nanos: u64) {
        if let Some(total) = self.causes.get_mut(cause) {
            *total = total.saturating_add(nanos);
        } else if self.causes.len() < MAX_CAUSES {
            self.causes.insert(cause.into(), nanos);
        }
    }
}

struct OpenOperator {
    id: u64,
    name: Text,
    end: UnixNanos,
}

#[derive(Clone, Copy)]
struct RunningTask {
    name: Text,
    time: Interval,
    track: TrackId,
    /// The most tasks that have waited behind it.
    waiting: u64,
    /// It is in a collective or a wait, so it is held up itself.
    is_waiting: bool,
}

#[derive(Default)]
pub struct QueueTally {
    queue: Queue,
    /// The numbers of the tasks in it.
    waiting: BTreeSet<u64>,
    worker_busy_until: Option<UnixNanos>,
    last_enqueue: Option<UnixNanos>,
    last_device_wait: Interval,
    /// The one that ends last.
    running: Option<RunningTask>,
    operators: Vec<OpenOperator>,
}

impl QueueTally {
    pub fn see(&mut self, meta: &Metadata, item: &Item, coverage: &Coverage) {
        match &item.body {
            Body::Queue(task) if task.side == QueueSide::Enqueue => self.enqueue(meta, item, task, coverage),
            Body::Queue(task) => self.dequeue(meta, item, task),
            &Body::Operator { external_id: Some(id), .. } => {
                self.operators.retain(|operator| operator.end > item.start);
                self.operators.push(OpenOperator { id, name: item.name, end: item.end() });
            }
            Body::Call(call) if call.role == CallRole::Synchronize => {
                self.last_device_wait = Interval::new(item.start, item.end());
                self.note_wait(item);
            }
            Body::Collective(_) => self.note_wait(item),
            _ => {}
        }
    }

    pub fn take(&mut self, meta: &Metadata) -> Queue {
        self.end_running(meta);
        std::mem::take(&mut self.queue)
    }

    /// The time since then in which the host was not waiting for the device.
    fn own_time(&self, since: Option<UnixNanos>, now: UnixNanos) -> u64 {
        let Some(since) = since else { return 0 };
        let waited = self.last_device_wait.to.min(now).since(self.last_device_wait.from.max(since));
        now.since(since).saturating_sub(waited)
    }

    fn enqueue(&mut self, meta: &Metadata, item: &Item, task: &QueueTask, coverage: &Coverage) {
        let now = item.start;
        let before = self.last_enqueue.replace(now);
        let passed = self.own_time(before, now);
        if before.is_some_and(|before| !coverage.is_whole(Topic::Everything, Interval::new(before, now))) {
            self.waiting.clear();
        } else if passed < SILENCE_NANOS {
            let empty = if self.waiting.is_empty() { self.own_time(self.worker_busy_until, now) } else { 0 };
            let operator = self.operators.iter().find(|operator| Some(operator.id) == task.external_id);
            let cause = meta.texts[operator.map_or(item.name, |it| it.name)].trim_start_matches("Enqueue@");
            self.queue.active_nanos += passed;
            self.queue.empty_nanos += empty.min(passed);
            self.queue.add_cause(cause, empty);
            if empty > self.queue.longest_gap.nanos {
                self.queue.longest_gap = EmptySpell { nanos: empty, ended_by: cause.into() };
            }
        }
        self.queue.tasks += 1;
        self.waiting.extend(task.number);
        if self.waiting.len() > MAX_WAITING {
            self.waiting.pop_first();
        }
        if item.ending == Ending::Unfinished {
            self.queue.blocked_enqueue = Some(item.duration);
        }
        self.note_waiting(now);
    }

    fn dequeue(&mut self, meta: &Metadata, item: &Item, task: &QueueTask) {
        if let Some(number) = task.number {
            self.waiting.remove(&number);
        }
        self.worker_busy_until = self.worker_busy_until.max(Some(item.end()));
        if self.running.is_none_or(|running| running.time.to < item.end()) && item.ending != Ending::Unseen {
            self.end_running(meta);
            let time = Interval::new(item.start, item.end());
            self.running =
                Some(RunningTask { name: item.name, time, track: item.track, waiting: 0, is_waiting: false });
        }
        self.note_waiting(item.start);
    }

    fn note_waiting(&mut self, now: UnixNanos) {
        if let Some(running) = self.running.as_mut().filter(|running| now < running.time.to) {
            running.waiting = running.waiting.max(self.waiting.len() as u64);
        }
    }

    fn note_wait(&mut self, call: &Item) {
        if let Some(running) = self.running.as_mut().filter(|it| it.track == call.track && call.start < it.time.to) {
            running.is_waiting = true;
        }
    }

    fn end_running(&mut self, meta: &Metadata) {
        let Some(running) = self.running.take().filter(|it| it.waiting > 0 && !it.is_waiting) else { return };
        let nanos = running.time.nanos();
        if self.queue.stall.as_ref().is_none_or(|stall| stall.nanos <= nanos) {
            let task = meta.texts[running.name].trim_start_matches("Dequeue@").into();
            self.queue.stall = Some(Stall { task, nanos, waiting: running.waiting });
        }
    }
}
