//! Keeps probes on a changing set of processes. `attach`, `run` and the agent all drive one.

pub mod catalog;
pub mod describe;
pub mod destination;
pub mod launch;
pub mod looks;
mod placer;
pub mod preflight;
pub mod recorder;
mod screen;
pub mod still;
mod traced;

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use catalog::Catalog;
use looks::Looks;
use placer::{Lateness, Placer};
use screen::Screen;
pub use screen::Window;
pub use traced::Traced;

use crate::capture::{Attachment, Capture, CaptureError, Closing, Loaded, Totals, clock};
use crate::libraries::cuda;
use crate::recording::{HostRecord, Record, Sink};
use crate::snapshot::{Files, WaitSampler};
use crate::target::family::Family;
use crate::target::process::Process;
use crate::target::selection::Selector;
use crate::target::symbolize::Symbolizer;
use crate::timeline::{GapCause, MonotonicNanos};

/// The share of a thread's time that the hot sets get when no budget is given.
const HOT_SHARE: f64 = 0.1;
/// The default sets are never thinned unless a budget is given, but past this share there is a warning.
const NOTABLE_SHARE: f64 = 0.02;
const SECOND: u64 = 1_000_000_000;
/// A library can replace another of its own size, which nothing cheap shows.
const RESCAN_NANOS: u64 = 10 * SECOND;
/// A sampler stops at once, unless a stuck process holds it up.
const SAMPLER_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The share of a thread's time that all probes together may take.
    pub max_overhead: Option<f64>,
    pub window: Window,
    /// Processes that appear and belong to one of these are added.
    pub follow: Vec<Selector>,
    /// Record only the processes that have probes.
    pub is_picky: bool,
    pub sampling: Option<Sampling>,
    /// Sample the threads that use a device, for the waits that are too many to probe.
    pub samples_waits: bool,
    /// The probes have been turned on.
    pub is_live: bool,
}

/// Sets that run only now and then, on what the others leave of the budget.
#[derive(Clone, Debug)]
pub struct Sampling {
    pub sets: Vec<&'static str>,
    pub period: Duration,
    pub is_resting: bool,
}

impl Settings {
    fn share(&self) -> Option<f64> {
        Some(self.max_overhead.unwrap_or(HOT_SHARE)).filter(|&share| share < 1.0)
    }

    /// Whether it is among the first to give way.
    fn budgets(&self, attachment: &Attachment) -> bool {
        match &self.sampling {
            Some(sampling) => sampling.sets.contains(&&*attachment.group.description.set),
            None => self.max_overhead.is_some() || traced::is_hot(attachment),
        }
    }
}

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
    /// Of the processes that have gone.
    pub seen: Vec<Seen>,
    symbolizer: Symbolizer,
    /// What the samplers have opened, which looks can use too.
    pub files: Files,
    ids: u32,
    began: MonotonicNanos,
    polled: MonotonicNanos,
    /// When the clocks were last recorded, and what the unbudgeted probes have cost the busiest process since.
    second: (MonotonicNanos, u64),
    scheduled: MonotonicNanos,
}

impl<S: Sink + 'static> Session<S> {
    pub fn start(
        loaded: Loaded,
        sink: S,
        host: HostRecord,
        catalog: Catalog,
        family: Family,
        settings: Settings,
    ) -> Result<Self, CaptureError> {
        let capture = Capture::start(loaded, Screen::new(sink, settings.window))?;
        capture.record(Record::Host(host));
        let (now, (processes, seen, symbolizer)) = (clock::now(), Default::default());
        let placer = Placer::new(capture, catalog, settings);
        Ok(Self {
            placer,
            family,
            processes,
            seen,
            symbolizer,
            files: Files::default(),
            ids: 0,
            began: now,
            polled: now,
            second: (now, 0),
            scheduled: now,
        })
    }

    pub fn add(&mut self, process: Process) -> Result<(), CaptureError> {
        self.admit(process, |placer, traced| placer.scan(traced, None))
    }

    /// Adds a process that is about to run a program, with probes in the files that it will map.
    pub fn add_held(&mut self, process: Process, files: Vec<(File, &Path)>) -> Result<(), CaptureError> {
        self.admit(process, |placer, traced| {
            let return_probes = catalog::allows_return_probes(&traced.process);
            files.into_iter().try_for_each(|(file, path)| {
                let groups = placer.catalog.groups(&file, path, return_probes);
                placer.probe_file(traced, file, &groups)
            })
        })
    }

    fn admit(
        &mut self,
        process: Process,
        probe: impl FnOnce(&mut Placer<S>, &mut Traced) -> Result<(), CaptureError>,
    ) -> Result<(), CaptureError> {
        self.ids += 1;
        let Some(mut traced) = Traced::new(self.ids, process, &self.placer.settings) else { return Ok(()) };
        if !self.placer.settings.is_picky {
            traced.announce(&self.placer.capture);
        }
        let outcome = probe(&mut self.placer, &mut traced);
        self.processes.push(traced);
        outcome
    }

    /// Turns on all the probes placed so far, as nearly at once as can be, and later ones as they come.
    pub fn go_live(&mut self) {
        (self.placer.settings.is_live, self.began) = (true, clock::now());
        self.second.0 = self.began;
        self.switch();
    }

    pub fn rest(&mut self, is_resting: bool) {
        self.placer.settings.sampling.iter_mut().for_each(|sampling| sampling.is_resting = is_resting);
        self.switch();
    }

    pub fn record(&self, record: Record) {
        self.placer.capture.record(record);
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

    pub fn with_screen<T>(&self, act: impl FnOnce(&mut Screen<S>) -> T) -> T {
        self.placer.capture.with_sink(act)
    }

    /// Starts a look at the recorded processes that are wanted. Returns the numbers of the descendants that this
    /// puts on record.
    pub fn look(&mut self, looks: &mut Looks, is_wanted: impl Fn(&Traced) -> bool) -> Vec<u32> {
        let first = self.ids + 1;
        let wanted = self.processes.iter().filter(|traced| traced.is_announced && is_wanted(traced));
        let known: Vec<_> = wanted.map(|traced| (traced.id, traced.process.clone())).collect();
        let new_id = || {
            self.ids += 1;
            self.ids
        };
        looks.ask(&known, new_id).into_iter().for_each(|record| self.record(record));
        (first..=self.ids).collect()
    }

    /// Keeps to the budget, and follows the processes as they load libraries, start others and exit.
    pub fn poll(&mut self) {
        let (before, now) = (self.polled, clock::now());
        self.polled = now;
        self.count(now);
        self.switch();
        self.name_addresses();
        self.sample_waits();
        let mut gone: Vec<_> = self.processes.extract_if(.., |traced| traced.process.has_exited()).collect();
        self.retire(&mut gone);
        gone.iter().filter(|it| it.is_announced).for_each(|it| self.record(Record::Exit { process: it.id, time: now }));
        self.follow_libraries(now);
        self.follow_processes(before);
        if now.0 - self.scheduled.0 >= if self.placer.settings.sampling.is_some() { SECOND } else { SECOND / 4 } {
            self.scheduled = now;
            let probed = self.processes.iter().filter(|traced| traced.events > 0);
            probed.for_each(|traced| self.record(describe::scheduling(traced.id, &traced.process)));
        }
    }

    fn count(&mut self, now: MonotonicNanos) {
        let mut most = 0;
        for traced in &mut self.processes {
            let spent = traced.count(&mut self.placer.capture, &self.placer.settings);
            traced.spend(&spent, now);
            most = most.max(spent.other);
        }
        self.second.1 += most;
        let (since, spent) = self.second;
        if now.0.saturating_sub(since.0) >= SECOND {
            self.second = (now, 0);
            self.record(Record::Clock(clock::reading()));
            self.judge(spent as f64 / (now.0 - since.0) as f64);
        }
    }

    fn judge(&mut self, share: f64) {
        if share > NOTABLE_SHARE && self.placer.settings.max_overhead.is_none() {
            self.warn(
                "the default probes take more than 2% of a thread's time; --max-overhead holds them to a share".into(),
            );
        }
    }

    /// Puts each attachment in the state that the budget and the schedule want.
    fn switch(&mut self) {
        let Placer { capture, settings, .. } = &mut self.placer;
        let mut warnings = Vec::new();
        for traced in self.processes.iter_mut().filter(|_| settings.is_live) {
            let mut attachments = std::mem::take(&mut traced.attachments);
            let (wanted, mut unwanted): (Vec<_>, Vec<_>) =
                attachments.iter_mut().partition(|it| traced.may_run(it, settings));
            if unwanted.iter().any(|it| it.is_on && traced.is_over_budget(it, settings)) {
                let share = settings.share().unwrap_or(1.0) * 100.0;
                let option = if settings.sampling.is_some() { "max_overhead" } else { "--max-overhead" };
                warnings.push(format!(
                    "probes were paused at times, to keep their overhead to {share}% of a thread's time, and each pause \
                     is a gap; {option} sets that budget"
                ));
            }
            capture.turn_off(unwanted.iter_mut().map(|it| &mut **it), true);
            unwanted.into_iter().filter(|it| it.is_placed()).for_each(|attachment| capture.lift(attachment));
            for attachment in wanted.into_iter().filter(|it| !it.is_on && !it.is_lifting()) {
                match if attachment.is_placed() { Ok(()) } else { capture.place(attachment) } {
                    Ok(()) => capture.turn_on(attachment),
                    Err(error) => warnings.extend((!traced.process.has_exited()).then(|| error.to_string())),
                }
            }
            traced.attachments = attachments;
        }
        warnings.into_iter().for_each(|warning| self.warn(warning));
    }

    fn name_addresses(&mut self) {
        for (process, address) in self.with_screen(|screen| std::mem::take(&mut screen.unnamed)) {
            let traced = self.processes.iter().find(|traced| traced.id == process);
            let name = traced.and_then(|traced| self.symbolizer.name(&traced.process, address)).unwrap_or_default();
            self.record(Record::Symbol { process, address, name });
        }
    }

    /// A process is sampled from its first call on, so a launcher or a loader's worker never is.
    fn sample_waits(&mut self) {
        let mut records = Vec::new();
        for traced in &mut self.processes {
            let callers = std::mem::take(&mut traced.new_callers);
            let is_due = self.placer.settings.samples_waits && traced.events > 0 && traced.waits.is_none();
            if is_due && traced.sets().contains(&cuda::WAITS) {
                traced.waits = Some(WaitSampler::start(traced.id, traced.process.clone(), self.files.clone()));
            }
            if let Some(waits) = &traced.waits {
                callers.into_iter().for_each(|tid| waits.add_caller(tid));
                records.extend(waits.take());
            }
        }
        records.into_iter().for_each(|record| self.record_sampled(record));
    }

    fn stop_sampling(&mut self, processes: &mut [Traced]) {
        let last: Vec<_> =
            processes.iter_mut().filter_map(|traced| traced.waits.take()).map(WaitSampler::stop).collect();
        let deadline = Instant::now() + SAMPLER_PATIENCE;
        for records in last {
            while let Ok(record) = records.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                self.record_sampled(record);
            }
        }
    }

    fn record_sampled(&mut self, record: Record) {
        match record {
            Record::Warning { text } => self.warn(text),
            record => self.record(record),
        }
    }

    fn follow_libraries(&mut self, now: MonotonicNanos) {
        for traced in &mut self.processes {
            // Reading the maps takes a lock that the job needs, and this does not.
            let code = traced.process.status().and_then(|status| status.number("VmLib").zip(status.number("VmExe")));
            let (before, since) = std::mem::replace(&mut traced.code, (code, now));
            if code != before || now.0.saturating_sub(traced.scanned_at.0) >= RESCAN_NANOS {
                let since = if code == before { traced.scanned_at } else { since };
                traced.scanned_at = now;
                traced.redescribe(&self.placer.capture);
                if let Err(error) = self.placer.scan(traced, Some((since, GapCause::LibraryLoaded))) {
                    self.placer.warn(format!("process {}: {error}", traced.process.pid));
                }
            }
        }
    }

    fn follow_processes(&mut self, since: MonotonicNanos) {
        let mut parents = Vec::new();
        for pid in self.family.refresh() {
            parents.extend(self.family.ancestors(pid));
            let is_followed = self.placer.settings.follow.iter().any(|selector| selector.holds(pid, &self.family));
            if is_followed && self.processes.iter().all(|traced| traced.process.pid != pid) {
                self.add_late(pid, Some((since, GapCause::ProcessStarted)));
            }
        }
        // A forked child has its parent's breakpoints, and would pay for each hit.
        for traced in self.processes.iter().filter(|traced| parents.contains(&traced.process.pid)) {
            traced.attachments.iter().for_each(|attachment| self.placer.capture.sweep_children(attachment));
        }
    }

    /// Adds the processes that belong to the followed selectors now, as after a move between cgroups.
    pub fn rediscover(&mut self) {
        for pid in self.family.pids() {
            let is_new = self.processes.iter().all(|traced| traced.process.pid != pid);
            if is_new && self.placer.settings.follow.iter().any(|selector| selector.holds(pid, &self.family)) {
                self.add_late(pid, None);
            }
        }
    }

    fn add_late(&mut self, pid: u32, late: Lateness) {
        let Ok(process) = Process::open(pid) else { return };
        if let Err(error) = self.admit(process, |placer, traced| placer.scan(traced, late)) {
            self.warn(format!("process {pid}: {error}"));
        }
    }

    fn retire(&mut self, processes: &mut [Traced]) {
        self.stop_sampling(processes);
        let (Placer { capture, settings, .. }, now) = (&mut self.placer, clock::now());
        let attachments = processes.iter_mut().flat_map(|traced| &mut traced.attachments);
        let (on, paused): (Vec<_>, Vec<_>) = attachments.partition(|attachment| attachment.is_on);
        paused.iter().for_each(|it| capture.record(Record::Off { attachment: it.id, time: now, paused: false }));
        capture.turn_off(on, false);
        for traced in processes.iter_mut().filter(|traced| !traced.attachments.is_empty()) {
            traced.count(capture, settings);
            let overhead = (traced.cost_nanos as f64 / now.0.saturating_sub(self.began.0).max(1) as f64).min(1.0);
            let (pid, name, sets) = (traced.process.pid, traced.record.name.clone(), traced.sets().join(","));
            self.seen.push(Seen { pid, name, sets, events: traced.events, overhead });
            traced.attachments.drain(..).for_each(|attachment| capture.release(attachment));
        }
    }

    /// Turns every probe off and starts to take it out. The processes stay known, for a last look at them.
    pub fn stop(&mut self) {
        let now = clock::now();
        self.count(now);
        self.judge(self.second.1 as f64 / now.0.saturating_sub(self.second.0.0).max(SECOND / 2) as f64);
        self.name_addresses();
        let mut processes = std::mem::take(&mut self.processes);
        self.retire(&mut processes);
        (self.processes, self.placer.settings.is_live) = (processes, false);
    }

    pub fn finish(self) -> (S, Vec<Seen>, Closing) {
        self.record(Record::Clock(clock::reading()));
        self.record(Record::End {
            time: clock::now(),
            overhead: self.seen.iter().map(|it| it.overhead).reduce(f64::max),
        });
        let (screen, closing) = self.placer.capture.finish();
        (screen.sink, self.seen, closing)
    }
}
