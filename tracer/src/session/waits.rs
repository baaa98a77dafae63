//! Runs a sampler of waits beside each process that drives a device.

use std::time::{Duration, Instant};

use super::{Session, Traced};
use crate::libraries;
use crate::recording::{Record, Sink};
use crate::snapshot::WaitSampler;

/// A sampler stops at once, unless a stuck process holds it up.
const SAMPLER_PATIENCE: Duration = Duration::from_millis(200);

/// A process is sampled from its first call on, so a launcher or a loader's worker never is.
fn needs_sampler(traced: &Traced) -> bool {
    let has_driver = libraries::drivers().any(|(_, driver)| traced.sets.contains(driver.set));
    traced.waits.is_none() && traced.events > 0 && has_driver && !traced.attachments.is_empty()
}

impl<S: Sink + 'static> Session<S> {
    pub(super) fn sample_waits(&mut self) {
        let mut records = Vec::new();
        for traced in &mut self.processes {
            let callers = std::mem::take(&mut traced.new_callers);
            if self.placer.settings.samples_waits && needs_sampler(traced) {
                traced.waits = Some(WaitSampler::start(traced.id, traced.process.clone(), self.symbolizer.clone()));
            }
            if let Some(waits) = &traced.waits {
                for tid in callers {
                    waits.add_caller(tid);
                }
                records.extend(waits.take());
            }
        }
        for record in records {
            self.record_sampled(record);
        }
    }

    pub(super) fn stop_sampling(&mut self, processes: &mut [Traced]) {
        let samplers = processes.iter_mut().filter_map(|traced| traced.waits.take());
        let last: Vec<_> = samplers.map(WaitSampler::stop).collect();
        let deadline = Instant::now() + SAMPLER_PATIENCE;
        for records in last {
            while let Ok(record) = records.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                self.record_sampled(record);
            }
        }
    }

    pub(super) fn record_sampled(&mut self, record: Record) {
        match record {
            Record::Warning { text } => self.warn(text),
            record => self.record(record),
        }
    }
}
