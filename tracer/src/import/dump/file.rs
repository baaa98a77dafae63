//! One dump of PyTorch's Flight Recorder, pickled or JSON.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::import::document::Document;
use crate::import::{ImportError, walk};
use crate::libraries::torch::recorder::{self, Contents};
use crate::timeline::history::Tensor;
use crate::timeline::python::{Layer, PythonFrame};
use crate::timeline::{ProcessGroup, UnixNanos};

/// The opcode that names a pickle's protocol.
const PICKLE_START: u8 = 0x80;

#[derive(Deserialize)]
struct Stored {
    #[serde(default)]
    entries: Vec<Entry>,
    #[serde(default)]
    pg_config: BTreeMap<String, Config>,
    #[serde(default)]
    pg_status: BTreeMap<String, Status>,
}

#[derive(Deserialize)]
struct Entry {
    record_id: u64,
    pg_id: u64,
    process_group: (String, String),
    collective_seq_id: u64,
    p2p_seq_id: u64,
    op_id: u64,
    profiling_name: String,
    time_created_ns: i64,
    input_sizes: Vec<Vec<u64>>,
    output_sizes: Vec<Vec<u64>>,
    #[serde(default)]
    input_dtypes: Vec<String>,
    #[serde(default)]
    output_dtypes: Vec<String>,
    /// JSON has zero for none.
    time_discovered_started_ns: Option<i64>,
    time_discovered_completed_ns: Option<i64>,
    retired: bool,
    timeout_ms: Option<u64>,
    /// Innermost first.
    #[serde(default)]
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
struct Frame {
    name: String,
    filename: String,
    line: u32,
}

#[derive(Deserialize)]
struct Config {
    /// As `[0, 1]`.
    ranks: String,
}

#[derive(Deserialize)]
struct Status {
    last_enqueued_collective: Number,
    last_started_collective: Number,
    last_completed_collective: Number,
}

/// JSON has these as text.
#[derive(Deserialize)]
#[serde(untagged)]
enum Number {
    Plain(i64),
    Text(String),
}

pub struct Dump {
    pub contents: Contents,
    /// How long the job lets a call take.
    pub timeout_nanos: Option<u64>,
}

pub fn may_be_pickle(head: &[u8]) -> bool {
    head.first() == Some(&PICKLE_START)
}

/// It goes by the first keys. A pickle may have its entries first, and a long stack in the first of them.
pub fn is_dump(document: &Document) -> bool {
    let head = &document.text[..document.text.len().min(4096)];
    let has = |word: &str| memchr::memmem::find(head, word.as_bytes()).is_some();
    let is_object = head.get(walk::start(head)) == Some(&b'{');
    if may_be_pickle(head) {
        return has("pg_config") || has("version") && has("entries");
    }
    let is_trace = has("traceEvents") || has("distributedInfo");
    is_object && !is_trace && (has("pg_config") || has("collective_seq_id"))
}

pub fn read(document: &Document) -> Result<Dump, ImportError> {
    let path: &Path = &document.source.path;
    let text = &document.text[walk::start(&document.text)..];
    let stored = match may_be_pickle(text) {
        true => super::pickle::read(text),
        false => serde_json::from_slice(text).map_err(|error| error.to_string()),
    };
    let stored: Stored = stored.map_err(|why| ImportError::BadDump { path: path.into(), why })?;
    let timeout_millis = stored.entries.iter().filter_map(|entry| entry.timeout_ms).max();
    let members =
        stored.pg_config.into_iter().filter_map(|(name, it)| Some((name, serde_json::from_str(&it.ranks).ok()?)));
    let statuses = stored.pg_status.into_iter().filter_map(|(id, status)| {
        let numbers =
            [status.last_enqueued_collective, status.last_started_collective, status.last_completed_collective];
        Some((id.parse().ok()?, recorder::last_numbers(numbers.map(Number::value))))
    });
    let entries = stored.entries.into_iter().map(Entry::into_own).collect();
    let contents = Contents { entries, statuses: statuses.collect(), members: members.collect() };
    Ok(Dump { contents, timeout_nanos: timeout_millis.map(|millis| millis.saturating_mul(1_000_000)) })
}

impl Number {
    fn value(self) -> i64 {
        match self {
            Self::Plain(number) => number,
            Self::Text(text) => text.parse().unwrap_or(-1),
        }
    }
}

impl Entry {
    fn into_own(self) -> recorder::Entry {
        let (name, description) = self.process_group;
        let time = |nanos: Option<i64>| nanos.filter(|&nanos| nanos > 0).map(UnixNanos);
        let is_lone_transfer = recorder::is_lone_transfer(self.frames.iter().map(|frame| &*frame.name));
        let in_python = self.frames.into_iter().filter(|frame| frame.filename.ends_with(".py"));
        let mut frames = in_python.map(|it| PythonFrame { function: it.name, file: it.filename, line: it.line });
        recorder::Entry {
            id: self.record_id,
            group_id: self.pg_id,
            group: ProcessGroup { name, description },
            collective_seq: self.collective_seq_id,
            transfer_seq: self.p2p_seq_id,
            operation_id: self.op_id,
            name: self.profiling_name,
            inputs: tensors(self.input_sizes, self.input_dtypes),
            outputs: tensors(self.output_sizes, self.output_dtypes),
            issuer: frames.find(|frame| frame.layer() != Layer::Base),
            created: UnixNanos(self.time_created_ns),
            has_started: time(self.time_discovered_started_ns).is_some(),
            completed: time(self.time_discovered_completed_ns),
            is_retired: self.retired,
            is_lone_transfer,
        }
    }
}

fn tensors(sizes: Vec<Vec<u64>>, dtypes: Vec<String>) -> Vec<Tensor> {
    let mut dtypes = dtypes.into_iter();
    sizes.into_iter().map(|sizes| Tensor { sizes, dtype: dtypes.next() }).collect()
}
