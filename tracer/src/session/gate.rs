//! Stands between the ring and the sink, for the little that cannot wait for the replay: the windows of `--steps` and
//! `--follow-profiler`, and the libraries' filters.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use crate::libraries::{self, Filter, Library, Notice};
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

/// An address whose name the replay will want.
#[derive(Clone, Copy)]
pub struct Unnamed {
    pub process: u32,
    pub address: u64,
}

#[derive(Default)]
struct Watched {
    is_open: bool,
    step_ends: u64,
    filters: Vec<SetFilter>,
}

/// A library can have a set's probes in several files, and one filter sees them all.
struct SetFilter {
    library: &'static str,
    set: String,
    filter: Box<dyn Filter>,
}

struct Attached {
    process: u32,
    description: Arc<Description>,
    /// By site, its place among the filters of the process.
    filters: Vec<Option<usize>>,
    is_on: bool,
}

pub struct Gate<S> {
    pub sink: S,
    pub unnamed: Vec<Unnamed>,
    /// Profiler windows that have closed, in any process.
    pub windows_closed: u64,
    window: Window,
    /// Most captures have no window and no filter.
    must_inspect: bool,
    descriptions: HashMap<u32, Arc<Description>>,
    attachments: BTreeMap<u32, Attached>,
    processes: HashMap<u32, Watched>,
}

impl Watched {
    fn filter_for(&mut self, library: &Library, description: &Description, wants_steps: bool) -> Option<usize> {
        let known = self.filters.iter().position(|it| it.library == library.name && it.set == description.set);
        if known.is_some() {
            return known;
        }
        let filter = (library.filter)(description, wants_steps)?;
        self.filters.push(SetFilter { library: library.name, set: description.set.clone(), filter });
        Some(self.filters.len() - 1)
    }
}

impl<S: Sink> Gate<S> {
    pub fn new(sink: S, window: Window) -> Self {
        Self {
            sink,
            unnamed: Vec::new(),
            windows_closed: 0,
            window,
            must_inspect: window != Window::Always,
            descriptions: HashMap::default(),
            attachments: BTreeMap::new(),
            processes: HashMap::default(),
        }
    }

    /// Whether every process that takes steps has taken those that were asked for.
    pub fn has_all_steps(&self) -> bool {
        let Window::Steps(wanted) = self.window else { return false };
        let fewest = self.processes.values().map(|it| it.step_ends).filter(|&ends| ends > 0).min();
        fewest.is_some_and(|ends| ends > wanted)
    }

    pub fn has_open_window(&self) -> bool {
        self.processes.values().any(|watched| watched.is_open)
    }

    pub fn is_open(&self, process: u32) -> bool {
        self.window == Window::Always || self.processes.get(&process).is_some_and(|watched| watched.is_open)
    }

    fn set_open(&mut self, process: u32, is_open: bool, time: MonotonicNanos) {
        let watched = self.processes.entry(process).or_default();
        if watched.is_open == is_open {
            return;
        }
        watched.is_open = is_open;
        for (&attachment, _) in self.attachments.iter().filter(|(_, it)| it.process == process && it.is_on) {
            if is_open {
                self.sink.record(&Record::On { attachment, time });
            } else {
                self.sink.record(&Record::Off { attachment, time, paused: false, cause: None });
            }
        }
    }

    fn attach(&mut self, id: u32, process: u32, probes: u32) {
        let Some(description) = self.descriptions.get(&probes).cloned() else { return };
        let watched = self.processes.entry(process).or_default();
        let wants_steps = self.window != Window::Always;
        let libraries = description.sites.iter().map(|site| libraries::of_site(&description, site));
        let filters = libraries.map(|library| watched.filter_for(library?, &description, wants_steps)).collect();
        self.must_inspect |= !watched.filters.is_empty();
        self.attachments.insert(id, Attached { process, description, filters, is_on: false });
    }

    fn inspect(&mut self, hit: &Hit) {
        let Some(attached) = self.attachments.get(&hit.attachment) else { return };
        let Some(site) = attached.description.sites.get(hit.site as usize) else { return };
        let process = attached.process;
        let watched = self.processes.entry(process).or_default();
        let mut values = SmallVec::<[Value; 24]>::from(hit.values);
        let filter = attached.filters[hit.site as usize].map(|index| &mut watched.filters[index].filter);
        let notice = filter.and_then(|filter| filter.see(site, hit, &mut values));
        match notice {
            Some(Notice::NeedsName(address)) => self.unnamed.push(Unnamed { process, address }),
            Some(Notice::StepEnd) => watched.step_ends += 1,
            _ => {}
        }
        let step_ends = watched.step_ends;

        // The hits that open and close a profiler's window both belong to it.
        if self.window == Window::Profiler && notice == Some(Notice::ProfilerStart) {
            self.set_open(process, true, hit.time);
        }
        let was_open = self.is_open(process);
        if was_open {
            self.sink.hit(&Hit { values: &values, ..*hit });
        }
        match (self.window, notice) {
            (Window::Steps(wanted), Some(Notice::StepEnd)) => self.set_open(process, step_ends <= wanted, hit.time),
            (Window::Profiler, Some(Notice::ProfilerStop)) if was_open => {
                self.set_open(process, false, hit.time);
                self.windows_closed += 1;
            }
            _ => {}
        }
    }

    /// The process whose window a record must lie in, if it is of that kind.
    fn owner(&self, record: &Record) -> Option<u32> {
        match *record {
            Record::On { attachment, .. } | Record::Off { attachment, .. } | Record::Loss { attachment, .. } => {
                Some(self.attachments.get(&attachment)?.process)
            }
            Record::Gap { process, .. } | Record::Scheduling { process, .. } => Some(process),
            Record::Wait(ref wait) => Some(wait.process),
            _ => None,
        }
    }
}

impl<S: Sink> Sink for Gate<S> {
    fn record(&mut self, record: &Record) {
        match *record {
            Record::Probes { id, ref description } => _ = self.descriptions.insert(id, description.clone()),
            Record::Attach { id, process, probes } => self.attach(id, process, probes),
            Record::On { attachment, .. } | Record::Off { attachment, .. } => {
                if let Some(attached) = self.attachments.get_mut(&attachment) {
                    attached.is_on = matches!(record, Record::On { .. });
                }
            }
            Record::Exit { process, .. } => {
                self.attachments.retain(|_, attached| attached.process != process);
                self.processes.remove(&process);
            }
            _ => {}
        }
        if self.owner(record).is_none_or(|process| self.is_open(process)) {
            self.sink.record(record);
        }
    }

    #[inline]
    fn hit(&mut self, hit: &Hit) {
        if self.must_inspect { self.inspect(hit) } else { self.sink.hit(hit) }
    }

    fn tick(&mut self, now: MonotonicNanos) {
        self.sink.tick(now);
    }

    fn has_room(&self) -> bool {
        self.sink.has_room()
    }
}
