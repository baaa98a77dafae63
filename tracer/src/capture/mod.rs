//! Loads the programs, places probes, and drains the ring into a sink. It knows no library.

mod attachment;
mod budget;
mod calibration;
pub mod clock;
mod drain;
pub mod health;
pub mod keeper;
mod kernel;
mod links;
pub mod privilege;
pub mod seccomp;
pub mod sys;

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::Poll;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use attachment::{Attachment, News};
pub use budget::Budget;
pub use calibration::Prices;
use calibration::{OWN_PLAN, OWN_SLOT};
use drain::Drain;
pub use drain::{Totals, Usage};
use foldhash::HashMap;
use kernel::{BACKEND_VARIABLE, Plain, Programs};
pub use kernel::{Backend, raise_limits};
use links::Sites;
pub use links::{ProbedFile, Refusal};
use tracer_common::{Cookie, Plan, Slot};

use crate::os::task::Task;
use crate::probe::{Cost, Group};
use crate::recording::{Record, Sink};
use crate::target::files::Version;
use crate::target::process::{Namespace, Process};
use crate::timeline::GapCause;

#[derive(Debug, thiserror::Error)]
pub enum CaptureError {
    #[error("no permission to {step}\n  {}", privilege::advice())]
    Denied { step: &'static str },
    #[error("cannot {step}: {cause}\n  `tracer doctor` says what this host lacks. Linux 5.10 or later is needed.")]
    Kernel { step: &'static str, cause: io::Error },
    #[error("this kernel shows no uprobe events\n  Mount /sys, or use a kernel that has CONFIG_UPROBE_EVENTS.")]
    NoUprobes,
    #[error("{BACKEND_VARIABLE}={0} cannot be had on this kernel\n  Unset it, or set it to `perf`.")]
    Backend(String),
    #[error("more than {0} {1} are in use\n  Trace fewer processes at a time.")]
    TooMany(u32, &'static str),
}

impl CaptureError {
    pub fn at(step: &'static str, cause: io::Error) -> Self {
        if cause.kind() == io::ErrorKind::PermissionDenied {
            Self::Denied { step }
        } else {
            Self::Kernel { step, cause }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub ring_bytes: u32,
    /// How long the ring is left alone while little comes.
    pub idle_wait: Duration,
    /// Places probes that do nothing, to time the traps alone.
    pub empty_programs: bool,
}

/// The loaded programs, before anything is probed.
pub struct Loaded(Programs, kernel::Maps, Options);

impl Loaded {
    pub fn new(options: Options) -> Result<Self, CaptureError> {
        kernel::load(options.ring_bytes).map(|(programs, maps)| Self(programs, maps, options))
    }

    pub fn backend(&self) -> Backend {
        self.0.backend
    }

    pub fn can_probe(&self) -> bool {
        let mut trial = Vec::new();
        let can_probe = calibration::try_one(&self.0, &mut trial).is_ok();
        Task::spawn("close", || links::close(trial));
        can_probe
    }

    /// Probes two functions of the tracer's own.
    pub fn try_probes(&mut self) -> io::Result<Prices> {
        calibration::measure(&self.0, &mut self.1, &mut Vec::new())
    }
}

pub struct Capture<S> {
    programs: Arc<Programs>,
    options: Options,
    drain: Arc<Mutex<Drain<S>>>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    plans: HashMap<Plan, u16>,
    attachments: u32,
    released: Vec<Released>,
}

/// An attachment that has been given up. It keeps its slot until its probes are gone.
struct Released {
    slot: u16,
    file: Version,
    lifting: Task<Option<String>>,
}

/// It is not armed.
fn slot_for(inner_pid: u32, namespace: Namespace) -> Slot {
    let slot = Slot { pid: inner_pid, ..Slot::default() };
    if namespace.is_initial() {
        return slot;
    }
    Slot { namespace_device: namespace.device, namespace_inode: namespace.inode, ..slot }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<S: Sink + 'static> Capture<S> {
    pub fn start(Loaded(programs, mut maps, options): Loaded, sink: S) -> Result<Self, CaptureError> {
        let mut trial = Vec::new();
        let prices = calibration::measure(&programs, &mut maps, &mut trial);
        Task::spawn("close", || links::close(trial));
        let prices = match prices {
            // No probe of a job would fare better.
            Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
                return Err(CaptureError::at("place a probe", cause));
            }
            prices => prices.unwrap_or(Prices::ASSUMED),
        };
        let drain = Arc::new(Mutex::new(Drain { maps, sink, totals: Totals::default(), prices, taps: Vec::new() }));
        let stopping = Arc::new(AtomicBool::new(false));
        let (shared, stop) = (drain.clone(), stopping.clone());
        let thread = thread::Builder::new().name("drain".into()).spawn(move || keep_draining(&shared, &stop, options));
        let thread = thread.map_err(|error| CaptureError::at("start a thread", error))?;
        let programs = Arc::new(programs);
        Ok(Self {
            programs,
            options,
            drain,
            stopping,
            thread,
            plans: HashMap::default(),
            attachments: 0,
            released: Vec::new(),
        })
    }

    pub fn backend(&self) -> Backend {
        self.programs.backend
    }

    pub fn totals(&self) -> Totals {
        lock(&self.drain).totals
    }

    pub fn with_sink<T>(&self, act: impl FnOnce(&mut S) -> T) -> T {
        act(&mut lock(&self.drain).sink)
    }

    pub fn record(&self, record: Record) {
        self.with_sink(|sink| sink.record(&record));
    }

    /// An attachment whose probes are yet to be placed.
    pub fn prepare(
        &mut self,
        process: Arc<Process>,
        file: Arc<ProbedFile>,
        group: Arc<Group>,
    ) -> Result<Attachment, CaptureError> {
        let drain = lock(&self.drain);
        let slot = drain.taps.iter().position(Option::is_none).unwrap_or(drain.taps.len()) as u16;
        drop(drain);
        if u32::from(slot) >= OWN_SLOT {
            return Err(CaptureError::TooMany(OWN_SLOT, "groups of probes"));
        }
        let settings = slot_for(process.inner_pid, process.namespace);
        let mut sites = Sites {
            programs: self.programs.clone(),
            process,
            file,
            at_instructions: Vec::new(),
            at_returns: Vec::new(),
            has_empty_programs: self.options.empty_programs,
            proven: OnceLock::new(),
        };
        for (site, number) in group.sites.iter().zip(0..) {
            let cookie = Cookie { site: number, plan: self.plan(&site.layout.plan)?, slot };
            let sites = if site.cost == Cost::Return { &mut sites.at_returns } else { &mut sites.at_instructions };
            sites.push((site.offset.0, cookie.pack()));
        }
        self.attachments += 1;
        let mut drain = lock(&self.drain);
        let _ = drain.maps.slots.set(slot.into(), Plain(settings), 0);
        drain.open_tap(slot, self.attachments, group.clone(), clock::now());
        Ok(Attachment::new(self.attachments, group, slot, settings, sites))
    }

    /// The kernel keeps one instruction for all probes at an offset of a file, so those of its old content must go first.
    pub fn has_stale_probes(&self, file: &ProbedFile) -> bool {
        let version = file.candidates[0].version;
        self.released.iter().any(|released| released.file.is_same_file(&version) && released.file != version)
    }

    fn plan(&mut self, plan: &Plan) -> Result<u16, CaptureError> {
        if let Some(&known) = self.plans.get(plan) {
            return Ok(known);
        }
        let number = self.plans.len() as u32;
        if number >= OWN_PLAN {
            return Err(CaptureError::TooMany(OWN_PLAN, "capture plans"));
        }
        let stored = lock(&self.drain).maps.plans.set(number, Plain(*plan), 0);
        stored.map_err(|cause| CaptureError::at("store a capture plan", io::Error::other(cause)))?;
        self.plans.insert(*plan, number as u16);
        Ok(number as u16)
    }

    pub fn turn_on(&mut self, attachment: &mut Attachment) {
        let mut drain = lock(&self.drain);
        let _ = drain.maps.slots.set(attachment.slot.into(), Plain(Slot { armed: 1, ..attachment.settings }), 0);
        let time = clock::now();
        drain.restart_tap(attachment.slot, time);
        drain.sink.record(&Record::On { attachment: attachment.id, time });
        attachment.is_on = true;
        attachment.pause = None;
    }

    /// Stops them all at one moment, with every hit before it delivered or counted. With a `pause` they are meant to
    /// come back, and the time until then is a gap with that cause.
    pub fn turn_off<'a>(&mut self, attachments: impl IntoIterator<Item = &'a mut Attachment>, pause: Option<GapCause>) {
        let attachments: Vec<_> = attachments.into_iter().filter(|it| it.is_on || it.pause != pause).collect();
        if attachments.is_empty() {
            return;
        }
        let mut drain = lock(&self.drain);
        for attachment in &attachments {
            let _ = drain.maps.slots.set(attachment.slot.into(), Plain(attachment.settings), 0);
        }
        let time = clock::now();
        // A program that had already seen its slot armed is done long before this.
        thread::sleep(Duration::from_micros(500));
        for attachment in attachments {
            drain.settle(attachment.slot, time, self.options.ring_bytes as usize);
            let cause = pause.filter(|&cause| cause != GapCause::Paused);
            drain.sink.record(&Record::Off { attachment: attachment.id, time, paused: pause.is_some(), cause });
            attachment.is_on = false;
            attachment.pause = pause;
        }
    }

    /// Gives up an attachment that is off. `undebugged` is when its process was last seen with no debugger.
    pub fn release(&mut self, attachment: Attachment, undebugged: Instant) {
        let file = attachment.file().candidates[0].version;
        self.released.push(Released { slot: attachment.slot, file, lifting: attachment.release(undebugged) });
    }

    /// Frees the slots of the attachments whose probes are gone, and returns what the user must be told of them.
    pub fn reap(&mut self) -> Vec<String> {
        let mut warnings = Vec::new();
        self.released.retain(|released| {
            let Poll::Ready(warning) = released.lifting.poll() else { return true };
            warnings.extend(warning.flatten());
            lock(&self.drain).taps[usize::from(released.slot)] = None;
            false
        });
        warnings
    }

    pub fn take_usage(&mut self, attachment: &Attachment) -> Usage {
        let mut drain = lock(&self.drain);
        let (usage, has_lost) = drain.take_usage(attachment.slot);
        if has_lost && drain.sink.has_room() {
            drain.settle(attachment.slot, clock::now(), self.options.ring_bytes as usize);
        }
        usage
    }

    /// Returns the sink at once, while probes may still be closing.
    pub fn finish(self) -> (S, Closing) {
        self.stopping.store(true, Relaxed);
        self.thread.thread().unpark();
        let _ = self.thread.join();
        let drain = Arc::into_inner(self.drain).expect("the only other owner has ended");
        (drain.into_inner().unwrap_or_else(PoisonError::into_inner).sink, Closing(self.released))
    }
}

/// Probes on their way out of their processes. Dropping it waits too, since the tracer's exit would close them blindly.
#[derive(Default)]
pub struct Closing(Vec<Released>);

impl Closing {
    /// Waits until they are gone, or for ten seconds. Returns what the user must be told.
    pub fn wait(&mut self) -> Vec<String> {
        let deadline = Instant::now() + Duration::from_secs(10);
        let mut warnings: Vec<_> = self.0.drain(..).filter_map(|it| it.lifting.wait_until(deadline)?).collect();
        warnings.sort();
        warnings.dedup();
        warnings
    }
}

impl Drop for Closing {
    fn drop(&mut self) {
        self.wait();
    }
}

/// The programs never wake us, since that costs the job more than the rest of a hit. So the wait follows the load.
fn keep_draining<S: Sink>(shared: &Mutex<Drain<S>>, stopping: &AtomicBool, options: Options) {
    const SHORTEST_WAIT: Duration = Duration::from_micros(500);
    const BATCH_BYTES: usize = 1 << 20;
    let (mut wait, ring_bytes) = (SHORTEST_WAIT, options.ring_bytes as usize);
    while !stopping.load(Relaxed) {
        let mut drain = lock(shared);
        let taken = if drain.sink.has_room() { drain.drain(BATCH_BYTES) } else { 0 };
        if let Some(log) = &mut drain.maps.log {
            log.flush();
        }
        drain.sink.tick(clock::now());
        drop(drain);
        wait = match taken {
            BATCH_BYTES.. => SHORTEST_WAIT / 10,
            _ if taken > ring_bytes / 16 => (wait / 4).max(SHORTEST_WAIT),
            _ => (wait * 2).min(options.idle_wait),
        };
        thread::park_timeout(wait);
    }
}
