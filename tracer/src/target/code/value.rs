//! What a register holds, in terms of what the function was given.

use super::instruction::Register;
use crate::target::binary::Address;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Root {
    Zero,
    Argument(u8),
    /// The stack pointer at entry.
    Stack,
    /// What the call at this address returned.
    Result(Address),
    /// Whatever an instruction left in a register. Two uses of it are known to be the same value.
    Opaque(Address, Register),
    Unknown,
}

const MAX_LOADS: usize = 3;

/// A root, then up to three steps of "add an offset and load", then an offset and perhaps an unknown index.
///
/// Loads are named by where they read: the evaluator does not ask whether that memory changed in between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value {
    root: Root,
    loads: [i32; MAX_LOADS],
    depth: u8,
    /// If not zero, an unknown multiple of this is added.
    stride: u8,
    offset: i64,
}

impl Value {
    pub const UNKNOWN: Self = Self::of(Root::Unknown);
    pub const STACK: Self = Self::of(Root::Stack);

    const fn of(root: Root) -> Self {
        Self { root, loads: [0; MAX_LOADS], depth: 0, stride: 0, offset: 0 }
    }

    pub fn argument(index: u8) -> Self {
        Self::of(Root::Argument(index))
    }

    pub fn constant(constant: u64) -> Self {
        Self::of(Root::Zero).plus(constant as i64)
    }

    pub fn result_of(call: Address) -> Self {
        Self::of(Root::Result(call))
    }

    pub(super) fn opaque(instruction: Address, register: Register) -> Self {
        Self::of(Root::Opaque(instruction, register))
    }

    pub fn plus(self, offset: i64) -> Self {
        Self { offset: self.offset.wrapping_add(offset), ..self }
    }

    /// What the memory at this address holds.
    pub fn load(mut self) -> Self {
        match (self.loads.get_mut(usize::from(self.depth)), i32::try_from(self.offset)) {
            (Some(step), Ok(offset)) if self.stride == 0 && self.root != Root::Unknown => {
                *step = offset;
                Self { depth: self.depth + 1, offset: 0, ..self }
            }
            _ => Self::UNKNOWN,
        }
    }

    /// The address that this value was loaded from.
    pub fn source(mut self) -> Option<Self> {
        self.depth = self.depth.checked_sub(1).filter(|_| self.offset == 0 && self.stride == 0)?;
        self.offset = std::mem::take(&mut self.loads[usize::from(self.depth)]).into();
        Some(self)
    }

    /// The pointer that this address is relative to.
    pub fn base(self) -> Self {
        Self { offset: 0, stride: 0, ..self }
    }

    pub fn is_known(self) -> bool {
        self.root != Root::Unknown
    }

    /// Whether it goes back to something that was not followed, such as an element of an array.
    pub fn is_opaque(self) -> bool {
        matches!(self.root, Root::Opaque(..))
    }

    pub fn as_constant(self) -> Option<u64> {
        self.distance_from(Self::constant(0)).map(|constant| constant as u64)
    }

    pub fn distance_from(self, base: Self) -> Option<i64> {
        (self.is_known() && self.stride == 0 && base.stride == 0 && self.base() == base.base())
            .then(|| self.offset.wrapping_sub(base.offset))
    }

    /// The offset of this address in the structure that `base` points to.
    pub fn field_of(self, base: Self) -> Option<u32> {
        self.distance_from(base)?.try_into().ok()
    }

    /// The offset, in the structure that `base` points to, of the array that this address indexes.
    pub fn array_of(self, base: Self, element_size: u8) -> Option<u32> {
        Self { stride: 0, ..self }.field_of(base).filter(|_| self.stride == element_size)
    }

    pub(super) fn times(self, scale: u32) -> Self {
        let stride = match (u8::try_from(scale).ok(), self.as_constant()) {
            (Some(1), _) => return self,
            (_, Some(_)) => Some(0),
            (scale, _) if self.base() == Self::constant(0) => scale.and_then(|scale| self.stride.checked_mul(scale)),
            (scale, _) => scale,
        };
        let offset = self.offset.wrapping_mul(scale.into());
        stride.map_or(Self::UNKNOWN, |stride| Self { stride, offset, ..Self::constant(0) })
    }

    pub(super) fn add(self, other: Self) -> Self {
        let (pointer, number) = if self.base() == Self::constant(0) { (other, self) } else { (self, other) };
        if number.base() != Self::constant(0) || (pointer.stride != 0 && number.stride != 0) {
            return Self::UNKNOWN;
        }
        Self { stride: pointer.stride.max(number.stride), ..pointer.plus(number.offset) }
    }
}
