//! What samples of stacks come to: the place in the user's own code, and what the thread was doing there.
//!
//! Agents store these as JSON: add fields with defaults, and never rename one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::python::{Activity, PythonFrame};
use super::snapshot::{Duty, FrameRole, RunState, ThreadLook};

/// A few samples in a row of one thread, which all found it at one site.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// An index of [`super::Metadata::sites`].
    pub site: u32,
    pub count: u32,
    /// As the tracer sees it.
    pub thread: u32,
    pub role: ThreadRole,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ThreadRole {
    /// It has called a library that is traced.
    Caller,
    /// It does that while another thread waits for it, as for a backward pass.
    Deputy,
    /// The main thread of a descendant, which is sampled only while the rank waits for data.
    Worker,
    #[default]
    #[serde(other)]
    Other,
}

/// A stack, reduced to the lines that tell.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    /// The user's own, or if there are none, the framework's. Innermost first.
    pub lines: Vec<Arc<Line>>,
    /// The framework's lines inside the first of those. Innermost first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inner_lines: Vec<Arc<Line>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    pub doing: Doing,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_asleep: bool,
    /// What the innermost line was in: a system call, or a library's function.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub within: Option<String>,
    /// That is a system call on a path or a peer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_target: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub function: String,
    /// Without its folders, but for the name of its package. For native code it is the mapped file.
    pub file: String,
    /// Zero for native code.
    pub number: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Doing {
    /// It runs, or sleeps of its own accord.
    Code,
    Collects,
    Io,
    WaitsForLock,
    WaitsForCpu,
    WaitsForData,
    FetchesData,
    /// For its peers, its device or its deputy. That is never a cause.
    Waits,
    /// It has nothing to do, or is stopped.
    #[default]
    #[serde(other)]
    Idle,
}

impl Site {
    pub fn has(&self, line: &Line) -> bool {
        self.lines.iter().any(|own| **own == *line)
    }
}

impl std::fmt::Display for Line {
    /// As `log_metrics (train.py:91)`.
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self.number {
            0 => write!(output, "{} ({})", self.function, self.file),
            number => write!(output, "{} ({}:{number})", self.function, self.file),
        }
    }
}

impl From<&PythonFrame> for Line {
    fn from(frame: &PythonFrame) -> Self {
        Self { function: frame.function.clone(), file: frame.short_file(), number: frame.line }
    }
}

impl Doing {
    /// As far as its stack and its system call tell. The thread has its role and its duty.
    pub fn of(thread: &ThreadLook) -> Self {
        let call = thread.syscall.as_ref();
        let is_in_futex = call.is_some_and(|call| call.name.starts_with("futex"));
        match (thread.duty, thread.role) {
            _ if thread.state == RunState::Stopped => Self::Idle,
            (Some(Duty::FetchesData), _) => Self::FetchesData,
            (Some(Duty::WaitsForData), _) => Self::WaitsForData,
            (Some(Duty::Rendezvous), _) => Self::Waits,
            (_, Some(FrameRole::Other)) if !is_in_futex => Self::Code,
            (_, Some(_)) => Self::Waits,
            (Some(Duty::RunsBackward), _) if is_in_futex => Self::Waits,
            (Some(Duty::Deputy), _) if is_in_futex && thread.python.is_empty() => Self::Idle,
            _ if is_in_futex && !waits_for_openmp(thread) => Self::WaitsForLock,
            _ if thread.is_held_by_kernel() || call.is_some_and(|call| call.is_io()) => Self::Io,
            _ => Self::Code,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Code => "code",
            Self::Collects => "garbage collection",
            Self::Io => "I/O",
            Self::WaitsForLock => "waiting for a lock",
            Self::WaitsForCpu => "waiting for a CPU",
            Self::WaitsForData => "waiting for data",
            Self::FetchesData => "fetching data",
            Self::Waits => "waiting for peers or the device",
            Self::Idle => "idle",
        }
    }
}

/// The other threads are then at work on the same operator.
fn waits_for_openmp(thread: &ThreadLook) -> bool {
    thread.native.iter().any(|frame| ["libgomp", "libomp", "libiomp"].iter().any(|name| frame.module.starts_with(name)))
}
