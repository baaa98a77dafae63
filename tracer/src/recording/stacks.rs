//! Samples of stacks. Each record has its own tables, so it can be read without any other.

use serde::{Deserialize, Serialize};

use crate::timeline::MonotonicNanos;
use crate::timeline::python::PythonFrame;
use crate::timeline::samples::ThreadRole;
use crate::timeline::snapshot::{NativeFrame, RunState, Syscall};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StacksRecord {
    pub process: u32,
    pub from: MonotonicNanos,
    pub to: MonotonicNanos,
    pub python: Vec<PythonFrame>,
    pub native: Vec<NativeFrame>,
    pub stacks: Vec<Stack<u32, u32>>,
    pub threads: Vec<SampledThread>,
}

/// Where a thread was. In a record, each frame is an index of its table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Stack<P: Default = PythonFrame, N: Default = NativeFrame> {
    /// Innermost first.
    pub python: Vec<P>,
    /// Innermost first, and up to the interpreter. It is empty where none is known to go with the Python frames.
    pub native: Vec<N>,
    #[serde(flatten)]
    pub status: ThreadStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadStatus {
    pub state: RunState,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub syscall: Option<Syscall>,
    /// The outermost call into a communication library or a device runtime.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inside: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_cpu: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_collecting: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SampledThread {
    /// As the tracer sees it. A worker's is its pid.
    pub tid: u32,
    pub name: String,
    pub role: ThreadRole,
    pub runs: Vec<StackRun>,
}

/// Samples in a row that found one stack. It is stored as an array.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "[u32; 4]", into = "[u32; 4]")]
pub struct StackRun {
    /// These two count from the record's start.
    pub from_micros: u32,
    pub to_micros: u32,
    pub samples: u32,
    pub stack: u32,
}

impl From<[u32; 4]> for StackRun {
    fn from([from_micros, to_micros, samples, stack]: [u32; 4]) -> Self {
        Self { from_micros, to_micros, samples, stack }
    }
}

impl From<StackRun> for [u32; 4] {
    fn from(run: StackRun) -> Self {
        [run.from_micros, run.to_micros, run.samples, run.stack]
    }
}

impl StacksRecord {
    /// `None` if it names a frame that the tables lack.
    pub fn resolve(&self, stack: &Stack<u32, u32>) -> Option<Stack> {
        let python = stack.python.iter().map(|&index| self.python.get(index as usize).cloned());
        let native = stack.native.iter().map(|&index| self.native.get(index as usize).cloned());
        Some(Stack {
            python: python.collect::<Option<_>>()?,
            native: native.collect::<Option<_>>()?,
            status: stack.status.clone(),
        })
    }
}
