//! Everything in a recording but the hits. Each is stored as JSON that every later release must read: add records, and
//! fields with defaults, and never rename one.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::stacks::StacksRecord;
use crate::probe::Description;
use crate::timeline::network::{Leg, Watch};
use crate::timeline::snapshot::Look;
use crate::timeline::{ClockReading, CollectiveKind, ExitStatus, GapCause, MonotonicNanos};

/// Processes, groups of probes and attachments have numbers that hold within one capture.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "record", rename_all = "snake_case")]
pub enum Record {
    Host(HostRecord),
    Clock(ClockReading),
    /// Comes again when the process runs another program.
    Process(ProcessRecord),
    Thread {
        process: u32,
        /// In the thread's own pid namespace.
        tid: u32,
        /// As the tracer sees it.
        outer_tid: Option<u32>,
        name: Option<String>,
    },
    Probes {
        id: u32,
        description: Arc<Description>,
    },
    Attach {
        id: u32,
        process: u32,
        probes: u32,
    },
    /// The name of a kernel's stub.
    Symbol {
        process: u32,
        address: u64,
        name: String,
    },
    /// From now on, every hit of the attachment is on record or counted as lost.
    On {
        attachment: u32,
        time: MonotonicNanos,
    },
    Off {
        attachment: u32,
        time: MonotonicNanos,
        /// It is meant to come back on, so the time until then is a gap.
        paused: bool,
        /// Of that gap, if it is not the budget or the schedule.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cause: Option<GapCause>,
    },
    Loss {
        attachment: u32,
        from: MonotonicNanos,
        to: MonotonicNanos,
        count: u64,
    },
    Gap {
        process: u32,
        set: Option<String>,
        from: MonotonicNanos,
        to: MonotonicNanos,
        cause: GapCause,
    },
    /// Totals since the process and its cgroup started.
    Scheduling {
        process: u32,
        time: MonotonicNanos,
        run_queue_nanos: Option<u64>,
        throttled_nanos: Option<u64>,
    },
    Look {
        process: u32,
        look: Box<Look>,
    },
    /// Its threads are sampled, so its blocked launches are on record as waits.
    Sampled {
        process: u32,
    },
    Wait(WaitRecord),
    Stacks(Box<StacksRecord>),
    Network(Box<NetworkRecord>),
    Plugin(Box<PluginTrace>),
    Warning {
        text: String,
    },
    Exit {
        process: u32,
        time: MonotonicNanos,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        status: Option<ExitStatus>,
    },
    /// It was only looked at, and no more will be said of it.
    Forget {
        process: u32,
    },
    /// The capture ended in good order.
    End {
        time: MonotonicNanos,
        /// The estimated share of the busiest thread's time that the probes took.
        overhead: Option<f64>,
    },
    #[serde(other)]
    Unknown,
}

impl Record {
    /// Whether later records mean nothing without it. Reading one of these twice changes nothing.
    pub fn is_definition(&self) -> bool {
        use Record::*;
        matches!(self, Host(_) | Process(_) | Thread { .. } | Probes { .. } | Attach { .. } | Symbol { .. })
    }

    /// The number of the process that it is about, where it names one.
    pub fn process(&self) -> Option<u32> {
        match *self {
            Self::Thread { process, .. }
            | Self::Attach { process, .. }
            | Self::Symbol { process, .. }
            | Self::Gap { process, .. }
            | Self::Scheduling { process, .. }
            | Self::Look { process, .. }
            | Self::Sampled { process }
            | Self::Wait(WaitRecord { process, .. })
            | Self::Exit { process, .. }
            | Self::Forget { process } => Some(process),
            Self::Stacks(ref stacks) => Some(stacks.process),
            Self::Network(ref network) => Some(network.process),
            _ => None,
        }
    }

    pub fn attachment(&self) -> Option<u32> {
        match *self {
            Self::On { attachment, .. } | Self::Off { attachment, .. } | Self::Loss { attachment, .. } => {
                Some(attachment)
            }
            _ => None,
        }
    }

    /// The last moment that it tells of.
    pub fn time(&self) -> Option<MonotonicNanos> {
        match *self {
            Self::On { time, .. }
            | Self::Off { time, .. }
            | Self::Scheduling { time, .. }
            | Self::Exit { time, .. }
            | Self::End { time, .. } => Some(time),
            Self::Loss { to, .. } | Self::Gap { to, .. } | Self::Wait(WaitRecord { to, .. }) => Some(to),
            Self::Stacks(ref stacks) => Some(stacks.to),
            Self::Network(ref network) => Some(network.to),
            Self::Clock(reading) => Some(reading.monotonic),
            Self::Look { ref look, .. } => Some(look.at),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRecord {
    pub name: String,
    pub boot_id: String,
    pub kernel: String,
    pub arch: String,
    /// The release that recorded.
    pub tracer: String,
    /// As the capture or this segment of it began.
    pub clock: ClockReading,
    /// It is an agent's history, whose oldest segments go and whose newest is still being written.
    #[serde(default)]
    pub rolling: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessRecord {
    pub id: u32,
    /// As the tracer sees it.
    pub pid: u32,
    pub inner_pid: u32,
    pub parent_pid: u32,
    /// Clock ticks from boot to its start. With the boot id and the pid, this names one process for good.
    pub started: u64,
    pub name: String,
    /// What it has written over its arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
    /// Only the variables that name a rank or a job, as they were when this was written.
    pub environment: BTreeMap<String, String>,
    /// It only inherited its variables, as a data loader's worker does: it is a fork that has run no program of its
    /// own, or its parent runs the same program with the same variables. One that has set its own rank is no copy.
    pub is_copy: bool,
    /// `job`, `slurm_job` and `pod`, where known.
    pub labels: BTreeMap<String, String>,
}

impl ProcessRecord {
    /// A process's variables and title cannot be read as it exits. It is still the rank that it was.
    pub fn after(mut self, earlier: &Self) -> Self {
        self.title = self.title.or_else(|| earlier.title.clone());
        let has_nothing_new = self.environment.iter().all(|(key, value)| earlier.environment.get(key) == Some(value));
        let has_less = self.environment.len() < earlier.environment.len() || self.labels.len() < earlier.labels.len();
        if has_nothing_new && has_less {
            Self { id: self.id, name: self.name, title: self.title, ..earlier.clone() }
        } else {
            self
        }
    }
}

/// A time for which samples found a thread held up as it handed its device work.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitRecord {
    pub process: u32,
    /// In the thread's own pid namespace.
    pub tid: u32,
    /// The call that it was in, or the library where that has no name.
    pub function: String,
    pub from: MonotonicNanos,
    pub to: MonotonicNanos,
    /// False if the capture ended first.
    pub is_over: bool,
}

/// What samples of one member's connections showed over a stretch of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkRecord {
    pub process: u32,
    /// This and the next four are as in a look's members.
    pub library: String,
    pub address: u64,
    pub id: Option<u64>,
    pub rank: u32,
    pub size: u32,
    pub from: MonotonicNanos,
    pub to: MonotonicNanos,
    pub watch: Watch,
    /// Those that have ended since the last record, and lasted long enough to be timed.
    pub collectives: Vec<Timed<SampledCollective>>,
    pub legs: Vec<Timed<Leg>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timed<T> {
    pub from: MonotonicNanos,
    pub to: MonotonicNanos,
    #[serde(flatten)]
    pub what: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SampledCollective {
    pub kind: CollectiveKind,
    /// The number that its operations had.
    pub number: u64,
    /// The most that its length may be off by.
    pub error_nanos: u64,
}

/// A batch of what one plugin reported.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginTrace {
    pub plugin: String,
    pub devices: Vec<PluginDevice>,
    pub resources: Vec<PluginResource>,
    pub events: Vec<PluginEvent>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginDevice {
    pub id: i64,
    pub order: i64,
    pub name: String,
    pub label: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginResource {
    pub device: i64,
    pub id: i64,
    pub order: i64,
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginEvent {
    /// As Kineto spells the activity type.
    pub category: String,
    pub name: String,
    pub start_unix_nanos: i64,
    pub end_unix_nanos: i64,
    pub id: i64,
    pub device: i64,
    pub resource: i64,
    pub flow: Option<PluginFlow>,
    /// Each value is meant to be JSON.
    pub metadata: Vec<(String, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PluginFlow {
    pub category: String,
    pub id: u32,
    pub starts: bool,
}
