//! Turns samples of stacks into items: a flame chart for each thread, and a span for each garbage collection.

mod lane;
mod sites;

use std::collections::BTreeMap;

use lane::Lane;
use sites::Sites;

use crate::libraries;
use crate::libraries::decode::Output;
use crate::recording::stacks::{SampledThread, Stack, StacksRecord};
use crate::timeline::python::{self, PythonFrame};
use crate::timeline::samples::{Doing, Line, Sample, ThreadRole};
use crate::timeline::snapshot::ThreadLook;
use crate::timeline::{Body, HostClock, Interval, Item, MonotonicNanos, Text};

#[derive(Default)]
pub struct Stacks {
    sites: Sites,
    /// By thread.
    lanes: BTreeMap<u32, Lane>,
    collections: Option<Lane>,
}

/// One stack of one thread, ready to be drawn.
struct Prepared {
    site: u32,
    /// Outermost first.
    frames: Vec<Text>,
    leaf: Text,
    is_collecting: bool,
}

impl Stacks {
    pub fn add(&mut self, record: &StacksRecord, clock: &HostClock, output: &mut Output) {
        for thread in &record.threads {
            self.add_thread(record, thread, clock, output);
        }
        // Threads come and go, and the lanes of those that have gone must not pile up.
        let is_gone = |tid: &u32, _: &mut Lane| record.threads.iter().all(|thread| thread.tid != *tid);
        for (_, mut lane) in self.lanes.extract_if(.., is_gone) {
            lane.close(output);
        }
    }

    /// Ends the spans that are open.
    pub fn close(&mut self, output: &mut Output) {
        for lane in self.lanes.values_mut().chain(&mut self.collections) {
            lane.close(output);
        }
    }

    fn add_thread(&mut self, record: &StacksRecord, thread: &SampledThread, clock: &HostClock, output: &mut Output) {
        let at = |micros: u32| clock.unix(MonotonicNanos(record.from.0.saturating_add(u64::from(micros) * 1000)));
        let mut prepared = BTreeMap::new();
        for run in &thread.runs {
            let stack = prepared.entry(run.stack).or_insert_with(|| {
                let stack = record.resolve(record.stacks.get(run.stack as usize)?)?;
                Some(self.prepare(stack, thread, output))
            });
            let Some(stack) = stack else { continue };
            let time = Interval::new(at(run.from_micros), at(run.to_micros));
            let lane = self.lanes.entry(thread.tid).or_insert_with(|| Lane::new(lane_name(thread), "stack", output));
            lane.draw(&stack.frames, time, output);
            let sample = Sample { site: stack.site, count: run.samples, thread: thread.tid, role: thread.role };
            output.push(Item::new(
                lane.track,
                lane::start_at(time, stack.frames.len()),
                time.to,
                stack.leaf,
                Body::Sample(sample),
            ));
            if stack.is_collecting {
                let name = output.text("Garbage collection");
                let lane =
                    self.collections.get_or_insert_with(|| Lane::new("garbage collections".into(), "gc", output));
                lane.draw(&[name], time, output);
            }
        }
    }

    fn prepare(
        &mut self,
        Stack { python, native, status }: Stack,
        thread: &SampledThread,
        output: &mut Output,
    ) -> Prepared {
        let mut look = ThreadLook {
            name: thread.name.clone(),
            state: status.state,
            python,
            native,
            syscall: status.syscall,
            inside: status.inside,
            ..ThreadLook::default()
        };
        libraries::explain_thread(&mut look);
        let doing = if status.is_collecting {
            Doing::Collects
        } else if status.lacks_cpu {
            Doing::WaitsForCpu
        } else {
            Doing::of(&look)
        };
        let site = self.sites.intern(&look, doing, &mut output.builder.meta);
        let name = |line: &Line| if look.python.is_empty() { inside(line) } else { line.to_string() };
        let frames = drawn_frames(&look).iter().rev().map(|line| output.text(&name(line))).collect();
        let leaf = match doing {
            Doing::Collects | Doing::WaitsForCpu => doing.name().into(),
            _ => sites::native_call(&look).map_or("running".into(), inside),
        };
        Prepared { site, frames, leaf: output.text(&leaf), is_collecting: status.is_collecting }
    }
}

/// A span with a native function's bare name is a call that a probe saw, and programs count those.
fn inside(function: impl std::fmt::Display) -> String {
    format!("in {function}")
}

fn lane_name(thread: &SampledThread) -> String {
    let title = if thread.role == ThreadRole::Worker { "worker" } else { "thread" };
    format!("samples, {title} {} ({})", thread.tid, thread.name)
}

/// Innermost first. Beside the user's own frames there are those that they called, the one that tells, and the innermost.
fn drawn_frames(thread: &ThreadLook) -> Vec<Line> {
    if thread.python.is_empty() {
        return sites::own_lines(thread);
    }
    let telling = python::telling_frame(&thread.python);
    let mut lines = Vec::new();
    for (index, frame) in thread.python.iter().enumerate() {
        let is_called_by_own = thread.python.get(index + 1).is_none_or(PythonFrame::is_own);
        if index == 0 || index == telling || frame.is_own() || is_called_by_own {
            lines.push(frame.into());
        }
    }
    lines
}
