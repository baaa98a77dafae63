//! What each `pid` of msprof's stands for. The numbers have changed between releases, so only names are trusted.

use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::path::Path;

use foldhash::HashMap;
use foldhash::quality::FixedState;
use serde::{Deserialize, Serialize};

use super::owner::Owner;
use crate::import::event::Event;
use crate::timeline::{Host, HostId, Metadata, Process, ProcessId, TrackId, TrackKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The job's own threads, as torch_npu recorded them.
    Job,
    Api,
    Device,
    Communication,
    Other,
}

#[derive(Default)]
struct Row {
    name: String,
    label: String,
    threads: HashMap<String, String>,
    process: Option<ProcessId>,
}

/// One `tid` of one row.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lane(u32);

struct LaneFacts {
    pid: String,
    tid: String,
    thread: Option<i64>,
    /// Of `pid` and `tid`.
    digest: u64,
    track: Option<(TrackId, Role)>,
}

#[derive(Default)]
pub struct Rows {
    rows: BTreeMap<String, Row>,
    lanes: Vec<LaneFacts>,
    lanes_by_digest: HashMap<u64, Lane>,
    owner: Option<ProcessId>,
}

impl Row {
    fn role(&self) -> Role {
        match &*self.name {
            "Python" => Role::Job,
            "CANN" => Role::Api,
            "Ascend Hardware" => Role::Device,
            "HCCL" | "Communication" => Role::Communication,
            _ => Role::Other,
        }
    }

    fn as_process(&self, pid: Option<i64>, owner: ProcessId, meta: &Metadata) -> Process {
        let number = self.label.strip_prefix("NPU").and_then(|number| number.trim().parse().ok());
        let device = (self.role() != Role::Api).then(|| number.or(pid.map(|pid| pid & 31)).unwrap_or(0));
        let name = number.map_or(self.name.clone(), |number| format!("{} (NPU {number})", self.name));
        Process { parent: Some(owner), device, ..Process::new(meta[owner].host, pid.unwrap_or(-1), name) }
    }
}

impl Rows {
    pub fn label(&mut self, event: &Event) {
        let (row, args) = (self.rows.entry(event.pid.label().into()).or_default(), event.args());
        match &*event.name.text() {
            "process_name" => row.name = args.scalar("name").text().into(),
            "process_labels" => row.label = args.scalar("labels").text().into(),
            "thread_name" => _ = row.threads.insert(event.tid.label().into(), args.scalar("name").text().into()),
            _ => {}
        }
    }

    /// The profiled process, as far as the rows' numbers tell: it is a hint, and never the only evidence.
    pub fn host_pid(&self) -> Option<i64> {
        let pid =
            |role| self.rows.iter().find(|(_, row)| row.role() == role).and_then(|(pid, _)| pid.parse::<i64>().ok());
        pid(Role::Job).or(pid(Role::Device).map(|pid| pid >> 10))
    }

    /// Gives the rows to the recorded process that was profiled, or else to a new one. `path` is the timeline's.
    pub fn adopt(&mut self, recorded: Option<ProcessId>, path: &Path, meta: &mut Metadata) -> ProcessId {
        let pid = self.host_pid().unwrap_or(0);
        *self.owner.insert(recorded.unwrap_or_else(|| {
            let Owner { rank, world_size, host } = Owner::of(path);
            let name = host.unwrap_or_default();
            let known = meta.hosts.iter().position(|host| host.name == name).map(|index| HostId(index as u32));
            let host = known.unwrap_or_else(|| meta.add_host(Host { name, ..Host::default() }));
            meta.add_process(Process { rank, world_size, ..Process::new(host, pid, "Python") })
        }))
    }

    pub fn owner(&self) -> ProcessId {
        self.owner.expect("the rows are adopted before they are used")
    }

    pub fn lane(&mut self, event: &Event) -> Lane {
        let pid = event.pid.label();
        let tid = event.tid.label();
        let digest = FixedState::default().hash_one((&pid, &tid));
        *self.lanes_by_digest.entry(digest).or_insert_with(|| {
            let thread = event.tid.int();
            self.lanes.push(LaneFacts { pid: pid.into(), tid: tid.into(), thread, digest, track: None });
            Lane(self.lanes.len() as u32 - 1)
        })
    }

    /// The lane's `tid`, if that is a number.
    pub fn thread(&self, lane: Lane) -> Option<i64> {
        self.lanes[lane.0 as usize].thread
    }

    /// Unlike the lane's number, it does not depend on the order of the events.
    pub fn digest(&self, lane: Lane) -> u64 {
        self.lanes[lane.0 as usize].digest
    }

    /// A row with no name is known by the `category` of its lane's first event.
    pub fn track(&mut self, lane: Lane, category: &str, meta: &mut Metadata) -> (TrackId, Role) {
        let owner = self.owner();
        let lane = &mut self.lanes[lane.0 as usize];
        if let Some(known) = lane.track {
            return known;
        }
        let row = self.rows.entry(lane.pid.clone()).or_default();
        let is_job = row.name.is_empty() && matches!(category, "cpu_op" | "enqueue" | "dequeue" | "python_function");
        let role = if is_job { Role::Job } else { row.role() };
        let process = match row.process {
            Some(known) => known,
            None if role == Role::Job => owner,
            None => meta.add_process(row.as_process(lane.pid.parse().ok(), owner, meta)),
        };
        row.process = Some(process);
        let kind = match (lane.thread, role) {
            (Some(tid), Role::Job | Role::Api) => TrackKind::Thread(tid),
            (Some(stream), _) => TrackKind::Stream(stream),
            (None, _) => TrackKind::Named(lane.tid.clone()),
        };
        let track = meta.track(process, kind);
        if meta[track].name.is_none() {
            meta[track].name = row.threads.get(&lane.tid).cloned();
        }
        *lane.track.insert((track, role))
    }
}
