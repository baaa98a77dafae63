//! How a library says what to read: `arg(5).at(rank).u32(RANK)`.

use smallvec::SmallVec;
use tracer_common::Test;

/// The name of a field. Recordings keep it, so it never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub name: &'static str,
    /// Stands for the name where a decoder looks a field up.
    pub hash: u32,
}

impl Key {
    pub const RESULT: Self = Self::new("result");

    pub const fn new(name: &'static str) -> Self {
        Self { name, hash: Self::hash_of(name) }
    }

    /// FNV-1a, which unlike a crate's hash can run at compile time.
    pub const fn hash_of(name: &str) -> u32 {
        let (mut hash, mut at) = (0x811c_9dc5_u32, 0);
        while at < name.len() {
            hash = (hash ^ name.as_bytes()[at] as u32).wrapping_mul(0x0100_0193);
            at += 1;
        }
        hash
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Root {
    Argument(u8),
    /// A word of the record, which is what every root becomes once the site is known.
    Word(u8),
}

/// A value in the target: a register, then any number of "add an offset and load".
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub(super) root: Root,
    /// The root points to an array: the register argument that indexes it, and the size of an element.
    pub(super) element: Option<(u8, u16)>,
    pub(super) hops: SmallVec<[i32; 4]>,
}

/// An integer or pointer argument, from 0, whether it is passed in a register or on the stack.
pub fn arg(index: u8) -> Place {
    Place { root: Root::Argument(index), element: None, hops: SmallVec::new() }
}

pub fn result() -> Place {
    Place { root: Root::Word(tracer_common::word::RESULT), element: None, hops: SmallVec::new() }
}

impl Place {
    /// What is stored this many bytes past where this value points.
    pub fn at(&self, offset: u32) -> Self {
        let mut inner = self.clone();
        inner.hops.push(offset as i32);
        inner
    }

    /// Makes an argument that points to an array point to the element that another argument numbers.
    pub fn element(self, index: u8, stride: u16) -> Self {
        Self { element: Some((index, stride)), ..self }
    }

    pub fn u8(&self, key: Key) -> Field {
        self.field(key, Shape::Int(1))
    }

    pub fn u16(&self, key: Key) -> Field {
        self.field(key, Shape::Int(2))
    }

    pub fn u32(&self, key: Key) -> Field {
        self.field(key, Shape::Int(4))
    }

    pub fn u64(&self, key: Key) -> Field {
        self.field(key, Shape::Int(8))
    }

    /// The C string that this value points to, cut to fit `most` bytes with its NUL.
    pub fn text(&self, key: Key, most: u16) -> Field {
        self.field(key, Shape::Text(most))
    }

    /// The bytes that this value points to.
    pub fn bytes(&self, key: Key, length: u16) -> Field {
        self.field(key, Shape::Bytes(length))
    }

    /// The integers that this value points to: 64 bits each where `wide` holds or is not given, and else 32.
    pub fn array(&self, key: Key, count: Place, wide: Option<Condition>) -> Field {
        self.field(key, Shape::Array { count, wide })
    }

    pub fn has_any_bit(&self, mask: u32) -> Condition {
        Condition { place: self.clone(), mode: Test::ANY_BIT, mask }
    }

    /// Each value is below 32.
    pub fn is_one_of(&self, values: &[u32]) -> Condition {
        Condition { place: self.clone(), mode: Test::ONE_OF, mask: values.iter().fold(0, |mask, bit| mask | 1 << bit) }
    }

    fn field(&self, key: Key, shape: Shape) -> Field {
        Field { key, place: self.clone(), shape, when: None }
    }
}

/// A test on a 32-bit value that lies at a multiple of 8 bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    pub(super) place: Place,
    pub(super) mode: u16,
    pub(super) mask: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shape {
    Int(u8),
    Text(u16),
    Bytes(u16),
    Array { count: Place, wide: Option<Condition> },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    pub(super) key: Key,
    pub(super) place: Place,
    pub(super) shape: Shape,
    pub(super) when: Option<Condition>,
}

impl Field {
    /// Skips the reads that lie deeper than the condition unless it holds. One that fails costs ten times a good one.
    pub fn when(self, condition: Condition) -> Self {
        Self { when: Some(condition), ..self }
    }

    /// Every place that the field depends on.
    pub(super) fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        let (count, wide) = match &mut self.shape {
            Shape::Array { count, wide } => (Some(count), wide.as_mut()),
            _ => (None, None),
        };
        let conditions = wide.into_iter().chain(&mut self.when).map(|condition| &mut condition.place);
        [&mut self.place].into_iter().chain(count).chain(conditions)
    }
}
