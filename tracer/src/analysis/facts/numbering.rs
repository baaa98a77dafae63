//! Lines up the calls of a communicator that has no `Seq`, if the calls themselves allow exactly one way.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::Signature;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Body, Collective, Coverage, MemberId, Metadata, Part, ProcessId, Timeline, Topic, items_of};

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
    signatures: Vec<Signature>,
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
            let signatures = members.values().map(|calls| &*calls.signatures);
            let reference = signatures.max_by_key(|signatures| signatures.len()).unwrap_or_default();
            let start = |(&member, calls): (&MemberId, &FirstCalls)| {
                let is_whole = coverage[meta[member].process.0 as usize].last_gap(Topic::Progress).is_none();
                Some((member, place(&calls.signatures, reference).filter(|_| is_whole)?))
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
        let Body::Collective(call) = item?.body else { continue };
        let Some(member) = call.member else { continue };
        let own = members.entry(member).or_default();
        own.has_seq |= call.seq.is_some();
        if call.seq.is_none() && counts(&call) && own.signatures.len() < MAX_COMPARED {
            own.signatures.push(Signature::of(&call));
        }
    }
    Ok(members)
}

/// Where `own` starts, counted from [`MAX_COMPARED`] calls before `reference` does.
fn place(own: &[Signature], reference: &[Signature]) -> Option<u64> {
    let overlap = MIN_OVERLAP.max(own.len() / 2);
    let fits =
        |a: &[Signature], b: &[Signature]| a.len().min(b.len()) >= overlap && a.iter().zip(b).all(|(a, b)| a == b);
    let later = (0..reference.len()).filter(|&skip| fits(own, &reference[skip..])).map(|skip| MAX_COMPARED + skip);
    let earlier = (1..own.len()).filter(|&skip| fits(&own[skip..], reference)).map(|skip| MAX_COMPARED - skip);
    let mut places = later.chain(earlier);
    places.next().filter(|_| places.next().is_none()).map(|place| place as u64)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::timeline::CollectiveKind;

    fn calls(counts: &[u64]) -> Vec<Signature> {
        counts
            .iter()
            .map(|&count| Signature { count: Some(count), ..Signature::of_kind(CollectiveKind::AllReduce) })
            .collect()
    }

    #[test]
    fn calls_are_lined_up_only_where_one_way_fits() {
        assert_eq!(place(&calls(&[3, 4, 5, 6]), &calls(&[1, 2, 3, 4, 5])), Some(MAX_COMPARED as u64 + 2));
        assert_eq!(place(&calls(&[1, 2, 3, 4]), &calls(&[2, 3, 4, 5])), Some(MAX_COMPARED as u64 - 1));
        assert_eq!(place(&calls(&[1, 2, 1, 2]), &calls(&[1, 2, 1, 2, 1, 2])), None);
    }
}
