//! Two recordings of one process that overlap have each call of that time twice.

use std::sync::Arc;

use foldhash::HashMap;

use super::sorter::{Sorter, SpillError};
use super::{Body, Ending, Item, PROCESS_RUN_BYTES, Part, Store, Text, Timeline, TrackId, items_with_parts};

/// The programs of both recordings run in one trap, one after the other.
const SAME_TRAP_NANOS: u64 = 50_000;

/// The last item of one name on one track.
struct Last {
    item: Item,
    /// The parts that have had it, by index.
    parts: Vec<usize>,
}

impl Timeline {
    /// Leaves one of each call that several recordings have.
    pub fn drop_repeats(&mut self) -> Result<(), SpillError> {
        let store = Arc::<Store>::default();
        let merged = self.map_processes(|process, parts| {
            if !self.meta[process].is_recorded_twice() {
                return Ok(None);
            }
            let mut sorter = Sorter::new(store.clone(), PROCESS_RUN_BYTES);
            keep_one_of_each(parts, &mut sorter)?;
            Ok(Some(Part { process, items: sorter.finish()?, ids: None }))
        })?;
        self.parts.retain(|part| merged[part.process.0 as usize].is_none());
        self.parts.extend(merged.into_iter().flatten());
        self.parts.sort_by_key(|part| part.process);
        Ok(())
    }
}

fn keep_one_of_each(parts: &[Part], sorter: &mut Sorter<Item>) -> Result<(), SpillError> {
    let mut lasts: HashMap<(TrackId, Text), Last> = HashMap::default();
    for next in items_with_parts(parts.iter().collect()) {
        let (part, item) = next?;
        let key = (item.track, item.name);
        if let Some(last) =
            lasts.get_mut(&key).filter(|last| !last.parts.contains(&part) && is_same_call(&last.item, &item))
        {
            last.parts.push(part);
            if completeness(&item) > completeness(&last.item) {
                last.item = item;
            }
        } else if let Some(earlier) = lasts.insert(key, Last { item, parts: vec![part] }) {
            sorter.push(earlier.item.sort_key(), &earlier.item)?;
        }
    }
    let mut rest: Vec<_> = lasts.into_values().map(|last| last.item).collect();
    rest.sort_by_key(|item| (item.sort_key(), item.track));
    rest.iter().try_for_each(|item| sorter.push(item.sort_key(), item))
}

fn seq(item: &Item) -> Option<u64> {
    if let Body::Collective(call) = &item.body { call.seq } else { None }
}

fn is_same_call(earlier: &Item, later: &Item) -> bool {
    match (&earlier.body, &later.body) {
        (Body::Collective(one), Body::Collective(other)) if one.seq.is_some() && other.seq.is_some() => {
            one.member == other.member && one.seq == other.seq
        }
        _ => later.start < earlier.end().max(earlier.start.plus(SAME_TRAP_NANOS)),
    }
}

/// Of two copies, the one that knows more is kept.
fn completeness(item: &Item) -> u8 {
    2 * u8::from(seq(item).is_some()) + u8::from(item.ending == Ending::Seen)
}
