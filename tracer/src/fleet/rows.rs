//! The rows of `deploy/clickhouse/tables.sql`, in RowBinary. Times are Unix nanoseconds, and -1 or '' is unknown.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::state::{Note, State};
use crate::analysis::facts::{Activity, Step};
use crate::timeline::{CollectiveKind, UnixNanos};

pub struct Table {
    pub name: &'static str,
    pub columns: &'static str,
}

/// Batches that wait in a spool have these columns, so a table's columns never change: a new form is a new table.
pub const TABLES: [Table; 5] = [
    Table {
        name: "calls",
        columns: "job, process, time, member, communicator, series, seq, kind, elements, dtype, op, root, peer, after, bytes, duration",
    },
    Table { name: "intervals", columns: "job, process, time, first, last, longest_pause, blocked, run_queue" },
    Table {
        name: "steps",
        columns: "job, process, time, duration, data_wait, forward, backward, optimizer, synchronization, run_queue, throttled",
    },
    Table { name: "notes", columns: "job, process, time, kind, note" },
    Table { name: "processes", columns: "job, process, time, host, pid, state" },
];

/// One rank's part in a collective.
#[derive(Clone, Debug)]
pub struct CallRow {
    pub time: UnixNanos,
    pub member: u64,
    /// The library's id, or 0.
    pub communicator: u64,
    /// What `seq` counts along, where that is not the whole communicator.
    pub series: Option<CollectiveKind>,
    pub seq: Option<u64>,
    pub kind: CollectiveKind,
    pub elements: Option<u64>,
    pub dtype: Option<std::sync::Arc<str>>,
    pub op: Option<std::sync::Arc<str>>,
    pub root: Option<u32>,
    pub peer: Option<u32>,
    /// The collective before it on its communicator.
    pub after: Option<(CollectiveKind, u64)>,
    pub bytes: u64,
    pub duration: u64,
}

/// Rows for one table.
pub struct Rows {
    pub table: &'static Table,
    pub count: u64,
    bytes: Vec<u8>,
}

impl Rows {
    pub fn compressed(&self) -> io::Result<Vec<u8>> {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
        gzip.write_all(&self.bytes)?;
        gzip.finish()
    }

    fn start(&mut self, (job, process): Owner, time: UnixNanos) -> &mut Self {
        self.count += 1;
        self.text(job).numbers([process, time.0 as u64])
    }

    fn text(&mut self, text: &str) -> &mut Self {
        // A string is its length in LEB128 and then its bytes, as in postcard.
        self.bytes = postcard::to_extend(text, std::mem::take(&mut self.bytes)).expect("a vector takes any string");
        self
    }

    fn numbers<const N: usize>(&mut self, numbers: [u64; N]) -> &mut Self {
        self.bytes.extend_from_slice(bytemuck::cast_slice(&numbers));
        self
    }

    fn json(&mut self, value: &impl serde::Serialize) {
        self.text(&serde_json::to_string(value).expect("every key is text or a number"));
    }
}

/// A job's name, and a process's key.
pub type Owner<'a> = (&'a str, u64);

fn known(value: Option<impl Into<u64>>) -> u64 {
    value.map(Into::into).filter(|&value| value <= i64::MAX as u64).unwrap_or(u64::MAX)
}

pub struct Batch([Rows; TABLES.len()]);

impl Default for Batch {
    fn default() -> Self {
        Self(std::array::from_fn(|at| Rows { table: &TABLES[at], count: 0, bytes: Vec::new() }))
    }
}

impl Batch {
    pub fn call(&mut self, owner: Owner, row: &CallRow) {
        let series = if row.peer.is_some() { "transfer" } else { row.series.map_or("", CollectiveKind::name) };
        let after = row.after.map(|(kind, seq)| format!("{} {seq}", kind.name())).unwrap_or_default();
        let rows = self.0[0].start(owner, row.time).numbers([row.member, row.communicator]);
        rows.text(series).numbers([known(row.seq)]).text(row.kind.name()).numbers([known(row.elements)]);
        rows.text(row.dtype.as_deref().unwrap_or_default()).text(row.op.as_deref().unwrap_or_default());
        rows.numbers([known(row.root), known(row.peer)]).text(&after).numbers([row.bytes, row.duration]);
    }

    /// Nothing for an interval with no call.
    pub fn interval(&mut self, owner: Owner, time: UnixNanos, it: &Activity) {
        if let Some((first, last)) = it.first.zip(it.last) {
            self.0[1].start(owner, time).numbers([
                first.0 as u64,
                last.0 as u64,
                it.longest_pause,
                it.blocked,
                known(it.run_queue),
            ]);
        }
    }

    pub fn step(&mut self, owner: Owner, it: &Step) {
        let rows =
            self.0[2].start(owner, it.end).numbers([it.length, it.data_wait, it.forward, it.backward, it.optimizer]);
        rows.numbers([it.synchronization, known(it.run_queue), known(it.throttled)]);
    }

    pub fn note(&mut self, owner: Owner, time: UnixNanos, note: &Note) {
        self.0[3].start(owner, time).text(note.kind()).json(note);
    }

    pub fn state(&mut self, owner: Owner, time: UnixNanos, state: &State) {
        self.0[4].start(owner, time).text(&state.host.name).numbers([state.process.pid.into()]).json(state);
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|rows| rows.bytes.len()).sum()
    }

    /// The tables that have rows.
    pub fn take(&mut self) -> impl Iterator<Item = Rows> + use<> {
        std::mem::take(self).0.into_iter().filter(|rows| rows.count > 0)
    }
}
