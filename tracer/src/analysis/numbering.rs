//! Lines up the calls of a communicator that has no `Seq`, if the calls themselves allow exactly one way.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::HashMap;

use super::facts::Signature;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Body, Collective, MemberId, Timeline};

/// Of each member's first calls.
const MAX_COMPARED: usize = 512;
const MIN_OVERLAP: usize = 2;

#[derive(Default)]
pub struct Numbering {
    next: HashMap<MemberId, u64>,
    pub unaligned: BTreeSet<String>,
}

fn counts(collective: &Collective) -> bool {
    collective.is_meeting() && collective.elements_in != Some(0)
}

impl Numbering {
    pub fn new(timeline: &Timeline) -> Result<Self, SpillError> {
        let (meta, mut numbering) = (&timeline.meta, Self::default());
        let mut calls: BTreeMap<&str, (bool, BTreeMap<MemberId, Vec<Signature>>)> = BTreeMap::new();
        for item in meta.has_unnumbered.then(|| timeline.items()).into_iter().flatten() {
            let Body::Collective(collective) = item?.body else { continue };
            let Some((member, name)) = collective.member.and_then(|it| Some((it, meta[it].communicator.as_deref()?)))
            else {
                continue;
            };
            let (has_seq, members) = calls.entry(name).or_default();
            *has_seq |= collective.seq.is_some();
            let own = members.entry(member).or_default();
            own.extend((counts(&collective) && own.len() < MAX_COMPARED).then(|| Signature::of(&collective)));
        }
        for (name, (_, members)) in calls.into_iter().filter(|(_, (has_seq, members))| !has_seq && members.len() > 1) {
            let reference = members.values().max_by_key(|calls| calls.len()).expect("there are some");
            let is_whole = |member: MemberId| meta.gaps.iter().all(|gap| gap.process != Some(meta[member].process));
            let places = members
                .iter()
                .map(|(&member, own)| Some((member, place(own, reference).filter(|_| is_whole(member))?)));
            match places.collect::<Option<Vec<_>>>() {
                Some(places) => numbering.next.extend(places),
                None => numbering.unaligned.extend((!reference.is_empty()).then(|| name.to_owned())),
            }
        }
        Ok(numbering)
    }

    /// A number that is equal on all members, and is not the library's.
    pub fn next(&mut self, member: MemberId, collective: &Collective) -> Option<u64> {
        let next = self.next.get_mut(&member).filter(|_| counts(collective))?;
        Some(std::mem::replace(next, next.saturating_add(1)))
    }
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
        let kind = CollectiveKind::AllReduce;
        counts
            .iter()
            .map(|&count| Signature { kind, count: Some(count), dtype: None, op: None, root: None, after: None })
            .collect()
    }

    #[test]
    fn calls_are_lined_up_only_where_one_way_fits() {
        assert_eq!(place(&calls(&[3, 4, 5, 6]), &calls(&[1, 2, 3, 4, 5])), Some(MAX_COMPARED as u64 + 2));
        assert_eq!(place(&calls(&[1, 2, 3, 4]), &calls(&[2, 3, 4, 5])), Some(MAX_COMPARED as u64 - 1));
        assert_eq!(place(&calls(&[1, 2, 1, 2]), &calls(&[1, 2, 1, 2, 1, 2])), None);
    }
}
