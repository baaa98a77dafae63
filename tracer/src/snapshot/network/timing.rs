//! Times a member's collectives, and their legs on each connection, from samples of its running operations.
//!
//! Whatever a sample shows for the first time is taken to have happened halfway since the sample before.

use std::collections::BTreeMap;

use crate::recording::{SampledCollective, Timed};
use crate::timeline::connections::{Connections, End, NetworkOperation, Side};
use crate::timeline::network::{Leg, Milestones};
use crate::timeline::{CollectiveKind, MonotonicNanos};

/// A span gets a time only if it is this many times as long as its error.
const MIN_TIMES_ERROR: u64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    time: MonotonicNanos,
    error_nanos: u64,
}

impl Moment {
    pub fn between(earlier: MonotonicNanos, later: MonotonicNanos) -> Self {
        Self { time: MonotonicNanos(earlier.0.midpoint(later.0)), error_nanos: later.0.saturating_sub(earlier.0) / 2 }
    }
}

/// The start and the end of something that a sample has shown.
#[derive(Clone, Copy)]
struct Course {
    /// False if it may have begun before the first sample.
    is_whole: bool,
    start: Option<Moment>,
    /// When it was first missed. A sample may miss an operation that is there, so it takes a second one to end it.
    gone: Option<Moment>,
}

impl Course {
    fn new(is_whole: bool) -> Self {
        Self { is_whole, start: None, gone: None }
    }

    /// Returns its start and its end, if it was long enough to be timed.
    fn timed(self) -> Option<[Moment; 2]> {
        let [start, end] = [self.start.filter(|_| self.is_whole)?, self.gone?];
        let nanos = end.time.0.saturating_sub(start.time.0);
        (nanos >= MIN_TIMES_ERROR * (start.error_nanos + end.error_nanos)).then_some([start, end])
    }
}

struct OpenLeg {
    operation: NetworkOperation,
    course: Course,
    opened: Option<Moment>,
    closed: Option<Moment>,
}

#[derive(Default)]
pub struct Timer {
    pub collectives: Vec<Timed<SampledCollective>>,
    pub legs: Vec<Timed<Leg>>,
    /// By number.
    open_collectives: BTreeMap<u64, (CollectiveKind, Course)>,
    /// By connection and first step.
    open_legs: BTreeMap<(End, u64), OpenLeg>,
}

impl Timer {
    /// `moment` is `None` for the first sample.
    pub fn see(&mut self, rank: u32, connections: &Connections, moment: Option<Moment>) {
        for operation in connections.running() {
            self.see_leg(operation, moment);
            if let Some(kind) =
                operation.collective.filter(|_| operation.end.rank == rank && !operation.end.is_for_transfers)
            {
                let (_, course) = self.open_collectives.entry(operation.number).or_insert((kind, Course::new(true)));
                if operation.device_steps() > 0 {
                    course.start = course.start.or(moment);
                    course.is_whole &= moment.is_some();
                }
            }
        }
        let Some(moment) = moment else { return };
        let has_ended = |course: &mut Course, is_running: bool| {
            let was_gone = course.gone.is_some();
            course.gone = if is_running { None } else { course.gone.or(Some(moment)) };
            was_gone && !is_running
        };

        let is_running = |end, first| connections.running().any(|it| it.end == end && it.first == first);
        let ended =
            self.open_legs.extract_if(.., |&(end, first), leg| has_ended(&mut leg.course, is_running(end, first)));
        self.legs.extend(ended.filter_map(|(_, leg)| leg.timed()));

        // A connection may still be on an earlier collective, and have this one yet to do.
        let own = connections.running().filter(|it| it.end.rank == rank && !it.end.is_for_transfers);
        let oldest = own.map(|it| it.number).min().unwrap_or(u64::MAX);
        let ended = self.open_collectives.extract_if(.., |&number, (_, course)| has_ended(course, oldest <= number));
        for (number, (kind, course)) in ended {
            let Some([start, end]) = course.timed() else { continue };
            let what = SampledCollective { kind, number, error_nanos: start.error_nanos + end.error_nanos };
            self.collectives.push(Timed { from: start.time, to: end.time, what });
        }
    }

    fn see_leg(&mut self, operation: &NetworkOperation, moment: Option<Moment>) {
        let new = || OpenLeg { operation: operation.clone(), course: Course::new(true), opened: None, closed: None };
        let leg = self.open_legs.entry((operation.end, operation.first)).or_insert_with(new);
        let (begun, opened, closed) = match operation.end.side {
            Side::Send => (operation.transmitted, operation.transmitted, operation.done),
            Side::Receive => (operation.received, operation.posted, operation.received),
        };
        let middle = operation.first.midpoint(operation.limit);
        for (when, has_come) in [
            (&mut leg.course.start, begun > operation.first),
            (&mut leg.opened, opened > middle),
            (&mut leg.closed, closed > middle),
        ] {
            if has_come {
                *when = when.or(moment);
                leg.course.is_whole &= moment.is_some();
            }
        }
    }
}

impl OpenLeg {
    fn timed(self) -> Option<Timed<Leg>> {
        let [start, end] = self.course.timed()?;
        let [opened, closed] = [self.opened, self.closed].map(|moment| moment.unwrap_or(end));
        let since_start = |moment: Moment| moment.time.0.wrapping_sub(start.time.0) as i64;
        let NetworkOperation { end: own, nic, first, limit, .. } = self.operation;
        let leg = Leg {
            end: own,
            nic,
            first_step: first,
            steps: limit - first,
            middle: Milestones { opened: since_start(opened), closed: since_start(closed) },
            error_nanos: [start, opened, closed, end].map(|moment| moment.error_nanos).into_iter().max()?,
        };
        Some(Timed { from: start.time, to: end.time, what: leg })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples, a millisecond apart, of a send of 100 steps. Each gives the steps sent by then, or has no operation.
    fn timed(samples: impl IntoIterator<Item = Option<u64>>) -> Vec<[u64; 3]> {
        let mut timer = Timer::default();
        for (millis, sent) in (0u64..).zip(samples) {
            let operation = sent.map(|sent| NetworkOperation {
                collective: Some(CollectiveKind::AllReduce),
                limit: 100,
                transmitted: sent,
                done: sent,
                ..NetworkOperation::default()
            });
            let connections = Connections { operations: operation.into_iter().collect(), ..Connections::default() };
            let at = |millis| MonotonicNanos(millis * 1_000_000);
            timer.see(0, &connections, millis.checked_sub(1).map(|before| Moment::between(at(before), at(millis))));
        }
        timer.collectives.iter().map(|it| [it.from.0, it.to.0, it.what.error_nanos].map(|nanos| nanos / 1000)).collect()
    }

    #[test]
    fn a_collective_starts_at_its_first_step_and_not_as_it_is_enqueued() {
        let samples = [Some(0); 5].into_iter().chain((1..=10).map(Some)).chain([None; 2]);
        assert_eq!(timed(samples), [[4500, 14_500, 1000]]);
    }

    #[test]
    fn one_sample_that_misses_it_does_not_end_it() {
        let samples = (0..=10).map(Some).chain([None]).chain((11..=20).map(Some)).chain([None; 2]);
        assert_eq!(timed(samples), [[500, 21_500, 1000]]);
    }

    #[test]
    fn one_that_is_short_or_began_unseen_gets_no_time() {
        assert!(timed([None, Some(30), Some(70), None, None]).is_empty());
        assert!(timed((1..=20).map(Some).chain([None; 2])).is_empty());
    }
}
