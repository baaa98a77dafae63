//! Keeps probes on a changing set of processes. `attach`, `run` and the agent all drive one.
//!
//! No method waits for a target: surveys, looks, and the placing and lifting of probes have threads of their own.

mod bystanders;
pub mod catalog;
pub mod describe;
pub mod destination;
mod following;
mod gate;
pub mod jobs;
pub mod launch;
pub mod listing;
pub mod looks;
mod lulls;
mod network;
mod placer;
pub mod preflight;
pub mod recorder;
pub mod results;
mod samples;
mod settings;
pub mod snapshot;
pub mod stops;
pub mod survey;
mod traced;
pub mod unread;

use std::path::PathBuf;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bystanders::Bystanders;
use catalog::Catalog;
use foldhash::HashMap;
use gate::Gate;
pub use gate::Window;
use looks::Looks;
use placer::Placer;
pub use settings::{Sampling, Settings};
use survey::{FoundFile, Survey, Surveyor};
use traced::Late;
pub use traced::Traced;

use crate::capture::{Attachment, Capture, CaptureError, Closing, Loaded, Totals, clock};
use crate::os::task::Task;
use crate::recording::{ProcessRecord, Record, Sink};
use crate::snapshot::NetworkSampler;
use crate::target::exit::ExitWatch;
use crate::target::family::Family;
use crate::target::maps::MappedFile;
use crate::target::process::{Process, Status};
use crate::target::rewrites;
use crate::target::symbolize::Symbolizer;
use crate::timeline::MonotonicNanos;

/// The default sets are never thinned unless a budget is given, but past this share there is a warning.
const NOTABLE_SHARE: f64 = 0.02;
const SECOND: u64 = 1_000_000_000;
/// For the last names of kernels.
const NAMES_PATIENCE: Duration = Duration::from_secs(5);

/// What was seen of a process that had probes.
pub struct Seen {
    pub pid: u32,
    pub name: String,
    pub sets: String,
    pub events: u64,
    /// The share of its busiest thread's time that the probes took, at most.
    pub overhead: f64,
}

pub struct Session<S> {
    placer: Placer<S>,
    family: Family,
    pub processes: Vec<Traced>,
    bystanders: Bystanders,
    /// Of the processes that have gone.
    pub seen: Vec<Seen>,
    surveyor: Surveyor,
    /// By pid, the gap that will open the probes which a survey finds.
    lateness: HashMap<u32, Late>,
    /// What the samplers have opened, which looks can use too.
    pub symbolizer: Symbolizer,
    network: NetworkSampler,
    naming: Option<Task<Vec<Record>>>,
    ids: u32,
    began: MonotonicNanos,
    polled: MonotonicNanos,
    /// When the clocks were last recorded.
    clocked: MonotonicNanos,
    /// What the unbudgeted probes have cost the busiest process since then.
    unbudgeted_nanos: u64,
    scheduled: MonotonicNanos,
}

impl<S: Sink + 'static> Session<S> {
    /// The sink must have the host's record already.
    pub fn start(
        loaded: Loaded,
        sink: S,
        catalog: Arc<Catalog>,
        family: Family,
        settings: Settings,
    ) -> Result<Self, CaptureError> {
        let capture = Capture::start(loaded, Gate::new(sink, settings.window))?;
        let now = clock::now();
        Ok(Self {
            placer: Placer::new(capture, settings),
            family,
            processes: Vec::new(),
            bystanders: Bystanders::default(),
            seen: Vec::new(),
            surveyor: Surveyor::new(catalog),
            lateness: HashMap::default(),
            symbolizer: Symbolizer::default(),
            network: NetworkSampler::new(),
            naming: None,
            ids: 0,
            began: now,
            polled: now,
            clocked: now,
            unbudgeted_nanos: 0,
            scheduled: now,
        })
    }

    /// Adds a process, or takes in what has changed in one that is there.
    pub fn add(&mut self, survey: Survey) {
        let late = self.lateness.remove(&survey.process.pid);
        let Some(record) = survey.record.clone().filter(|_| !survey.process.has_exited()) else { return };
        for warning in survey.warnings() {
            self.warn(warning);
        }
        for library in &survey.libraries {
            let new = library.file.candidates[0].version;
            self.remove_everywhere(|old| old.file.candidates[0].version.is_rewrite_of(&new));
        }
        self.remove_everywhere(|old| survey.rewritten.iter().any(|file| Arc::ptr_eq(file, &old.file)));
        let known = self.processes.iter().position(|traced| Arc::ptr_eq(&traced.process, &survey.process));
        let index = known.unwrap_or_else(|| {
            self.admit(survey.process.clone(), ProcessRecord { id: self.ids + 1, ..record.clone() })
        });
        let traced = &mut self.processes[index];
        traced.redescribe(record, &self.placer.capture);
        if survey.mapped.is_empty() {
            return;
        }
        // Were the file rewritten and loaded again, these probes would land in the middle of its instructions.
        let is_unloaded =
            |file: &MappedFile| !file.regions.is_empty() && survey.mapped.iter().all(|(inode, _)| *inode != file.inode);
        self.placer.remove(traced, |library| is_unloaded(&library.file.mapped));
        traced.seen.retain(|load| survey.mapped.contains(load));
        traced.seen.extend(survey.seen);
        for library in survey.libraries {
            let version = library.file.candidates[0].version;
            if !traced.libraries.iter().any(|known| known.file.candidates[0].version.is_same_file(&version)) {
                self.placer.add(traced, library, late);
            }
        }
    }

    /// Adds a process under the number in its record. Its probes follow. Returns its index.
    pub fn admit(&mut self, process: Arc<Process>, record: ProcessRecord) -> usize {
        self.ids = self.ids.max(record.id);
        let mut traced = Traced::new(process, record, &self.placer.settings);
        if !self.placer.settings.records_only_probed {
            traced.announce(&self.placer.capture);
        }
        self.processes.push(traced);
        self.processes.len() - 1
    }

    /// Adds a process that is about to run a program, with probes in the files that it will map.
    pub fn add_held(&mut self, process: Arc<Process>, files: &[PathBuf]) {
        let Some(record) = describe::process(self.ids + 1, &process) else { return };
        let index = self.admit(process.clone(), record);
        for library in files.iter().filter_map(|path| FoundFile::unmapped(path, &process, &self.surveyor.catalog)) {
            self.placer.add(&mut self.processes[index], library, None);
        }
    }

    fn remove_everywhere(&mut self, is_gone: impl Fn(&FoundFile) -> bool) {
        for traced in self.processes.iter_mut().filter(|traced| traced.libraries.iter().any(&is_gone)) {
            self.placer.remove(traced, &is_gone);
            traced.code = None;
        }
    }

    /// Whether surveys are being taken or probes placed, so that the next poll should come soon.
    pub fn is_busy(&self) -> bool {
        !self.surveyor.is_idle() || self.processes.iter().flat_map(|it| &it.attachments).any(Attachment::is_placing)
    }

    /// Gets the probes into place before they go live. Says whether they are.
    pub fn settle(&mut self) -> Result<bool, CaptureError> {
        for survey in self.surveyor.ready() {
            self.add(survey);
        }
        self.look_at_statuses();
        self.switch();
        match self.placer.failure.take() {
            Some(failure) => Err(failure),
            None => Ok(!self.is_busy()),
        }
    }

    /// Turns on all the probes placed so far, as nearly at once as can be, and later ones as they come.
    pub fn go_live(&mut self) {
        self.placer.settings.is_live = true;
        self.began = clock::now();
        self.clocked = self.began;
        self.switch();
    }

    pub fn rest(&mut self, is_resting: bool) {
        if let Some(sampling) = &mut self.placer.settings.sampling {
            sampling.is_resting = is_resting;
        }
        self.switch();
    }

    pub fn record(&self, record: Record) {
        self.placer.capture.record(record);
    }

    pub fn record_all(&self, records: Vec<Record>) {
        for record in records {
            self.record(record);
        }
    }

    pub fn warn(&mut self, text: String) {
        self.placer.warn(text);
    }

    /// The warnings since the last call.
    pub fn take_news(&mut self) -> Vec<String> {
        std::mem::take(&mut self.placer.news)
    }

    pub fn totals(&self) -> Totals {
        self.placer.capture.totals()
    }

    pub fn with_gate<T>(&self, act: impl FnOnce(&mut Gate<S>) -> T) -> T {
        self.placer.capture.with_sink(act)
    }

    /// Starts a look at all the recorded processes.
    pub fn look(&mut self, looks: &mut Looks) {
        let pids: Vec<_> = self.processes.iter().map(|traced| traced.process.pid).collect();
        self.look_at_trees(looks, &pids);
    }

    /// Starts a look at the recorded ones among these processes, and at their descendants. Returns the numbers of the
    /// descendants that this puts on record.
    pub fn look_at_trees(&mut self, looks: &mut Looks, roots: &[u32]) -> Vec<u32> {
        let first = self.ids + 1;
        let is_wanted = |pid| roots.contains(&pid) || self.family.ancestors(pid).any(|above| roots.contains(&above));
        let wanted = self.processes.iter().filter(|traced| traced.is_announced && is_wanted(traced.process.pid));
        let known: Vec<_> = wanted.map(|traced| (traced.id, traced.process.clone())).collect();
        let new_id = || {
            self.ids += 1;
            self.ids
        };
        looks.ask(&known, new_id);
        (first..=self.ids).collect()
    }

    /// Keeps to the budget, and follows the processes as they load libraries, start others and exit.
    pub fn poll(&mut self) {
        let now = clock::now();
        let before = std::mem::replace(&mut self.polled, now);
        self.count(now);
        let written = rewrites::take();
        self.remove_everywhere(|library| library.writes.as_ref().is_some_and(|watch| watch.is_among(&written)));
        for survey in self.surveyor.ready() {
            self.add(survey);
        }
        let statuses = self.look_at_statuses();
        self.follow_libraries(&statuses, before, now);
        self.switch();
        self.name_addresses(None);
        self.sample_threads();
        self.sample_network();
        let is_gone = |it: &mut Traced| statuses.get(&it.id).is_none_or(Status::has_exited) && it.process.has_exited();
        let mut gone: Vec<_> = self.processes.extract_if(.., is_gone).collect();
        self.retire(&mut gone);
        // An agent would else keep the files of every job that it has ever seen.
        if !gone.is_empty() && self.placer.settings.sampling.is_some() {
            self.symbolizer.forget_unused();
        }
        for traced in gone.into_iter().filter(|it| it.is_announced) {
            self.record(describe::exit(traced.id, traced.exit.and_then(ExitWatch::finish)));
        }
        for traced in &mut self.processes {
            traced.watch_for_exit();
        }
        self.follow_processes(before);
        self.follow_bystanders(now);
        for warning in self.placer.capture.reap() {
            self.warn(warning);
        }
        self.record_scheduling(now);
    }

    fn record_scheduling(&mut self, now: MonotonicNanos) {
        let period = if self.placer.settings.sampling.is_some() { SECOND } else { SECOND / 4 };
        if now.0 - self.scheduled.0 < period {
            return;
        }
        self.scheduled = now;
        for traced in self.processes.iter().filter(|traced| traced.events > 0) {
            self.record(describe::scheduling(traced.id, &traced.process));
        }
    }

    fn count(&mut self, now: MonotonicNanos) {
        let mut most = 0;
        for traced in &mut self.processes {
            let spent = traced.count(&mut self.placer.capture, &self.placer.settings);
            traced.spend(&spent, now);
            most = most.max(spent.other);
        }
        self.unbudgeted_nanos += most;
        if now.0.saturating_sub(self.clocked.0) >= SECOND {
            self.record(Record::Clock(clock::reading()));
            self.warn_of_overhead(now);
            self.clocked = now;
            self.unbudgeted_nanos = 0;
        }
    }

    fn warn_of_overhead(&mut self, now: MonotonicNanos) {
        // Over a moment, a burst of calls would pass for a steady cost.
        let elapsed = now.0.saturating_sub(self.clocked.0).max(SECOND / 2);
        let share = self.unbudgeted_nanos as f64 / elapsed as f64;
        if share > NOTABLE_SHARE && self.placer.settings.max_overhead.is_none() {
            self.warn(
                "the default probes take more than 2% of a thread's time; --max-overhead holds them to a share".into(),
            );
        }
    }

    /// Notes which processes have a debugger. Returns the statuses, by process.
    fn look_at_statuses(&mut self) -> HashMap<u32, Status> {
        let mut statuses = HashMap::default();
        for traced in &mut self.processes {
            let asked = Instant::now();
            let Some(status) = traced.process.status() else { continue };
            traced.has_debugger = status.has_debugger();
            if !traced.has_debugger {
                traced.undebugged = asked;
            }
            statuses.insert(traced.id, status);
        }
        statuses
    }

    fn switch(&mut self) {
        for traced in &mut self.processes {
            self.placer.switch(traced);
        }
    }

    /// With a deadline, it waits until then for the names that are under way.
    fn name_addresses(&mut self, deadline: Option<Instant>) {
        let named = match (self.naming.take(), deadline) {
            (None, _) => None,
            (Some(task), Some(deadline)) => task.wait_until(deadline),
            (Some(task), None) => match task.poll() {
                Poll::Ready(records) => records,
                Poll::Pending => {
                    self.naming = Some(task);
                    return;
                }
            },
        };
        self.record_all(named.unwrap_or_default());
        let unnamed = self.with_gate(|gate| std::mem::take(&mut gate.unnamed));
        if unnamed.is_empty() {
            return;
        }
        let processes: Vec<_> = self.processes.iter().map(|traced| (traced.id, traced.process.clone())).collect();
        let symbolizer = self.symbolizer.clone();
        self.naming = Some(Task::spawn("names", move || describe::symbols(&symbolizer, &processes, &unnamed)));
    }

    fn retire(&mut self, processes: &mut [Traced]) {
        let now = clock::now();
        self.placer.capture.turn_off(processes.iter_mut().flat_map(|traced| &mut traced.attachments), None);
        for traced in processes.iter_mut().filter(|traced| !traced.sets.is_empty()) {
            self.placer.release(traced, |_| true);
            self.seen.push(Seen {
                pid: traced.process.pid,
                name: traced.record.name.clone(),
                sets: Vec::from_iter(std::mem::take(&mut traced.sets)).join(","),
                events: traced.events,
                overhead: (traced.cost_nanos as f64 / now.0.saturating_sub(self.began.0).max(1) as f64).min(1.0),
            });
        }
        self.stop_sampling_network(processes);
        self.stop_sampling(processes);
    }

    /// Turns every probe off and starts to take it out. The processes stay known, for a last look at them.
    pub fn stop(&mut self) {
        let now = clock::now();
        self.count(now);
        self.warn_of_overhead(now);
        let mut processes = std::mem::take(&mut self.processes);
        self.retire(&mut processes);
        self.processes = processes;
        self.placer.settings.is_live = false;
        // The first call waits for the names that are under way, and the second for the last.
        let deadline = Instant::now() + NAMES_PATIENCE;
        self.name_addresses(Some(deadline));
        self.name_addresses(Some(deadline));
    }

    pub fn finish(self) -> (S, Vec<Seen>, Closing) {
        self.record(Record::Clock(clock::reading()));
        self.record(Record::End {
            time: clock::now(),
            overhead: self.seen.iter().map(|it| it.overhead).reduce(f64::max),
        });
        let (gate, closing) = self.placer.capture.finish();
        (gate.sink, self.seen, closing)
    }
}
