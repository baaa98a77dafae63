//! Lines up the calls of a communicator that has no `Seq`, if their arguments and their times allow exactly one way.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::Signature;
use crate::timeline::sorter::SpillError;
use crate::timeline::{
    Body, Collective, Coverage, Ending, MemberId, Metadata, Part, ProcessId, Timeline, Topic, UnixNanos, items_of,
};

/// Of each member's first calls.
const MAX_COMPARED: usize = 512;
const MIN_OVERLAP: usize = 2;

#[derive(Default)]
pub struct Numbering {
    /// A number for each member's first call. They are equal for one collective, and are not the library's.
    starts: HashMap<MemberId, u64>,
    pub unaligned: BTreeSet<String>,
}

#[derive(Default)]
struct FirstCalls {
    has_seq: bool,
    calls: Vec<Unnumbered>,
}

#[derive(Clone, Copy)]
struct Unnumbered {
    signature: Signature,
    entered: UnixNanos,
    stream: Option<u64>,
    /// When its host first knew it to be over.
    over: Option<UnixNanos>,
}

impl Unnumbered {
    /// No member gets through a synchronizing collective before all have entered it.
    fn may_be(&self, other: &Self, uncertainty: u64) -> bool {
        let is_over_before = |one: &Self, two: &Self| one.over.is_some_and(|over| over.plus(uncertainty) < two.entered);
        let are_apart =
            self.signature.kind.synchronizes() && (is_over_before(self, other) || is_over_before(other, self));
        self.signature == other.signature && !are_apart
    }
}

fn counts(call: &Collective) -> bool {
    call.is_meeting() && call.elements_in != Some(0)
}

/// The number of this call, if it gets one.
pub fn next(counter: &mut u64, call: &Collective) -> Option<u64> {
    counts(call).then(|| std::mem::replace(counter, counter.saturating_add(1)))
}

impl Numbering {
    pub fn new(timeline: &Timeline, coverage: &[Coverage]) -> Result<Self, SpillError> {
        let meta = &timeline.meta;
        let mut numbering = Self::default();
        if !meta.has_unnumbered {
            return Ok(numbering);
        }
        let mut communicators: BTreeMap<&str, BTreeMap<MemberId, FirstCalls>> = BTreeMap::new();
        for (member, calls) in timeline.map_processes(|_, parts| first_calls(parts))?.into_iter().flatten() {
            if let Some(name) = &meta[member].communicator {
                communicators.entry(name).or_default().insert(member, calls);
            }
        }
        for (name, members) in communicators {
            if members.len() < 2 || members.values().any(|calls| calls.has_seq) {
                continue;
            }
            let Some((&longest, reference)) = members.iter().max_by_key(|(_, own)| own.calls.len()) else { continue };
            let reference = &reference.calls;
            let start = |(&member, own): (&MemberId, &FirstCalls)| {
                if coverage[meta[member].process.0 as usize].last_gap(Topic::Progress).is_some() {
                    None
                } else if member == longest {
                    Some((member, MAX_COMPARED as u64))
                } else {
                    Some((member, place(&own.calls, reference, clock_uncertainty(meta, member, longest))?))
                }
            };
            match members.iter().map(start).collect::<Option<Vec<_>>>() {
                Some(starts) => numbering.starts.extend(starts),
                None if reference.is_empty() => {}
                None => _ = numbering.unaligned.insert(name.into()),
            }
        }
        Ok(numbering)
    }

    pub fn counters(&self, meta: &Metadata, process: ProcessId) -> HashMap<MemberId, u64> {
        let own = self.starts.iter().filter(|(member, _)| meta[**member].process == process);
        own.map(|(&member, &start)| (member, start)).collect()
    }
}

fn first_calls(parts: &[Part]) -> Result<BTreeMap<MemberId, FirstCalls>, SpillError> {
    let mut members: BTreeMap<_, FirstCalls> = BTreeMap::new();
    for item in items_of(parts) {
        let item = item?;
        match &item.body {
            Body::Collective(call) => {
                let Some(member) = call.member else { continue };
                let own = members.entry(member).or_default();
                own.has_seq |= call.seq.is_some();
                if call.seq.is_none() && counts(call) && own.calls.len() < MAX_COMPARED {
                    let signature = Signature::of(call);
                    // A call of a group is launched only at the group's end, which a wait may come before.
                    let stream = call.stream.filter(|_| !call.grouped);
                    own.calls.push(Unnumbered { signature, entered: item.start, stream, over: None });
                }
            }
            Body::Call(wait) if wait.drains && item.ending == Ending::Seen && !wait.has_failed() => {
                for own in members.values_mut() {
                    own.note_drain(wait.stream, item.end());
                }
            }
            _ => {}
        }
    }
    Ok(members)
}

impl FirstCalls {
    /// `stream` is `None` for a wait for the whole device.
    fn note_drain(&mut self, stream: Option<u64>, end: UnixNanos) {
        let open = self.calls.iter_mut().rev().take_while(|call| call.over.is_none());
        for call in open.filter(|call| call.stream.is_some() && (stream.is_none() || stream == call.stream)) {
            call.over = Some(end);
        }
    }
}

fn clock_uncertainty(meta: &Metadata, one: MemberId, other: MemberId) -> u64 {
    let hosts = [one, other].map(|member| meta[meta[member].process].host);
    if hosts[0] == hosts[1] {
        return 0;
    }
    hosts.iter().filter_map(|&host| meta[host].clock.uncertainty_nanos).fold(0, u64::saturating_add)
}

/// Where `own` starts, counted from [`MAX_COMPARED`] calls before `reference` does.
fn place(own: &[Unnumbered], reference: &[Unnumbered], uncertainty: u64) -> Option<u64> {
    let overlap = MIN_OVERLAP.max(own.len() / 2);
    let fits = |a: &[Unnumbered], b: &[Unnumbered]| {
        a.len().min(b.len()) >= overlap && a.iter().zip(b).all(|(a, b)| a.may_be(b, uncertainty))
    };
    let later = (0..reference.len()).filter(|&skip| fits(own, &reference[skip..])).map(|skip| MAX_COMPARED + skip);
    let earlier = (1..own.len()).filter(|&skip| fits(&own[skip..], reference)).map(|skip| MAX_COMPARED - skip);
    let mut places = later.chain(earlier);
    places.next().filter(|_| places.next().is_none()).map(|place| place as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::CollectiveKind;

    fn call(count: u64) -> Unnumbered {
        let signature = Signature { count: Some(count), ..Signature::of_kind(CollectiveKind::AllReduce) };
        Unnumbered { signature, entered: UnixNanos(0), stream: None, over: None }
    }

    fn calls(counts: &[u64]) -> Vec<Unnumbered> {
        counts.iter().copied().map(call).collect()
    }

    /// Like calls, 100 ns apart. Each is entered `late` into its turn, and over 90 ns into it.
    fn turns(turns: std::ops::Range<i64>, late: i64) -> Vec<Unnumbered> {
        let at = |turn, nanos| UnixNanos(100 * turn + nanos);
        turns.map(|turn| Unnumbered { entered: at(turn, late), over: Some(at(turn, 90)), ..call(1) }).collect()
    }

    #[test]
    fn calls_are_lined_up_only_where_one_way_fits() {
        assert_eq!(place(&calls(&[3, 4, 5, 6]), &calls(&[1, 2, 3, 4, 5]), 0), Some(MAX_COMPARED as u64 + 2));
        assert_eq!(place(&calls(&[1, 2, 3, 4]), &calls(&[2, 3, 4, 5]), 0), Some(MAX_COMPARED as u64 - 1));
        assert_eq!(place(&calls(&[1, 2, 1, 2]), &calls(&[1, 2, 1, 2, 1, 2]), 0), None);
    }

    #[test]
    fn like_calls_are_lined_up_by_time_unless_the_clocks_allow_two_ways() {
        assert_eq!(place(&turns(1..9, 80), &turns(0..9, 0), 0), Some(MAX_COMPARED as u64 + 1));
        assert_eq!(place(&turns(1..9, 80), &turns(0..9, 0), 100), None);
    }
}
