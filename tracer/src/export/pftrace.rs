//! Perfetto's own format: track events with interned names, in compressed batches.

use std::hash::BuildHasher;
use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use foldhash::HashMap;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::ExportError;
use super::buffer::{Buffer, Size};
use super::describe::{self, Arg, Key};
use super::drawing::Canvas;
use super::flows::{Flow, Step};
use super::original::Originals;
use super::rows::{Lane, LaneLabel, ProcessRow};
use crate::text::json::Fields;
use crate::timeline::{Body, Item, Metadata, Text, UnixNanos};

/// The trace processor takes no packet above 512 KiB.
const BATCH_BYTES: usize = 256 << 10;
const MAX_INTERNED_VALUES: usize = 1 << 16;
/// Track ids: lanes count from 1, and these are above them.
const PROCESSES: u64 = 1 << 40;
const COUNTERS: u64 = 1 << 41;

/// Field numbers of Perfetto's messages.
mod field {
    pub const PACKET: u32 = 1;
    pub const TIMESTAMP: u32 = 8;
    pub const SEQUENCE: u32 = 10;
    pub const EVENT: u32 = 11;
    pub const INTERNED: u32 = 12;
    pub const FLAGS: u32 = 13;
    pub const COMPRESSED: u32 = 50;
    pub const TRACK: u32 = 60;
}

/// The tables of `InternedData`.
const CATEGORIES: u32 = 1;
const NAMES: u32 = 2;
const KEYS: u32 = 3;
const VALUES: u32 = 29;

trait Proto {
    fn number(&mut self, field: u32, value: u64) -> &mut Self;
    fn fixed(&mut self, field: u32, value: u64) -> &mut Self;
    fn bytes(&mut self, field: u32, value: impl AsRef<[u8]>) -> &mut Self;
    fn nested(&mut self, field: u32, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self;
}

impl Proto for Vec<u8> {
    fn number(&mut self, field: u32, value: u64) -> &mut Self {
        encode_key(field, WireType::Varint, self);
        encode_varint(value, self);
        self
    }

    fn fixed(&mut self, field: u32, value: u64) -> &mut Self {
        encode_key(field, WireType::SixtyFourBit, self);
        self.extend(value.to_le_bytes());
        self
    }

    fn bytes(&mut self, field: u32, value: impl AsRef<[u8]>) -> &mut Self {
        self.nested(field, |inner| {
            inner.extend_from_slice(value.as_ref());
            inner
        })
    }

    fn nested(&mut self, field: u32, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        encode_key(field, WireType::LengthDelimited, self);
        let start = self.len();
        let length = fill(self).len() - start;
        encode_varint(length as u64, self);
        let added = self.len() - start - length;
        self[start..].rotate_right(added);
        self
    }
}

/// Gives numbers to texts, and notes the new ones for the packet in hand.
#[derive(Default)]
struct Interner {
    tables: [HashMap<Box<str>, u64>; 4],
    new: Vec<u8>,
}

impl Interner {
    fn id(&mut self, table: u32, text: &str) -> u64 {
        let known = &mut self.tables[(table as usize).min(4) - 1];
        if let Some(&id) = known.get(text) {
            return id;
        }
        let id = known.len() as u64 + 1;
        known.insert(text.into(), id);
        self.new.nested(table, |entry| entry.number(1, id).bytes(2, text));
        id
    }

    fn annotate(&mut self, event: &mut Vec<u8>, key: &str, value: Arg) {
        event.nested(4, |annotation| {
            annotation.number(1, self.id(KEYS, key));
            match value {
                Arg::Bool(value) => annotation.number(2, value.into()),
                Arg::Uint(value) => annotation.number(3, value),
                Arg::Int(value) => annotation.number(4, value as u64),
                Arg::Float(value) => annotation.fixed(5, value.to_bits()),
                Arg::Text(text) if self.tables[3].len() < MAX_INTERNED_VALUES => {
                    annotation.number(17, self.id(VALUES, text))
                }
                Arg::Text(text) | Arg::Json(text) => {
                    annotation.bytes(6, &text[..text.floor_char_boundary(BATCH_BYTES / 4)])
                }
            }
        });
    }
}

pub struct Pftrace<'a> {
    buffer: Buffer,
    meta: &'a Metadata,
    originals: Originals<'a>,
    batch: Vec<u8>,
    event: Vec<u8>,
    interner: Interner,
    /// By lane, the ends of its open spans, outermost first.
    open: Vec<Vec<UnixNanos>>,
    counters: HashMap<(i64, Text), u64>,
}

impl<'a> Pftrace<'a> {
    pub fn new(buffer: Buffer, meta: &'a Metadata) -> Self {
        const STATE_CLEARED: u64 = 1;
        let (mut batch, event, interner, open, counters): (Vec<u8>, _, _, _, _) = Default::default();
        batch.nested(field::PACKET, |packet| packet.number(field::SEQUENCE, 1).number(field::FLAGS, STATE_CLEARED));
        Self { buffer, meta, originals: Originals::new(meta, &[]), batch, event, interner, open, counters }
    }

    fn track(&mut self, id: u64, fill: impl FnOnce(&mut Vec<u8>) -> &mut Vec<u8>) {
        self.batch.nested(field::PACKET, |packet| {
            packet.number(field::SEQUENCE, 1).nested(field::TRACK, |track| fill(track.number(1, id)))
        });
    }

    /// Sends the event in hand.
    fn send(&mut self, time: UnixNanos, track: u64, kind: u64) {
        let Self { batch, event, interner, .. } = self;
        batch.nested(field::PACKET, |packet| {
            packet.number(field::TIMESTAMP, time.0.max(0) as u64).number(field::SEQUENCE, 1);
            if !interner.new.is_empty() {
                packet.bytes(field::INTERNED, &interner.new);
            }
            packet.bytes(field::EVENT, event.number(9, kind).number(11, track))
        });
        event.clear();
        interner.new.clear();
    }

    fn end_spans(&mut self, lane: usize, until: UnixNanos) {
        const END: u64 = 2;
        while let Some(end) = self.open[lane].pop_if(|end| *end <= until) {
            self.send(end, lane as u64 + 1, END);
        }
    }

    fn compress(&mut self) -> Result<(), ExportError> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(2));
        let compressed =
            encoder.write_all(&self.batch).and_then(|()| encoder.finish()).expect("a Vec takes every write");
        self.batch.clear();
        self.buffer.bytes.nested(field::PACKET, |packet| packet.bytes(field::COMPRESSED, compressed));
        Ok(self.buffer.drain()?)
    }

    /// Adds what only an imported event's own text has. A flow's end becomes a point that carries it.
    fn add_original(&mut self, item: &Item) -> Result<Vec<String>, ExportError> {
        let Some(origin) = item.origin else { return Ok(Vec::new()) };
        let text = self.originals.text(origin.source, origin.excerpt, origin.strict)?;
        let fields = Fields::parse(&text);
        let args = fields.get("args").map(|args| Fields::parse(args.get().as_bytes())).unwrap_or_default();
        for (key, value) in &args.0 {
            self.interner.annotate(&mut self.event, key, (&crate::timeline::Value::from_json(value.get())).into());
        }
        if let (b's' | b't' | b'f', Some(id)) = (origin.phase, fields.get("id")) {
            let flow = foldhash::quality::FixedState::default().hash_one((
                origin.source,
                &self.meta.texts[item.name],
                id.get(),
            ));
            self.event.fixed(if origin.phase == b'f' { 48 } else { 47 }, flow);
        }
        Ok(args.0.into_iter().map(|(key, _)| key.into()).collect())
    }
}

impl Canvas for Pftrace<'_> {
    const DRAWS_ORIGINALS: bool = true;

    fn process(&mut self, process: &ProcessRow) {
        self.track(PROCESSES + process.pid as u64, |track| {
            track.nested(3, |it| it.number(1, process.pid as u64).bytes(6, &process.name))
        });
    }

    fn lane(&mut self, lane: &Lane, label: &LaneLabel) {
        self.open.resize(self.open.len().max(lane.number + 1), Vec::new());
        // Perfetto takes a thread's id to be unique in the trace, and only a real thread's is.
        self.track(lane.number as u64 + 1, |track| match label.is_thread {
            true => {
                track.nested(4, |it| it.number(1, lane.pid as u64).number(2, lane.tid as u64).bytes(5, &label.name))
            }
            false => track.bytes(2, &label.name).number(5, PROCESSES + lane.pid as u64),
        });
    }

    fn item(&mut self, item: &Item, lane: &Lane, flows: &[Flow]) -> Result<(), ExportError> {
        const BEGIN: u64 = 1;
        const INSTANT: u64 = 3;
        const COUNTER: u64 = 4;
        let name = &self.meta.texts[item.name];
        if let Body::Counter(value) = item.body {
            let next = COUNTERS + self.counters.len() as u64;
            let id = *self.counters.entry((lane.pid, item.name)).or_insert(next);
            if id == next {
                self.track(id, |track| track.bytes(2, name).number(5, PROCESSES + lane.pid as u64).bytes(8, []));
            }
            self.event.fixed(44, value.to_bits());
            self.send(item.start, id, COUNTER);
        } else if item.origin.is_none_or(|origin| origin.phase != b'M') {
            let is_point = item.duration == 0;
            self.end_spans(lane.number, item.start);
            let known = self.add_original(item)?;
            let Self { event, interner, meta, .. } = self;
            event
                .number(10, interner.id(NAMES, name))
                .number(3, interner.id(CATEGORIES, describe::category(meta, item)));
            describe::args(meta, item, |key, value| {
                let (Key::Fixed(key) | Key::Other(key)) = key;
                if known.iter().all(|own| own != key) {
                    interner.annotate(event, key, value);
                }
            });
            for flow in flows {
                event.fixed(if flow.step == Step::Last { 48 } else { 47 }, flow.id);
            }
            self.send(item.start, lane.number as u64 + 1, if is_point { INSTANT } else { BEGIN });
            self.open[lane.number].extend((!is_point).then(|| item.end()));
        }
        if self.batch.len() >= BATCH_BYTES { self.compress() } else { Ok(()) }
    }

    fn finish(mut self) -> Result<Size, ExportError> {
        for lane in 0..self.open.len() {
            self.end_spans(lane, UnixNanos(i64::MAX));
            if self.batch.len() >= BATCH_BYTES {
                self.compress()?;
            }
        }
        self.compress()?;
        Ok(self.buffer.finish()?)
    }
}
