//! One pass over a timeline, into its [`Facts`].

use super::facts::Facts;
use super::meetings::Meetings;
use super::numbering::Numbering;
use super::tally::{Arrival, Tally};
use crate::timeline::Timeline;
use crate::timeline::sorter::SpillError;

pub fn facts(timeline: &Timeline) -> Result<Facts, SpillError> {
    let meta = &timeline.meta;
    let (mut tally, mut numbering, mut meetings) = (Tally::default(), Numbering::new(timeline)?, Meetings::new(meta));
    for item in timeline.items() {
        let item = item?;
        if let Some(Arrival { member, series, seq, signature }) = tally.see(meta, &item, &mut numbering) {
            meetings.arrive(member, (series, seq), item.start, signature, &mut tally.facts);
        }
    }
    Ok(Facts { unaligned: numbering.unaligned, ..tally.take(meta) })
}
