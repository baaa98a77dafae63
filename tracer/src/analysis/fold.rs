//! One pass over a timeline, into its [`Facts`].

use super::facts::Facts;
use super::meetings::Meetings;
use super::numbering::Numbering;
use super::tally::{Arrival, Tally};
use crate::ahead;
use crate::timeline::sorter::SpillError;
use crate::timeline::{Body, CallRole, Item, Timeline};

pub fn facts(timeline: &Timeline) -> Result<Facts, SpillError> {
    let meta = &timeline.meta;
    let (mut tally, mut numbering, mut meetings) = (Tally::default(), Numbering::new(timeline)?, Meetings::new(meta));
    ahead::try_for_each(timeline.items(), |item| {
        if let Some(Arrival { member, series, seq, signature }) = tally.see(meta, &item, &mut numbering) {
            meetings.arrive(member, (series, seq), item.start, signature, &mut tally.facts);
        }
        Ok::<_, SpillError>(())
    })?;
    Ok(Facts { unaligned: numbering.unaligned, ..tally.take(meta) })
}

/// Whether an item of a recording can change the facts.
pub fn matters(item: &Item) -> bool {
    match &item.body {
        Body::Call(call) => {
            call.has_failed() || !matches!(call.role, CallRole::Launch | CallRole::Copy | CallRole::Fill)
        }
        body => !matches!(body, Body::Function | Body::Span { .. } | Body::Instant { .. }),
    }
}
