//! The things that happen on a timeline.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::network::Network;
use super::samples::Sample;
use super::{Collective, Interval, MemberId, Metadata, Origin, Text, TrackId, UnixNanos};

/// A span, or a point when its body says so.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub track: TrackId,
    pub start: UnixNanos,
    pub duration: u64,
    pub name: Text,
    pub ending: Ending,
    pub body: Body,
    pub links: SmallVec<[Link; 2]>,
    /// Details that are shown as they are, beside those of the body.
    pub args: Vec<(Text, Value)>,
    /// Set where the item is an event of a Kineto trace, whose own text holds more than the item does.
    pub origin: Option<Origin>,
}

impl Item {
    pub fn new(track: TrackId, start: UnixNanos, end: UnixNanos, name: Text, body: Body) -> Self {
        let duration = end.since(start);
        Self {
            track,
            start,
            duration,
            name,
            ending: Ending::Seen,
            body,
            links: SmallVec::new(),
            args: Vec::new(),
            origin: None,
        }
    }

    pub fn end(&self) -> UnixNanos {
        self.start.plus(self.duration)
    }

    pub fn time(&self) -> Interval {
        Interval::new(self.start, self.end())
    }

    pub fn phase(&self) -> Option<Phase> {
        match self.body {
            Body::Range { phase, .. } | Body::Operator { phase, .. } => phase,
            _ => None,
        }
    }

    /// The collective that it is a call of. With no recording of the host's calls, the kernels stand for them.
    #[inline]
    pub fn as_call(&self, meta: &Metadata) -> Option<&Collective> {
        match &self.body {
            Body::Collective(call) => Some(call),
            Body::Device(task) => {
                task.collective.as_deref().filter(|it| it.member.is_some_and(|id| !meta[id].has_calls))
            }
            _ => None,
        }
    }

    /// Of two spans that start together, the longer is the parent and goes first.
    pub(super) fn sort_key(&self) -> super::sorter::Key {
        (self.start.0, u64::MAX - self.duration)
    }
}

/// What is known of a span's end. For all but `Seen`, the duration is not the call's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Seen,
    /// Still open when the recording or the process ended.
    Unfinished,
    /// Left without a return, by an exception or a long jump; closed at the next event of its thread.
    Unwound,
    /// Still open when events were lost or the probes paused; closed there.
    Unseen,
    /// Only the entry is probed, so the span has no length.
    NotProbed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    Collective(Collective),
    /// Any other call into a communication library or a device runtime.
    Call(Call),
    Queue(QueueTask),
    /// An ATen operator.
    Operator {
        external_id: Option<u64>,
        /// Some profilers write the marks of a step as operators.
        phase: Option<Phase>,
    },
    /// A `record_function` range, or another stage of a training step.
    Range {
        external_id: Option<u64>,
        phase: Option<Phase>,
    },
    /// A `--function` match.
    Function,
    Device(DeviceTask),
    /// Known from samples of a communicator's connections.
    Network(Box<Network>),
    /// Known from samples of a thread's stack.
    Sample(Sample),
    /// The value of the counter that the item names, from this moment on.
    Counter(f64),
    /// Any other span, shown under this category.
    Span {
        category: Text,
    },
    /// Any other point in time, shown under this category.
    Instant {
        category: Text,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    /// The name of the library that was called.
    pub library: Text,
    /// What a trace shows it under.
    pub category: Text,
    pub role: CallRole,
    /// It is a wait that ends only when the device has done all that its thread gave it. One for an event may end sooner.
    pub drains: bool,
    pub status: Option<Status>,
    pub stream: Option<u64>,
    pub member: Option<MemberId>,
    /// The number of the queue task that this call was made for.
    pub queue_task: Option<u64>,
    /// The operator that it was made for.
    pub external_id: Option<u64>,
}

impl Call {
    pub fn new(library: Text, category: Text, role: CallRole) -> Self {
        Self {
            library,
            category,
            role,
            drains: false,
            status: None,
            stream: None,
            member: None,
            queue_task: None,
            external_id: None,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.status.is_some_and(|status| status.fault.is_some())
    }
}

/// What a call returned, as its library means it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub code: i32,
    /// `None` if it reports no failure.
    pub fault: Option<Fault>,
    /// The library's words for a failure.
    pub meaning: Option<Text>,
}

/// Whose fault a failure reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    Own,
    /// As a timeout does: the caller is only a witness.
    Peer,
}

/// The range of the job's code that a piece of work was done for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeRef {
    pub id: u64,
    pub name: Text,
}

/// What a call does, as far as analysis and correlation care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CallRole {
    Launch,
    Copy,
    Fill,
    /// The host waits for the device.
    Synchronize,
    /// A copy to the host. It waits for the device if the memory is pageable, and else returns at once.
    CopyToHost,
    /// The host was found held up as it handed the device work, as it is while the device's queue is full.
    BlockedEnqueue,
    GraphCapture,
    GraphLaunch,
    GroupStart,
    GroupEnd,
    /// A communicator is made: init, split, shrink, grow.
    Create,
    /// A communicator is given up: finalize, revoke, abort, destroy.
    Teardown,
    /// No call of the job's: its status is a failure that the library was found to be keeping.
    AsyncError,
    Other,
}

impl CallRole {
    /// Whether the call's time is spent waiting.
    pub fn is_wait(self) -> bool {
        matches!(self, Self::Synchronize | Self::CopyToHost | Self::BlockedEnqueue)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Phase {
    DataWait,
    Forward,
    /// FSDP2 has no range around a forward pass. One begins with this, and has got as far as each `ForwardEnd`.
    ForwardStart,
    ForwardEnd,
    Backward,
    /// A profiler has no range around a backward pass, only one for each node of the graph.
    BackwardNode,
    /// Its end is the boundary between two steps, unless a profiler has marked those.
    Optimizer,
    /// A whole step, as a profiler's schedule marks it.
    Step,
}

/// One side of a task in torch_npu's queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueTask {
    pub side: QueueSide,
    /// The queue's own number, Q.
    pub number: Option<u64>,
    /// The operator that enqueued it, K.
    pub external_id: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueSide {
    Enqueue,
    Dequeue,
}

/// Work on an accelerator, known from an imported trace or a plugin.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceTask {
    pub kind: DeviceTaskKind,
    pub work: Work,
    pub stream: Option<i64>,
    /// Present only when the task is linked to an operator.
    pub external_id: Option<u64>,
    /// The one collective that this task carries out; its timing is then [`super::Timing::Device`].
    pub collective: Option<Box<Collective>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceTaskKind {
    Kernel,
    Memcpy,
    Memset,
    Communication,
}

/// What a task's time counts as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Work {
    /// Kernels with one name and one `shape`, which is a hash of their grid, have as much to do.
    Compute {
        shape: u32,
    },
    Communication,
    /// A copy, a wait, or a part of a collective that has a task of its own.
    Other,
}

/// One end of an arrow between two items. Ids come from [`super::Metadata::new_link`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub id: u64,
    pub category: Text,
    pub end: LinkEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkEnd {
    From,
    To,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(String),
    /// Valid JSON, as an imported file or a plugin gave it.
    Json(String),
}

impl Value {
    pub fn from_json(json: &str) -> Self {
        let text = || json.starts_with('"').then(|| serde_json::from_str(json).ok()).flatten().map(Self::Text);
        let plain = json.parse().map(Self::Uint).or_else(|_| json.parse().map(Self::Int)).ok().or_else(text);
        // White space between tokens is not kept, so line ends in the input leave no mark.
        plain.unwrap_or_else(|| Self::Json(json.replace(['\r', '\n'], "")))
    }
}

/// Names of the counters that analysis reads.
pub mod counters {
    /// Tasks enqueued and not yet done.
    pub const QUEUE_DEPTH: &str = "Queue depth";
    /// Milliseconds that the process's threads have been ready to run with no CPU: a total that only grows.
    pub const RUN_QUEUE_DELAY: &str = "Run-queue delay (ms)";
    /// Milliseconds that the process's cgroup has been held back by its CPU limit: a total that only grows.
    pub const CPU_THROTTLED: &str = "CPU throttled (ms)";
}

/// The ids that the tracer gives to operators and ranges lie above this, and a profiler's far below.
pub const FIRST_OWN_EXTERNAL_ID: u64 = 1_000_000_000;

/// The category of the span for each time that a profiler ran in the job.
pub const PROFILER_WINDOW: &str = "profiler";
