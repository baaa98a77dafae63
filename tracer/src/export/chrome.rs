//! Chrome's trace format, with Kineto's conventions. One event a line.

use super::ExportError;
use super::buffer::{Buffer, Size};
use super::describe::{self, Key};
use super::drawing::Canvas;
use super::evidence::Evidence;
use super::flows::{Flow, Step};
use super::original::Originals;
use super::pieces::Json;
use super::rows::{Lane, LaneLabel, ProcessRow};
use super::selection::Selection;
use crate::timeline::{Body, Item, Metadata, UnixNanos};

pub struct Chrome<'a> {
    buffer: Buffer,
    meta: &'a Metadata,
    originals: Originals<'a>,
    base: UnixNanos,
    /// What goes before the next event.
    separator: &'static str,
    /// `,"pid":…,"tid":…,"ts":…` of the item in hand, which its flows repeat.
    place: Vec<u8>,
}

/// The time that `ts` counts from. It is near the start, so that readers that parse `ts` as a float lose nothing.
fn base_time(meta: &Metadata) -> UnixNanos {
    let starts = meta.extent.map(|extent| extent.from).into_iter().chain(meta.gaps.iter().map(|gap| gap.from));
    let start = starts.min().unwrap_or_default().0;
    UnixNanos(start.saturating_sub(start.rem_euclid(1_000_000_000)))
}

impl<'a> Chrome<'a> {
    pub fn new(mut buffer: Buffer, meta: &'a Metadata, selection: &Selection) -> Result<Self, ExportError> {
        let sources: Vec<_> =
            (0..).zip(&meta.sources).filter(|(_, it)| it.process.is_some_and(|own| selection.has(own))).collect();
        let mut originals = Originals::new(meta, &sources.iter().map(|(number, _)| *number).collect::<Vec<_>>());
        let base = sources.first().map_or(base_time(meta), |(_, source)| UnixNanos(source.base));
        let (out, ranks) = (buffer.bytes.raw("{\"schemaVersion\": 1,\n"), selection.ranks());
        let mut written = vec!["schemaVersion", "baseTimeNanoseconds", "tracer"];
        let has_info = sources.iter().any(|(_, source)| source.keys.iter().any(|(key, _)| key == "distributedInfo"));
        if let ([rank], false) = (&ranks[..], has_info) {
            // Holistic Trace Analysis takes the first match of `"rank":\s+(\d+)` in the file, space and all.
            let size = meta.processes.iter().find_map(|own| own.world_size.filter(|_| own.rank == Some(*rank)));
            out.raw("\"distributedInfo\": {\"rank\": ").int(*rank);
            if let Some(size) = size {
                out.raw(", \"world_size\": ").int(size);
            }
            out.raw("},\n");
        }
        out.raw("\"baseTimeNanoseconds\": ").int(base.0).raw(",\n\"tracer\": ").value(&Evidence::new(meta, selection));
        for (number, (key, excerpt)) in
            sources.iter().flat_map(|&(number, source)| source.keys.iter().map(move |key| (number, key)))
        {
            if !written.contains(&&**key) {
                written.push(key);
                out.raw(",\n").text(key).raw(": ").extend_from_slice(&originals.text(number, *excerpt, false)?);
            }
        }
        out.raw(if written.contains(&"displayTimeUnit") { "" } else { ",\n\"displayTimeUnit\": \"ms\"" })
            .raw(",\n\"traceEvents\": [");
        Ok(Self { buffer, meta, originals, base, separator: "\n", place: Vec::new() })
    }

    /// Opens an event, up to its name.
    fn event(&mut self, phase: &str, name: &str) -> &mut Vec<u8> {
        let separator = std::mem::replace(&mut self.separator, ",\n");
        self.buffer.bytes.raw(separator).raw("{\"ph\":\"").raw(phase).raw("\",\"name\":").text(name)
    }

    /// Names and orders a `process` or a `thread`.
    fn label(&mut self, what: &str, (pid, tid): (i64, i64), name: &str, order: usize) {
        let place = format!(",\"pid\":{pid},\"tid\":{tid},\"ts\":0,\"args\":");
        self.event("M", &format!("{what}_name")).raw(&place).raw("{\"name\":").text(name).raw("}}");
        self.event("M", &format!("{what}_sort_index")).raw(&place).raw("{\"sort_index\":").int(order).raw("}}");
    }

    fn args(&mut self, item: &Item) {
        let out = self.buffer.bytes.raw(",\"args\":{");
        describe::args(self.meta, item, |key, value| {
            match key {
                Key::Fixed(key) => out.raw("\"").raw(key).raw("\":"),
                Key::Other(key) => out.text(key).raw(":"),
            }
            .arg(value)
            .push(b',');
        });
        out.close("}}");
    }

    /// Opens an event at the place of the item in hand.
    fn placed(&mut self, phase: &str, name: &str, category: &str) -> &mut Vec<u8> {
        self.event(phase, name).raw(",\"cat\":").text(category);
        self.buffer.bytes.extend_from_slice(&self.place);
        &mut self.buffer.bytes
    }
}

impl Canvas for Chrome<'_> {
    const DRAWS_ORIGINALS: bool = false;

    fn process(&mut self, process: &ProcessRow) {
        self.label("process", (process.pid, 0), &process.name, process.order);
    }

    fn lane(&mut self, lane: &Lane, label: &LaneLabel) {
        self.label("thread", (lane.pid, lane.tid), &label.name, label.order);
    }

    fn item(&mut self, item: &Item, lane: &Lane, flows: &[Flow]) -> Result<(), ExportError> {
        let (name, category) = (&self.meta.texts[item.name], describe::category(self.meta, item));
        self.place.clear();
        self.place.raw(",\"pid\":").int(lane.pid).raw(",\"tid\":").int(lane.tid).raw(",\"ts\":");
        self.place.signed_micros(item.start.0.saturating_sub(self.base.0));
        match item.body {
            _ if let Some(origin) = item.origin => {
                let out = self.buffer.bytes.raw(std::mem::replace(&mut self.separator, ",\n"));
                self.originals.write(out, item, origin, lane.pid, self.base)?;
            }
            Body::Counter(value) if !value.is_finite() => {}
            Body::Counter(value) => {
                self.placed("C", name, category).raw(",\"args\":{\"value\":").value(&value).raw("}}");
            }
            Body::Instant { .. } => {
                self.placed("i", name, category).raw(",\"s\":\"t\"");
                self.args(item);
            }
            _ => {
                self.placed("X", name, category).raw(",\"dur\":").micros(item.duration);
                self.args(item);
            }
        }
        for flow in flows {
            let (phase, ending) = match flow.step {
                Step::First => ("s", "}"),
                Step::Middle => ("t", "}"),
                Step::Last => ("f", ",\"bp\":\"e\"}"),
            };
            let id = flow.id.wrapping_add(self.originals.flow_offset(None));
            self.placed(phase, flow.category, flow.category).raw(",\"id\":").int(id).raw(ending);
        }
        Ok(self.buffer.drain()?)
    }

    fn finish(mut self) -> Result<Size, ExportError> {
        self.buffer.bytes.raw("\n]}\n");
        Ok(self.buffer.finish()?)
    }
}
