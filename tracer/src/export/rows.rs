//! The numbers, names and order under which a viewer shows processes and threads.

use foldhash::{HashMap, HashSet};

use super::selection::Selection;
use crate::timeline::{Metadata, Process, ProcessId, Track, TrackId, TrackKind};

/// Made-up pids and tids start here, above any that Linux gives out.
const FIRST_SPARE_ID: i64 = 100_000_000;
/// The room that each track leaves in the order for its lanes.
const LANES_IN_ORDER: usize = 1000;

pub struct ProcessRow {
    pub pid: i64,
    pub name: String,
    pub order: usize,
}

/// One lane of a track: a thread, to a viewer.
pub struct Lane {
    /// Dense from 0, in order of first use.
    pub number: usize,
    pub pid: i64,
    pub tid: i64,
}

pub struct LaneLabel {
    pub name: String,
    pub order: usize,
    pub is_thread: bool,
}

/// Hands out ids that viewers can hold (32 bits), each once.
#[derive(Default)]
struct Ids {
    taken: HashSet<(i64, i64)>,
    spares: i64,
}

impl Ids {
    fn claim(&mut self, scope: i64, wanted: Option<i64>) -> i64 {
        let mut id = wanted.filter(|id| (0..=i32::MAX.into()).contains(id));
        loop {
            match id {
                Some(id) if self.taken.insert((scope, id)) => return id,
                _ => (id, self.spares) = (Some(FIRST_SPARE_ID + self.spares), self.spares + 1),
            }
        }
    }
}

pub struct Rows<'a> {
    meta: &'a Metadata,
    /// Only the selected processes have a row.
    processes: HashMap<ProcessId, ProcessRow>,
    /// The first lane's tid, and the place in the order.
    tracks: HashMap<TrackId, (i64, usize)>,
    tids: Ids,
    lanes: usize,
}

impl<'a> Rows<'a> {
    pub fn new(meta: &'a Metadata, selection: &Selection) -> Self {
        let processes = process_rows(meta, selection);
        let mut selected: Vec<_> =
            (0..).map(TrackId).zip(&meta.tracks).filter(|(_, track)| selection.has(track.process)).collect();
        selected.sort_by_key(|(_, track)| (processes[&track.process].pid, &track.kind));
        let (mut tids, mut tracks) = (Ids::default(), HashMap::default());
        for siblings in selected.chunk_by(|a, b| processes[&a.1.process].pid == processes[&b.1.process].pid) {
            for (order, (id, track)) in siblings.iter().enumerate() {
                tracks.insert(*id, (tids.claim(processes[&track.process].pid, own_tid(meta, track)), order));
            }
        }
        Self { meta, processes, tracks, tids, lanes: 0 }
    }

    pub fn process(&self, process: ProcessId) -> &ProcessRow {
        &self.processes[&process]
    }

    /// Where an imported event already is.
    pub fn own_lane(&self, track: TrackId) -> Lane {
        Lane { number: 0, pid: self.process(self.meta[track].process).pid, tid: self.tracks[&track].0 }
    }

    /// Makes lane `index` of a track. Lane 0 keeps the thread's own id.
    pub fn new_lane(&mut self, track: TrackId, index: usize) -> (Lane, LaneLabel) {
        let (tid, order) = self.tracks[&track];
        let track = &self.meta[track];
        let pid = self.process(track.process).pid;
        let name = track.name.clone().unwrap_or_else(|| match &track.kind {
            TrackKind::Thread(_) => format!("thread {tid}"),
            TrackKind::Stream(stream) => format!("stream {stream}"),
            TrackKind::Named(name) => name.clone(),
        });
        let (tid, name) = match index {
            0 => (tid, name),
            _ => (self.tids.claim(pid, None), format!("{name} (lane {})", index + 1)),
        };
        self.lanes += 1;
        let order = order * LANES_IN_ORDER + index.min(LANES_IN_ORDER - 1);
        (
            Lane { number: self.lanes - 1, pid, tid },
            LaneLabel { name, order, is_thread: index == 0 && track.kind.thread().is_some() },
        )
    }
}

fn own_tid(meta: &Metadata, track: &Track) -> Option<i64> {
    match track.kind {
        // A profiler inside the job knows a thread by its inner id alone.
        TrackKind::Thread(inner) => Some(track.outer_tid.filter(|_| meta.sources.is_empty()).unwrap_or(inner)),
        TrackKind::Stream(stream) => Some(stream),
        TrackKind::Named(_) => None,
    }
}

/// Ranks in order, each followed by its devices and helpers; then the processes of no rank.
fn process_rows(meta: &Metadata, selection: &Selection) -> HashMap<ProcessId, ProcessRow> {
    let mut selected: Vec<_> = (0..).map(ProcessId).zip(&meta.processes).filter(|(id, _)| selection.has(*id)).collect();
    selected.sort_by_key(|&(id, process)| {
        let rank = selection.rank_of(id);
        (rank.is_none(), rank, process.rank.is_none(), process.device, &meta[process.host].name, process.pid)
    });
    let mut pids = Ids::default();
    let row = |(order, (id, process)): (usize, (ProcessId, &Process))| {
        // A profiler inside the job knows its process by the inner id alone.
        let is_profiled = meta.sources.iter().any(|source| source.process == Some(id));
        let pid = pids.claim(0, Some(if is_profiled { process.inner_pid } else { process.pid }));
        (id, ProcessRow { pid, name: process_name(meta, process, selection.rank_of(id), pid), order })
    };
    selected.into_iter().enumerate().map(row).collect()
}

fn process_name(meta: &Metadata, process: &Process, rank: Option<u32>, shown_pid: i64) -> String {
    let moved = shown_pid != process.pid && process.device.is_none() && process.pid > 0;
    let real_pid = if moved { format!("pid {}", process.pid) } else { String::new() };
    let has_no_own_name =
        process.name.is_empty() || process.parent.is_some_and(|parent| meta[parent].name == process.name);
    let own = process.rank.is_some() && process.device.is_none();
    let (title, program) = match rank {
        Some(rank) if own => (format!("rank {rank}"), process.world.as_ref().unwrap_or(&process.name).as_str()),
        // Kineto gives a device the name of its process.
        Some(rank) if let Some(device) = process.device.filter(|_| has_no_own_name) => {
            (format!("rank {rank}: GPU {device}"), "")
        }
        Some(rank) => (format!("rank {rank}: {}", process.name), ""),
        None => (process.name.clone(), ""),
    };
    let details: Vec<_> =
        [program, &meta[process.host].name, &real_pid].into_iter().filter(|detail| !detail.is_empty()).collect();
    if details.is_empty() { title } else { format!("{title} ({})", details.join(", ")) }
}
