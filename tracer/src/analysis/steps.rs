//! Splits each process's time into steps, at the ends of its optimizer.

use foldhash::HashMap;

use super::facts::{Facts, Step};
use super::waits::Waits;
use crate::timeline::{Body, Ending, Item, Metadata, Phase, ProcessId, Timing, UnixNanos, counters};

const MAX_STEPS: usize = 1 << 14;

#[derive(Default)]
struct Own {
    /// The end of the last step, and what has begun since.
    boundary: Option<UnixNanos>,
    step: Step,
    waits: Waits,
    /// How far a forward pass that has no range of its own has been counted.
    forward_until: Option<UnixNanos>,
    /// The readings of the run-queue delay and of the throttled time, in nanoseconds.
    readings: [Vec<(UnixNanos, f64)>; 2],
}

#[derive(Default)]
pub struct Steps {
    processes: HashMap<ProcessId, Own>,
}

impl Steps {
    #[inline]
    pub fn see(&mut self, meta: &Metadata, item: &Item, facts: &mut Facts) {
        let is_wait = match &item.body {
            Body::Call(call) => call.role.is_wait(),
            Body::Collective(collective) => collective.timing == Timing::HostCompletion,
            _ => false,
        };
        if !is_wait && !matches!(item.body, Body::Range { phase: Some(_), .. } | Body::Counter(_))
            || item.ending != Ending::Seen
        {
            return;
        }
        let process = meta[item.track].process;
        let own = self.processes.entry(process).or_default();
        match item.body {
            Body::Counter(milliseconds) => {
                let names = [counters::RUN_QUEUE_DELAY, counters::CPU_THROTTLED];
                let readings =
                    names.iter().position(|&name| name == &meta.texts[item.name]).map(|at| &mut own.readings[at]);
                readings.into_iter().for_each(|readings| readings.push((item.start, milliseconds * 1e6)));
            }
            Body::Range { phase: Some(Phase::DataWait), .. } => own.step.data_wait += item.duration,
            Body::Range { phase: Some(Phase::Forward), .. } => own.step.forward += item.duration,
            Body::Range { phase: Some(Phase::ForwardStart), .. } => own.forward_until = Some(item.start),
            Body::Range { phase: Some(Phase::ForwardEnd), .. } => {
                if let Some(until) = &mut own.forward_until {
                    own.step.forward += item.end().since(*until);
                    *until = item.end().max(*until);
                }
            }
            Body::Range { phase: Some(Phase::Backward), .. } => {
                own.step.backward += item.duration;
                own.forward_until = None;
            }
            Body::Range { .. } => own.end_step(item, meta, process, facts.steps.entry(process).or_default()),
            Body::Call(_) => own.step.synchronization += own.waits.add(item),
            _ => own.step.synchronization += item.duration,
        }
    }

    pub fn finish(&mut self, facts: &mut Facts) {
        /// Enough for a step that is under way.
        const MAX_CARRIED: usize = 64;
        for (&process, Own { readings, .. }) in &mut self.processes {
            let total = readings[0].first().zip(readings[0].last()).filter(|_| readings[0].len() > 1);
            // The first reading comes a little after the start, so the rate is spread over all that was seen.
            let watched = facts.of(process).first.zip(facts.of(process).last).map(|(first, last)| last.since(first));
            facts.activity[process.0 as usize].run_queue = total.zip(watched).map(|((first, last), watched)| {
                ((last.1 - first.1) / last.0.since(first.0).max(1) as f64 * watched as f64) as u64
            });
            for step in facts.steps.get_mut(&process).into_iter().flatten() {
                let start = UnixNanos(step.end.0.saturating_sub_unsigned(step.length));
                let growth = |readings| Some((at(readings, step.end)? - at(readings, start)?).max(0.0) as u64);
                (step.run_queue, step.throttled) = (growth(&readings[0]), growth(&readings[1]));
            }
            readings.iter_mut().for_each(|readings| _ = readings.drain(..readings.len().saturating_sub(MAX_CARRIED)));
        }
        facts.steps.retain(|_, steps| !steps.is_empty());
    }
}

impl Own {
    fn end_step(&mut self, optimizer: &Item, meta: &Metadata, process: ProcessId, steps: &mut Vec<Step>) {
        let (end, step) = (optimizer.end(), std::mem::take(&mut self.step));
        let Some(start) = self.boundary.replace(end) else { return };
        let is_whole = meta.gaps.iter().all(|gap| {
            gap.process != Some(process)
                || gap.to < start
                || end < gap.from
                || gap.set.as_ref().is_some_and(|set| set != "torch")
        });
        let has_room = steps.len() < MAX_STEPS;
        match steps.last_mut() {
            // A second optimizer on the same gradients.
            Some(last) if last.end == start && last.backward > 0 && step.backward == 0 => {
                (last.end, last.length, last.optimizer) =
                    (end, last.length + end.since(start), last.optimizer + optimizer.duration);
            }
            _ if is_whole && has_room => {
                steps.push(Step { end, length: end.since(start), optimizer: optimizer.duration, ..step });
            }
            _ => {}
        }
    }
}

/// A growing total at a moment between two of its readings.
fn at(readings: &[(UnixNanos, f64)], time: UnixNanos) -> Option<f64> {
    let next = readings.partition_point(|reading| reading.0 <= time);
    let (before, after) = (readings.get(next.checked_sub(1)?)?, readings.get(next)?);
    Some(before.1 + (after.1 - before.1) * time.since(before.0) as f64 / after.0.since(before.0).max(1) as f64)
}
