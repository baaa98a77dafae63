//! A flame chart over time: a frame is one span for as long as sample after sample has it.

use crate::libraries::decode::Output;
use crate::timeline::{Body, Interval, Item, Text, TrackId, UnixNanos, Value};

/// Times are stored in microseconds, so one record may start this long after the one before has ended.
const ROUNDING_NANOS: u64 = 2000;

pub struct Lane {
    pub track: TrackId,
    category: Text,
    /// Outermost first.
    open: Vec<OpenFrame>,
    /// The end of the last sample.
    end: UnixNanos,
}

struct OpenFrame {
    name: Text,
    start: UnixNanos,
}

/// Each frame starts a nanosecond after its caller, since a viewer cannot tell which of two equal spans is the parent.
pub fn start_at(time: Interval, depth: usize) -> UnixNanos {
    time.from.plus(depth as u64)
}

impl Lane {
    pub fn new(name: String, category: &str, output: &mut Output) -> Self {
        Self { track: output.named_track(name), category: output.text(category), open: Vec::new(), end: UnixNanos(0) }
    }

    /// `frames` come outermost first.
    pub fn draw(&mut self, frames: &[Text], time: Interval, output: &mut Output) {
        let mut shared = 0;
        if time.from.0.abs_diff(self.end.0) <= ROUNDING_NANOS {
            shared = self.open.iter().zip(frames).take_while(|(open, name)| open.name == **name).count();
        }
        self.close_from(shared, output);
        for (depth, &name) in frames.iter().enumerate().skip(shared) {
            self.open.push(OpenFrame { name, start: start_at(time, depth) });
        }
        self.end = time.to;
    }

    pub fn close(&mut self, output: &mut Output) {
        self.close_from(0, output);
    }

    fn close_from(&mut self, depth: usize, output: &mut Output) {
        for OpenFrame { name, start } in self.open.drain(depth..) {
            let mut item = Item::new(self.track, start, self.end, name, Body::Span { category: self.category });
            output.arg(&mut item, "sampled", Some(Value::Bool(true)));
            output.push(item);
        }
    }
}
