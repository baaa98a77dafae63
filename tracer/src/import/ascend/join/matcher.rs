//! Finds the dequeue that a launch lies in. Both ends of an interval count, and a second candidate means none.

use std::collections::BTreeMap;
use std::iter::Peekable;

use foldhash::HashMap;

use super::marks::{Interval, Kind};
use crate::timeline::sorter::SpillError;
use crate::timeline::{TrackId, UnixNanos};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Found(Interval),
    NotFound,
    Ambiguous,
}

impl Outcome {
    pub fn dequeue(self) -> Option<Interval> {
        if let Self::Found(dequeue) = self { Some(dequeue) } else { None }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Found(_) => "FOUND",
            Self::NotFound => "NOT_FOUND",
            Self::Ambiguous => "AMBIGUOUS",
        }
    }
}

/// The intervals of one thread and kind that have started, by their ends.
type Started = BTreeMap<(UnixNanos, u64), Interval>;

#[derive(Default)]
struct Thread {
    dequeues: Started,
    calls: Started,
}

pub struct Matcher<I: Iterator> {
    upcoming: Peekable<I>,
    threads: HashMap<TrackId, Thread>,
}

fn forget_before(started: &mut Started, time: UnixNanos) {
    while started.first_key_value().is_some_and(|(key, _)| key.0 < time) {
        started.pop_first();
    }
}

impl<I: Iterator<Item = Result<Interval, SpillError>>> Matcher<I> {
    /// The intervals come in order of start.
    pub fn new(intervals: I) -> Self {
        Self { upcoming: intervals.peekable(), threads: HashMap::default() }
    }

    /// Launches come in order of time. Also gives the recorded call that the launch lies in.
    pub fn find(
        &mut self,
        track: TrackId,
        time: UnixNanos,
        mut visit: impl FnMut(&Interval),
    ) -> Result<(Outcome, Option<Interval>), SpillError> {
        while let Some(interval) = self.upcoming.next_if(|next| next.as_ref().map_or(true, |next| next.start <= time)) {
            let interval = interval?;
            let thread = self.threads.entry(interval.track).or_default();
            let started = if interval.kind == Kind::Call { &mut thread.calls } else { &mut thread.dequeues };
            started.insert((interval.end, interval.place), interval);
            forget_before(started, time);
        }
        let thread = self.threads.entry(track).or_default();
        forget_before(&mut thread.dequeues, time);
        forget_before(&mut thread.calls, time);
        let mut candidates = thread.dequeues.values().inspect(|candidate| visit(candidate));
        let outcome = match (candidates.next(), candidates.next()) {
            (Some(only), None) => Outcome::Found(*only),
            (None, _) => Outcome::NotFound,
            _ => Outcome::Ambiguous,
        };
        Ok((outcome, thread.calls.values().next().copied()))
    }
}
