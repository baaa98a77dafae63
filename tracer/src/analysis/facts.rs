//! All that the rules need to know of a job's calls. Its size follows the number of ranks, not of calls, and a
//! database can work it out as well as a fold can.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::timeline::{Collective, CollectiveKind, MemberId, Metadata, ProcessId, Text, UnixNanos};

/// An arrival counts as late from this far behind the middle one.
pub const LATE_NANOS: u64 = 1_000_000;
/// The columns of the heat map.
pub const HEAT_COLUMNS: usize = 96;
/// The most sends or receives that are kept of one pair of ranks.
pub const MAX_TRANSFERS: usize = 256;

#[derive(Default)]
pub struct Facts {
    pub totals: BTreeMap<CollectiveKind, Totals>,
    /// By process.
    pub activity: Vec<Activity>,
    /// By member and series.
    pub standings: BTreeMap<(MemberId, Option<CollectiveKind>), Standing>,
    /// By member.
    pub lateness: Vec<Lateness>,
    /// The first few of each communicator, in order of time.
    pub disagreements: Vec<Disagreement>,
    /// By communicator, and the ranks in it that send and receive.
    pub channels: BTreeMap<(String, u32, u32), Channel>,
    /// By function and result.
    pub failures: BTreeMap<(String, i32), Failure>,
    /// By process.
    pub steps: BTreeMap<ProcessId, Vec<Step>>,
    /// Where no optimizer marks the steps: when one rank entered its rarest recurring collective.
    pub beats: Vec<UnixNanos>,
    pub queues: BTreeMap<ProcessId, Queue>,
    /// By process, nanoseconds of lateness in each column.
    pub heat: BTreeMap<ProcessId, Vec<u64>>,
    /// Communicators whose calls could not be lined up across ranks.
    pub unaligned: BTreeSet<String>,
}

impl Facts {
    pub fn new(meta: &Metadata) -> Self {
        let (activity, lateness) =
            (vec![Activity::default(); meta.processes.len()], vec![Lateness::default(); meta.members.len()]);
        Self { activity, lateness, ..Self::default() }
    }

    pub fn of(&self, process: ProcessId) -> &Activity {
        &self.activity[process.0 as usize]
    }
}

#[derive(Clone, Debug, Default)]
pub struct Totals {
    pub calls: u64,
    pub bytes: u64,
    pub host_nanos: u64,
    pub device_calls: u64,
    pub device_bytes: u64,
    pub device_nanos: u64,
    /// Of the device's calls whose bus traffic is known: their bytes as each formula counts them, and their time.
    pub traffic: (f64, f64, u64),
}

#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub collectives: u64,
    /// The first and last signs of progress, and the longest time between two.
    pub first: Option<UnixNanos>,
    pub last: Option<UnixNanos>,
    pub longest_pause: u64,
    /// Time inside calls that wait for other ranks or for the device.
    pub blocked: u64,
    /// Calls that never ended.
    pub open: Vec<OpenCall>,
    /// The communicator and the peer of its last collective, if that was a send or a receive that may not be over.
    pub last_transfer: Option<(MemberId, u32)>,
    pub uses_graphs: bool,
    pub has_enqueue_timing: bool,
    /// How long its main thread waited for a CPU while it was watched.
    pub run_queue: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct OpenCall {
    pub name: String,
    pub is_teardown: bool,
    /// With its `Seq`.
    pub collective: Option<(MemberId, CollectiveKind, Option<u64>)>,
}

/// A member's last numbered collective in a series.
#[derive(Clone, Copy, Debug)]
pub struct Standing {
    pub seq: u64,
    pub kind: CollectiveKind,
    pub start: UnixNanos,
}

/// Over the collectives in which every recorded member was seen.
#[derive(Clone, Debug, Default)]
pub struct Lateness {
    pub meetings: u64,
    /// How many it came late to, and by how much in all.
    pub late: u64,
    pub late_nanos: u64,
    /// By how much it was late to the first and to the last of all.
    pub ends: (u64, u64),
    /// From its own arrival to the last one's, in all.
    pub waited_nanos: u64,
}

/// What all members of a collective must pass alike. What is unknown is not compared.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub kind: CollectiveKind,
    pub count: Option<u64>,
    pub dtype: Option<Text>,
    pub op: Option<Text>,
    pub root: Option<u32>,
    /// The collective before it on this communicator, where a library numbers each kind apart.
    pub after: Option<(CollectiveKind, u64)>,
}

impl Signature {
    pub fn of(collective: &Collective) -> Self {
        use CollectiveKind::*;
        let Collective { kind, elements_in, elements_out, .. } = *collective;
        let count = match kind {
            AllGather | Gather | Send | ReduceScatterV => elements_in,
            GatherV | ScatterV | AllToAllV | BatchSendRecv => None,
            _ => elements_out,
        };
        let dtype = collective.dtype.map(|dtype| dtype.name);
        Self { kind, count, dtype, op: collective.reduce_op, root: collective.root, after: None }
    }
}

#[derive(Clone, Debug)]
pub struct Disagreement {
    pub seq: u64,
    pub members: Vec<(MemberId, Signature)>,
}

#[derive(Clone, Debug, Default)]
pub struct Channel {
    pub sends: Transfers,
    pub receives: Transfers,
}

#[derive(Clone, Debug, Default)]
pub struct Transfers {
    pub member: Option<MemberId>,
    pub count: u64,
    /// The elements and the type of the first ones.
    pub first: Vec<(Option<u64>, Option<Text>)>,
}

#[derive(Clone, Debug, Default)]
pub struct Failure {
    pub count: u64,
    pub processes: BTreeSet<ProcessId>,
}

/// In nanoseconds. A step ends when its optimizer does.
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub end: UnixNanos,
    pub length: u64,
    pub data_wait: u64,
    pub forward: u64,
    pub backward: u64,
    pub optimizer: u64,
    pub synchronization: u64,
    pub run_queue: Option<u64>,
    pub throttled: Option<u64>,
}

/// Agents store this as JSON.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Queue {
    pub tasks: u64,
    /// From the first task to the last, without the long silences and the waits for the device.
    pub active_nanos: u64,
    pub empty_nanos: u64,
    /// The empty time, by the operator or the task that ended it.
    pub causes: BTreeMap<String, u64>,
    pub longest_gap: (u64, String),
    /// The longest that one task kept the worker while others waited: its name, the time, and how many waited.
    pub stall: Option<(String, u64, u64)>,
    /// How long an enqueue that never ended had been blocked.
    pub blocked_enqueue: Option<u64>,
}

impl Queue {
    /// Adds another stretch of time.
    pub fn add(&mut self, other: Self) {
        self.tasks = self.tasks.saturating_add(other.tasks);
        self.active_nanos = self.active_nanos.saturating_add(other.active_nanos);
        self.empty_nanos = self.empty_nanos.saturating_add(other.empty_nanos);
        for (cause, nanos) in other.causes {
            let total = self.causes.entry(cause).or_default();
            *total = total.saturating_add(nanos);
        }
        self.longest_gap = std::mem::take(&mut self.longest_gap).max(other.longest_gap);
        self.stall = self.stall.take().into_iter().chain(other.stall).max_by_key(|stall| stall.1);
        self.blocked_enqueue = self.blocked_enqueue.max(other.blocked_enqueue);
    }
}
