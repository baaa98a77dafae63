//! Replays each process's hits as they come, apart from all others, so that what it held goes when it exits.

use std::collections::BTreeMap;

use super::harvest::{Harvest, Subject};
use crate::probe::Hit;
use crate::recording::{HostRecord, Record, Sink};
use crate::timeline::{ClockReading, MonotonicNanos};

const MAX_WARNINGS: usize = 16;

#[derive(Default)]
pub struct Live {
    host: Option<HostRecord>,
    probes: BTreeMap<u32, Record>,
    /// By attachment, its process.
    owners: foldhash::HashMap<u32, u32>,
    subjects: BTreeMap<u32, Subject>,
    warnings: Vec<String>,
    /// Every hit before this has come.
    drained: MonotonicNanos,
}

impl Live {
    /// What each process has done since the last call.
    pub fn harvest(&mut self, clock_error_nanos: Option<u64>) -> Vec<Harvest> {
        let Some(host) = &self.host else { return Vec::new() };
        let harvests = self
            .subjects
            .values_mut()
            .map(|it| it.harvest(host, clock_error_nanos, self.drained, &self.warnings))
            .collect();
        self.subjects.retain(|_, subject| !subject.has_ended);
        self.owners.retain(|_, process| self.subjects.contains_key(process));
        harvests
    }

    fn route(&mut self, record: &Record) -> Option<()> {
        let process = match *record {
            Record::Host(ref host) => return self.host.replace(host.clone()).map(drop),
            Record::Clock(clock @ ClockReading { monotonic, .. }) => {
                (self.host.as_mut()?.clock, self.drained) = (clock, self.drained.max(monotonic));
                return None;
            }
            Record::Probes { id, .. } => return self.probes.insert(id, record.clone()).map(drop),
            Record::Warning { ref text } => {
                self.warnings.drain(..self.warnings.len().saturating_sub(MAX_WARNINGS));
                self.warnings.push(text.clone());
                return None;
            }
            Record::End { .. } => {
                self.subjects.values_mut().for_each(|subject| subject.record(record));
                return None;
            }
            Record::Process(ref process) => {
                let host = self.host.as_ref()?;
                self.subjects.entry(process.id).or_insert_with(|| Subject::new(host, process, self.drained));
                process.id
            }
            Record::Attach { id, process, probes } => {
                if self.owners.insert(id, process).is_some() {
                    return None;
                }
                self.subjects.get_mut(&process)?.record(self.probes.get(&probes)?);
                process
            }
            Record::On { attachment, .. } | Record::Off { attachment, .. } | Record::Loss { attachment, .. } => {
                *self.owners.get(&attachment)?
            }
            Record::Gap { process, .. } | Record::Scheduling { process, .. } | Record::Look { process, .. } => process,
            Record::Exit { process, .. } | Record::Forget { process } => process,
            _ => return None,
        };
        self.subjects.get_mut(&process).map(|subject| subject.record(record))
    }
}

impl Sink for Live {
    fn record(&mut self, record: &Record) {
        self.route(record);
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        if let Some(subject) = self.owners.get(&hit.attachment).and_then(|process| self.subjects.get_mut(process)) {
            subject.hit(hit);
        }
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.drained = now;
    }
}
