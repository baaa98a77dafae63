//! x86-64 into the neutral form.

use iced_x86::{
    Code, Decoder, DecoderOptions, EncodingKind, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind,
};
use smallvec::smallvec;

use super::instruction::{Abi, Callee, Effect, Effects, Flow, Instruction, Operator, Register, Sum, Trap};
use crate::target::binary::Address;

const RSP: Register = Register(4);
const SCRATCH: Register = Register::SCRATCH;

pub const ABI: Abi = Abi {
    // rdi, rsi, rdx, rcx, r8, r9
    arguments: &[Register(7), Register(6), Register(2), Register(1), Register(8), Register(9)],
    result: Register(0),
    stack: RSP,
    link: None,
    // r15 to r12, and rbp, rsp, rbx
    preserved: 0b1111_0000_0011_1000,
};

pub fn decode(bytes: &[u8], start: Address) -> impl Iterator<Item = Instruction> {
    let mut decoder = Decoder::with_ip(64, bytes, start.0, DecoderOptions::NONE);
    let mut raw = iced_x86::Instruction::default();
    std::iter::from_fn(move || {
        let encoded = bytes.get(decoder.position()..)?;
        decoder.decode_out(&mut raw);
        (!raw.is_invalid()).then(|| Instruction {
            address: Address(raw.ip()),
            length: raw.len() as u8,
            flow: flow(&raw),
            trap: trap(&raw, encoded),
            is_nop: matches!(raw.mnemonic(), Mnemonic::Nop | Mnemonic::Int3),
        })
    })
}

fn flow(raw: &iced_x86::Instruction) -> Flow {
    let target = (raw.op0_kind() == OpKind::NearBranch64).then(|| Address(raw.near_branch64()));
    match (raw.flow_control(), target) {
        (FlowControl::UnconditionalBranch, Some(target)) => Flow::Jump(target),
        (FlowControl::Call, Some(target)) => Flow::Call(Callee::Direct(target)),
        (_, Some(target)) => Flow::Branch(target),
        (FlowControl::IndirectBranch, _) => Flow::IndirectJump,
        (FlowControl::IndirectCall, _) if raw.is_ip_rel_memory_operand() => {
            Flow::Call(Callee::Slot(Address(raw.ip_rel_memory_address())))
        }
        (FlowControl::IndirectCall, _) => Flow::Call(Callee::Indirect),
        (FlowControl::Return, _) => Flow::Return,
        (FlowControl::Exception, _) => Flow::Stop,
        _ if raw.code() == Code::Hlt => Flow::Stop,
        _ => Flow::Next,
    }
}

/// Follows `arch/x86/kernel/uprobes.c`, taking the strictest of the supported kernels.
fn trap(raw: &iced_x86::Instruction, encoded: &[u8]) -> Trap {
    use Mnemonic::*;
    if let [0x50..=0x57 | 0x70..=0x7f | 0x90 | 0xe8 | 0xe9 | 0xeb, ..]
    | [0x41, 0x50..=0x57, ..]
    | [0x0f, 0x80..=0x8f, ..] = encoded
    {
        return Trap::Emulated;
    }
    let traps_or_waits =
        matches!(raw.flow_control(), FlowControl::Interrupt | FlowControl::Exception | FlowControl::XbeginXabortXend)
            || matches!(
                raw.mnemonic(),
                Syscall | Sysenter | Cpuid | Pause | Tpause | Umwait | Mwaitx | Pushfq | Popfq | Iretq
            );
    if traps_or_waits || raw.is_privileged() || raw.is_string_instruction() || raw.op0_register().is_segment_register()
    {
        return Trap::Barrier;
    }
    let opcode = encoded.iter().position(|byte| !matches!(byte, 0x40..=0x4f | 0x66 | 0x67 | 0xf2 | 0xf3)).unwrap_or(0);
    let refused = raw.has_lock_prefix()
        || raw.has_segment_prefix()
        || raw.encoding() != EncodingKind::Legacy
        || raw.op0_kind() == OpKind::NearBranch64
        // The three-byte opcode maps.
        || matches!(encoded[opcode..], [0x0f, 0x38 | 0x3a, ..]);
    if refused { Trap::Refused } else { Trap::Stepped }
}

pub fn effects(bytes: &[u8], address: Address) -> Effects {
    let raw = Decoder::with_ip(64, bytes, address.0, DecoderOptions::NONE).decode();
    described(&raw).unwrap_or_else(|| clobbers(&raw))
}

fn register(raw: iced_x86::Register) -> Option<Register> {
    let number = raw.full_register().number() as u8;
    if raw.is_gpr() {
        Some(Register(number))
    } else {
        raw.is_vector_register().then_some(Register(Register::FIRST_VECTOR + number))
    }
}

/// The memory operand's address, unless it is relative to a thread's segment.
fn memory(raw: &iced_x86::Instruction) -> Option<Sum> {
    if matches!(raw.segment_prefix(), iced_x86::Register::FS | iced_x86::Register::GS) {
        return None;
    }
    Some(Sum {
        // The decoder has already added `rip` to the displacement.
        base: register(raw.memory_base()),
        index: register(raw.memory_index()).map(|index| (index, raw.memory_index_scale())),
        constant: raw.memory_displacement64() as i64,
    })
}

fn width(raw: &iced_x86::Instruction, operand: u32) -> u8 {
    let bytes = match raw.op_kind(operand) {
        OpKind::Register => raw.op_register(operand).size(),
        _ => raw.memory_size().size(),
    };
    u8::try_from(bytes).unwrap_or(u8::MAX)
}

/// The value of an operand, loading it first if it is in memory.
fn read(raw: &iced_x86::Instruction, operand: u32, effects: &mut Effects) -> Option<Sum> {
    match raw.op_kind(operand) {
        OpKind::Register => register(raw.op_register(operand)).map(Sum::from),
        OpKind::Memory => {
            effects.push(Effect::Load { to: SCRATCH, at: memory(raw)?, width: width(raw, operand) });
            Some(SCRATCH.into())
        }
        _ => raw.try_immediate(operand).ok().map(|immediate| Sum::constant(immediate as i64)),
    }
}

fn described(raw: &iced_x86::Instruction) -> Option<Effects> {
    use Mnemonic::*;
    let mut effects = Effects::new();
    let move_stack = |by| Effect::Set { to: RSP, value: Sum::from(RSP).plus(by), width: 8 };
    let value = match raw.mnemonic() {
        Mov | Movzx | Movsx | Movsxd | Movd | Movq | Movups | Movaps | Movdqu | Movdqa | Vmovd | Vmovq | Vmovups
        | Vmovaps | Vmovdqu | Vmovdqa => read(raw, 1, &mut effects)?,
        Lea => memory(raw)?,
        Xor if raw.op0_kind() == OpKind::Register && raw.op0_register() == raw.op1_register() => Sum::constant(0),
        Inc => read(raw, 0, &mut effects)?.plus(1),
        Dec => read(raw, 0, &mut effects)?.plus(-1),
        Sub if raw.op0_kind() == OpKind::Register && raw.op1_kind() == OpKind::Register => {
            let to = register(raw.op0_register())?;
            let right = register(raw.op1_register())?.into();
            return Some(smallvec![Effect::Fold { to, operator: Operator::Subtract, left: to.into(), right }]);
        }
        Add | Sub | Shl => {
            let (left, right) = (read(raw, 0, &mut effects)?, read(raw, 1, &mut effects)?);
            match (raw.mnemonic(), right.base) {
                (Add, Some(index)) => Sum { index: Some((index, 1)), ..left },
                (Add, None) => left.plus(right.constant),
                (Sub, None) => left.plus(right.constant.wrapping_neg()),
                (Shl, None) if (0..32).contains(&right.constant) => {
                    Sum { index: Some((left.base?, 1 << right.constant)), ..Sum::default() }
                }
                _ => return None,
            }
        }
        Imul if raw.op_count() == 3 => {
            let (factor, scale) = (read(raw, 1, &mut effects)?, read(raw, 2, &mut effects)?);
            Sum { index: Some((factor.base?, scale.constant.try_into().ok()?)), ..Sum::default() }
        }
        Cmp | Test => {
            let (left, right) = (read(raw, 0, &mut effects)?, read(raw, 1, &mut effects)?);
            effects.push(match (raw.mnemonic(), right.base) {
                (Cmp, _) => Effect::Compare(left, right),
                (_, None) => Effect::Test { value: left, mask: right.constant as u64 },
                _ if left == right => Effect::Compare(left, Sum::constant(0)),
                _ => return None,
            });
            return Some(effects);
        }
        Push if raw.stack_pointer_increment() == -8 => {
            let value = read(raw, 0, &mut effects)?;
            effects.extend([Effect::Store { at: Sum::from(RSP).plus(-8), value, width: 8 }, move_stack(-8)]);
            return Some(effects);
        }
        Pop if raw.code() == Code::Pop_r64 => {
            return Some(smallvec![
                Effect::Load { to: register(raw.op0_register())?, at: RSP.into(), width: 8 },
                move_stack(8)
            ]);
        }
        Jmp | Call if matches!(raw.op0_kind(), OpKind::Register | OpKind::Memory) => {
            let value = read(raw, 0, &mut effects)?;
            effects.push(Effect::Set { to: SCRATCH, value, width: 8 });
            return Some(effects);
        }
        // The return undoes a call's push.
        Call | Ret => return Some(effects),
        _ => return None,
    };
    effects.push(match raw.op0_kind() {
        OpKind::Register => Effect::Set { to: register(raw.op0_register())?, value, width: width(raw, 0) },
        _ => Effect::Store { at: memory(raw)?, value, width: width(raw, 0) },
    });
    Some(effects)
}

/// What any other instruction reads from memory and may change.
fn clobbers(raw: &iced_x86::Instruction) -> Effects {
    let writes = |access| {
        matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
    };
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(raw);
    let mut effects = Effects::new();
    for operand in (0..raw.op_count()).filter(|operand| raw.op_kind(*operand) == OpKind::Memory) {
        let (access, width) = (info.op_access(operand), width(raw, operand));
        let at = memory(raw);
        if let Some(at) = at.filter(|_| matches!(access, OpAccess::Read | OpAccess::ReadWrite)) {
            effects.push(Effect::Load { to: SCRATCH, at, width });
        }
        if writes(access) {
            let unknown = SCRATCH.into();
            effects
                .extend([Effect::Clobber(SCRATCH), Effect::Store { at: at.unwrap_or(unknown), value: unknown, width }]);
        }
    }
    let written = info.used_registers().iter().filter(|used| writes(used.access()));
    effects.extend(written.filter_map(|used| register(used.register())).map(Effect::Clobber));
    effects.push(Effect::Clobber(SCRATCH));
    effects
}
