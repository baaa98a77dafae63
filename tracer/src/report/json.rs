//! What `analyze --json` prints. Programs read these keys: add to them, and never rename one.

use std::collections::BTreeMap;

use serde::Serialize;

use super::html::Figures;
use crate::analysis::job::Rank;
use crate::analysis::reason::Reason;
use crate::analysis::rules::{Cause, Kind};
use crate::text::with_aside;
use crate::timeline::Metadata;
use crate::timeline::python::Activity;
use crate::timeline::snapshot::Look;
use crate::timeline::unread::Unread;

#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    pub findings: Vec<Finding>,
    /// What the job's libraries did not yield.
    pub unread: Vec<UnreadRow>,
    /// `None` if no two ranks were compared.
    pub lost_time: Option<LostTime>,
    pub collectives: Vec<CollectiveRow>,
    pub ranks: Vec<RankRow>,
    pub steps: Vec<StepRow>,
    /// Those that samples saw at work.
    pub links: Vec<LinkRow>,
    /// What each rank remembers of each of its groups.
    pub history: Vec<HistoryRow>,
    pub caveats: Vec<String>,
    pub checks: BTreeMap<Kind, Check>,
    /// The checks that are clear.
    pub ruled_out: Vec<String>,
    /// What to do now.
    pub next: String,
    pub stacks: Vec<StackGroup>,
    /// The last look at each process.
    pub processes: Vec<ProcessRow>,
    #[serde(skip)]
    pub figures: Figures,
}

#[derive(Debug, Serialize)]
pub struct UnreadRow {
    #[serde(flatten)]
    pub unread: Unread,
    pub hides: &'static str,
    pub ranks: Vec<u32>,
    #[serde(skip)]
    pub sentence: String,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub why: Option<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Found,
    Doubt,
    Unchecked,
    Clear,
}

#[derive(Debug, Serialize)]
pub struct LostTime {
    /// Of the job's time.
    pub share: f64,
    pub seconds: f64,
    pub job_seconds: f64,
    pub is_upper_bound: bool,
    /// Hosts were late for this much more, which is lost only if their devices had run out of work.
    pub unproven_share: f64,
    /// These two have the largest first.
    pub by_rank: Vec<RankLoss>,
    pub by_reason: Vec<ReasonLoss>,
}

#[derive(Debug, Serialize)]
pub struct RankLoss {
    #[serde(flatten)]
    pub culprit: Culprit,
    pub seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct ReasonLoss {
    /// `None` for the time whose reason is not known.
    pub reason: Option<Reason>,
    pub seconds: f64,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: Kind,
    pub cause: Cause,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    pub summary: String,
    pub culprits: Vec<Culprit>,
    pub links: Vec<Link>,
    /// They reported a failure that is not their own.
    pub witnesses: Vec<Culprit>,
    pub waiting_ranks: Vec<u32>,
    /// The job has them, and the evidence does not.
    pub absent_ranks: Vec<u32>,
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
    /// The training step in which the job stands still, and the variable that has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_variable: Option<String>,
    /// Of a mismatch: `kind`, `order`, `count`, `dtype`, `operation`, `root` or `unmatched`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<&'static str>,
    /// How far the culprit's clock may be from the others'.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_uncertainty_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
    /// When it began, in RFC 3339.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<String>,
    /// That is only when the evidence for it begins.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_be_older: bool,
    /// Of jitter: what the late ranks have in common.
    #[serde(flatten)]
    pub common: Why,
}

/// Of a straggler, or of jitter.
#[derive(Debug, Serialize)]
pub struct Cost {
    /// Of the job's time.
    pub share: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ms_a_step: Option<f64>,
    pub is_upper_bound: bool,
}

impl Finding {
    pub fn new(kind: Kind, cause: Cause) -> Self {
        Self {
            kind,
            cause,
            job: None,
            summary: String::new(),
            culprits: Vec::new(),
            links: Vec::new(),
            witnesses: Vec::new(),
            waiting_ranks: Vec::new(),
            absent_ranks: Vec::new(),
            stalled_seconds: None,
            communicator: None,
            process_group: None,
            collective: None,
            seq: None,
            step: None,
            step_variable: None,
            field: None,
            clock_uncertainty_ms: None,
            cost: None,
            since: None,
            may_be_older: false,
            common: Why::default(),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    /// In a job of several worlds, each of which numbers its ranks from zero.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world: Option<String>,
    pub host: String,
    pub pid: i64,
    #[serde(flatten)]
    pub why: Why,
}

impl Culprit {
    pub fn is(&self, meta: &Metadata, rank: Rank) -> bool {
        let process = &meta[rank.process];
        self.rank == rank.number && self.pid == process.pid && self.host == meta[process.host].name
    }

    pub fn name(&self) -> String {
        let name = self.rank.map_or(format!("process {}", self.pid), |rank| format!("rank {rank}"));
        with_aside(name, self.role.as_deref())
    }
}

/// Where a rank is or loses its time, and why.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Why {
    #[serde(rename = "where", skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
    /// Of a rank that stands still, whose `place` has only the file and the line.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<Reason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    /// Of its time, how much it spends so; and how much its peers do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peers_share: Option<f64>,
    /// The user's own frames, from the one at fault outwards.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stack: Vec<String>,
    /// The other threads, and the workers, that are part of the cause.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub threads: Vec<Thread>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Thread {
    /// A worker's is its pid.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tid: Option<i64>,
    pub who: String,
    #[serde(rename = "where")]
    pub place: String,
    /// Innermost first.
    pub frames: Vec<String>,
    /// The same, with the framework's frames folded.
    #[serde(skip)]
    pub folded: Vec<String>,
}

/// By ranks in the job.
#[derive(Debug, Serialize)]
pub struct Link {
    pub from: Option<u32>,
    pub to: Option<u32>,
    /// The sender's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nic: Option<String>,
    /// The receiver's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_nic: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct LinkRow {
    #[serde(flatten)]
    pub link: Link,
    pub communicator: String,
    /// Those that were timed, each channel's apart.
    pub operations: u64,
    /// The median time that a step was on its way.
    pub transit_ms: f64,
    pub error_ms: f64,
    pub steps_in_flight: f64,
}

#[derive(Debug, Serialize)]
pub struct CollectiveRow {
    pub name: &'static str,
    pub calls: u64,
    pub bytes: u64,
    pub host_time_us: f64,
    /// `device` or `network`: what the next four come from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timing: Option<&'static str>,
    /// The calls that have such a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timed_calls: Option<u64>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world: Option<String>,
    pub host: String,
    pub pid: i64,
    pub collectives: u64,
    pub late: u64,
    pub lateness_ms: f64,
    pub waiting_ms: f64,
    /// The time that its threads were measured to wait, for the device or inside collectives.
    pub blocked_ms: f64,
}

#[derive(Debug, Serialize)]
pub struct HistoryRow {
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world: Option<String>,
    pub process_group: String,
    pub communicator: Option<String>,
    pub calls: usize,
    pub last_enqueued: String,
    pub oldest_unfinished: Option<String>,
    /// The last collectives that every recorded member remembers, over which the lateness is taken.
    pub compared: u64,
    pub late: u64,
    pub lateness_ms: f64,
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
    /// This and the next two are the device's, where a profiler's trace has its kernels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exposed_communication_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<f64>,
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
    #[serde(skip)]
    pub folded: Vec<String>,
    #[serde(skip)]
    pub part: Part,
    #[serde(skip)]
    pub members: Vec<Rank>,
}

/// What a group of processes has to do with the verdict. Text shows them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Culprit,
    /// A rank waits for it.
    Helper,
    Rank,
    Launcher,
    Bystander,
}

#[derive(Debug, Serialize)]
pub struct ProcessRow {
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub world: Option<String>,
    pub host: String,
    pub pid: i64,
    pub name: String,
    /// Whether it got anywhere between two looks.
    pub moved: Option<bool>,
    #[serde(flatten)]
    pub look: Look,
}
