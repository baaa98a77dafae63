//! Stands between the ring and the sink, for the little that cannot wait for the replay: the windows of `--steps` and
//! `--follow-profiler`, what must stay out of a recording, and the addresses that need names.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use crate::libraries::ascend::Trimmer;
use crate::libraries::cuda::STUB;
use crate::libraries::torch::{Cue, Cues};
use crate::probe::{Description, Hit, Value};
use crate::recording::{Record, Sink};
use crate::timeline::MonotonicNanos;

/// When each process is recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Window {
    #[default]
    Always,
    /// From the end of one step, for this many.
    Steps(u64),
    Profiler,
}

#[derive(Default)]
struct Watched {
    is_open: bool,
    /// Step ends seen.
    steps: u64,
    cues: Cues,
    trimmer: Trimmer,
    stubs: HashSet<u64>,
}

struct Attached {
    process: u32,
    description: Arc<Description>,
    is_on: bool,
}

pub struct Screen<S> {
    pub sink: S,
    /// Addresses that are yet to be named, with their processes.
    pub unnamed: Vec<(u32, u64)>,
    /// Profiler windows that have closed, in any process.
    pub windows_closed: u64,
    window: Window,
    /// Most captures need nothing from here.
    is_needed: bool,
    probes: HashMap<u32, Arc<Description>>,
    attachments: BTreeMap<u32, Attached>,
    processes: HashMap<u32, Watched>,
}

impl<S: Sink> Screen<S> {
    pub fn new(sink: S, window: Window) -> Self {
        let (unnamed, probes, attachments, processes) = Default::default();
        Self {
            sink,
            unnamed,
            windows_closed: 0,
            window,
            is_needed: window != Window::Always,
            probes,
            attachments,
            processes,
        }
    }

    /// Whether every process that takes steps has taken those that were asked for.
    pub fn has_all_steps(&self) -> bool {
        let Window::Steps(wanted) = self.window else { return false };
        self.processes.values().map(|it| it.steps).filter(|&steps| steps > 0).min().is_some_and(|steps| steps > wanted)
    }

    pub fn has_open_window(&self) -> bool {
        self.processes.values().any(|watched| watched.is_open)
    }

    fn is_open(&self, process: u32) -> bool {
        self.window == Window::Always || self.processes.get(&process).is_some_and(|watched| watched.is_open)
    }

    fn set_open(&mut self, process: u32, is_open: bool, time: MonotonicNanos) {
        if std::mem::replace(&mut self.processes.entry(process).or_default().is_open, is_open) != is_open {
            for (&attachment, _) in self.attachments.iter().filter(|(_, it)| it.process == process && it.is_on) {
                let (on, off) =
                    (Record::On { attachment, time }, Record::Off { attachment, time, paused: false, cause: None });
                self.sink.record(if is_open { &on } else { &off });
            }
        }
    }

    fn inspect(&mut self, hit: &Hit) {
        let Some(&Attached { process, ref description, .. }) = self.attachments.get(&hit.attachment) else { return };
        let Some(site) = description.sites.get(hit.site as usize) else { return };
        let (watched, mut values) =
            (self.processes.entry(process).or_default(), SmallVec::<[Value; 24]>::from(hit.values));
        let mut cue = None;
        match (&*description.set, hit.values) {
            ("torch", _) => cue = watched.cues.see(site, hit),
            ("acl", _) if site.name.starts_with("Hccl") => watched.trimmer.trim(site, hit, &mut values),
            ("cuda", &[Value::Int(stub), ..]) if site.fields[0] == STUB.name && watched.stubs.insert(stub) => {
                self.unnamed.push((process, stub));
            }
            _ => {}
        }
        watched.steps += u64::from(cue == Some(Cue::StepEnd));
        let steps = watched.steps;
        if (self.window, cue) == (Window::Profiler, Some(Cue::ProfilerStart)) {
            self.set_open(process, true, hit.time);
        }
        let was_open = self.is_open(process);
        if was_open {
            self.sink.hit(&Hit { values: &values, ..*hit });
        }
        match (self.window, cue) {
            (Window::Steps(wanted), Some(Cue::StepEnd)) => self.set_open(process, steps <= wanted, hit.time),
            (Window::Profiler, Some(Cue::ProfilerStop)) if was_open => {
                self.set_open(process, false, hit.time);
                self.windows_closed += 1;
            }
            _ => {}
        }
    }
}

impl<S: Sink> Sink for Screen<S> {
    fn record(&mut self, record: &Record) {
        let about = match *record {
            Record::Probes { id, ref description } => {
                self.is_needed |=
                    description.set == "cuda" || description.sites.iter().any(|site| site.name.starts_with("Hccl"));
                self.probes.insert(id, description.clone());
                None
            }
            Record::Attach { id, process, probes } => {
                let attached = |description: &Arc<Description>| {
                    (id, Attached { process, description: description.clone(), is_on: false })
                };
                self.attachments.extend(self.probes.get(&probes).map(attached));
                None
            }
            Record::On { attachment, .. } | Record::Off { attachment, .. } => {
                self.attachments.get_mut(&attachment).map(|it| {
                    it.is_on = matches!(record, Record::On { .. });
                    it.process
                })
            }
            Record::Loss { attachment, .. } => self.attachments.get(&attachment).map(|it| it.process),
            Record::Gap { process, .. } | Record::Scheduling { process, .. } => Some(process),
            Record::Wait(ref wait) => Some(wait.process),
            Record::Exit { process, .. } => {
                self.attachments.retain(|_, attached| attached.process != process);
                self.processes.remove(&process);
                None
            }
            _ => None,
        };
        if about.is_none_or(|process| self.is_open(process)) {
            self.sink.record(record);
        }
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        if self.is_needed { self.inspect(hit) } else { self.sink.hit(hit) }
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.sink.tick(now);
    }

    fn has_room(&self) -> bool {
        self.sink.has_room()
    }
}
