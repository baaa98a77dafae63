//! Takes the samples of one process, and turns them into records.

use std::sync::{Arc, mpsc};

use foldhash::HashSet;

use super::rings::Rings;
use super::timing::{Moment, Timer};
use crate::capture::clock;
use crate::libraries::Gauge;
use crate::recording::{NetworkRecord, Record};
use crate::target::memory::{Memory, Rounds};
use crate::target::process::Process;
use crate::timeline::MonotonicNanos;
use crate::timeline::connections::Connections;

const RECORD_EVERY_NANOS: u64 = 500_000_000;

pub struct Meter {
    /// The process's number in the recording.
    id: u32,
    process: Arc<Process>,
    /// Each message replaces all the gauges.
    found: mpsc::Receiver<Vec<Box<dyn Gauge>>>,
    outbox: mpsc::Sender<Record>,
    members: Vec<Member>,
    rounds: Rounds,
}

struct Member {
    gauge: Box<dyn Gauge>,
    connections: Connections,
    /// It has been read since its gauge came.
    is_known: bool,
    stretch: Option<Stretch>,
}

/// A run of samples with no pause in it.
struct Stretch {
    recorded: MonotonicNanos,
    sampled: MonotonicNanos,
    rings: Rings,
    timer: Timer,
}

impl Meter {
    pub fn new(
        id: u32,
        process: Arc<Process>,
        found: mpsc::Receiver<Vec<Box<dyn Gauge>>>,
        outbox: mpsc::Sender<Record>,
    ) -> Self {
        Self { id, process, found, outbox, members: Vec::new(), rounds: Rounds::default() }
    }

    /// Samples the communicators whose ids are in `crossing`, and adds those that it finds to cross the network. A
    /// rank in the middle of a node cannot tell that by itself. Says whether a step has moved.
    pub fn sample(&mut self, crossing: &mut HashSet<Option<u64>>) -> bool {
        if let Some(gauges) = self.found.try_iter().last() {
            self.replace_gauges(gauges);
        }
        let mut has_moved = false;
        let mut memory = self.rounds.begin(&self.process);
        let now = clock::now();
        for member in &mut self.members {
            has_moved |= member.sample(&mut memory, crossing, now);
            if member.stretch.as_ref().is_some_and(|stretch| now.0 - stretch.recorded.0 >= RECORD_EVERY_NANOS) {
                member.record(self.id, &self.outbox);
            }
        }
        has_moved
    }

    /// Records what it has. The next sample does not follow on from the last.
    pub fn pause(&mut self) {
        for member in &mut self.members {
            member.record(self.id, &self.outbox);
            member.stretch = None;
        }
    }

    fn replace_gauges(&mut self, gauges: Vec<Box<dyn Gauge>>) {
        let mut old = std::mem::take(&mut self.members);
        for gauge in gauges {
            let same = old.iter_mut().find(|member| member.gauge.identity() == gauge.identity());
            let stretch = same.and_then(|member| member.stretch.take());
            self.members.push(Member { gauge, connections: Connections::default(), is_known: false, stretch });
        }
        for member in &mut old {
            member.record(self.id, &self.outbox);
        }
    }
}

impl Member {
    fn sample(&mut self, memory: &mut Memory, crossing: &mut HashSet<Option<u64>>, now: MonotonicNanos) -> bool {
        let identity = self.gauge.identity();
        if std::mem::replace(&mut self.is_known, true) && !crossing.contains(&identity.id) {
            return false;
        }
        if self.gauge.read(memory, &mut self.connections).is_none() {
            return false;
        }
        if !crossing.contains(&identity.id) {
            if !self.connections.crosses_network() {
                return false;
            }
            crossing.insert(identity.id);
        }
        let before = self.stretch.as_ref().map(|stretch| stretch.sampled);
        let new = || Stretch { recorded: now, sampled: now, rings: Rings::default(), timer: Timer::default() };
        let stretch = self.stretch.get_or_insert_with(new);
        stretch.sampled = now;
        stretch.timer.see(identity.rank, &self.connections, before.map(|before| Moment::between(before, now)));
        let has_moved = stretch.rings.see(&self.connections, now.0 - before.unwrap_or(now).0);
        has_moved || self.connections.running().any(|operation| operation.end.is_for_transfers)
    }

    fn record(&mut self, process: u32, outbox: &mpsc::Sender<Record>) {
        let Some(stretch) = self.stretch.as_mut().filter(|stretch| stretch.recorded < stretch.sampled) else { return };
        let identity = self.gauge.identity();
        let record = NetworkRecord {
            process,
            library: identity.library.name.into(),
            address: identity.address,
            id: identity.id,
            rank: identity.rank,
            size: identity.size,
            from: std::mem::replace(&mut stretch.recorded, stretch.sampled),
            to: stretch.sampled,
            watch: std::mem::take(&mut stretch.rings.watch),
            collectives: std::mem::take(&mut stretch.timer.collectives),
            legs: std::mem::take(&mut stretch.timer.legs),
        };
        // Nobody listens once the capture has ended.
        let _ = outbox.send(Record::Network(Box::new(record)));
    }
}
