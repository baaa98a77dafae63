//! Brings the hosts of a job onto one clock. Wall clocks come first, and collectives whose completion was seen refine
//! them: all members of one finish within a short time of each other.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use super::sorter::SpillError;
use super::{Body, CallRole, CollectiveKind, Ending, HostId, MemberId, Metadata, Timeline, Timing, UnixNanos};

/// What NTP is taken to keep hosts within, where nothing measures it.
pub const ASSUMED_NANOS: u64 = 25_000_000;
/// An offset is the middle of this many neighbouring measurements.
const WINDOW: usize = 9;
const MAX_SAMPLES: usize = 2048;
const MAX_OPEN: usize = 1 << 16;

/// The end of a collective on one host, and how long that member was inside.
type Completion = (HostId, UnixNanos, u64);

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
        fn middle<T: Ord + Copy>(values: impl Iterator<Item = T>) -> T {
            let mut values: Vec<_> = values.collect();
            values.sort_unstable();
            values[values.len() / 2]
        }
        let around = |index: usize| {
            samples[index.saturating_sub(WINDOW / 2).min(samples.len().saturating_sub(WINDOW))..].iter().take(WINDOW)
        };
        let smoothed = |index| middle(around(index).map(|sample| sample.ahead));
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
        Self { points, uncertainty: self.uncertainty.saturating_add(middle(errors)) }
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
    let mut edges: BTreeMap<_, Samples> = BTreeMap::new();
    let mut open: HashMap<(&str, CollectiveKind, u64), (Completion, Option<Completion>)> = HashMap::default();
    // By process, its last enqueued collective: the next wait on that stream ends when that does.
    let mut enqueued: HashMap<_, (MemberId, CollectiveKind, u64, Option<u64>)> = HashMap::default();
    for item in meta.has_completions.then(|| timeline.items()).into_iter().flatten() {
        let item = item?;
        let process = meta[item.track].process;
        let completed = match &item.body {
            Body::Collective(it) => {
                let key = it
                    .member
                    .zip(it.seq)
                    .filter(|_| it.kind.synchronizes() && it.is_meeting())
                    .map(|(member, seq)| (member, it.kind, seq, it.stream));
                if it.timing != Timing::HostCompletion {
                    enqueued.remove(&process);
                    enqueued.extend(key.map(|key| (process, key)));
                }
                key.filter(|_| it.timing == Timing::HostCompletion)
            }
            Body::Device(task) => {
                let own = task.collective.as_ref().filter(|it| it.kind.synchronizes());
                own.and_then(|it| Some((it.member?, it.kind, it.seq?, None)))
            }
            Body::Call(call) if call.role == CallRole::Synchronize => {
                enqueued.remove(&process).filter(|key| call.stream.is_some() && call.stream == key.3)
            }
            _ => None,
        };
        let Some((name, kind, seq)) =
            completed.filter(|_| item.ending == Ending::Seen).and_then(|it| Some((name_of(meta, it.0)?, it.1, it.2)))
        else {
            continue;
        };
        if open.len() >= MAX_OPEN {
            open.clear();
        }
        let own = (machine[meta[process].host.0 as usize], item.end(), item.duration);
        // The member that waited least gives the tightest sample.
        let (first, other) = open.entry((name, kind, seq)).or_insert((own, None));
        let partner = if first.0 != own.0 {
            *other = Some(own);
            Some(*first)
        } else {
            let is_tighter = own.2 < first.2;
            *first = if is_tighter { own } else { *first };
            other.filter(|_| is_tighter)
        };
        for (from, to) in partner.into_iter().flat_map(|partner| [(partner, own), (own, partner)]) {
            let sample = Sample { at: to.1, ahead: from.1.0.saturating_sub(to.1.0), slack: from.2.min(to.2) };
            edges.entry((from.0, to.0)).or_default().add(sample);
        }
    }
    Ok(edges)
}

fn name_of(meta: &Metadata, member: MemberId) -> Option<&str> {
    meta[member].communicator.as_deref()
}
