//! arm64 into the neutral form.

use smallvec::smallvec;
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::{self, InstDecoder, Opcode, Operand, SIMDSizeCode, ShiftStyle, SizeCode};

use super::instruction::{Abi, Callee, Effect, Effects, Flow, Instruction, Operator, Register, Sum, Trap};
use crate::target::binary::Address;

const LINK: Register = Register(30);
const SCRATCH: Register = Register::SCRATCH;

pub const ABI: Abi = Abi {
    arguments: &[
        Register(0),
        Register(1),
        Register(2),
        Register(3),
        Register(4),
        Register(5),
        Register(6),
        Register(7),
    ],
    result: Register(0),
    stack: Register(31),
    link: Some(LINK),
    // sp, and x29 to x19
    preserved: 0b1011_1111_1111_1000 << 16,
};

const NOP: u32 = 0xd503_201f;

fn parse(bytes: &[u8]) -> Option<a64::Instruction> {
    InstDecoder::default().decode(&mut U8Reader::new(bytes)).ok()
}

pub fn decode(bytes: &[u8], start: Address) -> impl Iterator<Item = Instruction> {
    let words = if start.0.is_multiple_of(4) { bytes.as_chunks::<4>().0 } else { &[] };
    words.iter().zip(0..).map_while(move |(bytes, index)| {
        let (word, address) = (u32::from_le_bytes(*bytes), start.plus(index * 4));
        let (flow, trap) = match parse(bytes) {
            Some(raw) => classify(&raw, word, address),
            // A branch that the decoder does not know would leave the graph wrong.
            None if is_branch_or_system(word) && word >> 24 != 0xd5 => return None,
            // Such as SVE. Its length is known all the same.
            None => (Flow::Next, Trap::Barrier),
        };
        Some(Instruction { address, length: 4, flow, trap, is_nop: word == NOP || word == 0 })
    })
}

fn is_branch_or_system(word: u32) -> bool {
    word >> 26 & 0b111 == 0b101
}

/// `bti`, in its four forms.
fn is_landing_mark(word: u32) -> bool {
    word & !0xc0 == 0xd503_241f
}

/// `paciasp`, `autiasp` and their kin, which sign or check the link register.
fn signs_link(word: u32) -> bool {
    word & !0xe0 == 0xd503_231f
}

fn relative(raw: &a64::Instruction, address: Address) -> Option<Address> {
    raw.operands.iter().find_map(|operand| match operand {
        Operand::PCOffset(offset) => Some(address.plus(*offset as u64)),
        _ => None,
    })
}

/// The traps follow `arch/arm64/kernel/probes/decode-insn.c`, taking the strictest of the supported kernels.
fn classify(raw: &a64::Instruction, word: u32, address: Address) -> (Flow, Trap) {
    use Opcode::*;
    let is_exclusive = word & 0x3f80_0000 == 0x0800_0000;
    match (raw.opcode, relative(raw, address)) {
        (B, Some(target)) => (Flow::Jump(target), Trap::Emulated),
        (Bcc(_) | CBZ | CBNZ | TBZ | TBNZ, Some(target)) => (Flow::Branch(target), Trap::Emulated),
        (BL, Some(target)) => (Flow::Call(Callee::Direct(target)), Trap::Emulated),
        (BLR, _) => (Flow::Call(Callee::Indirect), Trap::Emulated),
        (BR, _) => (Flow::IndirectJump, Trap::Emulated),
        (RET, _) => (Flow::Return, Trap::Emulated),
        (BLRAA | BLRAAZ | BLRAB | BLRABZ, _) => (Flow::Call(Callee::Indirect), Trap::Refused),
        (BRAA | BRAAZ | BRAB | BRABZ, _) => (Flow::IndirectJump, Trap::Refused),
        (RETAA | RETAB, _) => (Flow::Return, Trap::Refused),
        (UDF | BRK | HLT, _) => (Flow::Stop, Trap::Barrier),
        (ADR | ADRP, _) => (Flow::Next, Trap::Emulated),
        // Older kernels emulate a literal load by reading user memory directly, and fault.
        (_, Some(_)) => (Flow::Next, Trap::Refused),
        (MRS, _) => (Flow::Next, Trap::Refused),
        _ if word == NOP || is_landing_mark(word) || signs_link(word) => (Flow::Next, Trap::Stepped),
        // A trap between an exclusive load and its store makes the store fail every time.
        _ if is_exclusive || is_branch_or_system(word) => (Flow::Next, Trap::Barrier),
        _ => (Flow::Next, Trap::Stepped),
    }
}

pub fn effects(bytes: &[u8], address: Address) -> Effects {
    let (Some(raw), Some(word)) = (parse(bytes), bytes.first_chunk().copied().map(u32::from_le_bytes)) else {
        return (0..Register::COUNT as u8).map(|number| Effect::Clobber(Register(number))).collect();
    };
    if signs_link(word) {
        return smallvec![Effect::Clobber(LINK)];
    }
    transfer(&raw).or_else(|| described(&raw, address)).unwrap_or_else(|| clobbers(&raw))
}

/// A register operand and its width. The zero register is none.
fn register(operand: Operand) -> Option<(Register, u8)> {
    let vector = |number: u16| Register(Register::FIRST_VECTOR + (number & 31) as u8);
    match operand {
        Operand::Register(_, 31) => None,
        Operand::Register(_, number) | Operand::RegisterOrSP(_, number) => Some((general(number), width(operand))),
        Operand::SIMDRegister(_, number)
        | Operand::SIMDRegisterElements(_, number, _)
        | Operand::SIMDRegisterElementsLane(_, number, ..) => Some((vector(number), width(operand))),
        _ => None,
    }
}

fn general(number: u16) -> Register {
    Register((number & 31) as u8)
}

fn width(operand: Operand) -> u8 {
    match operand {
        Operand::Register(SizeCode::W, _) | Operand::RegisterOrSP(SizeCode::W, _) => 4,
        Operand::SIMDRegister(size, _) => match size {
            SIMDSizeCode::B => 1,
            SIMDSizeCode::H => 2,
            SIMDSizeCode::S => 4,
            SIMDSizeCode::D => 8,
            SIMDSizeCode::Q => 16,
        },
        _ => 8,
    }
}

fn scaled(number: u16, style: ShiftStyle, shift: u8) -> Option<Sum> {
    let multiplies = !matches!(style, ShiftStyle::LSR | ShiftStyle::ASR | ShiftStyle::ROR) && shift < 32;
    multiplies.then(|| Sum { index: (number != 31).then(|| (general(number), 1 << shift)), ..Sum::default() })
}

fn value(operand: Operand) -> Option<Sum> {
    Some(match operand {
        Operand::Register(_, 31) => Sum::constant(0),
        Operand::Immediate(constant) => Sum::constant(constant.into()),
        Operand::Imm64(constant) => Sum::constant(constant as i64),
        Operand::ImmShift(bits, shift) => Sum::constant(i64::from(bits).wrapping_shl(shift.into())),
        Operand::RegShift(ShiftStyle::LSL, 0, size, number) => value(Operand::Register(size, number))?,
        Operand::RegShift(style, shift, _, number) => scaled(number, style, shift)?,
        _ => register(operand)?.0.into(),
    })
}

/// The address of a memory operand, and what it does to its base register afterwards.
fn memory(operand: Operand) -> Option<(Sum, Option<Effect>)> {
    let at = |base, offset: i32| Sum::from(general(base)).plus(offset.into());
    let advance = |base, offset| Effect::Set { to: general(base), value: at(base, offset), width: 8 };
    Some(match operand {
        Operand::RegPreIndex(base, offset, writes_back) => {
            (at(base, offset), writes_back.then(|| advance(base, offset)))
        }
        Operand::RegPostIndex(base, offset) => (at(base, 0), Some(advance(base, offset))),
        Operand::RegPostIndexReg(base, _) => (at(base, 0), Some(Effect::Clobber(general(base)))),
        Operand::RegRegOffset(base, index, _, style, shift) => {
            (Sum { base: Some(general(base)), ..scaled(index, style, shift)? }, None)
        }
        _ => return None,
    })
}

/// A load or store of one register or a pair.
fn transfer(raw: &a64::Instruction) -> Option<Effects> {
    use Opcode::*;
    let (loads, width) = match raw.opcode {
        LDR | LDUR | LDP | LDAR | LDAPR | LDXR | LDAXR => (true, width(raw.operands[0])),
        LDRB | LDURB | LDRSB | LDARB => (true, 1),
        LDRH | LDURH | LDRSH | LDARH => (true, 2),
        LDRSW | LDURSW | LDPSW => (true, 4),
        STR | STUR | STP | STLR => (false, width(raw.operands[0])),
        STRB | STURB | STLRB => (false, 1),
        STRH | STURH | STLRH => (false, 2),
        _ => return None,
    };
    let count = if matches!(raw.opcode, LDP | LDPSW | STP) { 2 } else { 1 };
    let (at, write_back) = memory(raw.operands[count])?;
    let mut effects = Effects::new();
    for (operand, at) in raw.operands[..count].iter().zip([at, at.plus(width.into())]) {
        effects.push(match loads {
            true => Effect::Load { to: register(*operand).map_or(SCRATCH, |(to, _)| to), at, width },
            false => Effect::Store { at, value: value(*operand)?, width },
        });
    }
    // A pair may load over its own base, which the other half still needs.
    if effects[0].written().is_some_and(|first| at.reads(first)) {
        effects.reverse();
    }
    effects.extend(write_back);
    Some(effects)
}

fn described(raw: &a64::Instruction, address: Address) -> Option<Effects> {
    use Opcode::*;
    let [first, second, third, fourth] = raw.operands;
    let discards = matches!(first, Operand::Register(_, 31));
    let only = |effect| Some(smallvec![effect]);
    let fold = |to, operator| Some(Effect::Fold { to, operator, left: value(second)?, right: value(third)? });
    let result = match raw.opcode {
        ADR => Sum::constant(relative(raw, address)?.0 as i64),
        ADRP => Sum::constant(relative(raw, Address(address.0 & !0xfff))?.0 as i64),
        MOVZ => value(second)?,
        MOVN => Sum::constant(!value(second)?.constant),
        MOVK => {
            let Operand::ImmShift(bits, shift) = second else { return None };
            return only(Effect::Insert { to: register(first)?.0, bits, shift });
        }
        ORR if matches!(second, Operand::Register(_, 31)) => value(third)?,
        SUBS if discards => return only(Effect::Compare(value(second)?, value(third)?)),
        CCMP => return only(Effect::Compare(value(first)?, value(second)?)),
        CBZ | CBNZ => return only(Effect::Compare(value(first)?, Sum::constant(0))),
        TBZ | TBNZ => {
            let bit = if let Operand::Imm16(bit) = second { bit.into() } else { value(second)?.constant };
            return only(Effect::Test { value: value(first)?, mask: 1u64.wrapping_shl(bit as u32) });
        }
        ANDS if discards => {
            let mask = value(third).filter(|mask| *mask == Sum::constant(mask.constant))?.constant as u64;
            return only(Effect::Test { value: value(second)?, mask });
        }
        ADD | ADDS => {
            let right = value(third)?;
            Sum { base: value(second)?.base, index: right.index.or(right.base.map(|index| (index, 1))), ..right }
        }
        SUB | SUBS => match value(third)? {
            Sum { base: None, index: None, constant } => value(second)?.plus(constant.wrapping_neg()),
            _ => return only(fold(register(first)?.0, Operator::Subtract)?),
        },
        AND => return only(fold(register(first)?.0, Operator::And)?),
        MADD | SMADDL | UMADDL => {
            let (to, width) = register(first)?;
            let sum = Sum { index: Some((SCRATCH, 1)), ..value(fourth)? };
            return Some(smallvec![fold(SCRATCH, Operator::Multiply)?, Effect::Set { to, value: sum, width }]);
        }
        // `sxtw`.
        SBFM if value(third)?.constant == 0 && value(fourth)?.constant == 31 => value(second)?,
        // `lsl`, `ubfiz` and `sbfiz`, which scale an index.
        UBFM | SBFM => {
            let (rotation, top) = (value(third)?.constant, value(fourth)?.constant);
            let shift = u8::try_from(i64::from(width(first)) * 8 - rotation).ok().filter(|_| top < rotation)?;
            scaled(register(second)?.0.0.into(), ShiftStyle::LSL, shift)?
        }
        BR | BLR => return only(Effect::Set { to: SCRATCH, value: value(first)?, width: 8 }),
        RET => return Some(Effects::new()),
        _ => return None,
    };
    let (to, width) = register(first)?;
    only(Effect::Set { to, value: result, width })
}

/// What any other instruction may change.
fn clobbers(raw: &a64::Instruction) -> Effects {
    let mut effects: Effects = smallvec![Effect::Clobber(SCRATCH)];
    let accessed =
        raw.operands.into_iter().find_map(memory).filter(|_| !matches!(raw.opcode, Opcode::PRFM | Opcode::PRFUM));
    if let Some((at, write_back)) = accessed {
        effects.push(Effect::Store { at, value: SCRATCH.into(), width: width(raw.operands[0]) });
        effects.extend(write_back);
    }
    // Arithmetic writes its first operand alone. An atomic may write any.
    for operand in &raw.operands[..if accessed.is_some() { 4 } else { 1 }] {
        match *operand {
            Operand::RegisterPair(_, first) => effects.extend([first, first + 1].map(general).map(Effect::Clobber)),
            Operand::SIMDRegisterGroup(..) | Operand::SIMDRegisterGroupLane(..) => {
                effects.extend((Register::FIRST_VECTOR..SCRATCH.0).map(Register).map(Effect::Clobber));
            }
            other => effects.extend(register(other).map(|(register, _)| Effect::Clobber(register))),
        }
    }
    effects
}
