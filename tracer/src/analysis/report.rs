//! What `analyze --json` prints. Programs read these keys: add to them, and never rename one.

use serde::Serialize;

use crate::timeline::snapshot::Look;
use crate::timeline::{Metadata, ProcessId};
use crate::units::show_runs;

#[derive(Debug, Serialize)]
pub struct Report {
    pub findings: Vec<Finding>,
    pub collectives: Vec<CollectiveRow>,
    pub ranks: Vec<RankRow>,
    pub steps: Vec<StepRow>,
    pub caveats: Vec<String>,
    pub ruled_out: Vec<String>,
    /// What to try, where nothing was found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<String>,
    pub stacks: Vec<StackGroup>,
    /// The last look at each process.
    pub processes: Vec<ProcessRow>,
    /// By rank, milliseconds of lateness in equal stretches of time.
    #[serde(skip)]
    pub heat: Vec<(String, Vec<f64>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Hang,
    Straggler,
    Mismatch,
    Slowdown,
    HostBound,
    QueueStall,
    Error,
}

impl Kind {
    pub fn name(self) -> &'static str {
        ["hang", "straggler", "mismatch", "slowdown", "host_bound", "queue_stall", "error"][self as usize]
    }
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub summary: String,
    pub culprits: Vec<Culprit>,
    pub waiting_ranks: Vec<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stalled_seconds: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub communicator: Option<String>,
    /// PyTorch's description of the communicator's group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_group: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub collective: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// Of a mismatch: `kind`, `order`, `count`, `dtype`, `operation`, `root` or `unmatched`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<&'static str>,
    /// How far the culprit's clock may be from the others'.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_uncertainty_ms: Option<f64>,
}

impl Finding {
    pub fn new(kind: Kind, summary: String) -> Self {
        Self {
            kind,
            summary,
            culprits: Vec::new(),
            waiting_ranks: Vec::new(),
            stalled_seconds: None,
            communicator: None,
            process_group: None,
            collective: None,
            seq: None,
            field: None,
            clock_uncertainty_ms: None,
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    pub host: String,
    pub pid: i64,
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
}

pub fn culprits(
    meta: &Metadata,
    processes: impl IntoIterator<Item = ProcessId>,
    place: impl Fn(ProcessId) -> Option<String>,
) -> Vec<Culprit> {
    let culprit = |id: ProcessId| Culprit {
        rank: meta[id].rank,
        host: meta[meta[id].host].name.clone(),
        pid: meta[id].pid,
        place: place(id),
    };
    let mut culprits: Vec<_> = processes.into_iter().map(culprit).collect();
    culprits.sort_by_key(|culprit| (culprit.rank, culprit.pid));
    culprits.dedup_by(|a, b| (a.pid, &a.host) == (b.pid, &b.host));
    culprits
}

pub fn ranks(meta: &Metadata, processes: impl IntoIterator<Item = ProcessId>) -> Vec<u32> {
    let mut ranks: Vec<_> = processes.into_iter().filter_map(|process| meta[process].rank).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks
}

/// `rank 3`, `ranks 0-2`, or for those that have no rank, `process 4242`.
pub fn named(meta: &Metadata, processes: impl IntoIterator<Item = ProcessId> + Clone) -> String {
    let mut pids: Vec<_> =
        processes.clone().into_iter().filter(|&id| meta[id].rank.is_none()).map(|id| meta[id].pid as u32).collect();
    pids.sort_unstable();
    pids.dedup();
    let list = |one, many, numbers: &[u32]| {
        (!numbers.is_empty()).then(|| format!("{} {}", if numbers.len() == 1 { one } else { many }, show_runs(numbers)))
    };
    let lists = [list("rank", "ranks", &ranks(meta, processes)), list("process", "processes", &pids)];
    lists.into_iter().flatten().collect::<Vec<_>>().join(" and ")
}

/// `communicator 4ce0…`, or where PyTorch's name is known, `group default_pg (communicator 4ce0…)`.
pub fn named_communicator(meta: &Metadata, communicator: &str) -> String {
    match meta.process_group(communicator) {
        Some(group) => format!("group {} (communicator {communicator})", group.title()),
        None => format!("communicator {communicator}"),
    }
}

/// With a capital, to start a sentence.
pub fn capital(text: String) -> String {
    text.split_at_checked(1).map_or(text.clone(), |(first, rest)| first.to_uppercase() + rest)
}

#[derive(Debug, Serialize)]
pub struct CollectiveRow {
    pub name: &'static str,
    pub calls: u64,
    pub bytes: u64,
    pub host_time_us: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_time_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub algbw_gbps: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busbw_gbps: Option<f64>,
    /// The time of a call, over the baseline's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against_baseline: Option<f64>,
}

#[derive(Debug, Serialize)]
pub struct RankRow {
    pub rank: Option<u32>,
    pub host: String,
    pub pid: i64,
    pub collectives: u64,
    pub late: u64,
    pub lateness_ms: f64,
    pub waiting_ms: f64,
    /// The time that its threads were measured to wait, for the device or inside collectives.
    pub blocked_ms: f64,
}

/// The mean over the ranks.
#[derive(Debug, Serialize)]
pub struct StepRow {
    pub step: usize,
    pub end_ns: i64,
    pub time_ms: f64,
    pub data_wait_ms: f64,
    pub forward_ms: f64,
    pub backward_ms: f64,
    pub optimizer_ms: f64,
    pub synchronization_ms: f64,
    pub run_queue_ms: Option<f64>,
    pub throttled_ms: Option<f64>,
}

/// Processes whose main threads stand in the same place.
#[derive(Debug, Serialize)]
pub struct StackGroup {
    pub who: String,
    pub ranks: Vec<u32>,
    pub pids: Vec<i64>,
    #[serde(rename = "where")]
    pub place: String,
    /// Innermost first.
    pub frames: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct ProcessRow {
    pub rank: Option<u32>,
    pub host: String,
    pub pid: i64,
    pub name: String,
    /// Whether it got anywhere between two looks.
    pub moved: Option<bool>,
    #[serde(flatten)]
    pub look: Look,
}
