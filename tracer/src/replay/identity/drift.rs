//! In some libraries a send or a receive adds to the count of its two ranks alone. After one, `Seq` holds only while
//! every member of the communicator is known to have made equally many.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use crate::libraries::communicators::Evidence;
use crate::timeline::{Body, Item, MemberId, Metadata};

/// For each member of such a communicator, the `Seq`s that hold, in order.
#[derive(Default)]
pub struct Drift(HashMap<MemberId, Arc<[Range<u64>]>>);

impl Drift {
    pub fn new(meta: &Metadata, evidence: &BTreeMap<MemberId, Evidence>) -> Self {
        let mut communicators: BTreeMap<_, Vec<MemberId>> = BTreeMap::new();
        for &id in evidence.keys() {
            communicators.entry(meta[id].communicator.as_deref().ok_or(id)).or_default().push(id);
        }
        let mut drift = Self::default();
        for members in communicators.into_values() {
            let all: Vec<_> = members.iter().map(|id| &evidence[id]).collect();
            // A member that was seen as it was made has a fingerprint, and counts its calls itself.
            if all.iter().any(|it| it.borrows_seq) && all.iter().any(|it| it.fingerprint.is_some()) {
                drift.0.extend(members.into_iter().map(|id| (id, Arc::default())));
            } else if all.iter().any(|evidence| !evidence.transfers.is_empty()) {
                let is_whole = meta[members[0]].size == Some(members.len() as u32);
                let ranges: Arc<[_]> = level_ranges(&all, is_whole).into();
                drift.0.extend(members.into_iter().map(|id| (id, ranges.clone())));
            }
        }
        drift
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` if all hold.
    pub fn ranges(&self, member: MemberId) -> Option<&[Range<u64>]> {
        self.0.get(&member).map(|ranges| &**ranges)
    }

    pub fn holds(&self, member: MemberId, seq: u64) -> bool {
        let Some(ranges) = self.ranges(member) else { return true };
        ranges.get(ranges.partition_point(|range| range.end <= seq)).is_some_and(|range| range.contains(&seq))
    }

    pub fn apply(&self, item: &mut Item) {
        if let Body::Collective(collective) = &mut item.body
            && let Some(member) = collective.member
        {
            collective.seq = collective.seq.filter(|&seq| self.holds(member, seq));
        }
    }
}

/// The stretches in which all members have made equally many transfers. With a member missing, only the first is sure.
fn level_ranges(members: &[&Evidence], is_whole: bool) -> Vec<Range<u64>> {
    let mut transfers: Vec<_> = members.iter().map(|evidence| evidence.transfers.clone()).collect();
    for own in &mut transfers {
        own.sort_unstable();
    }
    let made_by_all = if is_whole { transfers.iter().map(Vec::len).min().unwrap_or(0) } else { 0 };
    let mut ranges = Vec::new();
    for made in 0..=made_by_all {
        let mut range = 0..u64::MAX;
        for (own, evidence) in transfers.iter().zip(members) {
            if let Some(last) = own[..made].last() {
                range.start = range.start.max(last.saturating_add(1));
            }
            let unknown = if evidence.has_more_transfers { 0 } else { u64::MAX };
            range.end = range.end.min(own.get(made).copied().unwrap_or(unknown));
        }
        if !range.is_empty() {
            ranges.push(range);
        }
    }
    ranges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_hold_again_once_every_member_has_made_as_many_transfers() {
        // A ring of three passes a message after 5 collectives, and later two of them pass another.
        let evidence =
            [vec![5, 6, 10], vec![5, 6, 10], vec![5, 6]].map(|transfers| Evidence { transfers, ..Evidence::default() });
        assert_eq!(level_ranges(&evidence.each_ref(), true), [0..5, 7..10]);
        assert_eq!(level_ranges(&evidence.each_ref(), false), vec![0..5; 1]);
    }
}
