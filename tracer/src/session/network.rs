//! Has the connections of each rank sampled: all the time, or in an agent's windows.

use super::{Session, Traced};
use crate::libraries::{LIBRARIES, Library};
use crate::recording::Sink;
use crate::target::maps::MappedFile;

/// Its copy of a library whose connections can be sampled.
fn gauged_library(traced: &Traced) -> Option<(&'static Library, &MappedFile)> {
    for library in LIBRARIES.iter().filter(|library| library.has_gauges) {
        for found in &traced.libraries {
            if found.groups.iter().any(|group| group.description.library == library.group_name()) {
                return Some((library, &found.file.mapped));
            }
        }
    }
    None
}

impl<S: Sink + 'static> Session<S> {
    pub(super) fn sample_network(&mut self) {
        let settings = &self.placer.settings;
        if !settings.samples_network {
            return;
        }
        // A process is sampled from its first call on, so a launcher or a loader's worker never is.
        for traced in self.processes.iter().filter(|traced| traced.events > 0) {
            if !self.network.has(traced.id)
                && let Some((library, file)) = gauged_library(traced)
            {
                self.network.add(traced.id, traced.process.clone(), library, file.clone());
            }
        }
        let is_resting = settings.sampling.as_ref().is_some_and(|sampling| sampling.is_resting);
        for record in self.network.poll(settings.is_live && !is_resting) {
            self.record_sampled(record);
        }
    }

    pub(super) fn stop_sampling_network(&mut self, processes: &[Traced]) {
        for traced in processes {
            self.network.remove(traced.id);
        }
        for record in self.network.take() {
            self.record_sampled(record);
        }
    }
}
