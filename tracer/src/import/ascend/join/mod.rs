//! Joins device tasks to the host's calls. The chain is: operator K, enqueue Q, dequeue, launch, task.
//!
//! Every join is a sort, so the whole takes O(n log n) time and little memory.

mod diagnostics;
mod marks;
mod matcher;

pub use diagnostics::{Diagnostics, RECORDS};
use marks::Marks;
use matcher::{Matcher, Outcome};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::timeline::sorter::{Sorter, SpillError};
use crate::timeline::{Body, Builder, Item, Link, LinkEnd, Text, Timeline, TrackId, UnixNanos, Value};

/// A device task with its launch, on the clock of the marks.
#[derive(Serialize, Deserialize)]
pub struct Task {
    pub item: Item,
    /// The numbers that diagnostics know the task and the launch by.
    pub kernel: u64,
    pub launch: u64,
    pub track: TrackId,
    pub time: UnixNanos,
}

/// What importers hand over.
#[derive(Default)]
pub struct Tasks {
    by_launch: Sorter<Task>,
    kernels: u64,
    launches: u64,
    operators: u64,
    /// Imported enqueues and dequeues are yet to be joined.
    pub has_marks: bool,
}

impl Tasks {
    pub fn push(&mut self, task: &Task) -> Result<(), SpillError> {
        self.by_launch.push((task.time.0, 0), task)
    }

    pub fn new_kernel(&mut self) -> u64 {
        self.kernels += 1;
        self.kernels - 1
    }

    pub fn new_operator(&mut self) -> u64 {
        self.operators += 1;
        self.operators
    }

    /// Returns the number before the first of them.
    pub fn reserve_launches(&mut self, count: u64) -> u64 {
        self.launches += count;
        self.launches - count
    }
}

/// A change to an item, which is known by its place in the timeline's order.
#[derive(Serialize, Deserialize)]
enum Patch {
    Operator(Option<u64>),
    Link(Link),
}

#[derive(Default)]
struct Patches {
    by_place: Sorter<(u64, Patch)>,
    last_link: u64,
}

impl Patches {
    fn add(&mut self, place: u64, patch: Patch) -> Result<(), SpillError> {
        self.by_place.push((place as i64, 0), &(place, patch))
    }

    /// Starts an arrow at an item, and returns its other end.
    fn link(&mut self, from: u64, category: Text) -> Result<Link, SpillError> {
        self.last_link += 1;
        let link = Link { id: self.last_link, category, end: LinkEnd::From };
        self.add(from, Patch::Link(link))?;
        Ok(Link { end: LinkEnd::To, ..link })
    }
}

pub fn link(mut timeline: Timeline, tasks: Tasks, diagnostics: &mut Diagnostics) -> Result<Timeline, SpillError> {
    let has_work = tasks.kernels > 0 || tasks.has_marks;
    if !has_work {
        // A recording's own chain is whole already, and only needs to be told of.
        let told = diagnostics.is_on().then(|| Marks::gather(&timeline, None, &mut Patches::default(), diagnostics));
        told.and_then(Result::err).into_iter().for_each(|error| diagnostics.fail(error));
        return Ok(timeline);
    }
    let [queued, launched, caused, number] = ["async_task_queue", "HostToDevice", "async_npu", "correlation_id"]
        .map(|text| timeline.meta.texts.intern(text));
    let mut patches = Patches { last_link: timeline.meta.last_link(), ..Patches::default() };
    let marks = Marks::gather(&timeline, Some(queued), &mut patches, diagnostics)?;
    let (mut matcher, mut builder) = (Matcher::new(marks.intervals.iter()), Builder::new(timeline.meta.clone()));
    for task in tasks.by_launch.finish()?.iter() {
        let Task { mut item, kernel, launch, track, time } = task?;
        let thread = timeline.meta[track].kind.thread();
        diagnostics
            .record("MATCH_BEGIN", || json!({"kernel": kernel, "launch": launch, "thread": thread, "time_ns": time.0}));
        let (outcome, call) = matcher.find(track, time, |it| {
            let (start, end) = (it.start.0, it.end.0);
            let candidate = || json!({"kernel": kernel, "launch": launch, "correlation_id": it.number, "kineto": it.operator, "start_ns": start, "end_ns": end});
            diagnostics.record("MATCH_CANDIDATE", candidate);
        })?;
        let dequeue = if let Outcome::Found(dequeue) = outcome { Some(dequeue) } else { None };
        let (result, found) = (outcome.name(), dequeue.and_then(|it| it.operator));
        diagnostics.count(result);
        diagnostics.record("MATCH_RESULT", || {
            json!({"kernel": kernel, "launch": launch, "result": result, "correlation_id": dequeue.and_then(|it| it.number), "kineto": found})
        });
        // With the queue off, an operator makes its launches itself.
        let source = dequeue.or(call.filter(|call| outcome == Outcome::NotFound && call.number.is_none()));
        let operator = source.and_then(|it| it.operator);
        if let Body::Device(task) = &mut item.body {
            task.external_id = operator;
        }
        item.args.extend(dequeue.and_then(|it| it.number).map(|it| (number, Value::Uint(it))));
        let arrows =
            [(source.map(|it| call.unwrap_or(it).place), launched), (source.and_then(|it| it.operator_place), caused)];
        for (from, category) in arrows.into_iter().filter_map(|(from, category)| Some((from?, category))) {
            item.links.push(patches.link(from, category)?);
        }
        operator.into_iter().for_each(|_| diagnostics.count("final_links"));
        diagnostics.record("LINK", || {
            let result = if operator.is_some() { "FOUND" } else { "UNLINKED" };
            json!({"kernel": kernel, "launch": launch, "kineto": operator, "linked_correlation_id": operator, "result": result})
        });
        builder.push(&item)?;
    }
    builder.meta.use_links_up_to(patches.last_link);
    let patches = patches.by_place.finish()?;
    let mut patches = patches.iter().peekable();
    for (item, place) in timeline.items().zip(0..) {
        let mut item = item?;
        while let Some(patch) = patches.next_if(|patch| patch.as_ref().map_or(true, |patch| patch.0 == place)) {
            match (patch?.1, &mut item.body) {
                (Patch::Link(link), _) => item.links.push(link),
                (Patch::Operator(operator), Body::Queue(task)) => task.external_id = operator,
                (Patch::Operator(_), _) => {}
            }
        }
        builder.push(&item)?;
    }
    builder.finish()
}

#[cfg(test)]
mod tests;
