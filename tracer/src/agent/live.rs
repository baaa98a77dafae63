//! The replay of a capture that goes on for good. What a process held goes when it exits.

use foldhash::HashMap;

use super::harvest::{Harvest, Moment, Subject};
use crate::analysis::facts;
use crate::replay::{CaptureReplay, Settings};
use crate::timeline::MonotonicNanos;

const MAX_WARNINGS: usize = 16;
/// A wall clock that has moved this far from the monotonic one was stepped.
const STEP_NANOS: u64 = 2_000_000;

pub struct Live {
    pub replay: CaptureReplay,
    /// By their numbers in the capture.
    subjects: HashMap<u32, Subject>,
}

impl Live {
    pub fn new() -> Self {
        let replay = CaptureReplay::new(Settings { filter: Some(facts::matters), ..Settings::default() });
        Self { replay, subjects: HashMap::default() }
    }

    /// What each process has done since the last call. Every hit before `drained` has come.
    pub fn harvest(&mut self, drained: MonotonicNanos, clock_error_nanos: Option<u64>) -> Vec<Harvest> {
        let Some(host) = self.replay.host.clone() else { return Vec::new() };
        let notes = &mut self.replay.notes;
        notes.readings.clear();
        notes.warnings.drain(..notes.warnings.len().saturating_sub(MAX_WARNINGS));
        let warnings = notes.warnings.clone();
        let now = drained.max(host.clock.monotonic);
        let moment = Moment { host: &host, clock_error_nanos, time: self.replay.unix(now), warnings: &warnings };

        let mut harvests = Vec::new();
        for mut process in self.replay.take_ended() {
            let mut subject = self.subjects.remove(&process.record.id).unwrap_or_else(|| Subject::new(&host, &process));
            harvests.push(Harvest { has_ended: true, ..subject.harvest(&mut process, &moment) });
        }
        let was_stepped = self.replay.unix(host.clock.monotonic).0.abs_diff(host.clock.wall.0) > STEP_NANOS;
        if was_stepped {
            self.replay.reset_clock(host.clock);
        }
        let time = self.replay.unix(now);
        for (&id, process) in &mut self.replay.processes {
            let subject = self.subjects.entry(id).or_insert_with(|| Subject::new(&host, process));
            harvests.push(subject.harvest(process, &moment));
            if was_stepped || Subject::is_full(process) {
                process.start_afresh(time);
                *subject = Subject::new(&host, process);
            }
        }
        harvests.sort_by_key(|harvest| harvest.state.process.id);
        harvests
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fleet::Note;
    use crate::recording::{Encoder, ProcessRecord, Record, WaitRecord};
    use crate::session::describe;
    use crate::timeline::GapCause;

    fn feed(live: &mut Live, record: Record) {
        let mut encoder = Encoder::default();
        encoder.record(&record);
        live.replay.entries(&encoder.take());
    }

    #[test]
    fn a_failed_spill_is_one_gap_and_later_calls_are_counted() {
        let host = describe::host();
        let start = host.clock.monotonic;
        let at = |nanos| MonotonicNanos(start.0 + nanos);
        let wait =
            |from, to| Record::Wait(WaitRecord { process: 0, tid: 1, function: "f".into(), from, to, is_over: true });
        let mut live = Live::new();
        feed(&mut live, Record::Host(host));
        feed(&mut live, Record::Process(ProcessRecord::default()));

        live.replay.processes.get_mut(&0).unwrap().output.failure =
            Some(std::io::Error::other("the disk is full").into());
        feed(&mut live, wait(at(10), at(20)));
        let failed = live.harvest(at(100), None).remove(0);
        assert!(failed.spill_failure.is_some());
        assert!(matches!(failed.notes[..], [(_, Note::Gap { cause: GapCause::Lost, .. })]));

        feed(&mut live, wait(at(110), at(140)));
        let next = live.harvest(at(200), None).remove(0);
        assert!(next.spill_failure.is_none() && next.notes.is_empty());
        assert_eq!(next.facts.activity.blocked, 30);
    }
}
