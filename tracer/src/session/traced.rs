//! One process in a session: its probes, and what they cost it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};

use super::samples::Sampled;
use super::survey::{FoundFile, Request};
use super::{Settings, describe};
use crate::capture::{Attachment, Budget, Capture, ProbedFile, clock};
use crate::probe::Group;
use crate::recording::{ProcessRecord, Record, Sink};
use crate::snapshot::STACK_SAMPLING_SHARE;
use crate::target::exit::ExitWatch;
use crate::target::maps::Load;
use crate::target::process::Process;
use crate::timeline::{GapCause, MonotonicNanos};

/// Over this long a budget's share holds. Shorter would mean more gaps, and more time spent placing probes.
const PERIOD: Duration = Duration::from_secs(1);

pub struct Traced {
    pub id: u32,
    pub process: Arc<Process>,
    pub record: ProcessRecord,
    pub attachments: Vec<Attachment>,
    /// The probe sets that it has had.
    pub sets: BTreeSet<String>,
    /// The mapped files that have been looked at, and those of them that have something to probe.
    pub(super) seen: HashSet<Load>,
    pub(super) libraries: Vec<FoundFile>,
    /// The groups that wait for another library to be there.
    pub(super) unattached: Vec<(Arc<ProbedFile>, Arc<Group>)>,
    /// By attachment, the gap that ends when its probes are first on.
    pub(super) late: HashMap<u32, Late>,
    pub(super) has_debugger: bool,
    /// When it was last seen with no debugger.
    pub(super) undebugged: Instant,
    pub events: u64,
    /// An upper bound on what the probes have cost its busiest thread.
    pub cost_nanos: u64,
    pub is_announced: bool,
    pub(super) sampled: Option<Sampled>,
    pub(super) exit: Option<ExitWatch>,
    /// Threads that have made their first call, as the tracer sees them, and that the sampler has yet to be told of.
    pub(super) new_callers: Vec<u32>,
    budget: Option<Budget>,
    /// Under sampling, the budget of the sets that are otherwise always on.
    reserve: Option<Budget>,
    /// The kilobytes of code that it had mapped when its last survey was asked for. `None` calls for another.
    pub(super) code: Option<u64>,
    /// How many threads it had then.
    pub(super) thread_count: Option<u64>,
    pub(super) surveyed: MonotonicNanos,
    threads: HashSet<u32>,
    counted: MonotonicNanos,
}

/// What the probes have cost the busiest thread since the last count.
pub struct Spent {
    pub budgeted: u64,
    pub other: u64,
}

/// Since when, and why, a process may have made calls that had no probes.
#[derive(Clone, Copy)]
pub(super) struct Late {
    pub since: MonotonicNanos,
    pub cause: GapCause,
}

#[derive(Default)]
struct ThreadCosts {
    by_thread: HashMap<u32, u64>,
    /// Any thread may have paid this.
    unattributed: u64,
}

impl ThreadCosts {
    fn of_busiest(&self) -> u64 {
        self.by_thread.values().max().unwrap_or(&0) + self.unattributed
    }
}

impl Traced {
    pub fn new(process: Arc<Process>, record: ProcessRecord, settings: &Settings) -> Self {
        let now = clock::now();
        let budget = |period| settings.share().map(|share| Budget::new(share, period, now));
        Self {
            id: record.id,
            has_debugger: process.has_debugger(),
            process,
            record,
            attachments: Vec::new(),
            sets: BTreeSet::new(),
            seen: HashSet::default(),
            libraries: Vec::new(),
            unattached: Vec::new(),
            late: HashMap::default(),
            undebugged: Instant::now(),
            events: 0,
            cost_nanos: 0,
            is_announced: false,
            sampled: None,
            exit: None,
            new_callers: Vec::new(),
            budget: budget(settings.sampling.as_ref().map_or(PERIOD, |sampling| sampling.period)),
            reserve: settings.sampling.as_ref().and_then(|sampling| budget(sampling.period)),
            code: None,
            thread_count: None,
            surveyed: now,
            threads: HashSet::default(),
            counted: now,
        }
    }

    /// For a survey of what has changed since the last.
    pub(super) fn request(&self) -> Request {
        let probed = self.libraries.iter().map(|library| library.file.clone()).collect();
        Request { seen: self.seen.clone(), probed, ..Request::new(self.process.clone()) }
    }

    /// Whether it has probes, and none of them is still on its way in.
    pub fn is_probed(&self) -> bool {
        !self.attachments.is_empty() && !self.attachments.iter().any(Attachment::is_placing)
    }

    pub fn announce(&mut self, capture: &Capture<impl Sink + 'static>) {
        if !self.is_announced {
            self.is_announced = true;
            capture.record(Record::Process(self.record.clone()));
        }
    }

    /// Records it again if it has become another program, or has set a title or variables.
    pub fn redescribe(&mut self, record: ProcessRecord, capture: &Capture<impl Sink + 'static>) {
        let record = ProcessRecord { id: self.id, ..record }.after(&self.record);
        let is_renamed = record.name != self.record.name || record.title != self.record.title;
        if is_renamed || record.environment != self.record.environment {
            self.record = record;
            if std::mem::take(&mut self.is_announced) {
                self.announce(capture);
            }
        }
    }

    /// A helper that makes no call is no rank, so how it ends does not matter.
    pub(super) fn watch_for_exit(&mut self) {
        let may_be_rank = self.events > 0 || !self.record.is_copy && !self.attachments.is_empty();
        if self.exit.is_none() && may_be_rank {
            self.exit = Some(ExitWatch::start(self.process.clone()));
        }
    }

    pub fn may_run(&self, attachment: &Attachment, settings: &Settings) -> bool {
        let is_resting = settings.sampling.as_ref().is_some_and(|it| it.is_resting) && settings.budgets(attachment);
        !is_resting && !self.is_over_budget(attachment, settings)
    }

    pub fn is_over_budget(&self, attachment: &Attachment, settings: &Settings) -> bool {
        let budget = if settings.budgets(attachment) { &self.budget } else { &self.reserve };
        budget.as_ref().is_some_and(|budget| budget.is_paused)
    }

    /// Samples give way with the hot sets, where the user has set a budget.
    pub fn can_afford_samples(&self, settings: &Settings) -> bool {
        settings.max_overhead.is_none() || !self.budget.as_ref().is_some_and(|budget| budget.is_paused)
    }

    pub fn spend(&mut self, spent: &Spent, now: MonotonicNanos) {
        let mut total = spent.budgeted;
        if let Some(reserve) = &mut self.reserve {
            reserve.spend(spent.other, now);
            total += spent.other;
        }
        if let Some(budget) = &mut self.budget {
            budget.spend(total, now);
        }
    }

    /// Counts the hits since the last call, and records the threads that are new among them.
    pub fn count(&mut self, capture: &mut Capture<impl Sink + 'static>, settings: &Settings) -> Spent {
        /// A job that keeps making threads has their names recorded again, rather than all remembered.
        const MAX_THREADS: usize = 4096;
        let mut budgeted = ThreadCosts::default();
        let mut other = ThreadCosts::default();
        let now = clock::now();
        let elapsed = now.0.saturating_sub(std::mem::replace(&mut self.counted, now).0);
        if self.sampled.as_ref().is_some_and(|sampled| sampled.has_stacks) {
            budgeted.unattributed += (elapsed as f64 * STACK_SAMPLING_SHARE) as u64;
        }
        for attachment in &self.attachments {
            let usage = capture.take_usage(attachment);
            let costs = if settings.budgets(attachment) { &mut budgeted } else { &mut other };
            self.events += usage.events;
            costs.unattributed += usage.other_nanos;
            for thread in usage.threads {
                *costs.by_thread.entry(thread.tid).or_default() += thread.nanos;
                if self.threads.len() >= MAX_THREADS {
                    self.threads.clear();
                }
                if self.threads.insert(thread.tid) {
                    let record = describe::thread(self.id, &self.process, thread.tid, thread.root_tid);
                    if let Record::Thread { outer_tid: Some(tid), .. } = record {
                        self.new_callers.push(tid);
                    }
                    capture.record(record);
                }
            }
        }
        let spent = Spent { budgeted: budgeted.of_busiest(), other: other.of_busiest() };
        self.cost_nanos += spent.budgeted + spent.other;
        spent
    }
}
