//! Reads the recorder of a live process, without its lock.
//!
//! The ring is copied, and its head is read before and after. An entry that the job may have written meanwhile is left
//! out. If any other fails its checks, nothing is given.

use std::collections::BTreeMap;
use std::ops::Range;

use super::callers::Callers;
use super::containers::{Object, STRING_BYTES, VECTOR_BYTES, read_array};
use super::entry::Layout;
use super::{Contents, Entry, SWITCH, last_numbers};
use crate::libraries::torch::backends::Class;
use crate::target::process::Process;
use crate::timeline::history::LastNumbers;

/// Of a larger ring, the newest are read. A host is never further ahead of its device than its queue of launches.
const MAX_ENTRIES: u64 = 4096;
const MAX_RING_ENTRIES: u64 = 1 << 24;
const ENTRY_BYTES: Range<u64> = 256..2048;
/// Of all the entries or all the groups together, so that hostile memory cannot make the reading long.
const MAX_NUMBERS: usize = 1 << 20;
const HEAD_BYTES: usize = 384;
/// The word of the mutex that is zero while it is free. Two flags come before it.
const LOCK: usize = 8;
const TRIES: usize = 3;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("its Flight Recorder is off; start the job with {SWITCH}")]
    Off,
    #[error(
        "its Flight Recorder failed the checks of its layout; `tracer analyze` reads the dumps that a timeout leaves"
    )]
    Unsound,
    #[error("no Flight Recorder was found for its backend; if it is off, start the job with {SWITCH}")]
    Absent,
}

/// The fields that say where the ring is, and how far it has been written.
#[derive(Clone, Copy)]
struct Head {
    is_locked: bool,
    begin: u64,
    end: u64,
    limit: u64,
    /// The slot and the id that the next entry gets.
    next: u64,
    id: u64,
    /// Where the fields after these start.
    rest: usize,
}

impl Head {
    /// The ring is the first three rising pointers that a small limit follows.
    fn find(recorder: Object) -> Option<Self> {
        let is_locked = recorder.get::<u32>(LOCK)? != 0;
        // The mutex takes 40 bytes at least.
        (LOCK + 40..HEAD_BYTES / 2).step_by(8).find_map(|offset| {
            let [begin, end, capacity, limit, next, id] = recorder.get(offset)?;
            let is_ring = begin <= end && end <= capacity && (1..=MAX_RING_ENTRIES).contains(&limit) && next <= limit;
            is_ring.then_some(Self { is_locked, begin, end, limit, next, id, rest: offset + 6 * 8 })
        })
    }
}

pub fn read(process: &Process, address: u64, class: &Class) -> Result<Contents, Failure> {
    match process.peek::<u8>(address) {
        Some(0) => Err(Failure::Off),
        Some(1) => (0..TRIES).find_map(|_| read_once(process, address, class)).ok_or(Failure::Unsound),
        _ => Err(Failure::Unsound),
    }
}

fn read_once(process: &Process, address: u64, class: &Class) -> Option<Contents> {
    let read_head = || {
        let mut bytes = vec![0; HEAD_BYTES];
        let length = process.read_memory(address, &mut bytes);
        bytes.truncate(length);
        bytes
    };
    let bytes = read_head();
    let recorder = Object { process, address, bytes: &bytes };
    let before = Head::find(recorder)?;
    let copied = if before.id == 0 { Vec::new() } else { copy_entries(process, before, class)? };
    let after = Head::find(Object { bytes: &read_head(), ..recorder })?;

    // A ring that is not full yet moves as it grows.
    let may_have_moved = after.begin != before.begin || after.is_locked && after.id < after.limit;
    if may_have_moved || after.id < before.id {
        return None;
    }
    let oldest_intact = after.id.checked_add(after.is_locked.into())?.saturating_sub(after.limit);
    let ids = before.id - copied.len() as u64..before.id;
    let intact = ids.zip(copied).filter(|(id, _)| *id >= oldest_intact);
    let entries = intact.map(|(id, entry)| entry.filter(|entry| entry.id == id)).collect::<Option<Vec<_>>>()?;
    if !counts_rise(&entries) {
        return None;
    }

    let mut maps = (before.rest..bytes.len()).step_by(8).filter(|&offset| recorder.is_map(offset));
    let statuses = statuses(recorder, maps.next()?)?;
    let members = members(recorder, maps.next()?)?;
    let has_statuses = entries.iter().all(|entry| statuses.contains_key(&entry.group_id));
    has_statuses.then_some(Contents { entries, statuses, members })
}

/// The newest entries, oldest first. Those that fail their checks are `None`.
fn copy_entries(process: &Process, head: Head, class: &Class) -> Option<Vec<Option<Entry>>> {
    // A ring that is not full ends at its next slot. Before 2.10 that stays 0 until it is full, and the id tells.
    [head.limit, head.next, head.id].into_iter().filter(|slots| (1..=head.limit).contains(slots)).find_map(|slots| {
        let entry_bytes = (head.end - head.begin) / slots;
        if entry_bytes * slots != head.end - head.begin || !entry_bytes.is_multiple_of(8) {
            return None;
        }
        ENTRY_BYTES.contains(&entry_bytes).then(|| copy_slots(process, head, slots, entry_bytes, class))?
    })
}

fn copy_slots(
    process: &Process,
    head: Head,
    slots: u64,
    entry_bytes: u64,
    class: &Class,
) -> Option<Vec<Option<Entry>>> {
    let count = head.id.min(slots).min(MAX_ENTRIES);
    let first = (head.next + slots - count) % slots;
    let runs = [first..slots.min(first + count), 0..(first + count).saturating_sub(slots)];
    let mut copies = Vec::new();
    for run in runs {
        let address = head.begin + run.start * entry_bytes;
        copies.push((address, read_array::<u8>(process, address, ((run.end - run.start) * entry_bytes) as usize)?));
    }
    let mut objects = Vec::new();
    for (start, bytes) in &copies {
        for (index, bytes) in (0..).zip(bytes.chunks(entry_bytes as usize)) {
            objects.push(Object { process, address: start + index * entry_bytes, bytes });
        }
    }

    let layout = objects.iter().rev().find_map(|&object| Layout::derive(object))?;
    let epoch = layout.epoch(*objects.last()?);
    let mut entries = Vec::new();
    let mut numbers = 0;
    let mut callers = Callers::default();
    for object in objects {
        let mut entry = layout.read(object).filter(|_| layout.epoch(object) == epoch);
        if let Some(entry) = entry.as_mut().filter(|it| class.is_hooked() && it.is_transfer() && !it.is_retired) {
            entry.is_lone_transfer = callers.is_lone_transfer(process, layout.traceback(object)?);
        }
        let tensors = entry.iter().flat_map(|entry| entry.inputs.iter().chain(&entry.outputs));
        numbers += tensors.map(|tensor| 1 + tensor.sizes.len()).sum::<usize>();
        if numbers > MAX_NUMBERS {
            return None;
        }
        entries.push(entry);
    }
    Some(entries)
}

fn counts_rise(entries: &[Entry]) -> bool {
    let mut last: BTreeMap<u64, &Entry> = BTreeMap::new();
    entries.iter().all(|entry| {
        last.insert(entry.group_id, entry).is_none_or(|earlier| {
            earlier.collective_seq <= entry.collective_seq && earlier.transfer_seq <= entry.transfer_seq
        })
    })
}

/// A map from the backend's number to a shared pointer to its status.
fn statuses(recorder: Object, offset: usize) -> Option<BTreeMap<u64, LastNumbers>> {
    let status = |pair: Object| {
        let numbers: [i64; 3] = pair.process.peek(pair.word(8)?)?;
        numbers.iter().all(|&number| number >= -1).then_some((pair.word(0)?, last_numbers(numbers)))
    };
    Some(recorder.map(offset, 16, status)?.into_iter().collect())
}

/// A map from the description and the name to a vector of ranks.
fn members(recorder: Object, offset: usize) -> Option<BTreeMap<String, Vec<u32>>> {
    let mut left = MAX_NUMBERS;
    let group = |pair: Object| {
        let ranks: Vec<u64> = pair.vector(2 * STRING_BYTES, left)?;
        left -= ranks.len();
        let ranks = ranks.into_iter().map(|rank| u32::try_from(rank).ok()).collect::<Option<_>>()?;
        Some((pair.string(STRING_BYTES)?, ranks))
    };
    Some(recorder.map(offset, 2 * STRING_BYTES + VECTOR_BYTES, group)?.into_iter().collect())
}
