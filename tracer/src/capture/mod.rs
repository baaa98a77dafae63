//! Loads the programs, places probes, and drains the ring into a sink. It knows no library.

mod budget;
mod calibration;
pub mod clock;
mod drain;
pub mod health;
mod kernel;
pub mod privilege;
pub mod seccomp;
pub mod sys;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use budget::Budget;
pub use calibration::Prices;
use drain::Drain;
pub use drain::{Totals, Usage};
use foldhash::HashMap;
pub use kernel::Backend;
use kernel::{BACKEND_VARIABLE, Plain, Programs};
use sys::Spot;
use tracer_common::{Cookie, MAX_PLANS, MAX_SLOTS, Plan, Slot};

use crate::probe::{Cost, Group};
use crate::recording::{Record, Sink};
use crate::target::process::{Process, path_of};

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
    fn at(step: &'static str, cause: io::Error) -> Self {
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

    /// Probes two functions of the tracer's own. `None` if the kernel refuses.
    pub fn try_probes(&self) -> Option<Prices> {
        calibration::measure(&self.0, &mut Vec::new())
    }
}

/// One group of probes in one process. Its probes are in place only between [`Capture::place`] and [`Capture::lift`].
pub struct Attachment {
    pub id: u32,
    pub group: Arc<Group>,
    pub is_on: bool,
    file: Arc<File>,
    pid: u32,
    slot: u16,
    settings: Slot,
    links: Vec<OwnedFd>,
    /// Has another owner for each of its links that is still closing.
    lifting: Arc<()>,
}

impl Attachment {
    pub fn is_placed(&self) -> bool {
        !self.links.is_empty()
    }

    /// While its old probes are still there, new ones would double each hit.
    pub fn is_lifting(&self) -> bool {
        Arc::strong_count(&self.lifting) > 1
    }
}

pub struct Capture<S> {
    programs: Programs,
    options: Options,
    drain: Arc<Mutex<Drain<S>>>,
    stopping: Arc<AtomicBool>,
    thread: JoinHandle<()>,
    plans: HashMap<Plan, u16>,
    attachments: u32,
    /// Threads that are closing links, which takes the kernel a grace period each.
    closing: Vec<JoinHandle<()>>,
    /// Given up, and keeping their slots until their probes are gone.
    released: Vec<Attachment>,
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<S: Sink + 'static> Capture<S> {
    pub fn start(Loaded(programs, maps, options): Loaded, sink: S) -> Result<Self, CaptureError> {
        let mut trial = Vec::new();
        let prices = calibration::measure(&programs, &mut trial).unwrap_or(Prices::ASSUMED);
        let drain = Arc::new(Mutex::new(Drain { maps, sink, totals: Totals::default(), prices, taps: Vec::new() }));
        let stopping = Arc::new(AtomicBool::new(false));
        let (shared, stop) = (drain.clone(), stopping.clone());
        let thread = thread::Builder::new().name("drain".into()).spawn(move || keep_draining(&shared, &stop, options));
        let thread = thread.map_err(|error| CaptureError::at("start a thread", error))?;
        let (plans, closing, released) = Default::default();
        let mut capture = Self { programs, options, drain, stopping, thread, plans, attachments: 0, closing, released };
        capture.close(trial, &Arc::default());
        Ok(capture)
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

    pub fn prepare(
        &mut self,
        process: &Process,
        file: Arc<File>,
        group: Arc<Group>,
    ) -> Result<Attachment, CaptureError> {
        let mut drain = lock(&self.drain);
        for gone in self.released.extract_if(.., |attachment| !attachment.is_lifting()) {
            drain.taps[usize::from(gone.slot)] = None;
        }
        let slot = drain.taps.iter().position(Option::is_none).unwrap_or(drain.taps.len());
        if slot >= MAX_SLOTS as usize {
            return Err(CaptureError::TooMany(MAX_SLOTS, "groups of probes"));
        }
        self.attachments += 1;
        let (id, slot, namespace) = (self.attachments, slot as u16, process.namespace);
        drain.open_tap(slot, id, group.clone(), clock::now());
        let settings = match namespace.is_initial() {
            true => Slot::default(),
            false => Slot { namespace_device: namespace.device, namespace_inode: namespace.inode, armed: 0 },
        };
        let (links, lifting) = Default::default();
        Ok(Attachment { id, group, is_on: false, file, pid: process.pid, slot, settings, links, lifting })
    }

    /// Puts the probes in place. They yield nothing until [`Self::turn_on`].
    pub fn place(&mut self, attachment: &mut Attachment) -> Result<(), CaptureError> {
        let mut sites = [Vec::new(), Vec::new()];
        for (site, number) in attachment.group.sites.iter().zip(0..) {
            let cookie = Cookie { site: number, plan: self.plan(&site.layout.plan)?, slot: attachment.slot };
            sites[usize::from(site.cost == Cost::Return)].push((site.offset.0, cookie.pack()));
        }
        let (path, pid) = (path_of(&*attachment.file), attachment.pid);
        let placed = [false, true].into_iter().zip(&sites).try_for_each(|(on_return, sites)| {
            let spot = Spot { path: &path, pid, on_return };
            self.programs.link(spot, sites, self.options.empty_programs, &mut attachment.links)
        });
        placed.map_err(|error| {
            self.lift(attachment);
            CaptureError::at("place a probe", error)
        })
    }

    fn plan(&mut self, plan: &Plan) -> Result<u16, CaptureError> {
        if let Some(&known) = self.plans.get(plan) {
            return Ok(known);
        }
        let number = self.plans.len() as u32;
        let stored = lock(&self.drain).maps.plans.set(number, Plain(*plan), 0);
        stored.map_err(|_| CaptureError::TooMany(MAX_PLANS, "capture plans"))?;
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
    }

    /// Turns them all off at one moment, with every hit before it delivered or counted.
    pub fn turn_off<'a>(&mut self, attachments: impl IntoIterator<Item = &'a mut Attachment>, paused: bool) {
        let attachments: Vec<_> = attachments.into_iter().filter(|attachment| attachment.is_on).collect();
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
            drain.sink.record(&Record::Off { attachment: attachment.id, time, paused });
            attachment.is_on = false;
        }
    }

    /// Starts to take the probes out of the process, and does not wait.
    pub fn lift(&mut self, attachment: &mut Attachment) {
        self.close(std::mem::take(&mut attachment.links), &attachment.lifting);
    }

    /// Gives up an attachment that is off.
    pub fn release(&mut self, mut attachment: Attachment) {
        self.lift(&mut attachment);
        self.released.push(attachment);
    }

    /// Takes the breakpoints out of the children that the process has forked: a link that closes sweeps its sites.
    pub fn sweep_children(&mut self, attachment: &Attachment) {
        if self.backend() == Backend::Multi && attachment.is_placed() {
            let sites = attachment.group.sites.iter().filter(|site| site.cost != Cost::Return);
            let sites: Vec<_> = sites.map(|site| (site.offset.0, 0)).collect();
            let spot = Spot { path: &path_of(&*attachment.file), pid: attachment.pid, on_return: false };
            let mut links = Vec::new();
            let _ = self.programs.link(spot, &sites, true, &mut links);
            self.close(links, &Arc::default());
        }
    }

    pub fn take_usage(&mut self, attachment: &Attachment) -> Usage {
        let mut drain = lock(&self.drain);
        let (usage, has_lost) = drain.take_usage(attachment.slot);
        if has_lost && drain.sink.has_room() {
            drain.settle(attachment.slot, clock::now(), self.options.ring_bytes as usize);
        }
        usage
    }

    /// Closes links side by side, so that they share their grace periods.
    fn close(&mut self, links: Vec<OwnedFd>, token: &Arc<()>) {
        self.closing.retain(|thread| !thread.is_finished());
        // A link whose thread cannot start is closed here, as the closure drops.
        let close = |held: (OwnedFd, Arc<()>)| thread::Builder::new().stack_size(64 << 10).spawn(|| drop(held)).ok();
        self.closing.extend(links.into_iter().map(|link| (link, token.clone())).filter_map(close));
    }

    /// Returns the sink at once, while probes may still be closing.
    pub fn finish(self) -> (S, Closing) {
        self.stopping.store(true, Relaxed);
        self.thread.thread().unpark();
        let _ = self.thread.join();
        let drain = Arc::into_inner(self.drain).expect("the only other owner has ended");
        (drain.into_inner().unwrap_or_else(PoisonError::into_inner).sink, Closing(self.closing))
    }
}

/// Probes on their way out of their processes. Dropping it waits until they are gone.
pub struct Closing(Vec<JoinHandle<()>>);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| _ = thread.join());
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
        drain.maps.log.iter_mut().for_each(|log| log.flush());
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
