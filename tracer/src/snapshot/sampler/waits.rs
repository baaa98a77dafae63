//! Finds, by sampling, the time that threads are held inside a device's driver while they hand it work.
//!
//! A launch blocks while the device's queue is full. There are far too many launches to probe, and most come from
//! libraries with a private copy of the runtime, so the threads are looked at instead.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use super::Subject;
use super::threads::{STACK_BYTES, Thread};
use crate::capture::clock;
use crate::libraries::{self, Driver};
use crate::recording::{Record, WaitRecord};
use crate::snapshot::modules::Modules;
use crate::snapshot::registers::{Blocked, Position};
use crate::timeline::MonotonicNanos;

pub const PERIOD: Duration = Duration::from_millis(10);
/// The C library and the kernel's clock lie between a wait and the driver.
const MAX_FRAMES_BELOW_DRIVER: usize = 6;
/// So much of the callers' stack tells one call from the next.
const CALLER_BYTES: usize = 2048;

/// A thread that was found inside a call that hands the device work.
#[derive(Clone)]
struct Enqueue {
    function: String,
    /// The callers' frames, which stay the same to the byte for as long as one call lasts.
    callers: Vec<u8>,
    is_asleep: bool,
}

/// Consecutive samples of one call.
struct Run {
    enqueue: Enqueue,
    from: MonotonicNanos,
    /// An ordinary launch never sleeps, and is far too short to be sampled twice.
    is_wait: bool,
}

#[derive(Debug, PartialEq)]
struct Wait {
    function: String,
    from: MonotonicNanos,
    to: MonotonicNanos,
}

/// Turns the samples of one thread into waits. A wait reaches halfway to the samples on either side of it.
#[derive(Default)]
struct Runs {
    last_sample: Option<MonotonicNanos>,
    run: Option<Run>,
}

impl Runs {
    /// Returns the wait that this sample shows to be over.
    fn see(&mut self, time: MonotonicNanos, enqueue: Option<Enqueue>) -> Option<Wait> {
        let before = self.last_sample.unwrap_or(time);
        let time = time.max(before);
        self.last_sample = Some(time);
        if let (Some(run), Some(enqueue)) = (&mut self.run, &enqueue)
            && run.enqueue.callers == enqueue.callers
            && (enqueue.is_asleep || !enqueue.callers.is_empty())
        {
            run.is_wait = true;
            return None;
        }
        let halfway = MonotonicNanos(before.0.midpoint(time.0));
        let ended = self.end(halfway);
        self.run = enqueue.map(|enqueue| Run { from: halfway, is_wait: enqueue.is_asleep, enqueue });
        ended
    }

    fn end(&mut self, to: MonotonicNanos) -> Option<Wait> {
        let run = self.run.take().filter(|run| run.is_wait)?;
        Some(Wait { function: run.enqueue.function, from: run.from, to })
    }
}

#[derive(Default)]
struct Followed {
    inner_tid: u32,
    /// Where it was last found asleep outside the driver, which spares reading its stack there again.
    idle_at: Option<Blocked>,
    runs: Runs,
}

impl Followed {
    fn see(&mut self, subject: &Subject, time: MonotonicNanos, enqueue: Option<Enqueue>) {
        if let Some(wait) = self.runs.see(time, enqueue) {
            self.report(subject, wait, true);
        }
    }

    fn report(&self, subject: &Subject, Wait { function, from, to }: Wait, is_over: bool) {
        subject.record(Record::Wait(WaitRecord {
            process: subject.id,
            tid: self.inner_tid,
            function,
            from,
            to,
            is_over,
        }));
    }
}

#[derive(Default)]
pub struct Waits {
    /// For each module, the device's driver that it is part of.
    drivers: Vec<Option<&'static Driver>>,
    /// By the id that the tracer sees.
    threads: BTreeMap<u32, Followed>,
    is_announced: bool,
}

impl Waits {
    pub fn new(modules: &Modules) -> Self {
        let mut waits = Self::default();
        waits.learn(modules);
        waits
    }

    pub fn learn(&mut self, modules: &Modules) {
        let driver_in = |binary| libraries::drivers().map(|(_, driver)| driver).find(|driver| (driver.is_in)(binary));
        self.drivers = modules.all.iter().map(|module| driver_in(&module.binary)).collect();
    }

    /// `positions` are where it has been found running. With no privilege for that, only the waits that sleep are seen.
    pub fn sample(&mut self, subject: &mut Subject, tid: u32, thread: &mut Thread, positions: &[Position]) {
        if tid == subject.process.pid && thread.is_interrupted() && !self.is_announced {
            self.is_announced = true;
            subject.record(Record::Sampled { process: subject.id });
        }
        let mut own =
            self.threads.remove(&tid).unwrap_or(Followed { inner_tid: thread.inner_tid, ..Followed::default() });
        for position in positions {
            let enqueue = self.enqueue_at(subject, position);
            own.see(subject, position.time, enqueue);
        }
        match thread.last_blocked() {
            Some(blocked) if own.idle_at.as_ref() == Some(&blocked) => own.see(subject, clock::now(), None),
            Some(blocked) => self.sample_blocked(subject, &mut own, blocked),
            None if !thread.is_interrupted() => own.see(subject, clock::now(), None),
            None => {}
        }
        self.threads.insert(tid, own);
    }

    /// Forgets the threads that have gone.
    pub fn retain(&mut self, is_there: impl Fn(u32) -> bool) {
        self.threads.retain(|&tid, _| is_there(tid));
    }

    /// Reports the waits that are not over.
    pub fn finish(self, subject: &Subject) {
        for mut thread in self.threads.into_values() {
            if let Some(wait) = thread.runs.last_sample.and_then(|time| thread.runs.end(time)) {
                thread.report(subject, wait, false);
            }
        }
    }

    fn sample_blocked(&self, subject: &mut Subject, thread: &mut Followed, blocked: Blocked) {
        let Some(position) = blocked.position(&subject.process, STACK_BYTES) else { return };
        let enqueue = self.enqueue_at(subject, &position);
        thread.idle_at = if enqueue.is_none() { Some(blocked) } else { None };
        thread.see(subject, position.time, enqueue);
    }

    fn enqueue_at(&self, subject: &mut Subject, position: &Position) -> Option<Enqueue> {
        let Modules { all, unwinder } = &mut subject.modules;
        let mut depth = 0;
        let mut in_driver = Vec::new();
        let mut callers_sp = None;
        unwinder.walk(&subject.process, position, all, |frame| {
            depth += 1;
            if self.drivers[frame.module].is_some() {
                in_driver.push(frame);
            } else if !in_driver.is_empty() {
                callers_sp = Some(frame.sp);
                return ControlFlow::Break(());
            } else if depth > MAX_FRAMES_BELOW_DRIVER {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        });
        let driver = self.drivers[in_driver.last()?.module]?;
        let outermost = in_driver.last()?.named(all);
        let functions: Vec<_> = in_driver.iter().filter_map(|frame| frame.named(all).function).collect();
        if !(driver.may_be_enqueuing)(&functions) {
            return None;
        }
        let callers = callers_sp.and_then(|sp| position.stack.get(sp.checked_sub(position.sp)? as usize..));
        Some(Enqueue {
            function: outermost.function.filter(|name| (driver.is_api)(name)).unwrap_or(outermost.module),
            callers: callers.unwrap_or_default().iter().take(CALLER_BYTES).copied().collect(),
            is_asleep: position.syscall.is_some(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One character a sample, 10 apart: `.` is outside the driver, a letter is a call, and a capital is asleep in it.
    fn waits(samples: &str) -> Vec<(u64, u64)> {
        let mut runs = Runs::default();
        let mut waits = Vec::new();
        for (sample, time) in samples.bytes().zip((0..).step_by(10)) {
            let callers = vec![sample.to_ascii_lowercase()];
            let enqueue = Enqueue { function: String::new(), callers, is_asleep: sample.is_ascii_uppercase() };
            let wait = runs.see(MonotonicNanos(time), (sample != b'.').then_some(enqueue));
            waits.extend(wait.map(|wait| (wait.from.0, wait.to.0)));
        }
        waits
    }

    #[test]
    fn a_busy_host_that_is_often_found_launching_does_not_wait() {
        assert_eq!(waits(".abc.a.ba."), []);
    }

    #[test]
    fn a_call_that_is_sampled_twice_or_asleep_is_a_wait() {
        assert_eq!(waits(".aaa.B.cCd."), [(5, 35), (45, 55), (65, 85)]);
    }
}
