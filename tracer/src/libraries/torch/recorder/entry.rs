//! Where an entry of the ring keeps what. That is found from the entries themselves, and each is checked as it is read.

use super::Entry;
use super::containers::{Object, SMALL_VECTOR_HEAD_BYTES, STRING_BYTES, VECTOR_BYTES};
use crate::libraries::torch::DTYPES;
use crate::timeline::history::Tensor;
use crate::timeline::{ProcessGroup, UnixNanos};

/// From 2001 to 2096. No pointer and no count is as large.
const WALL_CLOCK: std::ops::Range<u64> = 1_000_000_000_000_000_000..4_000_000_000_000_000_000;
const MAX_TENSORS: usize = 4096;
const MAX_SIZES: usize = 4 * MAX_TENSORS;
const OPTIONAL_TIME_BYTES: usize = 16;
/// A slot that once had many tensors keeps its lists on the heap for good, and no longer shows how much room they have
/// in it. These are tried then, and held to the same checks.
const USUAL_INLINE_DIMENSIONS: usize = 4;
const USUAL_INLINE_SIZES: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The group's description, which its name follows. The backend's number lies just before.
    description: usize,
    /// The two sequence numbers and the operation's number lie just before it.
    name: usize,
    created: usize,
    /// How many dimensions each tensor has, which their types follow. The times of start and end lie before the first.
    input_dimensions: usize,
    output_dimensions: usize,
    sizes: usize,
    /// The bytes that each list of dimensions takes.
    dimensions_bytes: usize,
    retired: usize,
}

impl Layout {
    pub fn derive(entry: Object) -> Option<Self> {
        let offsets = |from: usize| (from..entry.bytes.len()).step_by(8);
        let next_string = |from| offsets(from).find(|&at| entry.string(at).is_some());
        let description = next_string(16)?;
        let group_end = description + 2 * STRING_BYTES;
        let name = next_string(group_end).filter(|&name| name == group_end + 3 * 8)?;
        let created =
            offsets(name + STRING_BYTES).find(|&at| entry.word(at).is_some_and(|it| WALL_CLOCK.contains(&it)))?;

        offsets(created + 2 * OPTIONAL_TIME_BYTES).find_map(|input_dimensions| {
            let inline_bytes = |at, usual| SMALL_VECTOR_HEAD_BYTES + 8 * entry.inline_capacity(at).unwrap_or(usual);
            let dimensions_bytes = inline_bytes(input_dimensions, USUAL_INLINE_DIMENSIONS);
            let output_dimensions = input_dimensions + dimensions_bytes + VECTOR_BYTES;
            let sizes = output_dimensions + dimensions_bytes + VECTOR_BYTES;
            let sizes_end = sizes + inline_bytes(sizes, USUAL_INLINE_SIZES);
            // Newer releases have the thread's id and name in between.
            let retired = next_string(sizes_end).map_or(sizes_end, |thread_name| thread_name + STRING_BYTES);
            let layout = Self {
                description,
                name,
                created,
                input_dimensions,
                output_dimensions,
                sizes,
                dimensions_bytes,
                retired,
            };
            layout.read(entry).map(|_| layout)
        })
    }

    pub fn read(&self, entry: Object) -> Option<Entry> {
        let name = entry.string(self.name)?;
        let (backend, _) = name.split_once(':').unwrap_or_default();
        // Gloo leaves a few of its calls without a name.
        let is_name = !backend.is_empty() && backend.bytes().all(|byte| byte.is_ascii_graphic());
        if !name.is_empty() && !is_name {
            return None;
        }
        let description = entry.string(self.description)?;
        let group = ProcessGroup { name: entry.string(self.description + STRING_BYTES)?, description };
        let [collective_seq, transfer_seq, operation_id] = entry.get(self.name - 3 * 8)?;
        let created = entry.word(self.created).filter(|time| WALL_CLOCK.contains(time))?;

        let mut sizes = entry.small_vector(self.sizes, MAX_SIZES)?.into_iter();
        let inputs = self.tensors(entry, self.input_dimensions, &mut sizes)?;
        let outputs = self.tensors(entry, self.output_dimensions, &mut sizes)?;
        if sizes.next().is_some() {
            return None;
        }
        Some(Entry {
            id: entry.word(0)?,
            group_id: entry.word(self.description - 8)?,
            group,
            collective_seq,
            transfer_seq,
            operation_id,
            name,
            inputs,
            outputs,
            issuer: None,
            created: UnixNanos(created as i64),
            has_started: optional_time(entry, self.input_dimensions - 2 * OPTIONAL_TIME_BYTES, created)?.is_some(),
            completed: optional_time(entry, self.input_dimensions - OPTIONAL_TIME_BYTES, created)?,
            is_retired: entry.flag(self.retired)?,
            is_lone_transfer: false,
        })
    }

    /// The stack that issued the call follows its name.
    pub fn traceback(&self, entry: Object) -> Option<u64> {
        entry.word(self.name + STRING_BYTES)
    }

    /// A job can reset its recorder, and the entries from before that stay in the ring. Older releases cannot.
    pub fn epoch(&self, entry: Object) -> Option<u64> {
        entry.word(8).filter(|_| self.description > 16)
    }

    fn tensors(&self, entry: Object, offset: usize, sizes: &mut impl Iterator<Item = u64>) -> Option<Vec<Tensor>> {
        let dimensions = entry.small_vector(offset, MAX_TENSORS)?;
        let dtypes: Vec<u8> = entry.vector(offset + self.dimensions_bytes, MAX_TENSORS)?;
        if dimensions.len() != dtypes.len() {
            return None;
        }
        let mut tensors = Vec::new();
        for (count, dtype) in dimensions.into_iter().zip(dtypes) {
            let sizes: Vec<_> = sizes.take(count as usize).collect();
            if sizes.len() as u64 != count || sizes.iter().any(|&size| i64::try_from(size).is_err()) {
                return None;
            }
            let dtype = DTYPES.get(usize::from(dtype)).filter(|name| !name.is_empty());
            tensors.push(Tensor { sizes, dtype: dtype.map(|&name| name.into()) });
        }
        Some(tensors)
    }
}

/// The outer `None` is for a value that cannot be one, as when it was read while it was being written.
fn optional_time(entry: Object, offset: usize, created: u64) -> Option<Option<UnixNanos>> {
    /// The wall clock may be set back by this much during a call.
    const SLACK_NANOS: u64 = 3600 * 1_000_000_000;
    if !entry.flag(offset + 8)? {
        return Some(None);
    }
    let time = entry.word(offset).filter(|time| (created - SLACK_NANOS..WALL_CLOCK.end).contains(time))?;
    Some(Some(UnixNanos(time as i64)))
}
