//! Hands each record and hit of one capture to the replay of its process. Files and the agent both go through this.

use std::sync::Arc;

use foldhash::HashMap;

use super::process::ProcessReplay;
use crate::probe::{Description, Hit};
use crate::recording::{Decoder, Entry, HostRecord, PluginTrace, ProcessRecord, Record};
use crate::timeline::{ClockReading, HostClock, Item, MonotonicNanos, Store, UnixNanos};

#[derive(Clone)]
pub struct Settings {
    /// With none, each process has its own.
    pub store: Option<Arc<Store>>,
    /// Keeps only the items that this accepts.
    pub filter: Option<fn(&Item) -> bool>,
    /// With no reading yet, the capture's first one counts.
    pub clock: HostClock,
    /// It replays the processes whose number leaves this remainder of `share_count`.
    pub share: u32,
    pub share_count: u32,
    /// The numbers of processes to pass over, in order.
    pub left_out: Vec<u32>,
}

impl Default for Settings {
    fn default() -> Self {
        let clock = HostClock::default();
        Self { store: None, filter: None, clock, share: 0, share_count: 1, left_out: Vec::new() }
    }
}

/// What a capture says of no one process.
#[derive(Default)]
pub struct CaptureNotes {
    pub readings: Vec<ClockReading>,
    pub warnings: Vec<String>,
    pub plugin_traces: Vec<PluginTrace>,
    pub overhead: Option<f64>,
    /// It ended in good order.
    pub has_ended: bool,
}

pub struct CaptureReplay {
    /// With the latest reading of its clocks.
    pub host: Option<HostRecord>,
    pub notes: CaptureNotes,
    /// By their numbers in the capture.
    pub processes: HashMap<u32, ProcessReplay>,
    settings: Settings,
    next_frame: Option<u32>,
    /// The latest moment that is known to be on record.
    latest: UnixNanos,
    /// Frames are missing from here until the next moment on record.
    damaged_since: Option<UnixNanos>,
    descriptions: HashMap<u32, Arc<Description>>,
    /// By attachment, its process.
    owners: HashMap<u32, u32>,
    process_records: u64,
    ended: Vec<ProcessReplay>,
}

impl CaptureReplay {
    pub fn new(settings: Settings) -> Self {
        Self {
            host: None,
            notes: CaptureNotes::default(),
            processes: HashMap::default(),
            settings,
            next_frame: None,
            latest: UnixNanos::default(),
            damaged_since: None,
            descriptions: HashMap::default(),
            owners: HashMap::default(),
            process_records: 0,
            ended: Vec::new(),
        }
    }

    pub fn frame(&mut self, number: u32, content: &[u8]) {
        if self.next_frame.is_some_and(|next| number > next) {
            self.damage();
        }
        self.next_frame = number.checked_add(1);
        self.entries(content);
    }

    pub fn entries(&mut self, content: &[u8]) {
        let mut decoder = Decoder::new(content);
        while let Some(entry) = decoder.next_entry() {
            match entry {
                Entry::Record(record) => self.record(record),
                Entry::Hit(hit) => self.hit(&hit),
                Entry::Garbled => self.damage(),
            }
        }
    }

    /// Nothing more will come of any process.
    pub fn end_all(&mut self) {
        self.owners.clear();
        for (_, mut process) in self.processes.drain() {
            process.end(self.latest);
            self.ended.push(process);
        }
    }

    /// The processes that have ended since the last call.
    pub fn take_ended(&mut self) -> Vec<ProcessReplay> {
        std::mem::take(&mut self.ended)
    }

    pub fn unix(&self, time: MonotonicNanos) -> UnixNanos {
        self.settings.clock.unix(time)
    }

    /// From now on, times go by this reading.
    pub fn reset_clock(&mut self, reading: ClockReading) {
        self.settings.clock = HostClock::default();
        self.settings.clock.add(reading);
        self.latest = reading.wall;
    }

    fn damage(&mut self) {
        for process in self.processes.values_mut() {
            process.cut_all(self.latest);
        }
        if self.host.is_some() {
            self.damaged_since.get_or_insert(self.latest);
        }
        self.notes.warnings.push("part of a recording is missing, and shows as a gap".into());
    }

    /// Notes that the recording has got to this moment.
    #[inline]
    fn reach(&mut self, time: MonotonicNanos) -> UnixNanos {
        let time = self.unix(time);
        self.latest = self.latest.max(time);
        if let Some(from) = self.damaged_since.take() {
            for process in self.processes.values_mut() {
                process.note_damage(from, time.max(from));
            }
        }
        time
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        if self.host.is_none() {
            return;
        }
        let time = self.reach(hit.time);
        if let Some(process) = self.owners.get(&hit.attachment).and_then(|owner| self.processes.get_mut(owner)) {
            process.hit(hit, time);
        }
    }

    /// A record that refers to something unknown is passed over.
    fn record(&mut self, record: Record) {
        if let Some(time) = record.time().filter(|_| self.host.is_some()) {
            self.reach(time);
        }
        match record {
            Record::Host(host) => self.begin(host),
            _ if self.host.is_none() => {}
            Record::Clock(reading) => self.read_clocks(reading),
            Record::Process(process) => self.define(process),
            Record::Probes { id, description } => _ = self.descriptions.entry(id).or_insert(description),
            Record::Attach { id, process, probes } => {
                if let Some(replay) = self.processes.get_mut(&process)
                    && let Some(description) = self.descriptions.get(&probes)
                    && !self.owners.contains_key(&id)
                {
                    replay.attach(id, description.clone());
                    self.owners.insert(id, process);
                }
            }
            Record::Plugin(trace) => self.notes.plugin_traces.push(*trace),
            Record::Warning { text } => self.notes.warnings.push(text),
            Record::Exit { process, time, status } => {
                let time = self.unix(time);
                if let Some(replay) = self.processes.get_mut(&process) {
                    replay.exit(time, status);
                }
                self.end(process);
            }
            Record::Forget { process } => self.end(process),
            Record::End { overhead, .. } => {
                self.notes.overhead = overhead;
                self.notes.has_ended = true;
                self.end_all();
            }
            record => {
                let owner = record.process().or_else(|| self.owners.get(&record.attachment()?).copied());
                if let Some(process) = owner.and_then(|owner| self.processes.get_mut(&owner)) {
                    process.record(record, &self.settings.clock);
                }
            }
        }
    }

    fn begin(&mut self, host: HostRecord) {
        if self.settings.clock.readings.is_empty() {
            self.settings.clock.add(host.clock);
        }
        self.latest = self.latest.max(self.unix(host.clock.monotonic));
        self.notes.readings.push(host.clock);
        self.host = Some(host);
    }

    fn read_clocks(&mut self, reading: ClockReading) {
        self.notes.readings.push(reading);
        if let Some(host) = &mut self.host {
            host.clock = reading;
        }
    }

    fn define(&mut self, record: ProcessRecord) {
        self.process_records += 1;
        let Settings { share, share_count, left_out, store, filter, .. } = &self.settings;
        if record.id % share_count != *share || left_out.binary_search(&record.id).is_ok() {
            return;
        }
        match self.processes.get_mut(&record.id) {
            Some(known) => known.redefine(record),
            None => {
                let id = record.id;
                let replay = ProcessReplay::new(
                    record,
                    self.process_records,
                    self.latest,
                    store.clone().unwrap_or_default(),
                    *filter,
                );
                self.processes.insert(id, replay);
            }
        }
    }

    fn end(&mut self, id: u32) {
        let Some(mut process) = self.processes.remove(&id) else { return };
        self.owners.retain(|_, owner| *owner != id);
        process.end(self.latest);
        self.ended.push(process);
    }
}
