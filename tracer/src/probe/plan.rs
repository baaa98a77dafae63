//! Compiles fields into the reads of a capture plan, and takes their values back out of a record.

use smallvec::SmallVec;
use tracer_common::{Class, MAX_READS, Plan, Read, Test, word};

use super::Value;
use super::field::{Condition, Field, Place, Root, Shape};

/// It holds the fields of any library's plan without an allocation.
pub type Values<'a> = SmallVec<[Value<'a>; 32]>;

/// A plan, and where running it leaves each field.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub plan: Plan,
    fields: Vec<Extract>,
}

/// Where a value lands in the record, and the read that puts it there, as a bit.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Spot {
    byte: u16,
    read: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extract {
    Int { at: Spot, width: u8 },
    Text { at: Spot, most: u16 },
    Bytes { at: Spot, length: u16 },
    Array { at: Spot, count: u16, wide: Test },
}

impl Layout {
    /// `None` if the fields do not fit the largest record. Every root is a word already.
    pub(super) fn compile(fields: &[Field]) -> Option<Self> {
        let is_in_header = |field: &Field| {
            matches!(field.shape, Shape::Int(_))
                && field.place.hops.is_empty()
                && matches!(field.place.root, Root::Word(index) if index < word::ARGUMENTS)
        };
        let small = if fields.iter().all(is_in_header) { Plan::SHORT } else { Plan::SMALL };
        Compiler::run(fields, Class::SMALL, small).or_else(|| Compiler::run(fields, Class::MEDIUM, Plan::MEDIUM))
    }

    /// The word of the record that holds this field.
    pub(super) fn word_of(&self, field: usize) -> Option<u8> {
        let &Extract::Int { at, width: 8 } = self.fields.get(field)? else { return None };
        (at.byte % 8 == 0).then_some((at.byte / 8) as u8)
    }

    /// Adds the value of each field to `values`. `failed` is from the record's header.
    #[inline]
    pub fn read_values<'a>(&self, record: &'a [u8], failed: u16, values: &mut Values<'a>) {
        for field in &self.fields {
            values.push(field.value(record, failed).unwrap_or(Value::Absent));
        }
    }
}

impl Extract {
    #[inline(always)]
    fn value<'a>(&self, record: &'a [u8], failed: u16) -> Option<Value<'a>> {
        let int = |byte: u16, width: u8| {
            let word = u64::from_ne_bytes(*record.get(byte.into()..)?.first_chunk()?);
            Some(word & u64::MAX >> (64 - 8 * u32::from(width)))
        };
        let (Self::Int { at, .. } | Self::Text { at, .. } | Self::Bytes { at, .. } | Self::Array { at, .. }) = *self;
        if failed & at.read != 0 {
            return None;
        }
        let bytes = |length: usize| record.get(at.byte.into()..)?.get(..length);
        match *self {
            Self::Int { width, .. } => int(at.byte, width).map(Value::Int),
            Self::Text { most, .. } => {
                let text = bytes(most.into())?;
                Some(Value::Bytes(&text[..memchr::memchr(0, text).unwrap_or(text.len())]))
            }
            Self::Bytes { length, .. } => bytes(length.into()).map(Value::Bytes),
            Self::Array { count, wide, .. } => {
                let element_bytes = if wide.passes(int(wide.word * 8, 4)?) { 8 } else { 4 };
                let length = int(count, 4)? as usize * element_bytes;
                // An array that was cut would pass for a whole one, so it is absent.
                bytes(length).filter(|_| length <= ARRAY_BYTES).map(Value::Bytes)
            }
        }
    }
}

const ARRAY_BYTES: usize = Class::WIDE.longest_read;

/// Neighbouring loads through one pointer, which one read serves.
struct Block {
    pointer: Place,
    when: Option<Condition>,
    start: i32,
    end: i32,
    spot: Option<Spot>,
}

/// The condition on a load through `pointer`. The loads beside the condition's own go with it, in one read.
fn gate<'a>(pointer: &Place, when: Option<&'a Condition>) -> Option<&'a Condition> {
    when.filter(|when| pointer.hops.len() >= when.place.hops.len())
}

struct Compiler {
    class: Class,
    blocks: Vec<Block>,
    plan: Plan,
    free: usize,
    arrays: usize,
}

impl Compiler {
    fn run(fields: &[Field], class: Class, code: u8) -> Option<Layout> {
        let plan = Plan { class: code, ..Plan::default() };
        let mut compiler = Self { class, blocks: Vec::new(), plan, free: usize::from(word::DATA) * 8, arrays: 0 };
        compiler.gather(fields);
        let fields = fields.iter().map(|field| compiler.field(field)).collect::<Option<_>>()?;
        Some(Layout { plan: compiler.plan, fields })
    }

    fn gather(&mut self, fields: &[Field]) {
        let mut loads = Vec::new();
        let mut want = |place: &Place, width: u8, when: Option<&Condition>| {
            let (mut place, mut width) = (place.clone(), width);
            while let Some(offset) = place.hops.pop() {
                loads.push((offset, offset.saturating_add(width.into()), place.clone(), gate(&place, when).cloned()));
                width = 8;
            }
        };
        for field in fields {
            match &field.shape {
                Shape::Int(width) => want(&field.place, *width, field.when.as_ref()),
                Shape::Text(_) | Shape::Bytes(_) => want(&field.place, 8, field.when.as_ref()),
                Shape::Array { count, wide } => {
                    want(&field.place, 8, field.when.as_ref());
                    want(count, 4, None);
                    if let Some(wide) = wide {
                        want(&wide.place, 4, None);
                    }
                }
            }
            if let Some(when) = &field.when {
                want(&when.place, 4, None);
            }
        }
        loads.sort_by_key(|load| load.0);
        for (start, end, pointer, when) in loads {
            let reach = self.class.longest_read as i32;
            let joins = |block: &&mut Block| {
                block.pointer == pointer && block.when == when && end.saturating_sub(block.start) <= reach
            };
            match self.blocks.iter_mut().find(joins) {
                Some(block) => block.end = block.end.max(end),
                // Aligned as in the target, so that a pointer in the block is a word of the record.
                None => self.blocks.push(Block { pointer, when, start: start & !7, end, spot: None }),
            }
        }
    }

    fn field(&mut self, field: &Field) -> Option<Extract> {
        let when = field.when.as_ref();
        Some(match &field.shape {
            &Shape::Int(width) => Extract::Int { at: self.locate(&field.place, width, when)?, width },
            &Shape::Text(most) => {
                let read = Read { kind: Read::STRING, length: most, ..Read::default() };
                Extract::Text { at: self.read(&field.place, when, read)?, most }
            }
            &Shape::Bytes(length) => {
                Extract::Bytes { at: self.read(&field.place, when, Read { length, ..Read::default() })?, length }
            }
            Shape::Array { count, wide } => {
                let count = self.locate(count, 4, None)?;
                let (wide, wide_read) = self.test(wide.as_ref())?;
                let needs = count.read | wide_read;
                let length = ARRAY_BYTES as u16;
                let read = Read { kind: Read::ARRAY, length, count_place: count.byte, wide, needs, ..Read::default() };
                Extract::Array { at: self.read(&field.place, when, read)?, count: count.byte, wide }
            }
        })
    }

    /// Where a value will be, with the reads that lead to it added as needed.
    fn locate(&mut self, place: &Place, width: u8, when: Option<&Condition>) -> Option<Spot> {
        let mut pointer = place.clone();
        let Some(offset) = pointer.hops.pop() else {
            let Root::Word(index) = place.root else { return None };
            return Some(Spot { byte: u16::from(index) * 8, read: 0 });
        };
        let when = gate(&pointer, when);
        let index = self.blocks.iter().position(|block| {
            let holds = block.start <= offset && offset.saturating_add(width.into()) <= block.end;
            holds && block.pointer == pointer && block.when.as_ref() == when
        })?;
        let Block { start, end, spot, .. } = self.blocks[index];
        let read = Read { add: start, length: (end - start) as u16, ..Read::default() };
        let spot = spot.or_else(|| self.read(&pointer, when, read))?;
        self.blocks[index].spot = Some(spot);
        Some(Spot { byte: spot.byte + (offset - start) as u16, ..spot })
    }

    fn test(&mut self, condition: Option<&Condition>) -> Option<(Test, u16)> {
        let Some(Condition { place, mode, mask }) = condition else { return Some((Test::default(), 0)) };
        let spot = self.locate(place, 4, None).filter(|spot| spot.byte % 8 == 0)?;
        Some((Test { mask: *mask, word: spot.byte / 8, mode: *mode }, spot.read))
    }

    fn read(&mut self, pointer: &Place, when: Option<&Condition>, mut read: Read) -> Option<Spot> {
        let base = self.locate(pointer, 8, when).filter(|spot| spot.byte % 8 == 0)?;
        if let (Some((index, stride)), []) = (pointer.element, &pointer.hops[..]) {
            (read.count_place, read.stride) = (u16::from(word::ARGUMENTS + index) * 8, stride);
        }
        let (when, when_read) = self.test(when)?;
        let (index, length) = (usize::from(self.plan.read_count), usize::from(read.length));
        let place = if read.kind == Read::ARRAY {
            self.arrays += 1;
            // Arrays lie past all that the other reads can reach.
            Some(Class::MEDIUM.bytes() + (self.arrays - 1) * ARRAY_BYTES).filter(|&at| at <= Class::WIDE.last_place)?
        } else {
            let place = self.free;
            self.free += length.next_multiple_of(8);
            (place <= self.class.last_place && length <= self.class.longest_read).then_some(place)?
        } as u16;
        let needs = read.needs | base.read | when_read;
        *self.plan.reads.get_mut(index)? = Read { place, base: (base.byte / 8) as u8, needs, when, ..read };
        self.plan.read_count += 1;
        const { assert!(MAX_READS <= u16::BITS as usize) };
        Some(Spot { byte: place, read: 1 << index })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe::{Key, result};

    const KEY: Key = Key::new("any");

    #[test]
    fn neighbours_share_a_read_and_distant_fields_do_not() {
        let object = result();
        let fields = [object.at(1000).u64(KEY), object.at(1012).u32(KEY), object.at(9000).u64(KEY)];
        let plan = Layout::compile(&fields).unwrap().plan;
        let reads: Vec<_> = plan.reads[..plan.read_count.into()].iter().map(|read| (read.add, read.length)).collect();
        assert_eq!((plan.class, reads), (Plan::SMALL, vec![(1000, 16), (9000, 8)]));
    }

    #[test]
    fn a_result_alone_needs_only_the_header() {
        assert_eq!(Layout::compile(&[result().u32(KEY)]).unwrap().plan.class, Plan::SHORT);
    }

    #[test]
    fn a_field_behind_a_failed_read_is_absent() {
        let layout = Layout::compile(&[result().at(0).u64(KEY), result().at(0).at(4).u32(KEY)]).unwrap();
        assert_eq!(layout.plan.reads[1].needs, 1);
        let mut values = Values::new();
        layout.read_values(&[1; Class::SMALL.bytes()], 0b10, &mut values);
        assert_eq!(values[..], [Value::Int(0x0101_0101_0101_0101), Value::Absent]);
    }

    #[test]
    fn fields_that_fit_no_record_are_refused() {
        let fields: Vec<_> = (0..20).map(|index| result().at(index * 4096).u64(KEY)).collect();
        assert_eq!(Layout::compile(&fields), None);
    }
}
