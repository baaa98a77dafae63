//! Splits a process's time into steps, as a profiler has marked them, or else at the ends of its optimizer.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::device::DeviceTime;
use super::rank::Activity;
use super::waits::Waits;
use crate::timeline::{
    Body, Coverage, Ending, Interval, Item, Metadata, Phase, Text, Timing, Topic, TrackId, UnixNanos, counters,
};

/// One step, or in a long recording several in a row. Its times are nanoseconds in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Step {
    /// How many steps it stands for.
    pub count: u64,
    pub end: UnixNanos,
    pub length: u64,
    pub data_wait: u64,
    pub forward: u64,
    pub backward: u64,
    pub optimizer: u64,
    pub synchronization: u64,
    /// How often the host waited for its device to finish everything.
    pub drains: u64,
    /// From such a wait until the forward pass began. The device had nothing to do meanwhile.
    pub before_forward: u64,
    /// From such a wait until the backward pass began.
    pub before_backward: u64,
    pub run_queue: Option<u64>,
    pub throttled: Option<u64>,
    /// Only a profiler's trace has this.
    #[serde(skip)]
    pub device: Option<DeviceTime>,
}

impl Step {
    pub fn start(&self) -> UnixNanos {
        UnixNanos(self.end.0.saturating_sub_unsigned(self.length))
    }

    /// One of its times, for one step.
    pub fn mean(&self, nanos: u64) -> f64 {
        nanos as f64 / self.count.max(1) as f64
    }

    pub fn add(&mut self, later: &Self) {
        let both = |own: Option<u64>, later: Option<u64>| Some(own?.saturating_add(later?));
        *self = Self {
            count: self.count.saturating_add(later.count),
            end: later.end,
            length: self.length.saturating_add(later.length),
            data_wait: self.data_wait.saturating_add(later.data_wait),
            forward: self.forward.saturating_add(later.forward),
            backward: self.backward.saturating_add(later.backward),
            optimizer: self.optimizer.saturating_add(later.optimizer),
            synchronization: self.synchronization.saturating_add(later.synchronization),
            drains: self.drains.saturating_add(later.drains),
            before_forward: self.before_forward.saturating_add(later.before_forward),
            before_backward: self.before_backward.saturating_add(later.before_backward),
            run_queue: both(self.run_queue, later.run_queue),
            throttled: both(self.throttled, later.throttled),
            device: self.device.zip(later.device).map(|(own, later)| own.plus(later)),
        };
    }
}

/// How many each process of a job of this size may keep.
pub fn max_steps(processes: usize) -> usize {
    ((1 << 19) / processes.max(1)).clamp(32, 1 << 14)
}

/// Joins neighbours once there are too many, so that a recording of any length is covered evenly. The latest stay as
/// they are, so that a change shows as soon as it has begun.
pub fn coalesce(steps: &mut Vec<Step>, max_steps: usize) {
    if steps.len() <= max_steps {
        return;
    }
    let latest = steps.split_off(steps.len() - max_steps / 8);
    let total = steps.iter().fold(0u64, |total, step| total.saturating_add(step.count));
    // Any two neighbours that are left hold more than this together, so about half of `max_steps` are left at most.
    let most = total.saturating_mul(4) / max_steps as u64;
    steps.dedup_by(|later, earlier| {
        let joins = earlier.count.saturating_add(later.count) <= most;
        if joins {
            earlier.add(later);
        }
        joins
    });
    steps.extend(latest);
}

/// The readings of a total that only grows, in nanoseconds.
#[derive(Default)]
struct Readings(Vec<(UnixNanos, f64)>);

impl Readings {
    fn at(&self, time: UnixNanos) -> Option<f64> {
        let next = self.0.partition_point(|(read, _)| *read <= time);
        let &(from, before) = self.0.get(next.checked_sub(1)?)?;
        let &(to, after) = self.0.get(next)?;
        Some(before + (after - before) * time.since(from) as f64 / to.since(from).max(1) as f64)
    }

    fn growth_in(&self, step: &Step) -> Option<u64> {
        Some((self.at(step.end)? - self.at(step.start())?).max(0.0) as u64)
    }

    /// The first reading comes a little after the start, so the rate is spread over all that was seen.
    fn spread_over(&self, span: Interval) -> Option<u64> {
        let [(from, before), .., (to, after)] = self.0[..] else { return None };
        let rate = (after - before) / to.since(from).max(1) as f64;
        Some((rate * span.nanos() as f64) as u64)
    }

    /// Keeps enough for a step that is under way.
    fn forget_old(&mut self) {
        self.0.drain(..self.0.len().saturating_sub(64));
    }
}

/// A step that a profiler has marked, and the thread that takes it.
#[derive(Clone, Copy)]
struct Mark {
    time: Interval,
    track: TrackId,
}

/// The step that an optimizer has ended last, which another optimizer may yet prolong.
#[derive(Clone, Copy)]
struct Ended {
    at: UnixNanos,
    first_optimizer: Text,
    has_backward: bool,
}

#[derive(Default)]
pub struct StepTally {
    max_steps: usize,
    steps: Vec<Step>,
    ended: Option<Ended>,
    mark: Option<Mark>,
    /// The one that is under way.
    step: Step,
    /// When the last range of each phase ends on each thread. One that lies inside it adds nothing.
    phase_ends: HashMap<(TrackId, Phase), UnixNanos>,
    /// How far a backward pass that has no range of its own has been counted.
    backward_until: Option<UnixNanos>,
    waits: Waits,
    /// How far a forward pass that has no range of its own has been counted.
    forward_until: Option<UnixNanos>,
    /// When the device was last seen to finish everything, if no backward pass has begun since.
    drained: Option<UnixNanos>,
    backward_end: UnixNanos,
    /// Up to when the device is known to have had nothing more to do.
    idle_until: Option<UnixNanos>,
    idle_news: Option<UnixNanos>,
    run_queue: Readings,
    throttled: Readings,
}

impl StepTally {
    pub fn new(max_steps: usize) -> Self {
        Self { max_steps, ..Self::default() }
    }

    #[inline]
    pub fn see(&mut self, meta: &Metadata, item: &Item, coverage: &Coverage) {
        if matches!(item.body, Body::Collective(_)) {
            self.idle_until = None;
        }
        if item.ending != Ending::Seen {
            return;
        }
        if self.mark.is_some_and(|mark| mark.time.to <= item.start) {
            self.end_marked_step();
        }
        match item.body {
            Body::Counter(milliseconds) => match &meta.texts[item.name] {
                counters::RUN_QUEUE_DELAY => self.run_queue.0.push((item.start, milliseconds * 1e6)),
                counters::CPU_THROTTLED => self.throttled.0.push((item.start, milliseconds * 1e6)),
                _ => {}
            },
            _ if let Some(phase) = item.phase() => self.phase(phase, item, coverage),
            // Only the engine's own time lies between the nodes of one pass.
            Body::Operator { .. } => _ = self.backward_until.take_if(|until| *until < item.start),
            Body::Call(ref call) if call.role.is_wait() => {
                self.step.synchronization += self.waits.add(item);
                if call.drains {
                    self.step.drains += 1;
                }
                if call.drains && item.start >= self.backward_end {
                    self.drained = self.drained.max(Some(item.end()));
                    self.idle_until = self.drained;
                    self.idle_news = self.drained;
                }
            }
            Body::Collective(ref call) if call.timing == Timing::HostCompletion => {
                self.step.synchronization += self.waits.add(item);
            }
            _ => {}
        }
    }

    fn phase(&mut self, phase: Phase, item: &Item, coverage: &Coverage) {
        if phase == Phase::BackwardNode {
            return self.backward_node(item);
        }
        let outer_end = self.phase_ends.entry((item.track, phase)).or_insert(item.start);
        if item.start < *outer_end && item.end() <= *outer_end {
            return;
        }
        *outer_end = item.end();
        // A thread that fetches ahead keeps no step waiting.
        if phase == Phase::DataWait && self.mark.is_some_and(|mark| mark.track != item.track) {
            return;
        }
        self.backward_until.take_if(|until| *until < item.start);
        let idle_until = self.idle_until.take();
        match (phase, idle_until) {
            // Only the wait itself is sure: the job may have started unmarked work before it.
            (Phase::DataWait, Some(_)) => {
                self.step.before_forward += item.duration;
                self.idle_until = Some(item.end());
            }
            // Its kernels are soon done.
            (Phase::Optimizer, Some(_)) => self.idle_until = Some(item.end()),
            (Phase::Forward | Phase::ForwardStart, Some(until)) => {
                self.step.before_forward += item.start.since(until);
                self.idle_news = Some(item.start);
            }
            _ => {}
        }
        self.idle_news = self.idle_news.or(self.idle_until);
        match phase {
            Phase::DataWait => self.step.data_wait += item.duration,
            Phase::Forward => self.step.forward += item.duration,
            Phase::ForwardStart => self.forward_until = Some(item.start),
            Phase::ForwardEnd => {
                if let Some(until) = &mut self.forward_until {
                    self.step.forward += item.end().since(*until);
                    *until = item.end().max(*until);
                }
            }
            Phase::Backward => {
                self.step.backward += item.duration;
                self.forward_until = None;
                self.backward_end = item.end();
                self.step.before_backward += self.drained.take().map_or(0, |drained| item.start.since(drained));
            }
            Phase::Optimizer if self.mark.is_some() => self.step.optimizer += item.duration,
            Phase::Optimizer => self.end_step(item, coverage),
            Phase::Step => {
                self.end_marked_step();
                self.step = Step::default();
                self.mark = Some(Mark { time: item.time(), track: item.track });
            }
            Phase::BackwardNode => {}
        }
    }

    fn backward_node(&mut self, node: &Item) {
        // A recording has the whole pass already.
        if node.start < self.backward_end {
            return;
        }
        let until = self.backward_until.unwrap_or(node.start);
        self.step.backward += node.end().since(until);
        self.backward_until = Some(until.max(node.end()));
        self.forward_until = None;
    }

    fn end_marked_step(&mut self) {
        let Some(Mark { time, .. }) = self.mark.take() else { return };
        let step = Step { count: 1, end: time.to, length: time.nanos(), ..std::mem::take(&mut self.step) };
        self.ended = None;
        // A profiler begins one more step as the loop ends, and stops in it.
        let has_no_phase = [step.forward, step.backward, step.optimizer] == [0; 3];
        let is_stub =
            has_no_phase && self.steps.last().is_some_and(|last| last.mean(last.length) > 20.0 * step.length as f64);
        if !is_stub {
            self.steps.push(step);
            coalesce(&mut self.steps, self.max_steps);
        }
    }

    fn end_step(&mut self, optimizer: &Item, coverage: &Coverage) {
        let end = optimizer.end();
        let step = std::mem::take(&mut self.step);
        let new = Ended { at: end, first_optimizer: optimizer.name, has_backward: step.backward > 0 };
        let Some(ended) = self.ended.replace(new) else { return };
        let start = ended.at;
        // A second optimizer on the same gradients is part of the same step.
        let is_second = ended.has_backward || ended.first_optimizer != optimizer.name && step.forward == 0;
        if step.backward == 0 && is_second {
            self.ended = Some(Ended { at: end, ..ended });
            if let Some(last) = self.steps.last_mut().filter(|last| last.end == start) {
                last.end = end;
                last.length += end.since(start);
                last.optimizer += optimizer.duration;
                return;
            }
            // Unless a gap has hidden a backward pass, and with it a step.
            if !coverage.is_whole(Topic::Steps, Interval::new(start, end)) {
                self.ended = Some(new);
            }
        } else if coverage.is_whole(Topic::Steps, Interval::new(start, end)) {
            self.steps.push(Step { count: 1, end, length: end.since(start), optimizer: optimizer.duration, ..step });
            coalesce(&mut self.steps, self.max_steps);
        }
    }

    pub fn add_scheduling(&self, activity: &mut Activity) {
        activity.run_queue = activity.span().and_then(|span| self.run_queue.spread_over(span));
        activity.throttled = activity.span().and_then(|span| self.throttled.spread_over(span));
    }

    /// Up to when the device is now known to have been idle, if the last item has shown that.
    #[inline]
    pub fn take_idle_news(&mut self) -> Option<UnixNanos> {
        self.idle_news.take()
    }

    /// The steps since the last call.
    pub fn take(&mut self) -> Vec<Step> {
        self.end_marked_step();
        for step in &mut self.steps {
            step.run_queue = self.run_queue.growth_in(step);
            step.throttled = self.throttled.growth_in(step);
        }
        self.run_queue.forget_old();
        self.throttled.forget_old();
        std::mem::take(&mut self.steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_run_is_covered_evenly_to_its_end() {
        let mut steps = Vec::new();
        for number in 1..=10_000 {
            steps.push(Step { count: 1, end: UnixNanos(number * 7), length: 7, ..Step::default() });
            coalesce(&mut steps, 100);
        }
        assert!((25..=100).contains(&steps.len()) && steps.iter().all(|step| step.count <= 400));
        assert_eq!((steps[0].start(), steps[steps.len() - 1].end), (UnixNanos(0), UnixNanos(70_000)));
        assert!(steps.iter().all(|step| step.mean(step.length) == 7.0));
    }
}
