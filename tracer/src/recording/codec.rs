//! The inside of a frame. A hit stores only what differs from the last hit of its site on its thread.

use foldhash::HashMap;
use smallvec::SmallVec;

use super::Record;
use crate::probe::{Hit, Value};
use crate::timeline::MonotonicNanos;

const JSON: u64 = 0;
const NEW_STREAM: u64 = 1;
/// Tags between those above and this one are for later releases, and are followed by a length.
const FIRST_STREAM: u64 = 8;
/// The mask of changes has a bit for each, and one for the frame.
const MAX_FIELDS: usize = 63;
/// Bounds what a reader holds for one frame.
const MAX_STREAMS: usize = 1 << 17;

const ABSENT: u64 = 0;
const INT: u64 = 1;
const BYTES: u64 = 2;

/// The hits of one site on one thread, within one frame.
#[derive(Default)]
struct Stream {
    attachment: u32,
    site: u32,
    tid: u32,
    frame: u64,
    /// Where its fields start in the table of last values, and how many it has.
    first: usize,
    fields: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Last {
    Absent,
    Int(u64),
    /// A range of the frame itself.
    Bytes(u32, u32),
}

impl Last {
    #[inline]
    fn value(self, frame: &[u8]) -> Value<'_> {
        match self {
            Self::Absent => Value::Absent,
            Self::Int(value) => Value::Int(value),
            Self::Bytes(start, end) => Value::Bytes(&frame[start as usize..end as usize]),
        }
    }

    #[inline]
    fn int(self) -> u64 {
        if let Self::Int(value) = self { value } else { 0 }
    }
}

#[derive(Default)]
pub struct Encoder {
    bytes: Vec<u8>,
    numbers: HashMap<(u32, u32, u32), usize>,
    streams: Vec<Stream>,
    last: Vec<Last>,
    time: u64,
}

impl Encoder {
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn has_room_for_a_stream(&self) -> bool {
        self.streams.len() < MAX_STREAMS
    }

    /// Ends the frame, and starts one that owes nothing to it.
    pub fn take(&mut self) -> Vec<u8> {
        self.numbers.clear();
        self.streams.clear();
        self.last.clear();
        self.time = 0;
        let next = Vec::with_capacity(self.bytes.len());
        std::mem::replace(&mut self.bytes, next)
    }

    pub fn record(&mut self, record: &Record) {
        let json = serde_json::to_vec(record).expect("records are plain data with text keys");
        put(&mut self.bytes, JSON);
        put(&mut self.bytes, json.len() as u64);
        self.bytes.extend(json);
    }

    #[inline]
    pub fn hit(&mut self, hit: &Hit) {
        let Self { bytes, numbers, streams, last, time } = self;
        let number = *numbers.entry((hit.attachment, hit.site, hit.tid)).or_insert_with(|| {
            let fields = hit.values.len().min(MAX_FIELDS);
            for number in [NEW_STREAM, hit.attachment.into(), hit.site.into(), hit.tid.into(), fields as u64] {
                put(bytes, number);
            }
            streams.push(Stream { first: last.len(), fields, ..Stream::default() });
            last.resize(last.len() + fields, Last::Absent);
            streams.len() - 1
        });
        let stream = &mut streams[number];
        let last = &mut last[stream.first..][..stream.fields];
        let mut changed = u64::from(hit.frame != stream.frame);
        for (index, (value, last)) in hit.values.iter().zip(&*last).enumerate() {
            changed |= u64::from(*value != last.value(bytes)) << (index + 1);
        }
        put(bytes, FIRST_STREAM + number as u64);
        put_difference(bytes, hit.time.0, std::mem::replace(time, hit.time.0));
        put(bytes, changed);
        if changed & 1 != 0 {
            put_difference(bytes, hit.frame, std::mem::replace(&mut stream.frame, hit.frame));
        }
        for index in set_bits(changed >> 1) {
            last[index] = match hit.values[index] {
                Value::Absent => {
                    put(bytes, ABSENT);
                    Last::Absent
                }
                Value::Int(value) => {
                    put(bytes, INT);
                    put_difference(bytes, value, last[index].int());
                    Last::Int(value)
                }
                Value::Bytes(value) => {
                    put(bytes, BYTES + value.len() as u64);
                    bytes.extend_from_slice(value);
                    Last::Bytes((bytes.len() - value.len()) as u32, bytes.len() as u32)
                }
            };
        }
    }
}

#[inline]
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

/// LEB128.
#[inline]
fn put(bytes: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

/// Zigzag, so that a small step back is short too.
#[inline]
fn put_difference(bytes: &mut Vec<u8>, now: u64, before: u64) {
    let difference = now.wrapping_sub(before) as i64;
    put(bytes, (difference << 1 ^ difference >> 63) as u64);
}

pub enum Entry<'a> {
    Record(Record),
    Hit(Hit<'a>),
    /// The rest of the frame makes no sense, although its checksum held.
    Garbled,
}

/// Reads one frame.
pub struct Decoder<'a> {
    frame: &'a [u8],
    at: usize,
    streams: Vec<Stream>,
    last: Vec<Last>,
    values: SmallVec<[Value<'a>; 24]>,
    time: u64,
}

impl<'a> Decoder<'a> {
    pub fn new(frame: &'a [u8]) -> Self {
        Self { frame, at: 0, streams: Vec::new(), last: Vec::new(), values: SmallVec::new(), time: 0 }
    }

    #[inline]
    pub fn next_entry(&mut self) -> Option<Entry<'_>> {
        while self.at < self.frame.len() {
            let understood = match self.number() {
                Some(JSON) => match self.sized() {
                    Some(json) => return Some(Entry::Record(serde_json::from_slice(json).unwrap_or(Record::Unknown))),
                    None => None,
                },
                Some(NEW_STREAM) => self.new_stream(),
                Some(tag) if tag < FIRST_STREAM => self.sized().map(drop),
                Some(tag) => match self.hit((tag - FIRST_STREAM) as usize) {
                    Some(number) => {
                        let Stream { attachment, site, tid, frame, .. } = self.streams[number];
                        let time = MonotonicNanos(self.time);
                        return Some(Entry::Hit(Hit { attachment, site, tid, time, frame, values: &self.values }));
                    }
                    None => None,
                },
                None => None,
            };
            if understood.is_none() {
                self.at = self.frame.len();
                return Some(Entry::Garbled);
            }
        }
        None
    }

    fn new_stream(&mut self) -> Option<()> {
        let mut small = || u32::try_from(self.number()?).ok();
        let (attachment, site, tid, fields) = (small()?, small()?, small()?, small()? as usize);
        (fields <= MAX_FIELDS && self.streams.len() < MAX_STREAMS).then(|| {
            self.streams.push(Stream { attachment, site, tid, frame: 0, first: self.last.len(), fields });
            self.last.resize(self.last.len() + fields, Last::Absent);
        })
    }

    #[inline]
    fn hit(&mut self, number: usize) -> Option<usize> {
        let &Stream { first, fields, frame, .. } = self.streams.get(number)?;
        self.time = self.sum(self.time)?;
        let changed = self.number().filter(|changed| changed >> 1 >> fields == 0)?;
        if changed & 1 != 0 {
            self.streams[number].frame = self.sum(frame)?;
        }
        for index in set_bits(changed >> 1) {
            self.last[first + index] = match self.number()? {
                ABSENT => Last::Absent,
                INT => Last::Int(self.sum(self.last[first + index].int())?),
                length => {
                    let start = self.at as u32;
                    self.skip(length - BYTES)?;
                    Last::Bytes(start, self.at as u32)
                }
            };
        }
        self.values.clear();
        self.values.extend(self.last[first..][..fields].iter().map(|last| last.value(self.frame)));
        Some(number)
    }

    #[inline]
    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.frame.get(self.at)?;
            self.at += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    #[inline]
    fn sum(&mut self, before: u64) -> Option<u64> {
        let zigzag = self.number()?;
        Some(before.wrapping_add(zigzag >> 1 ^ (zigzag & 1).wrapping_neg()))
    }

    fn skip(&mut self, length: u64) -> Option<&'a [u8]> {
        let skipped = self.frame[self.at..].get(..usize::try_from(length).ok()?)?;
        self.at += skipped.len();
        Some(skipped)
    }

    fn sized(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.skip(length)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(200))]

        #[test]
        fn hits_come_back_as_they_went_in(
            hits in vec((0..3u32, any::<u64>(), 0..3u64, vec((0..3u8, any::<u64>(), vec(0..2u8, 0..3)), 3)), 0..40),
        ) {
            let mut encoder = Encoder::default();
            let mut written = Vec::new();
            for (site, time, frame, fields) in &hits {
                let values: Vec<_> = (fields.iter())
                    .map(|(kind, int, bytes)| [Value::Absent, Value::Int(*int), Value::Bytes(bytes)][*kind as usize])
                    .collect();
                let time = MonotonicNanos(*time);
                let hit = Hit { attachment: 1, site: *site, tid: 7, time, frame: *frame, values: &values };
                encoder.hit(&hit);
                written.push(format!("{hit:?}"));
            }
            let frame = encoder.take();
            let (mut decoder, mut read) = (Decoder::new(&frame), Vec::new());
            while let Some(Entry::Hit(hit)) = decoder.next_entry() {
                read.push(format!("{hit:?}"));
            }
            prop_assert_eq!(read, written);
        }

        #[test]
        fn any_bytes_decode_to_an_end(frame in vec(prop_oneof![0..12u8, any::<u8>()], 0..200)) {
            let (mut decoder, mut entries) = (Decoder::new(&frame), 0);
            while decoder.next_entry().is_some() {
                entries += 1;
            }
            prop_assert!(entries <= frame.len());
        }
    }

    #[test]
    fn records_and_tags_of_a_later_release_are_passed_over() {
        let mut frame = vec![5, 2, 0xff, 0xff];
        for json in [r#"{"record":"weather","wind":3}"#, r#"{"record":"warning","text":"x","colour":"red"}"#] {
            frame.extend([0, json.len() as u8]);
            frame.extend(json.bytes());
        }
        let mut decoder = Decoder::new(&frame);
        assert!(matches!(decoder.next_entry(), Some(Entry::Record(Record::Unknown))));
        assert!(matches!(decoder.next_entry(), Some(Entry::Record(Record::Warning { text })) if text == "x"));
    }
}
