//! When a process waited, and when it stayed away from its peers. A long recording is kept more coarsely, in such a way
//! that its long waits, and the long times between waits, stay as they were.

use serde::{Deserialize, Serialize};

use crate::timeline::{Interval, UnixNanos};

/// A rank that has made no collective for this long may have stalled its peers.
pub const MIN_SILENCE_NANOS: u64 = 800_000_000;
const MAX_SILENCES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WaitLog {
    /// In order of time.
    pub spells: Vec<Spell>,
    /// The longest times from one of its collectives to the next.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub silences: Vec<Interval>,
}

/// One wait, or several with what lay between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Spell {
    pub from: UnixNanos,
    pub nanos: u64,
    /// The part of that between its waits.
    #[serde(skip_serializing_if = "is_zero")]
    pub busy: u64,
    /// For so long after its end, the device is known to have had nothing to do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle: Option<u64>,
    /// The device was also idle after one of its earlier waits.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hides_idle: bool,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

impl Spell {
    pub fn time(&self) -> Interval {
        Interval::new(self.from, self.end())
    }

    pub fn end(&self) -> UnixNanos {
        self.from.plus(self.nanos)
    }

    pub fn is_one_wait(&self) -> bool {
        self.busy == 0
    }

    fn join(&mut self, later: &Self) {
        self.busy = self.busy.saturating_add(later.from.since(self.end())).saturating_add(later.busy);
        self.nanos = self.nanos.max(later.end().since(self.from));
        self.hides_idle |= self.idle.is_some() || later.hides_idle;
        self.idle = later.idle;
    }
}

impl WaitLog {
    /// Waits come in order of start.
    #[inline]
    pub fn add_wait(&mut self, time: Interval, max_spells: usize) {
        let spell = Spell { from: time.from, nanos: time.nanos(), ..Spell::default() };
        match self.spells.last_mut() {
            Some(last) if time.to <= last.end() => {}
            Some(last) if time.from <= last.end() => last.join(&spell),
            _ => {
                self.spells.push(spell);
                self.make_room(max_spells);
            }
        }
    }

    /// The device has had nothing to do from the end of the last wait until then.
    pub fn extend_idle(&mut self, until: UnixNanos) {
        if let Some(last) = self.spells.last_mut() {
            last.idle = Some(until.since(last.end()));
        }
    }

    pub fn add_silence(&mut self, silence: Interval) {
        self.silences.push(silence);
        self.silences.sort_by_key(|silence| std::cmp::Reverse(silence.nanos()));
        self.silences.truncate(MAX_SILENCES);
    }

    pub fn merge(&mut self, later: Self, max_spells: usize) {
        self.spells.extend(later.spells);
        // An agent learns of a wait only as it ends.
        self.spells.sort_by_key(|spell| spell.from);
        self.spells.dedup_by(|later, earlier| {
            let overlaps = later.from < earlier.end();
            if overlaps {
                earlier.join(later);
            }
            overlaps
        });
        self.make_room(max_spells);
        for silence in later.silences {
            self.add_silence(silence);
        }
    }

    #[inline]
    fn make_room(&mut self, max_spells: usize) {
        if self.spells.len() > max_spells {
            self.coarsen(max_spells / 2);
        }
    }

    /// Joins the neighbours that span the least together, until so many are left.
    pub fn coarsen(&mut self, spells: usize) {
        let Some((first, last)) = self.spells.first().zip(self.spells.last()) else { return };
        let mut grain = (last.end().since(first.from) / (8 * spells as u64)).max(1);
        while self.spells.len() > spells {
            self.spells.dedup_by(|later, earlier| {
                let joins = later.end().since(earlier.from) <= grain;
                if joins {
                    earlier.join(later);
                }
                joins
            });
            grain = grain.saturating_add(grain.div_ceil(2));
        }
    }

    pub fn touching(&self, time: Interval) -> impl Iterator<Item = &Spell> {
        let first = self.spells.partition_point(|spell| spell.end() < time.from);
        self.spells[first..].iter().take_while(move |spell| spell.from <= time.to)
    }

    /// In nanoseconds. The waits of a spell count as spread evenly over it.
    pub fn waited_in(&self, time: Interval) -> f64 {
        let part =
            |spell: &Spell| spell.time().overlap(time) as f64 * (1.0 - spell.busy as f64 / spell.nanos.max(1) as f64);
        self.touching(time).map(part).sum()
    }

    /// The single wait that has most of this time.
    pub fn longest_wait_in(&self, time: Interval) -> Option<Interval> {
        let waits = self.touching(time).filter(|spell| spell.is_one_wait()).map(Spell::time);
        waits.max_by_key(|wait| wait.overlap(time))
    }

    /// The last moment before `time` at which its device is known to have been idle.
    pub fn last_idle(&self, time: UnixNanos) -> Option<UnixNanos> {
        /// A host may wait for single events, or block in launches, after it has waited for everything.
        const MAX_LATER_WAITS: usize = 8;
        let begun = &self.spells[..self.spells.partition_point(|spell| spell.from < time)];
        for spell in begun.iter().rev().take(MAX_LATER_WAITS) {
            match spell.idle {
                Some(idle) if spell.end() <= time => return Some(spell.end().plus(idle).min(time)),
                _ if spell.hides_idle => return None,
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn interval(from: i64, to: i64) -> Interval {
        Interval::new(UnixNanos(from), UnixNanos(to))
    }

    #[test]
    fn a_long_recording_keeps_its_total_its_long_wait_and_its_long_pause() {
        let mut log = WaitLog::default();
        let mut time = 0;
        for step in 0..10_000 {
            let wait = if step == 3000 { 20_000 } else { 4 };
            log.add_wait(interval(time, time + wait), 64);
            time += wait + if step == 7000 { 20_000 } else { 6 };
        }
        assert!(log.spells.len() <= 64);
        assert!((log.waited_in(interval(0, time)) - (9999.0 * 4.0 + 20_000.0)).abs() < 1e-6);
        assert_eq!(log.longest_wait_in(interval(0, time)), Some(interval(30_000, 50_000)));
        assert_eq!(log.waited_in(interval(90_000, 110_000)), 0.0);
    }
}
