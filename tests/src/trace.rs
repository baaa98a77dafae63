//! A Chrome trace, read back with nothing from the tracer's own code.

use std::fs;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Debug, Deserialize)]
pub struct Trace {
    #[serde(rename = "traceEvents")]
    pub events: Vec<Event>,
    #[serde(rename = "baseTimeNanoseconds", default)]
    pub base_nanos: i64,
    #[serde(default)]
    pub tracer: Evidence,
    /// The other top-level keys.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

/// The top-level key `tracer`.
#[derive(Debug, Default, Deserialize)]
pub struct Evidence {
    pub version: String,
    pub events: u64,
    pub lost: u64,
    pub gaps: Vec<Value>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Event {
    pub ph: String,
    pub name: String,
    pub cat: String,
    /// A number, or text in some of Kineto's events. It compares with either.
    pub pid: Value,
    pub tid: Value,
    /// Microseconds.
    pub ts: f64,
    pub dur: f64,
    pub id: Value,
    pub args: Map<String, Value>,
}

impl Event {
    pub fn end(&self) -> f64 {
        self.ts + self.dur
    }

    /// `Null` if absent, so that it can be compared at once: `span.arg("Rank") == 3`.
    pub fn arg(&self, key: &str) -> &Value {
        self.args.get(key).unwrap_or(&Value::Null)
    }

    /// Whether `inner` lies within this span, on the same thread.
    pub fn contains(&self, inner: &Self) -> bool {
        const ROUNDING: f64 = 0.0005;
        (&self.pid, &self.tid) == (&inner.pid, &inner.tid)
            && self.ts <= inner.ts
            && inner.end() <= self.end() + ROUNDING
    }
}

impl Trace {
    /// Reads a `.json` or `.json.gz` file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        if path.extension().is_some_and(|extension| extension == "gz") {
            flate2::read::MultiGzDecoder::new(&std::mem::take(&mut bytes)[..]).read_to_end(&mut bytes)?;
        }
        serde_json::from_slice(&bytes).with_context(|| format!("{} is not a Chrome trace", path.display()))
    }

    /// The complete (`X`) events that pass `keep`, by start time.
    pub fn spans(&self, keep: impl Fn(&Event) -> bool) -> Vec<&Event> {
        let mut spans: Vec<_> = self.events.iter().filter(|event| event.ph == "X" && keep(event)).collect();
        spans.sort_by(|a, b| a.ts.total_cmp(&b.ts));
        spans
    }

    pub fn named(&self, name: &str) -> Vec<&Event> {
        self.spans(|span| span.name == name)
    }

    pub fn of_category(&self, category: &str) -> Vec<&Event> {
        self.spans(|span| span.cat == category)
    }

    /// The span with this `External id`, of the operators and ranges.
    pub fn owner(&self, id: &Value) -> Option<&Event> {
        self.events
            .iter()
            .find(|it| matches!(&*it.cat, "cpu_op" | "user_annotation") && !id.is_null() && it.arg("External id") == id)
    }

    pub fn collectives(&self, pid: u32) -> Vec<&Event> {
        self.spans(|span| span.cat == "collective_comm" && span.pid == pid)
    }

    /// When a span starts and ends.
    pub fn unix_nanos(&self, span: &Event) -> (i64, i64) {
        let nanos = |micros: f64| self.base_nanos + (micros * 1e3).round() as i64;
        (nanos(span.ts), nanos(span.end()))
    }
}
