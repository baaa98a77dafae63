//! One form for the instructions of both architectures.

use smallvec::SmallVec;

use super::{aarch64, x86_64};
use crate::target::binary::{Address, Arch, Binary};

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Next,
    Jump(Address),
    /// To the address or to the next instruction.
    Branch(Address),
    /// Through a register or memory: a `switch`, or a tail call.
    IndirectJump,
    Call(Callee),
    Return,
    /// A trap.
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Callee {
    Direct(Address),
    /// Through the pointer at this address, as `-fno-plt` code calls its imports.
    Slot(Address),
    Indirect,
}

/// How the kernel would get past a breakpoint on an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    Emulated,
    /// Run out of line, with a second trap.
    Stepped,
    /// The kernel refuses it, or it is unsafe to step or may take long. No site goes on it or is moved across it.
    Barrier,
    /// The kernel refuses it, but it is as plain as a stepped one.
    Refused,
}

/// Kept small, as thousands of functions are swept at attach. [`Instruction::effects`] decodes the rest on demand.
#[derive(Clone, Copy, Debug)]
pub struct Instruction {
    pub address: Address,
    pub length: u8,
    pub flow: Flow,
    pub trap: Trap,
    /// Does nothing, so it may be padding.
    pub is_nop: bool,
}

impl Instruction {
    pub fn end(&self) -> Address {
        self.address.plus(self.length.into())
    }

    /// What the instruction does, in order. What a callee does is not included.
    pub fn effects(&self, binary: &Binary) -> Effects {
        let bytes = binary.bytes(self.address, self.length.into()).unwrap_or_default();
        match binary.arch() {
            Arch::X86_64 => x86_64::effects(bytes, self.address),
            Arch::Aarch64 => aarch64::effects(bytes, self.address),
        }
    }
}

/// Appends the instructions of `bytes` to `into`, as far as they decode, and returns the address reached.
pub fn sweep(arch: Arch, bytes: &[u8], start: Address, into: &mut Vec<Instruction>) -> Address {
    let before = into.len();
    match arch {
        Arch::X86_64 => into.extend(x86_64::decode(bytes, start)),
        Arch::Aarch64 => into.extend(aarch64::decode(bytes, start)),
    }
    into[before..].last().map_or(start, Instruction::end)
}

/// General registers by their encoding from 0, vector registers from 32, and [`Register::SCRATCH`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u8);

impl Register {
    pub const FIRST_VECTOR: u8 = 32;
    /// Holds the memory operand of an instruction that does more than move it, and the target of an indirect jump.
    pub const SCRATCH: Self = Self(64);
    pub const COUNT: usize = 65;
}

/// The calling convention.
pub struct Abi {
    pub arguments: &'static [Register],
    pub result: Register,
    pub stack: Register,
    pub link: Option<Register>,
    /// Bit `i` is set if a callee preserves general register `i`.
    pub preserved: u32,
}

impl Abi {
    pub fn of(arch: Arch) -> &'static Self {
        match arch {
            Arch::X86_64 => &x86_64::ABI,
            Arch::Aarch64 => &aarch64::ABI,
        }
    }
}

/// `base + index * scale + constant`: an operand or an address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sum {
    pub base: Option<Register>,
    pub index: Option<(Register, u32)>,
    pub constant: i64,
}

impl Sum {
    pub fn constant(constant: i64) -> Self {
        Self { constant, ..Self::default() }
    }

    pub fn plus(self, constant: i64) -> Self {
        Self { constant: self.constant.wrapping_add(constant), ..self }
    }

    pub fn reads(self, register: Register) -> bool {
        self.base == Some(register) || self.index.is_some_and(|(index, _)| index == register)
    }
}

impl From<Register> for Sum {
    fn from(register: Register) -> Self {
        Self { base: Some(register), ..Self::default() }
    }
}

/// Widths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Set {
        to: Register,
        value: Sum,
        width: u8,
    },
    /// Replaces the 16 bits at `shift`, which is how arm64 builds a constant.
    Insert {
        to: Register,
        bits: u16,
        shift: u8,
    },
    /// Arithmetic that is followed only where both operands are known numbers.
    Fold {
        to: Register,
        operator: Operator,
        left: Sum,
        right: Sum,
    },
    Load {
        to: Register,
        at: Sum,
        width: u8,
    },
    Store {
        at: Sum,
        value: Sum,
        width: u8,
    },
    Compare(Sum, Sum),
    /// Tests `value & mask`.
    Test {
        value: Sum,
        mask: u64,
    },
    /// Writes something that this form does not describe.
    Clobber(Register),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Subtract,
    Multiply,
    And,
}

impl Operator {
    pub fn apply(self, left: u64, right: u64) -> u64 {
        match self {
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::And => left & right,
        }
    }
}

pub type Effects = SmallVec<[Effect; 4]>;

impl Effect {
    pub fn written(self) -> Option<Register> {
        match self {
            Self::Set { to, .. } | Self::Insert { to, .. } | Self::Fold { to, .. } | Self::Load { to, .. } => Some(to),
            Self::Clobber(to) => Some(to),
            Self::Store { .. } | Self::Compare(..) | Self::Test { .. } => None,
        }
    }
}
