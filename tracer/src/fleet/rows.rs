//! The rows of `deploy/clickhouse/tables.sql`, in RowBinary. Times are Unix nanoseconds, and -1 or '' is unknown.

use std::collections::BTreeMap;
use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use super::state::{Key, Note, State};
use crate::analysis::facts::RankFacts;
use crate::analysis::facts::rank::Activity;
use crate::analysis::facts::steps::{self, Step};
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
    pub member: Key,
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

    fn start(&mut self, owner: &Owner, time: UnixNanos) -> &mut Self {
        self.count += 1;
        self.text(&owner.job).numbers([owner.process, time.0 as u64])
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

/// Whose a row is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    pub job: String,
    pub process: Key,
}

fn known(value: Option<impl Into<u64>>) -> u64 {
    value.map(Into::into).filter(|&value| value <= i64::MAX as u64).unwrap_or(u64::MAX)
}

/// The kind of the notes that hold a rank's facts.
pub const FACTS: &str = "facts";

pub struct Batch {
    calls: Rows,
    intervals: Rows,
    steps: Rows,
    notes: Rows,
    processes: Rows,
    /// These become one note for each process.
    facts: BTreeMap<Owner, Gathered>,
}

#[derive(Default)]
struct Gathered {
    until: UnixNanos,
    facts: RankFacts<Key>,
}

impl Default for Batch {
    fn default() -> Self {
        let [calls, intervals, steps, notes, processes] =
            std::array::from_fn(|index| Rows { table: &TABLES[index], count: 0, bytes: Vec::new() });
        Self { calls, intervals, steps, notes, processes, facts: BTreeMap::new() }
    }
}

impl Batch {
    pub fn call(&mut self, owner: &Owner, row: &CallRow) {
        let series = if row.peer.is_some() { "transfer" } else { row.series.map_or("", CollectiveKind::name) };
        let after = row.after.map(|(kind, seq)| [kind.name(), itoa::Buffer::new().format(seq)].join(" "));
        let after = after.unwrap_or_default();
        let rows = self.calls.start(owner, row.time).numbers([row.member, row.communicator]);
        rows.text(series).numbers([known(row.seq)]).text(row.kind.name()).numbers([known(row.elements)]);
        rows.text(row.dtype.as_deref().unwrap_or_default()).text(row.op.as_deref().unwrap_or_default());
        rows.numbers([known(row.root), known(row.peer)]).text(&after).numbers([row.bytes, row.duration]);
    }

    /// Takes the facts of the stretch that ends at `time`. Much of them also goes into rows of its own, for people's queries.
    pub fn facts(&mut self, owner: &Owner, time: UnixNanos, facts: &RankFacts<Key>) {
        self.interval(owner, time, &facts.activity);
        for step in &facts.steps {
            self.step(owner, step);
        }
        for failure in &facts.failures {
            let note = Note::Failure { function: failure.function.clone(), result: failure.code, count: failure.count };
            self.note(owner, time, &note);
        }
        if let Some(queue) = facts.queue.as_ref().filter(|queue| queue.tasks > 0) {
            self.note(owner, time, &Note::Queue(queue.clone()));
        }
        if !facts.is_idle() {
            let gathered = self.facts.entry(owner.clone()).or_default();
            gathered.until = time;
            gathered.facts.merge(facts.clone(), steps::max_steps(1));
        }
    }

    /// Nothing for an interval with no call.
    fn interval(&mut self, owner: &Owner, time: UnixNanos, activity: &Activity) {
        let Some((first, last)) = activity.first.zip(activity.last) else { return };
        let rows = self.intervals.start(owner, time).numbers([first.0 as u64, last.0 as u64]);
        rows.numbers([activity.longest_pause, activity.blocked, known(activity.run_queue)]);
    }

    fn step(&mut self, owner: &Owner, step: &Step) {
        let rows = self.steps.start(owner, step.end);
        rows.numbers([step.length, step.data_wait, step.forward, step.backward, step.optimizer]);
        rows.numbers([step.synchronization, known(step.run_queue), known(step.throttled)]);
    }

    pub fn note(&mut self, owner: &Owner, time: UnixNanos, note: &Note) {
        self.notes.start(owner, time).text(note.kind()).json(note);
    }

    pub fn state(&mut self, owner: &Owner, time: UnixNanos, state: &State) {
        self.processes.start(owner, time).text(&state.host.name).numbers([state.process.pid.into()]).json(state);
    }

    pub fn bytes(&self) -> usize {
        [&self.calls, &self.intervals, &self.steps, &self.notes, &self.processes]
            .iter()
            .map(|rows| rows.bytes.len())
            .sum()
    }

    /// The tables that have rows.
    pub fn take(&mut self) -> impl Iterator<Item = Rows> + use<> {
        let Self { calls, intervals, steps, mut notes, processes, facts } = std::mem::take(self);
        for (owner, gathered) in facts {
            notes.start(&owner, gathered.until).text(FACTS).json(&gathered.facts);
        }
        [calls, intervals, steps, notes, processes].into_iter().filter(|rows| rows.count > 0)
    }
}
