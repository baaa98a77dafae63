//! What each `pid` of msprof's stands for. The numbers have changed between releases, so only names are trusted.

use std::collections::BTreeMap;
use std::path::Path;

use foldhash::HashMap;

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

#[derive(Default)]
pub struct Rows {
    rows: BTreeMap<String, Row>,
    tracks: HashMap<(i64, i64), (TrackId, Role)>,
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

    pub fn track(&mut self, event: &Event, meta: &mut Metadata) -> (TrackId, Role) {
        let key = event.pid.int().zip(event.tid.int());
        if let Some(known) = key.and_then(|key| self.tracks.get(&key)) {
            return *known;
        }
        let (owner, tid) = (self.owner(), event.tid.label());
        let row = self.rows.entry(event.pid.label().into()).or_default();
        let is_job =
            row.name.is_empty() && matches!(&*event.cat.text(), "cpu_op" | "enqueue" | "dequeue" | "python_function");
        let role = if is_job { Role::Job } else { row.role() };
        let process = *row.process.get_or_insert_with(|| {
            let number = row.label.strip_prefix("NPU").and_then(|number| number.trim().parse().ok());
            let device =
                (role != Role::Api).then(|| number.or(event.pid.int::<i64>().map(|pid| pid & 31)).unwrap_or(0));
            let name = number.map_or(row.name.clone(), |number| format!("{} (NPU {number})", row.name));
            let new = Process {
                parent: Some(owner),
                device,
                ..Process::new(meta[owner].host, event.pid.int().unwrap_or(-1), name)
            };
            if role == Role::Job { owner } else { meta.add_process(new) }
        });
        let kind = match (tid.parse(), role) {
            (Ok(tid), Role::Job | Role::Api) => TrackKind::Thread(tid),
            (Ok(stream), _) => TrackKind::Stream(stream),
            (Err(_), _) => TrackKind::Named(tid.to_string()),
        };
        let track = meta.track(process, kind);
        meta[track].name = meta[track].name.take().or_else(|| row.threads.get(&*tid).cloned());
        self.tracks.extend(key.map(|key| (key, (track, role))));
        (track, role)
    }
}
