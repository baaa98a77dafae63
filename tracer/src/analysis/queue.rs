//! When each process's task queue ran empty, and when it stood still.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::Queue;
use crate::timeline::{Body, CallRole, Ending, Item, Metadata, ProcessId, QueueSide, Text, UnixNanos};

/// A job that enqueues nothing for this long is doing something else, and is not held back by its host.
const SILENCE_NANOS: u64 = 1_000_000_000;
const MAX_CAUSES: usize = 1024;
/// Sixteen full queues: tasks whose dequeue was lost are forgotten past this.
const MAX_WAITING: usize = 1 << 16;

#[derive(Default)]
struct Own {
    queue: Queue,
    waiting: BTreeSet<u64>,
    /// Until when a worker was busy, or the host waited for the device.
    busy_until: Option<UnixNanos>,
    counted_until: Option<UnixNanos>,
    synchronizing: Option<(UnixNanos, UnixNanos)>,
    /// The longest task so far that is still running: its name, start and end.
    running: Option<(Text, UnixNanos, UnixNanos)>,
    /// The operators that have begun and may not have ended: id, name and end.
    operators: Vec<(u64, Text, UnixNanos)>,
}

#[derive(Default)]
pub struct Queues {
    processes: BTreeMap<ProcessId, Own>,
}

impl Queues {
    #[inline]
    pub fn see(&mut self, meta: &Metadata, item: &Item) {
        let process = meta[item.track].process;
        match (&item.body, self.processes.get_mut(&process)) {
            (Body::Queue(task), _) => {
                let own = self.processes.entry(process).or_default();
                match task.side {
                    QueueSide::Enqueue => own.enqueue(item, task.number, task.external_id, meta),
                    QueueSide::Dequeue => own.dequeue(item, task.number, meta),
                }
            }
            (&Body::Operator { external_id: Some(id) }, Some(own)) => {
                own.operators.retain(|operator| operator.2 > item.start);
                own.operators.push((id, item.name, item.end()));
            }
            (Body::Call(call), Some(own)) if call.role == CallRole::Synchronize => {
                own.synchronizing = Some((item.start, item.end()))
            }
            _ => {}
        }
    }

    pub fn take(&mut self) -> BTreeMap<ProcessId, Queue> {
        self.processes.iter_mut().map(|(&process, own)| (process, std::mem::take(&mut own.queue))).collect()
    }
}

impl Own {
    fn enqueue(&mut self, item: &Item, number: Option<u64>, operator: Option<u64>, meta: &Metadata) {
        let now = item.start;
        let waited = |since: UnixNanos| self.synchronizing.map_or(0, |(from, to)| to.min(now).since(from.max(since)));
        let empty =
            self.busy_until.filter(|_| self.waiting.is_empty()).map_or(0, |since| now.since(since) - waited(since));
        let passed = self.counted_until.map_or(0, |since| now.since(since) - waited(since));
        let has_gap =
            self.counted_until.is_some_and(|since| meta.gaps.iter().any(|gap| gap.from <= now && since <= gap.to));
        self.counted_until = Some(now);
        if has_gap {
            self.waiting.clear();
        } else if passed < SILENCE_NANOS {
            let named = self.operators.iter().find(|it| Some(it.0) == operator).map_or(item.name, |it| it.1);
            let cause = meta.texts[named].trim_start_matches("Enqueue@");
            self.queue.active_nanos += passed;
            self.queue.empty_nanos += empty.min(passed);
            if let Some(total) = self.queue.causes.get_mut(cause) {
                *total += empty;
            } else if self.queue.causes.len() < MAX_CAUSES {
                self.queue.causes.insert(cause.into(), empty);
            }
            if empty > self.queue.longest_gap.0 {
                self.queue.longest_gap = (empty, cause.into());
            }
        }
        self.queue.tasks += 1;
        self.waiting.extend(number);
        if self.waiting.len() > MAX_WAITING {
            self.waiting.pop_first();
        }
        if item.ending == Ending::Unfinished {
            self.queue.blocked_enqueue = Some(item.duration);
        }
        self.note_stall(meta, now);
    }

    fn dequeue(&mut self, item: &Item, number: Option<u64>, meta: &Metadata) {
        number.iter().for_each(|number| _ = self.waiting.remove(number));
        self.busy_until = self.busy_until.max(Some(item.end()));
        if self.running.is_none_or(|(.., end)| end < item.end()) && item.ending != Ending::Unseen {
            self.running = Some((item.name, item.start, item.end()));
        }
        self.note_stall(meta, item.start);
    }

    fn note_stall(&mut self, meta: &Metadata, now: UnixNanos) {
        let Some((name, start, end)) = self.running.filter(|&(.., end)| now < end && !self.waiting.is_empty()) else {
            return;
        };
        if self.queue.stall.as_ref().is_none_or(|stall| stall.1 <= end.since(start)) {
            let name = meta.texts[name].trim_start_matches("Dequeue@").into();
            self.queue.stall = Some((name, end.since(start), self.waiting.len() as u64));
        }
    }
}
