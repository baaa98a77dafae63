//! Gathers the members of each collective, and compares when they came and what they passed.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::Signature;
use crate::timeline::sorter::{Merge, Sorted, Sorter, SpillError};
use crate::timeline::{CollectiveKind, Interval, MemberId, Metadata, PROCESS_RUN_BYTES, ProcessId, Store, UnixNanos};

/// An arrival counts as late from this far behind the median.
pub const LATE_NANOS: u64 = 1_000_000;
/// The columns of the heat map.
pub const HEAT_COLUMNS: usize = 96;
/// Of one communicator.
pub const MAX_DISAGREEMENTS: usize = 8;

/// Past this many delays, the shortest are left out.
pub const MAX_DELAYS: usize = 1 << 18;

/// One member's entry into a numbered collective.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Arrival {
    pub member: MemberId,
    #[serde(skip)]
    pub series: Option<CollectiveKind>,
    #[serde(skip)]
    pub seq: u64,
    pub time: UnixNanos,
    pub signature: Signature,
}

/// Over the collectives in which every recorded member was seen.
#[derive(Default)]
pub struct Meetings {
    /// By member.
    pub lateness: Vec<Lateness>,
    /// The first few of each communicator, in order of time.
    pub disagreements: Vec<Disagreement>,
    /// By process, nanoseconds of lateness in each column.
    pub heat: BTreeMap<ProcessId, Vec<u64>>,
    /// In no order.
    pub delays: Vec<Delay>,
}

/// A collective that its last member came late to.
#[derive(Clone, Copy, Debug)]
pub struct Delay {
    pub last: MemberId,
    /// From the median arrival to the last.
    pub time: Interval,
}

#[derive(Clone, Debug, Default)]
pub struct Lateness {
    pub meetings: u64,
    /// How many it came late to, and by how much in all.
    pub late: u64,
    pub late_nanos: u64,
    /// From its own arrival to the last one's, in all.
    pub waited_nanos: u64,
}

#[derive(Clone, Debug)]
pub struct Disagreement {
    pub seq: u64,
    /// In order of arrival.
    pub members: Vec<(MemberId, Signature)>,
}

impl Lateness {
    #[inline]
    pub fn add(&mut self, other: &Self) {
        self.meetings += other.meetings;
        self.late += other.late;
        self.late_nanos = self.late_nanos.saturating_add(other.late_nanos);
        self.waited_nanos = self.waited_nanos.saturating_add(other.waited_nanos);
    }
}

impl Meetings {
    pub fn new(meta: &Metadata) -> Self {
        Self { lateness: vec![Lateness::default(); meta.members.len()], ..Self::default() }
    }

    pub fn of(&self, member: MemberId) -> &Lateness {
        &self.lateness[member.0 as usize]
    }

    pub fn add_heat(&mut self, process: ProcessId, column: usize, nanos: u64) {
        let cell = &mut self.heat.entry(process).or_insert_with(|| vec![0; HEAT_COLUMNS])[column.min(HEAT_COLUMNS - 1)];
        *cell = cell.saturating_add(nanos);
    }

    pub fn add_delay(&mut self, delay: Delay) {
        if self.delays.len() == 2 * MAX_DELAYS {
            self.delays.select_nth_unstable_by_key(MAX_DELAYS, |delay| std::cmp::Reverse(delay.time.nanos()));
            self.delays.truncate(MAX_DELAYS);
        }
        self.delays.push(delay);
    }

    /// Takes the arrivals of all members at one collective.
    pub fn add(&mut self, meta: &Metadata, arrivals: &[Arrival], times: &mut Vec<UnixNanos>) {
        times.clear();
        times.extend(arrivals.iter().map(|arrival| arrival.time));
        let (_, &mut median, later) = times.select_nth_unstable((arrivals.len() - 1) / 2);
        let latest = later.iter().copied().max().unwrap_or(median);
        if latest.since(median) >= LATE_NANOS
            && let Some(last) = arrivals.iter().find(|arrival| arrival.time == latest)
        {
            self.add_delay(Delay { last: last.member, time: Interval::new(median, latest) });
        }
        let extent = meta.extent.unwrap_or_default();
        for &Arrival { member, time, .. } in arrivals {
            let lag = time.since(median);
            let is_late = lag >= LATE_NANOS;
            self.lateness[member.0 as usize].add(&Lateness {
                meetings: 1,
                late: is_late.into(),
                late_nanos: if is_late { lag } else { 0 },
                waited_nanos: latest.since(time),
            });
            if is_late {
                let share = time.since(extent.from) as f64 / (extent.nanos() + 1) as f64;
                self.add_heat(meta[member].process, (share * HEAT_COLUMNS as f64) as usize, lag);
            }
        }
    }
}

/// Brings the arrivals at each collective together, by sorting them.
pub struct Join<'a> {
    meta: &'a Metadata,
    /// By member, an index of `sizes`.
    communicators: Vec<Option<usize>>,
    /// How many members of each made any call, so that one which was only looked at holds up nothing.
    sizes: Vec<usize>,
    store: Arc<Store>,
}

/// A disagreement, and when its last member came.
struct Dated {
    time: UnixNanos,
    disagreement: Disagreement,
}

impl<'a> Join<'a> {
    pub fn new(meta: &'a Metadata) -> Self {
        let mut join = Self { meta, communicators: Vec::new(), sizes: Vec::new(), store: Arc::default() };
        let mut indices = HashMap::default();
        for member in &meta.members {
            let index = member.communicator.as_deref().map(|name| {
                let index = *indices.entry(name).or_insert(join.sizes.len());
                join.sizes.resize(indices.len(), 0);
                join.sizes[index] += usize::from(member.has_calls || member.is_profiled);
                index
            });
            join.communicators.push(index);
        }
        join
    }

    /// For the arrivals of one process.
    pub fn sorter(&self) -> Sorter<Arrival> {
        Sorter::new(self.store.clone(), PROCESS_RUN_BYTES)
    }

    #[inline]
    pub fn add(&self, arrival: &Arrival, sorter: &mut Sorter<Arrival>) -> Result<(), SpillError> {
        let Some(index) = self.communicator(arrival.member).filter(|&index| self.sizes[index] > 1) else {
            return Ok(());
        };
        let series = arrival.series.map_or(0, |kind| kind as i64 + 1);
        sorter.push(((index as i64) << 8 | series, arrival.seq), arrival)
    }

    fn communicator(&self, member: MemberId) -> Option<usize> {
        self.communicators[member.0 as usize]
    }

    /// `see` gets the arrivals at each collective that every member came to.
    pub fn finish(self, arrivals: &[Sorted<Arrival>], mut see: impl FnMut(&[Arrival])) -> Result<Meetings, SpillError> {
        let mut meetings = Meetings::new(self.meta);
        let mut disagreements: Vec<Vec<Dated>> = self.sizes.iter().map(|_| Vec::new()).collect();
        let mut merge = Merge::new(arrivals);
        let mut key = None;
        let mut gathered: Vec<Arrival> = Vec::new();
        let mut times = Vec::new();
        while let Some(row) = merge.next() {
            let row = row?;
            if key.replace(row.key) != Some(row.key) {
                gathered.clear();
            }
            let arrival = Arrival { seq: row.key.1, ..row.value()? };
            // A library may fail to count a call, and give its number to the next too.
            if gathered.last().is_some_and(|last| last.member == arrival.member) {
                continue;
            }
            gathered.push(arrival);
            let Some(index) = self.communicator(arrival.member).filter(|&index| self.sizes[index] == gathered.len())
            else {
                continue;
            };
            meetings.add(self.meta, &gathered, &mut times);
            see(&gathered);
            if Signature::disagree(gathered.iter().map(|arrival| arrival.signature)) {
                keep_if_early(&mut disagreements[index], &mut gathered);
            }
        }
        let mut disagreements: Vec<_> = disagreements.into_iter().flatten().collect();
        disagreements.sort_by_key(|dated| dated.time);
        meetings.disagreements = disagreements.into_iter().map(|dated| dated.disagreement).collect();
        Ok(meetings)
    }
}

fn keep_if_early(earliest: &mut Vec<Dated>, arrivals: &mut [Arrival]) {
    arrivals.sort_by_key(|arrival| arrival.time);
    let Arrival { time, seq, .. } = arrivals[arrivals.len() - 1];
    let members = arrivals.iter().map(|arrival| (arrival.member, arrival.signature)).collect();
    let place = earliest.partition_point(|known| known.time <= time);
    earliest.insert(place, Dated { time, disagreement: Disagreement { seq, members } });
    earliest.truncate(MAX_DISAGREEMENTS);
}
