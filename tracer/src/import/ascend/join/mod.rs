//! Joins device tasks to the host's calls. The chain is: operator K, enqueue Q, dequeue, launch, task.
//!
//! Every join is a sort, so the whole takes O(n log n) time and little memory.

mod diagnostics;
mod marks;
mod matcher;
mod patches;

pub use diagnostics::{DIAGNOSTICS_LOG, Diagnostics, RECORDS};
use marks::Interval;
use matcher::{Matcher, Outcome};
use patches::Patches;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::os::ahead;
use crate::timeline::sorter::{Sorter, SpillError};
use crate::timeline::{Body, Builder, Item, Text, Timeline, TrackId, UnixNanos, Value};

/// A device task's launch, on the clock of the marks.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Task {
    /// The numbers that diagnostics know the task and the launch by.
    pub kernel: u64,
    pub launch: u64,
    pub track: TrackId,
    pub time: UnixNanos,
}

/// What importers hand over.
#[derive(Default)]
pub struct Tasks {
    by_launch: Sorter<(Task, Item)>,
    kernels: u64,
    launches: u64,
    operators: u64,
    /// Imported enqueues and dequeues are yet to be joined.
    pub has_marks: bool,
}

impl Tasks {
    pub fn push(&mut self, task: Task, item: &Item) -> Result<(), SpillError> {
        self.by_launch.push((task.time.0, 0), &(task, item.clone()))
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

pub fn link(mut timeline: Timeline, tasks: Tasks, diagnostics: &mut Diagnostics) -> Result<Timeline, SpillError> {
    let mut patches = Patches::of(&timeline);
    if tasks.kernels == 0 && !tasks.has_marks {
        // A recording's own chain is whole already, and only needs to be told of.
        if diagnostics.is_on()
            && let Err(error) = marks::gather(&timeline, None, &mut patches, diagnostics)
        {
            diagnostics.fail(error);
        }
        return Ok(timeline);
    }
    let texts = &mut timeline.meta.texts;
    let queued = texts.intern("async_task_queue");
    let names = Names {
        launched: texts.intern("HostToDevice"),
        caused: texts.intern("async_npu"),
        number: texts.intern("correlation_id"),
    };
    let intervals = marks::gather(&timeline, Some(queued), &mut patches, diagnostics)?;
    let builder = Builder::new(timeline.meta.clone());
    let mut linker = Linker { matcher: Matcher::new(intervals.iter()), names, patches, builder, diagnostics };
    ahead::try_for_each(tasks.by_launch.finish()?.iter(), |(task, item)| linker.link(task, item))?;

    let Linker { patches, mut builder, .. } = linker;
    patches.apply(&timeline, &mut builder)?;
    builder.finish()
}

/// Of the arrows that end on a task, and of its argument.
struct Names {
    launched: Text,
    caused: Text,
    number: Text,
}

/// Takes the tasks in order of launch.
struct Linker<'a, I: Iterator> {
    matcher: Matcher<I>,
    names: Names,
    patches: Patches,
    builder: Builder,
    diagnostics: &'a mut Diagnostics,
}

impl<I: Iterator<Item = Result<Interval, SpillError>>> Linker<'_, I> {
    fn link(&mut self, task: &Task, item: &mut Item) -> Result<(), SpillError> {
        let (outcome, call) = self.find(task)?;
        let &Task { kernel, launch, .. } = task;
        let dequeue = outcome.dequeue();
        // With the queue off, an operator makes its launches itself.
        let source = dequeue.or(call.filter(|call| outcome == Outcome::NotFound && call.number.is_none()));
        let operator = source.and_then(|source| source.operator);
        if let Body::Device(task) = &mut item.body {
            task.external_id = operator;
        }
        if let Some(number) = dequeue.and_then(|dequeue| dequeue.number) {
            item.args.push((self.names.number, Value::Uint(number)));
        }
        if let Some(source) = source {
            item.links.push(self.patches.link(call.unwrap_or(source).place, self.names.launched)?);
            if let Some(place) = source.operator_place {
                item.links.push(self.patches.link(place, self.names.caused)?);
            }
        }
        if operator.is_some() {
            self.diagnostics.count("final_links");
        }
        self.diagnostics.record("LINK", || {
            let result = if operator.is_some() { "FOUND" } else { "UNLINKED" };
            json!({"kernel": kernel, "launch": launch, "kineto": operator, "linked_correlation_id": operator, "result": result})
        });
        self.builder.push(item)
    }

    /// As [`Matcher::find`], with its diagnostics.
    fn find(&mut self, task: &Task) -> Result<(Outcome, Option<Interval>), SpillError> {
        let &Task { kernel, launch, track, time } = task;
        self.diagnostics.record("MATCH_BEGIN", || {
            let thread = self.builder.meta[track].kind.thread();
            json!({"kernel": kernel, "launch": launch, "thread": thread, "time_ns": time.0})
        });
        let (outcome, call) = self.matcher.find(track, time, |candidate| {
            self.diagnostics.record("MATCH_CANDIDATE", || {
                json!({
                    "kernel": kernel, "launch": launch, "correlation_id": candidate.number, "kineto": candidate.operator,
                    "start_ns": candidate.start.0, "end_ns": candidate.end.0,
                })
            });
        })?;
        self.diagnostics.count(outcome.name());
        self.diagnostics.record("MATCH_RESULT", || {
            let dequeue = outcome.dequeue();
            json!({
                "kernel": kernel, "launch": launch, "result": outcome.name(),
                "correlation_id": dequeue.and_then(|it| it.number), "kineto": dequeue.and_then(|it| it.operator),
            })
        });
        Ok((outcome, call))
    }
}

#[cfg(test)]
mod tests;
