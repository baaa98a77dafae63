//! Where the threads and communicators of a process stood at one moment.
//!
//! Recordings store a [`Look`] as JSON, and every later release must read it: add fields with defaults, and never rename
//! one. What could not be read is `None` or empty.

use serde::{Deserialize, Serialize};

use super::history::History;
use super::python::{Activity, PythonFrame};
use super::unread::Unread;
use super::{CollectiveKind, MonotonicNanos, ProcessId, Standing, UnixNanos};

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
    /// Its work is to start ranks and watch them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_launcher: bool,
    /// It maps MPI, whose calls cannot be traced unless they go through UCC.
    pub has_mpi: bool,
    /// The job wrote it itself, so it has histories and no threads.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_dump: bool,
    /// It was not done in time, so it has only what the kernel tells at once.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_given_up: bool,
    /// The main thread comes first.
    pub threads: Vec<ThreadLook>,
    /// Its part in each communicator.
    pub members: Vec<Standing>,
    pub queues: Vec<TaskQueue>,
    /// Of a rank that has made no collective since the look before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step: Option<StepCounter>,
    /// Of a launcher that is still meeting the other hosts' launchers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub will_start: Option<PlannedRanks>,
    /// What kept the tracer waiting past its deadline: the process's memory, or one of its files.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck: Option<String>,
    /// What its libraries do not yield.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unread: Vec<Unread>,
    /// What else could not be read this time, and why.
    pub notes: Vec<String>,
    /// Keys of other releases. Those of earlier ones are upgraded as the look is read.
    #[serde(flatten)]
    pub other_keys: serde_json::Map<String, serde_json::Value>,
}

/// A local variable of a training loop that counts its steps.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepCounter {
    pub value: u64,
    pub variable: String,
    pub function: String,
}

/// The ranks that one host is to have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlannedRanks {
    pub first: u32,
    pub count: u32,
    pub world_size: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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
    /// What that call is for. This and the next two are the libraries' reading of the fields above, and are not stored.
    #[serde(skip)]
    pub role: Option<FrameRole>,
    #[serde(skip)]
    pub duty: Option<Duty>,
    #[serde(skip)]
    pub activity: Option<Activity>,
}

/// What a thread does while it has a library's function on its stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameRole {
    /// It hands over a collective, a send or a receive, or takes part in one.
    Collective,
    /// It waits for the device or for peers. No thread of a library's own does that.
    Wait,
    /// It meets its peers, or makes a communicator or a connection.
    Setup,
    Teardown,
    Other,
}

/// What a thread does for the job, where a framework shows that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duty {
    /// It calls the libraries while the main thread waits for it, as for a backward pass.
    Deputy,
    /// It runs a backward pass, or waits for the deputy that does.
    RunsBackward,
    WaitsForData,
    FetchesData,
    /// It waits for its peers to come and form a group.
    Rendezvous,
    /// It connects to a peer for the first time, for a call that waits meanwhile.
    Connects,
    /// It carries out this collective on the host.
    Runs(CollectiveKind),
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Syscall {
    pub name: String,
    /// The path that it opens or reads, or the peer of its socket.
    pub target: Option<String>,
    /// It ends by itself after a time, as a sleep or a poll with a timeout does.
    pub timed: bool,
}

/// A queue of work between the job's threads and a device's runtime.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskQueue {
    pub depth: u64,
    pub capacity: Option<u64>,
    pub oldest_task: Option<String>,
    /// The queue's own number for the oldest task.
    pub oldest_number: Option<u64>,
    /// That task is a collective, and so may wait for other ranks.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_collective: bool,
}

impl Look {
    /// The threads that call libraries on the job's behalf. The libraries' own threads are always inside them.
    pub fn callers(&self) -> impl Iterator<Item = &ThreadLook> {
        let is_caller = |thread: &&ThreadLook| {
            thread.duty == Some(Duty::Deputy) || !thread.python.is_empty() || thread.role == Some(FrameRole::Wait)
        };
        self.threads.first().into_iter().chain(self.threads.iter().skip(1).filter(is_caller))
    }

    /// How far the host has got in each series of its communicators.
    pub fn counts(&self) -> Vec<Option<u64>> {
        self.members.iter().flat_map(|member| &member.series).map(|series| series.enqueued).collect()
    }

    /// Whether data has moved on a connection that both looks have read.
    pub fn has_flowed_since(&self, earlier: &Self) -> bool {
        let progress = |member: &Standing| Some(member.connections.as_ref()?.progress(|_| true));
        self.members.iter().any(|own| {
            let was = earlier.members.iter().find(|was| was.library == own.library && was.address == own.address);
            progress(own).zip(was.and_then(progress)).is_some_and(|(now, then)| now != then)
        })
    }

    pub fn histories(&self) -> impl Iterator<Item = &History> {
        self.members.iter().filter_map(|member| member.history.as_ref())
    }

    /// Lets go of the past calls that a later look at the same process has too.
    pub fn drop_repeated_history(&mut self, later: &Self) {
        for own in &mut self.members {
            let same = later.members.iter().find(|it| it.library == own.library && it.address == own.address);
            if let Some(history) = &mut own.history
                && let Some(later) = same.and_then(|member| member.history.as_ref())
            {
                history.keep_only_before(later);
            }
        }
    }

    pub fn has_work_in_flight(&self) -> bool {
        self.members.iter().any(|member| !member.in_flight.is_empty())
    }
}

impl NativeFrame {
    /// Whether it is in the C or the C++ library.
    pub fn is_system(&self) -> bool {
        ["libc.", "libc-", "libpthread", "libstdc++"].iter().any(|name| self.module.starts_with(name))
    }
}

impl Syscall {
    /// Whether it works on a file or a socket, or waits for one.
    pub fn is_io(&self) -> bool {
        self.name.contains("poll") || self.target.is_some() && !self.name.starts_with("wait")
    }
}

impl std::fmt::Display for Syscall {
    /// As `openat(/data/a.tar)`.
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(output, "{}({})", self.name, self.target.as_deref().unwrap_or_default())
    }
}

impl ThreadLook {
    /// Its native frames from its call into a library outwards, without the system's.
    pub fn outer_native(&self) -> impl Iterator<Item = &NativeFrame> {
        let is_call = |frame: &NativeFrame| {
            frame.function.as_ref().zip(self.inside.as_ref()).is_some_and(|(function, call)| function.ends_with(call))
        };
        let call = self.native.iter().rposition(is_call);
        self.native[call.unwrap_or(0)..].iter().filter(|frame| !frame.is_system())
    }

    /// Whether it has had a CPU since an earlier look at it.
    pub fn has_run_since(&self, earlier: &Self) -> bool {
        let usage = |thread: &Self| [thread.cpu_nanos, thread.voluntary_switches, thread.involuntary_switches];
        usage(self) != usage(earlier)
    }

    /// Whether it waits for the kernel itself, as for a file system or a driver. FUSE's waits can be interrupted.
    pub fn is_held_by_kernel(&self) -> bool {
        self.state == RunState::Uninterruptible || self.wait_channel.as_deref() == Some("request_wait_answer")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_from_another_release_is_read_as_far_as_it_is_known() {
        let text = r#"{"at": 7, "state": "hibernating", "gpus": [1], "threads": [{"tid": 9, "mood": "good"}],
                       "members": [{"series": [{"collective": "allreduce", "enqueued": 5},
                                               {"collective": "teleport", "enqueued": 1}]}]}"#;
        let look: Look = serde_json::from_str(text).unwrap();
        assert_eq!((look.at, look.state, look.threads[0].tid), (MonotonicNanos(7), RunState::Unknown, 9));
        assert_eq!(look.members[0].enqueued().collect::<Vec<_>>(), [(Some(CollectiveKind::AllReduce), 5)]);
    }
}
