//! The three clocks of a host, kept apart by type.

use serde::{Deserialize, Serialize};

/// Nanoseconds since the Unix epoch: the clock of every timeline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UnixNanos(pub i64);

/// `CLOCK_MONOTONIC`: the clock of every probe hit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MonotonicNanos(pub u64);

/// `CLOCK_MONOTONIC_RAW`, which NTP does not slew: the clock of msprof.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RawNanos(pub u64);

impl UnixNanos {
    /// Nanoseconds since `earlier`, or 0 if that is later.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0).max(0) as u64
    }

    pub fn plus(self, nanos: u64) -> Self {
        Self(self.0.saturating_add_unsigned(nanos))
    }

    pub fn minus(self, nanos: u64) -> Self {
        Self(self.0.saturating_sub_unsigned(nanos))
    }
}

/// From one moment to another, with both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Interval {
    pub from: UnixNanos,
    pub to: UnixNanos,
}

impl Interval {
    pub fn new(from: UnixNanos, to: UnixNanos) -> Self {
        Self { from, to }
    }

    pub fn nanos(self) -> u64 {
        self.to.since(self.from)
    }

    pub fn touches(self, other: Self) -> bool {
        self.from <= other.to && other.from <= self.to
    }

    /// The nanoseconds that lie in both.
    pub fn overlap(self, other: Self) -> u64 {
        self.to.min(other.to).since(self.from.max(other.from))
    }

    /// The least that holds both.
    pub fn widened(self, other: Option<Self>) -> Self {
        other.map_or(self, |other| Self::new(self.from.min(other.from), self.to.max(other.to)))
    }
}

/// One moment on all three clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockReading {
    pub monotonic: MonotonicNanos,
    pub raw: RawNanos,
    pub wall: UnixNanos,
}

/// How one host's clocks map to the timeline's.
#[derive(Clone, Debug, Default)]
pub struct HostClock {
    /// About one a second, in order of monotonic time. Empty for a host that is known only from an imported trace.
    pub readings: Vec<ClockReading>,
    /// Wall less monotonic at the first reading. It stays fixed, so a step of the wall clock bends no span.
    offset: Option<i64>,
    /// How far this host's times may be from the other hosts', once they have been aligned.
    pub uncertainty_nanos: Option<u64>,
    /// Nothing measured that.
    pub is_assumed: bool,
}

impl HostClock {
    pub fn add(&mut self, reading: ClockReading) {
        self.offset.get_or_insert(reading.wall.0.saturating_sub_unsigned(reading.monotonic.0));
        let place = self.readings.partition_point(|earlier| earlier.monotonic <= reading.monotonic);
        self.readings.insert(place, reading);
    }

    /// Between two readings, the raw clock is taken to drift evenly. Outside them it keeps the nearest one's distance.
    pub fn unix_of_raw(&self, raw: RawNanos) -> Option<UnixNanos> {
        let next = self.readings.partition_point(|reading| reading.raw <= raw);
        let before = self.readings.get(next.saturating_sub(1))?;
        let distance = |reading: &ClockReading| i128::from(reading.monotonic.0) - i128::from(reading.raw.0);
        let (into, after) = (
            i128::from(raw.0) - i128::from(before.raw.0),
            self.readings.get(next).filter(|after| next > 0 && after.raw > before.raw),
        );
        let drift = after.map_or(0, |after| {
            (distance(after) - distance(before)).saturating_mul(into) / i128::from(after.raw.0 - before.raw.0)
        });
        Some(self.unix(MonotonicNanos((i128::from(raw.0) + distance(before) + drift).try_into().ok()?)))
    }

    pub fn unix(&self, time: MonotonicNanos) -> UnixNanos {
        UnixNanos(self.offset.unwrap_or(0)).plus(time.0)
    }
}
