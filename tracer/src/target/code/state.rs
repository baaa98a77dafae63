//! The registers and stack slots at one point of a function, and how an instruction changes them.

use super::{
    instruction::{Abi, Callee, Effect, Flow, Instruction, Register, Sum},
    value::Value,
};
use crate::target::binary::{Address, Binary};

/// Something that a function does, with its operands evaluated. Widths are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Load {
        at: Value,
        width: u8,
    },
    Store {
        at: Value,
        value: Value,
        width: u8,
    },
    Compare(Value, Value),
    Test {
        value: Value,
        mask: u64,
    },
    /// Puts a constant or an address in a register.
    Constant(u64),
    /// A call or a tail call, with its first arguments.
    Call {
        site: Address,
        callee: Callee,
        arguments: [Value; 4],
    },
}

/// Enough for the spills that matter, and a bound on the cost of each step.
const MAX_SLOTS: usize = 64;

#[derive(Clone)]
pub struct State {
    registers: [Value; Register::COUNT],
    /// Offset from the entry's stack pointer, width and content.
    slots: Vec<(i64, u8, Value)>,
    /// A pointer to a structure whose fields all read as 0.
    pub(super) zeroed: Value,
}

impl State {
    pub fn unknown() -> Self {
        Self { registers: [Value::UNKNOWN; Register::COUNT], slots: Vec::new(), zeroed: Value::UNKNOWN }
    }

    pub fn at_entry(abi: &Abi) -> Self {
        let mut state = Self::unknown();
        state.set(abi.stack, Value::STACK);
        for (register, index) in abi.arguments.iter().zip(0..) {
            state.set(*register, Value::argument(index));
        }
        state
    }

    pub fn get(&self, register: Register) -> Value {
        self.registers[usize::from(register.0)]
    }

    pub(super) fn set(&mut self, register: Register, value: Value) {
        self.registers[usize::from(register.0)] = value;
    }

    /// Those that have no register lie above the return address, if the stack has that.
    pub(super) fn set_argument(&mut self, abi: &Abi, index: u8, value: Value) {
        match abi.arguments.get(usize::from(index)) {
            Some(&register) => self.set(register, value),
            None => {
                let before = i64::from(index) - abi.arguments.len() as i64 + i64::from(abi.link.is_none());
                self.slots.push((8 * before, 8, value));
            }
        }
    }

    /// Keeps what both states agree on, and says whether that lost anything.
    pub fn merge(&mut self, other: &Self) -> bool {
        let slots = self.slots.len();
        self.slots.retain(|slot| other.slots.contains(slot));
        let mut changed = self.slots.len() != slots;
        for (mine, theirs) in self.registers.iter_mut().zip(&other.registers) {
            if mine != theirs && *mine != Value::UNKNOWN {
                *mine = Value::UNKNOWN;
                changed = true;
            }
        }
        changed
    }

    /// Gives a name to each value that `merge` lost, so that its later uses can be matched with one another.
    pub fn name_unknowns(&mut self, at: Address) {
        for (value, number) in self.registers.iter_mut().zip(0..) {
            if !value.is_known() {
                // The byte before, so that the name differs from any that the instruction at `at` gives.
                *value = Value::opaque(at.plus(u64::MAX), Register(number));
            }
        }
    }

    pub fn step(&mut self, binary: &Binary, instruction: &Instruction, observe: &mut impl FnMut(Action)) {
        for effect in instruction.effects(binary) {
            let value = self.apply(effect, observe);
            if let Some(to) = effect.written() {
                self.set(to, if value.is_known() { value } else { Value::opaque(instruction.address, to) });
            }
        }
        if let Flow::Call(callee) = instruction.flow {
            let abi = Abi::of(binary.arch());
            observe(self.call(abi, instruction.address, callee));
            for register in abi.arguments {
                // The callee may write through a pointer to a local.
                self.forget(self.get(*register), 8);
            }
            for (value, number) in self.registers.iter_mut().zip(0..) {
                if abi.preserved.checked_shr(number).is_none_or(|bits| bits & 1 == 0) {
                    *value = Value::UNKNOWN;
                }
            }
            self.set(abi.result, Value::result_of(instruction.address));
        }
    }

    pub fn call(&self, abi: &Abi, site: Address, callee: Callee) -> Action {
        let slot = self.get(Register::SCRATCH).source().and_then(Value::as_constant);
        let callee = match (callee, slot) {
            (Callee::Indirect, Some(slot)) => Callee::Slot(Address(slot)),
            _ => callee,
        };
        Action::Call { site, callee, arguments: std::array::from_fn(|index| self.get(abi.arguments[index])) }
    }

    /// Returns the value for the register that the effect writes, if it writes one.
    fn apply(&mut self, effect: Effect, observe: &mut impl FnMut(Action)) -> Value {
        let mut constant = |bits| {
            observe(Action::Constant(bits));
            Value::constant(bits)
        };
        match effect {
            Effect::Set { value, width, .. } => {
                let value = self.evaluate(value);
                let mask = if width < 8 { (1 << (width * 8)) - 1 } else { u64::MAX };
                return value.as_constant().map_or(value, |bits| constant(bits & mask));
            }
            Effect::Insert { to, bits, shift } => {
                let [mask, bits] = [u16::MAX, bits].map(|bits| u64::from(bits).wrapping_shl(shift.into()));
                return self.get(to).as_constant().map_or(Value::UNKNOWN, |old| constant(old & !mask | bits));
            }
            Effect::Fold { operator, left, right, .. } => {
                if let [Some(left), Some(right)] = [left, right].map(|operand| self.evaluate(operand).as_constant()) {
                    return Value::constant(operator.apply(left, right));
                }
            }
            Effect::Load { at, width, .. } => {
                let at = self.evaluate(at);
                observe(Action::Load { at, width });
                if at.field_of(self.zeroed).is_some() {
                    return Value::constant(0);
                }
                let offset = at.distance_from(Value::STACK);
                let slot = self.slots.iter().find(|slot| Some(slot.0) == offset && slot.1 >= width);
                return slot.map_or(at.load(), |slot| slot.2);
            }
            Effect::Store { at, value, width } => {
                let (at, value) = (self.evaluate(at), self.evaluate(value));
                observe(Action::Store { at, value, width });
                self.forget(at, width);
                if let Some(offset) = at.distance_from(Value::STACK).filter(|_| self.slots.len() < MAX_SLOTS) {
                    self.slots.push((offset, width, value));
                }
            }
            Effect::Compare(left, right) => observe(Action::Compare(self.evaluate(left), self.evaluate(right))),
            Effect::Test { value, mask } => observe(Action::Test { value: self.evaluate(value), mask }),
            Effect::Clobber(_) => {}
        }
        Value::UNKNOWN
    }

    fn evaluate(&self, sum: Sum) -> Value {
        let base = sum.base.map_or(Value::constant(0), |base| self.get(base));
        sum.index.map_or(base, |(index, scale)| base.add(self.get(index).times(scale))).plus(sum.constant)
    }

    fn forget(&mut self, at: Value, width: u8) {
        if let Some(start) = at.distance_from(Value::STACK) {
            let end = |offset: i64, width: u8| offset.saturating_add(width.into());
            self.slots.retain(|slot| end(slot.0, slot.1) <= start || end(start, width) <= slot.0);
        }
    }
}
