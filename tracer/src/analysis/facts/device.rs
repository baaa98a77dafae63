//! How a rank's device spent its time, where a profiler's trace has its tasks.

use foldhash::HashMap;

use super::steps::Step;
use super::waits::Waits;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Body, DeviceTask, Interval, Item, ProcessId, Text, Timeline, UnixNanos, Work};

/// Of one rank. The time of any further ones is not compared.
const MAX_KERNELS: usize = 1 << 12;

/// In nanoseconds. Only the time from the first kernel of the trace to the last counts: before and after that, the
/// device may have been at work on what the profiler did not see.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DeviceTime {
    pub compute: u64,
    /// A collective ran, and nothing else.
    pub exposed_communication: u64,
    /// No kernel ran. A copy may have.
    pub idle: u64,
}

impl DeviceTime {
    pub fn plus(self, other: Self) -> Self {
        Self {
            compute: self.compute.saturating_add(other.compute),
            exposed_communication: self.exposed_communication.saturating_add(other.exposed_communication),
            idle: self.idle.saturating_add(other.idle),
        }
    }

    /// The share of all its time.
    pub fn share(self, nanos: u64) -> f64 {
        nanos as f64 / (self.compute as f64 + self.exposed_communication as f64 + self.idle as f64).max(1.0)
    }
}

/// Kernels that have as much to do on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub name: Text,
    shape: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Runs {
    pub count: u64,
    pub nanos: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceFacts {
    pub time: DeviceTime,
    pub kernels: HashMap<Kernel, Runs>,
}

struct Sweep<'a> {
    facts: DeviceFacts,
    /// In order.
    steps: &'a mut [Step],
    /// All time before this has been counted.
    now: Option<UnixNanos>,
    computes_until: UnixNanos,
    communicates_until: UnixNanos,
    waits: Waits,
}

/// Also fills in the steps. `rows` are the process and those that stand for its devices and its runtime.
/// `None` if no kernel computed anything, as when a trace was filtered down to its collectives.
pub fn measure(timeline: &Timeline, rows: &[ProcessId], steps: &mut [Step]) -> Result<Option<DeviceFacts>, SpillError> {
    let mut sweep = Sweep {
        facts: DeviceFacts::default(),
        steps,
        now: None,
        computes_until: UnixNanos(i64::MIN),
        communicates_until: UnixNanos(i64::MIN),
        waits: Waits::default(),
    };
    let is_recorded = !timeline.meta[rows[0]].observed.is_empty();
    for item in timeline.items_of_all(rows) {
        let item = item?;
        match &item.body {
            Body::Device(task) => sweep.task(&item, task),
            // msprof has the host's waits on a row of their own.
            Body::Call(call) if call.role.is_wait() && !is_recorded && timeline.meta[item.track].process != rows[0] => {
                sweep.wait(&item);
            }
            _ => {}
        }
    }
    sweep.advance(sweep.computes_until.max(sweep.communicates_until));
    let has_compute = !sweep.facts.kernels.is_empty();
    if !has_compute {
        for step in sweep.steps {
            step.device = None;
        }
    }
    Ok(has_compute.then_some(sweep.facts))
}

impl Sweep<'_> {
    fn task(&mut self, item: &Item, task: &DeviceTask) {
        match task.work {
            Work::Compute { shape } => {
                self.advance(item.start);
                self.computes_until = self.computes_until.max(item.end());
                let kernel = Kernel { name: item.name, shape };
                if self.facts.kernels.len() < MAX_KERNELS || self.facts.kernels.contains_key(&kernel) {
                    let runs = self.facts.kernels.entry(kernel).or_default();
                    runs.count += 1;
                    runs.nanos = runs.nanos.saturating_add(item.duration);
                }
            }
            Work::Communication => {
                self.advance(item.start);
                self.communicates_until = self.communicates_until.max(item.end());
            }
            Work::Other => {}
        }
    }

    fn wait(&mut self, item: &Item) {
        let nanos = self.waits.add(item);
        let index = self.steps.partition_point(|step| step.end <= item.start);
        if let Some(step) = self.steps.get_mut(index).filter(|step| step.start() <= item.start) {
            step.synchronization = step.synchronization.saturating_add(nanos);
        }
    }

    /// Counts the time up to then, in which no kernel has begun.
    fn advance(&mut self, to: UnixNanos) {
        let Some(from) = self.now.replace(to) else { return };
        let busy_until = self.computes_until.max(self.communicates_until);
        let split = |time: Interval| {
            let compute = self.computes_until.min(time.to).since(time.from);
            let busy = busy_until.min(time.to).since(time.from);
            DeviceTime { compute, exposed_communication: busy - compute, idle: time.nanos() - busy }
        };
        self.facts.time = self.facts.time.plus(split(Interval::new(from, to)));
        let first = self.steps.partition_point(|step| step.end <= from);
        for step in self.steps[first..].iter_mut().take_while(|step| step.start() < to) {
            let inside = split(Interval::new(from.max(step.start()), to.min(step.end)));
            step.device = Some(step.device.unwrap_or_default().plus(inside));
        }
    }
}
