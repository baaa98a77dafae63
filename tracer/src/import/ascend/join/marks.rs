//! The host's side of the chain: which operator each dequeue works for.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Diagnostics;
use super::patches::{Patch, Patches};
use crate::libraries::{ACL, hccl};
use crate::os::ahead;
use crate::timeline::sorter::{Sorted, Sorter, SpillError};
use crate::timeline::{Body, Item, Link, LinkEnd, Metadata, QueueSide, Text, Timeline, TrackId, UnixNanos};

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

/// An operator or a range whose span may hold marks.
struct Open {
    id: u64,
    place: u64,
    end: UnixNanos,
}

struct Gatherer<'a> {
    meta: &'a Metadata,
    /// For the arrows between imported marks. A recording has its own.
    category: Option<Text>,
    patches: &'a mut Patches,
    diagnostics: &'a mut Diagnostics,
    /// The innermost is last.
    open: HashMap<TrackId, Vec<Open>>,
    /// The marks of the queue, by process and Q.
    by_number: Sorter<Interval>,
    by_start: Sorter<Interval>,
}

/// The dequeues and the calls, in order of start.
pub fn gather(
    timeline: &Timeline,
    category: Option<Text>,
    patches: &mut Patches,
    diagnostics: &mut Diagnostics,
) -> Result<Sorted<Interval>, SpillError> {
    let mut gatherer = Gatherer {
        meta: &timeline.meta,
        category,
        patches,
        diagnostics,
        open: HashMap::default(),
        by_number: Sorter::default(),
        by_start: Sorter::default(),
    };
    let mut place = 0;
    ahead::try_for_each(timeline.items(), |item| {
        place += 1;
        gatherer.take(item, place - 1)
    })?;

    let mut marks = Vec::new();
    let mut current = None;
    ahead::try_for_each(std::mem::take(&mut gatherer.by_number).finish()?.with_keys(), |&mut (key, mark)| {
        if current.replace(key) != Some(key) {
            gatherer.settle(&marks)?;
            marks.clear();
        }
        marks.push(mark);
        Ok::<_, SpillError>(())
    })?;
    gatherer.settle(&marks)?;
    gatherer.by_start.finish()
}

impl Gatherer<'_> {
    fn is_imported(&self, track: TrackId) -> bool {
        self.meta[self.meta[track].process].observed.is_empty()
    }

    fn is_runtime(&self, library: Text) -> bool {
        [ACL.name, hccl::LIBRARY.name].contains(&&self.meta.texts[library])
    }

    fn take(&mut self, item: &Item, place: u64) -> Result<(), SpillError> {
        let call = Interval {
            kind: Kind::Call,
            track: item.track,
            start: item.start,
            end: item.end(),
            number: None,
            operator: None,
            place,
            operator_place: None,
        };
        match &item.body {
            &Body::Operator { external_id: Some(id), .. } => self.operator(item, id, place),
            &Body::Range { external_id: Some(id), .. } if self.is_imported(item.track) => {
                self.operator(item, id, place)
            }
            Body::Queue(task) => {
                let kind = if task.side == QueueSide::Enqueue { Kind::Enqueue } else { Kind::Dequeue };
                self.interval(Interval { kind, number: task.number, operator: task.external_id, ..call })?;
            }
            Body::Call(own) if self.is_runtime(own.library) => {
                self.interval(Interval { number: own.queue_task, operator: own.external_id, ..call })?;
            }
            Body::Collective(own) if self.is_runtime(own.library) => self.interval(call)?,
            _ => {}
        }
        Ok(())
    }

    fn operator(&mut self, item: &Item, id: u64, place: u64) {
        let open = self.open.entry(item.track).or_default();
        open.retain(|open| open.end >= item.start);
        open.push(Open { id, place, end: item.end() });
        for (action, time) in [("push", item.start), ("pop", item.end())] {
            self.diagnostics.record("KINETO_STACK", || {
                let thread = self.meta[item.track].kind.thread();
                json!({"action": action, "thread": thread, "kineto": id, "time_ns": time.0})
            });
        }
    }

    fn interval(&mut self, mut it: Interval) -> Result<(), SpillError> {
        let open = self.open.get(&it.track).filter(|_| it.kind != Kind::Dequeue);
        let innermost = open.and_then(|open| open.iter().rfind(|open| open.end >= it.start));
        if self.is_imported(it.track) {
            it.operator = innermost.map(|open| open.id);
        }
        it.operator_place = innermost.filter(|open| Some(open.id) == it.operator).map(|open| open.place);
        if it.kind == Kind::Call {
            return self.by_start.push((it.start.0, 0), &it);
        }
        if self.diagnostics.is_on() {
            self.tell_of_mark(&it, innermost.is_none());
        }
        match it.number {
            Some(number) => self.by_number.push((self.meta[it.track].process.0.into(), number), &it),
            None => self.settle(&[it]),
        }
    }

    fn tell_of_mark(&mut self, it: &Interval, has_no_span: bool) {
        let is_enqueue = it.kind == Kind::Enqueue;
        let thread = self.meta[it.track].kind.thread();
        let captured = it.operator.filter(|_| is_enqueue);
        if let Some(id) = captured {
            self.diagnostics.count("kineto_correlations_captured");
            // A profiler's push is known only by the id that it left on the thread.
            if has_no_span {
                let top = || json!({"action": "top", "thread": thread, "kineto": id, "time_ns": it.start.0});
                self.diagnostics.record("KINETO_STACK", top);
            }
        }
        let first = if is_enqueue { 0 } else { 2 };
        for (category, time, captured) in [(first, it.start, captured), (first + 1, it.end, None)] {
            self.diagnostics.count(if is_enqueue { "enqueue_marks" } else { "dequeue_marks" });
            self.diagnostics.record("TASK_QUEUE_MARK", || {
                json!({"category": category, "correlation_id": it.number, "kineto": captured, "thread": thread, "time_ns": time.0})
            });
        }
    }

    /// Takes all the marks of one Q.
    fn settle(&mut self, marks: &[Interval]) -> Result<(), SpillError> {
        let of_kind = |kind| marks.iter().filter(move |mark| mark.kind == kind);
        // A Q with conflicting owners loses its K.
        let owner = of_kind(Kind::Enqueue).next();
        let owner = owner.filter(|first| of_kind(Kind::Enqueue).all(|other| other.operator == first.operator));
        let operator = owner.and_then(|owner| owner.operator);
        let operator_place = owner.and_then(|owner| owner.operator_place);

        // An arrow leads from the only enqueue to each dequeue.
        let has_arrows = of_kind(Kind::Enqueue).count() == 1 && self.is_imported(marks[0].track);
        let mut of_enqueue = Patch { operator: Some(operator), ..Patch::default() };
        for dequeue in of_kind(Kind::Dequeue) {
            let mut patch = Patch { operator: Some(operator), ..Patch::default() };
            if let Some(category) = self.category.filter(|_| has_arrows) {
                let link = self.patches.new_link(category);
                of_enqueue.links.push(link);
                patch.links.push(Link { end: LinkEnd::To, ..link });
            }
            self.patches.add(dequeue.place, &patch)?;
            self.by_start.push((dequeue.start.0, 0), &Interval { operator, operator_place, ..*dequeue })?;
        }
        for enqueue in of_kind(Kind::Enqueue) {
            self.patches.add(enqueue.place, &of_enqueue)?;
        }

        for mark in marks {
            self.diagnostics.record(if mark.kind == Kind::Enqueue { "ENQUEUE" } else { "DEQUEUE" }, || {
                json!({
                    "correlation_id": mark.number, "thread": self.meta[mark.track].kind.thread(), "kineto": operator,
                    "start_ns": mark.start.0, "end_ns": mark.end.0,
                })
            });
        }
        Ok(())
    }
}
