//! Snapshots of a session's processes and of their descendants, since the cause of a hang is often a helper.

use std::sync::Arc;
use std::time::Instant;

use super::describe;
use crate::recording::Record;
use crate::snapshot::{Files, Observer};
use crate::target::family::Family;
use crate::target::process::Process;

/// A rank has a few dozen helpers at most.
const MAX_PROCESSES: usize = 1024;

#[derive(Default)]
pub struct Looks {
    files: Files,
    /// Each with its number in the recording.
    observers: Vec<(u32, Observer)>,
}

impl Looks {
    pub fn with_files(files: Files) -> Self {
        Self { files, observers: Vec::new() }
    }

    /// Starts a look at each of these and their descendants. Returns the records for the descendants that are new,
    /// which get their numbers from `new_id`.
    pub fn ask(&mut self, known: &[(u32, Arc<Process>)], mut new_id: impl FnMut() -> u32) -> Vec<Record> {
        let roots: Vec<_> = known.iter().map(|(_, process)| process.pid).collect();
        let is_new = |observers: &[(u32, Observer)], pid| {
            observers.iter().all(|(_, it)| it.process.pid != pid || it.process.has_exited())
        };
        let mut records = Vec::new();
        for (id, process) in known {
            if is_new(&self.observers, process.pid) {
                self.observers.push((*id, Observer::new(process.clone(), &self.files)));
            }
        }
        for pid in Family::now().descendants(&roots).into_iter().take(MAX_PROCESSES) {
            if let Some(process) = is_new(&self.observers, pid).then(|| Process::open(pid).ok()).flatten() {
                let id = new_id();
                records.extend(describe::process(id, &process).map(Record::Process));
                self.observers.push((id, Observer::new(Arc::new(process), &self.files)));
            }
        }
        self.observers.iter_mut().filter(|(_, it)| !it.process.has_exited()).for_each(|(_, observer)| observer.ask());
        records
    }

    /// The looks that are done, without waiting.
    pub fn ready(&mut self) -> Vec<Record> {
        let now = Instant::now();
        self.collect(|observer| observer.take(now))
    }

    pub fn wait(&mut self) -> Vec<Record> {
        let since = Instant::now();
        self.collect(|observer| observer.finish(since))
    }

    pub fn is_idle(&self) -> bool {
        self.observers.iter().all(|(_, observer)| observer.is_idle())
    }

    /// In place of each look that is still owed, one that says so.
    pub fn give_up(&mut self) -> Vec<Record> {
        self.collect(|observer| observer.give_up().into_iter().collect())
    }

    fn collect(&mut self, take: impl Fn(&mut Observer) -> Vec<crate::timeline::snapshot::Look>) -> Vec<Record> {
        let looks = self.observers.iter_mut().flat_map(|(id, observer)| {
            take(observer).into_iter().map(|look| Record::Look { process: *id, look: Box::new(look) })
        });
        looks.collect()
    }
}
