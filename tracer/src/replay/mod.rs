//! Turns recordings into a timeline: pairs the hits into calls, and hands those to each library's decoder.

mod calls;
mod capture;
pub mod cohort;
mod drift;
mod looks;
mod plugin;
mod ranks;
#[cfg(any(test, feature = "lab"))]
pub mod synthetic;
mod twins;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

pub use capture::{CaptureReplay, look_at};
use cohort::{Census, Choice, NoSuchJob};
pub use drift::Drift;
use foldhash::HashMap;

use crate::libraries::decode::Output;
use crate::recording::{Frames, HostRecord, ProcessRecord, ReadError};
use crate::timeline::sorter::SpillError;
use crate::timeline::{Builder, Host, HostId, Item, Process, ProcessId};

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: ReadError },
    #[error("{} is a recording with no whole frame, so it holds nothing\n  Record again, or copy the file again.", .0.display())]
    Empty(PathBuf),
    #[error(transparent)]
    Job(#[from] NoSuchJob),
    #[error(transparent)]
    Spill(#[from] SpillError),
}

/// What all captures have in common. A host or a process that is in several is there once.
#[derive(Default)]
pub struct World {
    pub output: Output,
    hosts: HashMap<(String, String), HostId>,
    processes: HashMap<(HostId, u32, u64), ProcessId>,
    records: BTreeMap<ProcessId, ProcessRecord>,
}

impl World {
    pub fn host(&mut self, record: &HostRecord) -> HostId {
        let host = Host { name: record.name.clone(), boot_id: Some(record.boot_id.clone()), ..Host::default() };
        let key = (record.name.clone(), record.boot_id.clone());
        *self.hosts.entry(key).or_insert_with(|| self.output.builder.meta.add_host(host))
    }

    pub fn process(&mut self, host: HostId, record: &ProcessRecord) -> ProcessId {
        let meta = &mut self.output.builder.meta;
        let new = || meta.add_process(Process::new(host, record.pid.into(), ""));
        let id = *self.processes.entry((host, record.pid, record.started)).or_insert_with(new);
        let record = self.records.get(&id).into_iter().fold(record.clone(), ProcessRecord::after);
        (meta[id].inner_pid, meta[id].name) = (record.inner_pid.into(), record.name.clone());
        meta[id].labels.clone_from(&record.labels);
        self.records.insert(id, record);
        id
    }

    /// Its rank, by all the evidence so far.
    pub fn rank_of(&mut self, process: ProcessId) -> Option<u32> {
        ranks::assign(&mut self.output.builder.meta, &self.records);
        self.output.builder.meta[process].rank
    }

    /// Works out ranks and communicators from all the evidence so far.
    pub fn conclude(&mut self) -> Drift {
        let Output { builder: Builder { meta, .. }, communicators, .. } = &mut self.output;
        ranks::find_parents(meta, &self.records);
        looks::admit(meta, communicators);
        ranks::assign(meta, &self.records);
        for (&member, evidence) in &communicators.evidence {
            meta[member].process_group.clone_from(&evidence.process_group);
        }
        twins::name(meta, &communicators.evidence);
        Drift::new(meta, &communicators.evidence)
    }
}

/// The timeline so far, and what must still be done to its items.
pub fn load(
    paths: &[PathBuf],
    choice: &Choice,
    filter: Option<fn(&Item) -> bool>,
    tolerate_empty: impl Fn(&Path) -> bool,
) -> Result<(Builder, Drift), ReplayError> {
    let failed = |path: &Path| {
        let path = path.to_owned();
        move |cause: ReadError| ReplayError::Read { path, cause }
    };
    let open = |path: &Path| File::open(path).map_err(ReadError::from).and_then(Frames::new).map_err(failed(path));
    let mut world = World::default();
    world.output.builder.filter = filter;
    // The segments of a capture go in order, however they were named.
    let mut ordered = Vec::new();
    for path in paths {
        match open(path)?.next_frame().map_err(ReadError::from).map_err(failed(path))? {
            Some(first) => ordered.push((first.capture, first.number, path)),
            None if tolerate_empty(path) => world.output.builder.meta.warn(format!("{} holds nothing", path.display())),
            None => return Err(ReplayError::Empty(path.clone())),
        }
    }
    ordered.sort();
    let mut census = Census::default();
    for (_, _, path) in ordered.iter().filter(|_| *choice != Choice::All) {
        let mut frames = open(path)?;
        while frames
            .next_frame()
            .map_err(ReadError::from)
            .map_err(failed(path))?
            .is_some_and(|frame| census.see(&frame, choice))
        {}
    }
    let (left_out, note) = census.left_out(choice)?;
    note.into_iter().for_each(|note| world.output.builder.meta.warn(note));
    let mut captures: BTreeMap<u64, (CaptureReplay, &Path)> = BTreeMap::new();
    for (_, _, path) in ordered {
        let mut frames = open(path)?;
        while let Some(frame) = frames.next_frame().map_err(ReadError::from).map_err(failed(path))? {
            let left_out = left_out.range((frame.capture, 0)..=(frame.capture, u32::MAX)).map(|&(_, process)| process);
            captures
                .entry(frame.capture)
                .or_insert_with(|| (CaptureReplay::without(left_out.collect()), path))
                .0
                .frame(&frame, &mut world);
            world.output.failure.take().map_or(Ok(()), Err)?;
        }
        if frames.skipped > 0 {
            let warning =
                format!("{} is cut or damaged: {} bytes are in no whole frame", path.display(), frames.skipped);
            world.output.builder.meta.warn(warning);
        }
    }
    for (mut capture, path) in captures.into_values() {
        if !capture.finish(&mut world) {
            let warning = format!("{} ends early: the tracer was killed or the file was cut", path.display());
            world.output.builder.meta.warn(warning);
        }
    }
    let drift = world.conclude();
    let meta = &mut world.output.builder.meta;
    if meta.lost > 0 {
        meta.warn(format!("{} probe hits were lost to a full buffer; a larger --buffer-size holds more", meta.lost));
    }
    world.output.failure.take().map_or(Ok((world.output.builder, drift)), |failure| Err(failure.into()))
}
