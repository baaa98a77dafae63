//! Runs a sampler of threads beside each rank: for its stacks, and where it drives a device, for its blocked launches.

use std::time::{Duration, Instant};

use super::{Session, Settings, Traced};
use crate::libraries;
use crate::recording::{Record, Sink};
use crate::snapshot::{Order, ThreadSampler};

/// A sampler stops at once, unless a stuck process holds it up.
const SAMPLER_PATIENCE: Duration = Duration::from_millis(200);
/// How soon new workers are noticed.
const DESCENDANTS_EVERY: Duration = Duration::from_millis(500);

/// A process's sampler, and what that has been told.
pub struct Sampled {
    sampler: ThreadSampler,
    has_waits: bool,
    pub has_stacks: bool,
    told_descendants: Option<Instant>,
}

fn wants_waits(traced: &Traced, settings: &Settings) -> bool {
    settings.samples_waits && libraries::drivers().any(|(_, driver)| traced.sets.contains(driver.set))
}

/// A process is sampled from its first call on. A launcher makes none, and as a rule nor does a loader's worker.
fn needs_sampler(traced: &Traced, settings: &Settings) -> bool {
    let is_wanted = settings.samples_stacks || wants_waits(traced, settings);
    traced.sampled.is_none() && traced.events > 0 && is_wanted && !traced.attachments.is_empty()
}

impl<S: Sink + 'static> Session<S> {
    pub(super) fn sample_threads(&mut self) {
        let mut records = Vec::new();
        let settings = &self.placer.settings;
        let is_resting = settings.sampling.as_ref().is_some_and(|sampling| sampling.is_resting);
        for traced in &mut self.processes {
            let callers = std::mem::take(&mut traced.new_callers);
            if needs_sampler(traced, settings) {
                let sampler = ThreadSampler::start(traced.id, traced.process.clone(), self.symbolizer.clone());
                traced.sampled = Some(Sampled { sampler, has_waits: false, has_stacks: false, told_descendants: None });
            }
            let Some(mut sampled) = traced.sampled.take() else { continue };
            for tid in callers {
                sampled.sampler.tell(Order::AddCaller(tid));
            }
            if !sampled.has_waits && wants_waits(traced, settings) {
                sampled.has_waits = true;
                sampled.sampler.tell(Order::SampleWaits);
            }
            let is_in_window = !is_resting && self.placer.capture.with_sink(|gate| gate.is_open(traced.id));
            let wants_stacks = settings.samples_stacks && is_in_window && traced.can_afford_samples(settings);
            if std::mem::replace(&mut sampled.has_stacks, wants_stacks) != wants_stacks {
                sampled.sampler.tell(Order::SampleStacks(wants_stacks));
            }
            if wants_stacks && sampled.told_descendants.is_none_or(|time| time.elapsed() >= DESCENDANTS_EVERY) {
                sampled.told_descendants = Some(Instant::now());
                sampled.sampler.tell(Order::SetDescendants(self.family.descendants(&[traced.process.pid])));
            }
            records.extend(sampled.sampler.take());
            traced.sampled = Some(sampled);
        }
        for record in records {
            self.record_sampled(record);
        }
    }

    pub(super) fn stop_sampling(&mut self, processes: &mut [Traced]) {
        let all = processes.iter_mut().filter_map(|traced| traced.sampled.take());
        let last: Vec<_> = all.map(|sampled| sampled.sampler.stop()).collect();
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
