//! The host's side of the chain: which operator each dequeue works for.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Diagnostics, Patch, Patches};
use crate::libraries::{ACL, hccl};
use crate::timeline::sorter::{Sorted, Sorter, SpillError};
use crate::timeline::{Body, Item, Metadata, QueueSide, Text, Timeline, TrackId, UnixNanos};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Enqueue,
    Dequeue,
    /// A recorded call into the runtime.
    Call,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interval {
    pub kind: Kind,
    pub track: TrackId,
    pub start: UnixNanos,
    pub end: UnixNanos,
    /// Q and K.
    pub number: Option<u64>,
    pub operator: Option<u64>,
    /// Its own place in the timeline's order, and its operator's.
    pub place: u64,
    pub operator_place: Option<u64>,
}

pub struct Marks {
    /// The dequeues and the calls, in order of start.
    pub intervals: Sorted<Interval>,
}

struct Gatherer<'a> {
    meta: &'a Metadata,
    /// For the arrows between imported marks. A recording has its own.
    category: Option<Text>,
    patches: &'a mut Patches,
    diagnostics: &'a mut Diagnostics,
    intervals: Sorter<Interval>,
}

impl Marks {
    pub(super) fn gather(
        timeline: &Timeline,
        category: Option<Text>,
        patches: &mut Patches,
        diagnostics: &mut Diagnostics,
    ) -> Result<Self, SpillError> {
        let meta = &timeline.meta;
        let is_runtime = |library: Text| [ACL.name, hccl::LIBRARY.name].contains(&&meta.texts[library]);
        let mut gatherer = Gatherer { meta, category, patches, diagnostics, intervals: Sorter::default() };
        let (mut by_number, mut stacks) =
            (Sorter::<Interval>::default(), HashMap::<_, Vec<(u64, u64, UnixNanos)>>::default());
        for (item, place) in timeline.items().zip(0..) {
            let item = item?;
            let (track, start, end, process) = (item.track, item.start, item.end(), meta[item.track].process);
            let is_imported = meta[process].observed.is_empty();
            let (kind, number, operator) = match &item.body {
                &(Body::Operator { external_id: Some(id), .. } | Body::Range { external_id: Some(id), .. }) => {
                    if is_imported || matches!(item.body, Body::Operator { .. }) {
                        let stack = stacks.entry(track).or_default();
                        stack.retain(|open| open.2 >= start);
                        stack.push((id, place, end));
                        gatherer.operator(&item, id);
                    }
                    continue;
                }
                Body::Queue(task) => (
                    if task.side == QueueSide::Enqueue { Kind::Enqueue } else { Kind::Dequeue },
                    task.number,
                    task.external_id,
                ),
                Body::Call(call) if is_runtime(call.library) => (Kind::Call, call.queue_task, call.external_id),
                Body::Collective(collective) if is_runtime(collective.library) => (Kind::Call, None, None),
                _ => continue,
            };
            let innermost = stacks
                .get(&track)
                .filter(|_| kind != Kind::Dequeue)
                .and_then(|stack| stack.iter().rfind(|open| open.2 >= start));
            let operator = if is_imported { innermost.map(|open| open.0) } else { operator };
            let operator_place = innermost.filter(|open| Some(open.0) == operator).map(|open| open.1);
            let interval = Interval { kind, track, start, end, number, operator, place, operator_place };
            gatherer.mark(&interval, innermost.is_none());
            match number.filter(|_| kind != Kind::Call) {
                Some(number) => by_number.push((process.0.into(), number), &interval)?,
                None => gatherer.settle(&mut vec![interval])?,
            }
        }
        let (mut task, key) = (Vec::<Interval>::new(), |it: &Interval| (meta[it.track].process, it.number));
        for interval in by_number.finish()?.iter() {
            let interval = interval?;
            if task.last().is_some_and(|last| key(last) != key(&interval)) {
                gatherer.settle(&mut task)?;
            }
            task.push(interval);
        }
        gatherer.settle(&mut task)?;
        Ok(Self { intervals: gatherer.intervals.finish()? })
    }
}

impl Gatherer<'_> {
    fn operator(&mut self, item: &Item, id: u64) {
        let thread = self.meta[item.track].kind.thread();
        for (action, time) in [("push", item.start), ("pop", item.end())] {
            self.diagnostics.record(
                "KINETO_STACK",
                || json!({"action": action, "thread": thread, "kineto": id, "time_ns": time.0}),
            );
        }
    }

    fn mark(&mut self, it: &Interval, has_no_span: bool) {
        let (first, counter) = match it.kind {
            Kind::Enqueue => (0, "enqueue_marks"),
            Kind::Dequeue => (2, "dequeue_marks"),
            Kind::Call => return,
        };
        let (thread, captured) = (self.meta[it.track].kind.thread(), it.operator.filter(|_| it.kind == Kind::Enqueue));
        if let Some(id) = captured {
            self.diagnostics.count("kineto_correlations_captured");
            // A profiler's push is known only by the id that it left on the thread.
            if has_no_span {
                self.diagnostics.record(
                    "KINETO_STACK",
                    || json!({"action": "top", "thread": thread, "kineto": id, "time_ns": it.start.0}),
                );
            }
        }
        for (category, time, captured) in [(first, it.start, captured), (first + 1, it.end, None)] {
            self.diagnostics.count(counter);
            let mark = || json!({"category": category, "correlation_id": it.number, "kineto": captured, "thread": thread, "time_ns": time.0});
            self.diagnostics.record("TASK_QUEUE_MARK", mark);
        }
    }

    /// Takes all the marks of one Q.
    fn settle(&mut self, task: &mut Vec<Interval>) -> Result<(), SpillError> {
        let enqueues: Vec<_> = task.iter().filter(|it| it.kind == Kind::Enqueue).copied().collect();
        // A Q with conflicting owners loses its K.
        let owner = enqueues.first().filter(|first| enqueues.iter().all(|it| it.operator == first.operator));
        for mut it in task.drain(..) {
            if it.kind != Kind::Call {
                (it.operator, it.operator_place) =
                    owner.map_or((None, None), |owner| (owner.operator, owner.operator_place));
                self.patches.add(it.place, Patch::Operator(it.operator))?;
                let (name, thread) =
                    (if it.kind == Kind::Enqueue { "ENQUEUE" } else { "DEQUEUE" }, self.meta[it.track].kind.thread());
                let record = || json!({"correlation_id": it.number, "thread": thread, "kineto": it.operator, "start_ns": it.start.0, "end_ns": it.end.0});
                self.diagnostics.record(name, record);
            }
            let is_imported = self.meta[self.meta[it.track].process].observed.is_empty();
            if let ([enqueue], Kind::Dequeue, Some(category)) =
                (&enqueues[..], it.kind, self.category.filter(|_| is_imported))
            {
                let end = self.patches.link(enqueue.place, category)?;
                self.patches.add(it.place, Patch::Link(end))?;
            }
            if it.kind != Kind::Enqueue {
                self.intervals.push((it.start.0, 0), &it)?;
            }
        }
        Ok(())
    }
}
