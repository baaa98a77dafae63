//! Brings the hosts of a job onto one clock. Wall clocks come first, and collectives whose completion was seen refine
//! them: all members of one finish within a short time of each other.

mod completions;

use std::collections::{BTreeMap, VecDeque};

use completions::Completion;
use foldhash::HashMap;

use super::sorter::{Merge, SpillError};
use super::{HostId, Timeline, UnixNanos, median};

/// What NTP is taken to keep hosts within, where nothing measures it.
pub const ASSUMED_NANOS: u64 = 25_000_000;
/// An offset is the median of this many neighbouring measurements.
const WINDOW: usize = 9;
const MAX_SAMPLES: usize = 2048;
const MAX_OPEN: usize = 1 << 16;

/// A host's own time, how far the other host's clock is ahead of it then, and how far the measurement can be off.
#[derive(Clone, Copy)]
struct Sample {
    at: UnixNanos,
    ahead: i64,
    slack: u64,
}

/// Evenly spread samples: when it is full, every other one goes.
#[derive(Default)]
struct Samples {
    kept: Vec<Sample>,
    seen: u64,
    thinned: u32,
}

impl Samples {
    fn add(&mut self, sample: Sample) {
        self.kept.extend(self.seen.is_multiple_of(1 << self.thinned).then_some(sample));
        self.seen += 1;
        if self.kept.len() == MAX_SAMPLES {
            (self.kept, self.thinned) = (self.kept.iter().copied().step_by(2).collect(), self.thinned + 1);
        }
    }
}

/// What to add to a host's times, at some of them.
#[derive(Clone, Default)]
struct Correction {
    points: Vec<(UnixNanos, i64)>,
    uncertainty: u64,
}

impl Correction {
    /// The nearest point's, so that a step of the clock spoils little around it.
    fn apply(&self, time: UnixNanos) -> UnixNanos {
        let next = self.points.partition_point(|point| point.0 < time);
        let near = self.points[next.saturating_sub(1)..].iter().take(2).min_by_key(|point| point.0.0.abs_diff(time.0));
        UnixNanos(time.0.saturating_add(near.map_or(0, |point| point.1)))
    }

    fn beyond(&self, samples: &[Sample]) -> Self {
        let around = |index: usize| {
            samples[index.saturating_sub(WINDOW / 2).min(samples.len().saturating_sub(WINDOW))..].iter().take(WINDOW)
        };
        let smoothed = |index| median(around(index).map(|sample| sample.ahead)).unwrap_or(0);
        let mut points: Vec<_> = (samples.iter().enumerate())
            .map(|(index, sample)| {
                (
                    sample.at,
                    self.apply(UnixNanos(sample.at.0.saturating_add(smoothed(index)))).0.saturating_sub(sample.at.0),
                )
            })
            .collect();
        points.sort_unstable();
        let errors = (0..samples.len()).map(|index| {
            // Each neighbour bounds the error, so the tightest of them does.
            let centre = smoothed(index);
            around(index).map(|it| it.slack.saturating_add(it.ahead.abs_diff(centre))).min().unwrap_or(0)
        });
        Self { points, uncertainty: self.uncertainty.saturating_add(median(errors).unwrap_or(0)) }
    }
}

pub fn align(mut timeline: Timeline) -> Result<Timeline, SpillError> {
    let meta = &timeline.meta;
    // Hosts that share a boot id are one machine under several names.
    let mut machines = HashMap::default();
    let machine: Vec<_> = (0..)
        .map(HostId)
        .zip(&meta.hosts)
        .map(|(id, host)| *machines.entry(host.boot_id.as_ref().unwrap_or(&host.name)).or_insert(id))
        .collect();
    if machines.len() < 2 {
        return Ok(timeline);
    }
    let edges = measure(&timeline, &machine)?;
    let mut corrections = BTreeMap::from([(HostId(0), Correction::default())]);
    let mut queue = VecDeque::from([HostId(0)]);
    while let Some(known) = queue.pop_front() {
        for (&(_, other), samples) in
            edges.range((known, HostId(0))..=(known, HostId(u32::MAX))).filter(|(_, it)| it.kept.len() >= 3)
        {
            if !corrections.contains_key(&other) {
                corrections.insert(other, corrections[&known].beyond(&samples.kept));
                queue.push_back(other);
            }
        }
    }
    let meta = &mut timeline.meta;
    for (host, machine) in meta.hosts.iter_mut().zip(&machine) {
        host.clock.is_assumed = !corrections.contains_key(machine);
        host.clock.uncertainty_nanos = Some(corrections.get(machine).map_or(ASSUMED_NANOS, |it| it.uncertainty));
    }
    if corrections.len() == 1 {
        return Ok(timeline);
    }
    let by_process: Vec<_> =
        meta.processes.iter().map(|process| corrections.get(&machine[process.host.0 as usize])).collect();
    let shift =
        |process: super::ProcessId, time: UnixNanos| by_process[process.0 as usize].map_or(time, |it| it.apply(time));
    meta.shift(shift);
    timeline.change_items(|process, item| item.start = shift(process, item.start))?;
    Ok(timeline)
}

/// For each two machines, samples of how far the first is ahead of the second.
fn measure(timeline: &Timeline, machine: &[HostId]) -> Result<BTreeMap<(HostId, HostId), Samples>, SpillError> {
    let meta = &timeline.meta;
    let by_process = completions::of_each_process(timeline)?;
    let mut edges: BTreeMap<_, Samples> = BTreeMap::new();
    let mut open: HashMap<_, Meeting> = HashMap::default();
    let mut merge = Merge::new(&by_process);
    while let Some(row) = merge.next() {
        let Completion { call, end, duration } = row?.value()?;
        let member = &meta[call.member];
        let Some(communicator) = member.communicator.as_deref() else { continue };
        if open.len() >= MAX_OPEN {
            open.clear();
        }
        let own = End { machine: machine[meta[member.process].host.0 as usize], time: end, waited: duration };
        let meeting = open.entry((communicator, call.kind, call.seq)).or_insert(Meeting { first: own, other: None });
        let Some(partner) = meeting.partner_of(own) else { continue };
        for (from, to) in [(partner, own), (own, partner)] {
            let ahead = from.time.0.saturating_sub(to.time.0);
            let sample = Sample { at: to.time, ahead, slack: from.waited.min(to.waited) };
            edges.entry((from.machine, to.machine)).or_default().add(sample);
        }
    }
    Ok(edges)
}

/// The end of a collective on one machine, and how long that member was inside.
#[derive(Clone, Copy)]
struct End {
    machine: HostId,
    time: UnixNanos,
    waited: u64,
}

/// The ends of one collective so far.
struct Meeting {
    /// Of the first machine's members, the one that waited least, which gives the tightest sample.
    first: End,
    /// The latest from any other machine.
    other: Option<End>,
}

impl Meeting {
    /// Takes one more, and returns the end that it makes a new sample with.
    fn partner_of(&mut self, own: End) -> Option<End> {
        if own.machine != self.first.machine {
            self.other = Some(own);
            Some(self.first)
        } else if own.waited < self.first.waited {
            self.first = own;
            self.other
        } else {
            None
        }
    }
}
