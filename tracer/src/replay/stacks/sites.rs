//! Reduces a stack to the lines that tell, and keeps each such site once.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::timeline::Metadata;
use crate::timeline::python::{self, Layer};
use crate::timeline::samples::{Doing, Line, Site};
use crate::timeline::snapshot::{RunState, ThreadLook};

const MAX_LINES: usize = 16;

#[derive(Default)]
pub struct Sites {
    indices: HashMap<Arc<Site>, u32>,
    lines: HashSet<Arc<Line>>,
}

impl Sites {
    /// Returns its index in the metadata.
    pub fn intern(&mut self, thread: &ThreadLook, doing: Doing, meta: &mut Metadata) -> u32 {
        let lines = own_lines(thread).into_iter().take(MAX_LINES).map(|line| self.shared(line)).collect();
        let inner_lines = inner_lines(thread).take(MAX_LINES).map(|line| self.shared(line)).collect();
        let has_target = thread.inside.is_none() && thread.syscall.as_ref().is_some_and(|call| call.target.is_some());
        let is_asleep = thread.state != RunState::Running;
        let within = within(thread, has_target);
        let site = Site { lines, inner_lines, activity: thread.activity, doing, is_asleep, within, has_target };
        *self.indices.entry(Arc::new(site)).or_insert_with_key(|site| {
            meta.sites.push(site.clone());
            meta.sites.len() as u32 - 1
        })
    }

    fn shared(&mut self, line: Line) -> Arc<Line> {
        if let Some(known) = self.lines.get(&line) {
            return known.clone();
        }
        let line = Arc::new(line);
        self.lines.insert(line.clone());
        line
    }
}

/// Innermost first.
pub fn own_lines(thread: &ThreadLook) -> Vec<Line> {
    if thread.python.is_empty() {
        let named = thread.outer_native().filter_map(|frame| Some((frame.function.clone()?, frame.module.clone())));
        return named.map(|(function, file)| Line { function, file, number: 0 }).collect();
    }
    // A job may be an installed package itself.
    let layers = [Layer::Own, Layer::Framework, Layer::Base];
    let uppermost = layers.into_iter().find(|&layer| thread.python.iter().any(|frame| frame.layer() == layer));
    let mut lines: Vec<_> =
        thread.python.iter().filter(|frame| Some(frame.layer()) == uppermost).map(Line::from).collect();
    // A comprehension has a frame of its own in some releases. People know its line by the function around it.
    lines.reverse();
    lines
        .dedup_by(|inner, outer| is_comprehension(inner) && (&inner.file, inner.number) == (&outer.file, outer.number));
    lines.reverse();
    lines
}

fn inner_lines(thread: &ThreadLook) -> impl Iterator<Item = Line> {
    let inside_own = &thread.python[..python::own_frame(&thread.python).unwrap_or(0)];
    inside_own.iter().filter(|frame| frame.layer() == Layer::Framework).map(Line::from)
}

fn is_comprehension(line: &Line) -> bool {
    line.function.ends_with("comp>") || line.function.ends_with("<genexpr>")
}

/// The library's function or the system call that it is in.
pub fn native_call(thread: &ThreadLook) -> Option<String> {
    let call = thread.syscall.as_ref().map(ToString::to_string);
    thread.inside.clone().or(call).or_else(|| thread.native.iter().find_map(|frame| frame.function.clone()))
}

/// A path or a peer says more than the framework's function does, and that says more than a native one.
fn within(thread: &ThreadLook, has_target: bool) -> Option<String> {
    match thread.python.first() {
        Some(frame) if !frame.is_own() && !has_target && thread.inside.is_none() => Some(Line::from(frame).to_string()),
        _ => native_call(thread),
    }
}
