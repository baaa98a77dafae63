//! Who and what a timeline is about, and how far its evidence goes.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::samples::Site;
use super::snapshot::Snapshot;
use super::unread::Unread;
use super::{CommLibrary, HostClock, Interval, ProbeSet, Texts, UnixNanos};

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub texts: Texts,
    /// The probe sets that this release knows, which the gaps and the observed times name.
    pub sets: &'static [ProbeSet],
    pub hosts: Vec<Host>,
    /// Those of the recordings, by name.
    pub jobs: Vec<Job>,
    /// The labels of the jobs in an agent's history that were left out, since they have ended.
    pub other_jobs: Vec<String>,
    pub processes: Vec<Process>,
    pub tracks: Vec<Track>,
    pub members: Vec<Member>,
    /// Where samples found threads.
    pub sites: Vec<Arc<Site>>,
    pub sources: Vec<super::Source>,
    /// Probe hits delivered.
    pub events: u64,
    /// Probe hits dropped.
    pub lost: u64,
    /// The estimated share of the busiest thread's time that the probes took.
    pub overhead: Option<f64>,
    /// Some collective that should have a `Seq` has none.
    pub has_unnumbered: bool,
    /// Some item may show when a collective was over.
    pub has_completions: bool,
    pub gaps: Vec<Gap>,
    pub warnings: Vec<String>,
    pub snapshots: Vec<Snapshot>,
    /// The first and last moments that any input covers.
    pub extent: Option<Interval>,
    track_ids: HashMap<(ProcessId, TrackKind), TrackId>,
    links: u64,
}

macro_rules! table {
    ($id:ident, $row:ident, $table:ident, $add:ident) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $id(pub u32);

        impl Index<$id> for Metadata {
            type Output = $row;

            fn index(&self, id: $id) -> &$row {
                &self.$table[id.0 as usize]
            }
        }

        impl IndexMut<$id> for Metadata {
            fn index_mut(&mut self, id: $id) -> &mut $row {
                &mut self.$table[id.0 as usize]
            }
        }

        impl Metadata {
            pub fn $add(&mut self, row: $row) -> $id {
                self.$table.push(row);
                $id(self.$table.len() as u32 - 1)
            }
        }
    };
}

table!(HostId, Host, hosts, add_host);
table!(ProcessId, Process, processes, add_process);
table!(TrackId, Track, tracks, add_track);
table!(MemberId, Member, members, add_member);

impl Metadata {
    /// The track of this kind in this process, made on first use.
    pub fn track(&mut self, process: ProcessId, kind: TrackKind) -> TrackId {
        if let Some(&known) = self.track_ids.get(&(process, kind.clone())) {
            return known;
        }
        let id = self.add_track(Track { process, kind: kind.clone(), name: None, outer_tid: None });
        self.track_ids.insert((process, kind), id);
        id
    }

    /// Nearest first.
    pub fn ancestors(&self, process: ProcessId) -> impl Iterator<Item = ProcessId> {
        std::iter::successors(self[process].parent, |&above| self[above].parent).take(self.processes.len())
    }

    /// One that had ended before the other came may be of an earlier run.
    pub fn lived_together(&self, a: ProcessId, b: ProcessId) -> bool {
        let came = |id: ProcessId| self[id].recorded.iter().map(|time| time.from).min();
        let ended_before = |first: ProcessId, second| self[first].exited.is_some_and(|it| Some(it) < came(second));
        !ended_before(a, b) && !ended_before(b, a)
    }

    /// How many ranks the worlds of these processes have together. A world of unknown size counts those that are here.
    pub fn size_of_worlds(&self, processes: impl IntoIterator<Item = ProcessId>) -> Option<u32> {
        let mut worlds: BTreeMap<_, Vec<&Process>> = BTreeMap::new();
        for process in processes.into_iter().map(|id| &self[id]) {
            worlds.entry(&process.world).or_default().push(process);
        }
        let size = |(world, own): (&Option<String>, Vec<&Process>)| {
            own.iter().filter_map(|process| process.world_size).max().or(world.as_ref().map(|_| own.len() as u32))
        };
        worlds.into_iter().filter_map(size).reduce(u32::saturating_add)
    }

    /// The process group of a communicator, if any member knows it.
    pub fn process_group(&self, communicator: &str) -> Option<&ProcessGroup> {
        let mut members = self.members.iter().filter(|member| member.communicator.as_deref() == Some(communicator));
        members.find_map(|member| member.process_group.as_ref())
    }

    /// The jobs that each get a verdict.
    pub fn evident_jobs(&self) -> impl Iterator<Item = &Job> {
        self.jobs.iter().filter(|job| job.is_evident)
    }

    pub fn processes_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = ProcessId> + 'a {
        self.process_ids().filter(|&id| self[id].job.as_ref() == Some(&job.name))
    }

    pub fn process_ids(&self) -> impl Iterator<Item = ProcessId> + use<> {
        (0..self.processes.len() as u32).map(ProcessId)
    }

    pub fn member_ids(&self) -> impl Iterator<Item = MemberId> + use<> {
        (0..self.members.len() as u32).map(MemberId)
    }

    /// An id for the two ends of a new [`super::Link`].
    pub fn new_link(&mut self) -> u64 {
        self.links += 1;
        self.links
    }

    pub fn use_links_up_to(&mut self, last: u64) {
        self.links = self.links.max(last);
    }

    /// No link has an id above this.
    pub fn last_link(&self) -> u64 {
        self.links
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    /// The stretches of time in which any process was observed.
    pub fn windows(&self) -> Vec<Interval> {
        let observed = self.processes.iter().flat_map(|process| &process.observed);
        let mut stretches: Vec<_> = observed.map(|it| Interval::new(it.from, it.to)).collect();
        stretches.sort_unstable();
        let mut windows: Vec<Interval> = Vec::new();
        for stretch in stretches {
            match windows.last_mut() {
                Some(last) if stretch.from <= last.to => last.to = last.to.max(stretch.to),
                _ => windows.push(stretch),
            }
        }
        windows
    }

    /// Moves every time that belongs to a process. The items are the caller's to move, and will set the extent again.
    pub fn shift(&mut self, shift: impl Fn(ProcessId, UnixNanos) -> UnixNanos) {
        let mut covered = Vec::new();
        for (id, process) in (0..).map(ProcessId).zip(&mut self.processes) {
            process.exited = process.exited.map(|time| shift(id, time));
            for observed in &mut process.observed {
                (observed.from, observed.to) = (shift(id, observed.from), shift(id, observed.to));
                covered.extend([observed.from, observed.to]);
            }
        }
        for gap in &mut self.gaps {
            (gap.from, gap.to) = gap.process.map_or((gap.from, gap.to), |id| (shift(id, gap.from), shift(id, gap.to)));
        }
        for snapshot in &mut self.snapshots {
            snapshot.time = shift(snapshot.process, snapshot.time);
            covered.push(snapshot.time);
            for history in snapshot.look.members.iter_mut().filter_map(|member| member.history.as_mut()) {
                history.shift(|time| shift(snapshot.process, time));
            }
        }
        self.extent = None;
        for time in covered {
            self.cover(time, time);
        }
    }

    /// Widens [`Self::extent`] to hold this interval.
    pub fn cover(&mut self, from: UnixNanos, to: UnixNanos) {
        self.extent = Some(Interval::new(from, to).widened(self.extent));
    }
}

#[derive(Clone, Debug, Default)]
pub struct Host {
    /// Empty where an imported trace does not say.
    pub name: String,
    /// Recordings with the same boot id share a monotonic clock.
    pub boot_id: Option<String>,
    pub clock: HostClock,
}

#[derive(Clone, Debug)]
pub struct Job {
    pub name: String,
    /// What its variables call it, which another job's may too. Empty if they give it no name.
    pub label: String,
    /// The processes that may be its ranks, without their launchers and their helpers.
    pub workers: Vec<ProcessId>,
    /// It has a label or a rank. Any other is a process by itself that has loaded a library.
    pub is_evident: bool,
    /// Two of its workers have the same rank, and nothing tells which others each belongs with.
    pub has_rivals: bool,
}

#[derive(Clone, Debug)]
pub struct Process {
    pub host: HostId,
    /// As the tracer saw it, so as the user passed it.
    pub pid: i64,
    /// As the job sees it inside its own pid namespace, so as Kineto and msprof write it.
    pub inner_pid: i64,
    pub name: String,
    /// The process that started this one; for a device, the process that drives it.
    pub parent: Option<ProcessId>,
    /// This row stands for an accelerator, not for a process of the host.
    pub device: Option<i64>,
    /// Clock ticks from boot to its start.
    pub started: u64,
    /// What it has written over its arguments.
    pub title: Option<String>,
    /// The rank in its world. A helper that only inherited a rank's environment has none.
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    /// The name of its world, in a job that has several. Each numbers its ranks from zero.
    pub world: Option<String>,
    /// What it is for, as `stage 1, tensor 0` or `ray::Trainer`. It starts with the name of its world.
    pub role: Option<String>,
    /// The name of its job, which no other job here has. A bystander has none, and so has what started several jobs.
    pub job: Option<String>,
    /// `job`, `slurm_job` and `pod`, where known.
    pub labels: BTreeMap<String, String>,
    /// When each probe set was live. Outside these, the absence of a call means nothing.
    pub observed: Vec<Observed>,
    /// The time that each recording has of it.
    pub recorded: Vec<Interval>,
    /// Its threads were sampled, so the launches that blocked are known too.
    pub is_sampled: bool,
    /// What its probes do not yield. Each look has its own list.
    pub unread: Vec<Unread>,
    /// A profiler's trace of it ends early, so any of its calls and kernels may be missing.
    pub is_cut: bool,
    pub exited: Option<UnixNanos>,
    pub exit_status: Option<ExitStatus>,
}

/// Recordings and agents store this as JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExitStatus {
    Code(i32),
    Signal(i32),
}

impl Process {
    pub fn new(host: HostId, pid: i64, name: impl Into<String>) -> Self {
        Self {
            host,
            pid,
            inner_pid: pid,
            name: name.into(),
            parent: None,
            device: None,
            started: 0,
            title: None,
            rank: None,
            world_size: None,
            world: None,
            role: None,
            job: None,
            labels: BTreeMap::new(),
            observed: Vec::new(),
            recorded: Vec::new(),
            is_sampled: false,
            unread: Vec::new(),
            is_cut: false,
            exited: None,
            exit_status: None,
        }
    }

    pub fn add_unread(&mut self, more: &[Unread]) {
        self.unread.extend_from_slice(more);
        self.unread.sort();
        self.unread.dedup();
    }

    /// Equal on processes that do the same sort of work: those of one world, whose titles differ only in their numbers.
    pub fn sort_of_work(&self) -> (Option<&str>, Option<String>) {
        (self.world.as_deref(), self.title.as_ref().map(|title| title.replace(|it: char| it.is_ascii_digit(), "")))
    }

    /// Whether some of its time is in two recordings.
    pub(super) fn is_recorded_twice(&self) -> bool {
        self.recorded
            .iter()
            .enumerate()
            .any(|(index, one)| self.recorded[..index].iter().any(|other| one.touches(*other)))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Observed {
    pub set: String,
    pub from: UnixNanos,
    pub to: UnixNanos,
}

/// A row of a trace viewer. Its items may overlap without nesting; an exporter then gives them lanes.
#[derive(Clone, Debug)]
pub struct Track {
    pub process: ProcessId,
    pub kind: TrackKind,
    pub name: Option<String>,
    /// A thread's id as the tracer saw it, where that differs from the job's own view.
    pub outer_tid: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TrackKind {
    /// A thread, by its id inside the job's own pid namespace.
    Thread(i64),
    /// A stream of a device.
    Stream(i64),
    /// Anything else, by name: a network channel, a process's counters.
    Named(String),
}

impl TrackKind {
    pub fn thread(&self) -> Option<i64> {
        if let Self::Thread(tid) = *self { Some(tid) } else { None }
    }
}

/// One rank's handle on a communicator.
#[derive(Clone, Debug)]
pub struct Member {
    pub process: ProcessId,
    pub library: &'static CommLibrary,
    /// Equal on all members and different between communicators; `None` where that cannot be had.
    pub communicator: Option<String>,
    pub rank: Option<u32>,
    pub size: Option<u32>,
    /// The device that it runs on, which tells the ranks of one process apart.
    pub device: Option<u32>,
    /// It has made a collective on the timeline, and was not only looked at.
    pub has_calls: bool,
    /// It is known from a profiler's trace, whose kernels may stand for its calls.
    pub is_profiled: bool,
    pub process_group: Option<ProcessGroup>,
    /// It may serve only the transfers between two ranks of that group, so its rank need not be the group's.
    pub may_be_pair: bool,
}

impl Member {
    pub fn new(process: ProcessId, library: &'static CommLibrary, rank: Option<u32>, size: Option<u32>) -> Self {
        Self {
            process,
            library,
            communicator: None,
            rank,
            size,
            device: None,
            has_calls: false,
            is_profiled: false,
            process_group: None,
            may_be_pair: false,
        }
    }

    /// Whether its rank and its size are those of its world.
    pub fn is_default(&self) -> bool {
        let is_described_so = self.process_group.as_ref().is_some_and(|it| it.description == ProcessGroup::DEFAULT);
        is_described_so && !self.may_be_pair && !self.is_outside_worlds()
    }

    /// Whether its group was made from a store, under a name of its maker's choice. Processes of any world may join that.
    pub fn is_outside_worlds(&self) -> bool {
        self.process_group.as_ref().is_some_and(|group| !group.is_named_by_pytorch())
    }
}

/// The PyTorch process group that a communicator serves. Recordings and agents store this as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessGroup {
    /// A number or a hash of the members, which is unique only in its world; or any text that its maker chose.
    pub name: String,
    /// As `default_pg` or `mesh_tp`.
    pub description: String,
}

impl ProcessGroup {
    /// The description of the group that has all the ranks of a world.
    pub const DEFAULT: &str = "default_pg";

    /// `None` for a group that has no name yet, and for bytes that are not text.
    pub fn new(name: &str, description: &str) -> Option<Self> {
        let is_text = |text: &str| text.chars().all(|it| !it.is_control() && it != char::REPLACEMENT_CHARACTER);
        if name.is_empty() || !is_text(name) || !is_text(description) {
            return None;
        }
        Some(Self { name: name.into(), description: description.into() })
    }

    pub fn is_named_by_pytorch(&self) -> bool {
        const HASH_DIGITS: usize = 40;
        let is_hash = self.name.len() == HASH_DIGITS && self.name.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_hash || self.name.bytes().all(|byte| byte.is_ascii_digit())
    }

    /// What a person knows it by. PyTorch describes a group as `undefined` if its maker did not.
    pub fn title(&self) -> &str {
        if matches!(&*self.description, "" | "undefined") { &self.name } else { &self.description }
    }
}

/// An interval in which a process may have made calls that are not on record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gap {
    pub process: Option<ProcessId>,
    /// The probe set concerned, or `None` for all.
    pub set: Option<String>,
    pub from: UnixNanos,
    pub to: UnixNanos,
    pub cause: GapCause,
    /// Probe hits dropped, where the cause is a full ring.
    pub lost: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapCause {
    /// The ring was full.
    Lost,
    /// A library was loaded, and its probes followed.
    LibraryLoaded,
    /// A process started, and its probes followed.
    ProcessStarted,
    /// The probes were off, to keep to the overhead budget or a sampling schedule.
    Paused,
    /// The probes were out, since the process had a debugger.
    Debugger,
    /// The probes could not be placed, since a process or a file system was stuck.
    Blocked,
    /// Part of the recording is damaged or missing.
    Damaged,
    /// A cause that a later release wrote.
    #[serde(other)]
    Unknown,
}
