//! Where the threads and communicators of a process stood at one moment.
//!
//! Recordings store a [`Look`] as JSON, and every later release must read it: add fields with defaults, and never rename
//! one. What could not be read is `None` or empty.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CollectiveKind, MemberId, MonotonicNanos, ProcessGroup, ProcessId, UnixNanos};

/// How the names of the threads start that run a backward pass on a device, while its caller waits.
pub const AUTOGRAD_THREADS: &str = "pt_autograd";

/// One look at one process. `tracer snapshot` looks twice, to tell stuck from slow.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub process: ProcessId,
    /// [`Look::at`] on the timeline's clock.
    pub time: UnixNanos,
    pub look: Look,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Look {
    pub at: MonotonicNanos,
    pub state: RunState,
    /// It maps a library that can be traced.
    pub has_library: bool,
    /// It maps MPI, whose calls cannot be traced unless they go through UCC.
    pub has_mpi: bool,
    /// The main thread comes first.
    pub threads: Vec<ThreadLook>,
    pub nccl: Vec<NcclCommunicator>,
    pub ucc: Vec<UccTeam>,
    pub queues: Vec<TaskQueue>,
    /// What kept the tracer waiting past its deadline: the process's memory, or one of its files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck: Option<String>,
    /// What could not be read, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Running,
    Sleeping,
    /// In the kernel and deaf to signals, as on a dead file server or in a stuck driver.
    Uninterruptible,
    /// By a signal, a debugger or a frozen cgroup.
    Stopped,
    /// Ended, and not yet reaped.
    Zombie,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadLook {
    /// As the tracer sees it.
    pub tid: i64,
    pub name: String,
    pub state: RunState,
    /// User and system time since the thread started.
    pub cpu_nanos: u64,
    pub voluntary_switches: u64,
    pub involuntary_switches: u64,
    /// Innermost first.
    pub python: Vec<PythonFrame>,
    pub holds_gil: bool,
    /// Innermost first.
    pub native: Vec<NativeFrame>,
    /// The native stack ends before the thread's first frame.
    pub native_partial: bool,
    pub syscall: Option<Syscall>,
    /// The kernel's function in which it sleeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_channel: Option<String>,
    /// The outermost call into a communication library or a device runtime that the thread is inside:
    /// `ncclCommDestroy`, `cudaStreamSynchronize`, `c10d::Work::wait`.
    pub inside: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PythonFrame {
    pub function: String,
    /// The whole path, as the interpreter has it.
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct NativeFrame {
    /// Demangled, without its parameters.
    pub function: Option<String>,
    /// The name of the mapped file, without its folder.
    pub module: String,
    /// The address as the file has it, so equal in every process that maps the file.
    pub address: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Syscall {
    pub name: String,
    /// The path that it opens or reads, or the peer of its socket.
    pub target: Option<String>,
    /// It ends by itself after a time, as a sleep or a poll with a timeout does.
    pub timed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NcclCommunicator {
    /// The library's hash, which is equal on all members.
    pub id: u64,
    /// Where it lies in the process, which tells twins apart.
    pub address: u64,
    pub rank: u32,
    pub size: u32,
    /// Collectives launched, so the `Seq` of the next one, by [`CollectiveKind::name`]. Empty where the library keeps
    /// no count that members agree on.
    pub counts: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process_group: Option<ProcessGroup>,
    /// Filled in when the recording is loaded.
    #[serde(skip)]
    pub member: Option<MemberId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UccTeam {
    /// The library's id, which different teams can share.
    pub id: u64,
    pub address: u64,
    pub rank: u32,
    pub size: u32,
    /// Collectives initialised, so the `Seq` of the next one.
    pub count: Option<u64>,
    pub in_flight: Vec<InFlight>,
    /// Filled in when the recording is loaded.
    #[serde(skip)]
    pub member: Option<MemberId>,
}

/// A collective that was posted and has not completed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InFlight {
    /// A [`CollectiveKind::name`].
    pub collective: String,
    pub seq: Option<u64>,
}

/// One of torch_npu's task queues.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskQueue {
    pub depth: u64,
    pub capacity: Option<u64>,
    pub oldest_task: Option<String>,
    /// The queue's own number for the oldest task.
    pub oldest_number: Option<u64>,
}

impl Look {
    /// The threads that call libraries on the job's behalf. The libraries' own threads are always inside them.
    pub fn callers(&self) -> impl Iterator<Item = &ThreadLook> {
        let is_caller = |thread: &&ThreadLook| {
            let call = thread.inside.as_deref().unwrap_or_default();
            thread.is_autograd()
                || !thread.python.is_empty()
                || call.ends_with("Synchronize")
                || call.starts_with("MPI_")
        };
        self.threads.first().into_iter().chain(self.threads.iter().skip(1).filter(is_caller))
    }

    /// How many collectives each of its communicators has had.
    pub fn counts(&self) -> Vec<Option<u64>> {
        let nccl = self.nccl.iter().map(|comm| Some(comm.counts.values().sum()));
        nccl.chain(self.ucc.iter().map(|team| team.count)).collect()
    }
}

impl ThreadLook {
    /// Whether it has had a CPU since an earlier look at it.
    pub fn has_run_since(&self, earlier: &Self) -> bool {
        let usage = |thread: &Self| [thread.cpu_nanos, thread.voluntary_switches, thread.involuntary_switches];
        usage(self) != usage(earlier)
    }

    /// Whether it waits for the kernel itself, as for a file system or a driver. FUSE's waits can be interrupted.
    pub fn is_held_by_kernel(&self) -> bool {
        self.state == RunState::Uninterruptible || self.wait_channel.as_deref() == Some("request_wait_answer")
    }

    pub fn is_autograd(&self) -> bool {
        // Older releases do not name these threads.
        let is_engine = |frame: &NativeFrame| frame.function.as_deref() == Some("torch::autograd::Engine::thread_init");
        self.name.starts_with(AUTOGRAD_THREADS) || self.native.iter().any(is_engine)
    }
}

impl NcclCommunicator {
    /// The counts of the kinds that this release knows.
    pub fn known_counts(&self) -> impl Iterator<Item = (CollectiveKind, u64)> {
        self.counts.iter().filter_map(|(name, &count)| Some((CollectiveKind::from_name(name)?, count)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_from_another_release_is_read_as_far_as_it_is_known() {
        let text = r#"{"at": 7, "state": "hibernating", "gpus": [1], "threads": [{"tid": 9, "mood": "good"}],
                       "nccl": [{"id": 3, "counts": {"allreduce": 5, "teleport": 1}}]}"#;
        let look: Look = serde_json::from_str(text).unwrap();
        assert_eq!((look.at, look.state, look.threads[0].tid), (MonotonicNanos(7), RunState::Unknown, 9));
        assert_eq!(look.nccl[0].known_counts().collect::<Vec<_>>(), [(CollectiveKind::AllReduce, 5)]);
    }
}
